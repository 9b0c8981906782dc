"""Llama-like layers as one ggml graph, with the KV cache on the Vulkan device."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from flodl_modules.module_utils.model.memory import CACHE_BLOCK, blocks_for
from flodl_modules.module_utils.model.tensors import EMBED, HEAD, NORM, layer_prefix
from flodl_modules.module_utils.model.vulkan import GATHERED, SEEN_STEP

from ..experts import ROUTER, mlp_names
from ..families.llama import rms_norm
from ..layers import Span, Stage, StageWeights, check_spans, frequencies, times
from . import ggml
from .cache import DeviceCache
from .ggml import Device, Graph, Memory, Node, Scratch
from .matrix import DeviceMatrix, Stack

_HALVES = 2  # ggml's mode of rotation in which a head's two halves form the pairs
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class _Group(NamedTuple):
    """Adjacent spans of one shape, which attend in one call."""

    places: Tensor  # in the cache, of all that each span sees
    mask: Tensor  # [spans, 1, length, seen]


def _groups(spans: Sequence[Span], window: int | None) -> Iterator[_Group]:
    """What a span sees is padded to whole steps, so that one graph serves many tokens in a row."""

    def oldest(span: Span) -> int:
        return max(0, span.position - window + 1) if window else 0

    def shape(span: Span) -> tuple[int, int]:
        return span.length, -(-(span.position + span.length - oldest(span)) // SEEN_STEP) * SEEN_STEP

    for (length, seen), alike in itertools.groupby(spans, shape):
        while some := list(itertools.islice(alike, max(1, GATHERED // seen))):
            places = torch.empty(len(some), seen, dtype=torch.int32)
            mask = torch.zeros(len(some), 1, length, seen, dtype=torch.float16)
            for index, span in enumerate(some):
                keys = torch.arange(seen) + oldest(span)
                queries = torch.arange(length)[:, None] + span.position
                # The padding repeats a place that was written: unwritten memory may hold NaN.
                places[index] = span.places()[keys.clamp(max=span.position + length - 1)]
                hidden = (keys > queries) | (keys <= queries - window) if window else keys > queries
                mask[index, 0].masked_fill_(hidden, -torch.inf)
            yield _Group(places.flatten(), mask)


class VulkanStage(Stage):
    """Layers on a Vulkan device, which consume the tensors. Only one thread may call it."""

    kernel = "ggml-vulkan"

    def __init__(self, weights: StageWeights, device: Device) -> None:
        super().__init__(weights, torch.device("cpu"))
        arch, layers, _, tensors = weights
        self.on_gpu = True
        self._device, self._scratch, self._first = device, Scratch(device), layers[0]
        self._stacks = {
            prefix + name: Stack(
                device,
                [cast(DeviceMatrix, tensors.pop(f"{prefix}{mlp}.{name}.weight")) for mlp in mlp_names(arch)],
            )
            for prefix in map(layer_prefix, range(*layers) if arch.experts else ())
            for name in _PROJECTIONS
        }
        self._matrices = {name: one for name, one in tensors.items() if isinstance(one, DeviceMatrix)}
        vectors = {name: one.float() for name, one in tensors.items() if isinstance(one, Tensor)}
        self._norm = vectors.pop(NORM, None)
        vectors["periods"] = 1 / frequencies(arch.rope, arch.head_dim)  # positions for each radian
        self._memory = Memory(device, ggml.TYPES[torch.float32], [one.shape for one in vectors.values()])
        self._vectors = dict(zip(vectors, self._memory.nodes, strict=True))
        for name, one in vectors.items():
            ggml.write(self._vectors[name], one)
        self._last: tuple[object, Graph] | None = None

    def new_cache(self, positions: int, depth: int | None = None) -> Any:
        width = 2 * self.arch.kv_heads * self.arch.head_dim
        shape = (depth or self.depth, blocks_for(positions), CACHE_BLOCK, width)
        return DeviceCache(self._device, shape, self.cache_type)

    def embed(self, tokens: list[int]) -> Tensor:
        return times(self._matrices[EMBED].widen(tokens), self.arch.embedding_multiplier)

    def logits(self, x: Tensor) -> Tensor:
        assert self._norm is not None
        normed = rms_norm(x.float(), self._norm, self.arch.norm_eps)
        head = self._matrices[EMBED if self.arch.tied else HEAD]
        return times(head.multiply(normed), 1 / self.arch.logits_scaling)

    def run(self, x: Tensor, cache: Any, spans: Sequence[Span], only: int | None = None) -> Tensor:
        layers = range(self._first, self._first + self.depth) if only is None else [self._first + only]
        check_spans(x, spans, cache, len(layers))
        if x.shape[1:] != (self.arch.hidden,):
            raise ValueError(f"{list(x.shape)} is not a list of hidden states")
        positions = torch.cat([torch.arange(span.length) + span.position for span in spans])
        written = torch.cat([span.places()[span.position :] for span in spans])
        inputs = [x.to("cpu", torch.float32), positions.int(), written.int()]
        groups = {window: list(_groups(spans, window)) for window in {self.arch.windows[i] for i in layers}}
        inputs += [one for some in groups.values() for group in some for one in group]
        key = cache.serial, only, [one.shape for one in inputs]
        if not self._last or self._last[0] != key:
            self._last = None
            self._last = key, self._graph(layers, cache, inputs[:3], groups)
        return self._last[1].run(*inputs)

    def _graph(
        self,
        layers: Sequence[int],
        cache: DeviceCache,
        inputs: Sequence[Tensor],
        groups: dict[int | None, list[_Group]],
    ) -> Graph:
        chosen = self.arch.experts.per_token if self.arch.experts else 0
        steps = len(layers) * (100 + 2 * chosen + 10 * sum(map(len, groups.values())))
        graph = Graph(self._device, steps + sum(one.steps for one in self._matrices.values()))
        x, positions, written = map(graph.input, inputs)
        views = {
            window: [(graph.input(one.places), graph.input(one.mask)) for one in some]
            for window, some in groups.items()
        }
        for index, kept in zip(layers, cache.nodes, strict=True):
            layer = _Layer(self, graph, layer_prefix(index))
            query, keys_and_values = layer.project(layer.norm("input_layernorm", x), positions)
            kept = graph.set_rows(kept, keys_and_values, written)
            mixed = layer.attend(query, kept, views[self.arch.windows[index]])
            x = layer.added(x, layer.linear("self_attn.o_proj", mixed))
            normed = layer.norm("post_attention_layernorm", x)
            x = graph.reach(layer.added(x, layer.experts(normed) if chosen else layer.mlp(normed)))
        graph.finish(x, self._scratch)
        return graph


class _Layer:
    """Adds one layer's steps to a graph. Shapes are in ggml's order, with the positions last."""

    def __init__(self, stage: VulkanStage, graph: Graph, prefix: str) -> None:
        self._stage, self._arch, self._graph, self._prefix = stage, stage.arch, graph, prefix

    def linear(self, name: str, x: Node) -> Node:
        result = self._stage._matrices[f"{self._prefix}{name}.weight"].product(self._graph, x)
        bias = self._stage._vectors.get(f"{self._prefix}{name}.bias")
        return self._graph.add(result, bias) if bias else result

    def norm(self, name: str, x: Node) -> Node:
        weight = self._stage._vectors[f"{self._prefix}{name}.weight"]
        return self._graph.mul(self._graph.rms_norm(x, self._arch.norm_eps), weight)

    def added(self, x: Node, more: Node) -> Node:
        factor = self._arch.residual_multiplier
        return self._graph.add(x, more if factor == 1 else self._graph.scale(more, factor))

    def project(self, x: Node, positions: Node) -> tuple[Node, Node]:
        """The queries, and the rows for the cache."""
        arch, graph, count = self._arch, self._graph, ggml.sizes_of(x)[1]

        def turned(name: str, heads: int) -> Node:
            result = graph.shaped(self.linear(f"self_attn.{name}_proj", x), arch.head_dim, heads, count)
            result = self.norm(f"self_attn.{name}_norm", result) if arch.qk_norm else result
            # With a base of 1, an angle is the position over our period, whatever the kind of rope.
            how = (arch.head_dim, _HALVES, 1, 1.0, 1.0, 0.0, arch.rope.amplitude, 0.0, 0.0)
            return graph.rope_ext(result, positions, self._stage._vectors["periods"], *how)

        keys = graph.shaped(turned("k", arch.kv_heads), arch.kv_heads * arch.head_dim, count)
        return turned("q", arch.heads), graph.concat(keys, self.linear("self_attn.v_proj", x), 0)

    def attend(self, query: Node, cache: Node, views: Sequence[tuple[Node, Node]]) -> Node:
        arch, graph, results, done = self._arch, self._graph, [], 0

        def heads(node: Node, count: int, rows: int, spans: int, row: int, offset: int) -> Node:
            """A view as (channel, position, head, span). `row` and `offset` count heads."""
            size = arch.head_dim * 4
            strides = (row * size, size, rows * row * size)
            return graph.view_4d(node, arch.head_dim, rows, count, spans, *strides, offset * size)

        for places, mask in views:
            seen, length, _, spans = ggml.sizes_of(mask)
            gathered, kv = graph.get_rows(cache, places), arch.kv_heads
            keys, values = (heads(gathered, kv, seen, spans, 2 * kv, offset) for offset in (0, kv))
            own = heads(query, arch.heads, length, spans, arch.heads, done * arch.heads)
            mixed = graph.flash_attn_ext(own, keys, values, mask, arch.attention_scale, 0.0, 0.0)
            graph.device.ggml.flash_attn_ext_set_prec(mixed, ggml.SUMS_IN_F32)
            results.append(graph.shaped(mixed, arch.heads * arch.head_dim, length * spans))
            done += length * spans
        return functools.reduce(lambda left, right: graph.concat(left, right, 1), results)

    def mlp(self, x: Node) -> Node:
        gate, up = self.linear("mlp.gate_proj", x), self.linear("mlp.up_proj", x)
        return self.linear("mlp.down_proj", self._graph.swiglu_split(gate, up))

    def experts(self, x: Node) -> Node:
        """The weighted sum of each position's experts. Only these are read."""
        assert self._arch.experts
        (hidden, count, *_), experts, graph = ggml.sizes_of(x), self._arch.experts, self._graph
        gate, up, down = (self._stage._stacks[self._prefix + name] for name in _PROJECTIONS)
        odds = graph.soft_max(self.linear(ROUTER.removesuffix(".weight"), x))
        chosen = graph.argsort_top_k(odds, experts.per_token)
        shares = graph.get_rows(graph.shaped(odds, 1, experts.count, count), chosen)
        if experts.normalized:
            shares = graph.shaped(shares, experts.per_token, count)
            shares = graph.shaped(graph.div(shares, graph.sum_rows(shares)), 1, experts.per_token, count)
        x = graph.shaped(x, hidden, 1, count)
        gated = graph.swiglu_split(gate.product(graph, x, chosen), up.product(graph, x, chosen))
        each, size = graph.mul(down.product(graph, gated, chosen), shares), hidden * 4
        starts = range(0, experts.per_token * size, size)
        parts = [graph.view_2d(each, hidden, count, starts.stop, start) for start in starts]
        return functools.reduce(graph.add, parts)
