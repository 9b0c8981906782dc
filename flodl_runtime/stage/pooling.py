"""The end of a step on an embedding model's last stage: one vector for each input.

sentence-transformers would load a whole model in one process, and bring scikit-learn and SciPy to every host.
Tests hold us to its vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from flodl_modules.module_utils.model.description import Description

from ..protocol import Step


def _weighted_mean(states: Tensor, first: int) -> Tensor:
    weights = torch.arange(first + 1, first + 1 + len(states), device=states.device, dtype=states.dtype)
    return weights @ states / weights.sum()


# Each takes the states that count, and the position of the first.
_POOLINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, first: states[0],
    "max": lambda states, first: states.amax(0),
    "mean": lambda states, first: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, first: states.sum(0) / math.sqrt(len(states)),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, first: states[-1],
}


def pooled(arch: Description, step: Step, x: Tensor) -> bytes:
    """The runs' vectors in order, as little-endian f32. x is the last layer's output."""
    assert arch.embedding
    inputs = x[:, : arch.width].split([run.count for run in step.runs])
    vectors = [
        _POOLINGS[mode](states[first:], first)
        for states, first in zip(inputs, step.unpooled or [0] * len(inputs), strict=True)
        for mode in arch.embedding.poolings
    ]
    return torch.cat(vectors).numpy(force=True).astype("<f4").tobytes()
