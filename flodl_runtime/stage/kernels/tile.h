// The product of a panel of a matrix with a few rows of input.
#pragma once
#include "blocks.h"
#include "slim.h"
#if defined(__AVX512BF16__)
#include "pairs.h"
#endif

// Columns from:to of F32, F16, BF16 or BF16_INTERLEAVED. Attention uses this too, so they may be any number, and `step` bytes apart.
INLINE void plain_tile(int kind, int height, int width, int first, const Matrix *matrix, const byte *start,
                       unsigned from, unsigned to, const float *x, float *sums) {
    floats sum[TALL][WIDEST];
    EACH_ROW EACH_VECTOR sum[m][v] = SUM;
    const int *blocks = matrix->blocks;
    const long step = matrix->block_bytes / BLOCK;
    long ahead = matrix->ahead[first > 0] ?: height > 2 ? AHEAD : 0;
    for (unsigned block = from / BLOCK, k = from % BLOCK; block * BLOCK < to; block++, k = 0) {
        const byte *data = start + (blocks ? blocks[block] * matrix->stride : block * BLOCK * step) + k * step;
        const float *input = x + block * height * BLOCK;
        if (blocks && (block + 1) * BLOCK < to) ahead = (blocks[block + 1] - blocks[block]) * matrix->stride;
        ROLLED for (const long stop = MIN(to - block * BLOCK, BLOCK); k < stop; k++, data += step) {
            floats w[WIDEST];
            UNROLLED for (int line = 0; line < PANEL * (kind == F32 ? 4 : 2); line += 64)
                if (height > 2 || ahead) __builtin_prefetch(data + ahead + line);
            EACH_VECTOR w[v] = kind == F32   ? AT(floats, data + ROW * 4)
                               : kind == F16 ? from_f16(data + ROW * 2)
                               : kind == BF16 ? AS(floats, CONVERT(words, AT(shorts, data + ROW * 2)) << 16)
                                              : from_interleaved(AT(words, data + (first + v / 2 * 2 * LANES) * 2), v);
            EACH_ROW EACH_VECTOR sum[m][v] = FMA(w[v], (floats)(input + k)[m * BLOCK], sum[m][v]);
        }
    }
    EACH_ROW EACH_VECTOR SUM = sum[m][v];
}

// One block of FP8 or PLANES.
INLINE void float_block(int kind, int height, int width, int first, const Matrix *matrix, const byte *data,
                        const float *x, float *sums) {
    floats sum[TALL][WIDEST] = {};
    const int bits = matrix->bits, mantissa = matrix->mantissa;
    short wide[BLOCK * PANEL] __attribute__((aligned(64)));
    if (kind == FP8) _Pragma("clang loop unroll_count(4)") for (int k = 0; k < BLOCK; k += 2) fp8_to_f16(width, first, data, k, mantissa, wide);
    ROLLED for (int start = 0; start < BLOCK; start += kind == FP8 ? BLOCK : 4) {
        words codes[WIDEST];
        if (kind == PLANES) EACH_VECTOR codes[v] = from_planes(bits, data, start, ROW);
        ROLLED for (int k = start; k < start + (kind == FP8 ? BLOCK : 4); k++) {
            floats w[WIDEST];
            fetch(TALL, data + k * PANEL, PANEL); // a block is read in a burst, which the CPU does not foresee
            if (kind == FP8) EACH_VECTOR w[v] = from_f16((const byte *)(wide + k * PANEL + ROW));
            else EACH_VECTOR w[v] = from_code(codes[v], bits, mantissa), codes[v] >>= 8;
            EACH_ROW EACH_VECTOR sum[m][v] = FMA(w[v], (floats)x[m * BLOCK + k], sum[m][v]);
        }
    }
    EACH_VECTOR {
        floats scale = matrix->scaled ? from_e8m0(data + PANEL * 4 * matrix->bits + ROW) : (floats)1;
        EACH_ROW SUM = FMA(sum[m][v], scale, SUM);
    }
}

// A whole panel of FP8, with the same sums. A low tile waits for each sum's last addition, and this one widens the
// next block meanwhile.
INLINE void low_fp8_tile(int height, const Matrix *matrix, const byte *data, const float *x, float *sums) {
    const int width = WIDEST, first = 0, mantissa = matrix->mantissa, scaled = matrix->scaled;
    const long size = matrix->block_bytes;
    short wide[2][BLOCK * PANEL] __attribute__((aligned(64)));
    long left = groups_of(matrix->columns, BLOCK);
    ROLLED for (int k = 0; k < BLOCK; k += 2) fp8_to_f16(width, first, data, k, mantissa, wide[left & 1]);
    ROLLED for (; left; left--, data += size, x += height * BLOCK) {
        floats sum[TALL][WIDEST] = {};
        const byte *next = left > 1 ? data + size : data;
        ROLLED for (int pair = 0; pair < BLOCK; pair += 2) {
            __builtin_prefetch(next + pair * PANEL + 2 * AHEAD);
            UNROLLED for (int k = 0; k < 2; k++) EACH_VECTOR {
                floats w = from_f16((const byte *)(wide[left & 1] + (pair + k) * PANEL + ROW));
                EACH_ROW sum[m][v] = FMA(w, (floats)x[m * BLOCK + pair + k], sum[m][v]);
            }
            fp8_to_f16(width, first, next, pair, mantissa, wide[~left & 1]);
        }
        __builtin_prefetch(next + BLOCK * PANEL + 2 * AHEAD); // with its scales, a block has one line more
        if (scaled) EACH_VECTOR EACH_ROW SUM = FMA(sum[m][v], from_e8m0(data + BLOCK * PANEL + ROW), SUM);
        else EACH_VECTOR EACH_ROW SUM += sum[m][v];
    }
}

// One block of INT8, INT4, MXFP4 or NVFP4. E2M1's values, doubled, are small whole numbers.
INLINE void byte_block(int kind, int height, int width, int first, const byte *data, const Bytes *x, float *sums) {
    const signed char doubled[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    const int parts = kind == NVFP4 ? 2 : 1, code_bytes = PANEL * (kind == INT8 ? 32 : 16);
    quads table;
    UNROLLED for (int i = 0; i < 4 * LANES; i++) table[i] = doubled[i % 16] + FP4_OFFSET;
    const int share = (code_bytes + 64) * width / WIDEST; // each part of the rows fetches its part of the block
    fetch(height, data + first / (width * LANES) * share, share);
    ROLLED for (int part = 0; part < parts; part++) {
        ints sum[TALL][WIDEST];
        EACH_ROW EACH_VECTOR sum[m][v] = x[m].start[parts == 1 ? 2 : part];
        PASSES for (int pass = 0; pass < (kind == INT8 ? 8 : 4); pass++) {
            UNROLLED for (int nibble = 0; nibble < (kind == INT4 || kind == MXFP4 ? 2 : 1); nibble++) {
                int high = nibble + part;
                quads w[WIDEST];
                EACH_VECTOR {
                    words word = AT(words, data + (pass * PANEL + ROW) * 4);
                    w[v] = AS(quads, kind == INT8 ? word ^ INT8_OFFSET * 0x01010101u : word >> 4 * high & 0x0f0f0f0f);
                    if (kind >= MXFP4) w[v] = look_up(table, w[v]);
                }
                EACH_ROW {
                    quads four = AS(quads, (ints)AT(int, x[m].codes + 16 * high + 4 * pass));
                    EACH_VECTOR sum[m][v] = dot4(sum[m][v], w[v], four, kind != INT8);
                }
            }
        }
        const byte *scales = data + code_bytes;
        EACH_VECTOR {
            floats scale = kind <= INT4    ? from_f16(scales + ROW * 2)
                           : kind == MXFP4 ? from_e8m0(scales + ROW)
                                           : from_e4m3(scales + part * PANEL + ROW);
            EACH_ROW SUM = FMA(CONVERT(floats, whole(sum[m][v], kind != INT8)), scale * x[m].scale, SUM);
        }
    }
}

INLINE void tile_of(int kind, int height, int panels, const Matrix *w, const byte *start, const byte *x, float *out) {
    const int width = height <= 2 ? WIDEST : LANES == 8 && kind >= INT4 && height == TALL ? 1 : MAX(2, WIDEST / 2);
    const long size = panel_bytes(w);
    ROLLED for (int panel = 0; panel < panels; panel++)
        UNROLLED for (int at = 0; at < height * PANEL; at += LANES) AT(floats, out + panel * height * PANEL + at) = 0;
#if defined(__AVX512BF16__)
    if (kind == BF16_SLIM) return slim_tile(height, w, start, (const int *)x, out);
    if (takes_pairs(kind)) return pair_tile(kind, height, w, start, (const int *)x, out);
#endif
    if (LANES == 8 && kind == FP8 && height <= 2) return low_fp8_tile(height, w, start, (const float *)x, out);
    // The columns of one panel that are read before the next panel has its turn: at most about 1 KB.
    const unsigned columns = w->columns, turn = kind > BF16_SLIM ? BLOCK : panels == 1 ? columns : kind == F32 ? 8 : 16;
    ROLLED for (unsigned from = 0; from < columns; from += turn) {
        const byte *input = x + from / BLOCK * height * input_bytes(kind);
        const unsigned to = MIN(from + turn, columns);
        ROLLED for (int panel = 0; panel < panels; panel++) {
            const byte *data = start + panel * size, *block = data + from / BLOCK * (long)w->block_bytes;
            float *sums = out + panel * height * PANEL;
            if (kind >= GROUPS) scaled_block(kind, height, w, block, from / BLOCK, (const Summed *)input, sums);
            else ROLLED for (int first = 0; first < PANEL; first += width * LANES) {
                if (kind <= BF16_INTERLEAVED) plain_tile(kind, height, width, first, w, data, from, to, (const float *)x, sums);
#if LANES == 8
                else if (kind == BF16_SLIM) slim_columns(height, width, first, w, data, from, to, (const float *)x, sums);
#endif
                else if (takes_bytes(kind)) byte_block(kind, height, width, first, block, (const Bytes *)input, sums);
                else float_block(kind, height, width, first, w, block, (const float *)input, sums);
            }
        }
    }
    if (kind == BF16_SLIM)
        ROLLED for (int panel = 0; panel < panels; panel++) add_strays(height, w, start + panel * size, x, out + panel * height * PANEL);
}

// Up to STREAMS panels that follow each other, but of FP8 only one. x is [block][height] blocks of input, and
// sums is [panel][height][PANEL]. Each kind and height has code of its own.
static void tile(int height, int panels, const Matrix *w, const byte *data, const void *x, float *sums) {
#define CASE(kind, rows)                                                                                             \
    case kind * 16 + rows:                                                                                           \
        return tile_of(kind, rows, STREAMS > 1 ? panels : 1, w, data, x, sums);
#if TALL > 8
#define CASES(kind) CASE(kind, 1) CASE(kind, 2) CASE(kind, 4) CASE(kind, 8) CASE(kind, TALL)
#else
#define CASES(kind) CASE(kind, 1) CASE(kind, 2) CASE(kind, 4) CASE(kind, TALL)
#endif
    switch (tile_kind(w->kind, height) * 16 + height) {
        CASES(F32) CASES(F16) CASES(BF16) CASES(PLANES) CASES(INT8) CASES(INT4) CASES(MXFP4) CASES(NVFP4)
        CASES(UNPACKED) CASES(UNPACKED_HALVES) CASES(UNPACKED_LEVELS)
        CASE(GROUPS, 1) CASE(Q5_0, 1) CASE(Q4_K, 1) CASE(Q5_K, 1) CASE(Q6_K, 1)
#if defined(__AVX512BF16__)
        CASES(BF16_PAIRS) CASES(BF16_SLIM) CASES(FP8_PAIRS)
#elif LANES == 8
        CASE(BF16_SLIM, 1) CASE(BF16_SLIM, 2) CASE(BF16_SLIM, 4) CASES(BF16_INTERLEAVED) CASES(FP8)
#else
        CASES(FP8)
#endif
    default:
        __builtin_trap();
    }
}
