"""`format-1/` is from three ranks of release 0.1. Every later release must load it: never rewrite it."""

from collections import OrderedDict, deque
from pathlib import Path

import numpy as np
import torch
from torch import nn

from drawbar.checkpoint import Checkpointer, read_per_rank, verify
from drawbar.checkpoint.checksums import DOT64, XXH3
from tests.checkpoint.states import frozen

STORED = Path(__file__).with_name("format-1")
WEIGHT = torch.arange(20.0).view(5, 4)
TENSORS = {
    "bfloat16": torch.tensor([1.5, -2], dtype=torch.bfloat16),
    "bool": torch.tensor([True, False]),
    "complex": torch.tensor([1 + 2j]),
    "scalar": torch.tensor(7),
    "empty": torch.zeros(0, 2),
}
PLAIN = {
    1: (2, [None, True, "é"]),
    "numbers": [2**70, float("inf"), 1j, np.float32(0.5), np.arange(3, dtype="<i2")],
    "bytes": [b"\xff", bytearray(b"a"), bytes(range(256)) * 17],
    "containers": [{3}, frozenset(), deque([1], 4), OrderedDict(b=1), torch.Size([2])],
    "names": [Path("a/b"), torch.float16, torch.device("cpu")],
}


def test_the_stored_checkpoint_of_format_1_loads():
    model = nn.Linear(4, 5, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    state = {"model": model, "optimizer": optimizer, "tensors": {}, "plain": {}, "tied": [], "loader": None}
    assert Checkpointer().load(state, STORED).skipped == ("loader",)
    assert torch.equal(model.weight, WEIGHT)
    assert torch.equal(optimizer.state[model.weight]["momentum_buffer"], -WEIGHT)
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]) == (0.25, 0.5)
    assert frozen([state["tensors"], state["plain"]]) == frozen([TENSORS, PLAIN])
    assert state["tied"][0] is state["tied"][1]
    loaders = [{"position": rank, "order": torch.arange(rank + 1)} for rank in range(3)]
    assert frozen(read_per_rank(STORED, "loader")) == frozen(loaders)


def test_it_verifies_with_both_kinds_of_checksum():
    manifest = verify(STORED)
    assert (manifest.step, manifest.world_size, manifest.metadata) == (4000, 3, {"note": "kept"})
    assert {file.algorithm for file in manifest.files.values()} == {XXH3, DOT64}
