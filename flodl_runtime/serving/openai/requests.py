"""The bodies of OpenAI requests, and refusals in the shape of OpenAI's errors.

A parameter is honoured, changes no answer, or is refused by name.
"""

from __future__ import annotations

import json
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError, from_json

from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse

from ...protocol import printable
from ..parsing import MAX_CHOICES, MAX_MESSAGES, MAX_PARTS
from ..wire import Event, status_of

MAX_STOPS = 16
MAX_STOP_LENGTH = 256
_NO_TOOLS = ("none", "auto")
# Our codes as OpenAI names them, since clients act on those names.
_CODES = {
    "prompt-too-long": "context_length_exceeded",
    "wrong-api-key": "invalid_api_key",
    "model-not-served": "model_not_found",
    "queue-full": "rate_limit_exceeded",
    "unknown-route": "unknown_url",
}


class _Object(BaseModel):
    """An object in a request, which refuses unknown keys by name. A null is the same as no key."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    harmless: ClassVar[frozenset[str]] = frozenset()  # whatever their value, the answer is the same
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}  # not supported, but for the values that ask nothing

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise PydanticCustomError("not_object", "Input should be an object")
        given = {key: value for key, value in given.items() if value is not None and key not in cls.harmless}
        fields = cls.model_fields
        for key, value in given.items():
            allowed = cls.neutral.get(key, ())
            if key not in fields and not any(_equal(value, one) for one in allowed):
                fix = f"Leave it out, or set it to {json.dumps(allowed[0])}." if allowed else "Leave it out."
                raise _unsupported(key, fix)
        return {key: value for key, value in given.items() if key in fields}


def _equal(value: Any, other: Any) -> bool:
    """`logprobs: 0` asks for something, and `logprobs: false` does not."""
    return bool(value == other) and isinstance(value, bool) == isinstance(other, bool)


def _unsupported(key: str, fix: str) -> PydanticCustomError:
    return PydanticCustomError("unsupported", "{fix}", {"key": key, "fix": fix})


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_prompts(value: Any) -> list[str] | list[list[int]]:
    def is_tokens(item: Any) -> bool:
        return isinstance(item, list) and set(map(type, item)) <= {int}

    prompts = [value] if isinstance(value, str) or is_tokens(value) else value
    if isinstance(prompts, list) and len(prompts) > MAX_CHOICES:
        raise PydanticCustomError("too_many", f"Input should be at most {MAX_CHOICES} prompts")
    if isinstance(prompts, list) and (
        all(isinstance(one, str) for one in prompts) or all(map(is_tokens, prompts))
    ):
        return prompts
    raise PydanticCustomError("not_prompt", "Input should be text, a list of token ids, or a list of either")


def _counted(messages: Any) -> Any:
    """Too many messages or parts are refused before any is validated."""
    if isinstance(messages, list):
        if len(messages) > MAX_MESSAGES:
            raise PydanticCustomError("too_many", f"Input should be at most {MAX_MESSAGES:,} messages")
        contents = (one.get("content") for one in messages if isinstance(one, dict))
        if sum(len(content) for content in contents if isinstance(content, list)) > MAX_PARTS:
            raise PydanticCustomError("too_many", f"Input should have at most {MAX_PARTS:,} parts in all")
    return messages


class Part(_Object):
    harmless = frozenset({"cache_control", "prompt_cache_breakpoint"})
    type: Literal["text"]
    text: str


class Message(_Object):
    harmless = frozenset({"annotations", "cache_control", "parsed"})
    neutral: ClassVar = {"tool_calls": ([],), "refusal": ("",)}
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[Part], Field(fail_fast=True), BeforeValidator(_as_parts)]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(part.text for part in self.content),
            **({"name": self.name} if self.name else {}),
        }


class StreamOptions(_Object):
    neutral: ClassVar = {"include_obfuscation": (False,), "continuous_usage_stats": (False,)}
    include_usage: bool = False


class CompletionRequest(_Object):
    harmless = frozenset(
        {"user", "safety_identifier", "metadata", "store", "service_tier", "prediction"}
        | {"parallel_tool_calls", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    )
    neutral: ClassVar = {
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "repetition_penalty": (1,),
        "min_p": (0,),
        "logit_bias": ({},),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "tools": ([],),
        "tool_choice": _NO_TOOLS,
        "functions": ([],),
        "function_call": _NO_TOOLS,
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
    }
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
        Field(max_length=MAX_STOPS, fail_fast=True),
        BeforeValidator(_listed),
    ] = []
    # Not OpenAI's, but those of other servers that speak its API.
    top_k: int = Field(0, ge=-1, lt=2**31)
    ignore_eos: bool = False


class ChatRequest(CompletionRequest):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True), BeforeValidator(_counted)]
    max_completion_tokens: int | None = Field(None, ge=1)


class TextRequest(CompletionRequest):
    prompt: Annotated[list[Any], BeforeValidator(_as_prompts)]
    max_tokens: int = Field(16, ge=1)


A = TypeVar("A", bound=CompletionRequest)


def parse(kind: type[A], body: bytes) -> A:
    try:
        given = from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        cause = f"The body is not JSON: {printable(error)}."
        raise refuse("bad-request", cause, "Send one JSON object, in UTF-8.", permanent=True) from None
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
    if first["type"] == "unsupported":
        param = _spelled([*first["loc"], first["ctx"]["key"]])
        raise WrongParameter(
            param, Finding("unsupported-parameter", f"{param} is not supported.", first["msg"])
        )
    raise wrong_value(_spelled(list(first["loc"])) or "body", first["msg"])


class WrongParameter(Refusal):
    def __init__(self, param: str, finding: Finding) -> None:
        super().__init__([finding], permanent=True)
        self.param = param


def failure(refusal: Refusal) -> Event:
    finding, status = refusal.findings[0], status_of(refusal)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else None
    return {
        "error": {
            "message": f"{finding.cause} {finding.fix}",
            "type": kind or "invalid_request_error",
            "param": refusal.param if isinstance(refusal, WrongParameter) else None,
            "code": _CODES.get(finding.code, finding.code.replace("-", "_")),
        }
    }


def wrong_value(param: str, why: str) -> WrongParameter:
    return WrongParameter(
        param, Finding("bad-request", f"{param} is wrong: {why}.", "Correct it and ask again.")
    )


def _spelled(path: list[int | str]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return printable("".join(steps).removeprefix("."))
