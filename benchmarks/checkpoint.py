"""Checkpoint speed and memory, against other tools and against the disk itself.

The tools take turns, in a new order in each round, and each figure is the median of the rounds.
"""

import argparse
import gc
import os
import shutil
import socket
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from benchmarks import checkpoint_costs as costs
from benchmarks.checkpoint_disk import DISKS, MIB, Turn, disk_turns, medians, play, share_of_disk
from benchmarks.checkpoint_tools import TOOLS, Dcp, Drawbar, Start, Tool, TunedDcp, bare_writes, evict
from benchmarks.exits import exit_with
from benchmarks.goodput_costs import record
from drawbar.memory import free_by_pool

GIB = 1 << 30
SMALL = 1.5
Times = dict[tuple[str, str], float]


class Training:
    """Weights shaped like a transformer's, and a step of fixed cost whose optimizer owns them."""

    def __init__(self, gib: float, device: str) -> None:
        layer = [(2048, 2048)] * 4 + [(5632, 2048), (5632, 2048), (2048, 5632), (2048,), (2048,)]
        weights, left = [], int(gib * GIB) // 4
        while left:
            shape = torch.Size(layer[len(weights) % len(layer)])
            weights.append(torch.rand(shape if shape.numel() <= left else (left,), device=device))
            left -= weights[-1].numel()
        self.model = nn.ParameterList(weights)
        # A step uses only two. Drawbar would keep memory free for the others' gradients.
        self.model[2:].requires_grad_(False)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0)
        self.size = sum(weight.nbytes for weight in weights)
        self._batch = torch.randn(8192 if device == "cuda" else 512, 2048, device=device)

    def step(self, before_update: Callable[[], object] = lambda: None) -> None:
        hidden = self._batch
        for weight in list(self.model)[:2]:
            hidden = torch.tanh(hidden @ weight / 2048)
        hidden.sum().backward()
        before_update()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
        if hidden.is_cuda:
            torch.cuda.current_stream().synchronize()

    @torch.no_grad()
    def samples(self, erase: bool = False) -> torch.Tensor:
        views = [weight.view(-1)[::100_003] for weight in self.model]
        return torch.cat([view.zero_() if erase else view for view in views])


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def remove(path: Path) -> None:
    shutil.rmtree(path)
    os.sync()


def time_lost(training: Training, start: Start, path: Path) -> float:
    """How much longer the steps during one save take than as many steps before and after it."""
    undisturbed = [timed(training.step) for _ in range(15)]
    began, steps = time.perf_counter(), 0
    future, wait_for_copy = start(path)
    while not (steps and future.done()):
        training.step(wait_for_copy)
        steps += 1
    elapsed = time.perf_counter() - began
    future.result()
    remove(path)
    undisturbed += [timed(training.step) for _ in range(15)]
    return elapsed - steps * statistics.median(undisturbed)


def save_and_load(training: Training, tool: Tool, path: Path) -> dict[str, float]:
    expected = training.samples()
    save = timed(partial(tool.save, path))
    evict(path)
    training.samples(erase=True)
    load = timed(partial(tool.load, path))
    if not torch.equal(training.samples(), expected):
        sys.exit(f"{tool.name} did not load what it saved")
    remove(path)
    return {"save": save, "load": load}


def beside_training(
    training: Training, prepare: Callable[[], AbstractContextManager[Start]], path: Path
) -> dict[str, float]:
    torch.cuda.empty_cache()  # or an earlier turn's copy would count as memory that the training needs
    with prepare() as start:
        # The first save allocates buffers and starts processes. A job pays for that once.
        start(path)[0].result()
        remove(path)
        lost = time_lost(training, start, path)
    del start
    gc.collect()
    return {"lost": lost}


def aloud(name: str, turn: Turn) -> dict[str, float]:
    seconds = turn()
    print(f"{name}:", ", ".join(f"{what} {seconds[what]:.3f}" for what in seconds), file=sys.stderr)
    return seconds


def compare(training: Training, tools: list[Tool], folder: Path, rounds: int, background: bool) -> Times:
    path = folder / "checkpoint"

    def times_of(turns: dict[str, Turn]) -> Times:
        played = play({name: partial(aloud, name, turn) for name, turn in turns.items()}, rounds)
        return {(name, what): value for what in played for name, value in medians(played[what]).items()}

    times = times_of({tool.name: partial(save_and_load, training, tool, path) for tool in tools})
    if background:
        savers = {name: partial(bare_writes, training.size, *setting) for name, setting in DISKS.items()}
        savers |= {tool.name: partial(tool.background) for tool in tools if tool.has_background}
        times |= times_of({name: partial(beside_training, training, savers[name], path) for name in savers})
        times["bare writes", "lost"] = min(times[name, "lost"] for name in DISKS)
    return times


def check(label: str, value: float, limit: float, at_least: bool = False) -> bool:
    met = value >= limit if at_least else value <= limit
    target = f"{'>=' if at_least else '<='} {limit:<6g}"
    print(f"  {label:<52}{value:8.2f}   target {target}{'' if met else 'MISSED'}")
    return met


def against_disk(training: Training, tool: Tool, folder: Path, least: int, seconds: float) -> list[bool]:
    turns = {tool.name: partial(save_and_load, training, tool, folder / "checkpoint")}
    played = play(turns | disk_turns(folder, training.size), least, seconds)
    saves, loads = medians(played["save"]), medians(played["load"])
    print(f"  {len(played['save'])} further rounds, against the disk alone")
    for name in saves:
        print(f"  {name:<22}{saves[name]:14.3f}{loads[name]:14.3f}")
    met = []
    for what, rounds in played.items():
        value, low, high = share_of_disk(rounds, tool.name)
        # Resampling a few rounds gives too narrow an interval.
        interval = f"90%: {low:.2f} to {high:.2f}" if len(rounds) >= 10 else "too few rounds to be sure"
        met.append(check(f"{what} rate / the disk's ({interval})", value, 0.90, at_least=True))
    return met


def run_size(gib: float, folder: Path, options: argparse.Namespace, keep: bool) -> list[bool]:
    device, quick = options.device, options.quick
    rounds = (options.rounds or 5) if gib <= SMALL else (options.large_rounds or options.rounds or 3)
    training = Training(gib, device)
    # Until an optimizer has been used, a background save does not keep its copy on the GPU.
    training.step()
    tools = [
        tool(training.model, training.optimizer) for tool in ((Drawbar, Dcp, TunedDcp) if quick else TOOLS)
    ]
    times = compare(training, tools, folder, rounds, background=not quick)
    drawbar = next(tool for tool in tools if isinstance(tool, Drawbar))
    io = drawbar.io
    print(f"\n{gib:g} GiB in {len(training.model)} tensors on {device}, {rounds} rounds, io {io}; in seconds")
    print(f"  {'':<22}{'durable save':>14}{'cold load':>14}{'training lost':>16}")
    for name in [tool.name for tool in tools] + ([] if quick else ["bare writes"]):
        cells = [
            f"{times[name, what]:.3f}" if (name, what) in times else "-" for what in ("save", "load", "lost")
        ]
        print(f"  {name:<22}{cells[0]:>14}{cells[1]:>14}{cells[2]:>16}")

    ours = {what: times["drawbar", what] for what in ("save", "load", "lost") if ("drawbar", what) in times}
    dcps = {what: min(times["dcp", what], times["dcp, tuned", what]) for what in ours}
    if keep:
        named = {"drawbar": ours, "dcp": dcps}
        record(checkpoint_gib=gib, **{f"{tool}_{what}": named[tool][what] for tool in named for what in ours})

    def against_dcp(what: str) -> float:
        return ours[what] / dcps[what]

    met = [
        check("save time / the faster dcp's", against_dcp("save"), 0.70),
        check("load time / the faster dcp's", against_dcp("load"), 0.70),
        *against_disk(training, drawbar, folder, rounds, options.disk_seconds),
    ]
    if quick:
        return met
    save, load, background = costs.peaks(drawbar.state, folder / "checkpoint")
    met += [
        check("training lost / the faster dcp's", against_dcp("lost"), 0.30),
        check("extra memory of a blocking save, MiB", save.host / MIB, 128),
        check("extra memory of a load, MiB", load.host / MIB, 128),
        check("extra memory of background saves, in copies", max(background) / training.size, 1.02),
    ]
    if device == "cuda":
        copy, other = ("GPU", "host") if background.gpu > background.host else ("host", "GPU")
        met += [
            check(f"that copy is on the {copy}; on the {other}, MiB", min(background) / MIB, 128),
            check("GPU memory of a blocking save or a load, MiB", max(save.gpu, load.gpu) / MIB, 384),
        ]
    return met


def run_costs(device: str, folder: Path) -> list[bool]:
    few, many = costs.seconds_per_tensor(folder / "checkpoint", device, (1_000, 10_000))
    print("\nMicroseconds for each small tensor, to save and to load")
    for count, (save, load) in ((1_000, few), (10_000, many)):
        print(f"  of {count:,}: {save * 1e6:.1f} and {load * 1e6:.1f}")
    return [
        check("save, per tensor: 10,000 / 1,000", many[0] / few[0], 1),
        check("load, per tensor: 10,000 / 1,000", many[1] / few[1], 1),
        check(
            "memory gained over 200 saves of 48 MiB, MiB",
            costs.growth_over_saves(folder / "c", device) / MIB,
            2,
        ),
    ]


def large_size(device: str, memory_gib: float) -> float:
    """Ten times the small size, or what lets every tool keep one copy of the state beside the original."""
    available = min(free_by_pool().values()) / GIB
    room = min(memory_gib, available) - 3
    fits = min(room, torch.cuda.mem_get_info()[0] / GIB - 4) if device == "cuda" else room / 2
    return min(10 * SMALL, int(2 * fits) / 2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dir", type=Path, default=Path(), help="a folder on the disk to measure")
    parser.add_argument(
        "--gib", type=float, nargs="*", help="compare only at these sizes; with none, measure only the costs"
    )
    parser.add_argument("--memory", type=float, default=18, help="GiB that the benchmark may use")
    parser.add_argument("--rounds", type=int, help="default: 5, and 3 above 1.5 GiB")
    parser.add_argument("--large-rounds", type=int, help="the rounds above 1.5 GiB, if they are to differ")
    parser.add_argument(
        "--disk-seconds", type=float, help="to compare with the disk at each size; default: 300, 60 if quick"
    )
    parser.add_argument("--record", action="store_true", help="keep the first size's times in measured.json")
    parser.add_argument("--quick", action="store_true", help="only blocking saves and loads, against dcp")
    options = parser.parse_args()
    if options.disk_seconds is None:
        options.disk_seconds = 60 if options.quick else 300
    sizes = options.gib
    if sizes is None:
        sizes = sorted({SMALL, max(SMALL, large_size(options.device, options.memory))})

    # dcp's process mode needs a process group, and an address at which to meet its own process.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", rank=0, world_size=1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(prefix=".checkpoint-benchmark-", dir=options.dir) as scratch:
        folder = Path(scratch).absolute()
        met = [] if options.gib else run_costs(options.device, folder)
        for gib in sizes:
            met += run_size(gib, folder, options, keep=options.record and gib == sizes[0])
            gc.collect()
    dist.destroy_process_group()
    return 0 if all(met) else 1


if __name__ == "__main__":
    exit_with(main)
