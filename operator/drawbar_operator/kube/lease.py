"""Leader election: only the holder of the Lease acts.

A holder stops acting well before anyone else may take over, by its own clock and whether or not the
API server answers. Others count from when they last saw the Lease change, so no two clocks are compared.
"""

import asyncio
import logging
import time
from datetime import UTC, datetime

from drawbar_operator.kube.client import LEASES, Api, ApiError, Json

log = logging.getLogger(__name__)

DURATION = 15
_ACT_FOR = 10
_RENEW_EVERY = 3
_RETRY_EVERY = 1


class Lease:
    def __init__(self, api: Api, namespace: str, name: str, identity: str) -> None:
        self._api, self._namespace, self._name, self._identity = api, namespace, name, identity
        self._lease: Json = {}
        self._unchanged_since = 0.0
        self._held_until = 0.0

    def is_held(self) -> bool:
        return time.monotonic() < self._held_until

    async def acquire(self) -> None:
        while not await self._try_to_hold():  # noqa: ASYNC110 (nothing announces a lapse)
            await asyncio.sleep(_RETRY_EVERY)

    async def hold(self) -> None:
        """Returns when the Lease can no longer be counted on."""
        renewed = True
        while self.is_held():
            await asyncio.sleep(_RENEW_EVERY if renewed else _RETRY_EVERY)
            try:
                async with asyncio.timeout(max(0, self._held_until - time.monotonic())):
                    renewed = await self._try_to_hold()
            except TimeoutError:
                return

    async def release(self) -> None:
        """Lets the next operator start at once."""
        if self.is_held():
            self._held_until = 0
            try:
                # A renewal that was cancelled on its way may have changed the version.
                self._lease = await self._api.find(LEASES, self._namespace, self._name) or {}
                if self._lease.get("spec", {}).get("holderIdentity") == self._identity:
                    await self._write(None)
            except ApiError as error:
                log.warning("Cannot release the Lease: %s", error)

    async def _try_to_hold(self) -> bool:
        started = time.monotonic()
        try:
            found = await self._api.find(LEASES, self._namespace, self._name) or {}
            if found != self._lease:
                self._lease, self._unchanged_since = found, time.monotonic()
            holder = found.get("spec", {}).get("holderIdentity")
            if holder and holder != self._identity:
                self._held_until = 0
                if time.monotonic() - self._unchanged_since < DURATION:
                    return False
            await self._write(self._identity)
        except ApiError as error:
            log.warning("Cannot take or renew the Lease: %s", error)
            return False
        self._held_until = started + _ACT_FOR
        return True

    async def _write(self, holder: str | None) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        body = {
            "apiVersion": LEASES.api_version,
            "kind": "Lease",
            # With the version that was read, so that of two rivals only one succeeds.
            "metadata": self._lease.get("metadata", {"name": self._name}),
            "spec": {"holderIdentity": holder, "leaseDurationSeconds": DURATION, "renewTime": now},
        }
        method, name = ("PUT", self._name) if self._lease else ("POST", "")
        path = LEASES.path(self._namespace, name)
        self._lease = await self._api.request(method, LEASES, path, body, timeout=_ACT_FOR / 2)
