"""The controller's routes."""

from __future__ import annotations

import asyncio
import contextlib

from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from flodl_modules.module_utils.client import MAX_BODY, body_too_large
from flodl_modules.module_utils.findings import Refusal, refuse
from flodl_modules.module_utils.proof import client_key

from ..challenges import Challenges
from .cluster import Cluster
from .completion import Completion
from .join import serve_node
from .scheduler import Scheduler
from .state import describe
from .streaming import EventStream
from .text import Codec

BODY_TIMEOUT = 30.0
_STATUS = {
    "wrong-token": 401,
    "bad-challenge": 401,
    "body-incomplete": 408,
    "body-too-large": 413,
    "queue-full": 429,
    "runtime-crashed": 500,
    "not-serving": 503,
    "draining": 503,
}


def build_app(cluster: Cluster, codec: Codec) -> FastAPI:
    app = FastAPI(openapi_url=None)
    scheduler = Scheduler(cluster)
    challenges = Challenges(client_key(cluster.config.token))
    app.add_exception_handler(Refusal, _refused)
    app.add_exception_handler(Exception, _refused)

    @app.get("/state.json")
    async def state() -> Response:
        return JSONResponse(describe(cluster, scheduler))

    @app.get("/challenge")
    async def challenge() -> Response:
        return JSONResponse({"nonce": challenges.issue()}, headers={"cache-control": "no-store"})

    @app.post("/generate")
    async def generate(request: Request) -> Response:
        body = await _read_body(request)
        challenges.redeem(request.headers.get("authorization", ""), "/generate", body)
        with contextlib.ExitStack() as held:
            held.enter_context(scheduler.place())
            completion = await asyncio.to_thread(Completion, body, codec, cluster.config.context)
            cluster.live_epoch()
            return EventStream(completion.events(scheduler), held.pop_all())

    @app.post("/drain")
    async def drain(request: Request) -> Response:
        challenges.redeem(request.headers.get("authorization", ""), "/drain", await _read_body(request))
        scheduler.drain()
        return JSONResponse(describe(cluster, scheduler))

    @app.websocket("/join")
    async def join(socket: WebSocket) -> None:
        await serve_node(cluster, socket)

    return app


async def _refused(request: Request, error: Exception) -> Response:
    """One request's crash is logged by the server and ends that request alone."""
    if not isinstance(error, Refusal):
        cause = f"The controller failed on this request with {type(error).__name__}."
        error = refuse("runtime-crashed", cause, "See the traceback in its log, and report it.")
    return JSONResponse({"refusal": error.to_json()}, _STATUS.get(error.findings[0].code, 400))


async def _read_body(request: Request) -> bytes:
    async def read() -> bytes:
        body = bytearray()
        async for part in request.stream():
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
