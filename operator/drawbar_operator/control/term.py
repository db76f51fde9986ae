"""One term of leadership. It starts from the API server and the agents alone, and keeps nothing after."""

import asyncio
from collections.abc import Iterator

from drawbar_api import wire
from drawbar_api.job import TrainingJob
from drawbar_operator.channel.server import HELLO_SECONDS, AgentServer
from drawbar_operator.channel.tls import Identity
from drawbar_operator.control.context import Context
from drawbar_operator.control.folders import FolderClaims
from drawbar_operator.control.job_loop import JobLoop
from drawbar_operator.control.placement_loop import PlacementLoop
from drawbar_operator.kube.cache import Cache
from drawbar_operator.kube.client import Api
from drawbar_operator.kube.credentials import pod_of_token
from drawbar_operator.kube.effects import Effects
from drawbar_operator.metrics.vitals import Vitals
from drawbar_operator.settings import Settings

_REVIEWS_AT_ONCE = 16
_FIRST_LOOK_SECONDS = 10
_BETWEEN_TICKS_SECONDS = 0.002


class Term:
    def __init__(
        self, settings: Settings, api: Api, cache: Cache, vitals: Vitals, identity: Identity
    ) -> None:
        self._identity = identity
        self._loops: dict[str, JobLoop] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._reviews = asyncio.Semaphore(_REVIEWS_AT_ONCE)
        self._context = Context(
            settings=settings,
            pod_settings=settings.pod_settings(identity.certificate),
            api=api,
            cache=cache,
            effects=Effects(api, cache),
            agents=AgentServer(
                self._identify, self._on_news, lambda why: vitals.agent_refusals.labels(why).inc()
            ),
            vitals=vitals,
            folders=FolderClaims(cache.jobs),
        )

    def jobs(self) -> Iterator[TrainingJob]:
        return (loop.job for loop in list(self._loops.values()))

    async def run(self) -> None:
        context, cache = self._context, self._context.cache
        # Only the leader listens: an agent that reaches a standby is refused, and dials again.
        server = await asyncio.start_server(
            context.agents.serve,
            context.settings.bind_address,
            context.settings.agent_port,
            ssl=self._identity.server_context(),
            ssl_handshake_timeout=HELLO_SECONDS,
            limit=wire.MAX_REPORT_BYTES,
            backlog=4096,
        )
        try:
            cache.on_job_change, cache.on_room_change = self._on_job_change, context.placement_wanted.set
            for uid in list(cache.jobs):
                self._on_job_change(uid)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(context.agents.keep_alive())
                tasks.create_task(context.effects.post_events())
                tasks.create_task(self._keep_house())
                tasks.create_task(self._pace_ticks())
                await self._wait_for_the_whole_queue()
                tasks.create_task(PlacementLoop(context, self._loops).run())
        finally:
            cache.on_job_change, cache.on_room_change = (lambda uid: None), (lambda: None)
            server.close()
            context.agents.close()
            context.vitals.agents.set(0)
            for task in self._tasks.values():
                task.cancel()

    async def _wait_for_the_whole_queue(self) -> None:
        """Or the job that happened to be looked at first would jump it."""
        if looks := [asyncio.create_task(loop.looked.wait()) for loop in self._loops.values()]:
            await asyncio.wait(looks, timeout=_FIRST_LOOK_SECONDS)
            for look in looks:
                look.cancel()

    def _on_job_change(self, uid: str) -> None:
        stored, loop = self._context.cache.jobs.get(uid), self._loops.get(uid)
        if stored and loop:
            loop.wake()
        elif stored:
            self._loops[uid] = JobLoop(self._context, stored.job)
            self._tasks[uid] = asyncio.create_task(self._loops[uid].run())
        elif loop:
            del self._loops[uid]
            self._tasks.pop(uid).cancel()
            self._context.folders.release(uid)
            self._context.placement_wanted.set()

    def _on_news(self, pod_uid: str) -> None:
        if owned := self._context.cache.pods.get(pod_uid):
            self._on_job_change(owned.job_uid)

    async def _identify(self, token: str) -> str | None:
        async with self._reviews:
            uid = await pod_of_token(self._context.api, token)
        owned = self._context.cache.pods.get(uid or "")
        stored = self._context.cache.jobs.get(owned.job_uid) if owned else None
        if owned and stored and not owned.pod.gone and owned.namespace == stored.job.metadata.namespace:
            return uid
        return None

    async def _pace_ticks(self) -> None:
        """With many jobs, routine looks come less often, rather than delay recoveries and the Lease."""
        while True:
            wake = await self._context.ticks.get()
            wake()
            await asyncio.sleep(_BETWEEN_TICKS_SECONDS)

    async def _keep_house(self) -> None:
        context, cache = self._context, self._context.cache
        while True:
            await asyncio.sleep(1)
            context.now()
            orphans = [uid for uid, o in cache.pods.items() if o.pod.gone and o.job_uid not in cache.jobs]
            cache.forget_pods(orphans)
            for uid in context.agents.links.keys() - cache.pods.keys():
                context.agents.forget(uid)
            context.vitals.agents.set(sum(link.writer is not None for link in context.agents.links.values()))
