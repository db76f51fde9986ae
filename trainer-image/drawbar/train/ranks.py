"""This rank's place among the others, and its device."""

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist

from drawbar import FatalError, memory
from drawbar_api import names


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    worker_size: int
    device: torch.device

    def sum(self, value: torch.Tensor) -> torch.Tensor:
        if self.world_size > 1:
            dist.all_reduce(value)
        return value

    def least(self, *values: int) -> list[int]:
        """The least that any rank has of each value."""
        tensor = torch.tensor(values, device=self.device)
        if self.world_size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return tensor.tolist()

    def memory(self) -> int:
        """The GPU's memory, or this rank's share of the worker's."""
        if self.device.type == "cuda":
            return int(torch.cuda.get_device_properties(self.device).total_memory)
        return memory.limit() // self.worker_size


def find_ranks() -> Ranks:
    """From torchrun's variables. It talks to no other rank."""
    worker_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    return Ranks(rank, world_size, worker_size, _device(worker_size))


def join(ranks: Ranks) -> None:
    if ranks.world_size > 1 and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if ranks.device.type == "cuda" else "gloo")


def _device(worker_size: int) -> torch.device:
    gpus = int(os.environ.get(names.GPUS_ENV, 0))
    if not gpus or os.environ.get(names.SIMULATED_GPUS_ENV) == "1":
        return torch.device("cpu")
    if worker_size > gpus:
        raise FatalError("TooFewGpus", f"{worker_size} ranks cannot share {gpus} GPUs: lower ranksPerWorker")
    if not torch.backends.cuda.is_built():
        raise FatalError(
            "NoCuda", f"the job asks for GPUs, but torch {torch.__version__} is built without CUDA"
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device
