"""Turning requests into steps. Each running request owns one cache slot on every stage."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import hashlib
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Iterator
from dataclasses import dataclass

from flodl_modules.module_utils.findings import refuse
from flodl_modules.module_utils.model.memory import PREFILL_CHUNK

from ..protocol import Sampling
from .cluster import Cluster
from .epoch import Epoch

MAX_WAITING = 32
DRAIN_SECONDS = 20.0


@dataclass
class Job:
    prompt: list[int]
    max_tokens: int
    stop_tokens: Collection[int]
    temperature: float
    top_p: float
    top_k: int
    seed: int | None
    cached: int = 0  # prompt tokens that a cache already held; known with the first new token


def draw(seed: int, position: int) -> float:
    """The random number for a position: the same whichever stages compute it, and in whichever epoch."""
    return (int.from_bytes(hashlib.sha256(f"{seed}:{position}".encode()).digest()[:8], "big") >> 11) / 2**53


class Scheduler:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._capacity = cluster.config.max_requests
        self._turn = asyncio.Semaphore(self._capacity)
        self._free_slots = list(reversed(range(self._capacity)))
        self._places = 0
        self._drain: tuple[int, float] = (0, 0.0)  # the epoch that it holds for, and until when

    def drain(self) -> None:
        """Take no new request until the pipeline forms anew. It lapses, in case its deploy dies."""
        self._drain = (self._cluster.epoch_number, time.monotonic() + DRAIN_SECONDS)

    @property
    def running(self) -> int:
        return self._capacity - len(self._free_slots)

    @property
    def waiting(self) -> int:
        return self._places - self.running

    def check_open(self) -> None:
        """Refuse unless a request would be served, now or after a short wait."""
        self._cluster.live_epoch()

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        """Hold a place, running or in the queue, or be refused at once."""
        if self._drain[0] == self._cluster.epoch_number and time.monotonic() < self._drain[1]:
            raise refuse("draining", "A deploy is about to restart the pipeline.", "Try again shortly.")
        if self._places >= self._capacity + MAX_WAITING:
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

    async def generate(self, job: Job) -> AsyncGenerator[int, None]:
        """The new tokens, a stop token included. The caller holds a place, and closes the generator."""
        async with self._slot() as slot:
            epoch = self._cluster.live_epoch()
            seeds = (job.seed, epoch.members[-1].hello.seed, self._cluster.config.seed, secrets.randbits(64))
            seed = next(seed for seed in seeds if seed is not None)
            position, tokens = 0, job.prompt
            for _ in range(job.max_tokens):
                how = Sampling(job.temperature, job.top_p, job.top_k, draw(seed, position + len(tokens)))
                token = await _advance(epoch, slot, position, tokens, how)
                yield token
                if token in job.stop_tokens:
                    return
                position, tokens = position + len(tokens), [token]

    @contextlib.asynccontextmanager
    async def _slot(self) -> AsyncIterator[int]:
        # Stages run steps in order, so a slot can be dealt out again while its last steps are under way.
        async with self._turn:
            slot = self._free_slots.pop()
            try:
                yield slot
            finally:
                self._free_slots.append(slot)


async def _advance(epoch: Epoch, slot: int, position: int, tokens: list[int], how: Sampling) -> int:
    """Feed tokens in chunks, as many at once as there are stages, and return the token after them."""
    under_way: collections.deque[asyncio.Future[int | None]] = collections.deque()
    for start in range(0, len(tokens), PREFILL_CHUNK):
        if len(under_way) == len(epoch.members):
            await epoch.result(under_way.popleft())
        stop = start + PREFILL_CHUNK
        under_way.append(
            epoch.submit(slot, position + start, tokens[start:stop], how if stop >= len(tokens) else None)
        )
    token = await epoch.result(under_way[-1])
    if token is None:
        narrow = [member.addr for member in epoch.members if member.hello.precision == "f16"]
        raise refuse(
            "not-finite",
            "The model's output holds infinities or NaNs.",
            f"Some models overflow f16: set precision bf16 or f32 on {', '.join(narrow)}."
            if narrow
            else "Check the checkpoint: its weights may be damaged.",
        )
    return token
