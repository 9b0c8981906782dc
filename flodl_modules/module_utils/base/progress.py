"""Progress lines for work that takes a while."""

from __future__ import annotations

import time
from typing import Callable

from .findings import gb

INTERVAL = 2.0

Say = Callable[[str], None]
PROGRESS_MARK = ">> "  # starts a line of Ansible's output that `fdl-deploy` shows


class Meter:
    """Reports a transfer's bytes every few seconds."""

    def __init__(self, say: Say, what: str, total: int) -> None:
        self._say, self._what, self._total = say, what, total
        self._done = 0
        self._shown = time.monotonic()
        say(f"{what} ({gb(total)})")

    def advance(self, size: int) -> None:
        self._done += size
        if time.monotonic() - self._shown >= INTERVAL:
            self._shown = time.monotonic()
            self._say(f"{self._what}: {gb(min(self._done, self._total))} of {gb(self._total)}")
