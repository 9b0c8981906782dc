"""A task's diffs as the text that `--diff` prints."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any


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
