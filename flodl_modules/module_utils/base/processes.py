"""Finds processes in /proc: those of one build, and those that use a folder.

A build's processes have a mark in their environment, since a recorded pid may be reused.
"""

from __future__ import annotations

import contextlib
import os
import signal
from pathlib import Path
from typing import Iterable, Iterator

from .commands import wait_for
from .layout import APP, Layout
from .looks import entries, numbers, read

MARK = "FLODL_DEPLOY_BUILD"
KILL_WAIT = 10.0


def all_processes() -> list[Path]:
    """Each process's folder in /proc, which may be gone by the time that it is read."""
    return [entry for entry in entries(Path("/proc")) if entry.name.isdigit()]


def running_agents() -> Iterator[tuple[Layout, str]]:
    """The folder and service of each process, of any user, whose command is `Layout.agent_command`."""
    for process in all_processes():
        words = read(process / "cmdline").split("\0")[:-1]
        if len(words) > 3 and words[-4].endswith(APP) and words[-3] == "agent":
            yield Layout(Path(words[-2])), words[-1]


def _others() -> Iterator[Path]:
    """This user's other processes. For root, everyone's: apt downloads as another user."""
    for entry in all_processes():
        with contextlib.suppress(OSError):
            if int(entry.name) != os.getpid() and os.geteuid() in (0, entry.stat().st_uid):
                yield entry


def members(mark: str, session: int | None = None) -> dict[int, list[str]]:
    """Each one's /proc/PID/stat from the state on. `session` adds those that cleared their environment."""
    found = {}
    for entry in _others():
        fields = read(entry / "stat").rpartition(")")[2].split()
        if fields and (int(fields[3]) == session or f"{MARK}={mark}\0" in read(entry / "environ")):
            found[int(entry.name)] = fields
    return found


def effort(mark: str, session: int | None) -> tuple[float, int]:
    """CPU seconds used and bytes written, by them and by their children that have ended."""
    found = members(mark, session)
    ticks = sum(int(field) for fields in found.values() for field in fields[11:15])
    written = sum(numbers(read(Path(f"/proc/{pid}/io"))).get("wchar", 0) for pid in found)
    return ticks / os.sysconf("SC_CLK_TCK"), written


def end_all(mark: str, session: int | None = None) -> None:
    def none_left() -> bool:
        alive = [pid for pid, fields in members(mark, session).items() if fields[0] != "Z"]
        send_signal(alive, signal.SIGKILL)
        return not alive

    wait_for(none_left, KILL_WAIT, 0.02)


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def in_use(folder: Path) -> bool:
    """Whether a process of this user runs a program from the folder."""
    for entry in _others():
        with contextlib.suppress(OSError):
            if folder.resolve() in Path(os.readlink(entry / "exe")).parents:
                return True
        if f"{folder}/" in read(entry / "cmdline"):  # a script
            return True
    return False


def works_in(folder: Path) -> bool:
    """Whether a process of this user has its working directory there."""
    real = folder.resolve()
    for entry in _others():
        with contextlib.suppress(OSError):
            if real in Path(os.readlink(entry / "cwd"), "any").parents:
                return True
    return False


def is_loaded(folder: Path) -> bool:
    """Whether a process of this user has loaded a library from the folder, or has been told to."""
    named = f"{folder}/lib"
    return any(named in read(entry / "maps") or named in read(entry / "environ") for entry in _others())
