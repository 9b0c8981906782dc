"""A torch cluster's controller: its routes, its /state.json and its start."""

from __future__ import annotations

import asyncio
import socket
from typing import Any

from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.responses import JSONResponse

from flodl_modules.module_utils.base.address import join_address
from flodl_modules.module_utils.base.findings import Refusal

from ..control import clock
from ..control.handshake import Door
from ..control.listener import Listener, own_port
from ..control.pending import pending_here
from ..links.callers import COMMAND, caller_of, require
from ..process import log
from ..protocol import Message
from ..settings import Settings
from .config import CohortConfig
from .coordinator import Coordinator
from .members import Member

TICK = 0.2
UNHEARD = "its upgrade; it trains on with an agent that cannot dial this controller, until its ranks end"


def describe(coordinator: Coordinator) -> dict[str, Any]:
    config, run, phase = coordinator.config, coordinator.run, coordinator.phase
    is_open = phase in ("waiting", "staging")
    members, offered = [], 0
    lost = {seat.host for seat in run.seats if seat.fate == "lost"}
    for member in coordinator.members:
        hello, seated = member.hello, run.phase != "open"
        ranks = run.ranks_of(hello.host) if seated else list(range(offered, offered + hello.ranks))
        offered += hello.ranks
        training = member.report is not None and member.report.stage == "running"
        members.append(
            {
                "host": hello.host,
                "ranks": [] if seated and hello.host in lost else ranks,
                "local_devices": hello.devices,
                "gpus": hello.gpus,
                "libtorch": hello.build,
                "joined_at_secs": int(member.joined_at - coordinator.started_at),
                "addr": member.ip,
                "release": hello.release,
                "signature": hello.signature,
                "state": "training" if training else "done" if ranks and phase == "done" else "waiting",
            }
        )
    present = {member.host: member.hello.ranks for member in coordinator.members}
    error = coordinator.expired or run.error
    unheard = [host for host in coordinator.held() if run.terms.upgraded and host not in present]
    theirs = [{"host": host, "what": UNHEARD} for host in unheard]
    theirs += [{"host": one.host, "what": what} for one in coordinator.members for what in one.pending]
    return {
        "phase": phase,
        **coordinator.window.describe(present, is_open=is_open),
        "members": members,
        "format": 1,
        "cluster": config.cluster,
        "workload": "torch",
        "release": config.release,
        "epoch": run.epoch,
        "run": run.number,
        "age_secs": round(coordinator.clock() - coordinator.started_at, 3),
        "cohort": [
            {"host": seat.host, "ranks": run.ranks_of(seat.host), "fate": seat.fate} for seat in run.seats
        ],
        "absent": [host for host in config.rules.roster if host not in present],
        "unheard": unheard,
        "failures": run.failures,
        "max_tries": config.max_tries,
        "error": error.to_json() if error else None,
        "traceback": run.traceback or None,
        "pending": theirs + [one for one in pending_here(config) if one not in theirs],
        "refusals": list(coordinator.members.refusals),
    }


def main(settings: Settings) -> None:
    config = CohortConfig.parse(settings)
    clock.run(_serve(config, own_port().open(config.bind, config.port)))


async def _serve(config: CohortConfig, listener: socket.socket) -> None:
    coordinator, place = Coordinator(config, clock.now), join_address(config.bind, config.port)
    number, phase = coordinator.run.number, coordinator.phase
    log.info("The controller of %s listens on %s. Run %d is %s.", config.cluster, place, number, phase)
    await asyncio.gather(Listener(config, build_app(coordinator)).serve(listener), _keep_time(coordinator))


async def _keep_time(coordinator: Coordinator) -> None:
    while True:
        coordinator.advance()
        await asyncio.sleep(TICK)


def build_app(coordinator: Coordinator) -> FastAPI:
    app, config, members = FastAPI(openapi_url=None), coordinator.config, coordinator.members
    door = Door(config.cluster, config.port, "host", config.rules.open_admission)

    @app.get("/")
    @app.get("/state.json")
    async def state(request: Request) -> Response:
        """A script may print anything, so its output is only for those who hold the cluster's credentials."""
        hidden = {} if caller_of(request).role else {"traceback": None}
        return JSONResponse(describe(coordinator) | hidden)

    @app.post("/start")
    @app.post("/start/again")
    @app.post("/reopen")
    async def start(request: Request) -> Response:
        path, status = request.url.path, 401
        try:
            require(request, COMMAND)
            status = 409
            coordinator.start(again=path == "/start/again", reopen=path == "/reopen")
        except Refusal as refusal:
            return JSONResponse({"refusal": refusal.to_json(), "error": refusal.findings[0].cause}, status)
        return JSONResponse(describe(coordinator))

    def hear(member: Member, message: Message) -> None:
        members.hear(member, message)
        if message["type"] == "report":  # it may leave at once, to take up a new release
            coordinator.advance()

    @app.websocket("/join")
    async def join(socket: WebSocket) -> None:
        await door.serve(
            socket,
            admit=lambda node, origin: members.admit(node, origin, coordinator.held),
            refusals=members.refusals,
            hear=hear,
            remove=members.remove,
        )

    return app
