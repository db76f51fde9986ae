"""Which of a checkpoint's tensors an export holds, and under which names."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

from drawbar.checkpoint.errors import StateMismatch
from drawbar.checkpoint.manifest import Manifest
from drawbar.checkpoint.naming import bare_names
from drawbar.checkpoint.values import StoredTensor, decode

logger = logging.getLogger(__name__)

# peft keeps an adapter's weights under its name, and some models have a LoRA of their own.
_ADAPTER = re.compile(r"\.lora_(embedding_)?A\.default\b|^base_model\.model\..*\.(lora_A|default)\b")


def may_be_tied(config: Mapping[str, Any], name: str) -> bool:
    """Without the model's class to ask: a config ties embeddings and heads, and not what layers share."""
    return config.get("tie_word_embeddings") is not False and not any(map(str.isdigit, name.split(".")))


def saved_weights(manifest: Manifest, key: str, is_tied: Callable[[str], bool]) -> dict[str, str]:
    """The name in the checkpoint, for each in the export."""
    model = decode(manifest.state.get(key))
    entries = model.items() if isinstance(model, Mapping) else ()
    stored = {str(name): value.name for name, value in entries if isinstance(value, StoredTensor)}
    weights, seen = {}, set()
    for saved, name in bare_names(stored).items():
        if _ADAPTER.search(name):
            raise StateMismatch(
                f"{key} has peft's adapters, as in {name}, and would load as random weights: "
                "load the checkpoint into that model, and call its merge_and_unload() or save_pretrained()"
            )
        # transformers expects a tied weight once, under its first name, and ties the rest again.
        if stored[saved] not in seen or not is_tied(name):
            seen.add(stored[saved])
            weights[name] = stored[saved]
    if not weights:
        raise StateMismatch(f"no weights were saved under the key {key!r}; the keys are {manifest.keys}")
    if key in manifest.differing:
        logger.warning("%s differed between the ranks: each weight is that of the first to hold it", key)
    return weights
