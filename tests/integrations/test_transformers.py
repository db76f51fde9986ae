import contextlib
import os
import signal

import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed

import drawbar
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


def make_trainer(root, callbacks, **changes):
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
    return Trainer(model, arguments, train_dataset=data, eval_dataset=data[:4], callbacks=callbacks)


def outcome(trainer):
    return trainer.model.seen, [each.tolist() for each in trainer.model.parameters()]


class Sigterm(TrainerCallback):
    def on_step_begin(self, *_, **__):
        os.kill(os.getpid(), signal.SIGTERM)


def stopped_at_every_step(root):
    # Accelerate reads these even though the group exists.
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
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
