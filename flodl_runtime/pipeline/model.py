"""A range of a Llama-family decoder's layers. Precision and device are those of the tensors given."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.tensors import EMBED, HEAD, NORM, layer_prefix, layer_shapes

from .products import linear
from .rotary import Rotation, frequencies


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


class View:
    """Which cached positions a step's tokens attend to, under one window."""

    def __init__(self, positions: range, window: int | None, group: int, like: Tensor) -> None:
        self.positions = positions
        self.oldest = max(0, positions.start - window + 1) if window else 0
        self.mask = None
        if len(positions) > 1:
            queries = torch.arange(positions.start, positions.stop, device=like.device)[:, None]
            keys = torch.arange(self.oldest, positions.stop, device=like.device)
            mask = like.new_zeros(group, len(positions), len(keys)).masked_fill_(keys > queries, -torch.inf)
            if window:
                mask.masked_fill_(keys <= queries - window, -torch.inf)
            self.mask = mask.flatten(0, 1)


class Layer:
    def __init__(self, arch: Architecture, index: int, tensors: Mapping[str, Tensor]) -> None:
        self.window = arch.windows[index]
        self._arch = arch
        self._tensors = {name: tensors[layer_prefix(index) + name] for name in layer_shapes(arch)}

    def __call__(self, x: Tensor, cache: Tensor, turn: Rotation, view: View) -> Tensor:
        """x: [positions, hidden]. cache: [2, kv_heads, context, head_dim], written in place."""
        x = x + self._attend(self._norm("input_layernorm", x), cache, turn, view)
        normed = self._norm("post_attention_layernorm", x)
        gated = functional.silu(self._project("mlp.gate_proj", normed)) * self._project("mlp.up_proj", normed)
        return x + self._project("mlp.down_proj", gated)

    def _project(self, name: str, x: Tensor) -> Tensor:
        return linear(x, self._tensors[name + ".weight"], self._tensors.get(name + ".bias"))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return rms_norm(x, self._tensors[name + ".weight"], self._arch.norm_eps)

    def _attend(self, x: Tensor, cache: Tensor, turn: Rotation, view: View) -> Tensor:
        arch, count = self._arch, len(x)
        query, key, value = (  # each [heads, positions, head_dim]
            self._project(f"self_attn.{name}_proj", x).view(count, -1, arch.head_dim).transpose(0, 1)
            for name in "qkv"
        )
        if arch.qk_norm:
            query, key = self._norm("self_attn.q_norm", query), self._norm("self_attn.k_norm", key)
        start, stop = view.positions.start, view.positions.stop
        cache[0, :, start:stop], cache[1, :, start:stop] = turn(key), value
        # Heads that share keys go in as further queries, so that no kernel copies the cache per head.
        query = turn(query).reshape(1, arch.kv_heads, -1, arch.head_dim)
        seen = cache[:, :, view.oldest : stop]
        mixed = functional.scaled_dot_product_attention(query, seen[:1], seen[1:], view.mask)
        mixed = mixed.reshape(arch.heads, count, arch.head_dim).transpose(0, 1)
        return self._project("self_attn.o_proj", mixed.reshape(count, -1))


class Stage:
    def __init__(self, arch: Architecture, start: int, stop: int, tensors: Mapping[str, Tensor]) -> None:
        self.arch = arch
        self._tensors = tensors
        self._layers = [Layer(arch, index, tensors) for index in range(start, stop)]
        self._like = tensors[layer_prefix(start) + "input_layernorm.weight"]
        self._rates = frequencies(arch.rope, arch.head_dim).to(self._like.device)

    def new_cache(self, context: int) -> Tensor:
        """Keys and values for one request. A CPU commits the pages only as they are written."""
        return self._like.new_empty(len(self._layers), 2, self.arch.kv_heads, context, self.arch.head_dim)

    def embed(self, tokens: list[int]) -> Tensor:
        return self._tensors[EMBED][torch.tensor(tokens, device=self._like.device)]

    def forward(self, x: Tensor, cache: Tensor, position: int) -> Tensor:
        """The hidden states of the positions from `position` on. The cache holds all before it."""
        arch, x = self.arch, x.to(self._like)
        positions = range(position, position + len(x))
        turn = Rotation(self._rates, arch.rope.amplitude, positions, x.dtype)
        windows = {layer.window for layer in self._layers}
        views = {window: View(positions, window, arch.heads // arch.kv_heads, x) for window in windows}
        for layer, layer_cache in zip(self._layers, cache, strict=True):
            x = layer(x, layer_cache, turn, views[layer.window])
        return x

    def logits(self, x: Tensor) -> Tensor:
        head = self._tensors[EMBED if self.arch.tied else HEAD]
        return linear(rms_norm(x, self._tensors[NORM], self.arch.norm_eps), head).float()
