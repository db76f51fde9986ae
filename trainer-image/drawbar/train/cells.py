"""Undoes what tables do to the values that are stored in them."""

import json
import math
from typing import Any


def present(value: Any) -> Any:
    """pandas writes a missing value as NaN."""
    return None if isinstance(value, float) and math.isnan(value) else value


def is_false(value: Any) -> bool:
    return value in (0, "0", "false", "False", "FALSE")


def objects(value: Any) -> list[dict[str, Any]] | None:
    """Tables hold objects of varying shape as JSON text: the whole list, or each of its items."""
    items = parsed(value)
    if not isinstance(items, list):
        return None
    items = [parsed(item) for item in items]
    return items if all(isinstance(item, dict) for item in items) else None


def one_or_more_objects(value: Any) -> list[dict[str, Any]] | None:
    return objects([value] if isinstance(value, dict) else value)


def parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def without_padding(value: Any) -> Any:
    """Parquet gives every object all the fields that any in its column has, as nulls, and a map as pairs."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = dict(value)
    if isinstance(value, dict):
        return {key: without_padding(each) for key, each in value.items() if each is not None}
    return [without_padding(each) for each in value] if isinstance(value, list) else value
