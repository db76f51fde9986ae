import subprocess
import sys
from pathlib import Path

import pytest

from tests.agent.harness import wait_for

WAITS_IN_A_FOLDER = """
import pathlib, sys, tempfile, time
from benchmarks.exits import exit_with
def main():
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch:
        pathlib.Path(scratch, "shard").mkdir()
        time.sleep(60)
exit_with(main)
"""
ROOT = Path(__file__).parents[1]


def test_a_terminated_benchmark_fails_and_leaves_no_scratch_files(tmp_path):
    with subprocess.Popen([sys.executable, "-c", WAITS_IN_A_FOLDER, tmp_path], cwd=ROOT) as process:
        wait_for(lambda: list(tmp_path.glob("*/shard")))
        process.terminate()
    assert process.returncode
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("status", [0, 1])
def test_a_benchmarks_verdict_is_its_exit_status(status):
    script = f"from benchmarks.exits import exit_with; exit_with(lambda: {status})"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=False).returncode == status
