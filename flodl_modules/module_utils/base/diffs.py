"""Describes changes to users: the diffs that `--diff` prints, which never hold a secret, and short lists."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Dict, Sequence

Diff = Dict[str, str]

MASK = "********"
SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|KEY|CREDENTIALS?)(_|$)", re.IGNORECASE)
LIMIT = 64_000  # bytes of a file that are shown
NAMED = 3  # files that a step names
_PASSWORD = re.compile(r"(?<=https://)[^/\s]+(?=@)|(?<=http://)[^/\s]+(?=@)")
_VARIABLES = re.compile(
    r"^([ \t#;]*(?:Environment|SetCredential\w*)[ \t]*=[ \t\"']*\w*[=:]?)(?:.*\\\n)*.*", re.M
)


def text_of(file: Path) -> str:
    """Empty where there is no such file."""
    if not file.is_file():
        return ""
    with file.open("rb") as stream:
        return stream.read(LIMIT).decode(errors="replace")


def diff_of(name: str, before: str, after: str) -> list[Diff]:
    """One diff, or none. Whoever edited a unit may have put a secret in its variables."""
    if before == after:
        return []
    before, after = (_PASSWORD.sub(MASK, _VARIABLES.sub(rf"\1{MASK}", text)) for text in (before, after))
    return [{"before_header": name, "after_header": name, "before": before, "after": after}]


def escaped(text: str) -> str:
    """With each character that could steer a terminal written as Python escapes it."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def some(faults: Sequence[str]) -> str:
    """The first few, and how many more there are."""
    more = [f"and {len(faults) - NAMED} more"] if len(faults) > NAMED else []
    return ", ".join([*faults[:NAMED], *more])
