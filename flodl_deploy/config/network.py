"""`deploy.network` and `deploy.wireguard`: the private network, and the controller's place on it."""

from __future__ import annotations

import ipaddress

from flodl_modules.module_utils.base.findings import WARNING
from flodl_modules.module_utils.base.remote import parse_host
from flodl_modules.module_utils.network.settings import Names, default_subnet, hub_address

from .flodl import WORKERS
from .model import Controller, Network
from .schema import Document
from .syntax import Keys, dotted
from .workloads import Traits

_CHOICE = ("deploy", "network")
_BLOCK = ("deploy", "wireguard")


def build_network(
    doc: Document, traits: Traits, controller: Controller | None, recipes: list[Keys]
) -> Network | None:
    if doc.get(*_CHOICE) != "wireguard":
        if doc.given(*_BLOCK) and not doc.broken(*_CHOICE):
            cause = "deploy.wireguard is not used, because deploy.network is not wireguard."
            doc.flag(_BLOCK, "no-effect", cause, "Add `network: wireguard`, or remove it.", WARNING)
        if doc.get(*_CHOICE) == "trusted" and not traits.has_controller:
            cause = (
                "deploy.network: trusted is not used, because only a pipeline and workload: torch heed it."
            )
            doc.flag(_CHOICE, "no-effect", cause, "Remove it.", WARNING)
        return None
    if not traits.has_controller:
        cause = "The private network needs a controller of ours as its hub, and this file has none."
        doc.flag(_CHOICE, "conflict", cause, "Use it with a pipeline or workload: torch. floDl has join.ssh.")
        return None
    if controller is None:
        if traits.trains:
            cause = "The private network has its hub on the controller's host, and the file names none."
            doc.flag(_CHOICE, "missing-key", cause, "Add deploy.controller.")
        return None
    if controller.standby:
        cause = "The private network has its hub on the controller's host, and would be lost with that host."
        fix = "Remove deploy.standby_controller, or `network: wireguard`: a pipeline uses TLS anyway."
        doc.flag(("deploy", "standby_controller"), "conflict", cause, fix)
    if traits.trains:
        _check_other_ways(doc, recipes)
    name, block = doc.get("deploy", "name", default="default"), doc.get(*_BLOCK, default={})
    public = [parse_host(block["public_address"])] if "public_address" in block else []
    network = Network(
        subnet=str(ipaddress.IPv4Network(block.get("subnet") or default_subnet(name))),
        interface=Names(name).interface,
        endpoints=(controller.address, *public),
        **{key: block[key] for key in ("port", "mtu") if key in block},
    )
    if controller.port == network.port + 2:
        cause = f"The private network and the controller would both use TCP port {controller.port}."
        doc.flag(
            (*_BLOCK, "port"), "duplicate-address", cause, "Change deploy.port or deploy.wireguard.port."
        )
    for keys in doc.places:
        if keys[-1:] == ("nccl_socket_ifname",) or (keys[-2:-1] == ("env",) and keys[-1] in network.env):
            cause = f"{dotted(keys)} is not used, because tensors travel on the private network."
            if doc.get(*keys):
                doc.flag(keys, "no-effect", cause, "Remove it, or leave it blank.", WARNING)
    return network


def on_network(controller: Controller | None, network: Network | None) -> Controller | None:
    if controller is None or network is None:
        return controller
    return Controller(controller.host, hub_address(network.subnet), controller.port, private=True)


def _check_other_ways(doc: Document, recipes: list[Keys]) -> None:
    """Settings that would take control traffic past the private network."""
    ways: list[Keys] = [(*recipe, key) for recipe in recipes for key in ("ssh", "controller")]
    ways += [(*WORKERS, index, "tunnel") for index in range(len(doc.get(*WORKERS, default=[])))]
    for keys in (*ways, ("cluster", "controller", "join", "tunnel_only")):
        if doc.get(*keys):
            cause = (
                f"{dotted(keys)} is another way to the controller, and deploy.network allows only its own."
            )
            doc.flag(keys, "conflict", cause, "Remove it. deploy.controller says where the hub is.")
