"""The real kvikio and cuFile. Each test has a process of its own, as neither can be unloaded."""

import os
import re
import subprocess
import sys

import pytest
import torch

from drawbar.checkpoint import Checkpointer, Damaged, GdsUnproven, StorageError, cuda, gds, load, save, verify
from drawbar.checkpoint.buffers import DeviceBuffer
from drawbar.checkpoint.checksums import BLOCK, DOT64, checksums
from tests.checkpoint.kvikio_library import activate
from tests.checkpoint.pretended_gpu import pretend_posix_mode_is_gds
from tests.checkpoint.states import frozen, random_tensor
from tests.ranks import run_ranks

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this is about machines with no GPU")


def sample(seed, device="cpu"):
    return {
        "large": random_tensor((2_500_001,), torch.bfloat16, seed).to(device),
        "strided": random_tensor((301, 77), seed=seed).to(device).T,
        "odd": random_tensor((4099,), torch.uint8, seed).to(device),
        "on the host": random_tensor((), seed=seed),
    }


def through_kvikio(kvikio, folder, device):
    activate(*kvikio)
    os.environ["DRAWBAR_CHECKPOINT_IO"] = "kvikio"
    pytest.MonkeyPatch().setattr("drawbar.checkpoint.routes._KVIKIO_CHUNK", BLOCK)
    with Checkpointer() as checkpointer:
        assert checkpointer.save(sample(0, device), folder / "0").io == "kvikio"
        for seed in (1, 2):
            assert checkpointer.start_save(sample(seed, device), folder / str(seed)).result().io == "kvikio"
        for seed in (0, 1, 2):
            state = sample(9, device)
            assert checkpointer.load(state, folder / str(seed)).io == "kvikio"
            assert frozen(state) == frozen(sample(seed))
        if torch.distributed.get_rank() == 0:
            with (folder / "2/rank-00001.safetensors").open("r+b") as shard:
                shard.seek(-8, os.SEEK_END)
                shard.write(b"not this")
        with pytest.raises(Damaged, match="fails its checksum"):
            checkpointer.load(state, folder / "2")


def test_two_ranks_save_and_load_through_kvikio_and_a_host_can_check_the_result(kvikio, tmp_path, device):
    run_ranks(2, through_kvikio, kvikio, tmp_path, device)
    assert {file.algorithm for file in verify(tmp_path / "0").files.values()} == {DOT64}
    load(state := sample(9), tmp_path / "1")
    assert frozen(state) == frozen(sample(1))


@pytest.mark.parametrize("size", [1, 4099, BLOCK, 9 * BLOCK + 2])
def test_a_device_computes_the_checksums_that_the_host_does(device, size):
    data = random_tensor((size + 3,), torch.uint8)
    buffer = DeviceBuffer(size + 3, torch.device(device))
    buffer.tensor[: size + 3] = data
    assert buffer.checksums(0, size, DOT64) == checksums(data[:size].numpy().data, DOT64)


def transfers_that_fail(kvikio, folder):
    activate(*kvikio)
    source, target = (random_tensor((gds.TRIAL_BYTES,), torch.uint8, seed).numpy() for seed in (0, 1))
    gds.round_trip(folder, source, target, gds=False)
    assert (source == target).all() and not list(folder.iterdir())

    (folder / "short").write_bytes(bytes(100))
    with gds.kvikio_file(folder / "short", writing=False, gds=False) as file:
        with pytest.raises(StorageError, match="short"):
            file.read(target, 8192, 0)
        with pytest.raises(StorageError, match="short"):
            file.write(source, 8192, 0)


def test_kvikios_short_reads_and_failed_writes_are_errors(kvikio, tmp_path):
    run_ranks(1, transfers_that_fail, kvikio, tmp_path)


OPEN_TWICE = """
from drawbar.checkpoint import gds
for _ in range(2):
    try:
        gds.forbid_fallbacks()
    except RuntimeError as error:
        print("cause:", gds.cause_of(error))
"""


def open_the_driver(kvikio, folder):
    activate(*kvikio)
    settings = folder / "cufile.json"
    settings.write_text('{"properties": {"allow_compat_mode": true, "force_compat_mode": true}}')
    os.environ["CUFILE_ENV_PATH_JSON"] = str(settings)
    said = subprocess.check_output([sys.executable, "-c", OPEN_TWICE], cwd=folder, text=True, timeout=60)
    return re.findall("^cause: (.*)", said, re.MULTILINE), gds.prove_gds(folder)


@no_gpu
def test_cufile_may_not_fall_back_even_where_its_settings_allow_it(kvikio, tmp_path):
    [(causes, proof)] = run_ranks(1, open_the_driver, kvikio, tmp_path)
    assert causes == [causes[0]] * 2
    assert causes[0].startswith("Unable to open GDS file driver: ")
    assert proof == (False, causes[0])


def test_what_a_library_prints_does_not_become_the_verdict(tmp_path, monkeypatch):
    (tmp_path / "kvikio.py").write_text(
        "import atexit; atexit.register(print, 'cuFile says goodbye'); raise RuntimeError('no driver')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert gds.prove_gds(tmp_path) == (False, "no driver")


@no_gpu
def test_required_gds_fails_with_the_cause_and_preferred_says_what_it_used(tmp_path):
    state = {"t": torch.ones(1)}
    with pytest.raises(GdsUnproven, match="no CUDA device"):
        save(state, tmp_path / "c", gds="Required")
    assert not list(tmp_path.iterdir())
    assert save(state, tmp_path / "c").io in ("direct", "buffered")
    with pytest.raises(GdsUnproven, match="no CUDA device"):
        load(state, tmp_path / "c", gds="Required")


def with_a_pretended_gpu(kvikio, folder):
    """The CPU stands for a GPU, and kvikio's POSIX mode for GDS: only the choices are tested."""
    activate(*kvikio)
    patch = pytest.MonkeyPatch().setattr
    spare, trials = [0], []

    def trial(gpu, path):
        trials.append(path)
        if "broken" in path.parts:
            raise RuntimeError("no nvidia-fs")

    pretend_posix_mode_is_gds(patch)
    patch(cuda, "spare_memory", lambda _: spare[0])
    patch(cuda, "try_writing", trial)

    def io_of_background_save(checkpointer, name, free):
        spare[0] = free
        io = checkpointer.start_save(sample(0), folder / name).result().io
        return io.replace("buffered", "direct")

    with Checkpointer(gds="Preferred") as preferred:
        assert io_of_background_save(preferred, "no room", 0) == "direct"
        assert io_of_background_save(preferred, "room", 3 << 30) == "gds"
        assert io_of_background_save(preferred, "the room that it took", 0) == "gds"
        assert len(trials) == 1
        assert preferred.load(sample(9), folder / "room").io == "gds"
        assert preferred.load(sample(9), folder / "no room").io != "gds"
    assert io_of_background_save(Checkpointer(gds="Required"), "at once", 0) == "gds"
    assert io_of_background_save(Checkpointer(gds="Ignored"), "ignored", 3 << 30) == "direct"
    for path in folder.iterdir():
        load(state := sample(9), path)
        assert frozen(state) == frozen(sample(0))

    (folder / "broken").mkdir()
    assert io_of_background_save(Checkpointer(gds="Preferred"), "broken/a", 3 << 30) == "direct"
    with pytest.raises(GdsUnproven, match="no nvidia-fs"):
        io_of_background_save(Checkpointer(gds="Required"), "broken/b", 3 << 30)


def test_the_route_follows_the_proof_and_the_gpus_free_memory(kvikio, tmp_path):
    run_ranks(1, with_a_pretended_gpu, kvikio, tmp_path)


def through_gds(kvikio, folder):
    activate(*kvikio)
    os.chdir(folder)
    with Checkpointer(gds="Required") as checkpointer:
        try:
            checkpointer.check_gds(folder)
        except GdsUnproven as error:
            assert save(sample(0, "cuda"), folder / "preferred").io != "gds"
            return str(error)
        assert checkpointer.save(sample(0, "cuda"), folder / "0").io == "gds"
        assert checkpointer.start_save(sample(1, "cuda"), folder / "1").result().io == "gds"
        for seed in (0, 1):
            assert checkpointer.load(state := sample(9, "cuda"), folder / str(seed)).io == "gds"
            assert frozen(state) == frozen(sample(seed))
            verify(folder / str(seed))
    return None


@pytest.mark.gpu
def test_a_round_trip_through_gds(kvikio, tmp_path):
    if cause := run_ranks(1, through_gds, kvikio, tmp_path)[0]:
        pytest.skip(cause)
