"""A pipeline's `discover` block: the hosts that it makes nodes, and the settings of one that dials in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from flodl_modules.module_utils.base.findings import NOTICE, WARNING
from flodl_modules.module_utils.base.remote import parse_host, parse_ssh

from .blocks import Block
from .model import Node
from .syntax import Keys
from .values import parse_addr, parse_devices, same_as

DIALS_IN = ("cluster", "controller", "join", "discovery")
PORT = 9100


@dataclass(frozen=True)
class Candidate:
    at: Keys  # its entry in ssh_hosts
    address: str
    port: int
    ssh: dict[str, Any]


def candidates(block: Block) -> list[Candidate]:
    """The entries of ssh_hosts, less those whose addr a node or an earlier entry has."""
    listed = (parse_addr(node["addr"]) for node in block.get("nodes", default=[]) if "addr" in node)
    known = {(same_as(address), port) for address, port in listed}
    hosts = {name.lower(): entry for name, entry in block.doc.get("deploy", "hosts", default={}).items()}
    port, found = block.get("discover", "port", default=PORT), []
    for index, entry in enumerate(block.get("discover", "ssh_hosts", default=[])):
        if not entry:
            continue
        ssh = parse_ssh(entry)
        target = str(ssh["target"])
        address = parse_host(hosts.get(target.lower(), {}).get("address", target))
        if (same_as(address), port) not in known:
            known.add((same_as(address), port))
            found.append(Candidate((*block.at, "discover", "ssh_hosts", index), address, port, dict(ssh)))
    return found


def discovered_node(block: Block, candidate: Candidate, host: str) -> Node:
    given = block.get("discover", default={})
    return Node(
        address=candidate.address,
        port=candidate.port,
        host=host,
        ckpt_dir=given.get("ckpt_dir", ""),
        devices=parse_devices(given.get("device", "cpu")),
        precision=given.get("precision", Node.precision),
        rng_seed=block.get("rng_seed"),
        discovered=True,
        any_device="device" not in given,
        has_precision="precision" in given,
    )


def newcomer(block: Block) -> Node | None:
    unplaced = Candidate((), "", block.get("discover", "port", default=PORT), {})
    return discovered_node(block, unplaced, "") if block.doc.get(*DIALS_IN) else None


def check_discover(block: Block) -> None:
    if block.get("discover", "ssh_hosts") and not block.given("discover", "ckpt_dir"):
        fix = "Add ckpt_dir: the weights' folder on those hosts."
        block.flag(("discover",), "missing-key", f"{block.name}.discover has ssh_hosts and no ckpt_dir.", fix)
    if block.get("discover", "ssh_hosts") and block.get("placement", "policy") == "manual":
        cause = "policy: manual needs the layers of every node, and a discovered node has none."
        block.flag(("discover",), "conflict", cause, "List the hosts under nodes, or change the policy.")
    dials_in = block.doc.get(*DIALS_IN)
    if dials_in and block.given("discover", "ckpt_dir") and not block.given("discover", "ssh_hosts"):
        cause = (
            f"{block.name}.discover.ckpt_dir is not used: a node that dials in keeps its weights in its home."
        )
        block.flag(("discover", "ckpt_dir"), "no-effect", cause, "Remove it, or set deploy.home.", WARNING)
    if block.get("discover", "subnet"):
        cause = (
            f"{block.name}.discover.subnet asks for a scan. That would find nothing: a deploy needs a login."
        )
        fix = f"Name the hosts in {block.name}.discover.ssh_hosts, and remove subnet."
        block.flag(("discover", "subnet"), "subnet-scan", cause, fix)
    elif block.get("discover") and not (
        block.given("discover", "ssh_hosts") or block.given("discover", "subnet") or dials_in
    ):
        cause = f"{block.name}.discover is not used, because it has no ssh_hosts."
        block.flag(("discover",), "no-effect", cause, "Add ssh_hosts, or remove it.", WARNING)
    elif block.given("discover", "timeout_ms"):
        cause = f"{block.name}.discover.timeout_ms means nothing here: it belongs to rlx's scan of a subnet."
        fix = "Remove it, unless rlx reads this file too."
        block.flag(("discover", "timeout_ms"), "no-effect", cause, fix, NOTICE)
