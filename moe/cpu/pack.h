// To pack is to copy a part of a GEMM's operand into the order in which the microkernel reads it.
#pragma once
#include "moe/cpu/microkernel.h"

enum {
    MC = 16 * MR,            // the most rows in a packed block of a
    KC = 256,                // the most words of k that are packed at a time
    NC = 512,                // the most columns in a packed panel of b, over which packing a pays off
    PACKED_STRIDE = KC + 16, // padded, so that packed rows and micro-panels fall into different cache sets
};

static _Thread_local _Alignas(CACHE_LINE) float packed_a[MC * PACKED_STRIDE], packed_b[NC * PACKED_STRIDE];

// Under --precision bf16, packing rounds the operands, and pairs step p of k with step p + ceil(k / 2). If k is odd,
// the last pair is filled up with 0.
typedef enum { UNPAIRED, PAIR_COLUMNS, PAIR_ROWS } Pairing;

// The part of an operand that is to be packed.
typedef struct {
    const float *at;         // the whole operand
    const uint16_t *in_bf16; // or this, for weights that are kept in bf16
    const int *gather;       // if set, its row r is read from row gather[r]
    size_t stride;
    size_t row, rows, col, cols;
    Pairing pairing; // whichever of the two is k
} Submatrix;

INLINE size_t rows_of_words(const Submatrix *s) { return s->pairing == PAIR_ROWS ? ceil_div(s->rows, 2) : s->rows; }
INLINE size_t cols_of_words(const Submatrix *s) { return s->pairing == PAIR_COLUMNS ? ceil_div(s->cols, 2) : s->cols; }

// Returns the place of row i's first element in the whole operand.
INLINE size_t start_of_row(const Submatrix *s, size_t i) {
    return (s->gather ? (size_t)s->gather[s->row + i] : s->row + i) * s->stride + s->col;
}

// Past the last row, there is nothing to prefetch.
INLINE Prefetch bytes_of_row(const Submatrix *s, size_t i) {
    if (i >= s->rows) return (Prefetch){0};
    if (s->in_bf16) return (Prefetch){(const char *)(s->in_bf16 + start_of_row(s, i)), s->cols * sizeof *s->in_bf16};
    return (Prefetch){(const char *)(s->at + start_of_row(s, i)), s->cols * sizeof *s->at};
}

// Returns the start of row i, and prefetches a later one, because gathered and strided rows defeat the hardware's
// prefetcher.
INLINE size_t fetch_row(const Submatrix *s, size_t i) {
    const Prefetch later = bytes_of_row(s, i + 8);
    for (size_t at = 0; at < later.size; at += CACHE_LINE) __builtin_prefetch(later.at + at);
    return start_of_row(s, i);
}

// Loads elements from j on, of the `count` that begin at `start`.
INLINE Vec get_elements(const Submatrix *s, size_t start, size_t j, size_t count) {
    if (j >= count) return vsplat(0);
    return s->in_bf16 ? vget_bf16(s->in_bf16 + start + j, count - j) : vget(s->at + start + j, count - j);
}

// Writes row i of words, in whole vectors.
INLINE void copy_words(float *out, const Submatrix *s, size_t i) {
    const size_t count = cols_of_words(s);
    const size_t first = fetch_row(s, i);
    if (s->pairing == UNPAIRED) {
        for (size_t j = 0; j < count; j += VL) vstore(out + j, get_elements(s, first, j, count));
        return;
    }
    // The second halves of the pairs come from further along this row, or from a later row. Any that are missing are 0.
    size_t second = 0, second_count = 0;
    if (s->pairing == PAIR_COLUMNS) {
        second = first + count;
        second_count = s->cols - count;
    } else if (i + rows_of_words(s) < s->rows) {
        second = fetch_row(s, i + rows_of_words(s));
        second_count = count;
    }
    for (size_t j = 0; j < count; j += VL)
        vstore(out + j, vpair(get_elements(s, first, j, count), get_elements(s, second, j, second_count)));
}

INLINE bool is_in_words(const Submatrix *s) { return !s->in_bf16 && s->pairing == UNPAIRED; }

// Keeps the rows as they are, `stride` apart.
INLINE void pack_rows(float *out, size_t stride, Submatrix s) {
    for (size_t i = 0; i < rows_of_words(&s); i++) copy_words(out + i * stride, &s, i);
}

// Cuts the columns into micro-panels, each a contiguous (rows, width).
INLINE void pack_micro_panels(float *out, Submatrix s, size_t width) {
    _Alignas(CACHE_LINE) float words[NC];
    for (size_t p = 0; p < rows_of_words(&s); p++) {
        if (!is_in_words(&s)) copy_words(words, &s, p);
        const float *x = is_in_words(&s) ? s.at + fetch_row(&s, p) : words;
        float *to = out + p * width;
        size_t j = 0;
        for (; j + width <= s.cols; j += width, to += width * PACKED_STRIDE) memcpy(to, x + j, width * sizeof *x);
        for (size_t i = 0; j + i < s.cols; i += VL) vput(to + i, vget(x + j + i, s.cols - j - i), s.cols - j - i);
    }
}

// Makes the micro-panels, NR wide, of s.T. A few rows at a time are copied, and then transposed while they are in L1.
static inline void pack_micro_panels_transposed(float *out, Submatrix s) {
    enum { STRIP = NR < 16 ? NR : 16 };
    _Alignas(CACHE_LINE) float words[STRIP * PACKED_STRIDE];
    for (size_t j = 0; j < s.rows; j += STRIP) {
        const size_t rows = min_size(STRIP, s.rows - j);
        for (size_t i = 0; i < rows; i++) copy_words(words + i * PACKED_STRIDE, &s, j + i);
        transpose(out + j / NR * NR * PACKED_STRIDE + j % NR, NR, words, PACKED_STRIDE, rows, cols_of_words(&s));
    }
}
