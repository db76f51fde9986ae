"""What status says of a job's progress, and which changes are worth a write."""

import pytest

from drawbar_api import wire
from drawbar_api.names import LAST_APPLIED
from drawbar_operator.lifecycle import is_urgent, time_spent
from tests.lifecycle.scene import Scene
from tests.tables import table


def test_the_total_stays_through_a_restart_until_a_step_says_otherwise():
    scene = Scene().steps(4, save=True).crash()

    assert scene.say(progress=wire.Progress(4)).status.progress.total_steps == 100
    assert scene.say(progress=wire.Progress(5)).status.progress.total_steps is None


def test_progress_and_the_newest_checkpoint_are_shown():
    status = Scene().steps(4, save=True).steps(3).status.to_json()

    progress = {"step": 7, "totalSteps": 100, "loss": "2.5", "tokensPerSecond": 20, "goodput": "1.000"}
    assert status["progress"] == progress
    assert (
        status["checkpoint"].items()
        >= {"step": 4, "path": "default/job/step-000000004", "io": "direct"}.items()
    )


def test_goodput_is_the_share_of_time_in_steps_that_were_kept():
    scene = Scene(nodes=1).wait(1000)  # before the first start, so it does not count
    scene.add_nodes(1)
    scene.settle().steps(40, save=True).steps(10)
    scene.node("n1", cordoned=True).change(1, gone=True).wait(15).node("n1", cordoned=False)
    scene.steps(20).edit(suspend=True).barrier().wait(5).edit(suspend=False).steps(10)

    spent = {use: seconds for use, seconds in time_spent(scene.status, scene.now).items() if seconds}
    assert spent == pytest.approx({"kept": 70, "lost": 10, "queued": 15, "stopped": 5})
    assert scene.status.progress.goodput == "0.700"


def test_time_waiting_for_saves_adds_up_over_attempts():
    scene = Scene()
    for step in (1, 2):
        scene.wait(10).say(progress=wire.Progress(step, saving_seconds=3)).crash()

    assert time_spent(scene.status, scene.now)["saving"] == 6


def test_the_folder_has_the_last_word_on_the_checkpoint():
    scene = Scene().steps(4, save=True).steps(4, save=True).steps(1)
    scene.saved = 4  # the newest is damaged

    scene.crash()

    assert (scene.status.checkpoint.step, scene.last.lost_steps) == (4, 5)


def test_a_start_from_another_jobs_checkpoint_is_not_a_checkpoint_of_its_own():
    scene = Scene(uses_run=False).say(resumed=wire.Resumed(9, "default/job2/step-000000009", "a notice"))

    assert (scene.status.resumed_from, scene.status.checkpoint) == ("default/job2/step-000000009", None)
    assert scene.noted("RestoreNotice") == ["a notice"]


def test_a_failed_prune_is_not_called_a_failed_save():
    error = "old checkpoints were not pruned: Permission denied"
    assert Scene().say(save_error=error).steps(5).status.message == error


def test_a_failed_save_is_reported_while_training_goes_on():
    scene = Scene().say(save_error="disk full").steps(5)
    assert (scene.status.phase, scene.status.message) == ("Running", "the last save failed: disk full")
    assert len(scene.noted("SaveFailed")) == 1

    assert scene.crash().status.condition("Checkpointing").reason == "SaveFailed"
    assert (scene.steps(save=True).status.condition("Checkpointing").status, scene.status.message) == (
        "True",
        "",
    )


def test_saves_that_hold_up_training_are_reported_once_and_still_count_as_working():
    scene = Scene().say(1, save_blocked="rank 1 needs more").steps(2).say(1, save_blocked="rank 1 needs less")
    saving = scene.status.condition("Checkpointing")
    assert (saving.status, saving.reason) == ("True", "SavesBlock")
    assert scene.status.message == "training waits for saves: rank 1 needs less"
    assert scene.noted("SavesBlock") == ["training waits for saves: rank 1 needs more"]

    assert scene.say(0, save_error="disk full").status.message == "the last save failed: disk full"
    scene.say(save_error="", save_blocked="").steps(save=True)
    assert (scene.status.condition("Checkpointing").reason, scene.status.message) == ("Configured", "")


def test_a_job_that_saves_nothing_says_so():
    assert "nothing is saved" in Scene(checkpoint=None).status.message


def test_a_condition_keeps_its_time_until_its_status_changes():
    scene = Scene()
    since = scene.status.condition("Running").last_transition_time

    running = scene.wait(60).edit(command=["other"]).status.condition("Running")

    assert (running.reason, running.last_transition_time, running.observed_generation) == (
        "Stopping",
        since,
        2,
    )


@table(
    "rest",
    {
        "queued": lambda scene: scene.node("n1", cordoned=True).change(1, gone=True),
        "suspended": lambda scene: scene.edit(suspend=True).barrier(),
        "succeeded": lambda scene: scene.say(state="Succeeded"),
        "failed": lambda scene: scene.crash(fatal=True),
    },
)
def test_time_alone_does_not_change_a_job_that_is(rest):
    scene = rest(Scene(nodes=2).steps(5, save=True))
    before = scene.status, len(scene.events), len(scene.actions)

    assert (scene.wait(86400).status, len(scene.events), len(scene.actions)) == before


@table(
    "happens, urgent",
    {
        "steps can wait": (lambda scene: scene.steps(100), False),
        "a periodic checkpoint can wait": (lambda scene: scene.steps(save=True), False),
        "a new attempt cannot": (lambda scene: scene.crash(), True),
        "a stop cannot": (lambda scene: scene.change(0, deleting=True), True),
        "a checkpoint request cannot": (lambda scene: scene.request("now"), True),
    },
)
def test_of_the_changes_to_status(happens, urgent):
    scene = Scene().steps(save=True)
    before = scene.status

    assert happens(scene).status != before
    assert is_urgent(before, scene.status) == urgent


def test_a_job_that_is_being_deleted_is_left_to_the_garbage_collector():
    scene = Scene()
    scene.raw["metadata"]["deletionTimestamp"] = "2027-01-05T10:00:00Z"

    assert len(scene.edit().change(0, gone=True).pods) == 2


def applied(text):
    scene = Scene()
    scene.raw["metadata"]["annotations"] = {LAST_APPLIED: text}
    return scene.edit().steps(2).wait(60)


def test_a_setting_that_kubectl_dropped_is_warned_of_once_and_the_job_runs():
    scene = applied('{"spec": {"env": null, "workers": {"count:2": null}}}')
    (warning,) = scene.noted("SettingsDropped")
    assert "spec.workers has a key 'count:2' with no value" in warning
    assert scene.status.phase == "Running"


@pytest.mark.parametrize("text", ['{"spec": {"env": null}}', "", "7", "[" * 9999], ids=lambda text: text[:9])
def test_no_other_record_of_kubectls_is_warned_of(text):
    assert not applied(text).noted("SettingsDropped")
