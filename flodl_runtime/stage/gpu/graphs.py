"""A CUDA graph for each size of a short step, as launching from Python would take longer than the work."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..layers import Span
from .batch import describe
from .matrix import FEW_ROWS

_SIZES = [1 << power for power in range(FEW_ROWS.bit_length())]
_FIRST_ENTRIES = 1 << 16

Work = Callable[[Tensor, Tensor, Tensor], None]  # hidden states, which it changes in place; a cache; a batch


class Graphs:
    """They hold addresses, so they are captured again for another cache, or when tables need more room."""

    def __init__(self, states: Tensor) -> None:
        self._states, self._batch = states, states.new_empty(_FIRST_ENTRIES, dtype=torch.int32)
        self._cache: tuple[int, torch.Size] | None = None
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def run(self, work: Work, x: Tensor, cache: Tensor, spans: Sequence[Span]) -> Tensor:
        size = 1 << (len(x) - 1).bit_length()
        batch = describe(spans, size)
        if len(batch) > len(self._batch):
            self._batch, self._cache = self._batch.new_empty(2 * len(batch)), None
        if self._cache != (cache.data_ptr(), cache.shape):
            self._capture(work, cache)
        states = self._states[: len(x)]
        self._batch[: len(batch)].copy_(batch, non_blocking=True)
        states.copy_(x, non_blocking=True)
        self._graphs[size].replay()
        return states.clone()

    def _capture(self, work: Work, cache: Tensor) -> None:
        self._cache, self._graphs = None, {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._batch[: 2 * FEW_ROWS] = describe([], FEW_ROWS)
        for size in reversed(_SIZES):
            work(self._states[:size], cache, self._batch)  # compiles and loads the kernels
            self._graphs[size] = graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream, "thread_local"):
                work(self._states[:size], cache, self._batch)
        self._cache = cache.data_ptr(), cache.shape
