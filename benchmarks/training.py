"""Times `drawbar run` against a plain PyTorch loop, each from the start of its process to its exit."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from rich.console import Console
from rich.table import Table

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


def timed(*arguments: object) -> tuple[float, str]:
    """The seconds that Python takes with these arguments, and the last line that it prints."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - start, done.stdout.rstrip().rpartition("\n")[2]


def plain_loop(train: dict, folder: Path) -> tuple[float, float]:
    script = Path(__file__).with_name("training_baseline.py")
    seconds, loss = timed(script, train["data"]["files"][0], json.dumps(train), folder)
    return seconds, float(loss)


def drawbar_run(train: dict, folder: Path) -> tuple[float, float]:
    spec = {"train": train, "checkpoint": {"claimName": "local", "everySteps": 500}}
    job = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": {"name": "bench"}, "spec": spec}
    manifest = folder / "job.json"
    manifest.write_text(json.dumps(job))
    seconds, status = timed("-m", "drawbar_cli", "run", manifest, "--dir", folder / "volume")
    return seconds, float(json.loads(status)["progress"]["validationLoss"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 text file; default: the sample text")
    parser.add_argument("--steps", type=int, default=STEPS, help="fewer make starting up weigh more")
    parser.add_argument("--rounds", type=int, default=1, help="the median of this many is taken")
    options = parser.parse_args()
    if options.text and not options.text.is_file():
        parser.error(f"{options.text} is not a file")

    results: dict = {plain_loop: [], drawbar_run: []}
    with tempfile.TemporaryDirectory() as scratch:
        text = options.text.absolute() if options.text else Path(scratch, "sample.txt")
        if not options.text:
            text.write_text("".join(dict.fromkeys(topics.values())), encoding="utf-8")
        shakespeare = text.stat().st_size == TINY_SHAKESPEARE_BYTES and options.steps == STEPS
        # Warms the page cache, so that the first to run is not charged for it.
        timed("-c", "import drawbar.train.loop, transformers.models.llama.modeling_llama")
        for _ in range(options.rounds):
            for contender, runs in results.items():
                runs.append(contender(train_spec(text, options.steps), Path(tempfile.mkdtemp(dir=scratch))))
                print(f"{contender.__name__}: {runs[-1][0]:.1f} s", file=sys.stderr)
    (plain_seconds, plain_loss), (seconds, loss) = (
        map(statistics.median, zip(*runs, strict=True)) for runs in results.values()
    )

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
    sys.exit(main())
