"""Jobs with a status, and what the operator's endpoint says of them."""

import json
import re
from collections import defaultdict

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from drawbar_api.job import parse_job
from drawbar_api.units import format_time
from drawbar_operator.metrics.jobs import JobCollector
from drawbar_operator.metrics.vitals import Vitals
from e2e.jobs import merged
from e2e.prometheus import promtool


def condition(kind, reason):
    return {"type": kind, "status": "False", "reason": reason, "lastTransitionTime": format_time(0)}


def job(now=1000, name="llama", spec=None, **status):
    """Four workers and a spare, which have trained a step a second from time 1 and have just saved."""
    healthy = {
        "phase": "Running",
        "attempt": 1,
        "startTime": format_time(1),
        "placement": {"workers": 4, "spares": 1, "spans": {"rack": 2}, "nvlink": "All", "gds": "Some"},
        "progress": {"step": now, "totalSteps": 10**5, "loss": "2.5", "tokensPerSecond": 9000},
        "checkpoint": {"step": now, "path": "p", "time": format_time(now), "bytes": 7, "io": "direct"},
        "control": {"phaseSince": 1, "keptSeconds": now},
    }
    wanted = {
        "command": ["train"],
        "workers": {"count": 4, "min": 2, "spares": 1, "gpusPerWorker": 8},
        "checkpoint": {"claimName": "c"},
    }
    return parse_job(
        {
            "apiVersion": "drawbar.dev/v1alpha1",
            "kind": "TrainingJob",
            "metadata": {"name": name, "namespace": "team"},
            "spec": merged(wanted, spec or {}),
            "status": merged(healthy, status),
        }
    )


def troubled(now=1000):
    """Has a series of every metric."""
    return job(
        now,
        progress={"validationLoss": "2.75"},
        placement={"workers": 3, "spares": 0},
        restarts={"failures": 1, "disruptions": 5, "reasons": {"Killed": 1, "Preempted": 2, "Resized": 3}},
        lastInterruption={"time": format_time(1), "reason": "Killed", "lostSteps": 6, "recoverySeconds": 0.5},
        straggler={"worker": 2, "node": "n2", "slowdown": 1.5},
        avoidedNodes=[{"node": node, "reason": "NodeLost", "until": format_time(now)} for node in "ab"],
    )


def registry(jobs, now=1000, vitals=None):
    if vitals is None:
        vitals = Vitals()
        vitals.leader.set(1)
    vitals.registry.register(JobCollector(lambda: jobs, lambda: now))
    return vitals.registry


def page(*jobs, now=1000):
    return generate_latest(registry(jobs, now)).decode()


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def selector(name, labels):
    return name + "{" + ",".join(f"{key}={json.dumps(value)}" for key, value in labels.items()) + "}"


def history(scrapes, queries):
    """promtool's input for these queries, from each interval's registries by the operator's instance."""
    named = set(re.findall(r"\w+", queries))
    values = defaultdict(dict)
    for tick, by_instance in enumerate(scrapes):
        for instance, scraped in by_instance.items():
            for sample in (sample for family in scraped.collect() for sample in family.samples):
                if sample.name in named:
                    values[sample.name, instance, *sample.labels.items()][tick] = float(sample.value)

    def word(known, tick):
        if tick in known:
            return repr(known[tick])
        return "stale" if tick - 1 in known else "_"

    return [
        {
            "series": selector(name, dict(labels, job="drawbar", instance=instance)),
            "values": " ".join(word(known, tick) for tick in range(len(scrapes))),
        }
        for (name, instance, *labels), known in values.items()
    ]


def expect(expression, minute, results):
    """`results` are pairs of labels and a value."""
    expected = [{"labels": selector("", labels), "value": value} for labels, value in results]
    return {"expr": expression, "eval_time": f"{minute}m", "exp_samples": expected}


def check(folder, test, rules=()):
    document = {"rule_files": list(map(str, rules)), "evaluation_interval": test["interval"], "tests": [test]}
    (folder / "test.yaml").write_text(json.dumps(document))
    promtool("test", "rules", folder / "test.yaml")
