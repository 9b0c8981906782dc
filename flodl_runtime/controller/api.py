"""The controller's routes."""

from __future__ import annotations

from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.responses import JSONResponse
from prometheus_client import disable_created_metrics
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from flodl_modules.module_utils.findings import Refusal, refuse

from ..callers import COMMAND, require
from ..pending import pending_here
from ..protocol import printable
from . import native
from .cluster import Cluster
from .control import add_control_routes
from .dashboard import dashboard_routes
from .desk import Desk
from .gate import Gate
from .holding import Holding
from .join import serve_node
from .metrics import Metrics
from .openai import errors
from .openai.routes import OpenToPages, openai_routes
from .porter import Porter
from .scheduler import Scheduler
from .state import describe
from .text import Codec
from .weights import add_weights_route
from .wire import as_refusal, headers_of, read_body, status_of


def build_app(
    cluster: Cluster, scheduler: Scheduler, holding: Holding, porter: Porter, gate: Gate, codec: Codec
) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    disable_created_metrics()
    metrics = Metrics(lambda: describe(cluster, scheduler))
    desk = Desk(scheduler, holding, metrics)
    for kind in (Refusal, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refused)
    app.add_middleware(OpenToPages)
    app.include_router(openai_routes(desk, gate, codec, cluster.config.model_name))
    app.include_router(dashboard_routes())

    @app.get("/state.json")
    async def state() -> Response:
        found = describe(cluster, scheduler)
        found["requests"]["owed"] = porter.owed
        return JSONResponse({**found, "holding": holding.describe(), "pending": pending_here(cluster.config)})

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if not cluster.serving:
            raise cluster.outage()
        if holding.holds:
            raise holding.refusal()
        return JSONResponse({"status": "ok"}, headers={"cache-control": "no-store"})

    @app.get("/metrics")
    async def figures(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), media_type=media_type)

    async def proven(request: Request) -> bytes:
        require(request, COMMAND)
        return await read_body(request)

    @app.post("/generate")
    async def generate(request: Request) -> Response:
        return await desk.serve(request, proven, lambda body: native.Generation(body, codec))

    @app.websocket("/join")
    async def join(socket: WebSocket) -> None:
        await serve_node(cluster, socket)

    add_control_routes(app, cluster, holding, state)
    add_weights_route(app, cluster.config)
    return app


async def _refused(request: Request, error: Exception) -> Response:
    """One request's crash is logged by the server and ends that request alone."""
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)
    path, unrouted = request.scope["path"], error if isinstance(error, HTTPException) else None
    refusal = _no_route(request.method, path, unrouted) if unrouted else as_refusal(error)
    # A client whose base URL lacks /v1 should be able to read why, so a path that is not ours counts too.
    shape = errors.failure if unrouted or path.startswith("/v1/") else native.failure
    headers = {**headers_of(refusal), **((unrouted and unrouted.headers) or {})}
    return JSONResponse(shape(refusal), status_of(refusal), headers)


def _no_route(method: str, path: str, error: HTTPException) -> Refusal:
    if error.status_code == 405:
        cause = f"{printable(path)} does not take {printable(method)}."
        return refuse("wrong-method", cause, f"Use {(error.headers or {}).get('Allow')}.", permanent=True)
    fix = "This server has /v1/chat/completions, /v1/completions and /v1/models."
    return refuse("unknown-route", f"There is no {printable(path)} here.", fix, permanent=True)
