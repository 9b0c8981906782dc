"""The controller of a cluster's pipelines: its start and its routes."""

from __future__ import annotations

import asyncio
import dataclasses
import gc
import socket
from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import disable_created_metrics
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.port import Port

from ..control import clock
from ..control.admission import Admission
from ..control.server import State, control_routes, log_start, open_port, pending_here, refusal_body
from ..links.callers import COMMAND, require
from ..links.request_log import notes_of
from ..named_keys import COMMAND_LINE, NamedKeys
from ..protocol import printable
from ..settings import Settings
from . import native
from .api_keys import ApiKeyGuard, KeySharing, key_routes
from .cluster.config import PipelineConfig, pipeline_settings
from .dashboard import dashboard_routes
from .handler import RequestHandler
from .handoff.connections import Handoff
from .handoff.hold import RequestHold
from .handoff.peer import Peer
from .handoff.pending import PendingConnections
from .metrics import Metrics
from .openai import requests
from .openai.routes import ANSWERS, PATHS, ApiCors, openai_routes
from .pipelines import Loaded, Pipelines, load
from .router import Router
from .scheduling.scheduler import MAX_WAITING
from .state import describe
from .weights import weights_routes
from .wire import as_refusal, headers_of, status_of


def main(settings: Settings) -> None:
    config = PipelineConfig.parse(pipeline_settings(settings)[0])
    port, listening = open_port(config)  # clients queue while the tokenizers load
    clock.run(_serve(load(settings), port, listening))


async def _serve(loaded: list[Loaded], port: Port, listening: socket.socket) -> None:
    pipelines = Pipelines(loaded)
    loaded.clear()  # or a tokenizer would outlast its model
    config = pipelines.config
    missing = [addr for one in pipelines.all for addr in one.cluster.missing()]
    log_start(config, f" and waits for {', '.join(missing) or 'nodes'}.")
    keys = NamedKeys(config.state_dir / "keys.json")
    sharing = KeySharing(keys, pipelines)
    holding = RequestHold(pipelines, PendingConnections(*port.pending), Peer(pipelines, sharing))
    guard = ApiKeyGuard(config.token, lambda: pipelines.config.api_key_check, keys)
    handoff = Handoff(holding, guard, config.max_requests + MAX_WAITING)
    app = build_app(pipelines, holding, handoff, guard, sharing)
    gc.collect()
    gc.freeze()  # or each full collection walks transformers' objects, and holds up a step
    await asyncio.gather(
        handoff.serve(config, app, listening), holding.hold_until_verified(), pipelines.run()
    )


def build_app(
    pipelines: Pipelines, holding: RequestHold, handoff: Handoff, guard: ApiKeyGuard, sharing: KeySharing
) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    disable_created_metrics()
    metrics, router = Metrics(lambda: describe(pipelines)), Router(pipelines)
    handler = RequestHandler(router, holding, metrics)
    for kind in (Refusal, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refused)
    app.add_middleware(ApiCors)
    app.include_router(openai_routes(handler, guard, router))
    app.include_router(key_routes(guard, sharing.publish))
    app.include_router(dashboard_routes())
    app.include_router(weights_routes(pipelines))

    def state(request: Request) -> State:
        found = describe(pipelines)
        found["requests"]["owed"] = handoff.owed
        found["controllers"] = holding.peer.describe()
        return {**found, "holding": holding.describe(), "pending": pending_here(pipelines.config)}

    def hold() -> None:
        if pipelines.members or not pipelines.config.controllers:  # or it would draw the other's stages here
            pipelines.hold()

    def release() -> None:
        pipelines.release()
        holding.resume()

    commands: dict[str, Callable[[], None]] = {
        "/drain": holding.drain,
        "/hold": hold,
        "/release": release,
        "/start": lambda: pipelines.all[0].cluster.quorum.start(),
        "/failback": pipelines.fail_back,
    }
    admission = Admission(
        pipelines.config, pipelines.refusals, "addr", sharing.admit, sharing.hear, pipelines.remove
    )
    app.include_router(control_routes(admission, state, commands))

    @app.get("/standing")
    async def standing() -> Response:
        """Always this controller's own, where /state.json is the active one's."""
        own = dataclasses.asdict(holding.peer.own(holds=holding.holds_itself))
        plan = {"release": pipelines.config.release, "refused_plan": pipelines.refused_plan}
        return JSONResponse({"standing": own, "hears_other": not holding.peer.is_silent, **plan})

    @app.post("/drain/{addr}")
    async def drain_one(request: Request, addr: str) -> Response:
        require(request, COMMAND)
        pipelines.drain(addr)
        return JSONResponse(state(request))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health(model: str | None = None) -> Response:
        for copies in map(router.copies, router.models() if model is None else [router.find(model)]):
            if not any(one.cluster.serving for one in copies):
                raise copies[0].cluster.outage()
        if holding.holds:
            raise holding.refusal()
        return JSONResponse({"status": "ok"}, headers={"cache-control": "no-store"})

    @app.get("/metrics")
    async def figures(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), media_type=media_type)

    @app.post("/generate")
    async def generate(request: Request) -> Response:
        return await handler.serve(request, _require_command_line, native.parse)

    return app


def _require_command_line(request: Request) -> str:
    require(request, COMMAND)
    notes_of(request)["key"] = COMMAND_LINE
    return COMMAND_LINE


async def _refused(request: Request, error: Exception) -> Response:
    """The response for any error. A crash is logged by the server, and ends that request alone."""
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)
    path, unrouted = request.scope["path"], error if isinstance(error, HTTPException) else None
    refusal = _no_route(request.method, path, unrouted) if unrouted else as_refusal(error)
    notes_of(request)["outcome"] = refusal.findings[0].code
    # A client whose base URL lacks /v1 should be able to read why, so a path that is not ours counts too.
    shape = requests.failure if unrouted or path.startswith(PATHS) else refusal_body
    headers = {**headers_of(refusal), **((unrouted and unrouted.headers) or {})}
    return JSONResponse(shape(refusal), status_of(refusal), headers)


def _no_route(method: str, path: str, error: HTTPException) -> Refusal:
    if error.status_code == 405:
        cause = f"{printable(path)} does not take {printable(method)}."
        return refuse("wrong-method", cause, f"Use {(error.headers or {}).get('Allow')}.", permanent=True)
    fix = f"This server has {', '.join(ANSWERS)} and /v1/models."
    return refuse("unknown-route", f"There is no {printable(path)} here.", fix, permanent=True)
