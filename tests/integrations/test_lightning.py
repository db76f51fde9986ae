import contextlib
import os
import shutil
import signal
import time
import warnings
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    GradientAccumulationScheduler,
    LambdaCallback,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from torch.distributed.fsdp import fully_shard
from torch.optim import lr_scheduler
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from drawbar import FatalError
from drawbar.folder import committed_steps
from drawbar.integrations.lightning import DrawbarCallback
from drawbar.integrations.lightning_data import DataPosition
from drawbar.run.generators import Generators
from tests.ranks import preload, run_ranks
from tests.run.support import Agent, checkpointing, network

preload("drawbar.integrations.lightning")

pytestmark = pytest.mark.filterwarnings("ignore")


class Module(lightning.LightningModule):
    def __init__(self, stop):
        super().__init__()
        self.net, self.seen, self.stop = network(), [], stop
        self.average = torch.nn.Parameter(torch.zeros(1), requires_grad=False)

    def training_step(self, batch, _):
        self.seen.append((self.current_epoch, batch[1].tolist()))
        if self.stop:
            os.kill(os.getpid(), signal.SIGTERM)
        return self.net(batch[0]).square().mean()

    def on_train_batch_end(self, *_):
        self.average.lerp_(self.net[-1].bias.detach(), 0.1)

    def on_validation_start(self):
        self.seen.append((self.current_epoch, []))

    def validation_step(self, batch, _):
        self.log("val_loss", self.net(batch[0]).square().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        schedulers = [{"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.5)}]
        if self.trainer.enable_validation:
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99)
            schedulers.append({"scheduler": plateau, "monitor": "val_loss"})
        return [optimizer], schedulers


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def rows():
    return TensorDataset(torch.randn(12 * world_size(), 7), torch.arange(12 * world_size()))


def make_trainer(callbacks, **changes):
    options = {
        "accelerator": "cpu",
        "devices": world_size(),
        "strategy": "ddp" if world_size() > 1 else "auto",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accumulate_grad_batches": 2,
        "num_sanity_val_steps": 0,
    }
    return lightning.Trainer(callbacks=callbacks, **options | changes)


def with_own_generator(data, **options):
    return DataLoader(data, generator=torch.Generator().manual_seed(1), **options)


def with_seeded_batches(data, batch_size, shuffle):
    sampler = RandomSampler(data, generator=torch.Generator().manual_seed(1))
    return DataLoader(data, batch_sampler=BatchSampler(sampler, batch_size, drop_last=False))


def fit(root, stop, loader=DataLoader, validate=False, callbacks=list, **options):
    module, data = Module(stop), rows()
    trainer = make_trainer([*callbacks(), DrawbarCallback()], **options)
    with Agent(checkpointing(root)) as agent, contextlib.suppress(SystemExit):
        trainer.fit(module, loader(data, batch_size=2, shuffle=True), DataLoader(data) if validate else None)
    return module.seen, [each.tolist() for each in module.parameters()], agent.state


def stopped_at_every_step(root, steps, options):
    *plain, state = fit(root / "undisturbed", False, **options)
    assert (state.run, state.commit.step, state.progress.total_steps) == ("detached", steps, steps)
    assert (state.progress.validation_loss is not None) == options.get("validate", False)
    seen = []
    for attempt in range(steps + 1):
        more, weights, state = fit(root, True, **options)
        seen += more
        assert (state.resumed.step, state.stopped) == (attempt, attempt < steps)
    assert state.run == "detached"
    return tuple(plain), (seen, weights)


def test_two_ranks_stopped_after_every_step_repeat_none_and_skip_no_data(tmp_path):
    results = run_ranks(2, stopped_at_every_step, tmp_path, 7, {"max_steps": 7})
    for plain, disturbed in results:
        assert disturbed[0] == plain[0]
        assert disturbed[1] == plain[1]
    assert results[0][0][0] != results[1][0][0]


def with_weights(data, batch_size, shuffle):
    generator = torch.Generator().manual_seed(1)
    return DataLoader(
        data, batch_size, sampler=WeightedRandomSampler([1] * len(data), len(data), generator=generator)
    )


def test_so_do_two_ranks_that_share_out_a_sampler_with_its_own_generator(tmp_path):
    for plain, disturbed in run_ranks(
        2, stopped_at_every_step, tmp_path, 7, {"max_steps": 7, "loader": with_weights}
    ):
        assert disturbed == plain


def warnings_of_a_fit(root):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(root, False, max_steps=1)
    return sum("will not resume bit for bit" in str(each.message) for each in caught)


def test_plain_ddp_on_three_ranks_gets_one_warning(tmp_path):
    assert run_ranks(3, warnings_of_a_fit, tmp_path) == [1, 0, 0]


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 3, "validate": True},
        {"max_steps": 9, "validate": True, "val_check_interval": 2},
        {"max_epochs": 3, "loader": StatefulDataLoader},
        {"max_steps": 9, "loader": StatefulDataLoader},
        {"max_epochs": 3, "loader": with_own_generator},
        {"max_steps": 9, "loader": with_seeded_batches},
        {"max_steps": 9, "callbacks": lambda: [EMAWeightAveraging(decay=0.9)]},
    ],
    ids=[
        "by epochs",
        "validating within epochs",
        "stateful by epochs",
        "stateful by steps",
        "own generator",
        "sampler's generator",
        "averaged",
    ],
)
def test_so_does_one_process_whose_shuffle_comes_from_the_generators(tmp_path, options):
    plain, disturbed = stopped_at_every_step(tmp_path, 9, options)
    assert disturbed[0] == plain[0]
    assert disturbed[1] == plain[1]
    for epoch in range(3):
        assert sorted(row for at, rows in plain[0] if at == epoch for row in rows) == list(range(12))


def test_a_checkpoint_without_the_loaders_generators_resumes(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(DataPosition, "state_dict", lambda _: Generators().state_dict())
        fit(tmp_path, True, with_own_generator, max_steps=2)
    seen, _, state = fit(tmp_path, False, with_own_generator, max_steps=2)
    assert (len(seen), state.resumed.step, state.commit.step) == (2, 1, 2)


@pytest.mark.parametrize("batch_norm", [False, True])
def test_a_resume_with_no_step_left_ends_with_the_averaged_weights(tmp_path, batch_norm):
    def weights(*drawbar):
        module = Module(stop=False)
        if batch_norm:
            module.net.insert(1, torch.nn.BatchNorm1d(13))
        averaging = StochasticWeightAveraging(0.01, swa_epoch_start=1, device=None)
        trainer = make_trainer([averaging, *drawbar], max_epochs=3, enable_progress_bar=True)
        trainer.fit(module, DataLoader(rows(), batch_size=2, generator=torch.Generator()))
        return [each.tolist() for each in module.state_dict().values()]

    first, again = (weights(DrawbarCallback(directory=tmp_path, every_steps=1)) for _ in range(2))
    assert first == again == weights()


def test_a_job_that_is_given_more_epochs_goes_on_from_the_weights_before_averaging(tmp_path):
    def weights(root, epochs):
        return fit(root, False, callbacks=lambda: [EMAWeightAveraging(decay=0.9)], max_epochs=epochs)[1]

    weights(tmp_path, 1)
    assert weights(tmp_path, 2) == weights(tmp_path / "at once", 2)


@pytest.mark.parametrize(
    ("stopping", "options", "steps"),
    [
        ({"patience": 2}, {}, 9),
        ({"patience": 1}, {"val_check_interval": 2}, 2),
        ({"patience": 1}, {"min_epochs": 3}, 9),
    ],
    ids=["at an epoch's end", "within the first epoch", "put off"],
)
def test_an_early_stop_holds_after_a_resume(tmp_path, stopping, options, steps):
    def attempt(root, stop):
        callbacks = [EarlyStopping("val_loss", min_delta=100, **stopping)]
        return fit(root, stop, validate=True, callbacks=lambda: callbacks, max_epochs=9, **options)

    _, undisturbed, state = attempt(tmp_path / "undisturbed", False)
    assert state.commit.step == steps
    for _ in range(steps + 2):  # the last two find nothing left to do
        _, weights, state = attempt(tmp_path, True)
    assert (state.run, state.resumed.step, weights) == ("detached", steps, undisturbed)


def test_an_early_stop_holds_only_for_the_fit_and_the_callback_that_decided_it(tmp_path):
    def fits(count, stop=False, threshold=100, **settings):
        stopping = [EarlyStopping("val_loss", patience=1, min_delta=threshold)] if threshold else []
        module, data = Module(stop), DataLoader(rows(), batch_size=2)
        trainer = make_trainer([*stopping, DrawbarCallback()], max_epochs=9)
        with Agent(checkpointing(tmp_path, **settings)) as agent, contextlib.suppress(SystemExit):
            for _ in range(count):
                trainer.fit(module, data, data)
        return agent.state.commit.step

    assert fits(1) == 6
    heir = {"folder": "heir", "init_from": "team/job/step-000000006"}
    assert [fits(1, stop=True, **heir), fits(1, **heir)] == [7, 9]
    assert fits(2) == 9
    assert fits(1, threshold=None) == 27


@pytest.mark.parametrize(
    ("callbacks", "steps"),
    [
        (lambda: [StochasticWeightAveraging(0.01, swa_epoch_start=2, device=None)], 24),
        (lambda: [GradientAccumulationScheduler({1: 2, 3: 3})], 14),
    ],
    ids=["averaging", "accumulating"],
)
def test_what_a_callback_sets_up_for_an_epoch_holds_after_a_resume_within_it(tmp_path, callbacks, steps):
    def attempt(root, stop):
        return fit(root, stop, callbacks=callbacks, max_epochs=4, accumulate_grad_batches=1)

    _, undisturbed, state = attempt(tmp_path / "undisturbed", False)
    assert state.commit.step == steps
    for _ in range(steps + 1):
        _, weights, state = attempt(tmp_path, True)
    assert (state.run, state.resumed.step, weights) == ("detached", steps, undisturbed)


def best_after(root, epochs, folder="job", **settings):
    best = ModelCheckpoint(monitor="val_loss", mode="max")
    options = {"logger": CSVLogger(root), "enable_checkpointing": True, "max_epochs": epochs}
    module, data = Module(stop=False), DataLoader(rows(), batch_size=2)
    with Agent(checkpointing(root, folder=folder, **settings)):
        trainer = make_trainer([best, DrawbarCallback()], **options)
        trainer.validate(module, data)
        trainer.fit(module, data, data)
    return Path(best.best_model_path).relative_to(root / "lightning_logs")


def test_the_best_model_is_the_best_of_all_attempts_and_another_jobs_files_are_left_alone(tmp_path):
    undisturbed = best_after(tmp_path / "undisturbed", 3)
    assert undisturbed == best_after(tmp_path, 1) == best_after(tmp_path, 3)
    assert best_after(tmp_path, 4, "heir", init_from="job/step-000000009").parts[0] != undisturbed.parts[0]
    assert (tmp_path / "lightning_logs" / undisturbed).exists()


def test_best_scores_whose_files_are_gone_are_dropped(tmp_path):
    shutil.rmtree(tmp_path / "lightning_logs" / best_after(tmp_path, 1).parent)
    assert (tmp_path / "lightning_logs" / best_after(tmp_path, 3)).exists()


def test_a_second_trainer_in_a_job_trains_from_its_own_start_and_leaves_the_checkpoints(tmp_path):
    def steps_made(trainer):
        module = Module(stop=False)
        trainer.fit(module, DataLoader(rows(), batch_size=2))
        return len(module.seen) // 2

    with Agent(checkpointing(tmp_path)):
        first = make_trainer([DrawbarCallback()], max_epochs=1)
        assert steps_made(first) == 3
        with pytest.warns(UserWarning, match="a job of its own"):
            assert steps_made(make_trainer([DrawbarCallback()], max_epochs=3)) == 9
        first.fit_loop.max_epochs = 2
        assert steps_made(first) == 3
    assert committed_steps(tmp_path / "team/job") == [3, 6]


def test_the_tuners_steps_are_neither_counted_nor_saved(tmp_path):
    def attempt(root, stop):
        module, data = Module(stop=False), DataLoader(rows(), batch_size=2, shuffle=True)
        trainer = make_trainer(
            [DrawbarCallback()], max_steps=4, accumulate_grad_batches=1, default_root_dir=root
        )
        with Agent(checkpointing(root, every_steps=1, keep_last=99)), contextlib.suppress(SystemExit):
            found = Tuner(trainer).lr_find(module, data, num_training=6, update_attr=False)
            assert len(found.results["lr"]) == 6
            module.stop = stop
            trainer.fit(module, data)
        return committed_steps(root / "team/job"), [each.tolist() for each in module.parameters()]

    assert attempt(tmp_path, True)[0] == [1]
    steps, weights = attempt(tmp_path, False)
    assert (steps, weights) == ([1, 2, 3, 4], attempt(tmp_path / "undisturbed", False)[1])


def test_a_search_inside_the_fit_is_refused(tmp_path):
    with pytest.raises(FatalError, match=r"LearningRateFinder .* use the Tuner"):
        fit(tmp_path, False, callbacks=lambda: [LearningRateFinder()], max_steps=1)


@pytest.mark.parametrize("loader", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("steps", [2, 3, 4])
def test_a_job_that_is_given_more_steps_goes_on_in_the_epoch_that_was_cut_short(tmp_path, loader, steps):
    seen, *_ = fit(tmp_path, False, loader, max_steps=steps)
    assert fit(tmp_path, False, loader, max_steps=steps)[0] == []
    more, weights, _ = fit(tmp_path, False, loader, max_steps=8)
    assert (seen + more, weights) == fit(tmp_path / "at once", False, loader, max_steps=8)[:2]


@pytest.mark.parametrize("every_steps", [1, None])
@pytest.mark.parametrize(
    "averaging",
    [
        lambda: StochasticWeightAveraging(0.01, swa_epoch_start=1, device=None),
        lambda: EMAWeightAveraging(decay=0.9, update_every_n_steps=0, update_starting_at_epoch=0),
    ],
    ids=["stochastic", "by epochs"],
)
def test_a_resume_with_no_step_left_has_the_end_of_an_epoch_that_was_cut_short(
    tmp_path, averaging, every_steps
):
    def result(folder, *drawbar):
        module, latest = Module(stop=False), ModelCheckpoint(tmp_path / folder)
        options = {"max_epochs": 3, "max_steps": 8, "enable_checkpointing": True}
        trainer = make_trainer([averaging(), latest, *drawbar], **options)
        trainer.fit(module, DataLoader(rows(), batch_size=2, generator=torch.Generator()))
        weights = [each.tolist() for each in module.parameters()]
        return weights, trainer.current_epoch, Path(latest.best_model_path).name

    first, again = (
        result("own", DrawbarCallback(directory=tmp_path / "job", every_steps=every_steps)) for _ in range(2)
    )
    assert first == again == result("plain")


@pytest.mark.parametrize("stop", [False, True])
def test_a_trainers_next_fit_begins_a_new_epoch_as_in_plain_lightning(tmp_path, stop):
    def seen_in_two_fits(stop, *drawbar):
        module = Module(stop)
        trainer = make_trainer(list(drawbar), max_steps=2)
        with Agent(checkpointing(tmp_path)), contextlib.suppress(SystemExit):
            trainer.fit(module, DataLoader(rows(), batch_size=2))
            trainer.fit_loop.epoch_loop.max_steps = 4
            trainer.fit(module, DataLoader(rows(), batch_size=2))
        return module.seen

    seen = [each for _ in range(5) for each in seen_in_two_fits(stop, DrawbarCallback())]
    assert seen == seen_in_two_fits(False)


class SlowDisk(TorchCheckpointIO):
    def save_checkpoint(self, *arguments, **options):
        time.sleep(0.1)
        super().save_checkpoint(*arguments, **options)


@pytest.mark.parametrize("inner", [SlowDisk(), None])
def test_a_plugin_that_saves_in_the_background_commits_no_empty_checkpoint(tmp_path, inner):
    for _ in range(2):
        _, weights, _ = fit(tmp_path, True, max_steps=2, plugins=[AsyncCheckpointIO(inner)])
    assert weights == fit(tmp_path / "undisturbed", False, max_steps=2)[1]


def test_a_scheduler_finds_the_metric_that_was_logged_before_the_resume(tmp_path):
    options = {"max_epochs": 2, "validate": True, "val_check_interval": 4}
    plain, disturbed = stopped_at_every_step(tmp_path, 6, options)
    assert disturbed == plain


def test_a_stop_by_a_scripts_own_callback_ends_its_last_epoch_for_good(tmp_path):
    stopping = LambdaCallback(
        on_train_batch_end=lambda trainer, *_: setattr(trainer, "should_stop", trainer.global_step > 0)
    )
    seen = [fit(tmp_path, False, callbacks=lambda: [stopping], max_epochs=1)[0] for _ in range(2)]
    assert list(map(len, seen)) == [2, 0]


ROWS = TensorDataset(torch.ones(48, 7), torch.arange(48))


def shared_out(loader=StatefulDataLoader, batch_size=2):
    return loader(ROWS, batch_size=batch_size, sampler=DistributedSampler(ROWS))


def plain_shared_out():
    return shared_out(DataLoader)


def of_one_global_batch():
    return shared_out(batch_size=4 // world_size())


def shared_by_the_script():
    half = range(24 * dist.get_rank(), 24 * dist.get_rank() + 48 // world_size())
    return StatefulDataLoader(ROWS, batch_size=2, sampler=half)


class Elastic:
    """Its state is a place in the data of all ranks. Each epoch begins at another row."""

    def __init__(self):
        self.taken = 0

    def __len__(self):
        return 24 // world_size()

    def __iter__(self):
        while True:
            first = self.taken + 2 * dist.get_rank() + 10 * (self.taken // 48)
            self.taken += 2 * world_size()
            yield ROWS[[first % 48, (first + 1) % 48]]

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


class Counting(Module):
    def __init__(self, stop_after, estimates):
        super().__init__(False)
        self.stop_after, self.estimates = stop_after, estimates

    def on_train_batch_start(self, *_):
        self.stop = len(self.seen) + 1 == self.stop_after

    def configure_optimizers(self):
        if self.estimates:  # which sets the loader up before its state is known
            assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


def rows_learned(root, stop_after, loader, accumulate, estimates):
    module = Counting(stop_after, estimates)
    options = {"accumulate_grad_batches": accumulate, "use_distributed_sampler": False}
    trainer = make_trainer([DrawbarCallback()], max_epochs=2, **options)
    with Agent(checkpointing(root)), contextlib.suppress(SystemExit):
        trainer.fit(module, loader())
    return [(epoch, row) for epoch, batch in module.seen for row in batch]


@pytest.mark.parametrize(
    ("before", "after", "stop_after", "options", "repeated"),
    [
        pytest.param(1, 3, 18, (plain_shared_out, 1, False), 0, id="growing"),
        pytest.param(1, 3, 18, (shared_out, 1, False), 0, id="growing past a loader's place"),
        pytest.param(1, 2, 18, (shared_out, 1, True), 0, id="with the steps estimated"),
        pytest.param(3, 2, 10, (shared_out, 1, False), 0, id="shrinking"),
        pytest.param(1, 2, 24, (shared_out, 2, False), 0, id="between epochs"),
        pytest.param(1, 3, 26, (plain_shared_out, 2, False), 4, id="within the first step"),
        pytest.param(1, 2, 9, (of_one_global_batch, 1, False), 0, id="with the global batch kept"),
        pytest.param(2, 1, 6, (shared_by_the_script, 1, False), 12, id="a loader that keeps its place"),
        pytest.param(2, 1, 16, (Elastic, 1, False), 0, id="a loader that resizes itself"),
    ],
)
def test_a_resize_skips_no_row_of_an_epoch(tmp_path, before, after, stop_after, options, repeated):
    first = run_ranks(before, rows_learned, tmp_path, stop_after, *options)
    second = run_ranks(after, rows_learned, tmp_path, None, *options)
    assert first[0] and second[0]
    learned = [each for rank in first + second for each in rank]
    assert set(learned) == {(epoch, row) for epoch in range(2) for row in range(48)}
    assert len(learned) == 96 + repeated


class Sharded(Module):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def on_train_batch_end(self, *_):
        self.stop = self.global_step == self.stop_after


def sharded(root):
    def attempt(folder, stop_after=None):
        module, strategy = Sharded(False), ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        module.stop_after = stop_after
        del module.average
        trainer = make_trainer([DrawbarCallback()], max_steps=7, strategy=strategy)
        with Agent(checkpointing(folder)) as agent, contextlib.suppress(SystemExit):
            trainer.fit(module, DataLoader(rows(), batch_size=2, shuffle=True))
        return agent.state.resumed.step, [each.full_tensor().tolist() for each in module.parameters()]

    return attempt(root / "calm"), attempt(root, 3), attempt(root)


def test_a_sharded_model_resumes_bit_for_bit(tmp_path):
    for calm, stopped, resumed in run_ranks(2, sharded, tmp_path):
        assert resumed == (4, calm[1])
        assert stopped[1] != calm[1]


def test_metrics_are_saved_from_the_cpu_since_every_rank_loads_them():
    class OnDevice:
        def to(self, device):
            return f"on {device}"

    trainer, checkpoint = make_trainer([]), {}
    trainer.callback_metrics["loss"] = OnDevice()
    DrawbarCallback().on_save_checkpoint(trainer, None, checkpoint)
    assert checkpoint["drawbar_metrics"] == {"loss": "on cpu"}
