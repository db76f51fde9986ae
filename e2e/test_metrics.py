"""A real Prometheus follows a job through a failure. The stories of the alerts are in tests/metrics/."""

import math
import re
import time

import pytest

from e2e.cluster import wait_for
from e2e.jobs import gpus, leader
from e2e.prometheus import RULES, dashboards, fetch, panel_queries, promtool, running_prometheus

NAME = "7b.scraped"
FORGERY = 'x"} 1\ndrawbar_forged 1\n# {{ $labels }} \\'


@pytest.fixture
def port(cluster):
    pod = wait_for("a leading operator", lambda: leader(cluster))["metadata"]["name"]
    with cluster.port_forward(f"pod/{pod}", 8080, "drawbar-system") as forwarded:
        yield forwarded


@pytest.fixture
def prometheus(port, tmp_path):
    with running_prometheus(tmp_path, port, RULES) as running:
        yield running


def series(metric, matcher=""):
    return f'drawbar_job_{metric}{{job_namespace="default", job_name="{NAME}", {matcher}}}'


def has_data(prometheus, query, since):
    expression = query.filled("default", NAME)
    if query.instant:
        points = [found["value"] for found in prometheus.query(expression)]
    else:
        points = [
            point for found in prometheus.over(expression, since, time.time()) for point in found["values"]
        ]
    return any(math.isfinite(float(value)) for _, value in points)


def test_every_panel_has_data_for_a_job_that_fails_and_recovers(jobs, port, prometheus):
    def value(metric, matcher=""):
        return prometheus.value(series(metric, matcher))

    started = time.time()
    spec = {"workers": gpus(2), "checkpoint": {"everySteps": 10}, "recovery": {"preload": ["drawbar.run"]}}
    job = jobs.train(NAME, env={"TEXT": FORGERY}, script="talkative.py", **spec)
    job.wait_phase("Running")
    wait_for("a checkpoint to be scraped", lambda: value("checkpoint_size_bytes"))
    assert (value("attempt"), value("failures_total")) == (1, 0)

    job.touch("crash")
    status = job.wait("to recover", lambda status: status["lastInterruption"]["recoverySeconds"] >= 0)
    last = status["lastInterruption"]
    assert "# {{ $labels }}" in last["logTail"]
    wait_for("a later checkpoint to be scraped", lambda: value("checkpoint_step") > last["step"] + 10)
    wait_for("the new attempt's speed", lambda: value("tokens_per_second"))
    assert value("restarts_total", f'reason="{last["reason"]}"') == value("failures_total") == 1
    assert value("last_recovery_duration_seconds") == last["recoverySeconds"]
    assert (value("attempt"), value("gpus"), value("domains", 'level="node"')) == (2, 8, 2)
    assert value("checkpoint_info", 'io=~"direct|buffered"') == 1
    assert value("time_spent_seconds", 'use="recovering"') > 0 and 0 < value("goodput_ratio") < 1

    boards = dashboards()
    assert [query for query in panel_queries(boards) if not has_data(prometheus, query, started)] == []
    for variable in (v for board in boards for v in board["templating"]["list"] if v["type"] == "query"):
        matcher, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        offered = prometheus.get(
            f"label/{label}/values", **{"match[]": matcher.replace("$job_namespace", "default")}
        )
        assert {"job_namespace": "default", "job_name": NAME}[label] in offered
    assert not prometheus.query('ALERTS{alertstate="firing"}')

    job.touch("fatal")
    assert "drawbar_forged" in job.wait_phase("Failed")["message"]
    failed = f'ALERTS{{alertname="DrawbarJobFailed", alertstate="firing", job_name="{NAME}"}}'
    wait_for("the alert", lambda: prometheus.query(failed))
    assert (value("restarts_total", 'reason="BadData"'), value("gpus")) == (1, 0)
    page = fetch(f"http://127.0.0.1:{port}/metrics")
    assert "drawbar_forged" not in page
    promtool("check", "metrics", input=page)
    promtool("check", "rules", RULES)
    assert {rule["health"] for group in prometheus.get("rules")["groups"] for rule in group["rules"]} == {
        "ok"
    }

    job.delete()
    wait_for("its series and its alert to go", lambda: not prometheus.query(f'{{job_name="{NAME}"}}'))
    assert prometheus.value("drawbar_operator_leader") == 1
