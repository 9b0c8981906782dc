"""Holds requests for the model across a restart of the controller.

A held request is not even parsed: its connection stays pending. So whichever controller is the next to
pass a token checks and answers it, be that the new release's or, after a rollback, the old one's.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import os
import socket
import struct
import tempfile
import time
from dataclasses import dataclass
from typing import IO, Any

from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse
from flodl_modules.module_utils.base.port import HOLD_LIMIT, Promise

from ..process import log
from .batching import GenerationJob
from .cluster import Cluster
from .scheduler import Scheduler

CAPACITY = 256
_ARRIVAL = struct.Struct("d")
DRAIN_SECONDS = 20.0
POLL = 0.1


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


class RequestHold:
    """Whether new requests are held: while a deploy drains, and after a restart until a token has passed."""

    def __init__(self, cluster: Cluster, scheduler: Scheduler, pending: PendingConnections) -> None:
        self.pending = pending
        self._cluster, self._scheduler = cluster, scheduler
        self._promise = Promise(cluster.config.state_dir)
        self._unverified = self._promise.stands
        self._fault: Finding | None = None
        self._drain_until = 0.0

    @property
    def holds(self) -> bool:
        return self._unverified or time.monotonic() < self._drain_until

    def drain(self) -> None:
        """Hold new requests from now on. It lapses, in case its deploy dies."""
        self._drain_until = time.monotonic() + DRAIN_SECONDS

    def resume(self) -> None:
        self._drain_until = 0.0

    def leave(self) -> None:
        """This process is about to end."""
        self.drain()
        if self._unverified or self._cluster.recovering:
            self._promise.give()

    def refusal(self) -> Refusal:
        cause = f"A deploy restarts the controller. A request is held for {HOLD_LIMIT:.0f} s, room allowing."
        return refuse("draining", cause, "Try again shortly.")

    def describe(self) -> dict[str, Any] | None:
        fault = self._fault.to_json() if self._unverified and self._fault else None
        return {"requests": len(self.pending), "fault": fault} if self.holds else None

    async def hold_until_verified(self) -> None:
        """While a deploy holds the layers, what has formed may be old nodes that it has yet to restart."""
        while self._unverified and self._promise.stands:
            if self._cluster.serving and not self._cluster.placement.held and await self._passes_a_token():
                log.info("A token has passed. Answering the %d request(s) that were held.", len(self.pending))
                break
            await asyncio.sleep(1.0 if self._fault else POLL)
        self._unverified = False
        self._promise.withdraw()

    async def _passes_a_token(self) -> bool:
        job = GenerationJob([0], max_tokens=1, stop_tokens=(), temperature=0.0, top_p=1.0, top_k=0, seed=0)
        try:
            async with contextlib.aclosing(self._scheduler.generate(job)) as tokens:
                await anext(tokens)
        except Refusal as refusal:
            self._fault = refusal.findings[0]
            return False
        return True
