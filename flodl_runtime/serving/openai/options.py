"""From a request's fields to what the model is asked: how to sample, and a chat."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import ValidationError

from ..chat.syntax import CHANNELS
from ..chat.template import ChatFormat, Json
from ..completion import SamplingParams
from ..text.codec import TextCodec
from ..turn import THINKING_SWITCHES, Chat
from .messages import Function
from .objects import log_ignored
from .requests import ChatOptions, Effort, GenerationRequest, Sampled, unsupported, wrong_value

# As variables, these would replace the chat or the template, or change what transformers does with them.
_RESERVED = frozenset(
    """
    self messages conversation conversations tools chat_template add_generation_prompt continue_final_message
    tokenize sanitize_control_tokens padding truncation max_length tokenizer_kwargs
    return_tensors return_dict return_assistant_tokens_mask
    """.split()  # noqa: SIM905 - a list would take a line a word
)


def sampled(params: Sampled, codec: TextCodec) -> Sampled:
    """The request's settings, and for those that it leaves out, the model's."""
    config = codec.generation_config
    if config.get("do_sample") is False:
        config = {**config, "temperature": 0}
    values = {key: getattr(params, key) for key in Sampled.model_fields}
    for key in (values.keys() & config.keys()) - params.model_fields_set:
        try:
            values[key] = getattr(Sampled.model_validate({key: config[key]}), key)
        except ValidationError:
            log_ignored("generation_config.json's wrong value for", [key])
    return Sampled.model_construct(**values)


def sampling_of(params: GenerationRequest, codec: TextCodec, *limits: int | None) -> SamplingParams:
    """The lowest of the limits on tokens holds. Without one, the model's does."""
    settings, own_limit = sampled(params, codec), codec.generation_config.get("max_new_tokens")
    own_limit = own_limit if type(own_limit) is int and own_limit > 0 else None
    top_p, top_k = (settings.top_p, max(settings.top_k, 0)) if settings.top_p else (1.0, 1)
    return SamplingParams(
        max_tokens=min((limit for limit in limits if limit is not None), default=own_limit),
        temperature=settings.temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=settings.min_p,
        frequency_penalty=settings.frequency_penalty,
        presence_penalty=settings.presence_penalty,
        repetition_penalty=settings.repetition_penalty,
        logit_bias=params.logit_bias,
        seed=params.seed,
        stop=params.stop,
        ignore_eos=params.ignore_eos,
        stop_token_ids=params.stop_token_ids,
        min_tokens=params.min_tokens,
        cache_salt=params.cache_salt,
    )


def chat_of(
    params: ChatOptions,
    codec: TextCodec,
    messages: Sequence[Json],
    functions: Sequence[Function],
    schema: Json | None,
    effort: tuple[str, Effort | None],
) -> Chat:
    """`effort` is the field's name in this request, and its value."""
    choice = params.tool_choice
    enforced = _enforced(params, functions)
    must_call = choice.mode == "required"
    return Chat(
        messages=messages,
        tools=[function.for_template() for function in functions if choice.mode != "none"],
        enforced=enforced,
        must_call=must_call,
        several_calls=params.parallel_tool_calls and choice.type != "function",
        schema=schema,
        ending=_ending(params, messages[-1], is_forced=must_call or schema is not None),
        variables={**_effort_variables(codec.chat_format, *effort), **_variables(params, codec.chat_format)},
        skips_reasoning=effort[1] == "none",
    )


def _enforced(params: ChatOptions, functions: Sequence[Function]) -> dict[str, Any] | None:
    choice, counts = params.tool_choice, collections.Counter(function.name for function in functions)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise wrong_value("tools", f"two functions are named {twice[0]}")
    if choice.mode == "required" and not functions:
        raise wrong_value("tool_choice", "it demands a call, and there are no tools")
    if not (names := set(choice.names or counts)) <= counts.keys():
        raise wrong_value("tool_choice", "it names a function that is not in tools")
    is_free = choice.mode == "auto" and names == counts.keys() and not any(one.strict for one in functions)
    if is_free or choice.mode == "none":
        return None
    return {
        one.name: one.arguments_schema if one.strict or choice.mode == "required" else {"type": "object"}
        for one in functions
        if one.name in names
    }


def _ending(params: ChatOptions, last: Json, *, is_forced: bool) -> Literal["new_turn", "continued", "none"]:
    if not params.continue_final_message:
        return "new_turn" if params.add_generation_prompt else "none"
    if params.add_generation_prompt and "add_generation_prompt" in params.model_fields_set:
        raise wrong_value("continue_final_message", "add_generation_prompt asks for a new message")
    if "tool_calls" in last or last["role"] == "tool":
        raise wrong_value("continue_final_message", "the last message is a tool's call or result")
    if is_forced:
        raise unsupported("continue_final_message", "Leave one out.", " with JSON or a forced call")
    return "continued"


def _variables(params: ChatOptions, model: ChatFormat) -> dict[str, Any]:
    given = params.chat_template_kwargs
    if reserved := sorted(_RESERVED.intersection(given)):
        raise unsupported(f"chat_template_kwargs.{reserved[0]}", "Leave it out.")
    log_ignored(
        "a variable that the chat template does not read:",
        (key for key in given if key not in model.variables),
    )
    return {key: value for key, value in given.items() if key in model.variables}


def _effort_variables(model: ChatFormat, param: str, effort: Effort | None) -> dict[str, Any]:
    if effort is None:
        return {}
    if model.reasoning is CHANNELS and effort not in ("low", "medium", "high"):
        raise unsupported(param, "Set it to low, medium or high.", f" at {effort} by this model")
    offered = {"reasoning_effort": effort, **dict.fromkeys(THINKING_SWITCHES, effort != "none")}
    variables = {key: value for key, value in offered.items() if key in model.variables}
    if not variables and not model.reasoning and effort != "none":
        raise unsupported(
            param, 'Leave it out, or set it to "none".', " by this model, which does not reason"
        )
    return variables
