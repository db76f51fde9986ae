import tempfile
from pathlib import Path

import pytest

from tests.agent.harness import Worker


@pytest.fixture
def new_worker():
    workers = []
    # Not tmp_path, which can be too long for a socket's name.
    with tempfile.TemporaryDirectory() as folder:

        def start(**options):
            workers.append(Worker(Path(folder, str(len(workers))), **options))
            return workers[-1]

        yield start
        for worker in workers:
            worker.close()


@pytest.fixture
def worker(new_worker):
    return new_worker()
