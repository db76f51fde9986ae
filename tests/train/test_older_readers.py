"""A job's result, read by the real transformers 4."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from drawbar.train.tokenizer import load_tokenizer
from tests.train import older_reader
from tests.train.formats import save_pieces
from tests.train.jobs import run_job
from tests.train.support import LLAMA, PROSE, train_spec, written

LIBRARY = Path(sys.prefix, "transformers-4")
pytestmark = pytest.mark.skipif(not LIBRARY.exists(), reason="make unit installs transformers 4")

# With weights this large, a wrong rotary base shows in the logits.
SMALL = LLAMA | {"vocab_size": 300, "initializer_range": 0.5}
ROTARY = SMALL | {"rope_theta": 50.0, "num_key_value_heads": 2, "head_dim": 8}
SCALING = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
PRETRAINED = {
    "llama": ROTARY | {"rope_scaling": SCALING | {"original_max_position_embeddings": 16}},
    "gemma3": ROTARY | {"model_type": "gemma3_text", "rope_local_base_freq": 20.0},
    "experts": ROTARY
    | {"model_type": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "neox": SMALL | {"model_type": "gpt_neox", "rotary_pct": 0.5, "rotary_emb_base": 50},
    "mamba2": {"model_type": "mamba2", "vocab_size": 300, "hidden_size": 16, "num_hidden_layers": 1}
    | {"num_heads": 2, "head_dim": 16, "n_groups": 1, "state_size": 4, "chunk_size": 16},
}
PIECES = {"pieces": {}, "unigram": {"model_type": "unigram", "add_dummy_prefix": False}}


def in_transformers_4(**order):
    done = subprocess.run(
        [sys.executable, "-c", Path(older_reader.__file__).read_text()],
        input=json.dumps(order),
        env=os.environ | {"PYTHONPATH": str(LIBRARY)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("older")


@pytest.fixture(scope="module")
def readings(root):
    """Of each published model, of the result of a job that leaves its weights alone, and of new models."""
    in_transformers_4(publish={str(root / name): settings for name, settings in PRETRAINED.items()})
    data = {"files": [str(written(root / "a.txt", PROSE))]}
    resaved = root / "resaved"  # by transformers 5
    load_tokenizer(root / "llama").save_pretrained(resaved)
    jobs = {name: {"model": {"pretrained": str(root / name)}, "data": data} for name in PRETRAINED}
    jobs["new"] = {"model": {"config": ROTARY}, "data": data}
    jobs["borrowing"] = {"model": {"config": ROTARY}, "data": data | {"tokenizer": str(resaved)}}
    for name, rules in PIECES.items():
        save_pieces(root / name, {"chat_template": "{{ messages[0].content }}"}, **rules)
        model = {"config": ROTARY | {"vocab_size": 600}}
        jobs[name] = {"model": model, "data": data | {"tokenizer": str(root / name)}}
    for name, job in jobs.items():
        spec = train_spec(**job, steps=1, optimizer={"learningRate": 1e-20})
        assert run_job(1, spec, root / f"{name}-job").step == 1
    folders = [*PRETRAINED, *(f"{name}-job/model" for name in jobs)]
    found = in_transformers_4(read=[str(root / folder) for folder in folders])
    return {folder: found[str(root / folder)] for folder in folders}


def rounded(reading):
    return reading | {"logits": pytest.approx(reading["logits"], abs=1e-4)}


@pytest.mark.parametrize("name", PRETRAINED)
def test_it_reads_a_result_as_it_read_the_pretrained_model(readings, name):
    usable = {"inputs": ["attention_mask", "input_ids"]}  # `generate` refuses token_type_ids
    assert readings[f"{name}-job/model"] == rounded(readings[name] | usable)


@pytest.mark.parametrize("name", [*PRETRAINED, *PIECES, "new", "borrowing"])
def test_both_versions_read_a_result_alike(readings, root, name):
    assert readings[f"{name}-job/model"] == rounded(older_reader.read(root / f"{name}-job/model"))
