"""Gives each node the layers that fit it, from the model's shape and the hosts' probes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence

from ...module_utils.findings import Refusal, gb, refuse
from ...module_utils.model.architecture import Architecture
from ...module_utils.model.memory import TORCH_BYTES, WIDTHS, stage_memory
from ...module_utils.model.tensors import layer_shapes
from ..config import Node, Pipeline
from .machines import Machine
from .split import Bin, nearest_miss, split
from .stage import Stage

DEFAULT_CONTEXT = 4096


class Placement:
    def __init__(self, pipeline: Pipeline, architecture: Architecture) -> None:
        self.pipeline, self.architecture = pipeline, architecture
        self.nodes = [node for node in pipeline.nodes if node.role == "active"]
        self.context = pipeline.context or min(DEFAULT_CONTEXT, architecture.max_positions)
        if self.context > architecture.max_positions:
            cause = f"The context is {self.context} tokens, and the model takes {architecture.max_positions}."
            raise refuse("context-too-long", cause, "Lower placement.objective.context.", permanent=True)
        self._need = functools.cache(self._memory)

    def stages(self, ranges: Sequence[Sequence[int]]) -> list[Stage]:
        pairs = zip(self.nodes, ranges, strict=True)
        active = [Stage(node, (start, stop), self.need(node, start, stop)) for node, (start, stop) in pairs]
        spares = [node for node in self.pipeline.nodes if node.role == "standby"]
        uncovered = [stage for stage in active if all(n.standby_for != stage.node.addr for n in spares)]
        standbys = []
        for node in spares:
            named = [stage for stage in active if stage.node.addr == node.standby_for]
            copied = max(reversed(named or uncovered or active), key=lambda one: len(range(*one.layers)))
            uncovered = [stage for stage in uncovered if stage is not copied]
            need = self.need(node, *copied.layers)
            standbys.append(Stage(node, copied.layers, need, covers=copied.node.addr))
        return active + standbys

    def need(self, node: Node, start: int, stop: int) -> int:
        return self._need(node.precision, start, stop)

    def budgets(self, machines: Mapping[str, Machine]) -> dict[str, float]:
        """The bytes that each node may take now, by addr, on the machines that are known."""
        return self._shares(
            machines, lambda machine, pool: machine.free(pool, self.pipeline.reserve_ram_gb * 1e9)
        )

    def place(self, machines: Mapping[str, Machine]) -> list[Stage]:
        layers, budgets, strengths = (
            self.architecture.layers,
            self.budgets(machines),
            self._strengths(machines),
        )
        bins = [
            Bin(
                functools.partial(self.need, node),
                budgets[node.addr],
                self._load(node),
                strength,
                node.layers,
            )
            for node, strength in zip(self.nodes, strengths, strict=True)
        ]
        ranges = split(layers, bins)
        if ranges:
            return self.stages(ranges)
        nearest = nearest_miss(layers, bins)
        if nearest:
            raise self._too_large(self.stages(nearest), budgets)
        pins = ", ".join("{} {}:{}".format(node.addr, *node.layers) for node in self.nodes if node.layers)
        cause = f"The model's {layers} layers cannot be split over {len(bins)} nodes"
        fix = (
            f"Each node needs a layer or more, and in the file's order the ranges must cover 0:{layers} once."
        )
        raise refuse(
            "bad-layers", cause + (f" with the pinned ranges {pins}." if pins else "."), fix, permanent=True
        )

    def _memory(self, precision: str, start: int, stop: int) -> int:
        limits = {"context": self.context, "max_requests": self.pipeline.max_requests}
        return stage_memory(self.architecture, start, stop, precision=precision, **limits)

    def _shares(
        self, machines: Mapping[str, Machine], size: Callable[[Machine, str], float]
    ) -> dict[str, float]:
        """Nodes that draw on one pool of memory share it evenly, after the pinned and the capped ones."""
        pools: dict[tuple[str, str], list[Node]] = {}
        for node in self.nodes:
            if node.host in machines:
                pools.setdefault((node.host, machines[node.host].pool_of(node)), []).append(node)
        shares = {}
        for (host, pool), nodes in pools.items():
            left = max(0.0, size(machines[host], pool))
            for taken, node in enumerate(sorted(nodes, key=lambda node: (not node.layers, _cap(node)))):
                fair = left / (len(nodes) - taken)
                if node.layers and node.layers[1] <= self.architecture.layers:
                    fair = max(min(left, self.need(node, *node.layers)), fair if len(nodes) == 1 else 0)
                shares[node.addr] = min(_cap(node), fair)
                left -= shares[node.addr]
        return shares

    def _strengths(self, machines: Mapping[str, Machine]) -> list[float]:
        if self.pipeline.policy in ("auto", "throughput"):
            # A token costs one read of the weights. Steps of a factor of two hide the measure's noise.
            speeds = [machines[node.host].speed for node in self.nodes]
            return [2.0 ** -math.floor(math.log2(max(speeds) / speed)) for speed in speeds]
        totals = self._shares(machines, Machine.total)  # not free memory, which never holds still
        return [max(totals[node.addr] - TORCH_BYTES, 1.0) for node in self.nodes]

    def _load(self, node: Node) -> Callable[[int, int], float]:
        if self.pipeline.policy not in ("auto", "throughput"):
            return lambda start, stop: 0 if node.layers else self.need(node, start, stop) - TORCH_BYTES
        shape, width = self.architecture, WIDTHS[node.precision]
        layer, head = sum(map(math.prod, layer_shapes(shape).values())), shape.vocab * shape.hidden
        return lambda start, stop: width * ((stop - start) * layer + (stop == shape.layers) * head)

    def _too_large(self, stages: Sequence[Stage], budgets: Mapping[str, float]) -> Refusal:
        over = [stage for stage in stages if stage.bytes > budgets.get(stage.node.addr, math.inf)]
        short = sum(stage.bytes - budgets[stage.node.addr] for stage in over)
        details = "; ".join(
            "{} on {} would need {} for layers {}:{} and has {}".format(
                stage.node.addr, stage.node.host, gb(stage.bytes), *stage.layers, gb(budgets[stage.node.addr])
            )
            for stage in over
        )
        capped = any(budgets[stage.node.addr] == _cap(stage.node) for stage in over)
        fixes = [
            "Raise max_ram_gb" if capped else "Free some memory, lower reserve_ram_gb",
            *(["set precision: bf16"] if any(node.precision == "f32" for node in self.nodes) else []),
            f"lower placement.objective.context ({self.context})",
            f"lower max_requests ({self.pipeline.max_requests})",
            "or add a node.",
        ]
        cause = f"{self.pipeline.model} does not fit, by {gb(short)}: {details}."
        return refuse("model-too-large", cause, ", ".join(fixes), permanent=True)


def _cap(node: Node) -> float:
    return math.inf if node.max_ram_gb is None else node.max_ram_gb * 1e9
