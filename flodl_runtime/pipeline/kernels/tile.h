// The product of one panel of a matrix with a few rows of input.
//
// A panel is 32 rows of a matrix, interleaved so that each row has a lane of its own and the panel is read
// from front to back. Every result is then a sum in the order of the columns, whatever the tile's height or
// the number of threads, so a row's result never depends on its batch.
#pragma once
#include "vectors.h"

#define PANEL 32 // rows
#define BLOCK 32 // columns: a panel holds the codes of a block, then their scales
#define AHEAD 2048 // bytes of weights asked for before they are needed

// As Kind in matrix.py, which also says how each is interleaved.
enum { F32, F16, BF16, BF16_PAIRS, BF16_SLIM, FP8_PAIRS, FP8, PLANES, INT8, MXFP4, NVFP4 };

typedef struct {
    int column;
    unsigned short row, value; // its row in its panel, and its bits
} Stray;

typedef struct {
    const byte *data;
    const float *bias;
    const byte *table; // FP8_PAIRS: the low bytes of 128 bf16 values, then the high bytes. BF16_SLIM: see slim.h
    Stray *strays;
    int *first_strays; // of each panel
    int rows, columns, kind;
    int block_bytes;
    int bits, mantissa, scaled; // of a small float, and whether its blocks have E8M0 scales
    float scale;
} Matrix;

// A block of one row of input, for the kinds that multiply bytes.
typedef struct {
    signed char codes[BLOCK];
    float scale;
    int start[3]; // what a sum starts at: for the block's two halves, and for the whole
} Bytes;

INLINE int takes_bytes(int kind) { return kind >= INT8; }
INLINE int takes_pairs(int kind) { return kind >= BF16_PAIRS && kind <= FP8_PAIRS; }
INLINE int input_bytes(int kind) { return takes_bytes(kind) ? sizeof(Bytes) : BLOCK * (takes_pairs(kind) ? 2 : 4); }
INLINE int offset_of(int kind) { return kind == INT8 ? INT8_OFFSET : FP4_OFFSET; }

// Tiles come in a few heights, and rows are padded to the next.
INLINE int tile_height(int rows) { return rows <= 2 ? rows : rows <= 4 ? 4 : rows <= 8 && TALL > 8 ? 8 : TALL; }

#define EACH_ROW UNROLLED for (int m = 0; m < height; m++)
#define EACH_VECTOR UNROLLED for (int v = 0; v < width; v++)
#define ROW (first + v * LANES) // the first of the panel's rows in vector v
#define SUM AT(floats, sums + m * PANEL + ROW)
#define WIDEST (PANEL / LANES)

// A low tile only waits for memory, and the CPU's own prefetching then does better alone.
INLINE void fetch(int height, const byte *address, int count) {
    UNROLLED for (int line = 0; height > 2 && line < count; line += 64) __builtin_prefetch(address + AHEAD + line);
}

INLINE floats from_f16(const byte *address) { return CONVERT(floats, AT(halves, address)); }
INLINE floats from_e8m0(const byte *address) { return AS(floats, CONVERT(words, AT(bytes, address)) << 23); }

// Moved into an f16, a small float keeps its subnormals and is off by a power of two, which Matrix.scale undoes.
INLINE floats from_fp8(const byte *address, int mantissa) {
    shorts moved = CONVERT(shorts, AT(chars, address)) * (unsigned short)(1024 >> mantissa);
    return CONVERT(floats, AS(halves, moved & (unsigned short)(0x8000 | 0x1ffff >> mantissa)));
}

// Column k of a block of any small float. formats/codec.py describes the planes.
INLINE floats from_planes(const Matrix *w, const byte *block, int k, int row) {
    words code = 0;
    int done = 0, bias = (1 << (w->bits - w->mantissa - 2)) - 1;
    ROLLED for (int order = 3; order >= 0; order--) {
        int bits = 1 << order;
        if (!(w->bits & bits)) continue;
        words word = AT(words, block + ((done + (k >> 2 & (bits - 1))) * PANEL + row) * 4);
        code |= (word >> (k % 4 * 8 + (k >> 2 & -bits)) & ((1 << bits) - 1)) << done;
        done += bits;
    }
    words size = code & ((1 << (w->bits - 1)) - 1);
    words normal = (size << (23 - w->mantissa)) + ((127 - bias) << 23);
    floats subnormal = CONVERT(floats, AS(ints, size)) * AS(float, (128 - bias - w->mantissa) << 23);
    return AS(floats, (size < 1u << w->mantissa ? AS(words, subnormal) : normal) | (code ^ size) << (32 - w->bits));
}

// F32, F16 and BF16. Attention uses this too, so columns may be any number, and `step` bytes apart.
INLINE void plain_tile(int kind, int height, int width, int first, const byte *data, long step, int columns,
                       const float *x, float *sums) {
    floats sum[TALL][WIDEST] = {};
    for (; columns > 0; columns -= BLOCK, x += height * BLOCK) {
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
    ROLLED for (int k = 0; k < BLOCK; k++) {
        floats w[WIDEST];
        fetch(height, data + k * PANEL, PANEL);
        EACH_VECTOR w[v] = kind == FP8 ? from_fp8(data + k * PANEL + ROW, matrix->mantissa)
                                       : from_planes(matrix, data, k, ROW);
        EACH_ROW EACH_VECTOR sum[m][v] = FMA(w[v], (floats)x[m * BLOCK + k], sum[m][v]);
    }
    EACH_VECTOR {
        floats scale = matrix->scaled ? from_e8m0(data + PANEL * 4 * matrix->bits + ROW) : (floats)1;
        EACH_ROW SUM = FMA(sum[m][v], scale, SUM);
    }
}

// One block of INT8, MXFP4 or NVFP4. E2M1's values, doubled, are small whole numbers.
INLINE void byte_block(int kind, int height, int width, int first, const byte *data, const Bytes *x, float *sums) {
    const signed char doubled[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    const int parts = kind == NVFP4 ? 2 : 1, steps = BLOCK / 4 / parts, code_bytes = PANEL * (kind == INT8 ? 32 : 16);
    quads table;
    UNROLLED for (int i = 0; i < 4 * LANES; i++) table[i] = doubled[i % 16] + FP4_OFFSET;
    fetch(height, data, code_bytes + 64);
    ROLLED for (int part = 0; part < parts; part++) {
        ints sum[TALL][WIDEST];
        EACH_ROW EACH_VECTOR sum[m][v] = x[m].start[parts == 1 ? 2 : part];
        ROLLED for (int pass = 0; pass < (kind == INT8 ? steps : 4); pass++) {
            UNROLLED for (int nibble = 0; nibble < (kind == MXFP4 ? 2 : 1); nibble++) {
                int high = nibble + part;
                quads w[WIDEST];
                EACH_VECTOR {
                    words word = AT(words, data + (pass * PANEL + ROW) * 4);
                    w[v] = kind == INT8 ? AS(quads, word ^ INT8_OFFSET * 0x01010101u)
                                        : look_up(table, AS(quads, word >> 4 * high & 0x0f0f0f0f));
                }
                EACH_ROW {
                    quads four = AS(quads, (ints)AT(int, x[m].codes + 16 * high + 4 * pass));
                    EACH_VECTOR sum[m][v] = dot4(sum[m][v], w[v], four, offset_of(kind));
                }
            }
        }
        const byte *scales = data + code_bytes;
        EACH_VECTOR {
            floats scale = kind == INT8    ? from_f16(scales + ROW * 2)
                           : kind == MXFP4 ? from_e8m0(scales + ROW)
                                           : from_fp8(scales + part * PANEL + ROW, 3);
            EACH_ROW SUM = FMA(CONVERT(floats, sum[m][v]), scale * x[m].scale, SUM);
        }
    }
}

#if defined(__AVX512BF16__)
// Two columns at once, at twice the rate of f32.
INLINE floats dot2(floats sum, __m512i w, int pair) {
    return (floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)w, (__m512bh)_mm512_set1_epi32(pair));
}

// BF16_PAIRS and FP8_PAIRS.
INLINE void pair_tile(int kind, int height, const Matrix *matrix, const byte *data, const int *x, float *sums) {
    const int width = 2, first = 0;
    floats sum[TALL][2] = {};
    __m512i table[4];
    if (kind == FP8_PAIRS) UNROLLED for (int i = 0; i < 4; i++) table[i] = _mm512_loadu_si512(matrix->table + 64 * i);
    for (int left = matrix->columns; left > 0; left -= BLOCK, x += height * BLOCK / 2) {
        ROLLED for (int k = 0; k < BLOCK / 2; k++, data += kind == FP8_PAIRS ? 64 : 128) {
            __m512i w[2] = {_mm512_loadu_si512(data)};
            fetch(height, data, kind == FP8_PAIRS ? 64 : 128);
            if (kind == FP8_PAIRS) {
                __m512i low = _mm512_permutex2var_epi8(table[0], w[0], table[1]);
                __m512i high = _mm512_permutex2var_epi8(table[2], w[0], table[3]) | (w[0] & _mm512_set1_epi8(-128));
                w[0] = _mm512_unpacklo_epi8(low, high), w[1] = _mm512_unpackhi_epi8(low, high);
            } else {
                w[1] = _mm512_loadu_si512(data + 64);
            }
            EACH_ROW EACH_VECTOR sum[m][v] = dot2(sum[m][v], w[v], x[m * BLOCK / 2 + k]);
        }
        if (kind == FP8_PAIRS && matrix->scaled) {
            EACH_VECTOR EACH_ROW SUM = FMA(sum[m][v], from_e8m0(data + ROW), SUM), sum[m][v] = 0;
            fetch(height, data, 64);
            data += PANEL;
        }
    }
    EACH_ROW EACH_VECTOR SUM += sum[m][v];
}

INLINE void slim_tile(int height, const Matrix *matrix, const byte *data, const int *input, float *sums) {
    const int width = 2, first = 0;
    const int *bounds = matrix->first_strays + (data - matrix->data) / (groups_of(matrix->columns, BLOCK) * matrix->block_bytes);
    const Stray *stray = matrix->strays + bounds[0], *end = matrix->strays + bounds[1];
    __builtin_prefetch(stray), __builtin_prefetch(end);
    floats sum[TALL][2] = {};
    __m512i table = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)matrix->table));
    const int *x = input;
    for (int left = matrix->columns; left > 0; left -= BLOCK, x += height * BLOCK / 2) {
        ROLLED for (int k = 0; k < BLOCK / 2; k += 2, data += 192) {
            fetch(height, data, 192);
            __m512i indexes = _mm512_loadu_si512(data);
            UNROLLED for (int half = 0; half < 2; half++) {
                __m512i low = _mm512_loadu_si512(data + 64 + 64 * half);
                __m512i high = _mm512_permutexvar_epi8(half ? _mm512_srli_epi32(indexes, 4) : indexes, table);
                __m512i w[2] = {_mm512_unpacklo_epi8(low, high), _mm512_unpackhi_epi8(low, high)};
                EACH_ROW EACH_VECTOR sum[m][v] = dot2(sum[m][v], w[v], x[m * BLOCK / 2 + k + half]);
            }
        }
    }
    EACH_ROW EACH_VECTOR SUM = sum[m][v];
    for (; stray < end; stray++) {
        const unsigned short *column = (const unsigned short *)input + stray->column / BLOCK * height * BLOCK + stray->column % BLOCK;
        ROLLED for (int m = 0; m < height; m++)
            sums[m * PANEL + stray->row] += AS(float, (unsigned)stray->value << 16) * AS(float, (unsigned)column[m * BLOCK] << 16);
    }
}
#endif

INLINE void tile_of(int kind, int height, const Matrix *w, const byte *data, const byte *x, float *sums) {
    const int width = height <= 2 ? WIDEST : MAX(2, WIDEST / 2);
    ROLLED for (int first = 0; first < PANEL; first += width * LANES) {
        if (kind <= BF16) {
            plain_tile(kind, height, width, first, data, w->block_bytes / BLOCK, w->columns, (const float *)x, sums);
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
        CASES(F32) CASES(F16) CASES(BF16) CASES(PLANES) CASES(INT8) CASES(MXFP4) CASES(NVFP4)
#if defined(__AVX512BF16__)
        CASES(BF16_PAIRS) CASES(BF16_SLIM) CASES(FP8_PAIRS)
#else
        CASES(FP8)
#endif
    default:
        __builtin_trap();
    }
}
