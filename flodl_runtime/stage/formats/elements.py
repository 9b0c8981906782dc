"""Single numbers of 8 bits or fewer: each code's value, and the code nearest to a value."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import NDArray

from flodl_modules.module_utils.model.precision import E4M3, E5M2, Element

Floats = NDArray[np.float32]
Codes = NDArray[np.uint8]

_IEEE = (E5M2, Element(3, 4))  # the highest exponent means infinity or NaN
_DROPPED = 15  # the low bits of an f32, of which rounding only needs to know whether one is set


@functools.cache
def values(element: Element) -> Floats:
    """The value of each code."""
    if not element.exponent:
        return np.arange(256, dtype=np.uint8).view(np.int8).astype(np.float32)
    steps, bias = 1 << element.mantissa, (1 << element.exponent - 1) - 1
    exponent, mantissa = np.divmod(np.arange(1 << element.bits - 1), steps)
    positive = np.ldexp((exponent > 0) + mantissa / steps, np.maximum(exponent, 1) - bias)
    if element in _IEEE:
        positive[-steps:] = [np.inf] + [np.nan] * (steps - 1)
    elif element == E4M3:
        positive[-1] = np.nan
    return np.concatenate([positive, -positive]).astype(np.float32)


@functools.cache
def largest(element: Element) -> float:
    table = values(element)
    return float(table[np.isfinite(table)].max())


def encode(element: Element, numbers: Floats) -> Codes:
    """The nearest codes. A tie goes to the even code, too large a number to the largest, and NaN to zero."""
    bits = numbers.view(np.uint32)
    index = bits & (1 << _DROPPED) - 1
    index += (1 << _DROPPED) - 1  # carries if any dropped bit is set
    index |= bits
    index >>= _DROPPED
    codes: Codes = _nearest(element).take(index, mode="wrap")
    return codes


@functools.cache
def _nearest(element: Element) -> Codes:
    """The code for each f32 whose dropped bits are zero.

    These keep 8 bits of mantissa, two more than any element, so none with the last of them set is a tie.
    """
    numbers = (np.arange(1 << 31 - _DROPPED, dtype=np.uint32) << _DROPPED).view(np.float32)
    grid = values(element)[: 1 << element.bits - 1]
    grid = grid[np.isfinite(grid)]
    halves = (grid[:-1] + grid[1:]) / 2
    below, above = np.searchsorted(halves, numbers, "left"), np.searchsorted(halves, numbers, "right")
    positive = np.where(below % 2, above, below)
    codes = np.stack([positive, positive | 1 << element.bits - 1 if element.exponent else -positive])
    codes[:, np.isnan(numbers)] = 0
    return codes.astype(np.uint8).ravel()
