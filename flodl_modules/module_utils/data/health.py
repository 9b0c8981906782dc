"""Looks at a path that may block for ever, always from a child that can be abandoned."""

from __future__ import annotations

import contextlib
import errno
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from ..base.account import service_account
from ..base.findings import Refusal, refuse
from ..base.isolate import Overdue, isolated
from ..base.mounts import STALE, Mount, hung, mount_of, stale
from .sshfs import mount_at, owner_of

HUNG = -1
_LINKS = 40


@dataclass(frozen=True)
class Health:
    mount: Mount | None  # the one at the path itself
    error: int  # 0, an errno, or HUNG
    read_only: bool = False

    @property
    def dead(self) -> bool:
        """Its sshfs is gone."""
        return self.error in (errno.ENOTCONN, errno.ECONNABORTED)

    @property
    def silent(self) -> bool:
        return self.error in (HUNG, errno.EPERM, *STALE)  # sshfs turns a lost link into EIO or EPERM


def resolve(path: Path, timeout: float) -> Path:
    """The path as the mount table spells it. A mount at the path itself is not touched."""

    def follow() -> str:
        place = path
        for _ in range(_LINKS):
            place = Path(os.path.normpath(os.path.join(os.path.realpath(place.parent), place.name)))
            if mount_at(place) or not os.path.islink(place):
                break
            place = place.parent / os.readlink(place)
        return str(place)

    try:
        return Path(isolated(follow, timeout=timeout))
    except Overdue:
        raise fault(path, HUNG, timeout) from None


def look(point: Path, timeout: float) -> Health:
    def ask() -> list[int]:
        try:
            return [0, os.statvfs(point).f_flag & os.ST_RDONLY]  # reaches the server, where stat may not
        except OSError as error:
            return [error.errno or errno.EIO, 0]

    for _ in range(3):  # a unit may mount or unmount meanwhile, and an automount does when asked
        mount = mount_at(point)
        try:
            error, read_only = isolated(ask, timeout=timeout)
        except Overdue:
            error, read_only = HUNG, 0
        if mount == mount_at(point):
            break
    return Health(mount, error, bool(read_only))


def first_entry(point: Path, timeout: float) -> str | None:
    """Refuses a folder that this user cannot list. A huge one may be slow to list, and that is no fault."""

    def ask() -> str | None:
        try:
            with os.scandir(point) as listing:
                name = next((entry.name for entry in listing), None)
            os.stat(os.path.join(point, "."))
        except OSError as error:
            raise fault(point, error.errno or errno.EIO, timeout) from None
        return name

    with contextlib.suppress(Overdue):
        return isolated(ask, timeout=timeout)
    return "..."


def fault(path: Path, error: int, timeout: float) -> Refusal:
    if error == HUNG:
        return Refusal([hung(path, "The data path", timeout)])
    if error in STALE:
        return Refusal([stale(path, "The data path", OSError(error, os.strerror(error)), Path("/"))])
    if error == errno.ENOENT:
        fix = "Mount or create it, correct data_path, or give a data_source."
        return refuse("data-missing", f"The data path {path} does not exist.", fix, permanent=True)
    user, mount = service_account(None).name, mount_of(path, Path("/"))
    fix = f"Make it a folder that {user} may read."
    if mount and owner_of(mount) not in (None, os.geteuid()) and "allow_other" not in mount.options:
        clear = f"sudo umount {shlex.quote(mount.point)}"
        fix = f"Another user mounted it. Mount it with `-o allow_other`, or `{clear}` and use data_source."
    cause = f"{user} cannot read the data path {path}: {os.strerror(error)}."
    return refuse("data-unreadable", cause, fix, permanent=True)
