// The product of one panel of a matrix with a few rows of input.
#pragma once
#include "matrix.h"
#if defined(__AVX512BF16__)
#include "pairs.h"
#endif

// F32, F16 and BF16. Attention uses this too, so columns may be any number, and `step` bytes apart.
INLINE void plain_tile(int kind, int height, int width, int first, const Matrix *matrix, const byte *start,
                       const float *x, float *sums) {
    floats sum[TALL][WIDEST] = {};
    const byte *data = start;
    const int *blocks = matrix->blocks;
    const long step = matrix->block_bytes / BLOCK;
    for (int columns = matrix->columns; columns > 0; columns -= BLOCK, x += height * BLOCK) {
        if (blocks) data = start + *blocks++ * matrix->stride;
        ROLLED for (int k = 0; k < MIN(columns, BLOCK); k++, data += step) {
            floats w[WIDEST];
            fetch(height, data, PANEL * (kind == F32 ? 4 : 2));
            EACH_VECTOR w[v] = kind == F32   ? AT(floats, data + ROW * 4)
                               : kind == F16 ? from_f16(data + ROW * 2)
                                             : AS(floats, CONVERT(words, AT(shorts, data + ROW * 2)) << 16);
            EACH_ROW EACH_VECTOR sum[m][v] = FMA(w[v], (floats)x[m * BLOCK + k], sum[m][v]);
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
    if (kind == FP8) fp8_to_f16(width, first, data, mantissa, wide);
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

// One block of INT8, INT4, MXFP4 or NVFP4. E2M1's values, doubled, are small whole numbers.
INLINE void byte_block(int kind, int height, int width, int first, const byte *data, const Bytes *x, float *sums) {
    const signed char doubled[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    const int parts = kind == NVFP4 ? 2 : 1, code_bytes = PANEL * (kind == INT8 ? 32 : 16);
    quads table;
    UNROLLED for (int i = 0; i < 4 * LANES; i++) table[i] = doubled[i % 16] + FP4_OFFSET;
    fetch(height, data, code_bytes + 64);
    ROLLED for (int part = 0; part < parts; part++) {
        ints sum[TALL][WIDEST];
        EACH_ROW EACH_VECTOR sum[m][v] = x[m].start[parts == 1 ? 2 : part];
        ROLLED for (int pass = 0; pass < (kind == INT8 ? 8 : 4); pass++) {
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

INLINE void tile_of(int kind, int height, const Matrix *w, const byte *data, const byte *x, float *sums) {
    const int width = height <= 2 ? WIDEST : MAX(2, WIDEST / 2);
    ROLLED for (int first = 0; first < PANEL; first += width * LANES) {
        if (kind <= BF16) {
            plain_tile(kind, height, width, first, w, data, (const float *)x, sums);
            continue;
        }
        EACH_ROW EACH_VECTOR SUM = 0;
#if defined(__AVX512BF16__)
        if (kind == BF16_SLIM) return slim_tile(height, w, data, (const int *)x, sums);
        if (takes_pairs(kind)) return pair_tile(kind, height, w, data, (const int *)x, sums);
#endif
        ROLLED for (long block = 0; block * BLOCK < w->columns; block++) {
            const byte *codes = data + block * w->block_bytes, *input = x + block * height * input_bytes(kind);
            if (takes_bytes(kind))
                byte_block(kind, height, width, first, codes, (const Bytes *)input, sums);
            else
                float_block(kind, height, width, first, w, codes, (const float *)input, sums);
        }
    }
}

// x is [block][height] blocks of input, and sums is [height][PANEL]. Each kind and height has code of its own.
static void tile(int height, const Matrix *w, const byte *data, const void *x, float *sums) {
#define CASE(kind, rows)                                                                                             \
    case kind * 16 + rows:                                                                                           \
        return tile_of(kind, rows, w, data, x, sums);
#if TALL > 8
#define CASES(kind) CASE(kind, 1) CASE(kind, 2) CASE(kind, 4) CASE(kind, 8) CASE(kind, TALL)
#else
#define CASES(kind) CASE(kind, 1) CASE(kind, 2) CASE(kind, 4) CASE(kind, TALL)
#endif
    switch (w->kind * 16 + height) {
        CASES(F32) CASES(F16) CASES(BF16) CASES(PLANES) CASES(INT8) CASES(INT4) CASES(MXFP4) CASES(NVFP4)
#if defined(__AVX512BF16__)
        CASES(BF16_PAIRS) CASES(BF16_SLIM) CASES(FP8_PAIRS)
#else
        CASES(FP8)
#endif
    default:
        __builtin_trap();
    }
}
