"""Feeds the lifecycle, and does what it decides, until the job has finished or is stopped."""

import asyncio
import contextlib
import os
import secrets
import signal
import time
from dataclasses import replace
from pathlib import Path

from drawbar.agent import processes
from drawbar.agent.command import cannot_run
from drawbar.agent.rendezvous import ReservedPort
from drawbar_api import wire
from drawbar_api.status import JobStatus
from drawbar_cli.local.display import Display
from drawbar_cli.local.launch import LOOPBACK, Launch, with_this_interpreter
from drawbar_cli.local.workers import Workers
from drawbar_operator.channel.server import AgentServer
from drawbar_operator.lifecycle import Create, Decision, Delete, Need, Offer, Pod, Problem, World, decide
from drawbar_operator.placement import Grant, Slot, Wait
from drawbar_operator.pods.worker import Gang
from drawbar_operator.revisions import pod_revision

NODE = "localhost"
_TICK_SECONDS = 0.5
_REMEMBERED_SECONDS = 60  # how long a worker that has gone is kept, for its last report


class Driver:
    def __init__(self, launch: Launch, display: Display, private: Path, lock: int | None) -> None:
        self._launch, self._display, self._private = launch, display, private
        self._job = launch.job
        self._news = asyncio.Event()
        self._workers = Workers(lock, display.write, self._news.set)
        self._server = AgentServer(self._identify, lambda _: self._news.set())
        self._tokens: dict[str, str] = {}
        self._offer: Offer | None = None
        self._blocker: Problem | None = None
        self._listening_since = self._decided_at = time.time()
        # A socket's path is limited to about 100 bytes, and the temporary folder's may be longer.
        self._socket = f"/proc/{os.getpid()}/fd/{os.open(private, os.O_DIRECTORY)}/agents"

    async def run(self) -> JobStatus:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                loop.add_signal_handler(number, self._stop, number)
        listener = await asyncio.start_unix_server(
            self._server.serve, self._socket, limit=wire.MAX_REPORT_BYTES
        )
        keeping_alive = asyncio.create_task(self._server.keep_alive())
        try:
            while not self._is_over():
                self._news.clear()
                self._pass()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._news.wait(), 0 if self._is_over() else _TICK_SECONDS)
            return self._job.status
        finally:
            keeping_alive.cancel()
            listener.close()
            self._workers.close()
            self._server.close()

    def _is_over(self) -> bool:
        at_rest = self._job.status.finished or self._job.status.phase == "Suspended"
        return at_rest and all(pod.finished for pod in self._workers.pods.values())

    def _stop(self, number: int) -> None:
        job = self._job
        if job.spec.suspend and number == signal.SIGINT:
            self._display.say("Killing the workers")
            processes.kill_descendants()
        elif not job.spec.suspend and not job.status.finished:
            self._display.say("Stopping. Press Ctrl-C again to kill the workers without waiting for them")
            metadata = job.metadata.model_copy(update={"generation": job.metadata.generation + 1})
            spec = job.spec.model_copy(update={"suspend": True})
            self._job = job.model_copy(update={"metadata": metadata, "spec": spec})
        self._news.set()

    async def _identify(self, token: str) -> str | None:
        return self._tokens.get(token)

    def _pass(self) -> None:
        now = time.time()
        if now - self._decided_at > 10 * _TICK_SECONDS:
            self._listening_since = now  # after Ctrl-Z or a suspended machine, the silence was ours
        self._decided_at = now
        self._forget_old_workers(now)
        pods = [self._with_report(pod) for pod in self._workers.pods.values()]
        world = World(self._job, pods, now, self._listening_since, self._offer, self._blocker)
        decision = decide(replace(world, volume_root=str(self._launch.volume)))
        self._job = self._job.model_copy(update={"status": decision.status})
        self._act(decision)
        self._display.show(decision.status, decision.events)
        offer = self._answer(decision.need) if decision.need else None
        if decision.actions or offer != self._offer or decision.status.phase != world.job.status.phase:
            self._news.set()
        self._offer = offer

    def _forget_old_workers(self, now: float) -> None:
        for pod in list(self._workers.pods.values()):
            if pod.gone and pod.exit and now - pod.exit.time > _REMEMBERED_SECONDS:
                del self._workers.pods[pod.id]
                self._server.forget(pod.id)

    def _with_report(self, pod: Pod) -> Pod:
        link = self._server.links.get(pod.id)
        if link is None:
            return pod
        return replace(pod, report=link.report, heard_at=link.heard_at, connected=link.writer is not None)

    def _answer(self, need: Need) -> Offer:
        """Placement, where every index has its own GPUs on the one node."""
        allotment = self._launch.allotment
        slots = tuple(need.workers.get(index, Slot(NODE)) for index in range(len(allotment.devices)))
        if self._job.status.control.suspect:
            return Offer(need, Wait("OneMachine", "there is no other machine to try"))
        if all(slot.pod for slot in slots):
            return Offer(need, None, allotment.summary)
        pods = self._workers.pods.values()
        if any(not pod.finished and pod.name != slots[pod.index or 0].pod for pod in pods):
            return Offer(need, Wait("Leaving", "waiting for an old worker to end", soon=True))
        return Offer(need, Grant(slots), allotment.summary, serial=f"{len(self._tokens):x}")

    def _act(self, decision: Decision) -> None:
        for agent, directive in decision.directives.items():
            if program := directive.program:
                program = replace(program, command=with_this_interpreter(program.command))
            self._server.direct(agent, replace(directive, program=program))
        for action in decision.actions:
            if isinstance(action, Delete):
                self._workers.delete(action.name, action.grace)
        if wanted := [action for action in decision.actions if isinstance(action, Create)]:
            port = ReservedPort().release()
            for action in wanted:
                self._create(action, port)

    def _create(self, action: Create, port: int) -> None:
        index, size = action.index or 0, len(self._launch.allotment.devices)
        token, token_file = secrets.token_hex(), self._private / f"token-{index}"
        self._tokens[token] = action.name
        if self._job.spec.launch == "PerRank":
            token_file.write_text(token)
            command, environment = self._launch.agent(index, self._socket, token_file)
        else:
            command, environment = self._launch.per_pod(
                index, Gang("", size, self._job.status.attempt + 1), port
            )
        pod = Pod(action.name, action.name, index, NODE, pod_revision(self._job.spec), time.time(), LOOPBACK)
        try:
            self._workers.start(pod, command, environment, f"[worker {index}] " if size > 1 else "")
        except (OSError, ValueError) as error:
            self._blocker = Problem("CannotRun", cannot_run(command[0], error), fatal=True)
