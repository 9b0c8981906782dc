"""A controller's one port. It carries the cluster's own TLS, HTTPS and plain HTTP, and bounds them all."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import resource
import socket
import ssl
from collections.abc import Callable
from typing import Any

import uvicorn
from fastapi import FastAPI

from flodl_modules.module_utils.base.tls import SERVER_NAME

from ..links.callers import HOST, Caller
from ..links.credentials import derive, host_credentials
from ..links.web import HEAD_TIMEOUT, Connection, server_for
from .config import CommonConfig
from .https import HttpsProxy, shrink_tls_buffers

MAX_CLIENTS = 1024
_FORGET_EVERY = 32  # connections
_WANTED_FILES, _OWN_FILES = 8192, 64
_TLS_HANDSHAKE, _HELLO_START = 0x16, 1024  # our own ClientHello names the server well within this many bytes

Connect = Callable[[uvicorn.Server, Caller], Connection]


class Listener:
    """Accepts connections, tells their protocol from their first bytes, and hands them to the web server."""

    def __init__(self, config: CommonConfig, app: FastAPI, connect: Connect = Connection) -> None:
        self.server, self._connect = server_for(app), connect
        self.unread: set[socket.socket] = set()  # accepted, and nothing has been taken from them yet
        self._capacity = _client_capacity()
        self._clients: dict[socket.socket, Caller] = {}  # oldest first; hosts are not counted
        self._tasks: set[asyncio.Task[None]] = set()
        self._accepting: asyncio.Task[None] | None = None
        self._https = HttpsProxy(config)
        hosts, commands = host_credentials(config.token), derive("command_identity", config.token).certificate
        self._context = hosts.server_context()
        self._context.load_verify_locations(cadata=commands)
        self._context.verify_mode = ssl.CERT_OPTIONAL  # a host with no token may be admitted, or told why not
        shrink_tls_buffers()

    async def serve(self, listening: socket.socket) -> None:
        self._accepting = asyncio.create_task(self._accept(listening))
        await self.server.serve(sockets=[])

    def stop_accepting(self) -> None:
        if self._accepting:
            self._accepting.cancel()

    def take(self, stream: socket.socket) -> None:
        """Take a connection from which nothing has been read, or that is between two requests."""
        task = asyncio.create_task(self._dispatch(stream))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def adopt(self, stream: socket.socket, connect: Connect) -> None:
        """Take a connection that speaks plain HTTP, be it through the HTTPS proxy."""
        with contextlib.suppress(OSError):  # its client has left
            await self._speak_http(stream, self._register(stream), connect)

    async def _accept(self, listening: socket.socket) -> None:
        listening.setblocking(False)
        while True:
            try:
                stream, _ = await asyncio.get_running_loop().sock_accept(listening)
            except OSError:  # out of descriptors, or a client that has gone already
                await asyncio.sleep(0.05)
            else:
                self.take(stream)
                await asyncio.sleep(0)

    async def _dispatch(self, stream: socket.socket) -> None:
        self.unread.add(stream)
        try:
            caller = self._register(stream)
            start = await asyncio.wait_for(_first_bytes(stream), HEAD_TIMEOUT)
            self.unread.remove(stream)
            if start[0] != _TLS_HANDSHAKE or caller.https:
                await self._speak_http(stream, caller, self._connect)
            elif SERVER_NAME.encode() in start:
                caller.cluster_tls = True
                await self._speak_http(stream, caller, self._connect)
            else:
                with stream:
                    inner = await self._https.take(stream)
                self._clients.pop(stream, None)
                caller.https, self._clients[inner] = True, caller
                await self._speak_http(inner, caller, self._connect)
        except (OSError, asyncio.TimeoutError, KeyError):  # the last where it was left to the next controller
            self.unread.discard(stream)
            stream.close()

    async def _speak_http(self, stream: socket.socket, caller: Caller, connect: Connect) -> None:
        tls: dict[str, Any] = {"ssl": self._context, "ssl_handshake_timeout": HEAD_TIMEOUT}
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: connect(self.server, caller), stream, **(tls if caller.cluster_tls else {})
        )

    def _register(self, stream: socket.socket) -> Caller:
        stream.setblocking(False)
        if stream.family == socket.AF_UNIX:
            caller = Caller("", https=True)
        else:
            caller = Caller(stream.getpeername()[0].removeprefix("::ffff:"))
        if len(self._clients) >= self._capacity or len(self._clients) % _FORGET_EVERY == 0:
            self._forget_closed()
        if len(self._clients) >= self._capacity:
            self._evict_one()
        self._clients[stream] = caller
        return caller

    def _forget_closed(self) -> None:
        """Each caller keeps its connection's buffers. Hosts are forgotten too, as they do not count."""
        self._clients = {
            stream: caller
            for stream, caller in self._clients.items()
            if stream.fileno() >= 0 and not (caller.role == HOST or caller.is_member)
        }

    def _evict_one(self) -> None:
        """Close the oldest connection of the unknown address that has most, or else of an idle known one."""
        spare = {stream: caller for stream, caller in self._clients.items() if not caller.is_known} or {
            stream: caller for stream, caller in self._clients.items() if not caller.is_answered()
        }
        for ip, _ in collections.Counter(caller.ip for caller in spare.values()).most_common(1):
            oldest = next(stream for stream, caller in spare.items() if caller.ip == ip)
            del self._clients[oldest]
            with contextlib.suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)


async def _first_bytes(stream: socket.socket) -> bytes:
    """Enough to tell the protocols apart. They stay in the socket."""
    loop, number, pause = asyncio.get_running_loop(), stream.fileno(), 0.005
    readable = asyncio.Event()
    loop.add_reader(number, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(number)
    while start := stream.recv(_HELLO_START, socket.MSG_PEEK):
        whole = min(_HELLO_START, 5 + int.from_bytes(start[3:5], "big"))  # a TLS record, with its header
        if start[0] != _TLS_HANDSHAKE or len(start) >= whole:
            return start
        await asyncio.sleep(pause := 2 * pause)
    raise ConnectionError


def _client_capacity() -> int:
    """Half of the files that may be open, so that the other half is there for hosts."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(_WANTED_FILES, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return min(MAX_CLIENTS, (wanted - _OWN_FILES) // 2)
