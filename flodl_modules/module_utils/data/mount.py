"""Verifies the data path, mounts it where nothing is mounted, and repairs a stale mount."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

from ..access.trial import require, try_data
from ..base import commands
from ..base.account import service_account
from ..base.bounded import bounded
from ..base.files import digest, nearest_existing
from ..base.findings import Refusal, refuse
from ..base.isolate import Overdue
from ..base.mounts import STALE, Mount, hung, mount_of, stale, unless_hung
from ..base.remote import Remote
from ..base.request import DEFAULT_DATA_PATH
from . import sshfs
from .apparmor import FuseProfile
from .sshfs import mount_at, owner_of

HUNG = -1
_LINKS = 40
TIMEOUT = 10.0
RECONNECT = 6  # timeouts for which a silent mount may reconnect by itself: ssh notices a lost link in 45 s
UNIT_WAIT = 15.0
UNIT_ROUNDS = 4  # of UNIT_WAIT: each login that a busy far end drops costs the unit 7 s


def ensure_data(
    data_path: str | None,
    data_source: str | None,
    options: Sequence[str] = (),
    *,
    timeout: float = TIMEOUT,
    check: bool,
) -> str | None:
    """The absolute path to hand to the job, or None where the recipe names no data.

    Call it as the user who will read the data, with `ssh_options(keys, "data", ...)`. A relative path
    starts at that user's home.
    """
    if not data_path and not data_source:
        return None
    path = service_account(None).expand(data_path or DEFAULT_DATA_PATH)
    if data_source:
        remote = parse_source(data_source)
        Mounter(resolve(path, timeout), remote, options, timeout).converge(check=check)
    else:
        verify(path, timeout)
    return str(path)


def parse_source(data_source: str) -> Remote:
    try:
        remote = Remote.of_url(data_source) if data_source.startswith("sshfs://") else None
    except ValueError:
        remote = None
    if remote is None:
        fix = "Write it as sshfs://[user@]host[:port]/absolute/path."
        raise refuse("bad-value", f"data_source {data_source!r} is not an sshfs URL.", fix, permanent=True)
    return remote


def verify(path: Path, timeout: float) -> None:
    if error := health_of(path, timeout).error:
        raise fault(path, error, timeout)
    first_entry(path, timeout)


@dataclass(frozen=True)
class Health:
    """How a path answers statvfs."""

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

    return Path(unless_hung(follow, path, "The data path", timeout))


def health_of(point: Path, timeout: float) -> Health:
    def ask() -> list[int]:
        try:
            return [0, os.statvfs(point).f_flag & os.ST_RDONLY]  # reaches the server, where stat may not
        except OSError as error:
            return [error.errno or errno.EIO, 0]

    for _ in range(3):  # a unit may mount or unmount meanwhile, and an automount does when asked
        mount = mount_at(point)
        try:
            error, read_only = bounded(ask, timeout=timeout)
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
        return bounded(ask, timeout=timeout)
    return "..."


def fault(path: Path, error: int, timeout: float) -> Refusal:
    if error == HUNG:
        return Refusal([hung(path, "The data path", timeout)])
    if error in STALE:
        return Refusal([stale(path, "The data path", OSError(error, os.strerror(error)))])
    if error == errno.ENOENT:
        fix = "Mount or create it, correct data_path, or give a data_source."
        return refuse("data-missing", f"The data path {path} does not exist.", fix, permanent=True)
    user, mount = service_account(None).name, mount_of(path)
    fix = f"Make it a folder that {user} may read."
    if mount and owner_of(mount) not in (None, os.geteuid()) and "allow_other" not in mount.options:
        clear = f"sudo umount {shlex.quote(mount.point)}"
        fix = f"Another user mounted it. Mount it with `-o allow_other`, or `{clear}` and use data_source."
    cause = f"{user} cannot read the data path {path}: {os.strerror(error)}."
    return refuse("data-unreadable", cause, fix, permanent=True)


def unit_suffix(point: Path) -> str:
    """How the name of any cluster's unit for this mount point ends."""
    return f"data-{digest(str(point))[:8]}"


def units_of(point: Path) -> str:
    """A pattern that matches every cluster's unit for this mount point."""
    return f"flodl-*-{unit_suffix(point)}.service"


def is_running(pattern: str) -> bool:
    """Whether a system or user unit of that name runs, restarts, or is queued at boot."""
    if not os.path.isdir("/run/systemd/system"):
        return False
    for scope in ("--system", "--user"):
        show = ["systemctl", scope, "show", "--property=ActiveState,Job", pattern]
        shown = commands.run(show, stall=sshfs.TIMEOUT, env=commands.bus_environment()).output
        if re.search(r"^(ActiveState=activ|Job=[1-9])", shown, re.M):
            return True
    return False


@dataclass(frozen=True)
class Mounter:
    """Brings one mount point to a working, read-only sshfs mount of `remote`."""

    point: Path  # resolved
    remote: Remote
    options: Sequence[str]
    timeout: float

    def converge(self, *, check: bool) -> list[str]:
        """Returns what had to change, in words."""
        health = health_of(self.point, self.timeout)
        if health.mount and not self._needs_repair(health):
            self._accept()
            return []
        require("sshfs")
        if os.geteuid() != 0:
            FuseProfile().require(self.point)
        steps = [f"clear the stale mount at {self.point}"] if health.mount else []
        if not health.mount:
            self._require_mountable(health)
        if not check:
            self._mount(health)
        return [*steps, f"mount {self.remote.spec} at {self.point}"]

    def _refuse_other(self, mount: Mount | None) -> None:
        if mount and not sshfs.serves(mount, self.remote):
            held = f"{mount.source} ({mount.fs_type})"
            cause = f"{self.point} is a mount of {held}, and data_source is {self.remote.spec}."
            fix = f"Choose another data_path, drop data_source to use that mount, or run: {self._unmount}"
            raise refuse("data-other-mount", cause, fix, permanent=True)

    def _needs_repair(self, health: Health) -> bool:
        self._refuse_other(health.mount)
        if health.dead or not health.silent:
            return health.dead
        try:
            try_data(self.remote, self.options)
        except Refusal as refusal:  # it reconnects when the server is back, and its readers go on
            findings = [*fault(self.point, health.error, self.timeout).findings, *refusal.findings]
            raise Refusal(findings, log=refusal.log) from None
        return health_of(self.point, self.timeout * RECONNECT).silent

    @property
    def _unmount(self) -> str:
        return f"sudo umount {shlex.quote(str(self.point))}"

    def _accept(self) -> None:
        health = health_of(self.point, self.timeout)
        self._refuse_other(health.mount)
        if health.error or not health.mount:
            raise fault(self.point, health.error or errno.ENOTCONN, self.timeout)
        first_entry(self.point, self.timeout)
        if not health.read_only:
            cause = f"{self.remote.spec} is mounted writable at {self.point}."
            fix = f"Mount it with `-o ro`, or run `{self._unmount}` and let flodl-deploy mount it."
            raise refuse("data-writable", cause, fix, permanent=True)

    def _require_mountable(self, health: Health) -> None:
        """A unit's sshfs mounts before it logs in, so a dropped login makes the folder fail for a moment."""
        try:
            self._check_point(health)
        except Refusal:
            if not is_running(units_of(self.point)):
                raise
            if not (health := health_of(self.point, self.timeout)).mount:
                self._check_point(health)

    def _check_point(self, health: Health) -> None:
        if health.silent:  # the file system that holds the folder
            raise fault(self.point, health.error, self.timeout)
        if health.error == errno.ENOTDIR or os.path.isfile(self.point):
            cause = f"The data path {self.point} is not a folder."
            raise refuse("data-not-empty", cause, "Choose another data_path.", permanent=True)
        name = first_entry(self.point, self.timeout) if os.access(self.point, os.R_OK | os.X_OK) else None
        usable = os.access(nearest_existing(self.point), os.R_OK | os.W_OK | os.X_OK)
        if sshfs.mount_at(self.point):  # its unit has just mounted it
            return
        if name is not None:
            cause = f"{self.point} has files in it, such as {name!r}, and a mount would hide them."
            fix = "Move them away, choose another data_path, or drop data_source to use them."
            raise refuse("data-not-empty", cause, fix, permanent=True)
        if not usable:
            user = service_account(None).name
            steps = shlex.join(["sudo", "install", "-d", "-o", user, str(self.point)])
            fix = (
                f"Set deploy.become: true, choose a data_path in {user}'s home, or have an admin run: {steps}"
            )
            cause = f"{user} can mount only on a folder that it may write to, and {self.point} is not one."
            raise refuse("needs-root", cause, fix, permanent=True)

    def _mount(self, found: Health) -> None:
        # A unit that keeps this mount is left to make it: one made here might end with the caller.
        kept = is_running(units_of(self.point))
        if found.mount and not (kept and found.dead and sshfs.owner_of(found.mount) == os.geteuid()):
            sshfs.clear(self.point)
        try_data(self.remote, self.options)
        if not sshfs.mount_at(self.point):
            self.point.mkdir(parents=True, exist_ok=True)
        if kept or not self._mount_here():
            self._await()
        self._accept()

    def _mount_here(self) -> bool:
        """False where another process is at it. The lock is on the folder beneath, so all users share it."""
        if sshfs.mount_at(self.point):
            return False
        folder = os.open(self.point, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if sshfs.mount_at(self.point):
                return False
            sshfs.start(self.point, self.remote, self.options)
        except BlockingIOError:
            return False
        finally:
            os.close(folder)
        return True

    def _await(self) -> None:
        def answers() -> bool:
            health = health_of(self.point, self.timeout)  # once: the unit may unmount between two calls
            return bool(health.mount) and not (health.silent or health.dead)

        for _ in range(UNIT_ROUNDS):
            if commands.wait_for(answers, UNIT_WAIT):
                return
            if not sshfs.mount_at(self.point):  # unmounted by hand under a reader, its sshfs lives on
                sshfs.end(sshfs.servers_of(self.point))
        unit = units_of(self.point)
        shown = commands.run(["journalctl", "-q", "-n5", "-ocat", "-u", unit], stall=sshfs.TIMEOUT)
        waited = UNIT_ROUNDS * UNIT_WAIT
        cause = f"{self.remote.spec} answers, but was not mounted at {self.point} in {waited:g} s."
        fix = f"See `journalctl -u '{unit}'` (with --user for a user unit), and check /dev/fuse."
        raise refuse("mount-failed", cause, fix, log=shown.output if shown.ok else "")
