"""Spares, changes of size, preemption and stragglers."""

from drawbar_operator.lifecycle import Exit
from drawbar_operator.lifecycle.stragglers import slowest
from tests.lifecycle.scene import Scene
from tests.tables import table

SLOW, EVEN = [0.4, 0.8, 0.4], [0.4, 0.41, 0.4]


def size(scene):
    return scene.told(0).attempt.workers


def test_a_spare_takes_a_lost_workers_index_and_a_new_one_is_made():
    scene = Scene(workers={"spares": 1})
    survivor, _, spare = scene.names()
    assert scene.told(None).program and not scene.told(None).attempt

    scene.change(1, gone=True)

    assert scene.names()[:2] == [survivor, spare]
    assert scene.told(1).attempt.worker == 1
    assert scene.worker(None).name != spare


def test_a_job_does_not_wait_for_its_spare():
    assert Scene(workers={"spares": 1}, fates={"n2": {}}).status.phase == "Running"
    assert Scene(nodes=2, workers={"spares": 1}).status.phase == "Running"


def silence_the_spare(scene):
    scene.mute.add(scene.worker(None).node)
    scene.steps(16)


@table(
    "happens",
    {
        "is deleted": lambda scene: scene.change(None, gone=True),
        "crashes": lambda scene: scene.change(None, exit=Exit(1, "Error"), finished=True),
        "is on a sick node": lambda scene: scene.node("n2", fault="GpuXid"),
        "goes silent": silence_the_spare,
        "is preempted": lambda scene: scene.preempt(None),
    },
)
def test_the_training_does_not_notice_when_a_spare(happens):
    scene = Scene(workers={"spares": 1})
    spare = scene.worker(None).name

    happens(scene)

    assert scene.worker(None).name != spare
    assert (scene.status.attempt, scene.told(0).barrier, scene.restarts) == (1, None, (0, 0))


def test_an_old_spare_gets_the_start_timeout_afresh_for_new_imports():
    scene = Scene(workers={"spares": 1}).steps(7200)
    pods, scene.slow_imports = scene.names(), True

    scene.edit(recovery={"preload": ["numpy"]}).steps(60)

    assert (scene.names(), scene.avoided) == (pods, {})


def test_an_old_spare_may_dial_again():
    scene = Scene(workers={"spares": 1}).steps(7200)
    pods = scene.names()
    scene.hung_up.add(pods[-1])

    assert (scene.steps().names(), scene.avoided) == (pods, {})


def test_the_number_of_spares_changes_without_a_restart():
    scene = Scene()

    assert len(scene.edit(workers={"spares": 2}).live()) == 4
    assert len(scene.edit(workers={"spares": 0}).live()) == 2
    assert (scene.status.attempt, scene.told(0).barrier) == (1, None)


def test_an_edit_of_the_count_keeps_the_pods_that_it_can():
    scene = Scene(workers={"count": 3}).steps(5)
    pods = scene.names()

    assert (size(scene.edit(workers={"count": 2}).barrier()), scene.names()) == (2, pods[:2])
    assert (size(scene.edit(workers={"count": 3}).barrier()), scene.names()[:2]) == (3, pods[:2])
    assert scene.status.progress.step == 5


def test_an_elastic_job_carries_on_smaller_and_grows_back_once_the_new_pod_is_warm():
    scene = Scene(nodes=3, workers={"count": 3, "min": 2}).node("n0", cordoned=True).change(0, gone=True)
    assert (size(scene), scene.status.condition("Placed").message) == (2, "2 of 3 workers")

    assert len(scene.node("n0", cordoned=False).steps(59).live()) == 2, "too soon: it would flap"
    scene.slow_imports = True
    assert (len(scene.steps(1).live()), scene.told(0).barrier) == (3, None)
    scene.slow_imports = False

    assert size(scene.settle().barrier()) == 3
    assert (scene.last.reason, scene.last.lost_steps) == ("Resized", 0)


def test_an_elastic_job_runs_only_at_its_multiples():
    assert size(Scene(nodes=5, workers={"count": 6, "min": 2, "multipleOf": 2})) == 4


def test_a_job_that_saves_nothing_is_not_stopped_to_grow():
    scene = Scene(nodes=1, workers={"min": 1}, checkpoint=None)
    scene.add_nodes(1)

    assert (len(scene.steps(600).live()), scene.told(0).barrier) == (1, None)


def test_an_elastic_victim_shrinks_and_a_rigid_one_queues():
    assert size(Scene(nodes=2, workers={"min": 1}).preempt(0).barrier()) == 1

    rigid = Scene(nodes=2).steps(7).preempt(0, 1).barrier()
    assert (rigid.status.phase, rigid.live()) == ("Queued", [])
    assert "default/urgent" in rigid.last.message
    rigid.add_nodes(2)
    assert (rigid.settle().status.phase, rigid.status.progress.step) == ("Running", 7)


@table(
    "compute, step, found",
    {
        "one computes twice as long": (SLOW, 1, (1, 2.0)),
        "one of two": ([0.9, 0.3], 1, (0, 3.0)),
        "an even job": (EVEN, 1, None),
        "a quarter slower is within the noise": ([0.8, 1.0, 0.8], 1, None),
        "the difference hides behind communication": (SLOW, 10, None),
        "a lone worker": ([5.0], 5, None),
        "peers that compute nothing": ([0.0, 1.0], 1, (1, 1000)),
    },
)
def test_the_slowest_worker_when(compute, step, found):
    assert slowest(compute, step) == found


@table(
    "spells, named",
    {
        "slow for a minute": ([(1, 1, SLOW), (60, 1, SLOW)], True),
        "slow for less": ([(1, 1, SLOW), (59, 1, SLOW)], False),
        "slow with a break": (
            [(1, 1, SLOW), (40, 1, SLOW), (1, 1, EVEN), (1, 1, SLOW), (40, 1, SLOW)],
            False,
        ),
        "slow in turns with another": ([(1, 1, SLOW), (60, 1, [0.8, 0.4, 0.4]), (60, 1, SLOW)], False),
        "slow in a few long steps": ([(1, 60, [20, 60, 20]), (9, 60, [20, 60, 20])], False),
    },
)
def test_whether_a_straggler_is_named_when(spells, named):
    scene = Scene(workers={"count": 3})
    for count, seconds, compute in spells:
        scene.steps(count, seconds, compute=compute)

    assert bool(scene.status.straggler) == named


def slowed(nodes=4, **recovery):
    return Scene(nodes, workers={"count": 3}, recovery=recovery).steps(compute=SLOW).steps(60, compute=SLOW)


def test_a_straggler_is_named_once_left_in_place_and_cleared_when_it_recovers():
    scene = slowed().steps(60, compute=SLOW)
    said = "worker 1 on n1 computes 2.0 times as long per step as the others"
    assert (scene.noted("Straggler"), scene.status.message) == ([said], said)
    assert (scene.status.condition("Straggler").status, scene.told(0).barrier) == ("True", None)

    scene.steps(compute=EVEN)
    assert (scene.status.condition("Straggler").status, scene.status.message) == ("False", "")


def test_a_failed_save_is_said_before_a_straggler_and_a_blocked_one_after():
    scene = slowed().say(save_blocked="rank 0 needs memory")
    assert scene.status.message.startswith("worker 1 on n1 computes")
    assert scene.say(save_error="disk full").status.message == "the last save failed: disk full"


def test_a_straggler_is_moved_on_request_but_not_chased_around():
    scene = slowed(replaceStragglers=True).barrier()
    assert (scene.worker(1).node, scene.last.reason, scene.last.lost_steps) == ("n3", "Straggler", 0)
    assert scene.steps(save=True).avoided == {"n1": "Straggler"}

    scene.steps(compute=SLOW).steps(60, compute=SLOW)
    assert (scene.status.straggler.node, scene.told(0).barrier) == ("n3", None)


def test_a_straggler_with_nowhere_to_go_stays():
    scene = slowed(3, replaceStragglers=True).barrier().steps(save=True)

    assert (scene.status.phase, scene.worker(1).node, scene.avoided) == ("Running", "n1", {})
