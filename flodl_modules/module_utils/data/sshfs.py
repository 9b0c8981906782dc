"""Starts and ends sshfs. It always runs as the user who will read the mount."""

from __future__ import annotations

import contextlib
import fcntl
import os
import posixpath
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import IO, NamedTuple, Sequence

from ..access.trial import require
from ..base import commands
from ..base.account import service_account
from ..base.commands import bus_environment
from ..base.findings import refuse
from ..base.looks import quoted, read
from ..base.mounts import Mount, mount_of
from ..base.processes import all_processes, send_signal
from ..base.remote import Remote, retry_dropped_login

TIMEOUT = 45.0
LOG_BYTES = 4096
# sshfs knows only some of ssh's options, and splits at commas and spaces. So they pass it by in a variable.
_SSH = 'ssh_command=/bin/sh -c eval$IFS"$FLODL_SSH" ssh'


class Server(NamedTuple):
    """A running sshfs. The kernel does not record its port, but one of ours has that in its environment."""

    pid: int
    port: int | None  # None where the user started it


def mount_at(point: Path) -> Mount | None:
    mount = mount_of(point)
    return mount if mount and mount.point == str(point) else None


def serves(mount: Mount, remote: Remote, servers: Sequence[Server] | None = None) -> bool:
    """Whether the mount is of that folder, under whichever login. Pass its `servers` if they are at hand."""
    found = re.fullmatch(r"(?:sshfs#)?(?:[^/]*@)?\[?([^/]*?)\]?:(/.*)", mount.source)
    if not found or not mount.fs_type.endswith(("fuse", "sshfs")):
        return False
    same_path = posixpath.normpath(found[2]) == posixpath.normpath(remote.path)
    if not same_path or found[1].lower() != remote.host.lower():
        return False
    servers = servers_of(Path(mount.point)) if servers is None else servers
    ports = [server.port for server in servers if server.port]
    return not ports or (remote.port or 22) in ports


def owner_of(mount: Mount) -> int | None:
    found = re.search(r"\buser_id=(\d+)", mount.options)
    return int(found[1]) if found else None


def fusermount() -> str:
    return shutil.which("fusermount3") or shutil.which("fusermount") or "fusermount3"


def command(point: Path, remote: Remote, options: Sequence[str]) -> list[str]:
    shared = re.search(r"^\s*user_allow_other\s*$", read(Path("/etc/fuse.conf")), re.M)
    flags = "ro,reconnect,allow_other" if shared else "ro,reconnect"
    ssh = f'FLODL_SSH=exec {shlex.join(remote.ssh(options))} "$@"'
    return ["env", ssh, require("sshfs"), remote.spec, str(point), "-o", flags, "-o", _SSH]


def start(point: Path, remote: Remote, options: Sequence[str]) -> None:
    """Mount, and leave sshfs running apart from this process."""
    if said := retry_dropped_login(lambda: _launch(point, remote, options), lambda text: text):
        fix = "Check that /dev/fuse exists and is open to this user, and that fusermount3 is setuid root."
        raise refuse("mount-failed", f"sshfs could not mount {remote.spec} at {point}: {quoted(said)}", fix)


def _launch(point: Path, remote: Remote, options: Sequence[str]) -> str | None:
    """What went wrong, or None."""
    with _bounded_file() as log:
        with contextlib.suppress(subprocess.TimeoutExpired):
            done = subprocess.run(
                [*_own_scope(), *command(point, remote, options)],
                check=False,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=bus_environment(),
                start_new_session=True,
                timeout=TIMEOUT,
            )
            if done.returncode == 0:
                return None
        log.seek(0)
        return log.read().rstrip(b"\0").decode(errors="replace") or f"It did not answer in {TIMEOUT:g} s."


def _bounded_file() -> IO[bytes]:
    """sshfs and its ssh would hold a pipe open, and write to a file at each reconnect for months."""
    if not hasattr(os, "memfd_create"):
        return tempfile.TemporaryFile()
    handle = os.memfd_create("sshfs", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC)
    os.ftruncate(handle, LOG_BYTES)
    fcntl.fcntl(handle, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
    return open(handle, "r+b", 0)


def _own_scope() -> list[str]:
    """systemd ends all of a service's processes with it, so sshfs leaves the service where it may."""
    if not re.search(r"\.service$", read(Path("/proc/self/cgroup")), re.M):
        return []
    scope = ["systemd-run", *(["--user"] if os.geteuid() else []), "--scope", "--quiet", "--collect", "--"]
    return scope if commands.run([*scope, "true"], stall=TIMEOUT, env=bus_environment()).ok else []


def clear(point: Path) -> None:
    """Detach the mount without touching it, and end its sshfs, which frees whoever is blocked on it."""
    servers, mount = servers_of(point), mount_at(point)
    unmount = ["umount", "-lc"] if os.geteuid() == 0 else [fusermount(), "-uz"]
    ended = commands.run([*unmount, str(point)], stall=TIMEOUT)
    end(servers)
    if not ended.ok and mount and mount_at(point) == mount and owner_of(mount) != os.geteuid():
        cause = f"{service_account(None).name} may not clear the mount at {point}: {quoted(ended.output)}"
        fix = f"Set deploy.become: true, or have an admin run: sudo umount -l {shlex.quote(str(point))}"
        raise refuse("needs-root", cause, fix)


def servers_of(point: Path) -> list[Server]:
    """This user's sshfs processes for that mount point."""
    found, namespace = [], os.readlink("/proc/self/ns/mnt")
    for process in (one for one in all_processes() if read(one / "comm") == "sshfs\n"):
        with contextlib.suppress(OSError):
            ours = process.stat().st_uid == os.geteuid() and os.readlink(process / "ns/mnt") == namespace
            if ours and str(point) in read(process / "cmdline").split("\0"):
                ssh = re.search(r'FLODL_SSH=[^\0]*?(?: -o Port=(\d+))? "\$@"', read(process / "environ"))
                found.append(Server(int(process.name), int(ssh[1] or 22) if ssh else None))
    return found


def end(servers: Sequence[Server]) -> None:
    send_signal((server.pid for server in servers), signal.SIGKILL)
