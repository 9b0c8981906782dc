"""The record of what is wrong with a service's GPUs. Its file exists only while something is."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Sequence

from .files import remove, write_json
from .findings import Finding
from .layout import FINDING, FORMAT, read_stored


def read_faults(file: Path) -> list[Finding]:
    with contextlib.suppress(OSError):
        if stored := read_stored(file, {"findings": [FINDING]}, any_format=True):
            return list(map(Finding.from_json, stored["findings"]))
    return []


def record_faults(file: Path, faults: Sequence[Finding]) -> None:
    with contextlib.suppress(OSError):  # a full disk must not stop a service
        if not faults:
            remove(file)
        elif faults != read_faults(file):
            write_json(file, {"format": FORMAT, "findings": [fault.to_json() for fault in faults]})
