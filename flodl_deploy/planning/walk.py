"""One pass over the bins in order, which keeps the cheapest ways to reach each layer."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

EFFORT = (
    2048  # bounds the ways kept after each bin; it binds only where several shared pools run out together
)


class Move(NamedTuple):
    layers: int
    cost: int
    draws: tuple[int, ...]  # bytes, from each pool


@dataclass(frozen=True)
class Choices:
    """What one bin may do."""

    moves: Mapping[tuple[int, bool, bool], Sequence[Move]]  # by the site before it, first, and last
    idle: int | None  # the cost of staying empty, if it may
    start: int | None
    site: int

    @cached_property
    def cheapest(self) -> dict[int, tuple[int, ...]]:
        """The least that each number of layers draws."""
        draws: dict[int, tuple[int, ...]] = {}
        for move in itertools.chain(*self.moves.values()):
            draws[move.layers] = min(draws.get(move.layers, move.draws), move.draws)
        return draws

    @cached_property
    def pools(self) -> list[int]:
        return [pool for pool, size in enumerate(next(iter(self.cheapest.values()), ())) if size]


_Way = tuple[int, tuple[int, ...]]  # the cost so far, and each bin's stop, negated so that ties fill in order
_Front = dict[tuple[int, ...], _Way]  # by the bytes drawn from each pool


class _Outlook(NamedTuple):
    """At most how many layers the bins still to come can hold."""

    unpooled: int
    curves: Mapping[int, Sequence[float]]  # by pool: the least bytes in which its bins hold 0, 1, 2... layers
    open: frozenset[int]  # the pools that they draw on

    def holds(self, drawn: Sequence[int], limits: Sequence[float]) -> int:
        curves = self.curves.items()
        return self.unpooled + sum(bisect.bisect(curve, limits[p] - drawn[p]) - 1 for p, curve in curves)

    def with_bin(self, bin: Choices, layers: int) -> _Outlook:
        longest = max(bin.cheapest, default=0)
        if not bin.pools:
            return self._replace(unpooled=self.unpooled + longest)
        pool = bin.pools[0]
        before = self.curves.get(pool, [0])
        curve = [*before, *[math.inf] * longest][: layers + 1]
        for count, draws in bin.cheapest.items():
            curve[count:] = [
                min(known, size + draws[pool])
                for known, size in zip(
                    curve[count:], itertools.chain(before, itertools.repeat(math.inf)), strict=False
                )
            ]
        rising = list(itertools.accumulate(reversed(curve), min))[::-1]
        return _Outlook(self.unpooled, {**self.curves, pool: rising}, self.open | set(bin.pools))


def walk(layers: int, bins: Sequence[Choices], limits: Sequence[float]) -> list[int] | None:
    """Each bin's stop on the cheapest way to place all layers within the pools' limits."""
    outlooks = [_Outlook(0, {}, frozenset())]
    for bin in reversed(bins):
        outlooks.append(outlooks[-1].with_bin(bin, layers))
    nothing = (0,) * len(limits)
    if outlooks.pop().holds(nothing, limits) < layers:
        return None
    states: dict[tuple[int, int], _Front] = {(0, 0): {nothing: (0, ())}}  # by layer and site
    touched: set[int] = set()
    for bin, outlook in zip(bins, reversed(outlooks), strict=True):
        matters = [pool in outlook.open for pool in range(len(limits))]
        nearest = layers - outlook.holds(nothing, limits)
        reached: dict[tuple[int, int], _Front] = {}
        for (start, site), front in states.items():
            for count, cost, draws in _moves(bin, start, site, layers, nothing):
                if (stop := start + count) < nearest:
                    continue
                onward = reached.setdefault((stop, bin.site if count else site), {})
                for drawn, (so_far, stops) in front.items():
                    if bin.pools:
                        drawn = tuple(map(operator.add, drawn, draws))
                        if any(map(operator.gt, drawn, limits)):
                            continue
                        drawn = tuple(map(operator.mul, drawn, matters))
                    known = onward.get(drawn)
                    if known is None or (so_far + cost, stops) < (known[0], known[1][:-1]):
                        onward[drawn] = (so_far + cost, (*stops, -stop))
        touched |= set(bin.pools)
        states = {state: front for state, front in reached.items() if front}
        if competing := len(touched & outlook.open):
            breadth = max(1, EFFORT // (len(states) + 1) // competing**2)
            thinned = ((s, _thinned(f, layers - s[0], outlook, limits, breadth)) for s, f in states.items())
            states = {state: front for state, front in thinned if front}
    ways = [way for (stop, _), front in states.items() if stop == layers for way in front.values()]
    return [-stop for stop in min(ways)[1]] if ways else None


def _moves(bin: Choices, start: int, site: int, layers: int, nothing: tuple[int, ...]) -> list[Move]:
    moves = [] if bin.idle is None else [Move(0, bin.idle, nothing)]
    if bin.start in (None, start):
        moves += [
            move for move in bin.moves.get((site, start == 0, False), ()) if start + move.layers < layers
        ]
        moves += [
            move for move in bin.moves.get((site, start == 0, True), ()) if start + move.layers == layers
        ]
    return moves


def _thinned(front: _Front, left: int, outlook: _Outlook, limits: Sequence[float], breadth: int) -> _Front:
    """Drop the ways that cannot end, and those that another beats in cost and in every pool.

    Of the rest, the cheapest and the roomiest stay.
    """
    room = {drawn: holds for drawn in front if (holds := outlook.holds(drawn, limits)) >= left}
    kept: list[tuple[int, ...]] = []
    for order in (
        sorted(room, key=lambda drawn: (front[drawn][0], -room[drawn], sum(drawn), front[drawn][1])),
        sorted(room, key=lambda drawn: (-room[drawn], sum(drawn), front[drawn])),
    ):
        enough = len(kept) + breadth
        for drawn in order:
            rivals = (other for other in reversed(kept) if front[other][0] <= front[drawn][0])
            if not any(all(map(operator.le, other, drawn)) for other in rivals):
                kept.append(drawn)
            if len(kept) == enough:
                break
        else:
            break
    return {drawn: front[drawn] for drawn in kept}
