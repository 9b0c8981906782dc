"""Chooses whose drafts a step verifies and how long they are, from what earlier steps have cost."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator

from flodl_modules.module_utils.model.memory import GPU_ROWS

from .batch import Batch, Running
from .cost_model import CostModel
from .drafters import Drafter
from .model_drafter import ModelDrafter


class Drafting:
    """The drafts of one epoch, whose steps have up to `chunk` positions."""

    def __init__(self, stages: int, chunk: int, *, draft_model: bool) -> None:
        self._stages, self._chunk = stages, chunk
        self._costs = CostModel()
        self.model = ModelDrafter(self._costs, chunk) if draft_model else None

    def drafter(self, one: Running, *, alone: bool) -> Drafter | None:
        """The request's own drafter, unless the draft model has left it better guesses."""
        own, model = one.request.drafter if one.request.may_draft else None, self.model
        if not (own and model and model.request is one.request and alone):
            return own
        return min(own, model, key=lambda it: self._costs.best(_odds(one, it), self._chunk)[0])

    def counts(
        self, decoders: list[Running], drafters: list[Drafter | None], decoding: int
    ) -> collections.Counter[int]:
        """The length of each draft, by its decoder's index. `decoding` counts those of other steps too."""
        if not 0 < len(drafters) < GPU_ROWS:
            return collections.Counter()
        return self._costs.choose(list(map(_odds, decoders, drafters)), decoding, self._chunk)

    def guess_count(self, one: Running, flights: collections.deque[Batch], now: float) -> int:
        """How many guesses to ask the draft model for. `one` must run alone, as others would wait."""
        if not (self.model and one.request.may_draft):
            return 0
        if any(flight.order for flight in flights):  # that of a request which has gone
            return 0
        return self.model.worth_guessing(one.request, now)

    def note_time(self, batch: Batch, computing: float, latency: float) -> None:
        lone_stage = self._stages == 1
        if batch.timed:
            self._costs.note_step(len(batch.tokens), computing if lone_stage else latency)
        if lone_stage and not batch.ahead:
            self._costs.note_round_trip(latency - computing)


def _odds(one: Running, drafter: Drafter | None) -> Iterator[float]:
    """The odds of a request's drafts, leaving out a token that is under way and its very last."""
    request = one.request
    if not drafter:
        return iter(())
    return itertools.islice(drafter.odds(), one.awaited, request.limit - len(request.tokens) - 1)
