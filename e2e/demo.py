"""`make demo`: trains a small language model on the test cluster, and destroys one of its pods on the way."""

import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from e2e.cluster import Cluster, ClusterError, Unavailable, running_cluster, wait_for
from e2e.cluster.paths import CHECKOUT, LOGS
from e2e.cluster.shell import say

MANIFEST = CHECKOUT / "examples/quickstart.yaml"
JOB = "quickstart"
PATIENCE = 900

Status = dict[str, Any]


def main() -> int:
    with ExitStack() as stack:
        try:
            cluster = stack.enter_context(running_cluster())
        except Unavailable as error:
            say(f"{error}.\nTraining the same job on this machine instead.")
            return train_locally()
        # A namespace of its own, since the cluster may be one that the user has brought up.
        namespace = f"demo-{secrets.token_hex(2)}"
        cluster.kubectl("create", "namespace", namespace)
        stack.callback(cluster.kubectl, "delete", "namespace", namespace, "--wait=false", check=False)
        cluster.create_claim(namespace)
        try:
            Demo(cluster, namespace).play()
        except (ClusterError, TimeoutError) as error:
            cluster.save_logs(LOGS / "demo")
            error.add_note(f"The cluster's logs are in {LOGS / 'demo'}")
            raise
    return 0


def train_locally() -> int:
    with tempfile.TemporaryDirectory(prefix="drawbar-demo-") as folder:
        arguments = ["run", str(MANIFEST.relative_to(CHECKOUT)), "--dir", folder, "--simulate-gpus"]
        print(f"\n$ drawbar {' '.join(arguments)}", flush=True)
        return subprocess.run([sys.executable, "-m", "drawbar_cli", *arguments], cwd=CHECKOUT).returncode


class Demo:
    def __init__(self, cluster: Cluster, namespace: str) -> None:
        self.cluster = cluster
        self.namespace = namespace
        self.last_line = ""

    def play(self) -> None:
        heading("The cluster. Its GPUs are simulated: the ranks train on the CPU.")
        self.show("get", "nodes", "-L", "drawbar.dev/rack,drawbar.dev/nvlink-size,drawbar.dev/gds")

        heading("Submit a job of three workers.")
        self.show("apply", "-f", str(MANIFEST))
        self.follow("the job to run", lambda status: status.get("phase") == "Running")

        heading("Where Drawbar placed it.")
        self.show_pods()
        self.show("get", "trainingjob", JOB, "-o", "jsonpath={.status.placement}")

        heading("Train until the first checkpoint.")
        before = self.follow("a checkpoint", lambda status: "step" in status.get("checkpoint", {}))

        heading("Destroy a pod, with no warning and no time to save.")
        selector = f"drawbar.dev/job={JOB},drawbar.dev/worker=1"
        self.show("delete", "pod", "-l", selector, "--force", "--grace-period=0")
        resumed = self.follow(
            "the job to resume",
            lambda status: status["attempt"] > before["attempt"] and "resumedFrom" in status,
        )

        heading(f"The job has resumed from {resumed['resumedFrom']}. Only the lost pod is new.")
        self.show_pods()
        self.follow("the job to succeed", lambda status: status["phase"] == "Succeeded")

        heading("Done.")
        self.show("get", "trainingjob", JOB)

    def show(self, *arguments: str) -> None:
        print("$ kubectl", " ".join(arguments).replace(f"{CHECKOUT}/", ""))
        print(self.cluster.kubectl("--namespace", self.namespace, *arguments).stdout.rstrip(), flush=True)

    def show_pods(self) -> None:
        columns = "POD:.metadata.name,NODE:.spec.nodeName,CREATED:.metadata.creationTimestamp"
        self.show("get", "pods", "-o", f"custom-columns={columns}")

    def follow(self, goal: str, reached: Callable[[Status], bool]) -> Status:
        """Prints each change of the job's status until the goal is reached."""
        path = f"/apis/drawbar.dev/v1alpha1/namespaces/{self.namespace}/trainingjobs/{JOB}"

        def look() -> Status | None:
            status = self.cluster.request("GET", path).get("status", {})
            if (line := describe(status)) != self.last_line:
                print(line, flush=True)
                self.last_line = line
            if reached(status):
                return status
            if status.get("phase") in ("Succeeded", "Failed"):
                raise ClusterError(f"the job ended while the demo waited for {goal}")
            return None

        return wait_for(goal, look, timeout=PATIENCE)


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def describe(status: Status) -> str:
    progress = status.get("progress", {})
    parts = [f"{status.get('phase', 'Submitted'):<10}"]
    if progress.get("step"):
        parts.append(f"step {progress['step']:>4}/{progress.get('totalSteps', '?')}")
    if "loss" in progress:
        parts.append(f"loss {progress['loss']}")
    if "step" in status.get("checkpoint", {}):
        parts.append(f"checkpoint {status['checkpoint']['step']}")
    return "  ".join(["", *parts, status.get("message") or ""]).rstrip()
