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
// Matrix Multiplication"). moe/cpu/pack.h has the packing, and moe/cpu/microkernel.h the innermost loops.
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
#include "moe/cpu/microkernel.h"
#include "moe/cpu/pack.h"
#include "moe/cpu/work_stealing.h"
#include "moe/ranks/mpi_transport.h"

enum {
    TASK_ROWS = 1536,  // the most rows in a task, over which packing b pays off
    GEMM_COLUMNS = 64, // an epilogue's first column is a multiple of this
};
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

    // These serve variants.
    bool bf16;                        // both operands are rounded as they are packed; the sums stay in fp32
    const uint16_t *b_in_bf16;        // if set, it replaces b under A_BT or A_B
    size_t a_pitch, b_pitch, c_pitch; // if set, the distance between rows, for a matrix that is part of a wider one
} Gemm;

static size_t gemm_flops; // of all calls so far, for --profile and to test the FLOP formula against

static size_t pitch_or(size_t pitch, size_t width) { return pitch ? pitch : width; }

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
static GemmBlock cache_block(const Gemm *g, GemmBlock task, size_t row, size_t k_first) {
    size_t k_step = ceil_div(task.k_count, ceil_div(task.k_count, g->bf16 ? 2 * KC : KC));
    GemmBlock block = task;
    block.row = row;
    block.rows = min_size(MC, task.row + task.rows - row);
    block.k_first = k_first;
    block.k_count = min_size(k_step, task.k_first + task.k_count - k_first);
    return block;
}

// Returns the elements of an operand that have the block's k, and `count` of the other index from `first` on.
static Submatrix operand_part(Submatrix s, const Gemm *g, GemmBlock block, bool k_is_rows, size_t first, size_t count) {
    s.row = k_is_rows ? block.k_first : first;
    s.rows = k_is_rows || !block.k_count ? block.k_count : count;
    s.col = k_is_rows ? first : block.k_first;
    s.cols = k_is_rows ? count : block.k_count;
    if (g->bf16) s.pairing = k_is_rows ? PAIR_ROWS : PAIR_COLUMNS;
    return s;
}

static Submatrix block_of_a(const Gemm *g, GemmBlock block) {
    Submatrix a = {.at = g->a, .gather = g->a_rows, .stride = pitch_or(g->a_pitch, g->form == AT_B ? g->m : g->k)};
    return operand_part(a, g, block, g->form == AT_B, block.row, block.rows);
}

// Under `paired`, a block has a panel in each half of the columns.
static Submatrix panel_of_b(const Gemm *g, GemmBlock block, size_t half) {
    size_t of_group = g->form == AT_B ? 0 : block.group * g->n * g->k;
    Submatrix b = {.at = g->b ? g->b + of_group : NULL,
                   .in_bf16 = g->b_in_bf16 ? g->b_in_bf16 + of_group : NULL,
                   .gather = g->form == AT_B ? g->b_rows : NULL,
                   .stride = pitch_or(g->b_pitch, g->form == A_BT ? g->k : g->n)};
    return operand_part(b, g, block, g->form != A_BT, half * g->n / 2 + block.col, block.cols);
}

enum { PACKED_HALF = NC / 2 * PACKED_STRIDE }; // under `paired`, where the second half's panel of b starts

// The panels of b that will be packed next, and how many of their rows have been prefetched.
typedef struct {
    Submatrix halves[2];
    size_t rows_done;
} NextPanels;

static NextPanels panels_of(const Gemm *g, GemmBlock block) {
    return (NextPanels){.halves = {panel_of_b(g, block, 0), g->paired ? panel_of_b(g, block, 1) : (Submatrix){0}}};
}

INLINE Prefetch next_row_of(NextPanels *next) {
    size_t row = next->rows_done++, rows = next->halves[0].rows;
    return row < rows ? bytes_of_row(&next->halves[0], row) : bytes_of_row(&next->halves[1], row - rows);
}

// Multiplies the packed block of a by the packed panel of b. Each tile prefetches a row of the next of each.
static void macrokernel(const Gemm *g, GemmBlock block, Submatrix next_a, NextPanels *next_b) {
    bool transposed = g->form == AT_B;
    float *c = g->c + (transposed ? block.group * g->m * g->n : 0);
    const float *add = transposed || block.k_first > 0 ? c : g->add;
    Tile t = {.ldc = pitch_or(g->c_pitch, g->n),
              .a = {.row_stride = transposed ? 1 : PACKED_STRIDE, .col_stride = transposed ? MR : 1},
              .ldb = NR,
              .k = g->bf16 ? ceil_div(block.k_count, 2) : block.k_count,
              .bf16 = g->bf16};
    for (size_t half = 0, tile = 0; half <= g->paired; half++)
        for (size_t j = 0; j < block.cols; j += NR)
            for (size_t i = 0; i < block.rows; i += MR, tile++) {
                size_t at = (block.row + i) * t.ldc + block.col + half * g->n / 2 + j;
                t.c = c + at;
                t.add = add ? add + at : NULL;
                t.a.at = packed_a + i * PACKED_STRIDE;
                t.b = packed_b + half * PACKED_HALF + j * PACKED_STRIDE;
                t.m = min_size(MR, block.rows - i);
                t.n = min_size(NR, block.cols - j);
                t.prefetch[0] = bytes_of_row(&next_a, tile);
                t.prefetch[1] = next_row_of(next_b);
                microkernel(&t);
            }
}

// These are the loops over KC and MC. `top` is the block at the top of a panel of b. The blocks that come next are
// worked out early so that the microkernel can prefetch them. After the last comes `next_task`, which may be empty.
static void gemm_task(const Gemm *g, GemmBlock task, GemmBlock next_task) {
    GemmBlock after_task = next_task.k_count ? cache_block(g, next_task, next_task.row, next_task.k_first) : next_task;
    for (GemmBlock top = cache_block(g, task, task.row, task.k_first), next_top; top.k_count; top = next_top) {
        next_top = cache_block(g, task, task.row, top.k_first + top.k_count);
        GemmBlock after_panel = next_top.k_count ? next_top : after_task;
        NextPanels next_b = panels_of(g, after_panel);
        for (size_t half = 0; half <= g->paired; half++) {
            if (g->form == A_BT) pack_micro_panels_transposed(packed_b + half * PACKED_HALF, panel_of_b(g, top, half));
            else pack_micro_panels(packed_b + half * PACKED_HALF, panel_of_b(g, top, half), NR);
        }
        for (GemmBlock block = top, next; block.rows; block = next) {
            next = cache_block(g, task, block.row + block.rows, block.k_first);
            if (g->form == AT_B) pack_micro_panels(packed_a, block_of_a(g, block), MR);
            else pack_rows(packed_a, PACKED_STRIDE, block_of_a(g, block));
            macrokernel(g, block, block_of_a(g, next.rows ? next : after_panel), &next_b);
            if (g->epilogue && !next_top.k_count) g->epilogue(g->context, block.row, block.rows, block.col, block.cols);

            // Under --ep, an all-to-all is in flight during some GEMMs. MPI moves data only while it is being called,
            // and only the main thread may call it, so without this the two would not overlap.
            if (thread_index() == 0) advance_messages();
        }
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Scheduling. Each group's c is cut into column panels. The rows of all panels of all groups are flattened into one
// range, which is measured in multiply-adds, and threads take chunks of it by work stealing. A chunk may start or end
// inside a group, so the threads stay balanced however uneven the groups.

typedef struct {
    size_t panel_width;
    size_t work;       // the multiply-adds of the whole range, or under `paired` half of them
    size_t unit;       // the range is cut into units of this many, of which a chunk has a whole number
    TaskQueues queues; // of units
} GemmSchedule;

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
    size_t units = threads * max_size(share / (MC * width * longest_k), 1);
    return (GemmSchedule){
        .panel_width = width, .work = work, .unit = ceil_div(work, units), .queues = deal_tasks(units, threads)};
}

// Large chunks pack least, and small ones let the threads finish together. So each is two thirds of what the thread has
// left, which allows for a thread that is slower than the others.
static bool take_gemm_chunk(TaskRange *units, GemmSchedule *s, size_t thread) {
    return take_tasks(units, &s->queues, thread, 2.0 / 3);
}

// Converts a position in the range to a row of a panel that starts at `panel_start`. It rounds to whole tiles, and
// clamps to the panel.
static size_t panel_row_at(size_t position, size_t panel_start, GemmBlock panel) {
    size_t row_work = panel.cols * panel.k_count;
    size_t work = position - min_size(position, panel_start);
    if (work >= panel.rows * row_work) return panel.rows;
    return min_size((work / row_work + MR / 2) / MR * MR, panel.rows);
}

// Cuts a chunk into tasks, and visits each with the one after it. The tests pass a `visit` that only counts, to check
// the balance of many threads.
static void for_each_gemm_task(const Gemm *g, const GemmSchedule *s, TaskRange units,
                               void (*visit)(const Gemm *, GemmBlock, GemmBlock)) {
    const size_t from = units.from * s->unit, to = units.to * s->unit;
    GemmBlock earlier = {0};
    size_t panel_start = 0;
    for (size_t group = 0; group < group_count(g) && panel_start < to; group++) {
        const GemmBlock whole = whole_group(g, group);
        for (GemmBlock panel = whole; panel.col < whole.cols; panel.col += s->panel_width) {
            panel.cols = min_size(s->panel_width, whole.cols - panel.col);
            size_t row = panel_row_at(from, panel_start, panel);
            size_t end = panel_row_at(to, panel_start, panel);
            while (row < end) {
                size_t left = end - row;
                GemmBlock task = panel;
                task.row += row;
                task.rows = min_size(left, round_up(left / ceil_div(left, TASK_ROWS), MR));
                if (earlier.rows) visit(g, earlier, task);
                earlier = task;
                row += task.rows;
            }
            panel_start += panel.rows * panel.cols * panel.k_count;
        }
    }
    if (earlier.rows) visit(g, earlier, (GemmBlock){0});
}

// ---------------------------------------------------------------------------------------------------------------------
// Variant: sampling multiplies each matrix by a single row. Packing would then cost several times as much as the
// product, whose speed is that of memory. So each element of c is a plain dot product with a row of b, where that lies.
// Nothing is rounded here.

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
    Vec sum = vsplat(0);
    for (size_t p = 0; p < g->k; p += VL) {
        __builtin_prefetch(w + p + 1024);
        sum = vfma(vget(x + p, g->k - p), vget_bf16(w + p, g->k - p), sum);
    }
    return vsum(sum);
}

static void gemm_of_single_rows(const Gemm *g) {
    const size_t halves = g->paired ? 2 : 1, cols = g->n / halves;
#pragma omp parallel if (g->m * g->n * g->k > 1 << 16)
    for (size_t group = 0; group < group_count(g); group++) {
        const GemmBlock whole = whole_group(g, group);
        if (!whole.rows) continue;
        const Submatrix a = block_of_a(g, whole);
        const float *x = a.at + start_of_row(&a, 0);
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
    for (TaskRange units; take_gemm_chunk(&units, &schedule, thread_index());)
        for_each_gemm_task(&g, &schedule, units, gemm_task);
    gemm_flops += (g.paired ? 4 : 2) * schedule.work;
}
