"""Compares a backend's fused layers with plain torch, on a stage's own weights and device."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flodl_modules.module_utils.model.memory import CACHE_BLOCK

from ..process import log
from ..protocol import printable
from . import devices
from .layers import Span, Stage

FAULT = "FLODL_KERNEL_FAULT"  # why this process, started again, must keep to plain torch
_TABLES = np.arange(24, dtype=np.int32)[::-1].reshape(12, 2).T.copy()
# The positions of two requests, in a step of each size that has kernels of its own.
_STEPS = ((230, 40), (70, 1), (1, 1), (1, 19), (3, 37), (1, 149), (70, 130))
_SIZE = 0.02  # of a hidden state's numbers: so small that a layer's output is mostly its own work
_ALLOWED = {4: 0.002, 2: 0.05}  # the error of one layer, by the narrowest type's bytes


class Unfit(Exception):
    """Says why the fused layers must not be used."""


class Results(NamedTuple):
    layers: list[list[Tensor]]  # of each step, for a few layers that each ran alone
    ends: dict[str, Tensor]


def results(stage: Stage, layers: tuple[int, int], tick: Callable[[], None] = lambda: None) -> Results:
    """What a stage makes of seeded inputs. `tick` follows each step, as a CPU may take minutes for all."""
    ends = {}
    if layers[0] == 0:
        ends["the embedding"] = stage.embed([0, stage.arch.vocab // 2, stage.arch.vocab - 1])
    if layers[1] == stage.arch.layers:
        ends |= {f"the head, for {rows} rows": stage.logits(_inputs(stage, rows)) for rows in (3, 20, 40)}
    tried = sorted({0, stage.depth // 2, stage.depth - 1})
    return Results(
        [_steps(stage, only, tick) for only in tried], {name: one.cpu() for name, one in ends.items()}
    )


def checked(
    stage: Stage, layers: tuple[int, int], plain: Results, tick: Callable[[], None] = lambda: None
) -> Stage:
    """The stage. Raises Unfit where it differs from plain torch.

    Some layers of trained models magnify rounding. A fault of a kernel shows in every layer, so the layer
    that agrees best counts. A whole pass, which may be a graph, must then equal its layers one by one.
    """
    own = results(stage, layers, tick)
    allowed = _ALLOWED[min(stage.state_type.itemsize, stage.cache_type.itemsize)]
    routed = bool(stage.arch.experts)
    errors = {name: _error(own.ends[name], expected) for name, expected in plain.ends.items()}
    for index, counts in enumerate(_STEPS):
        each = [_error(a[index], b[index], routed) for a, b in zip(own.layers, plain.layers, strict=True)]
        errors[f"a step of {sum(counts)} positions"] = min(each)
    x, spans = _inputs(stage, 3), [Span(np.zeros(1, np.int32), 0, 2), Span(np.ones(1, np.int32), 0, 1)]
    whole, cache = stage.run(x, stage.new_cache(2 * CACHE_BLOCK), spans), stage.new_cache(2 * CACHE_BLOCK, 1)
    for only in range(stage.depth):
        x = stage.run(x, cache, spans, only)
    errors["a pass through all layers"] = _error(whole, x, routed)
    for name, error in errors.items():
        if error > allowed:
            raise Unfit(f"{stage.kernel} differs from torch by {error:.1%} in {name}")
    return stage


def agrees(got: Tensor, expected: Tensor, width: int) -> bool:
    """Whether one result is close enough, where the narrowest type in it has `width` bytes."""
    return _error(got, expected) <= _ALLOWED[width]


def explain(error: Exception, name: str, device: torch.device) -> str:
    """Why a backend is not used.

    After an error of the card, such as a kernel's fault or a failed capture, the process starts anew instead.
    """
    detail = printable(str(error).strip().partition("\n")[0] or type(error).__name__, 140)
    why = detail if isinstance(error, Unfit) else f"{name} cannot start: {detail}"
    log.warning("Plain torch does the work, as %s.", why, exc_info=not isinstance(error, Unfit | ImportError))
    if not isinstance(error, torch.AcceleratorError):
        with contextlib.suppress(RuntimeError):
            devices.finish(device)
            return why
    os.execve(sys.executable, sys.orig_argv, {**os.environ, FAULT: why})


def _inputs(stage: Stage, rows: int) -> Tensor:
    return (
        torch.randn(rows, stage.arch.hidden, generator=torch.Generator().manual_seed(rows)) * _SIZE
    ).bfloat16()


def _steps(stage: Stage, only: int, tick: Callable[[], None]) -> list[Tensor]:
    cache, done, outputs = stage.new_cache(_TABLES.size * CACHE_BLOCK, 1), np.zeros(2, int), []
    for counts in _STEPS:
        spans = list(map(Span, _TABLES, done.tolist(), counts))
        outputs.append(stage.run(_inputs(stage, sum(counts)), cache, spans, only).cpu())
        done += counts
        tick()
    return outputs


def _error(got: Tensor, expected: Tensor, routed: bool = False) -> float:
    """As a share of the expected size. Where torch's own result is not finite, nothing can be told.

    Rounding may send a `routed` position to another expert, so the worst quarter of those does not count.
    """
    if not expected.isfinite().all():
        return 0.0
    gaps = (got.double() - expected.double()).norm(dim=-1)
    if routed and gaps.isfinite().all():
        gaps = gaps.sort().values[: len(gaps) * 3 // 4]
    gap = gaps.norm() / expected.double().norm().clamp(min=1e-30)
    return float(gap.nan_to_num(torch.inf, torch.inf))
