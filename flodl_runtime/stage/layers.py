"""`Stage`, which a model family builds and the engine runs, and the rotary frequencies that stages share."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flodl_modules.module_utils.model.architecture import Architecture, Rope
from flodl_modules.module_utils.model.precision import Precision

from .formats.packed import Packed

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class Span(NamedTuple):
    """Consecutive positions of one request. Its cache holds all that come before them."""

    cache: Tensor
    position: int
    length: int


class StageWeights(NamedTuple):
    """The loaded tensors of a range of layers, and what they are of."""

    arch: Architecture
    layers: tuple[int, int]
    precision: Precision
    tensors: dict[str, Tensor | Packed]


class Stage(abc.ABC):
    """Some layers on one device, with the embedding and the head if they are the model's first or last."""

    kernel: str  # who multiplies, for `status`

    def __init__(self, weights: StageWeights, device: torch.device) -> None:
        self.arch, self.device = weights.arch, device
        self.depth = weights.layers[1] - weights.layers[0]
        self.cache_type = DTYPES[weights.precision.cache]

    @abc.abstractmethod
    def new_cache(self, context: int, depth: int | None = None) -> Tensor:
        """Keys and values of one request, for `depth` layers or all. A CPU commits pages as they fill."""

    @abc.abstractmethod
    def embed(self, tokens: list[int]) -> Tensor: ...

    @abc.abstractmethod
    def run(self, x: Tensor, spans: Sequence[Span], only: int | None = None) -> Tensor:
        """Pass x, the spans' positions in order, through all layers or one. The caches are for as many."""

    @abc.abstractmethod
    def logits(self, x: Tensor) -> Tensor: ...

    def forward(self, x: Tensor, cache: Tensor, position: int) -> Tensor:
        """`run` for one request."""
        return self.run(x, [Span(cache, position, len(x))])


def frequencies(rope: Rope, head_dim: int) -> torch.Tensor:
    """Radians per position for each pair of a head's channels."""
    plain: torch.Tensor = 1.0 / rope.theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    if rope.kind == "llama3":
        turns = plain * rope.trained / (2 * math.pi)
        kept = ((turns - rope.slow) / (rope.fast - rope.slow)).clamp(0, 1)
    elif rope.kind == "yarn":
        kept = 1 - _yarn_ramp(rope, head_dim)
    else:
        return plain / rope.factor
    return plain * kept + plain / rope.factor * (1 - kept)


def _yarn_ramp(rope: Rope, head_dim: int) -> torch.Tensor:
    def pair_with(turns: float) -> float:
        return head_dim / 2 * math.log(rope.trained / (2 * math.pi * turns), rope.theta)

    low, high = pair_with(rope.fast), pair_with(rope.slow)
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    return ((torch.arange(head_dim // 2, dtype=torch.float32) - low) / (high - low or 0.001)).clamp(0, 1)
