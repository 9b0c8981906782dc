"""A prompt to continue, and how far that has come."""

from __future__ import annotations

import asyncio
import hashlib
import math
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from flodl_modules.module_utils.base.findings import Refusal

from ...protocol import Extras, Penalties, Sampling, Score
from ..text.grammar import Grammar
from .drafters import Drafter
from .masks import Constraint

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
    min_tokens: int = 0  # before which no stop token is chosen
    grammar: Grammar | None = None
    top_logprobs: int | None = None  # with None, its new tokens get no logprobs
    scores_prompt: bool = False
    cache_scope: str = ""
    pinned: bool = False  # it tests one copy of the model, so no other may finish it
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
        self.constraint = Constraint(job.grammar, self.tokens) if job.grammar else None
        penalties = job.logit_bias, job.repetition_penalty != 1, job.frequency_penalty, job.presence_penalty
        self._penalized = any(penalties) or job.min_tokens > 0
        self._plain = not (self._penalized or job.grammar or job.scores_prompt) and job.top_logprobs is None
        if job.scores_prompt:
            job.prompt_logprobs[:] = [Logprob(job.prompt[0], None, ())]

    @property
    def _scoring(self) -> bool:
        return self.job.scores_prompt and len(self.job.prompt_logprobs) < len(self.job.prompt)

    @property
    def may_draft(self) -> bool:
        """Not while its grammar is slow, as a whole step would wait for the masks of its drafts."""
        return self.drafter is not None and not (self.constraint and self.constraint.is_slow)

    @property
    def reusable(self) -> int:
        """How many of its tokens may come from the cache, which holds no logits."""
        if self.isolated:
            return 0
        return (len(self.job.prompt_logprobs) if self._scoring else len(self.tokens)) - 1

    def sampling(self, position: int) -> Sampling:
        """How to choose the token at a position."""
        job = self.job
        if not job.temperature:
            return _GREEDY
        return Sampling(job.temperature, job.top_p, job.top_k, draw(self._seed, position), job.min_p)

    def extras(self, start: int, stop: int, *, asks: bool, first: bool) -> Extras | None:
        """For a run of these positions. It `asks` for a token, perhaps as the `first` since its admission."""
        if self._plain:
            return None
        job, penalized = self.job, asks and self._penalized
        targets = list(job.prompt[start + 1 : stop + 1]) if self._scoring else []
        if not (asks or targets):
            return None
        penalties = self._penalties() if penalized and first else None
        return Extras(targets, job.top_logprobs, asks and bool(self.constraint), penalized, penalties)

    def _penalties(self) -> Penalties:
        job = self.job
        return Penalties(
            biased=list(job.logit_bias),
            biases=list(job.logit_bias.values()),
            repetition=job.repetition_penalty,
            frequency=job.frequency_penalty,
            presence=job.presence_penalty,
            start=len(job.prompt),
            prompt=list(set(job.prompt)) if job.repetition_penalty != 1 else [],
            answer=self.tokens[len(job.prompt) :].tolist(),
            stop_tokens=list(job.stop_tokens) if job.min_tokens else [],
            min_tokens=job.min_tokens,
        )

    def add_prompt_scores(self, position: int, scores: Sequence[Score]) -> bool:
        """Take those of the prompt's tokens from a position on, and say whether they are finite."""
        known, prompt = self.job.prompt_logprobs, self.job.prompt
        if not all(math.isfinite(own + sum(others)) for own, _, others in scores):
            return False
        for score in scores[len(known) - position :]:  # after a failover, some come a second time
            known.append(_logprob(prompt[len(known)], score))
        return True

    def add(self, token: int, score: Score | None) -> None:
        if score:
            self.job.logprobs.append(_logprob(token, score))
        self.tokens.append(token)
        self.replays = 0
        self.ended = token in self.job.stop_tokens or len(self.tokens) >= self.limit
        if self.drafter:
            self.drafter.follow()


def _logprob(token: int, score: Score) -> Logprob:
    return Logprob(token, score[0], tuple(zip(score[1], score[2], strict=True)))


def draw(seed: int, position: int) -> float:
    """The random number for a position: the same whichever stages compute it, and in whichever epoch."""
    return (int.from_bytes(hashlib.sha256(f"{seed}:{position}".encode()).digest()[:8], "big") >> 11) / 2**53
