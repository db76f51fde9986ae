"""Times `drawbar run` against a plain PyTorch loop, each from the start of its process to its exit."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from rich.console import Console
from rich.table import Table

from benchmarks.exits import exit_with
from benchmarks.turns import in_turns
from drawbar_api import names

STEPS = 2000
MAX_TIME_RATIO = 1.05
MAX_LOSS = 1.75  # on Tiny Shakespeare; for any other text, the plain loop's loss is the measure
MAX_LOSS_RATIO = 1.05
TINY_SHAKESPEARE_BYTES = 1_115_394


def train_spec(text: Path, steps: int) -> dict:
    sizes = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 344}
    rates = {"learningRate": 0.001, "minLearningRate": 0.0001, "warmupSteps": 100}
    return {
        "model": {"config": {"model_type": "llama", **sizes}},
        "data": {"files": [str(text)], "tokenizer": "bytes", "validationFraction": 0.1},
        "steps": steps,
        "sequenceLength": 64,
        "globalBatch": 12,
        "optimizer": rates | {"weightDecay": 0.1, "betas": [0.9, 0.99], "gradClip": 1.0},
        # Once, on all that is held out, as the plain loop does.
        "validation": {"everySteps": steps, "batches": 10**9},
    }


def plain_loop(train: dict, folder: Path) -> list[object]:
    script = Path(__file__).with_name("training_baseline.py")
    return [script, train["data"]["files"][0], json.dumps(train), folder / "plain"]


def drawbar_run(train: dict, folder: Path) -> list[object]:
    spec = {"train": train, "checkpoint": {"claimName": "local", "everySteps": 500}}
    job = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": {"name": "bench"}, "spec": spec}
    manifest = folder / "job.json"
    manifest.write_text(json.dumps(job))
    return ["-m", "drawbar_cli", "run", manifest, "--dir", folder / "volume"]


def one_round(train: dict, folder: Path) -> tuple[float, float, float, float]:
    """The plain loop's seconds and loss, and then Drawbar's."""
    plain, ours = in_turns(
        [[sys.executable, *map(str, each(train, folder))] for each in (plain_loop, drawbar_run)]
    )
    print(f"plain loop: {plain.seconds:.1f} s, drawbar run: {ours.seconds:.1f} s", file=sys.stderr)
    loss = json.loads(ours.last_line)["progress"]["validationLoss"]
    return plain.seconds, float(plain.last_line), ours.seconds, float(loss)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 text file; default: the sample text")
    parser.add_argument("--steps", type=int, default=STEPS, help="fewer make starting up weigh more")
    parser.add_argument("--rounds", type=int, default=1, help="the median of this many is taken")
    options = parser.parse_args()
    if options.text and not options.text.is_file():
        parser.error(f"{options.text} is not a file")

    with tempfile.TemporaryDirectory() as scratch:
        text = options.text.absolute() if options.text else Path(scratch, "sample.txt")
        if not options.text:
            text.write_text("".join(dict.fromkeys(topics.values())), encoding="utf-8")
        shakespeare = text.stat().st_size == TINY_SHAKESPEARE_BYTES and options.steps == STEPS
        # Warms the page cache, so that the first to run is not charged for it.
        imports = "import drawbar.train.loop, transformers.models.llama.modeling_llama"
        subprocess.run([sys.executable, "-c", imports], check=True)
        train = train_spec(text, options.steps)
        rounds = [one_round(train, Path(tempfile.mkdtemp(dir=scratch))) for _ in range(options.rounds)]
    plain_seconds, plain_loss, seconds, loss = map(statistics.median, zip(*rounds, strict=True))

    loss_limit = MAX_LOSS if shakespeare else MAX_LOSS_RATIO * plain_loss
    rows = [
        (
            "seconds",
            f"{plain_seconds:.1f}",
            f"{seconds:.1f}",
            seconds / plain_seconds,
            MAX_TIME_RATIO,
            " times",
        ),
        ("validation loss", f"{plain_loss:.3f}", f"{loss:.3f}", loss, loss_limit, ""),
    ]
    table = Table("", "plain loop", "drawbar run", "result", "target", "")
    for name, plain, ours, value, limit, unit in rows:
        table.add_row(
            name,
            plain,
            ours,
            f"{value:.3f}{unit}",
            f"at most {limit:.2f}",
            "met" if value <= limit else "MISSED",
        )
    Console(width=110).print(table)
    return int(any(value > limit for *_, value, limit, _ in rows))


if __name__ == "__main__":
    exit_with(main)
