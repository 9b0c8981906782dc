"""What a node keeps of each request between steps: the three settings of `kv_cache`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from flodl_modules.module_utils.model.memory import PREFILL_CHUNK

from ..protocol import Run
from .layers import Span, Stage

Pass = Callable[[Tensor, Sequence[Run]], Tensor]  # hidden states in and out, for the runs in order


def passes(stages: Sequence[Stage], kv_cache: str, context: int, slots: int) -> list[Pass]:
    if kv_cache == "none":
        return [Recomputed(stages, context, slots)]
    return [
        (OnHost if kv_cache == "host" and stage.device.type != "cpu" else OnDevice)(stage, context, slots)
        for stage in stages
    ]


class OnDevice:
    def __init__(self, stage: Stage, context: int, slots: int) -> None:
        self._stage = stage
        self._caches = [stage.new_cache(context) for _ in range(slots)]

    def __call__(self, x: Tensor, runs: Sequence[Run]) -> Tensor:
        return self._stage.run(x, [Span(self._caches[run.slot], run.position, run.count) for run in runs])


class OnHost:
    """For torch's layers on a GPU, which is lent one layer's keys and values of one request at a time."""

    def __init__(self, stage: Stage, context: int, slots: int) -> None:
        self._stage = stage
        self._lent = stage.new_cache(context, 1)
        self._caches = torch.empty(slots, stage.depth, *self._lent.shape[1:], dtype=stage.cache_type)

    def __call__(self, x: Tensor, runs: Sequence[Run]) -> Tensor:
        return torch.cat(list(map(self._one, x.split([run.count for run in runs]), runs)))

    def _one(self, x: Tensor, run: Run) -> Tensor:
        lent, old, new = self._lent[0], slice(run.position), slice(run.position, run.position + run.count)
        for layer, kept in enumerate(self._caches[run.slot]):
            lent[:, :, old] = kept[:, :, old]
            x = self._stage.run(x, [Span(self._lent, run.position, run.count)], layer)
            kept[:, :, new] = lent[:, :, new]
        return x


class Recomputed:
    """Keeps only the hidden states that came in. The whole context passes through one layer after another."""

    def __init__(self, stages: Sequence[Stage], context: int, slots: int) -> None:
        self._stages = [(stage, stage.new_cache(context, 1)) for stage in stages]
        self._inputs = torch.empty(slots, context, stages[0].arch.hidden)

    def __call__(self, x: Tensor, runs: Sequence[Run]) -> Tensor:
        return torch.cat(list(map(self._one, x.split([run.count for run in runs]), runs)))

    def _one(self, x: Tensor, run: Run) -> Tensor:
        inputs = self._inputs[run.slot, : run.position + run.count]
        inputs[run.position :] = x
        states = inputs.clone()
        for stage, cache in self._stages:
            for layer in range(stage.depth):
                for index, chunk in enumerate(states.split(PREFILL_CHUNK)):
                    chunk.copy_(stage.run(chunk, [Span(cache, index * PREFILL_CHUNK, len(chunk))], layer))
        return states[run.position :].clone()
