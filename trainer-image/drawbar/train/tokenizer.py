"""The tokenizer of a job: one from a folder, or `bytes`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from drawbar import FatalError
from drawbar.train import pieces
from drawbar.train.faults import is_the_machines
from drawbar.train.own_rules import with_own_rules

MORE_TEMPLATES = "additional_chat_templates"  # such as one for conversations with tools
_END = "\0"
_BYTES_CHAT_TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}{{ eos_token }}{% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls or [] %}{% set function = call.function or call %}"
    "{{ {'name': function.name, 'arguments': function.arguments} | tojson }}{% endfor %}"
    "{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def load_tokenizer(folder: Path | None) -> Any:
    """None stands for `bytes`."""
    return _byte_tokenizer() if folder is None else _usable(_from_files, folder)


def load_as_others_will(folder: Path) -> Any:
    """What AutoTokenizer gives, even where that is wrong."""
    return _usable(_automatic, folder)


def behaviour(tokenizer: Any) -> object:
    """Equal for tokenizers that give the same tokens by the same rules."""
    templates = tokenizer.chat_template
    by_name = templates if isinstance(templates, dict) else {"default": templates}
    return tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, by_name


def _usable(load: Callable[[Path], Any], folder: Path) -> Any:
    try:
        tokenizer = load(folder)
    except Exception as error:
        if is_the_machines(error):
            raise
        raise FatalError("BadTokenizer", f"no usable tokenizer in {folder}: {error}") from None
    # Given a model's config and no vocabulary, transformers makes a tokenizer of the special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise FatalError("BadTokenizer", f"{folder} holds no tokenizer: set train.data.tokenizer")
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _from_files(folder: Path) -> Any:
    corrected = pieces.converted if pieces.needs_converting(folder) else with_own_rules
    return corrected(_automatic(folder), folder)


def _automatic(folder: Path) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except ValueError:
        if pieces.needs_converting(folder):
            pieces.read_model(folder)  # transformers blames any fault of that file on a missing tiktoken
        raise
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise ValueError(f"{type(tokenizer).__name__} cannot be made a fast tokenizer")
    return tokenizer


def _byte_tokenizer() -> Any:
    """One token for each byte of UTF-8. Byte 0 ends a text, so the vocabulary has exactly 256."""
    vocabulary = {_END: 0} | {f"<0x{byte:02X}>": byte for byte in range(1, 256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=_END, chat_template=_BYTES_CHAT_TEMPLATE
    )
