"""From the file, the probes and the surveys to the plan that the roles carry out."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ...module_utils.files import digest
from ...module_utils.findings import Finding, Refusal, refuse
from ...module_utils.release import CONTROLLER
from ..config import Cluster
from ..models.source import Source
from ..progress import Say
from ..supply.target import Target
from .machines import Machine
from .manifest import Blueprint, service_of
from .placement import Placement
from .stage import Stage
from .work import Work, schedule

Facts = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Planner:
    cluster: Cluster
    reports: Facts  # of the hosts that answered
    surveys: Facts
    playing: Collection[str]  # the hosts that this run may change
    say: Say

    def plan(self, token: str, api_key_check: str | None = None) -> dict[str, Any]:
        """`token` is the fingerprint of the cluster's. `api_key_check` stands for the user's API key."""
        assert self.cluster.pipeline
        source = Source.open(self.cluster, self.say, self._deployed_commit())
        model = source.model
        placement = Placement(self.cluster.pipeline, model.architecture)
        machines = {
            name: Machine.of(
                [node for node in placement.nodes if node.host == name], self.reports[name], survey
            )
            for name, survey in self.surveys.items()
        }
        inputs = self._inputs(placement)
        kept = self._kept_stages(placement, machines, inputs)
        stages = kept or self._new_stages(placement, machines)
        blueprint = Blueprint(self.cluster, model, stages, placement.context, inputs, token, api_key_check)
        works = {
            host.name: Work(
                host.name,
                blueprint.manifest(host, machines[host.name], self.surveys[host.name]),
                self.surveys[host.name],
                blueprint.needs(host.name, machines[host.name]),
                model,
            )
            for host in self.cluster.hosts
            if host.name in self.playing and (blueprint.stages_on(host.name) or blueprint.controls(host.name))
        }
        self._check(blueprint, works)
        units = {unit for work in works.values() for names in work.missing_units().values() for unit in names}
        budgets = placement.budgets(machines)
        return {
            "model": {"name": model.name, "commit": model.commit, "layers": model.architecture.layers},
            "policy": self.cluster.pipeline.policy,
            "context": placement.context,
            "max_requests": self.cluster.pipeline.max_requests,
            "kept": bool(kept),
            "stages": [{**stage.to_json(), "budget": budgets.get(stage.node.addr)} for stage in stages],
            "units": sorted(units),
            "slots": source.slots_for(units, reserved=self._control_bytes(works)),
            **schedule(works, {name: self.surveys[name] for name in self.playing}),
            "retired": list(self.cluster.pipeline.retired),
            "keeps_controller": not any(work.restarts(CONTROLLER) for work in works.values()),
            # The host that asks the controller on behalf of all.
            "witness": min(works, key=lambda name: not blueprint.controls(name), default=None),
        }

    def _manifests(self) -> list[Mapping[str, Any]]:
        """What the hosts run now, the controller's word first."""
        assert self.cluster.controller
        names = sorted(self.surveys, key=self.cluster.controller.host.__ne__)
        manifests = (self.surveys[name]["manifest"] for name in names)
        return [manifest for manifest in manifests if manifest and "model" in manifest]

    def _deployed_commit(self) -> str | None:
        """A running cluster keeps its commit when the branch moves on, whichever control node deploys."""
        assert self.cluster.pipeline
        wanted = (self.cluster.pipeline.model, self.cluster.pipeline.revision)
        models = (manifest["model"] for manifest in self._manifests())
        return next(
            (model["commit"] for model in models if (model["name"], model["revision"]) == wanted), None
        )

    def _inputs(self, placement: Placement) -> str:
        pipeline = placement.pipeline
        nodes = [
            [node.addr, node.precision, node.devices, node.max_ram_gb, node.layers]
            for node in placement.nodes
        ]
        settings = [pipeline.policy, placement.context, pipeline.max_requests, pipeline.reserve_ram_gb]
        return digest([repr(asdict(placement.architecture)), nodes, settings])

    def _kept_stages(self, placement: Placement, machines: Mapping[str, Machine], inputs: str) -> list[Stage]:
        """The deployed layers stay while the settings do, unless a stage that is down no longer fits."""
        deployed = next((manifest for manifest in self._manifests() if manifest["inputs"] == inputs), None)
        if deployed is None:
            return []
        stages = placement.stages([layers for _, *layers in deployed["layers"][: len(placement.nodes)]])
        budgets = placement.budgets(machines)
        for stage in stages:
            if stage.node.host in machines:
                agent = self.surveys[stage.node.host]["agents"].get(service_of(stage), {})
                if not agent.get("child") and stage.bytes > budgets.get(stage.node.addr, stage.bytes):
                    return []
        return stages

    def _new_stages(self, placement: Placement, machines: Mapping[str, Machine]) -> list[Stage]:
        unknown = sorted({node.host for node in placement.nodes} - set(machines))
        if unknown:
            cause = f"A new plan needs the probe of every node's host, and {', '.join(unknown)} gave none."
            raise refuse(
                "unreachable", cause, "Bring it back (see `fdl-deploy probe`), or take it out of the file."
            )
        return placement.place(machines)

    def _check(self, blueprint: Blueprint, works: Mapping[str, Work]) -> None:
        findings: list[Finding] = []
        for name, work in works.items():
            if work.builds:
                Target.of_host(name, self.reports[name]["system"])
            findings += work.obstacles()
        for name, survey in self.surveys.items():
            if name not in self.playing and survey["agents"] and survey["manifest"]:
                findings += _left_behind(name, survey["manifest"], blueprint.shared)
        if findings:
            raise Refusal(
                findings, permanent=any(finding.code == "limit-splits-cluster" for finding in findings)
            )

    def _control_bytes(self, works: Mapping[str, Work]) -> int:
        """What this run writes on the control node besides the model: wheels, and any local host's files."""
        wheels = {w.needs: w.needs.size.wheel_bytes for w in works.values() if w.needs and w.builds}
        local = [host.name for host in self.cluster.hosts if host.ssh is None and host.name in works]
        return int(sum(wheels.values()) + sum(size for name in local for _, _, size in works[name].writes()))


def _left_behind(host: str, deployed: Mapping[str, Any], shared: Mapping[str, Any]) -> list[Finding]:
    """A change that reaches only some hosts would stop a pipeline that runs now."""
    if deployed["token"] != shared["token"]:
        cause = f"{host} is outside --limit and runs with another token, so it would not accept the others."
        return [
            Finding("wrong-token", cause, "Use the cluster's token, or change it everywhere: drop --limit.")
        ]
    differing = [key for key in ("app", "controller", "model", "layers") if deployed.get(key) != shared[key]]
    cause = f"{host} is outside --limit, and this run changes what it must agree on: {', '.join(differing)}."
    return [Finding("limit-splits-cluster", cause, "Run without --limit.")] if differing else []
