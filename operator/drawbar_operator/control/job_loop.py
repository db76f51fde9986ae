"""One job's loop: look, decide, store the status, and only then act.

Each job has its own, so that a slow or broken job holds up no other.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace

from drawbar_api.job import TrainingJob
from drawbar_api.units import parse_duration
from drawbar_operator import lifecycle
from drawbar_operator.control import pod_factory
from drawbar_operator.control.clearance import Clearance
from drawbar_operator.control.context import Context
from drawbar_operator.kube.client import ApiError, Json
from drawbar_operator.kube.effects import CreationRefused
from drawbar_operator.kube.pod_view import OwnedPod
from drawbar_operator.placement import Grant, Usage

log = logging.getLogger(__name__)

_TICK_SECONDS = 1
_RESTING_TICK_SECONDS = 2.5
_LONGEST_PAUSE = 10
# Between two writes of status, while someone is likely to be watching its message.
_STARTING_SECONDS = 2


class JobLoop:
    def __init__(self, context: Context, job: TrainingJob) -> None:
        self._context = context
        self._timings = context.settings.timings()
        self._progress_seconds = parse_duration(context.settings.progress_interval)
        self._wake = asyncio.Event()
        self._stored_status, self._stored_at = job.status, 0.0
        self._seen_started: dict[str, float] = {}
        self.job = job  # with the latest status, stored or not
        self.looked = asyncio.Event()  # its first pass is over
        self.clearance = Clearance(context)
        self.need: lifecycle.Need | None = None
        self.offer: lifecycle.Offer | None = None
        # The room of pods that were granted and are not yet in the cache.
        self.reserved: list[Usage] = []

    def wake(self) -> None:
        self._wake.set()

    @property
    def has_grant(self) -> bool:
        return self.offer is not None and isinstance(self.offer.outcome, Grant)

    async def run(self) -> None:
        errors = 0
        while True:
            self._wake.clear()
            try:
                with self._context.vitals.pass_seconds.time():
                    busy_seconds = await self._pass()
                errors = 0
                self.looked.set()
            except Exception as error:
                expected = isinstance(error, ApiError)
                log.warning("%s: %s", self.job.full_name, error, exc_info=not expected)
                self._context.vitals.errors.inc()
                errors += 1
                await asyncio.sleep(min(0.2 * 2 ** min(errors, 10), _LONGEST_PAUSE))
                self._context.placement_wanted.set()
                continue
            # A large job's events come in thousands: let them gather, and let other jobs have a turn.
            await asyncio.sleep(2 * busy_seconds)
            resting = self.job.status.phase in ("Queued", "Suspended", "Succeeded", "Failed")
            pause = _RESTING_TICK_SECONDS if resting else _TICK_SECONDS
            tick = asyncio.get_running_loop().call_later(pause, self._context.ticks.put_nowait, self.wake)
            await self._wake.wait()
            tick.cancel()

    async def _pass(self) -> float:
        """Returns the processor time that deciding took."""
        context, status = self._context, self.job.status
        stored = context.cache.jobs[self.job.metadata.uid]
        edited = stored.job.metadata.generation != status.observed_generation
        if status.phase != "Succeeded" and (edited or not status.finished):
            await self.clearance.refresh(stored, status.phase == "Queued", context.now())

        started, offer, now = time.thread_time(), self.offer, context.now()
        job = stored.job.model_copy(update={"status": status})
        owned = self._owned_pods()
        self._seen_started = {
            pod.uid: self._seen_started.get(pod.uid, now) for pod in owned if pod.pod.started
        }
        world = lifecycle.World(
            job=job,
            pods=[self._view(pod) for pod in owned],
            now=now,
            listening_since=context.listening_since,
            offer=offer,
            blocker=self.clearance.blocker(job, now),
            timings=self._timings,
        )
        decision = lifecycle.decide(world)
        busy_seconds = time.thread_time() - started
        try:
            if await self._store(job, decision, now):
                await self._act(world, decision, owned)
            else:
                self.wake()
                context.placement_wanted.set()
        finally:
            if self.offer is offer and self.has_grant:
                self.offer, self.reserved = None, []
        return busy_seconds

    def _owned_pods(self) -> list[OwnedPod]:
        pods = self._context.cache.pods_by_job.get(self.job.metadata.uid, {}).values()
        # Anyone can write an owner reference, but only in a namespace of their own.
        return [owned for owned in pods if owned.namespace == self.job.metadata.namespace]

    def _view(self, owned: OwnedPod) -> lifecycle.Pod:
        node, link = self._context.cache.nodes.get(owned.pod.node), self._context.agents.links.get(owned.uid)
        return replace(
            owned.pod,
            node_ready=node is not None and node.ready,
            node_fault=node.fault if node else None,
            report=link.report if link else None,
            heard_at=link.heard_at if link else 0,
            connected=link is not None and link.writer is not None,
            connected_at=link.connected_at if link else 0,
            seen_started_at=self._seen_started.get(owned.uid),
        )

    async def _store(self, job: TrainingJob, decision: lifecycle.Decision, now: float) -> bool:
        status = decision.status
        starting = status.phase in ("Starting", "Recovering")
        due = now - self._stored_at >= min(
            self._progress_seconds, _STARTING_SECONDS if starting else math.inf
        )
        if status != self._stored_status and (due or lifecycle.is_urgent(self._stored_status, status)):
            if not await self._context.effects.store_status(job, status):
                return False
            self._stored_status, self._stored_at = status, now
        self.job = job.model_copy(update={"status": status})
        return True

    async def _act(self, world: lifecycle.World, decision: lifecycle.Decision, owned: list[OwnedPod]) -> None:
        context, active = self._context, decision.status.control.active
        for pod in owned:
            if directive := decision.directives.get(pod.pod.id):
                context.agents.direct(pod.uid, directive)
        context.effects.announce(self.job, decision.events)
        had_need = self.need is not None
        if decision.need != self.need:
            self.need = decision.need
            context.placement_wanted.set()
        members = set(active.members if active else ())
        done_with = [pod.uid for pod in owned if pod.pod.gone and pod.pod.id not in members]
        context.cache.forget_pods(done_with)
        for uid in done_with:
            context.agents.forget(uid)
        if decision.actions:
            await self._apply(world, decision)
        moved_on = decision.status.phase != world.job.status.phase or (had_need and decision.need is None)
        if decision.actions or decision.events or moved_on:
            self.wake()  # one step often makes the next possible

    async def _apply(self, world: lifecycle.World, decision: lifecycle.Decision) -> None:
        context, offer = self._context, world.offer
        creates = any(isinstance(action, lifecycle.Create) for action in decision.actions)
        pod_for: Callable[[lifecycle.Create], Json] = pod_factory.no_pods
        try:
            if creates and offer and isinstance(offer.outcome, Grant):
                pod_for = await pod_factory.prepare(context, self.job, offer.outcome, offer.serial)
            await context.effects.apply(self.job, decision.actions, pod_for)
        except CreationRefused as refused:
            self.clearance.note_refusal(refused.error, any(pod.started for pod in world.pods), world.now)
            if self.clearance.blocker(self.job, world.now) is None:
                raise refused.error from None
        else:
            if creates:
                self.clearance.note_creation()
