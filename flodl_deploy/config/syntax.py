"""YAML and JSON text as a tree whose scalars are still the text that was typed, each with its place.

No scalar is interpreted here: the schema says what each one is.
"""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import yaml

from flodl_modules.module_utils.base.diffs import MASK, escaped, hide_url_secrets
from flodl_modules.module_utils.base.findings import ERROR, WARNING, Finding, Refusal

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded
MAX_TEXT = 8 << 20  # characters, with aliases expanded
MAX_FILES = 32
MAX_ERRORS = 200

Keys = tuple[str | int, ...]
_TOKEN_LIKE = re.compile(r"(?<![0-9a-fA-F])[0-9a-fA-F]{28,36}(?![0-9a-fA-F])")
_NULLS = ("", "~", "null", "Null", "NULL")
_CORE = "tag:yaml.org,2002:"
_TAGS = {None, "!", "!unsafe", "!vault"} | {
    _CORE + name for name in ("str", "int", "float", "bool", "null", "map", "seq")
}
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"?|[{}\[\]]|\n|[^\s{}\[\],:"]+')
_PASTED = re.compile("[\u00a0\u200b\u202f\u2018\u2019\u201c\u201d\u3000\uff1a]")
_SURROGATE = re.compile("[\ud800-\udfff]")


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


def redact(text: str) -> str:
    """A message without anything that may be a token typed in the wrong place, or drive a terminal."""
    return escaped(hide_url_secrets(_TOKEN_LIKE.sub(MASK, text)))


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


def decode(data: bytes, file: Path, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, which YAML tells apart as JSON does, to text whose lines end in a newline."""
    try:
        text = data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        place = Place(file, error.object.count(b"\n", 0, error.start) + 1)
        cause = f"Byte 0x{error.object[error.start]:02X} is not {error.encoding.upper()} text."
        raise Unreadable(place, "file-encoding", cause, "Save the file as UTF-8.") from None
    return text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def too_deep(place: Place) -> Unreadable:
    cause = f"Values are nested more than {MAX_DEPTH} deep."
    return Unreadable(place, "file-too-deep", cause, "Look for an unclosed bracket.")


def too_many(place: Place) -> Unreadable:
    cause = f"With its aliases expanded, the file passes {MAX_VALUES:,} values or {MAX_TEXT >> 20} MiB."
    return Unreadable(
        place, "file-too-large", cause, "Check that this is the cluster file; use fewer aliases."
    )


class _Composer:
    """Builds the tree from a parser's events, and stops at the first one past a limit."""

    def __init__(self, events: Iterator[yaml.Event], file: Path, report: Report) -> None:
        self.events, self.file, self.report = events, file, report
        self.anchors: dict[str, tuple[Item, int, int, int]] = {}  # with its values, characters and depth
        self.values = self.characters = self.deepest = 0

    def place(self, event: yaml.Event) -> Place:
        return Place(self.file, event.start_mark.line + 1 if event.start_mark else 1)

    def count(self, place: Place, values: int, characters: int, depth: int) -> None:
        self.values += values
        self.characters += characters
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise too_deep(place)
        if self.values > MAX_VALUES or self.characters > MAX_TEXT:
            raise too_many(place)

    def item(self, event: yaml.Event, depth: int = 0) -> Item:
        place = self.place(event)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                cause = f"The alias *{event.anchor} names no complete anchor above it."
                raise Unreadable(place, "syntax", cause, "Define the anchor first, or quote the value.")
            item, values, characters, height = self.anchors[event.anchor]
            self.count(place, values, characters, depth + height)
            return item
        assert isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent)
        if event.tag not in _TAGS:
            cause = "The only tags that can be read are !vault, !unsafe and YAML's basic ones."
            self.report.add(place, "syntax", cause, "Quote a value that starts with !.")
        values, characters, deepest = self.values, self.characters, self.deepest
        self.deepest = depth
        self.count(place, 1, len(getattr(event, "value", "")), depth)
        if isinstance(event, yaml.ScalarEvent):
            item = _scalar(event, place)
        elif isinstance(event, yaml.SequenceStartEvent):
            item = Item([self.item(child, depth + 1) for child in self.children()], place)
        else:
            item = Item(self.entries(depth + 1), place)
        if event.anchor:
            sizes = (self.values - values, self.characters - characters, self.deepest - depth)
            self.anchors[event.anchor] = (item, *sizes)
        self.deepest = max(self.deepest, deepest)
        return item

    def children(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def entries(self, depth: int) -> dict[str, Item]:
        entries: dict[str, Item] = {}
        inherited: dict[str, Item] = {}
        for event in self.children():
            key = self.item(event, depth)
            item = replace(self.item(next(self.events), depth), place=key.place)
            name = event.value if isinstance(event, yaml.ScalarEvent) else key.value
            if not isinstance(name, str):
                fix = "Quote a value that starts with {{: it is kept as text, never templated."
                self.report.add(key.place, "syntax", "A key here is a map or a list.", fix)
            elif name == "<<" and key.style == "plain":
                for part in item.value if isinstance(item.value, list) else [item]:
                    if isinstance(part.value, dict):
                        inherited = {**part.value, **inherited}
                    else:
                        self.report.add(key.place, "syntax", "Only maps can follow <<.", "Write <<: *anchor.")
            elif name in entries:
                cause = f"{quoted(name)} is given twice; the first is on line {entries[name].place.line}."
                lone = () if isinstance(item.value, dict | list) else (name,)
                self.report.add(key.place, "duplicate-key", cause, "Keep one, or join the two.", keys=lone)
            else:
                entries[name] = item
        return {**inherited, **entries}


def _scalar(event: yaml.ScalarEvent, place: Place) -> Item:
    if _SURROGATE.search(event.value):
        raise Unreadable(
            place, "syntax", "A \\u escape here is half a character.", "Type the character itself."
        )
    if event.tag == "!vault":
        return Item(event.value, place, "vault")
    if event.style or event.tag in ("!", "!unsafe", _CORE + "str"):
        return Item(event.value, place, "quoted")
    if event.value in _NULLS:
        return Item(None, place, "plain" if event.value else "blank")
    return Item(event.value, place)


def parse_yaml(text: str, file: Path, report: Report) -> Item:
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        events = iter(yaml.parse(text, loader))
        composer = _Composer(events, file, report)
        documents = (composer.item(next(events)) for e in events if isinstance(e, yaml.DocumentStartEvent))
        filled = (document for document in documents if document.value is not None)
        first, second = next(filled, Item(None, Place(file))), next(filled, None)
    except yaml.MarkedYAMLError as error:
        raise _yaml_error(error, text, file) from None
    except yaml.YAMLError:
        found = yaml.reader.Reader.NON_PRINTABLE.search(text)
        place = Place(file, text.count("\n", 0, found.start() if found else 0) + 1)
        raise Unreadable(place, "syntax", "This line holds a control character.", "Remove it.") from None
    if second:
        raise Unreadable(
            second.place, "syntax", "A second YAML document starts here.", "Remove the --- above."
        )
    return first


def _yaml_error(error: yaml.MarkedYAMLError, text: str, file: Path) -> Unreadable:
    """PyYAML's own message quotes the line, which may hold the token."""
    lines = text.removesuffix("\n").split("\n")
    line = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(lines))
    start = error.context_mark.line + 1 if error.context_mark else line
    if "nesting depth" in str(error.problem):  # libyaml reads ahead, and has a limit of its own
        return too_deep(Place(file, line))
    cause = f"This is not valid YAML: {error.problem}"
    cause += f" ({error.context} that starts on line {start})." if start < line else "."
    fix = "Check the indentation and brackets. Quote a value that holds ': ' or starts with [, {, %, @ or *."
    if re.match(r" *\t", lines[line - 1]):
        fix = "Indent with spaces: YAML allows no tabs there."
    return syntax_error(text, Place(file, line), cause, fix)


def syntax_error(text: str, place: Place, cause: str, fix: str) -> Unreadable:
    """A parser's complaint, with a better fix where the text shows signs of having been pasted."""
    for number, line in enumerate(text.split("\n")[: place.line], 1):
        if line.startswith("```"):
            fix = f"Remove the ``` on line {number}, and the one that closes it."
        elif number >= place.line - 2 and (odd := _PASTED.search(line.partition("#")[0])):
            fix = f"Line {number} holds a {unicodedata.name(odd[0]).lower()}: type the plain character."
    return Unreadable(place, "syntax", cause, fix)


def parse_json(text: str, file: Path, report: Report) -> Item:
    if not text.strip():
        return Item(None, Place(file))
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        cause = f"This is not valid JSON: {error.msg} (column {error.colno})."
        fix = "Check the commas and quotes. For comments or trailing commas, use YAML."
        raise syntax_error(text, Place(file, error.lineno), cause, fix) from None
    except RecursionError:
        raise too_deep(Place(file)) from None
    events = _json_events(text)
    return _Composer(events, file, report).item(next(events))


def _json_events(text: str) -> Iterator[yaml.Event]:
    """Valid JSON as YAML's events, since the json module keeps neither lines nor repeated keys."""
    line = 0
    for match in _JSON_TOKEN.finditer(text):
        token, mark = match.group(), yaml.Mark("", 0, line, 0, None, 0)
        if token == "\n":
            line += 1
        elif token == "{":
            yield yaml.MappingStartEvent(None, None, True, mark)
        elif token == "[":
            yield yaml.SequenceStartEvent(None, None, True, mark)
        elif token in ("}", "]"):
            yield yaml.CollectionEndEvent(mark)
        elif token.startswith('"'):
            yield yaml.ScalarEvent(None, None, (False, True), json.loads(token), mark, style='"')
        else:
            yield yaml.ScalarEvent(None, None, (True, False), token, mark)
