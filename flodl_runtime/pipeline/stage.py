"""What torch's layers and the native ones have in common."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.precision import Precision

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class Span(NamedTuple):
    """Consecutive positions of one request. Its cache holds all that come before them."""

    cache: Tensor
    position: int
    length: int


class Stage(abc.ABC):
    """Some layers on one device, with the embedding and the head if they are the model's first or last."""

    kernel: str  # who multiplies, for `status`

    def __init__(
        self, arch: Architecture, layers: tuple[int, int], precision: Precision, device: torch.device
    ) -> None:
        self.arch, self.device = arch, device
        self.depth = layers[1] - layers[0]
        self.cache_type = DTYPES[precision.cache]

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
