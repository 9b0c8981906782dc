"""The kernels between a layer's products. Each takes a product's result, and adds its splits up."""

from __future__ import annotations

import triton
import triton.language as tl

from .launch import await_previous


@triton.jit
def _total(places: tl.tensor, mask: tl.tensor, stride: tl.tensor, splits: tl.constexpr) -> tl.tensor:
    total = tl.load(places, mask, 0.0).to(tl.float32)
    for split in tl.static_range(1, splits):
        total += tl.load(places + split * stride, mask, 0.0)
    return total


@triton.jit
def add_and_norm(
    states: tl.tensor,
    product: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    splits: tl.constexpr,
    biased: tl.constexpr,
    wide: tl.constexpr,
    residual: tl.constexpr,
    early: tl.constexpr,
) -> None:
    """Add a product, if it has any splits, to one row of hidden states, and write the row's RMS norm."""
    column = tl.arange(0, wide)
    at, inside = tl.program_id(0) * width + column, column < width
    gain = tl.load(weight + column, inside, 0.0)
    await_previous(early)
    x = tl.load(states + at, inside, 0.0).to(tl.float32)
    if splits:
        x += _total(product + at, inside, tl.num_programs(0) * width, splits) * residual
        if biased:
            x += tl.load(bias + column, inside, 0.0).to(tl.float32) * residual
        rounded = x.to(states.dtype.element_ty)  # or a cut between stages would change the result
        tl.store(states + at, rounded, inside)
        x = rounded.to(tl.float32)
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x) / width + eps) * gain, inside)


@triton.jit
def gate(
    product: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    splits: tl.constexpr,
    biased: tl.constexpr,
    wide: tl.constexpr,
    early: tl.constexpr,
) -> None:
    """SiLU of a row's first `width` columns, times its other ones."""
    await_previous(early)
    row, column = tl.program_id(1), tl.program_id(0) * wide + tl.arange(0, wide)
    places, inside = product + row * 2 * width + column, column < width
    stride = tl.num_programs(1) * 2 * width
    gates, ups = _total(places, inside, stride, splits), _total(places + width, inside, stride, splits)
    if biased:
        gates += tl.load(bias + column, inside, 0.0)
        ups += tl.load(bias + width + column, inside, 0.0)
    tl.store(out + row * width + column, gates * tl.sigmoid(gates) * ups, inside)


@triton.jit
def rotate_and_cache(
    product: tl.tensor,
    bias: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    rates: tl.tensor,
    batch: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    amplitude: tl.tensor,
    eps: tl.tensor,
    splits: tl.constexpr,
    biased: tl.constexpr,
    normed: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    tall: tl.constexpr,
    wide: tl.constexpr,
    early: tl.constexpr,
) -> None:
    """For one row and key head: the `group` queries that share it, then the key, then the value."""
    await_previous(early)
    row, kv_head = tl.program_id(0), tl.program_id(1)
    member, pair = tl.arange(0, tall)[:, None], tl.arange(0, wide)[None, :]
    head = tl.where(member < group, kv_head * group + member, member * kv_heads + kv_head)
    column, inside = head * size + pair, (member < group + 2) & (pair < size // 2)
    width: tl.constexpr = (group + 2) * kv_heads * size
    places, stride = product + row * width + column, tl.num_programs(0) * width
    a, b = _total(places, inside, stride, splits), _total(places + size // 2, inside, stride, splits)
    position, table = tl.load(batch + 2 * row), tl.load(batch + 2 * row + 1)
    if biased:
        a += tl.load(bias + column, inside, 0.0)
        b += tl.load(bias + column + size // 2, inside, 0.0)
    turned = member <= group
    if normed:
        shrink = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / size + eps)
        gains = tl.where(member < group, query_norm + pair, key_norm + pair)
        a = tl.where(turned, a * shrink * tl.load(gains, inside, 0.0), a)
        b = tl.where(turned, b * shrink * tl.load(gains + size // 2, inside, 0.0), b)
    angles = position * tl.load(rates + pair, pair < size // 2, 0.0)
    cos, sin = tl.cos(angles) * amplitude, tl.sin(angles) * amplitude
    a, b = tl.where(turned, a * cos - b * sin, a), tl.where(turned, b * cos + a * sin, b)

    out, wanted = queries + row * group * kv_heads * size + column, inside & (member < group)
    tl.store(out, a, wanted)
    tl.store(out + size // 2, b, wanted)
    block = tl.load(batch + table + position // 32, position >= 0, 0).to(tl.int64)
    kept = cache + (((block * 2 + member - group) * kv_heads + kv_head) * 32 + position % 32) * size + pair
    wanted = inside & (member >= group) & (position >= 0)
    tl.store(kept, a, wanted)
    tl.store(kept + size // 2, b, wanted)
