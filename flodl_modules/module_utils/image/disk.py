"""The part of a builder's files that will be in its image, and the secrets that lie there."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Collection, Iterator

from ..base.looks import read
from ..system.unit import NETWORK_FILE_SYSTEMS

SEARCHED_BYTES = 1 << 18
_NOT_DISKS = (*NETWORK_FILE_SYSTEMS, "autofs", "9p", "virtiofs", "vboxsf", "tmpfs", "ramfs", "squashfs")
_KERNEL_VIEWS = ("proc", "sys", "dev", "run")
# Installed software: large, and not where anyone leaves a secret.
_UNSEARCHED = ("usr/bin", "usr/sbin", "usr/include", "usr/share", "usr/src", "var/cache", "var/lib/dpkg")
_PACKAGES = re.compile(
    r"lib(32|64|x32|exec)?|(site|dist)-packages|libtorch|cuda-.*|rocm-.*|\.rustup|registry"
)
_PRIVATE_KEY = re.compile(rb"\s*(-----BEGIN [A-Z ]*PRIVATE KEY-----|PuTTY-User-Key-File)")
_TOKEN = re.compile(rb"(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])")


@dataclass
class Secrets:
    tokens: list[Path] = field(default_factory=list)
    keys: list[Path] = field(default_factory=list)


class Disk:
    def __init__(self, root: Path) -> None:
        self.root = root
        rows = [line.split() for line in read(Path("/proc/self/mounts")).splitlines()]
        mounts = {
            Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), row[1])): row for row in rows
        }
        self.foreign = {root / name for name in _KERNEL_VIEWS} | {
            point
            for point, row in mounts.items()
            if root in point.parents and (row[2].startswith(_NOT_DISKS) or "ro" in row[3].split(","))
        }

    def holds(self, path: Path) -> bool:
        """False for what is only mounted here, such as a home on NFS, and for what a link leads out to."""
        if self.foreign.intersection((path, *path.parents)):
            return False
        real = path.parent.resolve() / path.name
        return self.root in real.parents and not self.foreign.intersection((real, *real.parents))

    def homes(self) -> list[Path]:
        rows = [line.split(":") for line in read(self.root / "etc/passwd").splitlines()]
        homes = dict.fromkeys(self.root / row[5].lstrip("/") for row in rows if len(row) > 5)
        return [home for home in homes if home != self.root and self.holds(home) and os.path.isdir(home)]

    def flodl_homes(self, configured: Path) -> list[Path]:
        """With each user's default one, which an earlier deploy may have used."""
        return list(
            filter(self.holds, dict.fromkeys([configured, *(home / ".flodl" for home in self.homes())]))
        )

    def search(self, tokens: Collection[str], skipped: Collection[Path]) -> Secrets:
        """The small files that are a private key, or hold a token whose SHA-256 is among `tokens`."""
        found = Secrets()
        for file in self._small_files({*skipped, *self.foreign, *(self.root / one for one in _UNSEARCHED)}):
            with contextlib.suppress(OSError):
                data = file.read_bytes()
                if _PRIVATE_KEY.match(data):
                    found.keys.append(file)
                elif tokens and any(
                    hashlib.sha256(word).hexdigest() in tokens for word in _TOKEN.findall(data.lower())
                ):
                    found.tokens.append(file)
        return found

    def _small_files(self, skipped: Collection[Path]) -> Iterator[Path]:
        for parent, folders, files in os.walk(self.root):
            software = Path(parent) != self.root / "var"
            folders[:] = [
                name
                for name in sorted(folders)
                if Path(parent, name) not in skipped and not (software and _PACKAGES.fullmatch(name))
            ]
            for file in (Path(parent, name) for name in sorted(files)):
                with contextlib.suppress(OSError):
                    status = file.lstat()
                    if (
                        stat.S_ISREG(status.st_mode)
                        and status.st_size <= SEARCHED_BYTES
                        and file not in skipped
                    ):
                        yield file


def is_private_key(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return bool(_PRIVATE_KEY.match(stream.read(200)))
