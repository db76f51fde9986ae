"""Finds or makes the tensor that each saved tensor is read into."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from drawbar import memory
from drawbar.checkpoint import cuda
from drawbar.checkpoint.errors import Damaged, StateMismatch, malformed
from drawbar.checkpoint.header import size_of
from drawbar.checkpoint.manifest import TensorRecord
from drawbar.checkpoint.reader import Request
from drawbar.checkpoint.tensors import TORCH_DTYPES, Locator, is_dtensor
from drawbar.checkpoint.values import KeyPath, StoredBytes, StoredTensor, dotted


class Targets:
    def __init__(self, records: Mapping[str, TensorRecord], room: int | None = None) -> None:
        """`room` is what may be allocated for new host tensors: by default, all that this process may use."""
        self.requests: list[Request] = []
        self.locate = Locator()
        self._records = records
        self._filled: dict[Hashable, str] = {}
        self._made: dict[Hashable, torch.Tensor] = {}
        self._built: dict[str, Any] = {}
        self.room = memory.limit() if room is None else room

    def record(self, name: str) -> TensorRecord:
        if name not in self._records:
            raise Damaged(f"the checkpoint refers to a tensor {name!r} that it does not have")
        return self._records[name]

    def fill(self, name: str, tensor: torch.Tensor, path: KeyPath) -> None:
        """Will read into a tensor that the caller has."""
        if problem := self.try_to_fill(name, tensor, path):
            raise StateMismatch(f"{dotted(path)} {problem}")

    def try_to_fill(self, name: str, tensor: torch.Tensor, path: KeyPath) -> str | None:
        """Like `fill`, but returns what is wrong."""
        record, local = self.record(name), self.locate(tensor, path)
        if (record.dtype, record.shape) != (local.dtype, local.shape):
            return (
                f"is {local.dtype} {list(local.shape)}, but was saved as {record.dtype} {list(record.shape)}"
            )
        if not local.box.volume:
            return None
        if any(
            stride == 0 and size > 1
            for stride, size in zip(local.tensor.stride(), local.box.size, strict=True)
        ):
            return "is an expanded view, whose elements share memory"
        identity = local.identity
        if identity not in self._filled:
            self._filled[identity] = name
            self.requests.append(Request(name, record, local.box, local.tensor))
        elif self._filled[identity] != name:
            return f"is tied to {self._filled[identity]}, but they were saved apart"
        return None

    def new(self, stored: StoredTensor, path: KeyPath, parameter: torch.Tensor | None = None) -> torch.Tensor:
        """A tensor to read into. Optimizer state is placed and sharded like its `parameter`."""
        record = self.record(stored.name)
        # Tensors that were saved tied are made once, so that no more is allocated than the files hold.
        if stored.name not in self._made:
            dtype = TORCH_DTYPES[record.dtype]
            if parameter is not None and record.shape == parameter.shape:
                tensor = torch.empty_like(parameter, dtype=dtype, requires_grad=False)
            elif parameter is not None and is_dtensor(parameter) and len(record.shape) == parameter.ndim:
                tensor = _sharded_like(parameter, record)
            elif stored.was_on_gpu and (gpu := cuda.current_gpu()):
                tensor = torch.empty(record.shape, dtype=dtype, device=gpu)
            else:
                # A GPU that is full raises an error. On the host, the kernel would kill the process.
                self.room -= size_of(record.dtype, record.shape)
                if self.room < 0:
                    raise StateMismatch(
                        f"{dotted(path)} does not fit in memory: give a tensor to load it into"
                    )
                tensor = torch.empty(record.shape, dtype=dtype, device="cpu")
            self.fill(stored.name, tensor, path)
            self._made[stored.name] = tensor
        return self._made[stored.name]

    def new_bytes(self, stored: StoredBytes, path: KeyPath) -> Callable[[], Any]:
        tensor = self.new(StoredTensor(stored.name, was_on_gpu=False), path)

        def build() -> Any:
            if stored.name not in self._built:
                with malformed(f"the saved value of {dotted(path)}"):
                    self._built[stored.name] = stored.build(tensor.numpy().data)
            return self._built[stored.name]

        return build


def _sharded_like(parameter: Any, record: TensorRecord) -> torch.Tensor:
    """For factored state, such as Adafactor's: sharded where it is as long as the parameter."""
    from torch.distributed.tensor import Replicate, empty

    placements = [
        placement
        if hasattr(placement, "dim") and record.shape[placement.dim] == parameter.shape[placement.dim]
        else Replicate()
        for placement in parameter.placements
    ]
    dtype = TORCH_DTYPES[record.dtype]
    return empty(record.shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placements)
