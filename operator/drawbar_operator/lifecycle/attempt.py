"""Starts an attempt, watches it, and ends it."""

from drawbar_api.status import ActiveAttempt, Interruption
from drawbar_api.units import format_duration, format_time, parse_duration
from drawbar_operator.lifecycle import (
    casualties,
    failures,
    nodes,
    progress,
    requests,
    signals,
    stops,
    stragglers,
)
from drawbar_operator.lifecycle.causes import Cause, Member, first_cause, roll_call, where
from drawbar_operator.lifecycle.draft import Draft
from drawbar_operator.lifecycle.model import Pod, Problem
from drawbar_operator.lifecycle.silence import is_heard

# Ranks that outlive SIGKILL for this long are stuck in the kernel, and their pod is replaced.
_HALT_SECONDS = 60
_MAX_REASONS = 32


def start(draft: Draft, workers: list[Pod]) -> None:
    status, leader = draft.status, workers[0]
    status.attempt += 1
    status.resumed_from = None
    if status.start_time is None:
        draft.close_period()
        status.start_time = format_time(draft.now)
    draft.control.active = ActiveAttempt(
        members=[pod.id for pod in workers],
        revision=draft.revision,
        has_agents=draft.has_agents,
        master_addr=leader.ip,
        master_port=leader.report.port if leader.report else 0,
        since=draft.now,
    )
    draft.note("Started", f"Attempt {status.attempt} started on {len(workers)} worker(s)")
    _describe(draft, draft.control.active)


def watch(draft: Draft, active: ActiveAttempt) -> None:
    members = roll_call(draft, stopping=active.stop is not None)
    fates = {member.fate for member in members}
    if fates == {"Succeeded"}:
        _close(draft)
        draft.enter("Succeeded", Problem("Completed", ""))
        draft.note("Succeeded", "Every worker finished")
        return
    if not active.has_agents and active.stop is None and (cause := _false_start(draft, active)):
        _end(draft, members, cause)
        return
    requests.collect_answer(draft, active)
    broken = bool(fates & {"Failed", "Halted", "Lost"})
    if active.stop is None:
        stops.begin_if_due(draft, active, members, broken)
    planned = stops.cause_of(active.stop, members) if active.stop else None

    stopped = planned is not None and not fates & {"Pending", "Running"}
    if (broken or stopped) and active.halting_since is None:
        active.halting_since = draft.now
    if active.halting_since is not None:
        _halt(draft, active.halting_since, members, planned)
    elif active.stop and planned:
        grace = parse_duration(draft.spec.recovery.grace_period)
        if draft.now - max(active.stop.since, draft.world.listening_since) > grace:
            message = f"The ranks did not stop within {format_duration(grace)}, and are killed"
            draft.note("GracePeriodExceeded", message, warning=True)
            _end(draft, members, planned)
        else:
            stops.carry_on(draft, planned)
    else:
        _describe(draft, active)
        requests.ask_if_due(draft, active)
        stragglers.watch(draft, active)
        failures.forgive_after_long_run(draft, active)


def _false_start(draft: Draft, active: ActiveAttempt) -> Cause | None:
    """A PerPod attempt begins before its pods do, and one of them may never start."""
    pods = [pod for pod in draft.members() if pod and not pod.leaving]
    if active.running or active.revision != draft.revision or not casualties.unready(draft, pods):
        return None
    failure = casualties.clear_away(draft, pods)
    unfit = next((pod for pod in pods if pod.id in draft.retired), None)
    if failure or unfit is None:
        return failure
    message = f"{where(unfit.index, unfit)} did not start"
    return Cause("NotStarted", message, worker=unfit.index, node=unfit.node)


def _halt(draft: Draft, since: float, members: list[Member], planned: Cause | None) -> None:
    """Hears every agent out before it names a cause: the first to report is often only a victim."""
    cause = first_cause(draft, members, planned)
    running = [member.pod for member in members if member.pod and member.fate == "Running"]
    # A new operator has not yet heard from the agents whose ranks ran without it.
    running += [m.pod for m in members if m.pod and m.fate == "Pending" and not is_heard(draft, m.pod)]
    certain = any(member.fate == "Lost" for member in members) or not draft.has_agents
    if running and not certain:
        if draft.now - max(since, draft.world.listening_since) <= _HALT_SECONDS:
            draft.hung = any(member.failure and member.failure.reason == "Hang" for member in members)
            draft.warning = f"halting the ranks: {cause.message}"
            return
        draft.retire(*running)
    if signals.awaits_word(cause, members, draft.now - since):
        stops.carry_on(draft, cause)
        return
    _end(draft, members, cause)


def _end(draft: Draft, members: list[Member], cause: Cause) -> None:
    stop = draft.control.active.stop if draft.control.active else None
    draft.retire(*(m.pod for m in members if m.pod and (m.pod.exit or not draft.has_agents)))
    _close(draft)
    for member in members:
        if member.pod and member.silent:
            draft.retire(member.pod)
            nodes.avoid_lost(draft, member.pod.node)
    if stop:
        draft.retire(*(draft.pods[id] for id in stop.give_up if id in draft.pods))
    interrupt(draft, cause)


def _close(draft: Draft) -> None:
    control = draft.control
    control.active = draft.status.straggler = None
    control.earlier_saving_seconds += control.saving_seconds
    control.saving_seconds = 0
    if draft.status.progress:
        draft.status.progress.tokens_per_second = None


def interrupt(draft: Draft, cause: Cause) -> None:
    """Records why training stopped, or could not start, and what that costs the job."""
    status, restarts = draft.status, draft.status.restarts
    status.last_interruption = Interruption(
        time=format_time(draft.now),
        reason=cause.reason,
        message=cause.message,
        log_tail=cause.log_tail,
        worker=cause.worker,
        node=cause.node,
        exit_code=cause.exit_code,
    )
    progress.count_lost_steps(draft)
    if draft.control.interrupted_at is None:
        draft.control.interrupted_at = draft.now
    # Scripts choose the reasons of their fatal errors, and each reason is a series in the metrics.
    known = cause.reason in restarts.reasons or len(restarts.reasons) < _MAX_REASONS
    reason = cause.reason if known else "Other"
    restarts.reasons[reason] = restarts.reasons.get(reason, 0) + 1
    draft.note(cause.reason, f"Training was interrupted: {cause.message}", warning=cause.own_fault)
    draft.enter("Recovering", Problem(cause.reason, cause.message))
    if cause.own_fault:
        restarts.failures += 1
        failures.spend_budget(draft, cause)
    else:
        restarts.disruptions += 1
    if status.finished:
        # The pods that ended a job stay, for their logs.
        draft.retired -= {pod.id for pod in draft.pods.values() if pod.exit}


def _describe(draft: Draft, active: ActiveAttempt) -> None:
    pods = [pod for pod in draft.members() if pod]
    if not active.has_agents and (unready := casualties.unready(draft, pods)):
        draft.enter(draft.phase_before_running, casualties.waiting_for(unready, len(pods)))
        return
    reports = [draft.report_of(pod) for pod in pods]
    heard = [report for report in reports if report]
    if not active.running:
        reports_steps = draft.expects_steps or any(r.uses_run for r in heard)
        under_way = len(heard) == len(reports) and (active.resumed or not reports_steps)
        active.running = under_way or not draft.has_agents
        if active.running and not reports_steps:
            draft.control.interrupted_at = None
    if active.running:
        draft.enter("Running")
        return
    activity = next((report.activity for report in heard if report.activity), "starting the ranks")
    draft.enter(
        draft.phase_before_running, Problem("StartingRanks", f"attempt {draft.status.attempt}: {activity}")
    )
