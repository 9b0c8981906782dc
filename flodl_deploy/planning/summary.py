"""What `fdl-deploy plan` tells the user of a layout: its table and its warnings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from flodl_modules.module_utils.base.findings import WARNING, Finding
from flodl_modules.module_utils.model.architecture import embedding_of
from flodl_modules.module_utils.model.memory import CACHE_BLOCK, cache_numbers

from .capacity import Stage
from .placement import Layout, Placement
from .records import Plan


def summary_of(placement: Placement, layout: Layout) -> Plan:
    """The part of the plan that `fdl-deploy plan` shows."""
    pipeline, capacity, stages = placement.pipeline, placement.capacity, layout.stages
    rows: list[dict[str, Any]] = []
    for stage in stages:
        ram, vram = capacity.budgets(stage, stages)
        apart = bool(stage.vram) and not capacity.is_unified(stage.node)
        memory = {"ram": (capacity.drawn(stage), ram), **({"vram": (stage.vram, vram)} if apart else {})}
        known = stage.node.host in capacity.machines
        rows.append(
            {
                **stage.to_json(),
                "bytes": stage.bytes,
                "gpu_layers": stage.gpu_layers,
                "cards": [{"name": card.name, "layers": card.layers} for card in stage.cards],
                "cache_tokens": 0
                if embedding_of(placement.architecture)
                else (stage.blocks or 0) * CACHE_BLOCK,
                "memory": {
                    kind: {"need": need, "budget": int(budget) if known and budget < math.inf else None}
                    for kind, (need, budget) in memory.items()
                },
                "secs": None,
            }
        )
    active = [stage for stage in stages if not stage.covers]
    token_secs = None
    if active and pipeline.needs_speeds and all(stage.node.host in capacity.machines for stage in active):
        timings = placement.timings([stage.node for stage in active])
        times = timings.times(active)
        for row, time in zip(rows, times, strict=False):
            row["secs"] = time / 1e9
        token_secs = (sum(times) + timings.hop(active[-1].node.host, capacity.controller)) / 1e9
    nodes = {node.addr: node for node in placement.nodes}
    lowered = (s.node.precision for s in stages if s.node.precision != nodes[s.node.addr].precision)
    return {
        "policy": pipeline.policy,
        "optimize": pipeline.optimize,
        "aim": pipeline.aim,
        "context": placement.context,
        "max_requests": pipeline.max_requests,
        "cache_tokens": min((row["cache_tokens"] for row in rows if not row["covers"]), default=None),
        "ladder": next(lowered, None),
        "token_secs": token_secs,
        "stages": rows,
        "unused": [
            {"addr": addr, "host": node.host, "reason": layout.unused[addr]}
            for addr, node in nodes.items()
            if addr in layout.unused
        ],
    }


def warnings_on(placement: Placement, stages: Sequence[Stage]) -> list[Finding]:
    checks = (_standby_warnings, _seed_warnings, _memory_warnings) if stages else ()
    return list(dict.fromkeys(finding for check in checks for finding in check(placement, stages)))


def _standby_warnings(placement: Placement, stages: Sequence[Stage]) -> Iterator[Finding]:
    nodes = {stage.node.addr: stage.node for stage in stages}
    for spare, node in ((stage.node, nodes[stage.covers]) for stage in stages if stage.covers):
        if node.host == placement.capacity.controller and not placement.capacity.standby:
            cause = (
                f"The controller shares {node.host} with {node.addr}, which has a standby. "
                "If that host fails, nothing is left to call the standby in."
            )
            fix = "Set deploy.controller to a host that runs no stage, or add deploy.standby_controller."
            yield Finding("controller-shares-host", cause, fix, WARNING)
        if spare.host == node.host:
            cause = (
                f"The standby {spare.addr} shares {node.host} with {node.addr}, so one fault can take both."
            )
            yield Finding("standby-shares-host", cause, "Put the standby on another host.", WARNING)
        if spare.precision != node.precision:
            cause = (
                f"The standby {spare.addr} has precision {spare.precision} and {node.addr} has "
                f"{node.precision}, so answers may change at a failover."
            )
            yield Finding("standby-precision", cause, "Give both the same precision.", WARNING)


def _seed_warnings(placement: Placement, stages: Sequence[Stage]) -> Iterator[Finding]:
    last = [stage.node for stage in stages if not stage.covers][-1]
    for node in placement.nodes:
        if node.role != "draining" and node.rng_seed not in (placement.pipeline.rng_seed, last.rng_seed):
            cause = f"The rng_seed of {node.addr} is not used: only the last stage, {last.addr}, samples."
            yield Finding("seed-unused", cause, "Move it to that node, or to pipeline.rng_seed.", WARNING)


def _memory_warnings(placement: Placement, stages: Sequence[Stage]) -> Iterator[Finding]:
    shape, given = placement.architecture, placement.pipeline.kv_bytes_per_layer_token
    width = max(stage.node.number_format.cache_width for stage in stages)
    if given is not None and given < (real := cache_numbers(shape, 0, shape.layers) * width // shape.layers):
        cause = (
            f"kv_bytes_per_layer_token is {given}, and this model's cache takes {real}, "
            "so the plan counts the latter."
        )
        yield Finding("cache-underestimated", cause, "Remove it, or lower the context instead.", WARNING)
    for stage in stages:
        if stage.gpu_layers == 0:
            cause = f"Not one layer of {stage.node.addr} fits its GPU, so all go on the CPU."
            fix = "Free the GPU's memory, raise max_ram_gb, or lower the precision or the context."
            yield Finding("gpu-unused", cause, fix, WARNING)
