"""How often a job is tried again, how soon, and how it ends."""

from drawbar_api import wire
from drawbar_api.units import format_time
from drawbar_operator.lifecycle import DeleteJob, Problem
from drawbar_operator.lifecycle.failures import backoff
from tests.lifecycle.scene import Scene, failure
from tests.tables import table

TWO_RETRIES = {"maxConsecutiveFailures": 2}


def test_the_pause_doubles_from_the_second_failure_up_to_a_minute():
    assert [backoff(count) for count in (1, 2, 3, 4, 7, 8, 10**6)] == [0, 1, 2, 4, 32, 60, 60]


def test_a_job_that_backs_off_keeps_its_pods_and_says_until_when():
    scene = Scene().crash(times=2)
    pods = scene.names()

    scene.fail({1: failure()})
    assert scene.state == ("Recovering", "BackOff")
    assert scene.status.message == f"retrying at {format_time(scene.now + 2)} after: worker 1 on n1: it broke"
    assert scene.wait(1.9).status.attempt == 3
    assert (scene.wait(0.1).status.attempt, scene.names()) == (4, pods)


def test_a_job_that_has_spent_its_budget_fails_and_leaves_no_pod_running():
    """kubeflow/trainer 1579."""
    scene = Scene(recovery=TWO_RETRIES, workers={"spares": 1}).crash(times=3)

    assert (scene.state, scene.status.attempt, scene.live()) == (("Failed", "TooManyFailures"), 3, [])
    assert scene.status.completion_time == format_time(scene.now)
    assert not any(pod.deleting for pod in scene.pods.values()), "they stay for their logs"


def test_pods_that_do_not_leave_a_failed_job_are_deleted():
    scene = Scene(launch="PerPod", recovery={"maxConsecutiveFailures": 0}).exit(0, 1)
    assert [pod.deleting for pod in scene.pods.values()] == [False, True]

    scene = Scene(workers={"spares": 1})
    scene.mute.add(scene.worker(None).node)
    assert len(scene.say(state="Succeeded").live()) == 1
    assert not scene.wait(16).live()


@table(
    "uses_run, meanwhile, phase",
    {
        "a new checkpoint resets it": (True, lambda scene: scene.steps(save=True), "Running"),
        "half an hour of steps resets it": (True, lambda scene: scene.steps(1801), "Running"),
        "half an hour of a script without Run resets it": (False, lambda scene: scene.wait(1801), "Running"),
        "an edit resets it": (True, lambda scene: scene.edit(recovery={"hangTimeout": "1h"}), "Running"),
        "a few steps do not": (True, lambda scene: scene.steps(1799), "Failed"),
        "half an hour of waiting for the first step does not": (
            True,
            lambda scene: scene.wait(1801),
            "Failed",
        ),
        "half an hour of hanging does not": (True, lambda scene: scene.steps().wait(1801), "Failed"),
        "a disruption does not": (True, lambda scene: scene.change(1, gone=True), "Failed"),
        "a new operator does not": (True, lambda scene: scene.restart_operator().reconnect(), "Failed"),
    },
)
def test_the_count_of_failures_in_a_row(uses_run, meanwhile, phase):
    scene = Scene(recovery=TWO_RETRIES, uses_run=uses_run).crash(times=2)

    assert meanwhile(scene).crash().status.phase == phase


def test_half_an_hour_of_tokenizing_does_not_reset_it():
    train = {"model": {"pretrained": "m"}, "data": {"sample": True}, "steps": 9}
    scene = Scene(recovery=TWO_RETRIES, uses_run=False, command=None, train=train).crash(times=2)

    assert scene.wait(1801).crash().state == ("Failed", "TooManyFailures")


def test_saving_the_same_step_again_is_no_progress():
    scene = Scene(recovery=TWO_RETRIES).steps(5, save=True)
    for _ in range(3):
        scene.steps(0, save=True).crash()

    assert scene.state == ("Failed", "TooManyFailures")


def test_maintenance_spends_no_budget():
    """jobset 976."""
    scene = Scene(recovery={"maxConsecutiveFailures": 0})
    for _ in range(3):
        scene.change(0, deleting=True, disruption=Problem("Evicted", "drain")).barrier().change(1, gone=True)

    assert (scene.status.phase, scene.restarts) == ("Running", (0, 6))
    assert scene.status.restarts.reasons == {"Evicted": 3, "PodDeleted": 3}


@table(
    "failures, state",
    {
        # kubeflow/trainer 2044
        "a listed code ends the job at once": ({0: failure(exit_code=42)}, ("Failed", "FatalExitCode")),
        "also when a peer failed first": (
            {0: failure("Killed", 1), 1: failure(time=2, exit_code=42)},
            ("Failed", "FatalExitCode"),
        ),
        "another code is retried": ({0: failure(exit_code=41)}, ("Running", "Training")),
        "so is the listed code of a rank that only lost its peer": (
            {0: failure("Killed", 2), 1: failure(time=1, exit_code=42, secondary=True)},
            ("Running", "Training"),
        ),
    },
)
def test_fail_on_exit_codes(failures, state):
    assert Scene(recovery={"failOnExitCodes": [42]}).fail(failures).state == state


def test_a_job_succeeds_when_its_last_worker_does_and_that_is_final():
    scene = Scene().steps(100, save=True).say(1, state="Succeeded")
    assert scene.wait(600).status.phase == "Running"

    scene.say(0, state="Succeeded")
    assert (scene.state, scene.live()) == (("Succeeded", "Completed"), [])
    assert [pod.exit.code for pod in scene.pods.values()] == [0, 0]

    assert not scene.edit(ttlSecondsAfterFinished=3600).noted("AlreadySucceeded")
    scene.edit(command=["other"])
    assert (scene.status.phase, scene.status.observed_generation, len(scene.pods)) == ("Succeeded", 3, 2)
    assert "delete it and apply it again" in scene.wait(60).status.message
    assert scene.noted("AlreadySucceeded") == [scene.status.message]


def test_pods_without_agents_succeed_by_their_exit_codes():
    assert Scene(launch="PerPod").exit(0, 0, "Completed").exit(1, 0, "Completed").status.phase == "Succeeded"


def test_an_agent_that_exits_with_0_has_not_finished_the_training():
    assert Scene(workers={"count": 1}).exit(0, 0, "Completed").status.attempt == 2


def test_an_edit_revives_a_failed_job_from_its_checkpoint_in_new_pods():
    scene = Scene().steps(5, save=True).fail({0: failure(fatal=True)})
    old = set(scene.pods)
    assert scene.request("an annotation is no edit").status.phase == "Failed"

    scene.edit(command=["mended"])

    status = scene.status
    assert (status.phase, status.completion_time, status.progress.step) == ("Running", None, 5)
    assert status.condition("Failed").status == "False"
    assert all(scene.pods[name].gone for name in old)


def test_the_deadline_stops_at_a_checkpoint_and_leaves_out_queueing_and_suspension():
    scene = Scene(nodes=1, activeDeadlineSeconds=100).wait(500)
    scene.add_nodes(1)
    scene.settle().steps(60).edit(suspend=True).barrier().wait(500).edit(suspend=False)
    assert scene.steps(39).told(0).barrier is None

    scene.steps(1).barrier()

    assert (scene.state, scene.live()) == (("Failed", "DeadlineExceeded"), [])
    assert (scene.status.checkpoint.step, scene.last.lost_steps) == (100, 0)
    assert scene.edit(activeDeadlineSeconds=200).status.phase == "Running"


def test_the_deadline_also_ends_a_job_that_is_waiting_for_room():
    scene = Scene(nodes=2, activeDeadlineSeconds=100).node("n1", cordoned=True).change(1, gone=True)

    assert scene.wait(100).state == ("Failed", "DeadlineExceeded")


@table(
    "ending",
    {"succeeded": {"state": "Succeeded"}, "failed": {"state": "Failed", "failure": failure(fatal=True)}},
)
def test_the_ttl_counts_from_when_the_job(ending):
    scene = Scene(ttlSecondsAfterFinished=60).wait(100).say(**ending)

    assert DeleteJob() not in scene.wait(59).actions
    assert DeleteJob() in scene.wait(1).actions


def test_a_finished_job_with_no_ttl_stays():
    assert DeleteJob() not in Scene().say(state="Succeeded").wait(10**8).actions


def test_absurd_figures_from_a_program_leave_a_status_that_can_be_stored():
    huge = wire.Progress(
        1, loss=float("nan"), tokens_per_second=1e308, kept_seconds=1e308, saving_seconds=1e308
    )
    huge = wire.decode(wire.Progress, wire.encode(huge))
    scene = Scene()
    for _ in range(2):
        scene.wait(1).say(progress=huge, commit=wire.Commit(1, "x", time=1e15)).crash()

    assert (scene.status.phase, scene.status.progress.loss) == ("Running", "nan")
