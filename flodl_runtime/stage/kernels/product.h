// Whole products. Rows of activations are f32, and padded with zeros to whole blocks.
#pragma once
#include "team.h"
#include "tile.h"

INLINE long padded(long count) { return groups_of(count, BLOCK) * BLOCK; }

static void to_bytes(int kind, const float *x, Bytes *out) {
    ints sizes = 0; // as integers, magnitudes keep their order and a NaN wins
    UNROLLED for (int k = 0; k < BLOCK; k += LANES) sizes = __builtin_elementwise_max(sizes, AT(ints, x + k) & 0x7fffffff);
    float largest = AS(float, __builtin_reduce_max(sizes)), inverse = largest > 1e-30f ? 127 / largest : 0;
    ints sums[2] = {};
    UNROLLED for (int k = 0; k < BLOCK; k += LANES) {
        ints codes = AS(ints, FMA(AT(floats, x + k), (floats)inverse, (floats)0x1.8p23f)) - 0x4b400000;
        AT(chars, out->codes + k) = CONVERT(chars, codes);
        sums[k / 16] += codes;
    }
    out->scale = largest / 127;
    if (kind >= GROUPS) {
        int low = __builtin_reduce_add(sums[0]), high = __builtin_reduce_add(sums[1]);
        float *totals = ((Summed *)out)->sums;
        totals[0] = low * out->scale, totals[1] = high * out->scale, totals[2] = (low + high) * out->scale;
    }
    sums[0] *= -offset_of(kind), sums[1] *= -offset_of(kind);
    out->start[0] = first_sum(sums[0]), out->start[1] = first_sum(sums[1]), out->start[2] = first_sum(sums[0] + sums[1]);
}

// Put one of `count` rows where the tiles of `w` look for it, in the form that they take.
static void encode(const Matrix *w, const float *x, long row, long count, byte *input) {
    long blocks = groups_of(w->columns, BLOCK), size = input_bytes(w->kind), top = row - row % TALL;
    long height = tile_height(count - top);
    byte *out = input + (top * blocks + row - top) * size;
    for (long block = 0; block < blocks; block++, x += BLOCK, out += height * size) {
        if (w->order) {
            float gathered[BLOCK] __attribute__((aligned(64)));
            ROLLED for (int k = 0; k < BLOCK; k++) gathered[k] = (x - block * BLOCK)[w->order[block * BLOCK + k]];
            to_bytes(w->kind, gathered, (Bytes *)out);
        } else if (takes_bytes(w->kind))
            to_bytes(w->kind, x, (Bytes *)out);
        else if (takes_pairs(w->kind))
            for (int k = 0; k < BLOCK; k += LANES) AT(shorts, out + 2 * k) = to_bf16(AT(floats, x + k));
        else
            __builtin_memcpy(out, x, 4 * BLOCK);
        if (row == count - 1) // stale bytes in the padding could be subnormals, which are slow
            for (long spare = 1; spare < top + height - row; spare++)
                for (long at = 0; at < size; at += 16) __builtin_memset(out + spare * size + at, 0, 16);
    }
}

// `tile` for one panel of a matrix with a grid of scales.
static void grid_tile(long height, const Matrix *w, long panel, const byte *data, const byte *x, float *sums) {
    float own[TALL * PANEL] __attribute__((aligned(64)));
    const long spans = groups_of(w->columns, w->span);
    Matrix part = *w;
    ROLLED for (long span = 0; span < spans; span++) {
        const long block = span * w->span / BLOCK;
        part.columns = MIN(w->span, w->columns - span * w->span);
        tile(height, 1, &part, data + block * w->block_bytes, x + block * height * input_bytes(w->kind), own);
        ROLLED for (long at = 0; at < height * PANEL; at += LANES) {
            floats scale = spans == 1 ? AT(floats, w->grid + panel * PANEL + at % PANEL) : (floats)w->grid[panel * spans + span];
            AT(floats, sums + at) = FMA(AT(floats, own + at), scale, span ? AT(floats, sums + at) : (floats)0);
        }
    }
}

// One thread's part of a `product`: that of the panels from:stop.
static void multiply(Member *me, const Matrix *w, long from, long stop, const byte *input, long count, float *out, float add) {
    long panels = groups_of(w->rows, PANEL), blocks = groups_of(w->columns, BLOCK);
    // A band of the input stays in the second-level cache while the weights go by.
    long row_bytes = blocks * input_bytes(w->kind), band = MAX(72, (400 << 10) / row_bytes / TALL * TALL);
    band = groups_of(groups_of(count, groups_of(count, band)), TALL) * TALL;
    float sums[STREAMS * TALL * PANEL] __attribute__((aligned(64)));
    const int copied = LANES == 8 && w->kind == BF16_SLIM && tile_height(count) == TALL;
    Matrix copy;
    const int waits = count <= 2 * TALL && !copied && w->kind != FP8 && w->kind != PLANES; // for memory, not arithmetic
    const long most = waits && !w->grid ? STREAMS : 1;
    for (long start = 0; start < count; start += band)
        for (long panel = from; panel < stop; panel += most) {
            const byte *data = w->data + panel * panel_bytes(w);
#if LANES == 8
            if (copied) copy = unslim(w, data, (byte *)me->own);
#endif
            for (long top = start; top < MIN(count, start + band); top += TALL) {
                long height = tile_height(count - top), streams = MIN(most, stop - panel);
                if (w->grid) grid_tile(height, w, panel, data, input + top * row_bytes, sums);
                else tile(height, streams, copied ? &copy : w, copied ? copy.data : data, input + top * row_bytes, sums);
                if (copied) add_strays(height, w, data, input + top * row_bytes, sums);
                for (long m = 0; m < MIN(TALL, count - top); m++)
                    for (long at = 0; at < streams * PANEL; at += LANES) {
                        float *place = out + ((top + m) * panels + panel) * PANEL + at;
                        floats result = AT(floats, sums + (at / PANEL * height + m) * PANEL + at % PANEL) * w->scale;
                        if (w->bias) result += AT(floats, w->bias + panel * PANEL + at);
                        AT(floats, place) = add ? AT(floats, place) + result * add : result;
                    }
            }
        }
}

// The panels of one task, for about this many tasks.
INLINE long share_of(long panels, long tasks) {
    long share = groups_of(panels, tasks);
    return share > STREAMS ? share - share % STREAMS : share;
}

// out = input times w, plus its bias. Unless `add` is zero, that result times `add` is added to what `out` holds.
static void product(Member *me, const Matrix *w, const byte *input, long count, float *out, float add) {
    long panels = groups_of(w->rows, PANEL), share = share_of(panels, 4 * me->team->threads);
    SHARED(task, groups_of(panels, share)) multiply(me, w, task * share, MIN(panels, (task + 1) * share), input, count, out, add);
}
