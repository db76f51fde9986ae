import dataclasses
import math
import os
import random
import signal
import threading
import time

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import drawbar
from drawbar import checkpoint, link
from drawbar.folder import committed_steps, step_name
from drawbar_api import names, wire
from tests.run.support import Agent, Training, checkpointing, until


def train(steps, **options):
    training, done = Training(), []
    with drawbar.Run(**training.state, **options) as run:
        for step in run.steps(steps):
            run.report(loss=training.step())
            done.append(step)
    return training.weights(), done


def test_a_second_run_goes_on_where_the_first_ended(tmp_path):
    train(4, directory=tmp_path)
    assert train(9, directory=tmp_path) == (train(9)[0], [4, 5, 6, 7, 8])
    assert train(9, directory=tmp_path) == (train(9)[0], [])


def test_periodic_saves_the_last_step_and_retention(tmp_path):
    train(11, directory=tmp_path, every_steps=2, keep_last=2, keep_every_steps=4)
    assert committed_steps(tmp_path) == [4, 8, 10, 11]


def test_a_background_save_holds_the_state_of_its_own_step(tmp_path):
    train(8, directory=tmp_path, every_steps=1, keep_last=8)
    for step in (1, 4, 7):
        training = Training()
        checkpoint.load({"model": training.model}, tmp_path / step_name(step), partial=True)
        assert training.weights() == train(step)[0]


def test_every_generator_is_restored_whatever_the_script_draws_before_its_loop(tmp_path):
    def draws(steps, directory):
        random.seed(1), np.random.seed(2), torch.manual_seed(3)
        with drawbar.Run(directory=directory) as run:
            iter(DataLoader(range(4))), random.random()
            return [(random.gauss(), np.random.randn(), torch.rand(1).item()) for _ in run.steps(steps)]

    assert draws(3, tmp_path) + draws(6, tmp_path) == draws(6, None)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("iterator_first", [False, True])
def test_a_stateful_loader_resumes_at_any_step_also_through_an_iterator_made_earlier(
    tmp_path, workers, iterator_first
):
    def batches(steps, directory):
        torch.manual_seed(0)
        loader = StatefulDataLoader(range(6), batch_size=2, shuffle=True, num_workers=workers)
        iterator, seen = iter(loader) if iterator_first else iter(()), []
        with drawbar.Run(loader=loader, directory=directory) as run:
            for _ in run.steps(steps):
                while (batch := next(iterator, None)) is None:
                    iterator = iter(loader)
                seen.append((batch.tolist(), torch.rand(1).item()))
        return seen

    assert [batch for steps in range(1, 8) for batch in batches(steps, tmp_path)] == batches(7, None)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
        lambda optimizer: lr_scheduler.SequentialLR(
            optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [2])], [4]
        ),
    ],
    ids=["lambda", "one cycle", "sequential"],
)
def test_schedulers_scalers_and_averaged_models_resume_exactly(tmp_path, schedule):
    def average_after(steps, directory):
        training = Training()
        scheduler, scaler = schedule(training.optimizer), torch.GradScaler("cpu", growth_interval=2)
        average = swa_utils.AveragedModel(training.model)
        more = {"scheduler": scheduler, "scaler": scaler, "average": average}
        with drawbar.Run(**training.state, **more, directory=directory) as run:
            for _ in run.steps(steps):
                scaler.scale(training.model(torch.randn(4, 7)).square().mean()).backward()
                scaler.step(training.optimizer)
                scaler.update()
                training.optimizer.zero_grad()
                scheduler.step()
                average.update_parameters(training.model)
        return [each.tolist() for each in average.parameters()], scaler.get_scale()

    average_after(3, tmp_path)
    assert average_after(8, tmp_path) == average_after(8, None)


def test_break_counts_the_step_and_saves_it(tmp_path):
    with drawbar.Run(directory=tmp_path) as run:
        for step in run.steps(10):
            if step == 2:
                break
    assert committed_steps(tmp_path) == [3]


def test_a_framework_can_own_the_loop_and_the_files(tmp_path):
    def attempt(steps):
        count = [0]
        save = lambda folder: (folder / "count").write_text(str(count[0]))  # noqa: E731
        load = lambda folder: count.insert(0, int((folder / "count").read_text()))  # noqa: E731
        with drawbar.Run(save=save, load=load, directory=tmp_path, every_steps=2) as run:
            began = count[0], run.completed
            while count[0] < steps:
                count[0] += 1
                run.step()
        return began

    assert [attempt(3), attempt(5)] == [(0, 0), (3, 3)]
    (tmp_path / step_name(5) / "files" / "count").write_text("7")
    assert attempt(5) == (4, 4)


def test_a_crash_saves_nothing_new_and_lets_the_save_in_flight_finish(tmp_path):
    with pytest.raises(ZeroDivisionError), drawbar.Run(directory=tmp_path, every_steps=2) as run:
        for step in run.steps(10):
            1 / (step - 3)
    assert committed_steps(tmp_path) == [2]


@pytest.mark.parametrize("saves", [True, False])
def test_sigterm_commits_the_step_under_way_and_skips_the_code_after_the_loop(tmp_path, saves):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as stop, drawbar.Run(directory=tmp_path if saves else None) as run:
        for step in run.steps(10):
            if step == 3:
                os.kill(os.getpid(), signal.SIGTERM)
        pytest.fail("this ran as if training had finished")
    assert (stop.value.code, run.completed) == (link.STOPPED_EXIT_CODE, 4)
    assert committed_steps(tmp_path) == ([4] if saves else [])
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_stop_during_the_last_step_is_no_success(tmp_path):
    with Agent(checkpointing(tmp_path)) as agent, pytest.raises(SystemExit), drawbar.Run() as run:
        for step in run.steps(2):
            agent.order(terminating=step == 1)
    assert (agent.state.stopped, agent.state.commit.step, agent.state.run) == (True, 2, "attached")


def test_a_stop_before_the_first_step_ends_at_once(tmp_path):
    agent = Agent(checkpointing(tmp_path), barrier=wire.Barrier("drain", stop=True))
    with agent, pytest.raises(SystemExit), drawbar.Run():
        pytest.fail("the script went on")
    assert (agent.state.stopped, agent.state.barrier) == (True, wire.BarrierOutcome("drain", 0))
    assert committed_steps(tmp_path / "team/job") == []


def test_a_barrier_is_honoured_once_also_across_attempts(tmp_path):
    settings, barrier = checkpointing(tmp_path, keep_last=9), wire.Barrier("before-upgrade", stop=False)
    with Agent(settings) as agent, drawbar.Run() as run:
        for step in run.steps(6):
            if step == 1:
                agent.order(barrier=barrier)
    with Agent(settings, barrier=barrier) as agent:
        train_nothing(9)
    assert committed_steps(tmp_path / "team/job") == [2, 6, 9]
    assert agent.state.barrier == wire.BarrierOutcome("before-upgrade", 2)
    echoed = checkpoint.read_manifest(tmp_path / "team/job" / step_name(2)).metadata["drawbar"]["barriers"]
    assert [each["id"] for each in echoed] == ["before-upgrade"]


def train_nothing(steps):
    with drawbar.Run() as run:
        list(run.steps(steps))


def test_a_barrier_at_a_step_already_saved_is_answered_with_that_checkpoint(tmp_path):
    with Agent(checkpointing(tmp_path)):
        train_nothing(3)
    with Agent(checkpointing(tmp_path), barrier=wire.Barrier("now", stop=False)) as agent, drawbar.Run():
        assert agent.state.barrier == wire.BarrierOutcome("now", 3)
        assert agent.state.commit.path == "team/job/step-000000003"


def test_a_job_with_no_checkpoints_says_so_to_a_request_and_ignores_the_scripts_directory(tmp_path):
    with Agent(barrier=wire.Barrier("now", stop=False)) as agent:
        train(2, directory=tmp_path)
    assert "no spec.checkpoint" in agent.state.barrier.error
    assert list(tmp_path.iterdir()) == []


def test_saves_by_time_begin_and_end_with_live_edits(tmp_path):
    settings = checkpointing(tmp_path, every_seconds=3600, keep_last=99)
    with Agent(settings) as agent, drawbar.Run() as run:
        for step in run.steps(9):
            if step in (3, 4):
                edited = dataclasses.replace(settings, every_seconds=1e-9 if step == 3 else None)
                agent.order(checkpointing=edited)
    assert committed_steps(tmp_path / "team/job") == [4, 9]


def test_a_pod_with_no_agent_takes_its_settings_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv(names.CHECKPOINTING_ENV, wire.encode(checkpointing(tmp_path, every_steps=2)).decode())
    monkeypatch.setenv(names.ATTEMPT_ENV, "2")
    train(3, directory=tmp_path / "ignored")
    assert committed_steps(tmp_path / "team/job") == [2, 3]
    monkeypatch.setenv(names.ATTEMPT_ENV, "1")
    with pytest.raises(drawbar.FatalError, match="Superseded"):
        train(5)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_pod_that_asked_for_gpus_does_not_train_without_them(monkeypatch):
    monkeypatch.setenv(names.GPUS_ENV, "8")
    with pytest.raises(RuntimeError, match="no CUDA device"):
        train(1)


def test_progress_reaches_the_agent(tmp_path):
    with Agent(checkpointing(tmp_path)) as agent, drawbar.Run() as run:
        assert (agent.state.run, agent.state.resumed) == ("attached", wire.Resumed(0))
        for step in run.steps(4):
            assert agent.state.progress.step == step
            time.sleep(0.01)
            run.report(loss=torch.tensor(2.5, requires_grad=True), tokens=torch.tensor(60))
            run.report(tokens=40, validation_loss=3.0)
    progress = agent.state.progress
    assert (progress.step, progress.total_steps, progress.loss, progress.validation_loss) == (4, 4, 2.5, 3)
    assert progress.tokens_per_second == pytest.approx(400 / progress.kept_seconds)
    assert progress.step_seconds >= 0.01
    assert (agent.state.run, agent.state.commit.step) == ("detached", 4)


def test_a_slow_sample_does_not_replace_the_last_report():
    held, ended, delivered = threading.Event(), threading.Event(), threading.Event()

    def update(**changes):
        slow = "progress" in changes and threading.current_thread().name == "drawbar-link"
        if slow and not held.is_set():
            held.set()
            ended.wait(0.5)  # runs out if the end waits for this sample
        link.Link.update(agent.link, **changes)
        if slow:
            delivered.set()

    with Agent() as agent:
        with drawbar.Run() as run:
            run.step()
            agent.link.update = update
            until(held.is_set)
            run.report(validation_loss=3.0)
        ended.set()
        until(delivered.is_set)
    assert agent.state.progress.validation_loss == 3


def test_kept_time_and_metadata_carry_over_but_a_recreated_job_counts_its_own_time(tmp_path):
    with Agent(checkpointing(tmp_path)) as first, drawbar.Run(metadata={"data": "v1"}) as run:
        for _ in run.steps(1):
            time.sleep(0.01)
    with Agent(checkpointing(tmp_path)) as second, drawbar.Run() as run:
        assert run.restored_metadata == {"data": "v1"}
    with Agent(checkpointing(tmp_path, job_uid="uid-2", job_created=2000)) as recreated:
        train_nothing(1)
    assert second.state.progress.kept_seconds == first.state.progress.kept_seconds >= 0.01
    assert recreated.state.progress.kept_seconds == 0
    assert recreated.state.resumed.step == 1
    assert "an earlier job of the same name" in recreated.state.resumed.note


@pytest.mark.parametrize("poisoned", ["loss", "weights"])
def test_what_is_not_finite_is_never_checkpointed(tmp_path, poisoned):
    training = Training()
    with (
        Agent(checkpointing(tmp_path, every_steps=2)) as agent,
        pytest.raises(drawbar.FatalError),
        drawbar.Run(**training.state) as run,
    ):
        for step in run.steps(9):
            loss = training.step()
            if step == 3 and poisoned == "weights":
                training.model[3].bias.data[5] = -math.inf
            run.report(loss=loss * math.nan if step == 3 and poisoned == "loss" else loss)
    assert committed_steps(tmp_path / "team/job") == [2]
    assert agent.state.failure.reason == "LossNotFinite"
    assert "step 4" in agent.state.failure.message


def test_state_that_no_checkpoint_can_hold_fails_the_job(tmp_path):
    class Odd:
        state_dict = staticmethod(lambda: {"call": print})
        load_state_dict = staticmethod(print)

    with pytest.raises(drawbar.FatalError, match="UnsupportedState"):
        train(9, odd=Odd(), directory=tmp_path, every_steps=1)


def test_a_stale_attempt_commits_and_deletes_nothing(tmp_path):
    with (
        pytest.raises(drawbar.FatalError, match="Superseded"),
        Agent(checkpointing(tmp_path, every_steps=1, keep_last=1)) as agent,
        drawbar.Run() as stale,
    ):
        stale.step()
        until(lambda: agent.state.commit)
        with drawbar.Run() as newer:
            newer.step()
            newer.step()
        stale.step()
    assert committed_steps(tmp_path / "team/job") == [3]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"every_steps": 0}, "every_steps must be a whole number"),
        ({"every_steps": "500"}, "every_steps must be a whole number"),
        ({"keep_last": None}, "keep_last must be a whole number"),
        ({"every_seconds": "15m"}, "every_seconds must be a number"),
        ({"directory": ""}, "directory is empty"),
        ({"every_step": 5}, "no option named every_step"),
        ({"loader": DataLoader(range(3))}, "StatefulDataLoader"),
        ({"save": print}, "both save= and load="),
        ({"metadata": {"a": {1}}}, "not JSON serializable"),
        ({"metadata": {"drawbar": 1}}, "metadata"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        drawbar.Run(**arguments)


def test_steps_need_a_with_block():
    with pytest.raises(RuntimeError, match=r"inside `with"):
        next(drawbar.Run().steps(1))


@pytest.mark.gpu
def test_on_a_gpu_the_generator_is_restored_and_a_late_nan_is_still_caught(tmp_path):
    def draws(steps, directory):
        torch.manual_seed(0)
        with drawbar.Run(directory=directory) as run:
            return [torch.rand(1, device="cuda").item() for _ in run.steps(steps)]

    assert draws(2, tmp_path) + draws(4, tmp_path) == draws(4, None)
    with pytest.raises(drawbar.FatalError, match="LossNotFinite"), drawbar.Run(directory=tmp_path) as run:
        for _ in run.steps(5):
            torch.cuda._sleep(100_000_000)
            run.report(loss=torch.zeros((), device="cuda") / 0)
    assert committed_steps(tmp_path) == [2, 4]
