// The GEMM's innermost loops, which sum one small tile of c in registers. moe/cpu/gemm.h has the loops around them.
//
// They count k in words. A word is a float, or under --precision bf16 a pair of bf16, which stands for two steps of k.
// As in BLAS, ldb and ldc are the distances between the rows of b and of c.
#pragma once
#include "moe/cpu/bf16.h"
#include "moe/cpu/simd.h"

enum {
    MR = 6,                    // the rows of a tile
    NV = VECTOR_REGISTERS / 8, // its vectors per row, so that its sums take three quarters of the registers
    NR = NV * VL,              // its columns
    CACHE_LINE = 64,
    CACHE_LINE_FLOATS = 16,
};
static_assert(MR * NV + NV + 1 <= VECTOR_REGISTERS, "the sums, a row of b and an element of a fit in registers");

// The sums stay in registers only if the loops over them are unrolled whole. gcc's pragma does not make clang do that.
#ifdef __clang__
#define OVER_REGISTERS _Pragma("clang loop unroll(full)")
#else
#define OVER_REGISTERS _Pragma("GCC unroll 6")
#endif

// A matrix whose element (i, p) is at[i * row_stride + p * col_stride].
typedef struct {
    const float *at;
    size_t row_stride, col_stride;
} Strided;

// Bytes that will be needed soon. The microkernel prefetches them a cache line at a time, which costs it nothing.
typedef struct {
    const char *at;
    size_t size;
} Prefetch;

// c (m, n) = add + a (m, k) @ b (k, n), where m <= MR and n <= NR. `add` has c's layout, and may be NULL.
typedef struct {
    float *c;
    const float *add;
    size_t ldc;
    Strided a;
    const float *b;
    size_t ldb;
    size_t m, n, k;
    bool bf16;
    Prefetch prefetch[2];
} Tile;

// Adds k outer products, of a column of a and a row of b, to the sums. Row i of a starts at a[row[i]].
INLINE void add_outer_products(bool bf16, Vec sum[MR][NV], size_t rows, size_t vectors, const float *a,
                               const size_t *row, size_t a_col_stride, const float *b, size_t ldb, size_t n, size_t k) {
#pragma GCC unroll 4
    for (size_t p = 0; p < k; p++, a += a_col_stride, b += ldb) {
        OVER_REGISTERS
        for (size_t i = 0; i < rows; i++) {
            OVER_REGISTERS
            for (size_t v = 0; v < vectors; v++)
                sum[i][v] = multiply_add(bf16, vsplat(a[row[i]]), vget(b + v * VL, n - v * VL), sum[i][v]);
        }
    }
}

// Computes n columns of a tile, from column j on, in `rows` x `vectors` registers. Callers pass constants for those
// and `bf16`, so that the loops unroll. If m is less than `rows`, the spare registers repeat a's last row.
INLINE void microkernel_of_shape(bool bf16, size_t rows, size_t vectors, const Tile *t, size_t m, size_t j, size_t n) {
    enum { STEPS_PER_PREFETCH = 8 };
    const size_t ldb = t->ldb, ldc = t->ldc, a_col_stride = t->a.col_stride;
    const float *a = t->a.at, *b = t->b + j, *add = t->add;
    float *c = t->c;
    Vec sum[MR][NV];
    size_t row[MR];
    OVER_REGISTERS
    for (size_t i = 0; i < rows; i++) {
        row[i] = min_size(i, m - 1) * t->a.row_stride;
        OVER_REGISTERS
        for (size_t v = 0; v < vectors; v++) {
            sum[i][v] = vsplat(0);
            if (v * sizeof(Vec) % CACHE_LINE == 0) __builtin_prefetch(c + min_size(i, m - 1) * ldc + j + v * VL, 1);
        }
    }
    size_t k = t->k;
    const size_t most = n == NR ? max_size(t->prefetch[0].size, t->prefetch[1].size) : 0;
    for (size_t at = 0; at < most && k >= STEPS_PER_PREFETCH; at += CACHE_LINE, k -= STEPS_PER_PREFETCH) {
        if (at < t->prefetch[0].size) __builtin_prefetch(t->prefetch[0].at + at);
        if (at < t->prefetch[1].size) __builtin_prefetch(t->prefetch[1].at + at, 0, 2);
        add_outer_products(bf16, sum, rows, vectors, a, row, a_col_stride, b, ldb, n, STEPS_PER_PREFETCH);
        a += STEPS_PER_PREFETCH * a_col_stride;
        b += STEPS_PER_PREFETCH * ldb;
    }
    add_outer_products(bf16, sum, rows, vectors, a, row, a_col_stride, b, ldb, n, k);
    OVER_REGISTERS
    for (size_t i = 0; i < rows; i++) {
        OVER_REGISTERS
        for (size_t v = 0; v < vectors; v++) {
            size_t at = i * ldc + j + v * VL;
            size_t left = n - v * VL;
            if (i < m && add) sum[i][v] += vget(add + at, left);
            if (i < m) vput(c + at, sum[i][v], left);
        }
    }
}

// A tile at the edge of c is taken one or two vectors at a time. Four rows of two vectors are the fewest sums that keep
// the multipliers busy.
INLINE void edge_microkernel(bool bf16, const Tile *t) {
    for (size_t j = 0, width; j < t->n; j += width) {
        width = t->n - j >= 2 * VL ? 2 * VL : min_size(VL, t->n - j);
        if (width < VL) microkernel_of_shape(bf16, MR, 1, t, t->m, j, width);
        else if (width == VL) microkernel_of_shape(bf16, MR, 1, t, t->m, j, VL);
        else if (t->m <= 4) microkernel_of_shape(bf16, 4, 2, t, t->m, j, 2 * VL);
        else microkernel_of_shape(bf16, MR, 2, t, t->m, j, 2 * VL);
    }
}

// Full tiles do nearly all the work. Out of line, and with their shape known, their loop has the registers to itself.
NOT_INLINED static void full_tile_in_fp32(const Tile *t) { microkernel_of_shape(false, MR, NV, t, MR, 0, NR); }
NOT_INLINED static void full_tile_in_bf16(const Tile *t) { microkernel_of_shape(true, MR, NV, t, MR, 0, NR); }
NOT_INLINED static void edge_tile_in_fp32(const Tile *t) { edge_microkernel(false, t); }
NOT_INLINED static void edge_tile_in_bf16(const Tile *t) { edge_microkernel(true, t); }

INLINE void microkernel(const Tile *t) {
    const bool is_full = t->m == MR && t->n == NR;
    if (is_full && t->bf16) full_tile_in_bf16(t);
    else if (is_full) full_tile_in_fp32(t);
    else if (t->bf16) edge_tile_in_bf16(t);
    else edge_tile_in_fp32(t);
}
