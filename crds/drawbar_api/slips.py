"""Typing slips within YAML's braces. `{count:2}` and `{steps: 2,000}` each make a key with no value.

`kubectl apply` drops such keys before the API server can refuse them.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from drawbar_api.names import LAST_APPLIED

_NO_NAME = re.compile(r"^[\d.]+$|[:=\s]")
_LONGEST_PATH = 150  # or one long key would be copied for each value below it
_OF_A_VARIABLE = ("name", "value", "valueFrom")
_ADVICE = (
    "Within { }, put a space after each colon, no comma in a number, and quotes around text with a comma"
)


def describe_slips(manifest: Any) -> str:
    """Empty if there are none."""
    found = "; ".join(islice(_slips(manifest, ""), 5))
    return found and f"{found}. {_ADVICE}"


def applied_slips(annotations: Mapping[str, str]) -> str:
    """Those of the manifest that `kubectl apply` was last given."""
    with contextlib.suppress(ValueError, RecursionError):
        return describe_slips(json.loads(annotations.get(LAST_APPLIED, "{}")))
    return ""


def _slips(value: Any, path: str, is_variable: bool = False) -> Iterator[str]:
    path = path[-_LONGEST_PATH:]
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _slips(item, f"{path}[{index}]", path.endswith(".env"))
    elif isinstance(value, dict):
        for key, item in value.items():
            if item is None and (_NO_NAME.search(key) or (is_variable and key not in _OF_A_VARIABLE)):
                yield f"{path.removeprefix('.') or 'the manifest'} has a key {key[:40]!r} with no value"
            yield from _slips(item, f"{path}.{key}")
