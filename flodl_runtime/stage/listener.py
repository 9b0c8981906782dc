"""A node's port, which admits only the neighbour that an epoch names. It is open before torch is imported."""

from __future__ import annotations

import contextlib
import hashlib
import queue
import selectors
import socket
import ssl
import time
from collections import Counter
from collections.abc import Iterator

from ..process import spawn

MAX_PENDING = 64
_PAUSE = 0.002  # after turning a caller away, so that a flood of them takes no time from the model


def greeting(key: str) -> bytes:
    """What a sender writes first: it names one link of one epoch."""
    return hashlib.sha256(key.encode()).digest()


class LinkListener:
    """Accepts links. One thread does all handshakes without blocking, and only while one is awaited."""

    def __init__(self, server: socket.socket, context: ssl.SSLContext) -> None:
        self._server, self._context = server, context
        self._awaited: dict[bytes, queue.SimpleQueue[ssl.SSLSocket]] = {}
        self._pending: dict[socket.socket, str] = {}  # with the caller's address, longest silent first
        self._selector = selectors.DefaultSelector()
        server.setblocking(False)
        self._selector.register(server, selectors.EVENT_READ)
        spawn("listen", self._serve)

    @contextlib.contextmanager
    def awaiting(self, key: str) -> Iterator[queue.SimpleQueue[ssl.SSLSocket]]:
        """A queue that gets the connection of a caller who holds the token and this key."""
        arrivals = self._awaited[greeting(key)] = queue.SimpleQueue()
        try:
            yield arrivals
        finally:
            del self._awaited[greeting(key)]

    def _serve(self) -> None:
        while True:
            for ready, _ in self._selector.select(1.0 if self._pending else None):
                stream = ready.fileobj
                if stream is self._server:
                    self._accept()
                elif isinstance(stream, socket.socket) and stream in self._pending:
                    self._advance(stream)
            while self._pending and not self._awaited:
                self._drop(next(iter(self._pending)))

    def _accept(self) -> None:
        try:
            stream, caller = self._server.accept()
        except OSError:
            time.sleep(_PAUSE)
            return
        if not self._awaited:  # a neighbour that is early dials again
            stream.close()
            time.sleep(_PAUSE)
            return
        stream.setblocking(False)
        self._watch(stream, caller[0], selectors.EVENT_READ)
        if len(self._pending) > MAX_PENDING:
            [(busiest, _)] = Counter(self._pending.values()).most_common(1)
            self._drop(next(one for one, address in self._pending.items() if address == busiest))

    def _advance(self, stream: socket.socket) -> None:
        caller = self._forget(stream)
        try:
            if not isinstance(stream, ssl.SSLSocket):
                stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                stream = self._context.wrap_socket(stream, server_side=True, do_handshake_on_connect=False)
            stream.do_handshake()
            self._awaited[stream.recv(len(greeting("")))].put(stream)
        except ssl.SSLWantReadError:
            self._watch(stream, caller, selectors.EVENT_READ)
        except ssl.SSLWantWriteError:
            self._watch(stream, caller, selectors.EVENT_WRITE)
        except (OSError, KeyError):
            stream.close()

    def _watch(self, stream: socket.socket, caller: str, event: int) -> None:
        self._pending[stream] = caller
        self._selector.register(stream, event)

    def _forget(self, stream: socket.socket) -> str:
        self._selector.unregister(stream)
        return self._pending.pop(stream)

    def _drop(self, stream: socket.socket) -> None:
        self._forget(stream)
        stream.close()
