"""Keeps two live jobs out of one folder of one claim. The runtime guards the other ways to share one."""

from collections.abc import Mapping

from drawbar_api.job import TrainingJob
from drawbar_operator.kube.cache import StoredJob
from drawbar_operator.lifecycle import Problem


class FolderClaims:
    def __init__(self, jobs: Mapping[str, StoredJob]) -> None:
        self._jobs = jobs
        self._holders: dict[tuple[str, str, str], str] = {}
        live = [stored.job for stored in jobs.values() if not stored.job.status.finished]
        for job in sorted(live, key=lambda j: (j.status.attempt == 0, j.metadata.creation_timestamp or "")):
            self.claim(job)

    def claim(self, job: TrainingJob) -> Problem | None:
        if job.spec.checkpoint is None or job.folder is None:
            return None
        key = (job.metadata.namespace, job.spec.checkpoint.claim_name, job.folder)
        holder = self._jobs.get(self._holders.get(key, ""))
        if holder and holder.job.metadata.uid != job.metadata.uid and not holder.job.status.finished:
            message = f"the job {holder.job.metadata.name} keeps its checkpoints in {job.folder}"
            return Problem("FolderInUse", message, fatal=True)
        self._holders[key] = job.metadata.uid
        return None

    def release(self, uid: str) -> None:
        self._holders = {key: holder for key, holder in self._holders.items() if holder != uid}
