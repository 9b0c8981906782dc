"""Model families: what a stage computes. To add one, write its module and list it in `FAMILIES`."""

from __future__ import annotations

from collections.abc import Container
from typing import Protocol

from flodl_modules.module_utils.model.architecture import CLASSES, Architecture
from flodl_modules.module_utils.model.precision import Precision

from ..backends import Backend
from ..layers import Stage, StageWeights
from .llama import Llama


class ModelFamily(Protocol):
    def tensor_shapes(
        self, arch: Architecture, layers: tuple[int, int], stored: Container[str]
    ) -> dict[str, tuple[int, ...]]:
        """The tensors that these layers need, from weight files that hold those named in `stored`."""

    def weight_bytes(self, arch: Architecture, layers: tuple[int, int], precision: Precision) -> int:
        """What those tensors take at most, known before any file is read."""

    def build(self, weights: StageWeights, backend: Backend) -> Stage:
        """The forward pass and the cache of these layers, from their loaded tensors."""


FAMILIES: dict[str, ModelFamily] = dict.fromkeys(CLASSES, Llama())  # by `Architecture.family`
