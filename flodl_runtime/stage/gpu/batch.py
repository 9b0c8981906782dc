"""A step's rows as the kernels read them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..layers import Span


def describe(spans: Sequence[Span], rows: int) -> Tensor:
    """For each row, its position and where in the result its block table starts. Then the tables.

    The rows beyond the spans' have position -1, and touch no block.
    """
    pairs: list[int] = []
    table = 2 * rows
    for blocks, position, length in spans:
        for at in range(position, position + length):
            pairs += (at, table)
        table += len(blocks)
    pairs += (-1, 0) * (rows - len(pairs) // 2)
    return torch.from_numpy(np.concatenate([np.array(pairs, np.int32), *(span.blocks for span in spans)]))


def tiles_of(spans: Sequence[Span], most: int) -> Tensor:
    """Runs of rows within one span, as their first row and their number. Those that see most come first."""
    tops = itertools.accumulate((span.length for span in spans), initial=0)
    tiles = [
        (span.position + at, top + at, min(most, span.length - at))
        for span, top in zip(spans, tops, strict=False)
        for at in range(0, span.length, most)
    ]
    return torch.tensor([tile[1:] for tile in sorted(tiles, reverse=True)], dtype=torch.int32)
