// bf16 matrices in three quarters of their bytes, with no loss. Decoding reads every weight once for each
// token, so it gains as much in speed.
//
// A weight's high byte is its sign and most of its exponent, and nearly all of a matrix's weights share a few
// of those. Each is replaced by 4 bits that index a table of the 15 commonest. A weight with any other is a
// stray: it is zero in its panel, and listed apart.
#pragma once
#include "matrix.h"

#if defined(__AVX512BF16__) || LANES == 8
#define STRAY 16 // in place of an index
#define SLIM_WORDS (8 * LANES) // weights that become a vector of indexes, then two of low bytes
#define SLIM_BYTES (12 * LANES)
#define SLIM_COLUMNS (SLIM_WORDS / PANEL)

// For a weight of such a group: its word before shrinking, and the place of its low byte after. The places are
// such that the CPU's unpacking, which works on 16 bytes at a time, gives each row its lane.
#if LANES == 16 // from BF16_PAIRS
INLINE int slim_word(int column, int row) { return column / 2 * 64 + row * 2 + column % 2; }
INLINE int slim_place(int column, int row) { return column / 2 * 64 + row % 16 / 4 * 16 + row / 16 * 8 + row % 4 * 2 + column % 2; }
#else // from BF16, for AVX2
INLINE int slim_word(int column, int row) { return column * PANEL + row; }
INLINE int slim_place(int column, int row) { return row / 16 * 32 + row % 8 / 4 * 16 + column * 8 + row % 4 * 2 + row % 16 / 8; }
#endif

INLINE long words_in_panel(const Matrix *w) { return groups_of(w->columns, BLOCK) * BLOCK * PANEL; }

// Fill the table for a matrix of bf16, and return how many strays it leaves.
EXPORT long slim_table(const Matrix *w, byte *table) {
    long counts[4][256] = {}, strays = 0, total = groups_of(w->rows, PANEL) * words_in_panel(w);
    const unsigned short *words = (const unsigned short *)w->data;
    for (long at = 0; at < total; at += 4) UNROLLED for (int i = 0; i < 4; i++) counts[i][words[at + i] >> 8]++;
    ROLLED for (int high = 0; high < 256; high++) counts[0][high] += counts[1][high] + counts[2][high] + counts[3][high];
    ROLLED for (int index = 0; index < 16; index++) {
        int best = 0; // the first entry is always zero
        ROLLED for (int high = 1; index && high < 256; high++) best = counts[0][high] > counts[0][best] ? high : best;
        table[index] = best, counts[0][best] = 0;
    }
    ROLLED for (int high = 0; high < 256; high++) strays += counts[0][high];
    return strays;
}

// Rewrite the matrix where it lies, by its table, and fill in its strays.
EXPORT void slim(Matrix *w) {
    byte index_of[256], *out = (byte *)w->data;
    __builtin_memset(index_of, STRAY, 256);
    ROLLED for (int index = 15; index >= 0; index--) index_of[w->table[index]] = index;
    const unsigned short *words = (const unsigned short *)w->data;
    int count = w->first_strays[0] = 0;
    for (long panel = 0; panel < groups_of(w->rows, PANEL); w->first_strays[++panel] = count)
        for (long first = 0; first * PANEL < words_in_panel(w); first += SLIM_COLUMNS, words += SLIM_WORDS, out += SLIM_BYTES) {
            byte indexes[SLIM_WORDS], lows[SLIM_WORDS];
            int strays = 0;
            UNROLLED for (int column = 0; column < SLIM_COLUMNS; column++)
                UNROLLED for (int row = 0; row < PANEL; row++) {
                    int value = words[slim_word(column, row)], place = slim_place(column, row);
                    strays |= indexes[place] = index_of[value >> 8], lows[place] = value;
                }
            ROLLED for (int at = 0; strays & STRAY && at < SLIM_WORDS; at++) {
                int column = at / PANEL, row = at % PANEL, place = slim_place(column, row);
                if (indexes[place] != STRAY) continue;
                w->strays[count++] = (Stray){first + column, row, words[slim_word(column, row)]};
                indexes[place] = lows[place] = 0;
            }
            for (int at = 0; at < SLIM_WORDS / 2; at++) out[at] = indexes[at] | indexes[SLIM_WORDS / 2 + at] << 4;
            __builtin_memcpy(out + SLIM_WORDS / 2, lows, SLIM_WORDS);
        }
    w->kind = BF16_SLIM, w->block_bytes = BLOCK * PANEL / SLIM_WORDS * SLIM_BYTES;
}

EXPORT void slim_row(const Matrix *w, int row, unsigned short *out) {
    long panel = row / PANEL;
    const byte *data = w->data + panel * words_in_panel(w) / SLIM_WORDS * SLIM_BYTES;
    ROLLED for (int column = 0; column < w->columns; column++) {
        const byte *group = data + column / SLIM_COLUMNS * SLIM_BYTES;
        int place = slim_place(column % SLIM_COLUMNS, row % PANEL), half = SLIM_WORDS / 2;
        out[column] = w->table[group[place % half] >> place / half * 4 & 15] << 8 | group[half + place];
    }
    for (const Stray *stray = w->strays + w->first_strays[panel]; stray < w->strays + w->first_strays[panel + 1]; stray++)
        if (stray->row == row % PANEL) out[stray->column] = stray->value;
}
#endif

// Where the strays of the panel at `data` begin and end.
INLINE const int *stray_bounds(const Matrix *w, const byte *data) { return w->first_strays + (data - w->data) / panel_bytes(w); }

INLINE void add_strays(int height, const Matrix *w, const byte *data, const void *x, float *sums) {
    const int *bounds = stray_bounds(w, data);
    for (const Stray *stray = w->strays + bounds[0]; stray < w->strays + bounds[1]; stray++)
        ROLLED for (int m = 0; m < height; m++) {
            long at = (stray->column / BLOCK * height + m) * BLOCK + stray->column % BLOCK;
            float input = takes_pairs(BF16_SLIM) ? AS(float, (unsigned)((const unsigned short *)x)[at] << 16) : ((const float *)x)[at];
            sums[m * PANEL + stray->row] += AS(float, (unsigned)stray->value << 16) * input;
        }
}

#if LANES == 8
// One column of the group at `data`, for the 16 rows from `row`, as BF16_INTERLEAVED has it.
INLINE words slim_weights(quads table, const byte *data, int row, int column) {
    __m256i high = (__m256i)look_up(table, AS(quads, AT(words, data) >> row / 4 & 0x0f0f0f0f));
    __m256i low = (__m256i)AT(words, data + 32 + row * 2);
    return (words)(column ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high));
}

INLINE quads table_of(const Matrix *w) { return (quads)_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)w->table)); }

// Columns from:to, of which the first is even.
INLINE void slim_columns(int height, int width, int first, const Matrix *matrix, const byte *data, unsigned from,
                         unsigned to, const float *x, float *sums) {
    floats sum[TALL][WIDEST];
    EACH_ROW EACH_VECTOR sum[m][v] = SUM;
    const quads table = table_of(matrix);
    const float *input = x + from / BLOCK * height * BLOCK + from % BLOCK;
    data += from / 2 * SLIM_BYTES;
    ROLLED for (long left = to - from; left > 0; left -= BLOCK, input += (height - 1) * BLOCK)
        ROLLED for (const float *stop = input + MIN(left, BLOCK); input < stop; input += 2, data += SLIM_BYTES) {
            fetch(height, data + first * 3, width * 24);
            UNROLLED for (int column = 0; column < 2; column++) EACH_VECTOR {
                floats w = from_interleaved(slim_weights(table, data, first + v / 2 * 16, column), v);
                EACH_ROW sum[m][v] = FMA(w, (floats)input[m * BLOCK + column], sum[m][v]);
            }
        }
    EACH_ROW EACH_VECTOR SUM = sum[m][v];
}

// The tallest tile has no registers to spare for unpacking, so it reads a copy of the panel at 16 bits.
// Returns the matrix that the copy is, whose tiles fetch the next panel.
static Matrix unslim(const Matrix *w, const byte *data, byte *copy) {
    const quads table = table_of(w);
    for (byte *out = copy; out < copy + words_in_panel(w) * 2; out += SLIM_WORDS * 2, data += SLIM_BYTES)
        UNROLLED for (int part = 0; part < 4; part++) AT(words, out + part * 32) = slim_weights(table, data, part % 2 * 16, part / 2);
    Matrix wide = {.data = copy, .columns = w->columns, .kind = BF16_INTERLEAVED, .block_bytes = BLOCK * PANEL * 2};
    wide.ahead[0] = wide.ahead[1] = data - copy;
    return wide;
}
#endif
