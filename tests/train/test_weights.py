"""Reading pretrained weights into a model, and the memory that its first weights take."""

import dataclasses
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers

from drawbar.memory import counters
from drawbar.train import pretrained
from drawbar.train.config import pretrained_config
from drawbar.train.learner import build_learner
from drawbar.train.pretrained import load_pretrained
from drawbar.train.ranks import find_ranks
from drawbar.train.skeleton import build_skeleton
from drawbar.train.weights import randomize
from tests.ranks import run_ranks
from tests.train.support import (
    ALONE,
    BIOGPT,
    GPT2,
    LLAMA,
    MIXTRAL,
    fatal,
    save_pretrained,
    train_spec,
    whole_weights,
)

EXPERT = "model.layers.1.block_sparse_moe.experts.{}.weight"


def _load(folder, sharding="Full", ranks=None):
    model = build_skeleton(pretrained_config(folder))
    build_learner(model, train_spec(sharding=sharding), ranks or find_ranks())
    load_pretrained(model, folder)
    return model


def _load_in_each_mode(folders):
    ranks = find_ranks()
    modes = {"Full": ranks, "Replicate": ranks}
    if ranks.world_size == 4:
        modes = {"Hybrid": dataclasses.replace(ranks, worker_size=2)}
    return {each: [whole_weights(_load(each, *mode)) for mode in modes.items()] for each in folders}


def rewritten(folder, change):
    path = folder / "model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load(path.read_bytes())), path)
    return folder


def without(*parts):
    return lambda stored: {key: each for key, each in stored.items() if not any(p in key for p in parts)}


def unprefixed(prefix):
    return lambda stored: {key.removeprefix(prefix): tensor for key, tensor in stored.items()}


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    root, tied = tmp_path_factory.mktemp("layouts"), {"tie_word_embeddings": True}
    return [
        save_pretrained(root / "in-parts", LLAMA, torch.bfloat16, max_shard_size="10KB"),
        rewritten(save_pretrained(root / "no-prefix", GPT2), unprefixed("transformer.")),
        save_pretrained(root / "renamed", LLAMA | {"model_type": "gpt_neox"}),
        save_pretrained(root / "cut-in-two", LLAMA | {"model_type": "hrm_text", "head_dim": 8}),
        # Each rank has part of every expert, and one has both the gate's rows and the others'.
        save_pretrained(root / "few-experts", MIXTRAL | {"num_local_experts": 5}, torch.bfloat16),
        # By their names, expert 10 comes before expert 2.
        save_pretrained(root / "many-experts", MIXTRAL | {"num_local_experts": 12}, max_shard_size="10KB"),
        save_pretrained(root / "stacked-already", MIXTRAL, save_original_format=False),
        rewritten(save_pretrained(root / "experts-no-prefix", MIXTRAL | tied), unprefixed("model.")),
    ]


@pytest.mark.parametrize("world_size", [3, 4])
def test_pretrained_weights_arrive_as_transformers_reads_them(layouts, world_size):
    for folder, loaded in run_ranks(world_size, _load_in_each_mode, layouts)[-1].items():
        reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        for weights in loaded:
            torch.testing.assert_close(weights, reference.state_dict(), rtol=0, atol=0)


def _elements_read(folder):
    read, sizes = pretrained._Files.read, []

    def counting(*arguments):
        tensor = read(*arguments)
        sizes.append(tensor.numel())
        return tensor

    with mock.patch.object(pretrained._Files, "read", counting):
        _load(folder)
    return sum(sizes)


@pytest.mark.parametrize("experts", [2, 8])
def test_the_ranks_read_each_element_once_and_about_as_many_each(tmp_path, experts):
    save_pretrained(tmp_path, MIXTRAL | {"num_local_experts": experts})
    stored = sum(
        each.numel() for each in safetensors.torch.load_file(tmp_path / "model.safetensors").values()
    )
    read = run_ranks(4, _elements_read, tmp_path)
    assert sum(read) == stored
    assert max(read) < 1.01 * stored / 4


def test_a_header_is_not_parsed_again_for_each_expert(tmp_path):
    def opened(experts):
        folder = save_pretrained(tmp_path / str(experts), MIXTRAL | {"num_local_experts": experts})
        with mock.patch.object(pretrained, "safe_open", wraps=pretrained.safe_open) as safe_open:
            _load(folder, ranks=ALONE)
        return safe_open.call_count

    assert opened(64) == opened(2) == 2


def _memory(name):
    return counters(Path("/proc/self/status"))[name] * 1024


def _growth_while_building(folder, from_files):
    before = _memory("VmRSS")
    model = build_skeleton(pretrained_config(folder))
    build_learner(model, train_spec(sharding="Full"), find_ranks())
    load_pretrained(model, folder) if from_files else randomize(model, 0)
    return _memory("VmHWM") - before


@pytest.mark.parametrize(
    "settings",
    [LLAMA, BIOGPT, MIXTRAL | {"num_local_experts": 1, "num_experts_per_tok": 1}],
    ids=lambda s: s["model_type"],
)
def test_no_rank_holds_the_whole_of_a_sharded_model(tmp_path, settings):
    large = settings | {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 32}
    size = (save_pretrained(tmp_path, large) / "model.safetensors").stat().st_size
    for from_files in (True, False):
        assert max(run_ranks(4, _growth_while_building, tmp_path, from_files)) < 0.75 * size


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (without("model.norm"), "lack 1 tensors, such as model.norm.weight"),
        (without("layers.1.block_sparse_moe.experts"), "lack 2 tensors, such as model.layers.1.mlp.experts"),
        (without(EXPERT.format("2.w1")), "for model.layers.1.mlp.experts.gate_up_proj do not fit together"),
        (without(EXPERT.format("2.w2")), "down_proj the shape [3, 16, 24], and its config.json [4, 16, 24]"),
        (without(".w3."), "gate_up_proj"),
        (lambda stored: stored | {"lm_head.weight": torch.zeros(3, 3)}, "lm_head.weight the shape [3, 3]"),
        (lambda stored: stored | {EXPERT.format("1.w2"): torch.zeros(16, 25)}, "do not fit together"),
        (lambda stored: stored | {EXPERT.format("4.w2"): torch.zeros(16, 24)}, "the shape [5, 16, 24]"),
    ],
)
def test_missing_and_misshapen_weights_are_refused_before_any_is_read(tmp_path, change, expected):
    rewritten(save_pretrained(tmp_path, MIXTRAL), change)
    with mock.patch.object(pretrained._Files, "read", side_effect=AssertionError):
        assert expected in fatal("BadModel", _load, tmp_path, ranks=ALONE)


def test_damaged_and_pickled_weights_are_refused(tmp_path):
    path = save_pretrained(tmp_path, LLAMA) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    fatal("BadModel", _load, tmp_path, ranks=ALONE)
    path.rename(tmp_path / "pytorch_model.bin")
    assert "never from pickles" in fatal("BadModel", _load, tmp_path, ranks=ALONE)


def test_a_buffer_that_the_model_declares_optional_may_be_missing(tmp_path):
    experts = {"n_routed_experts": 4, "moe_intermediate_size": 8, "n_group": 1, "topk_group": 1}
    rewritten(save_pretrained(tmp_path, LLAMA | experts | {"model_type": "axk1"}), without("e_score"))
    biases = [each for name, each in whole_weights(_load(tmp_path, ranks=ALONE)).items() if "e_score" in name]
    assert [bias.tolist() for bias in biases] == [[0] * 4]


@pytest.mark.parametrize(("offset", "warned"), [(0, False), (1, True)])
def test_a_head_that_is_tied_and_stored_too_is_warned_of_if_it_differs(tmp_path, caplog, offset, warned):
    save_pretrained(tmp_path, LLAMA | {"tie_word_embeddings": True}, torch.bfloat16)
    embedding = safetensors.torch.load_file(tmp_path / "model.safetensors")[
        "model.embed_tokens.weight"
    ].clone()
    rewritten(tmp_path, lambda stored: stored | {"lm_head.weight": embedding + offset})
    assert torch.equal(_load(tmp_path, ranks=ALONE).lm_head.weight, embedding.float())
    assert ("ties lm_head.weight to model.embed_tokens.weight" in caplog.text) == warned
