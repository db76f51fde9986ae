"""Two operators never act at once."""

import asyncio
import time

from drawbar_operator.kube.client import ApiError
from drawbar_operator.kube.lease import DURATION, Lease
from tests.operator.memory_api import MemoryApi
from tests.tables import table


class Rival:
    def __init__(self, identity, other=None):
        self.api = MemoryApi(shared_with=other and other.api)
        self.lease = Lease(self.api, "system", "drawbar", identity)
        self.leading = False
        self.task = asyncio.create_task(self._lead_whenever_possible())

    async def _lead_whenever_possible(self):
        while True:
            await self.lease.acquire()
            self.leading = True
            await self.lease.hold()
            self.leading = False


async def leader_and_standby():
    first = Rival("first")
    await asyncio.sleep(1)
    second = Rival("second", first)
    await asyncio.sleep(60)
    assert (first.leading, second.leading) == (True, False)
    return first, second


async def seconds_until_it_leads(rival, *others):
    started = time.monotonic()
    while not rival.leading:
        assert time.monotonic() - started < 100
        await asyncio.sleep(0.1)
    assert not any(other.leading or other.lease.is_held() for other in others)
    return time.monotonic() - started


async def test_of_two_that_start_together_one_leads():
    first = Rival("first")
    second = Rival("second", first)
    for _ in range(100):
        await asyncio.sleep(0.5)
        assert first.lease.is_held() + second.lease.is_held() == 1


@table(
    "name, value",
    {"hangs": ("hangs", True), "refuses it": ("refuse", lambda *request: ApiError(500, "etcd is away"))},
)
async def test_a_leader_gives_up_before_the_standby_takes_over_when_the_server(name, value):
    first, second = await leader_and_standby()
    setattr(first.api, name, value)
    assert DURATION - 4 < await seconds_until_it_leads(second, first) < DURATION + 2


async def test_a_short_outage_does_not_change_the_leader():
    first, _ = await leader_and_standby()
    first.api.refuse = lambda *request: ApiError(0, "connection refused")
    for tick in range(200):
        if tick == 50:
            first.api.refuse = lambda *request: None
        await asyncio.sleep(0.1)
        assert first.leading


async def test_a_leader_that_shuts_down_hands_over_at_once():
    first, second = await leader_and_standby()
    first.task.cancel()
    await first.lease.release()
    assert not first.lease.is_held()
    assert await seconds_until_it_leads(second) < 2


async def test_a_leader_that_crashed_takes_its_own_lease_back_at_once():
    first, second = await leader_and_standby()
    first.task.cancel()
    assert await seconds_until_it_leads(Rival("first", first), second) < 1
