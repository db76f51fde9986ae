"""From a new job to running ranks, and every way in which pods fail to get there."""

import pytest

from drawbar_api import wire
from drawbar_operator.lifecycle import Create, Exit, Problem, Ungate
from tests.lifecycle.scene import Scene
from tests.tables import table

NO_IMAGE = {"waiting": Problem("ErrImagePull", "no such image")}
EVERYWHERE = ("n0", "n1", "n2", "n3")
LAUNCHES = {"with agents": "PerRank", "without agents": "PerPod"}


def ended(code, reason, **fields):
    return {"exit": Exit(code, reason, "why", **fields), "finished": True}


def test_gates_are_lifted_only_when_the_whole_gang_exists():
    scene = Scene(workers={"count": 3})

    assert [type(action) for action in scene.actions] == [Create] * 3 + [Ungate] * 3
    assert scene.state == ("Running", "Training")
    assert [event.reason for event in scene.events] == ["Placed", "Started"]


def test_every_agent_is_sent_to_worker_0_under_one_attempt_number():
    """kubeflow/trainer 2000: pods that restart on their own never meet again."""
    scene = Scene().change(0, gone=True)

    leader = scene.worker(0)
    assert [scene.told(index).attempt for index in (0, 1)] == [
        wire.Attempt(2, index, 2, leader.ip, leader.report.port) for index in (0, 1)
    ]


def test_no_rank_starts_while_one_worker_is_missing():
    """kueue 2796: half a gang started, and deadlocked."""
    scene = Scene(fates={"n1": NO_IMAGE})

    assert (scene.status.attempt, scene.told(0).attempt) == (0, None)
    assert scene.state == ("Starting", "ErrImagePull")
    assert scene.status.message == "worker 1 on n1: ErrImagePull: no such image"


def test_a_job_with_no_room_says_why_holds_nothing_and_starts_when_room_appears():
    scene = Scene(nodes=1)
    assert (scene.state, scene.pods) == (("Queued", "Unplaceable"), {})
    assert "2 workers" in scene.status.message
    assert scene.status.condition("Placed").status == "False"
    assert len(scene.wait(60).noted("Unplaceable")) == 1

    scene.add_nodes(1)
    assert scene.settle().state == ("Running", "Training")


def test_survivors_give_their_gpus_back_when_the_gang_cannot_be_completed():
    scene = Scene(nodes=2).node("n1", cordoned=True).change(1, gone=True)

    assert (scene.status.phase, scene.live(), scene.status.placement) == ("Queued", [], None)


@table(
    "fatal, phase",
    {
        "one that may pass keeps the job queued": (False, "Queued"),
        "one that cannot fails it": (True, "Failed"),
    },
)
def test_an_obstacle_to_creating_pods_is_in_status(fatal, phase):
    scene = Scene(blocker=Problem("Obstacle", "in the way", fatal))

    assert (scene.state, scene.status.message, scene.pods) == ((phase, "Obstacle"), "in the way", {})


@table("launch", LAUNCHES)
@table(
    "fate, reason",
    {
        # pytorch/ci-infra 1058
        "a dead GPU on a Ready node": (ended(None, "UnexpectedAdmissionError", rejected=True), "PodRejected"),
        "another pod took the room": (ended(None, "OutOfcpu", rejected=True), "Unschedulable"),
        # kueue 14917
        "a taint that placement has not seen": (
            {"bound": False, "waiting": Problem("Unschedulable", "untolerated taint")},
            "Unschedulable",
        ),
    },
)
def test_a_node_that_turns_a_pod_away_is_tried_once_and_spends_no_budget(fate, reason, launch):
    scene = Scene(fates={"n1": fate}, launch=launch).wait(6)

    assert scene.state == ("Running", "Training")
    assert [pod.node for pod in scene.pods.values()].count("n1") == 1
    assert (scene.avoided, scene.status.restarts.failures) == ({"n1": reason}, 0)
    assert not scene.wait(601).avoided


@table("launch", LAUNCHES)
def test_a_job_none_of_whose_pods_start_fails_at_the_start_timeout_and_blames_no_node(launch):
    scene = Scene(fates=dict.fromkeys(EVERYWHERE, NO_IMAGE), launch=launch, recovery={"startTimeout": "5m"})
    assert scene.wait(300).state == ("Starting", "ErrImagePull")

    assert scene.wait(1).state == ("Failed", "StartTimeout")
    assert "not ready within 5m" in scene.status.message and "no such image" in scene.status.message
    assert (scene.live(), scene.avoided) == ([], {})


@table("launch", LAUNCHES)
def test_one_pod_that_does_not_start_in_time_is_placed_elsewhere(launch):
    scene = Scene(fates={"n1": NO_IMAGE}, launch=launch).wait(1801)

    assert (scene.status.phase, scene.last.reason, scene.last.worker) == ("Running", "StartTimeout", 1)
    assert scene.avoided == {"n1": "StartTimeout"}


def never_heard(since=1_000_000):
    return {"started": True, "seen_started_at": since}


@pytest.mark.parametrize(("timeout", "patience"), [("30m", 180), ("2h", 720), ("5m", 120)])
def test_a_pod_that_cannot_reach_the_operator_while_its_peer_does_is_soon_placed_elsewhere(timeout, patience):
    scene = Scene(fates={"n1": never_heard()}, recovery={"startTimeout": timeout})
    assert scene.wait(patience).state == ("Starting", "StartingPods")

    assert scene.wait(1).state == ("Running", "Training")
    assert (scene.avoided, scene.restarts) == ({"n1": "Unreachable"}, (0, 0))
    assert "has not reached the operator" in scene.noted("Unreachable")[0]


def test_the_time_that_an_image_took_to_pull_does_not_make_its_pod_unreachable():
    scene = Scene(fates={"n1": {}}).wait(600)
    scene.fates = {"n1": never_heard(scene.now)}

    assert not scene.wait(180).avoided
    assert scene.wait(1).avoided == {"n1": "Unreachable"}


def test_no_node_is_blamed_for_the_time_in_which_no_agent_could_reach_the_operator():
    scene = Scene(fates=dict.fromkeys(EVERYWHERE, never_heard()))
    assert not scene.wait(900).avoided
    scene.fates = {}

    assert not scene.change(0, report=wire.Report(port=1)).wait(180).avoided
    assert scene.wait(1).avoided == {"n1": "Unreachable"}


def test_the_operators_absence_does_not_count_towards_the_start_timeout():
    scene = Scene(fates={"n0": {}, "n1": {}})
    scene.change(0, gated=True)
    scene.fates = {}

    scene.restart_operator(after=3600).reconnect()

    assert (scene.state, scene.last) == (("Running", "Training"), None)


def test_pods_that_all_crash_at_birth_count_as_one_failure_each_time():
    crash = ended(1, "Error") | {"started": True}
    scene = Scene(fates=dict.fromkeys(EVERYWHERE, crash), recovery={"maxConsecutiveFailures": 2})
    assert (scene.state, scene.restarts) == (("Recovering", "BackOff"), (2, 0))

    assert scene.wait(1).state == ("Failed", "TooManyFailures")
    assert (len(scene.pods), scene.last.log_tail, scene.avoided) == (6, "why", {})


def test_a_job_is_starting_until_its_ranks_have_restored_and_says_what_they_do():
    train = {"model": {"pretrained": "gpt2"}, "data": {"sample": True}, "steps": 10}
    scene = Scene(train=train, uses_run=False).say(1, activity="tokenizing the data")
    assert (scene.status.phase, scene.status.message) == ("Starting", "attempt 1: tokenizing the data")

    assert scene.say(resumed=wire.Resumed(0)).state == ("Running", "Training")
