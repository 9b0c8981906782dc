"""The mount table, findings for a mount that hangs or is stale, and checks of disks and shared folders."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shlex
from pathlib import Path
from typing import Callable, Collection, NamedTuple, TypeVar

from .bounded import bounded
from .findings import WARNING, Finding, Refusal, gb
from .isolate import Overdue
from .looks import Seen, is_mac, read, run

T = TypeVar("T")

LOW_SPACE = 1 << 30
MARKER_PREFIX = ".flodl-probe-"
STALE = (errno.ENOTCONN, errno.ESTALE, errno.ECONNABORTED, errno.EIO, errno.EHOSTDOWN)


class Mount(NamedTuple):
    point: str
    fs_type: str
    source: str
    options: str


def _mounts(root: Path) -> list[Mount]:
    """Only the kernel's table is read, so a dead mount is safe."""
    if is_mac():
        rows = re.findall(r"^(.*?) on (.*) \((\w+)(.*)\)$", run(["/sbin/mount"])[1], re.M)
        return [Mount(point, kind, source, options) for source, point, kind, options in rows]
    table = read(root / "proc/self/mountinfo")
    rows = re.findall(r"^(?:\S+ ){4}(\S+) .*? - (\S+) (\S*) (\S+)$", table, re.M)
    return [Mount(*map(_unescape, row)) for row in rows]


def mount_of(path: Path, root: Path = Path("/")) -> Mount | None:
    """The mount that holds a resolved path."""
    holders = {str(folder) for folder in (path, *path.parents)}
    over = [mount for mount in reversed(_mounts(root)) if mount.point in holders]
    return max(over, key=lambda mount: len(mount.point), default=None)


def mounts_below(folder: Path) -> list[Path]:
    """The mount points at and in a resolved folder."""
    points = (Path(mount.point) for mount in _mounts(Path("/")))
    return [point for point in points if folder in (point, *point.parents)]


def is_direct(folder: Path, path: Path, mounts: Collection[Path]) -> bool:
    """Whether the way from a resolved folder to a path in it enters no link, and none of these mounts."""
    if any(point in (path, *path.parents) for point in mounts) or folder not in path.parents:
        return False
    return os.path.realpath(path.parent) == str(path.parent)


def _unescape(text: str) -> str:
    return re.sub(r"\\([0-3][0-7]{2})", lambda match: chr(int(match[1], 8)), text)


def _remount(place: object) -> str:
    return f"`sudo umount -fl {shlex.quote(str(place))}` (or `fusermount3 -uz`), and mount it again"


def hung(path: Path, what: str, timeout: float) -> Finding:
    cause = f"{what} {path} did not answer in {timeout:g} s: its file system hangs."
    return Finding("mount-hung", cause, f"Bring its server back, or clear the mount: {_remount(path)}.")


def unless_hung(work: Callable[[], T], path: Path, what: str, timeout: float) -> T:
    """The result of `work`, which touches `path` and so may hang. A refusal calls it `what`."""
    try:
        return bounded(work, timeout=timeout)
    except Overdue:
        raise Refusal([hung(path, what, timeout)]) from None


def stale(path: Path, what: str, error: OSError, root: Path = Path("/")) -> Finding:
    mount = mount_of(path, root)
    cause = f"{what} {path} is on a stale mount: {error.strerror}."
    point = mount.point if mount and mount.point != "/" else path
    return Finding("mount-stale", cause, f"Clear it with {_remount(point)}.")


def look_at_disk(path: Path, root: Path) -> Seen:
    """The space at the path, or at its nearest ancestor that exists."""
    for folder in (path, *path.parents):
        try:
            space = os.statvfs(folder)
        except OSError as error:
            if error.errno in STALE:
                return Seen(findings=[stale(path, "The folder", error, root)])
            continue
        mount = mount_of(Path(os.path.realpath(folder)), root)
        free, total = space.f_bavail * space.f_frsize, space.f_blocks * space.f_frsize
        seen = Seen({"free": free, "total": total, "fs_type": mount and mount.fs_type})
        if free < LOW_SPACE:
            cause = f"The disk that holds {path} has {gb(free)} free."
            seen.findings.append(
                Finding("disk-low", cause, "Free some space, or use a larger disk.", WARNING)
            )
        return seen
    raise OSError(errno.ENOENT, "No part of this path exists", str(path))


def write_marker(folder: Path, key: str) -> None:
    with (folder / (MARKER_PREFIX + key)).open("xb", buffering=0) as stream:
        stream.write(key.encode())
        os.fsync(stream.fileno())


def remove_marker(folder: Path, key: str) -> None:
    with contextlib.suppress(OSError):
        (folder / (MARKER_PREFIX + key)).unlink()


def sees_marker(folder: Path, key: str) -> bool:
    return os.path.exists(folder / (MARKER_PREFIX + key))


def look_at_checkpoints(folder: Path, user: str, root: Path, *, is_made: bool = False) -> Seen:
    """`is_made`: the agent creates the folder if it is missing."""
    if is_made and not os.path.lexists(folder):
        return Seen()
    key = os.urandom(8).hex()
    seen = Seen({"checkpoint_path": {"path": str(folder), "writable": False}})
    try:
        write_marker(folder, key)
        seen.facts["checkpoint_path"]["writable"] = True
    except OSError as error:
        cause = f"{user} cannot write in deploy.checkpoint_path, {folder}: {error.strerror}."
        finding = Finding(
            "checkpoint-unwritable", cause, f"Create or mount a folder there that {user} may write to."
        )
        seen.findings.append(
            stale(folder, "The checkpoint path", error, root) if error.errno in STALE else finding
        )
    finally:
        remove_marker(folder, key)
    return seen
