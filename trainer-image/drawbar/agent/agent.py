"""Follows the operator's latest directive, one attempt after another, until told to exit."""

import asyncio
import dataclasses
import os
import signal

from drawbar.agent import output, processes
from drawbar.agent.attempt import Attempt
from drawbar.agent.channel import Channel
from drawbar.agent.rendezvous import ReservedPort
from drawbar.agent.warm import WarmProcess
from drawbar_api import wire

TERMINATED_EXIT_CODE = 128 + signal.SIGTERM
_GOODBYE_SECONDS = 2.5


class Agent:
    def __init__(self) -> None:
        self._directive = wire.Directive()
        self._terminating = self._was_busy = False
        self._attempt: Attempt | None = None
        self._port = ReservedPort()
        self._changed = asyncio.Event()
        self._channel = Channel(os.environ, self._report, self._follow)
        self._warm = WarmProcess(self._instruct)

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        processes.adopt_orphans()
        loop.add_signal_handler(signal.SIGCHLD, self._reap)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._terminate)
        async with asyncio.TaskGroup() as tasks:
            dialling = tasks.create_task(self._channel.run())
            await self._run_attempts()
            await self._channel.say_goodbye(_GOODBYE_SECONDS if self._was_busy else 0)
            dialling.cancel()
        loop.remove_signal_handler(signal.SIGCHLD)
        return TERMINATED_EXIT_CODE if self._directive.exit is None else self._directive.exit

    async def _run_attempts(self) -> None:
        while self._directive.exit is None and not self._terminating:
            plan, latest = self._directive.attempt, self._attempt.plan.number if self._attempt else 0
            if plan and self._directive.program and plan.number > latest:
                self._port = self._port.successor(taken=plan.master_port)
                self._attempt = Attempt(self._directive, self._warm, self._channel.tell_news)
                await self._attempt.run()
            else:
                await self._changed.wait()
                self._changed.clear()

    def _report(self) -> wire.Report:
        program = self._warm.program
        return dataclasses.replace(
            self._attempt.report() if self._attempt else wire.Report(),
            prepared=program.revision if program and self._warm.ready else None,
            port=self._port.number,
            terminating=self._terminating,
        )

    def _follow(self, directive: wire.Directive) -> None:
        self._directive = directive
        if directive.program and directive.exit is None and not self._terminating:
            self._warm.prepare(directive.program)
        self._instruct()

    def _terminate(self) -> None:
        if not self._terminating:
            self._terminating = True
            self._was_busy = self._attempt is not None and self._attempt.state == "Running"
            if self._was_busy:
                output.log("asked to terminate: stopping the ranks first")
            self._instruct()

    def _reap(self) -> None:
        for pid, code in processes.reap():
            if pid == self._warm.pid:
                self._warm.reaped(code)
                self._instruct()
            elif self._attempt is not None:
                self._attempt.reaped(pid, code)

    def _instruct(self) -> None:
        if self._attempt is not None:
            self._attempt.instruct(self._directive, self._terminating)
        self._changed.set()
        self._channel.tell_news()
