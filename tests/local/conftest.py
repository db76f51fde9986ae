import pytest

from tests.local.harness import LocalRun


@pytest.fixture
def start(tmp_path):
    runs = []

    def start(job, *options, **how):
        runs.append(LocalRun(tmp_path, job, *options, **how))
        return runs[-1]

    yield start
    for run in runs:
        run.close()
