"""Stands in for the scheduler, the kubelets and the agents.

Each pod is bound where it is pinned and marked as running. Its agent then dials the operator over
TLS with a real pod-bound token, and reports steps that nobody made.
"""

import asyncio
import contextlib
import json
import ssl
import time
from dataclasses import replace

from benchmarks.scale_cluster import Client, RequestFailed
from drawbar_api import names, wire
from drawbar_api.units import format_time
from drawbar_operator.kube.client import PODS, Json
from drawbar_operator.kube.effects import REQUESTS_AT_ONCE
from drawbar_operator.pods.binding import is_gated, pinned_node

# A job's environment variable. Its agents report every single step, which real ones never do.
STEP_RATE_ENV = "STEPS_PER_SECOND"


class Agent:
    def __init__(self, step_seconds: float, writer: asyncio.StreamWriter) -> None:
        self.report = wire.Report()
        self.started = asyncio.Event()  # set by each new attempt
        self._step_seconds, self._writer = step_seconds, writer

    def end(self, state: wire.State, failure: wire.Failure | None = None) -> None:
        self._send(replace(self.report, state=state, failure=failure))

    def obey(self, directive: wire.Directive) -> None:
        report, attempt = self.report, directive.attempt
        if directive.program:
            report = replace(report, prepared=directive.program.revision, port=29500)
        if attempt and attempt.number > report.attempt:
            report = wire.Report(attempt.number, "Running", report.prepared, report.port, uses_run=True)
            report = replace(report, resumed=wire.Resumed(0), progress=wire.Progress(0))
            self.started.set()
        elif report.state == "Running" and attempt is None:
            report = replace(report, state="Halted")
        elif report.state == "Running" and directive.barrier and directive.barrier.stop:
            report = replace(report, state="Stopped")
        if report != self.report:
            self._send(report)

    async def train(self) -> None:
        while True:
            report, seconds = self.report, self._step_seconds
            if report.state == "Running" and report.progress:
                step = report.progress.step + 1
                progress = wire.Progress(
                    step, 10**9, 1 + 1 / step, None, 1e5, seconds, seconds, 0, step * seconds
                )
                report = replace(report, progress=progress)
            self._send(report)
            await asyncio.sleep(seconds)

    def _send(self, report: wire.Report) -> None:
        self.report = report
        if not self._writer.is_closing():
            self._writer.write(wire.encode(report))


class Kubelets:
    def __init__(self, client: Client, agent_port: int, certificate: str) -> None:
        self._client, self._port = client, agent_port
        self._tls = ssl.create_default_context(cadata=certificate)
        self._starting = asyncio.Semaphore(REQUESTS_AT_ONCE)
        self.agents: dict[tuple[str, str, str], Agent] = {}  # by namespace, job and worker

    async def run(self) -> None:
        running: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            async for kind, pod in self._client.watch(PODS.path()):
                uid = pod["metadata"]["uid"]
                if kind == "DELETED" or "deletionTimestamp" in pod["metadata"]:
                    if task := running.pop(uid, None):
                        task.cancel()
                        tasks.create_task(self._remove(pod))
                elif uid not in running and not is_gated(pod):
                    running[uid] = tasks.create_task(self._run_pod(pod))

    async def dial(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        name = names.OPERATOR_TLS_NAME
        return await asyncio.open_connection("127.0.0.1", self._port, ssl=self._tls, server_hostname=name)

    async def _remove(self, pod: Json) -> None:
        async with self._starting:
            with contextlib.suppress(RequestFailed):  # it is gone already
                await self._client.send("DELETE", _path(pod), {"gracePeriodSeconds": 0})

    async def _run_pod(self, pod: Json) -> None:
        async with self._starting:
            token = await self._start(pod)
            reader, writer = await self.dial()
        writer.write(wire.encode(wire.Hello(token)))
        environment = {entry["name"]: entry.get("value") for entry in pod["spec"]["containers"][0]["env"]}
        labels = pod["metadata"]["labels"]
        agent = Agent(1 / float(environment.get(STEP_RATE_ENV) or 1), writer)
        self.agents[pod["metadata"]["namespace"], labels[names.JOB_LABEL], labels[names.WORKER_LABEL]] = agent
        training = asyncio.create_task(agent.train())
        try:
            with contextlib.suppress(ConnectionError):
                async for line in reader:
                    directive = wire.decode(wire.Directive, line)
                    if directive.exit is not None:
                        await self._exit(pod, directive.exit)
                        break
                    agent.obey(directive)
        finally:
            training.cancel()
            writer.transport.abort()

    async def _exit(self, pod: Json, code: int) -> None:
        now = format_time(time.time())
        state = {"terminated": {"exitCode": code, "startedAt": now, "finishedAt": now}}
        container = {"name": names.CONTAINER, "state": state}
        status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [container]}
        async with self._starting:
            with contextlib.suppress(RequestFailed):  # it has been deleted
                await self._client.send("PATCH", f"{_path(pod)}/status", {"status": status})

    async def _start(self, pod: Json) -> str:
        metadata, send = pod["metadata"], self._client.send
        binding = {"metadata": {"name": metadata["name"]}, "target": {"name": pinned_node(pod)}}
        await send("POST", f"{_path(pod)}/binding", binding)
        container = {"name": names.CONTAINER, "state": {"running": {"startedAt": format_time(time.time())}}}
        status = {"phase": "Running", "podIP": "127.0.0.1", "containerStatuses": [container]}
        await send("PATCH", f"{_path(pod)}/status", {"status": status})
        bound_to = {"apiVersion": "v1", "kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]}
        request = {"spec": {"audiences": [names.TOKEN_AUDIENCE], "boundObjectRef": bound_to}}
        path = f"/api/v1/namespaces/{metadata['namespace']}/serviceaccounts/default/token"
        return str(json.loads(await send("POST", path, request))["status"]["token"])


def _path(pod: Json) -> str:
    return PODS.path(pod["metadata"]["namespace"], pod["metadata"]["name"])
