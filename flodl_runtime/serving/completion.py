"""One answer of the model: its tokens, their text, and why it ended."""

from __future__ import annotations

import contextlib
from array import array
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import dataclass

from .jobs import GenerationJob
from .metrics import RequestMeter
from .scheduler import Scheduler
from .text import TextCodec


class StopStrings:
    """Passes text on, but holds back an end that may yet become a stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.found = False

    def push(self, piece: str, *, last: bool = False) -> str:
        if not self._stops:
            return piece
        text = self._held + piece
        # The one that is complete first wins, so that the answer does not depend on the size of the pieces.
        spans = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if spans:
            self.found, self._held = True, ""
            return text[: min(spans)[1]]
        safe = len(text) if last else next(at for at in range(len(text) + 1) if self._may_stop(text[at:]))
        self._held = text[safe:]
        return text[:safe]

    def _may_stop(self, end: str) -> bool:
        return not end or any(stop.startswith(end) for stop in self._stops)


@dataclass(frozen=True)
class SamplingParams:
    """How a client wants tokens chosen, and when the answer should stop."""

    max_tokens: int | None
    temperature: float
    top_p: float
    top_k: int
    seed: int | None
    stop: Sequence[str] = ()
    ignore_eos: bool = False


class Completion:
    """One continuation of one prompt, as text."""

    def __init__(self, codec: TextCodec, prompt: list[int], sampling: SamplingParams, *, chat: bool) -> None:
        room = min(sampling.max_tokens or codec.context, codec.context - len(prompt))
        ends = frozenset() if sampling.ignore_eos else codec.stop_tokens(chat=chat)
        ends |= codec.special_tokens(sampling.stop)
        tokens = array("i", prompt)  # a list takes ten times the memory, and hundreds of prompts may wait
        self.job = GenerationJob(
            tokens, room, ends, sampling.temperature, sampling.top_p, sampling.top_k, sampling.seed
        )
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self._decoder = codec.decoder(after=() if chat else prompt)
        self._stops = StopStrings(sampling.stop)

    async def pieces(self, scheduler: Scheduler, meter: RequestMeter) -> AsyncGenerator[str, None]:
        """The text that each token adds, which may be none. `finish_reason` is set before the last."""
        job = self.job
        async with contextlib.aclosing(scheduler.generate(job)) as tokens:
            async for token in tokens:
                if self.token_ids:
                    meter.next_token()
                else:
                    meter.first_token(len(job.prompt), job.cached)
                self.token_ids.append(token)
                ended = token in job.stop_tokens
                last = ended or len(self.token_ids) == job.max_tokens
                piece = self._stops.push(self._decoder.push(token, last=last), last=last)
                if last or self._stops.found:
                    self.finish_reason = "stop" if ended or self._stops.found else "length"
                yield piece
                if self.finish_reason:
                    return
