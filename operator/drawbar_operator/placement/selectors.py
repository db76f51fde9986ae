"""Node selectors, node affinity and tolerations, with kube-scheduler's meaning."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from drawbar_operator.placement.nodes import Node, Taint

_INTEGER = re.compile(r"[-+]?[0-9]{1,19}")


class Requirement(NamedTuple):
    # None stands for the node's name.
    key: str | None
    operator: str
    values: frozenset[str]

    def holds(self, node: Node) -> bool:
        value = node.name if self.key is None else node.labels.get(self.key)
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
            case "Gt" | "Lt" if value is not None and len(self.values) == 1:
                (bound,) = self.values
                if _INTEGER.fullmatch(value) and _INTEGER.fullmatch(bound):
                    return int(value) > int(bound) if self.operator == "Gt" else int(value) < int(bound)
        return False


class Selector(NamedTuple):
    """Matches a node for which every requirement of one term holds."""

    terms: tuple[tuple[Requirement, ...], ...]

    def matches(self, node: Node) -> bool:
        return any(term and all(each.holds(node) for each in term) for term in self.terms)


def label_selector(allowed: Mapping[str, list[str]]) -> Selector:
    return Selector((tuple(Requirement(key, "In", frozenset(values)) for key, values in allowed.items()),))


def read_selector(raw: Mapping[str, Any]) -> Selector:
    return Selector(tuple(map(_read_term, raw.get("nodeSelectorTerms") or ())))


def _read_term(term: Mapping[str, Any]) -> tuple[Requirement, ...]:
    keyed = [(each["key"], each) for each in term.get("matchExpressions") or ()]
    keyed += [(None, each) for each in term.get("matchFields") or ()]
    return tuple(
        Requirement(key, each["operator"], frozenset(map(str, each.get("values") or ())))
        for key, each in keyed
    )


class Toleration(NamedTuple):
    key: str
    # None tolerates any value.
    value: str | None
    effect: str

    def covers(self, taint: Taint) -> bool:
        return (
            self.key in ("", taint.key)
            and self.value in (None, taint.value)
            and self.effect in ("", taint.effect)
        )


def read_toleration(raw: Mapping[str, Any]) -> Toleration:
    value = None if raw.get("operator") == "Exists" else str(raw.get("value") or "")
    return Toleration(str(raw.get("key") or ""), value, str(raw.get("effect") or ""))
