"""A streamed response that sends keep-alives, and stops its work when the client leaves."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Any

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from flodl_modules.module_utils.base.findings import Refusal

from ..process import log
from .wire import as_refusal, cancel_on_leaving

KEEP_ALIVE = 2.0
Event = dict[str, Any]


@dataclass(frozen=True)
class Framing:
    """How events look on the wire."""

    media_type: str
    frame: bytes  # around one event's JSON
    keep_alive: bytes
    ending: bytes  # after the last event, unless that is a failure
    failure: Callable[[Refusal], Event]


class EventStream(Response):
    """Events are made at their own pace, so a client that reads slowly keeps no one waiting.

    `held` is released as soon as the last is made or the client leaves, and sees how it ended.
    """

    def __init__(
        self, events: AsyncGenerator[Event, None], held: contextlib.ExitStack, framing: Framing
    ) -> None:
        super().__init__()
        self._events = events
        self._held = held
        self._framing = framing
        self._frames: asyncio.Queue[bytes | None] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        maker = asyncio.create_task(self._make())
        maker.add_done_callback(self._finish)
        helpers = [
            asyncio.create_task(self._keep_alive()),
            asyncio.create_task(cancel_on_leaving(receive, maker)),
        ]
        try:
            headers = [
                (b"content-type", self._framing.media_type.encode()),
                (b"cache-control", b"no-store"),
                (b"x-accel-buffering", b"no"),  # or nginx holds the events back
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            while (frame := await self._frames.get()) is not None:
                await send({"type": "http.response.body", "body": frame, "more_body": True})
            await send({"type": "http.response.body", "body": b""})
        finally:
            for task in (maker, *helpers):
                task.cancel()

    async def _make(self) -> None:
        async with contextlib.aclosing(self._events) as events:
            async for event in events:
                self._put(event)

    def _put(self, event: Event) -> None:
        self._frames.put_nowait(self._framing.frame % json.dumps(event, separators=(",", ":")).encode())

    def _finish(self, maker: asyncio.Task[None]) -> None:
        error = ClientDisconnect() if maker.cancelled() else maker.exception()
        if error is None:
            self._frames.put_nowait(self._framing.ending)
        elif not maker.cancelled():
            if not isinstance(error, Refusal):
                log.error("A request failed:", exc_info=error)
            self._put(self._framing.failure(as_refusal(error)))
        self._frames.put_nowait(None)
        self._held.__exit__(type(error) if error else None, error, None)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE)
            if self._frames.empty():
                self._frames.put_nowait(self._framing.keep_alive)
