import contextlib
import dataclasses
import math
import random
import threading
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import drawbar
from drawbar import checkpoint, link
from drawbar.folder import committed_steps, step_name
from drawbar.run import agreement
from drawbar.run.compute import ComputeClock
from drawbar_api import wire
from tests.ranks import run_ranks
from tests.run.support import Agent, Training, checkpointing, ddp, fsdp, network, rank, until


def stopped_and_resumed(root, wrap, with_buffers):
    def attempt(folder, stop_at=None):
        model = nn.Sequential(nn.BatchNorm1d(7), *network()) if with_buffers else None
        training = Training(wrap, model)
        rows = torch.randn(12, 7)
        loader = StatefulDataLoader(rows, batch_size=2 + rank(), shuffle=True)
        batches = (batch for _ in range(99) for batch in loader)
        with (
            Agent(checkpointing(root, folder=folder, every_steps=3)) as agent,
            contextlib.suppress(SystemExit),
            drawbar.Run(**training.state, loader=loader) as run,
        ):
            for step in run.steps(12):
                training.step(next(batches))
                if step == stop_at and rank() == 2:
                    agent.order(terminating=True)
        return run.completed, training.weights()

    return attempt("undisturbed"), [attempt("disturbed", stop_at) for stop_at in (1, 6, None)]


@pytest.mark.parametrize(("wrap", "with_buffers"), [(ddp, False), (ddp, True), (fsdp, False)])
def test_three_ranks_resume_bit_for_bit_after_stops_that_one_of_them_heard(tmp_path, wrap, with_buffers):
    results = run_ranks(3, stopped_and_resumed, tmp_path, wrap, with_buffers)
    for undisturbed, attempts in results:
        assert attempts[-1] == undisturbed
    (first, second, _), *others = ([completed for completed, _ in attempts] for _, attempts in results)
    assert all(other == [first, second, 12] for other in others)
    # At most one step after the one in which the rank heard.
    assert first in (2, 3)
    assert second in (7, 8)


def barriers_at_random_moments(root):
    agreement.POLL_SECONDS = 0.003
    training, chance, asked, ended = Training(ddp), random.Random(rank()), [], threading.Event()

    def ask():
        while not ended.wait(chance.uniform(0, 0.1)):
            asked.append(f"{rank()}-{len(asked)}")
            agent.order(barrier=wire.Barrier(asked[-1], stop=False))
            until(lambda: ended.is_set() or (agent.state.barrier and agent.state.barrier.id == asked[-1]))

    with Agent(checkpointing(root, keep_last=999, every_steps=25)) as agent:
        asker = threading.Thread(target=ask)
        with drawbar.Run(**training.state) as run:
            asker.start()
            while not all(everyones(len(asked) > 5)):
                time.sleep(chance.choice([0, 0, 0.005]))
                training.step()
                time.sleep(chance.choice([0, 0, 0.005]))
                run.step()
        ended.set()
        asker.join()
    return asked[:5], run.completed


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def test_barriers_from_any_rank_at_any_moment_each_end_in_one_commit(tmp_path):
    results = run_ranks(3, barriers_at_random_moments, tmp_path)
    folder, honoured = tmp_path / "team/job", []
    for step in committed_steps(folder):
        echoed = checkpoint.verify(folder / step_name(step)).metadata["drawbar"]["barriers"]
        honoured += [each["id"] for each in echoed if each["step"] == step]
    assert all(honoured.count(barrier) == 1 for asked, _ in results for barrier in asked)
    assert set(range(25, results[0][1], 25)) <= set(committed_steps(folder))


def edits_heard_at_different_steps(root):
    training, settings = Training(ddp), checkpointing(root, every_steps=4, keep_last=99)
    with Agent(settings) as agent, drawbar.Run(**training.state) as run:
        for step in run.steps(22):
            training.step()
            if step == (5, 1, 17)[rank()]:
                agent.order(checkpointing=dataclasses.replace(settings, every_steps=10))
            if step == 0 and rank() == 1:  # its clock, or its agent, is alone in this
                agent.order(checkpointing=dataclasses.replace(settings, every_seconds=1e-9))


def test_an_edit_to_the_interval_applies_at_one_step_on_all_ranks(tmp_path):
    run_ranks(3, edits_heard_at_different_steps, tmp_path)
    assert committed_steps(tmp_path / "team/job") == [4, 10, 20, 22]


def nan_on_one_rank(root):
    training = Training(ddp)
    with (
        Agent(checkpointing(root, every_steps=2)) as agent,
        pytest.raises(drawbar.FatalError),
        drawbar.Run(**training.state) as run,
    ):
        for step in run.steps(9):
            run.report(loss=training.step() * (math.nan if (step, rank()) == (3, 1) else 1))
    dist.barrier()
    return agent.state.failure.message


def test_a_loss_that_is_not_finite_on_one_rank_fails_all_before_it_is_saved(tmp_path):
    assert all("step 4 is nan on rank 1" in message for message in run_ranks(3, nan_on_one_rank, tmp_path))
    assert committed_steps(tmp_path / "team/job") == [2]


def one_rank_cannot_save(root):
    errors = []

    def save(folder):
        if (run.completed, rank()) == (4, 1):
            raise OSError(28, "No space left on device")
        (folder / str(rank())).touch()

    with Agent(checkpointing(root, every_steps=2)) as agent, drawbar.Run(save=save, load=print) as run:
        for _ in run.steps(7):
            errors.append("No space" in agent.state.save_error)
    return errors


def test_a_save_that_fails_on_one_rank_is_known_to_all_and_training_goes_on(tmp_path):
    assert run_ranks(3, one_rank_cannot_save, tmp_path) == [[False] * 4 + [True] * 2 + [False]] * 3
    assert committed_steps(tmp_path / "team/job") == [2, 6, 7]


def short_of_memory_at_first(root):
    causes, model = [], nn.ParameterList([torch.ones(60 << 20)])
    with Agent(checkpointing(root, every_steps=1)) as agent, drawbar.Run(model=model) as run:
        for free in (rank() << 40, 1 << 40):
            with mock.patch("drawbar.memory.free_by_pool", return_value={f"node {rank()}": free}):
                run.step()
            causes.append(agent.state.save_blocked)
    return causes


def test_a_rank_whose_saves_block_tells_its_agent_until_it_has_room(tmp_path):
    short, roomy = run_ranks(2, short_of_memory_at_first, tmp_path)
    assert short == ["rank 0 needs 0.38 GiB more host memory for a copy", ""]
    assert roomy == ["", ""]


class Position:
    def __init__(self):
        self.state = {"rank": rank()}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state

    def load_resized(self, states):
        self.state = states


def at_this_size(root, steps):
    training, position = Training(fsdp), Position()
    loader = StatefulDataLoader(range(100 * rank(), 100 * rank() + 50))
    with (
        Agent(checkpointing(root)) as agent,
        drawbar.Run(**training.state, loader=loader, position=position) as run,
    ):
        restored, batches = training.weights(), iter(loader)
        seen = [(training.step(), next(batches).item())[1] for _ in run.steps(steps)]
    return restored, training.weights(), seen, position.state, agent.state.resumed.note


def test_at_another_size_the_weights_and_the_loaders_go_on_and_status_says_how(tmp_path):
    before = run_ranks(2, at_this_size, tmp_path, 3)
    for number, (restored, _, seen, position, note) in enumerate(run_ranks(3, at_this_size, tmp_path, 5)):
        assert restored == before[0][1]
        assert seen == [100 * number + 3, 100 * number + 4]
        assert position == [{"rank": 0}, {"rank": 1}]
        assert "saved by 2 ranks and resumed on 3" in note
        assert "loader goes on from an old rank's position, which may repeat or skip data" in note


class Meeting(Position):
    def load_resized(self, states):
        dist.barrier()


def with_an_iterator_made_earlier(root, steps):
    loader = StatefulDataLoader(range(50))
    batches = iter(loader)
    with (
        Agent(checkpointing(root, every_steps=3)) as agent,
        drawbar.Run(loader=loader, meeting=Meeting()) as run,
    ):
        seen = [next(batches).item() for _ in run.steps(steps)]
    return seen, agent.state.resumed


def test_at_another_size_all_ranks_turn_back_from_damage_to_one_ranks_loader(tmp_path):
    run_ranks(2, with_an_iterator_made_earlier, tmp_path, 6)
    with (tmp_path / "team/job" / step_name(6) / "rank-00001.safetensors").open("r+b") as shard:
        shard.seek(20)
        shard.write(b"\xff")
    for seen, resumed in run_ranks(3, with_an_iterator_made_earlier, tmp_path, 8, timeout=60):
        assert seen == [3, 4, 5, 6, 7]
        assert "rank-00001.safetensors fails its checksum" in resumed.note
        assert resumed.note.count("saved by 2 ranks") == 1


def fail_to_read_one_loader(root):
    def refuse(*_):
        raise checkpoint.StorageError("the server is gone")

    if rank() == 1:
        checkpoint.read_per_rank = refuse
    with pytest.raises(checkpoint.StorageError, match="the server is gone"):
        with_an_iterator_made_earlier(root, 6)


def test_at_another_size_all_ranks_hear_why_one_could_not_read_its_loader(tmp_path):
    run_ranks(2, with_an_iterator_made_earlier, tmp_path, 3)
    run_ranks(3, fail_to_read_one_loader, tmp_path, timeout=60)


def warnings_by_wrapping(root):
    found = {}
    for name, options in {"plain": {}, "exact": {"find_unused_parameters": True}}.items():
        model = nn.parallel.DistributedDataParallel(network(), **options)
        with warnings.catch_warnings(record=True) as caught, drawbar.Run(model=model, directory=root):
            found[name] = [each.filename for each in caught if "bit for bit" in str(each.message)]
    return found


def test_plain_ddp_gets_a_warning(tmp_path):
    assert run_ranks(3, warnings_by_wrapping, tmp_path)[0] == {"plain": [__file__], "exact": []}


def own_disks(root):
    with pytest.raises(drawbar.FatalError, match="FolderNotShared: rank 1"):
        drawbar.Run(directory=root / str(rank())).__enter__()
    dist.barrier()


def test_a_folder_that_the_ranks_do_not_share_is_fatal(tmp_path):
    run_ranks(2, own_disks, tmp_path)


PAUSE = 0.06


def compute_times(wrap):
    """By where rank 1 is slow. Everywhere: all ranks are."""
    times = {}
    for place in ("loading", "a layer", "after the backward pass", "everywhere"):

        def pause(here, place=place):
            if (here == place and rank() == 1) or (here, place) == ("a layer", "everywhere"):
                time.sleep(PAUSE)

        model = network()
        model[2].register_forward_hook(lambda *_, pause=pause: pause("a layer"))
        training = Training(wrap, model)
        training.optimizer.register_step_pre_hook(lambda *_, pause=pause: pause("after the backward pass"))
        with Agent() as agent, drawbar.Run(**training.state) as run:
            for _ in run.steps(7):
                pause("loading")
                training.step()
        times[place] = agent.state.progress.compute_seconds
    return times


@pytest.mark.parametrize("wrap", [ddp, fsdp])
def test_compute_time_singles_out_a_slow_rank_and_none_in_an_even_job(wrap):
    fast, slow = run_ranks(2, compute_times, wrap)
    assert min(fast.pop("everywhere"), slow.pop("everywhere")) >= PAUSE
    for place in fast:
        assert slow[place] >= PAUSE
        assert slow[place] - fast[place] > PAUSE / 2, place


def compute_time_of_queued_work():
    model = nn.Linear(4, 4).cuda()
    # A tenth of a second at least, which the host does not wait for.
    model.register_forward_hook(lambda *_: torch.cuda._sleep(300_000_000))
    model = nn.parallel.DistributedDataParallel(model)
    # A Run with no peers has no stragglers to look for, and keeps no such clock.
    clock = ComputeClock([model])
    for _ in range(7):
        clock.begin_step()
        model(torch.ones(4, device="cuda")).sum().backward()
        clock.end_step()
        torch.cuda.synchronize()
    return clock.seconds


@pytest.mark.gpu
def test_on_a_gpu_compute_time_is_that_of_the_kernels():
    assert run_ranks(1, compute_time_of_queued_work, nccl=True)[0] > 0.09


def one_rank_lingers(root):
    """Rank 1 stays out of a collective, and later writes slowly, until the others' agents have seen it."""
    training = Training(ddp)

    def wait_for_peer(flag, condition):
        threading.Thread(target=lambda: (until(condition), (root / flag).touch())).start()

    def save(folder):
        if rank() == 0:
            first = agent.state.pulse
            wait_for_peer("pulse", lambda: agent.state.pulse > first + 5)
        else:
            until(lambda: (drawbar.alive(), (root / "pulse").exists())[1])

    with Agent(checkpointing(root)) as agent, drawbar.Run(save=save, load=print) as run:
        training.step()
        entered = run._peers.collectives_entered()
        until(lambda: agent.state.collectives == entered)
        if rank() == 0:
            wait_for_peer("hang", lambda: agent.state.collectives > entered)
        else:
            until((root / "hang").exists)
            assert agent.state.collectives == entered
        training.step()
        run.step()
    return entered


def test_an_agent_can_tell_who_is_stuck_and_that_a_peers_slow_save_is_no_hang(tmp_path):
    waiting, lingering = run_ranks(2, one_rank_lingers, tmp_path)
    assert waiting == lingering


def count_after_saves(root):
    """The count must not depend on when a rank was last sampled."""
    link.SAMPLE_SECONDS = 0.001 if rank() == 0 else 600
    training = Training(ddp)
    with Agent(checkpointing(root, every_steps=1)) as agent, drawbar.Run(**training.state) as run:
        for _ in run.steps(3):
            training.step()
    assert agent.state.collectives == run._peers.collectives_entered()
    return agent.state.collectives


def test_saves_do_not_make_one_rank_seem_ahead_of_the_others(tmp_path):
    first, *others = run_ranks(3, count_after_saves, tmp_path)
    assert others == [first, first]
    assert first > 3
