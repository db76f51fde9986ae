"""When a node is given up for dead, and when it is blamed."""

from drawbar_operator.lifecycle import Create
from tests.lifecycle.scene import Scene, failure
from tests.tables import table

PATIENT = {"maxConsecutiveFailures": 10}


def silenced(*nodes, seconds_a_step=1, **spec):
    scene = Scene(**spec)
    if scene.uses_run and scene.job.spec.launch == "PerRank":
        scene.steps(seconds=seconds_a_step)
    scene.mute = set(nodes)
    return scene


def not_ready(scene):
    return scene.node("n1", ready=False)


@table(
    "story, dead",
    {
        "silent for 15 s while its peer is stuck": (lambda: silenced("n1").wait(16), True),
        "not yet for 15 s": (lambda: silenced("n1").wait(15), False),
        "its peer has failed": (lambda: silenced("n1").fail({0: failure(secondary=True)}).wait(16), True),
        "its peer still makes steps": (lambda: silenced("n1").steps(600), False),
        "its peer still makes steps, though Kubernetes has lost the node": (
            lambda: not_ready(silenced("n1").steps(50)).steps(100),
            False,
        ),
        "its peer made steps for a while, and now is stuck": (lambda: silenced("n1").steps(50).wait(8), True),
        "its peer is in a long step": (lambda: silenced("n1", seconds_a_step=60).wait(170), False),
        "its peer is in a long step, and Kubernetes has lost the node": (
            lambda: not_ready(silenced("n1", seconds_a_step=60).wait(50)),
            True,
        ),
        "its peer reports no steps": (lambda: silenced("n1", uses_run=False).wait(600), False),
        "its peer reports no steps, and Kubernetes has lost the node": (
            lambda: not_ready(silenced("n1", uses_run=False).wait(50)),
            True,
        ),
        "everyone is silent, so the operator may be the one cut off": (
            lambda: silenced("n0", "n1").wait(600),
            False,
        ),
        "the operator was away": (lambda: silenced().restart_operator(600).reconnect(0).wait(15), False),
        "the operator is back for 15 s": (
            lambda: silenced().restart_operator(600).reconnect(0).wait(16),
            True,
        ),
        "it is heard, though Kubernetes has lost the node": (lambda: not_ready(silenced()).wait(600), False),
        "it has no agent, and Kubernetes has lost the node": (
            lambda: not_ready(silenced("n1", launch="PerPod")),
            True,
        ),
    },
)
def test_whether_a_worker_is_dead_when(story, dead):
    scene = story()

    if dead:
        assert (scene.last.reason, scene.last.node, scene.restarts) == ("NodeLost", "n1", (0, 1))
        assert scene.avoided == {"n1": "NodeLost"}
    else:
        assert (scene.status.attempt, scene.last) == (1, None)


def test_a_pod_stuck_terminating_blocks_nothing():
    """jobset 576."""
    scene = silenced("n1")
    survivor, lost = scene.names()

    scene.wait(16)

    assert scene.pods[lost].deleting and not scene.pods[lost].gone
    assert (scene.state, scene.status.attempt) == (("Running", "Training"), 2)
    assert (scene.worker(0).name, scene.worker(1).node) == (survivor, "n2")


def test_a_fault_in_a_nodes_gpus_does_not_move_a_job_that_uses_none():
    scene = Scene(workers={"gpusPerWorker": 0}).node("n0", fault="GpuXid")
    assert scene.told(0).barrier is None

    scene.change(0, gone=True)
    assert (scene.status.attempt, sum(isinstance(action, Create) for action in scene.actions)) == (2, 3)


def test_a_node_is_blamed_once_the_job_is_well_without_it():
    scene = Scene(recovery=PATIENT).crash(1, times=2)
    assert scene.worker(1).node == "n1"

    assert (scene.crash(1).worker(1).node, scene.avoided) == ("n2", {})

    assert scene.steps(save=True).avoided == {"n1": "RepeatedFailures"}
    assert scene.noted("AvoidingNode") == ["Avoiding n1 for 1h: RepeatedFailures"]
    assert scene.change(1, gone=True).worker(1).node != "n1"
    assert not scene.wait(3600).avoided


@table(
    "nodes, story, moves",
    {
        "a bug in rank 0 follows it to the next node": (4, lambda scene: scene.crash(0, times=8), 1),
        "the failures begin on different nodes": (4, lambda scene: scene.crash(0, 2).crash(1).crash(0, 2), 0),
        "there is no other node to try": (2, lambda scene: scene.crash(0, times=8), 0),
        "an edit is what mends it": (
            4,
            lambda scene: scene.crash(0, 3).edit(command=["mended"]).barrier(),
            1,
        ),
    },
)
def test_no_node_is_blamed_when(nodes, story, moves):
    scene = story(Scene(nodes, recovery=PATIENT)).steps(save=True)

    assert (scene.status.phase, scene.noted("AvoidingNode"), len(scene.pods)) == ("Running", [], 2 + moves)
