"""Two workers of real torch ranks. They share their warm processes, whose imports take seconds."""

import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from drawbar_api import wire
from tests.agent.harness import Worker

SCRIPT = """
import os, pathlib, random, sys, time
warm = "torch._dynamo" in sys.modules
import drawbar, numpy, torch, torch.distributed as dist

def stuck_in_my_code():
    time.sleep(600)

mode = pathlib.Path("mode").read_text()
if mode == "draw":
    loader = torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1)
    numbers = random.random(), numpy.random.rand(), torch.rand(1).item()
    print("drew", warm, [batch.tolist() for batch in loader], *numbers)
    sys.exit()
dist.init_process_group("gloo")
with drawbar.Run(model=torch.nn.Linear(2, 2)) as run:
    for step in run.steps(10**9):
        if step == 3 and dist.get_rank() == 3:
            {"hang": stuck_in_my_code, "raise": lambda: {}["key"]}.get(mode, int)()
        dist.all_reduce(torch.ones(1))
        time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def pair():
    with tempfile.TemporaryDirectory() as folder:
        workers = [Worker(Path(folder, name)) for name in "ab"]
        program = wire.Program("1", (sys.executable, "train.py"), ranks=2)
        for worker in workers:
            (worker.folder / "train.py").write_text(SCRIPT)
            worker.direct(program=program, checkpointing=wire.Checkpointing(folder, "job", "a/b", "uid", 0))
        for worker in workers:
            worker.report(lambda report: report.prepared)
        yield workers
        for worker in workers:
            worker.close()


def begin(pair, mode):
    port = pair[0].reports[-1].port
    for index, worker in enumerate(pair):
        (worker.folder / "mode").write_text(mode)
        worker.direct(hung=False)
        worker.begin(index, 2, port)


def test_forked_ranks_have_torch_loaded_draw_their_own_numbers_and_can_have_loader_workers(pair):
    begin(pair, "draw")
    assert [worker.final().state for worker in pair] == ["Succeeded"] * 2
    first, second = pair[0].printed(r"drew True \[\[0, 1\], \[2, 3\]\] (\S+) (\S+) (\S+)", 2)
    assert all(one != other for one, other in zip(first, second, strict=True))


def test_the_peers_of_a_killed_rank_say_that_they_are_not_the_cause(pair):
    begin(pair, "train")
    attempt = pair[1].stepping().attempt
    os.kill(pair[1].pid(3, attempt), signal.SIGKILL)
    peer, victim = (worker.final().failure for worker in pair)
    assert (victim.reason, victim.rank, victim.secondary, peer.secondary) == ("Killed", 3, False, True)


def test_an_exception_is_the_cause_and_not_the_errors_that_follow_it(pair):
    begin(pair, "raise")
    peer, victim = (worker.final().failure for worker in pair)
    assert (victim.message, victim.secondary) == ("rank 3 exited with code 1: KeyError: 'key'", False)
    assert peer.secondary


def test_ranks_that_wait_for_a_hung_one_say_so(pair):
    begin(pair, "hang")
    for worker in pair:
        worker.report(lambda report: report.progress and report.progress.step == 3)
    for worker in pair:
        worker.direct(attempt=None, hung=True)
    peer, stuck = (worker.final().failure for worker in pair)
    assert (stuck.reason, stuck.rank, stuck.secondary, peer.secondary) == ("Hang", 3, False, True)
    assert stuck.collectives is not None
    assert "stuck_in_my_code" in stuck.message


def test_sigterm_to_one_agent_stops_all_ranks_at_one_commit(pair):
    begin(pair, "train")
    pair[1].stepping()
    pair[1].process.terminate()
    reports = [worker.final() for worker in pair]
    assert [report.state for report in reports] == ["Stopped"] * 2
    assert len({step for report in reports for step in (report.commit.step, report.progress.step)}) == 1
