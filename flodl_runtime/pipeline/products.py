"""Multiplying by a weight matrix: the one place that cares how weights are held."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from flodl_modules.module_utils.model.memory import WIDENED_ROWS

_WORTH_WIDENING = 8  # positions


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dtype == torch.float32 or not weight.is_cpu or len(x) < _WORTH_WIDENING:
        return functional.linear(x, weight, bias)
    # On a CPU without 16-bit arithmetic, torch's 16-bit matrix product is five times slower than this.
    wide = x.float()
    result = torch.cat([functional.linear(wide, rows.float()) for rows in weight.split(WIDENED_ROWS)], -1)
    return (result if bias is None else result.add_(bias)).to(x.dtype)
