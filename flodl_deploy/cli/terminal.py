"""Tables, diffs and bars for a terminal, and just as well for grep."""

from __future__ import annotations

import difflib
import locale
import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

WIDTH = 20


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def unified(result: Mapping[str, Any]) -> str:
    """A `prepared` diff is left out, as it only repeats the steps."""
    given = result.get("diff") or []
    lines: list[str] = []
    for diff in given if isinstance(given, list) else [given]:
        if "after" in diff:
            old, new = (diff[side].splitlines() for side in ("before", "after"))
            lines += difflib.unified_diff(old, new, diff["before_header"], diff["after_header"], lineterm="")
    # A host's file must not drive the terminal.
    return "".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) + "\n" for line in lines)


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
