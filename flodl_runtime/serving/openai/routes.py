"""The routes under /v1, and those of the tokenizer."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from flodl_modules.module_utils.base.findings import Refusal

from ..api_keys import ApiKeyGuard
from ..handler import Answer, RequestHandler
from ..router import FindModel, Router, ServedModel
from .answers import Reply
from .embeddings import EmbeddingsReply, EmbeddingsRequest
from .requests import ChatRequest, TextRequest, WrongParameter, parse
from .responses import ResponseReply
from .responses_request import ResponsesRequest
from .tokenize import DetokenizeRequest, TokenizeRequest, TokensReply

PATHS = ("/v1/", "/tokenize", "/detokenize")  # how those of this API begin
# For each route that takes a body: what that must be, and what answers it.
ANSWERS: dict[str, tuple[type[Any], Callable[..., Answer]]] = {
    "/v1/chat/completions": (ChatRequest, Reply),
    "/v1/completions": (TextRequest, Reply),
    "/v1/responses": (ResponsesRequest, ResponseReply),
    "/v1/embeddings": (EmbeddingsRequest, EmbeddingsReply),
    "/tokenize": (TokenizeRequest, TokensReply),
    "/detokenize": (DetokenizeRequest, TokensReply),
}


def _named(find: FindModel, name: str | None, embeds: bool | None = None) -> ServedModel:
    try:
        return find(name, None, embeds)
    except Refusal as refusal:
        raise WrongParameter("model", refusal.findings[0]) from None


def _answer(
    kind: type[Any], reply: Callable[..., Answer], body: bytes, find: FindModel
) -> tuple[Answer, ServedModel]:
    params = parse(kind, body)
    model = _named(find, params.model, None if reply is TokensReply else reply is EmbeddingsReply)
    return reply(params, model.codec, model.name), model


def openai_routes(handler: RequestHandler, guard: ApiKeyGuard, served: Router) -> APIRouter:
    router, created = APIRouter(), int(time.time())

    def card(model: ServedModel) -> dict[str, object]:
        return {
            "id": model.name,
            "object": "model",
            "created": created,
            "owned_by": "flodl-deploy",
            "max_model_len": model.codec.context,
        }

    async def post(request: Request) -> Response:
        return await handler.serve(
            request, guard.check, functools.partial(_answer, *ANSWERS[request.scope["path"]])
        )

    for path in ANSWERS:
        router.add_api_route(path, post, methods=["POST"])

    @router.get("/v1/models")
    async def models(request: Request) -> Response:
        guard.check(request)
        return JSONResponse({"object": "list", "data": list(map(card, served.models()))})

    @router.get("/v1/models/{name:path}")
    async def one_model(request: Request, name: str) -> Response:
        guard.check(request)
        return JSONResponse(card(_named(served.find, name)))

    return router


class ApiCors:
    """CORS for these routes alone: a page of any origin may call them with a key, and read no other."""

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
        app = self._shared if scope.get("path", "").startswith(PATHS) else self._app
        await app(scope, receive, send)
