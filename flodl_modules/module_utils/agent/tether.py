"""Runs a program whose whole process tree ends with it, or with us, however we end."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import time
from pathlib import Path
from typing import IO, Any, Mapping, NoReturn, Sequence

from .leftovers import Leftovers, descendants

GRACE = 5.0
PR_SET_CHILD_SUBREAPER = 36
NOT_STARTED = 127


class Tether:
    """A keeper process stands between us and the program. It adopts the program's orphans, and ends
    them all when the program ends or when our end of its pipe closes, as it does if we are killed.

    A program that `is_launcher` has ended only with the ranks that it has left running.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | str | None = None,
        stdout: IO[bytes] | None = None,
        stderr: IO[bytes] | None = None,
        is_launcher: bool = False,
    ) -> None:
        leash, self._leash = os.pipe()
        self._news, news = os.pipe()
        self._status: int | None = None
        self._keeper = os.fork()
        if self._keeper == 0:
            _keep(leash, news, command, env, cwd, {1: stdout, 2: stderr}, is_launcher)
        os.close(leash)
        os.close(news)

    @property
    def pid(self) -> int:
        """The keeper's, below which the whole tree lies."""
        return self._keeper

    def wait(self, timeout: float | None = None) -> int | None:
        """The program's status, negative for a signal, once its tree is gone. None while it runs."""
        if self._status is None and select.select([self._news], [], [], timeout)[0]:
            self._status = int(os.read(self._news, 16) or -signal.SIGKILL)
            os.waitpid(self._keeper, 0)
        return self._status

    def ask_to_end(self) -> None:
        """Send SIGTERM to the program's group. All that a launcher has started may then outlive it."""
        with contextlib.suppress(OSError):
            os.write(self._leash, b".")

    def __enter__(self) -> Tether:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._leash)
        self.wait(3 * GRACE)
        os.close(self._news)


def _keep(
    leash: int, news: int, command: Sequence[str], env: Any, cwd: Any, outputs: Any, is_launcher: bool
) -> NoReturn:
    try:
        os.setsid()  # Ctrl-C reaches the agent alone, which then lets go
        signal.signal(signal.SIGTERM, lambda *_: None)
        for number, file in outputs.items():
            if file:
                os.dup2(file.fileno(), number)
        for number in set(range(3, 256)) - {leash, news}:  # among them the leashes of other tethers
            with contextlib.suppress(OSError):
                os.close(number)
        with contextlib.suppress(AttributeError):  # Linux only
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            program = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, env=env, cwd=cwd, start_new_session=True
            )
        except OSError as error:
            os.write(2, f"{command[0]}: {error.strerror}\n".encode())
            status = NOT_STARTED
        else:
            failure = _await(program, leash, is_launcher=is_launcher)
            _end_tree(program)
            status = -signal.SIGKILL if program.returncode is None else program.returncode or failure
        os.write(news, str(status).encode())
    finally:
        os._exit(0)


def _await(program: subprocess.Popen[bytes], leash: int, *, is_launcher: bool) -> int:
    """Until it has ended, or we are let go. Returns the status of what a launcher has left running."""
    ended, wakes = os.pipe()
    os.set_blocking(wakes, False)
    signal.set_wakeup_fd(wakes)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    asked, left = False, None
    while True:
        if program.poll() is not None:
            if not is_launcher or (program.returncode and not asked):
                return 0
            left = left or Leftovers(program.pid)
            if not (left.are_stopping() if asked else left.are_at_work()):
                return left.status
        ready = select.select([leash, ended], [], [], 1.0)[0]
        if leash in ready:
            if not (asked := bool(os.read(leash, 1))):
                return -signal.SIGKILL if left else 0
            with contextlib.suppress(OSError):
                os.killpg(program.pid, signal.SIGTERM)
        if ended in ready:
            os.read(ended, 512)


def _end_tree(program: subprocess.Popen[bytes]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        deadline = time.monotonic() + GRACE
        told: set[int] = set()
        with contextlib.suppress(OSError):
            os.killpg(program.pid, number)
        while time.monotonic() < deadline:
            alive = {pid for pid, one in descendants().items() if one.is_alive}
            if program.poll() is not None and not alive:
                return
            for pid in alive - told:
                with contextlib.suppress(OSError):
                    if os.getpgid(pid) != program.pid:
                        os.kill(pid, number)
            told |= alive
            time.sleep(0.02)
