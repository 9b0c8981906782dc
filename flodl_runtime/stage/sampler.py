"""The end of a step on the last stage: biases, penalties and masks, the choice of tokens, and logprobs."""

from __future__ import annotations

import functools
import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ..protocol import MAX_SCORES, SAMPLED, Penalties, Run, Sampling, Score, Step
from .layers import Stage
from .sampling import FORBIDDEN

Entries = tuple[NDArray[np.int32], NDArray[np.float32]]  # some tokens, with a number for each
_TOO_EARLY = -1e12  # a stop token's bias. It is above FORBIDDEN, for a grammar that allows no other token.


class Controller(Protocol):
    """What passes between the last stage and its controller in the middle of a step."""

    def masks(self) -> Sequence[bytes | None]:
        """Waits for this step's: one for each `Sampling` of its masked runs."""

    def report(self, scores: Sequence[Score]) -> None: ...


class _History:
    """A request's penalties, and the tokens that they count."""

    def __init__(self, penalties: Penalties) -> None:
        self._start, self._answer = penalties.start, array("i", penalties.answer)
        self._prompt = np.array(penalties.prompt, np.int32)
        biases = dict(zip(penalties.biased, penalties.biases, strict=True))
        self._bias, self._min_tokens = _entries(biases), penalties.min_tokens
        self._early_bias = _entries(biases | dict.fromkeys(penalties.stop_tokens, _TOO_EARLY))
        self._repetition = penalties.repetition
        self._frequency, self._presence = penalties.frequency, penalties.presence

    def follow(self, position: int, tokens: Sequence[int]) -> None:
        """Take a run's tokens in, in place of any draft that was wrong."""
        skipped = max(0, self._start - position)
        self._answer[position + skipped - self._start :] = array("i", tokens[skipped:])

    def entries(self, position: int) -> tuple[Entries, Entries, Entries]:
        """For the token at a position: the biases, the factors for repetition, and what is taken off."""
        used, counts = np.unique(
            np.array(self._answer[: position - self._start], np.int32), return_counts=True
        )
        seen = np.concatenate([self._prompt, used]) if self._repetition != 1 else used[:0]
        costs = (self._frequency * counts + self._presence).astype(np.float32)
        bias = self._early_bias if position - self._start < self._min_tokens else self._bias
        return bias, (seen, np.full(len(seen), self._repetition, np.float32)), (used, costs)


def _entries(numbers: dict[int, float]) -> Entries:
    return np.array(list(numbers), np.int32), np.array(list(numbers.values()), np.float32)


class _Row(NamedTuple):
    """A position of a step that gives a token."""

    at: int  # among the step's
    how: Sampling
    position: int  # of that token in its request
    history: _History | None
    masked: bool
    top: int | None


class Sampler:
    """Keeps what each slot's next token depends on, apart from the cache."""

    def __init__(self) -> None:
        self._last: dict[int, int] = {}
        self._histories: dict[int, _History] = {}

    def tokens(self, step: Step) -> list[int]:
        """The step's tokens, with each `SAMPLED` replaced by the one that its slot last got."""
        tokens = step.tokens or []
        if SAMPLED not in tokens:
            return tokens
        slots = (run.slot for run in step.runs for _ in range(run.count))
        pairs = zip(slots, tokens, strict=True)
        return [self._last[slot] if token == SAMPLED else token for slot, token in pairs]

    def sample(self, stage: Stage, step: Step, x: Tensor, controller: Controller | None) -> list[int | None]:
        """A token for each `Sampling`, or None where a logit is not finite. x is the last layer's output."""
        runs = list(zip(step.runs, itertools.accumulate(run.count for run in step.runs), strict=True))
        if any(run.extras for run in step.runs):
            assert controller
            _score_targets(stage, runs, x, controller)
            tokens = _choose(stage, list(self._rows(runs, self.tokens(step))), x, controller)
        else:
            rows = [row for run, end in runs for row in range(end - len(run.sampling), end)]
            sampling = [how for run in step.runs for how in run.sampling]
            tokens = stage.sample(x if len(rows) == len(x) else x[rows], sampling) if rows else []
        slots = (run.slot for run in step.runs for _ in run.sampling)
        self._last.update(zip(slots, (token or 0 for token in tokens), strict=True))
        return tokens

    def _rows(self, runs: Sequence[tuple[Run, int]], tokens: list[int]) -> Iterator[_Row]:
        for run, end in runs:
            extras, history = run.extras, None
            if extras and extras.penalties:
                self._histories[run.slot] = _History(extras.penalties)
            if extras and extras.penalized:
                history = self._histories[run.slot]
                history.follow(run.position, tokens[end - run.count : end])
            masked, top = (extras.masked, extras.top) if extras else (False, None)
            for back, how in enumerate(run.sampling, -len(run.sampling)):
                yield _Row(end + back, how, run.position + run.count + back + 1, history, masked, top)


def _score_targets(stage: Stage, runs: Sequence[tuple[Run, int]], x: Tensor, controller: Controller) -> None:
    """Report the logprobs of prompts' tokens, a few rows at a time, which bounds memory and messages."""
    wanted = [
        (row, target, run.extras.top or 0)
        for run, end in runs
        if run.extras
        for row, target in enumerate(run.extras.targets, end - run.count)
    ]
    size = min(stage.logit_rows, MAX_SCORES)
    for start in range(0, len(wanted), size):
        rows, targets, tops = zip(*wanted[start : start + size], strict=True)
        controller.report(_scores(stage.logits(x[list(rows)]).log_softmax(1), targets, tops))


def _scores(logprobs: Tensor, tokens: Sequence[int], tops: Sequence[int]) -> list[Score]:
    own = logprobs.gather(1, torch.tensor(tokens).to(logprobs.device)[:, None])[:, 0].tolist()
    values, best = (part.tolist() for part in logprobs.topk(min(max(tops), logprobs.shape[1])))
    return [(own[row], best[row][:top], values[row][:top]) for row, top in enumerate(tops)]


def _choose(stage: Stage, rows: Sequence[_Row], x: Tensor, controller: Controller) -> list[int | None]:
    masks = functools.cache(lambda: iter(controller.masks()))  # asked for as late as can be

    def choose(part: Sequence[_Row]) -> list[int | None]:
        logits = stage.logits(x[[row.at for row in part]])
        tops = {at: row.top for at, row in enumerate(part) if row.top is not None}
        logprobs = logits[list(tops)].log_softmax(1) if tops else None
        _penalize(
            logits, {at: row.history.entries(row.position) for at, row in enumerate(part) if row.history}
        )
        _mask(logits, {at: mask for at, row in enumerate(part) if row.masked and (mask := next(masks()))})
        tokens = stage.pick(logits, [row.how for row in part])
        if logprobs is not None:
            controller.report(_scores(logprobs, [tokens[at] or 0 for at in tops], list(tops.values())))
        return tokens

    size = stage.logit_rows
    if any(row.top is not None for row in rows):  # their logprobs are held beside the logits
        size = min(max(1, size // 2), MAX_SCORES)
    return [token for start in range(0, len(rows), size) for token in choose(rows[start : start + size])]


def _penalize(logits: Tensor, by_row: dict[int, tuple[Entries, Entries, Entries]]) -> None:
    """Change the logits in place, in the order of transformers' processors, and for all rows at once."""
    changes: list[Callable[[Tensor, Tensor], Tensor]] = [torch.add, _repeated, torch.sub]
    for change, parts in zip(changes, zip(*by_row.values(), strict=True), strict=False):
        rows = np.repeat(list(by_row), [len(tokens) for tokens, _ in parts])
        if len(rows):
            joined = rows, *map(np.concatenate, zip(*parts, strict=True))
            row, token, number = (torch.from_numpy(one).to(logits.device) for one in joined)
            logits[row, token] = change(logits[row, token], number)  # a token listed twice changes once


def _repeated(logits: Tensor, factors: Tensor) -> Tensor:
    return torch.where(logits < 0, logits * factors, logits / factors)


def _mask(logits: Tensor, by_row: dict[int, bytes]) -> None:
    """Forbid the tokens whose bit is 0, in place, and any that the model has beyond its tokenizer's."""
    if not by_row:
        return
    vocab, size = logits.shape[1], -(-logits.shape[1] // 8)
    joined = bytearray().join(mask[:size].ljust(size, b"\0") for mask in by_row.values())
    packed = torch.frombuffer(joined, dtype=torch.uint8).to(logits.device).int()
    added = functional.embedding(packed, _bits(logits.device)).view(len(by_row), -1)
    for row, one in zip(by_row, added, strict=True):
        logits[row] += one[:vocab]


@functools.cache
def _bits(device: torch.device) -> Tensor:
    """For each value of a mask's byte, what it adds to its eight logits."""
    return torch.tensor([[FORBIDDEN * (~byte >> bit & 1) for bit in range(8)] for byte in range(256)]).to(
        device
    )
