"""/generate, which our own client asks: what it may ask, and the events of its answer."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from flodl_modules.module_utils.base.findings import Refusal, refuse

from ..control.server import refusal_body
from ..protocol import printable
from .completion import Completion, Wishes
from .metrics import Meter
from .parsing import MAX_MESSAGES
from .scheduler import Scheduler
from .streaming import Event, Framing
from .text import Codec

LINES = Framing("application/x-ndjson", b"%s\n", b"\n", b"", refusal_body)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Turn(_Strict):
    role: str
    content: str


class Ask(_Strict):
    prompt: str | None = None
    messages: list[Turn] | None = Field(None, min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(0.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=0, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)


def _bad_request(why: str) -> Refusal:
    return refuse("bad-request", f"The request is wrong: {why}.", "Correct it and ask again.", permanent=True)


class Generation:
    framing = LINES

    def __init__(self, body: bytes, codec: Codec) -> None:
        try:
            ask = Ask.model_validate_json(body)
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            raise _bad_request(
                f"{printable('.'.join(map(str, first['loc']))) or 'body'}: {first['msg']}"
            ) from None
        if ask.messages is not None and ask.prompt is None:
            prompt = codec.encode_chat([turn.model_dump() for turn in ask.messages])
        elif ask.messages is None and ask.prompt is not None:
            prompt = codec.encode(ask.prompt)
        else:
            raise _bad_request("it must have either prompt or messages")
        wishes = Wishes(ask.max_tokens, ask.temperature, ask.top_p, ask.top_k, ask.seed)
        self._completion = Completion(codec, prompt, wishes, chat=ask.prompt is None)

    async def events(self, scheduler: Scheduler, meter: Meter) -> AsyncGenerator[Event, None]:
        completion, text = self._completion, ""
        async with contextlib.aclosing(completion.pieces(scheduler, meter)) as pieces:
            async for piece in pieces:
                text += piece
                yield {"text": piece, "token_id": completion.token_ids[-1]}
        yield {
            "done": True,
            "text": text,
            "token_ids": completion.token_ids,
            "finish_reason": completion.finish_reason,
            "prompt_tokens": len(completion.job.prompt),
        }
