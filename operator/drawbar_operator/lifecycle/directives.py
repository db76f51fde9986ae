"""What each agent should be doing, derived from the status alone."""

from dataclasses import replace

from drawbar_api import wire
from drawbar_api.units import parse_duration
from drawbar_operator import orders
from drawbar_operator.lifecycle import requests, stops
from drawbar_operator.lifecycle.draft import Draft

_DISMISSED = wire.Directive(exit=0)


def directives(draft: Draft) -> dict[str, wire.Directive]:
    if draft.status.finished:
        leave = wire.Directive(exit=0 if draft.status.phase == "Succeeded" else 1)
        return dict.fromkeys(draft.pods, leave)
    recovery = draft.spec.recovery
    idle = wire.Directive(
        program=orders.program(draft.spec),
        checkpointing=orders.checkpointing(draft.job, draft.world.volume_root),
        start_timeout=parse_duration(recovery.start_timeout),
        hang_timeout=parse_duration(recovery.hang_timeout),
        grace_period=parse_duration(recovery.grace_period),
        hung=draft.hung,
    )
    result = dict.fromkeys(draft.pods, _DISMISSED) | {pod.id: idle for pod in draft.held()}
    active = draft.control.active
    if active is None:
        return result
    if active.halting_since is not None:
        return result | dict.fromkeys(active.members, idle)
    barrier = None
    if active.stop:
        barrier = stops.barrier(draft)
    elif active.request:
        barrier = requests.barrier(draft, active.request)
    number, size = draft.status.attempt, len(active.members)
    for index, id in enumerate(active.members):
        attempt = wire.Attempt(number, index, size, active.master_addr, active.master_port)
        result[id] = replace(idle, attempt=attempt, barrier=barrier)
    return result
