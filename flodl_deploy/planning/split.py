"""Cuts a model's layers into one range for each bin, in order, within limits on memory.

A bin is a node, and a pool is memory that several bins draw on. Bins have the same site if hops from them
take equally long. Where layers are alike, a range counts only by its length and by whether it is the first
or the last. The search bisects on the heaviest load, and solves each step by dynamic programming over bins.

A solver library would not promise the same plan on every control node and version.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .capacity import Range

EFFORT = 2048  # bounds the ways kept after each bin; it matters only where shared pools run out together
IDLE = 10**40  # the cost of an empty bin where all should have layers: more than any sum of other costs
FEW = 3  # pools; once more than these have run out, all are watched

Draws = Mapping[str, int]  # bytes, by pool


@dataclass(frozen=True)
class Bin:
    """A node that takes from `least` to `most` layers."""

    draws: Callable[[int, int], Draws | None]  # for layers start:stop; None where they exceed its own limits
    least: int
    most: int
    start: int | None = None  # where a pinned range begins


@dataclass(frozen=True)
class Aim:
    """What a split minimizes: first its heaviest load, and then the sum of its costs.

    `weigh` gives the load and the cost for a bin's index, the site of the stage before it, and its range.
    """

    weigh: Callable[[int, int, int, int], tuple[int, int]] = lambda index, site, start, stop: (0, 0)
    sites: Sequence[int] = ()  # by bin; the site before the first stage is 0
    fills_all: bool = False  # before all else, as few bins as possible stay empty


class Split(NamedTuple):
    score: tuple[int, int, int]  # lower is better
    ranges: list[Range]  # by bin; an empty bin's range is empty


def split(
    layers: int, bins: Sequence[Bin], pools: Mapping[str, float], aim: Aim, cuts: Sequence[int] = ()
) -> Split | None:
    """The best split by `aim` that stays within the `pools`' bytes, or None if there is none.

    With `cuts`, from 0 to `layers`, ranges start and stop only there, and each layer may have its own size.
    """
    if not sum(bin.least for bin in bins) <= layers <= sum(bin.most for bin in bins):
        return None
    search = _Search(layers, bins, pools, aim, cuts)
    best = search.cheapest(IDLE, costs=False)
    if best is None:
        return None
    idle, worst, _ = best.score
    steps = (step for table in search.tables for row in table.values() for step in row.values())
    ceilings = sorted({step.load for step in steps if step.load < worst})

    def is_reached(ceiling: int) -> bool:
        nonlocal best
        found = search.cheapest(ceiling, costs=False)
        if found and found.score[0] <= idle:
            best = found
        return found is best

    bisect.bisect_left(ceilings, True, key=is_reached)
    if not best.score[2]:
        return best
    return min(best, search.cheapest(best.score[1], costs=True) or best, key=lambda found: found.score)


def canonical(layers: int, first: bool, last: bool, count: int) -> Range:
    """The one range that stands for all of this length and position."""
    return (0, count) if first else (layers - count, layers) if last else (1, 1 + count)


class _Step(NamedTuple):
    load: int
    cost: int
    draws: Draws


_Table = dict[tuple[int, int, bool], dict[int, _Step]]  # by site, origin and last; then by length


class _Search:
    def __init__(
        self, layers: int, bins: Sequence[Bin], pools: Mapping[str, float], aim: Aim, cuts: Sequence[int]
    ) -> None:
        self.layers, self.bins, self.pools, self.aim, self.cuts = layers, bins, pools, aim, cuts
        # For each start, the one that stands for it in the tables.
        self.origins = [start if cuts else min(start, 1) for start in range(layers + 1)]
        self.sites = aim.sites or [0] * len(bins)
        self.tables = [self._table(index) for index in range(len(bins))]
        self.watched: list[str] = []  # the pools that several bins have been seen to overdraw together

    def _table(self, index: int) -> _Table:
        """Every range that fits this bin by itself, with its load, cost and draws."""
        bin = self.bins[index]
        table: _Table = {}
        earlier = set(self.sites[:index])
        for spans in self._growing_ranges():
            for start, stop in (span for span in spans if bin.least <= span[1] - span[0] <= bin.most):
                draws = bin.draws(start, stop)
                if draws is None or any(size > self.pools[pool] for pool, size in draws.items()):
                    break  # nor will more layers fit
                for site in earlier if start else {0}:
                    step = _Step(*self.aim.weigh(index, site, start, stop), draws)
                    row = table.setdefault((site, self.origins[start], stop == self.layers), {})
                    row[stop - start] = step
        return table

    def _growing_ranges(self) -> Iterator[Iterator[Range]]:
        """All ranges that differ, in series of which each range holds all that the one before does."""
        layers = self.layers
        for at, start in enumerate(self.cuts[:-1]):
            yield ((start, stop) for stop in self.cuts[at + 1 :])
        for first, last in () if self.cuts else itertools.product((True, False), repeat=2):
            counts = range(max(1, layers * (first and last)), layers - (not first) - (not last) + 1)
            yield map(functools.partial(canonical, layers, first, last), counts)

    def cheapest(self, ceiling: int, *, costs: bool) -> Split | None:
        """A split with no load over `ceiling`, and with `costs` the cheapest one.

        Most pools never run out, so each is tracked only once a split has overdrawn it.
        """
        while True:
            choices = [self._choices(index, ceiling, costs) for index in range(len(self.bins))]
            stops = _cheapest_stops(self.layers, choices, [self.pools[pool] for pool in self.watched])
            if stops is None:
                return None
            ranges, steps, site = list(zip([0, *stops], stops, strict=False)), [], 0
            drawn: Counter[str] = Counter()
            for index, (start, stop) in enumerate(ranges):
                if start < stop:
                    steps.append(
                        self.tables[index][site, self.origins[start], stop == self.layers][stop - start]
                    )
                    drawn.update(steps[-1].draws)
                    site = self.sites[index]
            overdrawn = {pool for pool, size in drawn.items() if size > self.pools[pool]}
            if not overdrawn:
                idle = self.aim.fills_all * (len(ranges) - len(steps))
                return Split((idle, max(s.load for s in steps), sum(s.cost for s in steps)), ranges)
            overdrawn.update(self.watched)
            self.watched = sorted(overdrawn if len(overdrawn) <= FEW else self.pools)

    def _choices(self, index: int, ceiling: int, costs: bool) -> _Choices:
        bin = self.bins[index]
        moves = {
            key: [
                _Move(count, step.cost * costs, tuple([step.draws.get(pool, 0) for pool in self.watched]))
                for count, step in row.items()
                if step.load <= ceiling
            ]
            for key, row in self.tables[index].items()
        }
        idle = None if bin.least else IDLE * self.aim.fills_all
        return _Choices(moves, idle, bin.start, self.sites[index], self.origins)


class _Move(NamedTuple):
    layers: int
    cost: int
    draws: tuple[int, ...]  # bytes, from each pool


@dataclass(frozen=True)
class _Choices:
    """The ranges that one bin may take."""

    moves: Mapping[tuple[int, int, bool], Sequence[_Move]]  # by the site before it, its origin, and last
    idle: int | None  # the cost of staying empty, if it may
    start: int | None
    site: int
    origins: Sequence[int]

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


class _Remaining(NamedTuple):
    """At most how many layers the bins still to come can hold."""

    unpooled: int
    curves: Mapping[int, Sequence[float]]  # by pool: the least bytes in which its bins hold 0, 1, 2... layers
    open: frozenset[int]  # the pools that they draw on

    def holds(self, drawn: Sequence[int], limits: Sequence[float]) -> int:
        curves = self.curves.items()
        return self.unpooled + sum(bisect.bisect(curve, limits[p] - drawn[p]) - 1 for p, curve in curves)

    def with_bin(self, bin: _Choices, layers: int) -> _Remaining:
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
        return _Remaining(self.unpooled, {**self.curves, pool: rising}, self.open | set(bin.pools))


def _cheapest_stops(layers: int, bins: Sequence[_Choices], limits: Sequence[float]) -> list[int] | None:
    """Each bin's stop on the cheapest way to place all layers within the pools' limits."""
    remainders = [_Remaining(0, {}, frozenset())]
    for bin in reversed(bins):
        remainders.append(remainders[-1].with_bin(bin, layers))
    nothing = (0,) * len(limits)
    if remainders.pop().holds(nothing, limits) < layers:
        return None
    states: dict[tuple[int, int], _Front] = {(0, 0): {nothing: (0, ())}}  # by layer and site
    touched: set[int] = set()
    for bin, remaining in zip(bins, reversed(remainders), strict=True):
        matters = [pool in remaining.open for pool in range(len(limits))]
        nearest = layers - remaining.holds(nothing, limits)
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
        if competing := len(touched & remaining.open):
            breadth = max(1, EFFORT // (len(states) + 1) // competing**2)
            pruned = ((s, _pruned(f, layers - s[0], remaining, limits, breadth)) for s, f in states.items())
            states = {state: front for state, front in pruned if front}
    ways = [way for (stop, _), front in states.items() if stop == layers for way in front.values()]
    return [-stop for stop in min(ways)[1]] if ways else None


def _moves(bin: _Choices, start: int, site: int, layers: int, nothing: tuple[int, ...]) -> list[_Move]:
    moves = [] if bin.idle is None else [_Move(0, bin.idle, nothing)]
    if bin.start in (None, start):
        origin = bin.origins[start]
        moves += [move for move in bin.moves.get((site, origin, False), ()) if start + move.layers < layers]
        moves += [move for move in bin.moves.get((site, origin, True), ()) if start + move.layers == layers]
    return moves


def _pruned(front: _Front, left: int, remaining: _Remaining, limits: Sequence[float], breadth: int) -> _Front:
    """Drop the ways that cannot place the layers left, and those that another beats in cost and every pool.

    Of the rest, `breadth` of the cheapest stay, and as many of those with the most room.
    """
    holding = {drawn: holds for drawn in front if (holds := remaining.holds(drawn, limits)) >= left}
    kept: list[tuple[int, ...]] = []
    for order in (
        sorted(holding, key=lambda drawn: (front[drawn][0], -holding[drawn], sum(drawn), front[drawn][1])),
        sorted(holding, key=lambda drawn: (-holding[drawn], sum(drawn), front[drawn])),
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
