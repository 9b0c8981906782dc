"""Queues requests, runs them on whichever epoch is live, and hands out their tokens."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import secrets
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence

from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.model.description import Description

from ...control import clock
from ...protocol import Guesses, Score
from ..cluster.cluster import Cluster
from ..cluster.epoch import Epoch
from .batcher import Batcher, Limits, Totals
from .blocks import BlockPool
from .drafters import NgramDrafter
from .embedding import EmbeddingBatcher, EmbeddingRequest
from .jobs import GenerationJob, ScheduledRequest
from .masks import Masker, prepare

MAX_WAITING = 512
MAX_BODIES = 64 << 20  # bytes of all requests together, past which no more may wait
MAX_REPLAYS = 3  # or a request that crashes a stage would crash every standby in turn


class Scheduler:
    """Runs requests on whichever epoch is live, and runs them again on the next if that one ends."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.context = cluster.config.context
        self.totals = Totals()
        self.other_copy: Callable[[ScheduledRequest], Scheduler | None] = lambda request: None
        self._queue: collections.deque[ScheduledRequest] = collections.deque()
        self._places = self._bodies = 0
        self._epoch: Epoch | None = None
        self._batcher: Batcher | EmbeddingBatcher | None = None  # of that epoch
        self._masker: Masker | None = None  # of that epoch
        self._timer: asyncio.TimerHandle | None = None
        cluster.on_change = self._advance

    @property
    def running(self) -> int:
        return len(self._batcher.running) if self._batcher else 0

    @property
    def waiting(self) -> int:
        return max(0, self._places - self.running)

    @property
    def pool(self) -> BlockPool | None:
        return self._batcher.pool if self._batcher and self._cluster.serving else None

    def check_open(self) -> None:
        """Refuse unless a request would be served, now or after a failover."""
        if not self._cluster.serving and not self._may_recover():
            raise self._cluster.outage()

    @contextlib.contextmanager
    def place(self, size: int) -> Iterator[None]:
        """Hold a place for a request of so many bytes, running or in the queue, or be refused at once."""
        ahead = self._places - self._cluster.config.max_requests
        if ahead >= MAX_WAITING or (ahead >= 0 and self._bodies + size > MAX_BODIES):
            raise refuse(
                "queue-full",
                f"{self.running} requests are running and {self.waiting} are waiting.",
                "Try again shortly.",
            )
        self._places += 1
        self._bodies += size
        try:
            yield
        finally:
            self._places -= 1
            self._bodies -= size

    async def generate(self, job: GenerationJob) -> AsyncGenerator[int, None]:
        """The new tokens, a stop token included. The caller holds a place, and closes the generator."""
        if job.grammar:
            await job.grammar.compile()
        self.check_open()
        seeds = (job.seed, self._cluster.config.seed, secrets.randbits(64))
        request = ScheduledRequest(job, next(seed for seed in seeds if seed is not None), self.context)
        try:
            self._add(request)
            given = len(job.prompt)
            while given < len(request.tokens) or not request.ended:
                if given < len(request.tokens):
                    yield request.tokens[given]
                    given += 1
                else:
                    request.changed.clear()
                    await request.changed.wait()
            if request.refusal:
                raise request.refusal
        finally:
            if not request.ended:
                request.cancel(request)

    async def embed(self, request: EmbeddingRequest) -> None:
        """Fill its `vectors` in. The caller holds a place."""
        self.check_open()
        try:
            self._add(request)
            await request.changed.wait()
        finally:
            if not request.ended:
                request.cancel(request)
        if request.refusal:
            raise request.refusal

    def _add(self, request: ScheduledRequest) -> None:
        request.cancel = self._cancel
        self._queue.append(request)
        self._advance()

    def _cancel(self, request: ScheduledRequest) -> None:
        self._end(request, None)
        self._advance()

    def _may_recover(self) -> bool:
        cluster = self._cluster
        return cluster.recovering and clock.now() - cluster.progress_at < cluster.config.stall_timeout

    def _advance(self) -> None:
        """Called whenever anything has changed: starts every step that can start."""
        epoch = self._cluster.live
        if epoch is None:
            self._wait_or_refuse()
            return
        if epoch is not self._epoch or not self._batcher:
            self._batcher = self._start_over(epoch)
        while step := self._batcher.next_step(clock.now()):
            epoch.submit(step, self._take)
        for orders in self._batcher.mask_orders():
            self._masker = self._masker or Masker(epoch.send_masks)
            self._masker.submit(orders)

    def _take(
        self,
        tokens: Sequence[int | None],
        seconds: float,
        guesses: Guesses | None,
        scores: Sequence[Score] = (),
        vectors: bytes = b"",
    ) -> None:
        assert self._batcher
        if isinstance(self._batcher, EmbeddingBatcher):
            changed = self._batcher.take(vectors)
        else:
            changed = self._batcher.take(tokens, seconds, clock.now(), guesses, scores)
        self._advance()  # first: tasks run in the order they are woken, so steps leave before any text does
        for request in changed:
            request.changed.set()
            if request.constraint and request.constraint.is_slow and not request.ended:
                prepare(request.constraint, len(request.tokens), self._advance)

    def _wait_or_refuse(self) -> None:
        requests = [*(self._batcher.running if self._batcher else ()), *self._queue]
        requests = [request for request in requests if not self._hand_over(request)]
        if not self._may_recover():
            error = self._cluster.error
            for request in requests:
                self._end(request, Refusal([error]) if error else self._cluster.outage())
        elif requests:
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(1.0, self._advance)

    def _hand_over(self, request: ScheduledRequest) -> bool:
        """Let another copy of the model go on with it, if one serves."""
        if request.job.pinned or request.replays >= MAX_REPLAYS or not (other := self.other_copy(request)):
            return False
        request.replays += self._take_out(request)
        other._add(request)
        return True

    def _start_over(self, epoch: Epoch) -> Batcher | EmbeddingBatcher:
        """A batcher for a new epoch. Running requests queue again, as its stages' caches are empty."""
        fault = self._epoch.fault if self._epoch else None
        for request in reversed(list(self._batcher.running if self._batcher else ())):
            request.replays += 1
            if fault and request.replays > MAX_REPLAYS:
                self._end(request, Refusal([fault]))
            else:
                self._queue.appendleft(request)
        self._masker = None
        self._epoch, config, members = epoch, self._cluster.config, epoch.members
        blocks, chunk = min(one.blocks for one in members), min(one.chunk for one in members)
        draft_model = bool(config.draft and members[-1].draft)
        arch = self._cluster.arch
        is_paged = not isinstance(arch, Description) or arch.is_paged
        limits = Limits(len(members), config.max_requests, blocks, chunk, draft_model, is_paged)
        if isinstance(arch, Description) and arch.embedding:
            width = arch.width * len(arch.embedding.poolings)
            return EmbeddingBatcher(limits, self._queue, width, lambda: _not_finite(epoch))
        new_drafter = NgramDrafter if config.speculation and is_paged else None
        return Batcher(limits, self._queue, self.totals, new_drafter, lambda: _not_finite(epoch))

    def _take_out(self, request: ScheduledRequest) -> bool:
        """Remove it from the batcher or the queue. Returns whether it was running."""
        if self._batcher and request in self._batcher.running:
            self._batcher.release(request)
            return True
        self._queue.remove(request)
        return False

    def _end(self, request: ScheduledRequest, refusal: Refusal | None) -> None:
        self._take_out(request)
        request.ended, request.refusal = True, refusal
        request.changed.set()


def _not_finite(epoch: Epoch) -> Refusal:
    narrow = [member.addr for member in epoch.members if member.hello.precision.name == "f16"]
    return refuse(
        "not-finite",
        "The model's output holds infinities or NaNs.",
        f"Some models overflow f16: set precision bf16 or f32 on {', '.join(narrow)}."
        if narrow
        else "Check the checkpoint: its weights may be damaged.",
    )
