"""What a step holds at its peak, against what the docs and the choice of sharding count."""

import ctypes
import os
import sys

import pytest
import torch
import transformers

from benchmarks.checkpoint_costs import peak_of
from drawbar.train import loss
from drawbar.train.batches import Batch, Pass
from drawbar.train.learner import build_learner
from drawbar.train.ranks import find_ranks
from drawbar.train.sharding import BYTES_PER_PARAMETER
from drawbar.train.skeleton import build_skeleton
from drawbar.train.weights import randomize
from drawbar_api import names
from tests.ranks import run_ranks
from tests.train.support import LLAMA, train_spec

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
M_MMAP_THRESHOLD = -3
DEEP = LLAMA | {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 24}


def peak(device, settings, tokens, changes):
    """In bytes, of building a learner and two steps of three passes. Also the number of parameters."""

    def skeleton(settings):
        return build_skeleton(transformers.AutoConfig.for_model(**{"vocab_size": 256} | settings))

    def two_steps(model, tokens):
        learner = build_learner(model, train_spec(**changes), find_ranks())
        randomize(model, 0)
        inputs = torch.arange(tokens).view(-1, 4)
        for step in range(2):
            learner.step(step, Batch([Pass(inputs, inputs, tokens)] * 3, 3 * tokens, 6 * tokens))

    if device == "cuda":
        os.environ[names.GPUS_ENV] = os.environ["LOCAL_WORLD_SIZE"]
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 64 << 10)  # a freed tensor goes back to the kernel
    two_steps(skeleton(settings | {"num_hidden_layers": 1}), 4)  # what is loaded at first use is not counted
    model = skeleton(settings)
    held = peak_of(lambda: two_steps(model, tokens))
    return held.gpu if device == "cuda" else held.host, model.num_parameters()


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
def test_a_step_of_several_passes_holds_what_is_counted(device, changes, expected):
    changes = {"precision": "fp32"} | changes
    for held, parameters in run_ranks(2, peak, device, DEEP, 4, changes, nccl=device == "cuda"):
        assert expected - 0.5 < held / parameters < expected + 1.5


def peak_per_logit(device, changes):
    tokens, vocabulary = 1024, 16384
    loss.LOGITS_AT_ONCE = 16 * vocabulary
    return peak(device, LLAMA | {"vocab_size": vocabulary}, tokens, changes)[0] / tokens / vocabulary


@pytest.mark.parametrize(
    ("precision", "recompute", "expected"),
    [("bf16-mixed", False, 12), ("bf16-mixed", True, 4), ("fp32", True, 8)],
)
def test_the_loss_holds_what_the_docs_say_for_each_logit(device, precision, recompute, expected):
    changes = {"precision": precision, "activationCheckpointing": recompute}
    [held] = run_ranks(1, peak_per_logit, device, changes)
    assert expected - 0.5 < held < expected + 2
