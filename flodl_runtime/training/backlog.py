"""The lines that a host's ranks have printed, until the controller has logged them."""

from __future__ import annotations

import collections
import itertools
import json
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from ..protocol import MAX_MESSAGE, Message

KEPT_BYTES = 8 << 20
_MESSAGE_BYTES, _LINE_OVERHEAD = MAX_MESSAGE - 1024, 64


class _Line(NamedTuple):
    number: int
    at: float
    rank: int | None
    text: str
    run: str
    size: int  # in a message


class Backlog:
    """It never makes a rank wait: when it is full, the oldest lines go, and the run's log says so."""

    def __init__(self) -> None:
        self._lines: collections.deque[_Line] = collections.deque()
        self._size = self._added = self._sent = self._logged = 0
        self._turn = threading.Lock()

    def add(self, run: str, rank: int | None, lines: list[str]) -> None:
        at = round(time.time(), 3)
        with self._turn:
            for text in lines:
                self._added += 1
                size = len(json.dumps(text)) + _LINE_OVERHEAD
                self._lines.append(_Line(self._added, at, rank, text, run, size))
                self._size += size
            while self._size > KEPT_BYTES:
                self._size -= self._lines.popleft().size

    def acknowledge(self, number: int) -> None:
        with self._turn:
            self._logged = max(self._logged, number)
            while self._lines and self._lines[0].number <= number:
                self._size -= self._lines.popleft().size

    def rewind(self) -> None:
        """For a new connection: what was sent on the last may not have arrived."""
        self._sent = self._logged

    def unsent(self) -> Iterator[Message]:
        """The fields of as many `output` messages as it takes."""
        with self._turn:
            lines = list(itertools.islice(reversed(self._lines), self._added - self._sent))[::-1]
            missed, self._sent = self._added - self._sent - len(lines), self._added
        if missed and lines:
            text = f"Up to {missed} lines are missing here: they came faster than the controller took them."
            first = lines[0]
            lines.insert(0, _Line(first.number - 1, first.at, None, text, first.run, 2 * len(text)))
        batch: list[_Line] = []
        size = 0
        for line in lines:
            if batch and (line.run != batch[0].run or size + line.size > _MESSAGE_BYTES):
                yield _message(batch)
                batch, size = [], 0
            batch.append(line)
            size += line.size
        if batch:
            yield _message(batch)


def _message(lines: list[_Line]) -> Message:
    return {"run": lines[0].run, "lines": [line[:4] for line in lines]}
