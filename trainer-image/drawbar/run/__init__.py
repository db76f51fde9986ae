"""`drawbar.Run`: restores a training script's state, and saves it between steps."""

from drawbar.run.run import Run

__all__ = ["Run"]
