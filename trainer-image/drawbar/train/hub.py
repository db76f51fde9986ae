"""Finds the files of a model or a tokenizer: in a folder, or on the Hugging Face hub."""

import fnmatch
import functools
import glob
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import (
    HFValidationError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from drawbar import FatalError, lookups
from drawbar.train.cache import has_the_sizes_in, kept_beside, made_once
from drawbar.train.download import download
from drawbar.train.hub_errors import refusal
from drawbar.train.tokenizer import MORE_TEMPLATES
from drawbar.train.weight_files import absent_shards, indexed, used

# The small files come apart from the weights, so that bad data is found before a long download.
SETTINGS = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
_COMMIT = "COMMIT"  # names the commit that a downloaded folder came from
_SIZES = "SIZES"  # of weights. Earlier releases wrote none


def fetch_weights(name: str, revision: str | None, cache: Path) -> Path:
    """Those of the commit that gave the settings: a branch may have moved since, by weeks."""
    settings = fetch(name, revision, SETTINGS, cache)
    if Path(name).is_dir() or not (settings / _COMMIT).exists():  # earlier releases recorded none
        return fetch(name, revision, WEIGHTS, cache)
    advice = f", from which its settings were downloaded. Delete {settings} to get those it has now"
    commit = (settings / _COMMIT).read_text()
    shards = indexed(settings)
    unusual = [glob.escape(file) for file in shards if not _wanted(WEIGHTS, [file])]
    narrow = functools.partial(used, shards)
    return fetch(name, commit, WEIGHTS + unusual, cache, if_no_revision=advice, narrow=narrow)


def fetch(
    name: str,
    revision: str | None,
    patterns: list[str],
    cache: Path,
    *,
    if_no_revision: str = "",
    narrow: Callable[[list[str]], list[str]] = list,
) -> Path:
    """`narrow` picks among the files that match."""
    lookups.refresh(Path(name))
    if Path(name).is_dir():
        return Path(name).absolute()
    if name.startswith(("/", ".")):
        raise FatalError("ModelNotFound", f"{name} is not a folder in this worker")

    def wanted(files: list[str]) -> list[str]:
        return narrow(_wanted(patterns, files))

    def fill(draft: Path) -> None:
        # A pod may have no home to write in.
        os.environ.setdefault("HF_XET_CACHE", str(cache / "xet"))
        try:
            commit = download(name, revision, wanted, draft, kept_beside(draft))
        except RevisionNotFoundError:
            raise FatalError("ModelNotFound", f"{name} has no revision {revision}{if_no_revision}") from None
        except (OSError, HFValidationError) as error:
            words = refusal(error)
            if not (words or isinstance(error, RepositoryNotFoundError | HFValidationError)):
                raise
            raise FatalError(
                "ModelNotFound",
                f"{name} is neither a folder nor a model that the hub will serve. "
                "A gated or private model needs a valid HF_TOKEN in env, from an account that has access"
                + (f". The hub says: {words}" if words else ""),
            ) from None
        (draft / _COMMIT).write_text(commit)
        if patterns == SETTINGS:  # no sizes: people edit these, and a branch may have moved on
            return
        sizes = {file: (draft / file).stat().st_size for file in wanted(_files_in(draft))}
        if not sizes:
            problem = f"{name} has no safetensors at {commit}{if_no_revision}"
            raise FatalError("BadModel", f"train.model: {problem}. Weights are never read from pickles")
        if absent := absent_shards(draft):
            raise FatalError("BadModel", f"train.model: {name} has no {absent[0]}, which its index names")
        (draft / _SIZES).write_text(json.dumps(sizes))

    try:
        folder = made_once(cache, "hub", [name, revision, patterns], f"downloading {name}", fill, _is_whole)
    except OfflineModeIsEnabled:
        return _in_the_users_cache(name, revision, patterns)
    shutil.rmtree(kept_beside(folder), ignore_errors=True)
    return folder


def _is_whole(folder: Path) -> bool:
    """Offline, what is there is all that can be had."""
    if is_offline_mode() or not (folder / _SIZES).exists():
        return True
    # Earlier releases left out shards in subfolders.
    return has_the_sizes_in(folder / _SIZES) and not absent_shards(folder)


def _in_the_users_cache(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Used where it is. It may lack files, so a copy could not stand for a download."""
    for file in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        if isinstance(found := try_to_load_from_cache(name, file, revision=revision), str):
            folder = Path(found).parent.absolute()
            if _wanted(patterns, _files_in(folder)):
                return folder
    kind = "files" if patterns == SETTINGS else "weights"
    what = f"{kind} of {name}{f' at {revision}' if revision else ''}"
    raise FatalError("ModelNotFound", f"HF_HUB_OFFLINE is set, and Hugging Face's cache has no {what}")


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


def _wanted(patterns: list[str], files: list[str]) -> list[str]:
    found = [file for file in files if any(_matches(file, pattern) for pattern in patterns)]
    more = fnmatch.filter(files, f"{MORE_TEMPLATES}/*.jinja") if "chat_template.jinja" in found else []
    return found + more


def _matches(file: str, pattern: str) -> bool:
    """A star stays within its folder, and no name leads out of the model's."""
    is_inside = not {"", ".."} & set(file.split("/"))
    return is_inside and file.count("/") == pattern.count("/") and fnmatch.fnmatch(file, pattern)
