"""The operator's own health."""

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)


class Vitals:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.leader = Gauge("drawbar_operator_leader", "1 while it holds the Lease.", registry=registry)
        self.agents = Gauge("drawbar_operator_agents", "Agents connected.", registry=registry)
        self.agent_refusals = Counter(
            "drawbar_operator_agent_refusals", "Connections refused.", ["reason"], registry=registry
        )
        self.api_requests = Counter(
            "drawbar_operator_api_requests",
            "Requests to the API server, watches aside. Code 0: no answer.",
            ["method", "resource", "code"],
            registry=registry,
        )
        self.errors = Counter("drawbar_operator_errors", "Passes that ended in an error.", registry=registry)
        self.stuck_watches = Counter(
            "drawbar_operator_stuck_watches", "Times that a watch was found behind.", registry=registry
        )
        self.pass_seconds = Histogram(
            "drawbar_operator_pass_duration_seconds", "One pass over one job.", registry=registry
        )
        self.placement_seconds = Histogram(
            "drawbar_operator_placement_duration_seconds", "One pass over the queue.", registry=registry
        )
        for reason in ("unauthenticated", "malformed", "oversized", "version"):
            self.agent_refusals.labels(reason)
