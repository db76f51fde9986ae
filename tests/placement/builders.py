"""Small builders. Everything goes in as Kubernetes JSON, through the same readers as in the operator."""

from dataclasses import replace

from drawbar_api.job import parse_job
from drawbar_operator.placement import Demand, Grant, Slot, Usage, read_node, read_request, schedule
from drawbar_operator.pods import PodSettings, worker_template

GPU = "nvidia.com/gpu"
NOW = 1000.0
LABELS = {
    "zone": "topology.kubernetes.io/zone",
    "block": "drawbar.dev/block",
    "rack": "drawbar.dev/rack",
    "clique": "nvidia.com/gpu.clique",
    "product": "nvidia.com/gpu.product",
    "memory": "nvidia.com/gpu.memory",
    "nvlink": "drawbar.dev/nvlink-size",
    "p2p": "drawbar.dev/p2p",
    "gds": "drawbar.dev/gds",
}


def raw_node(name, gpus=8, *, labels=None, spec=None, conditions=None, allocatable=None, **short_labels):
    known = {LABELS[key]: str(value).lower() for key, value in short_labels.items() if value is not None}
    conditions = {"Ready": "True"} | (conditions or {})
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": known | (labels or {})},
        "spec": spec or {},
        "status": {
            "allocatable": {GPU: str(gpus), "cpu": "64", "memory": "512Gi", "pods": "110"}
            | (allocatable or {}),
            "conditions": [{"type": kind, "status": status} for kind, status in conditions.items()],
        },
    }


def node(name, gpus=8, **details):
    return read_node(raw_node(name, gpus, **details))


def racks(gpus=8, **sizes):
    """`racks(a=2, b=1)` has the nodes a0 and a1 in rack a, and b0 in rack b, all in one block."""
    return [
        node(f"{rack}{number}", gpus, zone="z", block="k", rack=rack)
        for rack, size in sizes.items()
        for number in range(size)
    ]


def raw_job(count=1, gpus=8, *, workers=None, pod=None, name="job", **placement):
    spec = {
        "command": ["python", "train.py"],
        "workers": {"count": count, "gpusPerWorker": gpus} | (workers or {}),
        "placement": placement,
    }
    if pod:
        spec["podTemplate"] = {"spec": pod}
    return {
        "apiVersion": "drawbar.dev/v1alpha1",
        "kind": "TrainingJob",
        "metadata": {"name": name},
        "spec": spec,
    }


def request(count=1, gpus=8, *, claim=None, volume=None, avoid=(), **details):
    job = parse_job(raw_job(count, gpus, **details))
    return read_request(job.spec, worker_template(job, PodSettings()), claim, volume, frozenset(avoid))


def queued(name, wanted, **fields):
    return Demand(name, f"default/{name}", wanted, **fields)


def holding(name, wanted, on, spares=(), **fields):
    """`on` has each worker's node, with None for one that is lost. Pods are named after their index."""
    workers = {index: Slot(where, f"{name}-{index}") for index, where in enumerate(on) if where}
    idle = tuple(Slot(where, f"{name}-spare{number}") for number, where in enumerate(spares))
    return queued(name, wanted, workers=workers, spares=idle, **fields)


def running(name, wanted, on, spares=(), **fields):
    return holding(name, wanted, on, spares, running=True, **fields)


def pods_of(demand):
    return [
        Usage("default", slot.pod, slot.node, demand.request.worker.resources, demand.key)
        for slot in [*demand.workers.values(), *demand.spares]
    ]


def foreign(where, gpus=8, gone_by=None):
    return Usage("other", f"on-{where}", where, {GPU: gpus, "pods": 1}, gone_by=gone_by)


def decide(nodes, *demands, others=()):
    return schedule(demands, nodes, [*others, *(pod for job in demands for pod in pods_of(job))], NOW)


def outcome(nodes, wanted, others=()):
    """The nodes that a lone job gets, or its Wait."""
    decision = decide(nodes, queued("job", wanted), others=others)["job"]
    return where(decision) if isinstance(decision, Grant) else decision


def where(grant):
    assert isinstance(grant, Grant), grant
    return [slot.node for slot in grant.workers]


def carry_out(demand, grant, serials):
    """The job once the operator has acted on the grant and started the ranks."""

    def created(slot):
        return Slot(slot.node, slot.pod or f"{demand.key}-new{next(serials)}")

    workers = dict(enumerate(map(created, grant.workers)))
    return replace(demand, workers=workers, spares=tuple(map(created, grant.spares)), running=True)
