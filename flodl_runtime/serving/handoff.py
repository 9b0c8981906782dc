"""Holds pending connections across a restart of the controller, and hands them to the web server.

A held request is not even parsed: its connection stays pending. So whichever controller is the next to
pass a token checks and answers it, be that the new release's or, after a rollback, the old one's.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import os
import re
import socket
import struct
import tempfile
import time
from array import array
from dataclasses import dataclass
from typing import IO, Any

import uvicorn
from fastapi import FastAPI

from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse
from flodl_modules.module_utils.base.port import HOLD_LIMIT, Promise

from ..control.config import CommonConfig
from ..control.listener import Listener
from ..links.callers import Caller
from ..process import before_stop, log
from .api_keys import ApiKeyGuard
from .embedding import EmbeddingRequest
from .forwarding import ForwardingConnection, is_forwarded
from .jobs import GenerationJob
from .peer import Peer
from .pipelines import DRAIN_SECONDS, Pipeline, Pipelines

CAPACITY = 256  # connections that can be held
POLL = 0.1
TURNED_AWAY = "turned_away"  # in a request's state: it should have been held, and could not be
_ARRIVAL = struct.Struct("d")  # when a held request came
_MODEL_ROUTES = (b"POST /v1/", b"POST /generate", b"POST /tokenize", b"POST /detokenize")
_AUTHORIZATION = re.compile(rb"\nauthorization:[ \t]*([^\r\n]*)", re.IGNORECASE)
_LINGER = 0.05  # seconds for connections that were only just accepted, and replies on their way
_NOTICE = 2.0  # for the other controller to notice a drain, and hold its clients' requests itself


class RequestHold:
    """Whether new requests are held: while a deploy drains, and after a restart until a token has passed.

    A standby controller holds them while the active one does, or is silent.
    """

    def __init__(self, pipelines: Pipelines, pending: PendingConnections, peer: Peer) -> None:
        self.pending, self.peer = pending, peer
        self._pipelines = pipelines
        self._promise = Promise(pipelines.config.state_dir)
        self._unverified = self._promise.stands
        self._fault: Finding | None = None
        self._drain_from = self._drain_until = 0.0
        self._leaving = False

    @property
    def holds(self) -> bool:
        return self._leaving or (not self.peer.takes_requests if self.peer.leads else self.holds_itself)

    @property
    def holds_itself(self) -> bool:
        return self._unverified or time.monotonic() < self._drain_until

    @property
    def has_just_begun(self) -> bool:
        return time.monotonic() - self._drain_from < _NOTICE and not self._leaving

    def drain(self) -> None:
        """Hold new requests from now on. It lapses, in case its deploy dies."""
        if not self.holds_itself:
            self._drain_from = time.monotonic()
        self._drain_until = time.monotonic() + DRAIN_SECONDS

    def resume(self) -> None:
        self._drain_until = 0.0

    def leave(self) -> None:
        """This process is about to end."""
        self.drain()
        self._leaving = True
        if self._unverified or self.peer.leads or any(one.cluster.recovering for one in self._pipelines.all):
            self._promise.give()
        for member in self._pipelines.members if self._pipelines.held else ():
            member.send("restarting")

    def refusal(self) -> Refusal:
        cause = f"A deploy restarts the controller. A request is held for {HOLD_LIMIT:.0f} s, room allowing."
        if self.peer.leads and self.peer.is_silent:
            cause = "The active controller does not answer. This one waits for it, or for its stages."
        return refuse("draining", cause, "Try again shortly.")

    def describe(self) -> dict[str, Any] | None:
        fault = self._fault.to_json() if self._unverified and self._fault else None
        return {"requests": len(self.pending), "fault": fault} if self.holds else None

    async def hold_until_verified(self) -> None:
        """End the hold once a token has passed. Not during a deploy, which may yet restart the nodes."""
        while self._unverified and self._promise.stands and not (self.peer.leads and not self.holds):
            serving = [one for one in self._pipelines.all if one.cluster.serving and not self._pipelines.held]
            if serving and all([await self._passes_a_token(one) for one in serving]):
                for one in self._pipelines.all:  # the nodes of the others may be a moment behind
                    one.is_awaited = True
                log.info("A token has passed. Answering the %d request(s) that were held.", len(self.pending))
                break
            await asyncio.sleep(1.0 if self._fault else POLL)
        self._unverified = False
        self._promise.withdraw()

    async def _passes_a_token(self, pipeline: Pipeline) -> bool:
        job = GenerationJob([0], max_tokens=1, stop_tokens=(), temperature=0.0, top_p=1.0, top_k=0, seed=0)
        try:
            if pipeline.codec.embedding:
                await pipeline.scheduler.embed(EmbeddingRequest([array("i", job.prompt)]))
            else:
                async with contextlib.aclosing(pipeline.scheduler.generate(job)) as tokens:
                    await anext(tokens)
        except Refusal as refusal:
            self._fault = refusal.findings[0]
            return False
        return True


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
        """Whether an answer of the model's has yet to leave this process."""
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


@dataclass(frozen=True)
class PendingConnection:
    stream: socket.socket
    received: bytes  # what has been read of its request
    since: float


class PendingConnections:
    """A queue of unanswered connections, kept in a socket pair that outlives this process."""

    def __init__(self, way_in: socket.socket, way_out: socket.socket) -> None:
        self._in, self._out = way_in, way_out
        self._arrivals: collections.deque[float] = collections.deque()
        way_in.setblocking(False)
        way_out.setblocking(False)

    def __len__(self) -> int:
        return len(self._arrivals)

    @property
    def longest_wait(self) -> float:
        return time.time() - self._arrivals[0] if self._arrivals else 0.0

    def take_over(self) -> list[PendingConnection]:
        """Count the requests that earlier controllers left. Returns the connections with none to wait for."""
        others = []
        for waiting in list(iter(self.take, None)):
            if waiting.received and self.put(waiting.stream.fileno(), waiting.received, waiting.since):
                waiting.stream.close()
            else:
                others.append(waiting)
        return others

    def put(self, connection: int, received: bytes, since: float) -> bool:
        """Whether there was room. The caller then closes its own descriptor."""
        if len(self) >= CAPACITY:
            return False
        try:
            with _scratch() as file:  # or a few long prompts would fill the socket's buffer
                file.write(received)
                file.seek(0)
                socket.send_fds(self._in, [_ARRIVAL.pack(since)], [connection, file.fileno()])
        except OSError:
            return False
        self._arrivals.append(since)
        return True

    def take(self) -> PendingConnection | None:
        while True:
            try:
                arrival, numbers, _, _ = socket.recv_fds(self._out, _ARRIVAL.size, 2)
            except BlockingIOError:
                return None
            if self._arrivals:
                self._arrivals.popleft()
            if len(numbers) == 2:
                with os.fdopen(numbers[1], "rb") as file:
                    return PendingConnection(
                        socket.socket(fileno=numbers[0]), file.read(), *_ARRIVAL.unpack(arrival)
                    )
            for number in numbers:  # this process is out of descriptors
                os.close(number)


def _scratch() -> IO[bytes]:
    """A request carries a key, so it stays off the disk where the system allows."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("request"), "w+b")
    return tempfile.TemporaryFile()
