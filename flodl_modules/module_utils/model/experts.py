"""The routed experts of the tuned family, and the ways in which checkpoints hold them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Layout(NamedTuple):
    """The names of a layer's tensors.

    `{}` stands for an expert's number. A name without it is a stack of all experts, [expert, row, column].
    Where gate and up have one name, each expert has its gate's rows first.
    """

    router: str
    gate: str
    up: str
    down: str


def _separate(module: str, *names: str) -> Layout:
    return Layout(f"{module}.gate.weight", *(f"{module}.experts.{{}}.{name}.weight" for name in names))


def _stacked(module: str, router: str, gate_up: str, down: str) -> Layout:
    return Layout(*(f"{module}.{name}" for name in (router, gate_up, gate_up, down)))


QWEN = _separate("mlp", "gate_proj", "up_proj", "down_proj")
MIXTRAL = _separate("block_sparse_moe", "w1", "w3", "w2")
GRANITE = _stacked("block_sparse_moe", "router.layer.weight", "input_linear.weight", "output_linear.weight")
LAYOUTS = (
    *(QWEN, MIXTRAL, GRANITE),
    # transformers 5 has these in memory, and writes them with save_original_format=False.
    _stacked("mlp", "gate.weight", "experts.gate_up_proj", "experts.down_proj"),
    _stacked("block_sparse_moe", "router.weight", "experts.gate_up_proj", "experts.down_proj"),
)
ROUTERS = tuple("." + layout.router for layout in LAYOUTS)  # how the name of a router's tensor ends


@dataclass(frozen=True)
class Experts:
    """Every layer has `count` MLPs. A token gets the sum of those that its router scores highest."""

    count: int
    per_token: int
    normalized: bool  # whether their weights are a softmax over the chosen experts, or else over all
    layout: Layout

    def shapes(self, hidden: int, intermediate: int) -> dict[str, tuple[int, ...]]:
        """The tensors of one layer's router and experts, without the layer's prefix."""
        router, gate, up, down = self.layout
        rows = intermediate * (2 if gate == up else 1)
        matrices = {gate: (rows, hidden), up: (rows, hidden), down: (hidden, intermediate)}
        stack, copies = ((), self.count) if "{}" in down else ((self.count,), 1)
        shapes: dict[str, tuple[int, ...]] = {router: (self.count, hidden)}
        for expert in range(copies):
            shapes.update({name.format(expert): (*stack, *shape) for name, shape in matrices.items()})
        return shapes

    def places(self, expert: int, hidden: int, intermediate: int) -> list[tuple[str, range]]:
        """For an expert's gate, up and down: its tensor, and its rows there. A stack's rows count through."""
        _, gate, up, down = self.layout
        at, fused = 0 if "{}" in down else expert, gate == up
        turns = {"gate": at * (1 + fused), "up": at * (1 + fused) + fused}
        parts = (gate, turns["gate"], intermediate), (up, turns["up"], intermediate), (down, at, hidden)
        return [(name.format(expert), range(turn * rows, (turn + 1) * rows)) for name, turn, rows in parts]
