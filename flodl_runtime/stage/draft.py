"""The draft model on the last stage: a whole small model that guesses how one request goes on.

That stage knows the new tokens first, so guesses cost no round trip. The draft has a cache of its own: in the
shared pool, every prompt would have to pass through it.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

from torch import Tensor

from ..protocol import DraftOrder, Guesses, Sampling, common_start
from . import devices
from .layers import Stage


class DraftModel:
    """Guesses tokens, with a cache of one context. `vocab` is the main model's, which may differ."""

    def __init__(self, stage: Stage, context: int, vocab: int) -> None:
        self._stage, self._context, self._vocab = stage, context, vocab
        self._cache = stage.new_cache(context)
        stage.prepare(self._cache)
        self._cached: list[int] = []
        self.guess(DraftOrder(0, [0], 2, [Sampling(0, 1, 0, 0)] * 2), [0])  # a missing kernel must fail now

    def guess(self, order: DraftOrder, sampled: Sequence[int | None]) -> Guesses:
        """Read the order's tokens, and guess on from those that its step has `sampled`."""
        began, text, accepted = time.perf_counter(), order.tokens, 0
        if order.count:
            known = len(text) - (len(sampled) - 1)
            accepted = common_start(text[known:], sampled)
            text = [*text[: known + accepted], sampled[accepted] or 0]
        read = order.position + len(text)
        # Its own guesses stay, where they were right.
        held = common_start(text[:-1], self._cached[order.position :])
        del self._cached[order.position + held :]
        tokens: list[int] = []
        unread = text[held:]
        if not order.count:
            devices.finish(self._read(unread).device)
        for how in order.sampling[accepted:][: min(order.count, max(0, self._context - read))]:
            (token,) = self._stage.sample(self._read(unread), [how])
            if token is None or token >= self._vocab:
                break
            tokens.append(token)
            unread = [token]
        return Guesses(tokens, min(read, len(self._cached)), round(time.perf_counter() - began, 6))

    def _read(self, tokens: list[int]) -> Tensor:
        """Add the tokens to the cache, and return the last one's hidden state."""
        stage = self._stage
        for start in range(0, len(tokens), stage.chunk):
            part = tokens[start : start + stage.chunk]
            x = stage.embed([min(token, stage.arch.vocab - 1) for token in part])
            x = stage.forward(x, self._cache, len(self._cached))
            self._cached += part
        return x[-1:]
