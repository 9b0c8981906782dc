"""The grammar of a turn: reasoning, then text or JSON, or calls whose arguments fit their schemas."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..chat.syntax import CallSyntax, Reasoning
from .grammar import json_rule

_ANYTHING = "/(?s:.*)/"
_SPACE = "/[ \\n]{0,4}/"
_TOKEN = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")  # how the markers that are tokens are spelled


class TurnGrammar:
    """Collects the forms that an answer may take, and writes them in llguidance's Lark."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._tokens = added_tokens
        self._rules: list[str] = []
        self._answers: list[str] = []

    def allow_json(self, schema: Any, after: str) -> None:
        self._answers.append(f"{self._spelled(after)} content")
        self._rules.append(f"content: {json_rule(schema)}")

    def allow_text(self, syntax: CallSyntax, after: str) -> None:
        """Any text, which calls may follow."""
        markers = [marker for marker in syntax.markers if marker]
        text = self._text("TEXT", markers)
        if syntax.is_bare:
            self._rules[-1] += r" & ~/\s*\{(?s:.*)/"
        self._answers.append(f"{self._spelled(after)} {text}")
        if not after:
            self._answers += [f"{self._up_to(text, marker)} calls" for marker in markers]

    def allow_calls(self, syntax: CallSyntax, schemas: Mapping[str, Any], *, several: bool) -> None:
        """`schemas` are those of the functions' arguments, by name."""
        rules: dict[str, str] = {}  # functions often share a schema
        calls = []
        for name, schema in schemas.items():
            before, after = syntax.around_arguments(name)
            arguments = rules.setdefault(json_rule(schema), f"arguments_{len(rules)}")
            calls.append(f"{self._spelled(before)} {arguments} {self._spelled(after)}")
        separator = syntax.separator if several else None
        more = "" if separator is None else f"({self._spelled(separator)} call)*"
        self._rules += [
            f"calls: {self._spelled(syntax.opening)} call {more} {self._spelled(syntax.closing)}",
            f"call: {' | '.join(calls)}",
            *(f"{name}: {rule}" for rule, name in rules.items()),
        ]
        self._answers.append(f"{self._spelled(syntax.markers[0])} calls")

    def lark(self, reasoning: Reasoning | None, *, inside: bool) -> str:
        """With `inside`, the prompt has begun the reasoning. Otherwise the model may."""
        thought = ""
        if reasoning:
            thought = self._up_to(self._text("THOUGHT", [reasoning.closing]), reasoning.closing)
            thought += "" if reasoning.answer else f" {_SPACE}"
            thought = thought if inside else f"({self._spelled(reasoning.opening)} {thought})?"
        return "\n".join([f"start: {thought} ({' | '.join(self._answers)})", *self._rules])

    def _text(self, name: str, markers: Sequence[str]) -> str:
        """A terminal for text in which no marker is spelled out, where the parser would take it for one."""
        without = "".join(f" & ~({_ANYTHING} {_quoted(marker)} {_ANYTHING})" for marker in markers)
        self._rules.append(f"{name}: {_ANYTHING}{without}")
        return name

    def _up_to(self, text: str, marker: str) -> str:
        """Text and then a marker. Unless that begins with a token, the lexer must be told to stop at it."""
        if next(filter(None, _TOKEN.split(marker))) in self._tokens:
            return f"{text} {self._spelled(marker)}"
        name = f"up_to_{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: {text} {_quoted(marker)}")
        return name

    def _spelled(self, text: str) -> str:
        parts = filter(None, _TOKEN.split(text))
        return " ".join(
            f"<[{self._tokens[part]}]>" if part in self._tokens else _quoted(part) for part in parts
        )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
