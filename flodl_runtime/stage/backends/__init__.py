"""Backends: how a stage's products run on a device. To add one, write its module and list it in `_TUNED`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from .. import devices
from ..formats.packed import Packed
from ..layers import Stage, StageWeights
from . import cpu_kernels
from .plain_torch import PlainTorch


class Backend(Protocol):
    name: str  # what `status` shows as the stage's kernel
    device: torch.device  # where it wants weights loaded, and where hidden states are

    def linear(self, x: Tensor, weight: Tensor | Packed, bias: Tensor | None = None) -> Tensor:
        """x times the transposed weight, in x's type."""

    def rows(self, table: Tensor | Packed, tokens: list[int]) -> Tensor:
        """These rows of an embedding, in f32."""

    def fused_llama(self, weights: StageWeights) -> Stage | None:
        """Whole Llama-like layers in the backend's own code, if it has such. They take the tensors over."""


# By the cluster file's device. Each returns its backend, or the reason why plain torch must do the work.
_TUNED: dict[str, Callable[[], Backend | str]] = {"cpu": cpu_kernels.load}


def choose_backend(device: str) -> Backend:
    """The fastest backend that can run on a device, such as "cpu", "cuda" or "cuda:1"."""
    target, kind = devices.choose_device(device), device.partition(":")[0]
    tuned = _TUNED[kind]() if kind in _TUNED else kind
    return PlainTorch(f"torch ({tuned})", target) if isinstance(tuned, str) else tuned
