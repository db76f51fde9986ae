"""Digests of the parts of a spec, which tell what an edit has to restart.

Fields at their defaults are left out, so that a release which adds a field restarts nothing. So are
the operator's settings: a new default image reaches a job when all its pods are next created.
"""

import functools
import hashlib
import json
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from drawbar_api.spec import JobSpec

T = TypeVar("T")

_LIVE: dict[str, Any] = {
    "recovery": True,
    "suspend": True,
    "active_deadline_seconds": True,
    "ttl_seconds_after_finished": True,
    "workers": {"spares"},
    "checkpoint": {"every", "every_steps", "keep_last", "keep_every_steps"},
}
# An agent gets these in its directive, so its pod can stay.
_DIRECTED = _LIVE | {
    "command": True,
    "train": True,
    "workers": {"spares", "count", "min", "multiple_of", "ranks_per_worker"},
    "checkpoint": _LIVE["checkpoint"] | {"init_from", "rewind_to"},
}


def once_per_spec(derive: Callable[[JobSpec], T]) -> Callable[[JobSpec], T]:
    """Every pass asks again. A spec never changes, but it holds lists, so it is known by its identity."""
    known: dict[int, T] = {}

    @functools.wraps(derive)
    def remembered(spec: JobSpec) -> T:
        if id(spec) not in known:
            known[id(spec)] = derive(spec)
            weakref.finalize(spec, known.pop, id(spec))
        return known[id(spec)]

    return remembered


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def _digest_without(spec: JobSpec, excluded: dict[str, Any]) -> str:
    fields = spec.model_dump(mode="json", exclude=excluded, exclude_defaults=True)
    return digest({name: value for name, value in fields.items() if value != {}})


@once_per_spec
def attempt_revision(spec: JobSpec) -> str:
    """Changes with every edit that the ranks have to restart for."""
    return _digest_without(spec, _LIVE)


@once_per_spec
def pod_revision(spec: JobSpec) -> str:
    """Changes with every edit that needs new pods."""
    return _digest_without(spec, _DIRECTED if spec.launch == "PerRank" else _LIVE)
