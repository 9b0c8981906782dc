"""The tuned family: Llama, Mistral, Qwen and Granite, whose layers differ only in options such as experts."""

from __future__ import annotations

import functools
import gc
from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from flodl_modules.module_utils.model.architecture import Architecture, LlamaArchitecture
from flodl_modules.module_utils.model.memory import CACHE_BLOCK, blocks_for
from flodl_modules.module_utils.model.precision import Precision
from flodl_modules.module_utils.model.tensors import (
    EMBED,
    HEAD,
    NORM,
    as_stored,
    layer_prefix,
    layer_shapes,
    stage_units,
    units,
)

from ...process import is_out_of_memory
from .. import selfcheck
from ..backends import Backend
from ..backends.plain_torch import PlainTorch
from ..backends.vulkan import VulkanBackend
from ..experts import ROUTER, mix, mlp_names, separated
from ..formats.quantized import Weight
from ..layers import Span, Stage, StageWeights, frequencies, times
from ..stored import StoredTensor
from ..vulkan.ggml import unfit
from ..weights import Progress, load_tensors


class Llama:
    def load(
        self,
        arch: Architecture,
        layers: tuple[int, int],
        found: Mapping[str, StoredTensor],
        precision: Precision,
        backend: Backend,
        progress: Progress,
    ) -> Stage:
        """Load the layers. Where a backend that `is_checked` differs from plain torch, that runs them."""
        assert isinstance(arch, LlamaArchitecture)
        wanted = self.tensor_shapes(arch, layers, found)

        def read() -> StageWeights:
            tensors = load_tensors(found, wanted, precision, backend.device, progress, hold)
            return StageWeights(arch, layers, precision, tensors)

        def hold(name: str, weight: Weight) -> Weight:
            return backend.hold(weight, precision) if len(weight.shape) > 1 else weight

        if not backend.is_checked:
            return self.build(read(), backend)
        weights = read()
        tick = functools.partial(progress, *[sum(one.nbytes for one in weights.tensors.values())] * 2)
        plain = selfcheck.results(self.build(weights, PlainTorch("torch", backend.device)), layers, tick)
        try:
            return selfcheck.checked(self.build(weights, backend), layers, plain, tick)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if isinstance(backend, VulkanBackend):  # the plan has left no RAM for torch to take over in
                raise unfit(str(error)) if isinstance(error, selfcheck.Unfit) else error from None
            why = selfcheck.explain(error, backend.name, backend.device)
        del weights  # the fused layers have consumed some
        gc.collect()
        return self.build(read(), PlainTorch(f"torch ({why})", backend.device))

    def tensor_shapes(
        self, arch: LlamaArchitecture, layers: tuple[int, int], stored: Container[str]
    ) -> dict[str, tuple[int, ...]]:
        """The tensors that these layers need, from weight files that hold those named in `stored`."""
        arch = as_stored(arch, stored)
        shapes = units(arch)
        return {name: shape for unit in stage_units(arch, *layers) for name, shape in shapes[unit].items()}

    def build(self, weights: StageWeights, backend: Backend) -> Stage:
        weights = separated(weights._replace(arch=as_stored(weights.arch, weights.tensors)))
        declined = sorted({name.partition(".")[0] for name in weights.arch.options() - backend.computes})
        if not declined:
            return backend.fused_llama(weights) or LlamaStage(weights, backend)
        stage = LlamaStage(weights, backend)
        if backend.computes:
            stage.kernel = f"torch ({backend.name} does not compute {', '.join(declined)})"
        return stage


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


class Rotation:
    """The rotary embedding of a step's positions, shared by every layer."""

    def __init__(self, rates: Tensor, amplitude: float, positions: list[int], dtype: torch.dtype) -> None:
        steps = torch.tensor(positions, dtype=torch.float32, device=rates.device)
        angles = torch.outer(steps, rates)
        cos, sin = (angles.cos() * amplitude).to(dtype), (angles.sin() * amplitude).to(dtype)
        self._cos, self._sin = torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)

    def __call__(self, heads: Tensor) -> Tensor:  # [heads, positions, head_dim]
        return heads * self._cos + heads.roll(heads.shape[-1] // 2, -1) * self._sin


class AttentionMask:
    """Which cached positions a step's tokens attend to, under one window."""

    def __init__(self, span: Span, window: int | None, group: int, like: Tensor) -> None:
        positions = range(span.position, span.position + span.length)
        self.length, self.dtype = span.length, like.dtype
        oldest = max(0, positions.start - window + 1) if window else 0
        self.places = span.places()[oldest:].to(like.device)  # in the cache, with the step's own last
        self.mask = None
        if len(positions) > 1:
            queries = torch.arange(positions.start, positions.stop, device=like.device)[:, None]
            keys = torch.arange(oldest, positions.stop, device=like.device)
            mask = like.new_zeros(group, len(positions), len(keys)).masked_fill_(keys > queries, -torch.inf)
            if window:
                mask.masked_fill_(keys <= queries - window, -torch.inf)
            self.mask = mask.flatten(0, 1)


class Layer:
    def __init__(
        self, arch: LlamaArchitecture, index: int, tensors: Mapping[str, Weight], backend: Backend
    ) -> None:
        self.window = arch.windows[index]
        self._arch, self._linear = arch, backend.linear
        self._tensors = {name: tensors[layer_prefix(index) + name] for name in layer_shapes(arch)}
        self._vectors = {name: one for name, one in self._tensors.items() if isinstance(one, Tensor)}
        self._mlps = mlp_names(arch)

    def __call__(self, x: Tensor, cache: Tensor, turn: Rotation, views: Sequence[AttentionMask]) -> Tensor:
        """x: [positions, hidden]. cache: [2, kv_heads, places, head_dim]. Each span has a view."""
        arch, normed = self._arch, self._norm("input_layernorm", x)
        query, key, value = (  # each [heads, positions, head_dim]
            self._project(f"self_attn.{name}_proj", normed).view(len(x), -1, arch.head_dim).transpose(0, 1)
            for name in "qkv"
        )
        if arch.qk_norm:
            query, key = self._norm("self_attn.q_norm", query), self._norm("self_attn.k_norm", key)
        counts = [view.length for view in views]
        parts = (heads.split(counts, 1) for heads in (turn(query), turn(key), value))
        mixed = torch.cat([self._attend(cache, *one) for one in zip(*parts, views, strict=True)])
        x = x + times(self._project("self_attn.o_proj", mixed.to(x.dtype)), arch.residual_multiplier)
        normed = self._norm("post_attention_layernorm", x)
        mlps = [functools.partial(self._mlp, name) for name in self._mlps]
        if arch.experts:
            added = mix(normed, self._linear(normed, self._tensors[ROUTER]), arch.experts, mlps)
        else:
            added = mlps[0](normed)
        return x + times(added, arch.residual_multiplier)

    def _mlp(self, name: str, x: Tensor) -> Tensor:
        gated = functional.silu(self._project(f"{name}.gate_proj", x)) * self._project(f"{name}.up_proj", x)
        return self._project(f"{name}.down_proj", gated)

    def _project(self, name: str, x: Tensor) -> Tensor:
        return self._linear(x, self._tensors[name + ".weight"], self._vectors.get(name + ".bias"))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return rms_norm(x, self._vectors[name + ".weight"], self._arch.norm_eps)

    def _attend(
        self, cache: Tensor, query: Tensor, key: Tensor, value: Tensor, view: AttentionMask
    ) -> Tensor:
        arch = self._arch
        cache.index_copy_(2, view.places[-view.length :], torch.stack((key, value)).to(cache.dtype))
        # Heads that share keys go in as further queries, so that no kernel copies the cache per head.
        query = query.reshape(1, arch.kv_heads, -1, arch.head_dim).to(view.dtype)
        seen = cache.index_select(2, view.places).to(view.dtype)
        mixed = functional.scaled_dot_product_attention(
            query, seen[:1], seen[1:], view.mask, scale=arch.attention_multiplier
        )
        return mixed.reshape(arch.heads, view.length, arch.head_dim).transpose(0, 1).flatten(1)


class LlamaStage(Stage):
    """The layers in torch, with a backend's products."""

    def __init__(self, weights: StageWeights, backend: Backend) -> None:
        super().__init__(weights, backend.device)
        arch, layers, precision, tensors = weights
        self.kernel, self._backend = backend.name, backend
        self._tensors = tensors
        self._layers = [Layer(arch, index, tensors, backend) for index in range(*layers)]
        self._rates = frequencies(arch.rope, arch.head_dim).to(self.device)
        self.state_type = torch.float32 if precision.element or precision.keeps else self.cache_type
        # A GPU's fused attention reads a 16-bit cache where it lies.
        attention = self.state_type if self.device.type == "cpu" else self.cache_type
        self._attention = torch.empty(0, dtype=attention, device=self.device)

    def new_cache(self, positions: int, depth: int | None = None) -> Tensor:
        arch = self.arch
        shape = (depth or self.depth, 2, arch.kv_heads, blocks_for(positions), CACHE_BLOCK, arch.head_dim)
        return torch.empty(shape, dtype=self.cache_type, device=self.device).movedim(3, 1)

    def embed(self, tokens: list[int]) -> Tensor:
        return times(self._backend.rows(self._tensors[EMBED], tokens), self.arch.embedding_multiplier)

    def run(self, x: Tensor, cache: Tensor, spans: Sequence[Span], only: int | None = None) -> Tensor:
        arch, x = self.arch, x.to(self.device, self.state_type)
        layers = self._layers if only is None else [self._layers[only]]
        positions = [at for span in spans for at in range(span.position, span.position + span.length)]
        turn = Rotation(self._rates, arch.rope.amplitude, positions, x.dtype)
        views = {
            window: [
                AttentionMask(span, window, arch.heads // arch.kv_heads, self._attention) for span in spans
            ]
            for window in {layer.window for layer in layers}
        }
        for layer, places in zip(layers, cache.movedim(1, 3).flatten(3, 4), strict=True):
            x = layer(x, places, turn, views[layer.window])
        return x

    def logits(self, x: Tensor) -> Tensor:
        norm, head = self._tensors[NORM], self._tensors[EMBED if self.arch.tied else HEAD]
        assert isinstance(norm, Tensor)
        normed = rms_norm(x.to(self.device, self.state_type), norm, self.arch.norm_eps)
        return times(self._backend.linear(normed, head).float(), 1 / self.arch.logits_scaling)
