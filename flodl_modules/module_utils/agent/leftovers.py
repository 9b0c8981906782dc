"""The processes that a launcher has started and has not waited for, such as `torchrun train.py &`."""

from __future__ import annotations

import os
import signal
import time
from pathlib import Path
from typing import NamedTuple

from ..base.looks import read
from ..base.processes import all_processes, send_signal
from .rank_hook import IN_RANK

STARTING = 30.0  # seconds in which a rank loads torch, after which a process without it is none
PF_FORKNOEXEC = 0x40


class Process(NamedTuple):
    parent: int
    group: int
    began: float  # seconds after the boot
    is_alive: bool
    is_fork: bool  # it runs its parent's program


def descendants() -> dict[int, Process]:
    """Of this process. None where there is no /proc."""
    every = {}
    for entry in all_processes():
        if stat := read(entry / "stat").rpartition(")")[2].split():  # it may end at any moment
            began = int(stat[19]) / os.sysconf("SC_CLK_TCK")
            is_fork = bool(int(stat[6]) & PF_FORKNOEXEC)
            every[int(entry.name)] = Process(int(stat[1]), int(stat[2]), began, stat[0] != "Z", is_fork)
    found = {os.getpid()}
    while more := {pid for pid, one in every.items() if one.parent in found} - found:
        found |= more
    return {pid: every[pid] for pid in found - {os.getpid()}}


class Leftovers:
    """For the process that adopts them, once the launcher, which led `group`, has ended.

    Those count as ranks that have loaded torch, or have a descendant that has, or are young enough that they
    may yet. So a monitor that the launcher has left does not keep the run going, nor does a rank's helper.
    """

    def __init__(self, group: int) -> None:
        self.status = 0  # of the first rank that has failed
        self._group = group
        self._with_torch: set[int] = set()
        self._helpers: set[int] = set()
        self._ranks: set[int] = set()
        self._signalled: set[int] = set()

    def are_at_work(self) -> bool:
        self._look()
        return bool(self._ranks) and not self.status

    def are_stopping(self) -> bool:
        """Sends SIGTERM to those outside the launcher's group, which has had it. False once none is left."""
        orphans = self._look()
        due = {pid for pid, one in orphans.items() if one.group != self._group}
        send_signal(due - self._signalled, signal.SIGTERM)
        self._signalled |= due
        return bool(orphans)

    def _look(self) -> dict[int, Process]:
        """Returns the orphans that are left."""
        found, own = descendants(), os.getpid()
        orphans = {pid: one for pid, one in found.items() if one.parent == own}
        if [pid for pid in orphans if self._reap(pid)]:  # their children are orphans now
            return self._look()
        for pid in filter(_has_torch, found):
            top = pid
            while found[top].parent != own:
                top = found[top].parent
            self._with_torch.add(top)
        self._helpers |= {pid for pid, one in orphans.items() if _is_a_ranks_helper(pid, one)}
        self._ranks = {
            pid
            for pid, one in orphans.items()
            if pid in self._with_torch or time.clock_gettime(time.CLOCK_BOOTTIME) < one.began + STARTING
        } - self._helpers
        return orphans

    def _reap(self, pid: int) -> bool:
        ended, how = os.waitpid(pid, os.WNOHANG)
        if ended and pid in self._ranks and not self.status:
            self.status = -os.WTERMSIG(how) if os.WIFSIGNALED(how) else os.WEXITSTATUS(how)
        return bool(ended)


def _has_torch(pid: int) -> bool:
    return "/libtorch" in read(Path(f"/proc/{pid}/maps"))


def _is_a_ranks_helper(pid: int, process: Process) -> bool:
    """A fork shows the variables with which the rank began, and a program those that the rank has added."""
    names = {one.partition("=")[0] for one in read(Path(f"/proc/{pid}/environ")).split("\0")}
    return IN_RANK in names or (process.is_fork and "RANK" in names and _has_torch(pid))
