"""Replacements, resizing and spares."""

from drawbar_operator.placement import Grant, Preempted, Slot
from tests.placement.builders import (
    NOW,
    decide,
    foreign,
    holding,
    outcome,
    queued,
    racks,
    request,
    running,
    where,
)

PAIRS = {"size": 2, "within": "rack"}


def elastic(count, least, **details):
    return request(count, workers={"min": least} | details.pop("workers", {}), **details)


def pods(grant):
    return [slot.pod for slot in grant.workers]


def test_a_replacement_lands_beside_the_survivors_and_takes_the_lost_index():
    grant = decide(racks(a=1, b=4), holding("job", request(3), ["b0", None, "b2"]))["job"]
    assert grant == Grant((Slot("b0", "job-0"), Slot("b1"), Slot("b2", "job-2")))


def test_a_replacement_never_leaves_the_required_domain():
    wait = decide(racks(a=2, b=1), holding("job", request(2, within="rack"), ["b0", None]))["job"]
    assert (wait.reason, wait.soon) == ("NoRoom", False)


def test_a_group_that_cannot_be_mended_moves_as_a_whole():
    job = holding("job", request(4, groups=PAIRS), ["a0", None, "b0", "b1"])
    grant = decide(racks(a=1, b=2, c=2), job)["job"]
    assert (where(grant), pods(grant)) == (["c0", "c1", "b0", "b1"], [None, None, "job-2", "job-3"])


def test_two_broken_groups_of_one_rack_make_one_whole_group():
    job = holding("job", elastic(4, 2, groups=PAIRS), ["a0", None, None, "a1"])
    assert pods(decide(racks(a=2), job)["job"]) == ["job-0", "job-3"]


def test_starts_at_the_largest_allowed_size_that_fits():
    assert len(outcome(racks(a=7), elastic(8, 3, workers={"multipleOf": 2}))) == 6
    assert "needs at least 4 workers" in outcome(racks(a=3), elastic(8, 3, workers={"multipleOf": 2})).message


def test_closes_a_hole_in_order_when_there_is_no_replacement():
    job = holding("job", elastic(4, 2), ["a0", None, "a1", "a2"])
    assert pods(decide(racks(a=3), job)["job"]) == ["job-0", "job-2", "job-3"]


def test_waits_rather_than_shrinks_when_the_full_size_will_fit_soon():
    leaving = [foreign("a2", gone_by=NOW + 5)]
    for on in (["a0", None, "a1"], ["a0", "a1", None]):
        assert decide(racks(a=3), holding("job", elastic(3, 2), on, may_grow=True), others=leaving)[
            "job"
        ].soon


def test_does_not_wait_for_a_pod_that_leaves_a_node_it_cannot_use():
    job = holding("job", elastic(3, 2, avoid=["a2"]), ["a0", None, "a1"])
    assert where(decide(racks(a=3), job, others=[foreign("a2", gone_by=NOW + 5)])["job"]) == ["a0", "a1"]


def test_a_lower_count_keeps_the_first_workers_but_only_once_the_attempt_is_over():
    on = ["a0", "a1", "a2"]
    assert pods(decide(racks(a=3), holding("job", request(2), on))["job"]) == ["job-0", "job-1"]
    assert decide(racks(a=3), running("job", request(2), on)) == {}


def test_a_running_job_grows_only_when_it_may_and_moves_nobody():
    assert decide(racks(a=4), running("job", elastic(4, 2), ["a2", "a0"])) == {}
    grant = decide(racks(a=3), running("job", elastic(4, 2), ["a2", "a0"], may_grow=True))["job"]
    assert grant == Grant((Slot("a2", "job-0"), Slot("a0", "job-1"), Slot("a1")))


def test_growth_and_spares_get_no_room_that_a_waiting_job_could_use():
    wanted = elastic(2, 1, workers={"spares": 1})
    jobs = running("job", wanted, ["a0"], may_grow=True, priority=9), queued("waiting", request(3))
    assert list(decide(racks(a=3), *jobs)) == ["waiting"]


def test_a_spare_sits_near_the_workers_but_not_on_their_node():
    grant = decide(racks(a=1, b=2), running("job", request(1, 4, workers={"spares": 1}), ["b0"]))["job"]
    assert grant.spares == (Slot("b1"),)


def test_spares_are_best_effort_and_stay_within_the_required_domain():
    grant = decide(racks(a=3, b=1), queued("job", request(2, workers={"spares": 2}, within="rack")))["job"]
    assert (where(grant), grant.spares) == (["a0", "a1"], (Slot("a2"),))


def test_spares_are_spread_over_the_domains_of_the_groups():
    job = running("job", request(4, workers={"spares": 2}, groups=PAIRS), ["a0", "a1", "b0", "b1"])
    assert decide(racks(a=4, b=3, c=4), job)["job"].spares == (Slot("a2"), Slot("b2"))


def test_a_spare_takes_the_lost_index_and_a_new_one_is_made_behind_it():
    job = holding("job", request(2, workers={"spares": 1}), [None, "a1"], spares=["a2"])
    grant = decide(racks(a=3), job)["job"]
    assert grant == Grant((Slot("a2", "job-spare0"), Slot("a1", "job-1")), (Slot("a0"),))


def test_a_spare_of_another_domain_does_not_stand_in_for_a_groups_worker():
    wanted = request(4, workers={"spares": 1}, groups=PAIRS)
    grant = decide(racks(a=2, b=3), holding("job", wanted, ["a0", None, "b0", "b1"], spares=["b2"]))["job"]
    assert (grant.workers[1], grant.spares) == (Slot("a1"), (Slot("b2", "job-spare0"),))


def test_a_spare_on_an_avoided_node_does_not_stand_in():
    job = holding("job", request(2, workers={"spares": 1}, avoid=["a2"]), [None, "a1"], spares=["a2"])
    assert decide(racks(a=3), job)["job"] == Grant((Slot("a0"), Slot("a1", "job-1")))


def test_spares_that_are_no_longer_asked_for_are_dropped():
    job = running("job", request(), ["a0"], spares=["a1"])
    assert decide(racks(a=2), job)["job"] == Grant((Slot("a0", "job-0"),))


def test_a_spare_gives_way_to_any_job_that_it_keeps_from_starting():
    owner = running("owner", request(workers={"spares": 2}), ["a0"], spares=["a1", "a2"], priority=9)
    decisions = decide(racks(a=3), owner, queued("new", request(), may_preempt=False))
    assert decisions["owner"] == Preempted("default/new", frozenset({"owner-spare1"}))
    assert decisions["new"].soon
