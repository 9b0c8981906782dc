"""A layout as `plan` shows it. Free memory and speeds show here, and never enter a manifest."""

from __future__ import annotations

import math
from typing import Any

from .placement import Layout, Placement


def summary_of(placement: Placement, layout: Layout) -> dict[str, Any]:
    pipeline, room, stages = placement.pipeline, placement.room, layout.stages
    rows = []
    for stage in stages:
        ram, vram = room.budgets(stage, stages)
        apart = bool(stage.vram) and not room.is_unified(stage.node)
        memory = {"ram": (room.drawn(stage), ram), **({"vram": (stage.vram, vram)} if apart else {})}
        known = stage.node.host in room.machines
        rows.append(
            {
                **stage.to_json(),
                "gpu_layers": stage.gpu_layers,
                "memory": {
                    kind: {"need": need, "budget": int(budget) if known and budget < math.inf else None}
                    for kind, (need, budget) in memory.items()
                },
                "secs": None,
            }
        )
    active = [stage for stage in stages if not stage.covers]
    token_secs = None
    if active and pipeline.needs_speeds and all(stage.node.host in room.machines for stage in active):
        clock = placement.clock([stage.node for stage in active])
        times = clock.times(active)
        for row, time in zip(rows, times, strict=False):
            row["secs"] = time / 1e9
        token_secs = (sum(times) + clock.hop(active[-1].node.host, room.controller)) / 1e9
    nodes = {node.addr: node for node in placement.nodes}
    lowered = (s.node.precision for s in stages if s.node.precision != nodes[s.node.addr].precision)
    return {
        "policy": pipeline.policy,
        "optimize": pipeline.optimize,
        "aim": pipeline.aim,
        "context": placement.context,
        "max_requests": pipeline.max_requests,
        "ladder": next(lowered, None),
        "token_secs": token_secs,
        "stages": rows,
        "unused": [
            {"addr": addr, "host": node.host, "reason": layout.unused[addr]}
            for addr, node in nodes.items()
            if addr in layout.unused
        ],
    }
