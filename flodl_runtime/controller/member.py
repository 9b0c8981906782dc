"""An admitted node, as the controller holds it."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from ..protocol import LOADING_SILENCE_LIMIT, SILENCE_LIMIT, encode
from .admission import Hello


class Member:
    def __init__(self, hello: Hello) -> None:
        self.hello = hello
        self.addr = hello.addr
        self.joined_at: float | None = None  # when it had loaded
        self.gpus: list[str] = []
        self.heard = asyncio.Event()
        self.outbox: asyncio.Queue[str] = asyncio.Queue()
        self.gone: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    @property
    def loaded(self) -> bool:
        return self.joined_at is not None

    @property
    def silence_limit(self) -> float:
        return SILENCE_LIMIT if self.loaded else LOADING_SILENCE_LIMIT

    def mark_loaded(self, gpus: list[str]) -> None:
        self.joined_at, self.gpus = self.joined_at or time.monotonic(), gpus

    def send(self, kind: str, **fields: Any) -> None:
        """Never waits, so every stage gets its steps in the same order and a slow one holds up nobody."""
        self.outbox.put_nowait(encode(kind, **fields))

    def drop(self, why: str) -> None:
        if not self.gone.done():
            self.gone.set_result(why)

    async def answers(self, within: float) -> bool:
        self.heard.clear()
        self.send("ping")
        hearing = asyncio.ensure_future(self.heard.wait())
        either: list[asyncio.Future[Any]] = [hearing, self.gone]
        await asyncio.wait(either, timeout=within, return_when=asyncio.FIRST_COMPLETED)
        hearing.cancel()
        return self.heard.is_set() and not self.gone.done()
