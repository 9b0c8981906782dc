"""Runs several requests' forward passes side by side, so that each weight is read once for all of them.

Each pass is the model's own code for one request, in a greenlet. It pauses at every product, and the rows
of all passes that wait for the same matrix are multiplied together.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import greenlet
import torch
from torch import Tensor

Multiply = Callable[[Tensor], Tensor]


class _Product(NamedTuple):
    turn: tuple[int, float]  # the lowest goes first, so that a pass with few experts waits for the others
    multiply: Multiply
    x: Tensor


class _Pass(greenlet.greenlet):
    products = 0  # that it has asked for, without those of experts


def product(multiply: Multiply, x: Tensor, expert: int | None) -> Tensor:
    """`multiply(x)`, together with the other passes of this batch."""
    own = greenlet.getcurrent()
    if not isinstance(own, _Pass):
        return multiply(x)
    turn = own.products, math.inf if expert is None else expert
    own.products += expert is None
    assert own.parent is not None
    result: Tensor = own.parent.switch(_Product(turn, multiply, x))
    return result


def run_together(jobs: Sequence[Callable[[], Tensor]]) -> list[Tensor]:
    """The jobs' results, in order."""
    if len(jobs) == 1:
        return [jobs[0]()]
    passes = [_Pass(job) for job in jobs]
    states = [one.switch() for one in passes]
    while waiting := [at for at, one in enumerate(passes) if not one.dead]:
        multiply = min((states[at] for at in waiting), key=lambda wanted: wanted.turn).multiply
        served = [at for at in waiting if states[at].multiply is multiply]
        inputs = [states[at].x for at in served]
        for at, rows in zip(served, multiply(torch.cat(inputs)).split(list(map(len, inputs))), strict=True):
            states[at] = passes[at].switch(rows)
    return states
