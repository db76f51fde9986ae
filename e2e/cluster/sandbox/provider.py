"""The sandbox as a provider."""

import os
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from e2e.cluster.api import Api
from e2e.cluster.builders import Buildah
from e2e.cluster.images import Image
from e2e.cluster.paths import CHECKOUT, KUBECONFIG, VOLUME
from e2e.cluster.provider import Provider
from e2e.cluster.sandbox import cgroups, control_plane, image_store, machine, network
from e2e.cluster.sandbox.host import HOME
from e2e.cluster.shell import run, say, wait_for
from e2e.cluster.tools import cache_root
from e2e.cluster.topology import ALL_NODES

OWNER = HOME / "checkout"


class Sandbox(Provider):
    name = "sandbox"

    def obstacle(self) -> str | None:
        if sys.platform != "linux" or os.geteuid() != 0:
            return "it needs root on Linux"
        if missing := [program for program in ("apt-get", "unshare", "nsenter") if not shutil.which(program)]:
            return f"it needs {', '.join(missing)}"
        refusal = run(
            "unshare", "--net", "--mount", "--pid", "--cgroup", "--fork", "true", check=False
        ).stderr
        if refusal:
            return f"it cannot create namespaces ({refusal.strip()})"
        if not cgroups.mounts() or not all(os.access(mount, os.W_OK) for mount in cgroups.mounts()):
            return f"it cannot write to {cgroups.ROOT}"
        cache = cache_root().resolve()
        if cache.is_relative_to("/var") or cache.is_relative_to("/run"):
            return "nodes have their own /var and /run: set XDG_CACHE_HOME to a folder elsewhere"
        for folder in (cache, HOME.parent):
            if run("stat", "--file-system", "--format=%T", folder).stdout.strip() == "overlayfs":
                return f"containers cannot be unpacked in {folder}, which is on overlayfs itself"
        return None

    def builder(self) -> Buildah:
        return Buildah()

    def start(self, images: Sequence[Image]) -> None:
        builder = self.builder()
        pause = image_store.pause_image(builder)
        seed = image_store.seed(builder, [pause, *(image.dependencies for image in images)])
        HOME.mkdir(mode=0o700)
        OWNER.write_text(str(CHECKOUT))
        network.create_hub()
        tokens = control_plane.start()
        for node in ALL_NODES:
            machine.install(node, tokens, pause)
            image_store.clone(seed, machine.containerd_root(node))
        wait_for(f"the API server (its log is in {HOME}/logs)", Api.from_kubeconfig(KUBECONFIG).is_ready)
        control_plane.start_controllers()
        for node in ALL_NODES:
            machine.boot(node)

    def is_running(self) -> bool:
        return _owner() == str(CHECKOUT) and cgroups.is_populated(network.HUB)

    def stop(self) -> None:
        if _owner() not in (None, str(CHECKOUT)):
            say(f"Removing the sandbox that {_owner()} left")
        cgroups.kill()
        network.remove_all()
        if HOME.exists():
            shutil.rmtree(HOME)

    def load(self, image: Image) -> None:
        builder = self.builder()

        def load_on(node: str) -> None:
            image_store.load(
                builder, image.name, machine.containerd_socket(node), machine.containerd_root(node)
            )

        with ThreadPoolExecutor(len(ALL_NODES)) as pool:
            list(pool.map(load_on, ALL_NODES))

    def power_off(self, node: str) -> None:
        machine.power_off(node)

    def power_on(self, node: str) -> None:
        machine.boot(node)

    def cut_off(self, node: str) -> None:
        network.set_connected(node, False)

    def reconnect(self, node: str) -> None:
        network.set_connected(node, True)

    def stop_api_server(self) -> None:
        control_plane.stop_api_server()

    def start_api_server(self) -> None:
        control_plane.start_api_server()

    def as_root(self, script: str, *arguments: object) -> str:
        return run("sh", "-c", script, "sh", *arguments, cwd=VOLUME).stdout

    def save_logs(self, folder: Path) -> None:
        # cp carries on when a pod's log is removed under it.
        run("cp", "-rT", HOME / "logs", folder, check=False)
        for node in ALL_NODES:
            run("cp", "-rT", machine.disk(node) / "log/pods", folder / f"{node}-pods", check=False)


def _owner() -> str | None:
    return OWNER.read_text() if OWNER.exists() else None
