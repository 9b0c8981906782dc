"""Which node serves which layers when some are missing. Pure functions of who is present."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

Range = tuple[int, int]


@dataclass(frozen=True)
class Seat:
    addr: str
    host: str
    layers: Range


Chain = tuple[Seat, ...]  # in pipeline order, covering every layer once


@dataclass(frozen=True)
class Candidate:
    """A connected node."""

    addr: str
    host: str
    holds: Range | None  # what it has loaded, or is loading
    loaded: bool
    fits: Callable[[int, int], bool]  # whether it has the memory and the weights for other layers
    covers: str | None = None  # the node that the plan made it a standby for

    def can_serve(self, layers: Range) -> bool:
        return layers == self.holds or self.fits(*layers)

    def seated(self, layers: Range) -> Seat:
        return Seat(self.addr, self.host, layers)


Present = Mapping[str, Candidate]


def span(layers: Range) -> str:
    return "{}:{}".format(*layers)


def is_whole(chain: Chain, present: Present) -> bool:
    return bool(chain) and all(_is_taken(seat, present) for seat in chain)


def _is_taken(seat: Seat, present: Present) -> bool:
    return seat.addr in present and present[seat.addr].can_serve(seat.layers)


def _spares(chain: Sequence[Seat], present: Present) -> list[Candidate]:
    seated = {seat.addr for seat in chain}
    return [node for addr, node in sorted(present.items()) if addr not in seated]


def mend(chain: Chain, present: Present, layers: int) -> Chain | None:
    """A chain of present nodes that is close to `chain`, or None where they cannot hold the model.

    Loaded standbys come first, as they cost no wait; then other spares; then the survivors grow.
    """
    seats = list(chain)
    for index, seat in enumerate(seats):
        holder = present.get(seat.addr)
        warm = [node for node in _spares(seats, present) if node.loaded and node.holds == seat.layers]
        if warm and not (holder and holder.loaded and holder.holds == seat.layers):
            seats[index] = min(warm, key=lambda node: node.covers != seat.addr).seated(seat.layers)
    for index, seat in enumerate(seats):
        if not _is_taken(seat, present):
            cold = [node for node in _spares(seats, present) if node.can_serve(seat.layers)]
            if cold:
                seats[index] = min(cold, key=lambda node: node.holds != seat.layers).seated(seat.layers)
    if is_whole(tuple(seats), present):
        return tuple(seats)
    held = {seat.addr: seat.layers for seat in seats if seat.addr in present}
    order = sorted(present.values(), key=lambda node: (held.get(node.addr, node.holds or ()), node.addr))
    return _spread(order, held, layers)


def _spread(order: Sequence[Candidate], held: Mapping[str, Range], layers: int) -> Chain | None:
    """Cut the layers anew over nodes in this order. Squares share the extra layers out evenly."""
    best: dict[int, tuple[float, Chain]] = {0: (0.0, ())}  # by the first layer not yet placed
    for node in order:
        first, end = held.get(node.addr, (0, 0))
        reached = {stop: (cost + (end - first) ** 2, seats) for stop, (cost, seats) in best.items()}
        for start, (cost, seats) in best.items():
            for stop in range(start + 1, layers + 1):
                total = cost + (stop - start - (end - first)) ** 2 + ((start, stop) != node.holds)
                if total < reached.get(stop, (math.inf,))[0] and node.can_serve((start, stop)):
                    reached[stop] = (total, (*seats, node.seated((start, stop))))
        best = reached
    return best[layers][1] if layers in best else None


def standby_layers(chain: Chain, present: Present, homes: Mapping[str, Range]) -> dict[str, Range]:
    """What each spare should load: the stage it already copies, else the largest uncovered that it fits."""
    ranges, spares = [seat.layers for seat in chain], _spares(chain, present)
    chosen: dict[str, Range] = {}
    for node in spares:
        for layers in (homes.get(node.addr), node.holds):
            if layers in ranges and node.can_serve(layers):
                chosen.setdefault(node.addr, layers)
    for node in spares:
        if node.addr not in chosen and (fitting := [one for one in ranges if node.can_serve(one)]):
            covered = list(chosen.values())
            chosen[node.addr] = max(fitting, key=lambda one: (-covered.count(one), one[1] - one[0], one))
    return chosen
