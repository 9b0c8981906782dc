"""Works out which tokens a grammar allows next, in threads, while the stages compute the step that needs it.

A mask has a bit for each token. A step leaves without its masks, and the last stage waits for them only once
it has the logits.

A lone stage can so run a step ahead, and no stage needs the tokenizer or a grammar's memory.
"""

from __future__ import annotations

import asyncio
import re
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLMatcher

from ...protocol import MaskTable
from ..text.grammar import Grammar, explained

SLOW = 0.005  # seconds of CPU time for one mask, past which other requests no longer wait for it
_FADING = 0.8  # of that time, for each later token
# A number ends at so many digits of its fraction, its exponent or its whole part, or it might never.
_LONG_NUMBER = re.compile(rb"(\.\d{24,}|\d[eE][+-]?\d{3,}|\d{80})\Z")
_TAIL = 96  # bytes

_in_order = ThreadPoolExecutor(1, "masks")
_aside = ThreadPoolExecutor(1, "slow-masks")


class Constraint:
    """One request's place in its grammar. `tokens` are the request's, which grow in place."""

    def __init__(self, grammar: Grammar, tokens: array[int]) -> None:
        self.error = ""  # why the grammar cannot go on; its masks then allow anything
        self.ready = 0  # the position whose mask was worked out last
        self._grammar, self._tokens, self._read = grammar, tokens, len(tokens)
        self._matcher: LLMatcher | None = None
        self._mask, self._tail, self._seconds = b"", b"", 0.0
        self._lock = threading.Lock()

    @property
    def is_slow(self) -> bool:
        return self._seconds > SLOW

    def masks(self, position: int, draft: Sequence[int] = ()) -> list[bytes | None]:
        """For the token at a position, and for the one after each of a draft's. None where any will do."""
        found: list[bytes] = []
        with self._lock:
            began, is_new = time.thread_time(), position > self.ready
            try:
                if position >= self.ready and not self.error:  # else it is for a step that was dropped
                    found = [self._advance(position), *self._after(draft)]
            except ValueError as error:
                self.error = explained(str(error))
            if is_new:
                seconds = (time.thread_time() - began) / max(1, len(found))
                self._seconds, self.ready = max(seconds, _FADING * self._seconds), position
        return [*found, *[None] * (1 + len(draft) - len(found))]

    def _advance(self, position: int) -> bytes:
        if position > self.ready:
            self._matcher = self._matcher or self._grammar.matcher()
            new, self._read = self._tokens[self._read : position].tolist(), position
            self._mask, self._tail = self._take(self._matcher, self._tail, new)
        return self._mask

    def _after(self, draft: Sequence[int]) -> list[bytes]:
        """The masks up to a draft's first token that is not allowed, or that ends the answer."""
        found, matcher, mask, tail = [], None, self._mask, self._tail
        for token in draft:
            if token in self._grammar.ends or not _allows(mask, token):
                break
            assert self._matcher
            matcher = matcher or self._matcher.deep_copy()  # not every grammar can be rolled back
            mask, tail = self._take(matcher, tail, [token])
            found.append(mask)
        return found

    def _take(self, matcher: LLMatcher, tail: bytes, tokens: list[int]) -> tuple[bytes, bytes]:
        """Move a matcher on. Returns its mask, and the end of its text, which was `tail` before."""
        vocabulary, ends = self._grammar.compiler.vocabulary, self._grammar.ends
        matcher.consume_tokens(tokens)
        mask, complete = bytearray(matcher.compute_bitmask()), matcher.is_accepting()
        if matcher.is_error() or (matcher.is_stopped() and not complete):
            raise ValueError(matcher.get_error() or "no token can follow")
        for end in ends if complete else ():  # llguidance knows of only one
            if end < vocabulary.vocab_size:
                mask[end // 8] |= 1 << end % 8
        tail = (tail + vocabulary.decode_bytes(tokens))[-_TAIL:]
        if tail[-1:].isdigit() and _LONG_NUMBER.search(tail):
            quote, *closing = (_allows(mask, vocabulary.greedy_tokenize(one)[0]) for one in '",]}')
            if not quote and (complete or any(closing)):  # so it is no string, and may end here
                digits = np.frombuffer(self._grammar.compiler.digits, np.uint8)
                return (np.frombuffer(mask, np.uint8) & ~digits).tobytes(), tail
        return bytes(mask), tail


def _allows(mask: bytes | bytearray, token: int) -> bool:
    return token < 8 * len(mask) and bool(mask[token // 8] >> token % 8 & 1)


class MaskOrder(NamedTuple):
    """The masks that one run needs. It has no constraint once its request has left the step."""

    constraint: Constraint | None
    position: int
    draft: Sequence[int]

    def masks(self) -> list[bytes | None]:
        if not self.constraint:
            return [None] * (1 + len(self.draft))
        return self.constraint.masks(self.position, self.draft)


class Masker:
    """Makes the masks of one epoch's steps, and hands them to `send` in order, on the event loop."""

    def __init__(self, send: Callable[[list[Any]], None]) -> None:
        self._send, self._table = send, MaskTable()

    def submit(self, orders: Sequence[MaskOrder]) -> None:
        """Start on those of the next step that has any."""
        loop = asyncio.get_running_loop()

        def work() -> None:
            loop.call_soon_threadsafe(
                self._send, [self._table.pack(mask) for one in orders for mask in one.masks()]
            )

        loop.run_in_executor(_in_order, work)  # its future logs any error


def prepare(constraint: Constraint, position: int, then: Callable[[], None]) -> None:
    """Work a slow grammar's mask out before its step is made, in a thread that no step waits for."""
    work = asyncio.get_running_loop().run_in_executor(_aside, constraint.masks, position)
    work.add_done_callback(lambda _: then())
