import random
from collections import Counter
from dataclasses import replace
from itertools import combinations, count

import pytest

from drawbar_operator.placement import Grant, Preempted, Wait
from tests.placement import oracle
from tests.placement.builders import (
    GPU,
    carry_out,
    decide,
    foreign,
    holding,
    pods_of,
    queued,
    racks,
    request,
    running,
)


def urgent(wanted, **fields):
    return queued("urgent", wanted, priority=10, **fields)


def taken(decisions):
    return {pod for each in decisions.values() if isinstance(each, Preempted) for pod in each.pods}


def test_stops_a_lower_job_and_keeps_the_room_for_the_newcomer():
    jobs = (
        running("low", request(2), ["a0", "a1"]),
        urgent(request(3)),
        queued("other", request(), priority=5),
    )
    decisions = decide(racks(a=3), *jobs)
    assert decisions["low"] == Preempted("default/urgent", frozenset({"low-0", "low-1"}))
    assert decisions["urgent"] == Wait(
        "Preempting", "needs 3 workers of 8 GPUs; waiting for default/low to make room", soon=True
    )
    assert decisions["other"].reason == "QueuedBehind"


@pytest.mark.parametrize(
    "newcomer",
    [
        urgent(request(3, within="rack")),
        urgent(request(2), may_preempt=False),
        queued("urgent", request(2)),
        urgent(request(4)),
    ],
    ids=[
        "no rack is large enough",
        "its policy is Never",
        "equal priority",
        "another workload is in the way",
    ],
)
def test_nothing_is_preempted(newcomer):
    low = running("low", request(3), ["a0", "a1", "b0"])
    decisions = decide(racks(a=2, b=2), low, newcomer, others=[foreign("b1")])
    assert not taken(decisions) and not decisions["urgent"].soon


def test_takes_the_lowest_priority_that_is_enough_and_then_the_fewest_gpus():
    jobs = [
        running("middle", request(), ["a0"], priority=5),
        running("large", request(3), ["a1", "a2", "a3"]),
        running("small", request(2), ["a4", "a5"]),
    ]
    assert taken(decide(racks(a=6), *jobs, urgent(request()))) == {"small-0", "small-1"}


def test_chooses_victims_by_topology_and_not_by_size_alone():
    #  a: small, protected      b: small, protected      c: pair, pair
    jobs = [
        *(running(f"small-{rack}", request(), [f"{rack}0"]) for rack in "ab"),
        running("protected", request(2), ["a1", "b1"], priority=10),
        running("pair", request(2), ["c0", "c1"]),
    ]
    assert taken(decide(racks(a=2, b=2, c=2), *jobs, urgent(request(2, within="rack")))) == {
        "pair-0",
        "pair-1",
    }


def test_an_elastic_victim_gives_up_just_the_workers_in_the_way():
    low = running("low", request(4, workers={"min": 2}), ["a0", "b0", "b1", "c0"])
    assert taken(decide(racks(a=1, b=2, c=1), low, urgent(request(2, within="rack")))) == {"low-1", "low-2"}


def test_an_elastic_victim_shrinks_by_whole_groups_and_stops_below_its_minimum():
    wanted = request(4, workers={"min": 2}, groups={"size": 2, "within": "rack"})
    low = running("low", wanted, ["a0", "a1", "b0", "b1"])
    assert taken(decide(racks(a=2, b=2), low, urgent(request()))) == {"low-2", "low-3"}
    assert len(taken(decide(racks(a=2, b=2), low, urgent(request(3))))) == 4


def test_spares_go_before_workers():
    low = running("low", request(2, workers={"min": 1, "spares": 1}), ["a0", "a1"], spares=["a2"])
    assert taken(decide(racks(a=3), low, urgent(request()))) == {"low-spare0"}
    assert taken(decide(racks(a=3), low, urgent(request(2)))) == {"low-spare0", "low-1"}


def test_no_more_victims_are_chosen_while_the_first_are_leaving():
    first = running("first", request(), ["a0"], leaving=frozenset({"first-0"}))
    decisions = decide(racks(a=2), first, running("second", request(), ["a1"]), urgent(request()))
    assert list(decisions) == ["urgent"] and decisions["urgent"].soon


def test_a_job_that_lost_a_worker_preempts_only_for_the_replacement():
    hurt = holding("hurt", request(2, within="rack"), ["b0", None], priority=10)
    lows = [running(f"low-{name}", request(), [name]) for name in ("a0", "a1", "b1")]
    decisions = decide(racks(a=2, b=2), hurt, *lows)
    assert taken(decisions) == {"low-b1-0"} and decisions["hurt"].soon


def test_among_many_small_jobs_it_clears_whole_nodes():
    nodes = racks(a=4)
    lows = [running(f"low{n}", request(1, 2), [f"a{n % 4}"], created=n) for n in range(16)]
    assert len(taken(decide(nodes, *lows, urgent(request(2))))) == 8


def random_job(rng, name, elastic):
    size, gpus = rng.choice([1, 2, 2, 3, 4]), rng.choice([1, 2, 4])
    placement = oracle.random_placement(rng, size) | {"nvlink": "Preferred", "gds": "Ignored"}
    workers = {"min": rng.randint(1, size), "spares": rng.choice([0, 0, 1])} if elastic else {}
    wanted = request(size, gpus, workers=workers, **placement)
    return queued(name, wanted, priority=rng.randrange(3), created=rng.random(), may_grow=True), placement


def busy_cluster(rng, jobs, elastic):
    nodes, serials = oracle.random_nodes(rng, rng.randint(2, 6)), count()
    drawn = [random_job(rng, f"job{number}", elastic) for number in range(jobs)]
    decisions = decide(nodes, *(job for job, _ in drawn))
    started = [
        carry_out(job, decisions[job.key], serials)
        for job, _ in drawn
        if isinstance(decisions[job.key], Grant)
    ]
    return nodes, started, {job.key: placement for job, placement in drawn}


def fits(nodes, newcomer, pods):
    return isinstance(decide(nodes, newcomer, others=pods)[newcomer.key], Grant)


def test_nothing_is_preempted_unless_the_newcomer_then_fits_and_victims_are_left_legal():
    stopped = shrunk = refused = 0
    for seed in range(500):
        rng = random.Random(seed)
        nodes, jobs, placements = busy_cluster(rng, rng.randint(3, 14), elastic=True)
        by_name = {one.name: one for one in nodes}
        newcomer = replace(random_job(rng, "new", elastic=seed % 2)[0], priority=2)
        pods = [pod for job in jobs for pod in pods_of(job)]
        used = Counter()
        for pod in pods:
            used[pod.node] += pod.resources[GPU]
        assert all(gpus <= by_name[name].allocatable[GPU] for name, gpus in used.items()), seed

        decisions = decide(nodes, newcomer, *jobs)

        gone = taken(decisions)
        if not gone:
            protected = [pod for job in jobs if job.priority >= 2 for pod in pods_of(replace(job, spares=()))]
            assert isinstance(decisions["new"], Grant) or not fits(nodes, newcomer, protected), seed
            refused += isinstance(decisions["new"], Wait)
            continue
        assert decisions["new"].soon and not fits(nodes, newcomer, pods), seed
        assert fits(nodes, newcomer, [pod for pod in pods if pod.name not in gone]), seed
        for job in jobs:
            left = [by_name[slot.node] for slot in job.workers.values() if slot.pod not in gone]
            if len(left) < len(job.workers):
                assert job.priority < newcomer.priority, seed
                assert not left or len(left) in job.request.sizes, seed
                assert not left or oracle.is_legal(left, job.request.worker.gpus, placements[job.key]), seed
                assert left or all(slot.pod in gone for slot in job.spares), seed
                stopped, shrunk = stopped + (not left), shrunk + bool(left)
        promised = [
            replace(job, leaving=frozenset(gone & {pod.name for pod in pods_of(job)})) for job in jobs
        ]
        again = decide(nodes, newcomer, *promised)
        assert not taken(again) and again["new"].soon, seed
    assert min(stopped, shrunk, refused) > 20, (stopped, shrunk, refused)


def test_among_a_few_jobs_the_victims_are_the_cheapest_set_there_is():
    def cost(victims):
        gpus = sum(pod.resources[GPU] for job in victims for pod in pods_of(job))
        return max(job.priority for job in victims), gpus

    compared = 0
    for seed in range(400):
        rng = random.Random(seed)
        nodes, jobs, _ = busy_cluster(rng, 6, elastic=False)
        newcomer = replace(random_job(rng, "new", elastic=False)[0], priority=3)
        decisions = decide(nodes, newcomer, *jobs)
        if victims := [job for job in jobs if isinstance(decisions.get(job.key), Preempted)]:
            enough = [
                chosen
                for size in range(1, len(jobs) + 1)
                for chosen in combinations(jobs, size)
                if fits(nodes, newcomer, [pod for job in jobs if job not in chosen for pod in pods_of(job)])
            ]
            assert cost(victims) == min(map(cost, enough)), seed
            compared += 1
    assert compared > 50
