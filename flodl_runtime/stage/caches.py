"""A stage's pool of KV cache blocks, in each place that the setting `kv_cache` can put it."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from flodl_modules.module_utils.model.description import Description
from flodl_modules.module_utils.model.memory import CACHE_BLOCK, blocks_for

from ..protocol import Run
from .layers import BlockTable, Span, Stage


class BlockTables:
    """The block table of each slot, kept up from the runs' new entries."""

    def __init__(self, context: int) -> None:
        self._tables: dict[int, BlockTable] = collections.defaultdict(
            lambda: np.zeros(blocks_for(context), np.int32)
        )

    def span(self, run: Run) -> Span:
        table = self._tables[run.slot]
        if run.blocks:
            table[run.first_block : run.first_block + len(run.blocks)] = run.blocks
        return Span(table[: blocks_for(run.position + run.count)], run.position, run.count)


class Pass(Protocol):
    """Some layers with their cache."""

    def __call__(self, x: Tensor, spans: Sequence[Span], slots: Sequence[int]) -> Tensor:
        """Hidden states in and out, for the spans in order. Each span is of the request in its slot."""

    def copy(self, source: int, target: int) -> None:
        """Make one block hold what another does."""


def passes(stages: Sequence[Stage], kv_cache: str, context: int, blocks: int) -> list[Pass]:
    """What runs these stages in order."""
    if isinstance(stages[0].arch, Description):
        from .generic.stage import Requests  # a tuned stage never imports transformers

        return [Requests(stage, context, blocks, on_host=kv_cache == "host") for stage in stages]
    if kv_cache == "none":
        return [Recomputed(stages, context, blocks)]
    return [
        OnHost(stage, context, blocks) if kv_cache == "host" and stage.on_gpu else OnDevice(stage, blocks)
        for stage in stages
    ]


class OnDevice:
    """Keeps keys and values on the stage's device."""

    def __init__(self, stage: Stage, blocks: int) -> None:
        self._stage, self._cache = stage, stage.new_cache(blocks * CACHE_BLOCK)
        stage.prepare(self._cache)

    def __call__(self, x: Tensor, spans: Sequence[Span], slots: Sequence[int]) -> Tensor:
        return self._stage.run(x, self._cache, spans)

    def copy(self, source: int, target: int) -> None:
        self._cache[:, target] = self._cache[:, source]


class OnHost:
    """Keeps keys and values in RAM, and copies one layer's of one request at a time to the GPU."""

    def __init__(self, stage: Stage, context: int, blocks: int) -> None:
        self._stage = stage
        self._lent = stage.new_cache(context, 1)
        self._cache = torch.empty(stage.depth, blocks, *self._lent.shape[2:], dtype=stage.cache_type)

    def __call__(self, x: Tensor, spans: Sequence[Span], slots: Sequence[int]) -> Tensor:
        return torch.cat(list(map(self._one, x.split([span.length for span in spans]), spans)))

    def copy(self, source: int, target: int) -> None:
        self._cache[:, target] = self._cache[:, source]

    def _one(self, x: Tensor, span: Span) -> Tensor:
        lent, table = self._lent, torch.from_numpy(span.blocks).long()
        old, new = slice(blocks_for(span.position)), slice(span.position // CACHE_BLOCK, len(table))
        for layer, kept in enumerate(self._cache):
            lent[0, old] = kept[table[old]]
            x = self._stage.forward(x, self._lent, span.position, layer)
            kept[table[new]] = lent[0, new].cpu()
        return x


class Recomputed:
    """Keeps only the hidden states that came in. The whole context passes through one layer after another."""

    def __init__(self, stages: Sequence[Stage], context: int, blocks: int) -> None:
        self._stages = [(stage, stage.new_cache(context, 1)) for stage in stages]
        self._inputs = torch.empty(blocks, CACHE_BLOCK, stages[0].arch.hidden)

    def __call__(self, x: Tensor, spans: Sequence[Span], slots: Sequence[int]) -> Tensor:
        return torch.cat(list(map(self._one, x.split([span.length for span in spans]), spans)))

    def copy(self, source: int, target: int) -> None:
        self._inputs[target] = self._inputs[source]

    def _one(self, x: Tensor, span: Span) -> Tensor:
        inputs, places = self._inputs.flatten(0, 1), span.places()
        inputs[places[span.position :]] = x.to("cpu", torch.float32)
        states = inputs[places]
        for stage, cache in self._stages:
            for layer in range(stage.depth):
                for index, chunk in enumerate(states.split(stage.chunk)):
                    chunk.copy_(stage.forward(chunk, cache, index * stage.chunk, layer))
        return states[span.position :].clone()
