"""Reads libtorch's zip, or torch's wheels, trusting none of the names in them."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Iterator

from ..base.files import BLOCK, free_bytes
from ..base.findings import Refusal, gb, refuse
from ..base.looks import quoted, side_by_side
from ..system.variants import Variant

MAX_ENTRIES = 200_000  # the largest builds have about 15,000
MAX_BYTES = 100 * 10**9
THREADS = 4

# What an entry is called in the variant's folder. Other entries, such as a wheel's Python code, are left out.
_PLACES = (
    (re.compile(r"libtorch/(.+)", re.S), ""),
    (re.compile(r"torch/((?:lib|include|share)/.+)", re.S), ""),
    (re.compile(r"(?:torch\.libs|nvidia/[^/]+/lib)/([^/]+\.so[^/]*)"), "lib/"),
)
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)


class BadArchive(Refusal):
    """The fault is in the file, so a downloaded copy of it is not worth keeping."""


@dataclass(frozen=True)
class Archive:
    path: Path
    name: str  # as published
    sha256: str
    source: str  # where it came from, for messages

    def fault(self, what: str, code: str = "libtorch-damaged-archive") -> BadArchive:
        fix = "Replace it with the file that PyTorch publishes, check any proxy in between, and run again."
        return BadArchive(refuse(code, f"{self.source} {what}.", fix).findings)

    @contextlib.contextmanager
    def opened(self) -> Iterator[zipfile.ZipFile]:
        with self.path.open("rb") as stream:
            try:
                yield zipfile.ZipFile(stream)
            except _DAMAGE as error:
                raise self.fault(f"is cut short, damaged or no zip: {quoted(str(error))}") from None

    def build(self, variant: Variant, version: str) -> str:
        """Its `build-version`, which must be the one that is asked for."""
        with self.opened() as zipped:
            entries = set(zipped.namelist())
            tops = ("libtorch", "torch")
            if not entries & {f"{top}/lib/libtorch.{end}" for top in tops for end in ("so", "dylib")}:
                raise self.fault("holds no lib/libtorch.so", "libtorch-wrong-archive")
            note = next(iter(entries & {"libtorch/build-version", "torch/version.py"}), None)
            text = zipped.open(note).read(4096).decode(errors="replace") if note else ""
        found = re.search(r"""(?:\A\s*|__version__ = ['"])(\d[\w.+]*)""", text)
        build = found[1] if found else "of no stated version"
        release, _, flavour = build.partition("+")
        if release != version or (flavour and not flavour.startswith(variant.name)):
            what = f"holds libtorch {build}, not {version}+{variant.name}"
            raise self.fault(what, "libtorch-wrong-archive")
        return build

    def test(self, advance: Callable[[int], None]) -> None:
        """Read every entry against its CRC."""
        with self.opened() as zipped:
            for entry in self._entries(zipped).values():
                for block in _blocks(zipped, entry):
                    advance(len(block))

    def unpack(self, folder: Path, meter: Callable[[str, int], Callable[[int], None]]) -> None:
        with self.opened() as zipped:
            entries = self._entries(zipped)
            size = sum(entry.file_size for entry in entries.values())
            require_space(folder, size, f"Unpacking {self.name}")
            advance = meter(f"unpacking {self.name}", size)
            for parent in {os.path.dirname(name) for name in entries}:
                (folder / parent).mkdir(parents=True, exist_ok=True)
            links = {name for name, entry in entries.items() if stat.S_ISLNK(entry.external_attr >> 16)}
            queue = iter(sorted(entries.keys() - links, key=lambda name: -entries[name].file_size))

            def drain() -> None:
                try:
                    for name in queue:
                        _write(zipped, entries[name], f"{folder}/{name}", advance)
                finally:
                    list(queue)  # after a fault the other threads stop too

            side_by_side([drain] * min(THREADS, os.cpu_count() or 1))
            for name in links:  # last, so that nothing is written through one
                target = os.fsdecode(zipped.open(entries[name]).read(4096))
                if "/" in target or target in ("", ".", ".."):
                    raise self.fault(
                        f"has a link out of its folder: {quoted(name)}", "libtorch-unsafe-archive"
                    )
                os.symlink(target, folder / name)

    def _entries(self, zipped: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
        listed = zipped.infolist()
        if len(listed) > MAX_ENTRIES or sum(entry.file_size for entry in listed) > MAX_BYTES:
            raise self.fault(f"holds over {MAX_ENTRIES} files or {gb(MAX_BYTES)}", "libtorch-unsafe-archive")
        entries = {}
        for entry in listed:
            name = entry.filename
            if name.startswith("/") or ".." in name.split("/"):
                raise self.fault(f"has a path out of its folder: {quoted(name)}", "libtorch-unsafe-archive")
            if entry.header_offset < 0:
                raise zipfile.BadZipFile(f"{name} starts before the file does")
            for pattern, prefix in () if name.endswith("/") else _PLACES:
                if found := pattern.fullmatch(name):
                    entries[prefix + os.path.normpath(found[1].lstrip("/"))] = entry
        return entries


def require_space(folder: Path, size: int, what: str) -> None:
    if size > (free := free_bytes(folder)):
        cause = f"{what} takes {gb(size)}, and {folder} has {gb(free)} free."
        raise refuse("disk-full", cause, "Free some space, or point deploy.home at a larger disk.")


def _blocks(zipped: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Iterator[bytes]:
    with zipped.open(entry) as stream:
        yield from iter(lambda: stream.read(BLOCK), b"")


def _write(
    zipped: zipfile.ZipFile, entry: zipfile.ZipInfo, path: str, advance: Callable[[int], None]
) -> None:
    mode = 0o755 if entry.external_attr >> 16 & 0o111 else 0o644
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, mode), "wb") as stream:
        for block in _blocks(zipped, entry):
            stream.write(block)
            advance(len(block))
