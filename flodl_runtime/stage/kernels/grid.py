"""Panels of FP8 codes whose scales lie apart: one for each row, or one for each block of whole panels."""

from __future__ import annotations

from typing import TypeGuard

import torch
from torch import Tensor

from flodl_modules.module_utils.model.precision import E4M3, parse_precision

from ..formats.blocks import Blocks
from ..formats.packed import Packed
from .matrix import BLOCK, PANEL, Panels, padded


def has_grid(weight: object) -> TypeGuard[Blocks]:
    if not isinstance(weight, Blocks) or weight.element != E4M3:
        return False
    in_panels = weight.block[0] % PANEL == 0 and weight.block[1] % BLOCK == 0
    return (
        (in_panels or weight.block[1] >= weight.shape[1]) and weight.zeros is None and weight.groups is None
    )


class GridPanels(Panels):
    """The codes are those of a plain fp8 matrix. product.h scales the sum over each block's columns."""

    def __init__(self, weight: Blocks, bias: Tensor | None, pairs: bool, memory: Tensor) -> None:
        (rows, columns), (tall, self._span) = weight.shape, weight.block
        codes = Packed(parse_precision("fp8"), weight.shape, weight.codes, None)
        super().__init__(codes, bias, pairs, memory[: padded(rows) * padded(columns)])
        self._step = 1 if self._span >= columns else PANEL  # the rows that share a line of the grid
        firsts = torch.arange(0, padded(rows), self._step).clamp_(max=rows - 1)
        self._grid = weight.scales[firsts // tall].float().contiguous()
        self._span = min(self._span, columns)
        self.struct.grid, self.struct.span = self._grid.data_ptr(), self._span

    def rows(self, numbers: list[int]) -> Tensor:
        scales = self._grid[[number // self._step for number in numbers]]
        return super().rows(numbers) * scales.repeat_interleave(self._span, 1)[:, : self.struct.columns]
