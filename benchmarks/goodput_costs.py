"""measured.json: the figures that other benchmarks leave for the goodput simulation."""

import json
from pathlib import Path

FILE = Path(__file__).with_name("measured.json")

# Each benchmark's keys. All are seconds but `checkpoint_gib`, the size that the other six were measured at.
KEYS = {
    "recovery": ["recreate_all_pods", "killed_rank", "lost_pod", "lost_pod_with_spare", "node_powered_off"],
    "checkpoint": [
        "checkpoint_gib",
        *(f"{tool}_{cost}" for tool in ("drawbar", "dcp") for cost in ("save", "load", "lost")),
    ],
}


def read() -> dict[str, float]:
    return json.loads(FILE.read_text()) if FILE.exists() else {}


def record(**figures: float) -> None:
    """Keeps the other benchmarks' figures."""
    merged = read() | {name: round(value, 2) for name, value in figures.items()}
    FILE.write_text(json.dumps(merged, indent=2, sort_keys=True) + "\n")
