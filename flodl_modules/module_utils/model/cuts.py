"""Where a model may be cut between two stages, or between two devices of one."""

from __future__ import annotations

import bisect
from typing import Sequence

from .architecture import Architecture
from .description import Description


def cuts_of(arch: Architecture) -> Sequence[int]:
    """The layers at which a range may start or stop, in order. Layers that share state stay together."""
    return [0, *arch.cuts] if isinstance(arch, Description) else range(arch.layers + 1)


def has_equal_layers(arch: Architecture) -> bool:
    """Whether a range's size follows from its length, and from whether it is the first or the last."""
    return not isinstance(arch, Description) and len(set(arch.sizes[:-2])) < 2


def cut_before(arch: Architecture, layer: int) -> int:
    """The last cut that is not past this layer."""
    cuts = cuts_of(arch)
    return cuts[bisect.bisect_right(cuts, layer) - 1]


def uncut_ranges(arch: Architecture) -> list[tuple[int, int]]:
    """The ranges of several layers that must stay together."""
    cuts = cuts_of(arch)
    return [(start, stop) for start, stop in zip(cuts, cuts[1:]) if stop - start > 1]
