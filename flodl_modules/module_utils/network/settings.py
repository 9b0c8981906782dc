"""What one host's network service is told, and the names and addresses that follow from that."""

from __future__ import annotations

import ipaddress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Mapping, Sequence

from ..base.files import digest
from ..base.layout import TEXT_OR_NONE, exactly, is_refusal, optional, read_stored
from ..base.proof import prove

FORMAT = 1
PREFIX = "flodl-"  # of every interface
ENROLMENT_SIZE = 128  # the subnet's last addresses, which serve enrolment
MAX_HOSTS = 1024
_FIELDS = {"cluster": str, "host": str, "subnet": str, "port": int, "mtu": int, "hub": bool}
SETTINGS = {"version": str, "settings": exactly(**_FIELDS, endpoints=[str], address=TEXT_OR_NONE)}
STATUS = optional(fault=(is_refusal, None), guarded=[int], guard_fault=TEXT_OR_NONE, peers=dict)


def default_subnet(cluster: str) -> str:
    """One of the 1,024 /21s in 10.64.0.0/11, which Docker, Kubernetes and the large clouds leave alone."""
    return f"{ipaddress.IPv4Address('10.64.0.0') + int(digest(cluster), 16) % 1024 * 2048}/21"


def hub_address(subnet: str) -> str:
    return str(ipaddress.IPv4Network(subnet)[1])


def secret_of(token: str) -> str:
    """All that the network service keeps of the token."""
    return prove(token.strip(), "network")


def read_record(path: Path, shape: Any) -> dict[str, Any]:
    """A record of the network's. Empty where it is missing or damaged."""
    return read_stored(path, shape) or {}


@dataclass(frozen=True)
class Names:
    """What one cluster's network is called on a host. Root runs these files, so no user's home holds them."""

    cluster: str

    @property
    def interface(self) -> str:
        return PREFIX + digest(self.cluster)[:6]

    @property
    def enrolment(self) -> str:
        """The interface through which a new host gets its lease."""
        return f"{PREFIX}d-{digest(self.cluster)[:6]}"

    @property
    def table(self) -> str:
        return self.interface.replace("-", "_")

    @property
    def unit(self) -> str:
        return f"flodl-{self.cluster}-network.service"

    @property
    def folder(self) -> Path:
        return Path("/var/lib/flodl-network", self.cluster)

    @property
    def settings(self) -> Path:
        return self.folder / "settings.json"

    @property
    def app(self) -> Path:
        return self.folder / "network.pyz"

    @property
    def secret(self) -> Path:
        return self.folder / "secret"

    @property
    def status(self) -> Path:
        return Path("/run/flodl-network", f"{self.cluster}.json")


@dataclass(frozen=True)
class NetworkSettings:
    cluster: str
    host: str
    subnet: str
    port: int
    mtu: int
    hub: bool
    endpoints: Sequence[str]  # the names under which the hub's host may be dialled
    address: str | None = None  # the name under which this host may be

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> NetworkSettings:
        return cls(**data)

    @classmethod
    def installed(cls, cluster: str) -> NetworkSettings | None:
        record = read_record(Names(cluster).settings, SETTINGS)
        return cls.from_json(record["settings"]) if "settings" in record else None

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "endpoints": list(self.endpoints)}

    @property
    def identity(self) -> tuple[str, int, bool]:
        """What cannot change without breaking every connection."""
        return self.subnet, self.port, self.hub

    @property
    def names(self) -> Names:
        return Names(self.cluster)

    @property
    def network(self) -> ipaddress.IPv4Network:
        return ipaddress.IPv4Network(self.subnet)

    @property
    def hub_address(self) -> str:
        return hub_address(self.subnet)

    @property
    def enrolment_network(self) -> ipaddress.IPv4Network:
        return ipaddress.IPv4Network(f"{self.network[-ENROLMENT_SIZE]}/25")

    @property
    def enrolment_port(self) -> int:
        return self.port + 1

    @property
    def inner_port(self) -> int:
        """Used only inside the tunnel: TCP to the hub, UDP between the others."""
        return self.port + 2
