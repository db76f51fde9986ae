"""Gangs land where they asked to, whole or not at all.

rack a: node1 (NVLink, GDS)  node2 (NVLink)  node3 (GDS)
rack b: node4 (NVLink, GDS)  node5 (NVLink, GDS)
rack c: node6                                   4 GPUs each
"""

import signal
from collections import Counter

import pytest

from e2e.cluster import wait_for
from e2e.jobs import foreign_pod, gpus, idle, python, signal_operator

BEST = {"nvlink": "Required", "gds": "Required", "within": "rack"}


def gpus_promised(cluster):
    """By node, counting pods that are pinned and not yet bound."""
    taken = Counter()
    for pod in cluster.get("/api/v1/pods?labelSelector=drawbar.dev/job")["items"]:
        if pod["status"]["phase"] not in ("Succeeded", "Failed"):
            affinity = pod["spec"]["affinity"]["nodeAffinity"][
                "requiredDuringSchedulingIgnoredDuringExecution"
            ]
            (node,) = affinity["nodeSelectorTerms"][0]["matchFields"][-1]["values"]
            taken[node] += int(pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    return taken


def test_a_job_lands_only_on_what_it_requires_and_the_next_waits_empty_handed_for_room(cluster, jobs):
    first = jobs.start("first", idle(workers=gpus(2), placement=BEST))
    placement = first.wait_phase("Running")["placement"]
    assert set(first.nodes().values()) == {"node4", "node5"}
    assert (placement["spans"]["rack"], placement["nvlink"], placement["gds"]) == (1, "All", "All")

    second = jobs.start("second", idle(workers=gpus(2), placement=BEST))
    never = jobs.start("never", idle(workers=gpus(3), placement=BEST))
    status = second.wait_reason("NoRoom")
    assert status["phase"] == "Queued"
    assert "rack" in status["message"]
    assert status["message"] in cluster.kubectl("get", "tj", "second").stdout
    never.wait_reason("Unplaceable")
    small = jobs.start("small", idle(workers=gpus(1)))
    small.wait_phase("Running")
    assert not second.pods() and not never.pods()

    first.delete()
    second.wait_phase("Running")
    assert set(second.nodes().values()) == {"node4", "node5"}


def test_jobs_that_compete_take_turns_and_never_share_a_gpu(cluster, jobs):
    sizes = [(4, 4), (5, 3), (3, 4), (6, 2)]
    spec = "import time; time.sleep(1)"
    rivals = [jobs.start(f"rival-{n}", python(spec, workers=gpus(*size))) for n, size in enumerate(sizes)]

    def all_done():
        assert max(gpus_promised(cluster).values(), default=0) <= 4
        return all(job.status.get("phase") == "Succeeded" for job in rivals)

    wait_for("every job to have had its turn", all_done, timeout=240)
    assert [job.status["attempt"] for job in rivals] == [1] * len(rivals)


@pytest.fixture
def refuse_worker(cluster):
    """Makes the API server fail to create worker 2 of `halfway`, so that its gang is caught half made."""
    name = "refuse-worker"
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    webhook = {
        "name": "nobody.drawbar.dev",
        # Nothing listens there: the creation fails as it would with the server in trouble.
        "clientConfig": {"url": "https://127.0.0.1:1/"},
        "objectSelector": {"matchLabels": {"drawbar.dev/job": "halfway", "drawbar.dev/worker": "2"}},
        "rules": [rule],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    kind = "ValidatingWebhookConfiguration"
    cluster.apply(
        {"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": name}}
        | {"webhooks": [webhook]}
    )
    labels = [f"--labels=drawbar.dev/job=halfway,drawbar.dev/worker={2}"]
    probe = ("run", "probe", "--image=none", "--dry-run=server", *labels)
    wait_for("the webhook to apply", lambda: cluster.kubectl(*probe, check=False).returncode)
    yield lambda: cluster.kubectl("delete", kind, name)
    cluster.kubectl("delete", kind, name, "--ignore-not-found")


def test_a_gang_left_half_made_by_a_killed_operator_is_completed_before_its_rival(
    cluster, jobs, refuse_worker
):
    halfway = jobs.start("halfway", idle(workers=gpus(4)))
    made = wait_for("three of its four pods", lambda: len(pods := halfway.pods()) == 3 and pods)
    assert all(pod["spec"]["schedulingGates"] for pod in made)

    signal_operator(cluster, signal.SIGSTOP)
    refuse_worker()
    rival = jobs.start("rival", idle(workers=gpus(3)))
    signal_operator(cluster, signal.SIGKILL)

    halfway.wait_phase("Running")
    rival.wait_reason("NoRoom")
    assert sorted(halfway.workers()) == [0, 1, 2, 3]
    assert len(halfway.pods()) == 4 and not rival.pods()
    assert max(gpus_promised(cluster).values()) == 4


def test_a_gang_moves_when_a_foreign_pod_takes_its_gpus_first(cluster, jobs):
    # A gate of the test's own holds the pods between Drawbar's choice and the scheduler's.
    held = {"spec": {"schedulingGates": [{"name": "test.drawbar.dev/hold"}]}}
    job = jobs.start("outrun", idle(workers=gpus(2), podTemplate=held))
    wait_for("its nodes to be chosen", lambda: len(gpus_promised(cluster)) == 2)
    stolen = min(gpus_promised(cluster))
    cluster.apply(foreign_pod(cluster, "thief", stolen, terminationGracePeriodSeconds=0))

    def let_go_until_running(status):
        for pod in job.workers().values():
            if pod["spec"].get("schedulingGates") == held["spec"]["schedulingGates"]:
                patch = '{"spec": {"schedulingGates": null}}'
                cluster.kubectl(
                    "patch", "pod", pod["metadata"]["name"], "--type=merge", "-p", patch, check=False
                )
        return status["phase"] == "Running"

    try:
        status = job.wait("to run elsewhere", let_go_until_running)
        assert stolen not in job.nodes().values()
        assert (status["attempt"], status["restarts"]["failures"]) == (1, 0)
        assert job.events("Unschedulable")
    finally:
        cluster.kubectl("delete", "pod", "thief")


def test_a_job_across_one_nvlink_domain_claims_a_compute_domain(cluster, jobs):
    """NVIDIA's driver is absent: its API is a stand-in CRD, and nothing fills the claim."""
    names = {"kind": "ComputeDomain", "plural": "computedomains"}
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1beta1", "served": True, "storage": True, "schema": schema}
    crd = "computedomains.resource.nvidia.com"
    spec = {"group": "resource.nvidia.com", "scope": "Namespaced", "names": names, "versions": [version]}
    cluster.apply(
        {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        | {"metadata": {"name": crd}, "spec": spec}
    )
    cluster.kubectl("label", "node", "node4", "node5", "nvidia.com/gpu.clique=fabric.1")
    try:
        cluster.kubectl("wait", "--for=condition=Established", f"crd/{crd}")
        job = jobs.start("fabric", idle(workers=gpus(2), placement={"within": "nvlinkDomain"}))
        pods = wait_for("its pods", lambda: len(pods := job.pods()) == 2 and pods)

        (domain,) = cluster.get("/apis/resource.nvidia.com/v1beta1/computedomains")["items"]
        assert domain["metadata"]["ownerReferences"][0]["name"] == "fabric"
        for pod in pods:
            (claim,) = pod["spec"]["resourceClaims"]
            assert (
                claim["resourceClaimTemplateName"]
                == domain["spec"]["channel"]["resourceClaimTemplate"]["name"]
            )
            assert pod["spec"]["containers"][0]["resources"]["claims"] == [{"name": claim["name"]}]
    finally:
        jobs.clean_up()
        cluster.kubectl("label", "node", "node4", "node5", "nvidia.com/gpu.clique-")
        cluster.kubectl("delete", "crd", crd)
