"""Who goes first, and what a waiting job keeps others out of."""

import random
from itertools import count

import pytest

from drawbar_operator.placement import Grant, Wait, queue, schedule
from tests.placement.builders import (
    NOW,
    carry_out,
    decide,
    foreign,
    holding,
    node,
    outcome,
    queued,
    racks,
    request,
    running,
    where,
)


def test_priority_goes_first_and_then_age():
    jobs = [
        queued("young", request(), created=3),
        queued("old", request(), created=1),
        queued("urgent", request(), created=9, priority=1),
    ]
    decisions = decide(racks(a=2), *jobs)
    assert where(decisions["urgent"]) + where(decisions["old"]) == ["a0", "a1"]
    assert decisions["young"].reason == "NoRoom"


def test_a_small_job_fills_a_gap_that_the_large_one_cannot_use():
    decisions = decide(
        racks(a=3, b=1),
        running("busy", request(), ["a0"]),
        queued("large", request(3, within="rack"), created=1),
        queued("small", request(), created=2),
        queued("late", request(), created=3),
    )
    assert decisions["large"] == Wait(
        "NoRoom",
        "needs 3 workers of 8 GPUs in one rack; the best has room for 2; "
        "1 node with too little free nvidia.com/gpu",
    )
    assert where(decisions["small"]) == ["b0"]
    assert decisions["late"] == Wait(
        "QueuedBehind", "needs 1 worker of 8 GPUs; the free room is kept for default/large"
    )


def test_a_waiting_job_reserves_the_rack_that_is_nearest_to_free():
    decisions = decide(
        racks(a=3, b=3),
        running("busy", request(3), ["a0", "a1", "b0"]),
        queued("large", request(3, within="rack"), created=1),
        queued("small", request(), created=2),
    )
    assert where(decisions["small"]) == ["a2"]


def test_a_job_without_gpus_runs_beside_a_reservation_of_gpus():
    jobs = running("busy", request(1, 4), ["a0"]), queued("large", request()), queued("z", request(1, 0))
    assert where(decide(racks(a=1), *jobs)["z"]) == ["a0"]


@pytest.mark.parametrize(
    ("size", "others"),
    [(3, []), (2, [foreign("a0")]), (2, [foreign("a0", gone_by=NOW - 1)])],
    ids=["too large", "another workload is in the way", "a pod is stuck terminating"],
)
def test_a_job_that_can_never_fit_blocks_nobody(size, others):
    jobs = queued("huge", request(size), priority=9), queued("small", request())
    decisions = decide(racks(a=2), *jobs, others=others)
    assert (decisions["huge"].reason, decisions["huge"].soon) == ("Unplaceable", False)
    assert isinstance(decisions["small"], Grant)


def test_terminating_pods_still_hold_their_gpus_and_the_room_is_kept_for_the_first_in_line():
    jobs = queued("first", request(2), created=1), queued("second", request(), created=2)
    decisions = decide(racks(a=2), *jobs, others=[foreign("a0", gone_by=NOW + 30)])
    assert decisions["first"].soon
    assert (decisions["second"].reason, decisions["second"].soon) == ("QueuedBehind", False)


def test_a_job_that_lost_a_worker_does_not_queue_again_behind_an_older_one():
    jobs = queued("older", request(3), created=1), holding("hurt", request(2), [None, "a1"], created=2)
    assert where(decide(racks(a=3), *jobs)["hurt"]) == ["a0", "a1"]


def test_the_message_counts_each_cause():
    nodes = [
        *(node(f"ok{n}", rack="a", gds=True) for n in range(3)),
        *(node(f"plain{n}", rack="a") for n in range(5)),
        node("drained", rack="a", gds=True, spec={"unschedulable": True}),
    ]
    assert outcome(nodes, request(4, within="rack", gds="Required")).message == (
        "needs 4 workers of 8 GPUs in one rack; the best has room for 3; 5 nodes without GDS; 1 node cordoned"
    )
    assert outcome([], request()).message == "needs 1 worker of 8 GPUs; there are no nodes"


def test_settled_jobs_cost_no_look_at_the_cluster():
    def untouched():
        raise AssertionError("the cluster was read")
        yield

    jobs = [running("a", request(), ["n"], may_grow=True), holding("b", request(), ["m"])]
    assert schedule(jobs, untouched(), untouched(), NOW) == {}


def test_a_burst_of_jobs_takes_several_passes_and_only_recoveries_overtake_it(monkeypatch):
    nodes, serials = racks(a=7), count()
    monkeypatch.setattr(queue, "_MOST_LOOKS", 2 * len(nodes))
    jobs = {f"new{n}": queued(f"new{n}", request(), created=n, priority=1) for n in range(4)}
    jobs["hurt"] = holding("hurt", request(2), [None, "a0"])
    jobs["elastic"] = running("elastic", request(2, workers={"min": 1}), ["a1"], may_grow=True)

    first = decide(nodes, *jobs.values())
    assert list(first) == ["new0", "new1", "hurt"]
    jobs |= {key: carry_out(jobs[key], grant, serials) for key, grant in first.items()}
    second = decide(nodes, *jobs.values())
    assert {key: type(each) for key, each in second.items()} == {"new2": Grant, "new3": Grant}


@pytest.mark.parametrize("seed", range(8))
def test_an_endless_stream_of_small_jobs_never_starves_a_large_one(seed):
    rng, serials = random.Random(seed), count()
    nodes, longest, arrival = racks(a=3, b=3, c=1), 6, 5
    small = [request(1, 1), request(1, 4), request(2, 2), request(1, 8)]
    large = request(4, groups={"size": 2, "within": "rack"}) if seed % 2 else request(3, within="rack")
    jobs, ends, overtook = {}, {}, 0
    for tick in range(arrival + 4 * longest):
        jobs = {key: job for key, job in jobs.items() if ends.get(key, tick + 1) > tick}
        if tick == arrival:
            # Nothing older is waiting, so the large job is at the head from here on.
            jobs = {key: job for key, job in jobs.items() if job.running}
            jobs["large"] = queued("large", large, created=tick)
        for _ in range(4):
            key = f"small{next(serials)}"
            jobs[key] = queued(key, rng.choice(small), created=tick + 0.5)
        decisions = decide(nodes, *jobs.values())
        if isinstance(decisions.get("large"), Grant):
            break
        for key, decision in decisions.items():
            if isinstance(decision, Grant):
                jobs[key] = carry_out(jobs[key], decision, serials)
                ends[key] = tick + rng.randint(1, longest)
                overtook += tick >= arrival
    assert tick <= arrival + longest
    assert overtook, "no small job filled a gap"
