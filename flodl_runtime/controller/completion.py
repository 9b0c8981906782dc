"""One request for text: what it may ask, and the events of its answer."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from flodl_modules.module_utils.findings import Refusal, refuse

from ..protocol import printable
from .scheduler import Job, Scheduler
from .text import Codec


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Turn(_Strict):
    role: str
    content: str


class Ask(_Strict):
    prompt: str | None = None
    messages: list[Turn] | None = Field(None, min_length=1, max_length=10_000)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(0.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=0, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)


def _bad_request(why: str) -> Refusal:
    return refuse("bad-request", f"The request is wrong: {why}.", "Correct it and ask again.", permanent=True)


class Completion:
    def __init__(self, body: bytes, codec: Codec, context: int) -> None:
        """Parses and tokenizes, which may take a while: call it off the event loop."""
        try:
            ask = Ask.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            raise _bad_request(
                f"{printable('.'.join(map(str, first['loc']))) or 'body'}: {first['msg']}"
            ) from None
        if ask.messages is not None and ask.prompt is None:
            prompt = codec.encode_chat([turn.model_dump() for turn in ask.messages])
            self._decoder = codec.decoder()
        elif ask.messages is None and ask.prompt is not None:
            prompt = codec.encode(ask.prompt)
            self._decoder = codec.decoder(after=prompt)
        else:
            raise _bad_request("it must have either prompt or messages")
        room = min(ask.max_tokens or context, context - len(prompt))
        stops = codec.stop_tokens(chat=ask.prompt is None)
        self._job = Job(prompt, room, stops, ask.temperature, ask.top_p, ask.top_k, ask.seed)

    async def events(self, scheduler: Scheduler) -> AsyncGenerator[dict[str, Any], None]:
        job, stopped = self._job, False
        ids: list[int] = []
        pieces: list[str] = []
        async with contextlib.aclosing(scheduler.generate(job)) as tokens:
            async for token in tokens:
                ids.append(token)
                stopped = token in job.stop_tokens
                pieces.append(self._decoder.push(token, last=stopped or len(ids) == job.max_tokens))
                yield {"text": pieces[-1], "token_id": token}
        yield {
            "done": True,
            "text": "".join(pieces),
            "token_ids": ids,
            "finish_reason": "stop" if stopped else "length",
            "prompt_tokens": len(job.prompt),
        }
