"""Tokenizers that come only as a SentencePiece model.

Publishers name LlamaTokenizer for any such model. transformers 5 then takes its pieces and applies Llama's
rules to them, which gives other tokens with no error.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from transformers.models.auto.tokenization_auto import get_tokenizer_config

MODEL = "tokenizer.model"
VERSION = 1  # raise it when the same files would give other tokens
# Those of transformers 4, for which all such folders were written.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "LlamaTokenizer": {"add_bos_token": True, "legacy": True},
    "CodeLlamaTokenizer": {"add_bos_token": True, "legacy": False},
    "GemmaTokenizer": {"add_bos_token": True},
}
_GENERAL = transformers.PreTrainedTokenizerFast
# No space leads it: there, Llama's own tokenizer.json and SentencePiece have always differed.
_TRIAL = (
    "Nevertheless, the committee's recommendations weren't implemented until 2019 (see §4.1).\n\n"
    "def main(arguments):\n    for item in arguments:\n        print(item,  end='\\t')\n"
    "Größe, ﬁancée, привет, 日本語の文章です。 中文句子。 한국어 🙂"
)


def needs_converting(folder: Path) -> bool:
    return (folder / MODEL).exists() and not (folder / "tokenizer.json").exists()


def read_model(folder: Path) -> Any:
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor()
    try:
        model.LoadFromSerializedProto((folder / MODEL).read_bytes())
    except RuntimeError:
        raise ValueError(
            f"{MODEL} is not a SentencePiece model. It may be cut short, a Git LFS pointer, "
            "or tiktoken's format, which needs a tokenizer.json beside it"
        ) from None
    return model


def converted(loaded: Any, folder: Path) -> Any:
    """What AutoTokenizer `loaded`, as a class that gives SentencePiece's own tokens."""
    # Other classes may differ from SentencePiece on purpose, as by moving the tokens' numbers.
    if type(loaded).__name__ not in (_GENERAL.__name__, *_DEFAULTS) and not _is_bytewise(loaded):
        return loaded
    given = get_tokenizer_config(folder, local_files_only=True)
    special = type(loaded) if type(loaded).__name__ in _DEFAULTS else transformers.LlamaTokenizer
    named = (given.get("tokenizer_class") or special.__name__).removesuffix("Fast")
    defaults = _DEFAULTS.get("LlamaTokenizer" if named == _GENERAL.__name__ else named, {})
    settings = {name: value for name, value in defaults.items() if name not in given}
    model = read_model(folder)
    for kind in (_GENERAL, special):
        tokenizer = kind.from_pretrained(folder, local_files_only=True, **settings)
        if _agrees(tokenizer, model, no_prefix=given.get("add_prefix_space") is False):
            return tokenizer
    raise ValueError(
        f"transformers {transformers.__version__} cannot give the tokens that SentencePiece does "
        f"with {MODEL}: use a newer one, or put a tokenizer.json beside it"
    )


def _is_bytewise(loaded: Any) -> bool:
    """Beside a Qwen config, AutoTokenizer gives the pieces to such a class, which drops every space."""
    return isinstance(loaded.backend_tokenizer.decoder, tokenizers.decoders.ByteLevel)


def _agrees(tokenizer: Any, model: Any, no_prefix: bool) -> bool:
    """The settings may turn off the space that the model puts before a text."""
    trial = _without(tokenizer.get_added_vocab(), _TRIAL)
    space = " " if no_prefix and model.encode(trial, out_type=str)[0].startswith("▁") else ""
    if no_prefix and tokenizer.tokenize(trial)[0].startswith("▁"):
        return False
    return bool(tokenizer.encode(space + trial, add_special_tokens=False) == model.encode(trial))


def _without(added_tokens: Collection[str], text: str) -> str:
    """SentencePiece does not know them."""
    while found := next((token for token in added_tokens if token and token in text), None):
        text = text.replace(found, "")
    return text
