"""What `status` draws."""

import io
import re

import pytest
from rich.console import Console

from drawbar_api.names import LAST_APPLIED
from drawbar_api.units import format_time
from drawbar_cli.jobs import view
from drawbar_cli.jobs.access import Job, Worker
from drawbar_cli.jobs.curve import Curve
from drawbar_cli.terminal import printable

NOW = 1_800_000_000
STATUS = {
    "phase": "Running",
    "attempt": 3,
    "resumedFrom": "team/llama/step-000004000",
    "progress": {
        "step": 4500,
        "totalSteps": 9000,
        "loss": "2.31",
        "tokensPerSecond": 41200,
        "goodput": "0.98",
    },
    "checkpoint": {
        "step": 4400,
        "path": "team/llama/step-000004400",
        "time": format_time(NOW - 90),
        "bytes": 96 * 10**9,
        "seconds": 8.2,
        "io": "gds",
    },
    "restarts": {"failures": 1, "disruptions": 2},
    "lastInterruption": {
        "time": format_time(NOW - 3600),
        "reason": "NodeLost",
        "message": "worker 1 on n7 went silent",
        "lostSteps": 12,
        "recoverySeconds": 4.3,
    },
    "placement": {"workers": 2, "spares": 1, "spans": {"node": 2, "rack": 1, "zone": 1}, "nvlink": "All"},
    "straggler": {"worker": 1, "node": "n1", "slowdown": 1.6},
    "avoidedNodes": [{"node": "n7", "reason": "NodeLost", "until": format_time(NOW + 60)}],
}


def job(**status):
    metadata = {"name": "llama", "namespace": "team", "creationTimestamp": format_time(NOW - 3 * 86400)}
    spec = {"workers": {"count": 3, "spares": 1, "gpusPerWorker": 8}, "fieldOfANewerVersion": 1}
    return Job.read({"metadata": metadata, "spec": spec, "status": status})


def worker(label, state="Running"):
    return Worker("uid", f"llama-{label}", str(label), f"n{label}", state, has_log=True, is_running=True)


def drawn(content, width=200, terminal=False):
    console = Console(file=io.StringIO(), width=width, force_terminal=terminal)
    console.print(content)
    return "".join(f"{line.rstrip()}\n" for line in console.file.getvalue().splitlines())


def test_a_running_job():
    assert drawn(view.detail(job(**STATUS), [worker(0), worker(1), worker("spare")], NOW)).splitlines() == [
        "team/llama  Running  attempt 3",
        "Step          ████████████░░░░░░░░░░░░ 50%  4,500/9,000",
        "Training      loss 2.31, 41,200 tokens/s, goodput 0.98",
        "Checkpoint    team/llama/step-000004400, 1m30s ago, 96.0 GB in 8.2 s, gds I/O",
        "Resumed from  team/llama/step-000004000",
        "Restarts      1 failure, 2 disruptions",
        "The latest    NodeLost, 1h ago, 12 steps lost, recovered in 4.3 s",
        "              worker 1 on n7 went silent",
        "Placement     2 of 3 workers, 1 of 1 spare, NVLink on all, GDS on none",
        "              1 zone, 1 rack, 2 nodes",
        "Workers           0  n0      Running  llama-0",
        "                  1  n1      Running  llama-1      1.6× slower",
        "              spare  nspare  Running  llama-spare",
        "Avoiding      n7 (NodeLost)",
    ]


def test_a_job_that_the_operator_has_not_seen():
    assert drawn(view.detail(job(), [], NOW)) == "team/llama  New\nthe operator has not seen it yet\n"


def test_of_a_large_job_the_workers_that_need_attention_are_shown():
    workers = [worker(index, "ErrImagePull" if index == 700 else "Running") for index in range(1024)]
    slow = {"worker": 900, "node": "n900", "slowdown": 2}
    text = drawn(view.detail(job(phase="Starting", straggler=slow), workers, NOW))
    assert re.findall(r"llama-(\d+)", text) == [*map(str, range(14)), "700", "900"]
    assert "and 1,008 more" in text


@pytest.mark.parametrize("width", [80, 120])
def test_a_long_message_takes_no_room_from_the_figures(width):
    queued = job(phase="Queued", message="needs 3 workers in one rack; " * 20)
    _, first, second = drawn(view.listing([job(**STATUS), queued], False, NOW), width).splitlines()
    assert first.split() == ["llama", "Running", "2/3", "4,500/9,000", "2.31", "4,400", "3d"]
    assert second.split()[:6] == ["llama", "Queued", "0/3", "3d", "needs", "3"] and second.endswith("…")


@pytest.mark.parametrize(
    ("width", "figures"),
    [(90, "2/3 4,500/9,000 2.31 4,400 3d"), (80, "2/3 4,500/9,000 4,400"), (60, "4,500/9,000"), (47, "")],
)
def test_a_narrow_list_drops_columns_and_cuts_no_name_or_number(width, figures):
    long = job(**STATUS)
    long.raw["metadata"]["name"] = name = "llama-3-8b-support-chat-lr-1e-4-seed-1"
    _, row = drawn(view.listing([long], False, NOW), width).splitlines()
    assert row.split() == [name, "Running", *figures.split()]


def test_no_lost_steps_are_told_of_a_job_that_reports_none():
    text = drawn(view.detail(job(**STATUS | {"progress": None}), [], NOW))
    assert "NodeLost, 1h ago, recovered in 4.3 s" in text


def test_a_jobs_text_is_neither_markup_nor_a_command_to_the_terminal():
    text = "[/bold]:smile:\x1b]0;title\x07\x1b[2J\x9b\u202e"
    last = STATUS["lastInterruption"] | {"reason": text, "message": f"{text}.", "logTail": text}
    odd = job(
        phase="Failed",
        message=text,
        resumedFrom=text,
        lastInterruption=last,
        progress={"loss": text, "validationLoss": text, "goodput": text},
        checkpoint={"step": 1, "path": text, "io": text},
    )
    for content, times in [
        (view.detail(odd, [worker(0, text)], NOW), 11),
        (view.listing([odd], True, NOW), 2),
    ]:
        shown = re.sub(r"\x1b\[[0-9;]*m", "", drawn(content, width=400, terminal=True))
        assert shown.replace("\n", "").isprintable()
        assert shown.count(r"[/bold]:smile:\x1b]0;title\x07\x1b[2J\x9b\u202e") == times


def test_other_languages_are_left_as_they_are():
    assert printable("損失 é ✓\n") == "損失 é ✓\\n"


def curve(*points):
    result = Curve()
    for point in points:
        result.add(*point)
    return result


def test_a_falling_loss_is_drawn_from_top_left_to_bottom_right():
    assert curve((0, 8), (7, 1)).draw(width=7, height=2) == ["8 │⠑⢄⠀⠀", "1 │⠀⠀⠑⢄", "   step 0 7"]


def test_the_curve_forgets_steps_that_a_restore_undid():
    assert curve((10, 3), (20, 2), (30, 1), (20, 2.5)).points == [(10, 3), (20, 2.5)]


@pytest.mark.parametrize(
    "losses", [(1, 1, 1), (1e308, -1e308, 0), (2, float("nan"), float("inf"), 1)], ids=str
)
def test_any_losses_can_be_drawn(losses):
    lines = curve(*enumerate(losses)).draw(width=40, height=4)
    assert [len(line) for line in lines] == [40] * 5


def test_a_long_watch_keeps_both_ends_in_bounded_memory():
    points = curve(*((step, 1) for step in range(2500))).points
    assert len(points) <= 2000 and (points[0][0], points[-1][0]) == (0, 2499)


def test_settings_that_kubectl_dropped_are_shown_for_as_long_as_the_slip_is_applied():
    slipped = job(**STATUS)
    slipped.raw["metadata"]["annotations"] = {LAST_APPLIED: '{"spec": {"workers": {"count:2": null}}}'}
    assert "Dropped       spec.workers has a key 'count:2' with no" in drawn(view.detail(slipped, [], NOW))
