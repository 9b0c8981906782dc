"""A prompt to continue, and how far that has come."""

from __future__ import annotations

import asyncio
import hashlib
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from flodl_modules.module_utils.base.findings import Refusal

from ..protocol import Sampling
from .drafts import Drafter

_GREEDY = Sampling(0, 1, 0, 0)


@dataclass
class GenerationJob:
    """A prompt and how to continue it."""

    prompt: Sequence[int]
    max_tokens: int
    stop_tokens: Collection[int]
    temperature: float
    top_p: float
    top_k: int
    seed: int | None
    cached: int = 0  # prompt tokens that were not computed for it; known with the first new token


class ScheduledRequest:
    """A job in the queue or running. After a preemption or a failover, its `tokens` are fed again."""

    def __init__(self, job: GenerationJob, seed: int, context: int) -> None:
        self.job, self._seed = job, seed
        self.tokens = array("i", job.prompt)
        self.limit = min(len(job.prompt) + job.max_tokens, context)  # of its tokens
        self.drafter: Drafter | None = None
        self.admitted = False  # ever
        self.isolated = False  # it shares no block and verifies no draft
        self.replays = 0  # epochs lost since its last token
        self.ended = False
        self.refusal: Refusal | None = None
        self.changed = asyncio.Event()

    def sampling(self, position: int) -> Sampling:
        """How to choose the token at a position."""
        job = self.job
        if not job.temperature:
            return _GREEDY
        return Sampling(job.temperature, job.top_p, job.top_k, draw(self._seed, position))

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self.replays = 0
        self.ended = token in self.job.stop_tokens or len(self.tokens) >= self.limit
        if self.drafter:
            self.drafter.follow()


def draw(seed: int, position: int) -> float:
    """The random number for a position: the same whichever stages compute it, and in whichever epoch."""
    return (int.from_bytes(hashlib.sha256(f"{seed}:{position}".encode()).digest()[:8], "big") >> 11) / 2**53
