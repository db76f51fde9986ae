import multiprocessing
import os
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.lifecycle.simulation.story import MOODS, Story

STORIES = int(os.environ.get("DRAWBAR_STORIES", 10_000))


def tell(seed):
    story = Story(seed)
    try:
        story.tell()
        story.check_ending()
    except Exception:
        return story.struck, Counter(), f"seed {seed}, after {dict(story.struck)}:\n{traceback.format_exc(-1)}"
    return story.struck, Counter(story.job.stored.status.restarts.reasons), None


def test_every_promise_holds_and_the_job_ends_through_random_faults():
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        struck, reasons, errors = zip(*pool.map(tell, range(STORIES), chunksize=100), strict=True)

    broken = [error for error in errors if error]
    assert not broken, f"{len(broken)} stories broke a promise; the first: {broken[0]}"
    # Or the stories would have stopped reaching the code that they are for.
    assert sum(struck, Counter()).keys() == set(MOODS[-1])
    reached = {"Preempted", "Resized", "NodeLost", "Hang", "Killed", "Evicted", "UnhealthyNode", "Edited"}
    assert sum(reasons, Counter()).keys() >= reached
