"""What a user should know of a plan that will work."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...module_utils.findings import WARNING, Finding
from ...module_utils.model.precision import parse_precision
from .placement import Placement
from .stage import Stage


def warnings_on(placement: Placement, stages: Sequence[Stage]) -> list[Finding]:
    if not stages:
        return []
    found = [
        *_standbys(stages, placement.room.controller),
        *_seeds(placement, stages),
        *_memory(placement, stages),
    ]
    return list(dict.fromkeys(found))


def _standbys(stages: Sequence[Stage], controller: str | None) -> Iterator[Finding]:
    nodes = {stage.node.addr: stage.node for stage in stages}
    for spare, node in ((stage.node, nodes[stage.covers]) for stage in stages if stage.covers):
        if node.host == controller:
            cause = (
                f"The controller shares {node.host} with {node.addr}, which has a standby. "
                "If that host fails, nothing is left to call the standby in."
            )
            fix = "Set deploy.controller to a host that runs no stage."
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


def _seeds(placement: Placement, stages: Sequence[Stage]) -> Iterator[Finding]:
    last = [stage.node for stage in stages if not stage.covers][-1]
    for node in placement.nodes:
        if node.role != "draining" and node.rng_seed not in (placement.pipeline.rng_seed, last.rng_seed):
            cause = f"The rng_seed of {node.addr} is not used: only the last stage, {last.addr}, samples."
            yield Finding("seed-unused", cause, "Move it to that node, or to pipeline.rng_seed.", WARNING)


def _memory(placement: Placement, stages: Sequence[Stage]) -> Iterator[Finding]:
    shape, given = placement.architecture, placement.pipeline.kv_bytes_per_layer_token
    width = max(parse_precision(stage.node.precision).cache_width for stage in stages)
    if given is not None and given < (real := 2 * shape.kv_heads * shape.head_dim * width):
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
