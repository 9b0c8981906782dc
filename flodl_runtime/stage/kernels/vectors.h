// Vectors of the machine's own width, and the few operations that C cannot spell portably.
#pragma once

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define TALL 12   // the most rows of input in one tile: its sums must fit the registers
#define STREAMS 1 // panels read at once. Zen 4 reads one fastest, and Zen 3 reads four a quarter faster than one
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define TALL 6
#define STREAMS 4
#else
#include <arm_neon.h>
#define LANES 4
#define TALL 6
#define STREAMS 1
#endif

#define INLINE static inline __attribute__((always_inline))
#define EXPORT __attribute__((visibility("default")))
#define UNROLLED _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")
#define VECTOR(name, type, count) typedef type name __attribute__((ext_vector_type(count), aligned(1), may_alias))
#define AT(type, address) (*(type *)(address))
#define AS(type, value) __builtin_bit_cast(type, value)
#define CONVERT(type, value) __builtin_convertvector(value, type)
#define FMA __builtin_elementwise_fma
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef unsigned char byte;
VECTOR(floats, float, LANES);
VECTOR(ints, int, LANES);
VECTOR(words, unsigned, LANES);
VECTOR(halves, _Float16, LANES);
VECTOR(shorts, unsigned short, LANES);
VECTOR(bytes, byte, LANES);
VECTOR(chars, signed char, LANES);
VECTOR(quads, signed char, 4 * LANES); // four bytes in each lane

INLINE long groups_of(long count, long size) { return (count + size - 1) / size; }

INLINE float sum_of(floats x) {
    UNROLLED for (int step = LANES / 2; step; step /= 2)
        UNROLLED for (int lane = 0; lane < step; lane++) x[lane] += x[lane + step];
    return x[0];
}

// To the nearest bf16, with ties to even.
INLINE shorts to_bf16(floats x) {
    words bits = AS(words, x);
    return CONVERT(shorts, (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits) >> 16);
}

// e to the x, within two units of the last place. Zero below -87.
INLINE floats exp_of(floats x) {
    floats bounded = x > 88.0f ? (floats)88.0f : x;
    floats shifted = FMA(bounded, (floats)1.44269504f, (floats)0x1.8p23f), power = shifted - 0x1.8p23f;
    floats rest = FMA(power, (floats)2.12194440e-4f, FMA(power, (floats)-0.693359375f, bounded));
    const float terms[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    floats series = 1 / 5040.0f;
    UNROLLED for (int term = 0; term < 7; term++) series = FMA(series, rest, (floats)terms[term]);
    return x < -87.0f ? (floats)0 : series * AS(floats, (AS(words, shifted) + 127) << 23);
}

// dot4 adds four products of bytes to each lane. x86 wants one side unsigned, so weights are raised by an
// offset, and the sum starts at minus the offset times the sum of the inputs.
// A sum is `narrow` if it takes at most 32 products with weights of 5 bits, or 16 with weights of 6. AVX2 keeps
// such a sum in the two 16-bit halves of its lane, until `whole` adds them.
// look_up reads a table of 16 bytes, which is repeated to fill a vector.
#if defined(__AVX512F__)
#define INT8_OFFSET 128
#define FP4_OFFSET 12
INLINE ints dot4(ints sum, quads w, quads x, int narrow) {
    return (ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x);
}
INLINE quads look_up(quads table, quads index) { return (quads)_mm512_shuffle_epi8((__m512i)table, (__m512i)index); }
#elif defined(__AVX2__)
#define INT8_OFFSET 0 // pairs of products would overflow 16 bits, so the sign moves to the input instead
#define FP4_OFFSET 12
INLINE ints dot4(ints sum, quads w, quads x, int narrow) {
    __m256i a = (__m256i)w, b = (__m256i)x;
    if (narrow) return (ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16(a, b));
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a));
    return sum + (ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}
INLINE quads look_up(quads table, quads index) { return (quads)_mm256_shuffle_epi8((__m256i)table, (__m256i)index); }
#else
#define INT8_OFFSET 0
#define FP4_OFFSET 0
INLINE ints dot4(ints sum, quads w, quads x, int narrow) {
    int8x16_t a = (int8x16_t)w, b = (int8x16_t)x;
#if defined(__ARM_FEATURE_DOTPROD)
    return (ints)vdotq_s32((int32x4_t)sum, a, b);
#else
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return (ints)vpadalq_s16((int32x4_t)sum, pairs);
#endif
}
INLINE quads look_up(quads table, quads index) { return (quads)vqtbl1q_s8((int8x16_t)table, (uint8x16_t)index); }
#endif

// first_sum makes what a sum starts at from a term for each of LANES columns.
#if LANES == 8
INLINE int first_sum(ints terms) {
    int low = terms[0] + terms[1] + terms[4] + terms[5], high = terms[2] + terms[3] + terms[6] + terms[7];
    return (low & 0xffff) | (unsigned)high << 16;
}
INLINE ints whole(ints sum, int narrow) { return narrow ? (ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)) : sum; }
#else
INLINE int first_sum(ints terms) { return __builtin_reduce_add(terms); }
INLINE ints whole(ints sum, int narrow) { return sum; }
#endif
