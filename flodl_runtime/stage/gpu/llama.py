"""Llama-like layers as launches of the kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from flodl_modules.module_utils.model.memory import CACHE_BLOCK, GPU_CHUNK, GPU_ROWS, blocks_for
from flodl_modules.module_utils.model.tensors import EMBED, HEAD, NORM, layer_prefix

from ...protocol import Sampling
from .. import devices
from ..layers import Span, Stage, StageWeights, check_spans, frequencies, times
from .attention import attend, combine
from .batch import describe, tiles_of
from .graphs import Graphs
from .launch import Launcher
from .matrix import Matrix
from .pointwise import add_and_norm, gate, rotate_and_cache
from .sampling import sample_rows

_NO_WINDOW = 1 << 30
_SPLITS = 16  # of one row's cached positions. It is fixed, so that no row's result depends on another.
_FEW, _MANY = {"stages": 2, "warps": 4}, {"stages": 3, "warps": 8}  # for attention


class Projection(NamedTuple):
    matrix: Matrix
    bias: Tensor | None


class Layer(NamedTuple):
    qkv: Projection
    output: Projection
    gate_up: Projection
    down: Projection
    norms: dict[str, Tensor]
    window: int


class GpuStage(Stage):
    """Layers in the Triton kernels, which consume the tensors. Hidden states are in `kind`, sums in f32."""

    chunk = GPU_CHUNK
    logit_rows = GPU_ROWS

    def __init__(self, weights: StageWeights, launch: Launcher, kind: torch.dtype) -> None:
        super().__init__(weights, launch.device)
        arch, layers, _, tensors = weights
        self.kernel, self.state_type, self._launch = "triton", kind, launch
        self._layers = [self._layer(weights, index) for index in range(*layers)]
        self._tables = {
            name: Matrix([tensors.pop(name)], launch) for name in (EMBED, HEAD) if name in tensors
        }
        self._vectors = {name: one for name, one in tensors.items() if isinstance(one, Tensor)}
        self._rates = frequencies(arch.rope, arch.head_dim).to(self.device)
        self._heads: dict[str, Any] = {
            "kv_heads": arch.kv_heads,
            "group": arch.heads // arch.kv_heads,
            "size": arch.head_dim,
        }
        self._channels = max(16, next_power_of_2(arch.head_dim))
        self._is_narrow = self.cache_type.itemsize * self._channels <= 256  # else tiles must be smaller
        self._tile = max(128 if self._is_narrow else 32, next_power_of_2(self._heads["group"]))
        self._graphs = Graphs(torch.zeros(GPU_ROWS, arch.hidden, dtype=kind, device=self.device))
        self._has_graphs = self.device.type == "cuda"  # Triton's interpreter has none

    def _layer(self, weights: StageWeights, index: int) -> Layer:
        prefix, tensors = layer_prefix(index), weights.tensors

        def vector(name: str) -> Tensor:
            found = tensors.pop(name)
            assert isinstance(found, Tensor)
            return found

        def merged(module: str, *parts: str) -> Projection:
            names = [f"{prefix}{module}.{part}_proj." for part in parts]
            biases = [vector(name + "bias") for name in names if name + "bias" in tensors]
            matrix = Matrix([tensors.pop(name + "weight") for name in names], self._launch)
            return Projection(matrix, torch.cat(biases) if biases else None)

        projections = merged("self_attn", *"qkv"), merged("self_attn", "o"), merged("mlp", "gate", "up")
        down = merged("mlp", "down")
        norms = {name.split(".")[-2]: vector(name) for name in list(tensors) if name.startswith(prefix)}
        devices.empty_cache(self.device)  # the merged parts, which nothing of their size will follow
        return Layer(*projections, down, norms, min(self.arch.windows[index] or _NO_WINDOW, _NO_WINDOW))

    def new_cache(self, positions: int, depth: int | None = None) -> Tensor:
        shape = (
            depth or self.depth,
            blocks_for(positions),
            2,
            self.arch.kv_heads,
            CACHE_BLOCK,
            self.arch.head_dim,
        )
        return torch.empty(shape, dtype=self.cache_type, device=self.device)

    def prepare(self, cache: Tensor) -> None:
        if self._has_graphs:
            with torch.accelerator.device_index(self.device.index):
                self._graphs.capture_all(functools.partial(self._forward, self._layers, None), cache)

    def embed(self, tokens: list[int]) -> Tensor:
        if not 0 <= min(tokens) <= max(tokens) < self.arch.vocab:
            raise IndexError("a token is outside the vocabulary")
        with torch.accelerator.device_index(self.device.index):
            numbers = self._on_card(torch.tensor(tokens, dtype=torch.int32))
            return times(self._tables[EMBED].rows(numbers, self.state_type), self.arch.embedding_multiplier)

    def run(self, x: Tensor, cache: Tensor, spans: Sequence[Span], only: int | None = None) -> Tensor:
        layers = self._layers if only is None else [self._layers[only]]
        check_spans(x, spans, cache, len(layers))
        with torch.accelerator.device_index(self.device.index):
            if len(x) <= GPU_ROWS and only is None and self._has_graphs:
                return self._graphs.run(functools.partial(self._forward, layers, None), x, cache, spans)
            rows = self._tile // self._heads["group"]
            tiles = self._on_card(tiles_of(spans, rows)) if len(x) > GPU_ROWS else None
            states = x.to(self.device, self.state_type, copy=True, memory_format=torch.contiguous_format)
            self._forward(layers, tiles, states, cache, self._on_card(describe(spans, len(x))))
            return states

    def logits(self, x: Tensor) -> Tensor:
        with torch.accelerator.device_index(self.device.index):
            normed = self._norm(x.to(self.device, self.state_type).contiguous(), self._vectors[NORM])
            head = self._tables[EMBED if self.arch.tied else HEAD]
            parts = [part[0] if len(part) == 1 else part.sum(0) for part in map(head, normed.split(GPU_ROWS))]
            return times(torch.cat(parts) if parts[1:] else parts[0], 1 / self.arch.logits_scaling)

    def pick(self, logits: Tensor, sampling: Sequence[Sampling]) -> list[int | None]:
        return sample_rows(logits, sampling)

    def _on_card(self, numbers: Tensor) -> Tensor:
        return numbers.to(self.device, non_blocking=True)

    def _forward(
        self, layers: Sequence[Layer], tiles: Tensor | None, states: Tensor, cache: Tensor, batch: Tensor
    ) -> None:
        """Pass the hidden states through the layers, in place."""
        normed = self._norm(states, layers[0].norms["input_layernorm"])
        for layer, after, blocks in zip(layers, [*layers[1:], layers[0]], cache, strict=True):
            queries = self._rotate(layer, layer.qkv.matrix(normed), blocks, batch)
            mixed = self._attend(layer, queries, blocks, batch, tiles)
            added = layer.output.matrix(mixed)
            normed = self._norm(states, layer.norms["post_attention_layernorm"], added, layer.output.bias)
            added = layer.down.matrix(self._gate(layer.gate_up.matrix(normed), layer.gate_up.bias))
            normed = self._norm(states, after.norms["input_layernorm"], added, layer.down.bias)

    def _norm(
        self, states: Tensor, weight: Tensor, product: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        out, wide = torch.empty_like(states), next_power_of_2(self.arch.hidden)
        self._launch(
            add_and_norm,
            (len(states), 1, 1),
            *(states, _either(product, states), _either(bias, weight), weight, out),
            *(self.arch.hidden, float(self.arch.norm_eps)),
            splits=0 if product is None else len(product),
            biased=bias is not None,
            wide=wide,
            residual=self.arch.residual_multiplier,
            warps=min(16, max(1, wide // 256)),
        )
        return out

    def _gate(self, product: Tensor, bias: Tensor | None) -> Tensor:
        (splits, rows, _), width = product.shape, self.arch.intermediate
        out, wide = product.new_empty(rows, width, dtype=self.state_type), 512 if rows <= GPU_ROWS else 2048
        arguments = product, _either(bias, product), out, width
        self._launch(
            gate, (cdiv(width, wide), rows, 1), *arguments, splits=splits, biased=bias is not None, wide=wide
        )
        return out

    def _rotate(self, layer: Layer, product: Tensor, blocks: Tensor, batch: Tensor) -> Tensor:
        arch, (splits, rows, _) = self.arch, product.shape
        queries = blocks.new_empty(rows, arch.heads * arch.head_dim)
        norms = (layer.norms.get(name, self._rates) for name in ("q_norm", "k_norm"))
        self._launch(
            rotate_and_cache,
            (rows, arch.kv_heads, 1),
            *(product, _either(layer.qkv.bias, product), *norms, self._rates, batch, queries, blocks),
            *(float(arch.rope.amplitude), float(arch.norm_eps)),
            splits=splits,
            biased=layer.qkv.bias is not None,
            normed=arch.qk_norm,
            tall=next_power_of_2(self._heads["group"] + 2),
            wide=self._channels // 2,
            **self._heads,
        )
        return queries

    def _attend(
        self, layer: Layer, queries: Tensor, blocks: Tensor, batch: Tensor, tiles: Tensor | None
    ) -> Tensor:
        arch, rows = self.arch, len(queries)
        out = torch.empty_like(queries, dtype=self.state_type)
        launch: Callable[..., None] = functools.partial(
            self._launch,
            attend,
            wide=self._channels,
            deep=64 if self._is_narrow else 32,
            scale=arch.attention_scale,
            **self._heads,
        )
        if tiles is not None:
            arguments = queries, blocks, batch, tiles, out, out, layer.window
            launch((arch.kv_heads, len(tiles), 1), *arguments, splits=0, tall=self._tile, **_MANY)
            return out
        splits, tall = _SPLITS, max(16, next_power_of_2(self._heads["group"]))
        masses = queries.new_empty(rows, arch.heads, splits, dtype=torch.float32)
        parts = masses.new_empty(*masses.shape, arch.head_dim)
        arguments = queries, blocks, batch, batch, parts, masses, layer.window
        launch((arch.kv_heads, rows, splits), *arguments, splits=splits, tall=tall, **_FEW)
        sizes = {"splits": splits, "size": arch.head_dim, "wide": self._channels}
        self._launch(combine, (rows * arch.heads, 1, 1), parts, masses, out, warps=1, **sizes)
        return out


def _either(tensor: Tensor | None, unused: Tensor) -> Tensor:
    """A kernel needs a pointer even where a constant tells it not to look."""
    return unused if tensor is None else tensor
