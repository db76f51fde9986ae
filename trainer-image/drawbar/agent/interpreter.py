"""Makes a forked process look, to a Python program, like an interpreter that was started for it."""

import builtins
import os
import runpy
import signal
import sys
import types
from importlib.machinery import BuiltinImporter, PathFinder, SourceFileLoader
from pathlib import Path

from drawbar.agent.command import PythonCommand


def shadowed_module(command: PythonCommand) -> str | None:
    """A module that is loaded already, where a fresh interpreter would find the user's own file."""
    folder = Path(command.first_path()).absolute()
    if sys.flags.safe_path or not os.access(folder, os.R_OK) or not folder.is_dir():
        return None
    for name in {entry.name.partition(".")[0] for entry in folder.iterdir()} & sys.modules.keys():
        loaded = getattr(sys.modules[name], "__spec__", None)
        own = PathFinder.find_spec(name, [str(folder)])
        if loaded and loaded.has_location and own and own.has_location:  # noqa: SIM102
            if Path(str(own.origin)).resolve() != Path(str(loaded.origin)).resolve():
                return name
    return None


def reseed() -> None:
    """Forks share the state of the generators. Python's own is reseeded by the fork."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def run(command: PythonCommand) -> int:
    """Returns the exit code. The caller lets the interpreter end in the usual way."""
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={}, __loader__=BuiltinImporter)
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    sys.argv = [command.target if command.kind == "script" else command.kind, *command.arguments]
    if not sys.flags.safe_path:
        sys.path.insert(0, command.first_path())
    try:
        _execute(command, main)
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return (request.code or 0) & 0xFF
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _execute(command: PythonCommand, main: types.ModuleType) -> None:
    if command.kind == "-m":
        # The function that the interpreter itself calls for -m.
        runpy._run_module_as_main(command.target)  # type: ignore[attr-defined]
    elif command.kind == "-c":
        exec(compile(command.target, "<string>", "exec", dont_inherit=True), vars(main))
    else:
        path = Path(command.target).absolute()
        vars(main).update(
            __file__=str(path), __cached__=None, __loader__=SourceFileLoader("__main__", str(path))
        )
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(main))
