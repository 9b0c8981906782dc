"""The body of a request to /v1/responses, and its input as a chat's messages."""

from __future__ import annotations

import itertools
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ..chat.template import Json
from .messages import Function, Parts, ResponseFormat, call_for_template, counted, counted_tools, joined
from .objects import Object, refused
from .requests import ChatOptions, Effort, GenerationRequest

_NOTHING_STORED = "No response is stored here: send the whole conversation in input."
_NEEDED = {
    "message": {"role", "content"},
    "function_call": {"call_id", "name"},
    "function_call_output": {"call_id", "output"},
    "reasoning": set(),
}
_UNUSED = {"role": "assistant", "content": [], "call_id": "", "name": "", "output": []}


class Item(Object):
    harmless = frozenset({"id", "status", "phase", "summary", "encrypted_content", "parsed_arguments"})
    type: Literal["message", "function_call", "function_call_output", "reasoning"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts
    call_id: str
    name: str
    arguments: str = ""
    output: Parts

    @classmethod
    def completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        needed = _NEEDED.get(str(given.get("type", "message")), ())
        return {"type": "message", **{key: _UNUSED[key] for key in _UNUSED if key not in needed}, **given}

    @property
    def speaker(self) -> str:
        if self.type != "message":
            return "tool" if self.type == "function_call_output" else "assistant"
        return "system" if self.role == "developer" else self.role


class FunctionTool(Function):
    harmless = frozenset({"output_schema", "defer_loading"})
    type: Literal["function"]

    @classmethod
    def completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A tool of another type has no name, and its type is what is wrong with it."""
        return given if given.get("type") == "function" else {**given, "name": "other"}


def _nested(given: Any) -> Any:
    """A format as chat completions spell it."""
    if isinstance(given, dict) and given.get("type") == "json_schema":
        return {"type": "json_schema", "json_schema": {key: given[key] for key in given if key != "type"}}
    return given


class Text(Object):
    neutral: ClassVar = {"verbosity": ("medium",)}
    format: Annotated[ResponseFormat, BeforeValidator(_nested)] = ResponseFormat(
        type="text", json_schema=None
    )


class ReasoningOptions(Object):
    harmless = frozenset({"summary", "generate_summary", "context"})  # the reasoning itself is sent
    neutral: ClassVar = {"mode": ("standard",)}
    effort: Effort | None = None


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else counted(given)


class ResponsesRequest(GenerationRequest, ChatOptions):
    harmless = GenerationRequest.harmless | {"max_tool_calls", "storage_routing"}
    neutral: ClassVar = {
        **GenerationRequest.neutral,
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
        "n": (1,),
        "include": ([], ["reasoning.encrypted_content"]),
        "context_management": ([],),
        **refused("previous_response_id conversation prompt max_tokens response_format reasoning_effort"),
    }
    instead: ClassVar = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), _NOTHING_STORED),
        "top_logprobs": "Ask /v1/chat/completions for logprobs.",
        "max_tokens": "Use max_output_tokens.",
        "response_format": "Use text.format.",
        "reasoning_effort": "Use reasoning.effort.",
    }
    input: Annotated[list[Item], Field(min_length=1, fail_fast=True), BeforeValidator(_as_items)]
    instructions: str | None = None
    tools: Annotated[list[FunctionTool], Field(fail_fast=True), BeforeValidator(counted_tools)] = Field(
        default_factory=list
    )
    text: Text = Text()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: int | None = Field(None, ge=1)
    metadata: dict[str, str] = Field(default_factory=dict)

    def messages(self) -> list[Json]:
        """The items of one turn of the assistant make one message, as do instructions in a row."""
        rules = (
            [Item.model_validate({"role": "system", "content": self.instructions})]
            if self.instructions
            else []
        )
        messages: list[Json] = []
        for role, group in itertools.groupby([*rules, *self.input], lambda item: item.speaker):
            if role == "tool":
                messages += [
                    {"role": role, "content": joined(item.output), "tool_call_id": item.call_id}
                    for item in group
                ]
            elif role == "user":
                messages += [{"role": role, "content": joined(item.content)} for item in group]
            else:
                messages.append(_merged(role, list(group)))
        return messages


def _merged(role: str, items: list[Item]) -> Json:
    content, reasoning = (
        "\n\n".join(joined(item.content) for item in items if item.type == kind and item.content)
        for kind in ("message", "reasoning")
    )
    calls = [
        call_for_template(one.call_id, one.name, one.arguments)
        for one in items
        if one.type == "function_call"
    ]
    return {
        "role": role,
        "content": content,
        **({"reasoning_content": reasoning} if reasoning else {}),
        **({"tool_calls": calls} if calls else {}),
    }
