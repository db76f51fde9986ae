"""Carries a decision out. Each answer goes into the cache, so the next pass sees what this one did."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence

from drawbar_api import names
from drawbar_api.job import TrainingJob
from drawbar_api.status import JobStatus
from drawbar_api.units import format_time
from drawbar_operator.kube.cache import Cache
from drawbar_operator.kube.client import (
    EVENTS,
    JOBS,
    JSON_PATCH,
    MERGE_PATCH,
    PODS,
    STRATEGIC_PATCH,
    Api,
    ApiError,
    Json,
)
from drawbar_operator.lifecycle import Action, Create, Delete, DeleteJob, Event, Relabel, Ungate
from drawbar_operator.pods.binding import UNGATE_PATCH
from drawbar_operator.pods.template import owner_reference
from drawbar_operator.pods.worker import worker_label

log = logging.getLogger(__name__)

REQUESTS_AT_ONCE = 32
_EVENT_BACKLOG = 2000


class CreationRefused(Exception):
    def __init__(self, error: ApiError) -> None:
        self.error = error


class Effects:
    def __init__(self, api: Api, cache: Cache) -> None:
        self._api, self._cache = api, cache
        self._events: asyncio.Queue[Json] = asyncio.Queue(_EVENT_BACKLOG)

    async def store_status(self, job: TrainingJob, status: JobStatus) -> bool:
        """False if the job has changed since it was read."""
        namespace, name = job.metadata.namespace, job.metadata.name
        patch = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": job.metadata.resource_version},
            {"op": "add", "path": "/status", "value": status.to_json()},
        ]
        try:
            stored = await self._api.patch(JOBS, f"{JOBS.path(namespace, name)}/status", patch, JSON_PATCH)
        except ApiError as error:
            if error.code != 409:
                raise
            stored = None
        current = stored or await self._api.find(JOBS, namespace, name)
        if current:
            self._cache.put(JOBS, current)
        if current is None or current["metadata"]["uid"] != job.metadata.uid:
            self._cache.remove(JOBS, job.metadata.uid)
        return stored is not None

    async def apply(
        self, job: TrainingJob, actions: Sequence[Action], pod_for: Callable[[Create], Json]
    ) -> None:
        """Stops at the first error, once the requests under way have ended."""
        # Deletions first, since they may free a quota that the creations need.
        pending = sorted(actions, key=lambda action: isinstance(action, Delete))
        errors: list[Exception] = []

        async def work() -> None:
            while pending and not errors:
                action = pending.pop()
                try:
                    await self._apply(job, action, pod_for)
                except ApiError as error:
                    refused = isinstance(action, Create) and (error.is_refusal or error.is_server_fault)
                    errors.append(CreationRefused(error) if refused else error)

        await asyncio.gather(*(work() for _ in range(min(len(pending), REQUESTS_AT_ONCE))))
        if errors:
            raise errors[0]

    async def _apply(self, job: TrainingJob, action: Action, pod_for: Callable[[Create], Json]) -> None:
        api, namespace = self._api, job.metadata.namespace
        pod: Json | None = None
        match action:
            case Create():
                pod = await api.create(PODS, namespace, pod_for(action))
            case Ungate(name):
                pod = await api.patch(PODS, PODS.path(namespace, name), UNGATE_PATCH, STRATEGIC_PATCH)
            case Relabel(name, index):
                labels = {"metadata": {"labels": {names.WORKER_LABEL: worker_label(index)}}}
                pod = await api.patch(PODS, PODS.path(namespace, name), labels, MERGE_PATCH)
            case Delete(name, grace):
                pod = await api.delete(
                    PODS, namespace, name, {"gracePeriodSeconds": max(1, math.ceil(grace))}
                )
            case DeleteJob():
                await api.delete(
                    JOBS, namespace, job.metadata.name, {"preconditions": {"uid": job.metadata.uid}}
                )
                self._cache.remove(JOBS, job.metadata.uid)
        if pod and pod.get("kind") == "Pod":
            self._cache.put(PODS, pod)
        elif isinstance(action, Ungate | Relabel | Delete):
            # It was gone already, and the watch has not said so yet.
            for owned in list(self._cache.pods_by_job.get(job.metadata.uid, {}).values()):
                if owned.pod.name == action.name:
                    self._cache.remove(PODS, owned.uid)

    def announce(self, job: TrainingJob, events: Sequence[Event]) -> None:
        """Events are for people, so recovery never waits for them."""
        involved = owner_reference(job) | {"namespace": job.metadata.namespace}
        del involved["controller"]
        for event in events:
            log.info("%s: %s: %s", job.full_name, event.reason, event.message)
            now = format_time(time.time())
            body = {
                "metadata": {"name": f"{job.metadata.name}.{time.time_ns():x}"},
                "involvedObject": involved,
                "type": "Warning" if event.warning else "Normal",
                "reason": event.reason,
                "message": event.message,
                "source": {"component": "drawbar"},
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            }
            if not self._events.full():
                self._events.put_nowait(body)

    async def post_events(self) -> None:
        while True:
            body = await self._events.get()
            try:
                await self._api.create(EVENTS, body["involvedObject"]["namespace"], body)
            except ApiError as error:
                log.warning("Cannot record an event: %s", error)
