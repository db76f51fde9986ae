"""Choosing a provider, and bringing the cluster up and down."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from e2e.cluster import images, paths
from e2e.cluster.cluster import FAULTS, Cluster
from e2e.cluster.kind import Kind
from e2e.cluster.provider import Provider
from e2e.cluster.sandbox import Sandbox
from e2e.cluster.shell import ClusterError, Unavailable, step, wait_for
from e2e.cluster.tools import client_programs
from e2e.cluster.topology import ALL_NODES

PROVIDERS: dict[str, type[Provider]] = {Kind.name: Kind, Sandbox.name: Sandbox}
STARTED_BY = paths.STATE / "provider"
COMPLETE = paths.STATE / "complete"


def choose_provider() -> Provider:
    """The one that CLUSTER names; else the last one started here; else the first that can run."""
    wanted = os.environ.get("CLUSTER") or (STARTED_BY.read_text() if STARTED_BY.exists() else None)
    if wanted and wanted not in PROVIDERS:
        raise ClusterError(f"CLUSTER must be {' or '.join(PROVIDERS)}, not {wanted!r}")
    obstacles = []
    for name in [wanted] if wanted else PROVIDERS:
        provider = PROVIDERS[name]()
        if (obstacle := provider.obstacle()) is None:
            return provider
        obstacles.append(f"{name}: {obstacle}")
    raise Unavailable(f"no test cluster can start here ({'; '.join(obstacles)})")


def up(provider: Provider, *, install: bool = True) -> Cluster:
    """Starts the cluster unless it is up, then brings its images and the chart up to date."""
    builder = provider.builder()
    operator, trainer = images.build(builder, images.OPERATOR), images.build(builder, images.TRAINER)
    if _is_up(provider):
        cluster = Cluster(provider, operator.name, trainer.name)
        cluster.heal()
    else:
        down(provider)
        with step(f"Starting Kubernetes with {len(ALL_NODES)} nodes ({provider.name})"):
            _create_state(provider)
            provider.start([operator, trainer])
            cluster = Cluster(provider, operator.name, trainer.name)
            for node in ALL_NODES:
                cluster.set_up_node(node)
            account = "/api/v1/namespaces/default/serviceaccounts/default"
            wait_for("the default service account", lambda: cluster.get(account))
            cluster.create_claim("default")
            COMPLETE.touch()
    with step("Loading the images"):
        provider.load(operator)
        provider.load(trainer)
    if install:
        with step("Running helm upgrade --install"):
            cluster.install()
    return cluster


def down(provider: Provider) -> None:
    COMPLETE.unlink(missing_ok=True)
    provider.stop()
    if STARTED_BY.exists() and STARTED_BY.read_text() in PROVIDERS.keys() - {provider.name}:
        previous = PROVIDERS[STARTED_BY.read_text()]()
        if previous.obstacle() is None:
            previous.stop()
    if paths.STATE.exists():
        shutil.rmtree(paths.STATE)


@contextmanager
def running_cluster(*, install: bool = True) -> Iterator[Cluster]:
    """Uses the cluster that is up, and leaves it up. Otherwise starts one, and always takes it down."""
    provider = choose_provider()
    borrowed = _is_up(provider)
    try:
        try:
            cluster = up(provider, install=install)
        except (ClusterError, TimeoutError) as error:
            _save_start_logs(provider, error)
            raise
        yield cluster
    finally:
        if not borrowed:
            with step("Taking the cluster down"):
                down(provider)


def _save_start_logs(provider: Provider, error: Exception) -> None:
    if provider.is_running():
        folder = paths.LOGS / "start"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        if COMPLETE.exists():
            Cluster(provider, "", "").save_logs(folder)
        else:
            provider.save_logs(folder / "nodes")
        error.add_note(f"The cluster's logs are in {folder}")


def _is_up(provider: Provider) -> bool:
    return COMPLETE.exists() and STARTED_BY.read_text() == provider.name and provider.is_running()


def _create_state(provider: Provider) -> None:
    for folder in (paths.BIN, paths.VOLUME, FAULTS):
        folder.mkdir(parents=True)
    STARTED_BY.write_text(provider.name)
    # Pods run as users that the machine does not know.
    paths.VOLUME.chmod(0o777)
    for program in ("kubectl", "helm"):
        (paths.BIN / program).symlink_to(client_programs() / program)
