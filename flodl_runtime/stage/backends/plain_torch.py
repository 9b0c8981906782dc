"""The backend for any device that torch drives: GPUs, and a CPU that the kernels do not serve."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn import functional

from flodl_modules.module_utils.model.memory import WIDENED_ROWS
from flodl_modules.module_utils.model.precision import E4M3

from ..formats.packed import Packed
from ..layers import Stage, StageWeights

_WORTH_WIDENING = 8  # positions
_E4M3_LARGEST = 448.0


def rows_of(table: Tensor | Packed, tokens: list[int]) -> Tensor:
    if len(tokens) == 1:  # a slice takes a tenth of the time
        return _widened(table, slice(tokens[0], tokens[0] + 1))
    return _widened(table, torch.tensor(tokens, device=table.device))


def linear(x: Tensor, weight: Tensor | Packed, bias: Tensor | None = None) -> Tensor:
    # On a CPU without 16-bit arithmetic, torch's 16-bit product of many rows is slower than widening.
    direct = x.dtype == torch.float32 or not x.is_cpu or len(x) < _WORTH_WIDENING
    if direct and isinstance(weight, Tensor) and weight.dtype == x.dtype:
        return functional.linear(x, weight, bias)
    if isinstance(weight, Packed) and suits_scaled_product(weight) and _multiplies_fp8(x.device):
        result = scaled_product(x, weight)
    else:
        wide, starts = x.float(), range(0, weight.shape[0], WIDENED_ROWS)
        parts = [functional.linear(wide, _widened(weight, slice(at, at + WIDENED_ROWS))) for at in starts]
        result = torch.cat(parts, -1)
    return (result if bias is None else result.add_(bias)).to(x.dtype)


class PlainTorch:
    """Runs each product as torch's own, and has no fused layers."""

    linear = staticmethod(linear)
    rows = staticmethod(rows_of)

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device

    def fused_llama(self, weights: StageWeights) -> Stage | None:
        return None


def suits_scaled_product(weight: Packed) -> bool:
    return weight.format.element == E4M3 and weight.scales is None and weight.shape[0] % 16 == 0


def scaled_product(x: Tensor, weight: Packed) -> Tensor:
    """The card's FP8 product. Each row of x is rounded to E4M3 under a scale of its own."""
    scales = (x.abs().amax(-1, keepdim=True).float() / _E4M3_LARGEST).clamp_(min=1e-30)
    scaled = (x / scales).clamp_(-_E4M3_LARGEST, _E4M3_LARGEST)
    narrow = functional.pad(scaled, (0, weight.codes.shape[1] - x.shape[1])).to(torch.float8_e4m3fn)
    one, codes = scales.new_ones(()), weight.codes.view(torch.float8_e4m3fn)
    return torch._scaled_mm(narrow, codes.T, one, one, out_dtype=torch.float32) * (
        scales * weight.tensor_scale
    )


@functools.cache
def _multiplies_fp8(device: torch.device) -> bool:
    return (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9)
    )


def _widened(weight: Tensor | Packed, rows: slice | Tensor) -> Tensor:
    return weight.widen(rows) if isinstance(weight, Packed) else weight[rows].float()
