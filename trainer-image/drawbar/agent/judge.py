"""When an attempt ends on this worker, and how. No I/O and no clock."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from drawbar.agent.causes import Rank, first_cause
from drawbar.link import RankState
from drawbar_api import wire

# Peers finish a step at slightly different moments. Past this, none of them has a step to lose.
FIRST_STEP_PATIENCE = 2.0

Verdict = Literal["Wait", "Terminate", "End", "GraceOver", "Hang", "StartTimeout"]


@dataclass(frozen=True)
class Elapsed:
    """Seconds in which the agent itself was running."""

    since_start: float = 0
    since_attach: float = 0
    since_sign: float = 0  # of life, from any of this worker's ranks
    since_stop: float | None = None


def has_stepped(state: RankState) -> bool:
    return state.progress is not None and state.progress.step > (state.resumed.step if state.resumed else 0)


def sign_of_life(state: RankState) -> object:
    """A rank is getting on as long as this changes."""
    step = state.progress and state.progress.step
    return state.run, state.timed, step, state.pulse, state.activity, state.commit


def verdict(ranks: Sequence[Rank], elapsed: Elapsed, limits: wire.Directive) -> Verdict:
    living = [rank for rank in ranks if rank.exit is None]
    in_run = [rank.state for rank in living if rank.state.run == "attached"]
    stopping = elapsed.since_stop is not None
    if not living or first_cause([rank for rank in ranks if rank.exit and _counts(rank, stopping)]):
        return "End"
    stepped = any(has_stepped(rank.state) for rank in ranks)
    if elapsed.since_stop is not None:
        if elapsed.since_stop >= limits.grace_period:
            return "GraceOver"
        if not in_run:
            # A script that is past its Run may yet finish within the grace.
            return "Terminate" if any(rank.state.run == "absent" for rank in living) else "Wait"
        # A peer that had no Run yet has gone by now, and these ranks would wait for it in vain.
        restored = any(state.resumed for state in in_run)
        if not stepped and (not restored or elapsed.since_stop >= FIRST_STEP_PATIENCE):
            return "End"
    # A download or a restore may take longer than any limit, and would start from nothing if it were ended.
    if in_run and not stepped and min(elapsed.since_attach, elapsed.since_sign) >= limits.start_timeout:
        return "StartTimeout"
    timed = {rank.state.run for rank in living if rank.state.timed}
    if "absent" in timed and elapsed.since_sign >= limits.start_timeout:
        return "StartTimeout"
    if ((in_run and stepped) or "detached" in timed) and 0 < hang_limit(ranks, limits) <= elapsed.since_sign:
        return "Hang"
    return "Wait"


def hang_limit(ranks: Sequence[Rank], limits: wire.Directive) -> float:
    """A timeout that suits steps may be shorter than the syncing of a file of the finished model."""
    finishing = any(rank.state.timed and rank.state.run == "detached" for rank in ranks)
    return limits.hang_timeout and max(limits.hang_timeout, limits.start_timeout if finishing else 0)


def _counts(rank: Rank, stopping: bool) -> bool:
    """A script that was sent SIGTERM may end with any code."""
    return not stopping or rank.state.run != "absent" or bool(rank.state.failure or rank.start_failure)


def outcome(
    ranks: Sequence[Rank], stopping: bool, halted: bool, stall: wire.Failure | None
) -> tuple[wire.State, wire.Failure | None]:
    failure = first_cause([rank for rank in ranks if _counts(rank, stopping)])
    if stall is not None and (failure is None or failure.secondary):
        failure = stall
    clean = all(rank.exit and rank.exit.code == 0 for rank in ranks) and failure is None
    agreed = any(rank.state.stopped for rank in ranks)
    if clean and not agreed and (not stopping or all(rank.state.run == "detached" for rank in ranks)):
        return "Succeeded", None
    if failure is not None and (failure.fatal or not stopping):
        return "Failed", failure
    return "Halted" if halted and not agreed and failure is None else "Stopped", failure


def answer_barrier(
    barrier: wire.Barrier, ranks: Sequence[Rank], elapsed: Elapsed, start_timeout: float
) -> wire.BarrierOutcome | None:
    """The ranks' answer, or the agent's own once it is clear that they will give none."""
    states = [rank.state for rank in ranks]
    answers = [state.barrier for state in states if state.barrier and state.barrier.id == barrier.id]
    if answers:
        return max(answers, key=lambda answer: bool(answer.error))
    if barrier.stop:
        return None  # the end of the ranks is the answer
    if all(state.run == "detached" for state in states):
        commit = states[0].commit
        return wire.BarrierOutcome(barrier.id, commit.step) if commit else None
    # Until then the script may still be on its way to a Run, which would take up the barrier.
    if all(state.run == "absent" for state in states) and elapsed.since_start >= start_timeout:
        return wire.BarrierOutcome(
            barrier.id, error="the script does not use drawbar.Run, so it cannot be asked to save"
        )
    return None
