"""/tokenize and /detokenize, in vLLM's shapes."""

from __future__ import annotations

import copy
from collections.abc import AsyncGenerator
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field

from flodl_modules.module_utils.base.findings import Refusal

from ..metrics import RequestMeter
from ..scheduling.scheduler import Scheduler
from ..text.codec import TextCodec
from ..turn import Turn
from ..wire import Event
from .messages import Message, Tools, counted
from .objects import Object, refused
from .options import chat_of
from .requests import ChatOptions, Effort, wrong_value

MIN_LIMIT = 65_536  # tokens, and twice the context if that is more: clients ask in order to shorten a text


class TokenizeRequest(ChatOptions):
    neutral: ClassVar = refused("chat_template")
    model: str | None = None
    prompt: str | None = None
    messages: Annotated[list[Message], Field(fail_fast=True), BeforeValidator(counted)] = Field(
        default_factory=list
    )
    tools: Tools = Field(default_factory=list)
    reasoning_effort: Effort | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Object):
    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]


class TokensReply:
    """An answer that needs only the tokenizer."""

    framing = grammar = None
    prompt = ()
    cache_salt = ""

    def __init__(self, params: TokenizeRequest | DetokenizeRequest, codec: TextCodec, model: str) -> None:
        roomy = copy.copy(codec)
        roomy.context = max(2 * codec.context, MIN_LIMIT)
        try:
            if isinstance(params, DetokenizeRequest):
                self._body: Event = {"prompt": codec.spell(params.tokens and roomy.checked(params.tokens))}
                return
            tokens = _tokens(params, roomy)
        except Refusal as refusal:
            if refusal.findings[0].code == "prompt-too-long":
                raise wrong_value("body", f"it has {roomy.context:,} tokens or more") from None
            raise
        names = codec.tokenizer.convert_ids_to_tokens(tokens) if params.return_token_strs else None
        self._body = {
            "count": len(tokens),
            "max_model_len": codec.context,
            "tokens": tokens,
            "token_strs": names,
        }

    async def events(self, scheduler: Scheduler, meter: RequestMeter) -> AsyncGenerator[Event, None]:
        yield self._body


def _tokens(params: TokenizeRequest, codec: TextCodec) -> list[int]:
    if (params.prompt is None) != bool(params.messages):
        raise wrong_value("body", "it must have either prompt or messages")
    if params.prompt is not None:
        special = params.add_special_tokens is not False
        if not params.prompt:  # which is no prompt for the model, and still a text
            return list(codec.tokenizer.encode("", add_special_tokens=special))
        return codec.encode(params.prompt, special_tokens=special)
    if params.add_special_tokens:
        raise wrong_value("add_special_tokens", "a chat has the special tokens of its template")
    messages = [one.for_template() for one in params.messages]
    functions = [tool.function for tool in params.tools]
    effort = "reasoning_effort", params.reasoning_effort
    return Turn(codec, chat_of(params, codec, messages, functions, None, effort)).prompt
