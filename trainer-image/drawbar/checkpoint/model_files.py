"""A model's configuration and tokenizer, kept in a manifest so that an export needs no hub."""

import base64
import json
import os
import re
import shutil
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from drawbar.checkpoint.errors import Damaged, malformed

KEY = "huggingface"
_FILE_NAME = re.compile(r"(additional_chat_templates/)?\w[\w.-]*")
_LARGEST_IN_ALL = 512 << 20


def describe_model(
    config: Any,
    tokenizer: Any = None,
    generation_config: Any = None,
    *,
    other_files: Iterable[str | os.PathLike[str]] = (),
) -> dict[str, Any]:
    """Metadata for a checkpoint, from which `export` makes a complete model folder.

    `other_files`, such as a processor's settings, are copied into that folder under their own names.
    """

    def write(folder: Path) -> None:
        for part in (config, tokenizer):
            if part is not None:
                part.save_pretrained(str(folder))

    return describe_written(write, generation_config, [Path(path) for path in other_files])


def describe_written(
    write: Callable[[Path], None], generation_config: Any, others: list[Path]
) -> dict[str, Any]:
    """The same, where `write` puts config.json and the tokenizer into a folder that holds `others`."""
    _check_others(others)
    with tempfile.TemporaryDirectory() as scratch:
        for path in others:
            shutil.copyfile(path, Path(scratch, path.name))
        write(Path(scratch))
        if generation_config is not None:
            # Its save_pretrained refuses settings that published models have, and that load well.
            generation_config.to_json_file(Path(scratch, "generation_config.json"))
        files = {
            path.relative_to(scratch).as_posix(): path.read_bytes()
            for path in sorted(Path(scratch).rglob("*"))
            if path.is_file() and path.suffix != ".py"
        }
    described = json.loads(files.pop("config.json"))
    _check_total(map(len, files.values()))
    packed = {name: base64.b64encode(zlib.compress(content, 1)).decode() for name, content in files.items()}
    return {KEY: {"config": described, "files": packed}}


def saved_config(metadata: Mapping[str, Any]) -> dict[str, Any] | None:
    with malformed("the saved configuration"):
        return dict(metadata[KEY]["config"]) if KEY in metadata else None


def saved_files(metadata: Mapping[str, Any]) -> dict[str, bytes]:
    files = {}
    room = _LARGEST_IN_ALL
    with malformed("the saved tokenizer"):
        for name, packed in metadata.get(KEY, {}).get("files", {}).items():
            if not _is_allowed(name):
                raise Damaged(f"{name!r} is not the name of a tokenizer's file")
            inflater = zlib.decompressobj()
            try:
                files[name] = inflater.decompress(base64.b64decode(packed), room + 1)
            except zlib.error as error:
                raise ValueError(error) from None
            room -= len(files[name])
            if room < 0 or not inflater.eof:
                raise Damaged(f"the saved {name} is cut short, or the files exceed {_LARGEST_IN_ALL:,} bytes")
    return files


def _check_others(paths: list[Path]) -> None:
    """Now, since the export that would refuse them may come weeks later."""
    for name, count in Counter(path.name for path in paths).items():
        if not _is_allowed(name):
            raise ValueError(f"{name!r} is code, weights, or not a name that a model's file may have")
        if count > 1:
            raise ValueError(f"{count} of the files are named {name!r}")
    _check_total(path.stat().st_size for path in paths)


def _check_total(sizes: Iterable[int]) -> None:
    if (total := sum(sizes)) > _LARGEST_IN_ALL:
        raise ValueError(f"the model's files take {total:,} bytes, and the limit is {_LARGEST_IN_ALL:,}")


def _is_allowed(name: str) -> bool:
    """A checkpoint must not be able to plant code in a model folder, or files that pass for its weights."""
    return bool(_FILE_NAME.fullmatch(name)) and not name.endswith((".py", ".safetensors", ".index.json"))
