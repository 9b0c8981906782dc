"""Turns requests into one epoch's steps, and the steps' results into tokens. It does no I/O.

Requests run in the order of their arrival. When blocks run out, the youngest goes back to the head of the
queue, so the oldest always moves on: a pool holds at least one whole context.
"""

from __future__ import annotations

import collections
import itertools
import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.model.memory import CACHE_BLOCK

from ...protocol import MAX_SAMPLED, SAMPLED, Guesses, Score, Step
from ..text.grammar import unsupported
from .batch import Batch, Running
from .blocks import BlockPool
from .drafters import Drafter
from .drafting import Drafting
from .jobs import ScheduledRequest
from .masks import MaskOrder

_SHORTEST_CHUNK = 60 / 256  # of the longest. Below it, reading the weights costs more than computing.
_CHUNKS_PER_HOP = 8


class Limits(NamedTuple):
    """What an epoch's stages can take."""

    stages: int
    slots: int  # requests at once
    blocks: int
    chunk: int  # positions in a step
    draft_model: bool = False  # whether the last has one
    is_paged: bool = True  # else layers keep state outside the blocks, which no other request can start from


@dataclass
class Totals:
    """Counts that outlive an epoch."""

    preemptions: int = 0
    drafted: int = 0
    accepted: int = 0
    model_drafted: int = 0  # the draft model's part of these two
    model_accepted: int = 0


class Batcher:
    """The slots, blocks and steps of one epoch. It admits requests from the head of `queue`."""

    def __init__(
        self,
        limits: Limits,
        queue: collections.deque[ScheduledRequest],
        totals: Totals,
        new_drafter: Callable[[array[int], int], Drafter] | None,
        not_finite: Callable[[], Refusal],
    ) -> None:
        self.pool = BlockPool(limits.blocks)
        self.running: dict[ScheduledRequest, Running] = {}  # oldest first
        self._limits, self._queue, self._totals = limits, queue, totals
        self._new_drafter, self._not_finite = new_drafter, not_finite
        self._slots = list(reversed(range(min(limits.slots, MAX_SAMPLED))))
        self._prefilling: Running | None = None  # the youngest, until all of its prompt is sent
        self._blocked: ScheduledRequest | None = None  # it has too few blocks, until some are given back
        self._flights: collections.deque[Batch] = collections.deque()
        self._drafting = Drafting(limits.stages, limits.chunk, draft_model=limits.draft_model)
        self._model = self._drafting.model
        self._ids = itertools.count(1)

    def next_step(self, now: float) -> Step | None:
        """A step that can start now, which the caller must send."""
        if len(self._flights) > self._limits.stages:  # one more than the stages, so the first has its next
            return None
        batch, decoders = Batch(now, len(self._flights)), self._decoders()
        self._add_prompts(batch, self._limits.chunk - len(decoders))
        drafting, alone = self._drafting, len(self.running) == 1
        may_draft = self._new_drafter and not batch.prompts
        drafters = [drafting.drafter(one, alone=alone) for one in decoders] if may_draft else []
        counts = drafting.counts(decoders, drafters, self._decoding)
        guesses = drafting.guess_count(decoders[0], self._flights, now) if decoders and alone else 0
        if (counts or guesses) and any(one.awaited for one in decoders):
            return None  # drafts would pay, and they need the token that is under way
        for at, one in enumerate(decoders):
            draft = self._draft(one, drafters[at], counts[at]) if at in counts else ()
            batch.from_model = bool(draft) and drafters[at] is self._model
            if self._model and guesses:
                batch.order = self._model.order(draft, guesses)
            batch.add(one, (SAMPLED if one.awaited else one.request.tokens[-1],), draft, asks=True)
        if not batch.runs:
            return None
        for one in batch.prompts:
            self._publish(one)
        batch.decodes, batch.drafts = bool(decoders), bool(counts or guesses)
        self._flights.append(batch)
        batch.timed = not any(flight.prompts for flight in self._flights)
        return Step(next(self._ids), batch.runs, batch.tokens, batch.copies, batch.order)

    def mask_orders(self) -> Iterator[list[MaskOrder]]:
        """Those of each step under way in turn, once the tokens that they follow have come."""
        for batch in filter(lambda it: it.masked, self._flights):
            if any(self._runs(one) and len(one.request.tokens) < at for one, at, _ in batch.masked):
                return
            masked, batch.masked = batch.masked, []
            yield [
                MaskOrder(one.request.constraint if self._runs(one) else None, at, draft)
                for one, at, draft in masked
            ]

    def take(
        self,
        tokens: Sequence[int | None],
        seconds: float,
        now: float,
        guesses: Guesses | None,
        scores: Sequence[Score],
    ) -> list[ScheduledRequest]:
        """The oldest step's result, with the last stage's time for it. Returns the requests that changed."""
        batch = self._flights[0]
        if len(tokens) != sum(len(run.sampling) for run in batch.runs) or len(scores) != batch.scores:
            raise ValueError("not the tokens and scores that the step asked for")
        self._flights.popleft()
        latency, guessing = now - batch.sent_at, guesses.seconds if guesses else 0.0
        self._drafting.note_time(batch, seconds - guessing, latency - guessing)
        changed, at, unread = [], 0, iter(scores)
        for one, positions in batch.scored:
            own = list(itertools.islice(unread, len(positions)))
            if self._runs(one) and not one.request.add_prompt_scores(positions.start, own):
                self._isolate_or_refuse(one)
                changed.append(one.request)
        for one, draft in batch.asked:
            is_scored = one.request.job.top_logprobs is not None
            own = list(itertools.islice(unread, len(draft) + 1)) if is_scored else []
            if self._runs(one):
                self._accept(one, draft, tokens[at : at + len(draft) + 1], own, from_model=batch.from_model)
                changed.append(one.request)
            at += len(draft) + 1
        if self._model and batch.order and guesses:
            self._model.take(batch.order, guesses, latency)
        return changed

    def release(self, request: ScheduledRequest) -> None:
        """Take a running request's slot and blocks. What its steps under way bring is dropped."""
        one = self.running.pop(request)
        self._publish(one)
        self.pool.close(one.table)
        self._slots.append(one.slot)
        self._blocked = None
        if one is self._prefilling:
            self._prefilling = None

    def _runs(self, one: Running) -> bool:
        return self.running.get(one.request) is one

    def _refuse(self, request: ScheduledRequest, refusal: Refusal) -> None:
        request.ended, request.refusal = True, refusal
        self.release(request)

    def _requeue(self, request: ScheduledRequest) -> None:
        self.release(request)
        self._queue.appendleft(request)

    def _publish(self, one: Running) -> None:
        tokens = one.request.tokens
        self.pool.publish(one.table, tokens, min(one.fed, len(tokens)))

    @property
    def _decoding(self) -> int:
        return len(self.running) - (self._prefilling is not None)

    def _decoders(self) -> list[Running]:
        """The requests that get a token from the next step, each with a block for it.

        They go in as many steps as there are stages: fewer would leave a stage idle, and more would read the
        weights more often. A lone stage knows the last token itself, so it gets a step ahead.
        """
        stages = self._limits.stages
        if stages == 1:
            if any(flight.drafts for flight in self._flights):
                return []
        elif sum(flight.decodes for flight in self._flights) >= stages:
            return []
        ready = [
            one
            for one in self.running.values()
            if one is not self._prefilling
            and (not one.awaited or (stages == 1 and one.fed + 1 < one.request.limit))
            and not one.lacks_mask
        ]
        share = min(math.ceil(self._decoding / stages), self._limits.chunk)
        return list(itertools.islice(filter(self._reserve_block, ready), share))

    def _reserve_block(self, one: Running) -> bool:
        """Whether it has a block for its next position, if need be from younger requests."""
        if one.request not in self.running:
            return False
        while self.pool.grow(one.table, one.fed + 1) <= one.fed:
            youngest = next(reversed(self.running))
            if youngest is one.request:
                return False
            self._requeue(youngest)
            self._totals.preemptions += 1
        return True

    def _add_prompts(self, batch: Batch, budget: int) -> None:
        """Fill up to `budget` positions with prompts: the one that is part way, then newly admitted ones."""
        while budget > 0 and (one := self._prefilling or self._admit(batch)):
            if not batch.prompts:
                budget = min(budget, one.chunk)
            part = one.request.tokens[one.fed : one.fed + budget]
            ends = one.fed + len(part) == len(one.request.tokens)
            batch.add(one, part, asks=ends)
            batch.prompts.append(one)
            self._prefilling, budget = None if ends else one, budget - len(part)

    def _admit(self, batch: Batch) -> Running | None:
        """Give the head of the queue a slot and blocks for all its tokens, unless it has to wait."""
        if not self._queue or not self._slots or (request := self._queue[0]) is self._blocked:
            return None
        tokens, job = request.tokens, request.job
        request.isolated |= not self._limits.is_paged
        prefix = self.pool.find(tokens[: request.reusable], job.cache_scope)
        if any(_computes_more_of(one, request, prefix.length) for one in batch.prompts):
            return None
        # A block is left for each that runs, or this one would soon be preempted.
        if self.pool.need(prefix, len(tokens)) + len(self.running) > self.pool.available:
            self._blocked = request
            return None
        self._queue.popleft()
        if len(tokens) == len(job.prompt):
            job.cached = min(job.cached, prefix.length) if request.admitted else prefix.length
        if self._new_drafter and not request.admitted and request.limit - len(tokens) > 2:
            request.drafter = self._new_drafter(tokens, request.limit)
        request.admitted = True
        table = self.pool.open(prefix, len(tokens), batch.copies, private=request.isolated)
        chunk = self._chunk(len(tokens) - prefix.length)
        self.running[request] = Running(request, self._slots.pop(), table, prefix.length, chunk)
        return self.running[request]

    def _chunk(self, length: int) -> int:
        """Prompt tokens for one step. Stages idle while the first one fills the pipeline, so it is small."""
        hops, longest = self._limits.stages - 1, self._limits.chunk
        shortest = math.ceil(_SHORTEST_CHUNK * longest)
        return max(1, length // (_CHUNKS_PER_HOP * hops * shortest)) * shortest if hops else longest

    def _draft(self, one: Running, drafter: Drafter | None, count: int) -> Sequence[int]:
        """Up to `count` drafted tokens, as far as free blocks allow: no request is preempted for them."""
        count = self.pool.grow(one.table, one.fed + 1 + count) - one.fed - 1
        return drafter.draft(count) if drafter and count else ()

    def _accept(
        self,
        one: Running,
        draft: Sequence[int],
        sampled: Sequence[int | None],
        scores: Sequence[Score],
        *,
        from_model: bool,
    ) -> None:
        """Add the sampled tokens, up to the first that is not the one drafted."""
        request = one.request
        one.awaited -= 1
        self._totals.drafted += len(draft)
        self._totals.model_drafted += from_model * len(draft)
        if request.constraint and request.constraint.error:
            self._refuse(request, unsupported(request.constraint.error))
            return
        for at, token in enumerate(sampled):
            if token is None:
                self._isolate_or_refuse(one)
                return
            request.add(token, scores[at] if scores else None)
            if self._model and self._model.request is request:
                self._model.follow()
            right = at < len(draft) and token == draft[at]
            one.fed += right
            self._totals.accepted += right
            self._totals.model_accepted += from_model and right
            if request.ended or not right:
                break
        if request.ended:
            self.release(request)
        elif one.fed // CACHE_BLOCK > one.table.published // CACHE_BLOCK:
            self._publish(one)

    def _isolate_or_refuse(self, one: Running) -> None:
        """After an output that is not finite, run the request again with no sharing, and refuse it then.

        Such a value spreads to earlier positions of its step, and so into prefixes that others share. It may
        thus have come from another request or a wrong draft.
        """
        request = one.request
        self.pool.forget(one.table)
        if request.isolated:
            self._refuse(request, self._not_finite())
        else:
            request.isolated, request.drafter = True, None
            self._requeue(request)


def _computes_more_of(one: Running, request: ScheduledRequest, cached: int) -> bool:
    """Whether `one` computes more of this request's start in this step, so that it pays to wait a step."""
    tokens, theirs, stop = request.tokens, one.request.tokens, cached + 1
    if one.table.private or stop > min(one.fed, request.reusable):
        return False
    if one.request.job.cache_scope != request.job.cache_scope:
        return False
    return theirs[cached] == tokens[cached] and theirs[:stop] == tokens[:stop]
