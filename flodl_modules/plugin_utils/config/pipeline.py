"""The `pipeline` block: its rules across keys, and its dataclasses."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...module_utils.findings import NOTICE
from .document import Document
from .model import Node, Pipeline
from .values import did_you_mean, names_every_interface, parse_addr, parse_devices, parse_layers, same_as

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_NODES = ("pipeline", "nodes")
# Settings of rlx that have no meaning here, and why.
MEANINGLESS = {
    "seq": "prompts may have any length up to the context",
    "placement.objective.on_unknown_kv": "the cache's size is always known from the model's config",
    "placement.objective.kv_dtype": "the cache has its node's precision",
}


def check_pipeline(doc: Document) -> None:
    nodes, discover = doc.get(*_NODES, default=[]), ("pipeline", "discover")
    finds = any(doc.get(*discover, key) or doc.broken(*discover, key) for key in ("ssh_hosts", "subnet"))
    if not (nodes or finds or doc.broken(*_NODES) or doc.broken(*discover) or doc.given("pipeline", "node")):
        fix = "List at least one under nodes ([[node]] in TOML), with addr and ckpt_dir."
        doc.flag(_NODES, "no-nodes", "The pipeline has no nodes.", fix)
    if doc.get(*discover, "ssh_hosts") and not doc.given(*discover, "ckpt_dir"):
        fix = "Add ckpt_dir: the weights' folder on those hosts."
        doc.flag(discover, "missing-key", "pipeline.discover has ssh_hosts and no ckpt_dir.", fix)
    _check_addresses(doc, nodes)
    if doc.get("pipeline", "serve_weights") is False and doc.get(
        "cluster", "controller", "join", "discovery"
    ):
        cause = "With discovery, nodes that dial in get their weights from the controller."
        doc.flag(("pipeline", "serve_weights"), "conflict", cause, "Remove it, or set it to true.")
    if doc.get("pipeline", "placement", "policy") == "manual":
        _check_manual(doc, nodes)
    for key, reason in MEANINGLESS.items():
        if doc.given(*(keys := ("pipeline", *key.split(".")))):
            cause = f"pipeline.{key} means nothing here: {reason}."
            doc.flag(keys, "no-effect", cause, "Remove it, unless rlx reads this file too.", NOTICE)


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
    active = {key: nodes[i]["addr"] for key, i in seen.items() if nodes[i].get("role") != "standby"}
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
    resting = all(node.get("role", "active") != "active" for node in nodes)
    if nodes and resting and not doc.given("pipeline", "discover"):
        doc.flag(_NODES, "no-nodes", "No node is active.", "Give at least one node role: active.")


def _check_manual(doc: Document, nodes: list[dict[str, Any]]) -> None:
    expected: int | None = 0
    for index, node in enumerate(nodes):
        keys = (*_NODES, index, "layers")
        if node.get("role", "active") != "active":
            continue
        if "layers" not in node or doc.broken(*_NODES, index, "role"):
            if node and not doc.given(*keys) and not doc.broken(*_NODES, index, "role"):
                cause = f"pipeline.nodes[{index}] has no layers, which policy: manual needs."
                doc.flag(
                    keys, "missing-key", cause, 'Add a range such as layers: "0:16", or change the policy.'
                )
            expected = None
            continue
        first, end = parse_layers(node["layers"])
        if expected is not None and first != expected:
            fault = "a gap" if first > expected else "an overlap"
            cause = f"Layers {first}:{end} make {fault}: the next layer to serve is {expected}."
            doc.flag(
                keys, "layers-not-contiguous", cause, f"Start this range at {expected}. 0:16 ends at 15."
            )
        expected = end


def build_pipeline(doc: Document, host_of: Mapping[int, str]) -> Pipeline:
    block = doc.get("pipeline")
    placement = block.get("placement", {})
    others = dict(_flatten({key: block[key] for key in ("seq", "placement", "discover") if key in block}))
    others.pop("placement.policy", None)
    return Pipeline(
        model=_model(doc),
        nodes=tuple(
            _node(n, host_of[i], block.get("rng_seed")) for i, n in enumerate(block.get("nodes", ()))
        ),
        revision=block.get("revision"),
        policy=placement.get("policy", Pipeline.policy),
        context=others.pop("placement.objective.context", None),
        heartbeat_timeout=float(block.get("heartbeat_timeout", Pipeline.heartbeat_timeout)),
        serve_weights=block.get("serve_weights")
        or doc.get("cluster", "controller", "join", "discovery", default=False),
        max_requests=block.get("max_requests", Pipeline.max_requests),
        reserve_ram_gb=float(block.get("reserve_ram_gb", Pipeline.reserve_ram_gb)),
        others=others,
    )


def _model(doc: Document) -> str:
    name, folder = doc.get("pipeline", "model"), str(doc.path("pipeline", "model"))
    return name if _HUB_NAME.fullmatch(name) and not os.path.isdir(folder) else folder


def _node(entry: dict[str, Any], host: str, seed: int | None) -> Node:
    address, port = parse_addr(entry["addr"])
    return Node(
        address=address,
        port=port,
        host=host,
        ckpt_dir=entry["ckpt_dir"],
        devices=parse_devices(entry.get("device", "cpu")),
        rng_seed=entry.get("rng_seed", seed),
        max_ram_gb=float(entry["max_ram_gb"]) if "max_ram_gb" in entry else None,
        layers=parse_layers(entry["layers"]) if "layers" in entry else None,
        **{key: entry[key] for key in ("precision", "kv_cache", "role", "standby_for") if key in entry},
    )


def _flatten(block: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in block.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
