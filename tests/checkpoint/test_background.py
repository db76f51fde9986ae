"""What a save holds when the training goes on beside it. On a GPU, this is the order of the streams."""

import subprocess
import sys
import threading
from multiprocessing import get_context

import pytest
import torch
from torch import nn

from drawbar.checkpoint import Checkpointer, CheckpointError, async_save, load, save, verify
from drawbar.checkpoint.checksums import BLOCK, XXH3, checksums
from drawbar.checkpoint.spans import Spans
from drawbar.checkpoint.tensors import TORCH_DTYPES
from tests.checkpoint.interrupts import interruptible
from tests.checkpoint.states import Net, frozen, random_tensor, train, training_state


def keep_busy(device):
    """Queues some tenths of a second of work, which whatever follows on this stream must wait for."""
    if device == "cuda":
        torch.cuda._sleep(500_000_000)


def another_stream(device):
    return torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None)


def loaded(path):
    load(state := {}, path)
    return state


@pytest.fixture
def may_copy(monkeypatch):
    """Holds back the copy of a state's optimized tensors until this event is set."""
    event, copy = threading.Event(), Spans.copy

    def held_back(spans, *arguments, into_buffer, gpu):
        if into_buffer and any(span.tensor.is_floating_point() for span in spans.all):
            assert event.wait(60)
        copy(spans, *arguments, into_buffer=into_buffer, gpu=gpu)

    monkeypatch.setattr(Spans, "copy", held_back)
    yield event
    event.set()


def ones(device):
    model = nn.Linear(2048, 2048, bias=False, device=device)
    nn.init.ones_(model.weight)
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1)}


def test_the_copy_overlaps_forward_and_backward_and_the_optimizer_waits_for_it(tmp_path, device, may_copy):
    state = ones(device) | {"count": torch.tensor(5, device=device), "log": [1]}
    with Checkpointer() as checkpointer:
        future = checkpointer.start_save(state, tmp_path / "c")
        state["count"] += 1
        state["log"].append(2)
        state["model"](torch.ones(2048, device=device)).sum().backward()
        threading.Timer(0.2, may_copy.set).start()
        state["optimizer"].step()
        assert may_copy.is_set()
        future.result()
    saved = loaded(tmp_path / "c")
    assert (saved["count"].item(), saved["log"]) == (5, [1])
    assert saved["model"]["weight"].eq(1).all() and state["model"].weight.eq(0).all()


def test_the_training_thread_copies_nothing_when_all_can_wait(tmp_path, monkeypatch):
    copy, returned, early = Spans.copy, threading.Event(), []

    def after_the_return(*arguments, **options):
        early.append(not returned.wait(10))
        copy(*arguments, **options)

    monkeypatch.setattr(Spans, "copy", after_the_return)
    with Checkpointer() as checkpointer:
        future = checkpointer.start_save(ones("cpu"), tmp_path / "c")
        returned.set()
        future.result()
    assert early and not any(early)
    assert loaded(tmp_path / "c")["model"]["weight"].eq(1).all()


def test_hashing_lets_the_training_thread_run():
    """xxhash 3 keeps the GIL."""
    go, ran, block = threading.Event(), [], memoryview(bytes(BLOCK))
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        ran_meanwhile = any(checksums(block, XXH3) and ran for _ in range(50_000))
    finally:
        sys.setswitchinterval(interval)
    other.join()
    assert ran_meanwhile


def test_closing_waits_for_the_save_even_after_a_wait_was_interrupted(tmp_path, may_copy):
    with Checkpointer() as checkpointer:
        future = checkpointer.start_save(ones("cpu"), tmp_path / "c")
        with interruptible() as interrupt:
            threading.Timer(0.1, interrupt).start()
            checkpointer.wait()
        threading.Timer(0.2, may_copy.set).start()
    assert future.done()
    assert loaded(tmp_path / "c")["model"]["weight"].eq(1).all()


def test_a_load_waits_for_the_copy_of_another_checkpointer(tmp_path, device, may_copy):
    may_copy.set()
    save({"model": {"weight": torch.zeros(2048, 2048)}}, tmp_path / "best")
    may_copy.clear()
    state = ones(device)
    with Checkpointer() as checkpointer:
        future = checkpointer.start_save(state, tmp_path / "c")
        threading.Timer(0.3, may_copy.set).start()
        load({"model": state["model"]}, tmp_path / "best")
        assert may_copy.is_set()
        future.result()
    assert loaded(tmp_path / "c")["model"]["weight"].eq(1).all() and state["model"].weight.eq(0).all()


def step_and_save(checkpointer, path):
    torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()
    checkpointer.save({"step": 1}, path)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_child_that_is_forked_during_the_copy_does_not_wait_for_it(tmp_path, may_copy):
    with Checkpointer() as checkpointer:
        checkpointer.start_save(ones("cpu"), tmp_path / "c")
        child = get_context("fork").Process(target=step_and_save, args=(checkpointer, tmp_path / "child"))
        child.start()
        may_copy.set()
        child.join(60)
        child.kill()
    assert loaded(tmp_path / "child") == {"step": 1}


def test_saves_whose_callbacks_start_the_next_keep_no_other_call_waiting(tmp_path):
    stop, stopped, numbers = threading.Event(), threading.Event(), iter(range(1000))

    def again(_=None):
        if stop.is_set() or (number := next(numbers, None)) is None:
            stopped.set()
        else:
            async_save({"t": torch.full((100_000,), number)}, tmp_path / "chain").add_done_callback(again)

    again()
    save({"t": torch.ones(100_000)}, tmp_path / "c")
    went_on = not stopped.is_set()
    stop.set()
    assert stopped.wait(60) and went_on
    assert loaded(tmp_path / "c")["t"].eq(1).all() and len(loaded(tmp_path / "chain")["t"].unique()) == 1


@pytest.mark.parametrize("end", [Checkpointer.close, Checkpointer.drop_group])
def test_the_end_of_a_checkpointer_waits_for_a_save_that_a_callback_has_started(tmp_path, may_copy, end):
    may_commit, chained = threading.Event(), []

    def start_next(_):
        chained.append(checkpointer.start_save(ones("cpu"), tmp_path / "next"))
        threading.Timer(0.2, may_copy.set).start()

    with Checkpointer() as checkpointer:
        checkpointer.start_save({}, tmp_path / "c", commit=may_commit.wait).add_done_callback(start_next)
        threading.Timer(0.2, may_commit.set).start()
        end(checkpointer)
        assert chained[0].done()
    assert loaded(tmp_path / "next")["model"]["weight"].eq(1).all()


def test_a_change_outside_the_optimizer_fails_that_save_and_ends_the_overlap(tmp_path, device, may_copy):
    state = ones(device)
    with Checkpointer() as checkpointer, torch.no_grad():
        future = checkpointer.start_save(state, tmp_path / "torn")
        state["model"].weight += 1
        may_copy.set()
        with pytest.raises(CheckpointError, match=r"model\.weight changed outside an optimizer step"):
            future.result()
        future = checkpointer.start_save(state, tmp_path / "c")
        state["model"].weight += 1
        future.result()
    assert not (tmp_path / "torn").exists()
    assert loaded(tmp_path / "c")["model"]["weight"].eq(2).all()


@pytest.mark.parametrize("background", [False, True])
def test_a_save_sees_all_work_queued_before_it_and_none_after(tmp_path, device, background):
    state = {name: torch.zeros(5 << 20, device=device) for name in ("default", "other")}
    with Checkpointer() as checkpointer:
        # Pinning buffers would wait for the device, and hide a fault.
        checkpointer.start_save(state, tmp_path / "warm").result()
        checkpointer.save(state, tmp_path / "warmer")
        with another_stream(device):
            keep_busy(device)
            state["other"].fill_(1)
        keep_busy(device)
        state["default"].fill_(1)
        (checkpointer.start_save if background else checkpointer.save)(state, tmp_path / "c")
        for tensor in state.values():
            tensor.fill_(2)
    assert all(tensor.eq(1).all() for tensor in loaded(tmp_path / "c").values())


def test_a_load_comes_after_queued_work_and_is_done_when_it_returns(tmp_path, device):
    state = {"t": torch.ones(5 << 20, device=device)}
    with Checkpointer() as checkpointer:
        checkpointer.save(state, tmp_path / "c")
        keep_busy(device)
        state["t"].fill_(2)
        checkpointer.load(state, tmp_path / "c")
    with another_stream(device):
        assert state["t"].eq(1).all()
    assert state["t"].eq(1).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_through_a_save_and_resuming_from_it_agree(tmp_path, device, dtype):
    def build(seed):
        model = Net(seed).to(device, dtype)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.1, fused=True)}

    state, fresh = build(0), build(1)
    train(*state.values(), 2)
    expected = training_state(*state.values())
    with Checkpointer() as checkpointer:
        checkpointer.start_save(state, tmp_path / "c")
        train(*state.values(), 2, first=2)
        checkpointer.load(fresh, tmp_path / "c")
    assert training_state(*fresh.values()) == expected
    train(*fresh.values(), 2, first=2)
    assert training_state(*fresh.values()) == training_state(*state.values())


def test_tensors_move_between_the_device_and_the_host(tmp_path, device):
    def state(seed, device):
        common = (name for name in TORCH_DTYPES if name != "complex32" and not name.startswith("float4"))
        tensors = {name: random_tensor((33, 5), TORCH_DTYPES[name], seed).to(device) for name in common}
        large = random_tensor((3000, 3000), torch.bfloat16, seed).to(device)
        return tensors | {"transposed": large.T, "empty": large[:0], "host": random_tensor((3,), seed=seed)}

    with Checkpointer() as checkpointer:
        checkpointer.save(state(0, device), tmp_path / "c")
        for target in (state(1, device), state(1, "cpu"), made := {}):
            checkpointer.load(target, tmp_path / "c")
            assert frozen(target) == frozen(state(0, "cpu"))
    assert (made["transposed"].device.type, made["host"].device.type) == (device, "cpu")


def test_a_script_that_ends_during_a_save_still_finishes_it(tmp_path):
    script = (
        "import sys, torch, drawbar.checkpoint as c; c.async_save({'t': torch.ones(8 << 20)}, sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "c"], check=True)
    assert verify(tmp_path / "c").bytes > 32 << 20
