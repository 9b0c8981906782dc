"""Decides which node serves which layers: as deployed if that still holds, else by a new placement."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse
from flodl_modules.module_utils.base.records import PlacementRecord, Reports, Surveys
from flodl_modules.module_utils.model.architecture import Architecture

from ..config import Cluster
from .cache import with_caches
from .deployed import held_cards, running_stages
from .layout_record import kept_layout
from .machines import Machine, machines_of
from .placement import Layout, Placement
from .records import Plan
from .summary import summary_of, warnings_on


@dataclass(frozen=True)
class Assignment:
    """A run's layout. `kept` says whether that is the deployed one."""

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
        draft: Architecture | None = None,
        shared: Mapping[str, Machine] | None = None,
    ) -> Assignment:
        """Keep the first of the deployed `records` that still holds, or else place the layers anew.

        `shared` is what other pipelines leave of the machines.
        """
        assert cluster.pipeline and cluster.controller
        nodes = tuple(node for node in cluster.pipeline.nodes if node.host not in left_out)
        surveys = {name: survey for name, survey in surveys.items() if name not in left_out}
        running = running_stages(nodes, surveys)
        held = held_cards(nodes, surveys, running)
        known = {node.addr for node in nodes}
        # A standby whose node is skipped copies whichever stage is the largest.
        nodes = tuple(n if n.standby_for in known else replace(n, standby_for=None) for n in nodes)
        machines = shared or machines_of(nodes, reports, surveys, held)
        pipeline = replace(cluster.pipeline, nodes=nodes)
        standby = cluster.controller.standby.host if cluster.controller.standby else None
        placement = Placement(pipeline, architecture, machines, cluster.controller.host, draft, standby)
        if not cluster.pipeline.nodes:  # all its nodes dial in, and the controller places them
            return cls(placement, Layout([], {}), False, left_out)
        unmoved = shared or machines_of(nodes, reports, surveys, held, keeping=held)
        deployed = Placement(pipeline, architecture, unmoved, cluster.controller.host, draft, standby)
        for record in records:
            if layout := kept_layout(deployed, record, running):
                return cls(deployed, layout, True, left_out)
        if unknown := sorted({node.host for node in nodes if node.role != "draining"} - set(machines)):
            cause = f"A new plan needs the probe of every node's host, and {', '.join(unknown)} gave none."
            fix = "Bring it back (see `fdl-deploy probe`), or take it out of the file."
            raise refuse("unreachable", cause, fix).on(*unknown)
        try:
            if all(node.role == "standby" for node in nodes):
                cause = "No node is active: every discovered host was skipped."
                raise refuse("no-nodes", cause, "Mend one of them, or list a node.")
            layout = placement.place()
        except Refusal as refusal:  # a skipped host may come back
            findings = [*refusal.findings, *left_out.values()]
            raise Refusal(findings, permanent=refusal.permanent and not left_out) from None
        before = next((record["stages"] for record in records), {})
        stages = with_caches(placement.capacity, layout.stages, before)
        return cls(placement, replace(layout, stages=stages), False, left_out)

    def to_json(self) -> Plan:
        skipped = [finding.on(host) for host, finding in self.left_out.items()]
        warnings = [*skipped, *warnings_on(self.placement, self.layout.stages)]
        return {
            **summary_of(self.placement, self.layout),
            "kept": self.kept,
            "left_out": sorted(self.left_out),
            "advice": [finding.to_json() for finding in warnings],
        }
