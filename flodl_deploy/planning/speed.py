"""How long a token takes on each node and between them. Estimates, coarse enough to hold still."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from flodl_modules.module_utils.model.memory import weight_bytes

from ..config import Node
from .capacity import Capacity
from .machines import MIB
from .stage import Stage

STEP = 2 ** (1 / 3)  # speeds count in steps of this factor, down from the fastest
UNMEASURED_GBPS = 10.0
GPU_READS = 25  # times a second that a card can read all of its memory; real ones range from 12 to 45
SHORTEST_HOP = 0.0005  # seconds; what the software at both ends takes, however short the wire
ROWS_PER_READ = 16  # positions that a step computes in the time that it takes to read the weights


class Clock:
    """Times are whole nanoseconds, so that equal plans tie exactly."""

    def __init__(self, capacity: Capacity, nodes: Sequence[Node], hop_secs: float | None) -> None:
        self.capacity, self.hop_secs = capacity, hop_secs
        sharing = Counter(node.host for node in nodes if node.devices[0] == "cpu")
        speeds = {}  # bytes read per second, by addr and whether on the GPU
        for node in nodes:
            memory = 2e9 * (
                capacity.machines[node.host].copy_gbps or UNMEASURED_GBPS
            )  # a copy reads and writes
            speeds[node.addr, False] = memory / max(1, sharing[node.host])
            if gpu := capacity.gpu_of(node):
                speeds[node.addr, True] = 2 * memory if gpu["unified"] else GPU_READS * gpu["vram_mb"] * MIB
        top = max(speeds.values())
        fastest = STEP ** round(math.log(top, STEP))
        self._speeds = {
            key: fastest / STEP ** math.floor(math.log(top / max(speed, 1), STEP) + 1e-9)
            for key, speed in speeds.items()
        }
        self._unit_times = functools.cache(self._units)

    def _units(self, node: Node, device: str) -> tuple[int, int]:
        """The time of a layer and of the head: a token costs one read of their weights."""
        load, speed = self.capacity.load, self._speeds[node.addr, device != "cpu"]
        three = replace(load.architecture, layers=3)
        layer, last = (weight_bytes(three, start, start + 1, node.precision) for start in (1, 2))
        reads = max(1, load.context / 2 / ROWS_PER_READ) if node.kv_cache == "none" else 1
        return math.ceil(1e9 * layer * reads / speed), math.ceil(1e9 * (last - layer) / speed)

    def layer(self, node: Node) -> int:
        return self._unit_times(node, node.devices[0])[0]

    def compute(self, stage: Stage) -> int:
        node, (start, stop) = stage.node, stage.layers
        first = stop - start if stage.gpu_layers is None else stage.gpu_layers
        layer, head = self._unit_times(node, node.devices[0 if stage.gpu_layers is None else 1])
        return (
            first * self.layer(node) + (stop - start - first) * layer + (stop == self.capacity.layers) * head
        )

    def hop(self, one: str | None, other: str | None) -> int:
        """From one host to another: half their round trip, in steps of a factor of two."""
        if self.hop_secs is not None:
            return round(min(self.hop_secs, 1e6) * 1e9)
        machines = self.capacity.machines
        ends = [(one, other), (other, one)] if one and other else []
        trips = [
            machines[a].round_trips[b] for a, b in ends if a in machines and b in machines[a].round_trips
        ]
        doublings = max(0, round(math.log2(max(min(trips, default=0) / 2, 1e-9) / SHORTEST_HOP)))
        return round(SHORTEST_HOP * 1e9) << doublings

    def times(self, stages: Sequence[Stage]) -> list[int]:
        """Each active stage's, with the hop to it."""
        before = [self.capacity.controller, *(stage.node.host for stage in stages)]
        return [self.hop(a, s.node.host) + self.compute(s) for a, s in zip(before, stages, strict=False)]
