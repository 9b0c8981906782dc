"""Turns requests for vectors into one epoch's steps, and reads the steps' results. It does no I/O.

An input passes whole, in one step, and leaves nothing on the stages. The running requests take turns, an
input at a time, so a query does not wait for a whole batch of documents.
"""

from __future__ import annotations

import collections
import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from flodl_modules.module_utils.base.findings import Refusal

from ...protocol import Run, Step
from .batcher import Limits
from .jobs import GenerationJob, ScheduledRequest
from .masks import MaskOrder

MAX_RUNS = 64  # inputs in a step

Vector = NDArray[np.float32]


class EmbeddingRequest(ScheduledRequest):
    """Inputs, each without its first `unpooled` positions in its vector. A failover keeps `vectors`."""

    def __init__(self, inputs: Sequence[array[int]], unpooled: int = 0, *, pinned: bool = False) -> None:
        super().__init__(GenerationJob((), 0, (), 0, 1, 0, None, pinned=pinned), 0, 0)
        self.inputs, self.unpooled = inputs, unpooled
        self.vectors: list[Vector] = []


class EmbeddingBatcher:
    """The `Batcher` of an embedding model, whose vectors have `width` numbers."""

    pool = None

    def __init__(
        self,
        limits: Limits,
        queue: collections.deque[ScheduledRequest],
        width: int,
        not_finite: Callable[[], Refusal],
    ) -> None:
        self.running: dict[ScheduledRequest, int] = {}  # oldest first, with how many inputs are sent or done
        self._limits, self._queue, self._width, self._not_finite = limits, queue, width, not_finite
        self._turns: collections.deque[EmbeddingRequest] = collections.deque()  # those with more to send
        self._flights: collections.deque[list[EmbeddingRequest]] = collections.deque()  # each run's request
        self._ids = itertools.count(1)

    def next_step(self, now: float) -> Step | None:
        """A step that can start now, which the caller must send. An input longer than a chunk goes alone."""
        while self._queue and len(self.running) < self._limits.slots:
            request = self._queue.popleft()
            assert isinstance(request, EmbeddingRequest)
            self.running[request] = len(request.vectors)
            self._turns.append(request)
        if not self._turns or len(self._flights) > self._limits.stages:
            return None
        runs: list[Run] = []
        tokens: list[int] = []
        owners = []
        while self._turns and len(runs) < MAX_RUNS:
            request = self._turns[0]
            ids = request.inputs[self.running[request]]
            if runs and len(tokens) + len(ids) > self._limits.chunk:
                break
            runs.append(Run(len(runs), 0, len(ids), [], 0, []))
            tokens += ids
            owners.append(self._turns.popleft())
            self.running[request] += 1
            if self.running[request] < len(request.inputs):
                self._turns.append(request)
        self._flights.append(owners)
        return Step(next(self._ids), runs, tokens, [], unpooled=[one.unpooled for one in owners])

    def mask_orders(self) -> Iterator[list[MaskOrder]]:
        return iter(())

    def take(self, vectors: bytes) -> list[ScheduledRequest]:
        """The oldest step's result. Returns the requests that have ended."""
        rows = np.frombuffer(vectors, "<f4").reshape(len(self._flights[0]), self._width)
        ended: list[ScheduledRequest] = []
        for request, vector in zip(self._flights.popleft(), rows, strict=True):
            if request not in self.running:
                continue
            if np.isfinite(vector).all():
                request.vectors.append(vector)
                request.replays = 0
            else:
                request.refusal = self._not_finite()
            if request.refusal or len(request.vectors) == len(request.inputs):
                request.ended = True
                self.release(request)
                ended.append(request)
        return ended

    def release(self, request: ScheduledRequest) -> None:
        """End its turns. The results of its steps under way are ignored."""
        del self.running[request]
        self._turns = collections.deque(one for one in self._turns if one is not request)
