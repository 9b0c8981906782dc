"""Where one host differs from the others. The largest group sets the standard, the first on a tie."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

from flodl_modules.module_utils.base.findings import ERROR, NOTICE, WARNING, Finding
from flodl_modules.module_utils.base.looks import listed
from flodl_modules.module_utils.system.gpus.gpu import VENDOR_NAMES

from .cards import Card, Cards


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
    if name not in writers or 2 * len(unseen) < len(writers):
        return []
    path = cards[name]["checkpoints"]
    cause = (
        f"deploy.checkpoint_path is not shared: {name} does not see what {listed(unseen)} wrote in {path}."
    )
    return [Finding("checkpoint-not-shared", cause, "Mount one export there on every host.")]
