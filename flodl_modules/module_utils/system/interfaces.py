"""This host's network interfaces."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import socket
import struct
from pathlib import Path

from ..base.looks import is_mac, read


def interfaces() -> list[tuple[str, str]]:
    """Each interface's first IPv4 address, then the IPv6 addresses that need no scope."""
    found = []
    get_address = 0xC0206921 if is_mac() else 0x8915  # SIOCGIFADDR
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(handle, get_address, struct.pack("256s", name.encode()))
                found.append((name, socket.inet_ntoa(reply[20:24])))
    for row in map(str.split, read(Path("/proc/net/if_inet6")).splitlines()):
        if not row[0].startswith("fe80"):
            found.append((row[-1], str(ipaddress.IPv6Address(int(row[0], 16)))))
    return found


def interface_matches(setting: str, name: str) -> bool:
    """NCCL_SOCKET_IFNAME: prefixes, whole names after `=`, and all others after `^`."""
    excluding = setting.startswith("^")
    exact = setting.lstrip("^").startswith("=")
    wanted = filter(None, map(str.strip, setting.lstrip("^=").split(",")))
    return any(name == entry if exact else name.startswith(entry) for entry in wanted) != excluding
