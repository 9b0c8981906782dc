"""What goes into the next step, and which tokens each cache slot holds. Touches no tensor or socket."""

from __future__ import annotations

import asyncio
import hashlib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.model.memory import PREFILL_CHUNK

from ..protocol import Run, Sampling

SHORTEST_CHUNK = 60  # below this, reading the weights costs more than computing with them
_CHUNKS_PER_HOP = 8


class CacheSlots:
    """The free cache slots, and the tokens that each still holds."""

    def __init__(self, count: int) -> None:
        self._free: dict[int, list[int]] = {slot: [] for slot in range(count)}  # longest unused first

    def __bool__(self) -> bool:
        return bool(self._free)

    def take(self, prompt: Sequence[int]) -> tuple[int, int]:
        """A free slot, and how many of the prompt's tokens it holds. The last is always left to run.

        A slot that shares only a little, such as a system prompt, is kept for its own conversation.
        """
        shared = {slot: _common(tokens, prompt) for slot, tokens in self._free.items()}
        close = [slot for slot, tokens in self._free.items() if tokens and 2 * shared[slot] >= len(tokens)]
        empty = [slot for slot, tokens in self._free.items() if not tokens]
        slot = max(close, key=shared.__getitem__) if close else [*empty, *self._free][0]
        del self._free[slot]
        return slot, min(shared[slot], len(prompt) - 1)

    def give_back(self, slot: int, tokens: list[int]) -> None:
        """Stages run steps in order, so a slot can be dealt out again while its last steps are under way."""
        self._free[slot] = tokens

    def forget(self) -> None:
        self._free = {slot: [] for slot in self._free}


def _common(ours: Sequence[int], theirs: Sequence[int]) -> int:
    differing = (index for index, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(ours), len(theirs)))


@dataclass
class GenerationJob:
    """A prompt and how to continue it."""

    prompt: list[int]
    max_tokens: int
    stop_tokens: Collection[int]
    temperature: float
    top_p: float
    top_k: int
    seed: int | None
    cached: int = 0  # prompt tokens that a cache already held; known with the first new token


@dataclass(eq=False)
class ScheduledRequest:
    """`tokens` is all that is needed to go on: after a failover they are simply fed again."""

    job: GenerationJob
    seed: int
    tokens: list[int]
    slot: int = -1
    fed: int = 0  # positions sent to the stages in this epoch
    replays: int = 0  # epochs lost since its last token
    out: asyncio.Queue[int | Refusal | None] = field(default_factory=asyncio.Queue)

    @property
    def unfed(self) -> int:
        return len(self.tokens) - self.fed

    def feed(self, count: int) -> tuple[Run, list[int]]:
        job, start = self.job, self.fed
        self.fed += count
        how = (
            None if self.unfed else Sampling(job.temperature, job.top_p, job.top_k, draw(self.seed, self.fed))
        )
        return Run(self.slot, start, count, how), self.tokens[start : self.fed]


def draw(seed: int, position: int) -> float:
    """The random number for a position: the same whichever stages compute it, and in whichever epoch."""
    return (int.from_bytes(hashlib.sha256(f"{seed}:{position}".encode()).digest()[:8], "big") >> 11) / 2**53


def next_batch(
    running: Sequence[ScheduledRequest], stages: int, *, may_decode: bool
) -> list[tuple[ScheduledRequest, int]]:
    """Requests with how many positions of each to run. `running` has the longest waiting first.

    Decoding requests go in as many batches as there are stages: fewer would leave a stage idle, and more
    would read the weights more often. What room is left goes to prompts.
    """
    share = math.ceil(sum(request.unfed <= 1 for request in running) / stages) if may_decode else 0
    batch = [(request, 1) for request in running if request.unfed == 1][: min(share, PREFILL_CHUNK)]
    prompts = [request for request in running if request.unfed > 1]
    if prompts:
        room = min(
            _chunk(sum(len(request.tokens) for request in prompts), stages), PREFILL_CHUNK - len(batch)
        )
        for request in prompts:
            if count := min(request.unfed, room):
                batch.append((request, count))
                room -= count
    return batch


def _chunk(length: int, stages: int) -> int:
    """Stages idle while the first chunk fills the pipeline, so that should be a small part of the whole."""
    if stages == 1:
        return PREFILL_CHUNK
    return max(1, length // (_CHUNKS_PER_HOP * (stages - 1) * SHORTEST_CHUNK)) * SHORTEST_CHUNK
