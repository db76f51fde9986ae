"""Writes YAML that kubectl reads back unchanged."""

import io
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

# kubectl reads YAML 1.1, in which these may be booleans, numbers or dates.
_AMBIGUOUS = re.compile(
    r"y|n|yes|no|on|off|true|false|null|\.inf|\.nan|[-+.\d][-+.:_\da-fox]*", re.IGNORECASE
)


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        quoted = _AMBIGUOUS.fullmatch(text) or not text.replace("\n", "").isprintable()
        style = '"' if quoted else "|" if "\n" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Representer.add_representer(str, _Representer.represent_text)


def to_yaml(documents: list[dict[str, Any]]) -> str:
    yaml, out = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.default_flow_style, yaml.width = _Representer, False, 1 << 30
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump_all(documents, out)
    return out.getvalue()


def printable(text: str) -> str:
    """A file's own text must not steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
