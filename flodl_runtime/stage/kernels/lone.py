"""Products with single matrices in the C kernels, for layers that the kernels do not have whole."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from ..formats.quantized import Quantized, Rows, Weight, row_numbers
from .blocks import panels_of
from .library import Job, Library, Shape
from .matrix import padded, panel_bytes, release
from .workers import Workers


class InPanels(Quantized):
    """A matrix that has been moved into the kernels' order."""

    def __init__(self, weight: Weight, library: Library, pairs: bool) -> None:
        self.shape = weight.shape[0], weight.shape[1]
        self._memory = torch.empty(panel_bytes(weight), dtype=torch.uint8)
        self._panels = panels_of(weight, None, pairs, self._memory)
        self._panels.slim(library)
        release(self._memory[self._panels.nbytes :])
        self._head = ctypes.pointer(self._panels.struct)
        self._sizes = ctypes.pointer(Shape(hidden=self.shape[1]))

    @property
    def device(self) -> torch.device:
        return self._memory.device

    @property
    def nbytes(self) -> int:
        return self._panels.nbytes

    def widen(self, rows: Rows = slice(None)) -> Tensor:
        numbers = row_numbers(rows, self.shape[0], self.device).tolist()
        if not 0 <= min(numbers) <= max(numbers) < self.shape[0]:
            raise IndexError("a row is outside the matrix")
        return self._panels.rows(numbers)

    def times(self, x: Tensor, workers: Workers) -> Tensor:
        """x times the transposed matrix, in f32."""
        job, rows = Job(shape=self._sizes, head=self._head), self.shape[0]
        return workers.do(workers.code.project_rows, job, x, self.shape[1], padded(rows))[
            :, :rows
        ].contiguous()
