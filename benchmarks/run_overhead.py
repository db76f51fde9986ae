"""What `drawbar.Run` adds to a 50 ms step, and to the start of an attempt.

Two DDP ranks, each with an agent's socket, take turns between a plain loop and the same loop under `Run`.
A step is a small real forward, backward and update, padded with a sleep, as the host thread of a GPU job
mostly waits. The CPU time includes what `Run` does in the background.
"""

import contextlib
import datetime
import io
import multiprocessing
import os
import socket
import statistics
import tempfile
import threading
import time

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table
from torch import nn

import drawbar
from benchmarks.exits import exit_with
from drawbar import link
from drawbar_api import wire

RANKS, ROUNDS, STEPS = 2, 12, 21
STEP_SECONDS = 0.05
TARGET = 0.01


def timed(steps, train):
    """Mean seconds per step, by the clock and of CPU: a median would hide what happens now and then."""
    marks = []
    for _ in steps:
        train()
        marks.append((time.perf_counter(), time.process_time()))
    return [(last - first) / (len(marks) - 1) for first, last in zip(marks[0], marks[-1], strict=True)]


def rank_main(rank, port, ranks_end, results):
    os.environ.update({link.LINK_ENV: link.address(ranks_end), "GLOO_SOCKET_IFNAME": "lo"})
    torch.set_num_threads(1)
    store = dist.TCPStore("127.0.0.1", port, timeout=datetime.timedelta(seconds=60))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    layers = [layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.GELU())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    inputs, padding = torch.randn(8, 64), 0.0

    def train():
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(padding)
        return loss

    timed(range(STEPS), train)
    padding = max(0.0, STEP_SECONDS - timed(range(STEPS), train)[0])
    plain, with_run, entering = [], [], []
    for _ in range(ROUNDS):
        dist.barrier()
        plain.append(timed(range(STEPS), train))
        began = time.perf_counter()
        with contextlib.redirect_stderr(io.StringIO()), drawbar.Run(model=model, optimizer=optimizer) as run:
            entering.append(time.perf_counter() - began)
            steps = run.steps(run.completed + STEPS)
            with_run.append(timed(steps, lambda: run.report(loss=train(), tokens=512)))
    if rank == 0:
        results.put((plain, with_run, entering))
    dist.barrier()
    dist.destroy_process_group()


def listen(agents_end):
    reader = link.RankReader()
    while data := agents_end.recv(1 << 16):
        reader.feed(data)


def measure(root):
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    settings = wire.Checkpointing(root, "job", "bench/job", "uid", 0, every_seconds=900)
    processes = []
    for rank in range(RANKS):
        agents_end, ranks_end = socket.socketpair()
        agents_end.sendall(wire.encode(link.Orders(settings)))
        threading.Thread(target=listen, args=(agents_end,), daemon=True).start()
        arguments = (rank, store.port, ranks_end, results)
        processes.append(context.Process(target=rank_main, args=arguments, daemon=True))
        processes[-1].start()
    measured = results.get(timeout=280)
    for process in processes:
        process.join()
    return measured


def main():
    with tempfile.TemporaryDirectory(prefix="run-overhead-") as root:
        plain, with_run, entering = measure(root)
    table = Table("Per step", "Plain loop", "With Run", "Added", "Of 50 ms", "Target")
    met = True
    for column, name in enumerate(("Wall time", "CPU time, all threads")):
        before, after = ([each[column] for each in rounds] for rounds in (plain, with_run))
        added = statistics.median(b - a for a, b in zip(before, after, strict=True))
        verdict = ""
        if column == 0:
            met = added / STEP_SECONDS < TARGET
            verdict = f"under {TARGET:.0%}: {'met' if met else 'MISSED'}"
        times = (
            f"{1000 * each:.2f} ms" for each in (statistics.median(before), statistics.median(after), added)
        )
        table.add_row(name, *times, f"{added / STEP_SECONDS:.2%}", verdict)
    console = Console(width=110)
    console.print(table)
    first, later = 1000 * entering[0], 1000 * statistics.median(entering[1:])
    console.print(f"Entering a Run: {first:.0f} ms at first; {later:.0f} ms later, restoring a small model")
    return 0 if met else 1


if __name__ == "__main__":
    exit_with(main)
