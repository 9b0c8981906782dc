"""Runs the model's own forward pass with only some of its layers.

The parts of a model are its layers and then its head. Earlier parts are skipped, the first wanted one gets
the hidden states that came in, and the pass ends at the input of the part after the last. So all that a model
does around its layers, such as masks, positions and scaling, stays its own.
"""

from __future__ import annotations

import contextvars
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .encoder import is_encoder, states_of
from .skeleton import Model

HIDDEN = "hidden_states"


@dataclass
class _Run:
    start: int
    stop: int
    hidden: Tensor | None  # for the first wanted part; None where the model's own input goes there
    has_begun: bool = False


class _Ended(Exception):
    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


_RUN: contextvars.ContextVar[_Run] = contextvars.ContextVar("run")  # each greenlet has its own


def parts_of(model: Model, stack: str) -> list[nn.Module]:
    """`stack` names the list of layers."""
    return [*model.get_submodule(stack), model.get_output_embeddings()]


def hidden_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """The hidden states among a part's arguments."""
    hidden: Tensor = args[0] if args else kwargs[HIDDEN]
    return hidden


def call_with(
    forward: Callable[..., Any], hidden: Tensor, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Call a part with other hidden states."""
    return forward(hidden, *args[1:], **kwargs) if args else forward(**{**kwargs, HIDDEN: hidden})


def logits_of(model: Model, tokens: Tensor, position: int, cache: Any) -> Tensor:
    """The model's own pass over one request's tokens, called as transformers' `generate` calls it."""
    if is_encoder(model):
        return states_of(model, tokens)
    inputs = {"input_ids": tokens[None], "cache": cache, "use_cache": cache is not None}
    if _takes_positions(model.forward.__func__):
        inputs["position_ids"] = torch.arange(position, position + len(tokens), device=tokens.device)[None]
    logits: Tensor = model(**inputs)[0]
    return logits


@functools.cache
def _takes_positions(forward: Any) -> bool:
    return "position_ids" in inspect.signature(forward).parameters


class Slices:
    """Wraps a model's parts. `outputs` has the length of the tuple that each layer returns, or 0."""

    def __init__(self, model: Model, stack: str, outputs: Sequence[int]) -> None:
        self._model = model
        for index, (part, count) in enumerate(zip(parts_of(model, stack), [*outputs, 0], strict=True)):
            part.forward = functools.partial(_call, index, count, part.forward)

    def run(
        self,
        parts: tuple[int, int],
        tokens: Tensor,
        hidden: Tensor | None = None,
        position: int = 0,
        cache: Any = None,
    ) -> Tensor:
        """The input of the part after these, or the logits if they end with the head."""
        token = _RUN.set(_Run(*parts, hidden))
        try:
            return logits_of(self._model, tokens, position, cache)
        except _Ended as ended:
            return ended.hidden
        finally:
            _RUN.reset(token)


def _call(index: int, outputs: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    run, hidden = _RUN.get(), hidden_of(args, kwargs)
    if not run.has_begun:
        if index < run.start:
            return (hidden, *[None] * (outputs - 1)) if outputs else hidden
        run.has_begun, hidden = True, hidden if run.hidden is None else run.hidden
    if index >= run.stop:
        raise _Ended(hidden)
    return call_with(forward, hidden, args, kwargs)
