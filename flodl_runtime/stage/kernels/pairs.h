// The tiles of CPUs that multiply bf16.
#pragma once
#include "slim.h"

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

INLINE void slim_tile(int height, const Matrix *matrix, const byte *start, const int *input, float *sums) {
    const int width = 2, first = 0;
    const byte *data = start;
    const int *bounds = stray_bounds(matrix, start);
    __builtin_prefetch(matrix->strays + bounds[0]), __builtin_prefetch(matrix->strays + bounds[1]);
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
    add_strays(height, matrix, start, input, sums);
}
