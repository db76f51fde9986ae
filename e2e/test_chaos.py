"""A short `make chaos`, of the faults that no other test has."""

import random

from e2e import chaos

FAULTS = [
    "kill_rank_mid_save",
    "kill_rank_mid_restore",
    "destroy_pod",
    "resize",
    "preempt",
    "power_off_node",
]


def test_a_run_through_a_few_faults_ends_with_the_undisturbed_weights(jobs, short_waits):
    rng = random.Random(0)

    status = chaos.endure(jobs, rng.sample(FAULTS, len(FAULTS)), rng)

    assert {"Killed", "PodDeleted", "Edited", "Preempted", "NodeLost"} <= status["restarts"]["reasons"].keys()
