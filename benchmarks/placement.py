"""How long exact placement takes beside creating the pods, how it scales, and how close it puts workers."""

import asyncio
import json
import random
import ssl
import statistics
import sys
import time

import aiohttp
from rich.console import Console
from rich.table import Table

from benchmarks.placement_clusters import fragmented, free_slots, roomiest_first
from drawbar_api.job import TrainingJob, parse_job
from drawbar_operator.placement import Demand, Grant, Node, Request, Usage, read_request, schedule, summarize
from drawbar_operator.pods import PodSettings, worker_template
from drawbar_operator.pods.binding import pinned_and_gated
from e2e.cluster.apiserver import BareApiServer, bare_api_server

WORKERS, NODES, SCALE = 2048, 5000, 10
ROUNDS = 3
REQUESTS_AT_A_TIME = 32
MOST_OF_CREATION = 0.2
MOST_FOR_TEN_TIMES = 15

Cluster = tuple[list[Node], list[Usage]]


def job_of(gpus: int) -> TrainingJob:
    workers = {"gpusPerWorker": gpus, "resources": {"requests": {"cpu": 16, "memory": "128Gi"}}}
    return parse_job(
        {
            "apiVersion": "drawbar.dev/v1alpha1",
            "kind": "TrainingJob",
            "metadata": {"name": "large", "uid": "00000000-0000-0000-0000-000000000001"},
            "spec": {"command": ["python", "train.py"], "workers": workers},
        }
    )


def request_for(workers: int, gpus: int) -> Request:
    job = job_of(gpus)
    # Set after validation, because ten times the size is more workers than a job may have.
    spec = job.spec.model_copy(update={"workers": job.spec.workers.model_copy(update={"count": workers})})
    return read_request(spec, worker_template(job, PodSettings()))


def place(cluster: Cluster, request: Request) -> tuple[float, list[str]]:
    """One whole pass of the queue, from the operator's cache to a node for each worker."""
    start = time.perf_counter()
    grant = schedule([Demand("job", "default/large", request)], *cluster, now=0)["job"]
    seconds = time.perf_counter() - start
    assert isinstance(grant, Grant) and len(grant.workers) == request.count
    return seconds, [slot.node for slot in grant.workers]


async def create_pods(server: BareApiServer, prefix: str, nodes: list[str]) -> float:
    template = worker_template(job_of(8), PodSettings(operator_address="drawbar:8443"))
    # The admission plugin that would fill this in is off.
    template["spec"]["serviceAccountName"] = "default"
    pods = (
        template
        | {
            "metadata": template["metadata"] | {"name": f"{prefix}-{index}"},
            "spec": pinned_and_gated(template["spec"], node),
        }
        for index, node in enumerate(nodes)
    )
    bodies = iter([json.dumps(pod).encode() for pod in pods])
    connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=server.ca_file))
    headers = {"Authorization": f"Bearer {server.token}", "Content-Type": "application/json"}
    async with aiohttp.ClientSession(server.url, connector=connector, headers=headers) as session:

        async def send() -> None:
            for body in bodies:
                async with session.post("/api/v1/namespaces/default/pods", data=body) as response:
                    answer = await response.read()
                    if response.status != 201:
                        raise RuntimeError(f"the API server refused a pod: {answer.decode()}")

        start = time.perf_counter()
        await asyncio.gather(*(send() for _ in range(REQUESTS_AT_A_TIME)))
        return time.perf_counter() - start


def time_placements(clusters: list[Cluster], gpus: int) -> tuple[float, float]:
    """Seconds at the plain size and at ten times that.

    Ten clusters are placed in turn against the one large one, so that both sides go through as much
    memory and neither is timed from a warm processor cache.
    """
    small, large = request_for(WORKERS, gpus), request_for(SCALE * WORKERS, gpus)
    rounds = []
    for seed in range(ROUNDS):
        large_cluster = fragmented(SCALE * NODES, seed)
        mean = statistics.mean(place(cluster, small)[0] for cluster in clusters)
        rounds.append((mean, place(large_cluster, large)[0]))
    plain, tenfold = map(statistics.median, zip(*rounds, strict=True))
    return plain, tenfold


def domains_table(clusters: list[Cluster]) -> Table:
    levels = ["zone", "block", "rack", "node"]
    title = f"Domains spanned, mean of {len(clusters)} clusters of {NODES:,} nodes"
    table = Table("Job", "Rule", *(f"{level}s" for level in levels), title=title)
    for workers, gpus in [(WORKERS, 8), (WORKERS, 4), (256, 8), (24, 8)]:
        request = request_for(workers, gpus)
        spans: dict[str, list[dict[str, int]]] = {}
        for seed, (nodes, usage) in enumerate(clusters):
            by_name, slots = {node.name: node for node in nodes}, free_slots(nodes, usage, gpus)
            for rule, chosen in {
                "Drawbar": [by_name[name] for name in place((nodes, usage), request)[1]],
                "roomiest first": roomiest_first(slots, workers),
                "random": random.Random(seed).sample(slots, workers),
            }.items():
                spans.setdefault(rule, []).append(summarize(request, chosen).spans)
        for rule, each in spans.items():
            means = (f"{statistics.mean(span[level] for span in each):.1f}" for level in levels)
            table.add_row(f"{workers:,} × {gpus} GPUs" if rule == "Drawbar" else "", rule, *means)
        table.add_section()
    return table


def main() -> int:
    clusters = [fragmented(NODES, seed) for seed in range(SCALE)]
    _, nodes = place(clusters[0], request_for(WORKERS, 8))
    with bare_api_server() as server:
        creation = statistics.median(
            asyncio.run(create_pods(server, f"round{number}", nodes)) for number in range(ROUNDS)
        )

    title = f"{WORKERS:,} workers on {NODES:,} nodes; the API server creates their pods in {creation:.2f} s"
    table = Table("Placement", "Seconds", "Ratio", "Target", "", title=title)
    missed = False
    for gpus in (8, 4):
        plain, tenfold = time_placements(clusters, gpus)
        for name, seconds, ratio, target in [
            (f"{gpus} GPUs a worker, to creating the pods", plain, plain / creation, MOST_OF_CREATION),
            ("  ten times the size, to that", tenfold, tenfold / plain, MOST_FOR_TEN_TIMES),
        ]:
            verdict = "met" if ratio <= target else "MISSED"
            table.add_row(name, f"{seconds:.3f}", f"{ratio:.3g}", f"≤ {target}", verdict)
            missed |= ratio > target
    Console().print(table, domains_table(clusters))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
