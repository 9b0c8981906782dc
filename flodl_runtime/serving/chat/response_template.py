"""Answers parsed by transformers, from a response template: the model's own, or one for its calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from flodl_modules.module_utils.base.findings import refuse

from ...protocol import printable
from .parsers import Delta, Kind, whole_call

_CALLS = "tool_calls"
_KINDS: dict[str, Kind] = {
    "content": "content",
    **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "reasoning"),
}


def template_for_calls(field: Mapping[str, Any]) -> dict[str, Any]:
    """Its anchor is required and never used, as this template is given no prompt."""
    return {"start_anchor": "assistant", "fields": {"content": {}, _CALLS: {**field, "repeats": True}}}


class TemplateParser:
    """Passes text on as it is written, and each call once it is whole. From a broken call on, all is text."""

    def __init__(
        self, template: dict[str, Any], prompt: str, tools: Sequence[Mapping[str, Any]], *, continues: bool
    ) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        typed: list[Any] = [_with_types(tool["function"]) for tool in tools]
        self._parser: ResponseParser | None
        try:
            self._parser = ResponseParser(template, prompt, tools=typed)
        except (ValueError, KeyError) as error:
            cause = f"The model's response template cannot read this chat: {printable(error, 300)}"
            fix = "Change the messages to suit it, or send plain text to /v1/completions."
            raise refuse("chat-template-failed", cause, fix, permanent=True) from None
        self._has_tools = bool(tools)
        self._unshown = ""  # the answer since the last text or call that was passed on
        self._in_call = False
        # For each kind that has begun, the white space at its end. It is passed on only if text follows.
        self._spaces: dict[Kind, str] = {"content": ""} if continues else {}

    def push(self, text: str) -> Iterator[Delta]:
        self._unshown += text
        yield from self._read(lambda parser: parser.feed(text))

    def finish(self, *, cut: bool) -> Iterator[Delta]:
        if cut and self._in_call:  # or it could pass for a call with fewer arguments
            self._parser = None
        yield from self._read(lambda parser: parser.finalize()[1])

    def _read(self, step: Callable[[Any], list[dict[str, Any]]]) -> Iterator[Delta]:
        try:
            for event in step(self._parser) if self._parser else ():
                yield from self._deltas(event)
        except Exception:  # transformers raises many kinds, for what the model wrote and for a tool's schema
            self._parser = None
        if not self._parser:
            yield Delta("content", self._spaces.pop("content", "") + self._unshown)
            self._unshown = ""

    def _deltas(self, event: dict[str, Any]) -> Iterator[Delta]:
        kind, closes = _KINDS.get(event["field"]), event["type"] == "region_close"
        if event["field"] == _CALLS:
            self._in_call = not closes
            if closes:
                values = event["value"] if isinstance(event["value"], list) else [event["value"]]
                calls = [whole_call(value.get("function", value)) for value in values]
                if not all(calls) or not self._has_tools:
                    raise ValueError("not a call")
                self._unshown = ""
                yield from (delta for call in calls for delta in call)
        elif kind and event["type"] == "region_chunk":
            self._unshown = self._unshown.partition(event["text"])[2]
            text = self._spaces[kind] + event["text"] if kind in self._spaces else event["text"].lstrip()
            if text:
                self._spaces[kind] = text[len(text.rstrip()) :]
                yield Delta(kind, text.rstrip())


def _with_types(function: Mapping[str, Any]) -> dict[str, Any]:
    """transformers casts an argument by its schema's type, and follows no reference to find that."""
    root = function["parameters"]

    def resolved(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        if isinstance(choices := schema.get("anyOf"), list):
            return {**schema, "anyOf": list(map(resolved, choices))}
        section, _, name = str(schema.get("$ref")).removeprefix("#/").partition("/")
        return found.get(name, schema) if isinstance(found := root.get(section), dict) else schema

    properties = root["properties"] if isinstance(root.get("properties"), dict) else {}
    return {**function, "parameters": {"properties": {key: resolved(one) for key, one in properties.items()}}}
