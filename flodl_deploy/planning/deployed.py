"""What the hosts' surveys say of the deployed pipelines: layouts, running stages and retired nodes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from flodl_modules.module_utils.base.findings import Finding, refuse
from flodl_modules.module_utils.base.records import Manifest, PlacedStage, PlacementRecord, Reports, Surveys
from flodl_modules.module_utils.install.release import pipelines_in

from ..config import Cluster, Node
from .capacity import service_on
from .machines import Held
from .skipping import skipping


def running_stages(nodes: Sequence[Node], surveys: Surveys) -> dict[str, PlacedStage | None]:
    """The nodes whose stage runs now, by addr, each with its place in the deployed layout."""
    return {
        node.addr: next((one["stages"][node.addr] for one in records if node.addr in one["stages"]), None)
        for node in nodes
        if (survey := surveys.get(node.host)) and survey["agents"].get(service_on(node), {}).get("child")
        for records in [records_in(survey["manifest"])]
    }


def held_cards(nodes: Sequence[Node], surveys: Surveys, running: Mapping[str, PlacedStage | None]) -> Held:
    """The bytes that each of the `running` stages holds on its GPUs."""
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
