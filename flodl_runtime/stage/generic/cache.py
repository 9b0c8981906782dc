"""One request's cache, as the model sees it.

Plain keys and values lie in the stage's pool of blocks. Any other state, such as a recurrent layer's, is in
transformers' own objects, which belong to the request.
"""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicSlidingWindowLayer

from flodl_modules.module_utils.model.description import Description, Pages

from ..layers import Span


class PagedLayer(DynamicSlidingWindowLayer):
    """A layer's keys and values, as some columns of the pool."""

    def __init__(self, pages: Pages, columns: Tensor) -> None:
        super().__init__(pages.window or sys.maxsize)
        self.is_sliding, self._pages, self._columns = bool(pages.window), pages, columns
        self.places = torch.empty(0)  # the pool's row for each position, up to the step's last

    def get_max_length(self) -> int:
        return self.sliding_window if self.is_sliding else -1

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Both are [1, heads, positions, size]. Returns them with the earlier positions that are in view."""
        position, columns = self.cumulative_length, self._columns
        rows = torch.cat([one[0].transpose(0, 1).flatten(1) for one in (key_states, value_states)], 1)
        columns[self.places[position:]] = rows.to(columns)
        self.cumulative_length = len(self.places)
        seen = columns.index_select(0, self.places[max(0, position - self.sliding_window + 1) :])
        keys, values = seen.to(key_states).tensor_split([math.prod(self._pages.keys)], 1)
        return _by_heads(keys, self._pages.keys), _by_heads(values, self._pages.values)


def _by_heads(rows: Tensor, shape: tuple[int, ...]) -> Tensor:
    return rows.view(1, len(rows), *shape).transpose(1, 2)


class RequestCache:
    """One request's cache for some layers. `pool` is [positions, their `cache_width`]."""

    def __init__(self, config: Any, arch: Description, layers: tuple[int, int], pool: Tensor) -> None:
        self.cache: Any = DynamicCache(config=config)
        self.length, self._device = 0, pool.device
        self._paged: list[PagedLayer] = []
        self._elsewhere: list[Any] = []  # those of other stages, which the model asks for lengths
        column = 0
        for index, layer in enumerate(arch.layer_list):
            if not layers[0] <= index < layers[1]:
                self._elsewhere += [one for at, one in enumerate(self.cache.layers) if at in layer.caches]
                continue
            for pages in layer.pages:
                self._paged.append(PagedLayer(pages, pool[:, column : column + pages.width]))
                self.cache.layers[pages.cache], column = self._paged[-1], column + pages.width

    def prepare(self, span: Span) -> Any:
        """The cache for the model, ready for these positions."""
        places = span.places().to(self._device)
        for paged in self._paged:
            paged.cumulative_length, paged.places = span.position, places
        for layer in self._elsewhere:
            layer.cumulative_length = span.position
            layer.get_seq_length = functools.partial(int, span.position)
            if hasattr(layer, "has_previous_state"):
                layer.has_previous_state = dict.fromkeys(layer.has_previous_state, span.position > 0)
        self.length = span.position + span.length
        return self.cache
