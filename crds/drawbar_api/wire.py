"""The messages between an agent and the operator: one line of JSON each, standard library only.

An agent sends a `Hello`, then a `Report` at each change and every `HEARTBEAT_SECONDS`. The operator
sends a `Directive` at each change, and at least every `KEEPALIVE_SECONDS`. Both carry whole state,
so a lost or repeated one is harmless. Readers skip fields that they do not know, and a field added
later needs a default: that is how running jobs outlive an upgrade of the operator.
"""

import dataclasses
import functools
import json
import types
import typing
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

VERSION = 1
HEARTBEAT_SECONDS = 1.0
KEEPALIVE_SECONDS = 10.0
MAX_REPORT_BYTES = 64 * 1024
MAX_DIRECTIVE_BYTES = 4 * 1024 * 1024
MAX_LOG_TAIL = 2000  # characters
NOT_PRUNED = "old checkpoints were not pruned"  # begins a `save_error` that followed a good save

T = TypeVar("T")


@dataclass(frozen=True)
class Hello:
    token: str
    version: int = VERSION


@dataclass(frozen=True)
class Program:
    """What the ranks run. An idle agent is told too, so that it can do the imports ahead."""

    revision: str
    command: tuple[str, ...]
    ranks: int
    preload: tuple[str, ...] | None = None
    train: str | None = None  # for TRAIN_ENV


@dataclass(frozen=True)
class Checkpointing:
    """Timing and retention apply as soon as they change, the rest when an attempt starts."""

    root: str  # where the volume is mounted
    folder: str  # the job's, from the root, like every other path in these messages
    job: str  # namespace/name
    job_uid: str
    job_created: float
    every_steps: int | None = None
    every_seconds: float | None = None
    keep_last: int = 3
    keep_every_steps: int | None = None
    init_from: str | None = None
    init_weights_only: bool = False
    rewind_to: int | None = None
    gds: Literal["Required", "Preferred", "Ignored"] = "Preferred"


@dataclass(frozen=True)
class Attempt:
    number: int
    worker: int
    workers: int
    master_addr: str
    master_port: int


@dataclass(frozen=True)
class Barrier:
    id: str
    stop: bool


@dataclass(frozen=True)
class Directive:
    program: Program | None = None
    checkpointing: Checkpointing | None = None
    # An agent starts each number at most once, and never a lower one. It first kills the ranks of
    # any other attempt; None only kills them.
    attempt: Attempt | None = None
    barrier: Barrier | None = None
    start_timeout: float = 1800
    hang_timeout: float = 600
    grace_period: float = 300
    # Another worker has found a hang: before killing ranks, log their stacks and report on them.
    hung: bool = False
    # Kill any ranks, and exit with this code.
    exit: int | None = None
    version: int = VERSION


@dataclass(frozen=True)
class Progress:
    step: int
    total_steps: int | None = None
    loss: float | None = None
    validation_loss: float | None = None
    tokens_per_second: float | None = None  # of this worker's ranks
    step_seconds: float = 0  # of a typical recent step
    compute_seconds: float | None = None  # of that, not waiting for peers: the most among its ranks
    since_step: float = 0  # seconds since the last step, or since the restore
    kept_seconds: float = 0  # in the steps behind this state, over all the job's attempts
    saving_seconds: float = 0  # that this attempt's training has waited for saves


@dataclass(frozen=True)
class Resumed:
    step: int
    path: str | None = None  # None: from scratch
    note: str = ""  # what users should hear of: a damaged checkpoint set aside, an earlier job's folder


@dataclass(frozen=True)
class Commit:
    step: int
    path: str
    time: float
    bytes: int = 0
    seconds: float = 0
    io: str = ""


@dataclass(frozen=True)
class BarrierOutcome:
    """With no error, `Report.commit` is at `step` or later."""

    id: str
    step: int = 0
    error: str = ""


@dataclass(frozen=True)
class Failure:
    reason: str  # CamelCase: ExitCode, Killed, OutOfMemory, Hang, StartTimeout, or a fatal one's own
    message: str
    time: float
    rank: int | None = None
    exit_code: int | None = None  # 128 + the number for a signal
    log_tail: str = ""
    secondary: bool = False  # it lost a peer or was waiting for one: the cause is probably elsewhere
    fatal: bool = False  # no restart can help
    collectives: int | None = None  # that a hung rank had entered: the one with the fewest stopped first


# Of the ranks of `Report.attempt`. Stopped: ended after a planned stop began, whatever the exit
# codes. Halted: killed on a directive's word.
State = Literal["Idle", "Running", "Succeeded", "Stopped", "Halted", "Failed"]


@dataclass(frozen=True)
class Report:
    attempt: int = 0
    state: State = "Idle"
    prepared: str | None = None  # the revision of the program that it could start at once
    port: int = 0  # free for the next attempt's rendezvous, should this be worker 0
    terminating: bool = False  # it got SIGTERM
    # The rest is about `attempt`, and stays until the next one starts.
    uses_run: bool = False
    activity: str = ""  # for people: "restoring", "saving", "tokenizing the data"
    resumed: Resumed | None = None
    progress: Progress | None = None
    commit: Commit | None = None
    barrier: BarrierOutcome | None = None  # the latest of the operator's
    save_error: str = ""  # of the latest save, if it failed
    failure: Failure | None = None
    version: int = VERSION
    save_blocked: str = ""  # why the latest save that was meant for the background held up training


class WireError(ValueError):
    """A message that is not what it should be."""


def encode(message: Any) -> bytes:
    return json.dumps(message, default=vars, separators=(",", ":")).encode() + b"\n"


def decode(kind: type[T], line: bytes | str) -> T:
    try:
        return typing.cast(T, _convert(kind, json.loads(line), kind.__name__))
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise WireError(f"bad {kind.__name__}: {error}") from None


_field_types = functools.cache(typing.get_type_hints)


def _convert(kind: Any, value: Any, name: str) -> Any:
    if kind is float and type(value) in (int, float):
        # Only a loss may be NaN or huge. Elsewhere it would spoil sums, and the API server refuses those.
        return float(value) if abs(value) < 2**53 or name.endswith("loss") else 0.0
    if type(value) is kind and (kind is not int or abs(value) < 2**53):
        # A lone surrogate is legal in JSON, but cannot be logged or stored.
        return value.encode(errors="replace").decode() if kind is str else value
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _convert(arguments[0], value, name)
    if origin is Literal and value in arguments:
        return value
    if origin is tuple and isinstance(value, list):
        return tuple(_convert(arguments[0], item, name) for item in value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        fields = _field_types(kind)
        return kind(**{key: _convert(fields[key], item, key) for key, item in value.items() if key in fields})
    raise ValueError(f"{name} has a value of the wrong type or range")
