"""An answer as OpenAI's objects: one, or a stream of chunks."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import AsyncGenerator

from ..completion import Completion, SamplingParams
from ..metrics import RequestMeter
from ..parsing import MAX_CHOICES
from ..scheduler import Scheduler
from ..text import TextCodec
from ..wire import Event, Framing
from .requests import ChatRequest, TextRequest, failure, wrong_value

SSE = Framing(
    "text/event-stream; charset=utf-8", b"data: %s\n\n", b": waiting\n\n", b"data: [DONE]\n\n", failure
)


class Reply:
    """The answer to one request. Its choices are generated in turn, and take one place in the queue."""

    def __init__(self, params: ChatRequest | TextRequest, codec: TextCodec, model: str) -> None:
        self.framing = SSE if params.stream else None
        self.grammar = None
        self._chat = isinstance(params, ChatRequest)
        self._ends_with_usage = params.stream_options.include_usage
        self._n = params.n
        self._choices = [
            Completion(codec, prompt, _sampling(params, copy), chat=self._chat)
            for prompt in _prompts(params, codec)
            for copy in range(params.n)
        ]
        self.prompt = self._choices[0].job.prompt
        kind = ("chat.completion" + ".chunk" * params.stream) if self._chat else "text_completion"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    def events(self, scheduler: Scheduler, meter: RequestMeter) -> AsyncGenerator[Event, None]:
        return self._chunks(scheduler, meter) if self.framing else self._whole(scheduler, meter)

    async def _whole(self, scheduler: Scheduler, meter: RequestMeter) -> AsyncGenerator[Event, None]:
        choices = []
        for index, completion in enumerate(self._choices):
            text = "".join([piece async for piece in completion.pieces(scheduler, meter)])
            message = {"role": "assistant", "content": text, "refusal": None}
            content: Event = {"message": message} if self._chat else {"text": text}
            choices.append(_choice(index, content, completion.finish_reason))
        yield {**self._head, "choices": choices, "usage": self._usage()}

    async def _chunks(self, scheduler: Scheduler, meter: RequestMeter) -> AsyncGenerator[Event, None]:
        for index, completion in enumerate(self._choices):
            async with contextlib.aclosing(completion.pieces(scheduler, meter)) as pieces:
                async for piece in pieces:
                    if self._chat and len(completion.token_ids) == 1:
                        yield self._chunk(index, {"role": "assistant", "content": ""})
                    if piece:
                        yield self._chunk(index, {"content": piece})
            yield self._chunk(index, {}, completion.finish_reason)
        if self._ends_with_usage:
            yield {**self._head, "choices": [], "usage": self._usage()}

    def _chunk(self, index: int, delta: Event, finish_reason: str | None = None) -> Event:
        content = {"delta": delta} if self._chat else {"text": delta.get("content", "")}
        usage = {"usage": None} if self._ends_with_usage else {}
        return {**self._head, "choices": [_choice(index, content, finish_reason)], **usage}

    def _usage(self) -> Event:
        """A prompt counts once, however many choices it has."""
        firsts = [completion.job for completion in self._choices[:: self._n]]
        prompt = sum(len(job.prompt) for job in firsts)
        new = sum(len(completion.token_ids) for completion in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(job.cached for job in firsts)},
        }


def _choice(index: int, content: Event, finish_reason: str | None) -> Event:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _prompts(params: ChatRequest | TextRequest, codec: TextCodec) -> list[list[int]]:
    if isinstance(params, ChatRequest):
        return [codec.encode_chat([message.for_template() for message in params.messages])]
    if len(params.prompt) * params.n > MAX_CHOICES:
        raise wrong_value(
            "prompt", f"{len(params.prompt)} prompts with n={params.n} make over {MAX_CHOICES} choices"
        )
    return [codec.encode(one) if isinstance(one, str) else codec.checked(one) for one in params.prompt]


def _sampling(params: ChatRequest | TextRequest, copy: int) -> SamplingParams:
    limits = (params.max_tokens, params.max_completion_tokens if isinstance(params, ChatRequest) else None)
    # Left without a seed, a further choice would take the cluster's too, and repeat the first.
    seed = params.seed + copy if params.seed is not None else secrets.randbits(64) if copy else None
    top_p, top_k = (params.top_p, max(params.top_k, 0)) if params.top_p else (1.0, 1)
    most = min(filter(None, limits), default=None)
    return SamplingParams(most, params.temperature, top_p, top_k, seed, params.stop, params.ignore_eos)
