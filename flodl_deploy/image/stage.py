"""A pipeline's clone: a stage with no layers, weights or address of its own."""

from __future__ import annotations

from dataclasses import replace

from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.records import Manifest
from flodl_modules.module_utils.image.record import ADDRESS, CORES, DEVICE, NAME
from flodl_modules.module_utils.system.gpus.devices import DEVICE_VENDORS
from flodl_modules.module_utils.system.torch_builds import BUILDS

from ..config import Cluster, Host, Node
from ..planning.machines import Machine
from ..planning.manifest import Blueprint, service_of
from ..planning.placement import Placement
from ..planning.stage import Stage
from ..supply.models.model import Model
from ..supply.requirements import Needs


def newcomer(cluster: Cluster) -> Node:
    node = cluster.pipeline and cluster.pipeline.newcomer
    if not node:
        cause = "The pipeline admits only its listed nodes, so a clone could never join."
        fix = "Set cluster.controller.join.discovery: true and min_rank_start, and deploy again."
        raise refuse("no-discovery", cause, fix, permanent=True)
    if node.devices[0] not in ("cpu", "cuda", "rocm"):
        cause = f"An image cannot be baked for pipeline.discover.device: {node.devices[0]}."
        raise refuse("not-supported", cause, "Use cpu, cuda or rocm, or list such nodes.", permanent=True)
    return node


def builds_for(node: Node) -> list[str]:
    """Those that can drive the node's device, best first."""
    vendors = ("nvidia", "amd", None) if node.any_device else (DEVICE_VENDORS.get(node.devices[0]),)
    return [name for vendor in vendors for name, build in BUILDS.items() if build.vendor == vendor]


def stage_manifest(cluster: Cluster, builder: Host, model: Model, build: str) -> Manifest:
    assert cluster.pipeline
    node = replace(newcomer(cluster), address=ADDRESS, host=NAME)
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
        "services": {service_of(stage): service},
    }
