"""The address and interface by which the other ranks reach this host."""

from __future__ import annotations

import ipaddress
from dataclasses import dataclass
from typing import Iterable, Iterator, Mapping

from ..base.address import is_loopback, is_ours, is_public, resolve, source_towards
from ..base.commands import wait_for
from ..base.findings import Refusal, refuse
from ..base.looks import listed
from ..network.guard import guard_fault, is_guarded
from ..system.interfaces import interface_matches, interfaces, local_addresses, routes
from .recipe import Recipe

CHOSEN_BY = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
GUARD_WAIT = 15.0  # for the network's service to notice an agent that has just started, and to try twice


@dataclass(frozen=True)
class Route:
    ip: str
    interface: str

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """What tells gloo, TensorPipe and NCCL where to listen. With a blank one they would guess."""
        own = {
            "GLOO_SOCKET_IFNAME": self.interface,
            "TP_SOCKET_IFNAME": self.interface,
            "NCCL_SOCKET_IFNAME": f"={self.interface}",
        }
        return {name: env.get(name) or value for name, value in own.items()}


def advertised(recipe: Recipe, peers: Iterable[str], env: Mapping[str, str]) -> Route:
    """Refuses where a rank would listen on a public address, unless the network is trusted."""
    known = interfaces()
    route = _choose(recipe, peers, env, known)
    public = [one for one in _listeners(route, env, known) if is_public(one.ip)]
    if public and not recipe.trusted_network:
        raise _exposed(public[0], route, known)
    return route


def require_no_public_address(network: str | None = None) -> None:
    """For deploy.launcher. torchrun's store listens on every interface, unless it is we who start it.

    `network` names the cluster if it has a private network, whose firewall may keep callers out.
    """
    named = {**{ip: ip for ip in local_addresses()}, **{ip: f"{ip} ({name})" for name, ip in interfaces()}}
    public = [shown for ip, shown in named.items() if is_public(ip)]
    if not public or (network and wait_for(lambda: is_guarded(network), GUARD_WAIT)):
        return
    cause = f"deploy.launcher may listen on {listed(public)}, and PyTorch's ports have no authentication."
    fix = "Let a firewall admit only the cluster there, and set deploy.network: trusted."
    if network:
        cause += " The private network cannot close them here, which takes cgroup v2 and nftables 0.9.9."
        cause += f" {fault}" if (fault := guard_fault(network)) else ""
    raise refuse("public-address", cause, fix + " Or set it to wireguard." * (not network))


def _listeners(route: Route, env: Mapping[str, str], known: list[tuple[str, str]]) -> Iterator[Route]:
    """The store takes the route's address. The others are told only interfaces, and take each one's first."""
    yield route
    for variable, setting in route.variables(env).items():
        nccl = variable.startswith("NCCL")
        only_six = nccl and env.get("NCCL_SOCKET_FAMILY") == "AF_INET6"
        for name, ip in {name: ip for name, ip in reversed(known) if ":" in ip or not only_six}.items():
            if interface_matches(setting if nccl else f"={setting}", name):
                yield Route(ip, name)


def _exposed(public: Route, route: Route, known: list[tuple[str, str]]) -> Refusal:
    cause = (
        f"Ranks would listen on {public.ip}, a public address, and PyTorch's ports have no authentication."
    )
    if public.ip != route.ip and public.interface == route.interface:
        cause += f" It comes before {route.ip} on {route.interface}, so gloo and NCCL would take it."
    firsts = {name: ip for name, ip in reversed(known) if not is_loopback(ip)}
    private = [f"{name} ({ip})" for name, ip in sorted(firsts.items()) if not is_public(ip)]
    fix = (
        f"In the host's env, let {' and '.join(CHOSEN_BY)} name a private interface that reaches the other "
        f"hosts{f' (it has {listed(private)})' if private else ''}, or lo if it trains alone. Or set "
        "deploy.network: wireguard; or trusted, if a firewall admits only the cluster."
    )
    return refuse("public-address", cause, fix)


def _choose(
    recipe: Recipe, peers: Iterable[str], env: Mapping[str, str], known: list[tuple[str, str]]
) -> Route:
    """Never by the host's own name, which may mean 127.0.1.1, nor by its first interface, which may be
    docker0. Loopback is the answer only where the controller and every peer are on this machine too."""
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
    if ":" in ip:
        return None
    matching = [(route.prefixlen, name) for name, route in routes() if ipaddress.ip_address(ip) in route]
    return max(matching)[1] if matching else None
