"""A log line for each request that uses an API key or is refused. It never holds a prompt or an answer."""

from __future__ import annotations

import time
from typing import Any

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..process import LogLimit, log
from ..protocol import printable
from .callers import Caller

STRANGERS_A_MINUTE = 60  # lines for callers with no key
_strangers = LogLimit(STRANGERS_A_MINUTE, "requests without a valid key")


def notes_of(request: HTTPConnection) -> dict[str, Any]:
    """What the request's line is to say. Put no text of the client's there."""
    notes: dict[str, Any] = request.scope["state"]["notes"]
    return notes


async def log_request(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Run the app on one request, and log what it has put in `notes_of`."""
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
        if wanted and ("key" in notes or caller.role or _strangers.allows()):
            asked = f"{printable(scope['method'], 10)} {printable(scope['path'], 60)!r}"
            facts = " ".join(f"{name}={value}" for name, value in notes.items())
            log.info("%s %s %d %s seconds=%.2f", caller.ip, asked, status, facts, time.monotonic() - began)
