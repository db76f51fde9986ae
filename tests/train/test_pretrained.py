"""Real models from the Hugging Face hub. `benchmarks.training_pretrained` also tunes the chat model."""

import json

import huggingface_hub
import pytest

from benchmarks.training_pretrained import MODELS, tune
from drawbar.train import hub
from drawbar.train.tokenizer import load_tokenizer
from tests.train.support import chat, corpus_of, jsonl, written
from tests.train.test_chat import learned_runs


def on_the_hub(name):
    try:
        huggingface_hub.hf_hub_download(name, "config.json", force_download=True)
    except (OSError, ValueError) as error:
        pytest.skip(f"the hub does not serve {name} here: {error}")
    return name


def test_distilgpt2_is_tuned_with_fsdp2_killed_resumed_and_exported_with_a_lower_loss(tmp_path):
    on_the_hub(MODELS["Text"])
    outcome = tune("Text", 4, tmp_path)
    assert "gpt2 with 81,912,576 parameters, on 2 cpu ranks: sharding Full" in outcome.log
    assert (outcome.resumed_at, outcome.status["restarts"]["failures"]) == (2, 1), outcome.log
    assert outcome.loss_after < outcome.loss_before - 0.05


def test_a_published_chat_template_is_learned_on_its_answers_alone(tmp_path):
    folder = hub.fetch(on_the_hub(MODELS["Chat"]), None, hub.SETTINGS, tmp_path)
    assert json.loads((folder / "config.json").read_text())["model_type"] == "llama"
    assert not list(folder.glob("*.safetensors"))
    talk = chat("Who are you?", "You are a helpful AI", "And 語?", "assistant")
    corpus = corpus_of(
        written(tmp_path / "a.jsonl", jsonl([talk])), format="Chat", tokenizer=folder, length=99
    )
    assert corpus.tokens.tolist() == load_tokenizer(folder).apply_chat_template(talk["messages"])["input_ids"]
    assert learned_runs(corpus, folder) == ["You are a helpful AI<|im_end|>", "assistant<|im_end|>"]
