"""The memory of what a deploy leaves running on a host."""

import contextlib
import os
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tests.bed import Host

from .measure import megabytes

PAGE = os.sysconf("SC_PAGE_SIZE")
_PRESENT, _FRAME = 1 << 63, (1 << 55) - 1
# By its command line. The rest is not ours: ssh, sshfs, and the user's program.
_OURS = {
    "supervisor": r"app\.pyz agent ",
    "join": r"app\.pyz run \S+agent\.join",
    "tunnel's leash": r"^/bin/sh -c exec 3",
    "mount's keeper": r"^/bin/sh -c point=",
}


class Process(NamedTuple):
    role: str
    ours: bool
    rss: float
    pss: float
    frames: frozenset[int]


def _frames(pid: str) -> Iterator[int]:
    """The physical pages that the process has in memory."""
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for mapping in re.findall(r"^(\w+)-(\w+) r", Path(f"/proc/{pid}/maps").read_text(), re.M):
            start, end = (int(address, 16) // PAGE for address in mapping)
            entries = struct.iter_unpack("Q", os.pread(pagemap.fileno(), 8 * (end - start), 8 * start))
            yield from (entry & _FRAME for (entry,) in entries if entry & _PRESENT)


def processes(host: Host, unit_pattern: str) -> list[Process]:
    """Those of the host's units that match, oldest first."""
    groups = host.power.cgroup.rglob(unit_pattern)
    found: list[Process] = []
    for pid in sorted((pid for one in groups for pid in (one / "cgroup.procs").read_text().split()), key=int):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            command = Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ")
            role = next((name for name, pattern in _OURS.items() if re.search(pattern, command)), None)
            if role == "join" and any(one.role == role for one in found):
                role = "tether"  # a fork of it
            name = role or Path(f"/proc/{pid}/comm").read_text().strip()
            sizes = megabytes(pid, "Rss"), megabytes(pid, "Pss")
            found.append(Process(name, bool(role), *sizes, frozenset(_frames(pid))))
    return found


def resident(group: Sequence[Process]) -> float:
    """MB in memory, each page once. A sum of RSS counts a page again for each process that maps it, and a
    sum of PSS would leave most of Python's own pages to the other hosts of this machine."""
    frames = frozenset().union(*(one.frames for one in group))
    if len(frames) < 2:
        raise RuntimeError("No pages were seen: the processes are gone, or pagemap needs CAP_SYS_ADMIN.")
    return len(frames) * PAGE / 1e6
