"""Chooses which nodes serve and which stand by, and finds the best split in which all of them fit."""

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
    """One choice of the nodes that serve and those that stand by."""

    active: tuple[Node, ...]  # in pipeline order
    standbys: tuple[Node, ...] = ()

    @classmethod
    def of(cls, nodes: Sequence[Node], successors: Mapping[str, Node]) -> Lineup:
        """`successors` has, by a draining node's addr, the standby that takes its place and pinned layers."""
        active = [
            replace(successors[node.addr], role="active", layers=node.layers, standby_for=None)
            if node.addr in successors
            else node
            for node in nodes
            if node.role == "active" or node.addr in successors
        ]
        names = {node.addr: node.addr for node in active}
        names |= {addr: successor.addr for addr, successor in successors.items()}
        standbys = [
            replace(node, standby_for=names.get(node.standby_for or ""))
            for node in nodes
            if node.role == "standby" and node not in successors.values()
        ]
        return cls(tuple(active), tuple(standbys))

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.active + self.standbys

    def at_most(self, precision: Precision) -> Lineup:
        """The same nodes, with each one that has a wider precision lowered to this one."""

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
        """Why the pinned ranges leave no way to serve each layer once, or None."""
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
        if open_ended or end == layers:
            return None
        return f"no node may take layers {end}:{layers}, a gap at the end"


def _named_successors(nodes: Sequence[Node]) -> dict[str, Node]:
    """For each draining node, the first standby that names it."""
    draining = {node.addr for node in nodes if node.role == "draining"}
    standbys = (node for node in reversed(nodes) if node.role == "standby")
    return {node.standby_for: node for node in standbys if node.standby_for and node.standby_for in draining}


def lineups(nodes: Sequence[Node]) -> Iterator[Lineup]:
    """The lineups to try. The first promotes only standbys that name a draining node, the next ever more."""
    successors = _named_successors(nodes)
    yield Lineup.of(nodes, successors)
    vacant = [
        n.addr for n in nodes if n.role == "draining" and n.addr not in successors and not n.standby_for
    ]
    spares = [node for node in nodes if node.role == "standby" and not node.standby_for]
    promotions = (
        dict(zip(places, chosen, strict=True))
        for count in range(1, min(len(vacant), len(spares)) + 1)
        for chosen in itertools.permutations(spares, count)
        for places in itertools.combinations(vacant, count)
    )
    for more in itertools.islice(promotions, PROMOTIONS):
        yield Lineup.of(nodes, successors | more)


@dataclass(frozen=True)
class _Candidate:
    """An active node, how many layers it may have, and the standbys that must hold the same."""

    node: Node
    least: int
    most: int
    copies: tuple[Node, ...]


class Fitting:
    """Searches for a split in which a lineup fits, standbys included.

    Without an aim, any such split will do. With `slack`, every limit is that many bytes wider.
    """

    def __init__(
        self, capacity: Capacity, lineup: Lineup, aim: Aim | None = None, *, slack: float = 0
    ) -> None:
        self.capacity, self.lineup, self.aim, self.slack = capacity, lineup, aim, slack
        self.tries = TRIES if aim else 3 * len(lineup.active)
        self.pools = {name: free + slack for name, free in capacity.pools.items()}
        self._drawer = functools.cache(lambda nodes: functools.cache(functools.partial(self._draws, nodes)))

    def stages(self, excluded: Collection[str] = ()) -> list[Stage]:
        """The stages, or none if no split fits. An `excluded` node gets layers only if pinned or covered."""
        candidates = []
        for node in self.lineup.active:
            copies = tuple(spare for spare in self.lineup.standbys if spare.standby_for == node.addr)
            least = 1 if copies else 0
            most = 0 if node.addr in excluded and not copies else self.capacity.layers
            if node.layers:
                least = most = node.layers[1] - node.layers[0]
            candidates.append(_Candidate(node, least, most, copies))
        spares = [spare for spare in self.lineup.standbys if not spare.standby_for]
        found = self._search(candidates, spares, self.aim or (_EVEN if spares else Aim()))
        return self._stages_for(found.ranges) if found else []

    def _stages_for(self, ranges: Sequence[Range]) -> list[Stage]:
        active, stage = self.lineup.active, self.capacity.stage
        stages = [stage(node, *span) for node, span in zip(active, ranges, strict=True) if span[0] < span[1]]
        copied = zip(self.lineup.standbys, self.lineup.copied(ranges), strict=True)
        return stages + [replace(stage(spare, *ranges[at]), covers=active[at].addr) for spare, at in copied]

    def _draws(self, nodes: Sequence[Node], start: int, stop: int) -> Draws | None:
        """The bytes that these nodes take of each pool for these layers. None if one exceeds a limit."""
        draws: Counter[str] = Counter()
        for node in nodes:
            size, excess = self.capacity.draw(node, start, stop)
            if excess > self.slack:
                return None
            for name in self.capacity.pools_of(node.host):
                draws[name] += size
        return draws

    def _search(self, candidates: Sequence[_Candidate], spares: Sequence[Node], aim: Aim) -> Split | None:
        """Split the layers. `spares` are the standbys without standby_for, which copy the largest stages.

        Which stage is the largest depends on the split, so a spare that does not fit is tried on each.
        """
        if self.tries <= 0:
            return None
        self.tries -= 1
        bins = [
            Bin(self._drawer((s.node, *s.copies)), s.least, s.most, s.node.layers and s.node.layers[0])
            for s in candidates
        ]
        found = split(self.capacity.layers, bins, self.pools, aim, self.capacity.cuts)
        if found is None:
            return None
        stages = self._stages_for(found.ranges)
        if all(limit.excess <= self.slack for limit in self.capacity.exceeded(stages)):
            return found
        if not spares:
            return None
        start, stop = next(stage.layers for stage in stages if stage.node == spares[0])
        for count in sorted(self._counts(spares[0]), key=lambda count: abs(stop - start - count)):
            options = self._ways_to_copy(candidates, spares[0], count)
            splits = filter(None, (self._search(one, spares[1:], self.aim or Aim()) for one in options))
            if best := min(splits, default=None) if self.aim else next(splits, None):
                return best
        return None

    def _counts(self, spare: Node) -> Iterator[int]:
        """The numbers of layers that a standby could hold at best."""
        layers, cuts = self.capacity.layers, self.capacity.cuts
        for count in range(1, layers + 1):
            for start in [one for one in cuts if one + count in cuts] if cuts else [int(count < layers - 1)]:
                draws = self._draws((spare,), start, start + count)
                if draws is not None and all(size <= self.pools[name] for name, size in draws.items()):
                    yield count
                    break

    def _ways_to_copy(
        self, candidates: Sequence[_Candidate], spare: Node, count: int
    ) -> Iterator[list[_Candidate]]:
        """Each way for a stage of `count` layers to be the one that this standby copies."""
        for at, copied in enumerate(candidates):
            changed = []
            for position, one in enumerate(candidates):
                if position == at:
                    least, most = max(one.least, count), min(one.most, count)
                    one = _Candidate(one.node, least, most, (*one.copies, spare))
                elif copied.copies and not one.copies:  # a stage gets a second standby only if all have one
                    one = replace(one, most=0)
                elif copied.copies or not one.copies:
                    one = replace(one, most=min(one.most, count - (position > at)))
                changed.append(one)
            if (
                all(s.least <= s.most for s in changed)
                and sum(s.most for s in changed) >= self.capacity.layers
            ):
                yield changed
