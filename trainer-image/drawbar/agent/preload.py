"""The imports that the warm process does ahead, and whether it is still safe to fork after them.

Modules that a script imported in one attempt are not added for the next: many read the rank or the
script's own settings from the environment as they load, and would keep the wrong values.
"""

import contextlib
import importlib
import os
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

from drawbar.agent.command import PythonCommand
from drawbar_api import wire

DEFAULT_MODULES = (
    "torch",
    "numpy.random",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "drawbar.checkpoint",
    "drawbar.run",
)
# OpenBLAS starts its threads as it loads, and asking whether there is a GPU would start CUDA.
_FORK_SAFE_SETTINGS = {"OPENBLAS_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
_FORK_SAFE_THREADS = {"jemalloc_bg_thd"}  # pyarrow's allocator, which has fork handlers


class PreloadError(Exception):
    def __init__(self, module: str, error: BaseException) -> None:
        self.failure = wire.Failure(
            "PreloadFailed",
            f"recovery.preload: importing {module} failed with {type(error).__name__}: {error}",
            time.time(),
            log_tail="".join(traceback.format_exception(error)),
            fatal=True,
        )


def preload(program: wire.Program, command: PythonCommand) -> str | None:
    """Returns why ranks must not be forked from this process, if there is a reason."""
    with _fork_safe_settings():
        if program.preload and program.train is not None:
            # Last, so that no file there hides a module of the trainer's. It stays, for their later imports.
            sys.path.append(command.first_path())
            _import_each(program.preload)
        elif program.preload is not None:
            _import_named(program.preload, command)
        try:
            if program.preload is None:
                _import_defaults()
            if program.train is not None and program.preload != ():
                importlib.import_module("drawbar.train.preload").preload(program.train)
        except Exception as error:
            # If it matters, the ranks meet the same error, and report it as their own.
            return f"the imports failed with {type(error).__name__}: {error}"
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return "the imports started CUDA"
    if threads := _other_threads():
        return f"the imports started threads ({', '.join(threads)})"
    return None


def _import_defaults() -> None:
    for module in DEFAULT_MODULES:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(module)


def _import_named(modules: tuple[str, ...], command: PythonCommand) -> None:
    folder = command.first_path()
    sys.path.insert(0, folder)
    _import_each(modules)
    sys.path.remove(folder)


def _import_each(modules: tuple[str, ...]) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except BaseException as error:
            raise PreloadError(module, error) from None


@contextlib.contextmanager
def _fork_safe_settings() -> Iterator[None]:
    added = {name: value for name, value in _FORK_SAFE_SETTINGS.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def _other_threads() -> list[str]:
    names = set()
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if task.name != str(os.getpid()):
                names.add((task / "comm").read_text(errors="replace").strip())
    return sorted(names - _FORK_SAFE_THREADS)
