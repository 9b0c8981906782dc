"""Decides which node serves which layers: as deployed if that still holds, else by a new placement.

It also gives the layout's record for the manifests, and its summary and warnings for the user.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.findings import WARNING, Finding, Refusal, refuse
from flodl_modules.module_utils.base.records import Manifest, PlacedStage, PlacementRecord, Reports, Surveys
from flodl_modules.module_utils.install.release import pipelines_in
from flodl_modules.module_utils.model.architecture import Architecture, embedding_of, without_defaults
from flodl_modules.module_utils.model.memory import CACHE_BLOCK, FLOOR_CONTEXTS, cache_numbers

from ..config import Cluster, Node
from .cache import limits_with_caches, with_caches
from .capacity import Capacity, Card, Limit, Stage, service_on
from .machines import Held, Machine, machines_of
from .placement import DRAINING, Layout, Placement
from .records import Plan
from .skipping import skipping

# The fields of a node that bear on the split. A change in one makes a new layout.
PLACED_BY = (
    *("addr", "host", "precision", "devices", "any_device"),
    *("kv_cache", "max_ram_gb", "layers", "standby_for"),
)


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
        running, held = _running(nodes, surveys), held_cards(nodes, surveys)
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
            if layout := _kept_layout(deployed, record, running):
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
        warnings = [*skipped, *_warnings(self.placement, self.layout.stages)]
        return {
            **_summary(self.placement, self.layout),
            "kept": self.kept,
            "left_out": sorted(self.left_out),
            "advice": [finding.to_json() for finding in warnings],
        }


def _running(nodes: Sequence[Node], surveys: Surveys) -> dict[str, PlacedStage | None]:
    """The nodes whose stage runs now, by addr, each with its place in the deployed layout."""
    return {
        node.addr: next((one["stages"][node.addr] for one in records if node.addr in one["stages"]), None)
        for node in nodes
        if (survey := surveys.get(node.host)) and survey["agents"].get(service_on(node), {}).get("child")
        for records in [records_in(survey["manifest"])]
    }


def held_cards(nodes: Sequence[Node], surveys: Surveys) -> Held:
    running = _running(nodes, surveys)
    return {
        node.addr: _held(entry, surveys[node.host]["agents"][service_on(node)].get("vram", {}))
        for node in nodes
        if (entry := running.get(node.addr)) and entry["gpu"]
    }


def records_in(manifest: Manifest | None) -> list[PlacementRecord]:
    return [one["placement"] for one in pipelines_in(manifest) if "placement" in one] if manifest else []


def placed_in(record: PlacementRecord) -> set[str]:
    """The addrs of the nodes that a layout was made for."""
    return {*record["stages"], *record["unused"]}


def _held(entry: PlacedStage, measured: Mapping[str, int]) -> dict[str, int]:
    """A running stage's bytes on each of its GPUs: as the driver tells, or else as they were planned."""
    planned = {card["name"]: card["vram"] for card in entry.get("cards", ())}
    planned = planned or {str(entry["gpu"]): entry["vram"]}
    return {name: measured.get(name, size) for name, size in planned.items()}


def deployed_manifests(cluster: Cluster, surveys: Surveys) -> list[Manifest]:
    """The pipeline's manifests that the hosts have now, with that of the controller's host first."""
    assert cluster.controller
    manifests = (surveys[name]["manifest"] for name in sorted(surveys, key=cluster.controller.host.__ne__))
    return [manifest for manifest in manifests if manifest and "model" in manifest]


def retired_before(cluster: Cluster, surveys: Surveys) -> list[str]:
    """The addrs of the nodes that an earlier `drain` has retired."""
    return list(next((manifest.get("retired", ()) for manifest in deployed_manifests(cluster, surveys)), ()))


def with_retired(cluster: Cluster, surveys: Surveys, orders: Mapping[str, bool]) -> Cluster:
    """The cluster with its retired nodes draining. `orders` retires an addr (True) or takes it back.

    A copy that is left with no node goes, as long as others answer to its names.
    """
    before, nodes = retired_before(cluster, surveys), cluster.nodes
    if unknown := sorted(set(orders) - {node.addr for node in nodes}):
        fix = f"Name one of {', '.join(node.addr for node in nodes)}."
        raise refuse("not-in-cluster", f"{unknown[0]} is not a node of {cluster.path}.", fix, permanent=True)
    # Once the file itself says draining, it alone decides.
    retired = tuple(n.addr for n in nodes if n.role != "draining" and orders.get(n.addr, n.addr in before))
    staying, emptied = [], []
    for pipeline in cluster.pipelines:
        own = tuple(replace(n, role="draining") if n.addr in retired else n for n in pipeline.nodes)
        if any(node.addr in retired for node in own) and all(node.role == "draining" for node in own):
            emptied.append(pipeline)
        else:
            staying.append(replace(pipeline, nodes=own, retired=retired))
    served = {name for pipeline in staying for name in pipeline.served_as}
    if lost := [name for pipeline in emptied for name in pipeline.served_as if name not in served]:
        model = lost[0] if cluster.other_pipelines else "the model"
        cause = f"With {', '.join(retired)} retired, no node would be left to hold {model}."
        raise refuse("no-nodes", cause, "Add a node first, or stop with `fdl-deploy down`.", permanent=True)
    return cluster.with_pipelines(*staying)


def skipped_outside_limit(
    cluster: Cluster, reports: Reports, outside: Collection[str], records: Sequence[PlacementRecord]
) -> dict[str, Finding]:
    """The discovered hosts outside --limit that stay out of the pipeline, each with its warning.

    Such a host stays in or out as it is deployed. Before the first deploy, its probe decides.
    """
    absent = {}
    for name in (host.name for host in cluster.hosts if host.optional and host.name in outside):
        addrs = {node.addr for node in cluster.nodes_on(name)}
        ready = name in reports and reports[name].get("ready")
        if not (any(addrs & placed_in(record) for record in records) if records else ready):
            fault = Finding(
                "unreachable", "It is outside --limit, and has not joined.", "Run without --limit."
            )
            absent[name] = skipping(name, fault)
    return absent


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


def _kept_layout(placement: Placement, record: PlacementRecord, running: Collection[str]) -> Layout | None:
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


def _summary(placement: Placement, layout: Layout) -> Plan:
    """The part of the plan that `fdl-deploy plan` shows."""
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
                "bytes": stage.bytes,
                "gpu_layers": stage.gpu_layers,
                "cards": [{"name": card.name, "layers": card.layers} for card in stage.cards],
                "cache_tokens": 0
                if embedding_of(placement.architecture)
                else (stage.blocks or 0) * CACHE_BLOCK,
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
        "cache_tokens": min((row["cache_tokens"] for row in rows if not row["covers"]), default=None),
        "ladder": next(lowered, None),
        "token_secs": token_secs,
        "stages": rows,
        "unused": [
            {"addr": addr, "host": node.host, "reason": layout.unused[addr]}
            for addr, node in nodes.items()
            if addr in layout.unused
        ],
    }


def _warnings(placement: Placement, stages: Sequence[Stage]) -> list[Finding]:
    checks = (_standby_warnings, _seed_warnings, _memory_warnings) if stages else ()
    return list(dict.fromkeys(finding for check in checks for finding in check(placement, stages)))


def _standby_warnings(placement: Placement, stages: Sequence[Stage]) -> Iterator[Finding]:
    nodes = {stage.node.addr: stage.node for stage in stages}
    for spare, node in ((stage.node, nodes[stage.covers]) for stage in stages if stage.covers):
        if node.host == placement.capacity.controller and not placement.capacity.standby:
            cause = (
                f"The controller shares {node.host} with {node.addr}, which has a standby. "
                "If that host fails, nothing is left to call the standby in."
            )
            fix = "Set deploy.controller to a host that runs no stage, or add deploy.standby_controller."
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


def _seed_warnings(placement: Placement, stages: Sequence[Stage]) -> Iterator[Finding]:
    last = [stage.node for stage in stages if not stage.covers][-1]
    for node in placement.nodes:
        if node.role != "draining" and node.rng_seed not in (placement.pipeline.rng_seed, last.rng_seed):
            cause = f"The rng_seed of {node.addr} is not used: only the last stage, {last.addr}, samples."
            yield Finding("seed-unused", cause, "Move it to that node, or to pipeline.rng_seed.", WARNING)


def _memory_warnings(placement: Placement, stages: Sequence[Stage]) -> Iterator[Finding]:
    shape, given = placement.architecture, placement.pipeline.kv_bytes_per_layer_token
    width = max(stage.node.number_format.cache_width for stage in stages)
    if given is not None and given < (real := cache_numbers(shape, 0, shape.layers) * width // shape.layers):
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
