"""The backend for Vulkan devices, on ggml. Matrices are on the device, and hidden states pass through RAM.

A stage that fails its check stops: plain torch would need the weights in RAM, which the plan has not set
aside.
"""

from __future__ import annotations

import torch
from torch import Tensor

from flodl_modules.module_utils.model.memory import WIDENED_ROWS
from flodl_modules.module_utils.model.precision import Precision
from flodl_modules.module_utils.model.vulkan import runs_layers

from ..formats.quantized import Weight, widened
from ..layers import EXPERTS, LLAMA_OPTIONS, MULTIPLIERS, Stage, StageWeights
from ..selfcheck import agrees
from ..vulkan.ggml import Device, unfit
from ..vulkan.matrix import DeviceMatrix
from .plain_torch import PlainTorch, linear

_TRIED_ROWS = (1, 40)  # ggml has one kernel for a few rows, and one for many


def _linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    if not isinstance(weight, DeviceMatrix) or not x.numel():
        return linear(x, weight, bias)
    result = weight.multiply(x.reshape(-1, x.shape[-1]).float()).reshape(*x.shape[:-1], -1)
    return (result if bias is None else result + bias).to(x.dtype)


class VulkanBackend(PlainTorch):
    """Llama-like layers run whole on the device. Of other layers only the products do."""

    is_checked = True
    computes = LLAMA_OPTIONS | MULTIPLIERS | EXPERTS
    linear = staticmethod(_linear)

    def __init__(self) -> None:
        super().__init__("ggml-vulkan products", torch.device("cpu"))
        self._device: Device | None = None
        self._tried: set[tuple[int, int]] = set()

    def hold(self, matrix: Weight, precision: Precision) -> Weight:
        """Move a matrix to the device. The first of each type and width must give torch's products."""
        self._device = self._device or Device(exact=precision.cache == "f32")
        matrix = matrix.flatten(0, -2) if isinstance(matrix, Tensor) else matrix
        held = DeviceMatrix(self._device, matrix)
        if (held.kind, held.columns) not in self._tried:
            self._tried.add((held.kind, held.columns))
            top = held.part(range(min(held.shape[0], WIDENED_ROWS)))
            wide = widened(matrix, slice(top.shape[0]))
            width = 4 if self._device.exact and top.nbytes == wide.nbytes else 2
            for rows in _TRIED_ROWS:
                x = torch.randn(rows, top.shape[1], generator=torch.Generator().manual_seed(rows))
                if not agrees(top.multiply(x), x @ wide.T, width):
                    raise unfit(f"ggml differs from torch in a product of {rows} rows")
        return held

    def fused_llama(self, weights: StageWeights) -> Stage | None:
        from ..vulkan.llama import VulkanStage

        assert self._device
        return VulkanStage(weights, self._device) if runs_layers(weights.arch) else None
