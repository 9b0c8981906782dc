"""Sizes each stage's KV cache from the memory that the placed layers leave.

A stage could not tell what its neighbours will take, as RAM is committed late. The layout's record keeps the
size: free memory varies, so one computed anew would restart stages at each `up`.
"""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import replace

from flodl_modules.module_utils.base.records import PlacedStage
from flodl_modules.module_utils.model.memory import RAM_SHARE, VRAM_SHARE, pool_sizes

from .capacity import Capacity, Limit, Stage

SHARES = {"cap": 1.0, "ram": RAM_SHARE, "vram": VRAM_SHARE}  # of what is left under each kind of limit


def with_caches(
    capacity: Capacity, stages: Sequence[Stage], deployed: Mapping[str, PlacedStage]
) -> list[Stage]:
    """The stages with their `blocks`.

    A request needs its blocks on every serving stage, so these all get as many. Standbys get that too if
    there is room, but one that is short of memory holds nobody back.
    """
    sizes = pool_sizes(capacity.load.context, capacity.load.max_requests)
    floors = capacity.limits(stages)

    def grown(base: Sequence[Stage], standbys: bool) -> list[Stage]:
        def at(blocks: int) -> list[Stage]:
            return [replace(one, blocks=blocks) if standbys or not one.covers else one for one in base]

        def too_large(blocks: int) -> bool:
            return any(
                limit.need - floor.need > SHARES[limit.kind] * max(0, floor.allows - floor.need)
                for floor, limit in zip(floors, limits_with_caches(capacity, at(blocks)), strict=True)
            )

        return at(sizes[bisect.bisect_left(sizes, True, key=too_large) - 1])

    def as_deployed(stage: Stage) -> Stage:
        """A new size restarts a stage, which is worth it only for a much larger cache."""
        entry = deployed.get(stage.node.addr)
        blocks = entry.get("blocks", 0) if entry and tuple(entry["layers"]) == stage.layers else 0
        assert stage.blocks
        return replace(stage, blocks=blocks) if blocks in sizes and 3 * blocks > 2 * stage.blocks else stage

    fresh = grown(grown(stages, standbys=True), standbys=False)
    kept = list(map(as_deployed, fresh))
    return fresh if any(limit.excess for limit in limits_with_caches(capacity, kept)) else kept


def limits_with_caches(capacity: Capacity, stages: Sequence[Stage]) -> list[Limit]:
    """Every limit on these stages, with what they take of it once their caches are full."""
    return capacity.limits([capacity.sized(stage, stage.blocks) for stage in stages])
