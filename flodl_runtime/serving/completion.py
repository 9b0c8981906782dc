"""One answer of the model: its tokens, their text, and why it ended."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import secrets
import time
from array import array
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from flodl_modules.module_utils.base.findings import refuse

from ..protocol import MAX_TOP
from .metrics import RequestMeter
from .parsing import CHOICES_AT_ONCE
from .scheduling.jobs import GenerationJob, Logprob
from .scheduling.scheduler import Scheduler
from .text.codec import TextCodec
from .text.decoder import StopStrings
from .text.grammar import Grammar

MAX_BIASES = 16_384
MAX_REPETITION_PENALTY = 1e6  # and its inverse is the least


@dataclass(frozen=True)
class SamplingParams:
    """How a client wants tokens chosen, and when the answer should stop."""

    max_tokens: int | None  # None is all that the context has room for; with 0 the prompt is only read
    temperature: float
    top_p: float
    top_k: int
    seed: int | None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # how many of the likeliest tokens come with each; None for no logprobs
    prompt_logprobs: bool = False  # for the prompt's tokens too, with as many of the likeliest
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    frequency_penalty: float = 0.0  # this and the next count the answer's tokens
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0  # this one the prompt's too
    min_p: float = 0.0
    grammar: Grammar | None = None
    stop_token_ids: Sequence[int] = ()
    min_tokens: int = 0  # that the answer has before a stop token or a stop string can end it
    cache_salt: str = ""


def cache_scope(key_id: str, salt: str) -> str:
    """Requests share cached prefixes only within one. An id has no slash, so no salt leaves its key."""
    return f"{key_id}/{salt}"


def _check(sampling: SamplingParams, vocab: int) -> None:
    """Refuse what no stage could compute, whichever route it came by."""
    if (sampling.logprobs or 0) > MAX_TOP:
        cause = f"Logprobs come with at most {MAX_TOP} of the likeliest tokens."
    elif len(sampling.logit_bias) > MAX_BIASES:
        cause = f"logit_bias has over {MAX_BIASES:,} tokens."
    elif not all(0 <= token < vocab for token in sampling.logit_bias):
        cause = f"logit_bias names a token that the model lacks: it has 0 to {vocab - 1}."
    elif not all(0 <= token < vocab for token in sampling.stop_token_ids):
        cause = f"stop_token_ids names a token that the model lacks: it has 0 to {vocab - 1}."
    elif sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
        cause = f"min_tokens is above the limit of {sampling.max_tokens} new tokens."
    elif not 1 / MAX_REPETITION_PENALTY <= sampling.repetition_penalty <= MAX_REPETITION_PENALTY:
        cause = f"repetition_penalty is not within a factor of {MAX_REPETITION_PENALTY:,.0f} of 1."
    else:
        return
    raise refuse("bad-request", cause, "Correct it and ask again.", permanent=True)


class Completion:
    """One continuation of one prompt, as text.

    Where they are asked for, `logprobs` has an entry for each of `token_ids`, and `prompt_logprobs` one for
    each of the prompt's tokens by the time of the first piece.
    """

    def __init__(self, codec: TextCodec, prompt: list[int], sampling: SamplingParams, *, chat: bool) -> None:
        vocab = codec.config["vocab_size"]
        _check(sampling, vocab)
        self._only_reads = sampling.max_tokens == 0
        most = 1 if self._only_reads else sampling.max_tokens or codec.context
        ends = frozenset() if sampling.ignore_eos else codec.stop_tokens(chat=chat)
        ends = ends.union(codec.special_tokens(sampling.stop), sampling.stop_token_ids)
        ends |= sampling.grammar.ends if sampling.grammar else frozenset()
        self.job = GenerationJob(
            prompt=array("i", prompt),  # a list takes ten times the memory, and hundreds of prompts may wait
            max_tokens=min(most, codec.context - len(prompt)),
            stop_tokens={token for token in ends if 0 <= token < vocab},  # a config may name any
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            seed=sampling.seed,
            min_p=sampling.min_p,
            logit_bias=sampling.logit_bias,
            repetition_penalty=sampling.repetition_penalty,
            frequency_penalty=sampling.frequency_penalty,
            presence_penalty=sampling.presence_penalty,
            min_tokens=sampling.min_tokens,
            grammar=sampling.grammar,
            top_logprobs=sampling.logprobs,
            scores_prompt=sampling.prompt_logprobs,
        )
        self.cache_salt = sampling.cache_salt
        self.counts_prompt = True  # of several choices, only the first does
        self.token_ids: list[int] = []
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs = self.job.prompt_logprobs
        self.finish_reason: str | None = None
        self._decoder = codec.decoder(after=() if chat else prompt)
        self._stops = StopStrings(sampling.stop)

    @property
    def may_stop(self) -> bool:
        """Whether stop strings count in the newest token's text."""
        return len(self.token_ids) > self.job.min_tokens

    async def pieces(self, scheduler: Scheduler, meter: RequestMeter) -> AsyncGenerator[str, None]:
        """The text that each token adds, which may be none. `finish_reason` is set before the last.

        With `max_tokens` 0 there is one empty piece, and no token.
        """
        job, latest = self.job, 0.0
        job.cache_scope = cache_scope(meter.key_id, self.cache_salt)
        async with contextlib.aclosing(scheduler.generate(job)) as tokens:
            async for token in tokens:
                before, latest = latest, time.monotonic()
                if self.token_ids:
                    meter.next_token(latest - before)
                else:
                    prompt, cached = (len(job.prompt), job.cached) if self.counts_prompt else (0, 0)
                    meter.first_token(prompt, cached, kept=not self._only_reads)
                yield self._add(token)
                if self.finish_reason:
                    return

    def _add(self, token: int) -> str:
        job = self.job
        if self._only_reads:
            self.finish_reason = "length"
            return ""
        if job.top_logprobs is not None:
            self.logprobs.append(job.logprobs[len(self.token_ids)])
        self.token_ids.append(token)
        ended = token in job.stop_tokens
        last = ended or len(self.token_ids) == job.max_tokens
        piece = self._decoder.flush() if ended else self._decoder.push(token, last=last)
        if self.may_stop:
            piece = self._stops.push(piece, last=last)
        if last or self._stops.found:
            self.finish_reason = "stop" if ended or self._stops.found else "length"
        return piece


def check_prompts(tokens: int, context: int) -> None:
    """Refuse choices whose prompts, which are all held from the start, have too many tokens together."""
    if tokens > CHOICES_AT_ONCE * context:
        cause = f"The prompts of all choices have over {CHOICES_AT_ONCE * context:,} tokens together."
        raise refuse("bad-request", cause, "Send fewer prompts at once, or lower n.", permanent=True)


def choices(
    codec: TextCodec, prompt: list[int], sampling: SamplingParams, n: int, *, chat: bool
) -> list[Completion]:
    """`n` completions of one prompt, each with its own draws, to be run `together` in this order."""
    check_prompts(n * len(prompt), codec.context)
    found = [Completion(codec, prompt, sampling, chat=chat)]
    for copy in range(1, n):
        # Left without a seed, a further choice would take the cluster's too, and repeat the first.
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed + copy
        found.append(
            Completion(codec, prompt, replace(sampling, seed=seed, prompt_logprobs=False), chat=chat)
        )
        found[-1].prompt_logprobs, found[-1].counts_prompt = found[0].prompt_logprobs, False
    return found


async def together(
    completions: Sequence[Completion], scheduler: Scheduler, meter: RequestMeter
) -> AsyncGenerator[tuple[int, str], None]:
    """Run completions at once, and give each piece with its completion's index. The caller closes this.

    Past CHOICES_AT_ONCE, each joins the queue when another ends, so other requests do not wait for them all.
    A prompt, or the start of one, that several have is computed once. A completion does not move on while the
    caller has its piece, so its `token_ids`, `logprobs` and `finish_reason` are then those up to that piece.
    """
    async with contextlib.AsyncExitStack() as held:
        streams = [one.pieces(scheduler, meter) for one in completions]
        for stream in streams:
            held.push_async_callback(stream.aclose)
        if len(streams) == 1:  # a task for each token would only cost time
            async for piece in streams[0]:
                yield 0, piece
            return
        unbegun = iter(range(len(streams)))
        first = itertools.islice(unbegun, CHOICES_AT_ONCE)
        asked = {asyncio.ensure_future(anext(streams[index])): index for index in first}
        try:
            while asked:
                done, _ = await asyncio.wait(asked, return_when=asyncio.FIRST_COMPLETED)
                for task in sorted(done, key=asked.__getitem__):
                    index = asked.pop(task)
                    yield index, task.result()
                    if completions[index].finish_reason:
                        await streams[index].aclose()  # or after a stop string its tokens would go on
                        index = next(unbegun, -1)
                    if index >= 0:
                        asked[asyncio.ensure_future(anext(streams[index]))] = index
        finally:
            for task in asked:
                task.cancel()
            await asyncio.gather(*asked, return_exceptions=True)
