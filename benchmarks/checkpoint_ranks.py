"""Checkpoints of a sharded model and its AdamW, by many real ranks, against torch.distributed.checkpoint.

The ranks share this machine's cores and disk, so a time here is the work of all of them together. It shows
what grows with the number of ranks, and not how long a cluster takes.
"""

import argparse
import gc
import multiprocessing
import os
import statistics
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch._dynamo  # Any optimizer imports it, and the ranks are to share its memory.
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, ones

from benchmarks.checkpoint import GIB, check, remove, timed
from benchmarks.checkpoint_disk import MIB
from benchmarks.checkpoint_tools import evict
from benchmarks.exits import exit_with
from drawbar.checkpoint import Checkpointer

# With AdamW's two moments, 32 of these layers take 1.4 GiB.
LAYER = [(576, 576)] * 4 + [(1536, 576), (1536, 576), (576, 1536), (576,), (576,)]


def sharded_training(ranks: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Laid out as by FSDP2, after one step."""
    mesh = init_device_mesh("cpu", (ranks,))
    model = nn.ParameterList(ones(shape, device_mesh=mesh, placements=[Shard(0)]) for shape in LAYER * 32)
    optimizer = torch.optim.AdamW(model.parameters())
    for weight in model:
        weight.grad = weight.detach()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def by_all(work: Callable[[], object]) -> float:
    dist.barrier()
    return timed(lambda: (work(), dist.barrier()))


def measure(ranks: int, path: Path, rounds: int) -> bool:
    model, optimizer = sharded_training(ranks)
    state = {"model": model, "optimizer": optimizer}
    plain = {"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]}
    checkpointer = Checkpointer(group=dist.group.WORLD)
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    loads = []
    tools = {
        "drawbar": (
            partial(checkpointer.save, state, path),
            lambda: loads.append(checkpointer.load(state, path)),
        ),
        "dcp": (
            partial(dcp.save, plain, checkpoint_id=path, planner=planner),
            partial(dcp.load, plain, checkpoint_id=path),
        ),
    }
    witness = plain["model"]["0"].to_local()
    expected = witness.clone()
    leads = dist.get_rank() == 0
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    for turn in range(rounds + 1):
        for name in sorted(tools, reverse=bool(turn % 2)):
            save, load = tools[name]
            samples[name, "later save" if turn else "first save"].append(by_all(save))
            if turn:
                by_all(lambda: leads and evict(path))
                witness.zero_()
                samples[name, "cold load"].append(by_all(load))
                if not torch.equal(witness, expected):
                    sys.exit(f"{name} did not load what it saved")
            by_all(lambda: leads and remove(path))
    most_read = torch.tensor(loads[-1].bytes)
    dist.reduce(most_read, 0, dist.ReduceOp.MAX)
    times = {key: statistics.median(values) for key, values in samples.items()}
    return not leads or report(ranks, loads[-1].manifest.bytes, int(most_read), times)


def report(ranks: int, size: int, most_read: int, times: dict[tuple[str, str], float]) -> bool:
    stages = ("first save", "later save", "cold load")
    print(f"\n{size / GIB:.1f} GiB on {ranks} ranks; in seconds")
    print(f"  {'':<10}" + "".join(f"{stage:>14}" for stage in stages))
    for name in ("drawbar", "dcp"):
        print(f"  {name:<10}" + "".join(f"{times[name, stage]:>14.2f}" for stage in stages))
    met = [check(f"{stage} / dcp's", times["drawbar", stage] / times["dcp", stage], 0.70) for stage in stages]
    print(f"  a rank's share is {size / ranks / MIB:.0f} MiB")
    return all(
        [*met, check("the most that a rank reads beyond it, MiB", (most_read - size / ranks) / MIB, 4)]
    )


def be_rank(rank: int, ranks: int, folder: Path, rounds: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    met = measure(ranks, folder / "checkpoint", rounds)
    dist.barrier()
    sys.exit(0 if met else 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", type=Path, default=Path(), help="a folder on the disk to measure")
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    # Or each rank's cycle collector would make it a copy of all that was imported.
    gc.freeze()
    with tempfile.TemporaryDirectory(prefix=".checkpoint-benchmark-", dir=options.dir) as scratch:
        shared = (options.ranks, Path(scratch).absolute(), options.rounds)
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=be_rank, args=(rank, *shared)) for rank in range(options.ranks)]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join()
        finally:
            # Or they would go on writing in the folder while it is removed.
            for child in multiprocessing.active_children():
                child.kill()
                child.join()
    return 1 if any(process.exitcode for process in processes) else 0


if __name__ == "__main__":
    exit_with(main)
