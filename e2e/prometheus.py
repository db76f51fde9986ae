"""A real Prometheus, its promtool, and the queries that Grafana would send."""

import json
import re
import shutil
import socket
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from e2e.cluster.paths import CHART
from e2e.cluster.shell import ClusterError, run, wait_for
from e2e.cluster.tools import debian_environment, debian_root

RULES = CHART / "alerts/drawbar.yaml"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name: str) -> str:
    """conda-forge's Prometheus has no promtool, and only some releases give it a package of its own."""
    if found := shutil.which(name):
        return found
    if not shutil.which("apt-get"):
        pytest.skip(f"needs {name} on PATH, or apt to fetch it")
    return str(shutil.which(name, path=debian_environment(debian_root("^prom(etheus|tool)$"))["PATH"]))


def promtool(*arguments: object, input: str | None = None) -> None:
    run(program("promtool"), *arguments, input=input)


def fetch(url: str) -> str:
    with _DIRECT.open(url, timeout=30) as response:
        return str(response.read().decode())


@dataclass(frozen=True)
class Query:
    dashboard: str
    panel: str
    legend: str
    expression: str
    instant: bool

    def filled(self, namespace: str, name: str) -> str:
        values = {"job_namespace": namespace, "job_name": name, "__rate_interval": "2m"}
        return re.sub(r"\$(\w+)", lambda variable: values[variable[1]], self.expression)


def dashboards() -> list[dict]:
    return [json.loads(path.read_text()) for path in sorted(CHART.glob("dashboards/*.json"))]


def panel_queries(boards: list[dict]) -> list[Query]:
    return [
        Query(board["uid"], panel["title"], target.get("legendFormat", ""), target["expr"], target["instant"])
        for board in boards
        for panel in board["panels"]
        for target in panel.get("targets", [])
    ]


@dataclass(frozen=True)
class Prometheus:
    url: str

    def get(self, path: str, **parameters: object):
        try:
            return json.loads(fetch(f"{self.url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"))["data"]
        except urllib.error.HTTPError as error:
            raise ClusterError(f"Prometheus refused {parameters}: {error.read().decode()}") from None

    def query(self, expression: str, **parameters: object) -> list[dict]:
        return self.get("query", query=expression, **parameters)["result"]

    def over(self, expression: str, start: float, end: float) -> list[dict]:
        return self.get("query_range", query=expression, start=start, end=end, step=0.25)["result"]

    def value(self, expression: str) -> float | None:
        return next((float(series["value"][1]) for series in self.query(expression)), None)


@contextmanager
def running_prometheus(folder: Path, target_port: int, rules: Path) -> Iterator[Prometheus]:
    """Scrapes a port on loopback, under the target labels that a ServiceMonitor would give."""
    labels = {"namespace": "drawbar-system", "pod": "drawbar", "node": "control"}
    target = {"targets": [f"127.0.0.1:{target_port}"], "labels": labels}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(rules)],
        "scrape_configs": [{"job_name": "drawbar", "static_configs": [target]}],
    }
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    command = [
        program("prometheus"),
        f"--config.file={folder}/prometheus.yaml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={address}",
        "--log.level=warn",
    ]
    with subprocess.Popen(command) as process:

        def is_ready() -> bool:
            assert process.poll() is None, "Prometheus did not start"
            try:
                return bool(fetch(f"http://{address}/-/ready"))
            except OSError:
                return False

        try:
            wait_for("Prometheus", is_ready)
            yield Prometheus(f"http://{address}")
        finally:
            process.kill()
