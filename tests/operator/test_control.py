"""A whole term of leadership, on an API server whose watches lag. Most of the jobs have no agents."""

import asyncio
from unittest.mock import Mock

import pytest

from drawbar_api import wire
from drawbar_api.names import JOB_LABEL
from drawbar_operator.channel import tls
from drawbar_operator.control.term import Term
from drawbar_operator.kube.cache import WATCHED, Cache
from drawbar_operator.kube.client import CLAIMS, JOBS, NODES, PODS, SERVICES, ApiError
from drawbar_operator.metrics.vitals import Vitals
from drawbar_operator.pods import pinned_node
from drawbar_operator.settings import Settings
from tests.api.bad_jobs import manifest
from tests.api.jobs import CLAIM, patched
from tests.operator.memory_api import MemoryApi
from tests.operator.objects import node
from tests.tables import table

WATCH_LAG = 3
RUNNING = {"containerStatuses": [{"name": "trainer", "state": {"running": {}}}]}


class Cluster(MemoryApi):
    """Each node has one GPU."""

    def __init__(self, nodes):
        super().__init__()
        for number in range(nodes):
            self.add(NODES, node(f"n{number}"), namespace="")
        claim = {"accessModes": ["ReadWriteMany"]}
        self.add(
            CLAIMS, {"kind": "PersistentVolumeClaim", "metadata": {"name": "checkpoints"}, "spec": claim}
        )
        self._term = None
        self.start_operator()

    def start_operator(self):
        if self._term:
            self._term.cancel()
        settings = Settings(bind_address="127.0.0.1", agent_port=0)
        cache, self.vitals = Cache(settings), Vitals()
        for resource in WATCHED:
            for raw in self.all(resource):
                cache.put(resource, raw)

        def deliver(resource, raw, deleted):
            if resource in WATCHED:
                cache.remove(resource, raw["metadata"]["uid"]) if deleted else cache.put(resource, raw)

        self.watch = lambda *event: asyncio.get_running_loop().call_later(WATCH_LAG, deliver, *event)
        term = Term(settings, self, cache, self.vitals, tls.issue())
        self._agents, self._term = term._context.agents, asyncio.create_task(term.run())

    async def be_the_agent_of(self, pod):
        async def next_report():
            await asyncio.sleep(1)
            return wire.encode(wire.Report())

        await self._agents._converse(pod["metadata"]["uid"], Mock(readuntil=next_report), Mock())

    def submit(self, name, count=1, **spec):
        defaults = {"launch": "PerPod", "workers": {"count": count, "gpusPerWorker": 1}}
        return self.add(JOBS, manifest(name, **patched(defaults, spec)))

    def pods(self, name):
        return [pod for pod in self.all(PODS) if pod["metadata"]["labels"][JOB_LABEL] == name]

    def state(self, name):
        status = self.get(JOBS, name)["status"]
        return status["phase"], next(c["reason"] for c in status["conditions"] if c["type"] == "Running")

    def created(self):
        return [body for method, resource, body in self.writes if (method, resource) == ("POST", PODS)]

    async def run(self, seconds=10):
        """And then starts the pods whose gates are lifted."""
        await asyncio.sleep(seconds)
        for pod in self.all(PODS):
            if "schedulingGates" not in pod["spec"] and "status" not in pod:
                self.edit(PODS, pod, {"spec": {"nodeName": pinned_node(pod)}, "status": RUNNING})
        await asyncio.sleep(WATCH_LAG + 1)


async def test_no_gpu_is_given_twice_before_the_watch_confirms_the_first():
    cluster = Cluster(nodes=3)
    for name in "abc":
        cluster.submit(name, count=2)
        await asyncio.sleep(0.01)
    await cluster.run()
    assert [cluster.state(name)[0] for name in "abc"] == ["Running", "Queued", "Queued"]
    assert len({pinned_node(pod) for pod in cluster.created()}) == len(cluster.created()) == 2
    assert len(cluster.all(SERVICES)) == 1

    cluster.edit(JOBS, cluster.get(JOBS, "a"), {"spec": {"suspend": True}})
    await cluster.run()
    assert [cluster.state(name)[0] for name in "abc"] == ["Suspended", "Running", "Queued"]


async def test_nothing_is_done_that_could_not_be_recorded():
    cluster = Cluster(nodes=1)

    def refuse_the_attempt(method, resource, body):
        return resource == JOBS and body and body[1]["value"]["attempt"] and ApiError(500, "etcd is away")

    cluster.refuse = refuse_the_attempt
    cluster.submit("job")
    await cluster.run(20)
    assert [bool(pod["spec"].get("schedulingGates")) for pod in cluster.pods("job")] == [True]

    cluster.refuse = lambda *request: None
    await cluster.run(15)
    assert (cluster.state("job")[0], len(cluster.created())) == ("Running", 1)


async def test_neither_an_idle_cluster_nor_a_new_operator_writes_anything():
    cluster = Cluster(nodes=1)
    cluster.submit("running")
    cluster.submit("queued", count=2)
    cluster.submit("suspended", suspend=True)
    await cluster.run(20)
    cluster.writes.clear()

    await cluster.run(30)
    cluster.start_operator()
    await cluster.run(30)

    assert (cluster.state("running")[0], cluster.writes) == ("Running", [])


async def test_half_a_gang_under_a_quota_is_released_and_tried_again():
    """kueue 2796."""

    cluster = Cluster(nodes=2)
    full = ApiError(403, 'pods "job-1" is forbidden: exceeded quota: pods')
    cluster.refuse = lambda *request: request[:2] == ("POST", PODS) and cluster.all(PODS) and full
    cluster.submit("job", count=2)
    await cluster.run(20)
    assert (cluster.state("job"), cluster.pods("job")) == (("Queued", "QuotaExceeded"), [])
    assert cluster.get(JOBS, "job")["status"]["message"] == "exceeded quota: pods"
    assert len(cluster.created()) < 10, "it backs off"

    cluster.refuse = lambda *request: None
    await cluster.run(35)
    assert cluster.state("job")[0] == "Running"


@table(
    "spec, state",
    {
        "a spec that only the API server accepts": (
            {"workers": {"resources": {"limits": {"cpu": -1}}}},
            ("Failed", "InvalidSpec"),
        ),
        "a template of the wrong shape": ({"podTemplate": {"spec": []}}, ("Failed", "InvalidPodTemplate")),
        "an affinity of the wrong shape": (
            {"podTemplate": {"spec": {"affinity": {"nodeAffinity": "gpu"}}}},
            ("Failed", "InvalidPodTemplate"),
        ),
        "a claim that does not exist": ({"checkpoint": {"claimName": "absent"}}, ("Queued", "ClaimNotFound")),
        "the other job's folder": (
            {"checkpoint": CLAIM | {"subPath": "default/good/"}},
            ("Failed", "FolderInUse"),
        ),
    },
)
async def test_a_job_says_why_and_disturbs_no_other_when_it_has(spec, state):
    cluster = Cluster(nodes=2)
    cluster.submit("good", checkpoint=CLAIM)
    cluster.submit("bad", **spec)
    await cluster.run()

    assert (cluster.state("bad"), cluster.pods("bad")) == (state, [])
    assert cluster.state("good")[0] == "Running"
    assert cluster.vitals.registry.get_sample_value("drawbar_operator_errors_total") == 0


async def test_a_recreated_job_waits_for_the_last_checkpoint_of_its_namesake():
    cluster = Cluster(nodes=2)
    cluster.remove(JOBS, await _started(cluster, checkpoint=CLAIM))
    cluster.submit("job", checkpoint=CLAIM)
    await cluster.run()
    assert cluster.state("job") == ("Queued", "EarlierJobStopping")

    cluster.remove(PODS, *cluster.pods("job"))
    await cluster.run()
    assert cluster.state("job")[0] == "Running"


async def test_a_pod_of_another_namespace_is_not_a_jobs_whatever_it_says():
    cluster = Cluster(nodes=2)
    await _started(cluster)
    cluster.add(PODS, patched(*cluster.pods("job"), {"spec": {"nodeName": "n1"}}), namespace="other")
    cluster.writes.clear()

    await cluster.run()

    assert (cluster.state("job")[0], cluster.writes) == ("Running", [])


async def test_a_pod_is_unreachable_by_how_long_this_operator_has_heard_its_peer_and_not_it():
    cluster = Cluster(nodes=3)
    await _started(cluster, count=2, launch="PerRank")
    heard, unheard = cluster.pods("job")
    await asyncio.sleep(200)
    agent = asyncio.create_task(cluster.be_the_agent_of(heard))

    await asyncio.sleep(170)
    assert not cluster.get(JOBS, "job")["status"].get("avoidedNodes")
    await asyncio.sleep(20)
    [avoided] = cluster.get(JOBS, "job")["status"]["avoidedNodes"]
    assert (avoided["node"], avoided["reason"]) == (pinned_node(unheard), "Unreachable")
    agent.cancel()


async def _started(cluster, **spec):
    raw = cluster.submit("job", **spec)
    await cluster.run()
    return raw


@pytest.mark.parametrize("dry_run", [True, False], ids=["from the start", "only for real pods"])
async def test_a_webhook_that_is_down_is_named_and_waited_out_with_no_gpu_held(dry_run):
    cluster = Cluster(nodes=2)

    def refuse(method, resource, body):
        if (method, resource) == ("POST", PODS):
            hit = dry_run or body["metadata"]["labels"]["drawbar.dev/worker"] == "1"
            return hit and ApiError(500, "failed calling webhook")
        return None

    cluster.refuse = refuse
    cluster.submit("job", count=2)
    await cluster.run(15)
    assert cluster.state("job") == ("Queued", "PodRefused")
    assert "webhook" in cluster.get(JOBS, "job")["status"]["message"]
    assert not cluster.pods("job")

    cluster.refuse = lambda *request: None
    await cluster.run(60)
    assert cluster.state("job")[0] == "Running"
