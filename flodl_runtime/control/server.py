"""What every controller serves, and how it starts. See schemas/state.schema.json for /state.json."""

from __future__ import annotations

import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import unquote

from fastapi import APIRouter, Request, Response, WebSocket
from fastapi.responses import JSONResponse

from flodl_modules.module_utils.base.address import join_address
from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.module_utils.base.layout import Layout
from flodl_modules.module_utils.base.port import Port
from flodl_modules.module_utils.versions.good import pending

from ..links.callers import COMMAND, require
from ..process import log
from .admission import Admission
from .config import CommonConfig
from .membership import Refusals

State = dict[str, Any]


def open_port(config: CommonConfig) -> tuple[Port, socket.socket]:
    """Listen on the socket that the agent passed down, which outlives this process, or else on a new one."""
    port = Port.inherited() or Port.new()
    return port, port.open(config.bind, config.port)


def log_start(config: CommonConfig, ending: str) -> None:
    place = join_address(config.bind, config.port)
    log.info("The controller of %s listens on %s%s", config.cluster, place, ending)


def control_routes(
    admission: Admission[Any],
    state: Callable[[Request], State],
    commands: Mapping[str, Callable[[], None]],
    state_paths: tuple[str, ...] = ("/state.json",),
) -> APIRouter:
    """/join, the state, and a POST for each command of `fdl-deploy`, which answers with the new state."""
    router = APIRouter()

    @router.websocket("/join")
    async def join(connection: WebSocket) -> None:
        await admission.serve(connection)

    async def show(request: Request) -> Response:
        return JSONResponse(state(request))

    def route_for(command: Callable[[], None]) -> Callable[[Request], Awaitable[Response]]:
        async def handle(request: Request) -> Response:
            require(request, COMMAND)
            command()
            return await show(request)

        return handle

    for path in state_paths:
        router.get(path)(show)
    for path, command in commands.items():
        router.post(path)(route_for(command))
    return router


def refusal_body(refusal: Refusal) -> dict[str, Any]:
    """A refusal as `fdl-deploy` reads it from a reply."""
    return {"refusal": refusal.to_json()}


def common_state(
    config: CommonConfig, workload: str, epoch: int, error: Finding | None, refusals: Refusals
) -> State:
    """Our own fields of /state.json that every workload has."""
    return {
        "format": 1,
        "cluster": config.cluster,
        "workload": workload,
        "release": config.release,
        "epoch": epoch,
        "error": error.to_json() if error else None,
        "refusals": list(refusals),
    }


def pending_here(config: CommonConfig) -> list[dict[str, str]]:
    """What a deploy has begun on the controller's own host."""
    layout = Layout(config.state_dir.parent)
    return [{"host": unquote(layout.root.name), "what": what} for what in pending(layout)]
