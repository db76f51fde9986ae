"""Outages of the operator and the API server.

This runs last, since Kubernetes' own controllers take a while to come back from the second.
"""

import signal
import time

from e2e.cluster import wait_for
from e2e.jobs import signal_operator


def test_training_outlives_the_operator_and_the_api_server(cluster, jobs, undisturbed_weights):
    job = jobs.train("orphan", env={"PACE": 0.2}, checkpoint={"everySteps": 10_000, "keepLast": 100})
    job.wait_steps()

    # Rank 0 dawdles, so the barrier is asked for and cannot end before the operator does.
    job.touch("pause-0")
    wait_for("rank 0 to pause", (job.control / "paused-0").exists)
    job.request_checkpoint("once")
    job.wait("to ask for it", lambda status: status["control"]["active"]["request"] == "once")
    signal_operator(cluster, signal.SIGKILL)
    (job.control / "pause-0").unlink()
    saved = job.wait("to record it", lambda status: status["checkpoint"]["request"] == "once")["checkpoint"]
    job.wait_steps(5)
    assert job.checkpoints() == [saved["step"]]
    assert job.status["attempt"] == 1

    survivors = [job.pod_names()[index] for index in (0, 2)]
    job.delete_pod(1, grace=0)
    job.wait_phase("Recovering")
    signal_operator(cluster, signal.SIGKILL)
    job.edit(checkpoint={"everySteps": 20})
    job.wait_steps(attempt=2)
    assert [job.pod_names()[index] for index in (0, 2)] == survivors
    pods = job.pod_names()

    cluster.stop_api_server()
    time.sleep(15)  # by now the operator has given up its Lease, and with it the agents
    before = job.checkpoints()
    time.sleep(45)
    assert len(job.checkpoints()) > len(before)
    cluster.start_api_server()

    step = job.steps()[-1]["step"]
    job.wait("to show its progress again", lambda status: status["progress"]["step"] >= step)
    assert job.finish() == undisturbed_weights
    assert (job.status["attempt"], job.pod_names()) == (2, pods)
