import os
import re
import shutil
from contextlib import ExitStack

import pytest

from e2e.cluster import Unavailable, running_cluster
from e2e.cluster.paths import LOGS
from e2e.jobs import Jobs


@pytest.fixture(scope="session")
def cluster(pytestconfig):
    capture = pytestconfig.pluginmanager.getplugin("capturemanager")
    with ExitStack() as stack:
        try:
            # The first start takes minutes, so its progress is shown.
            with capture.global_and_fixture_disabled():
                running = stack.enter_context(running_cluster())
        except Unavailable as error:
            if os.environ.get("CI"):
                pytest.fail(f"{error}; under CI the suite must run", pytrace=False)
            pytest.skip(str(error))
        yield running


@pytest.fixture(autouse=True)
def undo_faults(request):
    """A node that one test broke is whole again for the next."""
    running = request.getfixturevalue("cluster") if "cluster" in request.fixturenames else None
    yield
    if running:
        running.heal()


def pytest_collection_modifyitems(items):
    # The time limit is for the test. Building images and starting the cluster may take longer.
    for item in items:
        if "cluster" in item.fixturenames and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(item.config.getini("timeout"), func_only=True))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Saves logs and events right after a failure, before fixtures delete the evidence."""
    report = yield
    if report.failed and (running := (item.funcargs or {}).get("cluster")):
        folder = LOGS / re.sub(r"[^\w.-]+", "_", item.name)[:200]
        if report.when == "teardown":
            folder /= "teardown"
        shutil.rmtree(folder, ignore_errors=True)
        running.save_logs(folder)
        report.sections.append(("cluster logs", str(folder)))
    return report


@pytest.fixture
def jobs(cluster):
    made = Jobs(cluster)
    yield made
    made.clean_up()


@pytest.fixture(scope="module")
def short_waits(cluster):
    cluster.install(growAfter="3s", stragglerAfter="8s", progressInterval="2s")
    yield
    cluster.install()


@pytest.fixture(scope="session")
def undisturbed_weights(cluster):
    """What the workload ends with on three ranks when nothing happens to it."""
    made = Jobs(cluster)
    try:
        job = made.train("undisturbed")
        weights = job.finish()
        assert job.status["attempt"] == 1
        return weights
    finally:
        made.clean_up()
