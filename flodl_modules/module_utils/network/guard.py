"""The nftables table that keeps the private network apart from a host's other networks.

Linux takes a packet for any of its addresses on any interface. Binding to the private address is therefore
not enough: a neighbour on the LAN could simply route to it.
"""

from __future__ import annotations

from pathlib import Path

from ..base.findings import Refusal
from .device import tool
from .settings import Names, NetworkSettings


def rules(settings: NetworkSettings) -> str:
    """The whole table. It only ever drops, so it opens nothing that another table closes."""
    names, subnet, inner = settings.names, settings.subnet, settings.inner_port
    main, door = f'"{names.interface}"', f'"{names.door}"'
    ours = f'{{ {main}, {door}, "lo" }}'
    chains = {
        "prerouting priority -350": [
            f"iifname != {ours} ip daddr {subnet} drop",
            f"iifname != {ours} ip saddr {subnet} drop",
        ],
        "input priority -10": [
            f"iifname {door} tcp {'dport' if settings.hub else 'sport'} {inner} accept",
            f"iifname {door} drop",
        ],
        "forward priority -10": [
            *([f"iifname {main} oifname {main} accept"] if settings.hub else []),
            f"iifname {{ {main}, {door} }} drop",
            f"oifname {{ {main}, {door} }} drop",
        ],
        "output priority -10": [
            f"oifname != {ours} ip daddr {subnet} drop",  # while the interface is away
            f"oifname {main} icmp type redirect drop",  # a relayed host has no shorter way
            # The hub's last words to a guest that has left the door get no answer in the clear.
            f"icmp type destination-unreachable icmp code 3 @th,224,16 {settings.door_port} drop",
            f"icmpv6 type destination-unreachable icmpv6 code 4 @th,384,16 {settings.door_port} drop",
        ],
    }
    lines = [f"table inet {names.table}", f"delete table inet {names.table}", f"table inet {names.table} {{"]
    for hook, body in chains.items():
        lines += [f"chain {hook.split()[0]} {{", f"type filter hook {hook};", *body, "}"]
    return "\n".join([*lines, "}", ""])


def is_raised(names: Names) -> bool:
    try:
        return "drop" in tool("nft", "list", "table", "inet", names.table)
    except Refusal:
        return False


def raise_guard(settings: NetworkSettings) -> None:
    tool("nft", "-f", "-", input=rules(settings))


def lower_guard(names: Names) -> None:
    if is_raised(names):
        tool("nft", "delete", "table", "inet", names.table)


def forward_within(names: Names) -> None:
    """Let the hub relay. The setting is this interface's own, so the host routes nothing else."""
    switch = Path("/proc/sys/net/ipv4/conf", names.interface, "forwarding")
    if switch.read_text().strip() != "1":
        switch.write_text("1")
