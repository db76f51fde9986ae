"""An agent tells of its SIGTERM before Kubernetes tells why it was sent."""

from drawbar_operator.lifecycle import Exit, Problem
from tests.lifecycle.scene import DISRUPTION, OWN, VICTIM, Scene, failure
from tests.tables import table

DRAINED = {"deleting": True, "disruption": Problem("Evicted", "drain")}


def signalled():
    return Scene().steps(7).say(1, terminating=True)


@table(
    "word, reason, says, restarts",
    {
        "a drain": (DRAINED, "Evicted", "drain", DISRUPTION),
        "the scheduler": (
            {"deleting": True, "disruption": Problem("Preempted", "for another pod")},
            "Preempted",
            "for another pod",
            DISRUPTION,
        ),
        "a deletion": ({"deleting": True}, "PodDeleted", "was deleted", DISRUPTION),
        "a node under pressure": (
            {
                "disruption": Problem("Evicted", "low on memory"),
                "exit": Exit(None, "Evicted"),
                "finished": True,
            },
            "Evicted",
            "low on memory",
            DISRUPTION,
        ),
        "the pod's own limit": (
            {"exit": Exit(None, "Evicted", "over its limit"), "finished": True},
            "Evicted",
            "over its limit",
            OWN,
        ),
        "kill in the container": (
            {"exit": Exit(143, "Error"), "finished": True},
            "Terminated",
            "was sent SIGTERM",
            DISRUPTION,
        ),
    },
)
@table(
    "ranks_end",
    {
        "at the barrier": lambda scene: scene.barrier(),
        "with a peer failing": lambda scene: scene.fail({0: VICTIM}),
    },
)
def test_a_word_that_comes_after_the_ranks_have_ended_names_the_cause(
    word, reason, says, restarts, ranks_end
):
    scene = ranks_end(signalled()).wait(9)
    assert (scene.state, scene.last) == (("Running", "Stopping"), None)

    scene.change(1, **word)

    assert (scene.status.restarts.reasons, scene.restarts) == ({reason: 1}, restarts)
    assert (scene.last.worker, scene.last.node, scene.status.attempt) == (1, "n1", 2)
    assert says in scene.last.message


def test_a_word_that_comes_before_the_barrier_costs_no_wait():
    scene = signalled()
    assert scene.told(0).barrier.stop

    assert "drain" in scene.change(1, **DRAINED).status.condition("Running").message

    assert (scene.barrier().last.reason, scene.status.attempt) == ("Evicted", 2)


def test_with_no_word_the_job_goes_on_after_ten_seconds_and_claims_no_deletion():
    scene = signalled().barrier().wait(10)

    assert (scene.last.reason, scene.last.message) == ("Terminated", "worker 1 on n1 was sent SIGTERM")
    assert (scene.last.lost_steps, scene.restarts, scene.status.attempt) == (0, DISRUPTION, 2)


def test_a_peer_that_is_first_to_tell_of_the_stop_is_not_named():
    scene = Scene().steps(7).say(0, state="Stopped").say(1, state="Stopped", terminating=True)

    assert (scene.change(1, **DRAINED).last.reason, scene.last.worker) == ("Evicted", 1)


def test_one_explained_signal_is_enough():
    scene = Scene().steps(7).say(terminating=True).barrier().change(1, **DRAINED)

    assert (scene.last.reason, scene.last.worker) == ("Evicted", 1)


def test_a_stop_that_had_its_reason_keeps_it():
    scene = Scene().steps(7).edit(command=["other"]).say(1, terminating=True).change(1, **DRAINED)

    assert scene.barrier().last.reason == "Edited"


def test_an_eviction_is_named_though_the_agents_report_of_the_signal_was_lost():
    scene = Scene().steps(7).say(0, state="Stopped").exit(1, None, "Evicted", message="over its limit")

    assert (scene.last.reason, scene.last.worker, scene.restarts) == ("Evicted", 1, OWN)


def test_peers_are_still_asked_for_their_stacks_when_a_signalled_worker_hangs():
    scene = signalled()
    scene.unkillable.add(scene.worker(0).name)

    assert scene.fail({1: failure("Hang")}).told(0).hung
