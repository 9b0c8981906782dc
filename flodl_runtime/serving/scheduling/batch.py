"""What the batcher records of each running request, and of each step until its result is in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...protocol import DraftOrder, Run
from .blocks import BlockTable
from .jobs import ScheduledRequest


@dataclass(eq=False, slots=True)
class Running:
    """A request from its admission until it gives up its slot and blocks."""

    request: ScheduledRequest
    slot: int
    table: BlockTable
    fed: int  # positions that are sent or were cached, without drafts that are not yet accepted
    chunk: int  # prompt positions in a step that starts with it
    awaited: int = 0  # steps under way that will give it a token
    has_asked: bool = False  # for any token

    @property
    def lacks_mask(self) -> bool:
        """Whether a step that took it now would have to wait for its slow grammar."""
        constraint = self.request.constraint
        return constraint is not None and constraint.is_slow and constraint.ready <= self.fed


@dataclass
class Batch:
    """A step as it is put together, and then while it is under way."""

    sent_at: float
    ahead: int  # steps that were under way then
    runs: list[Run] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    copies: list[list[int]] = field(default_factory=list)
    prompts: list[Running] = field(default_factory=list)
    asked: list[tuple[Running, Sequence[int]]] = field(default_factory=list)  # for a token, with a draft
    scored: list[tuple[Running, range]] = field(default_factory=list)  # these positions of its prompt
    scores: int = 0  # that its result has
    # The requests whose masks are yet to be ordered, each with the position of its new token and its draft.
    masked: list[tuple[Running, int, Sequence[int]]] = field(default_factory=list)
    decodes: bool = False
    drafts: bool = False
    from_model: bool = False  # its draft is the draft model's
    order: DraftOrder | None = None
    timed: bool = False  # no prompt is in it, or holds it up

    def add(self, one: Running, tokens: Sequence[int], draft: Sequence[int] = (), *, asks: bool) -> None:
        start, one.fed = one.fed, one.fed + len(tokens)
        stop = one.fed + len(draft)
        sampling = list(map(one.request.sampling, range(one.fed, stop + 1))) if asks else []
        extras = one.request.extras(start, stop, asks=asks, first=not one.has_asked)
        self.runs.append(Run(one.slot, start, stop - start, sampling, *one.table.unsent(stop), extras))
        self.tokens += tokens
        self.tokens += draft
        if asks:
            one.awaited, one.has_asked = one.awaited + 1, True
            self.asked.append((one, draft))
        if extras:
            self.scores += len(extras.targets) + (extras.top is not None) * len(sampling)
            if extras.targets:
                self.scored.append((one, range(start + 1, start + 1 + len(extras.targets))))
            if extras.masked:
                self.masked.append((one, one.fed, draft))
