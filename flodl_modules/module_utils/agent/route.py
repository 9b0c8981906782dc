"""The address and interface by which the other ranks reach this host."""

from __future__ import annotations

import ipaddress
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Iterable, Iterator, Mapping

from ..address import is_loopback, is_ours, resolve, source_towards
from ..findings import refuse
from ..probe.looks import listed, read
from ..probe.network import interface_matches, interfaces
from .recipe import Recipe

CHOSEN_BY = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


@dataclass(frozen=True)
class Route:
    ip: str
    interface: str


def advertised(recipe: Recipe, peers: Iterable[str], env: Mapping[str, str]) -> Route:
    """Never by the host's own name, which may mean 127.0.1.1, nor by its first interface, which may be
    docker0. Loopback is the answer only where the controller and every peer are on this machine too."""
    known = interfaces()
    for setting in filter(None, map(env.get, CHOSEN_BY)):
        matching = [Route(ip, name) for name, ip in known if interface_matches(setting, name)]
        if not matching:
            cause = f"No interface with an address matches {setting}. This host has {listed(dict(known))}."
            raise refuse("interface-missing", cause, f"Name one that routes to the peers in {CHOSEN_BY[0]}.")
        return min(matching, key=lambda route: (route.interface != setting, is_loopback(route.ip)))
    ip = next(_candidates(recipe, peers, known), None)
    interface = ip and next((name for name, own in known if own == ip), _routed_interface(ip))
    if not ip or not interface:
        cause = f"This host has no route to {recipe.ssh['target'] if recipe.ssh else recipe.controller_host}."
        raise refuse("no-route", cause, "Check that the name resolves here, and that the network is up.")
    return Route(ip, interface)


def _candidates(recipe: Recipe, peers: Iterable[str], known: list[tuple[str, str]]) -> Iterator[str]:
    declared = resolve(recipe.address) if recipe.address else []
    yield from (ip for ip in declared if not is_loopback(ip) and is_ours(ip))
    first_hop = resolve(recipe.ssh["target"] if recipe.ssh else recipe.controller_host)
    outward = [ip for ip in (*first_hop, *peers) if not is_loopback(ip)]
    yield from filter(None, map(source_towards, outward))
    if first_hop and not outward:
        yield "127.0.0.1"
    elif recipe.ssh and not first_hop:  # an alias of ssh's own
        yield from (ip for name, ip in known if name == _routed_interface("0.0.0.0"))


def _routed_interface(ip: str) -> str | None:
    """By the kernel's IPv4 routes, for an address that is not its interface's first."""
    best = (-1, None) if ":" in ip else max(_routes_to(ipaddress.IPv4Address(ip)), default=(-1, None))
    return best[1]


def _routes_to(address: ipaddress.IPv4Address) -> Iterator[tuple[int, str]]:
    for row in map(str.split, read(Path("/proc/net/route")).splitlines()[1:]):
        network, mask = (socket.ntohl(int(row[column], 16)) for column in (1, 7))
        if int(address) & mask == network:
            yield mask, row[0]
