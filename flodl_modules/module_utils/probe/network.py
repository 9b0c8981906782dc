"""The address and interface that a job will use, and whether its ports are free."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping

from ..agent.recipe import Recipe
from ..agent.route import Route, advertised
from ..base.account import Account
from ..base.address import (
    interface_address,
    is_loopback,
    is_ours,
    listen,
    own_address,
    resolve,
    source_towards,
)
from ..base.findings import NOTICE, WARNING, Finding, Refusal, refuse
from ..base.layout import own_ports
from ..base.looks import Seen, entries, listed, read
from ..base.request import Request
from ..network.obstacles import obstacles, programs
from ..network.settings import NetworkSettings
from ..system.interfaces import interface_matches, interfaces
from ..system.programs import look_at_programs
from .listener import PROCESS_NAME


def look_at_private_network(request: Request, login: Account) -> Seen:
    """The fact `up` says whether the job's address exists, so that the other hosts can call it."""
    assert request.network
    wanted = NetworkSettings.from_json(request.network)
    findings = obstacles(wanted)
    findings += look_at_programs(Request(programs=programs(), service=True), login).findings
    if not wanted.hub and not any(map(resolve, wanted.endpoints)):
        cause = f"This host cannot resolve {' or '.join(wanted.endpoints)}, the controller's name."
        findings.append(
            Finding("name-unresolved", cause, "Add it to DNS or /etc/hosts, or use an IP address.")
        )
    installed = NetworkSettings.installed(wanted.cluster)
    up = (
        installed is not None
        and (installed.identity, installed.mtu) == (wanted.identity, wanted.mtu)
        and interface_address(wanted.names.interface) is not None
    )
    if not up:
        cause = "The private network is not up on this host, so its ports and pairs are not checked."
        fix = "A deploy brings it up and checks them before it starts a service."
        findings.append(Finding("network-not-up", cause, fix, NOTICE))
    return Seen({"up": up}, findings)


def look_at_network(request: Request, account: Account, owned_home: str) -> Seen:
    seen = Seen({"ports": []})
    if request.address:
        try:
            seen.facts["network"] = _place(request)
        except Refusal as refusal:
            seen.findings += refusal.findings
    if request.controller and not resolve(request.controller):
        cause = f"This host cannot resolve {request.controller}, the controller's name."
        fix = "Add it to DNS or /etc/hosts, or use an IP address."
        seen.findings.append(Finding("name-unresolved", cause, fix))
    own, restarting = own_ports(account, owned_home, request.cluster, request.host or "")
    for wanted in request.ports:
        try:
            ip = own_address(wanted["address"], request.peers)
        except Refusal as refusal:
            if wanted["use"] != "launcher":
                seen.findings += [finding for finding in refusal.findings if finding not in seen.findings]
            continue
        port = {"address": ip, "port": wanted["port"], "use": wanted["use"], "state": "free"}
        seen.facts["ports"].append(port)
        try:
            listen(ip, port["port"]).close()
        except Refusal as refusal:
            held = refusal.findings[0].code == "port-in-use"
            port["state"] = "ours" if held and port["port"] in own else "held" if held else "barred"
            if not held:
                seen.findings += refusal.findings
        if port["port"] in restarting and port["state"] in ("free", "ours"):
            port["state"] = "restarting"
            cause = f"The service on port {port['port']} has just failed, so no host tries that port."
            seen.findings.append(Finding("port-unchecked", cause, "See `fdl-deploy status`.", NOTICE))
    return seen


def _place(request: Request) -> dict[str, Any]:
    known, interface = interfaces(), None
    if request.recipe:
        route = _route_of_ranks(request, Recipe(**request.recipe))
        address, interface = route.ip, route.interface
    elif request.interface:
        matching = [(name, ip) for name, ip in known if interface_matches(request.interface, name)]
        if not matching:
            have = listed((f"{name} ({ip})" for name, ip in known), 16)
            cause = f"No interface with an address matches {request.interface}. This host has {have}."
            raise refuse(
                "interface-missing", cause, "Set nccl_socket_ifname to one that routes to the peers."
            )
        address = matching[0][1]
    else:
        address = _job_address(request)
    ephemeral = [int(port) for port in read(Path("/proc/sys/net/ipv4/ip_local_port_range")).split()]
    return {
        "address": address,
        "interface": next((name for name, ip in known if ip == address), interface),
        "ephemeral_ports": ephemeral or [49152, 65535],
    }


def _route_of_ranks(request: Request, recipe: Recipe) -> Route:
    """As the agent will choose it, or refuse to. Peers whose names only ssh knows will tell it their IPs."""
    peers = [ip for peer in request.peers for ip in resolve(peer)]
    route = advertised(recipe, peers, request.env)
    if is_loopback(route.ip) and request.peers:
        return advertised(replace(recipe, address=_job_address(request)), peers, request.env)
    return route


def _job_address(request: Request) -> str:
    try:
        return own_address(request.address or "", request.peers)
    except Refusal:
        if not (request.training or request.script):
            raise
        # A training host's name may be a mere ssh alias: its ranks use whatever routes to their peers.
        routes = (source_towards(ip) for peer in request.peers for ip in resolve(peer) if not is_loopback(ip))
        dialled = os.environ.get("SSH_CONNECTION", "").split()[2:3]
        return next(filter(None, routes), None) or next(filter(is_ours, dialled), "127.0.0.1")


def displace_listener(port: int) -> Seen:
    """End the listener that an interrupted probe left on a job's port, so that the next run works."""
    with contextlib.suppress(OSError):
        if left := re.match(rf"{PROCESS_NAME} \(pid (\d+)", _holder(port) or ""):
            os.kill(int(left[1]), signal.SIGTERM)
            while _holder(port) is not None and os.path.exists(f"/proc/{left[1]}/fd/0"):
                time.sleep(0.05)
    return Seen()


def port_held(port: Mapping[str, Any], host: str) -> Finding:
    number, use = port["port"], port["use"]
    holder = _holder(number) or "another program"
    if holder.startswith(f"{PROCESS_NAME} "):
        cause = f"Port {number} is in use by the listener of another probe, {holder}."
        return Finding("port-in-use", cause, "It ends by itself within minutes. Wait, or kill it.")
    if use == "launcher":
        cause = f"The controller's port {number} is held by {holder}."
        return Finding(
            "port-in-use", cause, "Unless that is floDl's launcher, stop it or change the port.", WARNING
        )
    setting = "deploy.port" if use == "controller" else "the node's addr"
    cause = f"Port {number} on {port['address']}, which the {use} needs, is in use by {holder}."
    fix = f"Stop that program (see `sudo ss -tanp 'sport = :{number}'`), or change the port in {setting}."
    fix += " If it is this cluster under another name, user, home or FLODL_HOME, go back to that one,"
    fix += f" or run `fdl-deploy down --limit {host}` with it first."
    return Finding("port-in-use", cause, fix)


def _holder(port: int) -> str | None:
    """Who has the port. Never its command line, which may hold a secret."""
    tables = read(Path("/proc/net/tcp")) + read(Path("/proc/net/tcp6"))
    rows = [row for row in map(str.split, tables.splitlines()) if row[1].endswith(f":{port:04X}")]
    rows = [row for row in rows if row[3] == "0A"] or rows  # listeners, else a connection from that port
    if not rows:
        return None
    sockets = {f"socket:[{row[9]}]" for row in rows}
    for process in entries(Path("/proc")):
        for descriptor in entries(process / "fd") if process.name.isdecimal() else ():
            with contextlib.suppress(OSError):
                if os.readlink(descriptor) in sockets:
                    return f"{read(process / 'comm').strip()} (pid {process.name}, uid {rows[0][7]})"
    return f"a process of uid {rows[0][7]}"
