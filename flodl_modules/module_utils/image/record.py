"""What an image records of its cluster, and the secrets and settings that a clone reads at boot."""

from __future__ import annotations

import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Mapping, Sequence

from ..base.findings import refuse
from ..base.layout import APP, FORMAT, TEXT_OR_NONE, Layout, exactly, has_shape, optional, read_stored
from ..base.records import Manifest

# A baked manifest holds these where a clone's own values go. No text of a cluster file can hold a NUL.
NAME, ADDRESS, DEVICE, CORES = "\0name\0", "\0address\0", "\0device\0", "\0cores\0"
HOST_PREFIX = "image-"
AS_IT_IS = "any"  # the one variant of a recipe that asks for no libtorch
PURPOSES = ("tunnel", "data", "source")
NAMES = ("token", "key", *(f"{purpose}_key" for purpose in PURPOSES), "known_hosts", "name", "env")
CREDENTIAL = "flodl.{}"
LIMIT = 65536
_FORMS = {
    "token": (r"[0-9a-fA-F]{32}", "32 hex digits"),
    "key": (r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----\n.*\n-----END [A-Z ]*PRIVATE KEY-----", "a private key"),
    "name": (r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", "a host name of up to 63 characters"),
}
_IMAGE = exactly(
    **dict.fromkeys(("cluster", "workload", "user", "flodl_home"), str),
    **dict.fromkeys(("controller", "prefix", "identity_file", "mount_point"), TEXT_OR_NONE),
    **optional(format=int, awaits=[str], devices=([int], None), network=(dict, None)),
    variants={str: dict},
)


@dataclass(frozen=True)
class Places:
    """An image's own files. Root runs the start of a boot, so the service's user may write none of them."""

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
        if not (record and has_shape(record, _IMAGE)):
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


@dataclass(frozen=True)
class Inputs:
    token: str | None
    keys: Mapping[str, str]  # by purpose
    known_hosts: Sequence[str]
    name: str | None
    env: Mapping[str, str]


def read_inputs(image: Image, places: Places, own_key: Path | None) -> Inputs:
    """Refuses until all that the image awaits has arrived whole. `own_key` is the recipe's identity_file."""
    given = {name: text for name in NAMES if (text := _read(places, name))}
    keys = {use: key for use in PURPOSES if (key := given.get(f"{use}_key") or given.get("key"))}
    have = {*given, *keys, *(PURPOSES if own_key and os.path.exists(own_key) else ())}
    missing = dict.fromkeys("key" if name in PURPOSES else name for name in image.awaits if name not in have)
    if missing:
        files = " and ".join(str(places.inputs / name) for name in missing)
        credentials = " and ".join(map(CREDENTIAL.format, missing))
        fix = f"Write {files}, or boot with the systemd credential {credentials}."
        raise refuse("awaiting-secret", f"Waiting for the {' and the '.join(missing)}.", fix)
    return Inputs(
        token=given.get("token", "").lower() or None,
        keys=keys,
        known_hosts=given.get("known_hosts", "").splitlines(),
        name=given.get("name"),
        env=_variables(given.get("env", "")),
    )


def _read(places: Places, name: str) -> str | None:
    """A file wins over a credential, since only a file can be corrected without a new boot."""
    credentials = os.environ.get("CREDENTIALS_DIRECTORY")
    for file in (
        places.inputs / name,
        *([Path(credentials, CREDENTIAL.format(name))] if credentials else ()),
    ):
        if not file.is_file():
            continue
        with file.open("rb") as stream:
            data = stream.read(LIMIT + 1)
        text = data.decode(errors="replace").replace("\r\n", "\n").strip()
        if not text:
            continue
        pattern, form = _FORMS.get(name.rpartition("_")[2], (r"[^\0]*", "text"))
        if len(data) > LIMIT or not re.fullmatch(pattern, text):
            cause = f"{file} is over {LIMIT} bytes." if len(data) > LIMIT else f"{file} is not {form}."
            raise refuse("bad-boot-input", cause, "Correct it. It is read again within seconds.")
        return text
    return None


def _variables(text: str) -> dict[str, str]:
    variables = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if found := re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", line):
            variables[found[1]] = found[2]
        elif line and not line.startswith("#"):
            cause = f"Line {number} of the env given at boot is not NAME=value."
            raise refuse("bad-boot-input", cause, "Correct it. It is read again within seconds.")
    return variables
