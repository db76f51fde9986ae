"""One attempt on this worker: starts its ranks, acts on the judge's verdicts, and leaves nothing behind."""

import asyncio
import contextlib
import dataclasses
import os
import time
from collections.abc import Callable

from drawbar import link
from drawbar.agent import causes, judge, output, processes, rendezvous, reports
from drawbar.agent.command import parse_python
from drawbar.agent.environment import rank_environment
from drawbar.agent.rank import RankProcess
from drawbar.agent.stopwatch import TICK_SECONDS, Stopwatch
from drawbar.agent.warm import WarmProcess
from drawbar_api import wire

_EXIT_HANDLER_SECONDS = 30  # for a program that has failed; a thread that never ends could hold it for ever
_SWEEP_SECONDS = 60
_OOM_MEMORY_SECONDS = 30


class Attempt:
    def __init__(self, directive: wire.Directive, warm: WarmProcess, on_change: Callable[[], None]) -> None:
        assert directive.attempt and directive.program
        self.plan, self._program = directive.attempt, directive.program
        self.state: wire.State = "Running"
        self._directive, self._warm, self._tell_agent = directive, warm, on_change
        self._terminating = self._halted = self._superseded = False
        self._is_python = parse_python(self._program.command) is not None
        self._ranks: dict[int, RankProcess] = {}
        self._terminated: set[int] = set()
        self._failure: wire.Failure | None = None
        self._barrier: wire.BarrierOutcome | None = None
        self._changed = asyncio.Event()
        self._clock = Stopwatch()
        self._marks: dict[str, tuple[object, float]] = {}
        self._oom_kills, self._oom_at = processes.oom_kills(), -float("inf")
        self._stop_at: float | None = None

    def instruct(self, directive: wire.Directive, terminating: bool) -> None:
        named = directive.attempt and directive.attempt.number
        self._halted |= named != self.plan.number or directive.exit is not None
        self._superseded = named not in (None, self.plan.number) or directive.exit is not None or terminating
        self._directive, self._terminating = directive, terminating
        self._changed.set()

    def reaped(self, pid: int, code: int) -> None:
        for rank in self._ranks.values() if self.state == "Running" else ():
            rank.read_notices()
            if rank.pid == pid:
                rank.ended(code, self._recent_oom_kill())
        self._changed.set()

    def report(self) -> wire.Report:
        states = [rank.state for rank in self._ranks.values()]
        steps = max((state.progress.step for state in states if state.progress), default=None)
        summary = reports.summarize(states, self._since("step", steps))
        return dataclasses.replace(
            summary, attempt=self.plan.number, state=self.state, barrier=self._barrier, failure=self._failure
        )

    async def run(self) -> None:
        plan = self.plan
        output.log(f"attempt {plan.number} starts, as worker {plan.worker} of {plan.workers}")
        while not self._halted and (verdict := self._look()) in ("Wait", "Terminate"):
            if verdict == "Terminate":
                self._terminate()
            self._tell_agent()
            await self._pause(TICK_SECONDS)
        stall = await self._diagnose("Hang" if self._halted else verdict)
        await self._end(stall)
        if stall is not None:
            # Peers should show where they wait before they lose these ranks.
            await self._until(lambda: self._superseded, 1)
        if not await self._until(lambda: not self._kill_all(), _SWEEP_SECONDS):
            raise RuntimeError(f"processes {self._kill_all()} of attempt {plan.number} outlive SIGKILL")

    def _look(self) -> judge.Verdict:
        barrier = self._directive.barrier
        agreed = any(rank.state.stopped for rank in self._ranks.values())
        if self._stop_at is None and (self._terminating or agreed or (barrier and barrier.stop)):
            self._stop_at = self._clock()
        orders = link.Orders(self._directive.checkpointing, barrier, self._terminating)
        if self._stop_at is None and self._warm.ready:
            self._fork_missing(orders)
        for rank in self._ranks.values():
            rank.order(orders)
            if rank.leaving and rank.leaving.code and not rank.state.stopped and self._stop_at is None:  # noqa: SIM102
                if self._since(f"leaving {rank.number}", None) > _EXIT_HANDLER_SECONDS:
                    rank.exit = rank.exit or rank.leaving
        if not self._since("second", int(self._clock())):
            self._recent_oom_kill()
        ranks = [rank.view() for rank in self._ranks.values() if not rank.never_forked]
        if not ranks:
            return "Wait" if self._stop_at is None else "End"
        elapsed = self._elapsed()
        self._answer_barrier(elapsed)
        verdict = judge.verdict(ranks, elapsed, self._directive)
        if verdict == "End" and self._is_winding_down(elapsed):
            return "Wait"
        return verdict

    def _fork_missing(self, orders: link.Orders) -> None:
        count = self._program.ranks
        for index in range(count):
            if index in self._ranks:
                if not self._ranks[index].never_forked or self._since("forked", None) < TICK_SECONDS:
                    continue
                self._ranks[index].close()
            environment = rank_environment(self.plan, count, index, self._directive.checkpointing)
            if interface := rendezvous.interface_towards(self.plan.master_addr):
                environment["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", interface)
            prefix = f"[rank {environment['RANK']}] " if count > 1 else ""
            self._ranks[index] = RankProcess(self._warm, environment, orders, prefix, self._changed.set)

    def _elapsed(self) -> judge.Elapsed:
        states = [rank.state for rank in self._ranks.values()]
        return judge.Elapsed(
            since_start=self._clock(),
            since_attach=self._since("attach", any(state.run == "attached" for state in states)),
            since_sign=self._since("sign", [judge.sign_of_life(state) for state in states]),
            since_stop=None if self._stop_at is None else self._clock() - self._stop_at,
        )

    def _since(self, name: str, value: object) -> float:
        """Seconds since `value` last changed."""
        now = self._clock()
        if name not in self._marks or self._marks[name][0] != value:
            self._marks[name] = value, now
        return now - self._marks[name][1]

    def _answer_barrier(self, elapsed: judge.Elapsed) -> None:
        if barrier := self._directive.barrier:
            ranks = [rank.view() for rank in self._ranks.values()]
            answer = judge.answer_barrier(barrier, ranks, elapsed, self._directive.start_timeout)
            self._barrier = answer or self._barrier

    def _terminate(self) -> None:
        for rank in self._ranks.values():
            if rank.pid and rank.pid not in self._terminated and rank.state.run == "absent":
                self._terminated.add(rank.pid)
                # A shell passes no signal on. Python's loader workers must outlive its handler.
                rank.terminate(whole_group=not self._is_python)

    def _is_winding_down(self, elapsed: judge.Elapsed) -> bool:
        """A wrapper has died of SIGTERM, and the script under it is still handling its own."""
        in_grace = (elapsed.since_stop or 0) < self._directive.grace_period
        return in_grace and not self._is_python and any(map(processes.group_exists, self._terminated))

    def _recent_oom_kill(self) -> bool:
        if (count := processes.oom_kills()) != self._oom_kills:
            self._oom_kills, self._oom_at = count, self._clock()
        return self._clock() - self._oom_at < _OOM_MEMORY_SECONDS

    async def _diagnose(self, verdict: judge.Verdict) -> wire.Failure | None:
        limits = self._directive
        hang_limit = judge.hang_limit([rank.view() for rank in self._ranks.values()], limits)
        what = {
            "Hang": f"made no progress for {hang_limit:g}s",
            "StartTimeout": f"made no progress towards a first step for {limits.start_timeout:g}s",
            "GraceOver": f"did not stop within the grace period of {limits.grace_period:g}s",
        }.get(verdict)
        if what is None or not self._ranks or (self._halted and not limits.hung):
            return None
        output.log(f"the ranks {what}; their stacks follow")
        dumping = [rank for rank in self._ranks.values() if rank.dump_stacks()]
        await self._until(lambda: all(rank.has_dumped() for rank in dumping), 3)
        reason = "GracePeriodExceeded" if verdict == "GraceOver" else verdict
        return causes.stall(reason, what, [rank.view() for rank in self._ranks.values()], time.time())

    async def _end(self, stall: wire.Failure | None) -> None:
        ranks = list(self._ranks.values())
        dying = [rank for rank in ranks if rank.is_dying()]
        await self._until(lambda: all(rank.exit for rank in dying), 5)
        for rank in ranks:
            rank.read_notices()
            rank.read_link()
            if rank.leaving and rank.leaving.code:
                rank.exit = rank.exit or rank.leaving
            rank.close()
        if stall is None:
            self._kill_all()
        # From here on, an exit is the agent's doing.
        exits = {rank.number: rank.exit for rank in ranks}
        failed = [rank for rank in ranks if rank.exit and rank.exit.code]
        await self._until(lambda: all(rank.relay.is_drained() for rank in failed), 0.5)
        views = [dataclasses.replace(rank.view(), exit=exits[rank.number]) for rank in ranks]
        if ranks:
            self._answer_barrier(self._elapsed())
        stopping = self._stop_at is not None
        self.state, self._failure = judge.outcome(views, stopping, self._halted, stall)
        cause = f": {self._failure.message}" if self._failure else ""
        self._tell_agent()
        output.log(f"attempt {self.plan.number} {self.state.lower()}{cause}")

    def _kill_all(self) -> list[int]:
        return processes.kill_descendants(sparing=[self._warm.pid or 0])

    async def _until(self, condition: Callable[[], bool], seconds: float) -> bool:
        began = self._clock()
        while not condition():
            if (waited := self._clock() - began) > seconds:
                return False
            await self._pause(min(0.005 + waited / 10, TICK_SECONDS))
        return True

    async def _pause(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()
        self._changed.clear()
