"""Cuts a run of layers into one range for each bin, in order. Pure arithmetic.

Layers are alike, so a range counts only by its length and by whether it is the first or the last.
"""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .stage import Range
from .walk import Choices, Move, walk

IDLE = 10**40  # the cost of an empty bin where all should have layers: more than any sum of other costs
FEW = 3  # pools; once more than these have run out, all are watched

Draws = Mapping[str, int]  # bytes, by pool


@dataclass(frozen=True)
class Bin:
    draws: Callable[[int, int], Draws | None]  # for layers start:stop; None where they pass its own limits
    least: int
    most: int
    start: int | None = None  # where a pinned range begins


@dataclass(frozen=True)
class Aim:
    """The heaviest strain is made as light as can be, and then the sum of the costs.

    `weigh` gives both for a bin's index, the site of the stage before it, and its range.
    """

    weigh: Callable[[int, int, int, int], tuple[int, int]] = lambda index, site, start, stop: (0, 0)
    sites: Sequence[int] = ()  # by bin; the site before the first stage is 0
    fills_all: bool = False  # before all else, as few bins as possible stay empty


class Split(NamedTuple):
    score: tuple[int, int, int]  # lower is better
    ranges: list[Range]  # by bin; an empty bin's range is empty


class _Step(NamedTuple):
    strain: int
    cost: int
    draws: Draws


_Table = dict[tuple[int, bool, bool], dict[int, _Step]]  # by site, first and last; then by length


def split(layers: int, bins: Sequence[Bin], pools: Mapping[str, float], aim: Aim) -> Split | None:
    if not sum(bin.least for bin in bins) <= layers <= sum(bin.most for bin in bins):
        return None
    search = _Search(layers, bins, pools, aim)
    best = search.cheapest(IDLE, costs=False)
    if best is None:
        return None
    idle, worst, _ = best.score
    steps = (step for table in search.tables for row in table.values() for step in row.values())
    ceilings = sorted({step.strain for step in steps if step.strain < worst})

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


class _Search:
    def __init__(self, layers: int, bins: Sequence[Bin], pools: Mapping[str, float], aim: Aim) -> None:
        self.layers, self.bins, self.pools, self.aim = layers, bins, pools, aim
        self.sites = aim.sites or [0] * len(bins)
        self.tables = [self._table(index) for index in range(len(bins))]
        self.watched: list[str] = []  # the pools that several bins have been seen to overdraw together

    def _table(self, index: int) -> _Table:
        bin, layers = self.bins[index], self.layers
        table: _Table = {}
        earlier = set(self.sites[:index])
        for first, last in ((True, True), (True, False), (False, True), (False, False)):
            longest = min(bin.most, layers - (not first) - (not last))
            for count in range(max(1, bin.least, layers * (first and last)), longest + 1):
                span = canonical(layers, first, last, count)
                draws = bin.draws(*span)
                if draws is None or any(size > self.pools[pool] for pool, size in draws.items()):
                    break  # nor will more layers fit
                for site in {0} if first else earlier:
                    step = _Step(*self.aim.weigh(index, site, *span), draws)
                    table.setdefault((site, first, last), {})[count] = step
        return table

    def cheapest(self, ceiling: int, *, costs: bool) -> Split | None:
        """Most pools never run out, so each is watched only once a split has overdrawn it."""
        while True:
            choices = [self._choices(index, ceiling, costs) for index in range(len(self.bins))]
            stops = walk(self.layers, choices, [self.pools[pool] for pool in self.watched])
            if stops is None:
                return None
            ranges, steps, site = list(zip([0, *stops], stops, strict=False)), [], 0
            drawn: Counter[str] = Counter()
            for index, (start, stop) in enumerate(ranges):
                if start < stop:
                    steps.append(self.tables[index][site, start == 0, stop == self.layers][stop - start])
                    drawn.update(steps[-1].draws)
                    site = self.sites[index]
            overdrawn = {pool for pool, size in drawn.items() if size > self.pools[pool]}
            if not overdrawn:
                idle = self.aim.fills_all * (len(ranges) - len(steps))
                return Split((idle, max(s.strain for s in steps), sum(s.cost for s in steps)), ranges)
            overdrawn.update(self.watched)
            self.watched = sorted(overdrawn if len(overdrawn) <= FEW else self.pools)

    def _choices(self, index: int, ceiling: int, costs: bool) -> Choices:
        bin = self.bins[index]
        moves = {
            key: [
                Move(count, step.cost * costs, tuple([step.draws.get(pool, 0) for pool in self.watched]))
                for count, step in row.items()
                if step.strain <= ceiling
            ]
            for key, row in self.tables[index].items()
        }
        return Choices(moves, None if bin.least else IDLE * self.aim.fills_all, bin.start, self.sites[index])
