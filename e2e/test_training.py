"""The main path: a real language model, lost pods, requested checkpoints and planned stops."""

import json
import re
import shutil

import yaml

from drawbar.checkpoint import read_manifest
from e2e.cluster import wait_for
from e2e.cluster.paths import CHECKOUT
from e2e.jobs import drained, gpus, idle, merged


def quickstart(**changes):
    return merged(yaml.safe_load((CHECKOUT / "examples/quickstart.yaml").read_text())["spec"], changes)


def test_a_language_model_that_loses_pods_ends_with_the_weights_of_an_undisturbed_one(jobs):
    spec = quickstart(train={"steps": 200}, checkpoint={"everySteps": 20})
    calm = jobs.start("calm", spec)
    final = calm.wait_phase("Succeeded", timeout=300)
    assert (final["attempt"], final["checkpoint"]["step"], final["progress"]["step"]) == (1, 200, 200)
    assert float(final["progress"]["loss"]) < 4  # guessing bytes gives 5.5

    job = jobs.start("shaken", spec)
    for attempt, index in enumerate([0, 2], start=1):
        job.wait_phase("Running", attempt)
        known = job.checkpoints()
        wait_for("a new checkpoint", lambda known=known: job.checkpoints() != known)
        before = job.pod_names()
        job.delete_pod(index, grace=0)
        status = job.wait_phase("Running", attempt + 1)
        after = job.pod_names()
        assert [worker for worker in sorted(after) if after[worker] != before[worker]] == [index]
        assert status["resumedFrom"].startswith("default/shaken/step-")
        assert (status["lastInterruption"]["reason"], status["lastInterruption"]["worker"]) == (
            "PodDeleted",
            index,
        )

    status = job.wait_phase("Succeeded", timeout=300)
    assert (status["restarts"]["failures"], status["restarts"]["disruptions"]) == (0, 2)
    assert 0 < float(status["progress"]["goodput"]) < 1
    weights = "model/model.safetensors"
    assert (job.folder / weights).read_bytes() == (calm.folder / weights).read_bytes()
    wait_for("its pods to stop", lambda: not job.live_pods())


def test_a_request_yields_one_checkpoint_and_no_planned_stop_repeats_a_step(
    cluster, jobs, undisturbed_weights
):
    job = jobs.train("planned", checkpoint={"everySteps": 10_000, "keepLast": 100})
    job.wait_steps()

    cluster.kubectl("annotate", "tj", job.name, "drawbar.dev/checkpoint-request=before-upgrade")
    saved = job.wait("to record it", lambda s: s["checkpoint"]["request"] == "before-upgrade")["checkpoint"]
    job.wait_steps(5)
    assert job.checkpoints() == [saved["step"]]
    manifest = read_manifest(cluster.volume / saved["path"])
    assert (manifest.step, manifest.world_size, manifest.io) == (saved["step"], 3, saved["io"])

    job.edit(suspend=True)
    status = job.wait_phase("Suspended")
    wait_for("its GPUs to be given back", lambda: not job.pods())
    assert {job.steps(rank)[-1]["step"] for rank in range(3)} == {status["checkpoint"]["step"]}
    job.edit(suspend=False)
    job.wait_steps(attempt=2)

    node = job.nodes()[1]
    with drained(cluster, node):
        job.wait_steps(attempt=3)
    assert node not in job.nodes().values()

    cluster.kubectl("delete", "pods", "-l", f"drawbar.dev/job={job.name}", "--wait=false")
    job.wait_steps(attempt=4)

    pods = job.pod_names()
    job.edit(checkpoint={"everySteps": 5}, recovery={"hangTimeout": "5m"})
    count = len(job.checkpoints())
    wait_for("the new interval to apply live", lambda: len(job.checkpoints()) > count)
    assert job.status["attempt"] == 4
    job.edit(command=[*cluster.get(job.path)["spec"]["command"], "--edited"], checkpoint={"everySteps": 100})
    job.wait_steps(attempt=5)
    assert job.pod_names() == pods

    assert job.finish() == undisturbed_weights
    assert job.repeated_steps() == 0
    status = job.status
    reasons = {"Suspended": 1, "Evicted": 1, "PodDeleted": 1, "Edited": 1}
    assert status["restarts"] == {"failures": 0, "disruptions": 4, "reasons": reasons}
    assert status["lastInterruption"]["lostSteps"] == 0


def test_any_image_runs_under_torchrun_and_deleting_the_job_keeps_only_its_checkpoints(
    cluster, jobs, undisturbed_weights
):
    # A name that no Service could have.
    spec = jobs.workload_spec("7b.per-pod", launch="PerPod")
    job = jobs.start("7b.per-pod", spec | {"command": ["torchrun", spec["command"][1]]})
    job.wait_steps()
    before = set(job.pod_names().values())

    job.delete_pod(1)
    job.wait_steps(attempt=2)
    assert not before & set(job.pod_names().values())
    assert job.finish() == undisturbed_weights
    assert (job.repeated_steps(), job.status["restarts"]["failures"]) == (0, 0)

    def objects():
        listing = cluster.kubectl("get", "pods,services", "-l", f"drawbar.dev/job={job.name}", "-o", "json")
        return {item["kind"] for item in json.loads(listing.stdout)["items"]}

    assert objects() == {"Pod", "Service"}
    job.delete()
    wait_for("all that it created to go", lambda: not objects())
    assert job.checkpoints()[-1] == 400


def test_a_script_without_run_is_told_to_stop_and_its_clean_exit_is_no_success(jobs):
    source = (
        "import signal, sys, time; signal.signal(signal.SIGTERM, lambda *_: sys.exit(0));"
        "print('ready', __import__('os').environ['WORLD_SIZE']); time.sleep(3600)"
    )
    job = jobs.start("plain", idle(command=["python", "-c", source], workers=gpus(2, ranksPerWorker=2)))
    assert "nothing is saved" in job.wait_phase("Running")["message"]
    wait_for("the script to be running", lambda: job.logs(0).count("ready 4") == 2)

    job.delete_pod(1)

    status = job.wait_phase("Running", attempt=2)
    assert (status["restarts"]["failures"], status["restarts"]["disruptions"]) == (0, 1)


def test_a_trainer_script_and_a_lightning_script_survive_a_drain_with_no_step_repeated(cluster, jobs):
    def start(name):
        spec = jobs.workload_spec(name, workers=gpus(1, each=1), checkpoint={"everySteps": 10_000})
        script = CHECKOUT / f"examples/scripts/{name}_trainer.py"
        shutil.copy(script, cluster.volume / "control" / name)
        # Into a file, since the log goes with the pod.
        line = f'cd "$CONTROL" && exec python {script.name} --steps=100000 --sleep=0.1 >>output'
        job = jobs.start(name, spec | {"command": ["sh", "-c", line]})
        job.wait_phase("Running")
        return job

    def steps(job):
        output = job.control / "output"
        return (
            list(map(int, re.findall(r"^step (\d+) ", output.read_text(), re.M))) if output.exists() else []
        )

    both = [start("hf"), start("lightning")]
    for job in both:
        job.wait("to make steps", lambda _, job=job: len(steps(job)) >= 3)
    (node,) = {job.nodes()[0] for job in both}  # the tightest fit

    with drained(cluster, node):
        for job in both:
            stopped = int(job.wait("to resume", lambda s: s["resumedFrom"])["resumedFrom"].rpartition("-")[2])
            job.wait("to train on", lambda _, job=job, stopped=stopped: steps(job)[-1] > stopped + 3)

    for job in both:
        made = steps(job)
        assert made == list(range(1, len(made) + 1))
        assert job.status["restarts"] == {"failures": 0, "disruptions": 1, "reasons": {"Evicted": 1}}
