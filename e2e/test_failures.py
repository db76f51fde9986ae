"""Jobs that cannot run say why, and leave nothing behind."""

import textwrap

import pytest

from e2e.cluster import ApiError, wait_for
from e2e.jobs import gpus, idle, python
from tests.api.bad_jobs import BAD_EDITS, BAD_JOBS, manifest

CRASH = "import os, sys; print('no data on rank', os.environ['RANK'], file=sys.stderr); sys.exit(3)"


def test_a_script_that_always_crashes_fails_with_its_exit_code_and_log_and_an_edit_revives_it(jobs):
    job = jobs.start("crash", python(CRASH, workers=gpus(2), recovery={"maxConsecutiveFailures": 2}))

    status = job.wait_phase("Failed")

    last = status["lastInterruption"]
    assert (last["reason"], last["exitCode"]) == ("ExitCode", 3)
    assert f"no data on rank {last['worker']}" in last["logTail"]
    assert (status["attempt"], status["restarts"]["failures"]) == (3, 3)
    assert job.condition("Failed")["reason"] == "TooManyFailures"
    assert not status["avoidedNodes"]
    wait_for("its pods to stop", lambda: not job.live_pods())

    job.edit(command=["python", "-c", "print('mended')"], ttlSecondsAfterFinished=3)
    job.wait_phase("Succeeded")
    wait_for("the TTL to delete it", lambda: job.cluster.get(job.path) is None)


def test_each_way_to_fail_for_good_is_named(jobs):
    hog = "hoard = [bytearray(2**20) for _ in range(1024)]"
    once = {"maxConsecutiveFailures": 0}
    fatal = jobs.start("fatal", python(CRASH, recovery={"failOnExitCodes": [3]}))
    memory = jobs.start(
        "memory", python(hog, recovery=once, workers={"resources": {"limits": {"memory": "128Mi"}}})
    )
    late = jobs.start("late", idle(activeDeadlineSeconds=2))
    missing = jobs.start("missing", idle(command=["./no-such-program"]))

    assert fatal.wait_phase("Failed")["attempt"] == 1
    assert fatal.condition("Failed")["reason"] == "FatalExitCode"
    assert memory.wait_phase("Failed")["lastInterruption"]["reason"] == "OutOfMemory"
    late.wait_phase("Failed")
    assert late.condition("Failed")["reason"] == "DeadlineExceeded"
    assert "no-such-program" in missing.wait_phase("Failed")["message"]
    for job in (fatal, memory, late, missing):
        wait_for(f"the pods of {job.name} to stop", lambda job=job: not job.live_pods())


def test_jobs_that_cannot_start_say_why_and_disturb_no_other(cluster, jobs):
    cluster.kubectl("create", "namespace", "rationed", check=False)
    quota = {"metadata": {"name": "pods", "namespace": "rationed"}, "spec": {"hard": {"pods": "1"}}}
    cluster.apply({"apiVersion": "v1", "kind": "ResourceQuota", **quota})
    good = jobs.start("good", idle(workers=gpus(1)))
    good.wait_phase("Running")
    typo = jobs.start("typo", idle(podTemplate={"spec": {"nodeSelecter": {"a": "b"}}}))
    shape = jobs.start("shape", idle(podTemplate={"spec": {"containers": "trainer"}}))
    claim = jobs.start("claim", idle(checkpoint={"claimName": "absent"}))
    image = jobs.start("image", idle(image="localhost:1/absent:1", workers=gpus(1)))
    rationed = jobs.start("rationed", idle(workers=gpus(2)), "rationed")
    kueue = jobs.start("kueue", idle(), labels={"kueue.x-k8s.io/queue-name": "team"})
    urgent = jobs.start("urgent", idle(priorityClassName="absent"))

    assert "nodeSelecter" in typo.wait_phase("Failed")["message"]
    assert "podTemplate.spec.containers" in shape.wait_phase("Failed")["message"]
    assert "absent" in claim.wait_reason("ClaimNotFound")["message"]
    assert "localhost:1/absent:1" in image.wait_reason("ErrImagePull")["message"]
    assert "exceeded quota" in rationed.wait_reason("QuotaExceeded")["message"]
    assert "Kueue" in kueue.wait_reason("KueueNotSupported")["message"]
    assert "PriorityClass" in urgent.wait_reason("PodRefused")["message"]
    wait_for("half a gang to be released", lambda: not rationed.pods())
    assert "exceeded quota" in cluster.kubectl("get", "tj", "-n", "rationed").stdout
    assert "ClaimNotFound" in cluster.kubectl("describe", "tj", "claim").stdout

    cluster.kubectl("delete", "resourcequota", "pods", "-n", "rationed")
    image.edit(recovery={"startTimeout": "1s"})
    rationed.wait_phase("Running")
    assert image.wait_phase("Failed")["lastInterruption"]["reason"] == "StartTimeout"
    wait_for("its GPUs to be given back", lambda: not image.live_pods())
    assert (good.status["phase"], good.status["attempt"]) == ("Running", 1)


def test_a_slip_that_kubectl_apply_drops_is_named_in_an_event(cluster, jobs):
    job = jobs.start("slip", idle(suspend=True))
    typed = """
    apiVersion: drawbar.dev/v1alpha1
    kind: TrainingJob
    metadata: {name: slip, namespace: default}
    spec: {command: [sleep, "1"], activeDeadlineSeconds: 86,400}
    """
    cluster.kubectl("apply", "-f", "-", input=textwrap.dedent(typed))

    (message,) = wait_for("the warning", lambda: job.events("SettingsDropped"))
    assert "spec has a key '400' with no value" in message


def test_the_api_server_refuses_each_bad_job_and_names_the_field(cluster):
    path = "/apis/drawbar.dev/v1alpha1/namespaces/default/trainingjobs?fieldValidation=Strict&dryRun=All"
    for case, (job, field) in BAD_JOBS.items():
        with pytest.raises(ApiError) as refusal:
            cluster.request("POST", path, job)
        assert field in str(refusal.value.body), case


def test_the_api_server_refuses_edits_that_would_orphan_the_checkpoints(jobs):
    for number, (before, edit, field) in enumerate(BAD_EDITS.values()):
        job = jobs.start(f"edited-{number}", manifest(suspend=True, **before)["spec"])
        with pytest.raises(ApiError) as refusal:
            job.edit(**edit)
        assert field in str(refusal.value.body)
        job.edit(workers={"count": 2})
