"""The ways to keep an agent running: a system unit, a user unit, a launch daemon, a detached process."""

from __future__ import annotations

import contextlib
import os
import resource
import shlex
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol, Sequence

from ..base import commands
from ..base.account import Account
from ..base.commands import SERVICE_PATH
from ..base.diffs import Diff
from ..base.files import remove
from ..base.findings import refuse
from ..base.installed import LINGER, Record, note_folder
from ..base.isolate import isolated
from ..base.looks import is_mac
from ..base.site import Site
from . import unit
from .launchd import LAUNCHD, Daemons
from .unit import SYSTEM_UNITS, UnitFile

SYSTEM, USER, PROCESS = "system", "user", "process"
PATIENCE = 45.0
STOP_WAIT = 20.0
UNLIMITED = (resource.RLIM_INFINITY, resource.RLIM_INFINITY)


class ServiceManager(Protocol):
    """Keeps the agents of one cluster running on a host. `manager_of` picks the implementation."""

    def fault(self, service: str) -> str | None:
        """Why the service has to be installed, in words that follow "it"; None if it is as it should be."""

    def diffs(self, service: str) -> list[Diff]:
        """What `install` would change."""

    def install(self, service: str) -> None: ...

    def disable(self, service: str) -> None:
        """It runs on, and does not start at boot."""

    def start(self, service: str) -> None: ...

    def stop(self, service: str) -> None: ...

    def uninstall(self, service: str) -> None:
        """Stop it too."""


@dataclass(frozen=True)
class Units:
    """systemd's system units, or the user's."""

    site: Site
    kind: str
    settings: ClassVar[Sequence[str]] = (unit.UNLIMITED_MEMLOCK,)

    @property
    def folder(self) -> Path:
        return SYSTEM_UNITS if self.kind == SYSTEM else self.site.account.home / ".config/systemd/user"

    def file(self, service: str) -> Path:
        return self.folder / unit.unit_name(self.site.cluster, self.site.host, service)

    def program(self, service: str) -> tuple[str, Sequence[str]]:
        """What the unit's description calls it, and its command."""
        return service, self.site.layout.agent_command(service)

    def text(self, service: str) -> str:
        what, command = self.program(service)
        description = f"flodl-deploy {what} of cluster {self.site.cluster}"
        if self.kind == SYSTEM:
            return unit.render(description, command, user=self.site.account.name, settings=self.settings)
        conditions = unit.this_host_only(self.folder)
        return unit.render(description, command, user=None, conditions=conditions, settings=self.settings)

    def on_disk(self, service: str) -> UnitFile:
        if self.kind == SYSTEM:
            return UnitFile(self.file(service), self.text(service))
        runtime = Path(f"/run/user/{self.site.account.uid}/systemd/user")
        return UnitFile(self.file(service), self.text(service), "default", runtime)

    def fault(self, service: str) -> str | None:
        return self.on_disk(service).fault()

    def diffs(self, service: str) -> list[Diff]:
        return self.on_disk(service).diffs()

    def install(self, service: str) -> None:
        """Enabling reloads the unit, and leaves its processes running."""
        if self.kind == USER:
            note_folder(self.site, self.on_disk(service).link.parent)
        self.on_disk(service).write()
        systemctl(*self._scope, "enable", self.file(service).name)
        if self.kind == SYSTEM and unit.UNLIMITED_MEMLOCK in self.settings:
            self._lift_memlock(service)

    def _lift_memlock(self, service: str) -> None:
        """For an agent that runs. It may never be restarted, and its next child inherits its limit."""
        pid = try_systemctl("show", "--property=MainPID", "--value", self.file(service).name).output
        if pid.isdecimal() and int(pid):
            with contextlib.suppress(OSError):  # a container's root may lack the right
                resource.prlimit(int(pid), resource.RLIMIT_MEMLOCK, UNLIMITED)

    def disable(self, service: str) -> None:
        link = self.on_disk(service).link
        self.site.do(lambda: remove(link)) if self.kind == USER else remove(link)

    def start(self, service: str) -> None:
        systemctl(*self._scope, "restart", self.file(service).name)

    def stop(self, service: str) -> None:
        """Its processes outlive a unit file that was deleted or masked."""
        name = self.file(service).name
        if self.file(service).is_file() or try_systemctl(*self._scope, "is-active", name).ok:
            systemctl(*self._scope, "stop", name)

    def uninstall(self, service: str) -> None:
        file = self.file(service)
        if self.kind == SYSTEM and os.geteuid() != 0:
            steps = f"sudo systemctl disable --now {file.name} && sudo rm {shlex.quote(str(file))}"
            cause = f"{file.name} is a system unit, and this login is not root."
            raise refuse("needs-root", cause, f"Set deploy.become: true, or have an admin run: {steps}")

        def work() -> None:
            self.stop(service)
            if any(map(os.path.lexists, (self.on_disk(service).link, file))):
                self.on_disk(service).remove()
                systemctl(*self._scope, "daemon-reload")

        self.site.do(work) if self.kind == USER else work()

    @property
    def _scope(self) -> list[str]:
        return ["--user"] if self.kind == USER else []


@dataclass(frozen=True)
class Detached:
    """Plain processes, which do not come back after a reboot."""

    site: Site
    kind: str = PROCESS

    def fault(self, service: str) -> str | None:
        return None

    def diffs(self, service: str) -> list[Diff]:
        return []

    def install(self, service: str) -> None:
        """Nothing outside the host's own folder is needed."""

    def disable(self, service: str) -> None:
        """Nothing starts it at boot."""

    def start(self, service: str) -> None:
        _raise_memlock()
        account = self.site.account
        env = {"HOME": str(account.home), "USER": account.name, "PATH": SERVICE_PATH}
        null = subprocess.DEVNULL
        command = self.site.layout.agent_command(service)
        isolated(
            lambda: subprocess.Popen(command, stdin=null, stdout=null, stderr=null, env=env, cwd="/").pid,
            account=account,
        )

    def stop(self, service: str) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            deadline = time.monotonic() + STOP_WAIT
            signalled = False
            while (status := self.site.running().get(service)) is not None:
                if status and not signalled:
                    signalled = True
                    self.site.do(lambda: _send(status["pid"], number))  # noqa: B023
                if time.monotonic() > deadline:
                    break
                time.sleep(0.05)
            else:
                return
        raise refuse(
            "cannot-stop", f"The agent of {service} ignores SIGKILL.", "Check for a hung disk or mount."
        )

    def uninstall(self, service: str) -> None:
        self.stop(service)


def _raise_memlock() -> None:
    """For this process and its children, as far as it may."""
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    for limits in ((hard, hard), UNLIMITED):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def manager_of(site: Site, kind: str) -> ServiceManager:
    if kind == LAUNCHD:
        return Daemons(site)
    return Detached(site) if kind == PROCESS else Units(site, kind)


def try_systemctl(*arguments: str) -> commands.Ended:
    return commands.run(["systemctl", *arguments], stall=PATIENCE, env=commands.bus_environment())


def systemctl(*arguments: str) -> None:
    ended = try_systemctl(*arguments)
    if not ended.ok:
        cause = f"`systemctl {' '.join(arguments)}` failed."
        raise refuse("systemd-failed", cause, "See its output, and `journalctl -xe`.", log=ended.output)


def has_systemd() -> bool:
    return Path("/run/systemd/system").is_dir()


def lingers(account: Account) -> bool:
    return Path("/var/lib/systemd/linger", account.name).exists()


def may_linger() -> bool:
    """Whether logind would let this user linger. Asking polkit changes nothing."""
    action = ["--action-id", "org.freedesktop.login1.set-self-linger", "--process", str(os.getpid())]
    return commands.run(["pkcheck", *action], stall=PATIENCE).ok


def choose_kind(account: Account, *, root: bool) -> str:
    """Without linger a user unit would end at logout, so a detached process serves better."""
    if is_mac():
        return LAUNCHD if root else PROCESS
    if not has_systemd():
        return PROCESS
    if root:
        return SYSTEM
    return USER if lingers(account) or may_linger() else PROCESS


def lacks_linger(account: Account, kind: str) -> bool:
    """A user unit needs it to run at all.

    A system unit needs it too: when a user without it logs out, logind deletes that user's files in /dev/shm.
    """
    if kind not in (SYSTEM, USER) or lingers(account):
        return False
    return kind == USER or (account.uid != 0 and loginctl("list-seats").ok)  # no logind, no deleting


def loginctl(*arguments: str) -> commands.Ended:
    return commands.run(["loginctl", "--no-ask-password", *arguments], stall=PATIENCE)


def enable_linger(site: Site) -> None:
    account = site.account
    site.do(lambda: Record.of(site.layout).note(LINGER))
    ended = loginctl("enable-linger", *([] if account.is_current else [account.name]))
    socket = Path(f"/run/user/{account.uid}/systemd/private")  # the user's manager may only now be starting
    if ended.ok and (not account.is_current or commands.wait_for(socket.exists, PATIENCE)):
        return
    fix = f"Have an admin run: sudo loginctl enable-linger {shlex.quote(account.name)}"
    raise refuse("needs-root", f"systemd did not let {account.name} linger.", fix, log=ended.output)
