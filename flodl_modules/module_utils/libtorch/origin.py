"""Where libtorch comes from, and what its archives are called there."""

from __future__ import annotations

import os
import platform
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping, Sequence
from urllib.parse import quote, unquote, urlsplit

from ..base.findings import Refusal, refuse
from ..system.variants import VARIANTS, Variant, variant_named

VERSION = "2.10.0"
SITE = "https://download.pytorch.org/libtorch"
ARCHIVE_NAMES = {
    "linux-x86_64": "libtorch-shared-with-deps-{version}+{variant}.zip",
    "darwin-arm64": "libtorch-macos-arm64-{version}.zip",
}
_WHEEL = re.compile(r"(?:.*/)?torch-(\d+\.\d+\.\d+\w*)[^/]*\.whl|(\d+\.\d+\.\d+)")


def this_platform() -> str:
    return f"{sys.platform}-{platform.machine()}"


@dataclass(frozen=True)
class Origin:
    """The `deploy.libtorch_*` settings."""

    mirror: str | None = field(default=None, repr=False)  # a URL, which may hold a password, or a folder
    wheel: str | None = None  # a version of torch, or the path of its wheel
    sha256: Mapping[str, Sequence[str]] = field(default_factory=dict)  # those allowed, by variant

    def __post_init__(self) -> None:
        if self.mirror and self.wheel:
            raise _bad("libtorch has both a mirror and a wheel to come from.", "Keep one of the two.")
        if self.wheel and not _WHEEL.fullmatch(self.wheel):
            fix = f"Give a version such as {VERSION}, or the path of a torch-*.whl under its own name."
            raise _bad(f"The libtorch wheel is {self.wheel}.", fix)
        if self.mirror and "://" in self.mirror and not is_address(self.mirror):
            fix = "Give an http:// or https:// URL with no space, ? or #, or a folder."
            raise _bad("The libtorch mirror is not an address to download from.", fix)
        for name, hashes in self.sha256.items():
            if not variant_named(name):
                raise _bad(f"A libtorch SHA-256 is given for {name}.", f"Give it for one of {names()}.")
            if not hashes or not all(re.fullmatch("[0-9a-fA-F]{64}", one) for one in hashes):
                raise _bad(f"The libtorch SHA-256 of {name} is not 64 hex digits.", "Copy it from sha256sum.")

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Origin:
        given = (data.get("sha256") or {}).items()
        hashes = {str(name): [*map(str, one if isinstance(one, list) else [one])] for name, one in given}
        return cls(data.get("mirror") or None, data.get("wheel") or None, hashes)

    def to_json(self) -> dict[str, Any]:
        hashes = {name: list(allowed) for name, allowed in self.sha256.items()}
        return {"mirror": self.mirror, "wheel": self.wheel, "sha256": hashes}

    @property
    def version(self) -> str:
        named = _WHEEL.fullmatch(self.wheel or "")
        return named[1] or named[2] if named else VERSION

    def allowed(self, variant: Variant) -> list[str]:
        given = [hashes for name, hashes in self.sha256.items() if variant_named(name) == variant]
        return [one.lower() for hashes in given for one in hashes]

    def takes_wheel(self, system: str) -> bool:
        return bool(self.wheel) or system not in ARCHIVE_NAMES

    def needs_pip(self, system: str) -> bool:
        return self.takes_wheel(system) and not (self.wheel or "").endswith(".whl")

    def url(self, variant: Variant, system: str) -> str | None:
        """None where the archive is a file on this machine."""
        base = self.mirror or SITE
        if self.takes_wheel(system) or not base.startswith(("http://", "https://")):
            return None
        return f"{base.rstrip('/')}/{variant.name}/{quote(archive_name(variant, system))}"

    def files(self, variant: Variant, system: str) -> list[Path]:
        """The archive in a folder mirror, or the wheel and the NVIDIA wheels that lie beside it."""
        if self.wheel:
            wheel, machine = Path(self.wheel), system.partition("-")[2]
            if not os.path.isfile(wheel):
                raise _absent(f"{platform.node()} has no file {wheel}.")
            if not wheel.name.endswith(f"{machine}.whl") or ("macosx" in wheel.name) != ("darwin" in system):
                fix = "Give a version in place of the file, and each host gets the wheel for its platform."
                raise refuse("libtorch-wrong-archive", f"{wheel} is not for {system}.", fix, permanent=True)
            return [wheel, *sorted(wheel.parent.glob(f"nvidia_*{machine}.whl") if variant.cuda else ())]
        mirror, name = self.mirror or "", archive_name(variant, system)
        folder = Path(unquote(urlsplit(mirror).path) if mirror.startswith("file://") else mirror)
        for place in (folder / variant.name, folder / "libtorch" / variant.name, folder):
            for spelling in (name, quote(name)):  # curl -O keeps the %2B
                if os.path.isfile(place / spelling):
                    return [place / spelling]
        raise _absent(f"{platform.node()} has no file {folder / variant.name / name}.")


def archive_name(variant: Variant, system: str) -> str:
    return ARCHIVE_NAMES[system].format(version=VERSION, variant=variant.name)


def names() -> str:
    return ", ".join(sorted(variant.name for variant in VARIANTS))


def is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        reachable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return url.startswith("file:///") or (reachable and bool(re.fullmatch(r'http[!"$->@-~]+', url)))


def _bad(cause: str, fix: str) -> Refusal:
    return refuse("libtorch-bad-setting", cause, fix, permanent=True)


def _absent(cause: str) -> Refusal:
    fix = "Put it there. If it lies on the control node, `fdl-deploy up` sends it to the hosts."
    return refuse("libtorch-archive-missing", cause, fix)
