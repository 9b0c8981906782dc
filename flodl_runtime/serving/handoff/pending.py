"""A queue of unanswered connections that outlives the controller's process."""

from __future__ import annotations

import collections
import os
import socket
import struct
import tempfile
import time
from dataclasses import dataclass
from typing import IO

CAPACITY = 256  # connections that can be held
_ARRIVAL = struct.Struct("d")  # when a held request came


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
