"""Processes that stand for pods. This module is their kubelet."""

import asyncio
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from drawbar.agent import output, processes
from drawbar_api import wire
from drawbar_operator.lifecycle import Exit, Pod


class Workers:
    def __init__(
        self, lock: int | None, write: Callable[[bytes], None], on_change: Callable[[], None]
    ) -> None:
        self.pods: dict[str, Pod] = {}
        self._running: dict[int, tuple[str, subprocess.Popen[bytes], output.Relay]] = {}
        self._lock, self._write, self._on_change = lock, write, on_change
        self._loop = asyncio.get_running_loop()
        processes.adopt_orphans()
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)

    def start(self, pod: Pod, command: Sequence[str], environment: Mapping[str, str], prefix: str) -> None:
        parent = os.getpid()

        def like_a_container() -> None:
            processes.adopt_orphans()
            processes.die_with(parent, signal.SIGTERM)  # a planned stop, even if we are killed

        lines, log = os.pipe()
        relay = output.Relay(lines, prefix, self._write)
        try:
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # The folder stays locked for as long as anything may write to it.
                pass_fds=() if self._lock is None else (self._lock,),
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
                preexec_fn=like_a_container,
            )
        finally:
            os.close(log)
        self.pods[pod.id] = pod
        self._running[process.pid] = pod.id, process, relay

    def delete(self, name: str, grace: float) -> None:
        pod = self.pods[name]
        self.pods[name] = replace(pod, deleting=True, gone=pod.finished)
        self._signal(name, signal.SIGTERM)
        self._signal(name, signal.SIGCONT)
        self._loop.call_later(grace, self._signal, name, signal.SIGKILL)

    def _signal(self, name: str, number: int) -> None:
        for pid, (owner, _, _) in self._running.items():
            if owner == name:
                processes.send(pid, number)

    def _reap(self) -> None:
        for pid, code in processes.reap():
            if pid in self._running:
                name, process, relay = self._running.pop(pid)
                process.returncode = code
                self._finish(name, Exit(code if code >= 0 else 128 - code, time=time.time()), relay)

    def _finish(self, name: str, exit: Exit, relay: output.Relay) -> None:
        """Like a container's, its other processes end with the first."""
        left = processes.kill_descendants(sparing=self._running)
        if (left or not relay.is_drained()) and time.time() - exit.time < 5:
            self._loop.call_later(0.005, self._finish, name, exit, relay)
            return
        pod = self.pods[name]
        exit = replace(exit, message=relay.since(0)[-wire.MAX_LOG_TAIL :] if exit.code else "")
        self.pods[name] = replace(pod, exit=exit, finished=True, gone=pod.deleting)
        self._on_change()

    def close(self) -> None:
        self._loop.remove_signal_handler(signal.SIGCHLD)
        processes.end_descendants(seconds=10)
        output.flush(timeout=None)
