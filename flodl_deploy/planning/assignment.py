"""Who serves what in this run, the deployed layout or a new one, and what `plan` says of it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flodl_modules.module_utils.base.findings import WARNING, Finding, Refusal, refuse
from flodl_modules.module_utils.base.records import Manifest, PlacedStage, PlacementRecord, Reports, Surveys
from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.precision import parse_precision

from ..config import Cluster
from .kept import kept_layout
from .machines import machines_of
from .placement import Layout, Placement
from .records import Plan
from .skipping import skipping
from .stage import Stage, service_on


def summary_of(placement: Placement, layout: Layout) -> Plan:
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
    if active and pipeline.needs_speeds and all(stage.node.host in capacity.machines for stage in active):
        clock = placement.clock([stage.node for stage in active])
        times = clock.times(active)
        for row, time in zip(rows, times, strict=False):
            row["secs"] = time / 1e9
        token_secs = (sum(times) + clock.hop(active[-1].node.host, capacity.controller)) / 1e9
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


def warnings_on(placement: Placement, stages: Sequence[Stage]) -> list[Finding]:
    if not stages:
        return []
    found = [
        *_standbys(stages, placement.capacity.controller),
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


@dataclass(frozen=True)
class Assignment:
    placement: Placement
    layout: Layout
    kept: bool
    left_out: Mapping[str, Finding]  # the warning on each discovered host that is skipped

    @classmethod
    def of(
        cls,
        cluster: Cluster,
        architecture: Architecture,
        reports: Reports,
        surveys: Surveys,
        records: Collection[PlacementRecord],
        left_out: Mapping[str, Finding],
    ) -> Assignment:
        """`records` are the deployed ones, the most trusted first."""
        assert cluster.pipeline and cluster.controller
        nodes = tuple(node for node in cluster.pipeline.nodes if node.host not in left_out)
        surveys = {name: survey for name, survey in surveys.items() if name not in left_out}
        running = {
            node.addr: _deployed_stage(survey["manifest"], node.addr)
            for node in nodes
            if (survey := surveys.get(node.host)) and survey["agents"].get(service_on(node), {}).get("child")
        }
        held = {addr: (one["gpu"], one["vram"]) for addr, one in running.items() if one and one["gpu"]}
        known = {node.addr for node in nodes}
        # A standby whose node is skipped copies whichever stage is the largest.
        nodes = tuple(n if n.standby_for in known else replace(n, standby_for=None) for n in nodes)
        machines = machines_of(nodes, reports, surveys, held)
        pipeline = replace(cluster.pipeline, nodes=nodes)
        placement = Placement(pipeline, architecture, machines, cluster.controller.host)
        if not cluster.pipeline.nodes:  # all its nodes dial in, and the controller places them
            return cls(placement, Layout([], {}), False, left_out)
        for record in records:
            if layout := kept_layout(placement, record, running):
                return cls(placement, layout, True, left_out)
        if unknown := sorted({node.host for node in nodes if node.role != "draining"} - set(machines)):
            cause = f"A new plan needs the probe of every node's host, and {', '.join(unknown)} gave none."
            fix = "Bring it back (see `fdl-deploy probe`), or take it out of the file."
            raise refuse("unreachable", cause, fix).on(*unknown)
        try:
            if all(node.role == "standby" for node in nodes):
                cause = "No node is active: every discovered host was skipped."
                raise refuse("no-nodes", cause, "Mend one of them, or list a node.")
            return cls(placement, placement.place(), False, left_out)
        except Refusal as refusal:  # a skipped host may come back
            findings = [*refusal.findings, *left_out.values()]
            raise Refusal(findings, permanent=refusal.permanent and not left_out) from None

    def to_json(self) -> Plan:
        skipped = [finding.on(host) for host, finding in self.left_out.items()]
        warnings = [*skipped, *warnings_on(self.placement, self.layout.stages)]
        return {
            **summary_of(self.placement, self.layout),
            "kept": self.kept,
            "left_out": sorted(self.left_out),
            "advice": [finding.to_json() for finding in warnings],
        }


def _deployed_stage(manifest: Manifest | None, addr: str) -> PlacedStage | None:
    placement = manifest.get("placement") if manifest else None
    return placement["stages"].get(addr) if placement else None


def absentees(
    cluster: Cluster, reports: Reports, outside: Collection[str], record: PlacementRecord | None
) -> dict[str, Finding]:
    """A discovered host outside --limit stays in or out as it is deployed; before that, as its probe says."""
    absent = {}
    for name in (host.name for host in cluster.hosts if host.optional and host.name in outside):
        addrs = {node.addr for node in cluster.nodes_on(name)}
        ready = name in reports and reports[name].get("ready")
        if not (addrs & {*record["stages"], *record["unused"]} if record else ready):
            fault = Finding(
                "unreachable", "It is outside --limit, and has not joined.", "Run without --limit."
            )
            absent[name] = skipping(name, fault)
    return absent
