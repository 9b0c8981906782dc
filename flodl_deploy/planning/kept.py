"""What a pipeline's hosts run now, which nodes were retired, and when a redeploy keeps to that."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import asdict, replace

from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.records import Manifest, PlacedStage, PlacementRecord, Surveys

from ..config import Cluster
from .placement import DRAINING, Layout, Placement
from .stage import Stage


def deployed_manifests(cluster: Cluster, surveys: Surveys) -> list[Manifest]:
    """The controller's word comes first."""
    assert cluster.controller
    manifests = (surveys[name]["manifest"] for name in sorted(surveys, key=cluster.controller.host.__ne__))
    return [manifest for manifest in manifests if manifest and "model" in manifest]


def retired_before(cluster: Cluster, surveys: Surveys) -> list[str]:
    return list(next((manifest.get("retired", ()) for manifest in deployed_manifests(cluster, surveys)), ()))


def with_retired(cluster: Cluster, surveys: Surveys, orders: Mapping[str, bool]) -> Cluster:
    """`orders` says by addr whom this run retires, and whom it takes back."""
    assert cluster.pipeline
    before = retired_before(cluster, surveys)
    nodes = cluster.pipeline.nodes
    if unknown := sorted(set(orders) - {node.addr for node in nodes}):
        fix = f"Name one of {', '.join(node.addr for node in nodes)}."
        raise refuse("not-in-cluster", f"{unknown[0]} is not a node of {cluster.path}.", fix, permanent=True)
    # Once the file itself says draining, it alone decides.
    retired = tuple(n.addr for n in nodes if n.role != "draining" and orders.get(n.addr, n.addr in before))
    nodes = tuple(replace(node, role="draining") if node.addr in retired else node for node in nodes)
    if retired and all(node.role == "draining" for node in nodes):
        cause = f"With {', '.join(retired)} retired, no node would be left to hold the model."
        raise refuse("no-nodes", cause, "Add a node first, or stop with `fdl-deploy down`.", permanent=True)
    return replace(cluster, pipeline=replace(cluster.pipeline, nodes=nodes, retired=retired))


def inputs_of(placement: Placement) -> str:
    """A digest of the settings that a placement follows. Roles, which a drain changes, are in the record."""
    pipeline, load = placement.pipeline, placement.capacity.load
    keys = (
        "addr",
        "host",
        "precision",
        "devices",
        "any_device",
        "kv_cache",
        "max_ram_gb",
        "layers",
        "standby_for",
    )
    nodes = [[getattr(node, key) for key in keys] for node in pipeline.nodes]
    aim = [pipeline.aim, pipeline.needs_speeds and pipeline.hop_secs, pipeline.precision_ladder]
    return digest([repr(asdict(load)), nodes, aim, pipeline.reserve_ram_gb])


def record_of(placement: Placement, layout: Layout) -> PlacementRecord:
    stages: dict[str, PlacedStage] = {
        stage.node.addr: {
            "position": position,
            "layers": list(stage.layers),
            "precision": stage.node.precision,
            "devices": list(stage.node.devices),
            "gpu_layers": stage.gpu_layers,
            "gpu": stage.gpu,
            "vram": stage.vram,
            "covers": stage.covers,
        }
        for position, stage in enumerate(layout.stages)
    }
    return {
        "inputs": inputs_of(placement),
        "stages": stages,
        "unused": dict(layout.unused),
        "standbys": _having(placement, "standby"),
    }


def _having(placement: Placement, role: str) -> list[str]:
    return [node.addr for node in placement.nodes if node.role == role]


def kept_layout(placement: Placement, record: PlacementRecord, running: Collection[str]) -> Layout | None:
    """The deployed layers stay while the settings do, unless a stage that is down no longer fits.

    `running` has the addrs of the stages that run now.
    """
    draining = set(_having(placement, "draining"))
    drained = {addr for addr, why in record["unused"].items() if why == DRAINING}
    if record["inputs"] != inputs_of(placement) or drained - draining:
        return None
    if [addr for addr in record["standbys"] if addr not in draining] != _having(placement, "standby"):
        return None
    stages = _restored(placement, record)
    for addr in sorted(draining - drained):
        stages = _without(stages, addr, draining)
    if not stages:
        return None
    for limit in placement.capacity.passed(stages):
        if any(node.addr not in running for node in limit.nodes):
            return None
    return Layout(stages, {**record["unused"], **dict.fromkeys(sorted(draining), DRAINING)})


def _restored(placement: Placement, record: PlacementRecord) -> list[Stage]:
    nodes, stages = {node.addr: node for node in placement.nodes}, []
    for addr, entry in sorted(record["stages"].items(), key=lambda item: item[1]["position"]):
        role = "standby" if entry["covers"] else "active"
        node = replace(nodes[addr], precision=entry["precision"], devices=tuple(entry["devices"]), role=role)
        start, stop = entry["layers"]
        stage = placement.capacity.divided(node, start, stop, entry["gpu_layers"])
        gpu = stage.gpu if node.host in placement.capacity.machines else entry["gpu"]
        if entry["gpu"] and not gpu:  # a discovered node's GPU is gone
            return []
        stages.append(replace(stage, covers=entry["covers"], gpu=gpu))
    return stages


def _without(stages: list[Stage], addr: str, draining: Collection[str]) -> list[Stage]:
    """A draining stage's named standby holds its layers already, so no other stage need move."""
    if all(stage.node.addr != addr or stage.covers for stage in stages):
        return [stage for stage in stages if stage.node.addr != addr]
    named = (s for s in stages if s.covers == addr and s.node.standby_for and s.node.addr not in draining)
    if (heir := next(named, None)) is None:
        return []
    promoted = replace(heir, node=replace(heir.node, role="active"), covers=None)
    return [
        promoted
        if stage.node.addr == addr
        else replace(stage, covers=heir.node.addr)
        if stage.covers == addr
        else stage
        for stage in stages
        if stage is not heir
    ]
