// The CPU's one matrix multiplication: grouped, packed and register-tiled, with the gather in its packing.
//
// Rows offsets[g] to offsets[g + 1] belong to group g (an expert), and there are three forms:
//   A_BT   c (m, n) = a (m, k) b[g]'       b (groups, n, k)      a layer's forward pass
//   A_B    c (m, n) = a (m, k) b[g]        b (groups, k, n)      the gradient of its input
//   AT_B   c[g] (m, n) += a' b             a (k, m), b (k, n)    the gradient of its weight; k counts the rows
// A dense layer is one group. Typically there are thousands of rows, and the other two sizes are 100 to 10,000.
//
// Plan: c is cut into blocks over all groups, which threads take from one queue. For each stretch of k, a thread packs
// its block's part of b to stay in L2, then passes slabs of a over it, a strip of MR rows at a time from L1. One thread
// sums an element of c, in stretches that k alone decides, so the bits do not depend on threads or on other rows.
#pragma once
#include "machine.h"

enum {
    MR = 6,                    // rows of a register tile
    NV = VECTOR_REGISTERS / 8, // its vectors per row: the sums take three quarters of the registers
    NR = NV * VL,              // its columns
    GEMM_K = 256,              // the longest stretch of k
    GEMM_N = 256,              // the widest block: 256 kB of packed b
    GEMM_M = 1536,             // the tallest block, over which packing b pays off
    GEMM_SLAB = 8 * MR,        // rows of a that are packed together
    GEMM_COLUMNS = 64,         // blocks start at multiples of this many columns
    GEMM_PITCH = GEMM_K + 16,  // spaces packed rows and panels so that they fall into different cache sets
};
static_assert(MR * NV + NV + 1 <= VECTOR_REGISTERS, "the sums, a row of b and an element of a fit in registers");
static_assert(GEMM_COLUMNS % NR == 0 && GEMM_N % (2 * GEMM_COLUMNS) == 0, "blocks and their halves are whole tiles");

typedef enum { A_BT, A_B, AT_B } GemmForm;

// Called on each finished piece of c while it is still in cache.
typedef void Epilogue(const void *context, size_t row, size_t rows, size_t col, size_t cols);

typedef struct {
    GemmForm form;
    float *c;
    const float *a, *b;
    size_t m, n, k;
    const float *add;           // if set, c = add + product; it may be c. AT_B always adds to c.
    const int *a_rows, *b_rows; // if set, row r is a[a_rows[r]]; likewise for b under AT_B
    const int *offsets;         // if not set, all rows are one group
    size_t groups;
    bool paired; // a block takes the same columns of both halves of c; the epilogue is told those of the first
    Epilogue *epilogue;
    const void *context;
} Gemm;

static size_t gemm_flops; // all that gemm() has multiplied, for --profile and to test the FLOP formula against

static void (*between_blocks)(void); // if set, the main thread calls it after each block, to keep messages moving

// ---------------------------------------------------------------------------------------------------------------------
// Register tiles

// Element (i, p) is at[i * row + p * col].
typedef struct {
    const float *at;
    size_t row, col;
} Strided;

// The rows of b are read as whole vectors, so they must be padded. A short tile repeats a's last row.
INLINE void tile_of(size_t vectors, float *c, const float *add, size_t ldc, Strided a, const float *b, size_t ldb,
                    size_t m, size_t n, size_t k) {
    Vec sum[MR][NV];
    size_t row[MR];
#pragma GCC unroll 6
    for (size_t i = 0; i < MR; i++) {
        row[i] = min_size(i, m - 1) * a.row;
        for (size_t v = 0; v < vectors; v++) sum[i][v] = vsplat(0);
        for (size_t j = 0; j < vectors * VL; j += 16) __builtin_prefetch(c + min_size(i, m - 1) * ldc + j, 1);
    }
#pragma GCC unroll 4
    for (size_t p = 0; p < k; p++, a.at += a.col, b += ldb) {
#pragma GCC unroll 6
        for (size_t i = 0; i < MR; i++)
            for (size_t v = 0; v < vectors; v++) sum[i][v] = vfma(vsplat(a.at[row[i]]), vload(b + v * VL), sum[i][v]);
    }
#pragma GCC unroll 6
    for (size_t i = 0; i < MR; i++) {
#pragma GCC unroll 4
        for (size_t v = 0; v < vectors; v++) {
            size_t at = i * ldc + v * VL, left = n - v * VL;
            if (i < m && add) sum[i][v] += vget(add + at, left);
            if (i < m) vput(c + at, sum[i][v], left);
        }
    }
}

// Whole tiles do nearly all the work. Out of line, and with their shape known, their loop has the registers to itself.
__attribute__((noinline)) static void whole_tile(float *c, const float *add, size_t ldc, const float *a, size_t a_row,
                                                 size_t a_col, const float *b, size_t ldb, size_t k) {
    tile_of(NV, c, add, ldc, (Strided){a, a_row, a_col}, b, ldb, MR, NR, k);
}

__attribute__((noinline)) static void edge_tile(float *c, const float *add, size_t ldc, Strided a, const float *b,
                                                size_t ldb, size_t m, size_t n, size_t k) {
    size_t j = 0;
    for (; j + 2 * VL <= n; j += 2 * VL) tile_of(2, c + j, add ? add + j : NULL, ldc, a, b + j, ldb, m, 2 * VL, k);
    for (; j < n; j += VL) tile_of(1, c + j, add ? add + j : NULL, ldc, a, b + j, ldb, m, n - j, k);
}

// c (m, n) = add + a (m, k) b (k, n), for m <= MR. Each NR columns of b lie `panel` floats after the last.
INLINE void gemm_strip(float *c, const float *add, size_t ldc, Strided a, const float *b, size_t ldb, size_t panel,
                       size_t m, size_t n, size_t k) {
    for (size_t j = 0; j < n; j += NR, b += panel)
        if (m == MR && j + NR <= n) whole_tile(c + j, add ? add + j : NULL, ldc, a.at, a.row, a.col, b, ldb, k);
        else edge_tile(c + j, add ? add + j : NULL, ldc, a, b, ldb, m, min_size(NR, n - j), k);
}

// c (m, n) = or += a (m, k) b (k, n) on this thread, for operands already in cache. n is a multiple of VL.
static void gemm_in_cache(float *c, bool add, Strided a, const float *b, size_t m, size_t n, size_t k) {
    for (size_t i = 0; i < m; i += MR, c += MR * n) {
        Strided strip = {a.at + i * a.row, a.row, a.col};
        gemm_strip(c, add ? c : NULL, n, strip, b, n, NR, min_size(MR, m - i), n, k);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Packing

// A window on a matrix whose rows may be gathered.
typedef struct {
    const float *at;
    const int *gather;
    size_t stride, row, rows, col, cols;
} Window;

// Row i of the window. Gathered and strided rows defeat the hardware's prefetcher, so this asks for a later one.
INLINE const float *window_row(Window w, size_t i) {
    size_t row = w.row + i, later = w.row + min_size(i + 4, w.rows - 1);
    const float *ahead = w.at + (w.gather ? (size_t)w.gather[later] : later) * w.stride + w.col;
    for (size_t j = 0; j < w.cols; j += 16) __builtin_prefetch(ahead + j);
    return w.at + (w.gather ? (size_t)w.gather[row] : row) * w.stride + w.col;
}

static void pack_rows(float *out, Window w) {
    for (size_t i = 0; i < w.rows; i++, out += GEMM_PITCH) {
        const float *x = window_row(w, i);
        for (size_t j = 0; j < w.cols; j += VL) vstore(out + j, vget(x + j, w.cols - j));
    }
}

// Cuts the window into panels of `width` columns, each (rows, width), the last one padded with zeros.
INLINE void pack_panels(float *out, Window w, size_t width) {
    for (size_t p = 0; p < w.rows; p++) {
        const float *x = window_row(w, p);
        float *to = out + p * width;
        size_t j = 0;
        for (; j + width <= w.cols; j += width, to += width * GEMM_PITCH) memcpy(to, x + j, width * sizeof *x);
        if (j < w.cols)
            for (size_t i = 0; i < width; i++) to[i] = j + i < w.cols ? x[j + i] : 0;
    }
}

// The same panels of NR columns, from a window that holds them as rows.
static void pack_panels_transposed(float *out, Window w) {
    for (size_t j = 0; j < w.rows; j += NR, out += NR * GEMM_PITCH) {
        if (w.rows - j < NR) memset(out, 0, w.cols * NR * sizeof *out);
        transpose(out, NR, w.at + (w.row + j) * w.stride + w.col, w.stride, min_size(NR, w.rows - j), w.cols);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Blocks

typedef struct {
    size_t group, row, rows, col, cols; // of c
    size_t first, depth;                // the range of k
} Block;

static void pack_b(float *out, const Gemm *g, size_t group, size_t col, size_t cols, size_t p, size_t depth) {
    const float *b = g->b + (g->form == AT_B ? 0 : group * g->n * g->k);
    if (g->form == A_BT) pack_panels_transposed(out, (Window){b, NULL, g->k, col, cols, p, depth});
    else pack_panels(out, (Window){b, g->b_rows, g->n, p, depth, col, cols}, NR);
}

static void gemm_block(const Gemm *g, Block block) {
    static _Thread_local _Alignas(64) float packed_a[GEMM_SLAB * GEMM_PITCH], packed_b[GEMM_N * GEMM_PITCH];
    size_t halves = g->paired ? 2 : 1, half = g->n / 2, packed_half = GEMM_N / 2 * GEMM_PITCH;
    size_t stretch = ceil_div(block.depth, ceil_div(block.depth, GEMM_K)), end = block.first + block.depth;
    float *c = g->c + (g->form == AT_B ? block.group * g->m * g->n : 0);

    for (size_t p = block.first; p < end; p += stretch) {
        size_t depth = min_size(stretch, end - p);
        const float *add = g->form == AT_B || p > 0 ? c : g->add;
        for (size_t h = 0; h < halves; h++)
            pack_b(packed_b + h * packed_half, g, block.group, block.col + h * half, block.cols, p, depth);

        for (size_t row = block.row; row < block.row + block.rows; row += GEMM_SLAB) {
            size_t rows = min_size(GEMM_SLAB, block.row + block.rows - row);
            if (g->form == AT_B) pack_panels(packed_a, (Window){g->a, g->a_rows, g->m, p, depth, row, rows}, MR);
            else pack_rows(packed_a, (Window){g->a, g->a_rows, g->k, row, rows, p, depth});

            for (size_t i = 0; i < rows; i += MR) {
                Strided a = {packed_a + i * GEMM_PITCH, g->form == AT_B ? 1 : GEMM_PITCH, g->form == AT_B ? MR : 1};
                for (size_t h = 0; h < halves; h++) {
                    size_t at = (row + i) * g->n + block.col + h * half;
                    gemm_strip(c + at, add ? add + at : NULL, g->n, a, packed_b + h * packed_half, NR, NR * GEMM_PITCH,
                               min_size(MR, rows - i), block.cols, depth);
                }
            }
            if (g->epilogue && p + depth == end) g->epilogue(g->context, row, rows, block.col, block.cols);
        }
    }
}

// All of one group's work, as a block. An idle group has no rows, so its weights and gradient are never touched.
static Block whole_group(const Gemm *g, size_t group) {
    size_t first = g->offsets ? (size_t)g->offsets[group] : 0;
    size_t count = g->offsets ? (size_t)g->offsets[group + 1] - first : g->form == AT_B ? g->k : g->m;
    if (g->form == AT_B) return (Block){group, 0, count ? g->m : 0, 0, g->n, first, count};
    return (Block){group, first, count, 0, g->paired ? g->n / 2 : g->n, 0, g->k};
}

static size_t count_blocks(Block whole, size_t height, size_t width) {
    return ceil_div(whole.rows, height) * ceil_div(whole.cols, width);
}

// Block i of a group. Rows are shared out evenly, so that no block is a sliver that packs b for little.
static Block nth_block(Block whole, size_t i, size_t height, size_t width) {
    size_t across = ceil_div(whole.cols, width), down = ceil_div(whole.rows, height), strips = ceil_div(whole.rows, MR);
    size_t top = i / across * strips / down * MR, bottom = min_size((i / across + 1) * strips / down * MR, whole.rows);
    size_t col = i % across * width;
    return (Block){whole.group, whole.row + top, bottom - top, col, min_size(width, whole.cols - col),
                   whole.first, whole.depth};
}

static void gemm(Gemm g) {
    size_t groups = g.offsets ? g.groups : 1, halves = g.paired ? 2 : 1;
    size_t height = GEMM_M, width = GEMM_N / halves, blocks, next = 0, flops = 0;
    for (;;) { // Large blocks pack least; shrink them only until every thread has several.
        blocks = 0;
        for (size_t group = 0; group < groups; group++) blocks += count_blocks(whole_group(&g, group), height, width);
        if (blocks >= 8 * (thread_count() - 1) || height <= GEMM_SLAB) break;
        if (height < width && width > GEMM_COLUMNS) width /= 2;
        else height /= 2;
    }
#pragma omp parallel reduction(+ : flops) if (blocks > 1)
    for (size_t group = 0, before = 0, i;;) {
#pragma omp atomic capture
        i = next++;
        if (i >= blocks) break;
        for (size_t n; i >= before + (n = count_blocks(whole_group(&g, group), height, width)); group++) before += n;
        Block block = nth_block(whole_group(&g, group), i - before, height, width);
        gemm_block(&g, block);
        if (between_blocks && thread_index() == 0) between_blocks();
        flops += 2 * block.rows * halves * block.cols * block.depth;
    }
    gemm_flops += flops;
}
