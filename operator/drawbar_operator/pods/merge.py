"""Lays a user's pod template over Drawbar's pod."""

from typing import Any

# Two mounts may share a name, but never a path.
_LIST_KEYS = {"volumeMounts": "mountPath"}
# An item of these has one source, so the user's replaces ours rather than joining it.
_REPLACED_WHOLE = {"volumes", "env", "volumeMounts"}


class BadTemplate(ValueError):
    """The message names the field of `podTemplate` that is wrong."""


def merge(base: Any, overlay: Any, path: str = "podTemplate") -> Any:
    """Mappings merge by key and lists by name; anything else is replaced."""
    if isinstance(base, dict):
        if not isinstance(overlay, dict):
            raise BadTemplate(f"{path} must be a mapping")
        return base | {key: merge(base.get(key), value, f"{path}.{key}") for key, value in overlay.items()}
    if isinstance(base, list):
        if not isinstance(overlay, list):
            raise BadTemplate(f"{path} must be a list")
        return _merge_list(base, overlay, path)
    return overlay


def _merge_list(base: list[Any], overlay: list[Any], path: str) -> list[Any]:
    field = path.rpartition(".")[2]
    key = _LIST_KEYS.get(field, "name")
    positions = {item[key]: at for at, item in enumerate(base) if isinstance(item, dict) and key in item}
    merged = list(base)
    for number, item in enumerate(overlay):
        if not isinstance(item, dict):
            raise BadTemplate(f"{path}[{number}] must be a mapping")
        at = positions.get(str(item.get(key)))
        if at is None:
            merged.append(item)
        else:
            merged[at] = item if field in _REPLACED_WHOLE else merge(base[at], item, f"{path}[{number}]")
    return merged
