"""A response of JSON lines that outlasts long silences and ends with its client."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from flodl_modules.module_utils.findings import Refusal

KEEP_ALIVE = 2.0


class EventStream(Response):
    """Events are made at their own pace, so a client that reads slowly keeps no one waiting.

    `held` is released as soon as the last is made or the client leaves.
    """

    def __init__(self, events: AsyncGenerator[dict[str, Any], None], held: contextlib.ExitStack) -> None:
        super().__init__()
        self._events = events
        self._held = held
        self._lines: asyncio.Queue[bytes | None] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        maker = asyncio.create_task(self._make())
        maker.add_done_callback(self._finish)
        helpers = [
            asyncio.create_task(self._keep_alive()),
            asyncio.create_task(_await_leaving(receive, maker)),
        ]
        try:
            headers = [(b"content-type", b"application/x-ndjson"), (b"cache-control", b"no-store")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            while (line := await self._lines.get()) is not None:
                await send({"type": "http.response.body", "body": line, "more_body": True})
            await send({"type": "http.response.body", "body": b""})
        finally:
            for task in (maker, *helpers):
                task.cancel()
        if not maker.cancelled():
            maker.result()

    async def _make(self) -> None:
        try:
            async with contextlib.aclosing(self._events) as events:
                async for event in events:
                    self._put(event)
        except Refusal as refusal:
            self._put({"refusal": refusal.to_json()})

    def _put(self, event: dict[str, Any]) -> None:
        self._lines.put_nowait(json.dumps(event).encode() + b"\n")

    def _finish(self, _: object) -> None:
        self._held.close()
        self._lines.put_nowait(None)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE)
            if self._lines.empty():
                self._lines.put_nowait(b"\n")


async def _await_leaving(receive: Receive, maker: asyncio.Task[None]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    maker.cancel()
