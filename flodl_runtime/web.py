"""The one port of a controller, which carries HTTP and its hosts' WebSockets."""

from __future__ import annotations

import socket

import uvicorn
from fastapi import FastAPI

from flodl_modules.module_utils.address import listen

from .protocol import MAX_MESSAGE


def open_port(bind: str, port: int) -> socket.socket:
    listener = listen(bind, port)
    # Connections inherit this. asyncio does not set it on a socket that it is handed.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def serve(app: FastAPI, *listeners: socket.socket) -> None:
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
        timeout_keep_alive=30,
    )
    await uvicorn.Server(config).serve(list(listeners))
