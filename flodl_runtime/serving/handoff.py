"""Hands connections over between the web server and the pending ones, which outlive this process."""

from __future__ import annotations

import asyncio
import functools
import re
import socket
import time

import uvicorn
from fastapi import FastAPI

from flodl_modules.module_utils.base.port import HOLD_LIMIT

from ..control.config import CommonConfig
from ..control.listener import Listener
from ..links.callers import Caller
from ..links.web import Connection
from ..process import before_stop
from .holding import CAPACITY, POLL, PendingConnection, RequestHold
from .wire import ApiKeyGuard

TURNED_AWAY = "turned_away"  # in a request's state: it should have been held, and could not be
_MODEL_ROUTES = (b"POST /v1/", b"POST /generate")
_AUTHORIZATION = re.compile(rb"\nauthorization:[ \t]*([^\r\n]*)", re.IGNORECASE)
_LINGER = 0.05  # seconds for connections that were only just accepted, and replies on their way


class _Connection(Connection):
    def __init__(
        self,
        holding: RequestHold,
        guard: ApiKeyGuard,
        waiting: PendingConnection | None,
        server: uvicorn.Server,
        caller: Caller,
    ) -> None:
        super().__init__(server, caller)
        self._holding, self._guard, self._waiting = holding, guard, waiting

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        waiting, self._waiting = self._waiting, None
        if waiting:
            self._take(waiting.received, waiting.since)

    def data_received(self, data: bytes) -> None:
        if self.is_idle and data.startswith(_MODEL_ROUTES):
            self._take(data, time.time())
        else:
            super().data_received(data)

    def _take(self, data: bytes, since: float) -> None:
        holds = self._holding.holds
        if not (
            holds and time.time() - since < HOLD_LIMIT and self._may_wait(data) and self.park(data, since)
        ):
            self.app_state[TURNED_AWAY] = holds
            super().data_received(data)

    def _may_wait(self, data: bytes) -> bool:
        """A key that is wrong now may be the next release's, but strangers must not take every place."""
        header = _AUTHORIZATION.search(data.partition(b"\r\n\r\n")[0])
        has_key = header and self._guard.accepts(header[1].decode("latin-1"))
        return bool(has_key) or len(self._holding.pending) < CAPACITY // 4

    @property
    def is_owed(self) -> bool:
        """Whether an answer of the model's has yet to leave this process."""
        asked = self.cycle and f"{self.scope['method']} {self.scope['path']}".encode().startswith(
            _MODEL_ROUTES
        )
        return bool(asked and (not self.cycle.response_complete or self.transport.get_write_buffer_size()))

    def park(self, received: bytes, since: float) -> bool:
        """The cluster's own TLS cannot leave this process, so its clients ask again by themselves."""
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
        """No faster than the queue takes them, or it would refuse those that have waited longest."""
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
        """To close a connection that is kept alive would fail a request that is on its way."""
        self._holding.leave()
        self._listener.stop_accepting()
        await asyncio.sleep(_LINGER)
        for connection in self._connections():
            if connection.is_idle:
                connection.park(b"", time.time())
        while self._listener.unread:
            self._holding.pending.put(self._listener.unread.pop().fileno(), b"", time.time())
