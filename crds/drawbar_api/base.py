"""What the resource's models are built from: camelCase fields, and rules stated for both judges.

A job is judged by the API server, in CEL, and by the models, in Python, when there is no cluster.
A `Rule` holds both forms side by side under one message, so that they are changed together.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, WithJsonSchema, model_validator
from pydantic.alias_generators import to_camel
from pydantic.config import JsonDict

from drawbar_api.units import DURATION_PATTERN, QUANTITY_PATTERN, parse_quantity


@dataclass(frozen=True)
class Rule:
    message: str
    cel: str
    # None for a rule about edits, which only the API server sees.
    holds: Callable[[Any], object] | None = None


def _add_rules(schema: JsonDict, model: type["Model"]) -> None:
    if model.rules:
        schema["x-kubernetes-validations"] = [{"rule": r.cel, "message": r.message} for r in model.rules]


class Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        json_schema_extra=_add_rules,
    )
    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="after")
    def _follows_its_rules(self) -> Self:
        for rule in self.rules:
            if rule.holds is not None and not rule.holds(self):
                raise ValueError(rule.message)
        return self

    def to_json(self) -> dict[str, Any]:
        """As the API server stores it."""
        return self.model_dump(mode="json", exclude_none=True)


def _checked_quantity(value: Any) -> Any:
    parse_quantity(value)
    return value


def stays_inside(field: str) -> Rule:
    """For a path on the checkpoint volume."""
    return Rule(
        f"{field} must be a relative path with no '.' or '..' in it",
        f"!has(self.{field}) || !self.{field}.matches('^/|(^|/)[.][.]?(/|$)')",
        lambda model: _is_inside(model.to_json().get(field, "")),
    )


def _is_inside(path: str) -> bool:
    return not path.startswith("/") and not {".", ".."} & set(path.split("/"))


Duration = Annotated[str, Field(pattern=DURATION_PATTERN, max_length=32)]
# Untyped rather than int-or-string, which would refuse `cpu: 0.5`.
Quantity = Annotated[
    Any,
    AfterValidator(_checked_quantity),
    WithJsonSchema({"x-kubernetes-preserve-unknown-fields": True, "pattern": QUANTITY_PATTERN, "minimum": 0}),
]
ObjectName = Annotated[
    str, Field(pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$", max_length=253)
]
Text = Annotated[str, Field(min_length=1, max_length=1024)]
Count = Annotated[int, Field(ge=0, le=2**53)]
Positive = Annotated[int, Field(ge=1, le=2**53)]
