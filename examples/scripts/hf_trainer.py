"""A Hugging Face `Trainer` script with one line for Drawbar. It needs no network and no GPU.

torchrun --nproc-per-node 2 hf_trainer.py --directory checkpoints
"""

import argparse
import hashlib
import tempfile
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_callback import PrinterCallback

from drawbar.integrations.transformers import DrawbarCallback

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--sleep", type=float, default=0, help="seconds to add to each step")
parser.add_argument("--directory", help="for checkpoints, outside a TrainingJob")
args = parser.parse_args()


class PrintSteps(TrainerCallback):
    def on_log(self, _, state, control, logs, **rest):
        if "loss" in logs:
            time.sleep(args.sleep)
            if state.is_world_process_zero:
                print(f"step {state.global_step} loss {logs['loss']:.6f}", flush=True)


set_seed(0)
counting = [(torch.arange(16) * (1 + row % 3) + row) % 64 for row in range(192)]
config = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
)
trainer = Trainer(
    model=LlamaForCausalLM(config),
    train_dataset=[{"input_ids": row, "labels": row} for row in counting],
    args=TrainingArguments(
        output_dir=tempfile.gettempdir(),
        max_steps=args.steps,
        per_device_train_batch_size=4,
        learning_rate=0.003,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    ),
    callbacks=[PrintSteps()],
)
trainer.remove_callback(PrinterCallback)
trainer.add_callback(DrawbarCallback(trainer, directory=args.directory, every_steps=20))  # the one line
trainer.train()

if trainer.is_world_process_zero():
    weights = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach().cpu().numpy()
    print(f"finished with weights {hashlib.sha256(weights).hexdigest()[:16]}", flush=True)
