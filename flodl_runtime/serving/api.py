"""The controller's routes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.responses import JSONResponse
from prometheus_client import disable_created_metrics
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from flodl_modules.module_utils.base.findings import Refusal, refuse

from ..control.handshake import Door
from ..control.pending import pending_here
from ..links.callers import COMMAND, require
from ..protocol import printable
from . import native
from .admission import check_hello
from .cluster import Cluster
from .dashboard import dashboard_routes
from .gate import Gate
from .handler import RequestHandler
from .handoff import Handoff
from .holding import Holding
from .metrics import Metrics
from .openai import errors
from .openai.routes import OpenToPages, openai_routes
from .replan import take_up_plan
from .scheduler import Scheduler
from .state import describe
from .text import Codec
from .weights import add_weights_route
from .wire import as_refusal, headers_of, read_body, status_of


async def serve_node(cluster: Cluster, socket: WebSocket) -> None:
    take_up_plan(cluster)  # a node of a new release may dial before the next look
    config = cluster.config
    await Door(config.cluster, config.port, "addr").serve(
        socket,
        admit=lambda node, origin: cluster.admit(check_hello(cluster.config, node)),
        refusals=cluster.history.refusals,
        hear=cluster.hear,
        remove=cluster.membership.remove,
    )


def add_control_routes(
    app: FastAPI,
    cluster: Cluster,
    holding: Holding,
    state: Callable[[], Awaitable[Response]],
) -> None:
    def hold() -> None:
        cluster.placement.hold(cluster.config.stall_timeout)

    def release() -> None:
        cluster.placement.release()
        holding.resume()

    def route(action: Callable[[], None]) -> Callable[[Request], Awaitable[Response]]:
        async def handle(request: Request) -> Response:
            require(request, COMMAND)
            action()
            return await state()

        return handle

    actions = {
        "/drain": holding.drain,
        "/hold": hold,
        "/release": release,
        "/start": cluster.quorum.start,
        "/failback": cluster.fail_back,
    }
    for path, action in actions.items():
        app.post(path)(route(action))


def build_app(
    cluster: Cluster, scheduler: Scheduler, holding: Holding, handoff: Handoff, gate: Gate, codec: Codec
) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    disable_created_metrics()
    metrics = Metrics(lambda: describe(cluster, scheduler))
    handler = RequestHandler(scheduler, holding, metrics)
    for kind in (Refusal, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refused)
    app.add_middleware(OpenToPages)
    app.include_router(openai_routes(handler, gate, codec, cluster.config.model_name))
    app.include_router(dashboard_routes())

    @app.get("/state.json")
    async def state() -> Response:
        found = describe(cluster, scheduler)
        found["requests"]["owed"] = handoff.owed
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
        return await handler.serve(request, proven, lambda body: native.Generation(body, codec))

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
