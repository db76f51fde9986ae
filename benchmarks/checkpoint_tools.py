"""The tools that the checkpoint benchmark compares, behind one interface."""

import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch_checkpointing import CheckpointManager
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

from drawbar.checkpoint import Checkpointer
from drawbar.checkpoint.rate import Traffic
from drawbar.durable import sync

# Starts a save. Returns its future, and what to call before the optimizer's next step.
Start = Callable[[Path], tuple[Future[Any], Callable[[], object]]]


def files_under(path: Path) -> list[Path]:
    return [entry for entry in path.rglob("*") if entry.is_file()]


def make_durable(path: Path) -> None:
    for entry in (*files_under(path), path):
        sync(entry)


def evict(path: Path) -> None:
    for entry in files_under(path):
        with entry.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def bare_writes(size: int, lanes: int, chunk: int) -> Iterator[Start]:
    """A background save with nothing to copy or hash: what the training loses to the disk alone."""
    traffic = Traffic(size, lanes, chunk)

    def write(path: Path) -> None:
        path.mkdir()
        traffic.write(path / "noise")

    with ThreadPoolExecutor(1) as executor:
        yield lambda path: (executor.submit(write, path), lambda: None)


class Tool:
    name: str
    has_background = True

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.model, self.optimizer = model, optimizer
        self.cuda = next(model.parameters()).is_cuda

    @property
    def tensors(self) -> dict[str, Any]:
        return {"model": self.model.state_dict()}

    def save(self, path: Path) -> None:
        raise NotImplementedError

    def load(self, path: Path) -> None:
        raise NotImplementedError

    @contextmanager
    def background(self) -> Iterator[Start]:
        """Holds the tool's buffers, so that only one tool at a time has a copy of the state."""
        raise NotImplementedError
        yield


class Drawbar(Tool):
    name = "drawbar"

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(model, optimizer)
        self.state = {"model": model, "optimizer": optimizer}
        self.checkpointer = Checkpointer()
        self.io = ""

    def save(self, path: Path) -> None:
        self.io = self.checkpointer.save(self.state, path).io

    def load(self, path: Path) -> None:
        self.checkpointer.load(self.state, path)

    @contextmanager
    def background(self) -> Iterator[Start]:
        with Checkpointer() as checkpointer:
            yield lambda path: (checkpointer.start_save(self.state, path), checkpointer.wait_for_copy)


class Dcp(Tool):
    name = "dcp"

    def writer(self, path: Path) -> dcp.FileSystemWriter:
        return dcp.FileSystemWriter(path)

    def save(self, path: Path) -> None:
        dcp.save(self.tensors, storage_writer=self.writer(path))

    def load(self, path: Path) -> None:
        dcp.load(self.tensors, checkpoint_id=path)

    @contextmanager
    def background(self) -> Iterator[Start]:
        yield lambda path: (dcp.async_save(self.tensors, storage_writer=self.writer(path)), lambda: None)


class TunedDcp(Dcp):
    """Several writer threads; in the background, a reused stager, a process of its own and a cached plan."""

    name = "dcp, tuned"

    def writer(self, path: Path) -> dcp.FileSystemWriter:
        return dcp.FileSystemWriter(path, thread_count=4)

    @contextmanager
    def background(self) -> Iterator[Start]:
        stager = DefaultStager(StagingOptions(use_pinned_memory=self.cuda, use_non_blocking_copy=self.cuda))
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        # torch 2.11 closes this after each save, which drops its buffers and breaks the next save.
        buffers = stager._state_dict_stager
        buffers.close = lambda: None

        def start(path: Path) -> tuple[Future[Any], Callable[[], object]]:
            response = dcp.async_save(
                self.tensors,
                storage_writer=self.writer(path),
                planner=planner,
                async_checkpointer_type=AsyncCheckpointerType.PROCESS,
                async_stager=stager,
            )
            return response.upload_completion, response.staging_completion.result

        try:
            yield start
        finally:
            del buffers.close
            stager.close()
            # Its process holds the last state that it was sent, which would leave the next tool no room.
            with tempfile.TemporaryDirectory() as scratch:
                dcp.async_save(
                    {"t": torch.ones(1)},
                    checkpoint_id=scratch,
                    async_checkpointer_type=AsyncCheckpointerType.PROCESS,
                ).result()


class TorchSave(Tool):
    name = "torch.save"
    has_background = False

    def save(self, path: Path) -> None:
        path.mkdir()
        torch.save(self.tensors, path / "state.pt")
        make_durable(path)

    def load(self, path: Path) -> None:
        self.model.load_state_dict(torch.load(path / "state.pt", map_location="cpu", mmap=True)["model"])


class TorchCheckpointing(Tool):
    name = "torch-checkpointing"

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(model, optimizer)
        self.manager = self._build(CheckpointManager.Config.with_sync_save())

    @staticmethod
    def _build(config: CheckpointManager.Config) -> CheckpointManager:
        # Its O_DIRECT writes are not aligned, and ext4 refuses them.
        config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)
        return config.build()

    def save(self, path: Path) -> None:
        self.manager.save(str(path), self.tensors)
        make_durable(path)

    def load(self, path: Path) -> None:
        self.manager.load(str(path), into=self.tensors)

    @contextmanager
    def background(self) -> Iterator[Start]:
        manager = self._build(CheckpointManager.Config.with_async_save())

        def wait_for_copy() -> None:
            with manager.lock():
                pass

        try:
            yield lambda path: (manager.save(str(path), self.tensors), wait_for_copy)
        finally:
            manager.close()


TOOLS = (Drawbar, Dcp, TunedDcp, TorchSave, TorchCheckpointing)
