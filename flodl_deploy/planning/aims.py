"""What each policy and objective asks of a split."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from flodl_modules.module_utils.model.memory import GPU_CONTEXT_BYTES, TORCH_BYTES

from ..config import Node
from .capacity import Capacity, cap_of
from .machines import MIB
from .speed import Clock
from .split import Aim

SLOW = 4  # `auto` leaves out a node that takes over this many times as long for a layer as those it needs
FINE = 10**9  # strains are whole numbers, of this many to the unit


def by_capacity(capacity: Capacity, nodes: Sequence[Node]) -> Aim:
    """Bytes in proportion to total memory. Free memory never holds still, so it only bounds."""
    sizes = _capacities(capacity, nodes)

    def weigh(index: int, site: int, start: int, stop: int) -> tuple[int, int]:
        if nodes[index].layers:
            return 0, 0
        load = capacity.load.footprint(nodes[index], start, stop).ram - TORCH_BYTES
        return load * FINE // sizes[index], load * load // sizes[index]

    return Aim(weigh, fills_all=True)


def _capacities(capacity: Capacity, nodes: Sequence[Node]) -> list[int]:
    """Of each node's first device. Nodes on one machine have equal parts of it, less what caps leave over."""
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
        if node.devices[0] != "cpu" and (gpu := capacity.gpu_of(node)):
            sizes[node] = min(sizes[node], gpu["vram_mb"] * MIB)
    idle = (TORCH_BYTES if node.devices[0] == "cpu" else GPU_CONTEXT_BYTES for node in nodes)
    return [max(1, int(sizes[node] - taken)) for node, taken in zip(nodes, idle, strict=True)]


def by_peak(capacity: Capacity, nodes: Sequence[Node]) -> Aim:
    """The largest stage as small as can be, whatever the hosts' sizes."""

    def weigh(index: int, site: int, start: int, stop: int) -> tuple[int, int]:
        size = capacity.stage(nodes[index], start, stop).bytes
        return 0 if nodes[index].layers else size, size

    return Aim(weigh)


def by_time(clock: Clock, nodes: Sequence[Node], *, latency: bool) -> Aim:
    """The shortest way round for one token, or else the fastest slowest stage, and then the most even."""
    capacity = clock.capacity
    # Hosts from which every hop takes as long are one site, which keeps the search small.
    hosts = [capacity.controller, *(node.host for node in nodes)]
    rows = [tuple(clock.hop(host, node.host) for node in nodes) for host in hosts]
    hops, home = list(dict.fromkeys(rows)), [clock.hop(node.host, capacity.controller) for node in nodes]

    def weigh(index: int, site: int, start: int, stop: int) -> tuple[int, int]:
        time = hops[site][index] + clock.compute(capacity.stage(nodes[index], start, stop))
        return (0, time + (stop == capacity.layers) * home[index]) if latency else (time, time * time)

    return Aim(weigh, [hops.index(row) for row in rows[1:]])


def benches(clock: Clock, nodes: Sequence[Node]) -> Iterator[frozenset[str]]:
    """For `auto`, the addrs to leave out: first of every slow node, then of ever fewer."""
    times = {node.addr: clock.layer(node) for node in nodes}
    slow = (frozenset(a for a in times if times[a] > SLOW * pace) for pace in sorted(times.values()))
    yield from dict.fromkeys(slow)
