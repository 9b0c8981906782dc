"""The facts that hosts learn of each other, whom each calls, and where one differs from the rest.

Where one host differs from the others. The largest group sets the standard, the first on a tie.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

from flodl_modules.module_utils.base.findings import ERROR, NOTICE, WARNING, Finding
from flodl_modules.module_utils.base.looks import listed
from flodl_modules.module_utils.base.records import Report
from flodl_modules.module_utils.base.request import Request
from flodl_modules.module_utils.system.gpus.gpu import VENDOR_NAMES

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
    key, port = (listener["key"], listener["port"]) if listener else (None, None)
    place = (address, port, "free")
    own = [port for port in nodes if (port["address"], port["port"], port["state"]) == place]
    ports = [
        {"address": controller if port["use"] != "node" else port["address"], "port": port["port"]}
        for port in report["ports"]
        if port["state"] == "free" and port not in own
    ]
    return {
        "key": key,
        "port": port,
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
        "copies": request.script,  # its hosts copy checkpoints where none shares the folder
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


def compare(name: str, all_cards: Cards, markers: Collection[str]) -> list[Finding]:
    """`markers` names the hosts whose file this host saw in the checkpoint path."""
    cards = {host: card for host, card in all_cards.items() if card}
    own, findings = cards[name], []
    # With a tunnel in the cluster, floDl averages through the controller and NCCL spans no two hosts.
    grave = WARNING if any(card["tunnels"] for card in cards.values()) else ERROR

    def usual(value: Callable[[Card], Any]) -> tuple[Card, str] | None:
        return _standard(name, cards, value)

    if other := usual(lambda card: card["vendor"]):
        cause = (
            f"{name} has {VENDOR_NAMES[own['vendor']]} GPUs; {other[1]}: {VENDOR_NAMES[other[0]['vendor']]}."
        )
        fix = "NCCL cannot join two vendors: run them apart, or pass --cpu for one of floDl's CPU modes."
        findings.append(Finding("vendor-differs", cause, fix, grave))
    minor = usual(lambda card: card["nccl"] and card["nccl"].rpartition(".")[0])
    if other := minor or usual(lambda card: card["nccl"]):
        cause = f"{name} loads NCCL {own['nccl']}; {other[1]}: {other[0]['nccl']}."
        fix = f"Install NCCL {other[0]['nccl']} on {name}, or put it first on LD_LIBRARY_PATH."
        findings.append(Finding("nccl-differs", cause, fix, grave if minor else WARNING))
    if other := usual(lambda card: card["torch"]):
        cause = f"{name} has libtorch {own['torch']}; {other[1]}: {other[0]['torch']}."
        findings.append(Finding("libtorch-differs", cause, "Install one version everywhere.", WARNING))
    elif other := usual(lambda card: card["variant"]):
        cause = f"{name} has the libtorch variant {own['variant']}; {other[1]}: {other[0]['variant']}."
        findings.append(Finding("libtorch-differs", cause, "", NOTICE))
    if other := usual(lambda card: card["data"] and card["data"]["fingerprint"]):
        ours, theirs = own["data"], other[0]["data"]
        how = "names, sizes or bytes differ"
        if ours["entries"] != theirs["entries"]:
            how = f"{ours['entries']} entries against {theirs['entries']}"
        cause = (
            f"{ours['path']} on {name} does not hold the same data as {theirs['path']} on {other[1]}: {how}."
        )
        fix = "Mount the same export everywhere, or copy the data again."
        findings.append(Finding("data-differs", cause, fix, ERROR if own["data_given"] else WARNING))
    return findings + _unshared(name, cards, markers)


def _standard(name: str, cards: Mapping[str, Card], value: Callable[[Card], Any]) -> tuple[Card, str] | None:
    """Where the host is odd: a card of the standard group, and that group's names."""
    values = {host: value(card) for host, card in cards.items() if value(card)}
    if name not in values:
        return None
    standard = Counter(values.values()).most_common(1)[0][0]
    hosts = [host for host in values if values[host] == standard]
    return None if name in hosts else (cards[hosts[0]], listed(hosts))


def _unshared(name: str, cards: Mapping[str, Card], markers: Collection[str]) -> list[Finding]:
    """Hosts that see most of the writers' files have the shared folder. The others are at fault."""
    writers = [host for host, card in cards.items() if card["checkpoints"] and "called" in card]
    unseen = [host for host in writers if host not in markers]
    if name not in writers:
        return []
    if cards[name].get("copies"):  # only a mix is a fault, and only those that share can see it
        if not unseen or set(writers) - set(unseen) <= {name}:
            return []
    elif 2 * len(unseen) < len(writers):
        return []
    path = cards[name]["checkpoints"]
    cause = (
        f"deploy.checkpoint_path is not shared: {name} does not see what {listed(unseen)} wrote in {path}."
    )
    return [Finding("checkpoint-not-shared", cause, "Mount one export there on every host.")]
