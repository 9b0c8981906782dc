"""A chat's messages, tools and response format, as requests spell them."""

from __future__ import annotations

import contextlib
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator
from pydantic_core import PydanticCustomError, from_json

from ..chat.syntax import FUNCTION_NAME
from ..chat.template import Json
from ..parsing import MAX_MESSAGES, MAX_PARTS, MAX_TOOLS
from .objects import Object, refused

_LISTS = ("content", "tool_calls", "output")  # whose entries count as parts


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def counted(messages: Any) -> Any:
    """Too many messages or parts are refused before any is validated."""
    if isinstance(messages, list):
        if len(messages) > MAX_MESSAGES:
            raise PydanticCustomError("too_many", f"Input should be at most {MAX_MESSAGES:,} messages")
        lists = (one.get(key) for one in messages if isinstance(one, dict) for key in _LISTS if key in one)
        if sum(len(parts) for parts in lists if isinstance(parts, list)) > MAX_PARTS:
            raise PydanticCustomError("too_many", f"Input should have at most {MAX_PARTS:,} parts in all")
    return messages


def counted_tools(tools: Any) -> Any:
    if isinstance(tools, list) and len(tools) > MAX_TOOLS:
        raise PydanticCustomError("too_many", f"Input should be at most {MAX_TOOLS:,} tools")
    return tools


def _takes_an_object(schema: Json) -> Json:
    kind = schema.get("type", "object")
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        raise PydanticCustomError("not_object", "Input should be a schema of type object")
    return {**schema, "type": "object"} if schema else _no_parameters()


def _no_parameters() -> Json:
    return {"type": "object", "properties": {}}


class Part(Object):
    harmless = frozenset({"cache_control", "prompt_cache_breakpoint", "annotations", "logprobs", "parsed"})
    neutral: ClassVar = refused("image_url input_audio audio_url video_url file file_id file_data file_url")
    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str


Parts = Annotated[list[Part], Field(fail_fast=True), BeforeValidator(as_parts)]


def joined(parts: list[Part]) -> str:
    return "\n".join(part.text for part in parts)


class CalledFunction(Object):
    harmless = frozenset({"parsed_arguments"})
    name: str
    arguments: str = ""


class ToolCall(Object):
    harmless = frozenset({"index"})
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


def call_for_template(call_id: str, name: str, written: str) -> Json:
    """Broken arguments are kept as text: the model may have written them, and the chat must go on."""
    arguments = None
    with contextlib.suppress(ValueError):
        arguments = from_json(written.strip() or "{}", allow_inf_nan=False)
    arguments = arguments if isinstance(arguments, dict) else {"invalid_json": written}
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class Message(Object):
    harmless = frozenset({"annotations", "cache_control", "parsed"})
    neutral: ClassVar = {"refusal": ("",), **refused("audio function_call")}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts
    name: str | None = None
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = Field(default_factory=list, fail_fast=True)
    tool_call_id: str

    @classmethod
    def completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("role") == "assistant":
            given.setdefault("content", "")
        return given if given.get("role") == "tool" else {**given, "tool_call_id": ""}

    @field_validator("tool_calls")
    @classmethod
    def _by_the_assistant(cls, calls: list[ToolCall], info: ValidationInfo) -> list[ToolCall]:
        if calls and info.data.get("role") != "assistant":
            raise PydanticCustomError("not_assistant", "Only the assistant calls tools")
        return calls

    def for_template(self) -> Json:
        calls = [
            call_for_template(one.id, one.function.name, one.function.arguments) for one in self.tool_calls
        ]
        optional = {"name": self.name, "reasoning_content": self.reasoning or self.reasoning_content}
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": joined(self.content),
            **{key: value for key, value in optional.items() if value},
            **({"tool_calls": calls} if calls else {}),
            **({"tool_call_id": self.tool_call_id} if self.role == "tool" else {}),
        }


class Function(Object):
    name: str = Field(pattern=f"^{FUNCTION_NAME}$")
    description: str = ""
    parameters: Annotated[Json, AfterValidator(_takes_an_object)] = Field(default_factory=_no_parameters)
    strict: bool = False

    def for_template(self) -> Json:
        described = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": described}

    @property
    def arguments_schema(self) -> Json:
        takes_none = self.parameters == _no_parameters()
        return {**self.parameters, "additionalProperties": False} if takes_none else self.parameters


class Tool(Object):
    harmless = frozenset({"cache_control"})
    type: Literal["function"]
    function: Function


Tools = Annotated[list[Tool], Field(fail_fast=True), BeforeValidator(counted_tools)]


class ToolChoice(Object):
    """`tool_choice` in any of its spellings."""

    type: Literal["function", "allowed_tools"]
    mode: Literal["none", "auto", "required"]
    names: list[str] | None = None  # of the functions that may be called, if not all


def _name_of(tool: Any) -> Any:
    tool = tool.get("function", tool) if isinstance(tool, dict) else tool
    return tool.get("name") if isinstance(tool, dict) else None


def as_tool_choice(given: Any) -> Any:
    """Chat completions nest what responses have flat."""
    if given in ("none", "auto", "required"):
        return {"type": "allowed_tools", "mode": given}
    kind = given.get("type") if isinstance(given, dict) else None
    if kind == "function" and isinstance(name := _name_of(given), str):
        return {"type": kind, "mode": "required", "names": [name]}
    allowed = given.get(kind, given) if kind == "allowed_tools" else None
    if isinstance(allowed, dict) and isinstance(tools := counted_tools(allowed.get("tools")), list):
        names = list(map(_name_of, tools))
        if names and all(isinstance(name, str) for name in names):
            return {"type": kind, "mode": allowed.get("mode"), "names": names}
    raise PydanticCustomError("not_choice", "Input should be none, auto, required, or name some functions")


class JsonSchema(Object):
    """It is enforced whether `strict` or not."""

    name: str = "answer"
    description: str | None = None
    strict: bool | None = None
    json_schema: Json = Field(alias="schema")


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None

    @classmethod
    def completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given if given.get("type") == "json_schema" else {**given, "json_schema": None}

    @property
    def content_schema(self) -> Json | None:
        if self.json_schema:
            return self.json_schema.json_schema
        return {"type": "object"} if self.type == "json_object" else None
