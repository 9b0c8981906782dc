"""The backend for CPUs: Llama-like layers in one call of the C code in `kernels/`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from flodl_modules.module_utils.model.memory import CACHE_BLOCK, blocks_for
from flodl_modules.module_utils.model.precision import Precision
from flodl_modules.module_utils.model.tensors import EMBED, HEAD, NORM, layer_prefix

from ..experts import ROUTER, mlp_names
from ..formats.packed import Packed
from ..formats.quantized import Weight
from ..kernels.blocks import BlockPanels, has_kernel, panels_of
from ..kernels.library import Job, Layer, Library, Matrix, Shape, choose_library
from ..kernels.library import Span as NativeSpan
from ..kernels.lone import InPanels
from ..kernels.matrix import PLAIN, Panels, arena, padded, panel_bytes, release
from ..kernels.workers import Workers
from ..layers import (
    EXPERTS,
    LLAMA_OPTIONS,
    MULTIPLIERS,
    Span,
    Stage,
    StageWeights,
    check_spans,
    frequencies,
    times,
)
from .plain_torch import PlainTorch, linear, rows_of

_NORMS = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")


def load(device: torch.device) -> CpuKernels | str:
    """The backend, or the reason why this host cannot run it."""
    library = choose_library()
    return library if isinstance(library, str) else CpuKernels(library)


def _takes_pairs(library: Library, precision: Precision) -> bool:
    """Whether the CPU multiplies bf16, and the inputs may be rounded to it."""
    return library.name == "avx512-bf16" and precision.cache != "f32"


class CpuKernels(PlainTorch):
    """A lone product is the C code's for a matrix that `hold_alone` has taken, and else torch's."""

    computes = LLAMA_OPTIONS | MULTIPLIERS | EXPERTS

    def __init__(self, library: Library) -> None:
        super().__init__(library.name, torch.device("cpu"))
        self._library, self._workers = library, Workers(library)

    def hold_alone(self, matrix: Weight, precision: Precision) -> Weight:
        is_narrow = matrix.itemsize == 2 if isinstance(matrix, Tensor) else isinstance(matrix, Packed)
        if not (is_narrow or has_kernel(matrix)):
            return matrix
        return InPanels(matrix, self._library, _takes_pairs(self._library, precision))

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        if not isinstance(weight, InPanels):
            return linear(x, weight, bias)
        result = weight.times(x, self._workers)
        return (result if bias is None else result.add_(bias)).to(x.dtype)

    def fused_llama(self, weights: StageWeights) -> Stage | None:
        declined = self.declines(weights, Tensor, Packed, also=has_kernel)
        return None if declined else NativeStage(weights, self._library)


class NativeStage(Stage):
    """Layers in the C kernels, which consume the tensors. It has torch's thread count, and one caller."""

    def __init__(self, weights: StageWeights, library: Library) -> None:
        super().__init__(weights, torch.device("cpu"))
        arch, layers, precision, tensors = weights
        self.kernel, self._code = library.name, library.code
        self._workers = Workers(library)
        self._vectors = {
            name: one.float() for name, one in tensors.items() if isinstance(one, Tensor) and one.dim() == 1
        }
        names = [name for index in range(*layers) for part in self._matrices(index) for name in part]
        self._head = EMBED if arch.tied else HEAD
        names += [self._head] * (layers[1] == arch.layers)
        pairs = _takes_pairs(library, precision)
        self._panels: dict[str, Panels | BlockPanels] = {}
        free = arena(sum(panel_bytes(tensors[name]) for name in names))
        for name in names:
            memory, bias = free[: panel_bytes(tensors[name])], self._vectors.get(name[:-6] + "bias")
            self._panels[name] = panels_of(tensors.pop(name), bias, pairs, memory)
            self._panels[name].slim(library)
            free = free[self._panels[name].nbytes :]
        release(free)
        self._table = tensors.get(EMBED)
        self._layers = (Layer * self.depth)(*map(self._layer, range(*layers)))
        self._rates = frequencies(arch.rope, arch.head_dim)
        shape = Shape(arch.hidden, arch.intermediate, arch.heads, arch.kv_heads, arch.head_dim)
        shape.cache_kind, shape.eps = PLAIN[self.cache_type], arch.norm_eps
        shape.amplitude, shape.rates = arch.rope.amplitude, self._rates.data_ptr()
        shape.attention, shape.residual = arch.attention_scale, arch.residual_multiplier
        if experts := arch.experts:
            shape.experts, shape.per_token = experts.count, experts.per_token
            shape.normalized = experts.normalized
        self._shape = ctypes.pointer(shape)

    def _matrices(self, index: int) -> tuple[list[str], list[str]]:
        """The names of those in a Layer, and in its MLPs. Memory has them in this order, as they are used."""
        prefix, arch = layer_prefix(index), self.arch
        own = [f"{prefix}self_attn.{name}_proj.weight" for name in "qkvo"]
        parts = ("gate", "up", "down")
        mlps = [f"{prefix}{mlp}.{part}_proj.weight" for mlp in mlp_names(arch) for part in parts]
        return own + [prefix + ROUTER] * bool(arch.experts), mlps

    def _layer(self, index: int) -> Layer:
        prefix = layer_prefix(index)
        own, mlps = ([self._panels[name].struct for name in names] for names in self._matrices(index))
        own += [] if self.arch.experts else [Matrix()]  # no router
        norms = [self._vectors.get(f"{prefix}{name}.weight") for name in _NORMS]
        addresses = [None if norm is None else norm.data_ptr() for norm in norms]
        window = min(self.arch.windows[index] or 0, 1 << 30)
        return Layer(*own, (Matrix * len(mlps))(*mlps), *addresses, window)

    def new_cache(self, positions: int, depth: int | None = None) -> Tensor:
        arch = self.arch
        shape = (depth or self.depth, blocks_for(positions), arch.kv_heads, 2, CACHE_BLOCK * arch.head_dim)
        return torch.empty(shape, dtype=self.cache_type)

    def embed(self, tokens: list[int]) -> Tensor:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.arch.vocab:
            raise IndexError("a token is outside the vocabulary")
        rows = self._panels[EMBED].rows(tokens) if self._table is None else rows_of(self._table, tokens)
        return times(rows, self.arch.embedding_multiplier)

    def run(self, x: Tensor, cache: Tensor, spans: Sequence[Span], only: int | None = None) -> Tensor:
        depth = self.depth if only is None else 1
        check_spans(x, spans, cache, depth)
        natives = [NativeSpan(table.ctypes.data, at, length) for table, at, length in spans]
        array = (NativeSpan * len(spans))(*natives)
        job = Job(spans=array, span_count=len(spans), layer_count=depth)
        job.cache, job.cache_blocks = cache.data_ptr(), cache.shape[1]
        job.layers = ctypes.pointer(self._layers[only or 0])
        return self._do(self._code.forward, job, x, self.arch.hidden)

    def logits(self, x: Tensor) -> Tensor:
        job = Job(head=ctypes.pointer(self._panels[self._head].struct))
        job.norm = self._vectors[NORM].data_ptr()
        logits = self._do(self._code.head, job, x, padded(self.arch.vocab))[:, : self.arch.vocab]
        return times(logits, 1 / self.arch.logits_scaling)

    def _do(self, entry: Callable[[Job, int], None], job: Job, x: Tensor, width: int) -> Tensor:
        job.shape = self._shape
        return self._workers.do(entry, job, x, self.arch.hidden, width)
