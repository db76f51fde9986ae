"""Feeds the cache from kopf's watches, and audits them against lists.

kopf runs in a thread of its own. On a shared loop it would take over the signals, and cancel every
other task when it stops. Its handlers only pass events on, so it writes nothing to any object.
"""

import asyncio
import contextlib
import logging
import os
import threading
from typing import Any

import kopf

from drawbar_operator.kube.cache import WATCHED, Cache
from drawbar_operator.kube.client import Api, ApiError, Json, Resource
from drawbar_operator.metrics.vitals import Vitals

log = logging.getLogger(__name__)

_CATCH_UP_SECONDS = 10
_AUDITS_BEFORE_GIVING_UP = 3


class _NoDiffs(kopf.DiffBaseStorage):
    """kopf copies and compares every event's object, for handlers of changes. There are none here."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        pass


class Watcher:
    def __init__(self, api: Api, cache: Cache, vitals: Vitals, audit_seconds: float) -> None:
        self._api, self._cache, self._vitals, self._audit_seconds = api, cache, vitals, audit_seconds
        self._loop = asyncio.get_running_loop()
        self._restart = threading.Event()
        self._relisted = asyncio.Event()
        self._failed_audits = 0

    @property
    def is_stuck(self) -> bool:
        """Restarting the watches has not helped."""
        return self._failed_audits >= _AUDITS_BEFORE_GIVING_UP

    async def run(self) -> None:
        threading.Thread(target=self._run_kopf_forever, name="kopf", daemon=True).start()
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._relisted.wait(), self._audit_seconds)
            await asyncio.sleep(1)
            self._relisted.clear()
            self._cache.forget_long_deleted()
            try:
                await self._audit()
            except ApiError as error:
                log.warning("Cannot audit the watches: %s", error)

    async def resync(self) -> None:
        """Brings the cache up to the present, whatever the watches are doing."""
        for resource in WATCHED:
            await self._list(resource, whole=True)

    async def _list(self, resource: Resource, whole: bool) -> dict[str, int]:
        versions: dict[str, int] = {}
        async for page in self._api.pages(resource, metadata_only=not whole):
            for item in page["items"] or []:
                versions[item["metadata"]["uid"]] = int(item["metadata"]["resourceVersion"])
                if whole:
                    self._cache.put(resource, item)
        self._cache.keep_only(resource, set(versions), int(page["metadata"]["resourceVersion"]))
        return versions

    async def _audit(self) -> None:
        listed = {resource: await self._list(resource, whole=False) for resource in WATCHED}
        for _ in range(_CATCH_UP_SECONDS):
            behind = [
                resource.plural
                for resource, versions in listed.items()
                if any(self._cache.is_behind(resource, *entry) for entry in versions.items())
            ]
            if not behind:
                self._failed_audits = 0
                return
            await asyncio.sleep(1)
        log.error("The watch on %s is stuck; starting it again", ", ".join(behind))
        self._failed_audits += 1
        self._vitals.stuck_watches.inc()
        self._restart.set()
        await self.resync()

    def _receive(self, resource: Resource, kind: str | None, raw: Json) -> None:
        self._cache.put(resource, raw)
        if kind == "DELETED":
            self._cache.remove(resource, raw["metadata"]["uid"])
        elif kind is None:
            self._relisted.set()

    def _registry(self) -> kopf.OperatorRegistry:
        registry = kopf.OperatorRegistry()
        login = kopf.login_with_kubeconfig if "KUBECONFIG" in os.environ else kopf.login_with_service_account
        kopf.on.login(registry=registry)(login)
        for resource in WATCHED:

            async def pass_on(event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
                self._loop.call_soon_threadsafe(self._receive, param, event["type"], dict(event["object"]))

            watch = kopf.on.event(resource.api_version, resource.plural, param=resource, registry=registry)
            watch(pass_on)
        return registry

    def _run_kopf_forever(self) -> None:
        while not self._loop.is_closed():
            settings = kopf.OperatorSettings()
            settings.posting.enabled = False
            settings.persistence.diffbase_storage = _NoDiffs()
            settings.scanning.disabled = True
            settings.watching.chunk_size = 500
            settings.watching.reconnect_backoff = 1
            settings.networking.connect_timeout = 5
            settings.networking.error_backoffs = (1, 1, 2)
            settings.queueing.idle_timeout = 0.5
            settings.process.ultimate_exiting_timeout = None
            self._restart = threading.Event()
            try:
                asyncio.run(
                    kopf.operator(
                        registry=self._registry(),
                        settings=settings,
                        standalone=True,
                        clusterwide=True,
                        stop_flag=self._restart,
                    )
                )
            except Exception as error:
                log.warning("The watches stopped, and start again: %r", error)
            threading.Event().wait(1)
