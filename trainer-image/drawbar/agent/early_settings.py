"""Finds variables that a script sets before it imports torch. In a forked rank, that would be too late."""

import ast
import itertools
import re
from pathlib import Path

from drawbar.agent.command import PythonCommand

# Those left out are read when they are needed.
_READ_AT_IMPORT = re.compile(
    r"\b(?!TORCH_NCCL_|TORCHELASTIC_|TORCH_HOME)((OMP_|MKL_|OPENBLAS_|TORCH|PYTORCH_)[A-Z0-9_]+|TMPDIR)\b"
)
_SETTERS = ("environ.setdefault", "environ.update", "putenv")


def set_before_torch(command: PythonCommand) -> str | None:
    try:
        source = _source(command)
        return first_early_setting(source) if _READ_AT_IMPORT.search(source.decode("latin-1")) else None
    except (OSError, SyntaxError, ValueError, RecursionError):  # running it will say more
        return None


def first_early_setting(source: bytes) -> str | None:
    for statement in itertools.takewhile(lambda each: not _imports_torch(each), ast.parse(source).body):
        for node in filter(_sets_variables, ast.walk(statement)):
            if found := _READ_AT_IMPORT.search(ast.unparse(node)):
                return found[0]
    return None


def _source(command: PythonCommand) -> bytes:
    if command.kind == "-c":
        return command.target.encode()
    if command.kind == "script":
        return Path(command.target).read_bytes()
    module = Path(*command.target.split("."))
    return (module / "__main__.py" if module.is_dir() else module.with_suffix(".py")).read_bytes()


def _imports_torch(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Import):
        return any(each.name.partition(".")[0] == "torch" for each in statement.names)
    return isinstance(statement, ast.ImportFrom) and (statement.module or "").partition(".")[0] == "torch"


def _sets_variables(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        return isinstance(node.ctx, ast.Store) and ast.unparse(node.value).endswith("environ")
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith(_SETTERS)
