"""HTTP on one connection to a controller: uvicorn's, with a limit on every wait for the client."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Callable

import h11
import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from flodl_modules.module_utils.base.findings import refuse

from ..protocol import MAX_MESSAGE
from .callers import Caller
from .request_log import log_request

HEAD_TIMEOUT = 10.0  # for a request's line and headers
KEEP_ALIVE = 30
SEND_TIMEOUT = 60.0  # for a client that has stopped reading


class Connection(H11Protocol):
    """Knows its caller, logs its requests, and drops a client that is too slow to send or to read."""

    def __init__(self, server: uvicorn.Server, caller: Caller) -> None:
        super().__init__(server.config, server.server_state, {"caller": caller})
        self.caller, caller.is_answered = caller, self._is_answered
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self.app = functools.partial(log_request, _refuse_plain_http if caller.is_exposed else self.app)
        if not caller.cluster_tls:
            self.ws_protocol_class = None

    @property
    def is_idle(self) -> bool:
        return self.conn.their_state is h11.IDLE and not self.conn.trailing_data[0]

    def _is_answered(self) -> bool:
        return bool(self.cycle and not self.cycle.more_body and not self.cycle.response_complete)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if certificate := transport.get_extra_info("peercert"):  # only the cluster's own two are accepted
            self.caller.role = certificate["subject"][0][0][1].removeprefix("flodl-deploy ")
        self._expect_request(HEAD_TIMEOUT)

    def data_received(self, data: bytes) -> None:
        if self.cycle and self.is_idle:
            self._expect_request(HEAD_TIMEOUT)
        super().data_received(data)

    def on_response_complete(self) -> None:
        """The rest of a body that was refused unread must come in this time too."""
        self._expect_request(KEEP_ALIVE + 1)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._set_timer("send", SEND_TIMEOUT, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._cancel("send")

    def handle_websocket_upgrade(self, event: h11.Request) -> None:
        self._cancel(*self._timers)
        super().handle_websocket_upgrade(event)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel(*self._timers)
        super().connection_lost(exc)

    def _expect_request(self, seconds: float) -> None:
        self._set_timer("request", seconds, self._drop_unless_asked)

    def _drop_unless_asked(self) -> None:
        if not self.cycle or self.cycle.response_complete:
            self.transport.abort()

    def _set_timer(self, name: str, seconds: float, action: Callable[[], None]) -> None:
        self._cancel(name)
        self._timers[name] = self.loop.call_later(seconds, action)

    def _cancel(self, *names: str) -> None:
        for name in names:
            if timer := self._timers.pop(name, None):
                timer.cancel()


async def _refuse_plain_http(scope: Scope, receive: Receive, send: Send) -> None:
    cause = "Plain HTTP is refused from a public address, as anyone on the way could read it."
    refusal = refuse("plain-http", cause, "Use https:// on the same port: see `fdl-deploy key`.")
    error = {"message": f"{cause} {refusal.findings[0].fix}", "type": "invalid_request_error"}
    body = {"error": {**error, "param": None, "code": "plain_http"}, "refusal": refusal.to_json()}
    scope["state"]["notes"]["outcome"] = "plain-http"
    await JSONResponse(body, 403)(scope, receive, send)


def server_for(app: FastAPI) -> uvicorn.Server:
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)  # it warns of each malformed request
    config = uvicorn.Config(
        app,
        http="h11",
        ws="websockets-sansio",
        ws_max_size=MAX_MESSAGE,
        ws_ping_interval=None,
        ws_per_message_deflate=False,
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE,
    )
    config.load()
    return uvicorn.Server(config)
