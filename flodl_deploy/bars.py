"""Bars for a terminal: blocks where it takes UTF-8, and plain ASCII elsewhere."""

from __future__ import annotations

import locale
import math
import os
import sys

WIDTH = 20


def bar(start: float, stop: float, whole: float) -> str:
    """`start:stop` out of `whole`. Any part, however small, fills a cell."""
    full, empty = ("\N{FULL BLOCK}", "\N{MIDDLE DOT}") if _takes_utf8() else "#."
    first = min(WIDTH - 1, math.floor(WIDTH * start / whole + 0.5))
    last = min(WIDTH, max(first + 1, math.floor(WIDTH * stop / whole + 0.5)))
    return empty * first + full * (last - first) + empty * (WIDTH - last)


def _takes_utf8() -> bool:
    """Python writes UTF-8 even under LC_ALL=C, so the locale is asked too."""
    encodings = (sys.stdout.encoding or "", locale.getencoding())
    return all("utf" in name.lower() for name in encodings) and os.environ.get("TERM") != "dumb"
