"""Who serves what in this run: the deployed layout where it still holds, and else a new one."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...module_utils.findings import Finding, Refusal, refuse
from ...module_utils.model.architecture import Architecture
from ..config import Cluster
from ..probe.skipping import skipping
from .advice import warnings_on
from .kept import Record, kept_layout
from .machines import Facts, machines_of
from .placement import Layout, Placement
from .stage import service_on
from .summary import summary_of


@dataclass(frozen=True)
class Seating:
    placement: Placement
    layout: Layout
    kept: bool
    left_out: Mapping[str, Finding]  # the warning on each discovered host that is skipped

    @classmethod
    def of(
        cls,
        cluster: Cluster,
        architecture: Architecture,
        reports: Facts,
        surveys: Facts,
        records: Collection[Record],
        left_out: Mapping[str, Finding],
    ) -> Seating:
        """`records` are the deployed ones, the most trusted first."""
        assert cluster.pipeline and cluster.controller
        nodes = tuple(node for node in cluster.pipeline.nodes if node.host not in left_out)
        surveys = {name: survey for name, survey in surveys.items() if name not in left_out}
        running = {
            node.addr: ((survey["manifest"] or {}).get("placement") or {"stages": {}})["stages"].get(
                node.addr, {}
            )
            for node in nodes
            if (survey := surveys.get(node.host)) and survey["agents"].get(service_on(node), {}).get("child")
        }
        held = {addr: (entry["gpu"], entry["vram"]) for addr, entry in running.items() if entry.get("gpu")}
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

    def to_json(self) -> dict[str, Any]:
        skipped = [finding.on(host) for host, finding in self.left_out.items()]
        warnings = [*skipped, *warnings_on(self.placement, self.layout.stages)]
        return {
            **summary_of(self.placement, self.layout),
            "kept": self.kept,
            "left_out": sorted(self.left_out),
            "advice": [finding.to_json() for finding in warnings],
        }


def absentees(
    cluster: Cluster, reports: Facts, outside: Collection[str], record: Record | None
) -> dict[str, Finding]:
    """A discovered host outside --limit stays in or out as it is deployed; before that, as its probe says."""
    absent = {}
    for name in (host.name for host in cluster.hosts if host.optional and host.name in outside):
        addrs = {node.addr for node in cluster.nodes_on(name)}
        if not (
            addrs & {*record["stages"], *record["unused"]} if record else reports.get(name, {}).get("ready")
        ):
            fault = Finding(
                "unreachable", "It is outside --limit, and has not joined.", "Run without --limit."
            )
            absent[name] = skipping(name, fault)
    return absent
