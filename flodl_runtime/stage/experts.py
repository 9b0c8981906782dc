"""Routed experts in torch, and the one layout in which every backend gets their matrices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from flodl_modules.module_utils.model.architecture import LlamaArchitecture
from flodl_modules.module_utils.model.experts import QWEN, Experts
from flodl_modules.module_utils.model.tensors import layer_prefix

from .formats.quantized import Weight
from .layers import StageWeights

ROUTER = QWEN.router


def mlp_names(arch: LlamaArchitecture) -> list[str]:
    """The module of a layer's MLP, or of each of its experts. Each has gate_proj, up_proj and down_proj."""
    return [f"mlp.experts.{expert}" for expert in range(arch.experts.count)] if arch.experts else ["mlp"]


def separated(weights: StageWeights) -> StageWeights:
    """Give each expert matrices of its own, named as `mlp_names` says. They are views of the loaded ones."""
    arch, layers, _, tensors = weights
    experts = arch.experts
    if not experts or experts.layout == QWEN:
        return weights
    for prefix in map(layer_prefix, range(*layers)):
        stored = {name: tensors.pop(prefix + name) for name in experts.shapes(arch.hidden, arch.intermediate)}
        tensors[prefix + ROUTER] = stored[experts.layout.router]
        for expert in range(experts.count):
            places = experts.places(expert, arch.hidden, arch.intermediate)
            for name, (source, rows) in zip(QWEN[1:], places, strict=True):
                tensors[prefix + name.format(expert)] = _view(stored[source], rows)
    return weights._replace(arch=replace(arch, experts=replace(experts, layout=QWEN)))


def _view(weight: Weight, rows: range) -> Weight:
    if isinstance(weight, Tensor):
        return weight.flatten(0, -2)[rows.start : rows.stop]
    return weight if len(rows) == weight.shape[0] else weight.part(rows)


def mix(x: Tensor, scores: Tensor, experts: Experts, mlps: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
    """For each row of x, the weighted sum of its experts. Each runs once, on the rows that chose it."""
    best, chosen = scores.float().topk(experts.per_token)
    weights = best.softmax(-1) if experts.normalized else scores.float().softmax(-1).gather(1, chosen)
    weights, chosen = weights.flatten(), chosen.flatten()
    groups = chosen.argsort(stable=True).split(chosen.bincount(minlength=experts.count).tolist())
    total = torch.zeros_like(x, dtype=torch.float32)
    for mlp, choices in zip(mlps, groups, strict=True):
        if len(choices):
            rows = choices // experts.per_token
            total.index_add_(0, rows, mlp(x[rows]) * weights[choices, None])
    return total.to(x.dtype)
