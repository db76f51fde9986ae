"""The warm process. It does the imports once, then forks a rank at each of the agent's requests.

A rank is forked twice over, so that the agent adopts it: the agent reaps it, it dies with the agent,
and the warm process can be replaced while it runs.
"""

import contextlib
import faulthandler
import gc
import json
import os
import signal
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from drawbar import link
from drawbar.agent import interpreter, processes, rendezvous
from drawbar.agent.command import PythonCommand, cannot_run, expand_command, parse_python
from drawbar.agent.early_settings import set_before_torch
from drawbar.agent.preload import PreloadError, preload
from drawbar_api import names, wire

CONTROL_FD, PROGRAM_FD = 3, 4


@dataclass(frozen=True)
class Notice:
    """From a rank's launcher to the agent, through a pipe that the user's program knows nothing of."""

    pid: int | None = None
    failure: wire.Failure | None = None  # the program could not be started
    leaving: int | None = None  # the program has ended with this code; its exit handlers are to come


def main(agent: int) -> NoReturn:
    os.setsid()  # conda's Python cannot ask posix_spawn for this
    processes.die_with(agent)
    processes.set_name("drawbar-warm")
    with os.fdopen(PROGRAM_FD, "rb") as file:
        program = wire.decode(wire.Program, file.read())
    python = parse_python(program.command)
    failure = unsafe = None
    if python is not None:
        gc.disable()
        try:
            unsafe = preload(program, python)
        except PreloadError as error:
            failure = error.failure
        # Frozen objects are never scanned again, so ranks neither copy their pages nor pay for them at exit.
        gc.freeze()
        gc.enable()
        rendezvous.skip_connect_backoff()
    if unsafe:
        print(f"drawbar: ranks will start as new interpreters, because {unsafe}")
    notices = _serve(agent)
    command = expand_command(program.command, os.environ)
    python = python and parse_python(command)
    failure = failure or (_missing_gpu() if python else None)
    if failure is None and python and not unsafe and _can_stand_in(python):
        _run_python(command, python, notices)
    _notify(notices, Notice(failure=failure or _exec(command)))
    os._exit(1)


def _serve(agent: int) -> int:
    """Returns only in a rank, with the pipe for its notices."""
    sys.stdout.flush()
    with socket.socket(fileno=CONTROL_FD) as control:
        control.send(b"ready")
        while True:
            request, descriptors, _, _ = socket.recv_fds(control, 1 << 16, 3)
            if not request:
                os._exit(0)
            if _fork_for(agent):
                break
            for descriptor in descriptors:
                os.close(descriptor)
    output, link_end, notices = descriptors
    os.set_inheritable(notices, False)
    _notify(notices, Notice(pid=os.getpid()))
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.set_inheritable(link_end, True)
    end = socket.socket(fileno=link_end)
    os.environ.update(json.loads(request), **{link.LINK_ENV: link.address(end)})
    end.detach()
    return notices


def _fork_for(agent: int) -> bool:
    if middle := os.fork():
        os.waitpid(middle, 0)
        return False
    middle = os.getpid()
    if os.fork():
        os._exit(0)
    os.setsid()
    while os.getppid() == middle:
        time.sleep(0.0005)
    processes.die_with(agent)
    return True


def _notify(notices: int, notice: Notice) -> None:
    try:
        os.write(notices, wire.encode(notice))
    except BrokenPipeError:
        os._exit(1)  # the attempt is over


def _can_stand_in(python: PythonCommand) -> bool:
    if module := interpreter.shadowed_module(python):
        print(f"drawbar: starting a new interpreter, because a file of yours hides the module {module}")
        return False
    if "torch" in sys.modules and (name := set_before_torch(python)):
        print(
            f"drawbar: starting a new interpreter, because the script sets {name} before it imports torch; "
            "set it in spec.env for faster restarts"
        )
        return False
    return python.kind != "script" or os.access(python.target, os.R_OK)


def _run_python(command: tuple[str, ...], python: PythonCommand, notices: int) -> NoReturn:
    rank = os.getpid()
    processes.set_name(f"rank-{os.environ['RANK']}")
    faulthandler.register(link.STACKS_SIGNAL, file=2)
    interpreter.reseed()
    sys.orig_argv = list(command)
    code = interpreter.run(python)
    if os.getpid() == rank:
        with contextlib.suppress(OSError):
            os.write(notices, wire.encode(Notice(leaving=code)))
    sys.exit(code)


def _exec(command: tuple[str, ...]) -> wire.Failure:
    """Returns only if the command cannot be run."""
    program = command[0]
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        if (python := parse_python(command)) and python.kind == "script":
            program = python.target
            Path(program).open().close()
        os.execvp(command[0], command)
    except (OSError, ValueError) as error:
        return wire.Failure("CannotRun", cannot_run(program, error), time.time(), fatal=True)


def _missing_gpu() -> wire.Failure | None:
    """Asks NVML or looks for devices: starting CUDA would forbid the script its own forks and settings."""
    if os.environ.get(names.GPUS_ENV, "0") in ("", "0") or os.environ.get(names.SIMULATED_GPUS_ENV) == "1":
        return None
    message = "workers.gpusPerWorker asks for GPUs, but "
    torch = sys.modules.get("torch")
    if torch and not torch.backends.cuda.is_built():
        return wire.Failure("NoGpu", message + "this torch was built without CUDA", time.time(), fatal=True)
    # Not /dev/nvidiactl, which NVIDIA's libraries create even where there is no GPU.
    devices = [*Path("/dev").glob("nvidia[0-9]*"), *Path("/dev").glob("dxg")]
    if torch.cuda.device_count() if torch else devices:
        return None
    # Not fatal: another node may do.
    return wire.Failure("NoGpu", message + "this worker finds none", time.time())
