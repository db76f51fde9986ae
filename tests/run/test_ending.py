"""What a run leaves behind in its process."""

import contextlib
import gc
import sys
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist

import drawbar
from drawbar import link
from tests.ranks import run_ranks
from tests.run.support import Agent, Training, checkpointing, ddp, until

THREADS = Path("/proc/self/task")


def gloo_workers(besides):
    found = set()
    for thread in set(THREADS.iterdir()) - besides:
        with contextlib.suppress(OSError):  # it has just ended
            if "gloo_runloop" in (thread / "comm").read_text():
                found.add(thread)
    return found


def workers_during_and_after(root, story):
    def save(folder):
        if story == "a save failed" and run.completed == 1:
            raise OSError("the disk is full")

    gc.disable()  # no collection need come before the exit
    training = Training(ddp)
    own_files = {"save": save, "load": print} if story == "a save failed" else {}
    settings = None if story == "nothing is saved" else checkpointing(root, every_steps=1)
    with Agent(settings) as agent, contextlib.suppress(SystemExit):
        earlier = set(THREADS.iterdir())
        with drawbar.Run(**training.state, **own_files) as run:
            during = until(lambda: gloo_workers(besides=earlier))
            if story == "stopped" and dist.get_rank() == 0:
                agent.order(terminating=True)
            for _ in run.steps(3):
                training.step()
            if story == "exits with no groups":
                dist.destroy_process_group()
            if story.startswith("exits"):
                sys.exit(0)
    # /proc lists a thread for a moment after it was joined.
    with contextlib.suppress(AssertionError):
        until(lambda: not gloo_workers(besides=earlier), seconds=10)
    return during, gloo_workers(besides=earlier)


@pytest.mark.parametrize(
    "story", ["finished", "stopped", "a save failed", "nothing is saved", "exits", "exits with no groups"]
)
def test_no_thread_of_gloo_outlives_a_run_to_abort_the_process_at_its_exit(tmp_path, story):
    for during, after in run_ranks(2, workers_during_and_after, tmp_path, story):
        assert during
        assert after == set()


def test_no_sample_asks_torch_anything_once_the_run_has_ended():
    asking, asked_late = threading.Event(), []

    def collectives_entered():
        if threading.current_thread().name == "drawbar-link":
            asking.set()
            time.sleep(0.3)
        asked_late.append(ended)

    def close_during_a_sample(error):
        asking.clear()
        until(asking.is_set)
        close(error)

    ended = False
    with Agent():
        with drawbar.Run() as run:
            close, run._close = run._close, close_during_a_sample
            run._peers.collectives_entered = collectives_entered
        ended = True
        run._sample()  # one that the link's thread had already picked
        time.sleep(0.3 + link.SAMPLE_SECONDS)
    assert asked_late and not any(asked_late)
