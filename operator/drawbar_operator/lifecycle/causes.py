"""What became of each worker of an attempt, and which of many mishaps came first."""

import math
import re
from dataclasses import dataclass, replace
from typing import Literal

from drawbar_api import wire
from drawbar_operator.lifecycle.draft import Draft
from drawbar_operator.lifecycle.model import Exit, Pod
from drawbar_operator.lifecycle.silence import dead_members

Fate = Literal["Pending", "Running", "Succeeded", "Stopped", "Halted", "Failed", "Lost"]

# The reason for a SIGTERM that nothing explains.
TERMINATED = "Terminated"


@dataclass(frozen=True)
class Cause:
    reason: str
    message: str
    own_fault: bool = False  # spends the failure budget
    fatal: bool = False
    worker: int | None = None
    node: str | None = None
    exit_code: int | None = None
    log_tail: str | None = None


@dataclass(frozen=True)
class Member:
    index: int
    pod: Pod | None
    fate: Fate
    failure: wire.Failure | None = None
    silent: bool = False


def where(index: int | None, pod: Pod | None) -> str:
    who = "a spare" if index is None else f"worker {index}"
    return f"{who} on {pod.node}" if pod else who


def roll_call(draft: Draft, stopping: bool) -> list[Member]:
    pods = draft.members()
    dead = dead_members(draft, [pod for pod in pods if pod])
    return [_member(draft, index, pod, dead, stopping) for index, pod in enumerate(pods)]


def _member(draft: Draft, index: int, pod: Pod | None, dead: set[str], stopping: bool) -> Member:
    if pod is None:
        return Member(index, None, "Lost")
    report = draft.report_of(pod)
    if report and report.state not in ("Idle", "Running"):
        return Member(index, pod, report.state, report.failure)
    if pod.exit and not (pod.exit.vanished or pod.exit.rejected):
        if not draft.has_agents and (stopping or pod.leaving):
            return Member(index, pod, "Stopped")
        if pod.exit.code == 0 and not draft.has_agents:
            return Member(index, pod, "Succeeded")
        if not pod.leaving:
            return Member(index, pod, "Failed", failure_of(pod.exit))
    if pod.gone and stopping and not draft.has_agents:
        return Member(index, pod, "Stopped")
    if pod.gone or pod.exit:
        return Member(index, pod, "Lost")
    if pod.id in dead:
        return Member(index, pod, "Lost", silent=True)
    return Member(index, pod, "Running" if report or not draft.has_agents else "Pending")


def failure_of(exit: Exit) -> wire.Failure:
    """For a pod that ended with no word from an agent."""
    try:
        # Ranks with no agent leave a fatal error as the container's termination message.
        return wire.decode(wire.Failure, exit.message)
    except wire.WireError:
        pass
    if exit.reason == "OOMKilled":
        reason, message = "OutOfMemory", "it went over its memory limit"
    elif exit.reason in ("Error", "Completed", ""):
        reason, message = "ExitCode", f"its container exited with code {exit.code}"
    else:
        return wire.Failure(exit.reason, exit.message, exit.time, exit_code=exit.code)
    return wire.Failure(reason, message, exit.time, exit_code=exit.code, log_tail=exit.message)


def failure_cause(index: int | None, pod: Pod, failure: wire.Failure) -> Cause:
    return Cause(
        failure.reason if re.fullmatch("[A-Z][A-Za-z0-9]{0,62}", failure.reason) else "Error",
        f"{where(index, pod)}: {failure.message}",
        own_fault=True,
        fatal=failure.fatal,
        worker=index,
        node=pod.node,
        exit_code=failure.exit_code,
        log_tail=failure.log_tail[-wire.MAX_LOG_TAIL :] or None,
    )


def departure_cause(index: int, pod: Pod | None) -> Cause:
    cause = Cause("PodDeleted", f"the pod of {where(index, pod)} was deleted", worker=index)
    if pod is None:
        return cause
    if pod.disruption:
        message = f"{where(index, pod)} was told to leave: {pod.disruption.message}"
        cause = replace(cause, reason=pod.disruption.reason, message=message)
    elif not pod.ousted and pod.exit and (pod.exit.vanished or pod.exit.rejected):
        cause = replace(cause, reason="NodeLost", message=f"the container of {where(index, pod)} vanished")
    elif not pod.ousted:
        cause = replace(cause, reason=TERMINATED, message=f"{where(index, pod)} was sent SIGTERM")
    return replace(cause, node=pod.node)


def first_cause(draft: Draft, members: list[Member], planned: Cause | None) -> Cause:
    """Peers always fail after a loss or a stop, so their exit codes are looked at last."""
    failed = [(m.index, m.pod, m.failure) for m in members if m.pod and m.failure]
    worst = min(failed, key=lambda entry: _precedence(draft, entry[2]), default=None)
    if worst and worst[2].fatal:
        return failure_cause(*worst)
    if lost := next((member for member in members if member.silent), None):
        node = lost.pod.node if lost.pod else None
        return Cause("NodeLost", f"{where(lost.index, lost.pod)} went silent", worker=lost.index, node=node)
    if planned:
        return planned
    if lost := next((member for member in members if member.fate == "Lost"), None):
        return departure_cause(lost.index, lost.pod)
    if worst:
        return failure_cause(*worst)
    return Cause("Halted", "the ranks were stopped for a failure whose report was lost")


def _precedence(draft: Draft, failure: wire.Failure) -> tuple[float, ...]:
    listed = failure.exit_code in draft.spec.recovery.fail_on_exit_codes
    entered = math.inf if failure.collectives is None else failure.collectives
    return (
        not failure.fatal,
        failure.secondary,
        not listed,
        failure.reason == "ExitCode",
        entered,
        failure.time,
    )
