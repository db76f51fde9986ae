"""Gradients that are accumulated in DDP's buckets."""

import copy

import torch
import torch.distributed as dist
from torch import nn

from drawbar.train.parallel import accumulating
from drawbar.train.replicas import Replica
from tests.ranks import run_ranks

# For each step, the layers that each rank uses in each of its passes.
STEPS = [
    [["abc", "abc", "abc"], ["abc", "abc", "abc"]],
    [["ab", "a", "a"], ["a", "a", "a"]],
    [["a", "ac", "a"], ["a", "a", "ab"]],
    [["b", "b", "b"], ["c", "b", "bc"]],
    [["ac"], ["a"]],
]


class Skipping(nn.ModuleDict):
    def forward(self, used, value):
        inputs = torch.full((2,), float(value))
        return sum(self[name](inputs).square().sum() for name in used)


def gradients_and_those_of_one_process():
    torch.manual_seed(0)
    ours = Skipping({name: nn.Linear(2, 2) for name in "abc"})
    ours["c"].bias.requires_grad_(False)
    plain, replica, found = copy.deepcopy(ours), Replica(ours), []
    for step in STEPS:
        for rank, passes in enumerate(step):
            for index, used in enumerate(passes, 1):
                (plain(used, index + rank) / len(step)).backward()
                if rank == dist.get_rank():
                    with accumulating(replica, more_to_come=index < len(passes)):
                        replica(used, index + rank).backward()
        found.append([copy.deepcopy([each.grad for each in model.parameters()]) for model in (ours, plain)])
        ours.zero_grad()
        plain.zero_grad()
    return found


def test_gradients_are_those_of_one_process_and_a_weight_that_a_step_skips_has_none():
    for steps in run_ranks(2, gradients_and_those_of_one_process):
        for ours, plain in steps:
            torch.testing.assert_close(ours, plain)
        assert [sum(each is None for each in ours) for ours, _ in steps] == [1, 2, 1, 3, 3]
