"""A model's configuration and tokenizer, kept in a manifest so that an export needs no hub."""

import base64
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Mapping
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
    with tempfile.TemporaryDirectory() as scratch:
        for path in map(Path, other_files):
            if not _is_allowed(path.name):
                raise ValueError(f"{path.name!r} is code, or not a name that a model's file may have")
            shutil.copyfile(path, Path(scratch, path.name))
        for part in (config, tokenizer):
            if part is not None:
                part.save_pretrained(scratch)
        if generation_config is not None:
            # Its save_pretrained refuses settings that published models have, and that load well.
            generation_config.to_json_file(Path(scratch, "generation_config.json"))
        files = {
            path.relative_to(scratch).as_posix(): path.read_bytes()
            for path in sorted(Path(scratch).rglob("*"))
            if path.is_file() and path.suffix != ".py"
        }
    described = json.loads(files.pop("config.json"))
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


def _is_allowed(name: str) -> bool:
    """A model folder may hold code, and a checkpoint must not be able to plant any."""
    return bool(_FILE_NAME.fullmatch(name)) and not name.endswith(".py")
