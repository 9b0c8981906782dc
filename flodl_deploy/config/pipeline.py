"""The `pipeline` block, with the hosts that `discover` makes nodes: its rules across keys."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from flodl_modules.module_utils.base.address import join_address
from flodl_modules.module_utils.base.findings import NOTICE, WARNING

from .model import Node, Pipeline
from .schema import Document
from .syntax import Keys
from .values import (
    did_you_mean,
    names_every_interface,
    parse_addr,
    parse_devices,
    parse_host,
    parse_layers,
    parse_ssh,
    same_as,
)

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_NODES = ("pipeline", "nodes")
_OF_A_PLAN = ("optimize", "hop_secs", "kv_bytes_per_layer_token", "precision_ladder")
# Settings of rlx that have no meaning here, and why.
_MEANINGLESS = {
    "seq": "prompts may have any length up to the context",
    "placement.objective.on_unknown_kv": "the cache's size is always known from the model's config",
    "placement.objective.kv_dtype": "the cache has its node's precision",
}
DISCOVER = ("pipeline", "discover")
DIALS_IN = ("cluster", "controller", "join", "discovery")
PORT = 9100


def check_layers(doc: Document, nodes: list[dict[str, Any]]) -> None:
    manual = doc.get("pipeline", "placement", "policy") == "manual"
    end = 0  # of the last pinned range
    # Whether a node since then may take the layers that follow it. Unless the policy is manual, the
    # planner judges both ends of the model.
    open_ended = not manual
    for index, node in enumerate(nodes):
        keys, role = (*_NODES, index, "layers"), node.get("role", "active")
        if role == "standby" and "layers" in node:
            cause = f"pipeline.nodes[{index}].layers is not used, because a standby copies another's layers."
            doc.flag(keys, "no-effect", cause, "Remove it. standby_for says whose.", WARNING)
        if role != "active" or doc.broken(*_NODES, index, "role"):
            open_ended = open_ended or role != "standby"  # a standby may take a draining node's place
        elif "layers" in node:
            first, stop = parse_layers(node["layers"])
            if first < end or (first > end and not open_ended):
                fault = "a gap" if first > end else "an overlap"
                cause = f"Layers {first}:{stop} make {fault}: the next layer to serve is {end}."
                doc.flag(keys, "layers-not-contiguous", cause, f"Start this range at {end}. 0:16 ends at 15.")
            end, open_ended = stop, False
        else:
            if manual and node and not doc.given(*keys):
                cause = f"pipeline.nodes[{index}] has no layers, which policy: manual needs."
                fix = 'Add a range such as layers: "0:16", or change the policy.'
                doc.flag(keys, "missing-key", cause, fix)
            open_ended = True


def check_pipeline(doc: Document) -> None:
    nodes, discover = doc.get(*_NODES, default=[]), ("pipeline", "discover")
    finds = any(doc.get(*discover, key) or doc.broken(*discover, key) for key in ("ssh_hosts", "subnet"))
    if not (nodes or finds) and doc.get(*DIALS_IN):
        _check_without_nodes(doc)
    elif not (
        nodes or finds or doc.broken(*_NODES) or doc.broken(*discover) or doc.given("pipeline", "node")
    ):
        fix = "List at least one under nodes ([[node]] in TOML), with addr and ckpt_dir."
        doc.flag(_NODES, "no-nodes", "The pipeline has no nodes.", fix)
    check_discover(doc)
    _check_addresses(doc, nodes)
    if doc.get("pipeline", "serve_weights") is False and doc.get(*DIALS_IN):
        cause = "With discovery, nodes that dial in get their weights from the controller."
        doc.flag(("pipeline", "serve_weights"), "conflict", cause, "Remove it, or set it to true.")
    if doc.get("pipeline", "draft_model") and doc.get("pipeline", "speculation") is False:
        cause = "With speculation: false, nothing is drafted, so the draft model would not be used."
        doc.flag(("pipeline", "draft_model"), "conflict", cause, "Remove one of the two.")
    _check_roles(doc, nodes)
    check_layers(doc, nodes)
    _check_objective(doc)
    for key, reason in _MEANINGLESS.items():
        if doc.given(*(keys := ("pipeline", *key.split(".")))):
            cause = f"pipeline.{key} means nothing here: {reason}."
            doc.flag(keys, "no-effect", cause, "Remove it, unless rlx reads this file too.", NOTICE)


def _check_without_nodes(doc: Document) -> None:
    for keys in (("placement", "policy"), *(("placement", "objective", key) for key in _OF_A_PLAN)):
        if doc.given("pipeline", *keys):
            cause = f"pipeline.{'.'.join(keys)} is not used: the controller places the nodes that dial in."
            doc.flag(("pipeline", *keys), "no-effect", cause, "Remove it, or list nodes.", WARNING)


def _identity(addr: str) -> tuple[str, int]:
    host, port = parse_addr(addr)
    return same_as(host), port


def _check_addresses(doc: Document, nodes: list[dict[str, Any]]) -> None:
    seen: dict[tuple[str, int], int] = {}
    for index, node in enumerate(nodes):
        if "addr" not in node:
            continue
        keys, identity = (*_NODES, index, "addr"), _identity(node["addr"])
        if names_every_interface(identity[0]):
            cause = f"The other nodes cannot dial {node['addr']}."
            doc.flag(keys, "bad-value", cause, "Give one address of that host.")
        if (first := seen.setdefault(identity, index)) != index:
            cause = f"{node['addr']} is also the addr of the node at {doc.place(*_NODES, first, 'addr')}."
            doc.flag(keys, "duplicate-address", cause, "Give each node its own address or port.")


def _check_roles(doc: Document, nodes: list[dict[str, Any]]) -> None:
    addrs = [node["addr"] for node in nodes if "addr" in node and node.get("role") != "standby"]
    addrs += [join_address(found.address, found.port) for found in candidates(doc)]
    active = {_identity(addr): addr for addr in addrs}
    for index, node in enumerate(nodes):
        if "standby_for" not in node or doc.broken(*_NODES, index, "role"):
            continue
        keys = (*_NODES, index, "standby_for")
        if node.get("role", "active") == "active":
            doc.flag(keys, "conflict", "An active node has standby_for.", "Add role: standby, or remove it.")
        elif _identity(node["standby_for"]) not in active and all("addr" in other for other in nodes):
            cause = f"standby_for is {node['standby_for']}, which is the addr of no active node."
            fix = did_you_mean(node["standby_for"], active.values()) + "Copy that node's addr."
            doc.flag(keys, "unknown-node", cause, fix)
    roles = {node.get("role", "active") for node in nodes}
    if roles in ({"standby"}, {"draining"}) and not doc.given("pipeline", "discover"):
        doc.flag(_NODES, "no-nodes", "No node is active.", "Give at least one node role: active.")


def _check_objective(doc: Document) -> None:
    at = ("pipeline", "placement", "objective")
    policy, optimize = doc.get(*at[:2], "policy"), doc.get(*at, "optimize", default="throughput")
    if policy == "manual" and optimize != "throughput":
        cause = f"optimize: {optimize} is not used, because policy: manual leaves nothing to choose."
        doc.flag((*at, "optimize"), "no-effect", cause, "Remove it, or change the policy.", WARNING)
    aim = Pipeline("", (), policy=policy or Pipeline.policy, optimize=optimize)
    if doc.get(*at, "hop_secs") is not None and not aim.needs_speeds and not doc.broken(*at[:2], "policy"):
        cause = f"hop_secs is not used, because {aim.aim} does not place by time."
        fix = "Remove it, or set policy: auto, policy: throughput or optimize: latency."
        doc.flag((*at, "hop_secs"), "no-effect", cause, fix, NOTICE)


def build_pipeline(doc: Document, host_of: Mapping[Keys, str]) -> Pipeline:
    block = doc.get("pipeline")
    placement = block.get("placement", {})
    objective = placement.get("objective", {})
    listed = enumerate(block.get("nodes", ()))
    nodes = [_node(entry, host_of[*_NODES, index], block.get("rng_seed")) for index, entry in listed]
    nodes += [discovered_node(doc, found, host_of[found.at]) for found in candidates(doc)]
    spelt = {_identity(node.addr): node.addr for node in nodes}
    return Pipeline(
        model=_model(doc, "model"),
        draft_model=_model(doc, "draft_model") if block.get("draft_model") else None,
        nodes=tuple(
            replace(node, standby_for=node.standby_for and spelt[_identity(node.standby_for)])
            for node in nodes
        ),
        revision=block.get("revision"),
        policy=placement.get("policy", Pipeline.policy),
        context=objective.get("context"),
        heartbeat_timeout=float(block.get("heartbeat_timeout", Pipeline.heartbeat_timeout)),
        serve_weights=block.get("serve_weights") or doc.get(*DIALS_IN, default=False),
        max_requests=block.get("max_requests", Pipeline.max_requests),
        reserve_ram_gb=float(block.get("reserve_ram_gb", Pipeline.reserve_ram_gb)),
        rng_seed=block.get("rng_seed"),
        speculation=block.get("speculation", Pipeline.speculation),
        optimize=objective.get("optimize", Pipeline.optimize),
        hop_secs=float(objective["hop_secs"]) if "hop_secs" in objective else None,
        kv_bytes_per_layer_token=objective.get("kv_bytes_per_layer_token"),
        precision_ladder=tuple(objective.get("precision_ladder", ())),
        newcomer=newcomer(doc),
    )


def outline_pipeline(
    doc: Document, addresses: Mapping[Keys, tuple[str, int]], host_of: Mapping[Keys, str]
) -> Pipeline:
    """Of a file with faults: only where the nodes are. A ckpt_dir that cannot be read is blank."""
    nodes = [
        Node(
            address, port, host_of[at], doc.get(*(at if at[:2] == _NODES else at[:2]), "ckpt_dir", default="")
        )
        for at, (address, port) in addresses.items()
    ]
    return Pipeline("", tuple(nodes))


def _model(doc: Document, key: str) -> str:
    name, folder = doc.get("pipeline", key), str(doc.path("pipeline", key))
    return name if _HUB_NAME.fullmatch(name) and not os.path.isdir(folder) else folder


def _node(entry: dict[str, Any], host: str, seed: int | None) -> Node:
    """A key that needs no parsing goes into the field of its name as it is."""
    address, port = parse_addr(entry["addr"])
    given = {field.name: entry[field.name] for field in fields(Node) if field.name in entry}
    return replace(
        Node(address, port, host, **given),
        devices=parse_devices(entry.get("device", "cpu")),
        rng_seed=entry.get("rng_seed", seed),
        max_ram_gb=float(entry["max_ram_gb"]) if "max_ram_gb" in entry else None,
        layers=parse_layers(entry["layers"]) if "layers" in entry else None,
        has_precision="precision" in entry,
    )


@dataclass(frozen=True)
class Candidate:
    at: Keys  # its entry in ssh_hosts
    address: str
    port: int
    ssh: dict[str, Any]


def candidates(doc: Document) -> list[Candidate]:
    """The entries of ssh_hosts, less those whose addr a node or an earlier entry has."""
    listed = (parse_addr(node["addr"]) for node in doc.get("pipeline", "nodes", default=[]) if "addr" in node)
    known = {(same_as(address), port) for address, port in listed}
    hosts = {name.lower(): entry for name, entry in doc.get("deploy", "hosts", default={}).items()}
    port, found = doc.get(*DISCOVER, "port", default=PORT), []
    for index, entry in enumerate(doc.get(*DISCOVER, "ssh_hosts", default=[])):
        if not entry:
            continue
        ssh = parse_ssh(entry)
        target = str(ssh["target"])
        address = parse_host(hosts.get(target.lower(), {}).get("address", target))
        if (same_as(address), port) not in known:
            known.add((same_as(address), port))
            found.append(Candidate((*DISCOVER, "ssh_hosts", index), address, port, dict(ssh)))
    return found


def discovered_node(doc: Document, candidate: Candidate, host: str) -> Node:
    block = doc.get(*DISCOVER, default={})
    return Node(
        address=candidate.address,
        port=candidate.port,
        host=host,
        ckpt_dir=block.get("ckpt_dir", ""),
        devices=parse_devices(block.get("device", "cpu")),
        precision=block.get("precision", Node.precision),
        rng_seed=doc.get("pipeline", "rng_seed"),
        discovered=True,
        any_device="device" not in block,
        has_precision="precision" in block,
    )


def newcomer(doc: Document) -> Node | None:
    unplaced = Candidate(DISCOVER, "", doc.get(*DISCOVER, "port", default=PORT), {})
    return discovered_node(doc, unplaced, "") if doc.get(*DIALS_IN) else None


def check_discover(doc: Document) -> None:
    if doc.get(*DISCOVER, "ssh_hosts") and not doc.given(*DISCOVER, "ckpt_dir"):
        fix = "Add ckpt_dir: the weights' folder on those hosts."
        doc.flag(DISCOVER, "missing-key", "pipeline.discover has ssh_hosts and no ckpt_dir.", fix)
    if doc.get(*DISCOVER, "ssh_hosts") and doc.get("pipeline", "placement", "policy") == "manual":
        cause = "policy: manual needs the layers of every node, and a discovered node has none."
        doc.flag(DISCOVER, "conflict", cause, "List the hosts under nodes, or change the policy.")
    dials_in = doc.get(*DIALS_IN)
    if dials_in and doc.given(*DISCOVER, "ckpt_dir") and not doc.given(*DISCOVER, "ssh_hosts"):
        cause = "pipeline.discover.ckpt_dir is not used: a node that dials in keeps its weights in its home."
        doc.flag((*DISCOVER, "ckpt_dir"), "no-effect", cause, "Remove it, or set deploy.home.", WARNING)
    if doc.get(*DISCOVER, "subnet"):
        cause = "pipeline.discover.subnet asks for a scan. That would find nothing: a deploy needs a login."
        fix = "Name the hosts in pipeline.discover.ssh_hosts, and remove subnet."
        doc.flag((*DISCOVER, "subnet"), "subnet-scan", cause, fix)
    elif doc.get(*DISCOVER) and not (
        doc.given(*DISCOVER, "ssh_hosts") or doc.given(*DISCOVER, "subnet") or dials_in
    ):
        cause = "pipeline.discover is not used, because it has no ssh_hosts."
        doc.flag(DISCOVER, "no-effect", cause, "Add ssh_hosts, or remove it.", WARNING)
    elif doc.given(*DISCOVER, "timeout_ms"):
        cause = "pipeline.discover.timeout_ms means nothing here: it belongs to rlx's scan of a subnet."
        fix = "Remove it, unless rlx reads this file too."
        doc.flag((*DISCOVER, "timeout_ms"), "no-effect", cause, fix, NOTICE)
