"""What a pod asks of its node, added up as kube-scheduler does."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from drawbar_api.units import parse_quantity

# Whole units by resource name, but CPU in thousandths.
Resources = Mapping[str, int]

PODS = "pods"
# A host port is a resource of which every node has one.
HOST_PORT = "host port "


def read_amounts(quantities: Mapping[str, Any] | None) -> dict[str, int]:
    return {name: _amount(name, str(quantity)) for name, quantity in (quantities or {}).items()}


@lru_cache(maxsize=4096)
def _amount(name: str, quantity: str) -> int:
    try:
        return math.ceil(parse_quantity(quantity) * (1000 if name == "cpu" else 1))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def pod_requests(spec: Mapping[str, Any]) -> dict[str, int]:
    """The most that the pod holds at one time. Resources of which it holds none are left out."""
    sidecars: Counter[str] = Counter()
    starting: Counter[str] = Counter()
    lasting = list(spec.get("containers") or ())
    for container in spec.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            sidecars += _requests(container)
            lasting.append(container)
        else:
            starting |= sidecars + _requests(container)
    total = sum(map(_requests, lasting), Counter[str]()) | starting

    # For the pod as a whole, a limit stands in for the request only where no container has one.
    whole = spec.get("resources") or {}
    needs = Counter(read_amounts(whole.get("limits")) | dict(total) | read_amounts(whole.get("requests")))
    needs += Counter(read_amounts(spec.get("overhead")))
    needs[PODS] = 1
    for container in lasting:
        for port in container.get("ports") or ():
            number = port.get("hostPort") or (spec.get("hostNetwork") and port.get("containerPort"))
            if number:
                needs[f"{HOST_PORT}{number}/{port.get('protocol') or 'TCP'}"] = 1
    return dict(needs)


def _requests(container: Mapping[str, Any]) -> Counter[str]:
    resources = container.get("resources") or {}
    return Counter(read_amounts(resources.get("limits")) | read_amounts(resources.get("requests")))


def spare_amount(free: Resources, name: str) -> int:
    return free.get(name, 1 if name.startswith(HOST_PORT) else 0)


def times_that_fit(needs: Resources, free: Resources) -> int:
    return max(0, min(spare_amount(free, name) // amount for name, amount in needs.items()))


def changed(free: Resources, needs: Resources, times: int) -> Resources:
    return {**free, **{name: spare_amount(free, name) + times * amount for name, amount in needs.items()}}
