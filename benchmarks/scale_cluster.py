"""What the scale benchmark runs on: a client, node objects, and the real operator as a process."""

import asyncio
import base64
import contextlib
import json
import os
import socket
import ssl
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from drawbar_api import names
from drawbar_operator.kube.client import JOBS, MERGE_PATCH, SECRETS, Json
from drawbar_operator.kube.effects import REQUESTS_AT_ONCE
from e2e.cluster.apiserver import BareApiServer

T = TypeVar("T")


class Client:
    def __init__(self, server: BareApiServer) -> None:
        self.session = aiohttp.ClientSession(
            server.url,
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=server.ca_file)),
            headers={"Authorization": f"Bearer {server.token}"},
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=1 << 20,
        )

    async def send(self, method: str, path: str, body: Any = None, patch: str = MERGE_PATCH) -> bytes:
        headers = {"Content-Type": patch} if method == "PATCH" else {}
        async with self.session.request(method, path, json=body, headers=headers) as response:
            data = await response.read()
        if not response.ok:
            raise RequestFailed(response.status, f"{method} {path}: {data.decode()}")
        return data

    async def get(self, path: str) -> Any:
        return json.loads(await self.send("GET", path))

    async def watch(self, path: str, since: str = "0") -> AsyncGenerator[tuple[str, Json], None]:
        """By default it begins with the objects in the server's cache."""
        while True:  # the server drops a watch that falls behind
            async with self.session.get(path, params={"watch": "1", "resourceVersion": since}) as response:
                async for line in response.content:
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        raise RequestFailed(event["object"]["code"], f"watching {path}: {line.decode()}")
                    since = event["object"]["metadata"]["resourceVersion"]
                    yield event["type"], event["object"]

    async def add_namespace(self, name: str) -> None:
        await self.send("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        account = {"metadata": {"name": "default"}}
        await self.send("POST", f"/api/v1/namespaces/{name}/serviceaccounts", account)

    async def add_job(self, job: Json) -> Json:
        return dict(json.loads(await self.send("POST", JOBS.path(job["metadata"]["namespace"]), job)))

    async def writes(self) -> float:
        """By the server's own count. Leases are left out: the server renews one, and so does the operator."""
        return sum(
            value
            for labels, value in _samples(await self.send("GET", "/metrics"), "apiserver_request_total")
            if labels["verb"] not in ("GET", "LIST", "WATCH") and labels["resource"] != "leases"
        )


class RequestFailed(RuntimeError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def _samples(page: bytes, name: str) -> list[tuple[dict[str, str], float]]:
    lines = "\n".join(line for line in page.decode().splitlines() if line.startswith(name))
    return [(s.labels, s.value) for family in text_string_to_metric_families(lines) for s in family.samples]


async def for_each(items: Iterable[T], act: Callable[[T], Awaitable[object]]) -> None:
    """As many at a time as the operator sends."""
    pending = iter(items)

    async def work() -> None:
        for item in pending:
            await act(item)

    await asyncio.gather(*(work() for _ in range(REQUESTS_AT_ONCE)))


async def until(what: str, holds: Callable[[], Awaitable[object]], every: float = 0.1) -> None:
    deadline = time.monotonic() + 120
    while not await holds():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited 120 s for {what}")
        await asyncio.sleep(every)


def node(number: int) -> Json:
    """Eight GPUs, in racks of 16 and blocks of 256, with as many labels as feature discovery leaves."""
    labels = {
        "kubernetes.io/hostname": f"node-{number}",
        "topology.kubernetes.io/zone": f"zone-{number // 2048}",
        "drawbar.dev/block": f"block-{number // 256}",
        "drawbar.dev/rack": f"rack-{number // 16}",
        "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3",
        "nvidia.com/gpu.memory": "81559",
        names.NVLINK_SIZE_LABEL: "8",
        names.P2P_LABEL: "nvlink",
        names.GDS_LABEL: "true",
    } | {f"feature.node.kubernetes.io/cpu-cpuid.FLAG{flag}": "true" for flag in range(60)}
    room = {"cpu": "192", "memory": "2Ti", "pods": "110", names.GPU_RESOURCE: "8"}
    status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
    return {"metadata": {"name": f"node-{number}", "labels": labels}, "status": status}


def job(namespace: str, name: str, workers: int, **spec: Any) -> Json:
    return {
        "apiVersion": names.API_VERSION,
        "kind": names.KIND,
        "metadata": {"name": name, "namespace": namespace},
        "spec": {
            "command": ["python", "train.py"],
            "workers": {"count": workers, "gpusPerWorker": 8},
            # A token can be bound only to a pod that names its account, and no admission plugin does here.
            "podTemplate": {"spec": {"serviceAccountName": "default"}},
            **spec,
        },
    }


@dataclass(frozen=True)
class Operator:
    pid: int
    agent_port: int
    http: aiohttp.ClientSession
    progress_seconds: int

    async def scrape(self) -> bytes:
        async with self.http.get("/metrics") as response:
            return await response.read()

    async def metric(self, name: str, **wanted: str) -> float:
        samples = _samples(await self.scrape(), name)
        return sum(value for labels, value in samples if wanted.items() <= labels.items())

    async def leads(self) -> bool:
        with contextlib.suppress(aiohttp.ClientConnectionError):
            return await self.metric("drawbar_operator_leader") == 1
        return False

    async def settle(self) -> None:
        """Until it has worked off what happened before, and uses under a fifth of a core."""
        used = 0.0

        async def is_quiet() -> bool:
            nonlocal used
            earlier, used = used, await self.metric("process_cpu_seconds_total")
            return used - earlier < 0.1

        await until("the operator to settle", is_quiet, every=0.5)

    def peak_mebibytes(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024


async def certificate(client: Client) -> str:
    secret = await client.get(SECRETS.path("default", "drawbar-tls"))
    return base64.b64decode(secret["data"]["tls.crt"]).decode()


@contextlib.asynccontextmanager
async def running_operator(server: BareApiServer, progress_seconds: int) -> AsyncIterator[Operator]:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        agent_port, http_port = first.getsockname()[1], second.getsockname()[1]
    settings = {
        "namespace": "default",
        "bindAddress": "127.0.0.1",
        "agentAddress": f"127.0.0.1:{agent_port}",
        "agentPort": agent_port,
        "httpPort": http_port,
        "progressInterval": f"{progress_seconds}s",
        "logLevel": "WARNING",
    }
    environment = os.environ | {
        "KUBECONFIG": str(server.kubeconfig),
        "DRAWBAR_SETTINGS": json.dumps(settings),
    }
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", "drawbar_operator", env=environment)
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{http_port}") as http:
            operator = Operator(process.pid, agent_port, http, progress_seconds)
            await until("the operator to lead", operator.leads)
            yield operator
    finally:
        process.terminate()
        await process.wait()
