"""Any host but the controller's: it enrols with the hub, and talks to each peer directly where it can.

The hub's peer holds the whole subnet, so relaying needs nothing. Another spoke starts as a peer that holds no
address. Its handshake succeeds at both ends or at neither, and each end then gives it its address. From there
on full-size echoes watch the path, and their silence takes the address back.
"""

from __future__ import annotations

import contextlib
import ipaddress
import itertools
import random
import socket
import threading
import time
from dataclasses import dataclass
from typing import Any, Callable, Mapping, Sequence

from ..base.address import is_loopback, join_address, resolve, source_towards
from ..base.findings import Refusal, refuse
from . import role
from .device import Device, Peer
from .role import Role, log, spawn
from .settings import NetworkSettings

RENEW_EVERY = 3.0
TRIES = 3  # through the tunnel, before enrolling again
_HEADERS = 28  # IPv4 and UDP
_CALL, _REPLY = b"?", b"!"
# In ticks of about a second. A starved process counts none, so it blames no path.
TRIAL = 10  # for each of a peer's addresses
ECHO_EVERY = 2
SILENCE = 8
RETRY = 10
LONG_RETRY = 600  # for a path that carries handshakes and no data

Member = Mapping[str, Any]
_MEMBER = {"key": str, "host": str, "address": str, "addresses": [str], "seen_at": str, "nat": bool}
_LEASE = {"address": str, "hub": str, "hub_ip": str, "members": [_MEMBER]}


class Echo:
    """Sends and answers the full-size UDP packets that show whether a direct path carries data."""

    def __init__(self, address: str, port: int, mtu: int) -> None:
        self.address, self._port, self._size = address, port, mtu - _HEADERS
        self._heard: set[str] = set()
        self._lock = threading.Lock()
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind((address, port))
        spawn(self._listen)

    def call(self, address: str) -> None:
        with contextlib.suppress(OSError):
            self._socket.sendto(_CALL * self._size, socket.MSG_DONTWAIT, (address, self._port))

    def heard(self) -> set[str]:
        """Who has replied since the last time."""
        with self._lock:
            heard, self._heard = self._heard, set()
        return heard

    def _listen(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                data, sender = self._socket.recvfrom(1 << 16)
                if data.startswith(_CALL):
                    self._socket.sendto(_REPLY * len(data), socket.MSG_DONTWAIT, sender)
                else:
                    with self._lock:
                        self._heard.add(sender[0])


def may_connect(one: Member, other: Member) -> bool:
    """Two hosts behind NAT may share a LAN. One alone behind it cannot be dialled, so it is relayed."""
    return bool(one["nat"] == other["nat"] or one["seen_at"] == other["seen_at"])


@dataclass
class _Path:
    since: int  # the tick of the last echo, or of the start of its trial
    echoed: bool = False
    attempt: int = 0
    retry_at: int = 0


class Paths:
    """Chooses for each other spoke between a direct path and the hub."""

    def __init__(self, device: Device, port: int, call: Callable[[str], None]) -> None:
        """`call` asks a private address for an echo."""
        self._device, self._port, self._call = device, port, call
        self._paths: dict[str, _Path] = {}

    def reconcile(
        self, tick: int, own: str, members: Sequence[Member], peers: Mapping[str, Peer], echoes: set[str]
    ) -> dict[str, Any]:
        """`own` is this host's key, and `peers` leaves the hub out. Returns each other member's path."""
        me = next((one for one in members if one["key"] == own), None)
        others = {one["key"]: one for one in members if one is not me}
        tried = {key: one for key, one in others.items() if me and one["addresses"] and may_connect(me, one)}
        for key in peers.keys() - tried.keys():
            self._device.drop_peer(key)
        self._paths = {key: self._paths.get(key) or _Path(tick) for key in tried}
        direct = {
            key
            for key, one in tried.items()
            if self._step(tick, one, peers.get(key), one["address"] in echoes)
        }
        return {
            one["address"]: {"host": one["host"], "path": "direct" if key in direct else "relayed"}
            for key, one in others.items()
        }

    def _step(self, tick: int, member: Member, peer: Peer | None, echoed: bool) -> bool:
        key, route = member["key"], f"{member['address']}/32"
        path = self._paths[key]
        if peer is None or not (peer.last_handshake or peer.routes):
            if tick >= path.retry_at and (peer is None or tick - path.since >= TRIAL):
                address = member["addresses"][path.attempt % len(member["addresses"])]
                self._device.set_peer(key, endpoint=join_address(address, self._port), keepalive=True)
                path.since, path.attempt = tick, path.attempt + 1
            return False
        if peer.routes != route:
            self._device.set_peer(key, routes=route)
            path.since, path.echoed = tick, False
            log.info("%s is reached directly", member["host"])
        elif echoed:
            path.since, path.echoed = tick, True
        elif tick - path.since > SILENCE:
            self._device.drop_peer(key)
            self._paths[key] = _Path(tick, retry_at=tick + (RETRY if path.echoed else LONG_RETRY))
            log.info("%s has fallen silent, and is reached through the hub", member["host"])
            return False
        if tick % ECHO_EVERY == 0:
            self._call(member["address"])
        return True


def no_answer(settings: NetworkSettings, why: str) -> Refusal:
    names, ports = settings.names, f"{settings.port} and {settings.enrolment_port}"
    cause = (
        f"The controller's host, at {' or '.join(settings.endpoints)}, does not answer over WireGuard: {why}."
    )
    fix = (
        f"Let UDP through to its ports {ports}, and let its firewall accept the interfaces {names.interface} "
        f"and {names.enrolment}. It must have been deployed with this cluster's name, subnet and token."
    )
    return refuse("network-unreachable", cause, fix)


class Spoke(Role):
    STORED = _LEASE

    def __init__(self, settings: NetworkSettings, secret: str) -> None:
        super().__init__(settings, secret)
        self._lease: dict[str, Any] = self.stored or {}  # address, hub, hub_ip, version, members
        self._contact: dict[str, Any] = {"connected": False}
        self._echo: Echo | None = None
        self._paths = Paths(self.device, settings.port, lambda address: self._echoes().call(address))
        self._started = False
        Device(settings.names.enrolment).remove()

    def reconcile(self, tick: int) -> dict[str, Any]:
        with self.lock:
            if not self._started:
                self._started = True
                spawn(self._keep_lease)
            lease = self._lease
            status = {"address": lease.get("address"), **self._contact}
            if lease:
                peers, own = self._match_hub(), self.keys[1]
                status["peers"] = self._paths.reconcile(
                    tick, own, lease["members"], peers, self._echoes().heard()
                )
                status["nat"] = any(one["nat"] for one in lease["members"] if one["key"] == own)
        return status

    def _echoes(self) -> Echo:
        if self._echo is None or self._echo.address != self._lease["address"]:
            self._echo = Echo(self._lease["address"], self.settings.inner_port, self.settings.mtu)
        return self._echo

    def _match_hub(self, *, afresh: bool = False) -> Mapping[str, Peer]:
        """Returns the other peers."""
        peers, key = dict(self.bring_up(self._lease["address"])), self._lease["hub"]
        if afresh:  # a session that the hub has forgotten would hold the new one up
            self.device.drop_peer(key)
        if peers.pop(key, None) is None or afresh:
            endpoint = join_address(self._lease["hub_ip"], self.settings.port)
            self.device.set_peer(key, routes=self.settings.subnet, endpoint=endpoint, keepalive=True)
        return peers

    def _keep_lease(self) -> None:
        failures, attempts = 0, itertools.count()
        while True:
            try:
                if not self._lease or failures >= TRIES:
                    self._enrol(next(attempts))
                    failures = 0
                self._renew(self.settings.hub_address, self._lease["hub_ip"])
                failures, fault = 0, None
            except OSError as error:
                failures, fault = failures + 1, no_answer(self.settings, error.strerror or str(error))
            except Refusal as refusal:
                failures, fault = failures + 1, refusal
            self._contact = {"connected": fault is None, "fault": fault and fault.to_json()}
            time.sleep((1.0 if fault else RENEW_EVERY) * random.uniform(0.8, 1.2))

    def _enrol(self, attempt: int) -> None:
        ips = [ip for name in self.settings.endpoints for ip in resolve(name) if not is_loopback(ip)]
        if not ips:
            raise no_answer(self.settings, "this host cannot resolve that name")
        hub_ip = ips[attempt % len(ips)]
        with role.connect(self.settings, self.secret, hub_ip) as address:
            self._renew(address, hub_ip)
        with self.lock:
            self._match_hub(afresh=True)
        log.info("enrolled through %s as %s", hub_ip, self._lease["address"])

    def _is_outer(self, ip: str) -> bool:
        return not ("%" in ip or is_loopback(ip) or ipaddress.ip_address(ip) in self.settings.network)

    def _renew(self, address: str, hub_ip: str) -> None:
        declared = resolve(self.settings.address) if self.settings.address else []
        addresses = [ip for ip in (*declared[:3], source_towards(hub_ip)) if ip and self._is_outer(ip)]
        request = {
            "key": self.keys[1],
            "host": self.settings.host,
            "addresses": list(dict.fromkeys(addresses)),
            "address": self._lease.get("address"),
            "version": self._lease.get("version"),
        }
        with socket.create_connection((address, self.settings.inner_port), role.TIME_LIMIT) as stream:
            reply = role.ask(stream, self.secret, request)
        with self.lock:
            members = self._lease["members"] if reply["members"] is None else reply["members"]
            self._lease = {**reply, "members": members, "hub_ip": hub_ip}
            self.store(self._lease)
