"""A prompt to continue, and how far that has come."""

from __future__ import annotations

import asyncio
import hashlib
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from flodl_modules.module_utils.base.findings import Refusal

from ..protocol import Sampling
from .drafts import Drafter
from .grammar import Grammar

_GREEDY = Sampling(0, 1, 0, 0)


class Logprob(NamedTuple):
    """A token's log-probability by the model itself: before any bias, penalty, grammar or temperature."""

    token: int
    logprob: float | None  # None only for a prompt's first token, which follows nothing
    top: Sequence[tuple[int, float]]  # the likeliest tokens in its place with theirs, the best first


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
    min_p: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    grammar: Grammar | None = None
    top_logprobs: int | None = None  # with None, its new tokens get no logprobs
    scores_prompt: bool = False
    cache_scope: str = ""
    # The scheduler fills these in, by the time that it gives the token which they come with.
    cached: int = 0  # prompt tokens that were not computed for it
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)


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
        self.cancel: Callable[[ScheduledRequest], None]  # set by the scheduler that has it now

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
