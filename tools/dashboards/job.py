"""One job: is it learning, where does its time go, and what is it running on?"""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from tools.dashboards import panels
from tools.dashboards.panels import counts, graph, stacked, stat, words


def series(metric: str, matcher: str = "") -> str:
    matchers = filter(None, ['job_namespace="$job_namespace"', 'job_name="$job_name"', matcher])
    return f"drawbar_job_{metric}{{{', '.join(matchers)}}}"


def one(metric: str, by: str = "") -> str:
    """Drops the operator's own labels, so that a new leader continues the same line."""
    return f"max by ({by}) ({series(metric)})" if by else f"max({series(metric)})"


def or_else(query: str, value: int) -> str:
    """For what a healthy job has no series of. Unlike `vector`, it ends when the job does."""
    return f"{query} or on () {value} * group({series('attempt')})"


def dashboard() -> Dashboard:
    age = f"time() - {one('checkpoint_timestamp_seconds')}"
    straggler = one("straggler_slowdown_ratio", "worker, node_name")
    rows = {
        "Now": [
            words("Phase", "{{phase}}", f"{one('phase', 'phase')} == 1"),
            stat("Progress", f"{one('step')} / {one('target_step')}", "percentunit"),
            stat("Goodput", one("goodput_ratio"), "percentunit", "Time in steps that were kept."),
            stat("Attempt", one("attempt")),
            stat("Checkpoint age", age, "s"),
            stat("Time in the queue", one("queued_seconds_total"), "s"),
            panels.phase_timeline(series("phase", 'phase="PHASE"')),
        ],
        "Training": [
            graph("Loss", {"training": one("loss"), "validation": one("validation_loss")}, "none"),
            graph("Step", {"step": one("step"), "newest checkpoint": one("checkpoint_step")}),
            graph("Tokens a second", {"tokens": one("tokens_per_second")}).min(0),
        ],
        "Interruptions": [
            stacked(graph("Where the time went", {"{{use}}": one("time_spent_seconds", "use")}, "s")),
            stacked(
                counts(
                    "Restarts by reason",
                    {"{{reason}}": or_else(one("restarts_total", "reason"), 0)},
                    about="Since the job was created. Preempted, Resized and Straggler are planned stops.",
                )
            ),
            counts(
                "Latest recovery", {"to the next step": one("last_recovery_duration_seconds")}, "s", width=4
            ),
            counts("Steps that it cost", {"made again": one("last_lost_steps")}, width=4),
        ],
        "Checkpoints": [
            graph("Age", {"age": age}, "s").min(0),
            counts("Time to write", {"duration": one("checkpoint_duration_seconds")}, "s"),
            counts("Size", {"size": one("checkpoint_size_bytes")}, "bytes", width=4),
            words("I/O path", "{{io}}", one("checkpoint_info", "io")).height(8),
        ],
        "Placement": [
            counts(
                "Workers and spares",
                {
                    "workers": one("workers"),
                    "workers wanted": one("desired_workers"),
                    "spares": one("spares"),
                    "spares wanted": one("desired_spares"),
                },
                about="An elastic job runs below its wanted size while no more can be had.",
            ),
            counts("Domains spanned", {"{{level}}": one("domains", "level")}),
            words(
                "Links", "NVLink: {{nvlink}}, GDS: {{gds}}", one("placement_info", "nvlink, gds"), 8
            ).height(8),
            graph(
                "Straggler",
                {"{{worker}} {{node_name}}": or_else(straggler, 1)},
                about="The slow worker's compute time per step over its peers'. 1 while none is named.",
                width=12,
            ),
            counts("Avoided nodes", {"{{reason}}": or_else(one("avoided_nodes", "reason"), 0)}, width=12),
        ],
    }
    of_namespace = 'drawbar_job_attempt{job_namespace="$job_namespace"}'
    return (
        panels.board(panels.JOB_DASHBOARD, "Drawbar / Job", rows)
        .with_variable(panels.variable("job_namespace", "Namespace", "drawbar_job_attempt"))
        .with_variable(panels.variable("job_name", "Job", of_namespace))
    )
