"""A signal that something has changed, for one task that also wakes on a timer."""

from __future__ import annotations

import asyncio


class Wakeup:
    def __init__(self) -> None:
        self._event = asyncio.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, self.set)
        try:
            await self._event.wait()
        finally:
            timer.cancel()
        self._event.clear()
