"""Decides when the last stage's draft model guesses, and keeps its guesses for the next step."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator, Sequence

from ...protocol import DraftOrder, Guesses, common_start
from .cost_model import LEAST_GAIN, CostModel, Timing
from .jobs import ScheduledRequest

MAX_GUESSES = 8
_PRIOR, _PRIOR_WEIGHT, _MEMORY = 0.7, 4, 48  # the chance of a guess until it is measured; weights in tokens
_FEW_TOKENS = 12  # the draft model reads so many about as fast as one
_FIRST_CHUNK = 32  # tokens by which its reading is timed, before it is given more
_FIRST_TOKENS = 4  # of an answer, which show whether it repeats the prompt
_FADING = 0.8  # for each step, so that an edit's short gaps in the other drafts do not call the model in
_SHORTEST_ANSWER = 64  # tokens that an answer is expected to go on for, on top of as many as it has
_PAUSE = 30  # once it does not pay, it rests for this many times as long as its last ten steps took


class ModelDrafter:
    """The `Drafter` for an epoch's draft model, whose cache holds one request at a time.

    A step carries an order, and its result brings the guesses that follow its tokens. So they cost no round
    trip. The model is told what it has missed only when it is next asked, and costs nothing until then.
    """

    def __init__(self, costs: CostModel, chunk: int) -> None:
        self.request: ScheduledRequest | None = None
        self._costs, self._chunk = costs, chunk
        self._tokens = array("i")  # that request's
        self._known = 0  # how many of them the model has read
        self._guesses: list[int] = []  # those that follow them
        self._own_rate = 0.0  # the tokens a second that the request's own drafts were lately expected to give
        self._reset_estimates()

    def _reset_estimates(self) -> None:
        """Start from optimistic estimates, so that the model is tried and measured."""
        self._chance, self._weight = _PRIOR, _PRIOR_WEIGHT
        self._guessing, self._reading = Timing(), Timing()  # the time of a token; the latter among many
        self._spent, self._retry_at = 0.0, math.inf

    def follow(self) -> None:
        if self._guesses:
            right = self._guesses[0] == self._tokens[-1]
            self._weight = min(self._weight + 1, _MEMORY)
            self._chance += (right - self._chance) / self._weight
            self._guesses = self._guesses[1:] if right else []

    def odds(self) -> Iterator[float]:
        return self._odds(len(self._guesses))

    def draft(self, count: int) -> list[int]:
        return self._guesses[:count]

    def _odds(self, count: int) -> Iterator[float]:
        return (self._chance**length for length in range(1, count + 1))

    def worth_guessing(self, request: ScheduledRequest, now: float) -> int:
        """How many guesses to order with a lone request's next step. 0 unless they beat its other drafts."""
        assert request.drafter
        if request is not self.request:
            shares = self.request and self.request.job.cache_scope == request.job.cache_scope
            self._known = min(self._known, common_start(self._tokens, request.tokens)) if shares else 0
            self.request, self._tokens, self._guesses = request, request.tokens, []
            self._own_rate = 0.0
        if now >= self._retry_at:
            self._reset_estimates()
        best, left = self._costs.best, request.limit - len(request.tokens) - 2
        answered = len(request.tokens) - len(request.job.prompt)
        own = 1 / best(request.drafter.odds(), self._chunk)[0]
        self._own_rate = max(own, _FADING * self._own_rate)
        if left < 1 or answered < _FIRST_TOKENS:
            return 0
        seconds, count = best(self._odds(MAX_GUESSES), self._chunk, self._guessing.seconds)
        expected = min(left, _SHORTEST_ANSWER + answered)
        seconds += max(0, len(request.tokens) - self._known - _FEW_TOKENS) * self._reading.seconds / expected
        if count and seconds * LEAST_GAIN * self._own_rate < 1:
            self._retry_at = math.inf
            return min(count, left)
        self._retry_at = min(self._retry_at, now + _PAUSE * self._spent)
        return 0

    def order(self, draft: Sequence[int], count: int) -> DraftOrder:
        """For a step that verifies `draft`. A model that is far behind only reads on, a chunk at a time."""
        assert self.request
        known, length = self._known, len(self._tokens)
        chunk = self._chunk if self._reading.seconds else min(self._chunk, _FIRST_CHUNK)
        if length - known > chunk:
            return DraftOrder(known, self._tokens[known : known + chunk].tolist(), 0, [])
        positions = range(length + 1, length + 1 + len(draft) + count)
        sampling = list(map(self.request.sampling, positions))
        return DraftOrder(known, [*self._tokens[known:], *draft], count, sampling)

    def take(self, order: DraftOrder, guesses: Guesses, step_seconds: float) -> None:
        """The answer to an order, once the request has the tokens of that step."""
        unread = len(order.tokens) - (len(order.sampling) - order.count)
        if unread > _FEW_TOKENS or not order.count:
            self._reading.note((guesses.seconds - order.count * self._guessing.seconds) / unread)
        else:
            self._guessing.note(guesses.seconds / order.count)
        self._spent = 0.9 * self._spent + step_seconds
        self._known = min(guesses.read, len(self._tokens))
        self._guesses = guesses.tokens if guesses.read == len(self._tokens) else []
