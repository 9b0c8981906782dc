"""The text of an agent's systemd unit."""

from __future__ import annotations

import re
import socket
from pathlib import Path
from typing import Sequence

from ..base.mounts import mount_of

NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "fuse", "lustre", "gpfs", "ceph", "beegfs", "afs")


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
    mount = mount_of(unit_folder.resolve(), Path("/"))
    if machine_id.exists() and not (mount and mount.fs_type.startswith(NETWORK_FILE_SYSTEMS)):
        names += machine_id.read_text().split()
    return [f"ConditionHost=|{name}" for name in names]
