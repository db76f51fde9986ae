"""What a step holds at its peak, against what the docs and the choice of sharding count."""

import ctypes
import sys

import pytest
import torch
import transformers

from benchmarks.checkpoint_costs import peak_of
from drawbar.train.batches import Batch, Pass
from drawbar.train.learner import build_learner
from drawbar.train.ranks import find_ranks
from drawbar.train.sharding import BYTES_PER_PARAMETER
from drawbar.train.skeleton import build_skeleton
from drawbar.train.weights import randomize
from tests.ranks import run_ranks
from tests.train.support import LLAMA, train_spec

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
M_MMAP_THRESHOLD = -3
DEEP = LLAMA | {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 24}
TOKENS = torch.arange(4).unsqueeze(0)  # so few that activations take no room


def bytes_per_parameter(changes):
    def skeleton(settings):
        return build_skeleton(transformers.AutoConfig.for_model(**settings, vocab_size=256))

    def two_steps(model):
        learner = build_learner(model, train_spec(**changes), find_ranks())
        randomize(model, 0)
        for step in range(2):
            learner.step(step, Batch([Pass(TOKENS, TOKENS, 4)] * 3, 12, 24))

    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 64 << 10)  # a freed tensor goes back to the kernel
    two_steps(skeleton(DEEP | {"num_hidden_layers": 1}))  # what is loaded at first use is not counted
    model = skeleton(DEEP)
    return peak_of(lambda: two_steps(model)).host / model.num_parameters()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"sharding": "Replicate"}, BYTES_PER_PARAMETER),
        ({"sharding": "Replicate", "precision": "bf16-mixed"}, BYTES_PER_PARAMETER + 2),
        (
            {"sharding": "Replicate", "precision": "bf16-mixed", "activationCheckpointing": True},
            BYTES_PER_PARAMETER,
        ),
        ({"sharding": "Full", "precision": "bf16-mixed"}, BYTES_PER_PARAMETER / 2),
    ],
    ids=["replicated", "in bf16", "recomputing", "sharded"],
)
def test_a_step_of_several_passes_holds_what_is_counted(changes, expected):
    for held in run_ranks(2, bytes_per_parameter, changes):
        assert expected - 0.5 < held < expected + 1.5
