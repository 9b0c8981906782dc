"""Chooses the nodes that serve and stand by, and the best split in which all of them fit."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from flodl_modules.module_utils.model.precision import Precision

from ..config import Node
from .capacity import Capacity, Range, Stage
from .split import Aim, Bin, Draws, Split, split

PROMOTIONS = 32  # the most ways tried of putting standbys without standby_for in draining nodes' places
TRIES = 300  # the most splits made in search of one that suits the standbys without standby_for
_EVEN = Aim(lambda index, site, start, stop: (stop - start, 0))  # which suits such standbys best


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

    def at_most(self, precision: Precision) -> Lineup:
        """With every node that is wider than this precision narrowed to it."""

        def narrowed(node: Node) -> Node:
            wider = node.number_format.bits > precision.bits
            return replace(node, precision=precision.name) if wider else node

        return Lineup(tuple(map(narrowed, self.active)), tuple(map(narrowed, self.standbys)))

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


@dataclass(frozen=True)
class _Seat:
    """An active node, how many layers it may have, and the standbys that must hold the same."""

    node: Node
    least: int
    most: int
    copies: tuple[Node, ...]


class Fitting:
    """Without an aim, any split that fits will do. With `slack`, every limit is that many bytes wider."""

    def __init__(
        self, capacity: Capacity, lineup: Lineup, aim: Aim | None = None, *, slack: float = 0
    ) -> None:
        self.capacity, self.lineup, self.aim, self.slack = capacity, lineup, aim, slack
        self.tries = TRIES if aim else 3 * len(lineup.active)
        self.pools = {name: free + slack for name, free in capacity.pools.items()}
        self._drawer = functools.cache(lambda nodes: functools.cache(functools.partial(self._draws, nodes)))

    def stages(self, benched: Collection[str] = ()) -> list[Stage]:
        """Empty where no split fits. A node that is pinned, or that a standby names, is never idle."""
        seats = []
        for node in self.lineup.active:
            copies = tuple(spare for spare in self.lineup.standbys if spare.standby_for == node.addr)
            least, most = (
                (1, self.capacity.layers)
                if copies
                else (0, self.capacity.layers * (node.addr not in benched))
            )
            if node.layers:
                least = most = node.layers[1] - node.layers[0]
            seats.append(_Seat(node, least, most, copies))
        spares = [spare for spare in self.lineup.standbys if not spare.standby_for]
        found = self._search(seats, spares, self.aim or (_EVEN if spares else Aim()))
        return self._dressed(found.ranges) if found else []

    def _dressed(self, ranges: Sequence[Range]) -> list[Stage]:
        active, stage = self.lineup.active, self.capacity.stage
        stages = [stage(node, *span) for node, span in zip(active, ranges, strict=True) if span[0] < span[1]]
        copied = zip(self.lineup.standbys, self.lineup.copied(ranges), strict=True)
        return stages + [replace(stage(spare, *ranges[at]), covers=active[at].addr) for spare, at in copied]

    def _draws(self, nodes: Sequence[Node], start: int, stop: int) -> Draws | None:
        draws: Counter[str] = Counter()
        for node in nodes:
            size, excess = self.capacity.draw(node, start, stop)
            if excess > self.slack:
                return None
            for name in self.capacity.pools_of(node.host):
                draws[name] += size
        return draws

    def _search(self, seats: Sequence[_Seat], spares: Sequence[Node], aim: Aim) -> Split | None:
        """Which stage is the largest depends on the split, so a spare that does not fit is tried on each."""
        if self.tries <= 0:
            return None
        self.tries -= 1
        bins = [
            Bin(self._drawer((s.node, *s.copies)), s.least, s.most, s.node.layers and s.node.layers[0])
            for s in seats
        ]
        found = split(self.capacity.layers, bins, self.pools, aim)
        if found is None:
            return None
        stages = self._dressed(found.ranges)
        if all(limit.excess <= self.slack for limit in self.capacity.passed(stages)):
            return found
        if not spares:
            return None
        start, stop = next(stage.layers for stage in stages if stage.node == spares[0])
        for count in sorted(self._counts(spares[0]), key=lambda count: abs(stop - start - count)):
            options = self._led(seats, spares[0], count)
            splits = filter(None, (self._search(one, spares[1:], self.aim or Aim()) for one in options))
            if best := min(splits, default=None) if self.aim else next(splits, None):
                return best
        return None

    def _counts(self, spare: Node) -> Iterator[int]:
        """The numbers of layers that a standby could hold at best."""
        layers = self.capacity.layers
        for count in range(1, layers + 1):
            start = int(count < layers - 1)
            draws = self._draws((spare,), start, start + count)
            if draws is not None and all(size <= self.pools[name] for name, size in draws.items()):
                yield count

    def _led(self, seats: Sequence[_Seat], spare: Node, count: int) -> Iterator[list[_Seat]]:
        """Each way for a stage of `count` layers to be the one that this standby copies."""
        for at, leader in enumerate(seats):
            changed = []
            for position, seat in enumerate(seats):
                if position == at:
                    seat = _Seat(
                        seat.node, max(seat.least, count), min(seat.most, count), (*seat.copies, spare)
                    )
                elif leader.copies and not seat.copies:  # a stage gets a second standby only if all have one
                    seat = replace(seat, most=0)
                elif leader.copies or not seat.copies:
                    seat = replace(seat, most=min(seat.most, count - (position > at)))
                changed.append(seat)
            if (
                all(s.least <= s.most for s in changed)
                and sum(s.most for s in changed) >= self.capacity.layers
            ):
                yield changed
