"""Of all that goes wrong when an attempt ends, status names what came first."""

from drawbar_api import wire
from drawbar_operator.lifecycle import Exit, Problem
from tests.lifecycle.scene import DISRUPTION, OWN, VICTIM, Scene, failure
from tests.tables import table


@table(
    "failures, reason, worker",
    {
        "the earlier of two alike": ({0: failure(time=2), 1: failure(time=1)}, "ExitCode", 1),
        "a rank that failed by itself, however late": ({0: VICTIM, 2: failure(time=9)}, "ExitCode", 2),
        "out of memory, not a plain exit": ({0: failure(), 1: failure("OutOfMemory", 5)}, "OutOfMemory", 1),
        "the hung rank that entered the fewest collectives": (
            {index: failure("Hang", index, collectives=entered) for index, entered in enumerate([8, 8, 7])},
            "Hang",
            2,
        ),
        "a fatal error above all": (
            {0: failure("Killed"), 1: failure("BadData", 5, fatal=True)},
            "BadData",
            1,
        ),
        "a victim, when no one else owns up": ({1: VICTIM}, "ExitCode", 1),
        "a reason that is no word is not repeated": ({0: failure("a\nb c")}, "Error", 0),
    },
)
def test_among_failed_ranks_it_names(failures, reason, worker):
    scene = Scene(workers={"count": 3}).fail(failures)

    assert (scene.last.reason, scene.last.worker, scene.last.node) == (reason, worker, f"n{worker}")
    assert scene.restarts == OWN


@table(
    "changes, reason, restarts",
    {
        # jobset 574
        "is destroyed": ({"gone": True}, "PodDeleted", DISRUPTION),
        "is evicted": ({"gone": True, "disruption": Problem("Evicted", "drain")}, "Evicted", DISRUPTION),
        "vanishes in a reboot": ({"exit": Exit(137, "ContainerStatusUnknown")}, "NodeLost", DISRUPTION),
        "is not let in again after a reboot": (
            {"exit": Exit(None, "UnexpectedAdmissionError", rejected=True), "started": False},
            "NodeLost",
            DISRUPTION,
        ),
        "goes over its memory limit": ({"exit": Exit(137, "OOMKilled")}, "OutOfMemory", OWN),
        "fills its own disk": (
            {"exit": Exit(None, "Evicted", "over its limit"), "started": False},
            "Evicted",
            OWN,
        ),
        "exits": ({"exit": Exit(3, "Error")}, "ExitCode", OWN),
    },
)
@table("launch", {"with agents": "PerRank", "without agents": "PerPod"})
def test_a_pod_that(changes, reason, restarts, launch):
    scene = Scene(launch=launch)
    survivor = scene.worker(0).name

    scene.change(1, **changes, finished=True)

    assert (scene.last.reason, scene.last.worker, scene.restarts) == (reason, 1, restarts)
    assert (scene.status.phase, scene.status.attempt, scene.avoided) == ("Running", 2, {})
    assert (scene.worker(0).name == survivor) == (launch == "PerRank")


def test_a_peer_that_fails_before_the_deletion_is_seen_is_not_blamed():
    scene = Scene().steps()
    scene.mute.add("n1")
    scene.fail({0: VICTIM})
    assert scene.last is None
    assert "it broke" in scene.status.message

    scene.change(1, gone=True)
    assert (scene.last.reason, scene.restarts) == ("PodDeleted", DISRUPTION)


@table(
    "then, reason, restarts",
    {
        "one that reconnects later": (lambda scene: scene.reconnect(), "OutOfMemory", OWN),
        "one whose node died meanwhile": (lambda scene: scene.wait(16), "NodeLost", DISRUPTION),
    },
)
def test_a_new_operator_hears_every_agent_before_it_names_a_cause(then, reason, restarts):
    scene = Scene().steps().restart_operator()
    scene.fail({0: VICTIM, 1: failure("OutOfMemory")}).reconnect(0)

    then(scene)

    assert (scene.last.reason, scene.last.worker, scene.restarts) == (reason, 1, restarts)


def test_a_failed_rank_restarts_inside_the_same_pods_from_the_last_checkpoint():
    scene = Scene().steps(4, save=True).steps(3)
    pods = scene.names()

    scene.fail({1: failure("Killed", exit_code=137, log_tail="last words")}).steps(seconds=2)

    last = scene.last
    assert (scene.names(), scene.status.attempt) == (pods, 2)
    assert scene.status.resumed_from == "default/job/step-000000004"
    assert (last.exit_code, last.log_tail, last.message) == (137, "last words", "worker 1 on n1: it broke")
    assert (last.step, last.lost_steps, last.recovery_seconds) == (7, 3, 2)


def test_when_one_agent_finds_a_hang_the_others_are_asked_for_their_stacks():
    scene = Scene()
    scene.mute.add("n1")

    assert scene.fail({0: failure("Hang")}).told(1).hung


def test_ranks_that_cannot_be_killed_cost_their_pod():
    scene = Scene()
    stuck = scene.worker(1).name
    scene.unkillable = {stuck}

    assert scene.fail({0: failure()}).wait(60).status.attempt == 1
    assert scene.wait(1).status.attempt == 2
    assert stuck not in scene.names()


def test_ranks_with_no_agent_leave_a_fatal_error_in_the_termination_message():
    fatal = wire.encode(wire.Failure("AllDamaged", "no checkpoint can be read", 0, fatal=True)).decode()

    scene = Scene(launch="PerPod").exit(0, 1, message=fatal)

    assert scene.state == ("Failed", "AllDamaged")


def test_a_programs_text_cannot_steer_a_terminal_or_swell_the_status():
    text = "\x1b[2J\r\u202e" + "line\n" * 5000
    scene = Scene().fail({0: wire.Failure("Broken", text, 0, log_tail=text + "\x1b[31m", fatal=True)})

    lines = [scene.status.message, scene.last.message, *(event.message for event in scene.events)]
    lines += [condition.message for condition in scene.status.conditions]
    assert all(line.isprintable() and len(line) <= 1024 for line in lines)
    assert scene.last.log_tail.endswith("line\n [31m") and len(scene.last.log_tail) == wire.MAX_LOG_TAIL


def test_a_program_cannot_invent_reasons_without_end():
    scene = Scene(recovery={"maxConsecutiveFailures": 100})
    for number in range(35):
        scene.crash(reason=f"Reason{number}")

    assert (len(scene.status.restarts.reasons), scene.status.restarts.reasons["Other"]) == (33, 3)
