"""Follows every tensor through a model's forward pass, to learn what each layer reads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary
from transformers import masking_utils
from transformers.cache_utils import DynamicCache

from .skeleton import Model
from .slices import call_with, hidden_of, logits_of, parts_of

STEPS = (3, 1)  # a prompt, and a token after it

Origin = int | str  # a part of the model that has computed a tensor, or a parameter that went into it


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for one in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(one)


def _watching(name: str) -> Any:
    return mock.patch.object(masking_utils, name, wraps=getattr(masking_utils, name))


class Trace(TorchDispatchMode):
    """Runs the model. Its parts are its layers and then its head, as in `slices`.

    What the model does between two parts counts as the earlier one's, as a stage runs up to the next's input.
    """

    def __init__(self, model: Model, stack: str, marks: Mapping[str, Tensor]) -> None:
        super().__init__()
        parts = parts_of(model, stack)
        self.reads: list[set[Origin]] = [set() for _ in parts]  # besides the hidden states that each is given
        self.outer: set[Origin] = set()  # what is read outside any part
        self.outputs = [0] * len(parts)
        self.shapes: list[list[torch.Size]] = [[] for _ in parts]  # of each part's input, in each step
        self.cache: Any = DynamicCache(config=model.config)
        caches = len(self.cache.layers)
        self._origins = WeakIdKeyDictionary()
        self._part: int | None = None
        for name, mark in marks.items():
            self._label(mark, {name, *self.origins(mark)})
        forwards = [part.forward for part in parts]
        for index, part in enumerate(parts):
            part.forward = functools.partial(self._call, index, part.forward)
        for position, count in zip((0, STEPS[0]), STEPS, strict=True):
            self.order: list[int] = []  # of the parts' calls
            with (
                self,
                _watching("sliding_window_overlay") as sliding,
                _watching("chunked_overlay") as chunked,
            ):
                logits = logits_of(model, torch.arange(count) + 5, position, self.cache)
            self.reads[-1] |= self.origins(logits)
        self.logits_shape = logits.shape
        # A config may have a window that its model's masks ignore, and that transformers' cache would apply.
        self.has_windows = sliding.called or chunked.called
        self.adds_caches = len(self.cache.layers) > caches
        for part, forward in zip(parts, forwards, strict=True):
            part.forward = forward

    def origins(self, value: Any) -> set[Origin]:
        """Of all tensors in a value."""
        return {
            one for tensor in tensors_in(value) for one in self._origins.get(tensor.untyped_storage(), ())
        }

    def _label(self, tensor: Tensor, origins: set[Origin]) -> None:
        self._origins[tensor.untyped_storage()] = origins

    def _call(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        hidden = hidden_of(args, kwargs)
        self.reads[self.order[-1] if self.order else index] |= self.origins(hidden)
        if index not in self.order:
            self.shapes[index].append(hidden.shape)
        self.order.append(index)
        hidden = hidden.clone()
        self._label(hidden, set())
        self._part = index
        result = call_with(forward, hidden, args, kwargs)
        self._part, self.outputs[index] = None, 0 if isinstance(result, Tensor) else len(result)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        read = set() if name.startswith("new_") or name.endswith("_like") else self.origins((args, kwargs))
        (self.outer if self._part is None else self.reads[self._part]).update(read)
        if not func.is_view:
            for tensor in tensors_in(result):
                self._label(tensor, self.origins(tensor) | (read if self._part is None else {self._part}))
        return result

    def writers(self, cache_layer: Any) -> list[int]:
        """The parts whose results a layer of the cache holds."""
        return sorted(one for one in self.origins(vars(cache_layer)) if isinstance(one, int))

    def cuts(self) -> dict[int, tuple[int, ...]]:
        """The parts before which nothing but their input passes, and its shape with -1 for the positions."""
        joined = [(part, one) for part, read in enumerate(self.reads) for one in read if isinstance(one, int)]
        joined += [
            (one, after) for one, after in zip(self.order, self.order[1:], strict=False) if after < one
        ]
        joined += [(some[0], some[-1]) for some in map(self.writers, self.cache.layers) if some]
        barred = {cut for pair in joined for cut in range(min(pair) + 1, max(pair) + 1)}
        cuts = {}
        for cut in set(range(self.order[0] + 1, len(self.reads))) - barred:
            entered = next((part for part in self.order if part >= cut), None)
            sizes = list(zip(*self.shapes[entered], strict=True)) if entered else []
            if [pair for pair in sizes if pair[0] != pair[1]] == [STEPS]:
                cuts[cut] = tuple(-1 if pair == STEPS else pair[0] for pair in sizes)
        return dict(sorted(cuts.items()))
