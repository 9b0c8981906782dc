"""An agent as a launch daemon of macOS, which starts at boot with nobody logged in.

A Mac without root gets no service of launchd, as a launch agent starts only when its user logs in.
"""

from __future__ import annotations

import os
import plistlib
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from ..base import commands
from ..base.diffs import Diff, diff_of, text_of
from ..base.files import remove, write_atomically
from ..base.findings import Refusal, refuse
from ..base.owned import matches_digest, name_beside, with_digest, without_digest
from ..base.site import Site
from .unit import unit_name

LAUNCHD = "launchd"
DAEMONS = Path("/Library/LaunchDaemons")
PATIENCE = 45.0
OPEN_FILES = 10240  # in place of launchd's 256, which a controller's clients would use up


@dataclass(frozen=True)
class Daemons:
    """Only root may change them. launchd reads a daemon's file when it loads it, so `start` loads it anew."""

    site: Site

    def label(self, service: str) -> str:
        return Path(unit_name(self.site.cluster, self.site.host, service)).stem

    def file(self, service: str) -> Path:
        return DAEMONS / f"{self.label(service)}.plist"

    def text(self, service: str) -> str:
        account = self.site.account
        daemon = {
            "Label": self.label(service),
            # Through sh, so that launchd tries again while the home's volume is not yet mounted.
            "ProgramArguments": [
                "/bin/sh",
                "-c",
                'exec "$@"',
                "flodl",
                *self.site.layout.agent_command(service),
            ],
            "UserName": account.name,
            "EnvironmentVariables": {"HOME": str(account.home), "PATH": commands.SERVICE_PATH},
            "RunAtLoad": True,
            "KeepAlive": True,
            "ThrottleInterval": 2,
            "ExitTimeOut": 20,
            "ProcessType": "Interactive",  # or macOS would throttle its CPU time and its disk
            "SoftResourceLimits": {"NumberOfFiles": OPEN_FILES},
        }
        return plistlib.dumps(daemon).decode()

    def fault(self, service: str) -> str | None:
        if not self.file(service).is_file():
            return "is missing"
        faults = [] if without_digest(text_of(self.file(service))) == self.text(service) else ["differs"]
        faults += ["is disabled"] if self._is_disabled(service) else []
        return " and ".join(faults) or None

    def diffs(self, service: str) -> list[Diff]:
        file = self.file(service)
        return diff_of(str(file), without_digest(text_of(file)), self.text(service))

    def install(self, service: str) -> None:
        """A daemon that runs goes on as it is."""
        self._save_edits(service)
        write_atomically(self.file(service), with_digest(self.text(service), "<!-- {} -->"), 0o644)
        _launchctl("enable", self._target(service))

    def disable(self, service: str) -> None:
        _launchctl("disable", self._target(service))

    def start(self, service: str) -> None:
        self.stop(service)
        arguments = ("bootstrap", "system", str(self.file(service)))
        # For some seconds after a daemon has gone, launchd may still refuse its label.
        if not commands.wait_for(lambda: _try_launchctl(*arguments).ok, PATIENCE, 0.5):
            _launchctl(*arguments)

    def stop(self, service: str) -> None:
        """`bootout` may return, and even fail, while the daemon is still ending."""
        if not self._is_loaded(service):
            return
        arguments = ("bootout", self._target(service))
        ended = _try_launchctl(*arguments)
        if not commands.wait_for(lambda: not self._is_loaded(service), PATIENCE):
            raise _failure(arguments, ended)

    def uninstall(self, service: str) -> None:
        file = self.file(service)
        if os.geteuid() != 0:
            steps = f"sudo launchctl bootout {self._target(service)}; sudo rm {shlex.quote(str(file))}"
            cause = f"{self.label(service)} is a launch daemon, and this login is not root."
            raise refuse("needs-root", cause, f"Set deploy.become: true, or have an admin run: {steps}")
        self.stop(service)
        self._save_edits(service)
        remove(file)

    def services(self) -> list[str]:
        """Those that have a file which names this host's folder."""
        start = self.label("")
        names = [file.stem[len(start) :] for file in DAEMONS.glob(f"{start}*.plist")]
        root = plistlib.dumps(str(self.site.layout.root)).decode().splitlines()[-2]  # its <string> element
        return [name for name in names if root in text_of(self.file(name))]

    def _target(self, service: str) -> str:
        return f"system/{self.label(service)}"

    def _is_loaded(self, service: str) -> bool:
        return _try_launchctl("print", self._target(service)).ok

    def _is_disabled(self, service: str) -> bool:
        lines: list[str] = []
        commands.run(["launchctl", "print-disabled", "system"], stall=PATIENCE, on_line=lines.append)
        entry = rf'\s*"{re.escape(self.label(service))}" => (disabled|true)'  # `true` before macOS 13
        return any(re.fullmatch(entry, line) for line in lines)

    def _save_edits(self, service: str) -> None:
        """launchd passes over a file with another suffix."""
        file = self.file(service)
        if file.is_file() and not matches_digest(text_of(file)):
            file.rename(name_beside(file))


def _try_launchctl(*arguments: str) -> commands.Ended:
    return commands.run(["launchctl", *arguments], stall=PATIENCE)


def _launchctl(*arguments: str) -> None:
    if not (ended := _try_launchctl(*arguments)).ok:
        raise _failure(arguments, ended)


def _failure(arguments: tuple[str, ...], ended: commands.Ended) -> Refusal:
    fix = "See its output, and /var/log/com.apple.xpc.launchd/launchd.log."
    return refuse("launchd-failed", f"`launchctl {shlex.join(arguments)}` failed.", fix, log=ended.output)
