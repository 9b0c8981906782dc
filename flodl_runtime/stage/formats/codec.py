"""Numbers of 8 bits or fewer, and packing the rows of a matrix into them.

A weight is `value(code) * its block's scale * the tensor's scale`. A packed matrix is two arrays:

`codes`, uint8 [rows, bytes per row]. A row is padded with zeros to whole groups of 32 elements, and a
group of N-bit codes takes 4N bytes. It holds one plane for each of 8, 4, 2 and 1 that N is the sum of,
widest first; the first plane has the codes' lowest bits. A plane of W bits is 4W bytes, with element i in
byte `i % 4W` from bit `W * (i // 4W)`. So 8-bit codes lie in order, and at 4 bits elements 0 to 15 are the
low nibbles of 16 bytes and elements 16 to 31 the high ones.

`scales`, [rows, blocks per padded row], for formats that have blocks:

    e8m0  uint8    2^(byte - 127); by the OCP MX rule, 2^(floor(log2 amax) - floor(log2 largest element))
    e4m3  uint8    an E4M3 code, for NVFP4's blocks of 16: amax / 6 / the tensor's scale
    f16   float16  amax / 127, for int8, as in GGML's Q8_0. For int4, whose codes are -8 to 7, the best of a
                   few by squared error. Its sign is opposite to that of the block's largest weight.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flodl_modules.module_utils.model.precision import E4M3, E5M2, GROUP, INT4, Element, Precision

Floats = NDArray[np.float32]
Codes = NDArray[np.uint8]

_IEEE = (E5M2, Element(3, 4))  # the highest exponent means infinity or NaN
_DROPPED = 15  # the low bits of an f32, of which rounding only needs to know whether one is set
E8M0_VALUES: Floats = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan).astype(np.float32)
_TINY = np.finfo(np.float32).tiny
_LARGEST_F16 = float(np.finfo(np.float16).max)
_INT4_PEAKS = (-8, -7, -7.5, -8.5)  # where a block's largest weight may fall. GGML's Q4_0 has the first


@functools.cache
def values(element: Element) -> Floats:
    """The value of each code."""
    if not element.exponent:
        half = 1 << element.mantissa
        return np.roll(np.arange(-half, half, dtype=np.float32), half)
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


def planes(bits: int) -> Iterator[tuple[int, int]]:
    """Each plane's width, and how many of a code's bits the planes before it hold."""
    done = 0
    for width in (8, 4, 2, 1):
        if bits & width:
            yield width, done
            done += width


def scale_of_tensor(precision: Precision, amax: float) -> float:
    """The scale, an f32, that takes the matrix's largest magnitude to the format's."""
    if not precision.tensor_scale or not amax:
        return 1.0
    assert precision.element
    reach = largest(precision.element) * (largest(E4M3) if precision.block else 1)
    return float(max(np.float32(amax) / np.float32(reach), _TINY))


def pack_rows(precision: Precision, rows: Floats, tensor_scale: float) -> tuple[Codes, NDArray[Any] | None]:
    """Codes and scales for some rows of finite numbers."""
    element, count = precision.element, len(rows)
    assert element
    if padding := -rows.shape[1] % GROUP:
        rows = np.pad(rows, ((0, 0), (0, padding)))
    if not precision.block:
        return join_codes(encode(element, rows / np.float32(tensor_scale)), element.bits), None
    blocks = rows.reshape(-1, precision.block)
    scales, divisors = _block_scales(precision, blocks, np.float32(tensor_scale))
    divisors[divisors == 0] = np.inf  # a block too small for its scale's type is all zeros
    steps = blocks / divisors[:, None]
    codes = _round_int4(steps).astype(np.int8).view(np.uint8) if element == INT4 else encode(element, steps)
    return join_codes(codes.reshape(count, -1), element.bits), scales.reshape(count, -1)


def _amax(blocks: Floats) -> Floats:
    # numpy reduces short rows slowly, and long ones fast.
    amax: Floats = np.abs(blocks.T, order="C").max(0)
    return amax


def _round_int4(numbers: Floats) -> Floats:
    """In place."""
    return np.rint(numbers, out=numbers).clip(-8, 7, out=numbers)


def _int4_scales(blocks: Floats) -> Floats:
    """Round each block in a few ways, fit a scale to each by least squares, and keep the best."""
    columns = blocks.T.copy()
    low, high = columns.min(0), columns.max(0)
    peaks = np.where(high > -low, high, low)
    columns /= np.where(peaks, peaks, 1)
    scales: Floats = np.zeros_like(peaks)
    best = np.zeros_like(peaks)
    for place in _INT4_PEAKS:
        codes = _round_int4(columns * np.float32(place))
        products = np.einsum("ij,ij->j", codes, columns)
        fitted = products / np.einsum("ij,ij->j", codes, codes).clip(1)
        explained = fitted * products  # the block's sum of squares, less the squared error
        scales, best = np.where(explained > best, fitted, scales), np.maximum(explained, best)
    scales *= peaks
    return scales


def _block_scales(precision: Precision, blocks: Floats, tensor: np.float32) -> tuple[NDArray[Any], Floats]:
    """The scales as they are stored, and what each block must be divided by."""
    assert precision.element
    top = largest(precision.element)
    if precision.scale == "e8m0":
        exponents = (_amax(blocks).view(np.int32) >> 23) - math.floor(math.log2(top))
        codes = exponents.clip(0, 254).astype(np.uint8)
        return codes, E8M0_VALUES[codes]
    if precision.scale == "e4m3":
        codes = encode(E4M3, _amax(blocks) / np.float32(top) / tensor)
        return codes, values(E4M3)[codes] * tensor
    exact = _int4_scales(blocks) if precision.element == INT4 else _amax(blocks) / np.float32(top)
    halves = exact.clip(-_LARGEST_F16, _LARGEST_F16).astype(np.float16)
    return halves, halves.astype(np.float32)


def join_codes(codes: Codes, bits: int) -> Codes:
    """From a byte for each code to planes."""
    if bits == 8:
        return codes
    groups = codes.reshape(-1, GROUP)
    joined = np.zeros((len(groups), 4 * bits), np.uint8).view(np.uint32)
    words = groups.view(np.uint32)  # four codes at a time
    for width, done in planes(bits):
        plane = words >> done & ((1 << width) - 1) * 0x01010101
        for word in range(GROUP // 4):
            joined[:, done + word % width] |= plane[:, word] << width * (word // width)
    return joined.view(np.uint8).reshape(len(codes), -1)
