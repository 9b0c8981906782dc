"""Where libtorch's archives come from, and downloading them against a SHA-256."""

from __future__ import annotations

import base64
import functools
import hashlib
import os
import platform
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence, TypeVar
from urllib.parse import quote, unquote, urlsplit

from ..base.download import Denied, download, peek, read_range
from ..base.files import BLOCK, read_json, remove, size_of, write_json
from ..base.findings import Refusal, refuse
from ..base.layout import FORMAT, read_stored
from ..base.looks import quoted
from ..system.variants import VARIANTS, Variant, variant_named
from .archive import Archive, BadArchive, need_room
from .store import Turn

T = TypeVar("T")

ZIP_START = b"PK\x03\x04"
AGENT = "flodl-deploy"  # some CDNs turn urllib's own name away
VERSION = "2.10.0"
SITE = "https://download.pytorch.org/libtorch"
ARCHIVE_NAMES = {
    "linux-x86_64": "libtorch-shared-with-deps-{version}+{variant}.zip",
    "darwin-arm64": "libtorch-macos-arm64-{version}.zip",
}
_WHEEL = re.compile(r"(?:.*/)?torch-(\d+\.\d+\.\d+\w*)[^/]*\.whl|(\d+\.\d+\.\d+)")


class Checksums:
    """The SHA-256 of each archive at its first use, by its published name. The caller holds the lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: dict[str, Any] = (read_stored(path) or {}).get("files", {})

    def read(self, path: Path, source: str, turn: Turn) -> Archive:
        """A file that has not changed since it was recorded is not hashed again."""
        name = unquote(path.name)
        known = self._files.get(name, {})
        if known.get("stamp") == _stamp(path):
            return Archive(path, name, known["sha256"], source)
        hasher = hashlib.sha256()
        with path.open("rb") as stream:
            for block in iter(lambda: stream.read(BLOCK), b""):
                hasher.update(block)
                turn.beat()
        return Archive(path, name, hasher.hexdigest(), source)

    def check(self, archive: Archive, allowed: Sequence[str]) -> None:
        recorded = self._files.get(archive.name, {}).get("sha256")
        if archive.sha256 in (allowed or [recorded or archive.sha256]):
            return
        wanted = " or ".join(allowed) + ", as given" if allowed else f"{recorded}, as recorded in {self.path}"
        cause = f"{archive.source} has the SHA-256 {archive.sha256}, not {wanted}."
        fix = "Check the mirror and any proxy. If this file is the right one, give its SHA-256 in "
        raise BadArchive(refuse("libtorch-checksum", cause, fix + "deploy.libtorch_sha256.").findings)

    def knows(self, archive: Archive) -> bool:
        return bool(self._files.get(archive.name, {}).get("sha256") == archive.sha256)

    def record(self, archive: Archive) -> None:
        entry = {"sha256": archive.sha256, "stamp": _stamp(archive.path)}
        if self._files.get(archive.name) != entry:
            self._files[archive.name] = entry
            write_json(self.path, {"format": FORMAT, "files": self._files})


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def downloaded(url: str, folder: Path, turn: Turn, use: Callable[[Path, str], T], *, offline: bool) -> T:
    """The result of `use(file, source)`. With `offline`, a whole file in `folder` is taken without asking.

    A file that `use` finds bad is dropped, and fetched once more if an earlier run had a part in it.
    """
    parts = urlsplit(url)
    login, _, server = parts.netloc.rpartition("@")
    headers = {"User-Agent": AGENT}
    if login:
        user, _, password = login.partition(":")
        headers["Authorization"] = (
            "Basic " + base64.b64encode(unquote(f"{user}:{password}").encode()).decode()
        )
    url = parts._replace(netloc=server).geturl()
    path = folder / unquote(parts.path.rpartition("/")[2])
    while True:
        inherited = folder.exists()
        if not (offline and path.exists()):
            _fetch(url, path, headers, turn)
        try:
            return use(path, url)
        except BadArchive:
            remove(folder)
            if not inherited:
                raise


def _fetch(url: str, path: Path, headers: dict[str, str], turn: Turn) -> None:
    fix = "Check deploy.libtorch_mirror and any proxy. A mirror has PyTorch's paths: cpu/, cu128/ and so on."
    try:
        offer = peek(url, 200, headers=headers, stall=turn.stall)
    except Denied as denied:  # not permanent, as in floDl: a mirror may be filled later
        raise refuse("download-denied", denied.findings[0].cause, fix) from None
    if not offer.start.startswith(ZIP_START):
        said = quoted(offer.start.decode(errors="replace"))
        cause = f"{url} answered {offer.status} with {offer.kind} that is no zip: {said}"
        raise refuse("libtorch-not-an-archive", cause, fix)
    if offer.size is None:
        cause = f"{url} answered {offer.status} without a length, so a cut download could not be resumed."
        raise refuse("download-failed", cause, "Use a server or proxy that sends Content-Length.")
    note, edition = path.with_name("edition.json"), {"format": FORMAT, "is": [url, offer.size, offer.edition]}
    if read_json(note) != edition:  # what an earlier run left is part of another file
        remove(path.parent)
        write_json(note, edition)
    if not path.exists():
        held = size_of(path.with_name(path.name + ".part"))
        need_room(path.parent, offer.size - held, f"Downloading {path.name}")
        advance = turn.meter(f"downloading {path.name}", offer.size)
        read = functools.partial(read_range, url, headers=headers, stall=turn.stall)
        download(url, path, size=offer.size, sha256=None, read=read, advance=advance)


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
