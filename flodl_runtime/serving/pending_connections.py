"""Connections that wait unanswered, in order, in a place that outlives this process."""

from __future__ import annotations

import collections
import os
import socket
import struct
import tempfile
import time
from dataclasses import dataclass
from typing import IO

CAPACITY = 256
_TICKET = struct.Struct("d")


@dataclass(frozen=True)
class Guest:
    stream: socket.socket
    said: bytes  # what has been read of its request
    since: float


class PendingConnections:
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

    def take_over(self) -> list[Guest]:
        """Count the requests that earlier controllers left. Returns the connections with none to wait for."""
        others = []
        for guest in list(iter(self.take, None)):
            if guest.said and self.put(guest.stream.fileno(), guest.said, guest.since):
                guest.stream.close()
            else:
                others.append(guest)
        return others

    def put(self, connection: int, said: bytes, since: float) -> bool:
        """Whether there was room. The caller then closes its own descriptor."""
        if len(self) >= CAPACITY:
            return False
        try:
            with _scratch() as file:  # or a few long prompts would fill the socket's buffer
                file.write(said)
                file.seek(0)
                socket.send_fds(self._in, [_TICKET.pack(since)], [connection, file.fileno()])
        except OSError:
            return False
        self._arrivals.append(since)
        return True

    def take(self) -> Guest | None:
        while True:
            try:
                ticket, numbers, _, _ = socket.recv_fds(self._out, _TICKET.size, 2)
            except BlockingIOError:
                return None
            if self._arrivals:
                self._arrivals.popleft()
            if len(numbers) == 2:
                with os.fdopen(numbers[1], "rb") as file:
                    return Guest(socket.socket(fileno=numbers[0]), file.read(), *_TICKET.unpack(ticket))
            for number in numbers:  # this process is out of descriptors
                os.close(number)


def _scratch() -> IO[bytes]:
    """A request carries a key, so it stays off the disk where the system allows."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("request"), "w+b")
    return tempfile.TemporaryFile()
