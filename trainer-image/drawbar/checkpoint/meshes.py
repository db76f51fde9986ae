"""DTensors of one name on several meshes: either replicas, or the layers of different pipeline stages."""

import functools
from collections import Counter
from collections.abc import Sequence

from drawbar.checkpoint.boxes import Box
from drawbar.checkpoint.errors import UnsupportedState
from drawbar.checkpoint.holdings import Catalogue, Holdings, Kind

Doubtful = dict[Catalogue, list[str]]


def on_several_meshes(catalogues: Sequence[Catalogue]) -> Doubtful:
    """Of each catalogue, the DTensors that more ranks hold than their mesh has. Empty if there are none."""
    ranks = Counter(catalogues)
    holders: Counter[str] = Counter()
    for catalogue, count in ranks.items():
        holders.update(dict.fromkeys(catalogue.numbers, count))

    def is_doubtful(name: str, kind: Kind) -> bool:
        # A running statistic differs between replicas, and the first one's will do.
        return 0 < kind.mesh_size < holders[name] and not kind.first_holder_writes

    found = {
        each: [name for name, number in each.numbers.items() if is_doubtful(name, each.kinds[number])]
        for each in ranks
    }
    return found if any(found.values()) else {}


def require_replicas(holdings: Sequence[Holdings], doubtful: Doubtful, prints: Sequence[str]) -> None:
    """A rank's `prints` are the fingerprints of its parts of those tensors, with spaces between."""
    first: dict[tuple[str, Box], str] = {}

    @functools.cache
    def unlike(catalogue: Catalogue, boxes: tuple[Box, ...], fingerprints: str) -> str | None:
        for name, found in zip(doubtful[catalogue], fingerprints.split(), strict=True):
            if first.setdefault((name, boxes[catalogue.numbers[name]]), found) != found:
                return name
        return None

    for (catalogue, boxes), fingerprints in zip(holdings, prints, strict=True):
        if name := unlike(catalogue, tuple(boxes), fingerprints):
            raise UnsupportedState(
                f"{name} has other values on each of several device meshes, as on pipeline stages: "
                'give each mesh its own keys in the state, such as f"model{stage}"'
            )
