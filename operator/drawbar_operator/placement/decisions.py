"""What `schedule` is told about each job, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from drawbar_operator.placement.request import Request


@dataclass(frozen=True, slots=True)
class Slot:
    node: str
    # An existing pod's name, or None for one to create.
    pod: str | None = None


@dataclass(frozen=True, slots=True)
class Demand:
    key: str
    name: str
    request: Request
    priority: int = 0
    created: float = 0.0
    may_preempt: bool = True
    # The pods that the job holds and may keep.
    workers: Mapping[int, Slot] = field(default_factory=dict)
    spares: tuple[Slot, ...] = ()
    # An attempt is on, so workers neither move nor change index.
    running: bool = False
    may_grow: bool = False
    # Pods already promised away at a barrier.
    leaving: frozenset[str] = frozenset()

    @property
    def is_whole(self) -> bool:
        """It holds an allowed number of workers, with no index missing."""
        return len(self.workers) in self.request.sizes and max(self.workers) == len(self.workers) - 1


@dataclass(frozen=True, slots=True)
class Grant:
    """The job's whole new layout, workers by index. A held pod that it leaves out is to be deleted."""

    workers: tuple[Slot, ...]
    spares: tuple[Slot, ...] = ()


@dataclass(frozen=True, slots=True)
class Wait:
    reason: str
    message: str
    # It will fit, keeping what it holds, once terminating and leaving pods are gone.
    soon: bool = False


@dataclass(frozen=True, slots=True)
class Preempted:
    """The pods that the job is to give up, at a barrier unless they are all spares."""

    by: str
    pods: frozenset[str]


Decision = Grant | Wait | Preempted
