"""Estimates how long a token takes, and turns each placement policy into an `Aim` for the split."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from flodl_modules.module_utils.model.memory import GPU_CONTEXT_BYTES, TORCH_BYTES, read_bytes

from ..config import Node
from .capacity import Capacity, Stage, cap_of
from .machines import MIB, Gpu
from .split import Aim

STEP = 2 ** (1 / 3)  # speeds are rounded to powers of this, so that noise in a measurement moves no layer
UNMEASURED_GBPS = 10.0
GPU_EFFICIENCY = 0.85  # the share of its memory's bandwidth that a card reaches
GPU_READS = 25  # times a second that a card reads all its memory, if it tells no bandwidth; 12 to 45 are real
SHORTEST_HOP = 0.0005  # seconds; what the software at both ends takes, however short the wire
ROWS_PER_READ = 16  # positions that a step computes in the time that it takes to read the weights
SLOW = 4  # `auto` leaves out a node that takes over this many times as long for a layer as those it needs
RESOLUTION = 10**9  # a share of memory is scaled by this, as a split compares whole numbers


class Timings:
    """Estimates the time of a token in each stage and hop, in whole nanoseconds so that equal plans tie."""

    def __init__(self, capacity: Capacity, nodes: Sequence[Node], hop_secs: float | None) -> None:
        self.capacity, self.hop_secs = capacity, hop_secs
        sharing = Counter(node.host for node in nodes if node.devices[0] == "cpu")
        speeds = {}  # bytes read per second, by addr and whether on the GPU
        for node in nodes:
            copy_gbps = capacity.machines[node.host].copy_gbps or UNMEASURED_GBPS
            memory = 2e9 * copy_gbps  # a copy reads and writes
            speeds[node.addr, False] = memory / max(1, sharing[node.host])
            if gpus := capacity.cards_of(node):
                speeds[node.addr, True] = 2 * memory if gpus[0]["unified"] else _speed_of(gpus)
        top = max(speeds.values())
        fastest = STEP ** round(math.log(top, STEP))
        self._speeds = {
            key: fastest / STEP ** math.floor(math.log(top / max(speed, 1), STEP) + 1e-9)
            for key, speed in speeds.items()
        }
        self._unit_times = functools.cache(self._units)

    def _units(self, node: Node, device: str) -> tuple[int, int]:
        """The time of a layer and of the head: a token costs one read of the weights that it uses."""
        load, speed = self.capacity.load, self._speeds[node.addr, device != "cpu"]
        layer, head = read_bytes(load.architecture, node.number_format)
        reads = max(1, load.context / 2 / ROWS_PER_READ) if node.kv_cache == "none" else 1
        return math.ceil(1e9 * layer * reads / speed), math.ceil(1e9 * head / speed)

    def layer(self, node: Node) -> int:
        """The time of one layer on the node's first device."""
        return self._unit_times(node, node.devices[0])[0]

    def compute(self, stage: Stage) -> int:
        """The time of a stage's layers, and of the head if it has that."""
        node, (start, stop) = stage.node, stage.layers
        first = stop - start if stage.gpu_layers is None else stage.gpu_layers
        layer, head = self._unit_times(node, node.devices[0 if stage.gpu_layers is None else 1])
        return (
            first * self.layer(node) + (stop - start - first) * layer + (stop == self.capacity.layers) * head
        )

    def hop(self, one: str | None, other: str | None) -> int:
        """The time from one host to another: half their round trip, rounded to a power of two."""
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
        """The time of each of these active stages, with the hop to it."""
        before = [self.capacity.controller, *(stage.node.host for stage in stages)]
        return [self.hop(a, s.node.host) + self.compute(s) for a, s in zip(before, stages, strict=False)]


def _speed_of(gpus: Sequence[Gpu]) -> float:
    """The bytes that cards read per second, one after another, where each holds layers by its size."""
    sizes = [max(1, gpu["vram_mb"]) * MIB for gpu in gpus]
    seconds = (
        size / (GPU_EFFICIENCY * 1e9 * gpu["memory_gbps"]) if gpu.get("memory_gbps") else 1 / GPU_READS
        for gpu, size in zip(gpus, sizes, strict=True)
    )
    return float(sum(sizes) / sum(seconds))


def by_capacity(capacity: Capacity, nodes: Sequence[Node]) -> Aim:
    """Give nodes bytes in proportion to their total memory. Free memory varies, so it is only a limit."""
    sizes = _capacities(capacity, nodes)

    def weigh(index: int, site: int, start: int, stop: int) -> tuple[int, int]:
        if nodes[index].layers:
            return 0, 0
        load = capacity.load.footprint(nodes[index], start, stop).ram - TORCH_BYTES
        return load * RESOLUTION // sizes[index], load * load // sizes[index]

    return Aim(weigh, fills_all=True)


def _capacities(capacity: Capacity, nodes: Sequence[Node]) -> list[int]:
    """The bytes of each node's first device. Nodes on one machine share it equally, up to their caps."""
    in_ram = [node for node in nodes if node.devices[0] == "cpu" or capacity.is_unified(node)]
    sizes = {node: cap_of(node) for node in nodes}
    pools = {name: pool for node in in_ram for name, pool in capacity.machines[node.host].pools.items()}
    for name in sorted(pools, key=lambda name: (pools[name].total, name)):
        left = float(pools[name].total)
        sharing = sorted((n for n in in_ram if name in capacity.pools_of(n.host)), key=sizes.__getitem__)
        for served, node in enumerate(sharing):
            sizes[node] = min(sizes[node], left / (len(sharing) - served))
            left -= sizes[node]
    for node in nodes:
        if node.devices[0] != "cpu" and (gpus := capacity.cards_of(node)):
            sizes[node] = min(sizes[node], sum(gpu["vram_mb"] for gpu in gpus) * MIB)
    idle = (TORCH_BYTES if node.devices[0] == "cpu" else GPU_CONTEXT_BYTES for node in nodes)
    return [max(1, int(sizes[node] - taken)) for node, taken in zip(nodes, idle, strict=True)]


def by_peak(capacity: Capacity, nodes: Sequence[Node]) -> Aim:
    """Make the largest stage as small as it can be, whatever the hosts' sizes."""

    def weigh(index: int, site: int, start: int, stop: int) -> tuple[int, int]:
        size = capacity.stage(nodes[index], start, stop).bytes
        return 0 if nodes[index].layers else size, size

    return Aim(weigh)


def by_time(timings: Timings, nodes: Sequence[Node], *, latency: bool) -> Aim:
    """With `latency`, minimize one token's round trip. Else the slowest stage's time, then the spread."""
    capacity = timings.capacity
    # Hosts from which every hop takes as long are one site, which keeps the search small.
    hosts = [capacity.controller, *(node.host for node in nodes)]
    rows = [tuple(timings.hop(host, node.host) for node in nodes) for host in hosts]
    hops, home = list(dict.fromkeys(rows)), [timings.hop(node.host, capacity.controller) for node in nodes]

    def weigh(index: int, site: int, start: int, stop: int) -> tuple[int, int]:
        time = hops[site][index] + timings.compute(capacity.stage(nodes[index], start, stop))
        return (0, time + (stop == capacity.layers) * home[index]) if latency else (time, time * time)

    return Aim(weigh, [hops.index(row) for row in rows[1:]])


def slow_sets(timings: Timings, nodes: Sequence[Node]) -> Iterator[frozenset[str]]:
    """The sets of addrs that `auto` tries to do without: first every slow node, then ever fewer."""
    times = {node.addr: timings.layer(node) for node in nodes}
    slow = (frozenset(a for a in times if times[a] > SLOW * pace) for pace in sorted(times.values()))
    yield from dict.fromkeys(slow)
