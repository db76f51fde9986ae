"""What a manifest that was written for a cluster means on one machine. No I/O."""

import glob
import re
import shlex
from collections.abc import Mapping
from typing import Any

from drawbar.agent.command import expand
from drawbar_api.job import InvalidJob, TrainingJob, parse_job
from drawbar_api.names import VOLUME_ROOT
from drawbar_api.spec import EnvVar, JobSpec
from drawbar_api.units import format_time

# Where a path can begin: not in `s3://checkpoints`, `~/checkpoints` or `"$HOME"/checkpoints`.
_VOLUME = re.compile(rf"""((?:^|[\s=,:(\[<>])['"]?){VOLUME_ROOT}(?![\w.-])""")
_CLUSTER_ONLY = (
    "image",
    "podTemplate",
    "priorityClassName",
    "ttlSecondsAfterFinished",
    "workers.resources",
    "workers.spares",
    "recovery.replaceStragglers",
)


def localize(job: TrainingJob, volume: str, uid: str, now: float, home: str = "~") -> TrainingJob:
    """A new job with no past, whose paths on the volume lead into the folder `volume`."""
    spec = job.spec.to_json()
    spec["workers"]["spares"], spec["recovery"]["replaceStragglers"] = 0, False
    # Commands and variables are yet to be expanded, and the folder's name must come through that.
    literal = volume.replace("$", "$$")
    for variable in spec["env"]:
        if "value" in variable:
            variable["value"] = _moved(variable["value"], literal)
    if job.spec.command:
        literal = literal if job.spec.launch == "PerPod" else re.sub(r"(\$\(\w+\))", r"$\1", volume)
        spec["command"] = [_moved(word, literal) for word in job.spec.command]
    if job.spec.train:
        data, model = spec["train"]["data"], spec["train"]["model"]
        if "files" in data:
            data["files"] = [
                _path(pattern, glob.escape(volume), glob.escape(home)) for pattern in data["files"]
            ]
        for part, field in ((data, "tokenizer"), (model, "pretrained")):
            if field in part:
                part[field] = _path(part[field], volume, home)
    metadata = {"name": job.metadata.name, "namespace": job.metadata.namespace}
    metadata |= {"uid": uid, "creationTimestamp": format_time(now)}
    return parse_job({"apiVersion": job.api_version, "kind": job.kind, "metadata": metadata, "spec": spec})


def _path(text: str, volume: str, home: str) -> str:
    return home + text[1:] if text.startswith("~/") else _moved(text, volume)


def _moved(text: str, volume: str) -> str:
    def move(match: re.Match[str]) -> str:
        inside_code = re.search(r"""[\s'"]""", text[: match.end()])
        if inside_code and shlex.quote(volume) != volume:
            raise InvalidJob(
                f"the name of --dir would need quoting to stand for {VOLUME_ROOT} in {text[:200]!r}: "
                "choose a folder with a plain name, or use DRAWBAR_CHECKPOINT_DIR there"
            )
        return match[1] + volume

    return _VOLUME.sub(move, text)


def ignored_fields(spec: JobSpec) -> list[str]:
    given = spec.model_dump(mode="json", exclude_defaults=True)

    def is_given(path: str) -> bool:
        value: Any = given
        for key in path.split("."):
            value = (value or {}).get(key)
        return value is not None

    return list(filter(is_given, _CLUSTER_ONLY))


def resolve_env(env: list[EnvVar], known: Mapping[str, str], caller: Mapping[str, str]) -> dict[str, str]:
    """`known` and then `env`, whose values may refer to what comes before them, as in a container."""
    variables = dict(known)
    for entry in env:
        if "=" in entry.name or "\0" in entry.name + (entry.value or ""):
            raise InvalidJob(f"spec.env: {entry.name!r} cannot be an environment variable")
        if entry.value_from is None:
            variables[entry.name] = expand(entry.value or "", variables)
        elif entry.name in caller:
            variables[entry.name] = caller[entry.name]
        elif not any(
            isinstance(source, dict) and source.get("optional") for source in entry.value_from.values()
        ):
            raise InvalidJob(
                f"spec.env: {entry.name!r} has a valueFrom, which needs a cluster: "
                "set that variable in your shell, and it is passed on"
            )
    return variables
