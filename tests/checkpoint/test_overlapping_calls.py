"""Saves and loads that begin during another: in a signal handler, a callback or a second thread."""

import faulthandler
import itertools
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist

from drawbar.checkpoint import (
    Checkpointer,
    CheckpointError,
    StorageError,
    async_save,
    load,
    messages,
    save,
    signals,
)
from drawbar.checkpoint.disk import File
from tests.checkpoint.interrupts import at_call, handling, in_a_handler
from tests.ranks import run_ranks


def numbered(value):
    return {f"t{value}": torch.full((100_000,), value)}


def value_in(path):
    load(state := {}, path, alone=True)
    ((name, tensor),) = state.items()
    assert tensor.eq(int(name[1:])).all()
    return int(name[1:])


@pytest.mark.parametrize("write", [save, lambda *call: async_save(*call).result()], ids=["save", "async"])
def test_a_save_in_a_signal_handler_and_the_one_that_it_cut_into_are_both_whole(tmp_path, write):
    handler = in_a_handler(lambda: write(numbered(2), tmp_path / "second"))
    with handler as send, at_call(File, "write", send):
        save(numbered(1), tmp_path / "first")
    assert (value_in(tmp_path / "first"), value_in(tmp_path / "second")) == (1, 2)


def test_at_one_path_the_handlers_save_stays(tmp_path):
    save(numbered(0), tmp_path)
    handler = in_a_handler(lambda: save(numbered(2), tmp_path))
    with handler as send, at_call(File, "write", send), pytest.raises(StorageError):
        save(numbered(1), tmp_path)
    assert value_in(tmp_path) == 2


def test_threads_that_save_and_load_at_once_each_get_their_own_values(tmp_path):
    def go_round(value):
        for turn in range(20):
            async_save(numbered(value), path := tmp_path / str(value)).result()
            save(numbered(value + turn), path)
            assert value_in(path) == value + turn

    with ThreadPoolExecutor(3) as executor:
        list(executor.map(go_round, (100, 200, 300)))


def test_a_load_in_another_thread_does_not_change_what_is_being_written(tmp_path):
    save(numbered(1), tmp_path / "first", alone=True)
    with at_call(File, "write", lambda: value_in(tmp_path / "first")) as found:
        save(numbered(2), tmp_path / "second", alone=True)
    assert (found, value_in(tmp_path / "second")) == ([1], 2)


def save_in_a_callback(folder):
    with Checkpointer() as checkpointer:

        def write_files(files):
            checkpointer.start_save(numbered(2), folder / "inner").result()
            (files / "note").touch()

        checkpointer.save(numbered(1), folder / "outer", write_files=write_files)
        checkpointer.load(state := {"t1": torch.full((100_000,), 0)}, folder / "outer", partial=True)
    return state["t1"].unique().item(), value_in(folder / "inner")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_callback_may_save_with_the_checkpointer_that_called_it(tmp_path, ranks):
    assert run_ranks(ranks, save_in_a_callback, tmp_path) == [(1, 2)] * ranks


def save_in_two_threads(folder):
    def second():
        with pytest.raises(CheckpointError, match="another thread is saving or loading with the same ranks"):
            save(numbered(2), folder / "second")
        return save(numbered(3), folder / str(dist.get_rank()), alone=True)

    with at_call(File, "write", second):
        save(numbered(1), folder / "first")
    return value_in(folder / "first"), value_in(folder / str(dist.get_rank()))


def test_with_several_ranks_a_second_thread_is_refused_unless_it_acts_alone(tmp_path):
    assert run_ranks(2, save_in_two_threads, tmp_path) == [(1, 3)] * 2


def save_against_a_load(path):
    save(numbered(1), path)
    with pytest.raises(CheckpointError, match="rank 0 is in a save and rank 1 in a load"):
        load({}, path) if dist.get_rank() else save(numbered(2), path)
    load(state := {}, path)
    return list(state)


def test_ranks_that_make_different_calls_are_told_so_and_can_go_on(tmp_path):
    assert run_ranks(2, save_against_a_load, tmp_path) == [["t1"]] * 2


def outcome(call, *arguments):
    try:
        call(*arguments)
    except (CheckpointError, KeyboardInterrupt, SystemExit) as error:
        return type(error).__name__
    return "done"


def async_save_to_its_end(*arguments):
    async_save(*arguments).result()


# Each call, with how many messages a rank sends on the main thread: in all, and before the data moves.
CALLS = {save: (2, 1), async_save_to_its_end: (1, 1), load: (4, 2)}


def signal_at_each_message(folder, number, signalled):
    """After each, all ranks save again. Gives what each call did, and whether a handler's save came."""

    def send():
        if dist.get_rank() in signalled:
            signal.raise_signal(number)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: save(numbered(2), folder / "last"))
    outcomes = []
    for call, (count, early) in CALLS.items():
        for index, half in itertools.product(range(count), ("send", "expect")):
            save(numbered(1), folder / "c")
            save(numbered(0), folder / "last")
            with at_call(messages, half, send, index):
                ended = outcome(call, numbered(1), folder / "c")
            save(numbered(3), folder / "after")
            outcomes.append((index < early, ended, value_in(folder / "last") == 2))
            assert (value_in(folder / "c"), value_in(folder / "after")) == (1, 3)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return set(outcomes)


@pytest.mark.parametrize("signalled", [[0], [1], [0, 1]], ids=str)
def test_ctrl_c_at_any_message_fails_the_call_for_all_or_comes_after_it(tmp_path, signalled):
    for rank, outcomes in enumerate(run_ranks(2, signal_at_each_message, tmp_path, signal.SIGINT, signalled)):
        early, late = ["KeyboardInterrupt"] * 2 if rank in signalled else ["CheckpointError", "done"]
        assert outcomes == {(True, early, False), (False, late, False)}


def test_with_several_ranks_a_handler_saves_when_the_call_has_ended(tmp_path):
    for outcomes in run_ranks(2, signal_at_each_message, tmp_path, signal.SIGTERM, [0, 1]):
        assert outcomes == {(True, "done", True), (False, "done", True)}


def leave_in_a_callback(folder, leave):
    """Rank 0 waits in the framework's own collective, which rank 1 joins only after it has left the save."""
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def write_files(_):
        if dist.get_rank() == 1:
            leave()
        dist.barrier()
        sys.exit()

    checkpointer = Checkpointer()
    ended = outcome(lambda: checkpointer.save(numbered(1), folder / "c", write_files=write_files))
    if dist.get_rank() == 1:
        dist.barrier()
    with pytest.raises(CheckpointError, match=f"left an earlier save or load by {ended}"):
        checkpointer.save(numbered(2), folder / "c")
    return ended


@pytest.mark.parametrize(
    ("leave", "raised"),
    [(sys.exit, "SystemExit"), (partial(signal.raise_signal, signal.SIGINT), "KeyboardInterrupt")],
    ids=["exit", "Ctrl-C"],
)
def test_a_rank_leaves_a_frameworks_function_at_once_and_then_refuses_to_go_on(tmp_path, leave, raised):
    assert run_ranks(2, leave_in_a_callback, tmp_path, leave) == ["SystemExit", raised]


def test_a_hold_keeps_what_was_set_on_top_of_pythons_handler(tmp_path):
    handled = []
    with handling(signal.SIGUSR1, lambda *_: handled.append(1)), (tmp_path / "stacks").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, all_threads=False, chain=True)
        try:
            with signals.held():
                signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert len(handled) == (tmp_path / "stacks").read_text().count("most recent call first") == 2


def test_every_held_signal_is_handled_once_even_if_a_handler_raises():
    handled = []

    def handle(number, _):
        handled.append(number)
        raise TimeoutError

    with handling(signal.SIGUSR1, handle), handling(signal.SIGUSR2, handle):
        with pytest.raises(TimeoutError), signals.held():
            for number in (signal.SIGUSR2, signal.SIGUSR1, signal.SIGUSR2):
                signal.raise_signal(number)
            handled.append("ended")
        assert signal.getsignal(signal.SIGUSR1) is signal.getsignal(signal.SIGUSR2) is handle
    assert handled == ["ended", signal.SIGUSR2, signal.SIGUSR1]


def test_a_handler_that_is_set_during_a_hold_stays_and_may_call_the_earlier_one():
    handled = []
    with handling(signal.SIGUSR1, lambda *_: handled.append("earlier")):
        with signals.held():
            earlier = signal.signal(signal.SIGUSR1, lambda *call: (handled.append("new"), earlier(*call)))
        signal.raise_signal(signal.SIGUSR1)
    assert handled == ["new", "earlier"]
