"""Whether one job may create pods now, and when to ask the API server again."""

from drawbar_api.job import TrainingJob
from drawbar_operator.control.context import Context
from drawbar_operator.kube import preflight
from drawbar_operator.kube.cache import StoredJob
from drawbar_operator.kube.client import ApiError
from drawbar_operator.lifecycle import Problem

_RECHECK_SECONDS = 5
_LONGEST_PAUSE = 30
# A quota goes on counting a lost pod for a moment, and that must not cost the survivors their pods.
_QUIET_REFUSALS = 4


class Clearance:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.cleared: preflight.Cleared | None = None  # the latest spec that passed
        self._problem: Problem | None = None
        self._generation = 0
        self._recheck_at = 0.0
        self._refusals = 0
        self._refused: tuple[Problem, float] | None = None

    async def refresh(self, stored: StoredJob, waiting: bool, now: float) -> None:
        """A job that was cleared is checked again only while it waits, never on its way to a recovery."""
        job = stored.job
        edited = job.metadata.generation != self._generation
        if not edited and (now < self._recheck_at or not (waiting or self._problem)):
            return
        if edited:
            self._refusals, self._refused = 0, None
        try:
            await self._check(stored)
            self._problem = None
        except preflight.Blocked as blocked:
            self._problem = blocked.problem
        except ApiError as error:
            if not error.is_server_fault:
                raise
            # A webhook that is down, say. Ranks can still be restarted in the pods that exist.
            self._problem = preflight.refusal(error)
        self._generation = job.metadata.generation
        final = self._problem is not None and self._problem.fatal
        self._recheck_at = float("inf") if final else now + _RECHECK_SECONDS

    async def _check(self, stored: StoredJob) -> None:
        context, job = self._context, stored.job
        if stored.invalid:
            raise preflight.Blocked(Problem("InvalidSpec", stored.invalid, fatal=True))
        if problem := context.folders.claim(job):
            raise preflight.Blocked(problem)
        cleared = self.cleared
        if cleared is None or cleared.job.metadata.generation != job.metadata.generation:
            cleared = await preflight.clear(context.api, job, context.pod_settings)
        self.cleared = cleared
        self.cleared = await preflight.with_volumes(context.api, cleared)

    def blocker(self, job: TrainingJob, now: float) -> Problem | None:
        if self._refused and now < self._refused[1]:
            return self._refused[0]
        return self._problem or preflight.kueue_objection(job) or self._predecessor(job)

    def _predecessor(self, job: TrainingJob) -> Problem | None:
        """Starting now would fence off the last checkpoint of a deleted job of the same name."""
        if job.status.attempt or job.spec.checkpoint is None:
            return None
        cache, metadata = self._context.cache, job.metadata
        for uid in cache.pods_by_job.keys() - cache.jobs.keys():
            for owned in cache.pods_by_job[uid].values():
                pod, node = owned.pod, cache.nodes.get(owned.pod.node)
                saving = pod.started and not (pod.gone or pod.exit) and node and node.ready
                if saving and (owned.namespace, owned.job_name) == (metadata.namespace, metadata.name):
                    return Problem(
                        "EarlierJobStopping", "the pods of an earlier job of this name are stopping"
                    )
        return None

    def note_refusal(self, error: ApiError, has_survivors: bool, now: float) -> None:
        self._refusals += 1
        may_pass = has_survivors or error.is_server_fault
        if not may_pass or self._refusals > _QUIET_REFUSALS:
            self._refused = preflight.refusal(error), now + min(2**self._refusals, _LONGEST_PAUSE)

    def note_creation(self) -> None:
        self._refusals = 0
