"""The bodies of OpenAI requests, and refusals in the shape of OpenAI's errors."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BeforeValidator, Field, ValidationError
from pydantic_core import PydanticCustomError, from_json

from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse

from ...protocol import MAX_TOP, printable
from ..completion import MAX_BIASES
from ..parsing import MAX_CHOICES
from ..wire import Event, status_of
from .messages import (
    Message,
    ResponseFormat,
    ToolChoice,
    Tools,
    as_tool_choice,
    counted,
)
from .objects import Object, refused

MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_STOP_TOKENS = 1024
MAX_SALT = 1024  # characters
# Our codes as OpenAI names them, since clients act on those names.
_CODES = {
    "prompt-too-long": "context_length_exceeded",
    "wrong-api-key": "invalid_api_key",
    "model-not-served": "model_not_found",
    "queue-full": "rate_limit_exceeded",
    "unknown-route": "unknown_url",
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def as_prompts(value: Any, most: int = MAX_CHOICES) -> list[str] | list[list[int]]:
    def is_tokens(item: Any) -> bool:
        return isinstance(item, list) and set(map(type, item)) <= {int}

    prompts = [value] if isinstance(value, str) or is_tokens(value) else value
    if isinstance(prompts, list) and len(prompts) > most:
        raise PydanticCustomError("too_many", f"Input should be at most {most} prompts")
    if isinstance(prompts, list) and (
        all(isinstance(one, str) for one in prompts) or all(map(is_tokens, prompts))
    ):
        return prompts
    raise PydanticCustomError("not_prompt", "Input should be text, a list of token ids, or a list of either")


def _as_biases(biases: Any) -> Any:
    if not isinstance(biases, dict):
        return biases
    if len(biases) > MAX_BIASES:
        raise PydanticCustomError("too_many", f"Input should have at most {MAX_BIASES:,} tokens")
    if not all(key.isdecimal() and len(key) < 10 for key in biases):
        raise PydanticCustomError("not_token", "Keys should be token ids")
    return {int(key): bias for key, bias in biases.items()}


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class StreamOptions(Object):
    neutral: ClassVar = {"include_obfuscation": (False,), "continuous_usage_stats": (False,)}
    include_usage: bool = False


class Sampled(Object):
    """The settings whose default may come from the model's generation_config.json."""

    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    # Not OpenAI's, but those of other servers that speak its API.
    top_k: int = Field(0, ge=-1, lt=2**31)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, gt=0)


class GenerationRequest(Sampled):
    harmless = frozenset(
        {"user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "priority"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "request_id"}
    )
    neutral: ClassVar = {
        "best_of": (1,),
        "suffix": ("",),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "functions": ([],),
        "function_call": ("none", "auto"),
        **refused("audio moderation web_search_options"),
        # vLLM's
        "length_penalty": (1,),
        "skip_special_tokens": (True,),
        "include_reasoning": (True,),
        **dict.fromkeys(("bad_words", "documents"), ([],)),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "return_token_ids"), (False,)),
        **dict.fromkeys(("return_tokens_as_token_ids", "prompt_logprobs"), (False,)),
        **refused("guided_json guided_regex guided_choice guided_grammar structured_outputs"),
        **refused("allowed_token_ids truncate_prompt_tokens chat_template prompt_embeds logits_processors"),
    }
    instead: ClassVar = {
        **dict.fromkeys(("functions", "function_call"), "Use tools and tool_choice."),
        **dict.fromkeys(("guided_json", "guided_choice", "structured_outputs"), "Use response_format."),
        "prompt_logprobs": "Use echo and logprobs of /v1/completions.",
    }
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
        Field(max_length=MAX_STOPS, fail_fast=True),
        BeforeValidator(_listed),
    ] = Field(default_factory=list)
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_as_biases)
    ] = Field(default_factory=dict)
    ignore_eos: bool = False
    stop_token_ids: list[int] = Field(default_factory=list, max_length=MAX_STOP_TOKENS, fail_fast=True)
    min_tokens: int = Field(0, ge=0, lt=2**31)
    cache_salt: str = Field("", max_length=MAX_SALT)


class ChatOptions(Object):
    """What chat completions and responses spell alike."""

    tool_choice: Annotated[ToolChoice, BeforeValidator(as_tool_choice)] = ToolChoice(
        type="allowed_tools", mode="auto"
    )
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool = True


class CompletionRequest(GenerationRequest):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    response_format: ResponseFormat = ResponseFormat(type="text", json_schema=None)


class ChatRequest(CompletionRequest, ChatOptions):
    neutral: ClassVar = {**GenerationRequest.neutral, "echo": (False,), "add_special_tokens": (False,)}
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True), BeforeValidator(counted)]
    tools: Tools = Field(default_factory=list)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP)
    reasoning_effort: Effort | None = None


class TextRequest(CompletionRequest):
    harmless = GenerationRequest.harmless | {"parallel_tool_calls"}
    neutral: ClassVar = {
        **GenerationRequest.neutral,
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "top_logprobs": (0,),
        **refused("max_completion_tokens reasoning_effort"),
    }
    prompt: Annotated[list[Any], BeforeValidator(lambda value: as_prompts(value))]
    max_tokens: int = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP)
    echo: bool = False
    add_special_tokens: bool = True

    @classmethod
    def completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Clients that share their code with chats send `logprobs: false`."""
        return {key: value for key, value in given.items() if key != "logprobs" or value is not False}


A = TypeVar("A", bound=Object)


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
        raise unsupported(_spelled([*first["loc"], first["ctx"]["key"]]), first["msg"])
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


def unsupported(param: str, fix: str, where: str = "") -> WrongParameter:
    return WrongParameter(param, Finding("unsupported-parameter", f"{param} is not supported{where}.", fix))


def wrong_value(param: str, why: str) -> WrongParameter:
    return WrongParameter(
        param, Finding("bad-request", f"{param} is wrong: {why}.", "Correct it and ask again.")
    )


def _spelled(path: list[int | str]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return printable("".join(steps).removeprefix("."))
