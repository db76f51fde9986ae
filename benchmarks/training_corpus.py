"""The memory that tokenizing takes, for a corpus and for ten times as much of it, in each kind of file."""

import argparse
import contextlib
import gc
import gzip
import itertools
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import Future, ProcessPoolExecutor, wait
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow
import pyarrow.parquet
from rich.console import Console
from rich.table import Table

from benchmarks.exits import exit_with
from drawbar.agent.processes import descendants
from drawbar.cores import usable_cores
from drawbar.memory import counters
from drawbar.train.corpus import load_corpus
from drawbar.train.spread import process_count
from drawbar_api.train import Data

FILES = {
    "one-line.txt": "Text, all on one line",
    "rows.jsonl.gz": "Gzipped JSON Lines",
    "array.json": "A JSON array, on one line",
    "rows.parquet": "Parquet",
    "chat.jsonl": "Chat, one exchange a row",
}
ROW = 1000  # characters
SAMPLE_SECONDS = 0.2
# Of the corpus's growth. Holding its text or its tokens would take at least 1.
MAX_GROWTH = 0.25


def write_corpus(path: Path, megabytes: int) -> None:
    text = " ".join("".join(topics.values()).split())
    starts = itertools.islice(itertools.cycle(range(0, len(text) - ROW, ROW)), megabytes * 10**6 // ROW)
    rows = [f"{number} {text[start : start + ROW]}" for number, start in enumerate(starts)]
    if path.suffix == ".txt":
        path.write_text("".join(rows), encoding="utf-8")
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress("".join(json.dumps({"text": row}) + "\n" for row in rows).encode(), 1))
    elif path.stem == "array":
        path.write_text(json.dumps([{"text": row} for row in rows]))
    elif path.stem == "chat":
        path.write_text("".join(json.dumps(as_chat(row)) + "\n" for row in rows))
    else:
        pyarrow.parquet.write_table(pyarrow.table({"text": rows}), path)  # as one row group


def as_chat(text: str) -> dict[str, object]:
    turns = {"user": text[: ROW // 2], "assistant": text[ROW // 2 :]}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


def tokenize(path: Path) -> float:
    gc.freeze()  # as a rank's imports are; else the first full collection copies their shared pages
    began = time.perf_counter()
    data = Data(files=[str(path)], format="Chat" if path.stem == "chat" else "Text")
    load_corpus(data, 2 * ROW, None, path.parent)
    return time.perf_counter() - began


def megabytes_in_use() -> float:
    """By all the processes below this one. A page that they share counts once, and a file's not at all."""
    kibibytes = 0
    for pid in descendants(os.getpid()):
        with contextlib.suppress(OSError):
            kibibytes += counters(Path(f"/proc/{pid}/smaps_rollup")).get("Pss_Anon", 0)
    return kibibytes * 1024 / 10**6


def watched(run: Future[float]) -> tuple[float, float]:
    """The peak megabytes, and the seconds."""
    peak = megabytes_in_use()
    while not wait([run], SAMPLE_SECONDS).done:
        peak = max(peak, megabytes_in_use())
    if not peak:
        raise SystemExit("this kernel does not give Pss_Anon in /proc/PID/smaps_rollup")
    return peak, run.result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    # Each process reaches its full size only after some batches.
    enough = 8 * process_count(usable_cores(), [])
    parser.add_argument("--megabytes", type=int, default=enough, help="the size of the smaller corpus")
    small = parser.parse_args().megabytes
    large = 10 * small
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["drawbar.train.corpus"])
    table = Table("File", f"Peak at {small} MB", f"Peak at {large} MB", "Per MB more", "Target", "Speed")
    met = True
    for name, title in FILES.items():
        results = []
        for megabytes in (small, large):
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as process:
                write_corpus(Path(folder, name), megabytes)
                results.append(watched(process.submit(tokenize, Path(folder, name))))
        (low, _), (high, seconds) = results
        growth = (high - low) / (large - small)
        met &= growth <= MAX_GROWTH
        verdict = f"at most {MAX_GROWTH}: {'met' if growth <= MAX_GROWTH else 'MISSED'}"
        peaks = (f"{peak:.0f} MB" for peak in (low, high))
        table.add_row(title, *peaks, f"{growth:.2f} MB", verdict, f"{large / seconds:.1f} MB/s")
    Console(width=110).print(table)
    return 0 if met else 1


if __name__ == "__main__":
    exit_with(main)
