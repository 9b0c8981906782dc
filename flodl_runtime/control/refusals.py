"""The last few hosts that a controller turned away, for /state.json."""

from __future__ import annotations

import collections
import time
from collections.abc import Iterator

from flodl_modules.module_utils.base.findings import Refusal

from ..process import log

KEPT = 8
STRANGERS_A_MINUTE = 10  # in the log, which they could otherwise flush


class Refusals:
    def __init__(self) -> None:
        self._entries: collections.deque[dict[str, str]] = collections.deque(maxlen=KEPT)
        self._strangers: collections.deque[float] = collections.deque(maxlen=STRANGERS_A_MINUTE)

    def __iter__(self) -> Iterator[dict[str, str]]:
        return iter(self._entries)

    def note(self, addr: str, refusal: Refusal, *, stranger: bool = False) -> None:
        """A host that goes on dialling is logged once."""
        finding = refusal.findings[0]
        entry = {"addr": addr, "code": finding.code, "cause": finding.cause}
        if entry not in self._entries:
            self._entries.append(entry)
            if not stranger or self._may_log_stranger():
                log.warning("Refused %s: %s [%s]", addr, finding.cause, finding.code)

    def _may_log_stranger(self) -> bool:
        now = time.monotonic()
        if len(self._strangers) == STRANGERS_A_MINUTE and now - self._strangers[0] < 60:
            return False
        self._strangers.append(now)
        return True

    def forget(self, addr: str) -> None:
        for entry in [entry for entry in self._entries if entry["addr"] == addr]:
            self._entries.remove(entry)
