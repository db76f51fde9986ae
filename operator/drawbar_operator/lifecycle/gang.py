"""Asks placement for pods, and turns its answer into actions."""

from drawbar_api.job import TrainingJob
from drawbar_api.status import ActiveAttempt
from drawbar_operator.lifecycle import casualties, nodes, stops
from drawbar_operator.lifecycle.causes import Cause
from drawbar_operator.lifecycle.draft import Draft
from drawbar_operator.lifecycle.model import Create, Need, Offer, Pod, Problem, Relabel, Ungate
from drawbar_operator.placement import Grant, Preempted, Slot

AWAITING_PLACEMENT = Problem("Pending", "waiting to be placed")

# With an index and a serial, the pod's name still fits a host name.
_NAME_PREFIX = 44


def new_pods(job: TrainingJob, grant: Grant, serial: str) -> list[Create]:
    prefix = job.metadata.name[:_NAME_PREFIX].rstrip(".-")
    slots: list[tuple[str, int | None, Slot]] = [(str(i), i, slot) for i, slot in enumerate(grant.workers)]
    slots += [(f"spare{number}", None, slot) for number, slot in enumerate(grant.spares)]
    return [Create(f"{prefix}-{part}-{serial}", i, slot.node) for part, i, slot in slots if slot.pod is None]


def lineup(draft: Draft) -> dict[int, Pod]:
    """The held pods by index. Where an interrupted pass left two with one index, the older stays."""
    members = set(draft.control.active.members) if draft.control.active else set()
    workers: dict[int, Pod] = {}
    for pod in sorted(draft.held(), key=lambda pod: (pod.id not in members, pod.created, pod.name)):
        if pod.index is not None and workers.setdefault(pod.index, pod) is not pod:
            draft.retire(pod)
    return workers


def is_whole(workers: dict[int, Pod], size: int) -> bool:
    return size > 0 and workers.keys() == set(range(size))


def ask(draft: Draft, workers: dict[int, Pod], may_grow: bool) -> Offer | None:
    """States the job's need, and returns placement's answer if it has one to exactly that."""
    active = draft.control.active
    promised = draft.retired | set(active.stop.give_up if active and active.stop else ())
    avoid = nodes.to_avoid(draft)
    spares = [pod for pod in draft.held() if pod.index is None and pod.node != draft.control.suspect]
    draft.need = Need(
        workers={index: Slot(pod.node, pod.name) for index, pod in sorted(workers.items())},
        spares=tuple(Slot(pod.node, pod.name) for pod in sorted(spares, key=lambda pod: pod.name)),
        running=active is not None,
        may_grow=may_grow,
        leaving=frozenset(
            pod.name
            for pod in draft.pods.values()
            if not (pod.deleting or pod.gone) and (pod.leaving or pod.id in promised)
        ),
        avoid=avoid,
        generation=draft.job.metadata.generation,
    )
    offer = draft.world.offer
    return offer if offer and offer.need == draft.need else None


def accept(draft: Draft, offer: Offer, grant: Grant) -> None:
    wanted: dict[str | None, int | None] = {slot.pod: None for slot in grant.spares}
    wanted |= {slot.pod: index for index, slot in enumerate(grant.workers)}
    for pod in draft.held():
        if pod.name not in wanted:
            draft.retire(pod)
        elif wanted[pod.name] != pod.index:
            draft.actions.append(Relabel(pod.name, wanted[pod.name]))
            if pod.index is None:
                draft.note("SpareUsed", f"The spare on {pod.node} becomes worker {wanted[pod.name]}")
    draft.actions += new_pods(draft.job, grant, offer.serial)
    record_size(draft, offer)
    draft.need = None  # out of date: the next pass sees the new pods


def record_size(draft: Draft, offer: Offer) -> None:
    draft.status.placement, draft.control.sized_for = offer.summary, draft.revision


def lift_gates(draft: Draft) -> None:
    draft.actions += [Ungate(pod.name) for pod in draft.held() if pod.gated]


def give_way(draft: Draft, preempted: Preempted) -> None:
    active = draft.control.active
    pods = [pod for pod in draft.held() if pod.name in preempted.pods]
    training = [pod for pod in pods if active and pod.id in active.members]
    draft.retire(*(pod for pod in pods if not (active and pod.id in active.members)))
    message = f"{preempted.by} comes first, and needs the room of {len(pods)} of the job's pods"
    if active and training:
        stops.begin(draft, active, Cause("Preempted", message), training)
    else:
        draft.note("Preempted", message)


def tend_while_running(draft: Draft, active: ActiveAttempt) -> None:
    """Keeps spares at the ready, and grows the job: new pods first, and a stop once they are warm."""
    members = set(active.members)
    undisturbed = active.stop is None and active.halting_since is None
    if active.revision == draft.revision:
        casualties.clear_away(draft, [pod for pod in draft.held() if pod.id not in members])
    workers = lineup(draft)
    newcomers = [pod for pod in workers.values() if pod.id not in members]
    placed = draft.status.placement.workers if draft.status.placement else 0
    if newcomers and undisturbed and not is_whole(workers, placed):
        draft.retire(*newcomers)
        newcomers = []
    # Members that are leaving still hold their places until the barrier.
    workers = {i: pod for i, pod in enumerate(draft.members()) if pod} | lineup(draft)

    settled = active.running and draft.now - active.since >= draft.world.timings.grow_after
    can_create = undisturbed and draft.world.blocker is None and active.revision == draft.revision
    saves = draft.spec.checkpoint is not None and draft.has_agents
    may_grow = can_create and settled and saves and not newcomers
    offer = ask(draft, workers, may_grow)
    if not undisturbed:
        return
    if offer and isinstance(offer.outcome, Preempted):
        give_way(draft, offer.outcome)
        ask(draft, workers | lineup(draft), may_grow=False)
    elif offer and isinstance(offer.outcome, Grant) and can_create:
        accept(draft, offer, offer.outcome)
    else:
        if offer and offer.outcome is None and can_create:
            record_size(draft, offer)
        lift_gates(draft)
        if newcomers and not casualties.unready(draft, newcomers):
            message = f"growing from {len(members)} to {len(workers)} workers"
            stops.begin(draft, active, Cause("Resized", message))
