// Attention's products are so small that they stay in cache, and one thread does each. They are a Tile of up to MC
// rows, and of any width. In fp32 they need no packing.
#pragma once
#include "moe/base/base.h"
#include "moe/cpu/microkernel.h"
#include "moe/cpu/pack.h"

static void tiles_in_place(Tile whole) {
    Tile t = whole;
    for (size_t j = 0; j < whole.n; j += NR)
        for (size_t i = 0; i < whole.m; i += t.m) {
            t.c = whole.c + i * t.ldc + j;
            t.add = whole.add ? whole.add + i * t.ldc + j : NULL;
            t.a.at = whole.a.at + i * t.a.row_stride;
            t.b = whole.b + j;
            t.m = whole.m - i == 8 ? 4 : min_size(MR, whole.m - i); // 4 + 4 rows waste no registers, as 6 + 2 would
            t.n = min_size(NR, whole.n - j);
            microkernel(&t);
        }
}

// Variant: in bf16, both operands are packed, but keep their layout. One of a's strides must be 1.
static void tiles_in_bf16(Tile whole) {
    enum { PITCH = MC + 16 }; // of a transposed a, which has KC / 2 rows of words at most
    static_assert(KC / 2 * PITCH <= MC * PACKED_STRIDE, "a transposed a fits in packed_a");
    const bool transposed = whole.a.col_stride != 1;
    for (size_t p = 0; p < whole.k; p += KC) {
        const size_t k = min_size(KC, whole.k - p);
        const Submatrix a_by_rows = {.at = whole.a.at,
                                     .stride = whole.a.row_stride,
                                     .rows = whole.m,
                                     .col = p,
                                     .cols = k,
                                     .pairing = PAIR_COLUMNS};
        const Submatrix a_by_columns = {
            .at = whole.a.at, .stride = whole.a.col_stride, .row = p, .rows = k, .cols = whole.m, .pairing = PAIR_ROWS};
        if (transposed) pack_rows(packed_a, PITCH, a_by_columns);
        else pack_rows(packed_a, PACKED_STRIDE, a_by_rows);
        Tile t = whole;
        t.a = (Strided){packed_a, transposed ? 1 : PACKED_STRIDE, transposed ? PITCH : 1};
        t.b = packed_b;
        t.ldb = NR;
        t.k = ceil_div(k, 2);
        for (size_t j = 0; j < whole.n; j += NR) {
            t.n = min_size(NR, whole.n - j);
            t.c = whole.c + j;
            t.add = p ? t.c : whole.add ? whole.add + j : NULL;
            const Submatrix b = {
                .at = whole.b, .stride = whole.ldb, .row = p, .rows = k, .col = j, .cols = t.n, .pairing = PAIR_ROWS};
            pack_rows(packed_b, NR, b);
            tiles_in_place(t);
        }
    }
}

static void gemm_in_cache(Tile whole) {
    if (whole.bf16) tiles_in_bf16(whole);
    else tiles_in_place(whole);
}
