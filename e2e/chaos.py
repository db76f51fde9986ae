"""`make chaos`: one job goes through random faults, and must end with the weights of an undisturbed one."""

import random
import time

from e2e.cluster import ClusterError, running_cluster, wait_for
from e2e.cluster.cluster import NAMESPACE
from e2e.cluster.paths import LOGS
from e2e.cluster.shell import say
from e2e.jobs import Jobs, bad_gpu_health, drained, gpus, idle, leader, priority_class


class Faults:
    """Each public method is a fault. It returns once the job has started another attempt, if it must."""

    def __init__(self, jobs, job, rng):
        self._jobs, self._job, self._rng, self._cluster = jobs, job, rng, jobs.cluster
        self._attempt = self._victim = 0
        self._settle()

    def _strike(self, name):
        self._victim = self._rng.randrange(3)
        time.sleep(self._rng.random())  # anywhere between two saves
        getattr(self, name)()
        self._settle()

    def _settle(self):
        job = self._job

        def is_whole(status):
            active = status["control"]["active"]
            stepped = (job.control / f"steps-0-{status['attempt']}.jsonl").exists()
            return (
                status["phase"] == "Running"
                and len(active["members"]) == 3
                and "stop" not in active
                and stepped
            )

        job.wait_steps(1)
        self._attempt = job.wait("to train on three workers", is_whole, timeout=300)["attempt"]

    def _recovery(self, attempts=1):
        self._job.wait_steps(1, attempt=self._attempt + attempts)

    def _node(self):
        return self._job.nodes()[self._victim]

    def _lose_operator(self):
        name = wait_for("a leader", lambda: leader(self._cluster))["metadata"]["name"]
        self._cluster.request("DELETE", f"/api/v1/namespaces/{NAMESPACE}/pods/{name}")

    def kill_rank(self):
        self._job.touch(f"kill-{self._victim}")
        self._recovery()

    def kill_rank_mid_save(self):
        self._job.touch(f"kill-saving-{self._victim}")
        self._recovery()

    def kill_rank_mid_restore(self):
        wait_for("a checkpoint", self._job.checkpoints)
        self._job.touch(f"kill-restoring-{self._victim}")
        self._job.touch(f"kill-{self._rng.randrange(3)}")
        self._recovery(attempts=2)

    def hang_rank(self):
        self._job.touch(f"hang-{self._victim}")
        self._recovery()

    def destroy_pod(self):
        self._job.delete_pod(self._victim, grace=0)
        self._recovery()

    def delete_pod(self):
        self._job.delete_pod(self._victim)
        self._recovery()

    def delete_all_pods(self):
        self._cluster.kubectl("delete", "pods", "-l", f"drawbar.dev/job={self._job.name}", "--wait=false")
        self._recovery()

    def destroy_spare_and_worker(self):
        self._job.wait_warm("spare")
        self._job.delete_pod("spare", grace=0)
        self.destroy_pod()

    def drain_node(self):
        with drained(self._cluster, self._node()):
            self._recovery()

    def sicken_node(self):
        with bad_gpu_health(self._cluster, self._node()):
            self._recovery()

    def cut_off_node(self):
        self._cluster.cut_off(self._node())
        self._recovery()
        self._cluster.heal()

    def power_off_node(self):
        self._cluster.power_off(self._node())
        self._recovery()
        self._cluster.heal()

    def damage_newest_checkpoint(self):
        job = self._job
        wait_for("two checkpoints", lambda: len(job.checkpoints()) >= 2)
        job.damage_checkpoint(job.checkpoints()[-1])
        self.kill_rank()
        known = job.checkpoints()
        wait_for("a sound checkpoint", lambda: job.checkpoints() != known)

    def lose_operator_mid_recovery(self):
        self._job.delete_pod(self._victim, grace=0)
        self._lose_operator()
        self._recovery()

    def lose_operator_mid_barrier(self):
        request = f"chaos-{self._rng.getrandbits(32)}"
        self._job.request_checkpoint(request)
        self._lose_operator()
        self._job.wait("to answer", lambda status: status["checkpoint"]["request"] == request)

    def kill_rank_while_api_server_is_down(self):
        self._cluster.stop_api_server()
        self._job.touch(f"kill-{self._victim}")
        time.sleep(self._rng.uniform(1, 12))  # the operator keeps its Lease, or loses it
        self._cluster.start_api_server()
        self._recovery()

    def edit(self):
        command = self._cluster.get(self._job.path)["spec"]["command"]
        self._job.edit(command=[*command[:2], f"--edit={self._attempt}"])
        self._recovery()

    def suspend(self):
        self._job.edit(suspend=True)
        self._job.wait_phase("Suspended")
        self._job.edit(suspend=False)
        self._recovery()

    def resize(self):
        self._job.edit(workers={"count": 2})
        self._recovery()
        self._job.edit(workers={"count": 3})
        self._recovery(attempts=2)

    def preempt(self):
        """Four of the six nodes make the job shrink, and five make it stop."""
        spec = idle(workers=gpus(self._rng.choice([4, 5])), priorityClassName="urgent")
        urgent = self._jobs.start(f"urgent-{self._attempt}", spec)
        urgent.wait_phase("Running")
        urgent.delete()
        self._recovery()


KINDS = [name for name in vars(Faults) if not name.startswith("_")]
# Which must repeat no step.
PLANNED = {
    "delete_pod",
    "delete_all_pods",
    "drain_node",
    "sicken_node",
    "edit",
    "suspend",
    "resize",
    "preempt",
}
_COMMON = ["kill_rank", "kill_rank_mid_save", "kill_rank_mid_restore", "destroy_pod", "delete_pod"]


def draw(count, rng):
    """Dealt from shuffled decks, so that a long run has every kind."""
    deck, hand = KINDS + 3 * _COMMON, []
    while len(hand) < count:
        hand += rng.sample(deck, len(deck))
    return hand[:count]


def endure(jobs, faults, rng):
    """Returns the final status. The chart must be installed with a short `growAfter`."""
    jobs.cluster.apply(priority_class("urgent"))
    shared = {"env": {"STEPS": 200 + 40 * len(faults)}, "script": "any_size.py"}
    calm = jobs.train("calm-twin", **shared, checkpoint={"everySteps": 1000})
    expected = calm.finish()
    assert calm.status["attempt"] == 1
    job = jobs.train(
        "chaos",
        **shared,
        workers={"min": 2, "spares": 1},
        checkpoint={"everySteps": 10},
        recovery={"hangTimeout": "10s", "maxConsecutiveFailures": 20},
    )
    striker = Faults(jobs, job, rng)
    for number, name in enumerate(faults, start=1):
        began, repeated = time.monotonic(), job.repeated_steps()
        striker._strike(name)
        repeated = job.repeated_steps() - repeated
        took = time.monotonic() - began
        say(f"{number:3}/{len(faults)} {name:<36} {took:5.1f} s, {repeated} step(s) repeated")
        assert not (name in PLANNED and repeated), f"{name} repeated {repeated} step(s)"
    job.edit(checkpoint={"everySteps": 1000})
    assert job.finish() == expected, "the weights differ from those of the undisturbed run"
    return job.status


def main(count, seed):
    seed = random.randrange(10**6) if seed is None else seed
    rng = random.Random(seed)
    faults = draw(count, rng)
    say(f"{count} faults of {len(set(faults))} kinds. To repeat them: make chaos FAULTS={count} SEED={seed}")
    with running_cluster(install=False) as cluster:
        cluster.install(growAfter="3s")
        jobs = Jobs(cluster)
        try:
            status = endure(jobs, faults, rng)
        except (AssertionError, ClusterError, TimeoutError) as error:
            cluster.save_logs(LOGS / "chaos")
            raise ClusterError(f"{error}\nThe cluster's logs are in {LOGS / 'chaos'}") from error
        finally:
            jobs.clean_up()
            cluster.install()
    say(f"After {status['attempt']} attempts, the weights equal the undisturbed run's, bit for bit.")
    say(f"Interruptions: {status['restarts']['reasons']}")
    return 0
