"""Finds the files of a model or a tokenizer: in a folder, or on the Hugging Face hub."""

import functools
import os
import shutil
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from drawbar import FatalError, lookups
from drawbar.train.cache import made_once

# The small files come apart from the weights, so that bad data is found before a long download.
SETTINGS = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
MORE_TEMPLATES = "additional_chat_templates"  # such as one for conversations with tools


def fetch(name: str, revision: str | None, patterns: list[str], cache: Path) -> Path:
    lookups.refresh(Path(name))
    if Path(name).is_dir():
        return Path(name).absolute()
    if name.startswith(("/", ".")):
        raise FatalError("ModelNotFound", f"{name} is not a folder in this worker")

    def download(folder: Path) -> None:
        # A pod may have no home to write in.
        os.environ.setdefault("HF_XET_CACHE", str(cache / "xet"))
        scratch = folder / ".cache"
        get = functools.partial(
            huggingface_hub.snapshot_download,
            name,
            revision=revision,
            local_dir=folder,
            cache_dir=scratch / "hub",
        )
        try:
            get(allow_patterns=patterns, ignore_patterns=["*/*"])
            if (folder / "chat_template.jinja").exists():
                get(allow_patterns=[f"{MORE_TEMPLATES}/*.jinja"])
        except RevisionNotFoundError:
            raise FatalError("ModelNotFound", f"{name} has no revision {revision}") from None
        except (RepositoryNotFoundError, HFValidationError):
            raise FatalError(
                "ModelNotFound",
                f"{name} is neither a folder nor a model that the hub will serve. "
                "A gated or private model needs HF_TOKEN in env, from an account that has access",
            ) from None
        shutil.rmtree(scratch, ignore_errors=True)

    return made_once(cache, "hub", [name, revision, patterns], f"downloading {name}", download)
