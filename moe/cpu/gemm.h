// The CPU's one matrix multiplication (GEMM). It is grouped, so one call multiplies the rows of each expert by that
// expert's weights, and it can gather those rows from anywhere as it packs them.
//
// Rows offsets[g] to offsets[g + 1] belong to group g. A dense layer is one group. There are three forms:
//   A_BT   c = a @ b[g].T    a (m, k)   b (groups, n, k)   c (m, n)           a layer's forward pass
//   A_B    c = a @ b[g]      a (m, k)   b (groups, k, n)   c (m, n)           the gradient of its input
//   AT_B   c[g] += a.T @ b   a (k, m)   b (k, n)           c (groups, m, n)   the gradient of its weight
// So the groups divide m in the first two forms, and k in the third. Typically there are thousands of rows, and the
// other two sizes are 100 to 10,000.
//
// The loops and their names are those of GotoBLAS and BLIS (Goto and van de Geijn 2008, "Anatomy of High-Performance
// Matrix Multiplication"). To pack is to copy a part of an operand into the order in which it will be read.
//   for each task, up to TASK_ROWS x NC of one group's c     the threads share these out
//     for each KC of k                                       pack a KC x NC panel of b
//       for each MC rows                                     pack an MC x KC block of a, which stays in L2
//         for each NR columns                                this micro-panel of b stays in L1
//           for each MR rows                                 the microkernel sums an MR x NR tile in registers
// One thread sums each element of c, in steps that k alone decides, so the bits depend neither on the number of
// threads nor on other rows.
#pragma once
#include "moe/base/base.h"
#include "moe/base/threads.h"
#include "moe/cpu/simd.h"
#include "moe/ranks/mpi_transport.h"

enum {
    MR = 6,                    // the rows of a tile
    NV = VECTOR_REGISTERS / 8, // its vectors per row, so that its sums take three quarters of the registers
    NR = NV * VL,              // its columns
    MC = 16 * MR,              // the most rows in a packed block of a
    KC = 256,                  // the most of k that is packed at a time
    NC = 512,                  // the most columns in a packed panel of b, over which packing a pays off
    TASK_ROWS = 1536,          // the most rows in a task, over which packing b pays off
    GEMM_COLUMNS = 64,         // an epilogue's first column is a multiple of this
    PACKED_STRIDE = KC + 16,   // padded, so that packed rows and micro-panels fall into different cache sets
    CACHE_LINE_FLOATS = 16,
};
static_assert(MR * NV + NV + 1 <= VECTOR_REGISTERS, "the sums, a row of b and an element of a fit in registers");
static_assert(GEMM_COLUMNS % NR == 0 && NC % (2 * GEMM_COLUMNS) == 0, "panels and their halves are whole tiles");

typedef enum { A_BT, A_B, AT_B } GemmForm;

// An epilogue is elementwise work that is fused into a GEMM. It is called on each finished part of c, while that part
// is still in cache.
typedef void Epilogue(const void *context, size_t row, size_t rows, size_t col, size_t cols);

typedef struct {
    GemmForm form;
    float *c;
    const float *a, *b;
    size_t m, n, k;
    const float *add;           // if set, c = add + the product, and it may be c itself; AT_B always adds to c
    const int *a_rows, *b_rows; // if set, row r of a is read from a[a_rows[r]], and likewise for b under AT_B
    const int *offsets;         // (groups + 1); if not set, all rows are one group
    size_t groups;
    bool paired;         // columns j and n / 2 + j finish together, for SwiGLU; the epilogue is told only of j
    Epilogue *epilogue;  // optional
    const void *context; // for the epilogue

    const uint16_t *b_in_bf16;        // if set, it replaces b under A_BT or A_B, and is widened as it is packed
    size_t a_pitch, b_pitch, c_pitch; // if set, the distance between rows, for a matrix that is part of a wider one
} Gemm;

static size_t gemm_flops; // of all calls so far, for --profile and to test the FLOP formula against

// ---------------------------------------------------------------------------------------------------------------------
// The microkernel. As in BLAS, ldb and ldc are the distances between the rows of b and of c.

// A matrix whose element (i, p) is at[i * row_stride + p * col_stride].
typedef struct {
    const float *at;
    size_t row_stride, col_stride;
} Strided;

// Floats that will be needed soon. The microkernel prefetches them a cache line at a time, which costs it nothing.
typedef struct {
    const float *at;
    size_t count;
} Prefetch;

// Adds k outer products, of a column of a and a row of b, to the sums. Row i of a starts at a[row[i]].
INLINE void add_outer_products(Vec sum[MR][NV], size_t rows, size_t vectors, const float *a, const size_t *row,
                               size_t a_col_stride, const float *b, size_t ldb, size_t n, size_t k) {
#pragma GCC unroll 4
    for (size_t p = 0; p < k; p++, a += a_col_stride, b += ldb) {
#pragma GCC unroll 6
        for (size_t i = 0; i < rows; i++)
            for (size_t v = 0; v < vectors; v++)
                sum[i][v] = vfma(vsplat(a[row[i]]), vget(b + v * VL, n - v * VL), sum[i][v]);
    }
}

// Computes c (m, n) = add + a (m, k) @ b (k, n) in `rows` x `vectors` registers. Callers pass constants for those two,
// so that the loops unroll. If m is less than `rows`, the spare registers repeat a's last row and are not stored.
INLINE void microkernel_of_shape(size_t rows, size_t vectors, float *c, const float *add, size_t ldc, Strided a,
                                 const float *b, size_t ldb, size_t m, size_t n, size_t k, Prefetch prefetch) {
    const size_t line = CACHE_LINE_FLOATS;
    Vec sum[MR][NV];
    size_t row[MR];
#pragma GCC unroll 6
    for (size_t i = 0; i < rows; i++) {
        row[i] = min_size(i, m - 1) * a.row_stride;
        for (size_t v = 0; v < vectors; v++) sum[i][v] = vsplat(0);
        for (size_t j = 0; j < vectors * VL; j += line) __builtin_prefetch(c + min_size(i, m - 1) * ldc + j, 1);
    }
    size_t p = 0;
    for (; p < prefetch.count && p + line <= k; p += line, a.at += line * a.col_stride, b += line * ldb) {
        __builtin_prefetch(prefetch.at + p);
        add_outer_products(sum, rows, vectors, a.at, row, a.col_stride, b, ldb, n, line);
    }
    add_outer_products(sum, rows, vectors, a.at, row, a.col_stride, b, ldb, n, k - p);
#pragma GCC unroll 6
    for (size_t i = 0; i < rows; i++) {
#pragma GCC unroll 4
        for (size_t v = 0; v < vectors; v++) {
            size_t at = i * ldc + v * VL;
            size_t left = n - v * VL;
            if (i < m && add) sum[i][v] += vget(add + at, left);
            if (i < m) vput(c + at, sum[i][v], left);
        }
    }
}

// Full tiles do nearly all the work. Out of line, and with their shape known, their loop has the registers to itself.
__attribute__((noinline)) static void full_microkernel(float *c, const float *add, size_t ldc, const float *a,
                                                       size_t a_row_stride, size_t a_col_stride, const float *b,
                                                       size_t ldb, size_t k, Prefetch prefetch) {
    Strided strided = {.at = a, .row_stride = a_row_stride, .col_stride = a_col_stride};
    microkernel_of_shape(MR, NV, c, add, ldc, strided, b, ldb, MR, NR, k, prefetch);
}

// A tile at the edge of c is taken one or two vectors at a time. Four rows of two vectors are the fewest sums that keep
// the multipliers busy.
__attribute__((noinline)) static void edge_microkernel(float *c, const float *add, size_t ldc, Strided a,
                                                       const float *b, size_t ldb, size_t m, size_t n, size_t k) {
    const Prefetch none = {0};
    for (size_t j = 0, width; j < n; j += width) {
        const float *old = add ? add + j : NULL;
        width = n - j >= 2 * VL ? 2 * VL : min_size(VL, n - j);
        if (width < VL) microkernel_of_shape(MR, 1, c + j, old, ldc, a, b + j, ldb, m, width, k, none);
        else if (width == VL) microkernel_of_shape(MR, 1, c + j, old, ldc, a, b + j, ldb, m, VL, k, none);
        else if (m <= 4) microkernel_of_shape(4, 2, c + j, old, ldc, a, b + j, ldb, m, 2 * VL, k, none);
        else microkernel_of_shape(MR, 2, c + j, old, ldc, a, b + j, ldb, m, 2 * VL, k, none);
    }
}

// Computes one tile, c (m, n) = add + a (m, k) @ b (k, n), where m <= MR and n <= NR.
INLINE void microkernel(float *c, const float *add, size_t ldc, Strided a, const float *b, size_t ldb, size_t m,
                        size_t n, size_t k, Prefetch prefetch) {
    if (m == MR && n == NR) full_microkernel(c, add, ldc, a.at, a.row_stride, a.col_stride, b, ldb, k, prefetch);
    else edge_microkernel(c, add, ldc, a, b, ldb, m, n, k);
}

// Sets c (m, n) to a (m, k) @ b (k, n), or adds that to it, on this thread alone. It serves attention, whose operands
// are small enough to need no packing.
static void gemm_in_cache(float *c, size_t ldc, bool add, Strided a, const float *b, size_t ldb, size_t m, size_t n,
                          size_t k) {
    for (size_t j = 0; j < n; j += NR)
        for (size_t i = 0, rows; i < m; i += rows) {
            float *tile = c + i * ldc + j;
            Strided a_rows = a;
            a_rows.at += i * a.row_stride;
            rows = m - i == 8 ? 4 : min_size(MR, m - i); // 4 + 4 rows waste no registers, as 6 + 2 would
            microkernel(tile, add ? tile : NULL, ldc, a_rows, b + j, ldb, rows, min_size(NR, n - j), k, (Prefetch){0});
        }
}

// ---------------------------------------------------------------------------------------------------------------------
// Packing

static size_t pitch_or(size_t pitch, size_t width) { return pitch ? pitch : width; }

// The part of an operand that is to be packed.
typedef struct {
    const float *at;   // the whole operand
    const int *gather; // if set, its row r is read from row gather[r]
    size_t stride;
    size_t row, rows, col, cols;
} Submatrix;

INLINE const float *submatrix_row(Submatrix s, size_t i) {
    return s.at + (s.gather ? (size_t)s.gather[s.row + i] : s.row + i) * s.stride + s.col;
}

// Returns row i, and prefetches a later one, because gathered and strided rows defeat the hardware's prefetcher.
INLINE const float *fetch_row(Submatrix s, size_t i) {
    const float *later = submatrix_row(s, min_size(i + 8, s.rows - 1));
    for (size_t j = 0; j < s.cols; j += CACHE_LINE_FLOATS) __builtin_prefetch(later + j);
    return submatrix_row(s, i);
}

// Copies the rows as they are, PACKED_STRIDE apart.
static void pack_rows(float *out, Submatrix s) {
    for (size_t i = 0; i < s.rows; i++, out += PACKED_STRIDE) {
        const float *x = fetch_row(s, i);
        for (size_t j = 0; j < s.cols; j += VL) vstore(out + j, vget(x + j, s.cols - j));
    }
}

// Cuts the columns into micro-panels, each a contiguous (rows, width).
INLINE void pack_micro_panels(float *out, Submatrix s, size_t width) {
    for (size_t p = 0; p < s.rows; p++) {
        const float *x = fetch_row(s, p);
        float *to = out + p * width;
        size_t j = 0;
        for (; j + width <= s.cols; j += width, to += width * PACKED_STRIDE) memcpy(to, x + j, width * sizeof *x);
        for (size_t i = 0; j + i < s.cols; i += VL) vput(to + i, vget(x + j + i, s.cols - j - i), s.cols - j - i);
    }
}

// Makes the micro-panels, NR wide, of s.T.
static void pack_micro_panels_transposed(float *out, Submatrix s) {
    for (size_t j = 0; j < s.rows; j += NR, out += NR * PACKED_STRIDE)
        transpose(out, NR, submatrix_row(s, j), s.stride, min_size(NR, s.rows - j), s.cols);
}

// Variant: the last two functions for weights in bf16, where `at` replaces s.at.
static void pack_bf16_micro_panels(float *out, const uint16_t *at, Submatrix s) {
    for (size_t p = 0; p < s.rows; p++) {
        const uint16_t *x = at + (s.row + p) * s.stride + s.col;
        const uint16_t *later = x + min_size(8, s.rows - 1 - p) * s.stride;
        for (size_t j = 0; j < s.cols; j += 2 * CACHE_LINE_FLOATS) __builtin_prefetch(later + j);
        for (size_t j = 0; j < s.cols; j += NR)
            widen_bf16(out + j * PACKED_STRIDE + p * NR, x + j, min_size(NR, s.cols - j));
    }
}

// Two adjacent bf16 are transposed as if they were one float, which halves that work, into every other row of the
// micro-panel. Each of those rows is then split in two.
static void pack_bf16_micro_panels_transposed(float *out, const uint16_t *at, Submatrix s) {
    const size_t pairs = s.stride % 2 || s.col % 2 ? 0 : s.cols / 2;
    for (size_t j = 0; j < s.rows; j += NR, out += NR * PACKED_STRIDE) {
        const size_t rows = min_size(NR, s.rows - j);
        const uint16_t *x = at + (s.row + j) * s.stride + s.col;
        for (size_t i = 0; pairs && i < rows; i += 16) { // a few rows at a time, while later ones are prefetched
            for (size_t later = i + 16; later < min_size(i + 32, s.rows - j); later++)
                for (size_t p = 0; p < s.cols; p += 2 * CACHE_LINE_FLOATS)
                    __builtin_prefetch(x + later * s.stride + p, 0, 2);
            transpose(out + i, 2 * NR, (const float *)(x + i * s.stride), s.stride / 2, min_size(16, rows - i), pairs);
        }
        for (float *first = out; first < out + 2 * pairs * NR; first += 2 * NR) {
            uint32_t both[NR], second[NR];
            memcpy(both, first, sizeof both);
            for (size_t i = 0; i < NR; i++) {
                second[i] = both[i] & 0xFFFF0000;
                both[i] <<= 16;
            }
            memcpy(first, both, sizeof both);
            memcpy(first + NR, second, sizeof second);
        }
        for (size_t p = 2 * pairs; p < s.cols; p++)
            for (size_t i = 0; i < rows; i++) out[p * NR + i] = bf16_to_float(x[i * s.stride + p]);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// One thread's task

// Some of a group's multiply-adds: a range of each of m, n and k. A task is a block that has all of its group's k.
typedef struct {
    size_t group;
    size_t row, rows, col, cols; // of c
    size_t k_first, k_count;
} GemmBlock;

// Returns the part of a task that starts at `row` and `k_first`, and is at most MC x KC. The steps through k are made
// equal, so that the last is not a sliver. Past the end of k, the block is empty.
static GemmBlock cache_block(GemmBlock task, size_t row, size_t k_first) {
    size_t k_step = ceil_div(task.k_count, ceil_div(task.k_count, KC));
    GemmBlock block = task;
    block.row = row;
    block.rows = min_size(MC, task.row + task.rows - row);
    block.k_first = k_first;
    block.k_count = min_size(k_step, task.k_first + task.k_count - k_first);
    return block;
}

static Submatrix block_of_a(const Gemm *g, GemmBlock block) {
    bool transposed = g->form == AT_B;
    size_t rows = block.k_count ? block.rows : 0;
    return (Submatrix){.at = g->a,
                       .gather = g->a_rows,
                       .stride = pitch_or(g->a_pitch, transposed ? g->m : g->k),
                       .row = transposed ? block.k_first : block.row,
                       .rows = transposed ? block.k_count : rows,
                       .col = transposed ? block.row : block.k_first,
                       .cols = transposed ? block.rows : block.k_count};
}

// Packs the block's panel of b, but from column `col`, which under `paired` may be in either half.
static void pack_b(float *out, const Gemm *g, GemmBlock block, size_t col) {
    bool transposed = g->form == A_BT;
    size_t of_group = g->form == AT_B ? 0 : block.group * g->n * g->k;
    Submatrix panel = {.at = g->b ? g->b + of_group : NULL,
                       .gather = transposed ? NULL : g->b_rows,
                       .stride = pitch_or(g->b_pitch, transposed ? g->k : g->n),
                       .row = transposed ? col : block.k_first,
                       .rows = transposed ? block.cols : block.k_count,
                       .col = transposed ? block.k_first : col,
                       .cols = transposed ? block.k_count : block.cols};
    if (g->b_in_bf16 && transposed) pack_bf16_micro_panels_transposed(out, g->b_in_bf16 + of_group, panel);
    else if (g->b_in_bf16) pack_bf16_micro_panels(out, g->b_in_bf16 + of_group, panel);
    else if (transposed) pack_micro_panels_transposed(out, panel);
    else pack_micro_panels(out, panel, NR);
}

enum { PACKED_HALF = NC / 2 * PACKED_STRIDE }; // under `paired`, where the second half's panel of b starts

// Multiplies a packed block of a by a packed panel of b. Each tile prefetches one row of the next block of a.
INLINE void macrokernel(const Gemm *g, GemmBlock block, const float *packed_a, const float *packed_b,
                        Submatrix next_a) {
    size_t n = g->n, ldc = pitch_or(g->c_pitch, n);
    size_t halves = g->paired ? 2 : 1;
    bool transposed = g->form == AT_B;
    float *c = g->c + (transposed ? block.group * g->m * n : 0);
    const float *add = transposed || block.k_first > 0 ? c : g->add;
    for (size_t half = 0, tile = 0; half < halves; half++)
        for (size_t j = 0; j < block.cols; j += NR)
            for (size_t i = 0; i < block.rows; i += MR, tile++) {
                Strided a = {.at = packed_a + i * PACKED_STRIDE,
                             .row_stride = transposed ? 1 : PACKED_STRIDE,
                             .col_stride = transposed ? MR : 1};
                const float *b = packed_b + half * PACKED_HALF + j * PACKED_STRIDE;
                size_t at = (block.row + i) * ldc + block.col + half * n / 2 + j;
                Prefetch prefetch = {0};
                if (tile < next_a.rows) prefetch = (Prefetch){.at = submatrix_row(next_a, tile), .count = next_a.cols};
                microkernel(c + at, add ? add + at : NULL, ldc, a, b, NR, min_size(MR, block.rows - i),
                            min_size(NR, block.cols - j), block.k_count, prefetch);
            }
}

// This is the loops over KC and MC, written as one so that each block knows the next.
static void gemm_task(const Gemm *g, GemmBlock task) {
    static _Thread_local _Alignas(64) float packed_a[MC * PACKED_STRIDE], packed_b[NC * PACKED_STRIDE];
    GemmBlock block = cache_block(task, task.row, task.k_first);
    while (block.k_count) {
        size_t row_end = block.row + block.rows;
        size_t k_end = block.k_first + block.k_count;
        bool at_bottom = row_end == task.row + task.rows;
        GemmBlock next = at_bottom ? cache_block(task, task.row, k_end) : cache_block(task, row_end, block.k_first);

        if (block.row == task.row) {
            pack_b(packed_b, g, block, block.col);
            if (g->paired) pack_b(packed_b + PACKED_HALF, g, block, g->n / 2 + block.col);
        }
        if (g->form == AT_B) pack_micro_panels(packed_a, block_of_a(g, block), MR);
        else pack_rows(packed_a, block_of_a(g, block));
        macrokernel(g, block, packed_a, packed_b, block_of_a(g, next));
        if (g->epilogue && k_end == g->k) g->epilogue(g->context, block.row, block.rows, block.col, block.cols);

        // Under --ep, an all-to-all is in flight during some GEMMs. MPI moves data only while it is being called, and
        // only the main thread may call it, so without this the two would not overlap.
        if (thread_index() == 0) advance_messages();
        block = next;
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Scheduling. Each group's c is cut into column panels. The rows of all panels of all groups are flattened into one
// range, which is measured in multiply-adds, and threads take chunks of it by guided self-scheduling, as in OpenMP's
// schedule(guided). A chunk may start or end inside a group, so the threads stay balanced however uneven the groups.

typedef struct {
    size_t panel_width;
    size_t work;  // the multiply-adds of the whole range, or under `paired` half of them
    size_t units; // the range is cut into this many equal units, a multiple of the threads; a chunk is whole units
    size_t threads;
    size_t units_taken;
} GemmSchedule;

// A part of that range.
typedef struct {
    size_t from, to;
} GemmChunk;

static size_t group_count(const Gemm *g) { return g->offsets ? g->groups : 1; }

// Returns all of one group's work. An idle group has no rows, so its weights and their gradient are never touched.
static GemmBlock whole_group(const Gemm *g, size_t group) {
    size_t first = 0;
    size_t count = g->form == AT_B ? g->k : g->m;
    if (g->offsets) {
        first = (size_t)g->offsets[group];
        count = (size_t)g->offsets[group + 1] - first;
    }
    if (g->form == AT_B)
        return (GemmBlock){.group = group, .rows = count ? g->m : 0, .cols = g->n, .k_first = first, .k_count = count};
    size_t cols = g->paired ? g->n / 2 : g->n;
    return (GemmBlock){.group = group, .row = first, .rows = count, .cols = cols, .k_count = g->k};
}

static GemmSchedule gemm_schedule(const Gemm *g, size_t threads) {
    size_t cols = whole_group(g, 0).cols;
    size_t work = 0;
    size_t longest_k = 1;
    for (size_t group = 0; group < group_count(g); group++) {
        GemmBlock whole = whole_group(g, group);
        work += whole.rows * cols * whole.k_count;
        longest_k = max_size(longest_k, whole.k_count);
    }
    size_t share = work / threads;

    // Panels are halved while a thread's share has fewer rows than a quarter of their width, since so few rows would
    // not repay the packing of b. Then their widths are evened out.
    size_t narrowest = g->epilogue ? GEMM_COLUMNS : CACHE_LINE_FLOATS;
    size_t width = g->paired ? NC / 2 : NC;
    while (width > narrowest && share < longest_k * width * width / 4) width /= 2;
    width = round_up(ceil_div(cols, ceil_div(cols, width)), max_size(narrowest, min_size(NR, width)));

    // A unit is at least MC rows of a panel, unless a thread's whole share is less.
    size_t units_per_thread = max_size(share / (MC * width * longest_k), 1);
    return (GemmSchedule){.panel_width = width, .work = work, .units = threads * units_per_thread, .threads = threads};
}

// Large chunks pack least, and small ones let the threads finish together. So each is two thirds of a thread's share of
// what is left, which allows for a thread that is slower than the others. When nothing is left, the chunk is empty.
static GemmChunk take_gemm_chunk(GemmSchedule *s) {
    size_t unit = ceil_div(s->work, s->units);
    size_t from = s->units_taken * unit;
    s->units_taken += ceil_div(2 * (s->units - s->units_taken), 3 * s->threads);
    return (GemmChunk){.from = from, .to = s->units_taken * unit};
}

// Converts a position in the range to a row of a panel that starts at `panel_start`. It rounds to whole tiles, and
// clamps to the panel.
static size_t panel_row_at(size_t position, size_t panel_start, GemmBlock panel) {
    size_t row_work = panel.cols * panel.k_count;
    size_t work = position - min_size(position, panel_start);
    if (work >= panel.rows * row_work) return panel.rows;
    return min_size((work / row_work + MR / 2) / MR * MR, panel.rows);
}

// Cuts a chunk into tasks. The tests pass a `visit` that only counts, to check the balance of many threads.
static void for_each_gemm_task(const Gemm *g, size_t panel_width, GemmChunk chunk,
                               void (*visit)(const Gemm *, GemmBlock)) {
    size_t panel_start = 0;
    for (size_t group = 0; group < group_count(g) && panel_start < chunk.to; group++) {
        const GemmBlock whole = whole_group(g, group);
        for (GemmBlock panel = whole; panel.col < whole.cols; panel.col += panel_width) {
            panel.cols = min_size(panel_width, whole.cols - panel.col);
            size_t row = panel_row_at(chunk.from, panel_start, panel);
            size_t end = panel_row_at(chunk.to, panel_start, panel);
            while (row < end) {
                size_t left = end - row;
                GemmBlock task = panel;
                task.row += row;
                task.rows = min_size(left, round_up(left / ceil_div(left, TASK_ROWS), MR));
                visit(g, task);
                row += task.rows;
            }
            panel_start += panel.rows * panel.cols * panel.k_count;
        }
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Sampling multiplies each matrix by a single row. Packing would then cost several times as much as the product, whose
// speed is that of memory. So each element of c is a plain dot product with a row of b, where that lies.

static bool is_sampling; // only then is this way taken, since its sums have other bits

static bool has_single_rows(const Gemm *g) {
    for (size_t group = 0; group < group_count(g); group++)
        if (whole_group(g, group).rows > 1) return false;
    return g->form == A_BT;
}

// The row of b starts at its element `first`.
static float dot_with_b(const Gemm *g, const float *x, size_t first) {
    if (!g->b_in_bf16) return dot(x, g->b + first, g->k);
    const uint16_t *w = g->b_in_bf16 + first;
    size_t p = 0;
    Vec sum = vsplat(0);
    for (; p + VL <= g->k; p += VL) {
        __builtin_prefetch(w + p + 1024);
        sum = vfma(vload(x + p), vload_bf16(w + p), sum);
    }
    float rest[VL];
    widen_bf16(rest, w + p, g->k - p);
    return vsum(p < g->k ? vfma(vget(x + p, g->k - p), vget(rest, g->k - p), sum) : sum);
}

static void gemm_of_single_rows(const Gemm *g) {
    const size_t halves = g->paired ? 2 : 1, cols = g->n / halves;
#pragma omp parallel if (g->m * g->n * g->k > 1 << 16)
    for (size_t group = 0; group < group_count(g); group++) {
        const GemmBlock whole = whole_group(g, group);
        if (!whole.rows) continue;
        const float *x = submatrix_row(block_of_a(g, whole), 0);
#pragma omp for nowait
        for (size_t col = 0; col < cols; col += GEMM_COLUMNS) {
            const size_t count = min_size(GEMM_COLUMNS, cols - col);
            for (size_t half = 0; half < halves; half++)
                for (size_t j = half * cols + col; j < half * cols + col + count; j++) {
                    const size_t at = whole.row * pitch_or(g->c_pitch, g->n) + j;
                    g->c[at] = dot_with_b(g, x, (group * g->n + j) * g->k) + (g->add ? g->add[at] : 0);
                }
            if (g->epilogue) g->epilogue(g->context, whole.row, 1, col, count);
        }
    }
    gemm_flops += 2 * g->m * g->n * g->k;
}

// ---------------------------------------------------------------------------------------------------------------------
// Any product

static void gemm(Gemm g) {
    if (!g.m || !g.n || !g.k) return;
    if (is_sampling && has_single_rows(&g)) {
        gemm_of_single_rows(&g);
        return;
    }
    GemmSchedule schedule = gemm_schedule(&g, thread_count());
#pragma omp parallel if (schedule.work > 1 << 16)
    while (true) {
        GemmChunk chunk;
#pragma omp critical
        chunk = take_gemm_chunk(&schedule);
        if (chunk.from == chunk.to) break;
        for_each_gemm_task(&g, schedule.panel_width, chunk, gemm_task);
    }
    gemm_flops += (g.paired ? 4 : 2) * schedule.work;
}
