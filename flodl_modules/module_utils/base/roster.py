"""A host's copy of the cluster's roster."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from .files import write_atomically
from .layout import Layout
from .machine import identity

LIMIT = 2 << 20


def roster_file(layout: Layout) -> Path:
    return layout.root / "roster.json"


def retiring_file(layout: Layout) -> Path:
    """It exists while the host waits for its job to end, and then leaves."""
    return layout.state / "retiring.json"


def read_roster(layout: Layout) -> str | None:
    with contextlib.suppress(OSError), roster_file(layout).open(errors="replace") as stream:
        return stream.read(LIMIT)
    return None


def keep_roster(layout: Layout, text: str) -> None:
    """Only where the cluster has a folder anyway."""
    if layout.root.is_dir() and read_roster(layout) != text:
        write_atomically(roster_file(layout), text, 0o600)


def standing(layout: Layout) -> dict[str, Any]:
    """What a survey says for the roster's sake."""
    retiring = os.path.exists(retiring_file(layout))
    return {**identity(layout), "roster": read_roster(layout), "retiring": retiring}
