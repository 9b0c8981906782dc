"""Splits an answer into reasoning, content and tool calls while it is written.

The result does not depend on how the text is cut. What looks like a call and is none stays content.

Calls in JSON have a parser of ours: that of transformers gives a call only once it is whole, and ends one at
a marker inside a string.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Generator, Iterator
from typing import Literal, NamedTuple, Protocol

from pydantic_core import from_json, to_json

from .syntax import CHANNELS, FUNCTION_NAME, CallSyntax, Reasoning

_LONGEST_HEADER = 400
_RECIPIENT = re.compile(rf"to=(?:functions\.)?({FUNCTION_NAME})")

Kind = Literal["reasoning", "content", "call", "arguments"]


class Delta(NamedTuple):
    """More text of one kind. A `call` begins one and has its whole name; `arguments` go on with the last."""

    kind: Kind
    text: str


class Parser(Protocol):
    def push(self, text: str) -> Iterator[Delta]: ...

    def finish(self, *, cut: bool) -> Iterator[Delta]:
        """What was held back. `cut` means that a limit ended the answer, and not the model."""


def whole_call(call: object) -> list[Delta]:
    """The deltas of a parsed call, or none if it has another shape."""
    if not isinstance(call, dict) or not isinstance(name := call.get("name"), str) or not name:
        return []
    arguments = call.get("arguments", call.get("parameters")) or {}
    text = arguments if isinstance(arguments, str) else to_json(arguments).decode()
    return [Delta("call", name), Delta("arguments", text)]


def _split(text: str, markers: Collection[str]) -> tuple[str, str, bool]:
    """The text before the first marker, the rest, and whether a marker was found.

    Without one, the rest is an end that may yet become one. White space before either belongs to the rest.
    """
    found = [at for marker in markers if (at := text.find(marker)) >= 0]
    held = (size for marker in markers for size in range(len(marker)) if text.endswith(marker[:size]))
    end = min(found) if found else len(text) - max(held, default=0)
    before = text[:end].rstrip() if markers else text
    return before, text[len(before) :], bool(found)


class Plain:
    """Everything is content."""

    def push(self, text: str) -> Iterator[Delta]:
        yield Delta("content", text)

    def finish(self, *, cut: bool) -> Iterator[Delta]:
        yield from ()


class Thinking:
    """Takes the reasoning from an answer's start, and hands the rest to another parser."""

    def __init__(self, markers: Reasoning, rest: Parser, *, inside: bool) -> None:
        self._markers, self._rest = markers, rest
        self._state = "inside" if inside else "before"
        self._held = ""
        self._trims = inside  # white space after a marker

    def push(self, text: str) -> Iterator[Delta]:
        text, self._held = self._held + text, ""
        opening, closing = self._markers.opening, self._markers.closing
        if self._state == "before":
            if text.lstrip().startswith(opening):
                text, self._state, self._trims = text.lstrip()[len(opening) :], "inside", True
            elif opening.startswith(text.lstrip()):
                self._held = text
                return
            else:
                self._state = "after"
        if self._state == "inside":
            thought, text, closed = _split(text, [closing])
            yield Delta("reasoning", self._trimmed(thought))
            if not closed:
                self._held = text
                return
            text, self._state, self._trims = text.partition(closing)[2], "after", True
        yield from self._rest.push(self._trimmed(text))

    def finish(self, *, cut: bool) -> Iterator[Delta]:
        if self._state == "inside":
            yield Delta("reasoning", self._trimmed(self._held.rstrip()))
        else:
            yield from self._rest.push(self._held)
        yield from self._rest.finish(cut=cut)

    def _trimmed(self, text: str) -> str:
        if self._trims:
            text = text.lstrip()
            self._trims = not text
        return text


class JsonCalls:
    """Finds calls whose arguments are JSON, and passes the arguments on as they are written.

    `only_first` is for an answer that is JSON itself, in whose strings a marker means nothing.
    """

    def __init__(self, syntax: CallSyntax, names: Collection[str], *, only_first: bool) -> None:
        self._syntax, self._names = syntax, names
        self._header = re.compile(syntax.header + r"\s*\{\Z")
        self._first_markers = [marker or "{" for marker in syntax.markers]
        self._markers = [] if only_first else [marker for marker in syntax.markers if marker]
        self._held = ""  # neither passed on nor known to be part of a call
        self._calling = False  # a marker has come
        self._called = False  # and a call since
        self._any_call = False
        self._depth = 0  # of braces
        self._in_string = self._escaped = False
        self._named = False  # the open object's call has been passed on
        self._arguments_at: int | None = None  # the depth at which the open arguments began

    def push(self, text: str) -> Iterator[Delta]:
        while text:
            text = yield from (self._read_calls(text) if self._calling else self._read_content(text))

    def finish(self, *, cut: bool) -> Iterator[Delta]:
        held = self._held.lstrip(" \n],;") if self._called else self._held
        is_syntax = self._named or (self._any_call and self._syntax.end.startswith(held.strip()))
        yield Delta("content", "" if is_syntax else held)

    def _read_content(self, text: str) -> Generator[Delta, None, str]:
        text, self._held = self._held + text, ""
        start = text.lstrip()
        if start.startswith(tuple(self._first_markers)):
            before, rest, self._calling = "", text, True
        elif any(marker.startswith(start) for marker in self._first_markers):
            before, rest = "", text
        else:
            self._first_markers = []
            before, rest, self._calling = _split(text, self._markers)
        yield Delta("content", before)
        if self._calling:
            self._first_markers = []
            return rest
        self._held = rest
        return ""

    def _read_calls(self, text: str) -> Generator[Delta, None, str]:
        """Returns the text after the calls, if they end in it."""
        arguments = ""
        for at, char in enumerate(text, 1):
            if self._arguments_at is None:
                self._held += char
            else:
                arguments += char
            if self._in_string:
                self._in_string = self._escaped or char != '"'
                self._escaped = not self._escaped and char == "\\"
            elif char == '"' and self._depth:
                self._in_string = True
            elif char == "{":
                if name := self._name_before_arguments():
                    yield Delta("call", name)
                    arguments, self._arguments_at, self._named = char, self._depth, True
                self._depth += 1
            elif char == "}" and self._depth:
                self._depth -= 1
                if self._depth == self._arguments_at:
                    yield Delta("arguments", arguments)
                    arguments, self._arguments_at = "", None
                if not self._depth:
                    yield from self._close_object()
            elif not self._depth and self._syntax.end and self._held.endswith(self._syntax.end):
                yield from self._leave_calls("" if self._called else self._held)
            if not self._calling:
                return text[at:]
        yield Delta("arguments", arguments)
        return ""

    def _name_before_arguments(self) -> str | None:
        if self._named or self._depth > 1:
            return None
        found = self._header.search(self._held[-_LONGEST_HEADER:])
        return found["name"] if found and self._may_call(found["name"]) else None

    def _close_object(self) -> Iterator[Delta]:
        if not self._named:  # its keys come in another order, or it is no call
            try:
                call = whole_call(from_json(self._held[self._held.index("{") :]))
            except ValueError:
                call = []
            if not call or not self._may_call(call[0].text):
                yield from self._leave_calls(self._held)
                return
            yield from call
        self._held, self._named, self._called, self._any_call = "", False, True, True

    def _leave_calls(self, content: str) -> Iterator[Delta]:
        self._held, self._calling, self._called = "", False, False
        yield Delta("content", content)

    def _may_call(self, name: str) -> bool:
        """A wrong name is the client's to correct, unless only the name tells a call from an answer."""
        return name in self._names or not self._syntax.is_bare


class Harmony:
    """gpt-oss's answers: messages, each with a header that names its channel or its recipient."""

    def __init__(self, *, has_tools: bool, continues: bool) -> None:
        self._has_tools = has_tools
        self._kind: Kind | None = "content" if continues else None  # None in a header
        self._is_last = continues  # this message ends only with the answer
        self._held = ""

    def push(self, text: str) -> Iterator[Delta]:
        self._held += text
        while True:
            if self._kind is None:
                header, found, body = self._held.partition("<|message|>")
                if not found:
                    return
                self._held = body
                self._kind = yield from self._open(header)
            text, self._held, closed = _split(self._held, [] if self._is_last else [CHANNELS.closing])
            yield Delta(self._kind, text)
            if not closed:
                return
            self._kind, self._held = None, self._held.partition(CHANNELS.closing)[2]

    def finish(self, *, cut: bool) -> Iterator[Delta]:
        if self._kind:
            yield Delta(self._kind, self._held.partition("<|end|>")[0].rstrip())
        elif "<|channel|>" not in self._held and not cut:
            yield Delta("content", self._held)

    def _open(self, header: str) -> Generator[Delta, None, Kind]:
        if recipient := _RECIPIENT.search(header):
            if not self._has_tools:
                return "reasoning"
            self._is_last = True
            yield Delta("call", recipient[1])
            return "arguments"
        self._is_last = "final" in header
        return "reasoning" if "analysis" in header else "content"
