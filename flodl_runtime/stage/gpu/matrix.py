"""One or more weight matrices as one on a GPU, and the choice of kernel for a product with it.

Packed weights keep their bits and their values, in another order. Each 16 words of a row hold 32 halves, and
half c has column c of four groups of 32 columns (two at 8 bits), the first in its lowest bits. Whole numbers
are held with half their range added. Scales are [block, row], each multiplied by a power of two that
`products` needs, and `factors` has for each row what undoes that, times the tensor's scale.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from flodl_modules.module_utils.model.memory import GPU_ROWS
from flodl_modules.module_utils.model.precision import GROUP

from ..formats.packed import Packed, split_codes
from ..formats.quantized import Weight
from ..selfcheck import Unfit
from .launch import Launcher
from .products import multiply, widen

_WORTH_WIDENING = 256  # rows
_UNIT = 128  # columns, to whose multiple a packed row is padded
_REORDERED = 1 << 24  # weights at once
_MOST_SPLITS = 16


class Tuning(NamedTuple):
    """How a product is dealt out to programs."""

    wide: int  # a program's rows of the matrix
    deep: int  # its columns in one turn
    warps: int
    stages: int  # turns whose loads are under way at once
    ahead: int  # cache lines of each row that are asked for while the kernel before still runs
    load: int  # programs for each of the card's processors


# By a weight's bits. Unpacking is arithmetic, which more programs keep busy.
_TUNINGS = {
    32: Tuning(64, 32, 4, 3, 4, 4),
    16: Tuning(64, 128, 4, 3, 4, 3),
    8: Tuning(64, 128, 4, 3, 4, 5),
    4: Tuning(64, 128, 4, 3, 4, 7),
}


class Matrix:
    """Several weight matrices as one, with their rows one after another.

    Up to GPU_ROWS rows of x, a product is bound by memory, and no row's result depends on another.
    """

    def __init__(self, parts: Sequence[Weight], launch: Launcher) -> None:
        self.width, self.columns = sum(part.shape[0] for part in parts), parts[0].shape[1]
        self._launch = launch
        self._format: dict[str, Any]
        if len({part.format.storage if isinstance(part, Packed) else None for part in parts}) > 1:
            raise Unfit("the kernels merge projections, and this checkpoint stores them in different formats")
        if packed := [part for part in parts if isinstance(part, Packed)]:
            held = packed[0].format
            assert held.element
            self._format = {"bits": held.element.bits, "exponent": held.element.exponent, "scale": held.scale}
            self._held = _merged(packed)
            self._all = torch.arange(self.width, dtype=torch.int32, device=launch.device)
        else:
            plain = [part for part in parts if isinstance(part, Tensor)]
            self._format = {"bits": 0, "exponent": 0, "scale": None}
            self._held = (torch.cat(plain) if plain[1:] else plain[0],) * 3
        self._sizes = self.width, self.columns, self._held[0].shape[1]

    def __call__(self, x: Tensor) -> Tensor:
        """x times the transposed matrix, as [splits, rows, width]. The splits are still to be added up."""
        rows, bits, weights = len(x), self._format["bits"], self._held[0]
        if rows > GPU_ROWS and not bits:
            return functional.linear(x, weights.to(x.dtype))[None]
        if rows > _WORTH_WIDENING:
            return functional.linear(x, self.rows(self._all, x.dtype))[None]
        tuning = _TUNINGS[bits or 8 * x.itemsize]._asdict() | {"in_f32": self._launch.is_amd}
        tall, tiles = min(max(16, next_power_of_2(rows)), GPU_ROWS), cdiv(self.width, tuning["wide"])
        splits = tuning.pop("load") * self._launch.processors // (tiles * cdiv(rows, tall))
        splits = max(1, min(splits, _MOST_SPLITS, self.columns // (2 * _UNIT)))
        out = torch.empty(splits, rows, self.width, dtype=torch.float32, device=x.device)
        arguments = x, *self._held, out, rows, *self._sizes
        self._launch(
            multiply, (tiles, splits, cdiv(rows, tall)), *arguments, tall=tall, **tuning, **self._format
        )
        return out

    def rows(self, wanted: Tensor, kind: torch.dtype) -> Tensor:
        """The values of some rows."""
        if not self._format["bits"]:
            return self._held[0].index_select(0, wanted).to(kind)
        out = torch.empty(len(wanted), self.columns, dtype=kind, device=wanted.device)
        arguments, wide = (wanted, *self._held, out, len(wanted), *self._sizes), 64
        grid = self._sizes[2] // 16, cdiv(len(wanted), wide), 1
        self._launch(widen, grid, *arguments, wide=wide, **self._format)
        return out


def _merged(parts: Sequence[Packed]) -> tuple[Tensor, Tensor, Tensor]:
    """The words, scales and factors of all parts, reordered a few rows at a time to bound the peak."""
    width, step, top = sum(part.shape[0] for part in parts), max(1, _REORDERED // parts[0].shape[1]), 0
    like = _reordered(parts[0], slice(1))
    words, factors = like[0].new_empty(width, like[0].shape[1]), like[2].new_empty(width)
    scales = like[1].new_empty(like[1].shape[1], width)
    for part in parts:
        for at in range(0, part.shape[0], step):
            pieces = _reordered(part, slice(at, at + step))
            for whole, piece in zip((words, scales.T, factors), pieces, strict=True):
                whole[top : top + len(piece)] = piece
            top += len(pieces[0])
    return words.view(torch.uint32), scales, factors


def _two_to(exponents: Tensor) -> Tensor:
    """2 to these powers. torch's own exp2 is compiled at run time, which can fail."""
    return (exponents + 127 << 23).view(torch.float32)


def _reordered(weight: Packed, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
    """The words, scales and factors of some rows."""
    held, element = weight.format, weight.format.element
    assert element
    codes = split_codes(weight.codes[rows], element.bits)
    padding = -codes.shape[1] % _UNIT
    codes = functional.pad(codes, (0, padding)) ^ (0 if element.exponent else 1 << element.bits - 1)
    if element.bits == 4:
        pairs = codes.unflatten(1, (-1, 2, GROUP))
        codes = (pairs[:, :, 0] | pairs[:, :, 1] << 4).flatten(1)
    words = codes.unflatten(1, (-1, 2, GROUP)).transpose(2, 3).flatten(1).view(torch.int32)
    factors = torch.full((len(codes),), weight.tensor_scale, dtype=torch.float32, device=codes.device)
    if weight.scales is None:
        return words, codes.new_zeros(len(codes), 1), factors
    scales = functional.pad(weight.scales[rows], (0, padding // held.block))
    if held.scale == "e8m0":
        largest = scales.amax(1, keepdim=True).int()
        scales = (scales - largest + 255 - (1 << element.exponent - 1)).clamp_(min=0).to(torch.uint8)
        factors *= _two_to(largest[:, 0] - 127)
    elif held.scale == "e4m3":
        factors *= 2.0**9
    else:
        power = (scales.float().abs().amax(1, keepdim=True).view(torch.int32) >> 23) - 126
        scales = (scales.float() * _two_to(-power) * 2.0**126).bfloat16()
        factors *= _two_to(power[:, 0] + 7)
        if element.bits == 4:
            scales[:, 1::2] /= 16  # these groups' codes are left where they lie, in a byte's high half
    return words, scales, factors
