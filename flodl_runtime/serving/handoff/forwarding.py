"""Passes a client's request on to the active controller, so that either controller's address serves.

The request crosses in the cluster's own TLS, with the rights of its caller and no more. It is the last on
its connection, so the next one is routed anew.

In a deploy the standby holds its clients' requests itself: one that it had passed on would be lost when it
restarts.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable

import uvicorn

from ...control.https import copy_stream
from ...links.callers import HOST, Caller
from ...links.web import HEAD_TIMEOUT, SEND_TIMEOUT, Connection
from ...protocol import MAX_MESSAGE
from .peer import POLL, Peer, Streams

_MARK = b"Flodl-Forwarded: 1\r\nConnection: close\r\n"
_OWN_ROUTES = (b"GET /join", b"GET /standing")
_running: set[asyncio.Task[None]] = set()


def is_forwarded(request: bytes) -> bool:
    return request.startswith(_MARK, request.find(b"\n") + 1)


class ForwardingConnection(Connection):
    def __init__(self, peer: Peer, server: uvicorn.Server, caller: Caller) -> None:
        super().__init__(server, caller)
        self._peer = peer
        self.unsent = b""  # the start of a request, while the other controller is being dialled

    def may_forward(self, request: bytes) -> bool:
        """`request` is the start of one. Plain HTTP from a public address is refused here."""
        if self._peer.is_silent or not self._peer.leads or self.caller.is_exposed or self.caller.role == HOST:
            return False
        return b"\n" in request and not request.startswith(_OWN_ROUTES) and not is_forwarded(request)

    def forward(self, request: bytes, otherwise: Callable[[bytes], None]) -> None:
        """`otherwise` gets the request back if the other controller cannot be reached."""
        self.unsent = request
        self._unset_keepalive_if_required()
        self._expect_request(HEAD_TIMEOUT)
        self.transport.pause_reading()
        task = asyncio.create_task(self._forward(otherwise))
        _running.add(task)
        task.add_done_callback(_running.discard)

    async def _forward(self, otherwise: Callable[[bytes], None]) -> None:
        far = await self._peer.dial(self.caller.role)
        request, self.unsent = self.unsent, b""
        if self.transport.is_closing():
            if far:
                far[1].transport.abort()
        elif far is None:
            self.transport.resume_reading()
            otherwise(request)
        else:
            far[1].write(request.replace(b"\n", b"\n" + _MARK, 1))
            await self._relay(self._leave_http(), far)

    def _leave_http(self) -> Streams:
        """Take this connection from the web server."""
        self._cancel(*self._timers)
        self.connections.discard(self)
        self.caller.is_answered = lambda: not self.transport.is_closing()
        reader = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        self.transport.set_protocol(protocol)
        protocol.connection_made(self.transport)
        self.transport.resume_reading()
        return reader, asyncio.StreamWriter(self.transport, protocol, reader, self.loop)

    async def _relay(self, near: Streams, far: Streams) -> None:
        """Until the answer has ended, the client has left, or the other controller is lost."""

        async def pass_request() -> None:
            with contextlib.suppress(OSError):
                await copy_stream(near[0], far[1], None)
            with contextlib.suppress(OSError):
                while await near[0].read(MAX_MESSAGE):  # the rest of a body that was refused unread
                    pass
            far[1].transport.abort()

        async def pass_answer() -> None:
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                await copy_stream(far[0], near[1], SEND_TIMEOUT)
                if near[1].can_write_eof():  # closing on unread bytes would reset the connection
                    near[1].write_eof()
                    await asyncio.wait([request], timeout=HEAD_TIMEOUT)
                near[1].close()
                await asyncio.wait_for(near[1].wait_closed(), SEND_TIMEOUT)

        request, answer = asyncio.create_task(pass_request()), asyncio.create_task(pass_answer())
        while not answer.done() and (self._peer.leads or not self._peer.is_silent):
            await asyncio.wait([answer], timeout=POLL)
        for task, (_, writer) in ((request, far), (answer, near)):
            task.cancel()
            writer.transport.abort()
