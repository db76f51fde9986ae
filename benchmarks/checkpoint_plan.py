"""The bookkeeping that all ranks of a large job wait for: rank 0's plan, and the reading of a manifest.

One process does that work for a Llama of 70B parameters and its AdamW. No tensor or message is moved.
"""

import argparse
import json
import statistics
import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.checkpoint import timed
from benchmarks.exits import exit_with
from drawbar.checkpoint.boxes import Box, Shape
from drawbar.checkpoint.checksums import BLOCK, DIGITS, XXH3
from drawbar.checkpoint.coordinator import Coordinator
from drawbar.checkpoint.garbage import not_collected
from drawbar.checkpoint.header import size_of
from drawbar.checkpoint.holdings import Holding, describe, read_description
from drawbar.checkpoint.manifest import FileRecord, Manifest, read_manifest, tensors_json, write_manifest
from drawbar.checkpoint.plan import assign

LAYER = {
    "self_attn.q_proj": (8192, 8192),
    "self_attn.k_proj": (1024, 8192),
    "self_attn.v_proj": (1024, 8192),
    "self_attn.o_proj": (8192, 8192),
    "mlp.gate_proj": (28672, 8192),
    "mlp.up_proj": (28672, 8192),
    "mlp.down_proj": (8192, 28672),
    "input_layernorm": (8192,),
    "post_attention_layernorm": (8192,),
}
WEIGHTS: dict[str, Shape] = {
    "model.embed_tokens": (128256, 8192),
    **{f"model.layers.{number}.{name}": shape for number in range(80) for name, shape in LAYER.items()},
    "model.norm": (8192,),
    "lm_head": (128256, 8192),
}


def offer_of(rank: int, shards: int) -> str:
    """As a rank sends it at its first save."""

    def rows(shape: Shape) -> Box:
        each = -(-shape[0] // shards)
        first = min(shape[0], each * (rank % shards))
        return Box((first, *[0] * (len(shape) - 1)), (min(each, shape[0] - first), *shape[1:]))

    boxes = {shape: rows(shape) for shape in set(WEIGHTS.values())} | {(): Box.whole(())}
    shapes = {f"model.{name}.weight": shape for name, shape in WEIGHTS.items()}
    for name, shape in WEIGHTS.items():
        moments = {"step": (), "exp_avg": shape, "exp_avg_sq": shape}
        shapes |= {f"optimizer.state.{name}.weight.{key}": value for key, value in moments.items()}
    held = [Holding(name, "float32", shape, boxes[shape], False) for name, shape in shapes.items()]
    prints = "".join("," if shape else "0" * DIGITS + "," for shape in shapes.values())
    return json.dumps({"holdings": describe(held), "prints": prints, "trees": {}, "per_rank": []})


@not_collected()
def first_plan(offers: list[str]) -> list[str]:
    orders = Coordinator(len(offers)).orders([json.loads(offer) for offer in offers])
    return [json.dumps(order) for order in orders]


def write_manifest_of(offers: list[str], folder: Path) -> None:
    known: dict[str, Any] = {}
    holdings = [read_description(json.loads(offer)["holdings"], known) for offer in offers]
    tensors, sizes = assign(holdings, [()] * len(offers)), [0] * len(offers)
    for record in tensors.values():
        for rank, box in record.pieces:
            sizes[rank] += size_of(record.dtype, box.size)
    files = {
        str(rank): FileRecord(size, XXH3, "0" * DIGITS * -(-size // BLOCK)) for rank, size in enumerate(sizes)
    }
    manifest = Manifest(
        0, "2000-01-01T00:00:00Z", "direct", {}, list(files), files, False, [], [], {}, tensors
    )
    write_manifest(folder, manifest, tensors_json(tensors))


def cost(work: Callable[[], object]) -> str:
    seconds = [timed(work) for _ in range(3)]
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{statistics.median(seconds):10.2f} s{peak >> 20:6} MiB"


def measure(ranks: int, shards: int) -> str:
    offers = [offer_of(rank, shards) for rank in range(ranks)]
    with tempfile.TemporaryDirectory() as folder:
        write_manifest_of(offers, Path(folder))
        return cost(lambda: first_plan(offers)) + cost(lambda: read_manifest(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[512, 2048])
    print(f"\n  {'ranks':>6}{'sharded over':>14}{'first plan':>22}{'reading the manifest':>22}")
    for ranks in parser.parse_args().ranks:
        for shards in sorted({min(ranks, 8), min(ranks, 64), ranks}):
            print(f"  {ranks:6}{shards:14}{measure(ranks, shards)}", flush=True)


if __name__ == "__main__":
    exit_with(main)
