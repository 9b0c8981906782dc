"""Backends: how a stage's products run on a device. To add one, write its module and list it in `_TUNED`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from flodl_modules.module_utils.model.precision import Precision
from flodl_modules.module_utils.system.gpus.gpu import VULKAN

from .. import devices
from ..formats.quantized import Weight
from ..layers import Stage, StageWeights
from . import cpu_kernels, gpu_kernels
from .plain_torch import PlainTorch
from .vulkan import VulkanBackend


class Backend(Protocol):
    name: str  # what `status` shows as the stage's kernel
    device: torch.device  # where it wants weights loaded, and where hidden states are
    is_checked: bool  # whether its fused layers must first agree with plain torch, at each start
    computes: frozenset[str]  # the options, as `LlamaArchitecture.options` names them, of its fused layers

    def hold(self, matrix: Weight, precision: Precision) -> Weight:
        """What to keep of a matrix that was just loaded, and that only `linear` and `rows` will read."""

    def hold_alone(self, matrix: Weight, precision: Precision) -> Weight:
        """The same for a matrix that no fused layers will take over. It may consume the given one."""

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        """x times the transposed weight, in x's type."""

    def rows(self, table: Weight, tokens: list[int]) -> Tensor:
        """These rows of an embedding, in f32."""

    def fused_llama(self, weights: StageWeights) -> Stage | None:
        """Whole Llama-like layers in the backend's own code, which take the tensors over.

        None where it has no such code, or cannot read one of the matrices. Its `name` then says why.
        It is asked only for a model whose options are all among `computes`.
        """


# By torch's type of device. Each returns its backend, or the reason why plain torch must do the work.
_TUNED: dict[str, Callable[[torch.device], Backend | str]] = {
    "cpu": cpu_kernels.load,
    "cuda": gpu_kernels.load,
}


def choose_backend(device: str) -> Backend:
    """The fastest backend that can run on a device, such as "cpu", "cuda" or "cuda:1"."""
    target = devices.choose_device(device)
    if device == VULKAN:  # which torch does not know
        return VulkanBackend()
    tuned = _TUNED[target.type](target) if target.type in _TUNED else device.partition(":")[0]
    return PlainTorch(f"torch ({tuned})", target) if isinstance(tuned, str) else tuned
