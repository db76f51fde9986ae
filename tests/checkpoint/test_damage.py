"""Damage by accident, and manifests that are made up but have the right checksum."""

import json
import os
import shutil
import tracemalloc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from drawbar import memory
from drawbar.checkpoint import (
    CheckpointError,
    Damaged,
    NewerFormat,
    StateMismatch,
    StorageError,
    cuda,
    load,
    read_per_rank,
    save,
    verify,
)
from drawbar.checkpoint.checksums import BLOCK, DIGITS, DOT64, XXH3, checksums
from drawbar.checkpoint.manifest import with_checksum
from tests.checkpoint.states import frozen, random_tensor
from tests.ranks import run_ranks

SHARD = "rank-00000.safetensors"
FILES = ["manifest.json", SHARD, "rank-00001.safetensors"]
seeded = settings(derandomize=True, database=None, max_examples=150, deadline=None)


def sample(seed=0):
    plain = {"step": 7 + seed, "bytes": bytes([seed]) * 5000, (1, 2): [0.5, {seed}]}
    return {
        "big": random_tensor((700, 1000), seed=seed),
        "small": random_tensor((3, 2), seed=seed),
        "plain": plain,
    }


def save_sample(path):
    save(sample(), path)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """From two ranks: one shard has the host's checksums, and the other a GPU's."""
    path = tmp_path_factory.mktemp("sound") / "c"
    run_ranks(2, save_sample, path)
    sums = checksums(memoryview((path / SHARD).read_bytes()), DOT64)
    rewrite(path, lambda manifest: manifest["files"][SHARD].update(algorithm=DOT64, checksums=sums))
    load(state := sample(1), path)
    assert frozen(state) == frozen(sample())
    return path


@pytest.fixture
def copy(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "c")


def rewrite(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["checksum"]
    change(manifest)
    (folder / "manifest.json").write_bytes(with_checksum(json.dumps(manifest)))


def spoil(content, how, at, bit):
    at %= len(content)
    if how == "flip":
        return content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :]
    if how == "zero a page":
        return content[:at] + bytes(len(content[at : at + 4096])) + content[at + 4096 :]
    return {"cut": content[:at], "extend": content + bytes(bit + 1), "rotate": content[at:] + content[:at]}[
        how
    ]


@seeded
@given(
    st.sampled_from(FILES),
    st.sampled_from(["flip", "flip", "flip", "zero a page", "cut", "extend", "rotate", "remove"]),
    st.integers(-300, 600) | st.integers(0, 2 * BLOCK),
    st.integers(0, 7),
    st.sampled_from([("big", "small", "plain"), ("small",), ("plain",)]),
)
def test_damage_is_found_or_the_values_are_right(sound, name, how, at, bit, keys):
    content = (sound / name).read_bytes()
    spoiled = None if how == "remove" else spoil(content, how, at, bit)
    state = {key: sample(1)[key] for key in keys}
    try:
        (sound / name).unlink() if spoiled is None else (sound / name).write_bytes(spoiled)
        try:
            load(state, sound, partial=True)
        except Damaged:
            assert spoiled != content
        else:
            assert frozen(state) == frozen({key: sample()[key] for key in keys})
        if spoiled != content:
            with pytest.raises(Damaged, match=name):
                verify(sound)
    finally:
        (sound / name).write_bytes(content)


def test_no_byte_of_a_damaged_block_reaches_a_tensor(tmp_path):
    save({"t": torch.ones(5 << 20)}, tmp_path / "c")
    with (tmp_path / "c" / SHARD).open("r+b") as shard:
        shard.seek(10 * BLOCK)
        shard.write(b"\xff" * 64)
    state = {"t": torch.zeros(5 << 20)}
    with pytest.raises(Damaged, match="in the block at byte 10,485,760"):
        load(state, tmp_path / "c")
    assert (state["t"].eq(0) | state["t"].eq(1)).all()


def test_a_shard_of_another_save_is_damage(tmp_path):
    for seed in (0, 1):
        save({"t": random_tensor((9,), seed=seed)}, tmp_path / str(seed))
    shutil.copy(tmp_path / "1" / SHARD, tmp_path / "0")
    with pytest.raises(Damaged):
        load({}, tmp_path / "0")


def test_a_folder_that_is_not_there_is_not_called_damaged(tmp_path):
    with pytest.raises(StorageError, match="No such file"):
        load({}, tmp_path / "unmounted")


def test_a_newer_format_is_not_called_damaged(copy):
    rewrite(copy, lambda manifest: manifest.update(format=2, files=None))
    with pytest.raises(NewerFormat, match="upgrade Drawbar"):
        load({}, copy)


@pytest.mark.parametrize("name", ["../outside", "{parent}/outside", "up/outside", "link", "pipe", "a\0b", ""])
def test_a_manifest_cannot_name_a_file_outside_its_folder(copy, name):
    """The file outside is the real shard, so only the guard can make this load fail."""
    name = name.format(parent=copy.parent)
    (copy / SHARD).rename(copy.parent / "outside")
    (copy / "link").symlink_to(copy.parent / "outside")
    (copy / "up").symlink_to(copy.parent)
    os.mkfifo(copy / "pipe")

    def point_elsewhere(manifest):
        manifest["shards"][0] = name
        manifest["files"][name] = manifest["files"].pop(SHARD)

    rewrite(copy, point_elsewhere)
    for read in (verify, lambda path: load({}, path), lambda path: read_per_rank(path, "big")):
        with pytest.raises(Damaged, match=r"does not stay inside|is a link|not a regular file"):
            read(copy)


def one_piece(*shape):
    return {"dtype": "float32", "shape": shape, "pieces": [[0, [0] * len(shape), shape]]}


def claim_a_terabyte(manifest):
    manifest["tensors"]["big"] = one_piece(1 << 37)
    manifest["files"][SHARD].update(size=1 << 40, checksums="0" * DIGITS * (1 << 20))


HOSTILE = {
    "a huge tensor": lambda m: m["tensors"].update(big=one_piece(1 << 40)),
    "a size that overflows": lambda m: m["tensors"].update(big=one_piece(0, 1 << 62, 1 << 62)),
    "a negative size": lambda m: m["tensors"].update(big=one_piece(-1)),
    "too many dimensions": lambda m: m["tensors"].update(big=one_piece(*[1] * 1000)),
    "a huge shape with small pieces": lambda m: m["tensors"]["big"].update(shape=[1 << 20, 1 << 20]),
    "a piece left out": lambda m: m["tensors"]["big"]["pieces"].pop(),
    "another dtype": lambda m: m["tensors"]["small"].update(dtype="int32"),
    "a huge file": claim_a_terabyte,
    "a huge world": lambda m: m.update(world_size=10**12),
    "a huge array": lambda m: m["state"].update(plain={"array": ["<f8", [10**12], ""]}),
    "a huge element": lambda m: m["state"].update(plain={"array": ["(999999999,)u1", [1], "AA=="]}),
    "an array of objects": lambda m: m["state"].update(plain={"array": ["O", [1], "AAAAAAAAAAA="]}),
    "a dtype that does not parse": lambda m: m["state"].update(plain={"array": ["(,)f4,", [1], ""]}),
    "a count for bytes": lambda m: m["state"].update(plain={"bytes": 10**12}),
    "a function for a dtype": lambda m: m["state"].update(plain={"dtype": "load"}),
    "deep nesting": lambda m: m["state"].update(plain=json.loads("[" * 700 + "]" * 700)),
}


@pytest.mark.parametrize("change", HOSTILE.values(), ids=HOSTILE)
def test_a_made_up_manifest_is_refused_with_little_memory(copy, change, monkeypatch):
    rewrite(copy, change)
    empty, sizes = torch.empty, [0]
    monkeypatch.setattr(
        torch, "empty", lambda shape, **k: sizes.append(torch.Size(shape).numel()) or empty(shape, **k)
    )
    tracemalloc.start()
    try:
        with pytest.raises(Damaged):
            load({}, copy)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
    assert max(sizes) <= 700_000


def test_a_sparse_file_cannot_ask_for_more_than_the_machine_has(copy):
    rewrite(copy, claim_a_terabyte)
    os.truncate(copy / SHARD, 1 << 40)
    with pytest.raises(StateMismatch, match="does not fit in memory"):
        load({}, copy)


def test_new_tensors_must_fit_in_the_containers_memory_unless_they_go_to_a_gpu(copy, monkeypatch):
    monkeypatch.setattr(memory, "limit", lambda: 100_000)
    rewrite(copy, lambda manifest: manifest["state"].update(big={"gpu_tensor": "big"}))
    monkeypatch.setattr(cuda, "current_gpu", lambda: None)
    with pytest.raises(StateMismatch, match="big does not fit in memory"):
        load({}, copy)
    monkeypatch.setattr(cuda, "current_gpu", lambda: torch.device("cpu"))
    load(state := {}, copy)
    assert frozen(state["big"]) == frozen(sample()["big"])


def test_many_references_to_a_tensor_allocate_it_once(copy):
    rewrite(copy, lambda manifest: manifest["state"].update(big=[{"tensor": "big"}] * 10_000))
    load(state := {}, copy)
    assert len({tensor.data_ptr() for tensor in state["big"]}) == 1


def test_an_endless_manifest_or_header_is_not_read(copy):
    content = (1 << 60).to_bytes(8, "little") + (copy / SHARD).read_bytes()[8:]
    (copy / SHARD).write_bytes(content)
    sums = checksums(memoryview(content), XXH3)
    rewrite(copy, lambda manifest: manifest["files"][SHARD].update(algorithm=XXH3, checksums=sums))
    with pytest.raises(Damaged, match="the header is too long"):
        load({}, copy)
    os.truncate(copy / "manifest.json", 1 << 40)
    with pytest.raises(Damaged, match="longer than the limit"):
        load({}, copy)


def places(node):
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key])


@seeded
@given(st.integers(0, 10_000), st.sampled_from([None, True, -1, 0, 1, 2**70, 0.5, "", "x", [], [[]], {}]))
def test_any_wrong_field_is_a_named_error_and_never_a_wrong_tensor(sound, index, value):
    def change(manifest):
        found = list(places(manifest))
        node, key = found[index % len(found)]
        node[key] = value

    original = (sound / "manifest.json").read_bytes()
    state = sample(1)
    try:
        rewrite(sound, change)
        load(state, sound)
    except CheckpointError as error:
        assert isinstance(error, Damaged | StateMismatch | NewerFormat), repr(error)
    else:
        assert frozen([state["big"], state["small"]]) == frozen([sample()["big"], sample()["small"]])
    finally:
        (sound / "manifest.json").write_bytes(original)
