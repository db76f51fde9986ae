"""The result's tokenizer, in the files that it came in.

transformers 4 cannot read most tokenizers as transformers 5 saves them.
"""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

from drawbar import FatalError
from drawbar.train.tokenizer import behaviour, load_as_others_will

log = logging.getLogger(__name__)

_SETTINGS = "tokenizer_config.json"
_FILES = [
    _SETTINGS,
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
]
_GENERIC = "PreTrainedTokenizerFast"  # both versions know this name


def write_tokenizer(tokenizer: Any, source: Path | None, folder: Path) -> None:
    """`folder` must hold the result's config.json, by which transformers may choose another class."""
    copies = [source / name for name in _FILES if source and (source / name).exists()]
    if copies and _write(tokenizer, copies, folder):
        return
    for path in copies:
        (folder / path.name).unlink()
    if not _write(tokenizer, [], folder):
        log.warning(
            "for this type of model, AutoTokenizer will not give the tokens that it is trained on: "
            "load the result's tokenizer with %s.from_pretrained",
            _GENERIC,
        )


def _write(tokenizer: Any, copies: list[Path], folder: Path) -> bool:
    """Whether the folder then gives the same tokenizer."""
    tokenizer.save_pretrained(folder)
    for path in copies:
        shutil.copyfile(path, folder / path.name)
    settings = _for_both_versions(json.loads((folder / _SETTINGS).read_bytes()), type(tokenizer).__name__)
    if getattr(tokenizer, "legacy", False):
        settings.setdefault("legacy", True)  # it is saved only if the tokenizer's own files had it
    if settings["tokenizer_class"] == _GENERIC:
        # Version 4 would add token_type_ids, which `generate` refuses.
        settings.setdefault("model_input_names", tokenizer.model_input_names)
    (folder / _SETTINGS).write_text(json.dumps(settings, indent=2) + "\n")
    try:
        return behaviour(load_as_others_will(folder)) == behaviour(tokenizer)
    except FatalError:
        return False


def _for_both_versions(settings: dict[str, Any], loaded_as: str) -> dict[str, Any]:
    settings = {key: value for key, value in settings.items() if key != "auto_map"}  # its code is not copied
    name = settings.get("tokenizer_class") or loaded_as
    settings["tokenizer_class"] = _GENERIC if name == "TokenizersBackend" else name
    if isinstance(settings.get("extra_special_tokens"), list):
        extra, older = settings.pop("extra_special_tokens"), settings.get("additional_special_tokens") or []
        settings["additional_special_tokens"] = older + [token for token in extra if token not in older]
    return settings
