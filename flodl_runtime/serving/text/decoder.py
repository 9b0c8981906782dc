"""An answer's text as its tokens come: whole characters only, and nothing of a stop string."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

PARTIAL = "\N{REPLACEMENT CHARACTER}"
_MOST_HELD = 32  # tokens, past which those that no later byte can change are given out
_UNFINISHED = 3  # the most bytes, and so tokens, of an unfinished character


class TextDecoder:
    """Text for one token at a time, holding back the bytes of an unfinished character.

    A token's text depends on what precedes it (a leading space is dropped at the start), so each is
    decoded together with the tokens of the piece before.
    """

    def __init__(self, tokenizer: Any, after: Sequence[int], texts: dict[int, str] | None = None) -> None:
        """`after` are the tokens before the first. `texts` keeps single tokens' text between decoders."""
        self._tokenizer, self._texts = tokenizer, {} if texts is None else texts
        tails = (list(after[-count:]) for count in range(1, 9))
        self._shown = next((tail for tail in tails if self._is_whole(self._decode(tail))), [])
        self._held: list[int] = []

    def push(self, token: int, *, last: bool = False) -> str:
        self._held.append(token)
        before, text = self._decode(self._shown), self._decode(self._shown + self._held)
        # Byte fallback blanks a whole run of bytes, shown ones too, if any part of it is invalid.
        piece = text[len(before) :] if text.startswith(before) else self._decode(self._held)
        if not last and (not piece or piece.endswith(PARTIAL)):
            if not self._decode([token] * 2):  # it never shows, so a run of them must not pile up
                self._held.pop()
            return self._flush_start() if len(self._held) > _MOST_HELD else ""
        self._shown, self._held = self._held, []
        return piece

    def flush(self) -> str:
        """What was held back, for an answer whose last token is no part of its text."""
        return self.push(self._held.pop(), last=True) if self._held else ""

    def _flush_start(self) -> str:
        """Give out most of a long run of invalid bytes, or each further one would decode them all again."""
        start, end = self._held[:-_UNFINISHED], self._held[-_UNFINISHED:]
        if self._decode(start) + self._decode(end) != self._decode(self._held):  # that cuts a character
            return ""
        self._held = start
        piece, self._held = self.flush(), end
        return piece

    def _decode(self, tokens: list[int]) -> str:
        if len(tokens) == 1 and tokens[0] in self._texts:
            return self._texts[tokens[0]]
        text = str(self._tokenizer.decode(tokens, skip_special_tokens=True))
        if len(tokens) == 1:
            self._texts[tokens[0]] = text
        return text

    @staticmethod
    def _is_whole(text: str) -> bool:
        return bool(text) and PARTIAL not in text


class StopStrings:
    """Passes text on, but holds back an end that may yet become a stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.found = False

    def push(self, piece: str, *, last: bool = False) -> str:
        if not self._stops:
            return piece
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
