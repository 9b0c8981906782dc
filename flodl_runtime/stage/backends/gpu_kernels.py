"""The backend for CUDA and ROCm: Llama-like layers in the Triton kernels of `gpu/`."""

from __future__ import annotations

import os

import torch

from flodl_modules.module_utils.model.precision import Precision

from ..formats.packed import Packed
from ..formats.quantized import Weight
from ..kernels.library import SWITCH
from ..layers import DTYPES, LLAMA_OPTIONS, MULTIPLIERS, Stage, StageWeights
from ..selfcheck import FAULT, Unfit
from .plain_torch import PlainTorch


def load(device: torch.device) -> GpuKernels | str:
    """The backend, or the reason why this card cannot run it."""
    # For torch's own layers: cuDNN builds a plan for each new length of the context, so for every token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if os.environ.get(SWITCH) == "torch":
        return f"{SWITCH}=torch"
    if not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs compute capability 8.0"
    return os.environ.get(FAULT) or GpuKernels("triton", device)


class GpuKernels(PlainTorch):
    """Runs whole Llama-like layers in the kernels. The products of any other layers are torch's."""

    is_checked = True
    computes = LLAMA_OPTIONS | MULTIPLIERS

    def hold_alone(self, matrix: Weight, precision: Precision) -> Weight:
        self.name = "torch (triton computes only whole layers)"
        return matrix

    def fused_llama(self, weights: StageWeights) -> Stage | None:
        if self.declines(weights, torch.Tensor, Packed):
            return None
        kind = state_type(weights)
        from ..gpu.launch import Launcher
        from ..gpu.llama import GpuStage

        with torch.cuda.device(self.device):
            return GpuStage(weights, Launcher(self.device), kind)


def state_type(weights: StageWeights) -> torch.dtype:
    """The hidden states' type. With packed weights it is bf16, which has the range of training."""
    precision = weights.precision
    elements = [one.format.element for one in weights.tensors.values() if isinstance(one, Packed)]
    if not elements and not precision.keeps:
        return DTYPES[precision.cache]
    for element in filter(None, elements):
        if element.bits not in (4, 8):
            raise Unfit(f"the kernels read weights of 4 or 8 bits, not {element.bits}")
    if precision.cache == "f32":
        raise Unfit("the kernels multiply quantised weights in bf16, not f32")
    return torch.bfloat16
