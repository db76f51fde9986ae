"""Fine-tunes real pretrained models with FSDP2 on 2 ranks, kills a rank, and measures what is exported.

Each job is a `drawbar run`, which downloads its model. The losses are taken by transformers alone, on
data that the job was never given.
"""

import argparse
import inspect
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from rich.console import Console
from rich.table import Table
from torch.nn.utils.rnn import pad_sequence

from benchmarks.exits import exit_with
from drawbar_api import names

MODELS = {"Text": "distilbert/distilgpt2", "Chat": "HuggingFaceTB/SmolLM2-135M-Instruct"}
LENGTH = 64
HELD_OUT = 16  # rows


@dataclass(frozen=True)
class Outcome:
    log: str
    status: dict
    loss_before: float
    loss_after: float

    @property
    def resumed_at(self) -> int:
        return int(self.status.get("resumedFrom", "-0").rpartition("-")[2])

    @property
    def met(self) -> bool:
        sharded = "on 2 cpu ranks: sharding Full" in self.log
        return sharded and self.resumed_at > 0 and self.loss_after < self.loss_before


def paragraphs() -> list[dict]:
    """From Python's reference manual."""
    found = (" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n"))
    return [{"text": each} for each in dict.fromkeys(found) if len(each) > 200 and each.endswith(".")]


def conversations() -> list[dict]:
    """Questions about the standard library, answered by the first lines of its docstrings."""
    questions = {}
    for module in ("math", "operator", "os", "shutil", "statistics", "time"):
        for name, function in inspect.getmembers(import_module(module), inspect.isroutine):
            if not name.startswith("_") and (summary := (inspect.getdoc(function) or "").partition("\n")[0]):
                questions[summary] = f"What does {module}.{name} do?"
    return [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for answer, question in questions.items()
    ]


@torch.no_grad()
def loss_of(source: str | Path, rows: list[dict]) -> float:
    """Per token: of the text, or of the answers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    inputs, labels = [], []
    for row in rows:
        if "text" in row:
            ids, given = tokenizer.encode(row["text"])[:LENGTH], 1
        else:
            prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)
            answer = tokenizer.encode(row["messages"][1]["content"] + tokenizer.eos_token)
            ids, given = prompt["input_ids"] + answer, len(prompt["input_ids"])
        inputs.append(torch.tensor(ids))
        labels.append(torch.tensor([-100] * given + ids[given:]))
    # Padded on the right, where a causal model never looks.
    padded = pad_sequence(inputs, batch_first=True)
    targets = pad_sequence(labels, batch_first=True, padding_value=-100)
    return model(padded, attention_mask=torch.ones_like(padded), labels=targets).loss.item()


def run_and_kill_a_rank(job: dict, folder: Path) -> str:
    """Rank 1 is killed at the first commit. Returns all that `drawbar run` printed."""
    (folder / "job.json").write_text(json.dumps(job))
    command = [sys.executable, "-m", "drawbar_cli", "run", "job.json", "--dir", "volume"]
    log, killed = "", False
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            log += line
            if "committed" in line and not killed:
                os.kill(int(re.findall(r"rank 1 is process (\d+)", log)[-1]), signal.SIGKILL)
                killed = True
    if process.returncode:
        raise RuntimeError(f"drawbar run failed:\n{log}")
    return log


def tune(data_format: str, steps: int, folder: Path) -> Outcome:
    rows = paragraphs() if data_format == "Text" else conversations()
    held_out = rows[:: len(rows) // HELD_OUT][:HELD_OUT]
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows if row not in held_out))
    train = {
        "model": {"pretrained": MODELS[data_format]},
        "data": {"files": ["data.jsonl"], "format": data_format, "validationFraction": 0},
        "steps": steps,
        "sequenceLength": LENGTH,
        "globalBatch": 4,
        "optimizer": {"learningRate": 0.0001},
        "sharding": "Full",
    }
    checkpoint = {"claimName": "local", "everySteps": steps // 2, "keepLast": 1}
    spec = {"workers": {"count": 1, "ranksPerWorker": 2}, "checkpoint": checkpoint, "train": train}
    job = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": {"name": "tune"}, "spec": spec}
    log = run_and_kill_a_rank(job, folder)
    before, after = (
        loss_of(each, held_out) for each in (MODELS[data_format], folder / "volume/default/tune/model")
    )
    return Outcome(log, json.loads(log.splitlines()[-1]), before, after)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=16, help="a rank is killed after half of them")
    steps = parser.parse_args().steps
    if steps < 2:
        parser.error("--steps must be at least 2")
    transformers.logging.disable_progress_bar()
    table, met = Table("Model", "Data", "Resumed at", "Held-out loss before", "After", "Target"), True
    for data_format, model in MODELS.items():
        print(f"{model}: {steps} steps", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="pretrained-") as folder:
            outcome = tune(data_format, steps, Path(folder))
        losses = (f"{loss:.3f}" for loss in (outcome.loss_before, outcome.loss_after))
        verdict = f"resumed, and lower: {'met' if outcome.met else 'MISSED'}"
        table.add_row(model, data_format, f"step {outcome.resumed_at}", *losses, verdict)
        met &= outcome.met
    Console(width=130).print(table)
    return 0 if met else 1


if __name__ == "__main__":
    exit_with(main)
