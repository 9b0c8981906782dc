"""What an image knows of its cluster, and where that lies."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Mapping, Sequence

from ..base.findings import refuse
from ..base.layout import APP, FORMAT, Layout, read_stored
from ..base.records import Manifest

# A baked manifest holds these where a clone's own values go. No text of a cluster file can hold a NUL.
NAME, ADDRESS, DEVICE, CORES = "\0name\0", "\0address\0", "\0device\0", "\0cores\0"
HOST_PREFIX = "image-"
AS_IT_IS = "any"  # the one variant of a recipe that asks for no libtorch


@dataclass(frozen=True)
class Places:
    """Root runs the start of a boot, so none of these may be in reach of the service's user."""

    cluster: str
    root: Path = Path("/")

    @property
    def folder(self) -> Path:
        return self.root / "usr/local/lib/flodl" / self.cluster

    @property
    def app(self) -> Path:
        return self.folder / APP

    @property
    def record(self) -> Path:
        return self.folder / "image.json"

    @property
    def inputs(self) -> Path:
        return self.root / "etc/flodl" / self.cluster

    @property
    def identity(self) -> Path:
        return self.root / "var/lib/flodl" / self.cluster / "identity.json"

    @property
    def handed(self) -> Path:
        """The service's copies of its secrets, in RAM."""
        return self.root / "run/flodl" / self.cluster

    @property
    def unit(self) -> str:
        return f"flodl-{self.cluster}-image.service"


@dataclass(frozen=True)
class Image:
    cluster: str
    workload: str
    user: str
    flodl_home: str
    variants: Mapping[str, Manifest]  # the manifest of each
    awaits: Sequence[str] = ()  # token, and the purposes of the keys without which it cannot join
    controller: str | None = None  # the address that clones dial
    prefix: str | None = None  # of its clones' names; None: their host name
    devices: Sequence[int] | None = None
    identity_file: str | None = None  # one more place where a key may arrive
    mount_point: str | None = None
    network: Mapping[str, Any] | None = None  # the settings of the private network's service

    @classmethod
    def read(cls, places: Places) -> Image:
        record = read_stored(places.record)
        if record is None:
            cause = f"{places.record} is missing or damaged."
            raise refuse("no-image", cause, "Bake the image again.", permanent=True)
        return cls.from_json(record)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Image:
        return cls(**{key: value for key, value in record.items() if key != "format"})

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "format": FORMAT}

    @property
    def hosts(self) -> Path:
        return Path(self.flodl_home, "clusters", self.cluster, "hosts")

    def layout(self, variant: str) -> Layout:
        """Each variant has a host's folder to itself, with its own environment and build."""
        return Layout(self.hosts / host_of(variant))


def host_of(variant: str) -> str:
    return HOST_PREFIX + variant


def filled(template: Any, values: Mapping[str, Any]) -> Any:
    """A JSON value with each placeholder replaced. One that stands for a number is a text by itself."""
    if isinstance(template, Mapping):
        return {key: filled(value, values) for key, value in template.items()}
    if isinstance(template, list):
        return [filled(value, values) for value in template]
    for placeholder, value in values.items() if isinstance(template, str) else ():
        if template == placeholder:
            return value
        template = template.replace(placeholder, str(value))
    return template
