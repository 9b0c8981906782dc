"""The last few hosts that a controller turned away, for /state.json."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from flodl_modules.module_utils.findings import Refusal

from .process import log

KEPT = 8


class Refusals:
    def __init__(self) -> None:
        self._entries: collections.deque[dict[str, str]] = collections.deque(maxlen=KEPT)

    def __iter__(self) -> Iterator[dict[str, str]]:
        return iter(self._entries)

    def note(self, addr: str, refusal: Refusal) -> None:
        """A host that goes on dialling is logged once."""
        finding = refusal.findings[0]
        entry = {"addr": addr, "code": finding.code, "cause": finding.cause}
        if entry not in self._entries:
            self._entries.append(entry)
            log.warning("Refused %s: %s [%s]", addr, finding.cause, finding.code)

    def forget(self, addr: str) -> None:
        for entry in [entry for entry in self._entries if entry["addr"] == addr]:
            self._entries.remove(entry)
