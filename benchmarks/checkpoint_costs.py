"""What Drawbar's saves and loads cost in memory, and for each tensor."""

import ctypes
import gc
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from drawbar.checkpoint import Checkpointer
from drawbar.memory import counters


def _status(field: str) -> int:
    return counters(Path("/proc/self/status"))[field] << 10


def memory_in_use() -> int:
    """Resident bytes, less what malloc kept from earlier work: new work would reuse that unseen."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _status("VmRSS")


class Peak(NamedTuple):
    host: int
    gpu: int


def peak_of(work: Callable[[], object]) -> Peak:
    """The most that `work` held at once, in bytes."""
    host = memory_in_use()
    Path("/proc/self/clear_refs").write_text("5")
    if on_gpu := torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    gpu = torch.cuda.memory_allocated()
    work()
    return Peak(_status("VmHWM") - host, torch.cuda.max_memory_allocated() - gpu if on_gpu else 0)


def peaks(state: dict[str, Any], path: Path) -> tuple[Peak, Peak, Peak]:
    """Of a blocking save, a load and two background saves, each with no buffers to begin with."""
    with Checkpointer() as checkpointer:
        save = peak_of(lambda: checkpointer.save(state, path))
    with Checkpointer() as checkpointer:
        load = peak_of(lambda: checkpointer.load(state, path))

    def twice() -> None:
        for _ in range(2):
            shutil.rmtree(path)
            checkpointer.start_save(state, path).result()

    with Checkpointer() as checkpointer:
        background = peak_of(twice)
    shutil.rmtree(path)
    return save, load, background


def growth_over_saves(path: Path, device: str, saves: int = 200) -> int:
    """Resident memory gained over many background saves of 48 MiB, after as many to settle malloc."""
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(64))).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(256, device=device)).sum().backward()
    resident = []
    with Checkpointer() as checkpointer:
        for _ in range(2):
            for _ in range(saves):
                future = checkpointer.start_save({"model": model, "optimizer": optimizer}, path)
                optimizer.step()
                future.result()
                shutil.rmtree(path)
            resident.append(memory_in_use())
    return resident[1] - resident[0]


def seconds_per_tensor(path: Path, device: str, counts: tuple[int, ...]) -> list[tuple[float, ...]]:
    """For each count of 4 KiB tensors, a first save and a load."""
    states = [{"t": {str(n): torch.randn(1024, device=device) for n in range(count)}} for count in counts]
    times: list[list[tuple[float, float]]] = [[] for _ in counts]
    for _ in range(25):
        for count, state, samples in zip(counts, states, times, strict=True):
            with Checkpointer() as checkpointer:
                began = time.perf_counter()
                checkpointer.save(state, path)
                saved = time.perf_counter()
                checkpointer.load(state, path)
                samples.append(((saved - began) / count, (time.perf_counter() - saved) / count))
            shutil.rmtree(path)
    return [tuple(map(statistics.median, zip(*samples, strict=True))) for samples in times]
