"""Panels of the kinds in blocks.h: ggml's blocks, and groups of 4-bit codes that have a scale and a zero."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeGuard

import torch
from torch import Tensor
from torch.nn import functional

from flodl_modules.module_utils.model.precision import INT4

from ..formats.blocks import Blocks
from ..formats.ggml import Ggml
from ..formats.packed import Packed, split_codes
from ..formats.quantized import Weight
from . import library
from .grid import GridPanels, has_grid
from .matrix import BLOCK, PANEL, WORDS, Kind, Panels, move, padded, panel_bytes

# The fields of each type's block, in order: the bytes of each, and how many a row has in one turn.
_FIELDS = {
    "Q4_1": ((4, 2), (16, 4)),
    "Q5_0": ((2, 2), (4, 4), (16, 4)),
    "Q5_1": ((4, 2), (4, 4), (16, 4)),
    "IQ4_NL": ((2, 2), (16, 4)),
    "Q2_K": ((16, 1), (64, 4), (4, 2)),
    "Q3_K": ((96, 4), (12, 1), (2, 2)),
    "Q4_K": ((4, 2), (12, 1), (128, 4)),
    "Q5_K": ((4, 2), (12, 1), (160, 4)),
    "Q6_K": ((192, 4), (16, 1), (2, 2)),
    "IQ4_XS": ((2, 2), (6, 1), (128, 4)),
}
# Their second field has column i's fifth bit at bit i. The kernels want it in byte i % 4, as its nibble is.
_FIFTH_BITS = ("Q5_0", "Q5_1")
_SPREAD = tuple(8 * (column % 4) + column // 4 for column in range(BLOCK))
_GATHERED = tuple(map(_SPREAD.index, range(BLOCK)))
_SPANS = (32, 64, 128, 256, 512, 1024)
_STEP_BYTES = 1 << 20


def has_kernel(weight: object) -> TypeGuard[Ggml | Blocks]:
    if isinstance(weight, Blocks):
        rows, span = weight.block
        whole = rows == 1 and span in _SPANS and weight.shape[1] % span == 0
        is_even = weight.groups is None or bool((weight.groups.bincount() == span).all())
        return has_grid(weight) or (
            whole and is_even and weight.element == INT4 and weight.scales.itemsize == 2
        )
    return isinstance(weight, Ggml) and weight.kind in _FIELDS


def panels_of(weight: Weight, bias: Tensor | None, pairs: bool, memory: Tensor) -> Panels | BlockPanels:
    """Any matrix that the kernels read, moved into `memory`."""
    if has_grid(weight):
        return GridPanels(weight, bias, pairs, memory)
    if isinstance(weight, Blocks) and weight.groups is not None:
        return SortedPanels(weight, weight.groups, bias, memory)
    if has_kernel(weight):
        return BlockPanels(weight, bias, memory)
    assert isinstance(weight, Tensor | Packed)
    return Panels(weight, bias, pairs, memory)


class BlockPanels:
    """A weight copied into panels, as `Panels` does for the other kinds."""

    def __init__(self, weight: Ggml | Blocks, bias: Tensor | None, memory: Tensor) -> None:
        rows, columns = weight.shape
        self.nbytes = memory.nbytes
        self._bias = None if bias is None else functional.pad(bias.float(), (0, padded(rows) - rows))
        struct = library.Matrix(memory.data_ptr(), None if self._bias is None else self._bias.data_ptr())
        struct.rows, struct.columns, struct.scale = rows, columns, 1
        struct.block_bytes = memory.nbytes * PANEL // padded(rows) // (columns // BLOCK)
        self.struct = struct
        self._like: Ggml | Blocks
        if isinstance(weight, Ggml):
            self._like, fields = replace(weight, blocks=torch.empty(0)), _FIELDS[weight.kind]
            struct.kind = Kind[weight.kind]
            struct.span = sum(size for size, _ in fields) * PANEL * BLOCK // struct.block_bytes
            sources, width = [weight.blocks], len(fields)
        else:
            struct.kind, struct.span, struct.scaled = Kind.GROUPS, weight.block[1], weight.zeros is not None
            struct.mantissa = 7 if weight.scales.dtype == torch.bfloat16 else 10
            self._like = replace(weight, codes=torch.empty(0), scales=weight.scales[:0].clone(), zeros=None)
            sources = [weight.scales, weight.codes, *([] if weight.zeros is None else [weight.zeros])]
            fields, width = ((2, 2), (struct.span // 2, 4), (1, 1))[: len(sources)], 1
        self._places = list(_places(memory.view(padded(rows) // PANEL, columns // struct.span, -1), fields))
        for index, source in enumerate(sources):  # each holds `width` fields
            move(source, self._places[index : index + width])
        step = max(1, _STEP_BYTES // self._places[1][0].nbytes)
        for some in self._places[1].split(step):
            self._recode(some, _SPREAD)

    def slim(self, kernels: library.Library) -> None:
        """These kinds have nothing to shrink."""

    def rows(self, numbers: list[int]) -> Tensor:
        """Some rows in f32, for an embedding that is also the head."""
        panels, lanes = [number // PANEL for number in numbers], [number % PANEL for number in numbers]
        fields = [place[panels, :, :, lanes].contiguous() for place in self._places]
        self._recode(fields[1], _GATHERED)
        like = self._like
        if isinstance(like, Ggml):
            blocks = torch.cat(
                [field.flatten().view(torch.uint8).view(*field.shape[:2], -1) for field in fields], 2
            )
            return replace(like, blocks=blocks.flatten(1)).widen()
        scales, codes, *zeros = (field.flatten(1) for field in fields)
        like = replace(like, codes=codes.view(torch.uint8), scales=scales.view(like.scales.dtype))
        return replace(like, zeros=zeros[0].view(torch.int8) if zeros else None).widen()

    def _recode(self, words: Tensor, order: tuple[int, ...]) -> None:
        """Turn the second field from its stored form into the kernels', or back."""
        if isinstance(self._like, Blocks):
            words.bitwise_xor_(0x88888888 - (1 << 32))  # the kernels read each code plus 8
        elif self._like.kind in _FIFTH_BITS:
            low, high = _bit_tables(order)
            words.copy_(low[words & 0xFFFF] | high[words >> 16 & 0xFFFF])


class SortedPanels(BlockPanels):
    """With act-order. The columns are sorted by their groups, and a product gathers its input to match."""

    def __init__(self, weight: Blocks, groups: Tensor, bias: Tensor | None, memory: Tensor) -> None:
        self._order = groups.argsort(stable=True).int()
        for some in weight.codes.split(max(1, _STEP_BYTES // weight.shape[1])):
            halves = split_codes(some, 4).index_select(1, self._order).view(len(some), -1, 2, BLOCK // 2)
            some.copy_((halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1))
        weight = replace(weight, groups=None)
        super().__init__(weight, bias, memory[: panel_bytes(weight)])
        self.struct.order = self._order.data_ptr()

    def rows(self, numbers: list[int]) -> Tensor:
        return super().rows(numbers)[:, self._order.argsort()]


def _places(memory: Tensor, fields: tuple[tuple[int, int], ...]) -> Iterator[Tensor]:
    """Each field in memory of [panel, block, byte], as [panel, block, turn, row]."""
    parts = memory.split([size * PANEL for size, _ in fields], 2)
    for part, (_, turn) in zip(parts, fields, strict=True):
        yield part.view(WORDS[turn]).unflatten(2, (-1, PANEL))


@functools.cache
def _bit_tables(order: tuple[int, ...]) -> Tensor:
    """For each value of a word's low half, then of its high half: the word with bit i moved to order[i]."""
    halves, tables = torch.arange(1 << 16, dtype=torch.int32), torch.zeros(2, 1 << 16, dtype=torch.int32)
    for bit, target in enumerate(order):
        tables[bit // 16] |= (halves >> bit % 16 & 1) << target
    return tables
