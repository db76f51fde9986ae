import dataclasses
import typing

import pytest

from drawbar.agent import causes, judge, reports
from drawbar.agent.causes import Exit, Rank
from drawbar.agent.judge import Elapsed
from drawbar.link import RankState
from drawbar_api import wire

LIMITS = wire.Directive(start_timeout=100, hang_timeout=10, grace_period=50)
ABSENT, JOINING = RankState(), RankState("attached")
RESTORED = RankState("attached", resumed=wire.Resumed(5), progress=wire.Progress(5))
STEPPING = dataclasses.replace(RESTORED, progress=wire.Progress(6))
STOPPED = dataclasses.replace(STEPPING, stopped=True)
DONE = dataclasses.replace(STEPPING, run="detached", commit=wire.Commit(6, "p", 0))
PREPARING, FINISHING = RankState(timed=True), dataclasses.replace(DONE, timed=True)
FATAL = RankState(failure=wire.Failure("BadData", "", 9, fatal=True))

TRACEBACK = 'Traceback (most recent call last):\n  File "x.py", line 1, in <module>\n    Step()\n'
LOADER_LOST = TRACEBACK + "RuntimeError: DataLoader worker (pid(s) 3) exited unexpectedly"
PEER_LOST = TRACEBACK + "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [::1]:1\n"


def ranks(*each):
    """Each a state, or a state and an exit code."""
    pairs = [one if isinstance(one, tuple) else (one, None) for one in each]
    return [Rank(n, state, None if code is None else Exit(code, n)) for n, (state, code) in enumerate(pairs)]


VERDICTS = {
    "a script without Run is never hung": (ranks(ABSENT), Elapsed(999, 999, 999), "Wait"),
    "only the first step arms the hang timeout": (ranks(RESTORED), Elapsed(99, 99, 99), "Wait"),
    "the start timeout runs from the attach": (ranks(RESTORED), Elapsed(999, 99, 999), "Wait"),
    "and from each sign of life": (ranks(RESTORED), Elapsed(999, 999, 99), "Wait"),
    "no first step in time": (ranks(RESTORED), Elapsed(999, 100, 100), "StartTimeout"),
    "silence after a step": (ranks(STEPPING), Elapsed(999, 999, 10), "Hang"),
    "work after the Run is no hang": (ranks(DONE), Elapsed(999, 999, 999), "Wait"),
    "timed work before the Run may be slow": (ranks(PREPARING), Elapsed(999, 999, 99), "Wait"),
    "but not stalled": (ranks(ABSENT, PREPARING), Elapsed(999, 999, 100), "StartTimeout"),
    "timed work after the Run has the longer limit": (ranks(FINISHING), Elapsed(999, 999, 99), "Wait"),
    "and is hung past it": (ranks(FINISHING, (DONE, 0)), Elapsed(999, 999, 100), "Hang"),
    "a rank may finish before the others": (ranks((DONE, 0), DONE), Elapsed(), "Wait"),
    "one failure ends all": (ranks((STEPPING, 1), STEPPING), Elapsed(), "End"),
    "a stop without Run": (ranks(ABSENT), Elapsed(since_stop=0), "Terminate"),
    "each has its own time after SIGTERM": (ranks((ABSENT, -15), ABSENT), Elapsed(since_stop=1), "Terminate"),
    "a stop while joining": (ranks(JOINING, ABSENT), Elapsed(since_stop=0), "End"),
    "a peer may just have stepped": (ranks(RESTORED), Elapsed(since_stop=1), "Wait"),
    "a long first step is not waited for": (ranks(RESTORED), Elapsed(since_stop=3), "End"),
    "a stop waits for the save": (ranks((STOPPED, 75), STEPPING), Elapsed(since_stop=49), "Wait"),
    "but not past the grace": (ranks(STEPPING), Elapsed(since_stop=50), "GraceOver"),
    "nor for a dead rank's shard": (ranks((STEPPING, -9), STEPPING), Elapsed(since_stop=1), "End"),
}


@pytest.mark.parametrize("case", VERDICTS)
def test_verdicts(case):
    each, elapsed, expected = VERDICTS[case]
    assert judge.verdict(each, elapsed, LIMITS) == expected


def test_the_end_of_an_untimed_wait_is_a_sign_of_life():
    assert judge.sign_of_life(ABSENT) != judge.sign_of_life(PREPARING)


def test_a_stall_names_the_timed_rank_and_not_one_that_waits_for_it():
    assert causes.stall("StartTimeout", "stalled", ranks(ABSENT, PREPARING, ABSENT), 0).rank == 1


@pytest.mark.parametrize("state", [STEPPING, FINISHING])
def test_a_hang_timeout_of_zero_is_off(state):
    assert judge.verdict(ranks(state), Elapsed(9999, 9999, 9999), wire.Directive(hang_timeout=0)) == "Wait"


OUTCOMES = {
    "all exit 0": (ranks((ABSENT, 0)), "", "Succeeded", None),
    "exit 0 after a stop request": (ranks((ABSENT, 0)), "stop", "Stopped", None),
    "exit 0 from an unfinished Run": (ranks((STEPPING, 0)), "stop", "Stopped", None),
    "exit 0 from a finished Run": (ranks((DONE, 0)), "stop", "Succeeded", None),
    "a script that swallows the stop": (ranks((STOPPED, 0)), "stop", "Stopped", None),
    "a crash in the stop's save": (ranks((STEPPING, -9)), "stop", "Stopped", "Killed"),
    "a fatal error in a stop": (ranks((FATAL, 1)), "stop", "Failed", "BadData"),
    "killed on the operator's word": (ranks(STEPPING, (DONE, 0)), "halt", "Halted", None),
    "dead before that word": (ranks(STEPPING, (STEPPING, 3)), "halt", "Failed", "ExitCode"),
    "fatal comes before earlier": (ranks((STEPPING, 3), FATAL), "", "Failed", "BadData"),
}


@pytest.mark.parametrize("case", OUTCOMES)
def test_outcomes(case):
    each, asked, *expected = OUTCOMES[case]
    state, failure = judge.outcome(each, asked == "stop", asked == "halt", None)
    assert [state, failure and failure.reason] == expected


def test_a_request_after_the_last_step_is_answered_with_the_last_commit():
    assert judge.answer_barrier(wire.Barrier("a", False), ranks(DONE), Elapsed(), 9) == wire.BarrierOutcome(
        "a", 6
    )


@pytest.mark.parametrize(
    ("end", "tail", "reason", "secondary"),
    [
        (Exit(1, 0), PEER_LOST, "ExitCode", True),
        (Exit(-6, 0), "Watchdog caught collective operation timeout: WorkNCCL", "Killed", True),
        (Exit(-9, 0), PEER_LOST, "Killed", False),
        (Exit(1, 0), TRACEBACK + "ConnectionResetError: Connection reset by peer", "ExitCode", False),
        (Exit(1, 0), "DistNetworkError: The server socket has failed to listen on any", "ExitCode", False),
        (Exit(-9, 0, after_oom_kill=True), "", "OutOfMemory", False),
        (Exit(137, 0, after_oom_kill=True), "", "OutOfMemory", False),
        (
            Exit(1, 0, True),
            TRACEBACK + "RuntimeError: worker (pid 3) is killed by signal: Killed.",
            "OutOfMemory",
            False,
        ),
        (Exit(1, 0, after_oom_kill=True), LOADER_LOST, "OutOfMemory", False),
        (Exit(1, 0), LOADER_LOST, "ExitCode", False),
        (Exit(1, 0, after_oom_kill=True), PEER_LOST, "ExitCode", True),
        (
            Exit(1, 0),
            TRACEBACK + "[rank3]: torch.OutOfMemoryError: CUDA out of memory.",
            "OutOfMemory",
            False,
        ),
        (Exit(1, 0), "CUDA out of memory, retrying\n" + TRACEBACK + "KeyError: 1", "ExitCode", False),
    ],
)
def test_causes_of_death(end, tail, reason, secondary):
    failure = causes.first_cause([Rank(0, exit=end, tail=tail)])
    assert (failure.reason, failure.secondary) == (reason, secondary)


def test_the_rank_that_lost_a_peer_is_not_the_cause_even_if_it_died_first():
    assert causes.first_cause([Rank(0, exit=Exit(1, 0), tail=PEER_LOST), Rank(1, exit=Exit(2, 5))]).rank == 1


def test_a_worker_reports_the_sum_of_its_rates_and_its_slowest_compute():
    each = [
        wire.Progress(3, tokens_per_second=10, compute_seconds=2),
        wire.Progress(4, 9, 0.5, None, 5, 0, 1),
    ]
    progress = reports.summarize([RankState(progress=one) for one in each], since_step=7).progress
    assert progress == wire.Progress(4, loss=0.5, tokens_per_second=15, compute_seconds=2, since_step=7)


def test_a_worker_reports_that_saves_block_if_any_rank_does():
    states = [RankState(), RankState(save_blocked="rank 1 needs memory")]
    report = reports.summarize(states, since_step=0)
    assert report.save_blocked == "rank 1 needs memory"
    assert reports.news(report) != reports.news(wire.Report())


def test_a_report_fits_whatever_its_texts():
    def bloated(kind):
        hints = typing.get_type_hints(kind)
        path = {"path": "/x" * 1000} if "path" in hints else {}
        return kind(**{name: "🙂" * 10**5 if hint is str else 1 for name, hint in hints.items()} | path)

    parts = {"resumed": wire.Resumed, "commit": wire.Commit, "failure": wire.Failure}
    report = wire.Report(
        activity="🙂" * 10**5,
        save_error="🙂" * 10**5,
        save_blocked="🙂" * 10**5,
        barrier=wire.BarrierOutcome("id", error="🙂" * 10**5),
        **{name: bloated(kind) for name, kind in parts.items()},
    )
    line = reports.encode(report)
    assert len(line) <= wire.MAX_REPORT_BYTES
    assert b"/x" * 1000 in line
