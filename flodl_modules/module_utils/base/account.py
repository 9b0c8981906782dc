"""The user who runs our services on a host, and that user's paths."""

from __future__ import annotations

import os
import pwd
import shlex
from dataclasses import dataclass
from pathlib import Path

from .findings import refuse


@dataclass(frozen=True)
class Account:
    name: str
    uid: int
    gid: int
    home: Path

    @property
    def is_current(self) -> bool:
        return self.uid == os.geteuid()

    def expand(self, path: str) -> Path:
        """`~` and relative paths start at this user's home. Nothing else is expanded."""
        if path == "~" or path.startswith("~/"):
            return self.home / path[2:]
        return self.home / os.path.expanduser(path)

    def flodl_home(self, configured: str | None) -> Path:
        return self.expand(configured or os.environ.get("FLODL_HOME") or "~/.flodl")

    def assume(self) -> None:
        """Become this user for the rest of the process's life."""
        if not self.is_current:
            os.initgroups(self.name, self.gid)
            os.setgid(self.gid)
            os.setuid(self.uid)
            os.environ.update(HOME=str(self.home), USER=self.name, LOGNAME=self.name)


def service_account(name: str | None, *, become: bool = False) -> Account:
    """`deploy.user`, else whoever logged in, also when sudo has made this process root."""
    if not name and become and os.geteuid() == 0:
        name = os.environ.get("SUDO_USER")
    try:
        entry = pwd.getpwnam(name) if name else pwd.getpwuid(os.geteuid())
    except KeyError:
        if not name:  # a container may run under an id that has no entry
            return Account(str(os.geteuid()), os.geteuid(), os.getegid(), Path(os.environ.get("HOME", "/")))
        raise refuse(
            "no-such-user",
            f"deploy.user is {name}, and this host has no such user.",
            f"Have an admin run: sudo useradd --create-home {shlex.quote(name)}",
        ) from None
    if entry.pw_uid == os.geteuid():
        return Account(
            entry.pw_name, entry.pw_uid, entry.pw_gid, Path(os.environ.get("HOME") or entry.pw_dir)
        )
    if os.geteuid() != 0:
        raise refuse(
            "needs-root",
            f"Only root can act for deploy.user {name}, and this login is not root.",
            f"Set deploy.become: true, or log in as {name}.",
        )
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, Path(entry.pw_dir))
