"""Kernels that multiply by a matrix as it is held, and that widen one. `matrix` describes the layout.

A product's result is [splits, rows, width]: its columns are split among programs, to keep every processor
reading, and the kernel that takes the result adds the splits up.

A short step uses them even at 16 bits: cuBLAS picks its kernel by the number of rows, so a draft would change
the rounding.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .launch import await_previous


@triton.jit
def _from_bits(bits: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    """The bf16 numbers whose bits these are."""
    if kind == tl.bfloat16:
        return bits.to(tl.uint16).to(kind, bitcast=True)
    else:
        return (bits.to(tl.uint32) << 16).to(kind, bitcast=True)


@triton.jit
def _scale(places: tl.tensor, kind: tl.constexpr, scale: tl.constexpr) -> tl.tensor:
    stored = tl.load(places)
    if scale == "f16":
        return _from_bits(stored.to(tl.uint16, bitcast=True), kind)[:, None]
    elif scale == "e8m0":
        return _from_bits(stored.to(tl.uint16) << 7, tl.float32).to(kind)[:, None]
    else:
        return (_from_bits(stored.to(tl.uint16) << 4, tl.float32) * 2.0**120 * 2.0**117).to(kind)[:, None]


@triton.jit
def _group(
    words: tl.tensor,
    scales: tl.tensor,
    width: tl.tensor,
    group: tl.tensor,
    low: tl.constexpr,
    kind: tl.constexpr,
    bits: tl.constexpr,
    exponent: tl.constexpr,
    scale: tl.constexpr,
) -> tl.tensor:
    """32 columns, from the codes at bit `low` of each half of `words`.

    A code is moved to the bottom of a bf16's range, subnormals included, where it needs no conversion. Its
    scale is held that much larger. Both halves of a word go through each instruction together.
    """
    if exponent:
        top = words << 16 - bits - low
        tiny = top & 0x80008000 | (top & (0x8000 - (1 << 16 - bits)) * 0x10001) >> 8 - exponent
    else:
        tiny = words >> low // 8 * 8 & ((1 << bits) - 1 << low % 8) * 0x10001
    codes = _from_bits(tl.join(tiny.to(tl.uint16), (tiny >> 16).to(tl.uint16)), kind).reshape(
        words.shape[0], 32
    )
    if scale is None:
        factor = tl.full((1, 1), 2.0 ** (128 - (1 << exponent - 1)), kind)
    elif scale == "e4m3":
        first = scales + 2 * group * width
        factor = tl.where(
            tl.arange(0, 32) < 16, _scale(first, kind, scale), _scale(first + width, kind, scale)
        )
    else:
        factor = _scale(scales + group * width, kind, scale)
    if exponent:
        return codes * factor
    else:
        half = tl.full((1, 1), 2.0 ** (bits - 1 + low % 8 - 133), tl.float32).to(kind)
        return (codes - half) * factor


@triton.jit
def _prefetch(places: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [places], tl.int32, False, 1)


@triton.jit
def multiply(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    padded: tl.tensor,
    tall: tl.constexpr,
    wide: tl.constexpr,
    deep: tl.constexpr,
    ahead: tl.constexpr,
    in_f32: tl.constexpr,
    bits: tl.constexpr,
    exponent: tl.constexpr,
    scale: tl.constexpr,
    early: tl.constexpr,
) -> None:
    """`tall` rows of x by `wide` rows of the matrix, `deep` columns at a time. Unpacked, `bits` is 0.

    AMD's cards unpack `in_f32`, as the bf16 arithmetic of some drops subnormals.
    """
    m = tl.program_id(2) * tall + tl.arange(0, tall)[None, :]
    n = tl.program_id(0) * wide + tl.arange(0, wide)
    held = tl.minimum(n, width - 1)
    steps, split, splits = tl.cdiv(columns, deep), tl.program_id(1), tl.num_programs(1)
    first, last = split * steps // splits, (split + 1) * steps // splits
    per_item: tl.constexpr = 32 // bits if bits else 1
    row = weights + held[:, None].to(tl.int64) * padded
    if early and ahead:  # memory would be idle while the small kernel before this one runs
        lines = tl.arange(0, ahead)[None, :] * (1024 // weights.dtype.element_ty.primitive_bitwidth)
        _prefetch(row + tl.minimum(first * (deep // per_item) + lines, padded - 1))
        if scale is not None:  # the loop below waits for each scale that it loads
            each: tl.constexpr = deep // (16 if scale == "e4m3" else 32)
            blocks = tl.minimum(first * each + tl.arange(0, 128), last * each - 1)
            _prefetch(scales + blocks * width + tl.program_id(0) * wide)
    await_previous(early)
    kind: tl.constexpr = x.dtype.element_ty
    via: tl.constexpr = tl.float32 if in_f32 else kind
    inputs, sums = x + m * columns, tl.zeros((wide, tall), tl.float32)
    for step in range(first, last):
        if bits:
            groups: tl.constexpr = 16 // bits
            for unit in tl.static_range(deep // 32 // groups):
                words = tl.load(row + step * (deep // per_item) + unit * 16 + tl.arange(0, 16))
                for index in tl.static_range(groups):
                    group = step * (deep // 32) + unit * groups + index
                    w = _group(
                        words, scales + held, width, group, index * bits, via, bits, exponent, scale
                    ).to(kind)
                    k = group * 32 + tl.arange(0, 32)[:, None]
                    sums = tl.dot(w, tl.load(inputs + k, (m < rows) & (k < columns), 0.0), sums, "ieee")
        else:
            k = step * deep + tl.arange(0, deep)
            w = tl.load(row + k, k[None, :] < columns, 0.0).to(kind)
            given = tl.load(inputs + k[:, None], (m < rows) & (k[:, None] < columns), 0.0)
            sums = tl.dot(w, given, sums, "ieee")
    if bits:
        sums *= tl.load(factors + held)[:, None]
    tl.store(out + (split * rows + m) * width + n[:, None], sums, (m < rows) & (n[:, None] < width))


@triton.jit
def widen(
    wanted: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    padded: tl.tensor,
    wide: tl.constexpr,
    bits: tl.constexpr,
    exponent: tl.constexpr,
    scale: tl.constexpr,
    early: tl.constexpr,
) -> None:
    """The wanted rows of a packed matrix, 16 words of each for a program."""
    await_previous(early)
    n, unit = tl.program_id(1) * wide + tl.arange(0, wide), tl.program_id(0)
    held = tl.load(wanted + n, n < rows, 0)
    words = tl.load(weights + held[:, None].to(tl.int64) * padded + unit * 16 + tl.arange(0, 16))
    factor = tl.load(factors + held)[:, None]
    for index in tl.static_range(16 // bits):
        group = unit * (16 // bits) + index
        w = _group(words, scales + held, width, group, index * bits, tl.float32, bits, exponent, scale)
        k = group * 32 + tl.arange(0, 32)[None, :]
        tl.store(out + n[:, None].to(tl.int64) * columns + k, w * factor, (n[:, None] < rows) & (k < columns))
