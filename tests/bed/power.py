"""Switching one host on and off, and starting it again when it reboots itself."""

import contextlib
import json
import os
import signal
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from . import cgroups
from .image import READY_FLAG
from .network import Switch
from .process import OWN_ENV, WITHOUT_KERNEL_RIGHTS, BedError, own_program, wait_until


class Bind(NamedTuple):
    target: str  # On the host.
    source: str  # On this machine.
    writable: bool


class Rack(NamedTuple):
    """What the hosts of one bed have in common."""

    folder: Path
    cgroup: Path
    switch: Switch
    binds: Sequence[Bind]


class Power:
    def __init__(self, rack: Rack, number: int) -> None:
        self.name = f"h{number}"
        self.cgroup = rack.cgroup / self.name
        self.pid: int | None = None  # The host's PID 1, as this machine numbers it.
        self.boots = 0
        self.saved: list[str] = []  # The saved disks beneath its own, topmost first.
        self.credentials: dict[str, str] = {}  # What systemd is given at the next boot.
        self._rack = rack
        self._number = number
        self._log = rack.folder / f"{self.name}.log"
        self._wanted = False
        self._changing = threading.Lock()
        self._supervisor: threading.Thread | None = None
        self._failure: Exception | None = None

    @property
    def is_on(self) -> bool:
        return self._supervisor is not None and self._supervisor.is_alive()

    def on(self) -> None:
        if self.is_on:
            raise BedError(f"{self.name} is already running")
        self._wanted, self._failure = True, None
        self._supervisor = threading.Thread(target=self._supervise, name=self.name, daemon=True)
        self._supervisor.start()

    def off(self) -> None:
        with self._changing:
            self._wanted = False
            if self.pid is not None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.pid, signal.SIGKILL)  # The kernel ends the rest of its namespace.

    def wait_until_off(self) -> None:
        wait_until(lambda: not self.is_on, f"{self.name} to stop")

    def wait_until_ready(self, *, after_boot: int = 0) -> None:
        """Wait for sshd. Other units may still be starting."""

        def ready() -> bool:
            if not self.is_on:
                raise BedError(f"{self.name} did not boot: {self._log.read_text()}") from self._failure
            return self.boots > after_boot and os.path.exists(f"/proc/{self.pid}/root/{READY_FLAG}")

        wait_until(ready, f"sshd on {self.name}")

    def _supervise(self) -> None:
        try:
            while self._run_until_down() == -signal.SIGHUP:  # How the kernel reports a reboot.
                pass
        except Exception as error:
            self._failure = error

    def _run_until_down(self) -> int | None:
        with contextlib.ExitStack() as afterwards:
            with self._changing:
                if not self._wanted:
                    return None
                self.cgroup.mkdir()
                afterwards.callback(cgroups.destroy, self.cgroup)
                launcher = afterwards.enter_context(self._launch())
                afterwards.callback(setattr, self, "pid", None)
                self._hand_over(launcher)
            return launcher.wait()

    def _launch(self) -> subprocess.Popen[str]:
        argv = [
            *cgroups.joining(self._rack.cgroup / "launchers"),
            *("nsenter", f"--target={self._rack.switch.pid}", "--mount"),
            *("unshare", "--mount", "--net", "--pid", "--uts", "--ipc", "--fork"),
            *WITHOUT_KERNEL_RIGHTS,
            *own_program("firmware"),
        ]
        with self._log.open("w") as log:
            pipe = subprocess.PIPE
            return subprocess.Popen(
                argv, env=OWN_ENV, stdin=pipe, stdout=pipe, stderr=log, text=True, start_new_session=True
            )

    def _hand_over(self, launcher: subprocess.Popen[str]) -> None:
        """Plug the new host in and let its firmware go on."""
        assert launcher.stdin and launcher.stdout
        self.pid = int(launcher.stdout.readline())
        self.boots += 1
        if self.boots > 1:
            self._rack.switch.unplug(self._number)  # The kernel is slow to remove the last boot's port.
        self._rack.switch.plug(self._number, self.pid)
        settings = {
            "name": self.name,
            "cgroup": str(self.cgroup),
            "ram": str(self._rack.folder / "ram"),
            "saved": self.saved,
            "credentials": self.credentials,
            "binds": self._rack.binds,
        }
        print(json.dumps(settings), file=launcher.stdin, flush=True)
