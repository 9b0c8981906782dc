"""An admitted node, as the controller holds it."""

from __future__ import annotations

import time
from dataclasses import dataclass

from ..control import clock
from ..control.member import Member
from ..protocol import LOADING_SILENCE_LIMIT, Message, Offer, Vitals, printable
from .admission import StageHello
from .assignment import Range

_SMOOTHING = 0.1


@dataclass
class Pace:
    """How a node's steps have gone of late."""

    steps: int = 0
    busy_seconds: float = 0.0
    step_ms: float | None = None
    hop_ms: float | None = None

    def note(self, seconds: float, hop: float | None) -> None:
        self.steps += 1
        self.busy_seconds += seconds
        self.step_ms = _blend(self.step_ms, seconds * 1000)
        if hop is not None:
            self.hop_ms = _blend(self.hop_ms, hop * 1000)


def _blend(mean: float | None, value: float) -> float:
    return value if mean is None else mean + _SMOOTHING * (value - mean)


class StageMember(Member):
    def __init__(self, hello: StageHello, heartbeat: float, steady_at: float) -> None:
        super().__init__(hello.addr, hello.instance)
        self.hello = hello
        self.addr = hello.addr
        self.heartbeat = heartbeat
        self.steady_at = steady_at  # from when it may take another's place
        self.assigned: Range | None = None
        self.joined_at: float | None = None  # when it had first loaded
        self.gpus: list[str] = []
        self.kernel: str | None = None
        self.offer: Offer | None = None
        self.vitals = Vitals()
        self.vitals_at = 0.0
        self.pace = Pace()
        self._loaded: Range | None = None
        self._orders = 0

    @property
    def loaded(self) -> bool:
        return self._loaded is not None

    @property
    def steady(self) -> bool:
        return clock.now() >= self.steady_at

    @property
    def silence_limit(self) -> float:
        return self.heartbeat if self.joined_at else max(self.heartbeat, LOADING_SILENCE_LIMIT)

    def assign(self, layers: Range | None) -> None:
        if layers and layers != self.assigned:
            self.assigned, self._loaded = layers, None
            self._orders += 1
            self.send("assign", layers=layers, order=self._orders)

    def mark_loaded(self, message: Message) -> None:
        """A node answers every order, and only its answer to the last one counts."""
        if message["order"] == self._orders:
            self._loaded, self.joined_at = self.assigned, self.joined_at or time.monotonic()
            self.gpus = [printable(name) for name in message["gpus"]]
            self.kernel = printable(message["kernel"], 200)
