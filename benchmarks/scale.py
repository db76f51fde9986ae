"""The real operator on a real API server with thousands of node objects, and simulated agents."""

import argparse
import asyncio
import contextlib
import resource
import statistics
import time
from collections import Counter
from collections.abc import AsyncIterator

from rich.console import Console
from rich.table import Table

from benchmarks.exits import exit_with
from benchmarks.scale_agents import STEP_RATE_ENV, Agent, Kubelets
from benchmarks.scale_cluster import (
    Client,
    Operator,
    RequestFailed,
    certificate,
    for_each,
    job,
    node,
    running_operator,
    until,
)
from drawbar_api import wire
from drawbar_api.crd import custom_resource_definition
from drawbar_api.job import parse_job
from drawbar_api.spec import MAX_WORKERS
from drawbar_operator.channel import tls
from drawbar_operator.kube.client import JOBS, NODES, PODS, STRATEGIC_PATCH
from drawbar_operator.pods import PodSettings, worker_template
from drawbar_operator.pods.binding import UNGATE_PATCH, is_gated
from drawbar_operator.pods.worker import Gang, worker_pod
from e2e.cluster.apiserver import BareApiServer, bare_api_server
from e2e.cluster.shell import step

ROUNDS = 3
SAMPLES = 20


class Results:
    def __init__(self, title: str) -> None:
        self.table = Table("Measure", "Result", "Target", "", title=title)
        self.missed = False

    def add(self, name: str, value: float, unit: str = "", most: float | None = None) -> None:
        met = most is None or value <= most
        target, verdict = ("", "") if most is None else (f"≤ {most:g}", "met" if met else "MISSED")
        self.table.add_row(name, f"{value:.3g} {unit}", target, verdict)
        self.missed |= not met


async def bare_gang(client: Client, name: str, workers: int) -> float:
    """The operator's requests, from bodies made beforehand, with no operator running."""
    raw = job("gang", name, workers)
    raw["metadata"]["uid"] = "00000000-0000-0000-0000-000000000000"
    parsed, gang = parse_job(raw), Gang(name, workers, 1)
    template = worker_template(parsed, PodSettings(operator_ca=tls.issue().certificate))
    pods = [worker_pod(parsed, template, gang, f"{name}-{i}", i, f"node-{i}", True) for i in range(workers)]
    started = time.perf_counter()
    await for_each(pods, lambda pod: client.send("POST", f"{PODS.path('gang')}?fieldValidation=Strict", pod))
    paths = (PODS.path("gang", pod["metadata"]["name"]) for pod in pods)
    await for_each(paths, lambda path: client.send("PATCH", path, UNGATE_PATCH, STRATEGIC_PATCH))
    seconds = time.perf_counter() - started
    await clear(client, "gang")
    return seconds


async def operators_gang(client: Client, operator: Operator, name: str, workers: int) -> float:
    """From submitting the job, so with the preflight and the placement."""

    async def ungated() -> float:
        return await operator.metric("drawbar_operator_api_requests_total", method="PATCH", resource="pods")

    async def is_done() -> bool:
        return await ungated() >= before + workers

    await operator.settle()
    before, started = await ungated(), time.perf_counter()
    await client.add_job(job("gang", name, workers))
    await until("the gang", is_done)
    seconds = time.perf_counter() - started
    pods = (await client.get(PODS.path("gang")))["items"]
    assert len(pods) == workers and not any(map(is_gated, pods))
    return seconds


async def clear(client: Client, namespace: str) -> None:
    """No garbage collector runs here."""
    for kind in (JOBS, PODS):
        await client.send("DELETE", kind.path(namespace), {"gracePeriodSeconds": 0})


async def all_reach(client: Client, phase: str, namespace: str, jobs: int) -> None:
    reached: set[str] = set()
    async with asyncio.timeout(300), contextlib.aclosing(client.watch(JOBS.path(namespace))) as changes:
        async for _, changed in changes:
            if changed.get("status", {}).get("phase") == phase:
                reached.add(changed["metadata"]["name"])
            if len(reached) == jobs:
                return


async def recovery(agent: Agent) -> float:
    """From a rank's crash to the order for the next attempt: the peers are halted in between."""
    agent.started.clear()
    started = time.perf_counter()
    agent.end("Failed", wire.Failure("ExitCode", "a crash", time.time(), exit_code=1))
    await asyncio.wait_for(agent.started.wait(), 60)
    return time.perf_counter() - started


@contextlib.asynccontextmanager
async def running(kubelets: Kubelets) -> AsyncIterator[None]:
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(kubelets.run())
        yield
        task.cancel()


async def status_writes(client: Client, operator: Operator, results: Results) -> None:
    rates, jobs = {"slow": 1, "fast": 100}, 5
    for namespace, rate in rates.items():
        for number in range(jobs):
            env = [{"name": STEP_RATE_ENV, "value": str(rate)}]
            await client.add_job(job(namespace, f"job-{number}", 2, env=env))
        await all_reach(client, "Running", namespace, jobs)
    writes: Counter[str] = Counter()
    since = (await client.get(JOBS.path()))["metadata"]["resourceVersion"]
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(2.5 * operator.progress_seconds):
            async for _, changed in client.watch(JOBS.path(), since):
                writes[changed["metadata"]["namespace"]] += 1
    for namespace, rate in rates.items():
        results.add(f"Status writes per job, {rate} step(s) a second", writes[namespace] / jobs)
        await clear(client, namespace)
    results.add("  ratio", writes["fast"] / writes["slow"], most=1.1)


async def many_jobs(
    client: Client, operator: Operator, kubelets: Kubelets, jobs: int, results: Results
) -> None:
    started = time.perf_counter()
    await for_each(range(jobs), lambda number: client.add_job(job("many", f"job-{number}", 2)))
    await all_reach(client, "Running", "many", jobs)
    results.add(f"{jobs} jobs of 2 workers, submitted to Running", time.perf_counter() - started, "s")
    await asyncio.sleep(operator.progress_seconds / 2)
    used, started, times = await operator.metric("process_cpu_seconds_total"), time.perf_counter(), []
    for number in range(min(SAMPLES, jobs)):
        times.append(await recovery(kubelets.agents["many", f"job-{number}", "0"]))
        await asyncio.sleep(operator.progress_seconds / SAMPLES)
    used = await operator.metric("process_cpu_seconds_total") - used
    results.add("  the operator's processor use", used / (time.perf_counter() - started), "cores")
    results.add("  a crash to the next attempt, median", statistics.median(times), "s")
    results.add(f"  worst of {len(times)}", max(times), "s", most=wire.HEARTBEAT_SECONDS)
    started = time.perf_counter()
    await operator.scrape()
    results.add("  one scrape of the metrics", time.perf_counter() - started, "s", most=1)


async def idle(client: Client, operator: Operator, kubelets: Kubelets, jobs: int, results: Results) -> None:
    """Jobs that have finished, that are suspended, and that will never fit."""
    for (namespace, _, _), agent in kubelets.agents.items():
        if namespace == "many":
            agent.end("Succeeded")
    for number in range(SAMPLES):
        await client.add_job(job("idle", f"suspended-{number}", 2, suspend=True))
        await client.add_job(job("idle", f"queued-{number}", 2, placement={"gpuProducts": ["none"]}))
    await all_reach(client, "Succeeded", "many", jobs)
    await all_reach(client, "Queued", "idle", SAMPLES)
    writes = -1.0

    async def settled() -> bool:
        nonlocal writes
        earlier, writes = writes, await client.writes()
        return writes == earlier

    with contextlib.suppress(TimeoutError):
        await until("the last events to be written", settled, every=1)
    await asyncio.sleep(window := 2 * operator.progress_seconds)
    results.add(f"Writes in {window} s with every job at rest", await client.writes() - writes, most=0)


async def refusals(client: Client, kubelets: Kubelets, results: Results) -> None:
    started = time.perf_counter()
    try:
        await client.add_job(job("idle", "too-large", MAX_WORKERS + 1))
    except RequestFailed as error:
        assert error.status == 422, error
    else:
        raise AssertionError("a job over the limit was accepted")
    results.add(f"Refusing {MAX_WORKERS + 1:,} workers", time.perf_counter() - started, "s", most=1)
    reader, writer = await kubelets.dial()
    started = time.perf_counter()
    writer.write(b"x" * (wire.MAX_REPORT_BYTES + 1))
    with contextlib.suppress(ConnectionError):
        await reader.read()
    name = f"Refusing a message over {wire.MAX_REPORT_BYTES >> 10} KiB"
    results.add(name, time.perf_counter() - started, "s", most=1)
    writer.transport.abort()


async def measure(server: BareApiServer, client: Client, size: argparse.Namespace, results: Results) -> None:
    with step(f"Creating {size.nodes:,} nodes"):
        crds = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        await client.send("POST", crds, custom_resource_definition())
        await for_each(["gang", "slow", "fast", "many", "idle"], client.add_namespace)
        await for_each(range(size.nodes), lambda number: client.send("POST", NODES.path(), node(number)))
    with step("A gang by a bare client"):
        bare = statistics.median([await bare_gang(client, f"bare{n}", size.workers) for n in range(ROUNDS)])

    async with running_operator(server, size.interval) as operator:
        with step("A gang by the operator"):
            times = []
            for number in range(ROUNDS):
                await clear(client, "gang")
                times.append(await operators_gang(client, operator, f"gang{number}", size.workers))
        results.add(f"{size.workers:,} pods created and ungated: a bare client", bare, "s")
        results.add("  the operator", statistics.median(times), "s")
        results.add("  ratio", statistics.median(times) / bare, most=2)

        kubelets = Kubelets(client, operator.agent_port, await certificate(client))
        async with running(kubelets):
            with step("Running that gang"):
                await all_reach(client, "Running", "gang", 1)
                crashed = kubelets.agents["gang", f"gang{ROUNDS - 1}", "0"]
                results.add("  a crash in that gang to the next attempt", await recovery(crashed), "s")
                await clear(client, "gang")
            with step("Counting status writes"):
                await status_writes(client, operator, results)
            with step(f"Running {size.jobs} jobs"):
                await many_jobs(client, operator, kubelets, size.jobs, results)
            with step("Leaving the cluster idle"):
                await idle(client, operator, kubelets, size.jobs, results)
            await refusals(client, kubelets, results)
        errors = await operator.metric("drawbar_operator_errors_total")
        results.add("Passes that ended in an error", errors, most=0)
        results.add("The operator's peak memory", operator.peak_mebibytes(), "MiB", most=500)


async def run(server: BareApiServer, size: argparse.Namespace, results: Results) -> None:
    client = Client(server)
    async with client.session:
        await measure(server, client, size, results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"nodes": 5000, "workers": 1024, "jobs": 500}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument(
        "--interval", type=int, default=10, help="the operator's progressInterval, in seconds"
    )
    size = parser.parse_args()
    if size.nodes < max(size.workers, 2 * size.jobs, 20):
        parser.error("every worker needs a node: raise --nodes")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    results = Results(f"The operator on {size.nodes:,} nodes")
    with bare_api_server() as server:
        try:
            asyncio.run(run(server, size, results))
        finally:
            Console().print(results.table)
    return int(results.missed)


if __name__ == "__main__":
    exit_with(main)
