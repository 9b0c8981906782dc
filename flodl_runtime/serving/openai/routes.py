"""The routes under /v1."""

from __future__ import annotations

import functools
import time

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from flodl_modules.module_utils.base.findings import Refusal

from ..api_keys import ApiKeyGuard
from ..handler import RequestHandler
from ..router import FindModel, Router, ServedModel
from ..wire import read_body
from .answers import Reply
from .requests import ChatRequest, TextRequest, WrongParameter, parse

PREFIX = "/v1"


def _named(find: FindModel, name: str | None) -> ServedModel:
    try:
        return find(name)
    except Refusal as refusal:
        raise WrongParameter("model", refusal.findings[0]) from None


def _reply(kind: type[ChatRequest | TextRequest], body: bytes, find: FindModel) -> Reply:
    params = parse(kind, body)
    model = _named(find, params.model)
    return Reply(params, model.codec, model.name)


def openai_routes(handler: RequestHandler, guard: ApiKeyGuard, served: Router) -> APIRouter:
    router, created = APIRouter(prefix=PREFIX), int(time.time())

    def card(model: ServedModel) -> dict[str, object]:
        return {
            "id": model.name,
            "object": "model",
            "created": created,
            "owned_by": "flodl-deploy",
            "max_model_len": model.codec.context,
        }

    async def admit(request: Request) -> bytes:
        guard.check(request)
        return await read_body(request)

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await handler.serve(request, admit, functools.partial(_reply, ChatRequest))

    @router.post("/completions")
    async def text(request: Request) -> Response:
        return await handler.serve(request, admit, functools.partial(_reply, TextRequest))

    @router.get("/models")
    async def models(request: Request) -> Response:
        guard.check(request)
        return JSONResponse({"object": "list", "data": list(map(card, served.models()))})

    @router.get("/models/{name:path}")
    async def one_model(request: Request, name: str) -> Response:
        guard.check(request)
        return JSONResponse(card(_named(served.find, name)))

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
