"""The one port of a controller, which carries HTTP and its hosts' WebSockets."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from typing import Any, cast

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from flodl_modules.module_utils.agent.port import Port

from .protocol import HELLO_TIMEOUT, MAX_MESSAGE


class Impatient(H11Protocol):
    """uvicorn waits for ever for a connection's first request, and enough such would use up our files."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.loop.call_later(2 * HELLO_TIMEOUT, self._drop_if_mute)

    def _drop_if_mute(self) -> None:
        if self.scope is None:
            self.transport.close()


def own_port() -> Port:
    """The agent's, which outlives this process, where there is an agent."""
    return Port.inherited() or Port.new()


def server_for(app: FastAPI, protocol: Callable[..., Impatient] = Impatient) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=cast(Any, protocol),
        ws="websockets-sansio",
        ws_max_size=MAX_MESSAGE,
        ws_ping_interval=None,
        ws_per_message_deflate=False,
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=30,
    )
    config.load()
    return uvicorn.Server(config)


async def serve(app: FastAPI, *listeners: socket.socket) -> None:
    await server_for(app).serve(list(listeners))
