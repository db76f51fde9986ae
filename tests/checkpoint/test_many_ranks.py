"""What must not grow with the number of ranks. One process makes the plan, and writes each rank's shard."""

import datetime
import json
import tracemalloc

import pytest
import torch
from safetensors.torch import load_file

from drawbar.checkpoint import Damaged, disk, read_manifest
from drawbar.checkpoint import export as exporting
from drawbar.checkpoint.boxes import Box
from drawbar.checkpoint.coordinator import Coordinator
from drawbar.checkpoint.header import size_of
from drawbar.checkpoint.holdings import Holding, describe
from drawbar.checkpoint.manifest import Manifest, tensors_json, write_manifest
from drawbar.checkpoint.reader import Reader, Request
from drawbar.checkpoint.routes import Router
from drawbar.checkpoint.writer import Piece, ShardWriter
from tests.checkpoint.calls import counted
from tests.checkpoint.plans import by_rows, planned, replica, sent
from tests.checkpoint.test_damage import rewrite
from tests.descriptors import open_descriptors

MIB = 1 << 20


def plan(ranks, held_by):
    return planned([held_by(rank) for rank in range(ranks)])


def test_small_replicas_lie_together_at_the_start_of_one_shard():
    def held_by(rank):
        pairs = [(by_rows(f"moment{n}", (64, 4096), rank, 64), replica(f"step{n}")) for n in range(100)]
        return [holding for pair in pairs for holding in pair]

    names = [[name for name, _ in share] for share in plan(64, held_by).pieces]
    moments = [f"moment{n}" for n in range(100)]
    assert names == [[f"step{n}" for n in range(100)] + moments] + [moments] * 63


def test_a_state_of_small_replicas_alone_is_still_spread_evenly():
    shares = plan(8, lambda _: [replica(str(n), 1000 + n) for n in range(4000)]).pieces
    sizes = [sum(size_of("float32", box.size) for _, box in share) for share in shares]
    assert max(sizes) - min(sizes) <= MIB // 4 < min(sizes) / 10


def test_a_bundle_goes_only_to_a_rank_that_holds_all_of_it():
    tensors = plan(6, lambda rank: [replica(f"{n} of stage {rank // 2}") for n in range(5)]).tensors
    writers = {name: [rank // 2 for rank, _ in record.pieces] for name, record in tensors.items()}
    assert writers == {f"{n} of stage {stage}": [stage] for n in range(5) for stage in range(3)}


def save_by_rows(folder, weights, ranks):
    tensors, shares = plan(
        ranks, lambda rank: [by_rows(n, tuple(w.shape), rank, ranks) for n, w in weights.items()]
    )
    folder.mkdir()
    router, files = Router(), {}
    for rank, share in enumerate(shares):
        pieces = [Piece(name, weights[name][box.slices()]) for name, box in share]
        files[str(rank)], io = ShardWriter(router, folder / str(rank), pieces, {}).write()
    state = {"model": {"dict": [[name, {"tensor": name}] for name in weights]}}
    now = datetime.datetime.now(datetime.UTC).isoformat()
    manifest = Manifest(None, now, io, {}, list(files), files, False, [], [], state, tensors)
    write_manifest(folder, manifest, tensors_json(tensors))
    return folder


def numbered(count, *shape):
    return {f"w{n}": torch.arange(float(torch.Size(shape).numel())).view(shape) + n for n in range(count)}


def first_offers(ranks):
    names = [f"optimizer.state.model.layers.{n}.mlp.up_proj.weight.exp_avg" for n in range(2000)]
    boxes = Box.whole((32, 2)).split_rows(ranks)
    held = [describe(Holding(name, "float32", (32, 2), box, False) for name in names) for box in boxes]
    rest = {"prints": "," * len(names), "trees": {}, "per_rank": []}
    return sent([{"holdings": described, **rest} for described in held])


def calls_to_order_two_saves(ranks):
    coordinator, offers = Coordinator(ranks), first_offers(ranks)
    with counted() as first:
        coordinator.orders(offers)
    with counted() as later:
        coordinator.orders([{**offer, "holdings": None} for offer in offers])
    return first.count, later.count


def test_a_save_by_32_ranks_takes_rank_0_hardly_more_to_order_than_one_by_two():
    (first, later), (first_by_two, later_by_two) = map(calls_to_order_two_saves, (32, 2))
    assert first < 1.5 * first_by_two
    assert later < 1.5 * later_by_two


def test_an_offer_and_its_answer_take_a_few_bytes_for_each_tensor():
    offers = first_offers(4)
    for message in (*offers, *Coordinator(4).orders(offers)):
        assert len(json.dumps(message)) < 8 * 2000


def test_a_manifest_is_read_in_a_few_times_the_memory_of_its_text(tmp_path):
    folder = save_by_rows(tmp_path / "c", numbered(400, 32, 2), 32)
    tracemalloc.start()
    try:
        read_manifest(folder)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * (folder / "manifest.json").stat().st_size


def calls_to_load_one_share(folder, ranks):
    weights = numbered(400, 32, 2)
    save_by_rows(folder, weights, ranks)
    box = Box.whole((32, 2)).split_rows(ranks)[1]
    targets = {name: torch.zeros(box.size) for name in weights}
    with counted() as calls:
        manifest = read_manifest(folder)
        requests = [Request(name, manifest.tensors[name], box, targets[name]) for name in weights]
        Reader(Router(), folder, manifest).read(requests)
    assert all(torch.equal(targets[name], weights[name][box.slices()]) for name in weights)
    return calls.count


def test_a_rank_among_32_does_hardly_more_to_find_its_part_than_one_of_two(tmp_path):
    few, many = (calls_to_load_one_share(tmp_path / str(ranks), ranks) for ranks in (2, 32))
    assert many < 1.5 * few


def test_a_load_keeps_a_shard_open_only_while_it_reads_from_it(tmp_path, monkeypatch):
    weights = numbered(3, 24 * 32, 16384)
    manifest = read_manifest(folder := save_by_rows(tmp_path / "c", weights, 24))
    # A gap in each shard, so that it is read in two runs.
    targets = {name: torch.zeros(weights[name].shape) for name in ("w0", "w2")}
    requests = [Request(n, manifest.tensors[n], Box.whole(tuple(t.shape)), t) for n, t in targets.items()]
    before, open_files, read = open_descriptors(), [], disk.File.read

    def counting(*arguments):
        open_files.append(open_descriptors() - before)
        read(*arguments)

    monkeypatch.setattr(disk.File, "read", counting)
    Reader(Router(), folder, manifest).read(requests)
    assert all(torch.equal(target, weights[name]) for name, target in targets.items())
    assert max(open_files) < 16


def test_tensors_that_are_cut_alike_each_need_room_in_the_files(tmp_path):
    folder = save_by_rows(tmp_path / "c", numbered(1, 4, 4096), 2)
    rewrite(folder, lambda manifest: manifest["tensors"].update(twin=manifest["tensors"]["w0"]))
    with pytest.raises(Damaged, match="larger than the files"):
        read_manifest(folder)


def test_a_tensor_is_checked_though_the_one_before_it_has_the_same_shape(tmp_path):
    folder = save_by_rows(tmp_path / "c", numbered(2, 4, 4), 2)
    rewrite(folder, lambda manifest: manifest["tensors"]["w1"]["pieces"].pop())
    with pytest.raises(Damaged, match="the pieces of w1 do not make it whole"):
        read_manifest(folder)


def test_an_export_from_many_shards_reads_few_blocks_twice(tmp_path, monkeypatch):
    weights = numbered(40, 1024, 1024)
    folder = save_by_rows(tmp_path / "c", weights, 64)
    monkeypatch.setattr(exporting, "Router", lambda: router)
    router = Router()
    exporting.export(folder, tmp_path / "out", config={})
    exported = load_file(tmp_path / "out/model.safetensors")
    assert all(torch.equal(exported[name], weight) for name, weight in weights.items())
    headers = 64 * MIB
    assert router.meter.total - headers < 1.5 * 160 * MIB
