"""Queues requests, gives each a cache slot and batches them into steps. It touches no tensors."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import hashlib
import math
import secrets
from collections.abc import AsyncGenerator, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.model.memory import PREFILL_CHUNK, blocks_for

from ..control import clock
from ..protocol import Run, Sampling
from .cluster import Cluster
from .epoch import Epoch

SHORTEST_CHUNK = 60  # below this, reading the weights costs more than computing with them
_CHUNKS_PER_HOP = 8
MAX_WAITING = 32
MAX_REPLAYS = 3  # a request that ends every stage it meets must not go on to end them all


@dataclass
class GenerationJob:
    """A prompt and how to continue it."""

    prompt: list[int]
    max_tokens: int
    stop_tokens: Collection[int]
    temperature: float
    top_p: float
    top_k: int
    seed: int | None
    cached: int = 0  # prompt tokens that a cache already held; known with the first new token


@dataclass(eq=False)
class ScheduledRequest:
    """A job in the queue or running. After a failover, its `tokens` are fed again from the start."""

    job: GenerationJob
    seed: int
    tokens: list[int]
    slot: int = -1
    fed: int = 0  # positions sent to the stages in this epoch
    replays: int = 0  # epochs lost since its last token
    out: asyncio.Queue[int | Refusal | None] = field(default_factory=asyncio.Queue)

    @property
    def unfed(self) -> int:
        return len(self.tokens) - self.fed

    def feed(self, count: int, context: int) -> tuple[Run, list[int]]:
        job, start = self.job, self.fed
        self.fed += count
        how = [Sampling(job.temperature, job.top_p, job.top_k, draw(self.seed, self.fed))] * (not self.unfed)
        first, own = start // 32, self.slot * blocks_for(context)
        blocks = list(range(own + first, own + blocks_for(self.fed)))
        return Run(self.slot, start, count, how, first, blocks), self.tokens[start : self.fed]


class Scheduler:
    """Runs requests on whichever epoch is live, and runs them again on the next if that one ends."""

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
            fed = [request.feed(count, self.context) for request, count in batch]
            asked = [request for request, _ in batch if not request.unfed]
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
        """Feed every token again: a new stage needs the hidden states of all before it to fill its cache."""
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


class CacheSlots:
    """The free cache slots, and the tokens that each still holds."""

    def __init__(self, count: int) -> None:
        self._free: dict[int, list[int]] = {slot: [] for slot in range(count)}  # longest unused first

    def __bool__(self) -> bool:
        return bool(self._free)

    def take(self, prompt: Sequence[int]) -> tuple[int, int]:
        """A free slot, and how many of the prompt's tokens it holds. The last is always left to run.

        A slot that shares only a little, such as a system prompt, is kept for its own conversation.
        """
        shared = {slot: _common(tokens, prompt) for slot, tokens in self._free.items()}
        close = [slot for slot, tokens in self._free.items() if tokens and 2 * shared[slot] >= len(tokens)]
        empty = [slot for slot, tokens in self._free.items() if not tokens]
        slot = max(close, key=shared.__getitem__) if close else [*empty, *self._free][0]
        del self._free[slot]
        return slot, min(shared[slot], len(prompt) - 1)

    def give_back(self, slot: int, tokens: list[int]) -> None:
        """Free a slot. Its last steps may still be under way, as stages run steps in order."""
        self._free[slot] = tokens

    def forget(self) -> None:
        self._free = {slot: [] for slot in self._free}


def _common(ours: Sequence[int], theirs: Sequence[int]) -> int:
    differing = (index for index, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(ours), len(theirs)))


def draw(seed: int, position: int) -> float:
    """The random number for a position: the same whichever stages compute it, and in whichever epoch."""
    return (int.from_bytes(hashlib.sha256(f"{seed}:{position}".encode()).digest()[:8], "big") >> 11) / 2**53


def next_batch(
    running: Sequence[ScheduledRequest], stages: int, *, may_decode: bool
) -> list[tuple[ScheduledRequest, int]]:
    """Requests with how many positions of each to run. `running` has the longest waiting first.

    Decoding requests go in as many batches as there are stages: fewer would leave a stage idle, and more
    would read the weights more often. What room is left goes to prompts.
    """
    share = math.ceil(sum(request.unfed <= 1 for request in running) / stages) if may_decode else 0
    batch = [(request, 1) for request in running if request.unfed == 1][: min(share, PREFILL_CHUNK)]
    prompts = [request for request in running if request.unfed > 1]
    if prompts:
        room = min(
            _chunk(sum(len(request.tokens) for request in prompts), stages), PREFILL_CHUNK - len(batch)
        )
        for request in prompts:
            if count := min(request.unfed, room):
                batch.append((request, count))
                room -= count
    return batch


def _chunk(length: int, stages: int) -> int:
    """Prompt tokens for one step. Stages idle while the first chunk fills the pipeline, so it is small."""
    if stages == 1:
        return PREFILL_CHUNK
    return max(1, length // (_CHUNKS_PER_HOP * (stages - 1) * SHORTEST_CHUNK)) * SHORTEST_CHUNK
