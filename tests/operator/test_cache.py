"""Watches, lists and the answers to the operator's own writes arrive in any order."""

import asyncio
from itertools import permutations

import pytest

from drawbar_api.status import JobStatus
from drawbar_operator.kube.cache import Cache
from drawbar_operator.kube.client import JOBS, NODES, PODS
from drawbar_operator.kube.effects import Effects
from drawbar_operator.kube.watch import Watcher
from drawbar_operator.lifecycle import Create, Delete, Ungate
from drawbar_operator.metrics.vitals import Vitals
from drawbar_operator.settings import Settings
from tests.api.bad_jobs import manifest
from tests.api.jobs import CLAIM, UID, job, patched
from tests.operator.memory_api import MemoryApi
from tests.operator.objects import node, pod, stored


def a_job(version=1, namespace="default", **spec):
    return stored(patched(manifest(**spec), {"metadata": {"namespace": namespace}}), UID, version)


def test_the_newest_version_wins_in_any_order():
    for versions in permutations([9, 10, 11]):
        cache = Cache(Settings())
        for version in versions:
            cache.put(PODS, pod(version=version, status={"podIP": str(version)}))
        assert cache.pods["pod-uid"].pod.ip == "11"


def test_a_deleted_pod_frees_its_room_is_shown_to_its_job_as_gone_and_stays_so():
    cache = Cache(Settings())
    cache.put(PODS, pod())

    cache.remove(PODS, "pod-uid")
    cache.put(PODS, pod(version=2))

    assert cache.pods_by_job[UID]["pod-uid"].pod.gone and not cache.usage


def test_a_list_removes_what_it_lacks_but_not_what_was_created_after_it():
    cache = Cache(Settings())
    for uid, version in [("listed", 1), ("deleted", 2), ("newer", 9)]:
        cache.put(PODS, pod(uid, version))

    cache.keep_only(PODS, {"listed"}, list_version=5)

    assert cache.usage.keys() == {"listed", "newer"}


def test_only_a_change_that_matters_wakes_anyone():
    cache, woken = Cache(Settings()), []
    cache.put(PODS, pod())
    cache.put(NODES, stored(node("n0"), "node-uid"))
    cache.on_job_change, cache.on_room_change = woken.append, lambda: woken.append("placement")

    cache.put(PODS, pod(version=2, metadata={"annotations": {"someone": "else's"}}))
    cache.put(NODES, stored(node("n0"), "node-uid", 2))
    assert not woken

    cache.put(PODS, pod(version=3, status={"phase": "Failed"}))
    assert woken == ["placement", UID]


def test_a_node_that_rejoins_is_not_lost_to_the_late_news_of_its_deletion():
    cache = Cache(Settings())
    cache.put(NODES, stored(node("n0"), "old"))
    cache.put(NODES, stored(node("n0"), "new", 3))

    cache.remove(NODES, "old")
    assert "n0" in cache.nodes
    cache.remove(NODES, "new")
    assert not cache.nodes


def test_an_edit_that_only_the_api_server_accepts_keeps_the_last_good_spec():
    cache = Cache(Settings())
    cache.put(JOBS, a_job(image="good"))

    cache.put(JOBS, a_job(2, workers={"resources": {"limits": {"cpu": -1}}}))

    assert cache.jobs[UID].job.spec.image == "good"
    assert "spec.workers.resources.limits.cpu" in cache.jobs[UID].invalid


@pytest.mark.parametrize(("timeout", "kept"), [("3h", "3h"), ("soon", job().spec.recovery.hang_timeout)])
def test_a_new_operator_keeps_what_it_can_read_of_a_running_jobs_bad_spec(timeout, kept):
    bad = a_job(
        workers={"resources": {"limits": {"cpu": -1}}}, checkpoint=CLAIM, recovery={"hangTimeout": timeout}
    )
    cache = Cache(Settings())

    cache.put(JOBS, bad | {"status": {"phase": "Running", "attempt": 1}})

    spec = cache.jobs[UID].job.spec
    assert (spec.checkpoint.claim_name, spec.recovery.hang_timeout) == (CLAIM["claimName"], kept)
    assert "spec.workers.resources.limits.cpu" in cache.jobs[UID].invalid


def test_jobs_of_other_namespaces_are_ignored_but_their_pods_take_room():
    cache = Cache(Settings(namespaces=["ours"]))
    cache.put(JOBS, a_job())
    cache.put(PODS, pod())

    assert not cache.jobs and cache.usage["pod-uid"].node == "n0"


async def test_the_operators_own_writes_count_with_no_watch_at_all():
    cache = Cache(Settings())
    effects = Effects(MemoryApi(), cache)

    async def apply(action):
        await effects.apply(job(), [action], lambda create: pod())
        (owned,) = cache.pods.values()
        return owned.pod.gated, owned.pod.gone, len(cache.usage)

    assert await apply(Create("job-1", 1, "n0")) == (True, False, 1)
    assert await apply(Ungate("job-1")) == (False, False, 1)
    assert await apply(Delete("job-1", 30)) == (False, True, 0)


async def test_a_status_is_not_stored_over_an_edit_that_it_has_not_seen():
    api, cache = MemoryApi(), Cache(Settings())
    raw = api.add(JOBS, manifest())
    cache.put(JOBS, raw)
    api.edit(JOBS, raw, {"spec": {"suspend": True}})

    async def store():
        seen = cache.jobs[raw["metadata"]["uid"]].job
        return seen.spec.suspend, await Effects(api, cache).store_status(seen, JobStatus(attempt=1))

    assert [await store(), await store()] == [(False, False), (True, True)]


async def test_a_watch_that_stops_delivering_is_made_up_for_and_in_the_end_fails_the_probe(monkeypatch):
    """nolar/kopf 847."""
    monkeypatch.setattr(Watcher, "_run_kopf_forever", lambda self: None)

    api, cache = MemoryApi(), Cache(Settings())
    watcher = Watcher(api, cache, Vitals(), audit_seconds=100)
    running = asyncio.create_task(watcher.run())
    for count in (1, 2, 3):
        assert not watcher.is_stuck
        api.add(JOBS, manifest(f"job{count}"))
        await asyncio.sleep(115)
        assert len(cache.jobs) == count
    assert watcher.is_stuck
    running.cancel()
