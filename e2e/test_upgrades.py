"""Running jobs outlive whatever is done to the operator."""

import json
import signal

from e2e.cluster import wait_for
from e2e.cluster.cluster import NAMESPACE, RELEASE
from e2e.jobs import OPERATOR_PODS, gpus, leader, signal_operator


def test_no_upgrade_or_change_of_leader_restarts_a_job_and_uninstalling_strands_none(cluster, jobs):
    job = jobs.train("veteran", env={"STEPS": 3000}, workers=gpus(2), checkpoint={"everySteps": 10_000})
    job.wait_steps()
    pods = job.pod_names()

    def leader_name():
        return (leader(cluster) or {}).get("metadata", {}).get("name")

    def is_directed_by_a_successor(predecessor):
        """A checkpoint on request shows that the agents trust the new leader, and follow it."""
        name = wait_for("a new leader", lambda: (name := leader_name()) != predecessor and name)
        job.request_checkpoint(name)
        status = job.wait("to save on request", lambda status: status["checkpoint"]["request"] == name)
        assert (status["attempt"], job.pod_names()) == (1, pods)
        return name

    try:
        name = leader_name()
        cluster.install(replicas=2, trainerImage={"pullPolicy": "Never"})
        wait_for("the old operator to go", lambda: len(cluster.get(OPERATOR_PODS)["items"]) == 2)
        name = is_directed_by_a_successor(name)

        # Frozen, it gives nothing up, and it still believes that it leads when it wakes.
        frozen = signal_operator(cluster, signal.SIGSTOP)
        try:
            wait_for("the standby to take over", lambda: leader_name() != name)
        finally:
            frozen(signal.SIGCONT)
        name = is_directed_by_a_successor(name)

        # As Argo CD does it.
        values = json.dumps(cluster.values() | {"logLevel": "DEBUG"})
        rendered = cluster.helm("template", RELEASE, cluster.chart, "-n", NAMESPACE, "-f", "-", input=values)
        cluster.kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", input=rendered.stdout)
        cluster.kubectl("rollout", "status", f"deployment/{RELEASE}", "-n", NAMESPACE)
        wait_for("the old operators to go", lambda: len(cluster.get(OPERATOR_PODS)["items"]) == 1)
        is_directed_by_a_successor(name)

        cluster.helm("uninstall", RELEASE, "-n", NAMESPACE)
        wait_for("the operator to go", lambda: not cluster.get(OPERATOR_PODS)["items"])
        job.wait_steps()
        cluster.kubectl("delete", "tj", job.name, "--timeout=60s")
        wait_for("its pods to go", lambda: not job.pods())
        assert job.checkpoints()[-1] == job.steps()[-1]["step"]
        assert job.repeated_steps() == 0
    finally:
        cluster.install()
