"""What the panels show. That all of them have data from a real job is in e2e/test_metrics.py."""

import re
from collections import Counter

import pytest

from drawbar_operator.metrics.jobs import HELP, PREFIX
from e2e.prometheus import RULES, dashboards, panel_queries
from tests.metrics.builders import check, expect, history, job, page, registry, troubled

QUERIES = panel_queries(dashboards())
LLAMA = {"job_namespace": "team", "job_name": "llama"}
STRAGGLER = {"worker": "2", "node_name": "n2"}


def check_panels(folder, scrapes, expected):
    """`expected` is by dashboard, panel and legend: a number, or pairs of labels and a number."""
    by_key = {(q.dashboard.removeprefix("drawbar-"), q.panel, q.legend): q for q in QUERIES}
    checks = [
        expect(by_key[key].filled("team", "llama"), 10, shown if isinstance(shown, list) else [({}, shown)])
        for key, shown in expected.items()
    ]
    series = history([{}, scrapes], " ".join(query.expression for query in QUERIES))
    check(folder, {"interval": "10m", "input_series": series, "promql_expr_test": checks})


@pytest.mark.parametrize("operators", ["a", "ab"], ids=["one leader", "two leaders' series overlap"])
def test_panels_show_preemptions_resizes_spares_and_stragglers(tmp_path, operators):
    waiting = job(600, "waits", phase="Queued", placement=None, progress=None, control={"phaseSince": 480})
    jobs = [troubled(600), job(600, "calm"), waiting]
    reasons = [({"reason": "Killed"}, 1), ({"reason": "Preempted"}, 2), ({"reason": "Resized"}, 3)]
    expected = {
        ("overview", "Jobs running", ""): 2,
        ("overview", "Jobs queued", ""): 1,
        ("overview", "GPUs held", ""): 24 + 40,
        ("overview", "GPUs waited for", ""): 40,
        ("overview", "Tokens a second", ""): 18_000,
        ("overview", "Longest wait in the queue", "wait"): 120,
        ("overview", "Preemptions and resizes", "preempted"): 2,
        ("overview", "Preemptions and resizes", "resized"): 3,
        ("overview", "Elastic jobs and spares", "workers that running jobs lack"): 1,
        ("overview", "Elastic jobs and spares", "spares"): 1,
        ("overview", "Elastic jobs and spares", "spares wanted"): 2,
        ("overview", "Stragglers", "{{job_namespace}}/{{job_name}} {{node_name}}"): [
            (LLAMA | STRAGGLER, 1.5)
        ],
        ("overview", "Avoided nodes", "{{reason}}"): [({"reason": "NodeLost"}, 2)],
        ("job", "Phase", "{{phase}}"): [({"phase": "Running"}, 1)],
        ("job", "Progress", ""): 0.006,
        ("job", "Restarts by reason", "{{reason}}"): reasons,
        ("job", "Workers and spares", "workers"): 3,
        ("job", "Workers and spares", "workers wanted"): 4,
        ("job", "Workers and spares", "spares"): 0,
        ("job", "Workers and spares", "spares wanted"): 1,
        ("job", "Straggler", "{{worker}} {{node_name}}"): [(STRAGGLER, 1.5)],
    }
    check_panels(tmp_path, {name: registry(jobs, 600) for name in operators}, expected)


def test_a_healthy_job_shows_that_nothing_is_wrong_rather_than_no_data(tmp_path):
    expected = {
        ("overview", "Preemptions and resizes", "preempted"): 0,
        ("overview", "Restarts by reason", "{{reason}}"): 0,
        ("overview", "Avoided nodes", "{{reason}}"): 0,
        ("job", "Restarts by reason", "{{reason}}"): 0,
        ("job", "Straggler", "{{worker}} {{node_name}}"): 1,
        ("job", "Avoided nodes", "{{reason}}"): 0,
    }
    check_panels(tmp_path, {"a": registry([job(600)], 600)}, expected)


def test_panels_and_alerts_use_every_metric_and_none_that_does_not_exist():
    offered = set(re.findall(r"^# TYPE (drawbar_\w+)", page(troubled()), re.MULTILINE))
    text = RULES.read_text() + " ".join(query.expression for query in QUERIES)
    used = {name.removesuffix("_bucket") for name in re.findall(r"drawbar_\w+", text)}
    assert {PREFIX + name for name in HELP} <= used <= offered


@pytest.mark.parametrize("board", dashboards(), ids=lambda board: board["uid"])
def test_panels_tile_the_grid_and_use_the_chosen_data_source(board):
    boxes = [panel["gridPos"] for panel in board["panels"]]
    cells = Counter(
        (box["x"] + across, box["y"] + down)
        for box in boxes
        for across in range(box["w"])
        for down in range(box["h"])
    )
    height = max(box["y"] + box["h"] for box in boxes)
    assert cells == {(x, y): 1 for x in range(24) for y in range(height)}
    assert len({panel["id"] for panel in board["panels"]}) == len(boxes)
    assert {panel["datasource"]["uid"] for panel in board["panels"] if "targets" in panel} == {
        "${datasource}"
    }
