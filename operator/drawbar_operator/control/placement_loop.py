"""The one loop that hands out room, so that no GPU is promised twice."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, replace

from drawbar_api.status import PlacementStatus
from drawbar_api.units import parse_time
from drawbar_operator.control.context import Context
from drawbar_operator.control.job_loop import JobLoop
from drawbar_operator.kube.preflight import Cleared
from drawbar_operator.lifecycle import Need, Offer, new_pods
from drawbar_operator.lifecycle.nodes import SHARED_REASONS
from drawbar_operator.placement import Decision, Demand, Grant, Node, Usage, schedule, summarize

log = logging.getLogger(__name__)

# With no event at all: a terminating pod can overstay its grace.
_PERIOD_SECONDS = 5


class PlacementLoop:
    def __init__(self, context: Context, loops: Mapping[str, JobLoop]) -> None:
        self._context, self._loops = context, loops

    async def run(self) -> None:
        wanted = self._context.placement_wanted
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PERIOD_SECONDS):
                    await wanted.wait()
            wanted.clear()
            started = time.thread_time()
            try:
                with self._context.vitals.placement_seconds.time():
                    self._pass()
            except Exception:
                log.exception("Placement failed")
                self._context.vitals.errors.inc()
            await asyncio.sleep(3 * (time.thread_time() - started))

    def _pass(self) -> None:
        cache, avoided = self._context.cache, self._avoided_by_namespace()
        asking = [
            (
                loop,
                loop.need,
                _demand(loop.clearance.cleared, loop.need, avoided[loop.job.metadata.namespace]),
            )
            for loop in self._loops.values()
            if loop.need and loop.clearance.cleared and not loop.has_grant
        ]
        usage = list(cache.usage.values())
        for uid, loop in self._loops.items():
            if loop.reserved:
                created = {owned.pod.name for owned in cache.pods_by_job.get(uid, {}).values()}
                usage += [pod for pod in loop.reserved if pod.name not in created]
        demands = [demand for _, _, demand in asking]
        outcomes = schedule(demands, cache.nodes.values(), usage, self._context.now())
        for loop, need, demand in asking:
            self._offer(loop, need, demand, outcomes.get(demand.key))

    def _avoided_by_namespace(self) -> defaultdict[str, frozenset[str]]:
        """No wider, since a job can fake the evidence."""
        avoided: defaultdict[str, frozenset[str]] = defaultdict(frozenset)
        for loop in self._loops.values():
            if entries := loop.job.status.avoided_nodes:
                avoided[loop.job.metadata.namespace] |= {
                    e.node for e in entries if e.reason in SHARED_REASONS
                }
        return avoided

    def _offer(self, loop: JobLoop, need: Need, demand: Demand, outcome: Decision | None) -> None:
        if loop.offer and (loop.offer.need, loop.offer.outcome) == (need, outcome):
            return
        slots = outcome if isinstance(outcome, Grant) else Grant(tuple(need.workers.values()), need.spares)
        nodes = [self._context.cache.nodes.get(slot.node) or Node(slot.node) for slot in slots.workers]
        known = [node for node in nodes if node.path]
        summary = PlacementStatus(**asdict(summarize(demand.request, known)), spares=len(slots.spares))
        summary.workers = len(nodes)
        loop.offer = Offer(need, outcome, summary)
        if isinstance(outcome, Grant):
            loop.offer = replace(loop.offer, serial=secrets.token_hex(3))
            namespace, resources = loop.job.metadata.namespace, dict(demand.request.worker.resources)
            loop.reserved = [
                Usage(namespace, pod.name, pod.node, resources, demand.key)
                for pod in new_pods(loop.job, outcome, loop.offer.serial)
            ]
        loop.wake()


def _demand(cleared: Cleared, need: Need, avoided: frozenset[str]) -> Demand:
    metadata = cleared.job.metadata
    return Demand(
        key=metadata.uid,
        name=cleared.job.full_name,
        request=cleared.request(need.avoid | avoided),
        priority=cleared.priority,
        created=parse_time(metadata.creation_timestamp) if metadata.creation_timestamp else 0,
        may_preempt=cleared.may_preempt,
        workers=need.workers,
        spares=need.spares,
        running=need.running,
        may_grow=need.may_grow,
        leaving=need.leaving,
    )
