"""Which of this host's addresses a service listens on."""

from __future__ import annotations

import errno
import fcntl
import ipaddress
import socket
import struct
import sys
from typing import Iterable

from .findings import refuse

# The addresses that the internet does not route. Any other is public, also for the firewall's rules.
PRIVATE_NETWORKS = tuple(
    ipaddress.ip_network(network)
    for network in (
        *("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"),
        *("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "::/127", "fe80::/10"),  # this host or link
        *("192.0.0.0/24", "198.18.0.0/15", "240.0.0.0/4"),  # reserved, and used within some sites
        *("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24", "2001:db8::/32"),  # for examples
    )
)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip.partition("%")[0]).is_loopback


def is_public(ip: str) -> bool:
    address = ipaddress.ip_address(ip.partition("%")[0])
    address = getattr(address, "ipv4_mapped", None) or address
    return not any(address in network for network in PRIVATE_NETWORKS)


def family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def resolve(name: str) -> list[str]:
    """The name's addresses, IPv4 first; none where it does not resolve."""
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        return []
    return sorted({str(entry[4][0]) for entry in found}, key=lambda ip: (":" in ip, ip))


def is_ours(ip: str) -> bool:
    try:
        with socket.socket(family_of(ip)) as trial:
            trial.bind((ip, 0))
    except OSError:
        return False
    return True


def source_towards(ip: str) -> str | None:
    """The address that this host would send from. Connecting a UDP socket sends nothing."""
    try:
        with socket.socket(family_of(ip), socket.SOCK_DGRAM) as trial:
            trial.connect((ip, 9))
            return str(trial.getsockname()[0])
    except OSError:
        return None


def interface_address(name: str) -> str | None:
    """The first IPv4 address of an interface."""
    request = 0xC0206921 if sys.platform == "darwin" else 0x8915  # SIOCGIFADDR
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
            reply = fcntl.ioctl(handle, request, struct.pack("256s", name.encode()))
    except OSError:
        return None
    return socket.inet_ntoa(reply[20:24])


def own_address(declared: str, peers: Iterable[str]) -> str:
    """The IP to bind and advertise for the declared name, given the other hosts' names.

    Many hosts files map a machine's own name to 127.0.1.1, which no other host can dial.
    `%NAME` stands for whatever address the private network has given its interface.
    """
    if declared.startswith("%"):
        if private := interface_address(declared[1:]):
            return private
        cause = f"The private network's interface {declared[1:]} has no address on this host."
        raise refuse("network-down", cause, "See `journalctl -u 'flodl-*-network'`, or deploy again.")
    ours = [ip for ip in resolve(declared) if is_ours(ip)]
    outward = [ip for ip in ours if not is_loopback(ip)]
    if outward:
        return outward[0]
    if not ours:
        raise refuse(
            "address-not-here",
            f"{declared} is not an address of this host.",
            "Give the node an addr that the host has (see `ip addr`), or add `ssh` to name the right host.",
            permanent=True,
        )
    routes = (source_towards(ip) for peer in peers for ip in resolve(peer) if not is_loopback(ip))
    return next((source for source in routes if source), ours[0])


def listen(ip: str, port: int) -> socket.socket:
    """A listening socket. `::` takes IPv4 too."""
    try:
        return socket.create_server((ip, port), family=family_of(ip), dualstack_ipv6=ip == "::", backlog=1024)
    except OSError as error:
        place = join_address(ip, port)
        if error.errno == errno.EADDRINUSE:
            fix = f"Stop the program that holds it (`ss -ltnp 'sport = :{port}'`), or choose another port."
            raise refuse("port-in-use", f"Port {port} is in use: cannot listen on {place}.", fix) from None
        cause = f"Cannot listen on {place}: {error.strerror}."
        raise refuse(
            "cannot-listen", cause, "Choose an address of this host and a port above 1023."
        ) from None
