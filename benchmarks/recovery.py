"""From a fault to the next completed step, on the test cluster.

The baseline is the same script and the same killed rank under torchrun, with every pod recreated at once
and no back-off, which is the best that other operators do.
"""

import argparse
import json
import statistics
import time

from rich.console import Console
from rich.table import Table

from benchmarks.exits import exit_with
from benchmarks.goodput_costs import record
from e2e.cluster import running_cluster, wait_for
from e2e.cluster.shell import say
from e2e.jobs import Jobs, gpus

# Until Kubernetes evicts a dead node's pods by default: 50 s to notice, and a toleration of 300 s.
KUBERNETES_SECONDS = 350
BASELINE = "recreate_all_pods"
TARGETS = {"killed_rank": 0.15, "lost_pod": 0.7, "lost_pod_with_spare": 0.2}


def kill_rank(job):
    job.touch("kill-1")
    return lambda: float((job.control / "struck-at").read_text())


def destroy_pod(job):
    name, began = job.pod_names()[1], time.time()
    job.cluster.request("DELETE", f"/api/v1/namespaces/default/pods/{name}?gracePeriodSeconds=0")
    return lambda: began


def power_off(job):
    node, began = job.nodes()[1], time.time()
    job.cluster.power_off(node)
    return lambda: began


def measure(job, fault, rounds):
    seconds = []
    for _ in range(rounds):
        if job.cluster.get(job.path)["spec"]["workers"].get("spares"):
            job.wait_warm("spare")
        job.wait_steps(30)
        # An edit that applies live. It forgives the failure before, so that no back-off is measured.
        attempt = job.status["attempt"]
        job.edit(recovery={"hangTimeout": f"{600 + attempt}s"})
        job.wait_steps(10)
        struck_at = fault(job)
        # Looks at a file: calls to the API server would take the processor from what is measured.
        log = job.control / f"steps-0-{attempt + 1}.jsonl"
        wait_for("the next step", lambda log=log: log.exists() and log.read_text().endswith("\n"))
        seconds.append(json.loads(log.read_text().splitlines()[0])["time"] - struck_at())
        job.cluster.heal()
    say(f"{job.name}, {fault.__name__}: {', '.join(f'{each:.2f}' for each in seconds)} s")
    return seconds


def run(jobs, rounds):
    def start(name, launcher="python", **spec):
        jobs.clean_up()
        base = {"env": {"STEPS": 10**6, "PACE": 0.05}, "workers": gpus(2), "checkpoint": {"everySteps": 20}}
        spec = jobs.workload_spec(name, **base | spec)
        return jobs.start(name, spec | {"command": [launcher, spec["command"][1]]})

    results = {BASELINE: measure(start("torchrun", "torchrun", launch="PerPod"), kill_rank, rounds)}
    job = start("drawbar")
    results["killed_rank"] = measure(job, kill_rank, rounds)
    results["lost_pod"] = measure(job, destroy_pod, rounds)
    results["node_powered_off"] = measure(job, power_off, min(rounds, 2))
    results["lost_pod_with_spare"] = measure(start("spare", workers=gpus(2, spares=1)), destroy_pod, rounds)
    return results


def report(results):
    """Returns whether every target was met."""
    table = Table("Fault", "Median", "Range", "Ratio", "Target", "", title="Fault to the next completed step")
    baseline, met = statistics.median(results[BASELINE]), []
    for name, seconds in results.items():
        median, cells = statistics.median(seconds), []
        if name != BASELINE:
            against, target = (baseline, TARGETS[name]) if name in TARGETS else (KUBERNETES_SECONDS, 0.1)
            met.append(median / against <= target)
            cells = [
                f"{median / against:.3f} of {against:.3g} s",
                f"≤ {target}",
                "met" if met[-1] else "MISSED",
            ]
        table.add_row(
            name.replace("_", " "), f"{median:.2f} s", f"{min(seconds):.2f}–{max(seconds):.2f}", *cells
        )
    Console(width=110).print(table)
    return all(met)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--record", action="store_true", help="keep the medians for the goodput simulation")
    arguments = parser.parse_args()
    with running_cluster() as cluster:
        jobs = Jobs(cluster)
        try:
            results = run(jobs, arguments.rounds)
        finally:
            jobs.clean_up()
    if arguments.record:
        record(**{name: statistics.median(seconds) for name, seconds in results.items()})
    return 0 if report(results) else 1


if __name__ == "__main__":
    exit_with(main)
