"""The controller's host: it leases addresses to the others, introduces them, and forwards for them.

Addresses are leased at run time: a host that dials in is in no plan, and adding one changes no other's
release.
"""

from __future__ import annotations

import contextlib
import ipaddress
import re
import socket
import threading
import time
from dataclasses import asdict, dataclass, field
from typing import Any, Iterable, Mapping

from ..base.address import listen
from ..base.files import digest
from ..base.findings import Refusal, refuse
from ..base.layout import TEXT_OR_NONE, exactly
from . import role
from .device import forward_within
from .role import Role, log, spawn
from .settings import ENROLMENT_SIZE, MAX_HOSTS, NetworkSettings

SILENCE = 600.0  # seconds without proof of the token, after which a host is no peer, but keeps its address
MAX_ADDRESSES = 4
_KEY = re.compile(r"[A-Za-z0-9+/]{42}[AEIMQUYcgkosw048]=")
MAX_CALLERS = 64
ENROLMENT_TICKS = 3
_LEASES = [exactly(key=str, host=str, address=str, addresses=[str], endpoint=TEXT_OR_NONE, active=bool)]


@dataclass
class Lease:
    key: str
    host: str
    address: str
    addresses: list[str] = field(default_factory=list)  # outside the tunnel, as it reports them
    endpoint: str | None = None  # where its packets come from
    active: bool = True

    def to_member(self) -> dict[str, Any]:
        """What the other hosts are told."""
        seen_at = (self.endpoint or "").rpartition(":")[0].strip("[]")
        told = {name: getattr(self, name) for name in ("key", "host", "address", "addresses")}
        return {**told, "seen_at": seen_at, "nat": seen_at not in self.addresses}


class Leases:
    """The address of each host that has enrolled, by its public key."""

    def __init__(self, subnet: str, stored: Iterable[Mapping[str, Any]], now: float) -> None:
        self._network = ipaddress.IPv4Network(subnet)
        self._positions = range(2, self._network.num_addresses - ENROLMENT_SIZE)
        self._leases = {one["key"]: Lease(**one) for one in stored if self._is_for_hosts(one["address"])}
        self._heard = dict.fromkeys(self._leases, now)

    def to_json(self) -> list[dict[str, Any]]:
        return [asdict(lease) for lease in self._leases.values()]

    def active(self) -> dict[str, Lease]:
        return {key: lease for key, lease in self._leases.items() if lease.active}

    def members(self) -> list[dict[str, Any]]:
        return [lease.to_member() for lease in self.active().values() if lease.endpoint]

    def expire(self, now: float) -> None:
        for key, lease in self._leases.items():
            lease.active = lease.active and now - self._heard[key] < SILENCE

    def renew(self, request: Any, now: float) -> Lease:
        """A key keeps its address. A new one gets the one it had, else one that follows from its name."""
        key, host, addresses = _checked(request)
        if key not in self._leases:
            self._leases[key] = Lease(key, host, self._free_address(host, request.get("address")))
        lease, self._heard[key] = self._leases[key], now
        lease.host, lease.addresses, lease.active = host, addresses, True
        return lease

    def _is_for_hosts(self, address: object) -> bool:
        try:
            return int(ipaddress.IPv4Address(str(address))) - int(self._network[0]) in self._positions
        except ValueError:
            return False

    def _free_address(self, host: str, wanted: object) -> str:
        most = min(len(self._positions), MAX_HOSTS)
        if len(self._leases) >= most:
            silent = [key for key, lease in self._leases.items() if not lease.active]
            if not silent:
                cause = (
                    f"The private network {self._network} holds {most} hosts besides the hub, and is full."
                )
                fix = f"Give deploy.wireguard.subnet a shorter prefix. No network holds over {MAX_HOSTS}."
                raise refuse("network-full", cause, fix)
            oldest = min(silent, key=self._heard.__getitem__)
            del self._leases[oldest], self._heard[oldest]
        taken = {lease.address for lease in self._leases.values()}
        if self._is_for_hosts(wanted) and wanted not in taken:
            return str(wanted)
        start, count = int(digest(host), 16), len(self._positions)
        addresses = (str(self._network[self._positions[(start + step) % count]]) for step in range(count))
        return next(address for address in addresses if address not in taken)


def _checked(request: Any) -> tuple[str, str, list[str]]:
    """These values go into other hosts' command lines and logs."""
    try:
        key, host = request["key"], request["host"]
        addresses = [str(ipaddress.ip_address(str(one))) for one in request["addresses"][:MAX_ADDRESSES]]
        if (
            _KEY.fullmatch(key)
            and host.isprintable()
            and 0 < len(host) < 256
            and "%" not in "".join(addresses)
        ):
            return key, host, addresses
    except (LookupError, TypeError, ValueError, AttributeError):
        pass
    cause = "The hub was sent something other than a key, a name and addresses."
    raise refuse("bad-request", cause, "Deploy one version of flodl-deploy on all hosts.")


class Hub(Role):
    STORED = _LEASES

    def __init__(self, settings: NetworkSettings, secret: str) -> None:
        super().__init__(settings, secret)
        self._leases = Leases(settings.subnet, self.stored or (), time.monotonic())
        self._members: list[dict[str, Any]] = []
        self._version = ""
        self._peers: set[str] = set()
        self._served: set[str] = set()

    def reconcile(self, tick: int) -> dict[str, Any]:
        with self.lock:
            self._match_peers()
        forward_within(self.settings.names)
        self._serve(self.settings.hub_address)
        if tick % ENROLMENT_TICKS == 0 or len(self._served) < 2:
            self._serve(role.ensure_enrolment(self.settings, self.secret))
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
            elif peers[key].last_handshake:
                lease.endpoint = peers[key].endpoint
        self.store(self._leases.to_json())
        self._members = self._leases.members()
        self._version = digest(self._members)

    def _add(self, lease: Lease) -> None:
        """After a reboot the hub calls first, as a spoke takes 15 s to notice that its session is gone."""
        routes = f"{lease.address}/32"
        self.device.set_peer(
            lease.key, routes=routes, endpoint=lease.endpoint, keepalive=bool(lease.endpoint)
        )
        self._peers.add(lease.key)
        log.info("%s has %s", lease.host, lease.address)

    def _serve(self, address: str) -> None:
        if address not in self._served:
            spawn(self._accept, listen(address, self.settings.inner_port))
            self._served.add(address)

    def _accept(self, server: socket.socket) -> None:
        free = threading.Semaphore(MAX_CALLERS)

        def handle(stream: socket.socket, caller: tuple[str, int]) -> None:
            try:
                with stream, contextlib.suppress(OSError, RecursionError):
                    role.answer(stream, self.secret, self._renew)
            except Refusal:
                log.warning("%s did not prove the token", caller[0])
            finally:
                free.release()

        while free.acquire():
            try:
                spawn(handle, *server.accept())
            except OSError:
                free.release()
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
