"""A log line for each request that uses an API key or is refused. It never holds a prompt or an answer."""

from __future__ import annotations

import time
from typing import Any

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..process import log
from ..protocol import printable
from .callers import Caller

STRANGERS_A_MINUTE = 60  # lines for callers with no key, who could otherwise flush the log


def notes_of(request: HTTPConnection) -> dict[str, Any]:
    """What the request's line is to say. Put no text of the client's there."""
    notes: dict[str, Any] = request.scope["state"]["notes"]
    return notes


class RequestLog:
    def __init__(self) -> None:
        self._minute, self._strangers = 0, 0

    async def run(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.monotonic(), 0
        notes: dict[str, Any] = {}
        scope["state"]["notes"] = notes

        async def sending(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await app(scope, receive, sending)
        finally:
            caller: Caller = scope["state"]["caller"]
            wanted = notes and scope["path"] != "/health"
            if wanted and ("key" in notes or caller.role or self._admits_stranger()):
                asked = f"{printable(scope['method'], 10)} {printable(scope['path'], 60)!r}"
                facts = " ".join(f"{name}={value}" for name, value in notes.items())
                log.info(
                    "%s %s %d %s seconds=%.2f", caller.ip, asked, status, facts, time.monotonic() - began
                )

    def _admits_stranger(self) -> bool:
        minute = int(time.monotonic() // 60)
        self._strangers = self._strangers + 1 if minute == self._minute else 1
        self._minute = minute
        if self._strangers == STRANGERS_A_MINUTE + 1:
            log.warning("Further requests without a valid key go unlogged for up to a minute.")
        return self._strangers <= STRANGERS_A_MINUTE
