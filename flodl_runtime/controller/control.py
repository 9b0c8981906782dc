"""The routes by which a deploy and its operator steer the controller. Each answers with the state."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response

from ..callers import COMMAND, require
from .cluster import Cluster
from .holding import Holding


def add_control_routes(
    app: FastAPI,
    cluster: Cluster,
    holding: Holding,
    state: Callable[[], Awaitable[Response]],
) -> None:
    def hold() -> None:
        cluster.seating.hold(cluster.config.stall_timeout)

    def release() -> None:
        cluster.seating.release()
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
