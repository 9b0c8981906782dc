"""An agent's systemd unit: its text, how its file has drifted, and restoring it. It never asks systemd."""

from __future__ import annotations

import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

from ..base.diffs import Diff, diff_of, text_of
from ..base.files import remove, write_atomically
from ..base.mounts import mount_of
from ..base.owned import (
    is_as_written,
    matches_digest,
    name_beside,
    untouched_since,
    with_digest,
    without_digest,
)

NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "fuse", "lustre", "gpfs", "ceph", "beegfs", "afs")
SYSTEM_UNITS = Path("/etc/systemd/system")
SET_ASIDE = ".off"  # systemd reads only the drop-ins that end in .conf
# NCCL pins its buffers for InfiniBand. A user unit gets its manager's hard limit, which only root can raise.
UNLIMITED_MEMLOCK = "LimitMEMLOCK=infinity"


def unit_name(cluster: str, host: str, service: str) -> str:
    return f"flodl-{cluster}-{re.sub(r'[^A-Za-z0-9.]', '_', host)}-{service}.service"


def quote(word: str) -> str:
    """One argument of ExecStart, in which systemd expands nothing."""
    escaped = re.sub(r'[\x00-\x1f"\\]', lambda match: f"\\x{ord(match.group()):02x}", word)
    return '"' + escaped.replace("%", "%%").replace("$", "$$") + '"'


def render(
    description: str,
    command: Sequence[str],
    *,
    user: str | None,
    conditions: Sequence[str] = (),
    settings: Sequence[str] = (),
) -> str:
    """A system unit that runs as `user`, or with no user a user unit."""
    # Through sh, as systemd refuses some characters in a program's path and SELinux refuses a home folder.
    start = " ".join(map(quote, ["-c", 'exec "$@"', "flodl", *command]))
    network = ["Wants=network-online.target", "After=network-online.target remote-fs.target"]
    lines = [
        "# Written by flodl-deploy. The next deploy undoes any edit.",
        "[Unit]",
        f"Description={description.replace('%', '%%')}",
        "StartLimitIntervalSec=0",
        *(network if user else conditions),
        "",
        "[Service]",
        *([f"User={user}"] if user else []),
        *settings,
        f"ExecStart=/bin/sh {start}",
        "Restart=always",
        "RestartSec=2",
        "KillMode=mixed",
        "OOMPolicy=continue",
        "TimeoutStopSec=20",
        "",
        "[Install]",
        f"WantedBy={'multi-user' if user else 'default'}.target",
    ]
    return "\n".join(lines) + "\n"


def this_host_only(unit_folder: Path) -> list[str]:
    """Hosts that share a home see each other's user units, and must start only their own.

    A host's name may change, so its machine id counts too, but not on a network home, since
    machines cloned from one image often have the same id.
    """
    names = [socket.gethostname()]
    machine_id = Path("/etc/machine-id")
    mount = mount_of(unit_folder.resolve())
    if machine_id.exists() and not (mount and mount.fs_type.startswith(NETWORK_FILE_SYSTEMS)):
        names += machine_id.read_text().split()
    return [f"ConditionHost=|{name}" for name in names]


@dataclass(frozen=True)
class UnitFile:
    path: Path
    text: str
    target: str = "multi-user"
    runtime: Path = Path("/run/systemd/system")  # where `systemctl edit --runtime` writes

    @property
    def link(self) -> Path:
        return self.path.parent / f"{self.target}.target.wants" / self.path.name

    def drop_ins(self) -> Sequence[Path]:
        """Those of this unit alone. One for a whole prefix, as in flodl-.service.d, is the admin's policy."""
        folders = [f"{base}{end}" for base in (self.path.parent, self.runtime) for end in ("", ".control")]
        return [file for one in folders for file in sorted(Path(one, f"{self.path.name}.d").glob("*.conf"))]

    def fault(self) -> str | None:
        """Why the unit has to be installed, in words that follow "it"."""
        if os.path.realpath(self.path) == os.devnull:
            return "is masked"
        if not self.path.is_file():
            return "is missing"
        faults = [] if without_digest(self._read()) == self.text else ["differs"]
        faults += [f"has the drop-in {file.name}" for file in self.drop_ins()]
        faults += [] if self.link.is_symlink() else ["is disabled"]
        return " and ".join(faults) or None

    def diffs(self) -> list[Diff]:
        found = diff_of(str(self.path), without_digest(text_of(self.path)), self.text)
        return found + [one for file in self.drop_ins() for one in diff_of(str(file), text_of(file), "")]

    def write(self) -> None:
        """The caller then enables it. Until then it has a fault, so no interruption skips the reload."""
        self._save_edits()
        remove(self.link)
        for file in self.drop_ins():
            off = file.with_name(file.name + SET_ASIDE)
            if os.path.lexists(off):
                off.rename(name_beside(off))
            file.rename(off)
        write_atomically(self.path, with_digest(self.text))

    def remove(self) -> None:
        self._save_edits()
        remove(self.link)
        remove(self.path)

    def _save_edits(self) -> None:
        """systemd passes over a file with another suffix."""
        if not self.path.is_file():
            return
        is_ours = matches_digest(self._read())
        if is_ours is None:  # the first release gave a unit no digest, and enabled it just after writing it
            is_ours = self.link.is_symlink() and is_as_written(self.path, untouched_since(self.link))
        if not (is_ours or without_digest(self._read()) == self.text):
            self.path.rename(name_beside(self.path))

    def _read(self) -> str:
        return self.path.read_bytes().decode(errors="surrogateescape")


def install_step(what: str, fault: str | None) -> str:
    """`fault` is None for a unit that was never there."""
    return f"restore the unit of {what}: it {fault}" if fault else f"install the unit of {what}"
