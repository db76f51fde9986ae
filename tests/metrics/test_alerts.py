"""promtool plays stories to the chart's rules. Their series come from the operator's own collectors."""

import re

import pytest
import yaml

from drawbar_api.units import format_time
from drawbar_operator.metrics.vitals import Vitals
from e2e.cluster.paths import CHECKOUT
from e2e.prometheus import RULES
from tests.metrics.builders import check, condition, expect, history, job, registry, troubled

ALERTS = {
    rule["alert"]: rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]
}
FIRING = 'count by (alertname) (ALERTS{alertstate="firing"})'
SAVE_FAILED = [condition("Checkpointing", "SaveFailed")]
SLOW = {"worker": 2, "node": "n2", "slowdown": 1.5}
LOOK = "See: drawbar status -n team llama"


def of_job(changes, spec=None):
    """`changes` are to a healthy job's status, and may depend on the time."""
    return lambda now: registry(
        [job(now, spec=spec, **(changes(now) if callable(changes) else changes))], now
    )


def of_operator(change):
    def scrape(now):
        vitals = Vitals()
        vitals.leader.set(1)
        change(vitals, now)
        return registry([], now, vitals)

    return scrape


# An alert, the last minute at which all is quiet, the one by which it alone fires, and its story.
TROUBLE = [
    ("OperatorDown", 4, 6, of_operator(lambda vitals, now: vitals.leader.set(0))),
    ("OperatorErrors", 14, 18, of_operator(lambda vitals, now: vitals.errors.inc(now // 60))),
    ("WatchStuck", 18, 20, of_operator(lambda vitals, now: vitals.stuck_watches.inc(now // 600))),
    ("AgentsRefused", 14, 18, of_operator(lambda v, now: v.agent_refusals.labels("version").inc(now))),
    ("JobFailed", 2, 4, of_job(lambda now: {"phase": "Failed"} if now > 200 else {})),
    ("JobCrashLooping", 16, 18, of_job(lambda now: {"restarts": {"failures": now // 360}})),
    ("JobNotStarting", 28, 30, of_job({"phase": "Starting", "progress": None})),
    ("JobNotStarting", 28, 30, of_job(lambda now: {"phase": ("Starting", "Recovering")[now > 900]})),
    ("JobStalled", 24, 30, of_job({"progress": {"step": 5}})),
    ("LossNotFinite", 0, 2, of_job({"progress": {"loss": "nan"}})),
    ("LossNotFinite", 0, 2, of_job({"progress": {"loss": "inf"}})),
    ("CheckpointFailing", 4, 6, of_job({"conditions": SAVE_FAILED})),
    ("CheckpointOld", 118, 120, of_job({"checkpoint": None})),
    ("CheckpointOld", 178, 180, of_job({"checkpoint": {"time": format_time(0)}})),
    ("GoodputLow", 178, 184, of_job(lambda now: {"control": {"keptSeconds": 0.75 * now}})),
    ("Straggler", 8, 10, of_job({"straggler": SLOW})),
    ("JobShrunk", 58, 60, of_job({"placement": {"workers": 3}})),
    ("JobQueuedLong", 358, 360, of_job({"phase": "Queued", "placement": None})),
]


def long_queued(now):
    return {"control": {"seconds": {"Queued": 10 * now, "Suspended": 10 * now}}}


CALM = {
    "a healthy job": of_job({}),
    "a job that is not meant to save": of_job({"checkpoint": None}, spec={"checkpoint": None}),
    "a script that reports no steps": of_job({"progress": None}),
    "a job that was long queued and suspended": of_job(long_queued),
    "a suspended job whose last save failed": of_job(
        {"phase": "Suspended", "placement": None, "conditions": SAVE_FAILED, "progress": {"step": 5}}
    ),
    "a job that has succeeded": of_job({"phase": "Succeeded", "checkpoint": None, "progress": {"step": 5}}),
    "a disruption every minute and a failure every hour": of_job(
        lambda now: {"restarts": {"disruptions": now // 60, "failures": now // 3600}}
    ),
}


def play(folder, scrapes, **checks):
    check(folder, {"interval": "2m", "input_series": history(scrapes, RULES.read_text()), **checks}, [RULES])


def scraped(story, minutes):
    return [{"a": story(60 * minute)} for minute in range(0, minutes + 1, 2)]


@pytest.mark.parametrize(("alert", "quiet", "fires", "story"), TROUBLE, ids=[case[0] for case in TROUBLE])
def test_trouble_raises_its_alert_in_time_and_no_other(tmp_path, alert, quiet, fires, story):
    checks = [expect(FIRING, quiet, []), expect(FIRING, fires, [({"alertname": f"Drawbar{alert}"}, 1)])]
    play(tmp_path, scraped(story, fires), promql_expr_test=checks)


@pytest.mark.parametrize("story", CALM)
def test_no_alert_in_four_hours_for(tmp_path, story):
    ever = expect('count_over_time(ALERTS{alertstate="firing"}[5h])', 240, [])
    play(tmp_path, scraped(CALM[story], 240), promql_expr_test=[ever])


def test_an_operator_that_cannot_be_scraped_is_down(tmp_path):
    scrapes = [*scraped(of_job({}), 2), {}, {}, {}, {}]
    play(
        tmp_path, scrapes, promql_expr_test=[expect(FIRING, 10, [({"alertname": "DrawbarOperatorDown"}, 1)])]
    )


def test_an_alert_names_its_job_and_is_one_alert_whichever_operator_leads(tmp_path):
    leaders = ["a"] * 15 + ["ab"] + ["b"] * 15
    scrapes = [
        {instance: registry([troubled(120 * tick)], 120 * tick) for instance in instances}
        for tick, instances in enumerate(leaders)
    ]
    slow = "Worker 2 of team/llama, on n2, computes 1.5 times as long as the others."
    expected = {
        "DrawbarJobShrunk": ({"severity": "info"}, LOOK),
        "DrawbarStraggler": ({"severity": "warning", "worker": "2", "node_name": "n2"}, slow),
    }
    checks = [
        {
            "eval_time": "60m",
            "alertname": name,
            "exp_alerts": [
                {
                    "exp_labels": labels | {"job_namespace": "team", "job_name": "llama"},
                    "exp_annotations": ALERTS[name]["annotations"] | {"description": description},
                }
            ],
        }
        for name, (labels, description) in expected.items()
    ]
    play(tmp_path, scrapes, alert_rule_test=checks)


def test_every_alert_has_a_story_and_a_row_in_the_manual():
    assert {f"Drawbar{alert}" for alert, *_ in TROUBLE} == ALERTS.keys()
    rows = re.findall(
        r"^\| `(Drawbar\w+)` \| (\w+)", (CHECKOUT / "docs/metrics.md").read_text(), re.MULTILINE
    )
    assert dict(rows) == {name: rule["labels"]["severity"] for name, rule in ALERTS.items()}
