"""The benchmark of training relies on programs that never run side by side."""

import signal
import sys
import time

import pytest

from benchmarks import turns
from benchmarks.turns import in_turns
from tests.agent.harness import is_alive, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

WAITS_WITH_A_CHILD = """
import os, pathlib, sys, time
folder = pathlib.Path(sys.argv[1])
if child := os.fork():
    (folder / "draft").write_text(f"{os.getpid()} {child}")
    (folder / "draft").rename(folder / "pids")
while not (folder / "seen").exists():
    time.sleep(0.01)
if child:
    os.wait()
    print("done")
"""
WATCHES = """
import pathlib, sys, time
from drawbar.agent.processes import inspect
folder = pathlib.Path(sys.argv[1])
pids = folder / "pids"
while not (pids.exists() and all(inspect(int(pid)).stopped for pid in pids.read_text().split())):
    time.sleep(0.01)
if sys.argv[2] == "fails":
    sys.exit("the cause")
(folder / "seen").touch()
print("first\\nboth stopped")
"""


def programs(folder, ending):
    return [[sys.executable, "-c", code, str(folder), ending] for code in (WAITS_WITH_A_CHILD, WATCHES)]


@pytest.mark.timeout(60)
def test_a_program_and_its_children_are_stopped_in_the_others_turn(tmp_path):
    assert [each.last_line for each in in_turns(programs(tmp_path, "ends"), 0.1)] == ["done", "both stopped"]


@pytest.mark.timeout(60)
def test_no_moment_is_charged_to_both_programs(tmp_path):
    began = time.perf_counter()
    first, second = in_turns(programs(tmp_path, "ends"), 0.1)
    assert 0.1 < first.seconds < first.seconds + second.seconds <= time.perf_counter() - began


def test_a_child_forked_just_before_the_stop_is_stopped_too(monkeypatch):
    listings, sent = iter([[], [11], [11, 12], [11, 12]]), []
    monkeypatch.setattr(turns.processes, "descendants", lambda pid: next(listings))
    monkeypatch.setattr(turns.processes, "send", lambda *call: sent.append(call))
    assert turns._stop(10) == [10, 11, 12]
    assert sent == [(pid, signal.SIGSTOP) for pid in (10, 11, 12)]


@pytest.mark.timeout(60)
def test_a_failure_shows_its_output_and_ends_the_stopped_program(tmp_path):
    with pytest.raises(SystemExit, match="the cause"):
        in_turns(programs(tmp_path, "fails"), 0.1)
    for pid in map(int, (tmp_path / "pids").read_text().split()):
        wait_for(lambda pid=pid: not is_alive(pid))
