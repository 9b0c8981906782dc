"""The backend for any device that torch drives, where no kernels of ours serve it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from flodl_modules.module_utils.model.memory import WIDENED_ROWS
from flodl_modules.module_utils.model.precision import Precision

from ..formats.quantized import Weight, widened
from ..layers import Stage, StageWeights

_WORTH_WIDENING = 8  # positions


def rows_of(table: Weight, tokens: list[int]) -> Tensor:
    if len(tokens) == 1:  # a slice takes a tenth of the time
        return widened(table, slice(tokens[0], tokens[0] + 1))
    return widened(table, torch.tensor(tokens, device=table.device))


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    # On a CPU without 16-bit arithmetic, torch's 16-bit product of many rows is slower than widening.
    direct = x.dtype == torch.float32 or not x.is_cpu or len(x) < _WORTH_WIDENING
    if direct and isinstance(weight, Tensor) and weight.dtype == x.dtype:
        return functional.linear(x, weight, bias)
    wide, starts = x.float(), range(0, weight.shape[0], WIDENED_ROWS)
    parts = [functional.linear(wide, widened(weight, slice(at, at + WIDENED_ROWS))) for at in starts]
    result = torch.cat(parts, -1)
    return (result if bias is None else result.add_(bias)).to(x.dtype)


class PlainTorch:
    """Runs each product as torch's own, and has no fused layers."""

    is_checked = False
    computes: frozenset[str] = frozenset()
    linear = staticmethod(linear)
    rows = staticmethod(rows_of)

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device

    def hold(self, matrix: Weight, precision: Precision) -> Weight:
        return matrix

    def hold_alone(self, matrix: Weight, precision: Precision) -> Weight:
        return self.hold(matrix, precision)

    def fused_llama(self, weights: StageWeights) -> Stage | None:
        return None

    def declines(
        self, weights: StageWeights, *readable: type, also: Callable[[Weight], bool] = lambda weight: False
    ) -> bool:
        """Whether a matrix is of another type than those that the kernels read. Torch then does the work."""
        for name, weight in weights.tensors.items():
            if not isinstance(weight, readable) and not also(weight):
                self.name = f"torch ({self.name} does not read the format of {name})"
                return True
        return False
