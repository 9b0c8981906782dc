"""The general block format, which holds FP8, AWQ, GPTQ and compressed-tensors matrices without loss."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flodl_modules.module_utils.model.precision import Element

from .packed import code_values
from .quantized import Quantized, Rows, row_numbers


@dataclass(frozen=True, eq=False)
class Blocks(Quantized):
    """A weight is `(value(code) - its block's zero) * its block's scale`.

    `codes` lie as `codec` describes, and whole numbers are in two's complement. The last block of a row or
    a column may be short.
    """

    element: Element
    shape: tuple[int, int]
    block: tuple[int, int]  # the rows and the columns that share a scale
    codes: Tensor
    scales: Tensor  # [blocks down, blocks across], in f16, bf16 or f32
    zeros: Tensor | None = None  # int8, of the same shape
    groups: Tensor | None = None  # int32: each column's block, where those are out of order (act-order)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(
            one.nbytes for one in (self.codes, self.scales, self.zeros, self.groups) if one is not None
        )

    def part(self, rows: range) -> Quantized:
        tall = self.block[0]
        if rows.step != 1 or rows.start % tall:
            return super().part(rows)
        down = slice(rows.start // tall, -(-rows.stop // tall))
        zeros = None if self.zeros is None else self.zeros[down]
        codes, shape = self.codes[rows.start : rows.stop], (len(rows), self.shape[1])
        return replace(self, shape=shape, codes=codes, scales=self.scales[down], zeros=zeros)

    def widen(self, rows: Rows = slice(None)) -> Tensor:
        wide = code_values(self.codes[rows], self.element)[:, : self.shape[1]]
        down = rows if self.block[0] == 1 else row_numbers(rows, self.shape[0], self.device) // self.block[0]
        for grid, apply in ((self.zeros, Tensor.sub_), (self.scales, Tensor.mul_)):
            if grid is None:
                continue
            numbers = grid[down].float()
            if self.groups is not None:
                apply(wide, numbers.index_select(1, self.groups))
            else:
                whole = self.shape[1] // self.block[1]
                edge = whole * self.block[1]
                apply(wide[:, :edge].view(len(wide), whole, self.block[1]), numbers[:, :whole, None])
                if edge < self.shape[1]:
                    apply(wide[:, edge:], numbers[:, whole:])
        return wide
