"""Attention over the paged cache, for all rows of a step in one launch.

One layer's cache is [block, keys or values, key head, 32 positions, channel].
"""

from __future__ import annotations

import triton
import triton.language as tl

from .launch import await_previous


@triton.jit
def attend(
    queries: tl.tensor,
    cache: tl.tensor,
    batch: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    masses: tl.tensor,
    window: tl.tensor,
    splits: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    tall: tl.constexpr,
    wide: tl.constexpr,
    deep: tl.constexpr,
    scale: tl.constexpr,
    early: tl.constexpr,
) -> None:
    """The queries that share one key head, `deep` cached positions at a time.

    With no splits, a program has the rows of one tile. Else it has one row and every so many turns of its
    positions, and leaves the logarithm of their weight in `masses` for `combine`.
    """
    await_previous(early)
    kv_head, split = tl.program_id(0), tl.program_id(2)
    if splits:
        top, count = tl.program_id(1), 1
    else:
        top, count = tl.load(tiles + 2 * tl.program_id(1)), tl.load(tiles + 2 * tl.program_id(1) + 1)
    position, table = tl.load(batch + 2 * top), batch + tl.load(batch + 2 * top + 1)
    query, channel = tl.arange(0, tall), tl.arange(0, wide)[None, :]
    head = ((top + query // group) * kv_heads + kv_head) * group + query % group
    wanted, newest = query < count * group, (position + tl.minimum(query // group, count - 1))[:, None]
    inside = wanted[:, None] & (channel < size)
    q = tl.load(queries + head[:, None] * size + channel, inside, 0.0)

    start, stop = (tl.maximum(0, position - window + 1) // deep + split) * deep, position + count
    best, mass = tl.full((tall,), -1e30, tl.float32), tl.zeros((tall,), tl.float32)
    mixed = tl.zeros((tall, wide), tl.float32)
    for begin in range(start, stop, deep * (splits if splits else 1)):
        at = begin + tl.arange(0, deep)
        block = tl.load(table + at // 32, at < stop, 0).to(tl.int64)
        keys = cache + (((block * 2 * kv_heads + kv_head) * 32 + at % 32) * size)[:, None] + channel
        written = (at < stop)[:, None] & (channel < size)
        scores = tl.dot(q, tl.load(keys, written, 0.0).T, input_precision="ieee")
        seen = (at[None, :] <= newest) & (at[None, :] > newest - window)
        scores = tl.where(seen, scores * (1.4426950408889634 * scale), float("-inf"))
        higher = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(best - higher)
        values = tl.load(keys + kv_heads * 32 * size, written, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], "ieee")
        best, mass = higher, mass * fade + tl.sum(weights, 1)
    if splits:
        head = head * splits + split
        tl.store(masses + head, best + tl.log2(mass), wanted)
    tl.store(out + head[:, None] * size + channel, mixed / mass[:, None], inside & (start < stop))


@triton.jit
def combine(
    parts: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    splits: tl.constexpr,
    size: tl.constexpr,
    wide: tl.constexpr,
    early: tl.constexpr,
) -> None:
    """The splits of one head of one row, each by its weight. One that saw no position has written nothing."""
    await_previous(early)
    part, channel = tl.program_id(0) * splits + tl.arange(0, splits)[:, None], tl.arange(0, wide)
    mass = tl.load(masses + part)
    weights = tl.exp2(mass - tl.max(mass))
    mixed = tl.load(parts + part * size + channel, (mass != float("-inf")) & (channel < size), 0.0)
    tl.store(
        out + tl.program_id(0) * size + channel, tl.sum(mixed * weights, 0) / tl.sum(weights), channel < size
    )
