"""This host's network interfaces and routes."""

from __future__ import annotations

import ipaddress
import re
import socket
import sys
from pathlib import Path
from typing import Iterator

from ..base.address import interface_address
from ..base.looks import read


def interfaces() -> list[tuple[str, str]]:
    """Each interface's first IPv4 address, then the IPv6 addresses that need no scope."""
    found = [(name, ip) for _, name in socket.if_nameindex() if (ip := interface_address(name))]
    for row in map(str.split, read(Path("/proc/net/if_inet6")).splitlines()):
        if not row[0].startswith("fe80"):
            found.append((row[-1], str(ipaddress.IPv6Address(int(row[0], 16)))))
    return found


def local_addresses() -> list[str]:
    """All of Linux's IPv4 addresses, such as a floating one that is not its interface's first."""
    found = re.findall(r"\|-- (\S+)\n(?: +/.*\n)*? +/32 host LOCAL", read(Path("/proc/net/fib_trie")))
    return list(dict.fromkeys(found))


def routes() -> Iterator[tuple[str, ipaddress.IPv4Network]]:
    """The interface and the destination of each of Linux's IPv4 routes."""
    for row in map(str.split, read(Path("/proc/net/route")).splitlines()[1:]):
        address, mask = (socket.inet_ntoa(int(row[at], 16).to_bytes(4, sys.byteorder)) for at in (1, 7))
        yield row[0], ipaddress.IPv4Network(f"{address}/{mask}", strict=False)


def interface_matches(setting: str, name: str) -> bool:
    """NCCL_SOCKET_IFNAME: prefixes, whole names after `=`, and all others after `^`."""
    excluding = setting.startswith("^")
    exact = setting.lstrip("^").startswith("=")
    wanted = filter(None, map(str.strip, setting.lstrip("^=").split(",")))
    return any(name == entry if exact else name.startswith(entry) for entry in wanted) != excluding
