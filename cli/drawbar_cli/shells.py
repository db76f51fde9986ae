"""What a shell in a job's command hides from Drawbar."""

import re
from collections.abc import Iterator, Sequence

from drawbar_api.spec import JobSpec

_LAUNCHES = re.compile(r"(?<![\w.-])(torchrun|torch\.distributed\.(run|launch)|accelerate launch)(?![\w.-])")


def shell_remarks(spec: JobSpec) -> Iterator[str]:
    line = _shell_line(spec.command or ())
    if spec.launch == "PerPod" and line and not re.search(r"\b(exec|trap)\b", line):
        yield (
            "a shell may keep SIGTERM from the training, which then cannot save at a planned stop: "
            "put exec before its last command"
        )
    ranks = spec.workers.count * spec.workers.ranks
    if spec.launch == "PerRank" and ranks > 1 and (launcher := _LAUNCHES.search(line)):
        yield f"each of the {ranks} ranks starts its own {launcher[0]}: remove it, or set launch: PerPod"


def _shell_line(command: Sequence[str]) -> str:
    is_shell = command and re.search(r"(^|/)(ba|da|z)?sh$", command[0])
    lines = (command[at + 1] for at, word in enumerate(command[:-1]) if re.fullmatch(r"-[a-z]*c[a-z]*", word))
    return next(lines, "") if is_shell else ""
