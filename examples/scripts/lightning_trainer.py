"""A Lightning script with one line for Drawbar. It needs no network and no GPU.

torchrun --nproc-per-node 2 lightning_trainer.py --directory checkpoints
"""

import argparse
import hashlib
import os
import time

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from drawbar.integrations.lightning import DrawbarCallback

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--sleep", type=float, default=0, help="seconds to add to each step")
parser.add_argument("--directory", help="for checkpoints, outside a TrainingJob")
args = parser.parse_args()


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))

    def training_step(self, batch, index):
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        time.sleep(args.sleep)
        if self.global_rank == 0:
            print(f"step {self.global_step + 1} loss {loss.item():.6f}", flush=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


lightning.seed_everything(0)
inputs = torch.randn(512, 16)
data = TensorDataset(inputs, inputs.sin().sum(dim=1, keepdim=True))
model = Regression()

ranks, ranks_per_worker = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
trainer = lightning.Trainer(
    max_steps=args.steps,
    devices=ranks_per_worker,
    num_nodes=ranks // ranks_per_worker,
    strategy="ddp" if ranks > 1 else "auto",
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
    callbacks=[DrawbarCallback(directory=args.directory, every_steps=20)],  # the one line
)
trainer.fit(model, DataLoader(data, batch_size=8, shuffle=True))

if trainer.is_global_zero:
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
    print(f"finished with weights {hashlib.sha256(weights).hexdigest()[:16]}", flush=True)
