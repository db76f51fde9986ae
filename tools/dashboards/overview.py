"""The cluster: who holds the GPUs, who waits for them, and whether the operator is well."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from tools.dashboards import panels
from tools.dashboards.panels import counts, graph, stacked, stat

JOB = "{{job_namespace}}/{{job_name}}"


def each(metric: str, matcher: str = "", by: str = "") -> str:
    """One series for each job, also while two operators' series overlap after a change of leader."""
    matchers = ", ".join(filter(None, ['job_namespace=~"$job_namespace"', matcher]))
    labels = ", ".join(filter(None, ["job_namespace, job_name", by]))
    return f"max by ({labels}) (drawbar_job_{metric}{{{matchers}}})"


def is_in(phase: str) -> str:
    """1 or 0 for each job."""
    return each("phase", f'phase="{phase}"')


def or_zero(query: str) -> str:
    """For what a healthy cluster has no series of."""
    return f"{query} or on () 0 * max(drawbar_operator_leader)"


def restarts(reason: str) -> str:
    matcher = f'reason="{reason}"'
    return or_zero(f"sum({each('restarts_total', matcher)})")


def rate(metric: str, by: str = "") -> str:
    return f"sum by ({by}) (rate({metric}[$__rate_interval]))"


def of_operators(query: str) -> str:
    """For a metric that other programs have too."""
    return f"{query} and on (job, instance) drawbar_operator_leader"


def slowest(histogram: str) -> str:
    return f"histogram_quantile(0.99, {rate(f'drawbar_operator_{histogram}_duration_seconds_bucket', 'le')})"


def dashboard() -> Dashboard:
    gpus, waiting = each("gpus"), f"sum({each('desired_gpus')} * {is_in('Queued')})"
    kept, spent = each("time_spent_seconds", 'use="kept"'), each("time_spent_seconds", by="use")
    missing = f"sum(({each('desired_workers')} - {each('workers')}) * {is_in('Running')})"
    straggler = each("straggler_slowdown_ratio", by="worker, node_name")
    columns = {
        "Step": (each("step"), "locale"),
        "Loss": (each("loss"), "none"),
        "Tokens/s": (each("tokens_per_second"), "short"),
        "Goodput": (each("goodput_ratio"), "percentunit"),
        "Workers": (each("workers"), "none"),
        "GPUs": (gpus, "none"),
        "Failures": (each("failures_total"), "none"),
        "Disruptions": (each("disruptions_total"), "none"),
        "Checkpoint age": (f"time() - {each('checkpoint_timestamp_seconds')}", "s"),
    }
    rows = {
        "Now": [
            stat("Jobs running", f"sum({is_in('Running')})"),
            stat("Jobs queued", f"sum({is_in('Queued')})"),
            stat("GPUs held", f"sum({gpus})"),
            stat("GPUs waited for", waiting),
            stat("Tokens a second", f"sum({each('tokens_per_second')})"),
            stat(
                "Goodput",
                f"sum({kept}) / sum({spent})",
                "percentunit",
                "Over the life of the jobs that exist.",
            ),
            panels.job_table("Jobs", columns, f"{each('phase', by='phase')} == 1"),
        ],
        "Use": [
            stacked(counts("Jobs by phase", {"{{phase}}": f"sum by (phase) ({each('phase', by='phase')})"})),
            counts(
                "GPUs",
                {
                    "held": f"sum({gpus})",
                    "held by running jobs": f"sum({gpus} * {is_in('Running')})",
                    "waited for": waiting,
                },
            ),
            stacked(graph("Where the jobs' time went", {"{{use}}": f"sum by (use) ({spent})"}, "s")),
        ],
        "Sharing the cluster": [
            graph(
                "Longest wait in the queue",
                {"wait": f"max((time() - {each('phase_start_timestamp_seconds')}) * {is_in('Queued')})"},
                "s",
            ).min(0),
            counts(
                "Preemptions and resizes",
                {"preempted": restarts("Preempted"), "resized": restarts("Resized")},
                about="Over the life of the jobs that exist. Shrinking for another job counts as preempted.",
            ),
            counts(
                "Elastic jobs and spares",
                {
                    "workers that running jobs lack": missing,
                    "spares": f"sum({each('spares')})",
                    "spares wanted": f"sum({each('desired_spares')} * {is_in('Running')})",
                },
            ),
        ],
        "Faults": [
            stacked(
                counts(
                    "Restarts by reason",
                    {"{{reason}}": or_zero(f"sum by (reason) ({each('restarts_total', by='reason')})")},
                    about="Over the life of the jobs that exist.",
                    width=6,
                )
            ),
            counts(
                "Slowest recoveries",
                {JOB: f"topk(10, {each('last_recovery_duration_seconds')})"},
                "s",
                width=6,
            ),
            graph(
                "Stragglers",
                {f"{JOB} {{{{node_name}}}}": or_zero(straggler)},
                about="A slow worker's compute time per step over its peers'.",
                width=6,
            ),
            counts(
                "Avoided nodes",
                {"{{reason}}": or_zero(f"sum by (reason) ({each('avoided_nodes', by='reason')})")},
                about="A node counts once for each job that avoids it.",
                width=6,
            ),
        ],
        "The operator": [
            counts(
                "Leaders and agents",
                {
                    "leaders": "sum(drawbar_operator_leader)",
                    "agents connected": "sum(drawbar_operator_agents)",
                },
            ),
            graph(
                "99th percentile of a pass",
                {"one job": slowest("pass"), "the queue": slowest("placement")},
                "s",
            ),
            graph(
                "API requests",
                {"{{method}} {{code}}": rate("drawbar_operator_api_requests_total", "method, code")},
                "reqps",
            ),
            graph(
                "Trouble",
                {
                    "errors": rate("drawbar_operator_errors_total"),
                    "stuck watches": rate("drawbar_operator_stuck_watches_total"),
                    "agents refused": rate("drawbar_operator_agent_refusals_total"),
                },
                "ops",
            ).min(0),
            graph(
                "Memory",
                {"{{instance}}": of_operators("process_resident_memory_bytes")},
                "bytes",
            ).min(0),
            graph(
                "Processor cores",
                {"{{instance}}": of_operators(rate("process_cpu_seconds_total", "job, instance"))},
            ).min(0),
        ],
    }
    namespaces = panels.variable("job_namespace", "Namespace", "drawbar_job_attempt")
    return panels.board("drawbar-overview", "Drawbar / Overview", rows).with_variable(
        namespaces.multi(True).include_all(True).all_value(".*")
    )
