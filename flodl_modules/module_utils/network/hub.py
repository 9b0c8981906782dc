"""The controller's host: it enrols the others, tells them of each other, and relays where it must."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from typing import Any

from ..base.address import listen
from ..base.files import digest
from ..base.findings import Refusal
from . import door, wire
from .guard import forward_within
from .leases import Lease, Leases
from .role import Role, log, spawn
from .settings import NetworkSettings

MAX_CALLERS = 64
DOOR_TICKS = 3


class Hub(Role):
    def __init__(self, settings: NetworkSettings, secret: str) -> None:
        super().__init__(settings, secret)
        self._leases = Leases(settings.subnet, self.stored or (), time.monotonic())
        self._members: list[dict[str, Any]] = []
        self._version = ""
        self._peers: set[str] = set()
        self._served: set[str] = set()

    def tend(self, tick: int) -> dict[str, Any]:
        with self.lock:
            self._match_peers()
        forward_within(self.settings.names)
        self._serve(self.settings.hub_address)
        if tick % DOOR_TICKS == 0 or len(self._served) < 2:
            self._serve(door.keep_open(self.settings, self.secret))
        peers = {one["address"]: {"host": one["host"], "path": "direct"} for one in self._members}
        return {"address": self.settings.hub_address, "connected": True, "peers": peers}

    def _match_peers(self) -> None:
        peers = self.bring_up(self.settings.hub_address)
        self._leases.expire(time.monotonic())
        active = self._leases.active()
        for key in peers.keys() - active.keys():
            self.device.drop_peer(key)
        self._peers = peers.keys() & active.keys()
        for key, lease in active.items():
            if key not in peers:
                self._add(lease)
            elif peers[key].greeted:
                lease.endpoint = peers[key].endpoint
        self.store(self._leases.to_json())
        self._members = self._leases.members()
        self._version = digest(self._members)

    def _add(self, lease: Lease) -> None:
        """After a reboot the hub calls first, as a spoke takes 15 s to notice that its session is gone."""
        routes = f"{lease.address}/32"
        self.device.set_peer(lease.key, routes=routes, endpoint=lease.endpoint, greet=bool(lease.endpoint))
        self._peers.add(lease.key)
        log.info("%s has %s", lease.host, lease.address)

    def _serve(self, address: str) -> None:
        if address not in self._served:
            spawn(self._accept, listen(address, self.settings.inner_port))
            self._served.add(address)

    def _accept(self, server: socket.socket) -> None:
        places = threading.Semaphore(MAX_CALLERS)

        def attend(stream: socket.socket, caller: tuple[str, int]) -> None:
            try:
                with stream, contextlib.suppress(OSError, RecursionError):
                    wire.answer(stream, self.secret, self._renew)
            except Refusal:
                log.warning("%s did not prove the token", caller[0])
            finally:
                places.release()

        while places.acquire():
            try:
                spawn(attend, *server.accept())
            except OSError:
                places.release()
                time.sleep(0.1)

    def _renew(self, request: Any) -> dict[str, Any]:
        with self.lock:
            lease = self._leases.renew(request, time.monotonic())
            if lease.key not in self._peers:
                self._add(lease)
            members = None if request.get("version") == self._version else self._members
            return {
                "address": lease.address,
                "hub": self.keys[1],
                "version": self._version,
                "members": members,
            }
