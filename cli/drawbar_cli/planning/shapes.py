"""The fields that placement reads from other objects, so that a bad file is refused by the field's name."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from drawbar_api.base import Quantity
from drawbar_api.units import parse_time
from drawbar_cli.errors import BadInput

_Amounts = dict[str, Quantity] | None


class _Shape(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, strict=True)


class _Owner(_Shape):
    api_version: str
    kind: str
    uid: str


class _Metadata(_Shape):
    name: Annotated[str, Field(min_length=1)]
    namespace: str | None = None
    labels: dict[str, str | None] | None = None
    owner_references: list[_Owner] | None = None
    deletion_timestamp: Annotated[str, AfterValidator(parse_time)] | None = None


class _Taint(_Shape):
    key: str
    effect: str
    value: str | None = None


class _Condition(_Shape):
    type: str
    status: str


class _NodeSpec(_Shape):
    unschedulable: bool | None = None
    taints: list[_Taint] | None = None


class _NodeStatus(_Shape):
    allocatable: _Amounts = None
    capacity: _Amounts = None
    conditions: list[_Condition] | None = None


class _Node(_Shape):
    metadata: _Metadata
    spec: _NodeSpec | None = None
    status: _NodeStatus | None = None


class _Resources(_Shape):
    requests: _Amounts = None
    limits: _Amounts = None


class _Container(_Shape):
    resources: _Resources | None = None
    ports: list[dict[str, Any]] | None = None


class _PodSpec(_Shape):
    node_name: str | None = None
    containers: list[_Container] | None = None
    init_containers: list[_Container] | None = None
    resources: _Resources | None = None
    overhead: _Amounts = None


class _PodStatus(_Shape):
    phase: str | None = None
    nominated_node_name: str | None = None


class _Pod(_Shape):
    metadata: _Metadata
    spec: _PodSpec
    status: _PodStatus | None = None


class _Requirement(_Shape):
    key: str
    operator: str
    values: list[str] | None = None


class _Term(_Shape):
    match_expressions: list[_Requirement] | None = None
    match_fields: list[_Requirement] | None = None


class _Selector(_Shape):
    node_selector_terms: list[_Term]


class _VolumeAffinity(_Shape):
    required: _Selector | None = None


class _StorageSpec(_Shape):
    access_modes: list[str] | None = None
    volume_name: str | None = None
    node_affinity: _VolumeAffinity | None = None


class _Storage(_Shape):
    metadata: _Metadata
    spec: _StorageSpec


class _Named(_Shape):
    metadata: _Metadata


_SHAPES: dict[str, type[_Shape]] = {
    "Node": _Node,
    "Pod": _Pod,
    "PersistentVolume": _Storage,
    "PersistentVolumeClaim": _Storage,
}


def checked(documents: list[dict[str, Any]], kind: str, path: str) -> list[dict[str, Any]]:
    """The documents of one kind."""
    found = [document for document in documents if document["kind"] == kind]
    for number, document in enumerate(found, 1):
        try:
            _SHAPES.get(kind, _Named).model_validate(document)
        except ValidationError as error:
            first = error.errors()[0]
            field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
            problem = "must be a mapping" if first["type"] == "model_type" else first["msg"]
            name = repr(document["metadata"]["name"]) if first["loc"][0] != "metadata" else f"number {number}"
            raise BadInput(
                f"{path}: {kind} {name}: {field[1:]}: {problem.removeprefix('Value error, ')}"
            ) from None
    return found
