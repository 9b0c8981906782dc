"""Reads the ends of our services' logs."""

from __future__ import annotations

import collections
import contextlib

from .layout import Layout


def tail(layout: Layout, service: str, lines: int) -> str:
    log = layout.log(service)
    kept: collections.deque[str] = collections.deque(maxlen=lines)
    for file in (log.with_name(log.name + ".1"), log):
        with contextlib.suppress(FileNotFoundError), file.open(encoding="utf-8", errors="replace") as stream:
            kept.extend(stream)
    return "".join(kept).rstrip("\n")


def tails(layout: Layout, lines: int) -> dict[str, str]:
    return {log.stem: tail(layout, log.stem, lines) for log in sorted(layout.log("any").parent.glob("*.log"))}
