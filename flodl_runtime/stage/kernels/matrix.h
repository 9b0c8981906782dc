// Matrices and their inputs, as tiles see them.
//
// A panel is 32 rows of a matrix, interleaved so that each row has a lane of its own and the panel is read
// from front to back. Every result is then a sum in the order of the columns, whatever the tile's height or
// the number of threads, so a row's result never depends on its batch.
#pragma once
#include "vectors.h"

#define PANEL 32   // rows
#define BLOCK 32   // columns: a panel holds the codes of a block, then their scales
#define AHEAD (STREAMS > 1 ? 1024 : 2048) // bytes of weights asked for before they are needed

// As Kind in matrix.py, which also says how each is interleaved.
enum { F32, F16, BF16, BF16_INTERLEAVED, BF16_PAIRS, BF16_SLIM, FP8_PAIRS, FP8, PLANES, INT8, INT4, MXFP4, NVFP4 };
// Those of blocks.h, first the ones with offsets. The last three are no matrix's: they name tiles.
enum { GROUPS = NVFP4 + 1, Q4_1, Q5_1, Q2_K, Q4_K, Q5_K, Q5_0, Q3_K, Q6_K, IQ4_NL, IQ4_XS, UNPACKED, UNPACKED_HALVES, UNPACKED_LEVELS };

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
    const int *blocks; // of values in the cache: the block that holds each 32 columns, in steps of `stride` bytes
    long stride;
    long ahead[2]; // of keys in the cache: how far away the bytes to fetch are, for the panel's first rows and the rest
    int span;      // the columns of a stored block in blocks.h: 32 times a power of two. Or those of a scale in `grid`
    const float *grid; // of FP8: a scale for each row if `span` is all columns, else [panel][span]
    const int *order;  // with act-order: the column of the input that each stored column multiplies
} Matrix;

// A block of one row of input, for the kinds that multiply bytes.
typedef struct {
    signed char codes[BLOCK];
    float scale;
    int start[3]; // what a sum starts at: for the block's two halves, and for the whole
} Bytes;

// The same for the kinds of blocks.h, whose offsets multiply the sum of the inputs.
typedef struct {
    Bytes bytes;
    float sums[4]; // as `start`, and one to fill the cache line
} Summed;

INLINE int takes_bytes(int kind) { return kind >= INT8; }
INLINE int takes_pairs(int kind) { return LANES == 16 && kind >= BF16_PAIRS && kind <= FP8_PAIRS; }
INLINE int input_bytes(int kind) {
    return kind >= GROUPS ? sizeof(Summed) : takes_bytes(kind) ? sizeof(Bytes) : BLOCK * (takes_pairs(kind) ? 2 : 4);
}
INLINE int offset_of(int kind) {
    if (kind == INT8 || kind == IQ4_NL || kind == IQ4_XS) return INT8_OFFSET;
    if (kind == MXFP4 || kind == NVFP4) return FP4_OFFSET;
    return kind == Q3_K ? 4 : kind == INT4 ? 8 : kind == Q5_0 || kind == Q5_1 || kind == Q5_K ? 16 : kind == Q6_K ? 32 : 0;
}
// Whether what `encode` makes for one matrix also serves the other.
INLINE int same_input(const Matrix *a, const Matrix *b) {
    return input_bytes(a->kind) == input_bytes(b->kind) && takes_bytes(a->kind) == takes_bytes(b->kind) &&
           offset_of(a->kind) == offset_of(b->kind) && a->order == b->order;
}
INLINE long panel_bytes(const Matrix *w) { return groups_of(w->columns, BLOCK) * w->block_bytes; }

// Tiles come in a few heights, and rows are padded to the next.
INLINE int tile_height(int rows) { return rows <= 2 ? rows : rows <= 4 ? 4 : rows <= 8 && TALL > 8 ? 8 : TALL; }

#define EACH_ROW UNROLLED for (int m = 0; m < height; m++)
#define EACH_VECTOR UNROLLED for (int v = 0; v < width; v++)
#define ROW (first + v * LANES) // the first of the panel's rows in vector v
#define SUM AT(floats, sums + m * PANEL + ROW)
#define WIDEST (PANEL / LANES)

#if LANES == 8
#define PASSES _Pragma("clang loop unroll_count(4)")
#else
#define PASSES ROLLED
#endif

// A low tile only waits for memory. With one stream, the CPU's own prefetching then does better alone.
INLINE void fetch(int height, const byte *address, int count) {
    UNROLLED for (int line = 0; (height > 2 || STREAMS > 1) && line < count; line += 64) __builtin_prefetch(address + AHEAD + line);
}

INLINE floats from_f16(const byte *address) { return CONVERT(floats, AT(halves, address)); }
// BF16_INTERLEAVED has two vectors of rows in one: the even vector in the low half of each lane.
INLINE floats from_interleaved(words two, int v) { return AS(floats, v % 2 ? two & 0xffff0000 : two << 16); }
INLINE floats from_e8m0(const byte *address) { return AS(floats, CONVERT(words, AT(bytes, address)) << 23); }

// Moved into an f16, a small float keeps its subnormals and is off by a power of two, which Matrix.scale undoes.
#define TO_F16(high_bytes, mantissa) ((high_bytes) >> (short)((mantissa) - 2) & (short)(0x8000 | 0x7f << (10 - (mantissa))))

INLINE floats from_e4m3(const byte *address) {
    VECTOR(signed_shorts, short, LANES);
    return CONVERT(floats, AS(halves, TO_F16(CONVERT(signed_shorts, AT(chars, address)) << 8, 3)));
}

// Columns k and k + 1 of a block of FP8 as f16, [column][row]. By way of memory, they need no moves between the
// halves of a vector.
INLINE void fp8_to_f16(int width, int first, const byte *data, int k, int mantissa, short *out) {
    VECTOR(pairs, short, 2 * LANES);
    UNROLLED for (int v = 0; v < width; v += 2) {
        pairs two = AT(pairs, data + k * PANEL + ROW * 2);
        AT(pairs, out + k * PANEL + ROW) = TO_F16(two << 8, mantissa);
        AT(pairs, out + (k + 1) * PANEL + ROW) = TO_F16(two, mantissa);
    }
}

// The codes of columns k to k + 3 of a block, a byte each. formats/codec.py describes the planes.
INLINE words from_planes(int bits, const byte *block, int k, int row) {
    words codes = 0;
    UNROLLED for (int plane = 8; plane; plane /= 2) {
        int done = bits & -2 * plane;
        if (!(bits & plane)) continue;
        words word = AT(words, block + ((done + k / 4 % plane) * PANEL + row) * 4);
        codes |= (word >> (k / 4 & -plane) & ((1u << plane) - 1) * 0x01010101) << done;
    }
    return codes;
}

// Any small float, from the lowest bits of each lane.
INLINE floats from_code(words code, int bits, int mantissa) {
    int bias = (1 << (bits - mantissa - 2)) - 1;
    ints size = AS(ints, code) & ((1 << (bits - 1)) - 1), normal = (size << (23 - mantissa)) + ((127 - bias) << 23);
    floats subnormal = CONVERT(floats, size) * AS(float, (128 - bias - mantissa) << 23);
    ints magnitude = size < 1 << mantissa ? AS(ints, subnormal) : normal;
    return AS(floats, AS(words, magnitude) | (code << (32 - bits) & 0x80000000));
}
