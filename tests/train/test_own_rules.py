"""Folders whose tokenizer.json has other rules than the class that AutoTokenizer picks."""

import json

import pytest
import tokenizers
import transformers

from drawbar.train.tokenizer import load_tokenizer
from tests.train.support import PROSE, save_tokenizer, written


def folder_with(path, style, model_type, **settings):
    save_tokenizer(path, style)
    transformers.AutoConfig.for_model(model_type).save_pretrained(path)
    written(path / "tokenizer_config.json", json.dumps(settings))
    return tokenizers.Tokenizer.from_file(str(path / "tokenizer.json"))


def test_a_class_that_would_lose_text_gives_way_but_its_special_tokens_stay(tmp_path):
    file = folder_with(tmp_path, "metaspace", "gpt2")
    file.add_special_tokens(["<|endoftext|>"])
    file.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode(PROSE) == file.encode(PROSE).ids
    assert tokenizer.eos_token_id == file.token_to_id("<|endoftext|>")


def test_the_class_that_a_folder_names_is_put_back(tmp_path):
    file = folder_with(tmp_path, "metaspace", "qwen2", tokenizer_class="LlamaTokenizerFast")
    tokenizer = load_tokenizer(tmp_path)
    assert (type(tokenizer), tokenizer.eos_token) == (transformers.LlamaTokenizer, "</s>")
    assert tokenizer.tokenize("the object") == file.encode("the object", add_special_tokens=False).tokens


def test_but_not_where_the_models_own_class_suits_the_file(tmp_path):
    """As in DeepSeek's distillations into Qwen, which name Llama's class by mistake."""
    folder_with(tmp_path, "bytelevel", "qwen2", tokenizer_class="LlamaTokenizerFast")
    transformers.Qwen2Tokenizer.from_pretrained(tmp_path).backend_tokenizer.save(
        str(tmp_path / "tokenizer.json")
    )
    assert type(load_tokenizer(tmp_path)) is transformers.Qwen2Tokenizer


@pytest.mark.parametrize("difference", ["space", "padding", "truncation", "dropout"])
def test_a_class_is_kept_where_only_settings_differ(tmp_path, difference):
    file = folder_with(tmp_path, "bytelevel", "gpt2", add_prefix_space=difference == "space")
    if difference == "padding":
        file.enable_padding(length=200)
    elif difference == "truncation":
        file.enable_truncation(6)
    elif difference == "dropout":
        file.model.dropout = 0.99
    file.save(str(tmp_path / "tokenizer.json"))
    assert type(load_tokenizer(tmp_path)) is transformers.GPT2Tokenizer
