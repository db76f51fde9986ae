"""TrainingJobs as tests and benchmarks handle them."""

import itertools
import json
import re
import shutil
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from e2e.cluster import ApiError, wait_for

OPERATOR_PODS = "/api/v1/namespaces/drawbar-system/pods?labelSelector=app.kubernetes.io/component=operator"
WORKLOADS = Path(__file__).parent / "workloads"


def merged(base, changes):
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both else value
    return {key: value for key, value in result.items() if value is not None}


def python(source, **spec):
    """A spec whose ranks run `source`. Without torch, it starts in a second."""
    return merged({"command": ["python", "-c", source], "recovery": {"preload": []}}, spec)


def idle(**spec):
    return python("import time; time.sleep(3600)", **spec)


def gpus(count, each=4, **workers):
    """`workers` for pods that hold GPUs but run one rank. With the default, each fills a node."""
    return {"count": count, "gpusPerWorker": each, "ranksPerWorker": 1, **workers}


class Job:
    def __init__(self, cluster, name, namespace="default"):
        self.cluster, self.name, self.namespace = cluster, name, namespace
        self.collection = f"/apis/drawbar.dev/v1alpha1/namespaces/{namespace}/trainingjobs"
        self.path = f"{self.collection}/{name}"
        self.folder = cluster.volume / namespace / name
        self.control = cluster.volume / "control" / name

    def create(self, spec, **metadata):
        body = {"apiVersion": "drawbar.dev/v1alpha1", "kind": "TrainingJob", "spec": spec}
        self.cluster.request("POST", self.collection, body | {"metadata": {"name": self.name, **metadata}})
        return self

    def edit(self, **spec):
        self.cluster.request("PATCH", self.path, {"spec": spec})

    def request_checkpoint(self, value):
        annotations = {"drawbar.dev/checkpoint-request": value}
        self.cluster.request("PATCH", self.path, {"metadata": {"annotations": annotations}})

    def delete(self):
        self.cluster.request("DELETE", self.path)

    @property
    def status(self):
        return self.cluster.get(self.path).get("status", {})

    def condition(self, kind):
        return next((c for c in self.status.get("conditions", []) if c["type"] == kind), {})

    def wait(self, describe, holds, timeout=150):
        """Returns the first status that `holds`. A job that finishes first will never get there."""

        def check():
            status = self.status
            try:
                if holds(status):
                    return status
            except KeyError:
                pass
            current = (
                status.get("observedGeneration") == self.cluster.get(self.path)["metadata"]["generation"]
            )
            assert not (current and status.get("phase") in ("Succeeded", "Failed")), (describe, status)
            return None

        try:
            return wait_for(f"{self.name} {describe}", check, timeout)
        except TimeoutError as error:
            raise TimeoutError(f"{error}; its status is {json.dumps(self.status, indent=1)}") from None

    def wait_phase(self, phase, attempt=0, **options):
        def holds(status):
            return status["phase"] == phase and status["attempt"] >= attempt

        return self.wait(f"to be {phase} (attempt {attempt} or later)", holds, **options)

    def wait_reason(self, reason):
        def holds(status):
            return any((c["type"], c["reason"]) == ("Running", reason) for c in status["conditions"])

        return self.wait(f"to give the reason {reason}", holds)

    def pods(self):
        path = f"/api/v1/namespaces/{self.namespace}/pods?labelSelector=drawbar.dev/job={self.name}"
        return self.cluster.get(path)["items"]

    def live_pods(self):
        return [pod for pod in self.pods() if pod["status"]["phase"] not in ("Succeeded", "Failed")]

    def workers(self):
        """The pods that are not on their way out, by index or "spare"."""
        pods = [pod for pod in self.pods() if "deletionTimestamp" not in pod["metadata"]]
        labels = [pod["metadata"]["labels"]["drawbar.dev/worker"] for pod in pods]
        return {
            int(label) if label.isdigit() else label: pod for label, pod in zip(labels, pods, strict=True)
        }

    def pod_names(self):
        return {index: pod["metadata"]["name"] for index, pod in self.workers().items()}

    def nodes(self):
        return {index: pod["spec"].get("nodeName") for index, pod in self.workers().items()}

    def delete_pod(self, index, grace=None):
        path = f"/api/v1/namespaces/{self.namespace}/pods/{self.pod_names()[index]}"
        self.cluster.request("DELETE", path if grace is None else f"{path}?gracePeriodSeconds={grace}")

    def logs(self, index):
        return self.cluster.get(f"/api/v1/namespaces/{self.namespace}/pods/{self.pod_names()[index]}/log")

    def wait_warm(self, index):
        """Until that pod, or the "spare", could start ranks at once."""

        def is_warm():
            pod = self.workers().get(index)
            return pod and pod["status"]["phase"] == "Running" and "ready to start ranks" in self.logs(index)

        wait_for(f"pod {index} of {self.name} to finish its imports", is_warm)

    @contextmanager
    def paused(self):
        """Holds the training still, for a job whose last step could come before what a test waits for."""
        pod, (*_, pid) = self.pod_names()[0], re.findall(r"rank 0 is process (\d+)", self.logs(0))

        def send(name):
            self.cluster.kubectl("exec", "-n", self.namespace, pod, "--", "sh", "-c", f"kill -s {name} {pid}")

        send("STOP")
        try:
            yield
        finally:
            send("CONT")

    def events(self, reason):
        uid = self.cluster.get(self.path)["metadata"]["uid"]
        selector = f"involvedObject.uid={uid},reason={reason}"
        events = self.cluster.get(f"/api/v1/namespaces/{self.namespace}/events?fieldSelector={selector}")
        return [event["message"] for event in events["items"]]

    def checkpoints(self):
        return sorted(
            int(path.name.removeprefix("step-")) for path in self.folder.glob("step-" + "[0-9]" * 9)
        )

    def damage_checkpoint(self, step):
        self.cluster.make_writable(self.folder)
        shard = max(
            (self.folder / f"step-{step:09}").glob("*.safetensors"), key=lambda path: path.stat().st_size
        )
        damaged = bytearray(shard.read_bytes())
        damaged[-1] ^= 1
        shard.write_bytes(damaged)

    # The rest is for jobs that run the workload.

    def touch(self, name):
        (self.control / name).touch()

    def steps(self, rank=0):
        """Every step that the rank has made, repeats included, oldest first."""
        texts = [path.read_text() for path in self.control.glob(f"steps-{rank}-*.jsonl")]
        entries = [json.loads(line) for text in texts for line in text.split("\n")[:-1]]
        return sorted(entries, key=lambda entry: entry["time"])

    def wait_steps(self, more=3, attempt=0):
        """Until rank 0 has made that many new steps, in that attempt or a later one."""
        known = len(self.steps())

        def made():
            return [entry for entry in self.steps()[known:] if entry["attempt"] >= attempt]

        self.wait(f"to make {more} steps in attempt {attempt} or later", lambda _: len(made()) >= more)
        return made()

    def repeated_steps(self):
        """Counted in full as soon as an attempt goes back, before it has made them all again."""
        steps = [entry["step"] for entry in sorted(self.steps(), key=lambda entry: entry["attempt"])]
        return sum(max(0, last + 1 - following) for last, following in itertools.pairwise(steps))

    def finish(self):
        """Lets it run to the end, and returns the digest of its weights."""
        self.touch("hurry")
        self.wait_phase("Succeeded")
        return (self.control / "weights").read_text()


class Jobs:
    """Makes jobs, and removes them and their files."""

    def __init__(self, cluster):
        self.cluster = cluster
        self._made = []

    def start(self, name, spec, namespace="default", **metadata):
        job = Job(self.cluster, name, namespace)
        self._made.append(job)
        return job.create(spec, **metadata)

    def workload_spec(self, name, env=None, script="train.py", **spec):
        control = Job(self.cluster, name).control
        control.mkdir(parents=True, exist_ok=True)
        control.chmod(0o777)
        for source in WORKLOADS.glob("*.py"):
            shutil.copy(source, control)
        values = {"CONTROL": f"/checkpoints/control/{name}", **(env or {})}
        base = {
            "command": ["python", f"/checkpoints/control/{name}/{script}"],
            "env": [{"name": key, "value": str(value)} for key, value in values.items()],
            "workers": gpus(3),
            "checkpoint": {"claimName": "checkpoints", "everySteps": 25},
        }
        return merged(base, spec)

    def train(self, name, namespace="default", env=None, **spec):
        """Starts the workload, by default on three nodes."""
        return self.start(name, self.workload_spec(name, env, **spec), namespace)

    def clean_up(self):
        self.cluster.heal()
        for job in self._made:
            pods = f"/api/v1/namespaces/{job.namespace}/pods?labelSelector=drawbar.dev/job={job.name}"
            for path in (job.path, f"{pods}&gracePeriodSeconds=1"):
                try:
                    self.cluster.request("DELETE", path)
                except ApiError as error:
                    if error.status != 404:
                        raise
        for job in self._made:
            wait_for(f"the pods of {job.name} to go", lambda job=job: not job.pods())
            self.cluster.make_writable(job.folder, job.control)
            shutil.rmtree(job.folder, ignore_errors=True)
            shutil.rmtree(job.control, ignore_errors=True)
        self._made.clear()


@contextmanager
def drained(cluster, node):
    try:
        cluster.kubectl("drain", node, "--ignore-daemonsets", "--delete-emptydir-data")
        yield
    finally:
        cluster.kubectl("uncordon", node)


@contextmanager
def bad_gpu_health(cluster, node):
    def patch(condition):
        body = {"status": {"conditions": [{"type": "GpuXid", **condition}]}}
        cluster.request(
            "PATCH", f"/api/v1/nodes/{node}/status", body, "application/strategic-merge-patch+json"
        )

    patch({"status": "True"})
    try:
        yield
    finally:
        patch({"$patch": "delete"})


def foreign_pod(cluster, name, node, **spec):
    """One that takes a GPU of `node`, past the scheduler."""
    container = {"name": name, "image": cluster.trainer_image, "command": ["sleep", "3600"]}
    container["resources"] = {"limits": {"nvidia.com/gpu": 1}}
    spec |= {"nodeName": node, "containers": [container]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def priority_class(name, **fields):
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    return kind | {"metadata": {"name": name}, "value": 1000, **fields}


def leader(cluster):
    """The operator's pod that holds the Lease, if it is running."""
    lease = cluster.get("/apis/coordination.k8s.io/v1/namespaces/drawbar-system/leases/drawbar") or {}
    holder = lease.get("spec", {}).get("holderIdentity")
    pods = cluster.get(OPERATOR_PODS)["items"]
    running = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
    return next((pod for pod in running if pod["metadata"]["name"] == holder), None)


def operator_metrics(cluster):
    """The leader's, by series."""
    with cluster.port_forward(f"pod/{leader(cluster)['metadata']['name']}", 8080, "drawbar-system") as port:
        text = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=10).read().decode()
    samples = [line.rpartition(" ") for line in text.splitlines() if not line.startswith("#")]
    return {series: float(value) for series, _, value in samples}


def signal_operator(cluster, signum):
    """Signals the leader from outside its container, and returns a way to signal that process again."""
    pod = wait_for("a leading operator", lambda: leader(cluster))
    (pid,) = cluster.provider.as_root(_FIND_OPERATOR, pod["metadata"]["uid"]).split()

    def send(signum):
        cluster.provider.as_root('kill -s "$1" "$2"', signum.name.removeprefix("SIG"), pid)

    send(signum)
    return send


_FIND_OPERATOR = r"""
for process in /proc/[0-9]*; do
    if tr '\0' '\n' <"$process/cmdline" | grep -qx drawbar_operator && grep -q "$1" "$process/mountinfo"; then
        basename "$process"
    fi
done
"""
