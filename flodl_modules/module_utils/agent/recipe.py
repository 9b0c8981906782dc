"""floDl's `join` block as one host's agent follows it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence

from ..base.layout import Layout


@dataclass(frozen=True)
class Recipe:
    host: str  # the name that it joins under
    controller_host: str  # with `ssh`, as that host sees it
    controller_port: int
    ssh: Mapping[str, Any] | None = None  # target, user, port, identity_file, options
    bin: str | None = None
    source: Mapping[str, Any] | None = None  # the fields of source.Source
    args: Sequence[str] = ()
    libtorch: str | None = None  # what ensure_libtorch takes; None: the active one
    libtorch_root: str | None = None  # holds libtorch/; None: the flodl home
    libtorch_origin: Mapping[str, Any] = field(default_factory=dict, repr=False)
    devices: Sequence[int] | None = None
    data_path: str | None = None
    data_source: str | None = None
    gpu_ram_share: float | None = None
    sig_probe: bool = True
    persist: bool = False
    stall_timeout: float = 120.0
    address: str | None = None  # where the file gives the one that its ranks are to use
    trusted_network: bool = False  # its ranks may listen on a public address


@dataclass(frozen=True)
class Place:
    """Where an agent keeps things."""

    home: Path  # the flodl home
    work: Path  # holds source/ and state/
    keys: Path | None = None  # what the access role made; None: the user's own ssh set-up applies

    @classmethod
    def of(cls, layout: Layout) -> Place:
        return cls(layout.flodl_home, layout.root, layout.root / "ssh")


@dataclass(frozen=True)
class Program:
    """The binary, ready to start."""

    command: Sequence[str]
    cwd: str | None
    env: Mapping[str, str]
    facts: Mapping[str, Any]  # what the agent's JSON says of this host
    stamps: Mapping[str, Any]  # of the files that it rests on
    lasts: bool  # False: it must be prepared again for each window

    @property
    def identity(self) -> Any:
        return self.command, self.cwd, self.env, self.stamps, self.facts["run_id"]

    def is_current(self) -> bool:
        """Whether it may dial without being prepared again. This touches no mount of ours."""
        return self.lasts and self.stamps == stamps_of(self.stamps)


def stamps_of(paths: Iterable[str]) -> dict[str, Any]:
    """For each path, a value that changes with its file. For `mount:POINT`, with what is mounted there."""
    stamps: dict[str, Any] = {}
    for path in paths:
        try:
            if path.startswith("mount:"):
                with open("/proc/self/mountinfo", errors="replace") as table:
                    stamps[path] = [row.split()[2] for row in table if row.split()[4] == path[6:]]
            else:
                found = os.stat(path)
                stamps[path] = [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]
        except (OSError, ValueError):
            stamps[path] = None
    return stamps
