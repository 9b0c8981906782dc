// bf16 matrices in three quarters of their bytes, with no loss. Decoding reads every weight once for each
// token, so it gains as much in speed.
//
// A weight's high byte is its sign and most of its exponent, and nearly all of a matrix's weights share a few
// of those. Each is replaced by 4 bits that index a table of the 15 commonest. A weight with any other is a
// stray: it is zero in its panel, and listed apart.
#pragma once
#include "matrix.h"

#define SLIM_WORDS 128 // weights that become 64 bytes of indexes, then twice 64 low bytes
#define SLIM_BYTES 192

// Where a weight's low byte goes, so that unpacking by quarters of a vector restores the order.
INLINE int slim_place(int word) { return word / 64 * 64 + word % 32 / 8 * 16 + word % 64 / 32 * 8 + word % 8; }

INLINE long words_in_panel(const Matrix *w) { return groups_of(w->columns, BLOCK) * BLOCK * PANEL; }

// Fill the table for a matrix of BF16_PAIRS, and return how many strays it leaves.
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
    byte index_of[256] = {}, *out = (byte *)w->data;
    ROLLED for (int index = 1; index < 16; index++) index_of[w->table[index]] = index;
    const unsigned short *words = (const unsigned short *)w->data;
    int count = w->first_strays[0] = 0;
    for (long panel = 0; panel < groups_of(w->rows, PANEL); w->first_strays[++panel] = count)
        for (long at = 0; at < words_in_panel(w); at += SLIM_WORDS, words += SLIM_WORDS, out += SLIM_BYTES) {
            byte indexes[SLIM_WORDS], lows[SLIM_WORDS];
            ROLLED for (int first = 0; first < SLIM_WORDS; first += 8)
                UNROLLED for (int i = 0; i < 8; i++) {
                    int word = first + i, place = slim_place(first) + i, value = words[word];
                    indexes[place] = index_of[value >> 8], lows[place] = value;
                    if (__builtin_expect(!indexes[place] && value >> 8, 0))
                        w->strays[count++] = (Stray){(at + word) / 64 * 2 + word % 2, word % 64 / 2, value}, lows[place] = 0;
                }
            for (int place = 0; place < 64; place++) out[place] = indexes[place] | indexes[64 + place] << 4;
            __builtin_memcpy(out + 64, lows, SLIM_WORDS);
        }
    w->kind = BF16_SLIM, w->block_bytes = BLOCK * PANEL / SLIM_WORDS * SLIM_BYTES;
}

EXPORT void slim_row(const Matrix *w, int row, unsigned short *out) {
    long panel = row / PANEL;
    const byte *data = w->data + panel * words_in_panel(w) / SLIM_WORDS * SLIM_BYTES;
    ROLLED for (int column = 0; column < w->columns; column++) {
        const byte *group = data + column / 4 * SLIM_BYTES;
        int place = slim_place(column % 4 / 2 * 64 + row % PANEL * 2 + column % 2);
        out[column] = w->table[group[place % 64] >> place / 64 * 4 & 15] << 8 | group[64 + place];
    }
    for (const Stray *stray = w->strays + w->first_strays[panel]; stray < w->strays + w->first_strays[panel + 1]; stray++)
        if (stray->row == row % PANEL) out[stray->column] = stray->value;
}
