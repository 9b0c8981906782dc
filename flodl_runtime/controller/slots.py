"""The cache slots that every stage has, and which tokens each one still holds."""

from __future__ import annotations

from collections.abc import Sequence


class Slots:
    def __init__(self, count: int) -> None:
        self._free: dict[int, list[int]] = {slot: [] for slot in range(count)}  # longest unused first

    def __bool__(self) -> bool:
        return bool(self._free)

    def take(self, prompt: Sequence[int]) -> tuple[int, int]:
        """A free slot, and how many of the prompt's tokens it holds. The last is always left to run.

        A slot that shares only a little, such as a system prompt, is kept for its own conversation.
        """
        shared = {slot: _common(tokens, prompt) for slot, tokens in self._free.items()}
        close = [slot for slot, tokens in self._free.items() if tokens and 2 * shared[slot] >= len(tokens)]
        empty = [slot for slot, tokens in self._free.items() if not tokens]
        slot = max(close, key=shared.__getitem__) if close else [*empty, *self._free][0]
        del self._free[slot]
        return slot, min(shared[slot], len(prompt) - 1)

    def give_back(self, slot: int, tokens: list[int]) -> None:
        """Stages run steps in order, so a slot can be dealt out again while its last steps are under way."""
        self._free[slot] = tokens

    def forget(self) -> None:
        self._free = {slot: [] for slot in self._free}


def _common(ours: Sequence[int], theirs: Sequence[int]) -> int:
    differing = (index for index, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(ours), len(theirs)))
