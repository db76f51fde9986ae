"""The cross entropy of a pass. With a large vocabulary, it can take more memory than all the blocks."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from drawbar.train.batches import IGNORED

# Each takes 12 bytes while its gradient is computed.
LOGITS_AT_ONCE = 1 << 25


def summed_loss(logits: torch.Tensor, targets: torch.Tensor, recompute: bool) -> torch.Tensor:
    """In fp32. With `recompute`, only a few tokens' logits are widened at a time, to the same gradient."""
    logits, targets = logits.flatten(0, 1), targets.flatten()
    tokens = max(1, LOGITS_AT_ONCE // logits.shape[1])
    if not recompute or len(targets) <= tokens:
        return _summed(logits, targets)
    pieces = zip(logits.split(tokens), targets.split(tokens), strict=True)
    losses = [checkpoint(_summed, *piece, use_reentrant=False, preserve_rng_state=False) for piece in pieces]
    return torch.stack(losses).sum()


def _summed(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.float(), targets, ignore_index=IGNORED, reduction="sum")
