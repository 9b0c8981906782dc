"""The routes under /v1."""

from __future__ import annotations

import time

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ..api_keys import ApiKeyGuard
from ..handler import RequestHandler
from ..text import TextCodec
from ..wire import read_body
from .answers import Reply, check_model
from .requests import ChatRequest, TextRequest, parse

PREFIX = "/v1"


def openai_routes(handler: RequestHandler, guard: ApiKeyGuard, codec: TextCodec, model: str) -> APIRouter:
    router = APIRouter(prefix=PREFIX)
    card = {
        "id": model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "flodl-deploy",
        "max_model_len": codec.context,
    }

    async def admit(request: Request) -> bytes:
        guard.check(request)
        return await read_body(request)

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await handler.serve(request, admit, lambda body: Reply(parse(ChatRequest, body), codec, model))

    @router.post("/completions")
    async def text(request: Request) -> Response:
        return await handler.serve(request, admit, lambda body: Reply(parse(TextRequest, body), codec, model))

    @router.get("/models")
    async def models(request: Request) -> Response:
        guard.check(request)
        return JSONResponse({"object": "list", "data": [card]})

    @router.get("/models/{name:path}")
    async def one_model(request: Request, name: str) -> Response:
        guard.check(request)
        check_model(name, model)
        return JSONResponse(card)

    return router


class OpenToPages:
    """A page of any origin may call /v1, where it needs the key, and may read nothing else."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._shared = CORSMiddleware(
            app,
            allow_origins=["*"],
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["retry-after"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._shared if scope.get("path", "").startswith(f"{PREFIX}/") else self._app
        await app(scope, receive, send)
