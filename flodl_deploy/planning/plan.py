"""Makes the plan of a cluster's pipelines from the file, the probes and the surveys."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from flodl_modules.module_utils.base.files import canonical
from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.module_utils.base.progress import Say
from flodl_modules.module_utils.base.records import Manifest, Reports, Surveys
from flodl_modules.module_utils.install.release import CONTROLLER, pipelines_in

from ..config import Cluster, Host, Pipeline
from ..supply.models.model import Model
from ..supply.models.shares import Share, is_direct
from ..supply.models.source import Source
from ..supply.requirements import stage_needs
from ..supply.target import Target
from .assignment import Assignment
from .deployed import deployed_manifests, placed_in, records_in, skipped_outside_limit
from .layout_record import record_of
from .machines import Machine, machines_of
from .manifest import Blueprint
from .merging import merge, replaced
from .model_checks import check_draft, check_formats
from .placement import context_of
from .records import HostPlan, Plan
from .sharing import assign_together
from .skipping import skipping
from .work import Work, schedule


@dataclass(frozen=True)
class _Opened:
    """A pipeline whose models have been opened. `cluster` has it alone."""

    cluster: Cluster
    source: Source
    drafts: Source | None

    @property
    def pipeline(self) -> Pipeline:
        return self.cluster.pipelines[0]

    @property
    def model(self) -> Model:
        return self.source.model

    @property
    def draft(self) -> Model | None:
        return self.drafts.model if self.drafts else None

    def shares(self, units: Sequence[str]) -> list[Share]:
        """Those of a node's missing units that its host downloads itself, for each model."""
        supply = self.cluster.supply
        sources = [one for one in (self.source, self.drafts) if one and is_direct(one, supply)]
        return [Share(one, own, supply) for one in sources if (own := one.model.own(units))]

    def to_json(self) -> Plan:
        model, draft = self.model, self.draft
        return {
            "key": self.pipeline.key,
            "names": list(self.pipeline.served_as),
            "model": {"name": model.name, "commit": model.commit, "layers": model.architecture.layers},
            "draft_model": {"name": draft.name, "commit": draft.commit} if draft else None,
        }


@dataclass(frozen=True)
class Planner:
    cluster: Cluster
    reports: Reports  # of the hosts that answered
    surveys: Surveys
    playing: Collection[str]  # the hosts that this run may change
    say: Say
    left_out: Mapping[str, Finding] = field(default_factory=dict)  # the discovered hosts that failed
    scratch: Path | None = None  # stands in for the cache in check mode

    def plan(self, token: str, api_key_check: str | None = None) -> Plan:
        """The whole plan. `token` is a fingerprint, and `api_key_check` a digest of the user's API key."""
        opened = self._open_all()
        assignments = self._assignments(opened)
        blueprints = [
            Blueprint(
                one.cluster,
                one.model,
                own.layout.stages,
                own.placement.context,
                record_of(own.placement, own.layout),
                token,
                api_key_check,
                one.draft,
                [stage for other in assignments if other is not own for stage in other.layout.stages],
            )
            for one, own in zip(opened, assignments, strict=True)
        ]
        machines, works, parts = assignments[0].placement.capacity.machines, {}, {}
        for host in self.cluster.hosts:
            if host.name in self.playing and (part := _parts_on(host.name, blueprints)):
                parts[host.name] = part
                try:
                    works[host.name] = self._work(
                        [blueprints[at] for at in part],
                        [opened[at] for at in part],
                        host,
                        machines[host.name],
                    )
                except Refusal as refusal:
                    if not host.optional:
                        raise refusal.on(host.name) from None
                    left_out = {**self.left_out, host.name: skipping(host.name, refusal.findings[0])}
                    return replace(self, left_out=left_out).plan(token, api_key_check)
        self._check(blueprints, works)
        plan = schedule(works, {name: self.surveys[name] for name in self.playing})
        for name, work in plan["hosts"].items():
            work["pipelines"] = parts[name]
        supplies = _supplies(opened, plan["hosts"].values(), self._control_bytes(works))
        pipelines: list[Plan] = [
            {**one.to_json(), **assignment.to_json(), **supply}
            for one, assignment, supply in zip(opened, assignments, supplies, strict=True)
        ]
        controllers = [one.host for one in blueprints[0].controller.each if one.host in works]
        witness = next(iter([*controllers, *works]), None)
        advice = {canonical(finding): finding for one in pipelines for finding in one["advice"]}
        for name in works:
            warnings = (share.warning(name) for shares in works[name].shares.values() for share in shares)
            advice |= {canonical(one.to_json()): one.to_json() for one in warnings if one}
        return {
            **pipelines[0],
            "pipelines": pipelines,
            "stages": [stage for one in pipelines for stage in one["stages"]],
            "unused": [node for one in pipelines for node in one["unused"]],
            "advice": list(advice.values()),
            "checking": {
                name: checks
                for name, work in works.items()
                if (checks := work.checks(starts=self.cluster.until != "ready"))
            },
            **plan,
            "retired": list(blueprints[0].pipeline.retired),
            "keeps_controller": not any(work.restarts(CONTROLLER) for work in works.values()),
            "replaced": [
                addr for one in works.values() for addr in replaced(one.manifest, one.survey["manifest"])
            ],
            "witness": witness,
            "controllers": controllers,
        }

    def environments(self) -> Plan:
        """A plan that only builds environments: while a host is dead, the layers cannot be placed."""
        machines = machines_of(self.cluster.nodes, self.reports, self.surveys, {})
        hosts: dict[str, HostPlan] = {}
        for name in (name for name in self.playing if self.cluster.nodes_on(name)):
            needs = stage_needs(name, list(machines[name].gpus.values()))
            work = Work(name, cast(Manifest, {"nodes": {}}), self.surveys[name], needs)
            if obstacles := list(work.obstacles()):
                raise Refusal(obstacles).on(name)
            hosts[name] = {**work.to_json(), "stage": False}
        return {"hosts": hosts}

    def _open_all(self) -> list[_Opened]:
        """Copies share their sources. A running model keeps its commit when the branch moves on."""
        deployed = [
            one for found in deployed_manifests(self.cluster, self.surveys) for one in pipelines_in(found)
        ]
        sources: dict[tuple[str, str | None], Source] = {}
        opened = []
        for pipeline in self.cluster.pipelines:
            cluster, wanted = self.cluster.with_pipelines(pipeline), (pipeline.model, pipeline.revision)
            if wanted not in sources:
                same = [one for one in deployed if (one["model"]["name"], one["model"]["revision"]) == wanted]
                commit, files = (same[0]["model"]["commit"], same[0]["model_files"]) if same else (None, {})
                sources[wanted] = Source.open(cluster, self.say, commit, scratch=self.scratch, deployed=files)
            model, known = sources[wanted].model, (one["draft"] for one in deployed if "draft" in one)
            commit = next((one["commit"] for one in known if one["name"] == pipeline.draft_model), None)
            if drafts := Source.open_draft(cluster, self.say, commit, scratch=self.scratch):
                check_draft(model, drafts.model, context_of(pipeline, model.architecture))
            nodes = tuple(node.for_checkpoint(model.is_quantized) for node in pipeline.nodes)
            for one in filter(None, (sources[wanted], drafts)):
                check_formats(one.model, nodes)
            cluster = cluster.with_pipelines(replace(pipeline, nodes=nodes))
            opened.append(_Opened(cluster, sources[wanted], drafts))
        return opened

    def _assignments(self, opened: Sequence[_Opened]) -> list[Assignment]:
        deployed = list(map(records_in, deployed_manifests(self.cluster, self.surveys)))
        outside = {host.name for host in self.cluster.hosts} - {*self.playing, *self.left_out}
        left_out = {
            **self.left_out,
            **skipped_outside_limit(self.cluster, self.reports, outside, next(filter(None, deployed), [])),
        }

        def assign(one: _Opened, shared: Mapping[str, Machine] | None) -> Assignment:
            addrs, shape = {node.addr for node in one.cluster.nodes}, one.model.architecture
            records = [record for records in deployed for record in records if addrs & placed_in(record)]
            draft = one.draft.architecture if one.draft else None
            return Assignment.of(
                one.cluster, shape, self.reports, self.surveys, records, left_out, draft, shared
            )

        pipelines = [(one.pipeline, functools.partial(assign, one)) for one in opened]
        return assign_together(pipelines, self.reports, self.surveys, left_out)

    def _work(
        self, blueprints: Sequence[Blueprint], opened: Sequence[_Opened], host: Host, machine: Machine
    ) -> Work:
        """`blueprints` and `opened` are those of the pipelines that the host has a part in."""
        survey = self.surveys[host.name]
        needs = max(blueprints, key=lambda one: bool(one.stages_on(host.name))).needs(host.name, machine)
        manifest = merge([one.manifest(host, machine, survey) for one in blueprints], survey["manifest"])
        first, *others = [(one.model, one.draft) for one in blueprints]
        work = Work(host.name, manifest, survey, needs, *first, others)
        shares = {
            service: opened[manifest["nodes"][service].get("pipeline", 0)].shares(units)
            for service, units in work.missing_units().items()
        }
        told = self.reports[host.name]["findings"] if any(shares.values()) else ()
        no_hub = [Finding.from_json(one) for one in told if one["code"] == "hub-unreachable"]
        work = replace(work, shares=shares, no_hub=no_hub)
        if work.builds:
            Target.of_host(host.name, self.reports[host.name]["system"] or {})
        if host.optional and (obstacles := list(work.obstacles())):
            raise Refusal(obstacles)
        return work

    def _check(self, blueprints: Sequence[Blueprint], works: Mapping[str, Work]) -> None:
        """Refuse the plan if a host cannot carry it out, or if it conflicts with a host outside --limit."""
        findings = [finding.on(name) for name, work in works.items() for finding in work.obstacles()]
        for name, survey in self.surveys.items():
            if name not in self.playing and survey["agents"] and survey["manifest"]:
                shared = [blueprints[at].shared for at in _parts_on(name, blueprints) or [0]]
                findings += _limit_conflicts(name, survey["manifest"], shared)
        if findings:
            raise Refusal(
                findings, permanent=any(finding.code == "limit-splits-cluster" for finding in findings)
            )

    def _control_bytes(self, works: Mapping[str, Work]) -> int:
        """What this run writes on the control node besides the model: wheels, and any local host's files."""
        wheels = {w.needs: w.needs.size.wheel_bytes for w in works.values() if w.needs and w.builds}
        local = [host.name for host in self.cluster.hosts if host.ssh is None and host.name in works]
        return int(sum(wheels.values()) + sum(size for name in local for _, _, size in works[name].writes()))


def _parts_on(host: str, blueprints: Sequence[Blueprint]) -> list[int]:
    """The positions of the pipelines that a host has a part in."""
    return [at for at, one in enumerate(blueprints) if one.stages_on(host) or one.controls(host)]


def _supplies(opened: Sequence[_Opened], works: Iterable[HostPlan], reserved: int) -> list[Plan]:
    """Each pipeline's `units` and `slots`. All models share what the control node has beyond `reserved`."""
    lacking: list[list[str]] = [[] for _ in opened]
    for work in works:
        for service, units in work["units"].items():
            lacking[work["pipelines"][work["manifest"]["nodes"][service].get("pipeline", 0)]] += units
    for one, units in zip(opened, lacking, strict=True):
        # A draft model is small, so it is never streamed.
        if one.drafts and not is_direct(one.drafts, one.cluster.supply):
            reserved += one.drafts.require_space(one.drafts.model.own(set(units)), reserved=reserved)
    supplies: dict[int, Plan] = {}
    for source in {id(one.source): one.source for one in opened}.values():
        copies = (own for one, own in zip(opened, lacking, strict=True) if one.source is source)
        units = sorted(unit for own in copies for unit in own)
        wanted = [] if is_direct(source, opened[0].cluster.supply) else source.model.own(set(units))
        slots = source.slots_for(wanted, reserved=reserved)
        sizes = [source.model.files[file].size for file in source.absent_files(wanted)]
        reserved += slots * max(map(source.model.unit_size, wanted)) if slots else sum(sizes)
        supplies[id(source)] = {"units": units, "slots": slots}
    return [supplies[id(one.source)] for one in opened]


def _limit_conflicts(host: str, deployed: Manifest, parts: Sequence[Manifest]) -> list[Finding]:
    """The findings on a host outside --limit. A change that reaches only others would stop the pipeline."""
    if deployed["token"] != parts[0]["token"]:
        cause = f"{host} is outside --limit and runs with another token, so it would not accept the others."
        return [
            Finding("wrong-token", cause, "Use the cluster's token, or change it everywhere: drop --limit.")
        ]
    differing = [key for key in ("app", "controller") if deployed.get(key) != parts[0].get(key)]
    differing += [
        key
        for key in ("model", "draft", "layers")
        if [one.get(key) for one in pipelines_in(deployed)] != [one.get(key) for one in parts]
    ]
    cause = f"{host} is outside --limit, and this run changes what it must agree on: {', '.join(differing)}."
    return [Finding("limit-splits-cluster", cause, "Run without --limit.")] if differing else []
