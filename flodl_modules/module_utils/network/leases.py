"""The hub's book: which key has which address, and where that host can be dialled."""

from __future__ import annotations

import ipaddress
import re
from dataclasses import asdict, dataclass, field
from typing import Any, Iterable, Mapping

from ..base.files import digest
from ..base.findings import refuse
from .settings import DOOR_SIZE, MAX_HOSTS

SILENCE = 600.0  # seconds without proof of the token, after which a host is no peer, but keeps its address
MAX_ADDRESSES = 4
_KEY = re.compile(r"[A-Za-z0-9+/]{42}[AEIMQUYcgkosw048]=")


@dataclass
class Lease:
    key: str
    host: str
    address: str
    addresses: list[str] = field(default_factory=list)  # outside the tunnel, in its own words
    endpoint: str | None = None  # where its packets come from
    active: bool = True

    def to_member(self) -> dict[str, Any]:
        """What the other hosts are told."""
        seen_at = (self.endpoint or "").rpartition(":")[0].strip("[]")
        told = {name: getattr(self, name) for name in ("key", "host", "address", "addresses")}
        return {**told, "seen_at": seen_at, "nat": seen_at not in self.addresses}


class Leases:
    def __init__(self, subnet: str, stored: Iterable[Mapping[str, Any]], now: float) -> None:
        self._network = ipaddress.IPv4Network(subnet)
        self._positions = range(2, self._network.num_addresses - DOOR_SIZE)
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

    def _free_address(self, host: str, wish: object) -> str:
        room = min(len(self._positions), MAX_HOSTS)
        if len(self._leases) >= room:
            silent = [key for key, lease in self._leases.items() if not lease.active]
            if not silent:
                cause = (
                    f"The private network {self._network} holds {room} hosts besides the hub, and is full."
                )
                fix = f"Give deploy.wireguard.subnet a shorter prefix. No network holds over {MAX_HOSTS}."
                raise refuse("network-full", cause, fix)
            oldest = min(silent, key=self._heard.__getitem__)
            del self._leases[oldest], self._heard[oldest]
        taken = {lease.address for lease in self._leases.values()}
        if self._is_for_hosts(wish) and wish not in taken:
            return str(wish)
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
