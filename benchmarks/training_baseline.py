"""The plain PyTorch loop that the built-in trainer is timed against. It imports nothing of Drawbar's.

It has the same model, optimizer kernel, schedule and clipping, validates once, and saves the model.
Usage: training_baseline.py TEXT TRAIN_JSON OUT. It prints the validation loss.
"""

import json
import math
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM


def main(text: Path, train: dict, out: Path) -> None:
    settings, steps, length, size = (
        train[key] for key in ("optimizer", "steps", "sequenceLength", "globalBatch")
    )
    tokens = torch.frombuffer(bytearray(text.read_bytes()), dtype=torch.uint8).long()
    split = int(len(tokens) * (1 - train["data"]["validationFraction"]))
    windows = tokens[:split].unfold(0, length + 1, 1)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**train["model"]["config"], vocab_size=256))
    parameters = list(model.parameters())
    groups = [
        {"params": [each for each in parameters if each.ndim > 1], "weight_decay": settings["weightDecay"]},
        {"params": [each for each in parameters if each.ndim <= 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=tuple(settings["betas"]), fused=True)

    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        logits = model(input_ids=batch[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    peak, floor, warmup = (settings[key] for key in ("learningRate", "minLearningRate", "warmupSteps"))
    for step in range(steps):
        decay = (1 + math.cos(math.pi * (step - warmup) / max(1, steps - 1 - warmup))) / 2
        for group in optimizer.param_groups:
            group["lr"] = peak * (step + 1) / warmup if step < warmup else floor + (peak - floor) * decay
        loss_of(windows[torch.randint(len(windows), (size,))]).backward()
        torch.nn.utils.clip_grad_norm_(parameters, settings["gradClip"])
        optimizer.step()
        optimizer.zero_grad()

    model.eval()
    held_out = tokens[split:].unfold(0, length + 1, length)
    with torch.no_grad():
        print(sum(loss_of(batch).item() * len(batch) for batch in held_out.split(size)) / len(held_out))
    model.save_pretrained(out)


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]), Path(sys.argv[3]))
