"""A CUDA graph for each size of a short step, as launching from Python would take longer than the work."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from flodl_modules.module_utils.model.memory import GPU_ROWS

from ..layers import Span
from .batch import describe

_SIZES = [1 << power for power in range(GPU_ROWS.bit_length())]
_FIRST_ENTRIES = 1 << 16

Work = Callable[[Tensor, Tensor, Tensor], None]  # hidden states, which it changes in place; a cache; a batch


class Graphs:
    """Captures and replays one stage's graphs.

    A graph holds addresses, so all are dropped for another cache, or when block tables need more room.
    """

    def __init__(self, states: Tensor) -> None:
        self._states, self._batch = states, states.new_empty(_FIRST_ENTRIES, dtype=torch.int32)
        self._captured_for: object = None
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def capture_all(self, work: Work, cache: Tensor) -> None:
        for size in reversed(_SIZES):  # the smaller ones then reuse the memory of the largest
            self._graph(work, cache, size)

    def run(self, work: Work, x: Tensor, cache: Tensor, spans: Sequence[Span]) -> Tensor:
        size = 1 << (len(x) - 1).bit_length()
        batch = describe(spans, size)
        if len(batch) > len(self._batch):
            self._batch = self._batch.new_empty(2 * len(batch))
        graph, states = self._graph(work, cache, size), self._states[: len(x)]
        self._batch[: len(batch)].copy_(batch, non_blocking=True)
        states.copy_(x, non_blocking=True)
        graph.replay()
        return states.clone()

    def _graph(self, work: Work, cache: Tensor, size: int) -> torch.cuda.CUDAGraph:
        """The graph for so many rows. Capturing it overwrites both buffers, and no block of the cache."""
        if self._captured_for != (wanted := (cache.data_ptr(), cache.shape, len(self._batch))):
            self._captured_for, self._graphs = wanted, {}
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        if size not in self._graphs:
            self._batch[: 2 * size] = describe([], size)
            work(self._states[:size], cache, self._batch)  # loads the kernels, which a capture may not
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                work(self._states[:size], cache, self._batch)
            self._graphs[size] = graph
        return self._graphs[size]
