"""The goodput simulation, on small cases and against the closed form for blocking saves."""

import math

import pytest

from benchmarks import goodput_costs
from benchmarks.goodput import (
    COUNTS,
    GIB_PER_WORKER,
    INTERVALS,
    PERIOD,
    Assumed,
    Costs,
    best,
    costs_of_each_way,
)
from benchmarks.goodput_model import PLANNED, Interruption, Saves, Stretch, interruptions, kept, stretches

ROUND_FIGURES = {
    "recreate_all_pods": 10,
    "killed_rank": 1,
    "lost_pod": 5,
    "lost_pod_with_spare": 2,
    "node_powered_off": 25,
    "checkpoint_gib": GIB_PER_WORKER,
    "drawbar_save": 2,
    "drawbar_load": 1,
    "drawbar_lost": 1,
    "dcp_save": 4,
    "dcp_load": 3,
    "dcp_lost": 7,
}


def test_the_interruptions_are_the_papers():
    history = interruptions(COUNTS, PERIOD, seed=0)
    assert (sum(each.kind != PLANNED for each in history), len(history)) == (419, 419 + 47)
    assert history == interruptions(COUNTS, PERIOD, seed=0) != interruptions(COUNTS, PERIOD, seed=1)


def test_an_interruption_during_a_recovery_can_only_prolong_it():
    history = [Interruption(100, "slow"), Interruption(110, PLANNED), Interruption(200, PLANNED)]
    assert stretches(history, {"slow": 50, PLANNED: 5}, 300) == [(100, False), (50, True), (95, True)]


@pytest.mark.parametrize(
    ("seconds", "planned", "expected"),
    [(109, False, 0), (110, False, 100), (250, False, 208), (250, True, 246), (101, True, 100)],
    ids=["before the commit", "at it", "after two", "a planned stop", "one during a save"],
)
def test_only_committed_training_is_kept(seconds, planned, expected):
    assert kept(Stretch(seconds, planned), Saves(seconds=10, lost=2), interval=100) == expected


def test_with_blocking_saves_it_agrees_with_dalys_formula():
    save, restart, between = 60, 300, PERIOD / 419

    def daly(interval):
        return interval / (between * math.exp(restart / between) * math.expm1((interval + save) / between))

    histories = [interruptions({"fault": 419}, PERIOD, seed) for seed in range(10)]
    share, interval = best(histories, Costs({"fault": restart}, Saves(save, save)))
    assert interval == max(INTERVALS, key=daly)
    assert share == pytest.approx(daly(interval), abs=0.002)


def test_the_baseline_notices_a_dead_node_as_fast_and_saves_at_a_planned_stop():
    assert ROUND_FIGURES.keys() == {key for keys in goodput_costs.KEYS.values() for key in keys}
    ways = costs_of_each_way(ROUND_FIGURES, Assumed(ranks=100, pods=1000))
    baseline, _, plain, spare = ways.values()
    assert baseline == ({"software": 1113, "gpu": 1113, "node": 1133, PLANNED: 1117}, Saves(4, 4))
    assert plain == ({"software": 102, "gpu": 1106, "node": 1126, PLANNED: 1108}, Saves(2, 1))
    assert spare.downtime == {"software": 102, "gpu": 103, "node": 123, PLANNED: 105}


def test_one_benchmark_keeps_anothers_figures(monkeypatch, tmp_path):
    monkeypatch.setattr(goodput_costs, "FILE", tmp_path / "measured.json")
    goodput_costs.record(killed_rank=9, dcp_save=2.004)
    goodput_costs.record(killed_rank=1)
    assert goodput_costs.read() == {"killed_rank": 1, "dcp_save": 2.0}
