"""A parsed file whose scalars are still the text that was typed, each with its place."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from flodl_modules.module_utils.base.findings import ERROR, WARNING, Finding, Refusal

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded
MAX_TEXT = 8 << 20  # characters, with aliases expanded
MAX_FILES = 32
MAX_ERRORS = 200
MASK = "********"

Keys = tuple[str | int, ...]
_TOKEN_LIKE = re.compile(r"(?<![0-9a-fA-F])[0-9a-fA-F]{28,36}(?![0-9a-fA-F])")
_CREDENTIALS = re.compile(r"(?<=://)([^/@:\s]*):[^/\s]*@")


@dataclass(frozen=True)
class Place:
    file: Path
    line: int = 1
    label: str = ""  # stands for both where a value came from no file

    def __str__(self) -> str:
        return self.label or f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Item:
    value: dict[str, Item] | list[Item] | str | None = field(repr=False)
    place: Place
    # plain: unquoted, so it may be a number. blank: a key with nothing after it.
    style: Literal["plain", "quoted", "blank", "vault"] = "plain"


class Report:
    """The findings of one load, in the order of the files."""

    def __init__(self) -> None:
        self._found: dict[Finding, Place] = {}
        self._keys: dict[Finding, Keys] = {}

    def add(
        self, place: Place, code: str, cause: str, fix: str, severity: str = ERROR, keys: Keys = ()
    ) -> None:
        """`keys` lead to the one setting at fault, where there is one."""
        finding = Finding(code, f"{place}: {redact(cause)}", redact(fix), severity)
        self._found.setdefault(finding, place)
        self._keys.setdefault(finding, keys)

    def excuse(self, is_harmless: Callable[[str, Keys], bool]) -> tuple[Finding, ...]:
        """If every error is harmless, by its code and keys, make warnings of them. Returns them as errors."""
        errors = tuple(finding for finding in self.findings() if finding.severity == ERROR)
        if not all(self._keys[error] and is_harmless(error.code, self._keys[error]) for error in errors):
            return ()
        for error in errors:
            self._found[replace(error, severity=WARNING)] = self._found.pop(error)
        return errors

    def findings(self) -> tuple[Finding, ...]:
        return tuple(sorted(self._found, key=lambda f: (str(self._found[f].file), self._found[f].line)))

    def raise_errors(self) -> None:
        errors = [finding for finding in self.findings() if finding.severity == ERROR]
        if len(errors) > MAX_ERRORS:
            cause = f"{self._found[errors[MAX_ERRORS]]}: Faults past the first {MAX_ERRORS} are not listed."
            errors[MAX_ERRORS:] = [Finding("too-many-faults", cause, "Check that this is the cluster file.")]
        if errors:
            raise Refusal(errors, permanent=True)


class Unreadable(Exception):
    """A file that cannot be parsed any further."""

    def __init__(self, place: Place, code: str, cause: str, fix: str) -> None:
        super().__init__(code)
        self.finding = (place, code, cause, fix)


def hide_passwords(text: str) -> str:
    return _CREDENTIALS.sub(rf"\1:{MASK}@", text)


def redact(text: str) -> str:
    """A message without anything that may be a token typed in the wrong place, or drive a terminal."""
    text = hide_passwords(_TOKEN_LIKE.sub(MASK, text))
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(text: str) -> str:
    text = redact(text[:1000])
    return f"'{text}'" if len(text) <= 80 else f"'{text[:77]}...'"


def dotted(keys: Keys) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")


def merge(lower: Item, upper: Item) -> Item:
    """Maps recurse, the rest replaces, and null deletes. A null with nothing to delete stays."""
    if not (isinstance(lower.value, dict) and isinstance(upper.value, dict)):
        return upper
    entries = dict(lower.value)
    for key, item in upper.value.items():
        if key not in entries:
            entries[key] = item
        elif item.value is None and not (key.startswith("token") and item.style == "blank"):
            del entries[key]  # a blank token is kept to be refused: it is often an unfilled template
        else:
            entries[key] = merge(entries[key], item)
    return Item(entries, upper.place)
