"""What a job asks for: which nodes will do for a worker, how many workers, and how close."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from drawbar_api.job import InvalidJob
from drawbar_api.names import GPU_RESOURCE
from drawbar_api.spec import JobSpec
from drawbar_api.units import parse_quantity
from drawbar_operator.placement.nodes import LEVELS, NODE_LEVEL, Node, Taint
from drawbar_operator.placement.resources import Resources, pod_requests
from drawbar_operator.placement.selectors import (
    Selector,
    Toleration,
    label_selector,
    read_selector,
    read_toleration,
)

Json = Mapping[str, Any]

_CORDON = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")
_VOLUME_ZONE_LABELS = ("topology.kubernetes.io/zone", "topology.kubernetes.io/region")


@dataclass(frozen=True)
class Worker:
    """What one worker needs of its node. Jobs with equal workers share the work of finding nodes."""

    amounts: tuple[tuple[str, int], ...]
    gpus: int = 0
    needs_nvlink: bool = False
    needs_gds: bool = False
    gpu_products: frozenset[str] = frozenset()
    min_gpu_memory: int = 0
    selectors: tuple[Selector, ...] = ()
    volume_selectors: tuple[Selector, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    avoid: frozenset[str] = frozenset()

    @cached_property
    def resources(self) -> Resources:
        return dict(self.amounts)

    def objection(self, node: Node) -> str | None:
        """Why the node will not do, however empty it is. It reads after "3 nodes"."""
        if not node.ready:
            return "not ready"
        if node.cordoned and not self._tolerates(_CORDON):
            return "cordoned"
        if self.gpus and node.fault:
            return f"with the GPU fault {node.fault}"
        if node.name in self.avoid:
            return "avoided after a failure"
        if self.gpus and not node.allocatable.get(GPU_RESOURCE):
            return "without GPUs"
        for taint in node.taints:
            if not self._tolerates(taint):
                return f"with the taint {taint.key}"
        if self.selectors and not all(selector.matches(node) for selector in self.selectors):
            return "outside the node selector or affinity"
        if self.volume_selectors and not all(selector.matches(node) for selector in self.volume_selectors):
            return "out of the volume's reach"
        if self.gpu_products and node.gpu_product not in self.gpu_products:
            return "with another GPU model" if node.gpu_product else "with no GPU model label"
        if node.gpu_memory < self.min_gpu_memory:
            return "with too little GPU memory" if node.gpu_memory else "with no GPU memory label"
        if self.needs_nvlink and node.nvlink_size < self.gpus:
            return f"without NVLink among {self.gpus} GPUs"
        if self.needs_gds and not node.gds:
            return "without GDS"
        return None

    def _tolerates(self, taint: Taint) -> bool:
        return any(toleration.covers(taint) for toleration in self.tolerations)


# A GPU model and a domain. A job lies within one scope.
Scope = tuple[str | None, str | None]


@dataclass(frozen=True)
class Request:
    worker: Worker
    # The numbers of workers at which the job may run, rising.
    sizes: range
    spares: int = 0
    prefers_nvlink: bool = False
    prefers_gds: bool = False
    # Levels are indices into LEVELS. With no groups, each worker is a group of its own.
    within: int | None = None
    group_size: int = 1
    group_level: int = NODE_LEVEL
    # The access mode of a volume that keeps the job on one node, or to one pod.
    volume_limit: str | None = None

    @property
    def count(self) -> int:
        return self.sizes[-1]

    @property
    def pod_limit(self) -> float:
        return 1 if self.volume_limit == "ReadWriteOncePod" else math.inf

    def size_for(self, room: int) -> int:
        """The largest allowed size of at most `room` workers, or 0."""
        room = int(min(room, self.count, self.pod_limit))
        return room - room % self.sizes.step if room >= self.sizes[0] else 0

    def scope(self, node: Node) -> Scope:
        return (
            node.gpu_product if self.worker.gpus else None,
            None if self.within is None else node.path[self.within],
        )


def read_request(
    spec: JobSpec,
    pod: Json,
    claim: Json | None = None,
    volume: Json | None = None,
    avoid: frozenset[str] = frozenset(),
    more_volumes: Iterable[tuple[Json | None, Json | None]] = (),
) -> Request:
    """`pod` is one worker's pod, not yet pinned. Raises InvalidJob if its template makes no sense."""
    workers, placement = spec.workers, spec.placement
    gpus = workers.gpus_per_worker
    volumes = [(claim, volume), *more_volumes]
    try:
        amounts = tuple(sorted(pod_requests(pod["spec"]).items()))
        selectors = tuple(_pod_selectors(pod["spec"]))
        tolerations = tuple(map(read_toleration, pod["spec"].get("tolerations") or ()))
        hash(selectors)
    except ValueError as error:
        raise InvalidJob(f"spec.podTemplate: {error}") from None
    except (AttributeError, KeyError, TypeError):
        raise InvalidJob(
            "spec.podTemplate: its containers, nodeSelector, affinity or tolerations are malformed"
        ) from None

    groups = placement.groups if placement.groups and placement.groups.size > 1 else None
    step = math.lcm(workers.multiple_of, groups.size if groups else 1)
    smallest = math.ceil((workers.min or workers.count) / step) * step
    limits = {_limiting_mode(*pair) for pair in volumes}
    volume_limit = next((mode for mode in ("ReadWriteOncePod", "ReadWriteOnce") if mode in limits), None)
    within = "node" if volume_limit else placement.within
    return Request(
        worker=Worker(
            amounts=amounts,
            gpus=gpus,
            needs_nvlink=placement.nvlink == "Required",
            needs_gds=placement.gds == "Required",
            gpu_products=frozenset(name.replace(" ", "-") for name in placement.gpu_products if gpus),
            min_gpu_memory=math.ceil(parse_quantity(placement.min_gpu_memory or 0)) if gpus else 0,
            selectors=selectors,
            volume_selectors=tuple(each for _, bound in volumes for each in _volume_selectors(bound or {})),
            tolerations=tolerations,
            avoid=avoid,
        ),
        sizes=range(smallest, workers.count + 1, step),
        spares=0 if volume_limit == "ReadWriteOncePod" else workers.spares,
        prefers_nvlink=gpus > 1 and placement.nvlink == "Preferred",
        prefers_gds=gpus > 0 and placement.gds == "Preferred",
        within=None if within is None else LEVELS.index(within),
        group_size=groups.size if groups else 1,
        group_level=LEVELS.index(groups.within) if groups else NODE_LEVEL,
        volume_limit=volume_limit,
    )


def _pod_selectors(spec: Json) -> Iterable[Selector]:
    if labels := spec.get("nodeSelector"):
        yield label_selector({key: [value] for key, value in labels.items()})
    affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    if required := affinity.get("requiredDuringSchedulingIgnoredDuringExecution"):
        yield read_selector(required)


def _volume_selectors(volume: Json) -> Iterable[Selector]:
    if required := ((volume.get("spec") or {}).get("nodeAffinity") or {}).get("required"):
        yield read_selector(required)
    labels = (volume.get("metadata") or {}).get("labels") or {}
    if zones := {key: labels[key].split("__") for key in _VOLUME_ZONE_LABELS if key in labels}:
        yield label_selector(zones)


def _limiting_mode(claim: Json | None, volume: Json | None) -> str | None:
    """A bound volume may allow more than its claim asked for, but ReadWriteOncePod is the claim's to set."""
    asked, offered = (((each or {}).get("spec") or {}).get("accessModes") or [] for each in (claim, volume))
    if "ReadWriteOncePod" in asked:
        return "ReadWriteOncePod"
    modes = offered or asked
    shared = "ReadWriteMany" in modes or "ReadOnlyMany" in (asked or offered)
    return "ReadWriteOnce" if modes and not shared else None
