"""Adds the hosts that have left the file to a verdict."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any


def with_departed(
    rows: Iterable[Mapping[str, Any]], results: Iterable[Mapping[str, Any] | None], *, check: bool
) -> list[dict[str, Any]]:
    """`results` are the roster's tasks'. An earlier home or user of a host goes into that host's own row."""
    merged = {row["host"]: dict(row) for row in rows}
    for gone in (row for result in results for row in (result or {}).get("hosts", ())):
        name, steps = gone["host"], gone["steps"]
        told = steps if check else steps[:1] if name in merged else []
        row = merged.setdefault(name, {"host": name, "state": gone["state"], "notes": []})
        row["notes"] = [*told, *gone["notes"], *row["notes"]]
        if check:
            row.update(steps=[*steps, *row.get("steps", ())], restarts=row.get("restarts", []))
            row["state"] = "differs" if steps else row["state"]
        if "findings" in gone:
            row["warnings"] = gone["findings"]
    return list(merged.values())
