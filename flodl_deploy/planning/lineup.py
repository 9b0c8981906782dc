"""Which nodes serve, in what order, and which stage each standby copies."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from flodl_modules.module_utils.model.precision import parse_precision

from ..config import Node
from .stage import Range

PROMOTIONS = 32  # the most ways tried of putting standbys without standby_for in draining nodes' places


@dataclass(frozen=True)
class Lineup:
    active: tuple[Node, ...]  # in pipeline order
    standbys: tuple[Node, ...] = ()

    @classmethod
    def of(cls, nodes: Sequence[Node], heirs: Mapping[str, Node]) -> Lineup:
        """`heirs` has the standby that takes each draining node's place, and its pin, by that node's addr."""
        active = [
            replace(heirs[node.addr], role="active", layers=node.layers, standby_for=None)
            if node.addr in heirs
            else node
            for node in nodes
            if node.role == "active" or node.addr in heirs
        ]
        names = {node.addr: node.addr for node in active} | {addr: heir.addr for addr, heir in heirs.items()}
        standbys = [
            replace(node, standby_for=names.get(node.standby_for or ""))
            for node in nodes
            if node.role == "standby" and node not in heirs.values()
        ]
        return cls(tuple(active), tuple(standbys))

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.active + self.standbys

    def at_most(self, precision: str) -> Lineup:
        """With every node that is wider than this precision narrowed to it."""
        bits = parse_precision(precision).bits
        active, standbys = (
            tuple(
                replace(n, precision=precision) if parse_precision(n.precision).bits > bits else n
                for n in side
            )
            for side in (self.active, self.standbys)
        )
        return Lineup(active, standbys)

    def copied(self, ranges: Sequence[Range]) -> list[int]:
        """For each standby, the position of the active node that it copies."""
        positions = {node.addr: position for position, node in enumerate(self.active)}
        serving = [position for position, (start, stop) in enumerate(ranges) if start < stop]
        largest_first = sorted(serving, key=lambda at: (ranges[at][1] - ranges[at][0], at), reverse=True)
        named = {positions[node.standby_for] for node in self.standbys if node.standby_for}
        uncovered = (position for position in largest_first if position not in named)
        return [
            positions[node.standby_for] if node.standby_for else next(uncovered, largest_first[0])
            for node in self.standbys
        ]

    def pin_fault(self, layers: int) -> str | None:
        """Why the pinned ranges leave no way to serve each layer once."""
        end, open_ended = 0, False
        for node in self.active:
            if node.layers is None:
                open_ended = True
                continue
            start, stop = node.layers
            if stop > layers:
                return f"{node.addr} is pinned to layers {start}:{stop}, past the end of the model's {layers}"
            if start < end:
                return f"{node.addr} is pinned to layers {start}:{stop}, an overlap with a range up to {end}"
            if start > end and not open_ended:
                return f"no node may take layers {end}:{start}, a gap before {node.addr}"
            end, open_ended = stop, False
        return (
            None
            if open_ended or end == layers
            else f"no node may take layers {end}:{layers}, a gap at the end"
        )


def named_heirs(nodes: Sequence[Node]) -> dict[str, Node]:
    """For each draining node, the first standby that names it."""
    draining = {node.addr for node in nodes if node.role == "draining"}
    standbys = (node for node in reversed(nodes) if node.role == "standby")
    return {node.standby_for: node for node in standbys if node.standby_for and node.standby_for in draining}


def lineups(nodes: Sequence[Node]) -> Iterator[Lineup]:
    """First the one in which only named heirs move up, then those in which ever more other standbys do."""
    heirs = named_heirs(nodes)
    yield Lineup.of(nodes, heirs)
    vacant = [n.addr for n in nodes if n.role == "draining" and n.addr not in heirs and not n.standby_for]
    spares = [node for node in nodes if node.role == "standby" and not node.standby_for]
    promotions = (
        dict(zip(places, chosen, strict=True))
        for count in range(1, min(len(vacant), len(spares)) + 1)
        for chosen in itertools.permutations(spares, count)
        for places in itertools.combinations(vacant, count)
    )
    for more in itertools.islice(promotions, PROMOTIONS):
        yield Lineup.of(nodes, heirs | more)
