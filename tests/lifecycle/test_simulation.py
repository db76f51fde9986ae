"""A failure names its seed, and `tell(seed)` goes through that story again."""

import multiprocessing
import os
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.lifecycle.simulation.story import MOODS, Story

STORIES = int(os.environ.get("DRAWBAR_STORIES", 10_000))
# Or the stories would have stopped reaching the code that they are for.
MUST_HAPPEN = {
    *("Preempted", "Resized", "SpareUsed", "Edited", "Suspended", "Evicted", "UnhealthyNode", "Checkpointed"),
    *("NodeLost", "Hang", "Killed", "PodRejected", "Unschedulable"),
}


def tell(seed):
    story, error = Story(seed), None
    try:
        story.tell()
        story.check_ending()
    except Exception:
        error = f"seed {seed}, after {dict(story.struck)}:\n{traceback.format_exc(-1)}"
    return set(story.struck), story.promises.events, error


def test_every_promise_holds_and_the_job_ends_through_random_faults():
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        struck, events, errors = zip(*pool.map(tell, range(STORIES), chunksize=100), strict=True)

    broken = [error for error in errors if error]
    assert not broken, f"{len(broken)} stories broke a promise; the first: {broken[0]}"
    assert set().union(*struck) == set(MOODS[-1])
    stories_with = Counter(reason for reasons in events for reason in reasons)
    assert not [reason for reason in MUST_HAPPEN if stories_with[reason] <= STORIES / 500]
