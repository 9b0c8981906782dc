"""/generate, the route of our own client: its parameters, and the events of its answer."""

from __future__ import annotations

import contextlib
from array import array
from collections.abc import AsyncGenerator

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from flodl_modules.module_utils.base.findings import Refusal, refuse

from ..control.server import refusal_body
from ..protocol import printable
from .completion import Completion, SamplingParams
from .metrics import RequestMeter
from .parsing import MAX_MESSAGES
from .router import FindModel, ServedModel
from .scheduling.embedding import EmbeddingRequest
from .scheduling.scheduler import Scheduler
from .turn import Chat, Turn, TurnAnswer
from .wire import Event, Framing

LINES = Framing("application/x-ndjson", b"%s\n", b"\n", b"", refusal_body)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class ChatMessage(_Strict):
    role: str
    content: str


class GenerateRequest(_Strict):
    model: str | None = None
    node: str | None = None  # instead of `model`: the copy that has the node with this addr
    embed: bool = False  # only pass the prompt through an embedding model, as a deploy does to try it
    prompt: str | None = None
    messages: list[ChatMessage] | None = Field(None, min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(0.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=0, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)


def _bad_request(why: str) -> Refusal:
    return refuse("bad-request", f"The request is wrong: {why}.", "Correct it and ask again.", permanent=True)


class Generation:
    """The answer to a request for /generate."""

    framing = LINES
    grammar = None
    cache_salt = ""

    def __init__(self, body: bytes, find: FindModel) -> None:
        try:
            params = GenerateRequest.model_validate_json(body)
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            raise _bad_request(
                f"{printable('.'.join(map(str, first['loc']))) or 'body'}: {first['msg']}"
            ) from None
        self.model = find(params.model, params.node, params.embed)
        codec = self.model.codec
        if (params.messages is None) == (params.prompt is None):
            raise _bad_request("it must have either prompt or messages")
        self._embeds = params.embed
        sampling = SamplingParams(
            params.max_tokens, params.temperature, params.top_p, params.top_k, params.seed
        )
        self._turn: TurnAnswer | None = None
        if params.messages:
            chat = Chat([one.model_dump() for one in params.messages])
            [self._turn] = Turn(codec, chat).answers(sampling, 1)
            self._completion = self._turn.completion
        else:
            self._completion = Completion(codec, codec.encode(params.prompt or ""), sampling, chat=False)
        self._completion.job.pinned = params.node is not None
        self.prompt = self._completion.job.prompt

    async def events(self, scheduler: Scheduler, meter: RequestMeter) -> AsyncGenerator[Event, None]:
        completion, text = self._completion, ""
        if self._embeds:
            await scheduler.embed(EmbeddingRequest([array("i", self.prompt)], pinned=completion.job.pinned))
            meter.read(len(self.prompt))
            yield {"done": True, "token_ids": list(self.prompt)}
            return
        reasoning = ""
        async with contextlib.aclosing(completion.pieces(scheduler, meter)) as pieces:
            async for piece in pieces:
                said, thought = self._split(piece)
                text, reasoning = text + said, reasoning + thought
                yield {"text": said, "token_id": completion.token_ids[-1], **_if_any(thought)}
        yield {
            "done": True,
            "text": text,
            "token_ids": completion.token_ids,
            "finish_reason": completion.finish_reason,
            "prompt_tokens": len(completion.job.prompt),
            **_if_any(reasoning),
        }

    def _split(self, piece: str) -> tuple[str, str]:
        """What a piece adds to the answer, and to the reasoning."""
        if not self._turn:
            return piece, ""
        deltas = self._turn.read(piece)
        said, thought = (
            "".join(one.text for one in deltas if one.kind == it) for it in ("content", "reasoning")
        )
        return said, thought


def parse(body: bytes, find: FindModel) -> tuple[Generation, ServedModel]:
    answer = Generation(body, find)
    return answer, answer.model


def _if_any(reasoning: str) -> Event:
    return {"reasoning": reasoning} if reasoning else {}
