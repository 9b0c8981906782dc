"""The one port of a controller, which carries HTTP and its hosts' WebSockets."""

from __future__ import annotations

import asyncio
import socket

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from flodl_modules.module_utils.address import listen

from .protocol import HELLO_TIMEOUT, MAX_MESSAGE


class _Impatient(H11Protocol):
    """uvicorn waits for ever for a connection's first request, and enough such would use up our files."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.loop.call_later(2 * HELLO_TIMEOUT, self._drop_if_mute)

    def _drop_if_mute(self) -> None:
        if self.scope is None:
            self.transport.close()


def open_port(bind: str, port: int) -> socket.socket:
    listener = listen(bind, port)
    # Connections inherit this. asyncio does not set it on a socket that it is handed.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def serve(app: FastAPI, *listeners: socket.socket) -> None:
    config = uvicorn.Config(
        app,
        http=_Impatient,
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
    await uvicorn.Server(config).serve(list(listeners))
