"""A stage that runs transformers' layers.

What passes from stage to stage is a row for each position: its hidden states, flattened, and last its token.
Every stage starts the model from the tokens, as some layers read them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flodl_modules.module_utils.model.description import Description
from flodl_modules.module_utils.model.memory import CACHE_BLOCK, FLOOR_CONTEXTS, blocks_for
from flodl_modules.module_utils.model.precision import Precision

from ..layers import DTYPES, Span, Stage
from .batching import run_together
from .cache import RequestCache
from .skeleton import Model
from .slices import Slices


class GenericStage(Stage):
    """Some layers of a model of transformers. Hidden states are f32 at any precision."""

    def __init__(
        self,
        arch: Description,
        layers: tuple[int, int],
        precision: Precision,
        device: torch.device,
        model: Model,
        slices: Slices,
    ) -> None:
        self.arch = self.description = arch  # type: ignore[assignment]
        self.device, self.depth, self.cache_type = device, layers[1] - layers[0], DTYPES[precision.cache]
        self.chunk, self._layers, self._config, self._slices = arch.chunk, layers, model.config, slices

    def new_cache(self, positions: int, depth: int | None = None, device: str | None = None) -> Tensor:
        shape = 1, blocks_for(positions), CACHE_BLOCK, self.description.cache_width(*self._layers)
        return torch.empty(shape, dtype=self.cache_type, device=device or self.device)

    def embed(self, tokens: list[int]) -> Tensor:
        """Only the tokens: the model's embedding runs with its first layer."""
        return functional.pad(torch.tensor(tokens, dtype=torch.float32)[:, None], (self.arch.hidden - 1, 0))

    def request_cache(self, pool: Tensor) -> RequestCache:
        return RequestCache(self._config, self.description, self._layers, pool[0].flatten(0, 1))

    def run(self, x: Tensor, cache: Tensor, spans: Sequence[Span], only: int | None = None) -> Tensor:
        """For a model whose state is all in blocks. `Requests` keeps any other."""
        assert only is None and self.description.is_paged
        return self.run_requests(x, [(span, self.request_cache(cache)) for span in spans])

    def run_requests(self, x: Tensor, requests: Sequence[tuple[Span, RequestCache]]) -> Tensor:
        parts = x.to(self.device, torch.float32).split([span.length for span, _ in requests])
        jobs = [functools.partial(self._one, rows, *one) for rows, one in zip(parts, requests, strict=True)]
        return torch.cat(run_together(jobs))

    def logits(self, x: Tensor) -> Tensor:
        head, x = self.arch.layers, x.to(self.device, torch.float32)
        return self._slices.run((head, head + 1), x[:, -1].long(), self._hidden(x, head))[0]

    def _one(self, x: Tensor, span: Span, cache: RequestCache) -> Tensor:
        if span.position and span.length > 1 and not self.description.takes_chunks:
            spans = (Span(span.blocks, span.position + at, 1) for at in range(span.length))
            return torch.cat([self._one(row, one, cache) for row, one in zip(x.split(1), spans, strict=True)])
        start, stop = self._layers
        hidden = self._hidden(x, start) if start else None
        hidden = self._slices.run(self._layers, x[:, -1].long(), hidden, span.position, cache.prepare(span))
        rows = hidden.movedim(self.description.cuts[stop].index(-1), 0).reshape(len(x), -1)
        return torch.cat([functional.pad(rows, (0, self.arch.hidden - 1 - rows.shape[1])), x[:, -1:]], 1)

    def _hidden(self, x: Tensor, cut: int) -> Tensor:
        """The hidden states in the model's shape."""
        shape = self.description.cuts[cut]
        others = [size for size in shape if size >= 0]
        hidden = x[:, : math.prod(others)].reshape(len(x), *others).movedim(0, shape.index(-1))
        return hidden.clone(memory_format=torch.contiguous_format)


class Requests:
    """A stage with its pool of blocks, on its device or in RAM, and with each slot's own state."""

    def __init__(self, stage: Stage, context: int, blocks: int, *, on_host: bool) -> None:
        assert isinstance(stage, GenericStage)
        self._stage, self._arch = stage, stage.description
        self._pool = stage.new_cache(blocks * CACHE_BLOCK, device="cpu" if on_host else None)
        self._step_bytes = self._arch.step_bytes(context, FLOOR_CONTEXTS)
        self._caches: dict[int, RequestCache] = {}
        self._holders = np.full(blocks, -1)  # the slot that last used each block

    def __call__(self, x: Tensor, spans: Sequence[Span], slots: Sequence[int]) -> Tensor:
        requests = [(span, self._cache_for(span, slot)) for span, slot in zip(spans, slots, strict=True)]
        batches = list(self._batches(requests))
        parts = x.split([sum(span.length for span, _ in batch) for batch in batches])
        return torch.cat(list(map(self._stage.run_requests, parts, batches)))

    def copy(self, source: int, target: int) -> None:
        self._pool[:, target] = self._pool[:, source]

    def _batches(
        self, requests: list[tuple[Span, RequestCache]]
    ) -> Iterator[list[tuple[Span, RequestCache]]]:
        """As many requests at a time as the planned working memory holds."""
        first, taken = 0, 0
        for at, (span, _) in enumerate(requests):
            need = self._arch.span_bytes(span.length, span.position + span.length)
            if at > first and taken + need > self._step_bytes:
                yield requests[first:at]
                first, taken = at, 0
            taken += need
        yield requests[first:]

    def _cache_for(self, span: Span, slot: int) -> RequestCache:
        if not self._arch.is_paged:
            self._forget_ended(span, slot)
        if slot not in self._caches:
            self._caches[slot] = self._stage.request_cache(self._pool)
        if not self._arch.is_paged and self._caches[slot].length != span.position:
            raise IndexError("this model's state cannot go back, or start from another request's")
        return self._caches[slot]

    def _forget_ended(self, span: Span, slot: int) -> None:
        """Drop the state of each request whose slot or blocks another now has, as it has ended."""
        ended = {*np.unique(self._holders[span.blocks]).tolist()} - {slot, -1}
        for other in ended if span.position else {*ended, slot}:
            self._caches.pop(other, None)
            self._holders[self._holders == other] = -1
        self._holders[span.blocks] = slot
