"""What hosts learn of each other: a card with the few facts that are compared, and where to call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flodl_modules.module_utils.base.records import Report
from flodl_modules.module_utils.base.request import Request

Card = Mapping[str, Any]
Cards = Mapping[str, Card | None]  # by host; None where a host has not taken the step yet

ALL_PAIRS_UP_TO = 32  # hosts; past that, bandwidth is sampled


def card_of(
    report: Report,
    listener: Mapping[str, Any] | None,
    settings: Mapping[str, Any],
    controller: str | None,
) -> dict[str, Any]:
    """`controller` is the name under which hosts dial the controller.

    The listener is on a `port` of the job's, or on an `ephemeral` one like those that the job needs, or,
    where stages hold their own, on a `spare` one that a firewall may well close.
    """
    request = Request.from_json(settings)
    vendors = [] if request.cpu else sorted({gpu["vendor"] for gpu in report["gpus"] if gpu["offered"]})
    libtorch, data = report["libtorch"] or {}, report["data_path"] or {}
    vendor = libtorch["vendor"] if libtorch.get("vendor") in vendors else next(iter(vendors), None)
    checkpoints = report["checkpoint_path"] or {}
    nodes = [port for port in report["ports"] if port["use"] == "node"]
    address = report["network"]["address"] if report["network"] else controller
    place = (address, listener and listener["port"], "free")
    own = [port for port in nodes if (port["address"], port["port"], port["state"]) == place]
    ports = [
        {"address": controller if port["use"] != "node" else port["address"], "port": port["port"]}
        for port in report["ports"]
        if port["state"] == "free" and port not in own
    ]
    return {
        "key": listener and listener["key"],
        "port": listener and listener["port"],
        "network": report["network"],  # None for a controller without a node, which calls nobody
        "address": address,
        "listens_on": "port" if own or not report["network"] else "spare" if nodes else "ephemeral",
        "stages": [port for port in nodes if port["state"] == "ours"],
        "ports": ports if report["network"] else [],
        "tunnels": request.tunnels,
        "vendor": vendor if request.training else None,
        "nccl": (report["nccl"] or {}).get("version") if vendor == "nvidia" else None,
        "torch": libtorch.get("torch"),
        "variant": libtorch.get("path", "").rstrip("/").rpartition("/")[2] or None,
        "data": data if "fingerprint" in data else None,
        "data_given": bool(request.data_path),
        "checkpoints": checkpoints.get("writable") and checkpoints["path"],
    }


def order_for(name: str, cards: Cards, *, bandwidth: bool) -> dict[str, Any]:
    """Whom a host calls: everyone else, starting with the next, so that bandwidth tests seldom queue."""
    listening = [(host, card) for host, card in cards.items() if card and card["port"]]
    names = [host for host, _ in listening]
    calls = any(host == name and card["network"] for host, card in listening)
    position = names.index(name) if calls else 0
    others = listening[position + 1 :] + listening[:position] if calls else []
    peers = [
        {
            "host": host,
            "address": card["address"],
            "listens_on": card["listens_on"],
            "stages": card["stages"],
            "port": card["port"],
            "key": card["key"],
            "ports": card["ports"],
            "bandwidth": bandwidth and (len(names) <= ALL_PAIRS_UP_TO or step.bit_count() == 1),
        }
        for step, (host, card) in enumerate(others, 1)
    ]
    markers = {
        host: card["key"] for host, card in cards.items() if card and card["key"] and card["checkpoints"]
    }
    return {"do": "dial", "peers": peers, "markers": markers}
