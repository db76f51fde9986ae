"""Preemption, resizing, spares and stragglers."""

from contextlib import ExitStack

import pytest

from e2e.cluster import wait_for
from e2e.jobs import drained, gpus, idle, priority_class
from e2e.test_training import quickstart

pytestmark = pytest.mark.usefixtures("short_waits")


def test_an_urgent_job_preempts_at_a_barrier_and_only_when_that_lets_it_fit(jobs, undisturbed_weights):
    jobs.cluster.apply(priority_class("urgent"), priority_class("patient", preemptionPolicy="Never"))
    victim = jobs.train("victim", checkpoint={"everySteps": 10_000})
    victim.wait_steps()
    hopeless = jobs.start("hopeless", idle(workers=gpus(7), priorityClassName="urgent"))
    patient = jobs.start("patient", idle(workers=gpus(5), priorityClassName="patient"))
    hopeless.wait_reason("Unplaceable")
    patient.wait_reason("NoRoom")
    victim.wait_steps(10)
    assert victim.status["attempt"] == 1
    patient.delete()

    urgent = jobs.start("urgent", idle(workers=gpus(5), priorityClassName="urgent"))
    urgent.wait_phase("Running")
    last = victim.wait_phase("Queued")["lastInterruption"]
    assert (last["reason"], last["lostSteps"]) == ("Preempted", 0)
    assert "default/urgent" in last["message"]

    urgent.delete()
    victim.wait_steps(attempt=2)
    assert victim.finish() == undisturbed_weights
    assert (victim.repeated_steps(), victim.status["restarts"]["failures"]) == (0, 0)


def test_a_spare_stands_in_for_a_lost_worker_and_a_slow_one_is_named_and_moved(jobs, undisturbed_weights):
    job = jobs.train("spared", workers={"spares": 1})
    job.wait_steps()
    spare = job.pod_names()["spare"]

    job.delete_pod(1, grace=0)
    job.wait_steps(attempt=2)
    assert job.pod_names()[1] == spare
    wait_for("a new spare", lambda: job.pod_names().get("spare"))
    job.wait_steps(80)
    assert not job.condition("Straggler") and not job.events("Straggler")

    slow = job.nodes()[2]
    job.touch("slow-2")
    status = job.wait("to name it", lambda status: status["straggler"])
    assert (status["straggler"]["worker"], status["straggler"]["node"], status["attempt"]) == (2, slow, 2)
    assert slow in job.condition("Straggler")["message"]
    assert wait_for("the event", lambda: job.events("Straggler"))

    job.edit(recovery={"replaceStragglers": True})
    job.wait_phase("Running", attempt=3)
    assert job.nodes()[2] != slow
    assert job.finish() == undisturbed_weights


def test_the_trainer_follows_an_undisturbed_run_from_three_workers_to_two_and_back(cluster, jobs):
    def losses(job):
        return job.wait_phase("Succeeded", timeout=400)["progress"]

    rack = {"spec": {"nodeSelector": {"drawbar.dev/rack": "a"}}}
    spec = quickstart(train={"steps": 400}, workers=gpus(3, min=2), podTemplate=rack)
    job = jobs.start("elastic", spec)

    def resized_to(workers, attempt):
        status = job.wait_phase("Running", attempt)
        assert (status["attempt"], len(status["control"]["active"]["members"])) == (attempt, workers)
        assert status["lastInterruption"]["lostSteps"] == 0
        return status["lastInterruption"]["reason"]

    job.wait_phase("Running")
    job.edit(workers={"count": 2})
    assert resized_to(2, attempt=2) == "Edited"
    job.edit(workers={"count": 3})
    assert resized_to(3, attempt=3) == "Edited"
    with ExitStack() as pause:
        with drained(cluster, job.nodes()[0]):
            assert resized_to(2, attempt=4) == "Evicted"
            pause.enter_context(job.paused())  # growing takes as long as the steps that are left
        wait_for("the job to grow", lambda: any("growing" in each for each in job.events("Stopping")))
    assert resized_to(3, attempt=5) == "Resized"

    resized = losses(job)
    calm = losses(jobs.start("rigid", spec | {"workers": gpus(1)}))
    # Rounding grows over 400 steps. The unit tests compare each step of a short run, to 1e-5.
    for name in ("loss", "validationLoss"):
        assert float(resized[name]) == pytest.approx(float(calm[name]), rel=0.01)
