"""Ending text at a stop string, however the tokens cut it."""

from __future__ import annotations

from collections.abc import Iterable


class StopStrings:
    """Passes text on, but holds back an end that may yet become a stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.found = False

    def push(self, piece: str, *, last: bool = False) -> str:
        text = self._held + piece
        # The one that is complete first wins, so that the answer does not depend on the size of the pieces.
        spans = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if spans:
            self.found, self._held = True, ""
            return text[: min(spans)[1]]
        safe = len(text) if last else next(at for at in range(len(text) + 1) if self._may_stop(text[at:]))
        self._held = text[safe:]
        return text[:safe]

    def _may_stop(self, end: str) -> bool:
        return not end or any(stop.startswith(end) for stop in self._stops)
