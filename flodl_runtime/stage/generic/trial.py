"""Runs a described model on stand-in weights: to check that its stages agree with it, and to measure them."""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.cache_utils import DynamicCache

from flodl_modules.module_utils.model.description import Description, Work
from flodl_modules.module_utils.model.memory import blocks_for
from flodl_modules.module_utils.model.precision import F32

from ..layers import Span
from .cache import PagedLayer, RequestCache
from .probes import Probe
from .skeleton import Model
from .slices import Slices, parts_of
from .stage import GenericStage
from .trace import tensors_in

_CHUNKS = (0, 4, 7, 8)
_MASK_BYTES = 16  # for each pair of positions: a sliding window needs a mask only in a long input
_SLACK = 2  # over the measured working memory: the allocator's waste, and the copies of a batched product


class _Request:
    """One request on a stage of these layers."""

    def __init__(self, stage: GenericStage, positions: int) -> None:
        self.stage, self.cache = stage, stage.request_cache(stage.new_cache(positions))

    def feed(self, x: Tensor) -> Tensor:
        position = self.cache.length
        blocks = np.arange(blocks_for(position + len(x)), dtype=np.int32)
        return self.stage.run_requests(x, [(Span(blocks, position, len(x)), self.cache)])


class Trial:
    def __init__(self, arch: Description, model: Model, slices: Slices) -> None:
        self._arch, self._model, self._caches = arch, model, DynamicCache(config=model.config).layers
        self._slices = slices
        self._stages = {
            layers: GenericStage(arch, layers, F32, torch.device("cpu"), model, slices)
            for layers in itertools.pairwise([0, *arch.cuts])
        }

    def error(self) -> float:
        """By how much a prompt that passes every cut in chunks differs from the model's own single pass."""
        tokens = list(range(5, 5 + _CHUNKS[-1]))
        requests, logits = [_Request(stage, len(tokens)) for stage in self._stages.values()], []
        for start, stop in itertools.pairwise(_CHUNKS):
            x = requests[0].stage.embed(tokens[start:stop])
            for request in requests:
                x = request.feed(x)
            logits.append(requests[-1].stage.logits(x))
            if not start:  # in between, so that state which the model keeps in itself shows
                whole = self._slices.run((0, self._arch.layers + 1), torch.tensor(tokens))[0]
        gap = (torch.cat(logits) - whole).norm(dim=1) / (whole - whole.mean(0)).norm(dim=1).mean()
        return float(gap.max().nan_to_num(torch.inf))

    def read_share(self, probes: Mapping[str, Probe]) -> float:
        """Of the layers' matrices, the share that one token reads."""
        inside = [one for name, one in probes.items() if name.startswith(self._arch.stack + ".")]
        before = sum(one.multiplied for one in inside)
        self._slices.run((0, self._arch.layers), torch.tensor([5]))
        read = sum(one.multiplied for one in inside) - before
        return round(read / sum(one.shape.numel() for one in inside), 3) or 1.0

    def measured(self) -> Description:
        """The description with its memory, from one run of each kind of stage."""
        arch, parts = self._arch, parts_of(self._model, self._arch.stack)
        layers, chunk_work, token_work = list(arch.layer_list), Work(), Work()
        results: dict[str, tuple[Work, Work, Work]] = {}
        for (start, stop), stage in self._stages.items():
            kind = repr([self._kind_of(index, parts[index]) for index in range(start, stop)])
            if kind not in results:
                results[kind] = self._measure(stage, parts)
            chunk, token, state = results[kind]
            chunk_work, token_work = Work(*map(max, chunk_work, chunk)), Work(*map(max, token_work, token))
            layers[start] = layers[start]._replace(state=state.fixed, growth=state.per_position)
        return replace(arch, layer_list=tuple(layers), chunk_work=chunk_work, token_work=token_work)

    def _kind_of(self, index: int, part: torch.nn.Module) -> object:
        caches = [one for at, one in enumerate(self._caches) if at in self._arch.layer_list[index].caches]
        shapes = [tuple(one.shape) for one in part.parameters()]
        return shapes, [(type(one), getattr(one, "sliding_window", None)) for one in caches]

    def _measure(self, stage: GenericStage, parts: list[torch.nn.Module]) -> tuple[Work, Work, Work]:
        """The working memory for a chunk and for a token, and a request's own state.

        The peak is measured as it is. How it grows with the context is bounded by all that a layer allocates,
        as another tensor may be the largest in a long context.
        """
        chunk, usages, states = self._arch.chunk, [], []
        request = _Request(stage, 3 * chunk + 2)
        x = torch.randn(chunk, self._arch.hidden, generator=torch.Generator().manual_seed(0))
        x[:, -1] = torch.arange(chunk) % 64 + 5
        for count in (chunk, 1, chunk, 1, chunk):
            with _Usage(parts) as usage:
                request.feed(x[:count])
            usages.append(usage)
            states.append(_state_bytes(request.cache))

        def work(first: _Usage, second: _Usage, *others: _Usage) -> Work:
            slope = max(0, second.allocated - first.allocated) / (chunk + 1)
            return Work(
                _rounded_up(_SLACK * max(one.peak for one in (first, second, *others))), _rounded_up(slope)
            )

        growth = -((states[2] - states[4]) // (chunk + 1))
        fixed = max(
            size - growth * at for size, at in zip(states, (chunk, chunk + 1, 2 * chunk + 1), strict=False)
        )
        long, short = work(usages[2], usages[4], usages[0]), work(usages[1], usages[3])
        long = long if self._arch.takes_chunks else long._replace(per_position=short.per_position)
        return long, short, Work(max(0, fixed), growth)


class EncoderTrial(Trial):
    """For an embedding model, which takes each input whole."""

    def error(self) -> float:
        """By how much an input that passes every cut differs from the model's own single pass."""
        tokens = list(range(5, 5 + _CHUNKS[-1]))
        whole = self._slices.run((0, self._arch.layers + 1), torch.tensor(tokens))[0]
        x = next(iter(self._stages.values())).embed(tokens)
        for stage in self._stages.values():
            x = _Request(stage, len(x)).feed(x)
        gap = (x[:, : self._arch.width] - whole).norm(dim=1) / (whole - whole.mean(0)).norm(dim=1).mean()
        return float(gap.max().nan_to_num(torch.inf))

    def _measure(self, stage: GenericStage, parts: list[torch.nn.Module]) -> tuple[Work, Work, Work]:
        """The working memory for each token of an input. What attention adds shows over three lengths."""
        step, usages = max(1, min(32, self._arch.max_positions // 3)), []
        for count in (step, 2 * step, 3 * step):
            with _Usage(parts) as usage:
                _Request(stage, count).feed(stage.embed([5] * count))
            usages.append(usage)
        pairs = max(0, usages[0].allocated - 2 * usages[1].allocated + usages[2].allocated) / (2 * step**2)
        token = Work(_rounded_up(_SLACK * usages[2].peak / (3 * step)), _rounded_up(pairs + _MASK_BYTES))
        return Work(), token, Work()


def _rounded_up(size: float) -> int:
    """To three binary digits, so that control nodes with other CPUs give the same description."""
    step = 1 << max(0, int(size).bit_length() - 3)
    return -(-int(size) // step) * step


def _state_bytes(cache: RequestCache) -> int:
    own = [vars(layer) for layer in cache.cache.layers if not isinstance(layer, PagedLayer)]
    return sum(one.untyped_storage().nbytes() for one in tensors_in(own) if one.ndim)


class _Usage(TorchDispatchMode):
    """Counts the memory of the tensors that are made."""

    def __init__(self, parts: list[torch.nn.Module]) -> None:
        super().__init__()
        self.peak, self._live, self._part = 0, 0, -1
        self._by_part: collections.Counter[int] = collections.Counter()
        self._hooks = [
            part.register_forward_pre_hook(functools.partial(self._enter, index))
            for index, part in enumerate(parts)
        ]

    @property
    def allocated(self) -> int:
        """In all, by what precedes the layers and by the layer that takes most."""
        return self._by_part[-1] + max((size for part, size in self._by_part.items() if part >= 0), default=0)

    def _enter(self, index: int, *_: Any) -> None:
        self._part = index

    def __exit__(self, *error: Any) -> None:
        for hook in self._hooks:
            hook.remove()
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = {one.untyped_storage().data_ptr() for one in tensors_in((args, kwargs))}
        for storage in (one.untyped_storage() for one in tensors_in(result)):
            if storage.data_ptr() not in given:
                self._by_part[self._part] += storage.nbytes()
                self._live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self._live)
        return result

    def _free(self, size: int) -> None:
        self._live -= size
