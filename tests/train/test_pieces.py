"""Tokenizers with no tokenizer.json, against the real SentencePiece."""

import json

import pytest
import transformers

from drawbar.train import pieces
from drawbar.train.tokenizer import load_tokenizer
from drawbar.train.tokenizer_files import write_tokenizer
from tests.train.formats import save_pieces
from tests.train.support import PROSE, corpus_of, fatal, written

RULES = {
    "Llama's": {},
    "no space before a text": {"add_dummy_prefix": False},
    "unigram": {"model_type": "unigram"},
    "pieces of spaces": {"allow_whitespace_only_pieces": True},
    "normalizing": {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True},
    "symbols of its own": {"user_defined_symbols": ["object"]},
    "other special tokens": {"bos_piece": "<bos>", "eos_piece": "<eos>", "bos_id": 2, "eos_id": 1},
    "no bytes": {"byte_fallback": False},
}
TEXT = PROSE.strip() + " Größe 日本\n"


def tokens(folder, text):
    tokenizer = load_tokenizer(folder)
    return tokenizer.convert_ids_to_tokens(tokenizer.encode(text))


@pytest.mark.parametrize("rules", RULES)
def test_the_corpus_has_the_tokens_that_sentencepiece_gives(tmp_path, rules):
    original = save_pieces(tmp_path / "source", **RULES[rules])
    corpus = corpus_of(written(tmp_path / "a.txt", TEXT), tokenizer=tmp_path / "source")
    assert corpus.tokens.tolist() == original.encode(TEXT, add_bos=True, add_eos=True)


@pytest.mark.parametrize("rules", RULES)
def test_so_has_the_result_for_anyone_who_loads_it(tmp_path, rules):
    source, out = tmp_path / "source", tmp_path / "out"
    original = save_pieces(source, **RULES[rules])
    transformers.AutoConfig.for_model("llama").save_pretrained(out)
    write_tokenizer(load_tokenizer(source), source, out)
    assert transformers.AutoTokenizer.from_pretrained(out).encode(TEXT) == original.encode(TEXT, add_bos=True)


def test_settings_that_are_given_overrule_the_model_and_the_defaults(tmp_path):
    save_pieces(tmp_path / "plain")
    save_pieces(tmp_path / "set", {"add_bos_token": False, "legacy": False, "add_prefix_space": False})
    assert tokens(tmp_path / "plain", "a</s>a") == ["<s>", "▁a", "</s>", "▁a"]
    assert tokens(tmp_path / "set", "a</s>a") == ["a", "</s>", "a"]


@pytest.mark.parametrize("named", ["CodeLlamaTokenizer", "GemmaTokenizer", "UnheardOfTokenizer"])
def test_classes_like_llamas_follow_sentencepiece_too(tmp_path, named):
    original = save_pieces(tmp_path, {"tokenizer_class": named}, model_type="unigram")
    assert load_tokenizer(tmp_path).encode(TEXT) == original.encode(TEXT, add_bos="Unheard" not in named)


def test_code_llama_puts_no_space_behind_a_special_token(tmp_path):
    save_pieces(tmp_path, {"tokenizer_class": "CodeLlamaTokenizer"})
    assert tokens(tmp_path, "a</s>a")[-2:] == ["</s>", "a"]


def test_a_class_that_moves_the_tokens_numbers_is_left_to_it(tmp_path):
    original = save_pieces(tmp_path, {"tokenizer_class": "XGLMTokenizer"}, model_type="unigram")
    assert type(load_tokenizer(tmp_path)) is transformers.XGLMTokenizer
    assert original.piece_size() <= len(load_tokenizer(tmp_path))


def test_a_space_that_cannot_be_turned_off_is_refused(tmp_path):
    save_pieces(tmp_path, {"add_prefix_space": False}, model_type="unigram")
    assert "cannot give the tokens" in fatal("BadTokenizer", load_tokenizer, tmp_path)


@pytest.mark.parametrize("kind", ["PreTrainedTokenizerFast", "LlamaTokenizer"])
def test_the_result_keeps_the_space_behind_a_special_token(tmp_path, kind):
    save_pieces(source := tmp_path / "source")
    transformers.AutoConfig.for_model("llama").save_pretrained(out := tmp_path / "out")
    write_tokenizer(getattr(transformers, kind).from_pretrained(source, legacy=True), source, out)
    assert tokens(out, "a</s>a")[-2:] == ["</s>", "▁a"]


def test_a_model_that_no_class_can_follow_is_refused(tmp_path):
    save_pieces(tmp_path, treat_whitespace_as_suffix=True)
    assert "cannot give the tokens that SentencePiece does" in fatal("BadTokenizer", load_tokenizer, tmp_path)


def test_added_tokens_are_no_disagreement(tmp_path):
    save_pieces(tmp_path)
    written(tmp_path / "added_tokens.json", json.dumps({"中文": 600, "Never": 601}))
    assert tokens(tmp_path, "中文")[-1] == "中文"


@pytest.mark.parametrize("model_type", ["llama", "mistral", "phi3", "qwen2", "qwen3_5"])
@pytest.mark.parametrize("named", ["LlamaTokenizer", "LlamaTokenizerFast", None])
def test_the_type_of_the_model_beside_it_changes_no_token(tmp_path, model_type, named):
    original = save_pieces(tmp_path, {"tokenizer_class": named}, add_dummy_prefix=False)
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    assert load_tokenizer(tmp_path).encode(TEXT) == original.encode(TEXT, add_bos=True)


def test_tokens_from_another_conversion_are_made_again(tmp_path, monkeypatch):
    save_pieces(source := tmp_path / "source")
    first = corpus_of(text := written(tmp_path / "a.txt", TEXT), tokenizer=source)
    monkeypatch.setattr(pieces, "VERSION", 0)
    assert corpus_of(text, tokenizer=source).folder != first.folder


@pytest.mark.parametrize("content", ["", "version https://git-lfs.github.com/spec/v1\n", "IQ== 0\nIg== 1\n"])
def test_a_file_that_is_no_such_model_is_named(tmp_path, content):
    save_pieces(tmp_path)
    written(tmp_path / "tokenizer.model", content)
    assert "tokenizer.model is not a SentencePiece model" in fatal("BadTokenizer", load_tokenizer, tmp_path)


def test_a_class_with_no_fast_form_is_named(tmp_path):
    save_pieces(tmp_path, {"tokenizer_class": "GPTSw3Tokenizer"})
    (tmp_path / "tokenizer.model").rename(tmp_path / "spiece.model")
    assert "GPTSw3Tokenizer cannot be made a fast" in fatal("BadTokenizer", load_tokenizer, tmp_path)
