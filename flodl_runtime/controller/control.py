"""The routes by which a deploy and its operator steer the controller. Each answers with the state."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from ..challenges import Challenges
from .cluster import Cluster
from .scheduler import Scheduler
from .state import describe


def add_control_routes(app: FastAPI, cluster: Cluster, scheduler: Scheduler, challenges: Challenges) -> None:
    def hold() -> None:
        cluster.seating.hold(cluster.config.stall_timeout)

    def route(path: str, action: Callable[[], None]) -> Callable[[Request], Awaitable[Response]]:
        async def handle(request: Request) -> Response:
            challenges.redeem(request.headers.get("authorization", ""), path, b"")
            action()
            return JSONResponse(describe(cluster, scheduler))

        return handle

    actions = {
        "/drain": scheduler.drain,
        "/hold": hold,
        "/release": cluster.seating.release,
        "/start": cluster.quorum.start,
        "/failback": cluster.fail_back,
    }
    for path, action in actions.items():
        app.post(path)(route(path, action))
