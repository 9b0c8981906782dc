"""Bounds on the work of turning a request's body into a prompt, so that no request holds up the others."""

from __future__ import annotations

import asyncio
import collections
import time
from collections.abc import Callable
from typing import TypeVar

from flodl_modules.module_utils.base.findings import Refusal, refuse

MAX_CHOICES = 64
CHOICES_AT_ONCE = 16  # of one request. The prompts of all its choices may fill so many contexts.
MAX_MESSAGES = 10_000
MAX_PARTS = 10_000  # and tool calls, of all messages together
MAX_TOOLS = 1024
MAX_ITEMS = 150_000  # strings, lists and objects. The most messages, each with a name and a part, have less.
REST = 7  # times as long as a refused request's work
LONGEST_REST = 2.0
_RECEIVING = 200e6  # bytes a second of work, for what a body has cost before it is parsed

T = TypeVar("T")


def check_items(body: bytes, context: int) -> None:
    """Refuse JSON that has too many values, without building them."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in body else body
    items, commas = unescaped.count(b'"') // 2, 0
    if items <= MAX_ITEMS:
        outside = b"".join(unescaped.split(b'"')[::2])
        items, commas = items + outside.count(b"[") + outside.count(b"{"), outside.count(b",")
    if items > MAX_ITEMS:
        cause = f"The body has over {MAX_ITEMS:,} strings, lists and objects."
        raise refuse("bad-request", cause, "Send fewer messages and parts.", permanent=True)
    if commas > MAX_ITEMS + CHOICES_AT_ONCE * context:
        cause = f"The body lists over {commas:,} values, and the context holds {context} tokens."
        raise refuse("prompt-too-long", cause, "Send fewer token ids.", permanent=True)


class BodyParser:
    """Parses bodies in threads, one at a time for each class of size.

    A request waits only for others that are within four times its size. After a refusal that class pauses,
    which slows a client that keeps sending what cannot be answered.
    """

    def __init__(self, longest_context: Callable[[], int]) -> None:
        self._longest_context = longest_context
        self._turns: dict[int, asyncio.Lock] = collections.defaultdict(asyncio.Lock)

    async def parse(self, parse: Callable[[bytes], T], body: bytes) -> T:
        turn, rest = self._turns[len(body).bit_length() // 2], 0.0

        def work() -> T:
            nonlocal rest
            began = time.thread_time()
            try:
                check_items(body, self._longest_context())
                return parse(body)
            except Refusal:
                rest = min(REST * (time.thread_time() - began + len(body) / _RECEIVING), LONGEST_REST)
                raise

        await turn.acquire()
        try:
            return await asyncio.to_thread(work)
        finally:
            asyncio.get_running_loop().call_later(rest, turn.release)
