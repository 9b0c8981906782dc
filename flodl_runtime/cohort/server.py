"""The routes of a torch cluster's controller, and its start."""

from __future__ import annotations

import asyncio
import socket

from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.responses import JSONResponse

from flodl_modules.module_utils.address import join_address
from flodl_modules.module_utils.findings import Refusal
from flodl_modules.module_utils.proof import client_key

from ..challenges import Challenges
from ..handshake import Door
from ..process import log
from ..protocol import Message
from ..settings import Settings
from ..web import own_port, serve
from .conductor import Conductor
from .config import CohortConfig
from .members import Member
from .state import describe

TICK = 0.2


def main(settings: Settings) -> None:
    config = CohortConfig.parse(settings)
    asyncio.run(_serve(config, own_port().open(config.bind, config.port)))


async def _serve(config: CohortConfig, listener: socket.socket) -> None:
    conductor, place = Conductor(config), join_address(config.bind, config.port)
    number, phase = conductor.run.number, conductor.phase
    log.info("The controller of %s listens on %s. Run %d is %s.", config.cluster, place, number, phase)
    await asyncio.gather(serve(build_app(conductor), listener), _keep_time(conductor))


async def _keep_time(conductor: Conductor) -> None:
    while True:
        conductor.advance()
        await asyncio.sleep(TICK)


def build_app(conductor: Conductor) -> FastAPI:
    app, config, members = FastAPI(openapi_url=None), conductor.config, conductor.members
    challenges = Challenges(client_key(config.token))
    door = Door(config.cluster, config.port, config.token, "host", config.rules.open_admission)

    @app.get("/")
    @app.get("/state.json")
    async def state() -> Response:
        return JSONResponse(describe(conductor))

    @app.get("/challenge")
    async def challenge() -> Response:
        return JSONResponse({"nonce": challenges.issue()}, headers={"cache-control": "no-store"})

    @app.post("/start")
    @app.post("/start/again")
    @app.post("/reopen")
    async def start(request: Request) -> Response:
        path, status = request.url.path, 401
        try:
            challenges.redeem(request.headers.get("authorization", ""), path, b"")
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
            refused=members.refusals.note,
            hear=hear,
            remove=members.remove,
        )

    return app
