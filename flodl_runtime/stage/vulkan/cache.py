"""A KV cache in a Vulkan device's memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from . import ggml
from .ggml import Device, Memory

Index = int | slice
_SERIALS = itertools.count()


class DeviceCache:
    """[layer, block, position, keys then values], indexed like a tensor. Each layer is one of ggml's."""

    def __init__(self, device: Device, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.shape, self.dtype, self.serial = torch.Size(shape), dtype, next(_SERIALS)
        self._memory = Memory(device, ggml.TYPES[dtype], [(shape[3], shape[1] * shape[2])] * shape[0])
        self.nodes = self._memory.nodes
        self._block_bytes = shape[2] * shape[3] * dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: tuple[Index, Index]) -> Tensor:
        """A copy in RAM of some adjacent blocks of some layers, which keeps both of those dimensions."""
        layers, blocks = self._ranges(index)
        data = torch.empty(len(layers), len(blocks), *self.shape[2:], dtype=self.dtype)
        for layer, part in zip(layers, data, strict=True):
            ggml.read(self.nodes[layer], part, blocks.start * self._block_bytes)
        return data

    def __setitem__(self, index: tuple[Index, Index], data: Tensor) -> None:
        layers, blocks = self._ranges(index)
        data = data.to(self.dtype).reshape(len(layers), len(blocks), *self.shape[2:])
        for layer, part in zip(layers, data, strict=True):
            ggml.write(self.nodes[layer], part, blocks.start * self._block_bytes)

    def _ranges(self, index: tuple[Index, Index]) -> list[range]:
        chosen = (range(size)[one] for size, one in zip(self.shape, index, strict=False))
        return [one if isinstance(one, range) else range(one, one + 1) for one in chosen]
