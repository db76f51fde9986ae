"""Writes YAML that kubectl reads back unchanged."""

import re
from typing import Any

import yaml

# kubectl takes more for booleans and numbers than PyYAML does: `y`, `3e-4` and `0o7`, for example.
_AMBIGUOUS = re.compile(r"y|n|[-+.\d][-+.:_\da-fox]*", re.IGNORECASE)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        quoted = _AMBIGUOUS.fullmatch(text) or not text.replace("\n", "").isprintable()
        style = '"' if quoted else "|" if "\n" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(documents: list[dict[str, Any]]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 30)
