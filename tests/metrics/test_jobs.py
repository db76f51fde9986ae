import math
import re

import pytest
from prometheus_client import generate_latest

from drawbar_operator.metrics.jobs import HELP, PREFIX
from e2e.cluster.paths import CHECKOUT
from e2e.prometheus import promtool
from tests.metrics.builders import condition, job, page, registry, samples, troubled


def readings(*jobs, now=1000):
    """By name and own labels, as in `phase Running`."""
    return {
        " ".join(
            [name.removeprefix(PREFIX), *(v for k, v in labels.items() if not k.startswith("job_"))]
        ): value
        for name, labels, value, *_ in samples(page(*jobs, now=now))
        if name.startswith(PREFIX)
    }


def test_each_figure_of_a_status_is_a_series():
    expected = {
        "phase Running": 1,
        "phase Queued": 0,
        "attempt": 1,
        "step": 1000,
        "target_step": 100_000,
        "loss": 2.5,
        "validation_loss": 2.75,
        "tokens_per_second": 9000,
        "failures_total": 1,
        "disruptions_total": 5,
        "restarts_total Preempted": 2,
        "restarts_total Resized": 3,
        "last_recovery_duration_seconds": 0.5,
        "last_lost_steps": 6,
        "checkpoint_step": 1000,
        "checkpoint_timestamp_seconds": 1000,
        "checkpoint_size_bytes": 7,
        "checkpoint_info direct": 1,
        "checkpoint_failing": 0,
        "workers": 3,
        "desired_workers": 4,
        "spares": 0,
        "desired_spares": 1,
        "gpus": 24,
        "desired_gpus": 40,
        "domains rack": 2,
        "placement_info Some All": 1,
        "avoided_nodes NodeLost": 2,
        "straggler_slowdown_ratio n2 2": 1.5,
    }
    found = readings(troubled())
    assert {name: found.get(name) for name in expected} == expected
    assert {name.split()[0] for name in found} == HELP.keys()


def test_the_uses_of_time_add_up_and_goodput_is_the_kept_share():
    earlier = {"Starting": 50, "Running": 500, "Recovering": 30, "Queued": 200, "Suspended": 20}
    control = {"phaseSince": 800, "seconds": earlier, "keptSeconds": 600, "savingSeconds": 40}
    found = readings(job(control=control))
    spent = {name.split()[1]: value for name, value in found.items() if name.startswith("time_spent")}
    running = {"kept": 600, "saving": 40, "lost": 60}
    assert spent == running | {"starting": 50, "recovering": 30, "queued": 200, "stopped": 20}
    assert found["goodput_ratio"] == 0.6


def test_the_wait_in_the_queue_grows_with_no_write_to_the_status():
    queued = job(phase="Queued", placement=None, control={"phaseSince": 900, "queuedSeconds": 5})
    assert [readings(queued, now=now)["queued_seconds_total"] for now in (1000, 1060)] == [105, 165]


def test_a_job_with_no_status_is_queued_and_invents_no_figures():
    new = job().model_copy(update={"status": type(job().status)()})
    found = readings(new)
    assert (found["phase Queued"], found["gpus"], found["desired_gpus"]) == (1, 0, 40)
    assert not {"step", "loss", "goodput_ratio", "checkpoint_step", "last_lost_steps"} & found.keys()


@pytest.mark.parametrize("phase", ["Succeeded", "Failed"])
def test_a_finished_job_holds_nothing(phase):
    found = readings(job(phase=phase))
    assert (found["workers"], found["spares"], found["gpus"]) == (0, 0, 0)


def test_of_a_checkpoint_found_on_the_volume_only_the_step_is_told():
    found = readings(job(checkpoint={"time": None, "bytes": 0, "io": None}))
    assert {name for name in found if name.startswith("checkpoint")} == {
        "checkpoint_step",
        "checkpoint_failing",
    }


def test_only_a_job_that_is_meant_to_save_can_fail_to():
    assert readings(job(conditions=[condition("Checkpointing", "SaveFailed")]))["checkpoint_failing"] == 1
    assert "checkpoint_failing" not in readings(job(spec={"checkpoint": None}))


def test_a_loss_that_is_no_number_does_not_fail_the_scrape():
    assert math.isnan(readings(job(progress={"loss": "nan"}))["loss"])
    found = readings(job(progress={"loss": "high"}))
    assert "loss" not in found and found["step"] == 1000


def test_a_deleted_jobs_series_go_with_it():
    jobs = [job(name="stays"), job(name="goes")]
    scraped = registry(jobs)
    assert b'"goes"' in generate_latest(scraped)
    jobs.pop()
    assert {s.labels.get("job_name") for s in samples(generate_latest(scraped).decode())} == {"stays", None}


def test_a_recreated_job_replaces_its_predecessors_series():
    text = page(job(attempt=7), job(attempt=1))
    assert [sample.value for sample in samples(text) if sample.name == "drawbar_job_attempt"] == [1]


def test_a_jobs_text_stays_inside_its_label():
    text = 'a"} 1\ndrawbar_operator_leader 7\n# \\n é'
    scraped = page(job(checkpoint={"io": text}, restarts={"reasons": {text: 1}}))
    found = samples(scraped)
    assert [sample.name for sample in found if text in sample.labels.values()] == [
        "drawbar_job_restarts_total",
        "drawbar_job_checkpoint_info",
    ]
    assert [sample.value for sample in found if sample.name == "drawbar_operator_leader"] == [1]
    promtool("check", "metrics", input=scraped)


def test_names_follow_prometheus_conventions_and_leave_the_targets_labels_alone():
    text = page(troubled())
    promtool("check", "metrics", input=text)
    labels = {label for sample in samples(text) for label in sample.labels}
    assert not labels & {"job", "instance", "namespace", "pod", "node", "service", "container", "endpoint"}


def test_the_manual_lists_every_metric_and_no_other():
    offered = set(re.findall(r"^# TYPE (drawbar_\w+)", page(troubled()), re.MULTILINE))
    listed = re.findall(r"^\| `(drawbar_\w+)", (CHECKOUT / "docs/metrics.md").read_text(), re.MULTILINE)
    assert set(listed) == offered
