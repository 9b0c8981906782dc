"""Moves connections between the web server and the lobby."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import socket
import time
from typing import Any

import h11
import uvicorn
from fastapi import FastAPI

from flodl_modules.module_utils.agent.port import HOLD_LIMIT

from ..process import before_stop
from ..web import Impatient, server_for
from .holding import POLL, Holding
from .lobby import Guest

TURNED_AWAY = "turned_away"  # in a request's state: it should have been held, and could not be
_ASKS = (b"POST /v1/", b"POST /generate")
_LAST_WORDS = 0.05  # seconds for connections that were only just accepted, and replies on their way


class _Connection(Impatient):
    def __init__(self, holding: Holding, guest: Guest | None = None, **server: Any) -> None:
        super().__init__(**server)
        self._holding, self._guest = holding, guest

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        guest, self._guest = self._guest, None
        if guest and guest.said:
            self._take(guest.said, guest.since)

    def data_received(self, data: bytes) -> None:
        if self.is_idle and data.startswith(_ASKS):
            self._take(data, time.time())
        else:
            super().data_received(data)

    def _take(self, data: bytes, since: float) -> None:
        holds = self._holding.holds
        if not (holds and time.time() - since < HOLD_LIMIT and self.park(data, since)):
            self.app_state = {TURNED_AWAY: holds}
            super().data_received(data)

    @property
    def is_idle(self) -> bool:
        return self.conn.their_state is h11.IDLE and not self.conn.trailing_data[0]

    @property
    def is_owed(self) -> bool:
        """Whether an answer of the model's has yet to leave this process."""
        asked = self.cycle and f"{self.scope['method']} {self.scope['path']}".encode().startswith(_ASKS)
        return bool(asked and (not self.cycle.response_complete or self.transport.get_write_buffer_size()))

    def park(self, said: bytes, since: float) -> bool:
        if self.transport.is_closing() or self.transport.get_write_buffer_size():
            return False
        parked = self._holding.lobby.put(self.transport.get_extra_info("socket").fileno(), said, since)
        if parked:
            self.transport.abort()  # closes this descriptor alone
        return parked


class Porter:
    def __init__(self, holding: Holding, places: int) -> None:
        """`places` is how many requests may run or queue."""
        self._holding, self._places = holding, places
        self._protocol = functools.partial(_Connection, holding)
        self._server: uvicorn.Server

    @property
    def owed(self) -> int:
        return sum(connection.is_owed for connection in self._connections())

    async def serve(self, app: FastAPI, listener: socket.socket) -> None:
        self._server = server_for(app, self._protocol)
        idle, loop = self._holding.lobby.take_over(), asyncio.get_running_loop()
        before_stop(lambda: asyncio.run_coroutine_threadsafe(self._leave(), loop).result(5))
        await asyncio.gather(self._server.serve([listener]), self._let_in(idle))

    def _connections(self) -> list[_Connection]:
        return [one for one in self._server.server_state.connections if isinstance(one, _Connection)]

    async def _let_in(self, idle: list[Guest]) -> None:
        for one in idle:
            await self._adopt(one)
        while True:
            while self._is_due() and (guest := self._holding.lobby.take()):
                await self._adopt(guest)
            await asyncio.sleep(POLL)

    def _is_due(self) -> bool:
        """No faster than the queue takes them, or it would refuse those that have waited longest."""
        lobby = self._holding.lobby
        if not lobby:
            return False
        return lobby.longest_wait > HOLD_LIMIT if self._holding.holds else self.owed < self._places

    async def _adopt(self, guest: Guest) -> None:
        server = {"config": self._server.config, "server_state": self._server.server_state, "app_state": {}}
        with contextlib.suppress(OSError):  # its client has left
            await asyncio.get_running_loop().connect_accepted_socket(
                functools.partial(self._protocol, guest, **server), guest.stream
            )

    async def _leave(self) -> None:
        """To close a connection that is kept alive would fail a request that is on its way."""
        self._holding.leave()
        for listening in self._server.servers:
            listening.close()
        await asyncio.sleep(_LAST_WORDS)
        for connection in self._connections():
            if connection.is_idle:
                connection.park(b"", time.time())
