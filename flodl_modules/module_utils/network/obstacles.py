"""What keeps the private network from running on this host. The probe and the deploy both ask."""

from __future__ import annotations

import ipaddress
import os
import socket
from pathlib import Path
from typing import Iterator

from ..base.findings import Finding
from ..system.interfaces import interfaces, routes
from .settings import NetworkSettings

WIDEST = 8  # a shorter prefix is a default route, whole or in the halves that a VPN makes of it


def kernel_has_wireguard() -> bool:
    lists = [Path("/lib/modules", os.uname().release, f"modules.{kind}") for kind in ("dep", "builtin")]
    return Path("/sys/module/wireguard").exists() or any(
        file.is_file() and b"/wireguard.ko" in file.read_bytes() for file in lists
    )


def programs() -> list[str]:
    return ["wg", "ip", "nft", *([] if kernel_has_wireguard() else ["wireguard-go"])]


def obstacles(settings: NetworkSettings) -> list[Finding]:
    if not Path("/run/systemd/system").is_dir():
        cause = "The private network runs as a systemd service on Linux, and this host has no systemd."
        return [Finding("network-unavailable", cause, "Leave the host out, or remove deploy.network.")]
    findings = [*_overlaps(settings), *_held_ports(settings)]
    if os.geteuid() != 0:
        cause = "deploy.network is wireguard, which only root can set up, and this login is not root."
        findings.append(Finding("needs-root", cause, "Set deploy.become: true, or log in as root."))
    if not kernel_has_wireguard() and not Path("/dev/net/tun").exists():
        cause = "This kernel has no WireGuard, and there is no /dev/net/tun for wireguard-go."
        fix = "Run `sudo modprobe tun`. A container must be given that device and CAP_NET_ADMIN."
        findings.append(Finding("network-unavailable", cause, fix))
    return findings


def _overlaps(settings: NetworkSettings) -> list[Finding]:
    addresses = [(name, ipaddress.IPv4Network(ip)) for name, ip in interfaces() if ":" not in ip]
    ours = (settings.names.interface, settings.names.enrolment)
    for name, route in (*routes(), *addresses):
        if name not in ours and route.prefixlen >= WIDEST and route.overlaps(settings.network):
            cause = f"The private network's {settings.subnet} overlaps {route}, which is on {name} here."
            fix = "Set deploy.wireguard.subnet to a range that no host of the cluster uses."
            return [Finding("subnet-in-use", cause, fix)]
    return []


def _held_ports(settings: NetworkSettings) -> Iterator[Finding]:
    running = NetworkSettings.installed(settings.cluster)
    ours = range(running.port, running.inner_port + 1) if running else ()
    for port in (settings.port, settings.enrolment_port if settings.hub else settings.inner_port):
        try:
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as trial:
                trial.bind(("", 0 if port in ours else port))
        except OSError:
            cause = f"UDP port {port}, which the private network needs, is in use."
            fix = "Set deploy.wireguard.port. Each cluster on a host takes three ports from its own."
            yield Finding("port-in-use", cause, fix)
            return
