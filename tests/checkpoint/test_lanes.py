import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from drawbar.checkpoint.lanes import Stage, in_stages
from drawbar.checkpoint.routes import Route, Router
from tests.checkpoint.interrupts import interruptible

PATIENCE = 30


def stage(work, threads=2, begin=lambda index: None):
    return Stage(threads, begin, work)


def nothing(slot, task):
    pass


def lanes_running():
    return [thread for thread in threading.enumerate() if thread.name.startswith("drawbar-lane")]


@pytest.mark.parametrize(("tasks", "slots"), [(0, 3), (1, 3), (500, 1), (500, 7)])
def test_each_task_passes_both_stages_once_with_a_slot_of_its_own(tasks, slots):
    held, done = {}, []

    def fill(slot, task):
        assert slot in range(slots)
        assert held.setdefault(slot, task) == task

    def empty(slot, task):
        assert held.pop(slot) == task
        done.append(task)

    in_stages(range(tasks), slots, stage(fill), stage(empty, threads=4))
    assert sorted(done) == list(range(tasks))


def test_the_first_stage_fills_every_slot_while_the_second_is_busy():
    filled, all_filled = [], threading.Event()

    def fill(slot, task):
        filled.append(task)
        if len(filled) == 5:
            all_filled.set()

    def empty(slot, task):
        assert all_filled.wait(PATIENCE)
        assert task or filled == [0, 1, 2, 3, 4]

    in_stages(range(9), 5, stage(fill, threads=1), stage(empty, threads=1))
    assert filled == list(range(9))


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("at", [0, 20, 99])
def test_an_error_in_either_stage_is_raised_once_no_thread_is_left(failing, at):
    begun = []

    def fail(slot, task):
        begun.append(task)
        if task == at:
            raise OSError("no room")

    stages = [stage(nothing, threads=4), stage(nothing, threads=4)]
    stages[failing] = stage(fail, threads=1)
    with pytest.raises(OSError, match="no room"):
        in_stages(range(100), 3, *stages)
    assert begun[-1] == at
    assert not lanes_running()


@pytest.mark.parametrize("failing", [0, 1])
def test_a_thread_that_cannot_begin_leaves_no_other_waiting(failing):
    def refuse(index):
        raise RuntimeError("no stream")

    stages = [stage(nothing), stage(nothing)]
    stages[failing] = stage(nothing, begin=refuse)
    with pytest.raises(RuntimeError, match="no stream"):
        in_stages(range(100), 3, *stages)
    assert not lanes_running()


def test_an_interrupt_waits_for_the_transfer_under_way():
    finished = []

    def transfer(slot, task):
        if task == 3:
            interrupt()
            # Time enough for a caller that does not wait to be seen returning.
            threading.Event().wait(0.2)
        finished.append(task)

    with interruptible() as interrupt:
        in_stages(range(100), 2, stage(nothing, threads=1), stage(transfer, threads=1))
    assert finished == [0, 1, 2, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins a process")
def test_a_rank_that_is_pinned_to_one_core_copies_in_one_thread():
    def threads_when_pinned():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        return Router().memory_stage(Route("direct", None), nothing).threads

    # The pinning holds for that thread alone.
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(threads_when_pinned).result() == 1


def test_a_task_is_drawn_only_when_a_slot_is_free_for_it():
    done = []

    def tasks():
        for task in range(300):
            assert task - len(done) < 3
            yield task

    in_stages(tasks(), 3, stage(nothing, threads=4), stage(lambda slot, task: done.append(task)))
    assert sorted(done) == list(range(300))


def test_an_error_in_drawing_a_task_is_raised_once_no_thread_is_left():
    def tasks():
        yield from range(20)
        raise OSError("no more")

    with pytest.raises(OSError, match="no more"):
        in_stages(tasks(), 3, stage(nothing), stage(nothing))
    assert not lanes_running()


def test_one_thread_at_a_time_draws_a_task():
    def tasks():
        for task in range(50):
            time.sleep(0.001)  # a generator refuses a second caller meanwhile
            yield task

    done = []
    in_stages(tasks(), 7, stage(nothing, threads=4), stage(lambda slot, task: done.append(task)))
    assert sorted(done) == list(range(50))
