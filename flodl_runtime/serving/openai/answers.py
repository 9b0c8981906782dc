"""A chat completion or a text completion as OpenAI's objects: one, or a stream of chunks."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace

from ..completion import check_prompts, choices, together
from ..metrics import RequestMeter
from ..parsing import MAX_CHOICES
from ..scheduling.scheduler import Scheduler
from ..text.codec import TextCodec
from ..text.grammar import Grammar
from ..turn import Turn
from ..wire import Event, Framing
from .choices import ChatChoice, TextChoice
from .options import chat_of, sampling_of
from .requests import ChatRequest, TextRequest, failure, wrong_value

MAX_ECHOED = 1_000_000  # logprobs of all prompts, those of the likeliest tokens included
SSE = Framing(
    "text/event-stream; charset=utf-8", b"data: %s\n\n", b": waiting\n\n", b"data: [DONE]\n\n", failure
)


class Reply:
    """The answer to one request. Its choices are generated together, and take one place in the queue."""

    def __init__(self, params: ChatRequest | TextRequest, codec: TextCodec, model: str) -> None:
        self.framing = SSE if params.stream else None
        self._ends_with_usage = params.stream_options.include_usage
        self.cache_salt = params.cache_salt
        self._choices: Sequence[ChatChoice | TextChoice]
        if isinstance(params, ChatRequest):
            self._choices = _chat_choices(params, codec)
            prefix, kind = "chatcmpl", "chat.completion.chunk" if params.stream else "chat.completion"
        else:
            self._choices = _text_choices(params, codec)
            prefix, kind = "cmpl", "text_completion"
        self._completions = [choice.completion for choice in self._choices]
        self.prompt, self.grammar = self._completions[0].job.prompt, self._completions[0].job.grammar
        self._head = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    def events(self, scheduler: Scheduler, meter: RequestMeter) -> AsyncGenerator[Event, None]:
        return self._stream(scheduler, meter) if self.framing else self._whole(scheduler, meter)

    async def _whole(self, scheduler: Scheduler, meter: RequestMeter) -> AsyncGenerator[Event, None]:
        gathered: list[list[Event]] = [[] for _ in self._choices]
        async with contextlib.aclosing(self._chunks(scheduler, meter)) as chunks:
            async for index, chunk in chunks:
                gathered[index].append(chunk)
        whole = [{"index": index, **one.whole(gathered[index])} for index, one in enumerate(self._choices)]
        yield {**self._head, "choices": whole, "usage": self._usage()}

    async def _stream(self, scheduler: Scheduler, meter: RequestMeter) -> AsyncGenerator[Event, None]:
        usage = {"usage": None} if self._ends_with_usage else {}
        async with contextlib.aclosing(self._chunks(scheduler, meter)) as chunks:
            async for index, chunk in chunks:
                yield {**self._head, "choices": [{"index": index, **chunk}], **usage}
        if self._ends_with_usage:
            yield {**self._head, "choices": [], "usage": self._usage()}

    async def _chunks(
        self, scheduler: Scheduler, meter: RequestMeter
    ) -> AsyncGenerator[tuple[int, Event], None]:
        async with contextlib.aclosing(together(self._completions, scheduler, meter)) as pieces:
            async for index, piece in pieces:
                choice = self._choices[index]
                if isinstance(choice, TextChoice) and choice.echo is not None:
                    yield index, await asyncio.to_thread(choice.echoed)
                for chunk in choice.chunks(piece):
                    yield index, chunk

    def _usage(self) -> Event:
        """A prompt counts once, however many choices it has."""
        firsts = [completion.job for completion in self._completions if completion.counts_prompt]
        prompt = sum(len(job.prompt) for job in firsts)
        new = sum(len(completion.token_ids) for completion in self._completions)
        reasoning = sum(one.answer.reasoning_tokens for one in self._choices if isinstance(one, ChatChoice))
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(job.cached for job in firsts)},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }


def _chat_choices(params: ChatRequest, codec: TextCodec) -> list[ChatChoice]:
    if params.top_logprobs and not params.logprobs:
        raise wrong_value("top_logprobs", "it needs logprobs to be true")
    messages, schema = [one.for_template() for one in params.messages], params.response_format.content_schema
    functions, effort = (
        [tool.function for tool in params.tools],
        ("reasoning_effort", params.reasoning_effort),
    )
    turn = Turn(codec, chat_of(params, codec, messages, functions, schema, effort))
    sampling = sampling_of(params, codec, params.max_tokens, params.max_completion_tokens)
    sampling = replace(sampling, logprobs=params.top_logprobs if params.logprobs else None)
    return [ChatChoice(answer, codec) for answer in turn.answers(sampling, params.n)]


def _text_choices(params: TextRequest, codec: TextCodec) -> list[TextChoice]:
    if len(params.prompt) * params.n > MAX_CHOICES:
        raise wrong_value(
            "prompt", f"{len(params.prompt)} prompts with n={params.n} make over {MAX_CHOICES} choices"
        )
    schema = params.response_format.content_schema
    sampling = replace(
        sampling_of(params, codec, params.max_tokens),
        logprobs=params.logprobs,
        prompt_logprobs=params.echo and params.logprobs is not None,
        grammar=None if schema is None else Grammar.of_schema(codec, schema),
    )
    found, tokens = [], 0
    for given in params.prompt:
        is_text = isinstance(given, str)
        prompt = (
            codec.encode(given, special_tokens=params.add_special_tokens) if is_text else codec.checked(given)
        )
        check_prompts(tokens := tokens + params.n * len(prompt), codec.context)
        echo = (given if is_text else codec.spell(prompt)) if params.echo else None
        found += [
            TextChoice(one, codec, echo) for one in choices(codec, prompt, sampling, params.n, chat=False)
        ]
    if sampling.prompt_logprobs and tokens * ((params.logprobs or 0) + 1) > MAX_ECHOED:
        raise wrong_value("logprobs", f"with echo, these prompts would have over {MAX_ECHOED:,} of them")
    return found
