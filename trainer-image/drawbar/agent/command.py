"""What a command's words mean, and whether a fork of this interpreter can stand in for it."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

# The warm process is started with the same options. Any other option gets a fresh interpreter.
_OPTIONS = {"-u", "-B", "-O", "-OO"}


def expand(text: str, variables: Mapping[str, str]) -> str:
    """As Kubernetes does: `$(NAME)` is the variable if there is one, and `$$` is `$`."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[1] is None else variables.get(m[1], m[0]), text)


def expand_command(command: Sequence[str], variables: Mapping[str, str]) -> tuple[str, ...]:
    """Like a container's command, except that a `$$` which escapes no reference stays, for shells."""
    return tuple(re.sub(r"\$?\$\(\w+\)", lambda m: expand(m[0], variables), word) for word in command)


def cannot_run(program: str, error: OSError | ValueError) -> str:
    cause = error.strerror if isinstance(error, OSError) else error
    if isinstance(error, FileNotFoundError) and shutil.which(program):
        cause = "its #! line names an interpreter that does not exist, or the file has Windows line endings"
    return f"cannot run {program}: {cause}"


class PythonCommand(NamedTuple):
    options: tuple[str, ...]
    kind: Literal["script", "-m", "-c"]
    target: str
    arguments: tuple[str, ...]

    def first_path(self) -> str:
        """What the interpreter would put first in `sys.path`."""
        if self.kind == "script":
            return str(Path(self.target).resolve().parent)
        return str(Path.cwd()) if self.kind == "-m" else ""


def parse_python(command: Sequence[str]) -> PythonCommand | None:
    if not _is_this_interpreter(command[0]):
        return None
    words = list(command[1:])
    options = []
    while words and words[0] in _OPTIONS:
        options.append(words.pop(0))
    match words:
        case ["-m", module, *arguments]:
            return PythonCommand(tuple(options), "-m", module, tuple(arguments))
        case ["-c", code, *arguments]:
            return PythonCommand(tuple(options), "-c", code, tuple(arguments))
        case [script, *arguments] if script.endswith(".py") and not script.startswith("-"):
            return PythonCommand(tuple(options), "script", script, tuple(arguments))
    return None


def _is_this_interpreter(program: str) -> bool:
    found = shutil.which(program)
    if found is None or not Path(found).samefile(sys.executable):
        return False
    # Virtual environments share one executable, and differ in the folder that it is reached through.
    folders = [Path(path).absolute().parent for path in (found, sys.executable)]
    return folders[0].samefile(folders[1]) or not any(
        os.access(folder.parent / "pyvenv.cfg", os.F_OK) for folder in folders
    )
