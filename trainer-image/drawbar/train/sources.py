"""What a job trains with, fetched and checked: the tokens, the model's config, and its description."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from drawbar.checkpoint.configs import as_given
from drawbar.checkpoint.model_files import describe_written
from drawbar.checkpoint.published import config_as_built
from drawbar.train import hub, pieces
from drawbar.train.cache import made_once, stamps
from drawbar.train.config import blaming_the_model, check_config, new_config, pretrained_config
from drawbar.train.corpus import Corpus, load_corpus
from drawbar.train.generation import generation_config
from drawbar.train.skeleton import build_skeleton
from drawbar.train.tokenizer import load_tokenizer
from drawbar.train.tokenizer_files import write_tokenizer
from drawbar_api.train import Train

_VERSION = 4  # raise it when the same input would give another description
# transformers writes neither again. llama.cpp converts from the first; a multimodal model needs the second.
_SENTENCEPIECE = [pieces.MODEL]
_PROCESSOR = ["processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"]


@dataclass(frozen=True)
class Sources:
    corpus: Corpus
    config: Any
    description: dict[str, Any]  # goes into each checkpoint, so that any of them can be exported


def gather_sources(spec: Train, cache: Path) -> Sources:
    """After the first time this reads a few small files from the cache, and needs no network."""
    model, named = spec.model, spec.data.tokenizer
    folder = hub.fetch(model.pretrained, model.revision, hub.SETTINGS, cache) if model.pretrained else None
    config = folder and pretrained_config(folder)
    tokenizer = None if named == "bytes" else hub.fetch(named, None, hub.SETTINGS, cache) if named else folder
    corpus = load_corpus(spec.data, spec.sequence_length, tokenizer, cache)
    config = config or new_config(model.config or {}, corpus)
    check_config(config, corpus, spec.sequence_length)
    vocabulary, processor = _present(tokenizer, _SENTENCEPIECE), _present(folder, _PROCESSOR)

    def describe(out: Path) -> None:
        with blaming_the_model():
            trained = config_as_built(build_skeleton(config), config)
            given = json.loads((folder / "config.json").read_bytes()) if folder else model.config or {}
            others = vocabulary + (processor if trained.get_text_config() is not trained else [])
            loaded = load_tokenizer(tokenizer)
            generation = generation_config(folder, trained, loaded, chat=spec.data.format == "Chat")
            write = functools.partial(_write_as_given, as_given(trained, given), loaded, tokenizer)
            description = describe_written(write, generation, others)
        (out / "description.json").write_text(json.dumps(description))

    key = [
        model.to_json(),
        folder and stamps(sorted(folder.glob("*.json"))),
        corpus.folder.name,
        _VERSION,
        transformers.__version__,
        stamps(vocabulary),
    ]
    described = made_once(cache, "model-description", key, "reading the model", describe)
    return Sources(corpus, config, json.loads((described / "description.json").read_text()))


def _write_as_given(settings: dict[str, Any], tokenizer: Any, source: Path | None, result: Path) -> None:
    (result / "config.json").write_text(json.dumps(settings))
    write_tokenizer(tokenizer, source, result)


def _present(folder: Path | None, names: list[str]) -> list[Path]:
    return [folder / name for name in names if folder and (folder / name).exists()]
