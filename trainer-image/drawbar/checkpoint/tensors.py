"""The part of a tensor that this rank holds."""

import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import xxhash

from drawbar.checkpoint.boxes import Box, Shape
from drawbar.checkpoint.errors import UnsupportedState
from drawbar.checkpoint.header import DTYPES
from drawbar.checkpoint.values import KeyPath, dotted

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES if hasattr(torch, name)}
_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLE = 16384


class Local(NamedTuple):
    tensor: torch.Tensor
    dtype: str
    shape: Shape  # of the whole tensor
    box: Box
    mesh_size: int  # 0 unless it is a DTensor

    @property
    def distributed(self) -> bool:
        return self.mesh_size > 0

    @property
    def identity(self) -> Hashable:
        """Equal for tied tensors, also on a rank whose part of them is empty."""
        tensor = self.tensor
        memory = tensor.data_ptr() or (tensor.untyped_storage()._cdata, tensor.storage_offset())
        view = (tensor.stride(), tensor.is_conj(), tensor.is_neg())
        return (memory, tensor.device, self.dtype, self.shape, self.box, view)


def is_dtensor(tensor: torch.Tensor) -> bool:
    # The import takes a second, and whoever has a DTensor has done it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, and any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


class Locator:
    """Finds tensors' local parts. It asks torch once for each distinct shape and sharding."""

    def __init__(self) -> None:
        self._boxes: dict[Hashable, Box] = {}

    def __call__(self, tensor: torch.Tensor, path: KeyPath) -> Local:
        distributed = is_dtensor(tensor)
        local = local_part(tensor) if distributed else tensor
        if problem := _problem(local):
            raise UnsupportedState(f"{dotted(path)} is {problem}, which a checkpoint cannot hold")
        whole = Box.whole(tensor.shape)
        box = self._box(tensor, local, path) if distributed else whole
        return Local(
            local.detach() if local.requires_grad else local,
            _NAMES[local.dtype],
            whole.size,
            box,
            tensor.device_mesh.size() if distributed else 0,  # type: ignore[attr-defined]
        )

    def _box(self, tensor: Any, local: torch.Tensor, path: KeyPath) -> Box:
        if any(placement.is_partial() for placement in tensor.placements):
            raise UnsupportedState(f"{dotted(path)} is a partial sum: redistribute it first")
        if tensor.device_mesh.get_coordinate() is None:
            return Box.whole((0,) * max(1, tensor.ndim))
        sharding = (tensor.shape, tensor.device_mesh, tensor.placements)
        if sharding not in self._boxes:
            # This is how torch.distributed.checkpoint asks where a shard lies.
            (chunk,) = tensor.__create_chunk_list__()
            self._boxes[sharding] = Box(tuple(chunk.offsets), tuple(chunk.sizes))
        box = self._boxes[sharding]
        if box.size != local.shape and (box.volume or local.numel()):
            raise UnsupportedState(
                f"{dotted(path)} has a local shape of {tuple(local.shape)}, and should have {box.size}"
            )
        return box


def _problem(tensor: torch.Tensor) -> str | None:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__}"
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return "a tensor with no memory yet"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "a sparse or nested tensor"
    if tensor.dtype not in _NAMES:
        return f"a tensor of {tensor.dtype}"
    if tensor.numel() and not tensor.data_ptr():
        return "a tensor whose memory was freed"
    return None


def fingerprint(tensor: torch.Tensor, thorough: bool) -> str:
    """Tells whether ranks hold the same values: from all of a small tensor, and a sample of a large one."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    words = tensor.resolve_neg().view(_INTEGERS[tensor.element_size()])
    if words.numel() > _SAMPLE and not thorough:
        step = words.numel() // 1024 | 1
        words = words.take(torch.arange(0, words.numel(), step, device=words.device))
    return xxhash.xxh3_64_hexdigest(words.contiguous().cpu().numpy().reshape(-1).data)
