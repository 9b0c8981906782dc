"""Gives each node the layers that fit it, from the model's shape and the hosts' probes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.system.gpus.devices import DEVICE_VENDORS

from ..config import Node, Pipeline
from . import aims
from .aims import Timings
from .capacity import Capacity, Load, Stage
from .fitting import Fitting, Lineup, lineups
from .machines import Machine
from .model_checks import check_settings, note_on_shared_state
from .shortfall import explain, fits, nearest_miss
from .split import Aim

DEFAULT_CONTEXT = 4096
DRAINING = "it is draining"
NOT_NEEDED = {
    "ram_balanced": "the other nodes leave it no layers, or no memory",
    "throughput": "layers on it would not make the slowest stage faster",
    "auto": "layers on it would not make the slowest stage faster",
    "latency": "layers on it would make each token take longer",
    "memory": "layers on it would not make the largest stage smaller",
}


@dataclass(frozen=True)
class Layout:
    stages: Sequence[Stage]  # the active ones in pipeline order, then the standbys
    unused: Mapping[str, str]  # by addr, why a node has no layers; it is stored, so it quotes no measurement


def context_of(pipeline: Pipeline, architecture: Architecture) -> int:
    return pipeline.context or min(DEFAULT_CONTEXT, architecture.max_positions)


class Placement:
    """Places a pipeline's layers on these machines. `controller` is the name of the controller's host."""

    def __init__(
        self,
        pipeline: Pipeline,
        architecture: Architecture,
        machines: Mapping[str, Machine],
        controller: str | None = None,
        draft: Architecture | None = None,
        standby: str | None = None,  # the second controller's host
    ) -> None:
        self.pipeline, self.architecture = pipeline, architecture
        self.context = context_of(pipeline, architecture)
        if self.context > architecture.max_positions:
            cause = f"The context is {self.context} tokens, and the model takes {architecture.max_positions}."
            raise refuse("context-too-long", cause, "Lower placement.objective.context.", permanent=True)
        check_settings(pipeline, architecture, draft)
        load = Load(
            architecture, self.context, pipeline.max_requests, pipeline.kv_bytes_per_layer_token, draft
        )
        self.capacity = Capacity(load, machines, pipeline.reserve_ram_gb * 1e9, controller, standby)
        self.nodes = [self._with_device(node) for node in pipeline.nodes]

    def _with_device(self, node: Node) -> Node:
        """A node that names no device takes that of the GPU which it was given."""
        gpu = self.capacity.gpu_of(node)
        if not (node.any_device and gpu):
            return node
        return replace(
            node, devices=tuple(d for d, vendor in DEVICE_VENDORS.items() if vendor == gpu["vendor"])
        )

    def place(self) -> Layout:
        """The best layout that fits. Standbys replace draining nodes before any precision is lowered."""
        sound = [one for one in lineups(self.nodes) if not one.pin_fault(self.architecture.layers)]
        lowered = [one.at_most(precision) for precision in self.pipeline.ladder for one in sound]
        for lineup in dict.fromkeys([*sound, *lowered]):
            aim, exclusions = self._aim(lineup)
            for excluded in exclusions:
                if stages := Fitting(self.capacity, lineup, aim).stages(excluded):
                    return Layout(stages, self._unused(lineup, stages, excluded))
        raise self._refusal([*sound, *lowered])

    def timings(self, nodes: Sequence[Node]) -> Timings:
        return Timings(self.capacity, nodes, self.pipeline.hop_secs)

    def _aim(self, lineup: Lineup) -> tuple[Aim, list[frozenset[str]]]:
        """What a split is judged by, and the sets of nodes to do without, in the order of trying."""
        name, nodes = self.pipeline.aim, lineup.active
        if not self.pipeline.needs_speeds:
            by_memory = aims.by_peak if name == "memory" else aims.by_capacity
            return by_memory(self.capacity, nodes), [frozenset()]
        timings = self.timings(nodes)
        exclusions = list(aims.slow_sets(timings, nodes)) if name == "auto" else [frozenset()]
        return aims.by_time(timings, nodes, latency=name == "latency"), exclusions

    def _unused(self, lineup: Lineup, stages: Sequence[Stage], excluded: frozenset[str]) -> dict[str, str]:
        unused = {node.addr: DRAINING for node in self.nodes if node.role == "draining"}
        for node in lineup.active:
            if all(stage.node.addr != node.addr for stage in stages):
                if self._is_too_small(node):
                    unused[node.addr] = "it has too little memory for one layer"
                elif node.addr in excluded:
                    unused[node.addr] = f"nodes over {aims.SLOW} times as fast hold the whole model"
                else:
                    unused[node.addr] = NOT_NEEDED[self.pipeline.aim]
        return unused

    def _is_too_small(self, node: Node) -> bool:
        start = int(self.architecture.layers > 1)
        smallest = list(itertools.pairwise(self.capacity.cuts)) or [(start, start + 1)]
        return all(self.capacity.exceeded([self.capacity.stage(node, *span)]) for span in smallest)

    def _refusal(self, tried: Sequence[Lineup]) -> Refusal:
        """Why none of these lineups fits, and what would make one fit."""
        model, layers = self.pipeline.model, self.architecture.layers
        leaving = ", ".join(node.addr for node in self.nodes if node.role == "draining")
        keep = f"Or give {leaving} a standby, or keep it: see `fdl-deploy drain --undo`."
        miss = nearest_miss(self.capacity, tried[-1]) if tried else []
        if not miss:
            first = next(lineups(self.nodes))
            fault = first.pin_fault(layers) or "no layer is left for a node that a standby names"
            cause = f"{model} has {layers} layers, and {fault}.{note_on_shared_state(self.architecture)}"
            fix = f"In the file's order the ranges must cover 0:{layers} once, and 0:16 ends at 15."
            if leaving and not self._undrained().pin_fault(layers):
                cause = (
                    f"{leaving} cannot be draining: {fault if first.active else 'no other node is active'}."
                )
                return refuse("drain-refused", cause, f"Give its layers to others. {keep}", permanent=True)
            return refuse("bad-layers", cause, fix, permanent=True)
        shortfall, fix = explain(self.capacity, tried[-1], miss)
        ladder = self.pipeline.precision_ladder
        hosts = [node.host for limit in self.capacity.exceeded(miss) for node in limit.nodes]
        rung = f" even at {ladder[-1]}" if ladder else ""
        if leaving and self._fitted_before():
            cause = f"With {leaving} draining, the rest cannot hold {model}{rung}. They miss {shortfall}."
            return refuse("drain-refused", cause, f"{fix} {keep}", permanent=True).on(*hosts)
        if tried[-1].standbys and fits(self.capacity, Lineup(tried[-1].active)):
            cause = f"No split of {model} lets every standby fit{rung}. The nearest misses {shortfall}."
            fix += " Or remove the standby."
            return refuse("standby-too-small", cause, fix, permanent=True).on(*hosts)
        cause = f"{model} does not fit{rung}, {shortfall}.{note_on_shared_state(self.architecture)}"
        if small := [node for node in tried[-1].active if self._is_too_small(node)]:
            cause += f" Not even one layer fits {', '.join(node.addr for node in small)}."
            hosts += [node.host for node in small]
        return refuse("model-too-large", cause, f"{fix} Another node may do too.", permanent=True).on(*hosts)

    def _undrained(self) -> Lineup:
        """The lineup as it would be if no node were draining."""
        draining = (node for node in self.nodes if node.role == "draining" and not node.standby_for)
        return Lineup.of(self.nodes, {node.addr: node for node in draining})

    def _fitted_before(self) -> bool:
        """Whether the model would fit if no node were draining."""
        before = self._undrained()
        return any(fits(self.capacity, one) for one in (before, *map(before.at_most, self.pipeline.ladder)))
