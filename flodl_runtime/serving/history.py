"""The pipeline's recent events and losses."""

from __future__ import annotations

import collections
import time
from typing import Any

from ..process import log
from .assignment import Chain, span

EVENTS_KEPT = 50
FLAP_MEMORY = 120.0
# A spare that has just connected waits this long before it may take a place, by how often its process has
# lost the connection of late. The shortest lets the others of a general outage return first.
SETTLING = (1.5, 1.5, 1.5, 5.0, 10.0, 20.0, 40.0, 60.0)


class History:
    """Recent events for /state.json, and recent losses, by which a flapping node is made to wait."""

    def __init__(self) -> None:
        self.events: collections.deque[dict[str, Any]] = collections.deque(maxlen=EVENTS_KEPT)
        self.failovers = 0
        self._losses: collections.deque[tuple[str, float]] = collections.deque(maxlen=1024)

    def note(self, kind: str, text: str) -> None:
        log.info("%s", text)
        self.events.append({"at": round(time.time(), 3), "kind": kind, "text": text})

    def note_loss(self, instance: str, text: str) -> None:
        self._losses.append((instance, time.monotonic()))
        self.note("lost", text)

    def settling(self, instance: str) -> float:
        since = time.monotonic() - FLAP_MEMORY
        flaps = sum(lost == instance and at > since for lost, at in self._losses)
        return SETTLING[min(flaps, len(SETTLING) - 1)]

    def note_change(self, before: Chain, after: Chain) -> None:
        if not before or before == after:
            return
        self.failovers += 1
        holders = {part.layers: part.addr for part in before}
        gone = ", ".join(sorted({part.addr for part in before} - {part.addr for part in after}))
        for part in after:
            took = f"{part.addr} serves layers {span(part.layers)}"
            if part.layers not in holders:
                self.note("takeover", took + (f", to do without {gone}." if gone else "."))
            elif part not in before:
                self.note("failover", f"{took} in place of {holders[part.layers]}.")
