"""The routes of a torch cluster's controller, and its start."""

from __future__ import annotations

import asyncio
import socket

from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.responses import JSONResponse

from flodl_modules.module_utils.address import join_address
from flodl_modules.module_utils.findings import Refusal

from .. import clock
from ..callers import COMMAND, caller_of, require
from ..handshake import Door
from ..listener import Listener, own_port
from ..process import log
from ..protocol import Message
from ..settings import Settings
from .conductor import Conductor
from .config import CohortConfig
from .members import Member
from .state import describe

TICK = 0.2


def main(settings: Settings) -> None:
    config = CohortConfig.parse(settings)
    clock.run(_serve(config, own_port().open(config.bind, config.port)))


async def _serve(config: CohortConfig, listener: socket.socket) -> None:
    conductor, place = Conductor(config, clock.now), join_address(config.bind, config.port)
    number, phase = conductor.run.number, conductor.phase
    log.info("The controller of %s listens on %s. Run %d is %s.", config.cluster, place, number, phase)
    await asyncio.gather(Listener(config, build_app(conductor)).serve(listener), _keep_time(conductor))


async def _keep_time(conductor: Conductor) -> None:
    while True:
        conductor.advance()
        await asyncio.sleep(TICK)


def build_app(conductor: Conductor) -> FastAPI:
    app, config, members = FastAPI(openapi_url=None), conductor.config, conductor.members
    door = Door(config.cluster, config.port, "host", config.rules.open_admission)

    @app.get("/")
    @app.get("/state.json")
    async def state(request: Request) -> Response:
        """A script may print anything, so its output is only for those who hold the cluster's credentials."""
        hidden = {} if caller_of(request).role else {"traceback": None}
        return JSONResponse(describe(conductor) | hidden)

    @app.post("/start")
    @app.post("/start/again")
    @app.post("/reopen")
    async def start(request: Request) -> Response:
        path, status = request.url.path, 401
        try:
            require(request, COMMAND)
            status = 409
            conductor.start(again=path == "/start/again", reopen=path == "/reopen")
        except Refusal as refusal:
            return JSONResponse({"refusal": refusal.to_json(), "error": refusal.findings[0].cause}, status)
        return JSONResponse(describe(conductor))

    def hear(member: Member, message: Message) -> None:
        members.hear(member, message)
        if message["type"] == "report":  # it may leave at once, to take up a new release
            conductor.advance()

    @app.websocket("/join")
    async def join(socket: WebSocket) -> None:
        await door.serve(
            socket,
            admit=lambda node, origin: members.admit(node, origin, conductor.held),
            refusals=members.refusals,
            hear=hear,
            remove=members.remove,
        )

    return app
