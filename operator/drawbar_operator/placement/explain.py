"""Why a job waits, in one line with a count of nodes for each cause."""

from collections import Counter

from drawbar_operator.placement.ledger import Cluster
from drawbar_operator.placement.nodes import LEVELS
from drawbar_operator.placement.request import Request, Worker
from drawbar_operator.placement.resources import HOST_PORT, PODS, Resources, spare_amount

_MOST_CAUSES = 8


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def needs(request: Request) -> str:
    text = "needs at least " if len(request.sizes) > 1 else "needs "
    text += plural(request.sizes[0], "worker")
    if request.worker.gpus:
        text += f" of {plural(request.worker.gpus, 'GPU')}"
    if request.within is not None:
        text += f" in one {LEVELS[request.within]}"
    if request.volume_limit:
        text += f" (a volume is {request.volume_limit})"
    if request.group_size > 1:
        text += f", each {request.group_size} in one {LEVELS[request.group_level]}"
    return text


def shortage(request: Request, cluster: Cluster, room: int) -> str:
    """`room` is how many workers fit."""
    offers = cluster.unreserved.offers(request.worker)
    if room > request.pod_limit:
        found = "only one pod can mount that volume"
    elif request.worker.gpus and len({offer.node.gpu_product for offer in offers}) > 1:
        found = f"GPU models are never mixed, and the best has room for {room}"
    elif request.within is not None:
        found = f"the best has room for {room}"
    else:
        found = f"there is room for {room}" if cluster.nodes else "there are no nodes"
    return f"{needs(request)}; {found}"


def causes(worker: Worker, cluster: Cluster) -> list[str]:
    """Each node that cannot take a worker counts once, under the first thing that stops it."""
    counts: Counter[str] = Counter()
    for name, node in cluster.nodes.items():
        if cause := worker.objection(node):
            counts[cause] += 1
        elif resource := _lacking(worker, node.allocatable):
            counts[f"with too little {resource} for one worker"] += 1
        elif resource := _lacking(worker, cluster.unreserved.free[name]):
            counts[_in_use(resource)] += 1
    ranked = counts.most_common()
    if len(ranked) > _MOST_CAUSES:
        ranked[_MOST_CAUSES:] = [("with other causes", sum(count for _, count in ranked[_MOST_CAUSES:]))]
    return [f"{plural(count, 'node')} {cause}" for cause, count in ranked]


def _lacking(worker: Worker, free: Resources) -> str | None:
    """Devices come before CPU and memory, since they are what people count."""
    short = [name for name, amount in worker.amounts if spare_amount(free, name) < amount]
    return min(short, key=lambda name: "/" not in name, default=None)


def _in_use(resource: str) -> str:
    if resource == PODS:
        return "with no free pod slot"
    return f"with {resource} in use" if resource.startswith(HOST_PORT) else f"with too little free {resource}"
