"""Which node serves which layers when some are missing. Pure functions of who is present."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ...protocol import Range


@dataclass(frozen=True)
class Assignment:
    """A node and the layers that it serves."""

    addr: str
    host: str
    layers: Range


Chain = tuple[Assignment, ...]  # in pipeline order, covering every layer once


@dataclass(frozen=True)
class Candidate:
    """A connected node."""

    addr: str
    host: str
    holds: Range | None  # what it has loaded, or is loading
    loaded: bool
    fits: Callable[[int, int], bool]  # whether it has the memory and the weights for other layers
    covers: str | None = None  # the node that the plan made it a standby for
    sick: bool = False  # its GPU has a fault

    def can_serve(self, layers: Range) -> bool:
        return layers == self.holds or self.fits(*layers)

    def placed(self, layers: Range) -> Assignment:
        return Assignment(self.addr, self.host, layers)


Present = Mapping[str, Candidate]


def span(layers: Range) -> str:
    return "{}:{}".format(*layers)


def is_whole(chain: Chain, present: Present) -> bool:
    return bool(chain) and all(_is_taken(part, present) for part in chain)


def _is_taken(part: Assignment, present: Present) -> bool:
    return part.addr in present and present[part.addr].can_serve(part.layers)


def _spares(chain: Sequence[Assignment], present: Present) -> list[Candidate]:
    placed = {part.addr for part in chain}
    return [node for addr, node in sorted(present.items()) if addr not in placed]


def mend(chain: Chain, present: Present, layers: int) -> Chain | None:
    """A chain of present nodes that is close to `chain`, or None where they cannot hold the model.

    Loaded standbys come first, as they cost no wait; then other spares; then the survivors grow.
    """
    parts = list(chain)
    for index, part in enumerate(parts):
        owner = present.get(part.addr)
        warm = [node for node in _spares(parts, present) if node.loaded and node.holds == part.layers]
        if warm and not (owner and owner.loaded and owner.holds == part.layers):
            parts[index] = min(warm, key=lambda node: node.covers != part.addr).placed(part.layers)
    for index, part in enumerate(parts):
        if not _is_taken(part, present):
            cold = [node for node in _spares(parts, present) if node.can_serve(part.layers)]
            if cold:
                parts[index] = min(cold, key=lambda node: node.holds != part.layers).placed(part.layers)
    if is_whole(tuple(parts), present):
        return tuple(parts)
    held = {part.addr: part.layers for part in parts if part.addr in present}
    order = sorted(present.values(), key=lambda node: (held.get(node.addr, node.holds or ()), node.addr))
    return _spread(order, held, layers)


def relieve(chain: Chain, present: Present) -> Chain:
    """The chain with a spare whose GPU is well in place of each sick node, where one can take its layers."""
    parts = list(chain)
    for index, part in enumerate(parts):
        if part.addr in present and present[part.addr].sick:
            spares = [
                node for node in _spares(parts, present) if not node.sick and node.can_serve(part.layers)
            ]
            if spares:
                best = min(
                    spares,
                    key=lambda one: (one.holds != part.layers, not one.loaded, one.covers != part.addr),
                )
                parts[index] = best.placed(part.layers)
    return tuple(parts)


def _spread(order: Sequence[Candidate], held: Mapping[str, Range], layers: int) -> Chain | None:
    """Cut the layers anew over nodes in this order. Squares share the extra layers out evenly."""
    best: dict[int, tuple[float, Chain]] = {0: (0.0, ())}  # by the first layer not yet placed
    for node in order:
        first, end = held.get(node.addr, (0, 0))
        reached = {stop: (cost + (end - first) ** 2, parts) for stop, (cost, parts) in best.items()}
        for start, (cost, parts) in best.items():
            for stop in range(start + 1, layers + 1):
                total = cost + (stop - start - (end - first)) ** 2 + ((start, stop) != node.holds)
                if total < reached.get(stop, (math.inf,))[0] and node.can_serve((start, stop)):
                    reached[stop] = (total, (*parts, node.placed((start, stop))))
        best = reached
    return best[layers][1] if layers in best else None


def standby_layers(chain: Chain, present: Present, homes: Mapping[str, Range]) -> dict[str, Range]:
    """What each spare should load: the stage it already copies, else the largest uncovered that it fits."""
    ranges, spares = [part.layers for part in chain], _spares(chain, present)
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
