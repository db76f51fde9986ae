"""How a gang gets onto its nodes: each pod pinned to one, and all held by a gate until all exist.

kube-scheduler does the binding, so every Kubernetes rule still holds. Native gang scheduling would
replace this module alone.
"""

from typing import Any

from drawbar_api.names import SCHEDULING_GATE

Json = dict[str, Any]

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
UNGATE_PATCH = {"spec": {"schedulingGates": [{"name": SCHEDULING_GATE, "$patch": "delete"}]}}


def _terms(spec: Json) -> list[Json]:
    node_affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    return (node_affinity.get(_REQUIRED) or {}).get("nodeSelectorTerms") or []


def pinned_and_gated(spec: Json, node: str) -> Json:
    pin = {"key": "metadata.name", "operator": "In", "values": [node]}
    # Terms are alternatives, so each of the user's needs the pin.
    terms = [term | {"matchFields": [*(term.get("matchFields") or []), pin]} for term in _terms(spec) or [{}]]
    affinity = spec.get("affinity") or {}
    node_affinity = (affinity.get("nodeAffinity") or {}) | {_REQUIRED: {"nodeSelectorTerms": terms}}
    return spec | {
        "affinity": affinity | {"nodeAffinity": node_affinity},
        "schedulingGates": [*(spec.get("schedulingGates") or []), {"name": SCHEDULING_GATE}],
    }


def pinned_node(pod: Json) -> str | None:
    terms = _terms(pod.get("spec") or {})
    pins = (terms[0].get("matchFields") or []) if terms else []
    if pins and pins[-1].get("operator") == "In" and pins[-1].get("values"):
        return str(pins[-1]["values"][0])
    return None


def is_gated(pod: Json) -> bool:
    return {"name": SCHEDULING_GATE} in pod["spec"].get("schedulingGates", [])
