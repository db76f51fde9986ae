"""Turns the weights in a checkpoint into a Hugging Face model folder, a slab at a time."""

import itertools
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch

from drawbar import alive, durable, lookups
from drawbar.checkpoint.boxes import Box, boxes_of_range
from drawbar.checkpoint.destinations import make_durably
from drawbar.checkpoint.errors import StateMismatch, malformed, storage_errors
from drawbar.checkpoint.header import DTYPES, lay_out, size_of
from drawbar.checkpoint.manifest import Manifest, TensorRecord, read_manifest
from drawbar.checkpoint.model_files import describe_model, saved_config, saved_files
from drawbar.checkpoint.model_folder import CONFIG, ModelFolder
from drawbar.checkpoint.reader import Reader, Request
from drawbar.checkpoint.replacement import minding_replacement
from drawbar.checkpoint.routes import Router
from drawbar.checkpoint.tensors import TORCH_DTYPES
from drawbar.checkpoint.weights import may_be_tied, saved_weights

if TYPE_CHECKING:
    from drawbar.checkpoint.published import Publisher

__all__ = ["describe_model", "export"]

FLOATS = ("float32", "bfloat16", "float16")
_SLAB = 64 << 20


class _Weight(NamedTuple):
    key: str  # in the export
    name: str  # in the checkpoint
    record: TensorRecord
    dtype: str
    shape: tuple[int, ...]
    part: Box  # of the record: all of it, or one expert's


class _Converted(NamedTuple):
    """A published weight that is cut, joined or turned from those in the checkpoint."""

    key: str
    shape: tuple[int, ...]
    dtype: str
    sources: list[_Weight]
    publisher: "Publisher"


_Entry = _Weight | _Converted


def export(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    config: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    key: str = "model",
    replace: bool = False,
    shard_bytes: int = 5_000_000_000,
    published: bool = False,
) -> None:
    """Writes the module saved under `key` to the folder `out`. Involves no other rank.

    `config` is the content of config.json, for a checkpoint that has none from `describe_model`. `dtype`
    converts the floating-point weights. With `replace`, `out` may hold an earlier model, and all else in it
    is deleted too. With `published`, which needs transformers, the weights get the names and shapes that
    `save_pretrained` would give them.
    """
    if dtype not in (None, *FLOATS):
        raise ValueError(f"dtype is {dtype!r}, and must be one of {', '.join(FLOATS)}")
    if not isinstance(config, Mapping | None):
        raise TypeError(
            f"config is a {type(config).__name__}, and must be the content of config.json as a mapping, "
            "such as model.config.to_dict()"
        )
    manifest = read_manifest(checkpoint)
    config = saved_config(manifest.metadata) if config is None else config
    if config is None:
        raise StateMismatch(f"{checkpoint} does not say which model it holds: give the model's config.json")
    publisher = None
    if published:
        from drawbar.checkpoint.published import Publisher  # nothing else here needs transformers

        publisher = Publisher(config)
        config = publisher.config
    weights = _weights(manifest, key, dtype, publisher.is_tied if publisher else partial(may_be_tied, config))
    config = _parts_in(dtype, config) if dtype else config
    config = {name: value for name, value in config.items() if name != "torch_dtype"}
    config["dtype"] = next((weight.dtype for weight in weights if weight.dtype in FLOATS), "float32")
    entries = _as_published(weights, publisher) if publisher else weights
    files = saved_files(manifest.metadata) | {CONFIG: _json(config)}

    reader = Reader(Router(), Path(checkpoint), manifest)
    with storage_errors(), minding_replacement(checkpoint, manifest):
        lookups.refresh(Path(out))
        destination = ModelFolder(Path(out).resolve(), replace)
        try:
            shards, writer = _shards(entries, shard_bytes), _ShardWriter(reader)
            for name, shard in shards.items():
                writer.write(destination.staging / name, shard)
            if len(shards) > 1:
                places = {weight.key: name for name, shard in shards.items() for weight in shard}
                index = {"metadata": {"total_size": sum(map(_size, entries))}, "weight_map": places}
                files["model.safetensors.index.json"] = _json(index)
            for name, content in files.items():
                make_durably((destination.staging / name).parent, below=destination.staging)
                with durable.synced(destination.staging / name) as file:
                    file.write(content)
            destination.commit()
        finally:
            shutil.rmtree(destination.staging, ignore_errors=True)


def _parts_in(dtype: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """Each part of a multimodal model may name a dtype of its own, and is then loaded in that one."""
    converted = dict(config)
    for name, value in config.items():
        if name in ("dtype", "torch_dtype") and value in FLOATS:
            converted[name] = dtype
        elif name.endswith("_config") and isinstance(value, Mapping):
            converted[name] = _parts_in(dtype, value)
    return converted


def _json(document: Mapping[str, Any]) -> bytes:
    return (json.dumps(document, indent=2, sort_keys=True) + "\n").encode()


def _weights(
    manifest: Manifest, key: str, dtype: str | None, is_tied: Callable[[str], bool]
) -> list[_Weight]:
    weights = []
    with malformed(f"the saved value of {key}"):
        for name, stored in saved_weights(manifest, key, is_tied).items():
            record = manifest.tensors[stored]
            converted = dtype if dtype and record.dtype in (*FLOATS, "float64") else record.dtype
            weights.append(_Weight(name, stored, record, converted, record.shape, Box.whole(record.shape)))
    return weights


def _as_published(weights: list[_Weight], publisher: "Publisher") -> Sequence[_Entry]:
    by_key = {weight.key: weight for weight in weights}
    entries: list[_Entry] = []
    for each in publisher.plan({w.key: (w.shape, w.dtype) for w in weights}):
        sources = [by_key[key] for key in each.sources]
        if each.part is not None:
            entries.append(sources[0]._replace(key=each.key, shape=each.shape, part=each.part))
        else:
            entries.append(_Converted(each.key, each.shape, each.dtype, sources, publisher))
    return entries


def _size(weight: _Entry) -> int:
    return size_of(weight.dtype, weight.shape)


def _shards(weights: Sequence[_Entry], shard_bytes: int) -> dict[str, list[_Entry]]:
    shards: list[list[_Entry]] = []
    room = 0
    for weight in weights:
        if _size(weight) > room or not shards:
            shards.append([])
            room = shard_bytes
        shards[-1].append(weight)
        room -= _size(weight)
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{n:05d}-of-{len(shards):05d}.safetensors": shard for n, shard in enumerate(shards, 1)}


class _ShardWriter:
    def __init__(self, reader: Reader) -> None:
        self._reader, self._limit = reader, _slab_bytes(reader.manifest.world_size)
        # One layer's. It outlives a shard, since a layer may fill several.
        self._converted: dict[str, torch.Tensor] = {}

    def write(self, path: Path, weights: list[_Entry]) -> None:
        layout = lay_out([(weight.key, weight.dtype, weight.shape) for weight in weights], {"format": "pt"})
        with durable.synced(path) as file:
            file.write(layout.header)
            for tensor in self._parts(sorted(weights, key=lambda weight: layout.offsets[weight.key])):
                file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)

    def _parts(self, weights: list[_Entry]) -> Iterator[torch.Tensor]:
        for kind, run in itertools.groupby(weights, type):
            if kind is _Converted:
                yield from map(self._convert, cast("Iterator[_Converted]", run))
            else:
                for slab in _slabs(cast("list[_Weight]", list(run)), self._limit):
                    yield from self._read(slab)

    def _convert(self, weight: _Converted) -> torch.Tensor:
        if weight.key not in self._converted:
            self._converted.clear()
            self._converted = weight.publisher.convert(self._read_whole(weight.sources))
        return self._converted.pop(weight.key)

    def _read_whole(self, weights: list[_Weight]) -> dict[str, torch.Tensor]:
        whole = {w.key: torch.empty(w.shape, dtype=TORCH_DTYPES[w.dtype], device="cpu") for w in weights}
        for slab in _slabs(weights, self._limit):
            for (weight, box), part in zip(slab, self._read(slab), strict=True):
                whole[weight.key][box.slices()] = part
            alive()  # the output does not grow meanwhile
        return whole

    def _read(self, slab: list[tuple[_Weight, Box]]) -> Iterator[torch.Tensor]:
        requests = [
            Request(
                w.name, w.record, box, torch.empty(box.size, dtype=TORCH_DTYPES[w.record.dtype], device="cpu")
            )
            for w, box in slab
        ]
        self._reader.read(requests)
        for (weight, _), request in zip(slab, requests, strict=True):
            yield request.target.to(TORCH_DTYPES[weight.dtype])


def _slab_bytes(ranks: int) -> int:
    """Each slab reads whole blocks from every shard, so with many shards a small one reads far too much."""
    return _SLAB * min(math.ceil(ranks / 32), 16)


def _slabs(weights: list[_Weight], limit: int) -> Iterator[list[tuple[_Weight, Box]]]:
    """The weights' elements in order: many small weights to a slab, and many slabs to a large weight."""
    slab: list[tuple[_Weight, Box]] = []
    used = 0
    for weight in weights:
        (corner, shape), itemsize = weight.part, DTYPES[weight.record.dtype].itemsize
        count, step = math.prod(shape), limit // itemsize
        for low in range(0, count, step):
            high = min(count, low + step)
            if used + (high - low) * itemsize > limit:
                yield slab
                slab, used = [], 0
            slab += [(weight, box.moved_by(corner)) for box in boxes_of_range(shape, low, high)]
            used += (high - low) * itemsize
    yield slab
