"""The processes that hold a GPU's memory, and whether they are this cluster's own."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Mapping

from ...base.findings import ERROR, WARNING, Finding
from ...base.looks import entries, listed, quoted, read
from ..gpus.gpu import Gpu

LEAST_MB, LEAST_SHARE = 1024, 0.05  # a desktop or a monitoring agent holds less
MPS_SERVER = "nvidia-cuda-mps"  # it shares a card that is in exclusive mode
DEEPEST = 64


def is_much(held_mb: int, gpu: Gpu) -> bool:
    return held_mb >= max(LEAST_MB, gpu.vram_mb * LEAST_SHARE)


def started_at(root: Path, pid: int) -> float | None:
    """In seconds since boot."""
    fields = _stat(root, pid)
    return int(fields[19]) / os.sysconf("SC_CLK_TCK") if fields else None


def judge_holders(
    root: Path, cluster: str, gpu: Gpu, held_mb: Mapping[int, int], *, exclusive: bool = False
) -> list[Finding]:
    """`held_mb` is by process id. In `exclusive` mode a card takes one process at a time."""
    mark = f"/clusters/{cluster}/hosts/"  # in the command line of each of its services
    names = {pid: read(root / f"proc/{pid}/comm").strip() for pid in held_mb if not _is_ours(root, pid, mark)}
    shuts_out = exclusive and any(name != MPS_SERVER for name in names.values())
    held = sum(held_mb[pid] for pid in names)
    if not (shuts_out or is_much(held, gpu)):
        return []
    who = listed(f"{pid} {quoted(name)}" if name else pid for pid, name in names.items())
    mode = ", which takes only one process at a time" if shuts_out else ""
    cause = f"Another process ({who}) holds {held} of {gpu.vram_mb} MiB on {gpu}{mode}."
    return [Finding("gpu-busy", cause, "Stop it, or use another GPU.", ERROR if shuts_out else WARNING)]


def _stat(root: Path, pid: int) -> list[str]:
    """From the state on. Empty for a process that we cannot see."""
    return read(root / f"proc/{pid}/stat").rpartition(")")[2].split()


def _is_ours(root: Path, pid: int, mark: str) -> bool:
    """In a container the driver gives the host's process ids. There any may be ours, if ours run."""
    if not _stat(root, pid):
        others = (one for one in entries(root / "proc") if one.name.isdecimal())
        return any(mark in read(one / "cmdline") for one in others)
    for _ in range(DEEPEST):
        if mark in read(root / f"proc/{pid}/cmdline"):
            return True
        if not (fields := _stat(root, pid)):
            break
        pid = int(fields[1])
    return False
