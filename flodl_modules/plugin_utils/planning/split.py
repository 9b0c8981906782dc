"""Cuts a run of layers into one range for each node, in order. Pure arithmetic."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Range = tuple[int, int]


@dataclass(frozen=True)
class Bin:
    need: Callable[[int, int], float]  # bytes that it takes to hold layers start:stop
    budget: float
    load: Callable[[int, int], float]  # what is to be shared out
    strength: float  # its share of that
    pinned: Range | None = None


def split(layers: int, bins: Sequence[Bin]) -> list[Range] | None:
    """The fitting split whose heaviest load for its strength is lightest, and then the most even one."""

    def strain(bin: Bin, start: int, stop: int) -> float:
        return bin.load(start, stop) / bin.strength if bin.need(start, stop) <= bin.budget else math.inf

    worst, _ = _cheapest(layers, bins, strain, max)

    def unevenness(bin: Bin, start: int, stop: int) -> float:
        mine = strain(bin, start, stop)
        return mine * mine * bin.strength if mine <= worst else math.inf

    return _cheapest(layers, bins, unevenness, operator.add)[1] if worst < math.inf else None


def nearest_miss(layers: int, bins: Sequence[Bin]) -> list[Range] | None:
    """The split that passes the budgets by the fewest bytes in all. None where the pins allow no split."""

    def excess(bin: Bin, start: int, stop: int) -> float:
        return max(0.0, bin.need(start, stop) - bin.budget)

    return _cheapest(layers, bins, excess, operator.add)[1] or None


def _cheapest(
    layers: int,
    bins: Sequence[Bin],
    cost: Callable[[Bin, int, int], float],
    combine: Callable[[float, float], float],
) -> tuple[float, list[Range]]:
    best: dict[int, tuple[float, list[Range]]] = {0: (0.0, [])}  # by the first layer not yet placed
    for bin in bins:
        reached: dict[int, tuple[float, list[Range]]] = {}
        for start, (so_far, ranges) in sorted(best.items()):
            for stop in range(start + 1, layers + 1):
                if bin.pinned in (None, (start, stop)):
                    total = combine(so_far, cost(bin, start, stop))
                    if total < reached.get(stop, (math.inf,))[0]:
                        reached[stop] = (total, [*ranges, (start, stop)])
        best = reached
    return best.get(layers, (math.inf, []))
