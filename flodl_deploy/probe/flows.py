"""What the calls between hosts say of one host."""

from __future__ import annotations

import ipaddress
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flodl_modules.module_utils.base.address import is_loopback, join_address
from flodl_modules.module_utils.base.findings import NOTICE, WARNING, Finding
from flodl_modules.module_utils.base.looks import listed
from flodl_modules.module_utils.base.records import Pair, Report
from flodl_modules.module_utils.network.settings import PREFIX

from .cards import ALL_PAIRS_UP_TO, Card, Cards

MAX_SKEW = 1.0  # seconds
TUNNEL_FIXES = {
    "pair-blocked": (
        "Let each host's firewall accept the interface {0} (`sudo ufw allow in on {0}`). The controller's "
        "host must forward on it, which Docker forbids: `sudo iptables -I FORWARD -i {0} -o {0} -j ACCEPT`."
    ),
    "pair-stalled": "Lower deploy.wireguard.mtu to 80 less than the path between the hosts carries.",
}


def judge_flows(report: Report, cards: Cards, *, bandwidth: bool = False) -> list[Finding]:
    name = report["host"]
    findings = _clock(report["pairs"])
    late = [host for host, card in cards.items() if card is None]
    if late:
        cause = f"{listed(late)} had not been probed when {name} was, so those pairs are unchecked."
        findings.append(Finding("pairs-unchecked", cause, "Run the role under the linear strategy."))
    # A host that dropped out on the way is red already, and its peers are not to blame.
    present = {host: card for host, card in cards.items() if card and "called" in card}
    if present[name]["tunnels"]:
        cause = f"{name} reaches the controller through an ssh tunnel, so its pairs are not checked."
        findings.append(Finding("pairs-tunnelled", cause, "", NOTICE))
    if bandwidth and len(report["pairs"]) >= ALL_PAIRS_UP_TO:
        measured = sum(pair["mbps"] is not None for pair in report["pairs"])
        cause = (
            f"Bandwidth was measured to {measured} of {len(report['pairs'])} peers: "
            "those 1, 2, 4, 8 and so on places further in the play."
        )
        findings.append(Finding("bandwidth-sampled", cause, "", NOTICE))
    failed = {
        (caller, callee): pair
        for caller, card in present.items()
        for callee, pair in card["called"].items()
        if pair and callee in present and pair["faults"][0]["kind"] != "unresolved"  # the caller has said so
    }
    alike: dict[tuple[Any, ...], dict[str, Pair]] = defaultdict(dict)
    for (caller, callee), pair in failed.items():
        if name in (caller, callee) and name in _blamed(caller, callee, failed, present):
            faults = tuple((fault["kind"], fault["port"]) for fault in pair["faults"])
            alike[callee, faults][caller] = pair
    for (callee, _), pairs in alike.items():
        findings += _explain(callee, present[callee], pairs, present)
    return findings


def _blamed(
    caller: str, callee: str, failed: Mapping[tuple[str, str], Pair], cards: Mapping[str, Card]
) -> tuple[str, ...]:
    """Both ends, unless one of them fails with everybody, or only one can be done without."""
    optional = tuple(host for host in (caller, callee) if cards[host].get("optional"))
    if len(optional) == 1:
        return optional
    callers = [host for host, card in cards.items() if callee in card["called"]]
    callees = [host for host in cards[caller]["called"] if host in cards]
    deaf = len(callers) > 1 and all((host, callee) in failed for host in callers)
    mute = len(callees) > 1 and all((caller, host) in failed for host in callees)
    return (caller, callee) if deaf == mute else (callee,) if deaf else (caller,)


def _explain(callee: str, card: Card, pairs: Mapping[str, Pair], cards: Mapping[str, Card]) -> list[Finding]:
    callers, network, findings = listed(pairs), card["network"], []
    tunnel = cards[next(iter(pairs))]["network"]["interface"] or ""
    for fault in next(iter(pairs.values()))["faults"]:
        address, said = fault["address"], fault["error"]
        twins = [host for host in pairs if cards[host]["address"] == address]
        if fault["kind"] == "taken":
            cause = f"Port {fault['port']} on {callee} was free when the probe began, and is in use now."
            finding = Finding("port-in-use", cause, "Stop what has taken it, or let another probe finish.")
        elif _is_loopback_name(address):
            cause = f"{callers} cannot reach {callee} at {address}, which is a loopback address."
            finding = Finding(
                "address-loopback", cause, f"Give {callee} an address that the others can dial."
            )
        elif twins and network and fault["port"] == card["port"] and fault["kind"] != "stalled":
            cause = f"{listed(twins)} and {callee} both have {address}, on {network['interface']}."
            finding = Finding("address-shared", cause, "Use the interface that routes to the other hosts.")
        elif fault["kind"] == "stalled":
            cause = f"{callers} connects to {callee} at {address}, but data does not get through: {said}."
            fix = f"Give both ends one MTU that the path carries; try `ping -M do -s 1472 {address}`."
            finding = Finding("pair-stalled", cause, fix)
        else:
            ports, what = [str(fault["port"])], "a port that the job listens on"
            if fault["kind"] == "ephemeral":
                ports = ["{}-{}".format(*network["ephemeral_ports"])]
                what = "an ephemeral port like those of gloo and NCCL"
            if fault["port"] not in (port["port"] for port in card["ports"]):  # the rest went untried
                rest = [port["port"] for port in (*card["ports"], *card["stages"])]
                rest += [card["port"]] * (card["listens_on"] == "port")
                ports = list(dict.fromkeys([*map(str, rest), *ports]))
            place = join_address(address, fault["port"])
            cause = f"{callers} cannot connect to {callee} at {place}, {what}: {said}."
            sources = [pair["source"] for pair in pairs.values() if pair["source"]]
            fix = (
                firewall_rules(callee, sources, ports)
                if sources
                else f"Add a route to {address} on {callers}."
            )
            finding = Finding("pair-blocked", cause, fix)
        if tunnel.startswith(PREFIX) and finding.code in TUNNEL_FIXES:
            finding = replace(finding, fix=TUNNEL_FIXES[finding.code].format(tunnel))
        findings.append(finding)
    return findings


def _is_loopback_name(address: str) -> bool:
    try:
        return is_loopback(address)
    except ValueError:
        return address == "localhost"


def firewall_rules(callee: str, sources: Sequence[str], ports: Sequence[str]) -> str:
    six = ":" in sources[0]
    spans = ",".join(ports).replace("-", ":")
    source = ",".join(sources)
    block = ipaddress.ip_network(sources[0].partition("%")[0])
    each = f" (the last two for each of {len(sources)} sources)" if len(sources) > 1 else ""
    rich = " ".join(
        f"--add-rich-rule='rule family=ipv{block.version} source address={sources[0]} "
        f"port port={port} protocol=tcp accept'"
        for port in ports
    )
    return (
        f"Allow TCP from {source} to {callee} on {', '.join(ports)}, in every firewall and security group "
        f"between them. On {callee}, one of{each}:\n"
        f"  sudo nft 'insert rule inet filter input {'ip6' if six else 'ip'} saddr {{ {source} }} "
        f"tcp dport {{ {','.join(ports)} }} accept'\n"
        f"  sudo {'ip6tables' if six else 'iptables'} -I INPUT -p tcp -s {source} "
        f"-m multiport --dports {spans} -j ACCEPT\n"
        f"  sudo ufw insert 1 allow proto tcp from {sources[0]} to any port {spans}\n"
        f"  sudo firewall-cmd {rich}"
    )


def _clock(pairs: Sequence[Pair]) -> list[Finding]:
    """The host whose clock differs from most of its peers' is the odd one."""
    timed = [(pair, offset) for pair in pairs if (offset := pair["clock_offset_s"]) is not None]
    off = [(pair, offset) for pair, offset in timed if abs(offset) - (pair["rtt_ms"] or 0) / 2000 > MAX_SKEW]
    if 2 * len(off) <= len(timed):
        return []
    offset = statistics.median_low(offset for _, offset in off)
    way = "behind" if offset > 0 else "ahead of"
    peers = listed(pair["to"] for pair, _ in off)
    cause = f"This host's clock is {abs(offset):.1f} s {way} that of {peers}."
    return [Finding("clock-skew", cause, "Run `sudo timedatectl set-ntp true`.", WARNING)]
