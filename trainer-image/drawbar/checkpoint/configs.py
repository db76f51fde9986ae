"""The content of a model's config.json, in the words that it was given in.

transformers 5 renames settings, such as rope_theta. Older readers then quietly use their defaults.
"""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoConfig

Settings = Mapping[str, Any]

# These say what was built and saved, which may differ from the original.
_WRITTEN_ANEW = {"architectures", "model_type", "dtype", "torch_dtype", "transformers_version"}
# These name code or files that the folder does not hold.
_ELSEWHERE = {"auto_map", "attn_implementation", "experts_implementation", "transformers_weights"}


def parse_config(settings: Settings) -> Any:
    # Through a file, as only that way decodes what config.json has for an infinite number.
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(dict(settings)))
        return AutoConfig.from_pretrained(scratch, trust_remote_code=False)


def as_given(config: Any, given: Settings) -> dict[str, Any]:
    """What transformers writes for `config`, and as much of `given` as leaves its meaning the same."""
    written = _without(_ELSEWHERE, json.loads(config.to_json_string()))
    if "text_config" not in written:  # of a multimodal model, only the text part may have been built
        given = given.get("text_config") or given
    given = _without(_ELSEWHERE | _WRITTEN_ANEW, given)
    meaning = _meaning(written)
    # Building a model can change a setting. Then only those that were renamed come back.
    candidates = _merged(written, given), _merged(given, written)
    return next((each for each in candidates if _means(each, meaning)), written)


def _without(names: set[str], settings: Settings) -> dict[str, Any]:
    return {
        key: _without(names, value) if key.endswith("_config") and isinstance(value, Mapping) else value
        for key, value in settings.items()
        if key.removeprefix("_") not in names
    }


def _merged(under: Settings, over: Settings) -> dict[str, Any]:
    both = [key for key in over if isinstance(under.get(key), Mapping) and isinstance(over[key], Mapping)]
    return {**under, **over} | {key: _merged(under[key], over[key]) for key in both}


def _meaning(settings: Settings) -> Any:
    return json.loads(parse_config(settings).to_json_string())


def _means(settings: Settings, meaning: Any) -> bool:
    try:
        return bool(_meaning(settings) == meaning)
    except (OSError, MemoryError):
        raise
    except Exception:  # transformers refuses a config with errors of many kinds
        return False
