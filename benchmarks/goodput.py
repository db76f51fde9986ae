"""A simulation of goodput at the failure rate of Llama 3's training, fed with the measured costs.

docs/goodput.md lists its assumptions.
"""

import argparse
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich.box import MARKDOWN
from rich.console import Console
from rich.table import Table

from benchmarks import goodput_costs
from benchmarks.goodput_model import PLANNED, Interruption, Saves, goodput, interruptions, stretches
from drawbar_api.units import format_duration, parse_duration

# "The Llama 3 Herd of Models", section 3.3.4. Its table 5 is grouped here by what has to be replaced.
PERIOD = 54 * 24 * 3600
COUNTS = {"software": 63, "gpu": 268, "node": 88, PLANNED: 47}
# 405 billion parameters, each with a weight and two moments in fp32, on 2,048 workers of 8 GPUs.
GIB_PER_WORKER = 405e9 * 12 / 2048 / 2**30

SEEDS = 20
INTERVALS = [10, 15, 20, 30, 45, 60, *(60 * n for n in (1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 12, 15, 20, 30, 60))]
DEFAULT_INTERVAL = 15 * 60


class Assumed(NamedTuple):
    """What a large model adds to the measured costs."""

    # Every start of the ranks: collectives' set-up, building and compiling the model.
    ranks: float = 0
    # Every start that waits for a new pod: its image, and imports from shared storage.
    pods: float = 0
    checkpoint_factor: float = 1


SCENARIOS = [
    Assumed(),
    Assumed(60, 60),
    Assumed(60, 300),
    Assumed(300, 120),
    Assumed(900, 300),
    Assumed(300, 120, 10),
]


class Costs(NamedTuple):
    downtime: dict[str, float]
    saves: Saves


def costs_of_each_way(measured: Mapping[str, float], assumed: Assumed) -> dict[str, Costs]:
    # Kubernetes alone takes minutes to give up on a dead node. The baseline is granted Drawbar's time.
    silence = max(0.0, measured["node_powered_off"] - measured["lost_pod"])
    scale = assumed.checkpoint_factor * GIB_PER_WORKER / measured["checkpoint_gib"]

    def costs(tool: str, rank: float, pod: float) -> Costs:
        save, load, lost = (scale * measured[f"{tool}_{cost}"] for cost in ("save", "load", "lost"))
        by_kind = {"software": rank, "gpu": pod, "node": silence + pod, PLANNED: save + pod}
        downtime = {kind: seconds + assumed.ranks + load for kind, seconds in by_kind.items()}
        # A tool whose background save costs more than its blocking one is credited with the blocking one.
        return Costs(downtime, Saves(save, min(max(lost, 0.0), save)))

    every_pod, one_pod = (measured[name] + assumed.pods for name in ("recreate_all_pods", "lost_pod"))
    return {
        "Recreate all pods": costs("dcp", every_pod, every_pod),
        "The same, Drawbar's saves": costs("drawbar", every_pod, every_pod),
        "Drawbar": costs("drawbar", measured["killed_rank"], one_pod),
        "Drawbar, a spare": costs("drawbar", measured["killed_rank"], measured["lost_pod_with_spare"]),
    }


def best(
    histories: Sequence[Sequence[Interruption]], costs: Costs, intervals: Sequence[float] = INTERVALS
) -> tuple[float, float]:
    """The highest goodput, and the checkpoint interval that gives it."""
    runs = [stretches(history, costs.downtime, PERIOD) for history in histories]
    return max((goodput(runs, costs.saves, interval, PERIOD), interval) for interval in intervals)


def report(measured: Mapping[str, float], scenarios: Sequence[Assumed]) -> None:
    histories = [interruptions(COUNTS, PERIOD, seed) for seed in range(SEEDS)]
    ways = [costs_of_each_way(measured, assumed) for assumed in scenarios]
    table = Table("Ranks", "New pod", "Saves and loads", *ways[0], box=MARKDOWN)
    for assumed, each in zip(scenarios, ways, strict=True):
        results = (best(histories, costs) for costs in each.values())
        table.add_row(
            *(f"+{format_duration(seconds)}" for seconds in (assumed.ranks, assumed.pods)),
            f"x{assumed.checkpoint_factor:g}",
            *(f"{share:.1%} ({format_duration(interval)})" for share, interval in results),
        )
    at_default, _ = best(histories, ways[0]["Drawbar"], [DEFAULT_INTERVAL])
    Console(width=130, highlight=False).print(
        f"Simulated goodput at each way's best checkpoint interval, mean of {SEEDS} runs of 54 days",
        table,
        f"Drawbar in the first row, at its default of {format_duration(DEFAULT_INTERVAL)}: {at_default:.1%}",
        sep="\n",
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, what in [("ranks", "every start of the ranks"), ("pods", "the start of a new pod")]:
        parser.add_argument(f"--{name}", type=parse_duration, help=f"your own time for {what}, such as 3m")
    options = parser.parse_args()
    measured = goodput_costs.read()
    for benchmark, keys in goodput_costs.KEYS.items():
        if missing := [key for key in keys if key not in measured]:
            sys.exit(f"{goodput_costs.FILE} lacks {', '.join(missing)}: run benchmarks.{benchmark} --record")
    own = (options.ranks, options.pods) != (None, None)
    report(measured, [Assumed(options.ranks or 0, options.pods or 0)] if own else SCENARIOS)
    return 0


if __name__ == "__main__":
    sys.exit(main())
