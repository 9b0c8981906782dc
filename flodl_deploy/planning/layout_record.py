"""Stores a layout in the manifests, and reads it back in a later run if it still holds."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import asdict, replace

from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.records import PlacedStage, PlacementRecord
from flodl_modules.module_utils.model.architecture import without_defaults
from flodl_modules.module_utils.model.memory import FLOOR_CONTEXTS

from ..config import Node
from .cache import limits_with_caches, with_caches
from .capacity import Capacity, Card, Limit, Stage
from .placement import DRAINING, Layout, Placement

# The fields of a node that bear on the split. A change in one makes a new layout.
PLACED_BY = (
    *("addr", "host", "precision", "devices", "any_device"),
    *("kv_cache", "max_ram_gb", "layers", "standby_for"),
)


def record_of(placement: Placement, layout: Layout) -> PlacementRecord:
    """What a manifest stores of a layout, so that the next run can keep it."""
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
            "blocks": stage.blocks or 0,
            "cards": [
                {"name": card.name, "layers": card.layers, "vram": card.vram}
                for card in placement.capacity.sized(stage, stage.blocks).cards
            ],
        }
        for position, stage in enumerate(layout.stages)
    }
    return {
        "inputs": _inputs_digest(placement),
        "stages": stages,
        "unused": dict(layout.unused),
        "standbys": _addrs_with_role(placement, "standby"),
    }


def _inputs_digest(placement: Placement, max_requests: int | None = None) -> str:
    """A digest of the settings that a placement follows. Roles, which a drain changes, are in the record."""
    pipeline = placement.pipeline
    load = replace(placement.capacity.load, max_requests=max_requests or pipeline.max_requests)
    nodes = [[getattr(node, key) for key in PLACED_BY] for node in pipeline.nodes]
    aim = [pipeline.aim, pipeline.needs_speeds and pipeline.hop_secs, pipeline.precision_ladder]
    sizes = asdict(load, dict_factory=without_defaults)
    sizes = {key: value for key, value in sizes.items() if key != "draft" or value}
    return digest([repr(sizes), nodes, aim, pipeline.reserve_ram_gb])


def _addrs_with_role(placement: Placement, role: str) -> list[str]:
    return [node.addr for node in placement.nodes if node.role == role]


def kept_layout(placement: Placement, record: PlacementRecord, running: Collection[str]) -> Layout | None:
    """The recorded layout, or None if the settings have changed or a stage that is down no longer fits.

    `running` has the addrs of the stages that run now.
    """
    draining = set(_addrs_with_role(placement, "draining"))
    drained = {addr for addr, why in record["unused"].items() if why == DRAINING}
    sized = all("blocks" in entry for entry in record["stages"].values())
    # The first release planned for two requests by default, which is now the floor of any larger number.
    former = None if sized else min(placement.pipeline.max_requests, FLOOR_CONTEXTS)
    if record["inputs"] not in {_inputs_digest(placement, n) for n in (None, former)} or drained - draining:
        return None
    if [addr for addr in record["standbys"] if addr not in draining] != _addrs_with_role(
        placement, "standby"
    ):
        return None
    stages = _restored(placement, record)
    for addr in sorted(draining - drained):
        stages = _after_drain(stages, addr, draining)
    if not stages:
        return None
    capacity = placement.capacity
    if _binds_a_start(capacity.limits(stages), running):
        return None
    if not sized or _binds_a_start(limits_with_caches(capacity, stages), running):
        stages = with_caches(capacity, stages, record["stages"])
    return Layout(stages, {**record["unused"], **dict.fromkeys(sorted(draining), DRAINING)})


def _binds_a_start(limits: Sequence[Limit], running: Collection[str]) -> bool:
    """Whether a limit is exceeded under which a stage has yet to start."""
    return any(node.addr not in running for limit in limits if limit.excess for node in limit.nodes)


def _restored(placement: Placement, record: PlacementRecord) -> list[Stage]:
    """The record's stages, sized for the hosts as they are now. Empty if one has lost its GPU."""
    nodes, stages = {node.addr: node for node in placement.nodes}, []
    for addr, entry in sorted(record["stages"].items(), key=lambda item: item[1]["position"]):
        role = "standby" if entry["covers"] else "active"
        node = replace(nodes[addr], precision=entry["precision"], devices=tuple(entry["devices"]), role=role)
        stage = _on_recorded_cards(placement.capacity, node, entry)
        if entry["gpu"] and not stage.gpu:  # a discovered node's GPU is gone
            return []
        stages.append(replace(stage, covers=entry["covers"], blocks=entry.get("blocks")))
    return stages


def _on_recorded_cards(capacity: Capacity, node: Node, entry: PlacedStage) -> Stage:
    """The entry's stage. Its layers are divided anew only if the node now has other GPUs."""
    start, stop = entry["layers"]
    stage = capacity.divided(node, start, stop, entry["gpu_layers"])
    cards = tuple(Card(**card) for card in entry.get("cards", ()))
    cards = cards or tuple(card._replace(name=entry["gpu"] or "") for card in stage.cards[:1])
    same = [card.name for card in cards] == [card.name for card in stage.cards] and "cards" in entry
    return (
        capacity.sized(replace(stage, cards=cards)) if same or node.host not in capacity.machines else stage
    )


def _after_drain(stages: list[Stage], addr: str, draining: Collection[str]) -> list[Stage]:
    """The stages with `addr` replaced by the standby that names it, so no other moves. Empty if none does."""
    if all(stage.node.addr != addr or stage.covers for stage in stages):
        return [stage for stage in stages if stage.node.addr != addr]
    named = (s for s in stages if s.covers == addr and s.node.standby_for and s.node.addr not in draining)
    if (standby := next(named, None)) is None:
        return []
    promoted = replace(standby, node=replace(standby.node, role="active"), covers=None)
    rest = (promoted if stage.node.addr == addr else stage for stage in stages if stage is not standby)
    return [replace(stage, covers=standby.node.addr) if stage.covers == addr else stage for stage in rest]
