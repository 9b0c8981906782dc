"""Guesses at a request's next tokens, which the model then verifies in one step."""

from __future__ import annotations

import operator
from array import array
from collections.abc import Iterator
from typing import Protocol

import numpy as np

_FACTORS = (1_000_000_007, 433_494_437, 805_306_457, 201_326_611)  # of a hash, the latest token's first
_ORDERS = (4, 2)  # the lengths of the n-grams that are looked up
_ANSWER = 4096  # tokens of an answer that the index has room for; later ones push older ones out
# A match's level by its length, and for each level the chance that it goes on, until that is measured.
_LEVELS = (0, 1, 2, 3, *[4] * 4, *[5] * 8, 6)
_PRIORS = (0.0, 0.05, 0.2, 0.35, 0.5, 0.7, 0.85)
_PRIOR_WEIGHT, _MEMORY = 3, 32  # in tokens


class Drafter(Protocol):
    """A source of drafts for one request. It is made from the request's tokens, which grow in place."""

    def follow(self) -> None:
        """Take in the token that was just added."""

    def odds(self) -> Iterator[float]:
        """For a draft of one token, then of two and so on, the chance that all of it is right."""

    def draft(self, count: int) -> list[int]:
        """The next tokens, no more than `odds` has spoken of."""


class NgramDrafter:
    """Guesses that the text goes on as it did where its last tokens came before, in the prompt or the answer.

    Each new token shows whether the guess was right, so acceptance is measured even while no draft is sent.
    """

    def __init__(self, tokens: array[int], limit: int) -> None:
        """`limit` is the most tokens that there will be."""
        self._tokens = tokens
        self._source = 0  # the position of the token that is guessed to come next; 0 for none
        self._matched = 0  # how many tokens before it equal the last ones
        self._chances, self._weights = list(_PRIORS), [_PRIOR_WEIGHT] * len(_PRIORS)
        # By an n-gram's hash, the position after its latest occurrence. A dict would take 20 times the room.
        index = np.zeros(4 * min(limit, len(tokens) + _ANSWER) + 1, np.int32)
        known = np.array(tokens, np.int64)
        for order in _ORDERS:
            ends = np.arange(order, len(known))
            hashes = sum(known[ends - 1 - back] * _FACTORS[back] for back in range(order))
            index[hashes % len(index)] = ends
        self._index = index.data
        self._look_up()

    def follow(self) -> None:
        if self._source:
            right, level = self._tokens[self._source] == self._tokens[-1], _level(self._matched)
            self._weights[level] = min(self._weights[level] + 1, _MEMORY)
            self._chances[level] += (right - self._chances[level]) / self._weights[level]
            # After a wrong guess the source moves on too, as an edit often replaces one token.
            self._source, self._matched = self._source + 1, (self._matched + 1) * right
        self._look_up()

    def odds(self) -> Iterator[float]:
        chance, matched = 1.0, self._matched
        while self._source:
            chance *= self._chances[_level(matched)]
            matched += 1
            yield chance

    def draft(self, count: int) -> list[int]:
        found = self._tokens[self._source : self._source + count].tolist()
        return (found * -(-count // len(found)))[:count]  # a source near the end means a short loop

    def _look_up(self) -> None:
        """Move to a longer match if there is one, and index the n-grams that end here."""
        tokens, index = self._tokens, self._index
        for order in _ORDERS:
            last = tokens[-order:]
            place = sum(map(operator.mul, reversed(last), _FACTORS)) % len(index)
            end, index[place] = index[place], len(tokens)
            if self._matched < order <= end < len(tokens) and tokens[end - order : end] == last:
                self._source, self._matched = end, order


def _level(matched: int) -> int:
    return _LEVELS[min(matched, len(_LEVELS) - 1)]
