"""One rank's random generators, as an object that a checkpoint can hold."""

import random
from typing import Any

import numpy as np
import torch


class Generators:
    def state_dict(self) -> dict[str, Any]:
        version, words, gauss = random.getstate()
        return {
            "python": (version, np.array(words, dtype=np.uint32), gauss),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
            # Of this rank's device only: asking about the others would put a context on each.
            "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if state["cuda"] is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(state["cuda"])
