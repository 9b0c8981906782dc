"""A matrix held at 8 bits or fewer. `codec` describes the layout, which kernels read directly."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flodl_modules.module_utils.model.precision import E4M3, INT8, Element, Precision

from .codec import E8M0_VALUES, planes, values
from .quantized import Quantized, Rows


@dataclass(frozen=True, eq=False)
class Packed(Quantized):
    format: Precision
    shape: tuple[int, int]
    codes: Tensor
    scales: Tensor | None
    tensor_scale: float = 1.0

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + (0 if self.scales is None else self.scales.nbytes)

    def part(self, rows: range) -> Packed:
        cut = slice(rows.start, rows.stop, rows.step)
        scales = None if self.scales is None else self.scales[cut]
        return replace(self, shape=(len(rows), self.shape[1]), codes=self.codes[cut], scales=scales)

    def widen(self, rows: Rows = slice(None)) -> Tensor:
        assert self.format.element
        wide = code_values(self.codes[rows], self.format.element)
        if self.scales is None:
            wide *= self.tensor_scale
        else:
            scales = self._scale_values(self.scales[rows])
            wide.view(*scales.shape, self.format.block).mul_(scales[..., None])
        return wide[:, : self.shape[1]]

    def _scale_values(self, scales: Tensor) -> Tensor:
        if self.format.scale == "f16":
            return scales.float()
        table = value_table(E4M3 if self.format.scale == "e4m3" else None, self.device)
        return look_up(table, scales) * self.tensor_scale


def code_values(codes: Tensor, element: Element) -> Tensor:
    """The unscaled f32 values of some packed rows, with their padding."""
    if element == INT8:
        return codes.view(torch.int8).float()
    return look_up(value_table(element, codes.device), split_codes(codes, element.bits))


@functools.cache
def value_table(element: Element | None, device: torch.device) -> Tensor:
    """The f32 value of each code of an element, or of E8M0 for None."""
    return torch.tensor(values(element) if element else E8M0_VALUES, device=device)


def look_up(table: Tensor, codes: Tensor) -> Tensor:
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def split_codes(codes: Tensor, bits: int) -> Tensor:
    """From planes to a byte for each code."""
    if bits == 8:
        return codes
    groups = codes.unflatten(1, (-1, 4 * bits))
    parts = []
    for width, done in planes(bits):
        plane = groups[..., 4 * done : 4 * (done + width)]
        spread = torch.cat([plane >> shift for shift in range(0, 8, width)], -1)
        parts.append(spread.bitwise_and_((1 << width) - 1).bitwise_left_shift_(done))
    return functools.reduce(torch.bitwise_or, parts).flatten(1)
