"""The interface of every matrix that is not a plain tensor, and the operations that work on all of them."""

from __future__ import annotations

import abc

import torch
from torch import Tensor

Rows = slice | Tensor | list[int]


class Quantized(abc.ABC):
    """A matrix in a format of its own, as [outputs, inputs]. Every backend multiplies by it through `widen`.

    Kernels read only the subclasses that they know, and a backend's fused layers decline any other.
    """

    shape: tuple[int, int]

    @property
    @abc.abstractmethod
    def device(self) -> torch.device: ...

    @property
    @abc.abstractmethod
    def nbytes(self) -> int: ...

    @abc.abstractmethod
    def widen(self, rows: Rows = slice(None)) -> Tensor:
        """Some rows in f32, [rows, columns]. On the way this takes up to three times the result's bytes."""

    def part(self, rows: range) -> Quantized:
        """These rows as a matrix that shares this one's memory, such as one expert of a stack."""
        return _Part(self, rows)


Weight = Tensor | Quantized


def widened(weight: Weight, rows: Rows = slice(None)) -> Tensor:
    """Some rows of any matrix, in f32."""
    return weight.widen(rows) if isinstance(weight, Quantized) else weight[rows].float()


def row_numbers(rows: Rows, count: int, device: torch.device) -> Tensor:
    """The same choice among `count` rows, as a tensor."""
    if isinstance(rows, slice):
        return torch.arange(*rows.indices(count), device=device)
    return torch.as_tensor(rows, dtype=torch.long, device=device)


class _Part(Quantized):
    def __init__(self, whole: Quantized, rows: range) -> None:
        self._whole, self._rows, self.shape = whole, rows, (len(rows), whole.shape[1])

    @property
    def device(self) -> torch.device:
        return self._whole.device

    @property
    def nbytes(self) -> int:
        return self._whole.nbytes * len(self._rows) // self._whole.shape[0]

    def widen(self, rows: Rows = slice(None)) -> Tensor:
        numbers = row_numbers(rows, len(self._rows), self.device)
        return self._whole.widen(self._rows.start + numbers * self._rows.step)
