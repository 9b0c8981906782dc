"""An admitted node, as the controller holds it."""

from __future__ import annotations

import time

from ..peer import Peer
from ..protocol import LOADING_SILENCE_LIMIT, SILENCE_LIMIT
from .admission import Hello


class Member(Peer):
    def __init__(self, hello: Hello) -> None:
        super().__init__()
        self.hello = hello
        self.addr = hello.addr
        self.joined_at: float | None = None  # when it had loaded
        self.gpus: list[str] = []

    @property
    def loaded(self) -> bool:
        return self.joined_at is not None

    @property
    def silence_limit(self) -> float:
        return SILENCE_LIMIT if self.loaded else LOADING_SILENCE_LIMIT

    def mark_loaded(self, gpus: list[str]) -> None:
        self.joined_at, self.gpus = self.joined_at or time.monotonic(), gpus
