"""A pipeline's block: its rules across keys, and those between several blocks."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from flodl_modules.module_utils.base.address import join_address
from flodl_modules.module_utils.base.findings import NOTICE, WARNING

from .blocks import Block, blocks_of
from .discover import DIALS_IN, candidates, check_discover, discovered_node, newcomer
from .model import Node, Pipeline
from .schema import Document
from .syntax import Keys
from .values import (
    did_you_mean,
    names_every_interface,
    parse_addr,
    parse_devices,
    parse_layers,
    same_as,
)

_HUB_NAME = re.compile(
    r"(\w[\w.-]*/)?\w[\w.-]*(:\w[\w.+/-]*|(?<!\.gguf))", re.ASCII
)  # a tag names a GGUF model
_OF_A_PLAN = ("optimize", "hop_secs", "kv_bytes_per_layer_token", "precision_ladder")
# Settings of rlx that have no meaning here, and why.
_MEANINGLESS = {
    "seq": "prompts may have any length up to the context",
    "placement.objective.on_unknown_kv": "the cache's size is always known from the model's config",
    "placement.objective.kv_dtype": "the cache has its node's precision",
}


def check_layers(block: Block, nodes: list[dict[str, Any]]) -> None:
    manual = block.get("placement", "policy") == "manual"
    end = 0  # of the last pinned range
    # Whether a node since then may take the layers that follow it. Unless the policy is manual, the
    # planner judges both ends of the model.
    open_ended = not manual
    for index, node in enumerate(nodes):
        keys, role = ("nodes", index, "layers"), node.get("role", "active")
        if role == "standby" and "layers" in node:
            cause = (
                f"{block.name}.nodes[{index}].layers is not used, because a standby copies another's layers."
            )
            block.flag(keys, "no-effect", cause, "Remove it. standby_for says whose.", WARNING)
        if role != "active" or block.broken("nodes", index, "role"):
            open_ended = open_ended or role != "standby"  # a standby may take a draining node's place
        elif "layers" in node:
            first, stop = parse_layers(node["layers"])
            if first < end or (first > end and not open_ended):
                fault = "a gap" if first > end else "an overlap"
                cause = f"Layers {first}:{stop} make {fault}: the next layer to serve is {end}."
                block.flag(
                    keys, "layers-not-contiguous", cause, f"Start this range at {end}. 0:16 ends at 15."
                )
            end, open_ended = stop, False
        else:
            if manual and node and not block.given(*keys):
                cause = f"{block.name}.nodes[{index}] has no layers, which policy: manual needs."
                fix = 'Add a range such as layers: "0:16", or change the policy.'
                block.flag(keys, "missing-key", cause, fix)
            open_ended = True


def check_pipelines(doc: Document) -> None:
    blocks = blocks_of(doc)
    if doc.given("pipeline") and doc.given("pipelines"):
        cause = f"The file has both pipelines and pipeline (at {doc.place('pipeline')})."
        fix = "Move that block into the list. To delete one that a lower file sets, write pipeline: ~."
        doc.flag(("pipelines",), "conflict", cause, fix)
    if blocks[1:] and doc.get(*DIALS_IN):
        cause = "With several pipelines, a node that dials in could belong to any of them."
        doc.flag(DIALS_IN, "conflict", cause, "List each pipeline's nodes, and remove discovery.")
    for block in blocks:
        if block.get() or block.at == ("pipeline",):  # the schema has spoken of an entry that is no map
            _check_pipeline(block)
    _check_addresses(doc, blocks)
    _check_copies(blocks)


def _check_pipeline(block: Block) -> None:
    nodes, discover = block.get("nodes", default=[]), ("discover",)
    finds = any(block.get(*discover, key) or block.broken(*discover, key) for key in ("ssh_hosts", "subnet"))
    if not (nodes or finds) and block.doc.get(*DIALS_IN):
        _check_without_nodes(block)
    elif not (nodes or finds or block.broken("nodes") or block.broken(*discover) or block.given("node")):
        fix = "List at least one under nodes ([[node]] in TOML), with addr and ckpt_dir."
        block.flag(("nodes",), "no-nodes", "The pipeline has no nodes.", fix)
    check_discover(block)
    if block.get("serve_weights") is False and block.doc.get(*DIALS_IN):
        cause = "With discovery, nodes that dial in get their weights from the controller."
        block.flag(("serve_weights",), "conflict", cause, "Remove it, or set it to true.")
    if block.get("draft_model") and block.get("speculation") is False:
        cause = "With speculation: false, nothing is drafted, so the draft model would not be used."
        block.flag(("draft_model",), "conflict", cause, "Remove one of the two.")
    _check_roles(block, nodes)
    check_layers(block, nodes)
    _check_objective(block)
    for key, reason in _MEANINGLESS.items():
        if block.given(*(keys := tuple(key.split(".")))):
            cause = f"{block.name}.{key} means nothing here: {reason}."
            block.flag(keys, "no-effect", cause, "Remove it, unless rlx reads this file too.", NOTICE)


def _check_without_nodes(block: Block) -> None:
    for keys in (("placement", "policy"), *(("placement", "objective", key) for key in _OF_A_PLAN)):
        if block.given(*keys):
            cause = (
                f"{block.name}.{'.'.join(keys)} is not used: the controller places the nodes that dial in."
            )
            block.flag(keys, "no-effect", cause, "Remove it, or list nodes.", WARNING)


def _identity(addr: str) -> tuple[str, int]:
    host, port = parse_addr(addr)
    return same_as(host), port


def _check_addresses(doc: Document, blocks: list[Block]) -> None:
    addrs = {
        (*block.at, "nodes", index, "addr"): node["addr"]
        for block in blocks
        for index, node in enumerate(block.get("nodes", default=[]))
        if "addr" in node
    }
    for keys in (keys for keys, addr in addrs.items() if names_every_interface(_identity(addr)[0])):
        cause = f"The other nodes cannot dial {addrs[keys]}."
        doc.flag(keys, "bad-value", cause, "Give one address of that host.")
    addrs |= {one.at: join_address(one.address, one.port) for block in blocks for one in candidates(block)}
    seen: dict[tuple[str, int], Keys] = {}
    for keys, addr in addrs.items():
        if (first := seen.setdefault(_identity(addr), keys)) != keys:
            cause = f"{addr} is also the addr of the node at {doc.place(*first)}."
            doc.flag(keys, "duplicate-address", cause, "Give each node its own address or port.")


def _check_copies(blocks: list[Block]) -> None:
    """A request may go to any block that has its name, so those must turn it into the same answer."""

    def shared(block: Block) -> dict[str, object]:
        context = block.get("placement", "objective", "context")
        return {"model": _model(block, "model"), "revision": block.get("revision"), "context": context}

    firsts: dict[str, Block] = {}
    for block in (block for block in blocks if block.get("model") and not block.broken("names")):
        for name in _names(block) or [_model(block, "model")]:
            first = firsts.setdefault(name, block)
            if differing := [key for key, value in shared(first).items() if shared(block)[key] != value]:
                cause = (
                    f"{first.name} and {block.name} both answer to {name}, which makes them copies, "
                    f"but they differ in their {differing[0]}."
                )
                block.flag(("names",), "conflict", cause, "Make that the same, or give each its own names.")
                break


def _check_roles(block: Block, nodes: list[dict[str, Any]]) -> None:
    addrs = [node["addr"] for node in nodes if "addr" in node and node.get("role") != "standby"]
    addrs += [join_address(found.address, found.port) for found in candidates(block)]
    active = {_identity(addr): addr for addr in addrs}
    for index, node in enumerate(nodes):
        if "standby_for" not in node or block.broken("nodes", index, "role"):
            continue
        keys = ("nodes", index, "standby_for")
        if node.get("role", "active") == "active":
            block.flag(
                keys, "conflict", "An active node has standby_for.", "Add role: standby, or remove it."
            )
        elif _identity(node["standby_for"]) not in active and all("addr" in other for other in nodes):
            cause = f"standby_for is {node['standby_for']}, which is the addr of no active node."
            fix = did_you_mean(node["standby_for"], active.values()) + "Copy that node's addr."
            block.flag(keys, "unknown-node", cause, fix)
    roles = {node.get("role", "active") for node in nodes}
    if roles in ({"standby"}, {"draining"}) and not block.given("discover"):
        block.flag(("nodes",), "no-nodes", "No node is active.", "Give at least one node role: active.")


def _check_objective(block: Block) -> None:
    at = ("placement", "objective")
    policy, optimize = block.get(*at[:2], "policy"), block.get(*at, "optimize", default="throughput")
    if policy == "manual" and optimize != "throughput":
        cause = f"optimize: {optimize} is not used, because policy: manual leaves nothing to choose."
        block.flag((*at, "optimize"), "no-effect", cause, "Remove it, or change the policy.", WARNING)
    aim = Pipeline("", (), policy=policy or Pipeline.policy, optimize=optimize)
    if (
        block.get(*at, "hop_secs") is not None
        and not aim.needs_speeds
        and not block.broken(*at[:2], "policy")
    ):
        cause = f"hop_secs is not used, because {aim.aim} does not place by time."
        fix = "Remove it, or set policy: auto, policy: throughput or optimize: latency."
        block.flag((*at, "hop_secs"), "no-effect", cause, fix, NOTICE)


def build_pipeline(block: Block, host_of: Mapping[Keys, str]) -> Pipeline:
    placement = block.get("placement", default={})
    objective = placement.get("objective", {})
    listed = enumerate(block.get("nodes", default=()))
    nodes = [
        _node(entry, host_of[*block.at, "nodes", index], block.get("rng_seed")) for index, entry in listed
    ]
    nodes += [discovered_node(block, found, host_of[found.at]) for found in candidates(block)]
    spelt = {_identity(node.addr): node.addr for node in nodes}
    return Pipeline(
        model=_model(block, "model"),
        draft_model=_model(block, "draft_model") if block.get("draft_model") else None,
        nodes=tuple(
            replace(node, standby_for=node.standby_for and spelt[_identity(node.standby_for)])
            for node in nodes
        ),
        revision=block.get("revision"),
        policy=placement.get("policy", Pipeline.policy),
        context=objective.get("context"),
        heartbeat_timeout=float(block.get("heartbeat_timeout", default=Pipeline.heartbeat_timeout)),
        serve_weights=block.get("serve_weights") or block.doc.get(*DIALS_IN, default=False),
        max_requests=block.get("max_requests", default=Pipeline.max_requests),
        reserve_ram_gb=float(block.get("reserve_ram_gb", default=Pipeline.reserve_ram_gb)),
        rng_seed=block.get("rng_seed"),
        speculation=block.get("speculation", default=Pipeline.speculation),
        optimize=objective.get("optimize", Pipeline.optimize),
        hop_secs=float(objective["hop_secs"]) if "hop_secs" in objective else None,
        kv_bytes_per_layer_token=objective.get("kv_bytes_per_layer_token"),
        precision_ladder=tuple(objective.get("precision_ladder", ())),
        newcomer=newcomer(block),
        names=_names(block),
        key=block.name,
    )


def outline_pipeline(
    doc: Document, addresses: Mapping[Keys, tuple[str, int]], host_of: Mapping[Keys, str]
) -> Pipeline:
    """Of a file with faults: only where all its nodes are. A ckpt_dir that cannot be read is blank."""
    nodes = [
        Node(*place, host_of[at], doc.get(*(at if at[-2] == "nodes" else at[:-2]), "ckpt_dir", default=""))
        for at, place in addresses.items()
    ]
    return Pipeline("", tuple(nodes))


def _names(block: Block) -> tuple[str, ...]:
    names = block.get("names", default=())
    return (names,) if isinstance(names, str) else tuple(names)


def _model(block: Block, key: str) -> str:
    name, folder = block.get(key), str(block.doc.path(*block.at, key))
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
