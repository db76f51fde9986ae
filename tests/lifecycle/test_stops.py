"""Planned stops and checkpoint requests: the two kinds of barrier."""

from drawbar_operator.lifecycle import Delete, Exit, Problem
from tests.lifecycle.scene import Scene, failure
from tests.tables import table

BAD_EDIT = Problem("InvalidPodTemplate", "unknown field", fatal=True)


@table(
    "happens, reason, kept",
    {
        "a deleted pod": (lambda scene: scene.change(1, deleting=True), "PodDeleted", [True, False]),
        "all pods deleted": (
            lambda scene: scene.change(0, deleting=True).change(1, deleting=True),
            "PodDeleted",
            [False, False],
        ),
        "a drain": (
            lambda scene: scene.change(0, deleting=True, disruption=Problem("Evicted", "drain")),
            "Evicted",
            [False, True],
        ),
        "bad GPU health": (lambda scene: scene.node("n1", fault="GpuXid"), "UnhealthyNode", [True, False]),
        "preemption": (lambda scene: scene.preempt(0), "Preempted", [False, True]),
        "a new command": (lambda scene: scene.edit(command=["other"]), "Edited", [True, True]),
        "a new image": (lambda scene: scene.edit(image="other"), "Edited", [False, False]),
    },
)
def test_a_planned_stop_waits_for_the_checkpoint_and_costs_nothing(happens, reason, kept):
    scene = Scene().steps(7)
    pods = scene.names()

    happens(scene).wait(100)
    assert scene.state == ("Running", "Stopping")
    assert all(scene.directives[name].barrier.stop for name in pods)
    assert not any(isinstance(action, Delete) for action in scene.actions)

    scene.barrier()
    assert (scene.state, scene.status.attempt, scene.status.progress.step) == (("Running", "Training"), 2, 7)
    assert (scene.last.reason, scene.last.lost_steps, scene.restarts) == (reason, 0, (0, 1))
    assert [name in scene.names() for name in pods] == kept


def test_suspending_gives_every_gpu_back_and_resuming_loses_no_step():
    scene = Scene(workers={"spares": 1}).steps(7).edit(suspend=True).barrier()
    assert (scene.state, scene.live(), scene.status.placement) == (("Suspended", "Suspended"), [], None)

    scene.edit(suspend=False)
    assert (scene.status.phase, scene.status.progress.step) == ("Running", 7)
    assert scene.status.condition("Suspended").status == "False"


def test_a_job_that_is_created_suspended_makes_no_pod():
    scene = Scene(suspend=True)

    assert (scene.status.phase, scene.pods, scene.status.start_time) == ("Suspended", {}, None)


def test_live_edits_reach_the_running_ranks():
    scene = Scene().edit(checkpoint={"everySteps": 9, "keepLast": 1}, recovery={"hangTimeout": "90s"})

    told = scene.told(1)
    assert (told.checkpointing.every_steps, told.checkpointing.keep_last, told.hang_timeout) == (9, 1, 90)
    assert (told.attempt.number, told.barrier) == (1, None)


def test_ranks_that_outstay_the_grace_are_killed_and_the_loss_is_reported():
    scene = Scene(recovery={"gracePeriod": "20s"}).steps(4, save=True).steps(3).edit(suspend=True)
    assert scene.wait(20).state == ("Running", "Stopping")

    assert scene.wait(1).status.phase == "Suspended"
    assert (scene.last.lost_steps, scene.restarts) == (3, (0, 1))
    assert scene.noted("GracePeriodExceeded")


def test_the_operators_absence_does_not_use_up_the_grace():
    scene = Scene().steps(7).edit(command=["other"]).restart_operator(after=3600)

    scene.reconnect().barrier()

    assert (scene.last.lost_steps, scene.noted("GracePeriodExceeded")) == (0, [])


def test_a_crash_in_the_middle_of_a_stop_spends_no_budget_but_its_loss_is_reported():
    scene = Scene().steps(7).change(0, deleting=True).fail({1: failure()})

    assert (scene.last.reason, scene.last.lost_steps, scene.restarts) == ("PodDeleted", 7, (0, 1))


def test_pods_without_agents_are_stopped_by_deletion_and_their_exit_is_never_success():
    scene = Scene(launch="PerPod", recovery={"gracePeriod": "20s"})
    pods, scene.mute = scene.names(), {"n0", "n1"}

    scene.edit(suspend=True)
    assert scene.actions[-2:] == [Delete(name, 20) for name in pods]
    for name in pods:
        scene.update(name, exit=Exit(0, "Completed"), finished=True)

    assert (scene.settle().status.phase, scene.restarts) == ("Suspended", (0, 1))


def test_a_pod_that_ends_without_being_deleted_is_cleared_away():
    """As the kubelet's own evictions do. Placement neither grows nor preempts a job with such a pod."""
    scene = Scene()
    evicted = scene.worker(1).name
    scene.change(1, disruption=Problem("Evicted", "the node is low on memory")).barrier()

    assert (scene.status.attempt, scene.pods[evicted].gone, scene.need.leaving) == (2, True, frozenset())


def test_an_edit_whose_pods_cannot_be_created_leaves_the_training_alone():
    scene = Scene()
    scene.blocker = BAD_EDIT
    assert scene.edit(image="other").state == ("Running", "Training")
    assert scene.status.message == "the last edit is not applied: unknown field"

    scene.blocker = None
    assert (scene.edit(image=None).status.message, scene.told(0).barrier) == ("", None)


@table(
    "happens, reason",
    {
        "ranks that were signalled": (lambda scene: scene.say(state="Stopped"), "Terminated"),
        "a sick node": (lambda scene: scene.node("n0", fault="GpuXid").barrier(), "UnhealthyNode"),
    },
)
def test_an_edit_that_is_not_applied_does_not_hide(happens, reason):
    scene = Scene()
    scene.blocker = BAD_EDIT

    happens(scene.edit(image="other"))

    assert (scene.last.reason, scene.state) == (reason, ("Failed", "InvalidPodTemplate"))


def test_each_new_value_of_the_annotation_yields_one_checkpoint():
    scene = Scene().steps(7).request("first")
    asked = scene.told(0).barrier
    assert not asked.stop and scene.told(1).barrier == asked

    scene.barrier()
    assert (scene.status.checkpoint.step, scene.status.checkpoint.request) == (7, "first")
    assert scene.steps(save=True).crash().told(0).barrier is None
    assert scene.status.checkpoint.request == "first"

    scene.request("second").barrier()
    assert scene.request("first").told(0).barrier not in (None, asked)


@table(
    "meanwhile",
    {
        "a new operator": lambda scene: scene.restart_operator().reconnect(),
        "a crash": lambda scene: scene.crash(),
        "a planned stop": lambda scene: scene.edit(command=["other"]).barrier(),
        "a newer request": lambda scene: scene.request("later"),
    },
)
def test_a_request_keeps_its_barrier_id_through(meanwhile):
    scene = Scene().steps().request("now")
    asked = scene.told(0).barrier

    assert meanwhile(scene).told(0).barrier == asked


def test_a_job_at_rest_answers_with_the_checkpoint_that_it_has():
    scene = Scene().steps(7).edit(suspend=True).barrier().request("now")

    assert (scene.status.checkpoint.step, scene.status.checkpoint.request) == (7, "now")


def test_the_checkpoint_of_a_stop_at_the_deadline_answers_a_request():
    scene = Scene(activeDeadlineSeconds=100).steps(5, save=True).steps(2).request("now").wait(100).barrier()

    saved = scene.status.checkpoint
    assert (scene.status.phase, saved.step, saved.request) == ("Failed", 7, "now")


def test_a_job_that_had_already_failed_answers_with_its_newest_checkpoint():
    scene = Scene().steps(7, save=True).steps(2).crash(fatal=True).request("now")

    assert (scene.status.phase, scene.status.checkpoint.request) == ("Failed", "now")


@table(
    "asked, why",
    {
        "no volume": (lambda: Scene(checkpoint=None).request("now"), "no spec.checkpoint"),
        "no agents": (lambda: Scene(launch="PerPod").request("now"), "PerPod"),
        "nothing trained yet": (lambda: Scene(suspend=True).request("now"), "is not training"),
        "a full disk": (lambda: Scene().steps(save=True).request("now").barrier("disk full"), "disk full"),
        "failing first": (
            lambda: Scene().steps(save=True).request("now").crash(fatal=True),
            "failed before it could save",
        ),
        "stopping with no save": (
            lambda: Scene().steps(5, save=True).steps(2).edit(suspend=True).request("now").barrier("full"),
            "stopped at step 7 without saving",
        ),
    },
)
def test_a_request_is_refused_once_with_the_cause(asked, why):
    scene = asked().wait(5)

    (refusal,) = scene.noted("CheckpointRefused")
    assert why in refusal
    assert scene.status.checkpoint is None or scene.status.checkpoint.request is None


def test_a_job_edited_into_a_script_without_run_is_not_waited_for():
    scene = Scene().steps(5)
    scene.uses_run = False
    scene.edit(command=["python", "plain.py"]).barrier()
    assert (scene.state, scene.status.attempt) == (("Running", "Training"), 2)
    assert scene.crash().state == ("Running", "Training")
