"""HTTP for every route: reading a body, the status of a refusal, and streamed responses."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from flodl_modules.module_utils.base.client import MAX_BODY, body_too_large
from flodl_modules.module_utils.base.findings import Refusal, refuse

from ..process import log

BODY_TIMEOUT = 30.0
KEEP_ALIVE = 2.0  # seconds between keep-alives in a stream
SMALL_BODY, LARGE_UPLOADS = 128 << 10, 8  # so many bodies may be past that size at once; others wait unread
RETRY_AFTER = 1
STATUS = {
    "no-credentials": 401,
    "wrong-api-key": 401,
    "model-not-served": 404,
    "unknown-route": 404,
    "wrong-method": 405,
    "body-incomplete": 408,
    "body-too-large": 413,
    "queue-full": 429,
    "not-finite": 500,
    "runtime-crashed": 500,
}
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_uploads = asyncio.Semaphore(LARGE_UPLOADS)

T = TypeVar("T")
Event = dict[str, Any]


def as_refusal(error: BaseException) -> Refusal:
    if isinstance(error, Refusal):
        return error
    cause = f"The controller failed on this request with {type(error).__name__}."
    return refuse("runtime-crashed", cause, "See the traceback in its log, and report it.")


def status_of(refusal: Refusal) -> int:
    """The HTTP status. Unless listed, a permanent refusal is the request's fault, and any other ours."""
    return STATUS.get(refusal.findings[0].code, 400 if refusal.permanent else 503)


def headers_of(refusal: Refusal) -> dict[str, str]:
    if refusal.findings[0].code == "wrong-api-key":
        return {"www-authenticate": "Bearer"}
    return {"retry-after": str(RETRY_AFTER)} if status_of(refusal) in (429, 503) else {}


async def read_body(request: Request) -> bytes:
    async def read() -> bytes:
        body = bytearray()
        async with contextlib.AsyncExitStack() as held:
            async for part in request.stream():
                if len(body) <= SMALL_BODY < len(body) + len(part):
                    await held.enter_async_context(_uploads)
                body += part
                if len(body) > MAX_BODY:
                    raise body_too_large()
        return bytes(body)

    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise body_too_large()
    try:
        return await asyncio.wait_for(read(), BODY_TIMEOUT)
    except (asyncio.TimeoutError, ClientDisconnect):
        cause = f"The request's body did not arrive in {BODY_TIMEOUT:g} s."
        raise refuse("body-incomplete", cause, "Check the network and ask again.") from None


async def cancel_on_leaving(receive: Receive, work: asyncio.Task[Any]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    work.cancel()


async def unless_left(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """The work's result. If the client leaves first, the work ends and ClientDisconnect is raised."""
    task = asyncio.create_task(work)
    watcher = asyncio.create_task(cancel_on_leaving(receive, task))
    try:
        await asyncio.wait([task])
    finally:
        task.cancel()
        watcher.cancel()
    if task.cancelled():
        raise ClientDisconnect
    return task.result()


@dataclass(frozen=True)
class Framing:
    """How events look on the wire."""

    media_type: str
    frame: bytes  # around one event's JSON
    keep_alive: bytes
    ending: bytes  # after the last event, unless that is a failure
    failure: Callable[[Refusal], Event]
    names_events: bool = False  # a line before each frame has the event's `type`


class EventStream(Response):
    """A streamed response. Events are buffered, so a client that reads slowly keeps no one waiting.

    `held` is released as soon as the last is made or the client leaves, and sees how it ended.
    """

    def __init__(
        self, events: AsyncGenerator[Event, None], held: contextlib.ExitStack, framing: Framing
    ) -> None:
        super().__init__()
        self._events = events
        self._held = held
        self._framing = framing
        self._frames: list[bytes] = []  # all that are ready go in one write
        self._ready = asyncio.Event()
        self._ended = False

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
            # In a task of its own, a token's wake-up does not pass down through every middleware.
            await asyncio.create_task(self._write(send))
        finally:
            for task in (maker, *helpers):
                task.cancel()

    async def _write(self, send: Send) -> None:
        more = True
        while more:
            await self._ready.wait()
            self._ready.clear()
            body, more = b"".join(self._frames), not self._ended
            self._frames.clear()
            await send({"type": "http.response.body", "body": body, "more_body": more})

    async def _make(self) -> None:
        async with contextlib.aclosing(self._events) as events:
            async for event in events:
                self._put(event)

    def _put(self, event: Event) -> None:
        name = f"event: {event['type']}\n".encode() if self._framing.names_events else b""
        self._add(name + self._framing.frame % _ENCODER.encode(event).encode())

    def _add(self, frame: bytes) -> None:
        self._frames.append(frame)
        self._ready.set()

    def _finish(self, maker: asyncio.Task[None]) -> None:
        error = ClientDisconnect() if maker.cancelled() else maker.exception()
        if error is None:
            self._add(self._framing.ending)
        elif not maker.cancelled():
            if not isinstance(error, Refusal):
                log.error("A request failed:", exc_info=error)
            self._put(self._framing.failure(as_refusal(error)))
        self._ended = True
        self._ready.set()
        self._held.__exit__(type(error) if error else None, error, None)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE)
            if not self._frames:
                self._add(self._framing.keep_alive)
