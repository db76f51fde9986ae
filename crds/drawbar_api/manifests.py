"""Files of Kubernetes objects, read as kubectl reads them."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from drawbar_api.job import InvalidJob, TrainingJob, parse_job
from drawbar_api.kubectl_yaml import YamlError, as_in_json, load_all
from drawbar_api.names import KIND
from drawbar_api.slips import describe_slips

_SPACE = re.compile(r"\s*")


class BadManifest(InvalidJob):
    """The message names the file, and the line or field."""


def read_documents(path: str | Path) -> list[dict[str, Any]]:
    """Every object in a YAML or JSON file, with lists opened. The path `-` is standard input."""
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else Path(path).read_bytes()
        # Files that were joined with `cat` have a byte order mark at the start of each.
        text = data.decode(json.detect_encoding(data), errors="replace").replace("\n\ufeff", "\n")
        documents = [document for document in _parse(text) if document is not None]
        if not documents:
            # What a failed kubectl leaves. With nothing to list, it writes an empty List.
            raise BadManifest("the file is empty")
        return [
            each for at, document in enumerate(documents, 1) for each in _objects(document, f"document {at}")
        ]
    except OSError as error:
        raise BadManifest(f"{path}: {error.strerror}") from None
    except RecursionError:
        raise BadManifest(f"{path}: nested too deeply") from None
    except (BadManifest, YamlError) as error:
        raise BadManifest(f"{path}: {error}") from None


def read_job(path: str | Path) -> TrainingJob:
    """The one TrainingJob in the file, which may hold other objects too."""
    return only_job(read_documents(path), path)


def only_job(documents: list[dict[str, Any]], path: str | Path) -> TrainingJob:
    jobs = [document for document in documents if document["kind"] == KIND]
    if not jobs:
        kinds = ", ".join(dict.fromkeys(repr(document["kind"]) for document in documents[:8]))
        raise BadManifest(f"{path}: no object of kind {KIND}" + (f", only {kinds}" if kinds else ""))
    if len(jobs) > 1:
        raise BadManifest(f"{path}: {len(jobs)} objects of kind {KIND}; give a file with one")
    if slips := describe_slips(jobs[0]):
        raise BadManifest(f"{path}: {slips}")
    try:
        return parse_job(jobs[0])
    except InvalidJob as error:
        raise BadManifest(f"{path}: {error}") from None


def _parse(text: str) -> list[Any]:
    """What starts like JSON may yet be YAML in flow style."""
    if text.lstrip().startswith("{"):
        try:
            return list(_json_values(text))
        except ValueError:
            pass
    return load_all(text)


def _json_values(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder(parse_float=lambda number: as_in_json(float(number)))
    end = 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        value, end = decoder.raw_decode(text, space.end())
        yield value


def _objects(document: Any, where: str) -> Iterator[dict[str, Any]]:
    if not isinstance(document, dict):
        raise BadManifest(f"{where} must be a mapping with apiVersion and kind")
    kind = document.get("kind")
    if not kind or not isinstance(kind, str):
        raise BadManifest(f"{where}: kind is missing")
    if not kind.endswith("List") or "items" not in document:
        yield document
        return
    if not isinstance(items := document["items"] or [], list):
        raise BadManifest(f"{where}: items must be a list")
    # The items of a NodeList, as the API server sends it, do not repeat their kind.
    shared = {"apiVersion": document.get("apiVersion"), "kind": kind.removesuffix("List")}
    for number, item in enumerate(items):
        yield from _objects(shared | item if isinstance(item, dict) else item, f"{where}: items[{number}]")
