"""Any host but the controller's: it gets its address and its peers from the hub, and keeps in touch."""

from __future__ import annotations

import ipaddress
import itertools
import random
import socket
import time
from typing import Any, Mapping

from ..base.address import is_loopback, join_address, resolve, source_towards
from ..base.findings import Refusal, refuse
from . import door, wire
from .device import Device, Peer
from .echo import Echo
from .paths import Paths
from .role import Role, log, spawn
from .settings import NetworkSettings

RENEW_EVERY = 3.0
TRIES = 3  # through the tunnel, before enrolling again


def no_answer(settings: NetworkSettings, why: str) -> Refusal:
    names, ports = settings.names, f"{settings.port} and {settings.door_port}"
    cause = (
        f"The controller's host, at {' or '.join(settings.endpoints)}, does not answer over WireGuard: {why}."
    )
    fix = (
        f"Let UDP through to its ports {ports}, and let its firewall accept the interfaces {names.interface} "
        f"and {names.door}. It must have been deployed with this cluster's name, subnet and token."
    )
    return refuse("network-unreachable", cause, fix)


class Spoke(Role):
    def __init__(self, settings: NetworkSettings, secret: str) -> None:
        super().__init__(settings, secret)
        self._lease: dict[str, Any] = self.stored or {}  # address, hub, hub_ip, version, members
        self._contact: dict[str, Any] = {"connected": False}
        self._echo: Echo | None = None
        self._paths = Paths(self.device, settings.port, lambda address: self._echoes().call(address))
        self._started = False
        Device(settings.names.door).remove()

    def tend(self, tick: int) -> dict[str, Any]:
        with self.lock:
            if not self._started:
                self._started = True
                spawn(self._keep_in_touch)
            lease = self._lease
            status = {"address": lease.get("address"), **self._contact}
            if lease:
                peers, own = self._match_hub(), self.keys[1]
                status["peers"] = self._paths.tend(tick, own, lease["members"], peers, self._echoes().heard())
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
            self.device.set_peer(key, routes=self.settings.subnet, endpoint=endpoint, greet=True)
        return peers

    def _keep_in_touch(self) -> None:
        failures, turns = 0, itertools.count()
        while True:
            try:
                if not self._lease or failures >= TRIES:
                    self._enrol(next(turns))
                    failures = 0
                self._renew(self.settings.hub_address, self._lease["hub_ip"])
                failures, fault = 0, None
            except OSError as error:
                failures, fault = failures + 1, no_answer(self.settings, error.strerror or str(error))
            except Refusal as refusal:
                failures, fault = failures + 1, refusal
            self._contact = {"connected": fault is None, "fault": fault and fault.to_json()}
            time.sleep((1.0 if fault else RENEW_EVERY) * random.uniform(0.8, 1.2))

    def _enrol(self, turn: int) -> None:
        ips = [ip for name in self.settings.endpoints for ip in resolve(name) if not is_loopback(ip)]
        if not ips:
            raise no_answer(self.settings, "this host cannot resolve that name")
        hub_ip = ips[turn % len(ips)]
        with door.connect(self.settings, self.secret, hub_ip) as address:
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
        with socket.create_connection((address, self.settings.inner_port), wire.TIME_LIMIT) as stream:
            reply = wire.ask(stream, self.secret, request)
        with self.lock:
            members = self._lease["members"] if reply["members"] is None else reply["members"]
            self._lease = {**reply, "members": members, "hub_ip": hub_ip}
            self.store(self._lease)
