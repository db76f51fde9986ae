"""Turns the weights in a checkpoint into a Hugging Face model folder, a slab at a time."""

import json
import math
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from drawbar import durable, lookups
from drawbar.checkpoint.boxes import Box, boxes_of_range
from drawbar.checkpoint.destinations import hidden_prefix, make_durably, remove_leftovers
from drawbar.checkpoint.errors import StateMismatch, StorageError, malformed, storage_errors
from drawbar.checkpoint.header import DTYPES, lay_out, size_of
from drawbar.checkpoint.manifest import Manifest, TensorRecord, read_manifest
from drawbar.checkpoint.model_files import describe_model, saved_config, saved_files
from drawbar.checkpoint.reader import Reader, Request
from drawbar.checkpoint.replacement import minding_replacement
from drawbar.checkpoint.routes import Router
from drawbar.checkpoint.tensors import TORCH_DTYPES
from drawbar.checkpoint.values import StoredTensor, decode

__all__ = ["describe_model", "export"]

FLOATS = ("float32", "bfloat16", "float16")
_SLAB = 64 << 20
_CONFIG = "config.json"


class _Weight(NamedTuple):
    key: str  # in the export
    name: str  # in the checkpoint
    record: TensorRecord
    dtype: str

    @property
    def size(self) -> int:
        return size_of(self.dtype, self.record.shape)


def export(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    config: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    key: str = "model",
    replace: bool = False,
    shard_bytes: int = 5_000_000_000,
) -> None:
    """Writes the module saved under `key` to the folder `out`. Involves no other rank.

    `config` is the content of config.json, for a checkpoint that has none from `describe_model`. `dtype`
    converts the floating-point weights. With `replace`, `out` may hold an earlier model.
    """
    if dtype not in (None, *FLOATS):
        raise ValueError(f"dtype is {dtype!r}, and must be one of {', '.join(FLOATS)}")
    manifest = read_manifest(checkpoint)
    config = saved_config(manifest.metadata) if config is None else config
    if config is None:
        raise StateMismatch(f"{checkpoint} does not say which model it holds: give the model's config.json")
    weights = _weights(manifest, key, dtype, keep_ties=config.get("tie_word_embeddings") is not False)
    config = {name: value for name, value in config.items() if name != "torch_dtype"}
    config["dtype"] = next((weight.dtype for weight in weights if weight.dtype in FLOATS), "float32")
    files = saved_files(manifest.metadata) | {_CONFIG: _json(config)}

    reader = Reader(Router(), Path(checkpoint), manifest)
    with storage_errors(), minding_replacement(checkpoint, manifest):
        lookups.refresh(Path(out))
        destination = _Destination(Path(out).resolve(), replace)
        try:
            shards = _shards(weights, shard_bytes)
            for name, shard in shards.items():
                _write_shard(reader, destination.staging / name, shard)
            if len(shards) > 1:
                places = {weight.key: name for name, shard in shards.items() for weight in shard}
                index = {"metadata": {"total_size": sum(w.size for w in weights)}, "weight_map": places}
                files["model.safetensors.index.json"] = _json(index)
            for name, content in files.items():
                make_durably((destination.staging / name).parent)
                with durable.synced(destination.staging / name) as file:
                    file.write(content)
            destination.commit()
        finally:
            shutil.rmtree(destination.staging, ignore_errors=True)


def _json(document: Mapping[str, Any]) -> bytes:
    return (json.dumps(document, indent=2, sort_keys=True) + "\n").encode()


def _weights(manifest: Manifest, key: str, dtype: str | None, keep_ties: bool) -> list[_Weight]:
    with malformed(f"the saved value of {key}"):
        model = decode(manifest.state.get(key))
        entries = model.items() if isinstance(model, Mapping) else ()
        weights, seen = [], set()
        for name, stored in entries:
            # transformers expects a tied weight once, under its first name, and ties the rest again.
            if isinstance(stored, StoredTensor) and not (keep_ties and stored.name in seen):
                seen.add(stored.name)
                record = manifest.tensors[stored.name]
                converted = dtype if dtype and record.dtype in (*FLOATS, "float64") else record.dtype
                weights.append(_Weight(str(name), stored.name, record, converted))
    if not weights:
        raise StateMismatch(f"no weights were saved under the key {key!r}; the keys are {manifest.keys}")
    return weights


def _shards(weights: list[_Weight], shard_bytes: int) -> dict[str, list[_Weight]]:
    shards: list[list[_Weight]] = []
    room = 0
    for weight in weights:
        if weight.size > room or not shards:
            shards.append([])
            room = shard_bytes
        shards[-1].append(weight)
        room -= weight.size
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{n:05d}-of-{len(shards):05d}.safetensors": shard for n, shard in enumerate(shards, 1)}


def _write_shard(reader: Reader, path: Path, weights: list[_Weight]) -> None:
    layout = lay_out(
        [(weight.key, weight.dtype, weight.record.shape) for weight in weights], {"format": "pt"}
    )
    with durable.synced(path) as file:
        file.write(layout.header)
        in_order = sorted(weights, key=lambda weight: layout.offsets[weight.key])
        for slab in _slabs(in_order, _slab_bytes(reader.manifest.world_size)):
            requests = [
                Request(
                    w.name,
                    w.record,
                    box,
                    torch.empty(box.size, dtype=TORCH_DTYPES[w.record.dtype], device="cpu"),
                )
                for w, box in slab
            ]
            reader.read(requests)
            for (weight, _), request in zip(slab, requests, strict=True):
                file.write(
                    request.target.to(TORCH_DTYPES[weight.dtype]).view(-1).view(torch.uint8).numpy().data
                )


def _slab_bytes(ranks: int) -> int:
    """Each slab reads whole blocks from every shard, so with many shards a small one reads far too much."""
    return _SLAB * min(math.ceil(ranks / 32), 16)


def _slabs(weights: list[_Weight], limit: int) -> Iterator[list[tuple[_Weight, Box]]]:
    """The weights' elements in order: many small weights to a slab, and many slabs to a large weight."""
    slab: list[tuple[_Weight, Box]] = []
    used = 0
    for weight in weights:
        shape, itemsize = weight.record.shape, DTYPES[weight.record.dtype].itemsize
        count, step = math.prod(shape), limit // itemsize
        for low in range(0, count, step):
            high = min(count, low + step)
            if used + (high - low) * itemsize > limit:
                yield slab
                slab, used = [], 0
            slab += [(weight, box) for box in boxes_of_range(shape, low, high)]
            used += (high - low) * itemsize
    yield slab


class _Destination:
    """A model folder appears whole or not at all, and an earlier one stays until then."""

    def __init__(self, out: Path, replace: bool) -> None:
        self._out = out
        prefix = hidden_prefix(out)
        entries = (
            [entry for entry in out.iterdir() if not entry.name.startswith(prefix)] if out.exists() else None
        )
        if entries and not replace:
            raise StorageError(f"{out} is not empty")
        if entries and not ((out / _CONFIG).exists() and any(out.glob("model*.safetensors"))):
            raise StorageError(f"{out} holds something other than a model, and is not replaced")
        # An empty folder may be a mount point, or somebody's working directory, so it is filled in place.
        parent = out if entries == [] else out.parent
        make_durably(parent)
        remove_leftovers(parent, prefix)
        self.staging, self._earlier = (parent / f"{prefix}{secrets.token_hex(4)}" for _ in range(2))
        self.staging.mkdir()

    def commit(self) -> None:
        durable.sync(self.staging)
        if self.staging.parent == self._out:
            for entry in sorted(self.staging.iterdir(), key=lambda entry: entry.name == _CONFIG):
                entry.rename(self._out / entry.name)
        elif self._out.exists():
            self._out.rename(self._earlier)
            try:
                self.staging.rename(self._out)
            except OSError:
                self._earlier.rename(self._out)
                raise
        else:
            self.staging.rename(self._out)
        durable.sync(self.staging.parent)
        shutil.rmtree(self._earlier, ignore_errors=True)
