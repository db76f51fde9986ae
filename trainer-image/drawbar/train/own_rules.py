"""Keeps a tokenizer to the rules in its tokenizer.json.

A class of transformers 5 takes only the vocabulary from that file, and applies its own rules to it. And
for some types of model, AutoTokenizer picks their class whichever the folder names.
"""

from pathlib import Path
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import get_tokenizer_config, tokenizer_class_from_name

# On this, a class differs from its file only if the vocabulary is of another kind, and then it loses text.
_PLAIN = "from the first word to the last of them"
# This also tells kinds alike apart. A class that the folder names may differ on it, as it does for everyone.
_VARIED = _PLAIN + " in 2024, 1000000 items.\n\nThey're here:\n    (one)\n\n\nThe end"
_FIRST_WORD = 4  # tokens at most; the settings may add or drop a space before it


def with_own_rules(loaded: Any, folder: Path) -> Any:
    """What AutoTokenizer `loaded`, or a class that suits the file if that one does not."""
    if type(loaded) is PreTrainedTokenizerFast or not (folder / "tokenizer.json").exists():
        return loaded
    file, named = _read(folder / "tokenizer.json"), _named_class(folder)
    if named not in (None, type(loaded)) and not _agrees(loaded, file, _VARIED):
        loaded = named.from_pretrained(folder, local_files_only=True)
    if _agrees(loaded, file, _PLAIN):
        return loaded
    # Those that the settings leave out are the class's defaults, and the general class has none.
    special: dict[str, Any] = {
        role: token
        for role, token in loaded.special_tokens_map.items()
        if isinstance(token, str) and file.token_to_id(token) is not None
    }
    return PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True, **special)


def _named_class(folder: Path) -> Any:
    name = get_tokenizer_config(folder, local_files_only=True).get("tokenizer_class")
    found = name and tokenizer_class_from_name(name)
    return found if isinstance(found, type) and issubclass(found, PreTrainedTokenizerFast) else None


def _read(path: Path) -> Any:
    file = tokenizers.Tokenizer.from_file(str(path))
    file.no_padding()
    file.no_truncation()
    if isinstance(file.model, tokenizers.models.BPE):
        file.model.dropout = None
    return file


def _agrees(tokenizer: Any, file: Any, text: str) -> bool:
    expected = file.encode(text, add_special_tokens=False).ids[_FIRST_WORD:]
    ids = tokenizer.encode(text, add_special_tokens=False)
    return bool(ids[len(ids) - len(expected) :] == expected)
