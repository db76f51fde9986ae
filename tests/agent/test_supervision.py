import os
import shutil
import signal
import subprocess

import pytest

from drawbar.agent import output, processes
from drawbar_api import wire
from tests.agent.harness import is_alive, python, wait_for

SLEEP = python("import time; time.sleep(600)")
LEAVES_A_DAEMON = """
    import os, time
    if not os.fork():
        os.setsid()
        if not os.fork():
            print("daemon", os.getpid())
            time.sleep(600)
        os._exit(0)
    time.sleep(600)
"""


def test_one_ranks_death_ends_the_others_and_is_the_cause(worker):
    worker.start(SLEEP, ranks=3)
    pids = [worker.pid(rank) for rank in range(3)]
    os.kill(pids[1], signal.SIGKILL)
    failure = worker.final().failure
    assert (failure.reason, failure.rank, failure.exit_code, failure.secondary) == ("Killed", 1, 137, False)
    wait_for(lambda: not any(map(is_alive, pids)))


def test_each_attempt_starts_once_and_never_a_lower_one(worker):
    worker.prepare(python("import os; print('ran', os.environ['DRAWBAR_ATTEMPT'])"))
    for number in (3, 3, 2, 4):
        worker.direct(attempt=wire.Attempt(number, 0, 1, "127.0.0.1", 1))
        worker.report(lambda report, number=number: report.attempt >= number and report.state == "Succeeded")
    worker.printed("ran 4")
    assert [line for line in worker.log.splitlines() if line.startswith("ran")] == ["ran 3", "ran 4"]


def test_no_descendant_of_an_old_attempt_outlives_the_start_of_the_next(worker):
    worker.start(python(LEAVES_A_DAEMON))
    old = [int(worker.printed(r"daemon (\d+)")[0]), worker.pid()]
    worker.begin()
    assert [processes.inspect(pid) for pid in old] == [None, None]


def test_a_halt_is_no_failure(worker):
    worker.start(SLEEP)
    worker.pid()
    worker.direct(attempt=None)
    assert (worker.final().state, worker.final().failure) == ("Halted", None)


def test_a_rank_that_had_already_failed_keeps_its_failure_through_a_halt(worker):
    worker.start(
        python("import atexit, time; atexit.register(lambda: (print('tidying'), time.sleep(600))); 1 / 0")
    )
    worker.printed("^tidying")
    worker.direct(attempt=None)
    report = worker.final()
    assert (report.state, report.failure.exit_code) == ("Failed", 1)
    assert report.failure.message == "rank 0 exited with code 1: ZeroDivisionError: division by zero"


@pytest.mark.parametrize(
    ("crash", "end", "expected"),
    [
        ("SIGABRT", "1 / 0", (1, "rank 0 exited with code 1: ZeroDivisionError: division by zero")),
        ("SIGSEGV", "sys.exit(42)", (42, "rank 0 exited with code 42")),
        ("SIGABRT", "pass", (134, "rank 0 was killed by SIGABRT")),
    ],
)
def test_a_crash_on_the_way_out_does_not_hide_why_the_script_failed(worker, crash, end, expected):
    no_core = "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    handler = f"atexit.register(signal.raise_signal, signal.{crash})"
    failure = worker.run(python(f"import atexit, resource, signal, sys; {no_core}; {handler}; {end}")).failure
    assert (failure.exit_code, failure.message) == expected


def test_a_fatal_error_is_reported_with_its_own_reason(worker):
    failure = worker.run(
        python("from drawbar.signs import FatalError as F; raise F('BadData', 'row 3')")
    ).failure
    assert (failure.reason, failure.message, failure.fatal, failure.exit_code) == (
        "BadData",
        "row 3",
        True,
        1,
    )


def test_ranks_die_with_the_agent(worker):
    worker.start(SLEEP)
    worker.pid()
    below = processes.descendants(worker.process.pid)
    worker.process.kill()
    assert len(below) == 2
    wait_for(lambda: not any(map(is_alive, below)))


def test_the_agent_exits_with_the_code_that_it_is_given_and_leaves_nothing(worker):
    worker.start(python(LEAVES_A_DAEMON))
    worker.printed("daemon")
    below = processes.descendants(worker.process.pid)
    worker.direct(exit=4)
    assert worker.process.wait(30) == 4
    assert not any(map(is_alive, below))


def test_as_pid_1_it_reaps_orphans_and_hears_sigterm(new_worker):
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this machine gives no PID namespaces")
    worker = new_worker(prefix=unshare)
    worker.start(["sh", "-c", "(true &); echo parent $PPID; exec sleep 600"])
    worker.printed("^parent 1$")
    agent = processes.descendants(worker.process.pid)[0]
    wait_for(lambda: len(processes.descendants(agent)) == 2)  # the warm process and the rank
    os.kill(agent, signal.SIGTERM)
    assert worker.process.wait(30) == 143


def test_lines_of_several_ranks_stay_whole_and_say_whose_they_are(worker):
    code = """
        import os
        for _ in range(300):
            for piece in [os.environ["RANK"].encode() * 1000] * 9 + [b"\\n"]:
                os.write(1, piece)
        os.write(2, b"no newline \\xff")
    """
    worker.run(python(code), ranks=2)
    worker.printed("no newline", 2)
    lines = worker.log.splitlines()
    assert [lines.count(f"[rank {rank}] " + rank * 9000) for rank in "01"] == [300, 300]


def test_a_huge_line_is_passed_on_and_costs_no_memory(new_worker):
    worker = new_worker(stdout=subprocess.DEVNULL)
    failure = worker.run(
        python("import os\nfor _ in range(300): os.write(1, b'x' * 2**20)\nexit('end')")
    ).failure
    assert failure.log_tail == "x" * (wire.MAX_LOG_TAIL - 4) + "end\n"
    status = subprocess.check_output(["grep", "VmHWM", f"/proc/{worker.process.pid}/status"])
    assert int(status.split()[1]) < 100 * 1024


def test_the_agent_goes_on_while_nobody_reads_its_output(new_worker):
    worker = new_worker(stdout=subprocess.PIPE)
    worker.start(["yes"])
    heard = len(worker.reports)
    wait_for(lambda: len(worker.reports) > heard)
    worker.direct(attempt=None)
    assert worker.final().state == "Halted"
    worker.process.stdout.close()


@pytest.mark.parametrize(
    ("pending", "lines", "rest"),
    [(b"a\r\nb", b"a\n", b"b"), (b"a\r", b"", b"a\r"), (b"1%\r2%", b"1%\n", b"2%"), (b"\n\n", b"\n\n", b"")],
)
def test_any_line_ending_ends_one_line(pending, lines, rest):
    assert output.whole_lines(pending) == (lines, rest)


@pytest.mark.parametrize(
    ("membership", "file", "text"),
    [
        ("0::/", "memory.events", "oom 9\noom_kill 2\n"),
        ("0::/pods/a", "pods/a/memory.events", "oom_kill 2\n"),
        ("4:memory:/pods/a\n0::/", "memory/memory.oom_control", "oom_kill_disable 0\noom_kill 2\n"),
    ],
)
def test_oom_kills_are_counted_under_both_cgroup_versions(tmp_path, membership, file, text):
    (tmp_path / "self").write_text(membership)
    assert processes.oom_kills(tmp_path, tmp_path / "self") == 0
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(text)
    assert processes.oom_kills(tmp_path, tmp_path / "self") == 2
