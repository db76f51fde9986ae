import contextlib
import os
import signal
import warnings

import lightning
import pytest
import torch
import torch.distributed as dist
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from drawbar.integrations.lightning import DrawbarCallback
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


def fit(root, stop, loader=DataLoader, validate=False, **options):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    module = Module(stop)
    data = TensorDataset(torch.randn(12 * ranks, 7), torch.arange(12 * ranks))
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        accumulate_grad_batches=2,
        num_sanity_val_steps=0,
        callbacks=[DrawbarCallback()],
        **options,
    )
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
    ],
    ids=["by epochs", "validating within epochs", "stateful by epochs", "stateful by steps"],
)
def test_so_does_one_process_whose_shuffle_comes_from_the_generators(tmp_path, options):
    plain, disturbed = stopped_at_every_step(tmp_path, 9, options)
    assert disturbed[0] == plain[0]
    assert disturbed[1] == plain[1]
    for epoch in range(3):
        assert sorted(row for at, rows in plain[0] if at == epoch for row in rows) == list(range(12))
