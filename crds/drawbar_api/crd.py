"""The CustomResourceDefinition, generated from the models.

The API server takes only structural schemas, so pydantic's JSON Schema is rewritten into one.
"""

from typing import Any

from drawbar_api.job import TrainingJob
from drawbar_api.names import GROUP, KIND, PLURAL, VERSION

Schema = dict[str, Any]

_OPAQUE: Schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_COLUMNS = [
    ("Phase", "string", ".status.phase", 0),
    ("Workers", "integer", ".status.placement.workers", 0),
    ("Step", "integer", ".status.progress.step", 0),
    ("Loss", "string", ".status.progress.loss", 0),
    ("Checkpoint", "integer", ".status.checkpoint.step", 0),
    ("Attempt", "integer", ".status.attempt", 0),
    ("Goodput", "string", ".status.progress.goodput", 1),
    ("NVLink", "string", ".status.placement.nvlink", 1),
    ("GDS", "string", ".status.placement.gds", 1),
    ("Age", "date", ".metadata.creationTimestamp", 0),
    ("Message", "string", ".status.message", 0),
]


def job_schema() -> Schema:
    source = TrainingJob.model_json_schema()
    schema = _structural(source, source["$defs"], with_defaults=True)
    fields = schema["properties"]
    fields.update(apiVersion={"type": "string"}, kind={"type": "string"}, metadata={"type": "object"})
    # A default would make the API server invent a status that the operator never wrote.
    fields["status"] = _structural(source["properties"]["status"], source["$defs"], with_defaults=False)
    control = fields["status"]["properties"]["control"]
    fields["status"]["properties"]["control"] = {"description": control["description"], **_OPAQUE}
    schema["required"] = ["spec"]
    return schema


def custom_resource_definition() -> Schema:
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            {"name": name, "type": kind, "jsonPath": path, "priority": priority}
            for name, kind, path, priority in _COLUMNS
        ],
        "schema": {"openAPIV3Schema": job_schema()},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{PLURAL}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["tj"]},
            "versions": [version],
        },
    }


def _structural(node: Schema, definitions: Schema, with_defaults: bool) -> Schema:
    node = dict(node)
    if "anyOf" in node:
        (branch,) = [option for option in node.pop("anyOf") if option.get("type") != "null"]
        node = branch | node
    if "$ref" in node:
        node = definitions[node.pop("$ref").rpartition("/")[2]] | node
        if node.get("default") is not None:
            node["default"] = {}  # the fields' own defaults fill it
    for key in ("title", "$defs"):
        node.pop(key, None)
    if node.get("default") in (None, []) or not with_defaults:
        node.pop("default", None)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if exclusive in node:
            node[bound], node[exclusive] = node[exclusive], True

    def convert(child: Schema) -> Schema:
        return _structural(child, definitions, with_defaults)

    values: Any = node.pop("additionalProperties", None)
    if "properties" in node:
        node["properties"] = {name: convert(child) for name, child in node["properties"].items()}
    elif values is True:
        node |= _OPAQUE
    elif values:
        node["additionalProperties"] = convert(values)
    if "items" in node:
        node["items"] = convert(node["items"])
    return node
