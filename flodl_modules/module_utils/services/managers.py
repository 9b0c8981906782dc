"""The three ways to keep an agent running: a system unit, a user unit, a detached process."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from .. import commands
from ..account import Account
from ..commands import SERVICE_PATH
from ..files import remove, write_atomically
from ..findings import refuse
from ..isolate import isolated
from ..site import Site
from . import unit

SYSTEM, USER, PROCESS = "system", "user", "process"
PATIENCE = 45.0
STOP_WAIT = 20.0


@dataclass(frozen=True)
class Units:
    site: Site
    kind: str

    @property
    def folder(self) -> Path:
        return (
            Path("/etc/systemd/system")
            if self.kind == SYSTEM
            else self.site.account.home / ".config/systemd/user"
        )

    def file(self, service: str) -> Path:
        return self.folder / unit.unit_name(self.site.cluster, self.site.host, service)

    def text(self, service: str) -> str:
        description = f"flodl-deploy {service} of cluster {self.site.cluster}"
        if self.kind == SYSTEM:
            return unit.render(
                description, self.site.layout.agent_command(service), user=self.site.account.name
            )
        conditions = unit.this_host_only(self.folder)
        return unit.render(
            description, self.site.layout.agent_command(service), user=None, conditions=conditions
        )

    def is_installed(self, service: str) -> bool:
        file = self.file(service)
        target = "multi-user" if self.kind == SYSTEM else "default"
        enabled = (self.folder / f"{target}.target.wants" / file.name).is_symlink()
        return enabled and file.is_file() and file.read_bytes() == self.text(service).encode()

    def install(self, service: str) -> None:
        write_atomically(self.file(service), self.text(service))
        self._systemctl("enable", self.file(service).name)

    def start(self, service: str) -> None:
        self._systemctl("restart", self.file(service).name)

    def stop(self, service: str) -> None:
        if self.file(service).exists():
            self._systemctl("stop", self.file(service).name)

    def uninstall(self, service: str) -> None:
        file = self.file(service)
        if self.kind == SYSTEM and os.geteuid() != 0:
            steps = f"sudo systemctl disable --now {file.name} && sudo rm {shlex.quote(str(file))}"
            cause = f"{file.name} is a system unit, and this login is not root."
            raise refuse("needs-root", cause, f"Set deploy.become: true, or have an admin run: {steps}")

        def work() -> None:
            if file.exists():
                self._systemctl("disable", "--now", file.name)
                remove(file)
                self._systemctl("daemon-reload")

        self.site.do(work) if self.kind == USER else work()

    def _systemctl(self, *arguments: str) -> None:
        scope = ["--user"] if self.kind == USER else []
        ended = commands.run(["systemctl", *scope, *arguments], stall=PATIENCE, env=_bus_environment())
        if not ended.ok:
            cause = f"`systemctl {' '.join([*scope, *arguments])}` failed."
            raise refuse("systemd-failed", cause, "See its output, and `journalctl -xe`.", log=ended.output)


@dataclass(frozen=True)
class Detached:
    site: Site
    kind: str = PROCESS

    def is_installed(self, service: str) -> bool:
        return True

    def install(self, service: str) -> None:
        """Nothing outside the host's own folder is needed."""

    def start(self, service: str) -> None:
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


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def manager_of(site: Site, kind: str) -> Units | Detached:
    return Detached(site) if kind == PROCESS else Units(site, kind)


def _bus_environment() -> dict[str, str]:
    return {**os.environ, "XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}", "LC_ALL": "C"}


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
    if not has_systemd():
        return PROCESS
    if root:
        return SYSTEM
    return USER if lingers(account) or may_linger() else PROCESS


def enable_linger(account: Account) -> None:
    ended = commands.run(["loginctl", "--no-ask-password", "enable-linger"], stall=PATIENCE)
    deadline = time.monotonic() + PATIENCE
    while ended.ok and time.monotonic() < deadline:  # the user's manager may only now be starting
        if Path(f"/run/user/{account.uid}/systemd/private").exists():
            return
        time.sleep(0.1)
    fix = f"Have an admin run: sudo loginctl enable-linger {shlex.quote(account.name)}"
    raise refuse("needs-root", f"systemd did not let {account.name} linger.", fix, log=ended.output)
