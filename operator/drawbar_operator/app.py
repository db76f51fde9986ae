"""The operator's process: it watches and serves HTTP always, and acts while it holds the Lease."""

import asyncio
import logging
import signal
from collections.abc import Iterable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from drawbar_api.job import TrainingJob
from drawbar_api.units import parse_duration
from drawbar_operator.control.term import Term
from drawbar_operator.kube.cache import Cache
from drawbar_operator.kube.client import Api, ApiError, load_configuration
from drawbar_operator.kube.credentials import operator_identity
from drawbar_operator.kube.lease import Lease
from drawbar_operator.kube.watch import Watcher
from drawbar_operator.metrics.jobs import JobCollector
from drawbar_operator.metrics.vitals import Vitals
from drawbar_operator.settings import Settings

log = logging.getLogger(__name__)


class Operator:
    def __init__(self, settings: Settings, configuration: object) -> None:
        self._settings = settings
        self._vitals = Vitals()
        self._vitals.registry.register(JobCollector(self._jobs))
        # Connections of its own, so that a thousand pod creations cannot delay a renewal.
        self._lease_api = Api(configuration, self._vitals)
        self._lease = Lease(self._lease_api, settings.namespace, settings.name, settings.identity)
        self._api = Api(configuration, self._vitals, self._lease.is_held)
        self._cache = Cache(settings)
        self._watcher = Watcher(self._api, self._cache, self._vitals, parse_duration(settings.audit_interval))
        self._term: Term | None = None

    def _jobs(self) -> Iterable[TrainingJob]:
        return self._term.jobs() if self._term else ()

    async def run(self) -> None:
        http = await self._serve_http()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watcher.run())
                tasks.create_task(self._lead_whenever_possible())
        finally:
            await self._lease.release()
            await asyncio.gather(http.cleanup(), self._api.close(), self._lease_api.close())

    async def _lead_whenever_possible(self) -> None:
        """Losing the Lease does not end the process: after an outage, Kubernetes' back-off would delay it."""
        while True:
            await self._lease.acquire()
            log.info("Leading as %s", self._settings.identity)
            async with asyncio.TaskGroup() as tasks:
                leading = tasks.create_task(self._lead())
                await self._lease.hold()
                leading.cancel()
            log.warning("Lost the Lease; jobs train on, and recovery waits")

    async def _lead(self) -> None:
        settings = self._settings
        while True:
            try:
                identity = await operator_identity(self._api, settings.namespace, f"{settings.name}-tls")
                await self._watcher.resync()
                break
            except ApiError as error:
                log.warning("Cannot start: %s", error)
                await asyncio.sleep(1)
        self._term = Term(settings, self._api, self._cache, self._vitals, identity)
        self._vitals.leader.set(1)
        try:
            await self._term.run()
        finally:
            self._term = None
            self._vitals.leader.set(0)

    async def _serve_http(self) -> web.AppRunner:
        async def metrics(_: web.Request) -> web.Response:
            body = generate_latest(self._vitals.registry)
            return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

        async def health(_: web.Request) -> web.Response:
            if self._watcher.is_stuck:
                return web.Response(status=500, text="a watch is stuck\n")
            return web.Response(text="ok\n")

        application = web.Application()
        application.add_routes([web.get("/metrics", metrics), web.get("/healthz", health)])
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
        await runner.setup()
        await web.TCPSite(runner, self._settings.bind_address, self._settings.http_port).start()
        return runner


async def serve(settings: Settings) -> None:
    running = asyncio.create_task(Operator(settings, await load_configuration()).run())
    for signum in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signum, running.cancel)
    await asyncio.wait([running])
    if not running.cancelled():
        running.result()
