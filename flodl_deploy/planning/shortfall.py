"""Why a model does not fit, and the changes that have been checked to make it fit."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from flodl_modules.module_utils.base.findings import gb
from flodl_modules.module_utils.model.precision import parse_precision

from .capacity import Capacity, Limit, Stage
from .fitting import Fitting, Lineup
from .split import Aim

NARROWER = tuple(map(parse_precision, ("bf16", "int8", "int4")))  # those that a fix may suggest
GRAIN = 10**7  # bytes; amounts to add are rounded up to this
ENDLESS = 2**100
CONTEXT_GRAIN = 64
LISTED = 6


def fits(capacity: Capacity, lineup: Lineup) -> bool:
    return bool(Fitting(capacity, lineup).stages())


def nearest_miss(capacity: Capacity, lineup: Lineup) -> list[Stage]:
    """The split with the least worst excess, and then the least in all. Empty if the pins allow none."""
    low, high = 0.0, float(GRAIN)
    while not (found := Fitting(capacity, lineup, slack=high).stages()):
        if high > ENDLESS:
            return []
        low, high = high, high * max(4, high / 1e12)
    while high - low > max(GRAIN / 4, high / 32):
        slack = (low + high) / 2
        if closer := Fitting(capacity, lineup, slack=slack).stages():
            found, high = closer, slack
        else:
            low = slack

    def weigh(index: int, site: int, start: int, stop: int) -> tuple[int, int]:
        node = lineup.active[index]
        size, excess = capacity.draw(node, start, stop)
        return 0, int(max(excess, size - capacity.ram_of(node), 0)) * ENDLESS + size

    if any(not node.standby_for for node in lineup.standbys):
        return found
    return Fitting(capacity, lineup, Aim(weigh), slack=high).stages() or found


def explain(capacity: Capacity, lineup: Lineup, miss: Sequence[Stage]) -> tuple[str, str]:
    """The end of a sentence that says by how much the model does not fit, and the fix."""
    limits = sorted(capacity.exceeded(miss), key=lambda limit: -limit.excess)
    short: dict[tuple[str, ...], float] = {}
    for limit in limits:  # RAM that exceeds both the cap and what is free is lacking once
        short.setdefault(
            (*(node.addr for node in limit.nodes), str(limit.kind == "vram"), limit.card), limit.excess
        )
    details = _some([_described(limit, miss) for limit in limits], "; ")
    more = _some([_amount(limit) for limit in limits], " and ")
    changes = "; ".join([*_changes(capacity, lineup, limits), more])
    return f"by {gb(sum(short.values()))}: {details}", f"Any one of these makes it fit: {changes}."


def _some(texts: Sequence[str], joint: str) -> str:
    rest = [f"the like for {len(texts) - LISTED} more"] if len(texts) > LISTED else []
    return joint.join([*texts[:LISTED], *rest])


def _described(limit: Limit, miss: Sequence[Stage]) -> str:
    stages = [stage for stage in miss if stage.node in limit.nodes]
    who = " and ".join(
        "{} ({}layers {}:{})".format(s.node.addr, "standby, " * bool(s.covers), *s.layers) for s in stages
    )
    allows = gb(max(0, limit.allows))
    bound = {
        "cap": f"max_ram_gb allows {allows}",
        "vram": f"its {_card(limit)} has {allows} free",
        "ram": f"{_hosts(limit)} can spare {allows} of RAM",
    }
    return f"{who} would need {gb(limit.need)}, and {bound[limit.kind]}"


def _card(limit: Limit) -> str:
    return f"card {limit.card}" if limit.card else "GPU"


def _hosts(limit: Limit) -> str:
    hosts = list(dict.fromkeys(node.host for node in limit.nodes))
    return hosts[0] if len(hosts) == 1 else f"the one machine behind {' and '.join(hosts)}"


def _amount(limit: Limit) -> str:
    more = gb(math.ceil(limit.excess / GRAIN) * GRAIN)
    if limit.kind == "cap":
        return f"raise max_ram_gb of {limit.nodes[0].addr} to {(limit.need // GRAIN + 1) * GRAIN / 1e9:g}"
    if limit.kind == "vram":
        return f"give the {_card(limit)} of {limit.nodes[0].addr} {more} more free memory"
    return f"give {_hosts(limit)} {more} more free RAM"


def _changes(capacity: Capacity, lineup: Lineup, limits: Sequence[Limit]) -> Iterator[str]:
    """Each change of one setting that is found to make the model fit."""
    load, controllers = capacity.load, (capacity.controller, capacity.standby)

    def fits_with(**changes: int | None) -> bool:
        changed = replace(load, **changes)  # type: ignore[arg-type]
        return fits(Capacity(changed, capacity.machines, capacity.reserve, *controllers), lineup)

    narrowed = ((precision.name, lineup.at_most(precision)) for precision in NARROWER)
    if name := next((name for name, other in narrowed if other != lineup and fits(capacity, other)), None):
        yield f"set precision: {name}, or add it to precision_ladder"
    contexts = range(CONTEXT_GRAIN, load.context, CONTEXT_GRAIN)
    if contexts and fits_with(context=contexts[0]):
        over = bisect.bisect_left(contexts, True, lo=1, key=lambda context: not fits_with(context=context))
        yield f"lower placement.objective.context from {load.context} to {contexts[over - 1]}"
    counts = range(1, load.max_requests)
    if counts and fits_with(max_requests=1):
        over = bisect.bisect_left(counts, True, lo=1, key=lambda count: not fits_with(max_requests=count))
        yield f"lower max_requests from {load.max_requests} to {counts[over - 1]}"
    if load.draft and fits_with(draft=None):
        yield "remove draft_model"
    reserve = (capacity.reserve - limits[0].excess) // GRAIN * GRAIN
    if reserve >= 0 and fits(Capacity(load, capacity.machines, reserve, *controllers), lineup):
        yield f"lower reserve_ram_gb from {capacity.reserve / 1e9:g} to {reserve / 1e9:g}"
    spilling = [
        replace(n, devices=(*n.devices, "cpu")) if "cpu" not in n.devices else n for n in lineup.active
    ]
    if tuple(spilling) != lineup.active and fits(capacity, replace(lineup, active=tuple(spilling))):
        yield "add +cpu to each GPU node's device"
