import os
import signal
import time

from drawbar_api import wire
from tests.agent.harness import python, wait_for

STOP, CONTINUE = wire.Barrier("b1", stop=True), wire.Barrier("b2", stop=False)
SAVES_WHEN_TOLD = """
    attach(); me.step(7)
    until(lambda: me.orders.terminating or me.orders.barrier)
    print("saving"); until(lambda: os.path.exists("saved"))
    asked = me.orders.barrier and wire.BarrierOutcome(me.orders.barrier.id, 7)
    me.update(commit=wire.Commit(7, "step-7", 0), barrier=asked, stopped=True)
    sys.exit(link.STOPPED_EXIT_CODE)
"""
HANDLES_SIGTERM = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), print("saved my own way"), sys.exit(0)))
print("up"); time.sleep(600)
"""


def test_sigterm_waits_for_the_commit_and_the_last_report_holds_it(worker):
    worker.start(python(SAVES_WHEN_TOLD, with_run=True), ranks=2)
    worker.stepping()
    worker.process.terminate()
    worker.printed("saving", 2)
    assert worker.report(lambda report: report.terminating).state == "Running"
    (worker.folder / "saved").touch()
    assert worker.process.wait(30) == 143
    report = worker.final()
    assert (report.state, report.commit.step, report.failure) == ("Stopped", 7, None)


def test_an_idle_agent_exits_at_sigterm(worker):
    worker.prepare(python("pass"))
    worker.process.terminate()
    assert worker.process.wait(30) == 143


def test_the_operators_barrier_is_passed_on_and_answered(worker):
    (worker.folder / "saved").touch()
    worker.start(python(SAVES_WHEN_TOLD, with_run=True))
    worker.stepping()
    worker.direct(barrier=STOP)
    assert (worker.final().state, worker.final().barrier) == ("Stopped", wire.BarrierOutcome("b1", 7))


def test_a_save_that_outlasts_the_grace_is_killed_and_the_report_says_so(worker):
    worker.start(python(SAVES_WHEN_TOLD, with_run=True), grace_period=0.2)
    worker.stepping()
    worker.direct(barrier=STOP)
    assert (worker.final().state, worker.final().failure.reason) == ("Stopped", "GracePeriodExceeded")


def test_a_script_without_run_gets_sigterm_and_its_exit_is_no_success(worker):
    worker.start(python(HANDLES_SIGTERM))
    worker.printed("^up")
    worker.direct(barrier=STOP)
    assert (worker.final().state, worker.final().failure) == ("Stopped", None)
    worker.printed("saved my own way")


def test_a_script_under_a_shell_gets_sigterm_and_its_time(worker):
    worker.start(["sh", "-c", '"$@"; true', "sh", *python(HANDLES_SIGTERM)])
    worker.printed("^up")
    worker.direct(barrier=STOP)
    assert worker.final().state == "Stopped"
    worker.printed("saved my own way")


def test_a_script_that_ignores_sigterm_is_killed_after_the_grace(worker):
    worker.start(["sh", "-c", "trap '' TERM; echo up; sleep 600"], grace_period=0.2)
    worker.printed("^up")
    worker.direct(barrier=STOP)
    assert worker.final().state == "Stopped"


def test_a_run_that_waits_for_a_peer_before_its_first_step_does_not_wait_out_the_grace(worker):
    worker.start(python("me.update(run='attached'); time.sleep(600)", with_run=True), grace_period=600)
    worker.report(lambda report: report.uses_run)
    worker.direct(barrier=STOP)
    assert (worker.final().state, worker.final().failure) == ("Stopped", None)


def test_a_script_that_is_past_its_last_step_may_still_succeed(worker):
    code = """
        attach(); me.step(100); me.update(run="detached", activity="exporting")
        until(lambda: me.orders.barrier)
    """
    worker.start(python(code, with_run=True))
    worker.report(lambda report: report.activity == "exporting")
    worker.direct(barrier=STOP)
    assert worker.final().state == "Succeeded"


def test_a_checkpoint_request_to_a_script_without_run_is_refused_once_its_time_to_start_is_over(worker):
    worker.start(python("import time; time.sleep(600)"), barrier=CONTINUE)
    worker.pid()
    heard = len(worker.reports)
    wait_for(lambda: len(worker.reports) > heard)
    assert worker.reports[-1].barrier is None
    worker.direct(start_timeout=0.1)
    report = worker.report(lambda report: report.barrier)
    assert (report.state, report.barrier.id) == ("Running", "b2")
    assert "drawbar.Run" in report.barrier.error


def test_a_hang_names_the_rank_that_is_stuck_in_c_and_logs_every_stack(worker):
    code = """
        import ctypes
        def stuck_here():
            while True: ctypes.PyDLL(None).pause()  # holds the GIL
        attach(); me.update(collectives=9 - rank); me.step(1)
        stuck_here() if rank else time.sleep(600)
    """
    failure = worker.run(python(code, with_run=True), ranks=2, hang_timeout=1).failure
    assert (failure.reason, failure.rank, failure.secondary) == ("Hang", 1, False)
    assert "stuck_here" in failure.message
    assert sorted(worker.printed(r"^\[rank (\d)\] Current thread", 2)) == ["0", "1"]


def test_a_peers_hang_brings_a_report_that_names_a_stopped_rank(worker):
    worker.start(python("attach(); me.step(1); print('up'); time.sleep(600)", with_run=True), ranks=2)
    worker.printed("up$", 2)
    os.kill(worker.pid(1), signal.SIGSTOP)
    worker.direct(attempt=None, hung=True)
    failure = worker.final().failure
    assert (failure.reason, failure.rank, failure.secondary) == ("Hang", 1, False)
    assert "SIGSTOP" in failure.message


def test_a_run_that_makes_no_first_step_times_out(worker):
    report = worker.run(
        python("attach(5); time.sleep(600)", with_run=True), start_timeout=0.3, hang_timeout=0.1
    )
    assert (report.state, report.failure.reason) == ("Failed", "StartTimeout")


def test_a_download_that_gets_on_may_outlast_the_start_timeout(worker):
    code = """
        import drawbar
        attach()
        with open("weights", "wb", 0) as file, drawbar.activity("downloading", watch=file.tell):
            for _ in range(100):
                file.write(b"x"); time.sleep(0.05)
        me.step(1)
    """
    assert worker.run(python(code, with_run=True), start_timeout=2).state == "Succeeded"


def test_neither_a_slow_save_nor_a_frozen_worker_is_a_hang(worker):
    code = """
        attach(); me.step(1)
        while not os.path.exists("done"):
            me.beats += 1; time.sleep(0.05)
    """
    worker.start(python(code, with_run=True), hang_timeout=2)
    worker.stepping()
    frozen = [worker.process.pid, worker.pid()]
    for number in (signal.SIGSTOP, signal.SIGCONT):
        for pid in frozen:
            os.kill(pid, number)
            time.sleep(0.1)
        time.sleep(2.1)
    (worker.folder / "done").touch()
    assert worker.final().state == "Succeeded"
