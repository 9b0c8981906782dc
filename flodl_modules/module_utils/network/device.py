"""One WireGuard interface, and the nftables table that keeps it apart from other networks.

Private keys reach `wg` on its standard input. The table is needed because Linux takes a packet for any of its
addresses on any interface: a neighbour on the LAN could simply route to the private address.
"""

from __future__ import annotations

import contextlib
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Collection, Mapping

from ..base.address import interface_address
from ..base.commands import SERVICE_PATH
from ..base.findings import Refusal, refuse
from .guard import guard_rules
from .settings import Names, NetworkSettings

TIMEOUT = 20.0
KEEPALIVE = 25  # seconds; shorter than a NAT's memory


def tool(*command: str, input: str = "") -> str:
    """The output of `wg`, `ip` or `nft`."""
    try:
        ended = subprocess.run(
            command,
            check=False,
            input=input,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
            env={"PATH": SERVICE_PATH, "LC_ALL": "C"},
        )
        if ended.returncode == 0:
            return ended.stdout
        said = " ".join((ended.stderr or ended.stdout).split())[-400:]
    except (OSError, subprocess.TimeoutExpired) as error:
        said = getattr(error, "strerror", None) or f"no answer in {TIMEOUT:g} s"
    fix = "Check that root may create WireGuard interfaces and nftables rules here."
    raise refuse("network-failed", f"`{' '.join(command[:4])}` failed: {said}", fix)


def public_key(private: str) -> str:
    return tool("wg", "pubkey", input=private).strip()


def userspace_program() -> str:
    """Some releases of Debian's package call it `wireguard`."""
    return "wireguard" if shutil.which("wireguard", path=SERVICE_PATH) else "wireguard-go"


@dataclass(frozen=True)
class Peer:
    """A peer as WireGuard sees it now."""

    endpoint: str | None
    routes: str  # its allowed IPs
    last_handshake: int  # its time, or 0 if none has succeeded


def parse_dump(text: str) -> tuple[str, int, dict[str, Peer]]:
    """The interface's public key, its port, and its peers by key."""
    own, *rows = (line.split("\t") for line in text.splitlines())
    blank = {"(none)": ""}
    peers = {
        row[0]: Peer(blank.get(row[2], row[2]) or None, blank.get(row[3], row[3]), int(row[4]))
        for row in rows
    }
    return own[1], int(own[2]), peers


@dataclass(frozen=True)
class Device:
    name: str

    @property
    def exists(self) -> bool:
        return Path("/sys/class/net", self.name).exists()

    def ensure(self, keys: tuple[str, str], port: int, address: str, mtu: int) -> Mapping[str, Peer]:
        """Change only what differs, so that a running tunnel is left alone. `port` 0 is any."""
        if not self.exists:
            self._create()
        key, listening, peers = parse_dump(tool("wg", "show", self.name, "dump"))
        if key != keys[1] or port not in (0, listening):
            options = ("private-key", "/dev/stdin", "listen-port", str(port))
            tool("wg", "set", self.name, *options, input=keys[0])
        if interface_address(self.name) != address.partition("/")[0]:
            tool("ip", "-4", "address", "flush", "dev", self.name)
            tool("ip", "address", "add", address, "dev", self.name)
        facts = Path("/sys/class/net", self.name)
        if int((facts / "mtu").read_text()) != mtu or not int((facts / "flags").read_text(), 16) & 1:
            tool("ip", "link", "set", self.name, "mtu", str(mtu), "up")
        return peers

    def _create(self) -> None:
        try:
            tool("ip", "link", "add", self.name, "type", "wireguard")
        except Refusal:
            tool(userspace_program(), self.name)  # it goes into the background, and ends with its interface

    def set_peer(
        self, key: str, *, routes: str | None = None, endpoint: str | None = None, keepalive: bool = False
    ) -> None:
        """With `keepalive`, a handshake starts at once, and is tried for as long as it fails."""
        options = [] if routes is None else ["allowed-ips", routes]
        options += ["endpoint", endpoint] if endpoint else []
        options += ["persistent-keepalive", str(KEEPALIVE)] if keepalive else []
        tool("wg", "set", self.name, "peer", key, *options)

    def drop_peer(self, key: str) -> None:
        tool("wg", "set", self.name, "peer", key, "remove")

    def remove(self) -> None:
        if self.exists:
            with contextlib.suppress(Refusal):  # it may be going already
                tool("ip", "link", "delete", self.name)


def rules(settings: NetworkSettings, cgroups: Collection[str] = ()) -> str:
    """The whole table. It only ever drops, so it opens nothing that another table closes."""
    names, subnet, inner = settings.names, settings.subnet, settings.inner_port
    main, enrolment = f'"{names.interface}"', f'"{names.enrolment}"'
    ours = f'{{ {main}, {enrolment}, "lo" }}'
    chains = {
        "prerouting priority -350": [
            f"iifname != {ours} ip daddr {subnet} drop",
            f"iifname != {ours} ip saddr {subnet} drop",
        ],
        "input priority -10": [
            f"iifname {enrolment} tcp {'dport' if settings.hub else 'sport'} {inner} accept",
            f"iifname {enrolment} drop",
            *(rule for cgroup in cgroups for rule in guard_rules(cgroup)),
        ],
        "forward priority -10": [
            *([f"iifname {main} oifname {main} accept"] if settings.hub else []),
            f"iifname {{ {main}, {enrolment} }} drop",
            f"oifname {{ {main}, {enrolment} }} drop",
        ],
        "output priority -10": [
            f"oifname != {ours} ip daddr {subnet} drop",  # while the interface is away
            f"oifname {main} icmp type redirect drop",  # a relayed host has no shorter way
            # The hub's last packets to a host that has finished enrolling get no answer in the clear.
            f"icmp type destination-unreachable icmp code 3 @th,224,16 {settings.enrolment_port} drop",
            f"icmpv6 type destination-unreachable icmpv6 code 4 @th,384,16 {settings.enrolment_port} drop",
        ],
    }
    lines = [f"table inet {names.table}", f"delete table inet {names.table}", f"table inet {names.table} {{"]
    for hook, body in chains.items():
        lines += [f"chain {hook.split()[0]} {{", f"type filter hook {hook};", *body, "}"]
    return "\n".join([*lines, "}", ""])


def has_firewall(names: Names) -> bool:
    try:
        return "drop" in tool("nft", "list", "table", "inet", names.table)
    except Refusal:
        return False


def install_firewall(settings: NetworkSettings, cgroups: Collection[str] = ()) -> None:
    """Replaces the table at once. Where that fails, the old one stays."""
    tool("nft", "-f", "-", input=rules(settings, cgroups))


def remove_firewall(names: Names) -> None:
    if has_firewall(names):
        tool("nft", "delete", "table", "inet", names.table)


def forward_within(names: Names) -> None:
    """Let the hub relay. The setting is this interface's own, so the host routes nothing else."""
    switch = Path("/proc/sys/net/ipv4/conf", names.interface, "forwarding")
    if switch.read_text().strip() != "1":
        switch.write_text("1")
