"""Drawbar's runtime: what runs in a worker. `Run` is loaded on first use, as it needs torch."""

from typing import TYPE_CHECKING, Any

from drawbar.signs import FatalError, activity, alive

if TYPE_CHECKING:
    from drawbar.run import Run

__all__ = ["FatalError", "Run", "activity", "alive"]


def __getattr__(name: str) -> Any:
    if name == "Run":
        from drawbar.run import Run

        return Run
    raise AttributeError(f"module 'drawbar' has no attribute {name!r}")
