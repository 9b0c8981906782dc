"""Holds pending connections across a restart of the controller, and hands them to the web server.

A held request is not even parsed: its connection stays pending. So whichever controller is the next to
pass a token checks and answers it, be that the new release's or, after a rollback, the old one's.
"""

from __future__ import annotations

import asyncio
import functools
import re
import socket
import time

import uvicorn
from fastapi import FastAPI

from flodl_modules.module_utils.base.port import HOLD_LIMIT

from ...control.config import CommonConfig
from ...control.listener import Listener
from ...links.callers import Caller
from ...process import before_stop
from ..api_keys import ApiKeyGuard
from .forwarding import ForwardingConnection, is_forwarded
from .hold import RequestHold
from .pending import CAPACITY, PendingConnection

POLL = 0.1
TURNED_AWAY = "turned_away"  # in a request's state: it should have been held, and could not be
_MODEL_ROUTES = (b"POST /v1/", b"POST /generate", b"POST /tokenize", b"POST /detokenize")
_AUTHORIZATION = re.compile(rb"\nauthorization:[ \t]*([^\r\n]*)", re.IGNORECASE)
_LINGER = 0.05  # seconds for connections that were only just accepted, and replies on their way


class _Connection(ForwardingConnection):
    """Parks a request for the model while requests are held, before HTTP has seen any of it."""

    def __init__(
        self,
        holding: RequestHold,
        guard: ApiKeyGuard,
        waiting: PendingConnection | None,
        server: uvicorn.Server,
        caller: Caller,
    ) -> None:
        super().__init__(holding.peer, server, caller)
        self._holding, self._guard, self._waiting = holding, guard, waiting

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        waiting, self._waiting = self._waiting, None
        if waiting:
            self._take(waiting.received, waiting.since)

    def data_received(self, data: bytes) -> None:
        if self.unsent:
            self.unsent += data
        elif self.is_idle:
            self._take(data, time.time())
        else:
            super().data_received(data)

    def _take(self, data: bytes, since: float, *, forwards: bool = True) -> None:
        is_late = is_forwarded(data) and self._holding.has_just_begun
        holds = data.startswith(_MODEL_ROUTES) and self._holding.holds and not is_late
        if forwards and not holds and self.may_forward(data):
            self.caller.has_key |= self._has_key(data)
            self.forward(data, functools.partial(self._take, since=since, forwards=False))
        elif not (
            holds and time.time() - since < HOLD_LIMIT and self._may_wait(data) and self.park(data, since)
        ):
            self.app_state[TURNED_AWAY] = holds
            super().data_received(data)

    def _may_wait(self, data: bytes) -> bool:
        """Whether to hold it. A wrong key may be the next release's, so such requests get a few places."""
        return self._has_key(data) or len(self._holding.pending) < CAPACITY // 4

    def _has_key(self, data: bytes) -> bool:
        header = _AUTHORIZATION.search(data.partition(b"\r\n\r\n")[0])
        return bool(header and self._guard.holder(header[1].decode("latin-1")))

    @property
    def is_owed(self) -> bool:
        """Whether it has a request for the model whose answer is not yet fully sent."""
        if not self.cycle or (self.cycle.response_complete and not self.transport.get_write_buffer_size()):
            return False
        return f"{self.scope['method']} {self.scope['path']}".encode().startswith(_MODEL_ROUTES)

    def park(self, received: bytes, since: float) -> bool:
        """Move this connection to the queue. One in the cluster's TLS cannot move; its client retries."""
        if self.caller.cluster_tls or self.caller.is_exposed:
            return False
        if self.transport.is_closing() or self.transport.get_write_buffer_size():
            return False
        parked = self._holding.pending.put(self.transport.get_extra_info("socket").fileno(), received, since)
        if parked:
            self.transport.abort()  # closes this descriptor alone
        return parked


class Handoff:
    """Accepts connections, parks those that are held, and hands them back to the web server."""

    def __init__(self, holding: RequestHold, guard: ApiKeyGuard, places: int) -> None:
        """`places` is how many requests may run or queue."""
        self._holding, self._places = holding, places
        self._connect = functools.partial(_Connection, holding, guard)
        self._listener: Listener

    @property
    def owed(self) -> int:
        return sum(connection.is_owed for connection in self._connections())

    async def serve(self, config: CommonConfig, app: FastAPI, listening: socket.socket) -> None:
        self._listener = Listener(config, app, functools.partial(self._connect, None))
        idle, loop = self._holding.pending.take_over(), asyncio.get_running_loop()
        before_stop(lambda: asyncio.run_coroutine_threadsafe(self._leave(), loop).result(5))
        await asyncio.gather(self._listener.serve(listening), self._adopt_pending(idle))

    def _connections(self) -> list[_Connection]:
        return [one for one in self._listener.server.server_state.connections if isinstance(one, _Connection)]

    async def _adopt_pending(self, idle: list[PendingConnection]) -> None:
        for one in idle:
            await self._adopt(one)
        while True:
            while self._is_due() and (waiting := self._holding.pending.take()):
                await self._adopt(waiting)
            await asyncio.sleep(POLL)

    def _is_due(self) -> bool:
        """Whether to take up a held request. Faster than the scheduler has places, it would be refused."""
        pending = self._holding.pending
        if not pending:
            return False
        return pending.longest_wait > HOLD_LIMIT if self._holding.holds else self.owed < self._places

    async def _adopt(self, waiting: PendingConnection) -> None:
        if waiting.received:
            await self._listener.adopt(waiting.stream, functools.partial(self._connect, waiting))
        else:
            self._listener.take(waiting.stream)

    async def _leave(self) -> None:
        """Pass idle connections to the next controller: closing one would fail a request on its way."""
        self._holding.leave()
        self._listener.stop_accepting()
        await asyncio.sleep(_LINGER)
        for connection in self._connections():
            if connection.is_idle:
                connection.park(connection.unsent, time.time())
        while self._listener.unread:
            self._holding.pending.put(self._listener.unread.pop().fileno(), b"", time.time())
