"""One installer at a time. Others wait for as long as it makes progress."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Iterator

from ..base.files import locked
from ..base.findings import Refusal
from ..base.progress import Meter, Say


@dataclass
class Turn:
    lock: Path
    say: Say
    stall: float
    _touched: float = 0.0

    def meter(self, what: str, total: int) -> Callable[[int], None]:
        meter = Meter(self.say, what, total)

        def advance(size: int) -> None:
            meter.advance(size)
            self.beat()

        return advance

    def beat(self, _: object = None) -> None:
        """Show those who wait that the work goes on."""
        if time.monotonic() - self._touched > min(1.0, self.stall / 4):
            self._touched = time.monotonic()
            os.utime(self.lock)


@contextlib.contextmanager
def take_turn(lock: Path, say: Say, stall: float) -> Iterator[Turn]:
    with contextlib.ExitStack() as stack:
        seen = None
        while True:
            try:
                stack.enter_context(locked(lock, 0 if seen is None else 2 * stall))
                break
            except Refusal:
                if seen is None:
                    say("waiting for another process that is fetching or installing libtorch")
                if seen == (seen := lock.stat().st_mtime_ns):
                    raise
        yield Turn(lock, say, stall)
