"""What each policy and objective asks of a split."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...module_utils.model.memory import GPU_CONTEXT_BYTES, TORCH_BYTES
from ..config import Node
from .machines import MIB
from .room import Room, cap_of
from .speed import Clock
from .split import Aim

SLOW = 4  # `auto` leaves out a node that takes over this many times as long for a layer as those it needs
FINE = 10**9  # strains are whole numbers, of this many to the unit


def by_capacity(room: Room, nodes: Sequence[Node]) -> Aim:
    """Bytes in proportion to total memory. Free memory never holds still, so it only bounds."""
    sizes = _capacities(room, nodes)

    def weigh(index: int, site: int, start: int, stop: int) -> tuple[int, int]:
        if nodes[index].layers:
            return 0, 0
        load = room.load.footprint(nodes[index], start, stop).ram - TORCH_BYTES
        return load * FINE // sizes[index], load * load // sizes[index]

    return Aim(weigh, fills_all=True)


def _capacities(room: Room, nodes: Sequence[Node]) -> list[int]:
    """Of each node's first device. Nodes on one machine have equal parts of it, less what caps leave over."""
    in_ram = [node for node in nodes if node.devices[0] == "cpu" or room.is_unified(node)]
    sizes = {node: cap_of(node) for node in nodes}
    pools = {name: pool for node in in_ram for name, pool in room.machines[node.host].pools.items()}
    for name in sorted(pools, key=lambda name: (pools[name].total, name)):
        left = float(pools[name].total)
        sharing = sorted((n for n in in_ram if name in room.pools_of(n.host)), key=sizes.__getitem__)
        for served, node in enumerate(sharing):
            sizes[node] = min(sizes[node], left / (len(sharing) - served))
            left -= sizes[node]
    for node in nodes:
        if node.devices[0] != "cpu" and (gpu := room.gpu_of(node)):
            sizes[node] = min(sizes[node], gpu["vram_mb"] * MIB)
    idle = (TORCH_BYTES if node.devices[0] == "cpu" else GPU_CONTEXT_BYTES for node in nodes)
    return [max(1, int(sizes[node] - taken)) for node, taken in zip(nodes, idle, strict=True)]


def by_peak(room: Room, nodes: Sequence[Node]) -> Aim:
    """The largest stage as small as can be, whatever the hosts' sizes."""

    def weigh(index: int, site: int, start: int, stop: int) -> tuple[int, int]:
        size = room.stage(nodes[index], start, stop).bytes
        return 0 if nodes[index].layers else size, size

    return Aim(weigh)


def by_time(clock: Clock, nodes: Sequence[Node], *, latency: bool) -> Aim:
    """The shortest way round for one token, or else the fastest slowest stage, and then the most even."""
    room = clock.room
    # Hosts from which every hop takes as long are one site, which keeps the search small.
    hosts = [room.controller, *(node.host for node in nodes)]
    rows = [tuple(clock.hop(host, node.host) for node in nodes) for host in hosts]
    hops, home = list(dict.fromkeys(rows)), [clock.hop(node.host, room.controller) for node in nodes]

    def weigh(index: int, site: int, start: int, stop: int) -> tuple[int, int]:
        time = hops[site][index] + clock.compute(room.stage(nodes[index], start, stop))
        return (0, time + (stop == room.layers) * home[index]) if latency else (time, time * time)

    return Aim(weigh, [hops.index(row) for row in rows[1:]])


def benches(clock: Clock, nodes: Sequence[Node]) -> Iterator[frozenset[str]]:
    """For `auto`, the addrs to leave out: first of every slow node, then of ever fewer."""
    times = {node.addr: clock.layer(node) for node in nodes}
    slow = (frozenset(a for a in times if times[a] > SLOW * pace) for pace in sorted(times.values()))
    yield from dict.fromkeys(slow)
