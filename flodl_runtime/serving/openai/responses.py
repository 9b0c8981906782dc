"""The answer of /v1/responses: one object, or the events that build it."""

from __future__ import annotations

import contextlib
import itertools
import secrets
import time
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field

from flodl_modules.module_utils.base.findings import Refusal

from ..chat.parsers import Delta
from ..metrics import RequestMeter
from ..scheduling.scheduler import Scheduler
from ..text.codec import TextCodec
from ..turn import Turn
from ..wire import Event, Framing
from .answers import SSE
from .choices import new_call_id
from .options import chat_of, sampled, sampling_of
from .requests import failure
from .responses_request import ResponsesRequest

# For each type of item: how its id begins, and what the events of its text are named for.
_TYPES = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}
_TYPE_OF = {
    "reasoning": "reasoning",
    "content": "message",
    "call": "function_call",
    "arguments": "function_call",
}


@dataclass
class _Item:
    """An item of the output."""

    type: str
    name: str = ""  # of a called function
    text: str = ""
    status: str = "in_progress"
    serial: str = field(default_factory=lambda: secrets.token_hex(12))
    call_id: str = field(default_factory=new_call_id)

    @property
    def id(self) -> str:
        return f"{_TYPES[self.type][0]}_{self.serial}"

    def part(self) -> Event:
        more: Event = {"annotations": [], "logprobs": []} if self.type == "message" else {}
        return {"type": _TYPES[self.type][1], "text": self.text, **more}

    def to_json(self) -> Event:
        head = {"id": self.id, "type": self.type, "status": self.status}
        if self.type == "function_call":
            return {**head, "call_id": self.call_id, "name": self.name, "arguments": self.text}
        more: Event = {"role": "assistant"} if self.type == "message" else {"summary": []}
        return {**head, **more, "content": [self.part()] if self.text or self.status != "in_progress" else []}


class ResponseReply:
    def __init__(self, params: ResponsesRequest, codec: TextCodec, model: str) -> None:
        schema, effort = params.text.format.content_schema, ("reasoning.effort", params.reasoning.effort)
        turn = Turn(codec, chat_of(params, codec, params.messages(), params.tools, schema, effort))
        [self._answer] = turn.answers(sampling_of(params, codec, params.max_output_tokens), 1)
        self.prompt, self.grammar = self._answer.completion.job.prompt, self._answer.completion.job.grammar
        framing = Framing(SSE.media_type, SSE.frame, SSE.keep_alive, b"", self._failed, names_events=True)
        self.framing = framing if params.stream else None
        self.cache_salt = params.cache_salt
        self._head = _head(params, codec, model)
        self._items: list[_Item] = []
        self._numbers = itertools.count()

    async def events(self, scheduler: Scheduler, meter: RequestMeter) -> AsyncGenerator[Event, None]:
        completion, streams = self._answer.completion, bool(self.framing)
        for name in ("created", "in_progress") if streams else ():
            yield self._event(name, response=self._response("in_progress"))
        async with contextlib.aclosing(completion.pieces(scheduler, meter)) as pieces:
            async for piece in pieces:
                for delta in self._answer.read(piece):
                    for event in self._add(delta):
                        if streams:
                            yield event
        status = "incomplete" if completion.finish_reason == "length" else "completed"
        for event in itertools.chain(
            () if self._items else self._open(_Item("message")), self._close(status)
        ):
            if streams:
                yield event
        yield self._event(status, response=self._response(status)) if streams else self._response(status)

    def _add(self, delta: Delta) -> Iterator[Event]:
        kind = _TYPE_OF[delta.kind]
        if delta.kind == "call" or not self._items or self._items[-1].type != kind:
            yield from self._close("completed")
            yield from self._open(_Item(kind, delta.text if delta.kind == "call" else ""))
        if delta.kind != "call":
            self._items[-1].text += delta.text
            yield self._text_event("delta", delta=delta.text)

    def _open(self, item: _Item) -> Iterator[Event]:
        self._items.append(item)
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=item.to_json())
        if item.type != "function_call":
            yield self._event("content_part.added", **self._place(), part=item.part())

    def _close(self, status: str) -> Iterator[Event]:
        for item in self._items[-1:]:
            item.status = status
            if item.type == "function_call":
                yield self._text_event("done", name=item.name, arguments=item.text)
            else:
                yield self._text_event("done", text=item.text)
                yield self._event("content_part.done", **self._place(), part=item.part())
            yield self._event("output_item.done", output_index=len(self._items) - 1, item=item.to_json())

    def _text_event(self, step: str, **fields: object) -> Event:
        kind = self._items[-1].type
        logprobs: Event = {"logprobs": []} if kind == "message" else {}
        return self._event(f"{_TYPES[kind][1]}.{step}", **self._place(), **fields, **logprobs)

    def _place(self) -> Event:
        item = self._items[-1]
        within = {} if item.type == "function_call" else {"content_index": 0}
        return {"item_id": item.id, "output_index": len(self._items) - 1, **within}

    def _event(self, name: str, /, **fields: object) -> Event:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _failed(self, refusal: Refusal) -> Event:
        error = {"code": "server_error", "message": failure(refusal)["error"]["message"]}
        return self._event("failed", response={**self._response("failed"), "error": error})

    def _response(self, status: str) -> Event:
        completion = self._answer.completion
        prompt, new = len(completion.job.prompt), len(completion.token_ids)
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": completion.job.cached, "cache_write_tokens": 0},
            "output_tokens": new,
            "output_tokens_details": {"reasoning_tokens": self._answer.reasoning_tokens},
            "total_tokens": prompt + new,
        }
        return {
            **self._head,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [item.to_json() for item in self._items],
            "usage": None if status == "in_progress" else usage,
        }


def _head(params: ResponsesRequest, codec: TextCodec, model: str) -> Event:
    """What a response repeats of its request."""
    settings, choice, wanted = sampled(params, codec), params.tool_choice, params.text.format
    named = [{"type": "function", "name": name} for name in choice.names or ()]
    allowed = {"type": "allowed_tools", "mode": choice.mode, "tools": named} if named else choice.mode
    schema = wanted.json_schema.model_dump(mode="json", by_alias=True) if wanted.json_schema else {}
    return {
        "id": f"resp_{secrets.token_hex(12)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "instructions": params.instructions,
        "tools": [tool.model_dump(mode="json") for tool in params.tools],
        "tool_choice": named[0] if choice.type == "function" else allowed,
        "parallel_tool_calls": params.parallel_tool_calls,
        "text": {"format": {"type": wanted.type, **schema}},
        "reasoning": {"effort": params.reasoning.effort, "summary": None},
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "max_output_tokens": params.max_output_tokens,
        "metadata": params.metadata,
        "previous_response_id": None,
        "truncation": "disabled",
        "store": False,
    }
