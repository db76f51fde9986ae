"""Each case runs in a process of its own, where nothing else has left memory about."""

import ctypes
import gc
import shutil
import sys
import threading
from contextlib import ExitStack

import pytest
import torch

from benchmarks.checkpoint_costs import memory_in_use, peak_of
from drawbar.checkpoint import Checkpointer, StorageError
from drawbar.checkpoint.garbage import not_collected
from tests.checkpoint.calls import counted
from tests.checkpoint.states import Net, train
from tests.descriptors import open_descriptors
from tests.ranks import run_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MIB = 1 << 20
PR_SET_THP_DISABLE = 41
MOST_GROWTH = 2 * MIB  # healthy saves gain up to 0.5 MiB


def peak_of_64_mib_in_a_used_heap(device):
    def blocks():
        return [torch.ones(64 << 10, dtype=torch.uint8, device=device) for _ in range(1024)]

    # The blocks that stay keep malloc from shrinking its heap.
    _kept = blocks()[::64]
    return peak_of(blocks)


def test_a_peak_counts_memory_that_earlier_work_had_freed(device):
    [peak] = run_ranks(1, peak_of_64_mib_in_a_used_heap, device)
    assert (peak.gpu if device == "cuda" else peak.host) == pytest.approx(64 * MIB, abs=8 * MIB)


def peaks(folder, device):
    state = {"dense": torch.ones(32 * MIB, device=device), "strided": torch.ones(4096, 8192, device=device).T}
    with Checkpointer(gds="Ignored") as checkpointer:
        # What is loaded at first use, such as CUDA's kernels, is not a buffer.
        checkpointer.save({"t": state["strided"][:9]}, folder / "warm")
    with Checkpointer(gds="Ignored") as checkpointer:
        save = peak_of(lambda: checkpointer.save(state, folder / "c"))
    with Checkpointer(gds="Ignored") as checkpointer:
        load = peak_of(lambda: checkpointer.load(state, folder / "c"))

    def back_to_back():
        for name in "ab":
            checkpointer.start_save({"dense": state["dense"]}, folder / name)
        checkpointer.wait()

    with Checkpointer(gds="Ignored") as checkpointer:
        background = peak_of(back_to_back)
    shutil.rmtree(folder)
    return save, load, background


def test_a_save_or_load_takes_a_bounded_buffer_and_background_saves_one_copy(tmp_path, device):
    [(save, load, background)] = run_ranks(1, peaks, tmp_path, device)
    assert max(*save, *load) < 128 * MIB, "of a state of 256 MiB"
    assert 100 * MIB < sum(background) < 160 * MIB, "of a state of 128 MiB"


def held():
    gc.collect()
    return {
        "objects": len(gc.get_objects()),
        "threads": threading.active_count(),
        "files": open_descriptors(),
        "GPU bytes": torch.cuda.memory_allocated(),
    }


def growth(folder, device, leak=0):
    # With huge pages, resident memory moves in steps of 2 MiB.
    ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
    model = Net().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer, "ballast": torch.ones(MIB // 8, device=device)}
    leaked = []

    def save(count):
        for number in range(count):
            fails = number % 10 == 0
            future = checkpointer.start_save(state, folder / "c", commit=refuse if fails else None)
            train(model, optimizer, 1)
            assert isinstance(future.exception(), StorageError if fails else type(None))
            shutil.rmtree(folder / "c", ignore_errors=True)
            leaked.append(b"x" * leak)
        checkpointer.wait()

    with Checkpointer() as checkpointer:
        save(12)
        before, memory = held(), memory_in_use()
        peak = peak_of(lambda: save(200)).host
        return peak, memory_in_use() - memory, {name: count - before[name] for name, count in held().items()}


def refuse():
    raise OSError("not now")


def test_200_saves_in_a_row_leak_nothing_even_when_some_fail(tmp_path, device):
    [(peak, kept, grown)] = run_ranks(1, growth, tmp_path, device)
    assert peak < 8 * MIB
    # CUDA's driver has host memory of its own.
    assert kept < (8 * MIB if device == "cuda" else MOST_GROWTH)
    assert grown.pop("objects") < 100
    assert not any(grown.values()), grown


def test_a_leak_of_16_kib_a_save_would_be_seen(tmp_path):
    [(_, kept, _)] = run_ranks(1, growth, tmp_path, "cpu", 16 << 10)
    assert kept > MOST_GROWTH


def calls_per_tensor(folder, count):
    state = {"t": {n: torch.ones(16) for n in range(count)}}
    with counted() as calls, Checkpointer() as checkpointer:
        checkpointer.save(state, folder / str(count))
        checkpointer.load(state, folder / str(count))
    assert gc.isenabled()
    return calls.count / count


def test_10000_small_tensors_take_no_more_calls_each_than_1000(tmp_path):
    [few], [many] = (run_ranks(1, calls_per_tensor, tmp_path, count) for count in (1_000, 10_000))
    assert 10 < many <= few


def test_the_cycle_collector_rests_during_a_save_or_load_unless_a_framework_takes_part(tmp_path):
    class Witness:
        def state_dict(self):
            return {}

        def load_state_dict(self, _):
            note()

    def note(*_):
        collecting.append(gc.isenabled())

    state, collecting = {"witness": Witness()}, []
    with Checkpointer() as checkpointer:
        checkpointer.save(state, tmp_path / "plain", commit=note)
        checkpointer.load(state, tmp_path / "plain")
        note()
        checkpointer.save(state, tmp_path / "framework", write_files=note)
        checkpointer.load({}, tmp_path / "framework", partial=True, read_files=note)
    assert collecting == [False, False, True, True, True]


def test_a_pause_that_ends_while_another_begins_leaves_the_cycle_collector_running(monkeypatch):
    other, isenabled = ExitStack(), gc.isenabled
    other.enter_context(not_collected())
    # The other pause, as another thread's might, ends just after this one has looked.
    monkeypatch.setattr(gc, "isenabled", lambda: (isenabled(), other.close())[0])
    with not_collected():
        monkeypatch.undo()
    running = gc.isenabled()
    gc.enable()
    assert running
