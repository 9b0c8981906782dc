"""Downloads an archive, and holds it to the SHA-256 that was given or first seen."""

from __future__ import annotations

import base64
import functools
import hashlib
from pathlib import Path
from typing import Any, Callable, Sequence, TypeVar
from urllib.parse import unquote, urlsplit

from ..base.download import Denied, download, peek, read_range
from ..base.files import BLOCK, read_json, remove, size_of, write_json
from ..base.findings import refuse
from ..base.layout import FORMAT, read_stored
from ..base.looks import quoted
from .archive import Archive, BadArchive, require_space
from .store import Turn

T = TypeVar("T")

ZIP_START = b"PK\x03\x04"
AGENT = "flodl-deploy"  # some CDNs turn urllib's own name away


class Checksums:
    """The SHA-256 of each archive at its first use, by its published name. The caller holds the lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        stored = read_stored(path, {"files": {str: {"sha256": str}}}, entries="files")
        self._files: dict[str, Any] = stored["files"] if stored else {}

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
        require_space(path.parent, offer.size - held, f"Downloading {path.name}")
        advance = turn.meter(f"downloading {path.name}", offer.size)
        read = functools.partial(read_range, url, headers=headers, stall=turn.stall)
        download(url, path, size=offer.size, sha256=None, read=read, advance=advance)
