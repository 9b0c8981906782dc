"""`pipeline.discover`: hosts that become nodes if they pass the probe."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from flodl_modules.module_utils.base.findings import NOTICE, WARNING

from .document import Document
from .model import Node
from .tree import Keys
from .values import parse_addr, parse_devices, parse_host, parse_ssh, same_as

DISCOVER = ("pipeline", "discover")
DIALS_IN = ("cluster", "controller", "join", "discovery")
PORT = 9100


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
