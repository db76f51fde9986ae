import json

import pytest
import transformers

from drawbar.train.tokenizer import load_as_others_will, load_tokenizer
from drawbar.train.tokenizer_files import write_tokenizer
from tests.train.support import PROSE, save_tokenizer, written


@pytest.fixture
def source(tmp_path):
    return save_tokenizer(tmp_path / "source")


def result_of(source, out, model_type="llama"):
    transformers.AutoConfig.for_model(model_type).save_pretrained(out)
    write_tokenizer(load_tokenizer(source), source, out)
    return json.loads((out / "tokenizer_config.json").read_text())


def edit(folder, **changes):
    path = folder / "tokenizer_config.json"
    written(path, json.dumps(json.loads(path.read_text()) | changes))


def tokens(folder):
    """As other programs get them: a job's own loading would hide a result that they misread."""
    return load_as_others_will(folder).encode(PROSE) if folder else trained_on(None)


def trained_on(folder):
    return load_tokenizer(folder).encode(PROSE)


def test_its_files_are_kept_as_they_came_but_name_no_code(source, tmp_path, caplog):
    edit(source, auto_map={"AutoTokenizer": [None, "own.Own"]}, additional_special_tokens=["<|start|>"])
    written(source / "tokenizer.json", json.dumps(json.loads((source / "tokenizer.json").read_text())))
    settings = result_of(source, tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert settings["additional_special_tokens"] == ["<|start|>"]
    assert "auto_map" not in settings
    assert "AutoTokenizer will not" not in caplog.text


def test_a_class_that_only_its_own_model_implied_is_named(source, tmp_path):
    transformers.AutoConfig.for_model("gpt2").save_pretrained(source)
    edit(source, tokenizer_class=None)
    assert result_of(source, tmp_path / "out")["tokenizer_class"] == "GPT2Tokenizer"
    assert tokens(tmp_path / "out") == tokens(source)


def test_files_that_would_give_other_tokens_beside_this_model_are_not_kept(source, tmp_path):
    # transformers overrules the class of this one's tokenizer, and not that of a Llama's.
    transformers.AutoConfig.for_model("phi3").save_pretrained(source)
    edit(source, tokenizer_class="BertTokenizer")
    written(source / "special_tokens_map.json", "{}")
    assert result_of(source, tmp_path / "out")["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert tokens(tmp_path / "out") == tokens(source)
    assert not (tmp_path / "out/special_tokens_map.json").exists()


def test_the_log_says_how_to_load_a_tokenizer_that_the_models_type_overrules(tmp_path, caplog):
    result_of(None, tmp_path, "qwen2")
    assert tokens(tmp_path) != tokens(None)
    assert "with PreTrainedTokenizerFast.from_pretrained" in caplog.text
    assert transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).encode(PROSE) == tokens(None)


def test_the_files_of_a_slow_tokenizer_are_kept(source, tmp_path):
    load_tokenizer(source).backend_tokenizer.model.save(str(source))
    written(source / "added_tokens.json", "{}")
    result_of(source, tmp_path / "out")
    for name in ("vocab.json", "merges.txt", "added_tokens.json"):
        assert (tmp_path / "out" / name).read_bytes() == (source / name).read_bytes()


def test_a_list_of_one_template_is_that_template(source, tmp_path, caplog):
    (source / "chat_template.jinja").unlink()
    edit(source, chat_template=(listed := [{"name": "default", "template": "Hi"}]))
    assert result_of(source, tmp_path / "out")["chat_template"] == listed
    assert "AutoTokenizer will not" not in caplog.text


@pytest.mark.parametrize("change", [{"eos_token": "<|start|>"}, {"padding_side": "neither"}])
def test_files_that_now_load_as_another_tokenizer_or_none_are_not_kept(source, tmp_path, change):
    tokenizer = load_tokenizer(source)
    edit(source, **change)
    transformers.AutoConfig.for_model("llama").save_pretrained(tmp_path / "out")
    write_tokenizer(tokenizer, source, tmp_path / "out")
    assert load_as_others_will(tmp_path / "out").eos_token == "<|end|>"


def test_extra_tokens_under_both_names_are_listed_once_under_the_older(source, tmp_path):
    edit(source, additional_special_tokens=["<|start|>", "<|end|>"], extra_special_tokens=["<|end|>"])
    settings = result_of(source, tmp_path / "out")
    assert settings["additional_special_tokens"] == ["<|start|>", "<|end|>"]
    assert "extra_special_tokens" not in settings


@pytest.mark.parametrize("style", ["bytes", "metaspace", "bytelevel"])
def test_such_a_result_is_tuned_further_on_the_tokens_that_it_was_trained_on(tmp_path, style, caplog):
    source = None if style == "bytes" else save_tokenizer(tmp_path / "source", style)
    result_of(source, tmp_path / "first", "qwen2")
    assert trained_on(tmp_path / "first") == trained_on(source)
    caplog.clear()
    result_of(tmp_path / "first", tmp_path / "second", "qwen2")
    assert trained_on(tmp_path / "second") == trained_on(source)
    assert "AutoTokenizer will not" in caplog.text
