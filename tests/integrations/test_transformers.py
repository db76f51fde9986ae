import contextlib
import os
import random
import shutil
import signal
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator, DistributedType, PartialState
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments, set_seed

import drawbar
from drawbar import link
from drawbar.folder import committed_steps
from drawbar.integrations.transformers import DrawbarCallback
from tests.ranks import preload, run_ranks
from tests.run.support import Agent, checkpointing, network

preload("drawbar.integrations.transformers")

STEPS = 7  # of three an epoch on two ranks


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.seen = network(), []

    def forward(self, rows, labels):
        if self.training:
            self.seen.append(labels.tolist())
        return {"loss": self.net(rows).square().mean()}


def make_trainer(root, callbacks, kind=Trainer, **changes):
    model = Model()
    set_seed(0)
    data = [{"rows": torch.randn(7), "labels": index} for index in range(24)]
    arguments = {
        "output_dir": str(root / "output"),
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    arguments = TrainingArguments(**arguments | changes)
    return kind(model, arguments, train_dataset=data, eval_dataset=data[:4], callbacks=callbacks)


def outcome(trainer):
    return trainer.model.seen, [each.tolist() for each in trainer.model.parameters()]


class Sigterm(TrainerCallback):
    def on_step_begin(self, *_, **__):
        os.kill(os.getpid(), signal.SIGTERM)


def set_accelerates_variables():
    """It reads them even though the group exists."""
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")


def stopped_at_every_step(root):
    set_accelerates_variables()
    plain = make_trainer(root, [])
    plain.train()
    seen, states = [], []
    for attempt in range(STEPS + 1):
        with Agent(checkpointing(root)) as agent, contextlib.suppress(SystemExit):
            trainer = make_trainer(root, [DrawbarCallback(), Sigterm()])
            trainer.train()
            assert attempt == STEPS
        seen += trainer.model.seen
        states.append(agent.state)
    return outcome(plain), (seen, outcome(trainer)[1]), states


def test_a_trainer_stopped_after_every_step_repeats_none_and_skips_no_data(tmp_path):
    results = run_ranks(2, stopped_at_every_step, tmp_path)
    for plain, disturbed, states in results:
        assert disturbed[0] == plain[0]
        assert disturbed[1] == plain[1]
        assert [state.resumed.step for state in states] == list(range(STEPS + 1))
        assert [state.stopped for state in states] == [True] * STEPS + [False]
        assert states[1].progress.total_steps == STEPS
        assert states[1].progress.loss > 0
        assert states[1].progress.validation_loss > 0
    assert results[0][0][0] != results[1][0][0]


def test_the_trainers_own_checkpoints_are_left_alone(tmp_path):
    own = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1, "load_best_model_at_end": True}
    plain = make_trainer(tmp_path / "plain", [], **own)
    plain.train()
    trainer = make_trainer(tmp_path, [], **own)
    trainer.add_callback(DrawbarCallback(trainer, directory=tmp_path / "job", every_steps=3))
    trainer.train()
    assert outcome(trainer) == outcome(plain)
    assert trainer.state.best_model_checkpoint.startswith(str(tmp_path / "output"))
    assert committed_steps(tmp_path / "job") == [3, 6, 7]


def test_a_callback_added_late_needs_the_trainer(tmp_path):
    trainer = make_trainer(tmp_path, [])
    trainer.add_callback(DrawbarCallback())
    with pytest.raises(drawbar.FatalError, match=r"DrawbarCallback\(trainer\)"):
        trainer.train()


def one_attempt(root, callbacks=(), **changes):
    with Agent(checkpointing(root)) as agent, contextlib.suppress(SystemExit):
        trainer = make_trainer(root, [DrawbarCallback(), *callbacks], **changes)
        trainer.train()
    return trainer, agent.state


def result(trainer):
    evaluations = [
        (each["step"], each["eval_loss"]) for each in trainer.state.log_history if "eval_loss" in each
    ]
    best = trainer.state.best_model_checkpoint
    return trainer.state.global_step, evaluations, best and Path(best).name, outcome(trainer)[1]


BY_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
BY_STEP = {"save_strategy": "steps", "save_steps": 2, "load_best_model_at_end": True}
WORSENING = {"metric_for_best_model": "loss", "greater_is_better": True, "max_steps": 30}


@pytest.mark.parametrize(
    ("changes", "patience"),
    [
        (BY_EPOCH | {"max_steps": 8}, None),
        (BY_EPOCH | WORSENING | {"per_device_train_batch_size": 5}, 2),
        (BY_STEP | WORSENING | {"eval_on_start": True}, 3),
        (BY_STEP | WORSENING | {"restore_callback_states_from_checkpoint": True}, 2),
    ],
    ids=["by epochs", "early by epochs", "early by steps", "restored by the trainer"],
)
def test_stops_change_no_evaluation_no_best_model_and_no_early_stop(tmp_path, changes, patience):
    def stopping():
        return [EarlyStoppingCallback(patience)] if patience else []

    plain = make_trainer(tmp_path / "plain", stopping(), **changes)
    plain.train()
    steps = plain.state.global_step
    assert (steps < changes["max_steps"]) == bool(patience)
    for attempt in range(steps + 2):  # the last two find nothing left to do
        trainer, state = one_attempt(tmp_path, [Sigterm(), *stopping()], **changes)
        assert state.resumed.step == min(attempt, steps)
    assert result(trainer) == result(plain)


def test_more_patience_or_a_job_that_takes_the_checkpoint_trains_on_after_an_early_stop(tmp_path):
    changes = BY_STEP | WORSENING
    assert one_attempt(tmp_path, [EarlyStoppingCallback(1)], **changes)[1].commit.step == 4
    with Agent(checkpointing(tmp_path, folder="heir", init_from="team/job/step-000000004")) as agent:
        make_trainer(tmp_path, [DrawbarCallback(), EarlyStoppingCallback(1)], **changes).train()
    assert agent.state.commit.step == 6
    assert one_attempt(tmp_path, [EarlyStoppingCallback(3)], **changes)[1].commit.step == 8


def test_a_second_trainer_in_a_job_trains_as_it_would_alone_and_leaves_the_checkpoints(tmp_path):
    second = {"max_steps": 9, "learning_rate": 0.1}
    plain = make_trainer(tmp_path, [], **second)
    plain.train()
    for _ in range(2):
        with Agent(checkpointing(tmp_path)):
            make_trainer(tmp_path, [DrawbarCallback()]).train()
            trainer = make_trainer(tmp_path, [DrawbarCallback()], **second)
            with pytest.warns(UserWarning, match="a job of its own"):
                trainer.train()
        assert outcome(trainer) == outcome(plain)
        assert committed_steps(tmp_path / "team/job") == [STEPS]


def test_a_second_call_that_asks_to_resume_goes_on_and_is_saved(tmp_path):
    with Agent(checkpointing(tmp_path)):
        trainer = make_trainer(tmp_path, [DrawbarCallback()])
        trainer.train()
        trainer.args.max_steps = 9
        trainer.train(resume_from_checkpoint=True)
    assert committed_steps(tmp_path / "team/job") == [STEPS, 9]


def test_a_trial_of_a_search_neither_resumes_nor_saves(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.integrations.hp_params", dict)  # no library for searches is installed
    one_attempt(tmp_path, max_steps=2)
    with Agent(checkpointing(tmp_path)):
        trainer = make_trainer(tmp_path, [DrawbarCallback()])
        trainer.train(trial={})
    assert len(trainer.model.seen) == 2 * STEPS
    assert committed_steps(tmp_path / "team/job") == [2]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"rows": torch.ones(7), "labels": index} for index in range(12))


@pytest.mark.parametrize(("steps", "warned"), [(2, False), (4, True)])
def test_a_resume_that_loses_its_place_in_a_stream_is_warned_of(tmp_path, recwarn, steps, warned):
    for total in (steps, steps + 1):
        trainer = make_trainer(tmp_path, [DrawbarCallback(directory=tmp_path / "job")], max_steps=total)
        trainer.train_dataset = Stream()
        trainer.train()
    assert any("batches may repeat" in str(each.message) for each in recwarn) == warned


def test_one_callback_serves_the_trainer_that_trains(tmp_path):
    shared = [DrawbarCallback(directory=tmp_path / "job")]
    make_trainer(tmp_path, shared).evaluate()
    make_trainer(tmp_path, shared).train()
    assert committed_steps(tmp_path / "job") == [STEPS]
    late = make_trainer(tmp_path, [])
    late.add_callback(*shared)
    with pytest.raises(drawbar.FatalError, match="needs the trainer"):
        late.train()


def test_a_second_trainer_that_resumes_does_so_from_its_own_checkpoint(tmp_path):
    second = {"max_steps": 9, "learning_rate": 0.1, "save_strategy": "steps", "save_steps": 4}
    plain = make_trainer(tmp_path, [], **second)
    plain.train()
    shared = [DrawbarCallback()]
    with Agent(checkpointing(tmp_path)), pytest.warns(UserWarning, match="a job of its own"):
        make_trainer(tmp_path, shared).train()
        trainer = make_trainer(tmp_path, shared, **second)
        trainer.train(str(tmp_path / "output/checkpoint-4"))
    assert outcome(trainer)[1] == outcome(plain)[1]
    assert committed_steps(tmp_path / "team/job") == [STEPS]


class StopAfter(Sigterm):
    def __init__(self, steps):
        self.left = steps

    def on_step_begin(self, *_, **__):
        self.left -= 1
        if not self.left:
            super().on_step_begin()


def warnings_of_a_start(root, accumulate):
    set_accelerates_variables()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        one_attempt(root, [StopAfter(2)], gradient_accumulation_steps=accumulate)
    return [str(each.message) for each in caught if "epoch" in str(each.message)]


def test_a_resize_that_moves_the_place_in_the_data_is_warned_of(tmp_path):
    assert run_ranks(1, warnings_of_a_start, tmp_path, 2) == [[]]
    assert run_ranks(2, warnings_of_a_start, tmp_path, 1) == [[], []]
    (warning,) = run_ranks(2, warnings_of_a_start, tmp_path, 2)[0]
    assert "goes on at epoch 1.33 and not 0.67" in warning


def sharded(root):
    """Accelerate shards only on accelerators, so the CPU is passed off as one."""
    set_accelerates_variables()
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))

    def attempt(folder, *callbacks):
        trainer, state = one_attempt(folder, callbacks, use_cpu=False, fsdp=True, fsdp_config={"version": 2})
        trainer.model.reshard()
        return state.resumed.step, [each.full_tensor().tolist() for each in trainer.model.parameters()]

    return attempt(root / "calm"), attempt(root, StopAfter(4)), attempt(root)


def test_a_trainer_with_fsdp_resumes_bit_for_bit(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for calm, stopped, resumed in run_ranks(2, sharded, tmp_path):
        assert resumed == (4, calm[1])
        assert stopped[1] != calm[1]


class ByWeight(Trainer):
    """As with `group_by_length`, each epoch's order is drawn from torch's own generator."""

    def _get_train_sampler(self, *_):
        return WeightedRandomSampler([1] * 24, 24, replacement=False)


class Turning:
    """As TRL's, it heeds no epoch before the latest that it was told of."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = max(self.epoch, epoch)

    def __len__(self):
        return 24

    def __iter__(self):
        return ((row + 5 * self.epoch) % 24 for row in range(24))


class ByEpoch(Trainer):
    def _get_train_sampler(self, *_):
        return Turning()


def plain_and_stopped_each_step(root, kind):
    set_accelerates_variables()
    plain = make_trainer(root, [], kind)
    plain.train()
    attempts = [one_attempt(root, [Sigterm()], kind=kind)[0] for _ in range(STEPS)]
    return outcome(plain), (
        [batch for each in attempts for batch in each.model.seen],
        outcome(attempts[-1])[1],
    )


@pytest.mark.parametrize("kind", [ByWeight, ByEpoch])
def test_an_epoch_keeps_its_order_whatever_the_sampler(tmp_path, kind):
    for plain, disturbed in run_ranks(2, plain_and_stopped_each_step, tmp_path, kind):
        assert disturbed == plain


class LongStream(IterableDataset):
    def __iter__(self):
        return ({"rows": torch.ones(7), "labels": index} for index in range(999))


def signs_of_life_before_a_first_step(root, dispatch):
    set_accelerates_variables()

    class Counting(TrainerCallback):
        def on_epoch_begin(self, *_, **__):
            beats.append(link.current().beats)

        on_step_begin = on_epoch_begin

    for callback in (StopAfter(6), Counting()):
        options = {"accelerator_config": {"dispatch_batches": dispatch}}
        beats, trainer = [], make_trainer(root, [DrawbarCallback(), callback], **options)
        trainer.train_dataset = LongStream()
        with Agent(checkpointing(root)), contextlib.suppress(SystemExit):
            trainer.train()
    return beats[1] - beats[0]


@pytest.mark.parametrize("dispatch", [False, True])
def test_reading_a_stream_again_up_to_its_place_is_no_hang_on_any_rank(tmp_path, dispatch):
    assert min(run_ranks(2, signs_of_life_before_a_first_step, tmp_path, dispatch)) >= 12


def scoring(scores):
    class Scored(Trainer):
        def evaluate(self, *_, **__):
            if (score := scores.get(self.state.global_step, 2.0)) is None:
                raise ConnectionError
            return {"eval_loss": score}

    return Scored


def test_a_crash_after_the_best_checkpoint_was_rotated_away_keeps_the_next_best(tmp_path):
    own = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1, "load_best_model_at_end": True}
    one_attempt(tmp_path, [StopAfter(3)], kind=scoring({2: 1.0}), **own)
    with pytest.raises(ConnectionError):
        one_attempt(tmp_path, kind=scoring({4: 0.99, 6: None}), **own)
    trainer, _ = one_attempt(tmp_path, kind=scoring({4: 1.01}), **own)  # as on a GPU, it rounds another way
    assert trainer.state.best_model_checkpoint == str(tmp_path / "output/checkpoint-4")


def test_what_is_trained_and_not_saved_is_warned_of(tmp_path):
    trainer = make_trainer(tmp_path, [DrawbarCallback(directory=tmp_path / "job")], max_steps=1)
    trainer.args.sync_ref_model = True
    # peft names an adapter's weights after it.
    trainer.model._hf_peft_config_loaded = True
    trainer.model.peft_config = {name: SimpleNamespace(bias="all") for name in "03"}
    with pytest.warns(UserWarning) as caught:
        trainer.train()
    said = " ".join(str(each.message) for each in caught)
    assert "undoes sync_ref_model" in said and "net.4.weight (1 such weights)" in said


def test_a_model_that_merely_keeps_a_peft_config_is_not_taken_for_an_adapter(tmp_path, recwarn):
    trainer = make_trainer(tmp_path, [DrawbarCallback(directory=tmp_path / "job")], max_steps=1)
    trainer.model.peft_config = SimpleNamespace(bias="none")
    trainer.train()
    assert not [each for each in recwarn if "peft" in str(each.message)]


def test_a_plain_loader_that_accelerate_has_prepared_is_refused_if_there_is_to_be_a_save(tmp_path):
    loader = Accelerator(cpu=True).prepare(DataLoader(range(4)))
    drawbar.Run(loader=loader)
    with pytest.raises(TypeError, match="prepared by accelerate"):
        drawbar.Run(loader=loader, directory=tmp_path)


def test_a_best_score_that_was_never_saved_is_not_taken_for_deleted(tmp_path):
    own = {"save_strategy": "steps", "save_steps": 5, "metric_for_best_model": "loss"}
    one_attempt(tmp_path, [StopAfter(3)], kind=scoring({2: 1.0}), **own)
    with pytest.raises(ConnectionError):
        one_attempt(tmp_path, kind=scoring({6: None}), **own)
    assert one_attempt(tmp_path, kind=scoring({}), **own)[0].state.best_metric == 1.0


def test_a_best_score_outlasts_an_output_folder_that_was_not_on_the_volume(tmp_path):
    own = {"save_strategy": "steps", "save_steps": 2, "metric_for_best_model": "loss"}
    one_attempt(tmp_path, [StopAfter(3)], kind=scoring({2: 1.0}), **own)
    shutil.rmtree(tmp_path / "output")
    assert one_attempt(tmp_path, kind=scoring({}), **own)[0].state.best_metric == 1.0


def test_an_earlier_callback_draws_the_next_epoch_from_the_restored_generators(tmp_path):
    def draws(root, *callbacks):
        class Drawing(TrainerCallback):
            def on_epoch_begin(self, *_, **__):
                drawn.append(random.random())

        drawn, trainer = [], make_trainer(root, [Drawing(), DrawbarCallback(), *callbacks])
        with Agent(checkpointing(root)), contextlib.suppress(SystemExit):
            trainer.train()
        return drawn

    assert draws(tmp_path, StopAfter(6)) + draws(tmp_path) == draws(tmp_path / "calm")


def rows_by_weight(root, steps, batch):
    set_accelerates_variables()
    options = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 1, "max_steps": 8}
    return one_attempt(root, [StopAfter(steps)], kind=ByWeight, **options)[0].model.seen


def test_ranks_agree_on_the_order_after_the_job_has_grown(tmp_path):
    run_ranks(2, rows_by_weight, tmp_path, 2, 3)
    last_epoch = [
        row for seen in run_ranks(3, rows_by_weight, tmp_path, 99, 2) for batch in seen[-4:] for row in batch
    ]
    assert sorted(last_epoch) == list(range(24))
