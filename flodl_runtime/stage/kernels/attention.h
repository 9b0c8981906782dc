// Attention over the cache, with the tiles that multiply weights.
//
// The cache is [layer][block][key head]. There it holds the values of the block's 32 positions as
// [position][channel], then their keys as a panel, [channel][position]. Both are read in place as matrices.
#pragma once
#include "product.h"

typedef struct {
    int hidden, intermediate, heads, kv_heads, head_dim;
    int cache_kind; // F32, F16 or BF16
    int experts, per_token, normalized; // as Experts in module_utils/model/experts.py. 0 experts: one MLP
    float eps, amplitude;
    float attention, residual; // the multipliers of attention's scores, and of what a block adds to its input
    const float *rates; // radians per position, for each pair of channels
} Shape;

// Consecutive positions of one request.
typedef struct {
    const int *blocks; // its block table
    int position, count;
} Span;

INLINE long cache_width(const Shape *shape) { return shape->cache_kind == F32 ? 4 : 2; }
INLINE long values_bytes(const Shape *shape) { return cache_width(shape) * PANEL * shape->head_dim; }
INLINE long block_bytes(const Shape *shape) { return 2 * values_bytes(shape) * shape->kv_heads; }

// The cosines, then the sines, of one position. The angle is rounded to f32 first, as the models were trained.
static void rotation(const Shape *shape, int position, float *out) {
    const double turn = 6.283185307179586;
    for (int pair = 0, pairs = shape->head_dim / 2; pair < pairs; pair++) {
        double angle = (float)position * shape->rates[pair];
        angle -= turn * __builtin_rint(angle / turn);
        double cos = 1, sin = 1;
        UNROLLED for (int n = 24; n; n -= 2) {
            cos = 1 - cos * (angle * angle * (1.0 / (n * (n - 1))));
            sin = 1 - sin * (angle * angle * (1.0 / (n * (n + 1))));
        }
        out[pair] = cos * shape->amplitude, out[pairs + pair] = sin * angle * shape->amplitude;
    }
}

static void rotate(float *restrict head, const float *restrict turn, int pairs) {
    for (int pair = 0; pair < pairs; pair++) {
        float a = head[pair], b = head[pairs + pair], cos = turn[pair], sin = turn[pairs + pair];
        head[pair] = a * cos - b * sin, head[pairs + pair] = b * cos + a * sin;
    }
}

// Write one head's channels to a cache, `step` elements apart.
static void remember(const Shape *shape, const float *head, byte *out, long step) {
    for (int start = 0; start < shape->head_dim; start += LANES) {
        floats x = AT(floats, head + start);
        shorts narrow = shape->cache_kind == F16 ? AS(shorts, CONVERT(halves, x)) : to_bf16(x);
        ROLLED for (int lane = 0; lane < MIN(LANES, shape->head_dim - start); lane++) {
            if (shape->cache_kind == F32) ((float *)out)[(start + lane) * step] = head[start + lane];
            else ((unsigned short *)out)[(start + lane) * step] = narrow[lane];
        }
    }
}

// Turn one query's scores into weights that are zero outside oldest to newest, and return their sum.
// Each position keeps its lane and zeros add nothing, so the sum does not depend on the other queries.
static float soften(float *scores, long stride, int start, int stop, int oldest, int newest) {
    ints lanes;
    UNROLLED for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    floats best = -__builtin_inff(), sum = 0;
#define EACH_SCORE                                                                                                   \
    for (long at = 0, panel = start; panel < stop; panel += PANEL, at += stride)                                     \
        UNROLLED for (int lane = 0; lane < PANEL; lane += LANES)
#define SCORE AT(floats, scores + at + lane)
    EACH_SCORE {
        ints position = lanes + (int)(panel + lane);
        floats score = SCORE = position >= oldest && position <= newest ? SCORE : (floats)-__builtin_inff();
        best = score > best ? score : best;
    }
    float top = __builtin_reduce_max(best);
    EACH_SCORE {
        floats gap = SCORE - top;
        sum += SCORE = gap < -60.0f ? (floats)0 : exp_of(gap); // products with less would be subnormal
    }
    return sum_of(sum);
}

// Up to TALL queries that share a key head. A span's queries for it are numbered by position, then by head.
// `queries` and `out` point at the span's first row, and `cache` at the layer's blocks.
static void attend(const Shape *shape, const Span *span, const byte *cache, int window, int head, int top,
                   const float *queries, float *out, float *scratch) {
    int group = shape->heads / shape->kv_heads, size = shape->head_dim;
    int rows = MIN(TALL, span->count * group - top), height = tile_height(rows);
    long places[TALL], width = cache_width(shape);
    int positions[TALL];
    float *input = scratch, *scores = scratch + TALL * padded(size), scale = shape->attention;
    for (int m = 0; m < height; m++) {
        int query = top + MIN(m, rows - 1);
        positions[m] = span->position + query / group;
        places[m] = query / group * padded(shape->heads * size) + (head * group + query % group) * size;
        for (int k = 0; k < padded(size); k += LANES)
            AT(floats, input + (k / BLOCK * height + m) * BLOCK + k % BLOCK) = AT(floats, queries + places[m] + k) * scale;
    }
    int start = window ? MAX(0, positions[0] - window + 1) / PANEL * PANEL : 0, stop = positions[rows - 1] + 1;
    const byte *values = cache + head * 2 * values_bytes(shape), *keys = values + values_bytes(shape);

    Matrix w = {.kind = shape->cache_kind, .columns = size, .block_bytes = BLOCK * PANEL * width};
    w.ahead[1] = -values_bytes(shape); // the CPU cannot foresee these reads: the block's values, and the next one's keys
    for (long position = start; position < stop; position += PANEL) {
        const int *block = span->blocks + position / PANEL;
        w.ahead[0] = position + PANEL < stop ? (block[1] - block[0]) * block_bytes(shape) : w.ahead[1];
        tile(height, 1, &w, keys + *block * block_bytes(shape), input, scores + (position - start) * height);
    }
    float totals[TALL], sums[TALL * PANEL] __attribute__((aligned(64)));
    for (int m = 0; m < height; m++)
        totals[m] = soften(scores + m * PANEL, height * PANEL, start, stop, window ? positions[m] - window + 1 : 0, positions[m]);

    w.columns = stop - start, w.block_bytes = BLOCK * size * width;
    w.blocks = span->blocks + start / PANEL, w.stride = block_bytes(shape);
    for (int channel = 0; channel < size; channel += PANEL) {
        tile(height, 1, &w, values + channel * width, scores, sums);
        for (int m = 0; m < rows; m++)
            for (int k = 0; k < MIN(PANEL, size - channel); k++) out[places[m] + channel + k] = sums[m * PANEL + k] / totals[m];
    }
}
