"""Whatever fails, the job ends with the weights of an undisturbed one."""

from e2e.cluster import wait_for
from e2e.jobs import bad_gpu_health, foreign_pod, gpus, python


def test_a_killed_rank_a_hang_and_a_sick_node_are_each_named_and_survived(cluster, jobs, undisturbed_weights):
    job = jobs.train("ailing", recovery={"hangTimeout": "5s"})
    job.wait_steps()
    pods = job.pod_names()

    job.touch("kill-1")
    job.wait_steps(attempt=2)
    last = job.status["lastInterruption"]
    assert (last["reason"], last["worker"], last["exitCode"], last["node"]) == (
        "Killed",
        1,
        137,
        job.nodes()[1],
    )

    job.touch("hang-2")
    job.wait_steps(attempt=3)
    last = job.status["lastInterruption"]
    assert (last["reason"], last["worker"]) == ("Hang", 2)
    assert "rank 2" in last["message"]
    assert "wait_for_a_batch_that_never_comes" in job.logs(2)
    assert "in backward" in job.logs(0)
    assert job.pod_names() == pods
    job.edit(recovery={"hangTimeout": "5m"})

    sick, repeated = job.nodes()[0], job.repeated_steps()
    with bad_gpu_health(cluster, sick):
        job.wait_steps(attempt=4)
    assert job.status["lastInterruption"]["reason"] == "UnhealthyNode"
    assert sick not in job.nodes().values()
    assert job.repeated_steps() == repeated

    assert job.finish() == undisturbed_weights
    assert job.status["restarts"]["failures"] == 2


def test_an_eviction_by_the_kubelet_is_named_and_loses_no_step(cluster, jobs):
    """Nobody deletes the pod, and Kubernetes tells why it ended only afterwards."""
    job = jobs.train("ousted", workers=gpus(2), checkpoint={"everySteps": 10_000})
    job.wait_steps()
    node = job.nodes()[1]

    cluster.apply(foreign_pod(cluster, "critical", node, priorityClassName="system-node-critical"))
    try:
        job.wait_steps(attempt=2)
    finally:
        cluster.kubectl("delete", "pod", "critical", "--grace-period=1")

    status = job.status
    assert status["restarts"] == {"failures": 0, "disruptions": 1, "reasons": {"Evicted": 1}}
    assert (status["lastInterruption"]["node"], job.repeated_steps()) == (node, 0)


def test_workers_on_a_node_that_is_cut_off_commit_and_delete_nothing(cluster, jobs):
    """All its workers are on that node, so they train and save on: only the fence stops them."""
    spec = {"workers": gpus(1), "checkpoint": {"everySteps": 2, "keepLast": 2}, "env": {"STEPS": 1000}}
    job = jobs.train("fenced", **spec)
    job.wait_steps()
    node = job.nodes()[0]

    cluster.cut_off(node)
    job.wait_steps(20)
    assert job.status["attempt"] == 1
    # Only its successor hears of this, so any other commit, and any deletion at all, is the stale worker's.
    job.edit(checkpoint={"everySteps": 51, "keepLast": 100})
    # An administrator who knows the node to be lost need not wait for Kubernetes to notice.
    job.delete_pod(0, grace=0)
    job.wait_steps(20, attempt=2)
    resumed = int(job.status["resumedFrom"].rpartition("-")[2])

    cluster.reconnect(node)
    job.wait_steps(5, attempt=2)
    job.finish()

    own = [step for step in range(resumed + 1, 1000) if step % 51 == 0]
    assert [step for step in job.checkpoints() if step >= resumed - 2] == [resumed - 2, resumed, *own, 1000]
    stale = [entry["step"] for entry in job.steps() if entry["attempt"] == 1]
    assert resumed < max(stale) <= resumed + 6, "it trains on, and gives up at its first refused save"
    assert job.status["attempt"] == 2


def test_a_node_that_goes_silent_is_left_long_before_kubernetes_gives_up(cluster, jobs, undisturbed_weights):
    job = jobs.train("severed")
    wait_for("a checkpoint", job.checkpoints)
    node, pods = job.nodes()[0], job.pod_names()

    cluster.cut_off(node)
    job.wait_steps(attempt=2)

    status = job.status
    assert (status["lastInterruption"]["reason"], status["lastInterruption"]["node"]) == ("NodeLost", node)
    assert [entry["node"] for entry in status["avoidedNodes"]] == [node]
    assert pods[0] in [pod["metadata"]["name"] for pod in job.pods()], "stuck terminating, and no obstacle"
    assert [job.pod_names()[index] for index in (1, 2)] == [pods[1], pods[2]]

    cluster.reconnect(node)
    wait_for("the old pod to go", lambda: len(job.pods()) == 3)
    assert job.finish() == undisturbed_weights
    assert (job.status["attempt"], job.status["restarts"]["failures"]) == (2, 0)


def test_a_folder_serves_one_live_job_and_its_successor_skips_a_damaged_checkpoint(cluster, jobs):
    spec = jobs.workload_spec("heir", workers=gpus(1), checkpoint={"everySteps": 10})
    job = jobs.start("heir", spec)
    wait_for("two checkpoints", lambda: len(job.checkpoints()) >= 2)

    squatter = jobs.start(
        "squatter", spec | {"checkpoint": {"claimName": "checkpoints", "subPath": "default/heir"}}
    )
    assert "heir" in squatter.wait_phase("Failed")["message"]
    assert squatter.condition("Failed")["reason"] == "FolderInUse"
    assert not squatter.pods()

    job.delete()
    job.create(spec)
    status = job.wait("to resume", lambda status: status["resumedFrom"])
    assert status["attempt"] == 1
    job.wait_steps()
    assert job.repeated_steps() == 0
    assert job.events("Resumed") and job.events("RestoreNotice")

    job.edit(suspend=True)
    job.wait_phase("Suspended")
    *_, good, newest = job.checkpoints()
    job.damage_checkpoint(newest)
    job.edit(suspend=False)
    status = job.wait_phase("Running", attempt=2)
    assert status["resumedFrom"] == f"default/heir/step-{good:09}"
    assert status["lastInterruption"]["lostSteps"] == newest - good
    wait_for(
        "word of the damage", lambda: any(f"{newest:09}" in text for text in job.events("RestoreNotice"))
    )


SAVER = """
import time, torch, drawbar
with drawbar.Run(model=torch.nn.Linear(512, 512)) as run:
    for step in run.steps(10**6):
        time.sleep(0.05)
"""


def test_a_full_disk_is_a_warning_and_unproven_gds_is_the_end(cluster, jobs):
    saving = {"claimName": "checkpoints", "everySteps": 10, "keepLast": 1}
    small = {"name": "drawbar-checkpoints", "emptyDir": {"medium": "Memory", "sizeLimit": "32Mi"}}
    job = jobs.start("full", python(SAVER, checkpoint=saving, podTemplate={"spec": {"volumes": [small]}}))
    direct = jobs.start(
        "direct", python(SAVER, checkpoint=saving, workers=gpus(1), placement={"gds": "Required"})
    )
    job.wait("to save", lambda status: status["checkpoint"])

    def in_pod(source):
        return cluster.kubectl("exec", job.pod_names()[0], "--", "python", "-c", source, check=False).stdout

    def is_full(status):
        in_pod("f = open('/checkpoints/filler', 'ab', 0)\nwhile f.write(bytes(4096)): pass")
        return "No space left" in status["message"]

    status = job.wait("to warn", is_full)
    assert job.condition("Checkpointing")["reason"] == "SaveFailed"
    status = job.wait("to train on", lambda later: later["progress"]["step"] > status["progress"]["step"])
    kept = f"/checkpoints/{status['checkpoint']['path']}"
    assert "manifest.json" in in_pod(f"import os; print(os.listdir({kept!r}))")

    in_pod("import os; os.remove('/checkpoints/filler')")
    later = job.wait(
        "to save again", lambda later: later["checkpoint"]["step"] > status["checkpoint"]["step"]
    )
    assert (later["attempt"], job.condition("Checkpointing")["status"]) == (1, "True")

    assert direct.wait_phase("Failed")["attempt"] == 1
    assert direct.condition("Failed")["reason"] == "GdsUnproven"


HEAVY = """
import torch, drawbar
torch.distributed.init_process_group("gloo")
with drawbar.Run(model=torch.nn.ParameterList([torch.ones(150_000_000)])) as run:
    for step in run.steps(3):
        pass
torch.distributed.destroy_process_group()
"""


def test_a_job_with_no_memory_for_a_copy_of_its_state_still_saves(jobs):
    def start(name, limit):
        resources = {"requests": {"memory": "64Mi"}, "limits": {"memory": limit}}
        spec = python(
            HEAVY,
            checkpoint={"claimName": "checkpoints", "everySteps": 1, "keepLast": 1},
            workers={"ranksPerWorker": 2, "resources": resources},
            recovery={"preload": ["torch"]},
        )
        return jobs.start(name, spec)

    tight, roomy = start("tight", "1900Mi"), start("roomy", "3Gi")
    for job, waits in ((tight, True), (roomy, False)):
        status = job.wait_phase("Succeeded")
        assert (status["attempt"], status["checkpoint"]["step"]) == (1, 3)
        assert ("Training waits for saves" in job.logs(0)) == waits

    (said,) = wait_for("word of the blocked saves", lambda: tight.events("SavesBlock"))
    assert "more host memory" in said
    assert not roomy.events("SavesBlock")
