"""The GPU drivers' lines in the kernel's log of this boot."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

DRIVERS = "NVRM|amdgpu"
MOST_RECORDS = 500_000  # a driver may write faster than we read


class Entry(NamedTuple):
    at: float  # seconds since boot
    text: str


def read_kmsg(root: Path) -> list[Entry] | None:
    """Oldest first, or None where this user may not read them. It never blocks."""
    try:
        log = os.open(root / "dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    records = []
    try:
        for _ in range(MOST_RECORDS):
            try:
                records.append(os.read(log, 8192))
            except BrokenPipeError:  # the kernel has overwritten the next record
                continue
            if not records[-1]:
                break
    except BlockingIOError:  # that was the last
        pass
    except OSError:
        return None
    finally:
        os.close(log)
    text = b"".join(records).decode(errors="replace")
    found = re.findall(rf"^\d+,\d+,(\d+),[^;\n]*;(.*(?:{DRIVERS}).*)$", text, re.M | re.ASCII)
    return [Entry(int(micros) / 1e6, line) for micros, line in found]


def read_journal(patience: float) -> list[Entry] | None:
    """The same from the journal, which the groups adm and systemd-journal may read. Others get no line."""
    command = ["journalctl", "--dmesg", "--quiet", "--output=short-monotonic", f"--grep={DRIVERS}"]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=patience, check=False
        )
    except (OSError, subprocess.TimeoutExpired):  # a long journal must not pass for a driver that hangs
        return None
    output = done.stdout.decode(errors="replace")
    found = re.findall(r"^\[ *(\d+\.\d+)\] \S+ kernel: (.*)$", output, re.M | re.ASCII)
    return [Entry(float(seconds), line) for seconds, line in found] or None
