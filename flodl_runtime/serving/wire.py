"""HTTP for every route: the API key, the body, a refusal's status, and noticing that a client has left."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from flodl_modules.module_utils.base.client import MAX_BODY, body_too_large
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.proof import api_key_check, client_key, default_api_key

from ..links.callers import caller_of

BODY_TIMEOUT = 30.0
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
T = TypeVar("T")
_uploads = asyncio.Semaphore(LARGE_UPLOADS)


def as_refusal(error: BaseException) -> Refusal:
    if isinstance(error, Refusal):
        return error
    cause = f"The controller failed on this request with {type(error).__name__}."
    return refuse("runtime-crashed", cause, "See the traceback in its log, and report it.")


def status_of(refusal: Refusal) -> int:
    """What will not pass is the request's fault. What may pass is the cluster's."""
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


class ApiKeyGuard:
    """Checks the API key, which every caller of the OpenAI routes must have."""

    def __init__(self, token: str, own_check: Callable[[], str | None]) -> None:
        """`own_check` stands for the user's own key, which replaces the default."""
        self._secret = client_key(token)
        self._own_check = own_check
        self._default_check = api_key_check(self._secret, default_api_key(self._secret))

    def accepts(self, authorization: str) -> bool:
        scheme, _, key = authorization.partition(" ")
        offered, wanted = api_key_check(self._secret, key.strip()), self._own_check() or self._default_check
        return scheme.lower() == "bearer" and hmac.compare_digest(offered, wanted)

    def check(self, request: Request) -> None:
        authorization = request.headers.get("authorization", "")
        if not self.accepts(authorization):
            has_one = authorization.partition(" ")[2].strip()
            cause = "The API key is wrong." if has_one else "The request has no API key."
            fix = "Send the one that `fdl-deploy key` prints, as `Authorization: Bearer KEY`."
            raise refuse("wrong-api-key", cause, fix, permanent=True)
        caller_of(request).has_key = True
