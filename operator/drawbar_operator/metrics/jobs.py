"""Each job's metrics, read from its live status at every scrape, so that they go when it does."""

from collections.abc import Callable, Iterable

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from drawbar_api.job import TrainingJob


class JobCollector(Collector):
    def __init__(self, jobs: Callable[[], Iterable[TrainingJob]]) -> None:
        self._jobs = jobs

    def collect(self) -> Iterable[Metric]:
        step = GaugeMetricFamily("drawbar_job_step", "Steps completed.", labels=["job_namespace", "job_name"])
        for job in self._jobs():
            if job.status.progress:
                step.add_metric([job.metadata.namespace, job.metadata.name], job.status.progress.step)
        return [step]
