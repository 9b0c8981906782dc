"""Makes a pipeline's plan from the file, the probes and the surveys."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.module_utils.base.progress import Say
from flodl_modules.module_utils.base.records import Manifest, Reports, Surveys
from flodl_modules.module_utils.install.release import CONTROLLER
from flodl_modules.module_utils.model.architecture import Architecture

from ..config import Cluster, Host
from ..supply.models.model import Model
from ..supply.models.source import Source
from ..supply.requirements import Needs, build_for
from ..supply.target import Target
from .assignment import Assignment, deployed_manifests, record_of, skipped_outside_limit
from .draft import check_draft
from .machines import Machine, machines_of
from .manifest import Blueprint
from .placement import context_of
from .records import HostPlan, Plan
from .skipping import skipping
from .work import Work, schedule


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
        assert self.cluster.pipeline
        commit, small_files = self._deployed_model()
        source = Source.open(self.cluster, self.say, commit, scratch=self.scratch, deployed=small_files)
        model = source.model
        drafts = Source.open_draft(self.cluster, self.say, self._deployed_draft(), scratch=self.scratch)
        draft = drafts.model if drafts else None
        if draft:
            check_draft(model, draft, context_of(self.cluster.pipeline, model.architecture))
        assignment = self._assignment(model, draft.architecture if draft else None)
        placement, layout = assignment.placement, assignment.layout
        machines, record = placement.capacity.machines, record_of(placement, layout)
        blueprint = Blueprint(
            self.cluster, model, layout.stages, placement.context, record, token, api_key_check, draft
        )
        works = {}
        for host in self.cluster.hosts:
            if host.name in self.playing and (
                blueprint.stages_on(host.name) or blueprint.controls(host.name)
            ):
                try:
                    works[host.name] = self._work(blueprint, host, machines[host.name])
                except Refusal as refusal:
                    if not host.optional:
                        raise refusal.on(host.name) from None
                    left_out = {**self.left_out, host.name: skipping(host.name, refusal.findings[0])}
                    return replace(self, left_out=left_out).plan(token, api_key_check)
        self._check(blueprint, works)
        units = {unit for work in works.values() for names in work.missing_units().values() for unit in names}
        reserved = self._control_bytes(works)
        if drafts:  # it is small, so it is never streamed
            reserved += drafts.require_room(drafts.model.own(units), reserved=reserved)
        return {
            "model": {"name": model.name, "commit": model.commit, "layers": model.architecture.layers},
            "draft_model": {"name": draft.name, "commit": draft.commit} if draft else None,
            **assignment.to_json(),
            "units": sorted(units),
            "checking": {
                name: checks
                for name, work in works.items()
                if (checks := work.checks(starts=self.cluster.until != "ready"))
            },
            "slots": source.slots_for(model.own(units), reserved=reserved),
            **schedule(works, {name: self.surveys[name] for name in self.playing}),
            "retired": list(self.cluster.pipeline.retired),
            "keeps_controller": not any(work.restarts(CONTROLLER) for work in works.values()),
            "witness": min(works, key=lambda name: not blueprint.controls(name), default=None),
        }

    def environments(self) -> Plan:
        """A plan that only builds environments: while a host is dead, the layers cannot be placed."""
        assert self.cluster.pipeline
        machines = machines_of(self.cluster.pipeline.nodes, self.reports, self.surveys, {})
        hosts: dict[str, HostPlan] = {}
        for name in (name for name in self.playing if self.cluster.nodes_on(name)):
            needs = Needs(build_for(name, list(machines[name].gpus.values())))
            work = Work(name, cast(Manifest, {"nodes": {}}), self.surveys[name], needs)
            if obstacles := list(work.obstacles()):
                raise Refusal(obstacles).on(name)
            hosts[name] = {**work.to_json(), "stage": False}
        return {"hosts": hosts}

    def _deployed_model(self) -> tuple[str | None, Mapping[str, str]]:
        """The deployed model's commit, and the hashes of its small files.

        A running cluster keeps its commit when the branch moves on, whichever control node deploys.
        """
        assert self.cluster.pipeline
        wanted = (self.cluster.pipeline.model, self.cluster.pipeline.revision)
        for manifest in deployed_manifests(self.cluster, self.surveys):
            if (manifest["model"]["name"], manifest["model"]["revision"]) == wanted:
                return manifest["model"]["commit"], manifest["model_files"]
        return None, {}

    def _deployed_draft(self) -> str | None:
        """The same for the draft model's commit."""
        assert self.cluster.pipeline
        drafts = (one["draft"] for one in deployed_manifests(self.cluster, self.surveys) if "draft" in one)
        return next(
            (one["commit"] for one in drafts if one["name"] == self.cluster.pipeline.draft_model), None
        )

    def _assignment(self, model: Model, draft: Architecture | None) -> Assignment:
        records = [
            manifest["placement"]
            for manifest in deployed_manifests(self.cluster, self.surveys)
            if "placement" in manifest
        ]
        outside = {host.name for host in self.cluster.hosts} - {*self.playing, *self.left_out}
        left_out = {
            **self.left_out,
            **skipped_outside_limit(self.cluster, self.reports, outside, next(iter(records), None)),
        }
        assert self.cluster.pipeline
        nodes = tuple(node.for_checkpoint(model.is_quantized) for node in self.cluster.pipeline.nodes)
        cluster = replace(self.cluster, pipeline=replace(self.cluster.pipeline, nodes=nodes))
        return Assignment.of(
            cluster, model.architecture, self.reports, self.surveys, records, left_out, draft
        )

    def _work(self, blueprint: Blueprint, host: Host, machine: Machine) -> Work:
        survey, needs = self.surveys[host.name], blueprint.needs(host.name, machine)
        manifest = blueprint.manifest(host, machine, survey)
        work = Work(host.name, manifest, survey, needs, blueprint.model, blueprint.draft)
        if work.builds:
            Target.of_host(host.name, self.reports[host.name]["system"] or {})
        if host.optional and (obstacles := list(work.obstacles())):
            raise Refusal(obstacles)
        return work

    def _check(self, blueprint: Blueprint, works: Mapping[str, Work]) -> None:
        """Refuse the plan if a host cannot carry it out, or if it conflicts with a host outside --limit."""
        findings = [finding.on(name) for name, work in works.items() for finding in work.obstacles()]
        for name, survey in self.surveys.items():
            if name not in self.playing and survey["agents"] and survey["manifest"]:
                findings += _limit_conflicts(name, survey["manifest"], blueprint.shared)
        if findings:
            raise Refusal(
                findings, permanent=any(finding.code == "limit-splits-cluster" for finding in findings)
            )

    def _control_bytes(self, works: Mapping[str, Work]) -> int:
        """What this run writes on the control node besides the model: wheels, and any local host's files."""
        wheels = {w.needs: w.needs.size.wheel_bytes for w in works.values() if w.needs and w.builds}
        local = [host.name for host in self.cluster.hosts if host.ssh is None and host.name in works]
        return int(sum(wheels.values()) + sum(size for name in local for _, _, size in works[name].writes()))


def _limit_conflicts(host: str, deployed: Manifest, shared: Manifest) -> list[Finding]:
    """The findings on a host outside --limit. A change that reaches only others would stop the pipeline."""
    if deployed["token"] != shared["token"]:
        cause = f"{host} is outside --limit and runs with another token, so it would not accept the others."
        return [
            Finding("wrong-token", cause, "Use the cluster's token, or change it everywhere: drop --limit.")
        ]
    differing = [
        key
        for key in ("app", "controller", "model", "draft", "layers")
        if deployed.get(key) != shared.get(key)
    ]
    cause = f"{host} is outside --limit, and this run changes what it must agree on: {', '.join(differing)}."
    return [Finding("limit-splits-cluster", cause, "Run without --limit.")] if differing else []
