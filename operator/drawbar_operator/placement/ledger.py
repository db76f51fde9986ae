"""The free room on each node, under several assumptions about which pods go away."""

from collections.abc import Iterable, Mapping
from functools import cached_property

from drawbar_api.names import GPU_RESOURCE
from drawbar_operator.placement.nodes import Node
from drawbar_operator.placement.request import Worker
from drawbar_operator.placement.resources import Resources, changed, spare_amount, times_that_fit
from drawbar_operator.placement.tree import Offer
from drawbar_operator.placement.usage import Usage


class Ledger:
    def __init__(self, nodes: Mapping[str, Node], free: Mapping[str, Resources]) -> None:
        self._nodes = nodes
        self.free = dict(free)
        # A queue of like jobs looks at every node once, and from then on only at those that changed.
        self._changed: list[str] = []
        self._offers: dict[Worker, tuple[dict[str, Offer], int]] = {}

    def without(self, pods: Iterable[Usage]) -> "Ledger":
        ledger = Ledger(self._nodes, self.free)
        for pod in pods:
            ledger.free[pod.node] = changed(ledger.free[pod.node], pod.resources, 1)
        return ledger

    def take(self, node: str, needs: Resources) -> None:
        """Free room goes below zero where a job reserves what another still holds."""
        self.free[node] = changed(self.free[node], needs, -1)
        self._changed.append(node)

    def offers(self, worker: Worker) -> list[Offer]:
        """The nodes that would take the worker now, by name."""
        offers, seen = self._offers.get(worker, ({}, None))
        needs = worker.resources
        for name in self._nodes if seen is None else self._changed[seen:]:
            free, node = self.free[name], self._nodes[name]
            slots = times_that_fit(needs, free)
            if slots and worker.objection(node) is None:
                offers[name] = Offer(node, slots, free.get(GPU_RESOURCE, 0) if worker.gpus else slots)
            else:
                offers.pop(name, None)
        self._offers[worker] = offers, len(self._changed)
        return list(offers.values())


class Cluster:
    """One pass's view. `now` and `soon` lose what is granted or reserved as the pass goes down the queue."""

    def __init__(
        self, nodes: Iterable[Node], usage: Iterable[Usage], leaving: set[tuple[str, str]], now: float
    ) -> None:
        self.nodes = {node.name: node for node in sorted(nodes, key=lambda node: node.name)}
        # Drawbar's pods that are not on their way out, by job and name.
        self.staying: dict[tuple[str, str], Usage] = {}
        going = []
        free = {name: dict(node.allocatable) for name, node in self.nodes.items()}
        for pod in usage:
            if (left := free.get(pod.node)) is None:
                continue
            for name, amount in pod.resources.items():
                left[name] = spare_amount(left, name) - amount
            if pod.gone_by is not None:
                if pod.gone_by >= now:
                    going.append(pod)
            elif (pod.job, pod.name) in leaving:
                going.append(pod)
            elif pod.job:
                self.staying[pod.job, pod.name] = pod
        self.now = Ledger(self.nodes, free)
        self.soon = self.now.without(going)
        self.has_leavers = bool(going)
        # As `soon`, but with no reservations: it tells a job that it waits for the queue and not for room.
        self.unreserved = self.soon.without(())
        self._at_start = self.soon.without(())

    @cached_property
    def at_best(self) -> Ledger:
        """Once every job has ended. Other workloads' pods, and pods stuck terminating, may never end."""
        return self._at_start.without(self.staying.values())

    def grant(self, nodes: Iterable[str], needs: Resources) -> None:
        for node in nodes:
            for ledger in (self.now, self.soon, self.unreserved):
                ledger.take(node, needs)

    def reserve(self, nodes: Iterable[str], needs: Resources) -> None:
        for node in nodes:
            for ledger in (self.now, self.soon):
                ledger.take(node, needs)

    def evict(self, pods: Iterable[Usage]) -> None:
        pods = list(pods)
        self.soon, self.unreserved = self.soon.without(pods), self.unreserved.without(pods)
        self.has_leavers = True
