"""Turning requests into steps, through as many epochs as it takes. A running request owns a cache slot."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import secrets
from collections.abc import AsyncGenerator, Iterator, Sequence

from flodl_modules.module_utils.base.findings import Refusal, refuse

from ..control import clock
from .batching import CacheSlots, GenerationJob, ScheduledRequest, next_batch
from .cluster import Cluster
from .epoch import Epoch

MAX_WAITING = 32
MAX_REPLAYS = 3  # a request that ends every stage it meets must not go on to end them all


class Scheduler:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.context = cluster.config.context
        self._slots = CacheSlots(cluster.config.max_requests)
        self._queue: collections.deque[ScheduledRequest] = collections.deque()
        self._running: list[ScheduledRequest] = []
        self._places = 0
        self._epoch: Epoch | None = None
        self._flights: collections.deque[bool] = collections.deque()  # whether each step under way decodes
        self._timer: asyncio.TimerHandle | None = None
        cluster.on_change = self._advance

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return max(0, self._places - self.running)

    def check_open(self) -> None:
        """Refuse unless a request would be served, now or after a failover."""
        if not self._cluster.serving and not self._may_recover():
            raise self._cluster.outage()

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        """Hold a place, running or in the queue, or be refused at once."""
        if self._places >= self._cluster.config.max_requests + MAX_WAITING:
            raise refuse(
                "queue-full",
                f"{self.running} requests are running and {self.waiting} are waiting.",
                "Try again shortly.",
            )
        self._places += 1
        try:
            yield
        finally:
            self._places -= 1

    async def generate(self, job: GenerationJob) -> AsyncGenerator[int, None]:
        """The new tokens, a stop token included. The caller holds a place, and closes the generator."""
        self.check_open()
        seeds = (job.seed, self._cluster.config.seed, secrets.randbits(64))
        request = ScheduledRequest(job, next(seed for seed in seeds if seed is not None), list(job.prompt))
        self._queue.append(request)
        try:
            self._advance()
            while (item := await request.out.get()) is not None:
                if isinstance(item, Refusal):
                    raise item
                yield item
        finally:
            self._retire(request, None)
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
        if epoch is not self._epoch:
            self._start_over(epoch)
        while self._queue and self._slots:
            request = self._queue.popleft()
            request.slot, request.fed = self._slots.take(request.tokens)
            request.job.cached = request.fed
            self._running.append(request)
        stages = len(epoch.members)
        while len(self._flights) <= stages:  # one more than the stages, so the first has its next at hand
            batch = next_batch(self._running, stages, may_decode=sum(self._flights) < stages)
            if not batch:
                return
            self._flights.append(batch[0][0].unfed == 1)
            fed = [request.feed(count) for request, count in batch]
            asked = [request if not request.unfed else None for request, _ in batch]
            tokens = [token for _, part in fed for token in part]
            epoch.submit([run for run, _ in fed], tokens, functools.partial(self._take, epoch, asked))

    def _wait_or_refuse(self) -> None:
        requests = [*self._running, *self._queue]
        if not self._may_recover():
            error = self._cluster.error
            for request in requests:
                self._retire(request, Refusal([error]) if error else self._cluster.outage())
        elif requests:
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(1.0, self._advance)

    def _start_over(self, epoch: Epoch) -> None:
        """A new stage has no cache, and it needs the hidden states of all before it to make one."""
        fault = self._epoch.fault if self._epoch else None
        self._epoch = epoch
        self._flights.clear()
        self._slots.forget()
        for request in list(self._running):
            request.fed, request.replays = 0, request.replays + 1
            if fault and request.replays > MAX_REPLAYS:
                self._retire(request, Refusal([fault]))

    def _take(
        self, epoch: Epoch, asked: Sequence[ScheduledRequest | None], tokens: Sequence[int | None]
    ) -> None:
        self._flights.popleft()
        for request, token in zip(asked, tokens, strict=True):
            if request is None or request not in self._running:
                continue
            if token is None:
                self._retire(request, _not_finite(epoch))
                continue
            job, request.replays = request.job, 0
            request.tokens.append(token)
            request.out.put_nowait(token)
            if token in job.stop_tokens or len(request.tokens) - len(job.prompt) >= job.max_tokens:
                self._retire(request, None)
            else:
                self._running.remove(request)
                self._running.append(request)
        self._advance()

    def _retire(self, request: ScheduledRequest, refusal: Refusal | None) -> None:
        if request in self._running:
            self._running.remove(request)
            self._slots.give_back(request.slot, [] if refusal else request.tokens[: request.fed])
        elif request in self._queue:
            self._queue.remove(request)
        request.out.put_nowait(refusal)


def _not_finite(epoch: Epoch) -> Refusal:
    narrow = [member.addr for member in epoch.members if member.hello.precision.name == "f16"]
    return refuse(
        "not-finite",
        "The model's output holds infinities or NaNs.",
        f"Some models overflow f16: set precision bf16 or f32 on {', '.join(narrow)}."
        if narrow
        else "Check the checkpoint: its weights may be damaged.",
    )
