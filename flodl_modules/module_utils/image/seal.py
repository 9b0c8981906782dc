"""Removes from a builder's disk all that would make its clones one machine, or give away a secret."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Collection, Iterator, Sequence

from ..base import commands
from ..base.files import remove, size_of
from ..base.findings import refuse
from ..base.looks import listed, read
from ..system.services import PATIENCE, has_systemd, try_systemctl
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
_OF_THE_MACHINE = {
    "the machine id": ("var/lib/dbus/machine-id", "var/lib/systemd/random-seed", "var/lib/systemd/*.secret"),
    "DHCP leases": (
        "var/lib/dhcp/*.leases",
        "var/lib/NetworkManager/*.lease",
        "var/lib/NetworkManager/secret_key",
    ),
    "SSH host keys": ("etc/ssh/ssh_host_*",),
    "cloud-init's state": tuple(
        f"var/lib/cloud/{name}" for name in ("data", "instance", "instances", "seed", "sem")
    ),
    "the node's identity and secrets": (
        *("etc/flodl/*/*", "var/lib/flodl/*", "etc/credstore*/flodl.*", "var/lib/flodl-network/*"),
    ),
    "the private network's service": (
        "etc/systemd/system/flodl-*-network.service",
        "etc/systemd/system/*.wants/flodl-*-network.service",
    ),
    "logs": ("var/log/journal/*",),
}
_OF_A_USER = (
    *(".ssh/authorized_keys*", ".ssh/*.pub", ".git-credentials", ".netrc", ".cache/huggingface/*token*"),
    *(".bash_history", ".zsh_history", ".python_history"),
)
# All else in a host's folder is its own: releases with their token, keys, state and logs.
_BAKED = ("envs", "pythons", "script", "source", "ssh")
_ROTATED = re.compile(r".*([.-][0-9]+|\.old|\.gz|\.xz|\.zst)")


@dataclass
class Secrets:
    tokens: list[Path] = field(default_factory=list)
    keys: list[Path] = field(default_factory=list)


class Disk:
    """The files that will be in the image: all below `root` but mounts that are no part of its disk."""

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


@dataclass(frozen=True)
class Sealing:
    disk: Disk
    flodl_home: Path
    identity_file: Path | None = None

    def seal(self, tokens: Collection[str], kept: Collection[str] = (), *, check: bool) -> list[str]:
        """What was removed, in words.

        `tokens` are SHA-256s of those that must not stay, and `kept` patterns of private keys that may.
        """
        self._require_no_secret(tokens, kept)  # first, while ssh can still log in to mend it
        if not check:
            self._stop_writers()
        removed, emptied = self._to_remove(), self._to_empty()
        if not check:
            for _, path in removed:
                remove(path)
            for _, path in emptied:
                os.truncate(path, 0)
            os.sync()
        return list(dict.fromkeys(f"remove {what}" for what, _ in (*removed, *emptied)))

    def _require_no_secret(self, tokens: Collection[str], kept: Collection[str]) -> None:
        found = self.disk.search(tokens, {path for _, path in (*self._to_remove(), *self._to_empty())})
        if found.tokens:
            cause = f"The cluster's token would stay in the image, in {listed(map(str, found.tokens))}."
            fix = "Take it out of there, or give the cluster a new token. Nothing has been sealed."
            raise refuse("token-in-image", cause, fix, permanent=True)
        keys = [f"/{file.relative_to(self.disk.root)}" for file in found.keys]
        if keys := [key for key in keys if not any(fnmatchcase(key, pattern) for pattern in kept)]:
            cause = f"Every clone would have the private keys in {listed(keys)}."
            fix = (
                "Remove them, or name those that are no secret in deploy.image.keep. Nothing has been sealed."
            )
            raise refuse("key-in-image", cause, fix, permanent=True)

    def _stop_writers(self) -> None:
        """Or an agent, and journald until the machine is off, would write again what has been removed."""
        if self.disk.root != Path("/") or not has_systemd():
            return
        try_systemctl("stop", "flodl-*-image.service", "flodl-*-network.service")
        commands.run(["journalctl", "--relinquish-var"], stall=PATIENCE)
        if Path("/etc/machine-id") in self.disk.foreign:  # systemd has covered an empty one for this boot
            commands.run(["umount", "/etc/machine-id"], stall=PATIENCE)

    def _to_remove(self) -> list[tuple[str, Path]]:
        root, homes = self.disk.root, self.disk.homes()
        found = [(what, path) for what, globs in _OF_THE_MACHINE.items() for path in _matches(root, globs)]
        found += [("logs", file) for file in self._logs() if _ROTATED.fullmatch(file.name)]
        keys = [path for home in homes for path in _matches(home, _OF_A_USER)]
        candidates = [*(file for home in homes for file in home.glob(".ssh/**/*")), self.identity_file]
        keys += [file for file in candidates if file and is_private_key(file)]
        found += [("the builder's keys", path) for path in keys]
        for folder in self.disk.flodl_homes(self.flodl_home):
            found += [("the node's identity and secrets", path) for path in _of_clusters(folder)]
        # A link to /etc/machine-id is how D-Bus comes to share the new id.
        return [
            (what, path)
            for what, path in found
            if self.disk.holds(path) and not (path.name == "machine-id" and path.is_symlink())
        ]

    def _to_empty(self) -> list[tuple[str, Path]]:
        """Without its file, systemd would take the boot for an installation's first, and reset its units."""
        found = [("the machine id", self.disk.root / "etc/machine-id")]
        found += [("logs", file) for file in self._logs() if not _ROTATED.fullmatch(file.name)]
        return [(what, file) for what, file in found if self.disk.holds(file) and size_of(file)]

    def _logs(self) -> list[Path]:
        logs = self.disk.root / "var/log"
        files = (file for file in logs.rglob("*") if file.is_file() and not file.is_symlink())
        return [file for file in files if logs / "journal" not in file.parents]


def _matches(folder: Path, globs: Sequence[str]) -> Iterator[Path]:
    for pattern in globs:
        parent, _, name = pattern.rpartition("/")
        for found in folder.glob(parent) if parent else [folder]:  # a plain glob misses a dangling link
            yield from (path for path in (found.iterdir() if found.is_dir() else ()) if path.match(name))


def _of_clusters(flodl_home: Path) -> Iterator[Path]:
    yield from flodl_home.glob("clusters/*/control")
    for host in flodl_home.glob("clusters/*/hosts/*"):
        yield from (path for path in host.iterdir() if path.name not in _BAKED)
        yield from (path for path in _matches(host, ["ssh/*"]) if path.name != "known_hosts")
        yield from host.glob("*/build.log")
