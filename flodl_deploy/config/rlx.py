"""An rlx cluster.toml as the tree of a file with one `pipeline` block."""

from __future__ import annotations

import re
import tomllib
from pathlib import Path
from typing import Any

from .syntax import (
    MAX_DEPTH,
    MAX_VALUES,
    Item,
    Keys,
    Place,
    Report,
    Unreadable,
    syntax_error,
    too_deep,
    too_many,
)

_PART = r"""(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')"""
_KEY = rf"{_PART}(?:[ \t]*+\.[ \t]*+{_PART})*+"
_HEADER = re.compile(rf"\s*(\[\[?)\s*({_KEY})\s*\]\]?\s*(?:#.*)?$")
_ASSIGNMENT = re.compile(rf"\s*({_KEY})\s*=")
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])[ \t]*+(?:{_PART}[ \t]*+\.[ \t]*+){{{MAX_DEPTH}}}", re.MULTILINE)


def parse_toml(text: str, file: Path, report: Report) -> Item:
    if found := _LONG_KEY.search(text):  # tomllib takes quadratic time over such a key
        raise too_deep(Place(file, text.count("\n", 0, found.start()) + 1))
    try:
        data = tomllib.loads(text, parse_float=str)
    except RecursionError:
        raise too_deep(Place(file)) from None
    except ValueError as error:
        found = re.search(r"at line (\d+)", str(error))
        place = Place(file, int(found[1]) if found else text.rstrip("\n").count("\n") + 1)
        fix = 'Quote text, as in layers = "0:16", and give each key once.'
        raise syntax_error(text, place, f"This is not valid TOML: {error}.", fix) from None
    lines, count = _lines_of(text), 0

    def item(value: Any, keys: Keys, line: int) -> Item:
        nonlocal count
        count += 1
        place = Place(file, lines.get(keys, line))
        if len(keys) > MAX_DEPTH:
            raise too_deep(place)
        if count > MAX_VALUES:
            raise too_many(place)
        if isinstance(value, dict):
            return Item({key: item(child, (*keys, key), place.line) for key, child in value.items()}, place)
        if isinstance(value, list):
            return Item([item(child, (*keys, i), place.line) for i, child in enumerate(value)], place)
        if isinstance(value, int) and value.bit_length() > 128:
            raise Unreadable(place, "syntax", "This number is too long.", "Give one of at most 64 bits.")
        return Item(str(value).lower() if isinstance(value, bool) else str(value), place, "quoted")

    block = {key: item(value, (key,), 1) for key, value in data.items()}
    if "node" in block and "nodes" in block:
        cause = "The file has both [[node]] and [[nodes]]."
        report.add(block["nodes"].place, "duplicate-key", cause, "Write [[node]] for each.")
    if "node" in block:
        block["nodes"] = block.pop("node")
    for ours in ("deploy", "cluster", "join"):
        if stray := block.pop(ours, None):
            cause = f"A cluster.toml has no [{ours}] table."
            report.add(stray.place, "unknown-key", cause, f"Put `{ours}:` in an fdl.deploy.yml beside it.")
    return Item({"pipeline": Item(block, Place(file))}, Place(file))


def _lines_of(text: str) -> dict[Keys, int]:
    """The line of each table and key, which tomllib does not keep. Inline values take their key's."""
    lines: dict[Keys, int] = {}
    counts: dict[Keys, int] = {}
    table: Keys = ()
    for number, line in enumerate(text.split("\n"), 1):
        if header := _HEADER.match(line):
            table = ()
            parts = _parts(header[2])
            for position, part in enumerate(parts, 1):
                table = (*table, part)
                if header[1] == "[[" and position == len(parts):
                    counts[table] = counts.get(table, -1) + 1
                if table in counts:
                    table = (*table, counts[table])
            keys = table
        elif assignment := _ASSIGNMENT.match(line):
            keys = (*table, *_parts(assignment[1]))
        else:
            continue
        for length in range(1, len(keys) + 1):
            lines.setdefault(keys[:length], number)
    return lines


def _parts(key: str) -> list[str]:
    return [part.strip("\"'") for part in re.findall(_PART, key)]
