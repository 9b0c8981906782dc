"""A service's log. Python's `logging` would add over 1 MB to every agent."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path

from ..files import size_of


class Log:
    """A file of `limit` bytes and the one before it, which need no right to read the journal, and standard
    error for the journal. A line that cannot be written is dropped: a full disk must not end a service."""

    def __init__(self, path: Path, limit: int) -> None:
        self._path, self._limit = path, limit
        self._turn = threading.Lock()
        path.parent.mkdir(exist_ok=True)

    def info(self, template: str, *values: object) -> None:
        line = (template % values + "\n").encode(errors="replace")
        with self._turn:
            with contextlib.suppress(OSError):
                os.write(2, line)
            with contextlib.suppress(OSError):
                if 0 < size_of(self._path) >= self._limit - len(line):
                    self._path.replace(f"{self._path}.1")
                with self._path.open("ab") as stream:
                    stream.write(line)
