"""A controller's clock, which stands still while the controller does not run.

A process can be stopped, swapped out or suspended. By this clock, none of its timeouts runs out meanwhile.
"""

from __future__ import annotations

import asyncio
import collections
import time
from collections.abc import Coroutine
from typing import Any

from ..process import log

_TICK = 0.1
_STALL = 0.3  # a longer time between two readings is a stall
_LOGGED = 2.0
_SOURCE = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)  # goes on while the machine is suspended


class _Loop(asyncio.SelectorEventLoop):
    """An event loop whose time skips each stall. Every reading checks for one, so no timer sees it."""

    def __init__(self) -> None:
        self.stalls: collections.deque[tuple[float, float]] = collections.deque(maxlen=256)  # when, how long
        self._read_at = time.clock_gettime(_SOURCE)
        self._time = time.monotonic()
        super().__init__()
        self.call_soon(self._tick)

    def time(self) -> float:
        before, self._read_at = self._read_at, time.clock_gettime(_SOURCE)
        passed = self._read_at - before
        if passed > _STALL:
            self.stalls.append((self._time, passed))
            if passed > _LOGGED:
                log.warning("The controller did not run for %.1f s.", passed)
            passed = _TICK
        self._time += passed
        return self._time

    def _tick(self) -> None:
        self.call_later(_TICK, self._tick)


def run(main: Coroutine[Any, Any, None]) -> None:
    """Run a controller on an event loop whose timers all follow this clock."""
    _Loop().run_until_complete(main)


def now() -> float:
    """Seconds by the running event loop's clock."""
    return asyncio.get_running_loop().time()


def stalled(within: float) -> float:
    """For how many seconds the controller has stalled during the last `within` of this clock."""
    loop = asyncio.get_running_loop()
    since = loop.time() - within
    return sum(length for at, length in loop.stalls if at >= since) if isinstance(loop, _Loop) else 0.0
