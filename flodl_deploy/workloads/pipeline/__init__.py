"""The workload `pipeline`: language models, each split by layers over its nodes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse
from flodl_modules.module_utils.base.progress import Say
from flodl_modules.module_utils.base.proof import api_key_check, client_key, fingerprint
from flodl_modules.module_utils.base.records import Manifest
from flodl_modules.module_utils.image.record import ADDRESS, CORES, DEVICE, NAME
from flodl_modules.module_utils.system.gpus.devices import DEVICE_VENDORS
from flodl_modules.module_utils.system.gpus.gpu import VULKAN
from flodl_modules.module_utils.system.torch_builds import BUILDS

from ...config import Cluster, Host, Node
from ...planning.capacity import Stage
from ...planning.deployed import retired_before, with_retired
from ...planning.machines import Machine
from ...planning.manifest import Blueprint
from ...planning.placement import Placement
from ...planning.plan import Planner
from ...planning.records import Plan
from ...supply.kernels import kernel_libraries
from ...supply.models.folder import weights_in
from ...supply.models.gguf.local import files_of, names_a_file
from ...supply.models.hub_client import endpoint
from ...supply.models.model import Model
from ...supply.models.shares import is_direct
from ...supply.models.source import Source, as_draft
from ...supply.requirements import Needs
from ...supply.wheelhouses import Wheelhouses
from ..base import USUAL, Bake, Check, Fetched, PlanInputs, Platforms


def _check_local(model: Path) -> list[str]:
    return files_of(model) if names_a_file(model) else weights_in(model)


class Pipeline:
    def faults(self, cluster: Cluster) -> Iterable[Finding]:
        return ()

    def supply_checks(self, cluster: Cluster) -> Iterator[list[Check]]:
        for model in dict.fromkeys(one.model for one in cluster.pipelines):
            if Path(model).is_absolute():
                yield [partial(_check_local, Path(model))]
        for draft in dict.fromkeys(one.draft_model for one in cluster.pipelines):
            if draft and Path(draft).is_absolute():
                yield [partial(as_draft()(_check_local), Path(draft))]
        needs = Needs("cpu" if cluster.nodes else None)
        yield [partial(Wheelhouses(cluster, lambda _: None).require_wheels, USUAL, needs)]

    def fetch(self, cluster: Cluster, wanted: Platforms, say: Say) -> Fetched:
        models = {(one.model, one.revision): cluster.with_pipelines(one) for one in cluster.pipelines}
        drafts = {one.draft_model: cluster.with_pipelines(one) for one in cluster.pipelines}
        mains = [Source.open(one, say) for one in models.values()]
        sources = [*mains, *filter(None, (Source.open_draft(one, say) for one in drafts.values()))]
        for one in sources:
            if is_direct(one, cluster.supply):
                say(f"leaving the weights of {one.model.name} on the hub, as deploy.weights_from says")
                continue
            units = list(one.model.units)
            one.require_space(
                units, " Or just run `up`, which streams it to the hosts." * (not one.model.is_draft)
            )
            one.download(units, say)
            one.verify(units, say)
        kernel_libraries(cluster, say)
        wheelhouses = Wheelhouses(cluster, say)
        for target, build in wanted:
            for needs in _needs(cluster, build):
                wheelhouses.for_host(target, needs)
            wheelhouses.python(target)  # with it these wheels serve any host, whatever Python it has
        found = [{"name": one.model.name, "commit": one.model.commit} for one in mains]
        return {"model": found[0], "models": found}, [*(one.model.name for one in sources), "the runtime"]

    def probe_request(self, cluster: Cluster, host: Host, dialled: str | None) -> dict[str, Any]:
        nodes = [node for node in cluster.nodes_on(host.name) if node.role != "draining"]
        serves_weights = cluster.controller_on(host.name) and any(
            one.serve_weights for one in cluster.pipelines
        )
        return {
            "training": False,
            "address": nodes[0].address if nodes else None,
            "controller": cluster.controller.address if cluster.controller and nodes else None,
            "node_devices": {node.addr: list(node.devices) for node in nodes},
            "disks": [node.ckpt_dir for node in nodes],
            "ports": [{"address": node.address, "port": node.port, "use": "node"} for node in nodes],
            "measure_copy": any(one.needs_speeds for one in cluster.pipelines),
            "any_device": any(node.any_device for node in nodes),
            "hub": endpoint() if cluster.supply.hosts_download and (nodes or serves_weights) else None,
        }

    def plan(self, cluster: Cluster, inputs: PlanInputs) -> Plan:
        assert inputs.token
        surveys = {**inputs.surveys, **inputs.outsiders}
        reports = {name: inputs.report(name) for name in inputs.surveys}
        reports |= {name: survey["report"] for name, survey in inputs.outsiders.items()}
        reasons = {name: survey.get("left_out") for name, survey in inputs.ended.items()}
        planner = Planner(
            with_retired(cluster, surveys, inputs.drain),
            reports,
            surveys,
            list(inputs.surveys),
            inputs.say,
            left_out={name: Finding.from_json(reason) for name, reason in reasons.items() if reason},
            scratch=inputs.scratch,
        )
        check = inputs.api_key and api_key_check(client_key(inputs.token), inputs.api_key)
        try:
            plan = planner.plan(fingerprint(inputs.token), check)
        except Refusal as refusal:
            has_dead = any("dead" in one for one in (*inputs.surveys.values(), *inputs.ended.values()))
            if refusal.findings[0].code != "unreachable" or not has_dead:
                raise
            return planner.environments()
        if inputs.drain:
            plan["retired_before"] = retired_before(cluster, surveys)
        return {**plan, "until": cluster.until or "joined"}

    def waits_for(self, cluster: Cluster, dead: str) -> bool:
        """A host that only we cannot reach may still run a stage of the old release."""
        return True

    def image_builds(self, cluster: Cluster) -> list[str]:
        """The builds of torch that can drive a clone's device, best first."""
        node = newcomer(cluster)
        vendors = ("nvidia", "amd", None) if node.any_device else (DEVICE_VENDORS.get(node.devices[0]),)
        return [name for vendor in vendors for name, build in BUILDS.items() if build.vendor == vendor]

    def image_needs(self, variant: str) -> Needs | None:
        return Needs(variant)

    def image_manifest(self, bake: Bake) -> Manifest:
        return stage_manifest(bake.cluster, bake.builder, bake.model(), bake.variant)


WORKLOAD = Pipeline()


def _needs(cluster: Cluster, chosen: str | None) -> set[Needs]:
    """Without a probe we do not know the GPUs, so each vendor gets its best build unless one is chosen."""
    needs = {Needs(chosen)} if chosen in cluster.image_variants else set()
    for host in cluster.hosts:
        devices = [node.devices[0] for node in cluster.nodes_on(host.name) if node.role != "draining"]
        vendor = next((DEVICE_VENDORS.get(one) for one in devices if one not in ("cpu", VULKAN)), None)
        if not vendor and chosen in BUILDS and any(node.any_device for node in cluster.nodes_on(host.name)):
            vendor = BUILDS[chosen].vendor
        fitting = [name for name, build in BUILDS.items() if build.vendor == vendor]
        build = (chosen if chosen in fitting else fitting[0]) if devices else None
        needs.add(Needs(build, vulkan=VULKAN in devices))
    return needs


def newcomer(cluster: Cluster) -> Node:
    """The settings of a node that dials in. Refuses where an image cannot be one."""
    node = cluster.pipeline and cluster.pipeline.newcomer
    if not node:
        cause = "The pipeline admits only its listed nodes, so a clone could never join."
        fix = "Set cluster.controller.join.discovery: true and min_rank_start, and deploy again."
        raise refuse("no-discovery", cause, fix, permanent=True)
    if node.devices[0] not in ("cpu", "cuda", "rocm"):
        cause = f"An image cannot be baked for pipeline.discover.device: {node.devices[0]}."
        raise refuse("not-supported", cause, "Use cpu, cuda or rocm, or list such nodes.", permanent=True)
    return node


def stage_manifest(cluster: Cluster, builder: Host, model: Model, build: str) -> Manifest:
    """A clone's manifest: a stage with no layers, weights or address of its own."""
    assert cluster.pipeline
    node = replace(newcomer(cluster).for_checkpoint(model.is_quantized), address=ADDRESS, host=NAME)
    if node.any_device:
        node = replace(node, devices=(DEVICE,))
    context = Placement(replace(cluster.pipeline, nodes=()), model.architecture, {}).context
    blueprint, stage = Blueprint(cluster, model, [], context, None, ""), Stage(node, (0, 0), 0)
    service = blueprint.stage_service(replace(builder, name=NAME), Machine({}), stage)
    service["settings"].update(addr=f"{NAME}:{node.port}", layers=None, peers=[], threads=CORES)
    return {
        **blueprint.shared,
        "host": NAME,
        "environment": Needs(build).name,
        "services": {stage.service: service},
    }
