// Matrices of small whole numbers, with a scale and perhaps an offset for every 16 or 32 columns: most of ggml's
// block types, and the groups of AWQ and GPTQ.
//
// A stored block has `span` columns. A panel keeps each field of it where the block does, 32 times as far in, and
// the rows take turns within the field: blocks.py lists the fields. `sub` counts a stored block's sets of 32 columns.
//
// One row of input reads the commonest kinds in place. For anything else a block is first unpacked to bytes, so
// that a kind costs the compiler no tiles of its own. Both ways give the same bits.
#pragma once
#include "matrix.h"

typedef unsigned long Index; // unsigned for cheap division, and long so that addresses need no widening

typedef struct {
    byte codes[BLOCK * PANEL];
    float scales[2][PANEL], offsets[2][PANEL]; // of each half, or only the first
} Unpacked;

INLINE int has_halves(int kind) { return kind == Q2_K || kind == Q3_K || kind == Q6_K || kind == UNPACKED_HALVES; }
INLINE int has_levels(int kind) { return kind == IQ4_NL || kind == IQ4_XS || kind == UNPACKED_LEVELS; }
INLINE int has_offsets(int kind) { return kind >= GROUPS && kind <= Q5_K; }
INLINE int is_unpacked(int kind) { return kind >= UNPACKED; }

// The kind whose tile multiplies a matrix.
INLINE int tile_kind(int kind, int height) {
    const int common = kind == GROUPS || kind == Q5_0 || kind == Q4_K || kind == Q5_K || kind == Q6_K;
    if (kind < GROUPS || (common && height == 1)) return kind;
    return has_halves(kind) ? UNPACKED_HALVES : has_levels(kind) ? UNPACKED_LEVELS : UNPACKED;
}

// Fields of the block, by their place in one row's bytes.
#define BITS(at, shift, count) (AT(words, block + (at) * PANEL + row * 4) >> (unsigned)(shift) & ((1u << (count)) - 1) * 0x01010101)
#define NIBBLES(at) BITS((at) + k % 4 * 4, k / 4 * 4, 4)
#define BYTE(at) CONVERT(ints, AT(bytes, block + (at) * PANEL + row))
#define HALF(at) from_f16(block + (at) * PANEL + row * 2)

// The codes of columns 4k to 4k + 3, a byte each. They are raised by offset_of(kind).
INLINE quads codes_of(int kind, const byte *block, Index sub, int k, int row) {
    const signed char levels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    quads table;
    UNROLLED for (int i = 0; i < 4 * LANES; i++) table[i] = levels[i % 16] + INT8_OFFSET;
    switch (kind) {
    case GROUPS: return AS(quads, NIBBLES(2 + sub * 16));
    case Q4_1: return AS(quads, NIBBLES(4));
    case Q5_0: return AS(quads, NIBBLES(6) | BITS(2, k, 1) << 4);
    case Q5_1: return AS(quads, NIBBLES(8) | BITS(4, k, 1) << 4);
    case Q2_K: return AS(quads, BITS(16 + sub / 4 * 32 + 4 * k, sub % 4 * 2, 2));
    case Q3_K: return AS(quads, BITS(32 + sub / 4 * 32 + 4 * k, sub % 4 * 2, 2) | BITS(4 * k, sub, 1) << 2);
    case Q4_K: return AS(quads, BITS(16 + sub / 2 * 32 + 4 * k, sub % 2 * 4, 4));
    case Q5_K: return AS(quads, BITS(48 + sub / 2 * 32 + 4 * k, sub % 2 * 4, 4) | BITS(16 + 4 * k, sub, 1) << 4);
    case Q6_K:
        return AS(quads, BITS(sub / 4 * 64 + sub % 2 * 32 + 4 * k, sub % 4 / 2 * 4, 4) |
                             BITS(128 + sub / 4 * 32 + 4 * k, sub % 4 * 2, 2) << 4);
    case IQ4_NL: return look_up(table, AS(quads, NIBBLES(2)));
    case IQ4_XS: return look_up(table, AS(quads, NIBBLES(8 + sub * 16)));
    default: return AT(quads, block + (k * PANEL + row) * 4);
    }
}

// A weight is scale * (code - offset_of(kind)) + offset.
typedef struct {
    floats scale, offset;
} Line;

INLINE Line line_of(int kind, const Matrix *w, const byte *block, Index sub, int half, int row) {
    const Index i = 2 * sub + half;
    floats scale, least = 0; // the weight of code 0, where there are offsets
    switch (kind) {
    case GROUPS: // `mantissa` tells bf16 scales from f16, and `scaled` whether a zero follows the codes
        scale = w->mantissa == 7 ? AS(floats, CONVERT(words, AT(shorts, block + row * 2)) << 16) : HALF(0);
        least = scale * (w->scaled ? -8 - CONVERT(floats, AT(chars, block + (2 + w->span / 2) * PANEL + row)) : -8);
        break;
    case Q4_1:
    case Q5_1: scale = HALF(0), least = HALF(2); break;
    case Q5_0:
    case IQ4_NL: scale = HALF(0); break;
    case Q2_K: scale = HALF(80) * CONVERT(floats, BYTE(i) & 15), least = -HALF(82) * CONVERT(floats, BYTE(i) >> 4); break;
    case Q3_K:
        scale = HALF(108) * CONVERT(floats, ((BYTE(96 + i % 8) >> (int)(i / 8 * 4) & 15) | (BYTE(104 + i % 4) >> (int)(i / 4 * 2) & 3) << 4) - 32);
        break;
    case Q4_K:
    case Q5_K: {
        ints steps = BYTE(4 + sub % 4), lows = BYTE(8 + sub % 4);
        if (sub < 4) steps &= 63, lows &= 63;
        else steps = (BYTE(8 + sub) & 15) | (steps >> 2 & 48), lows = BYTE(8 + sub) >> 4 | (lows >> 2 & 48);
        scale = HALF(0) * CONVERT(floats, steps), least = -(HALF(2) * CONVERT(floats, lows));
        break;
    }
    case Q6_K: scale = HALF(208) * CONVERT(floats, AT(chars, block + (192 + i) * PANEL + row)); break;
    case IQ4_XS:
        scale = HALF(0) * CONVERT(floats, ((BYTE(4 + sub / 2) >> (int)(sub % 2 * 4) & 15) | (BYTE(2 + sub / 4) >> (int)(sub % 4 * 2) & 3) << 4) - 32);
        break;
    default: {
        const Unpacked *from = (const Unpacked *)block;
        return (Line){AT(floats, from->scales[half] + row), AT(floats, from->offsets[half] + row)};
    }
    }
    return (Line){scale, offset_of(kind) ? FMA(scale, (floats)(float)offset_of(kind), least) : least};
}

INLINE void unpack_as(int kind, const Matrix *w, const byte *restrict block, Index sub, Unpacked *restrict out) {
    ROLLED for (int row = 0; row < PANEL; row += LANES) {
        UNROLLED for (int k = 0; k < 8; k++) AT(quads, out->codes + (k * PANEL + row) * 4) = codes_of(kind, block, sub, k, row);
        UNROLLED for (int half = 0; half <= has_halves(kind); half++) {
            Line line = line_of(kind, w, block, sub, half, row);
            AT(floats, out->scales[half] + row) = line.scale;
            if (has_offsets(kind)) AT(floats, out->offsets[half] + row) = line.offset;
        }
    }
}

__attribute__((noinline)) static void unpack(const Matrix *w, const byte *block, Index sub, Unpacked *out) {
#define UNPACK(kind)                                                                                                 \
    case kind: return unpack_as(kind, w, block, sub, out);
    switch (w->kind) {
        UNPACK(GROUPS) UNPACK(Q4_1) UNPACK(Q5_1) UNPACK(Q2_K) UNPACK(Q4_K) UNPACK(Q5_K)
        UNPACK(Q5_0) UNPACK(Q3_K) UNPACK(Q6_K) UNPACK(IQ4_NL) UNPACK(IQ4_XS)
    }
}

// Keeps the compiler from reordering a chain of sums, for which it would spill most of the weights.
#if defined(__x86_64__)
#define SETTLE(vector) __asm__ volatile("" : "+v"(vector))
#else
#define SETTLE(vector) __asm__ volatile("" : "+w"(vector))
#endif

// 32 columns of a panel, which are the `index`th of its row. `place` is where they would begin if each set of
// 32 had bytes of its own.
INLINE void scaled_block(int kind, int height, const Matrix *w, const byte *place, unsigned index, const Summed *x, float *sums) {
    const int width = height == 1 ? WIDEST : 2, parts = has_halves(kind) ? 2 : 1, narrow = !has_levels(kind);
    const Index subs = kind == Q5_0 ? 1 : kind == GROUPS || is_unpacked(kind) ? (Index)w->span / BLOCK : 8, sub = index & (subs - 1);
    const long size = w->block_bytes;
    const byte *block = place - sub * size;
    // A stored block is not read from front to back, so all of it is fetched during the one before.
    const byte *next = place + MAX(AHEAD, subs * size);
    if (is_unpacked(kind)) ROLLED for (long line = 0; line < size; line += 128) __builtin_prefetch(next + line), __builtin_prefetch(next + line + 64);
    else UNROLLED for (int line = 0; line < (kind == Q6_K ? 840 : kind == Q5_0 || kind == Q5_K ? 704 : 576); line += 64) __builtin_prefetch(next + line);
    Unpacked unpacked __attribute__((aligned(64)));
    if (is_unpacked(kind)) unpack(w, block, sub, &unpacked), block = (const byte *)&unpacked;
    const int offsets = has_offsets(is_unpacked(kind) ? w->kind : kind);
    ROLLED for (int first = 0; first < PANEL; first += width * LANES)
        ROLLED for (int half = 0; half < parts; half++) {
            const int part = parts == 1 ? 2 : half;
            ints sum[TALL][WIDEST];
            EACH_ROW EACH_VECTOR sum[m][v] = x[m].bytes.start[part];
#define PASS                                                                                                         \
    for (int pass = 0; pass < 8 / parts; pass++) {                                                                   \
        const int k = 4 * half + pass;                                                                               \
        quads codes[WIDEST];                                                                                         \
        EACH_VECTOR codes[v] = codes_of(kind, block, sub, k, ROW);                                                   \
        EACH_ROW {                                                                                                   \
            quads four = AS(quads, (ints)AT(int, x[m].bytes.codes + 4 * k));                                         \
            EACH_VECTOR sum[m][v] = dot4(sum[m][v], codes[v], four, narrow);                                         \
            EACH_VECTOR SETTLE(sum[m][v]);                                                                           \
        }                                                                                                            \
    }
            if (height == 1) UNROLLED PASS
            else PASSES PASS
            Line lines[WIDEST];
            EACH_VECTOR {
                lines[v] = line_of(kind, w, block, sub, half, ROW);
                EACH_ROW SUM = FMA(CONVERT(floats, whole(sum[m][v], narrow)), lines[v].scale * x[m].bytes.scale, SUM);
            }
            if (offsets) EACH_VECTOR EACH_ROW SUM = FMA(lines[v].offset, (floats)x[m].sums[part], SUM);
        }
}
