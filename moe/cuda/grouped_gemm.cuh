// The experts' grouped GEMM, in which one launch multiplies the rows of each expert by that expert's weights. As in
// SonicMoE (Guo et al. 2025), the gather of the rows is fused into the loads, and the activation into the epilogue.
//
// Rows offsets[g] to offsets[g + 1] belong to group g, which is an expert. Only the card knows the offsets.
//   A_BT   c = a @ b[g].T         a (m, k)   b (groups, n, k)   c (m, n)
//   A_B    c = a @ b[g]           a (m, k)   b (groups, k, n)   c (m, n)
//   AT_B   c[g] = a.T @ b, or +=  a (k, m)   b (k, n)           c (groups, m, n), in fp32
// So the groups divide m in the first two forms, and k in the third. Typically there are 100,000 rows in 8 to 512
// groups. The other two sizes are multiples of 8, typically from 256 to 8,192.
//
// This file has what the kernels share, and the same products by cuBLAS. gemm_mma.cuh has the kernel for every card,
// gemm_wgmma.cuh has the one for Hopper, and gemm_choice.cuh calls one of them.
#pragma once
#include "moe/base/base.h"
#include "moe/cuda/card.cuh"
#include "moe/cuda/matmul.cuh"
#include "moe/cuda/tiles.cuh"
#include "moe/cuda/vectors.cuh"
#include "moe/model/gpu_sizes.h"
#include <type_traits>

struct Gemm {
    void *c;
    const bf16 *a, *b;
    int m, n, k;        // the one that counts the rows leaves out their padding, and may be an upper bound
    const int *a_rows;  // if set, row r is gathered from a[a_rows[r]], or is zeros if that index is -1
    const int *b_rows;  // the same for b, only under AT_B and only in place of a_rows
    const int *offsets; // (2 groups + 1) the offsets, and then the groups' numbers from the largest group down
    int groups;
    int capacity;   // how many rows their buffers can hold, which TMA needs to know
    bool add;       // under AT_B, whether c is added to or overwritten
    float *squares; // under AT_B, if set, it gets the sum of squares of each patch of c, for the gradient's norm
    int first_row;  // offsets[0]
};

// An epilogue is what a GEMM does with its result before that leaves the registers. This one does nothing, and shows
// the interface. Every lane of a warp calls operator() with eight adjacent elements of c, already rounded to bf16, so a
// quad has 32 columns of one row. A lane whose elements are not `inside` c must not write.
//
// Whatever else an epilogue needs from memory, it loads in `fetch`, whose result is later passed to operator(). That
// lets the loads start early. `fetch` is always given a position inside c.
struct NoEpilogue {
    static constexpr bool PAIRED = false; // if true, it gets the same columns of both halves of c, such as h1 and h3
    static constexpr bool REPLACES =
        false; // if true, the GEMM does not store c, and the epilogue may write there instead
    __device__ int fetch(size_t /*row*/, int /*col*/) const { return 0; }
    __device__ void operator()(size_t /*row*/, int /*col*/, bool /*inside*/, int /*fetched*/, Vec8 /*c*/,
                               Vec8 /*second half*/) const {}
};

// ---------------------------------------------------------------------------------------------------------------------
// The tile scheduler

// One tile of c, which is one unit of a block's work.
struct WorkTile {
    int group;
    int row, col;   // the tile's corner in c
    int first, end; // the group's rows
    int k;          // the length of the dimension that is summed over
};

// Finds the tile with this number, and returns false if there is none. The whole warp must call it. S gives the tile's
// shape, M x N. The tiles of one row of tiles have consecutive numbers, so that blocks which run at the same time share
// their rows and their group's weights in L2.
//
// Under A_BT and A_B, each group needs its own rows of tiles, and their exact numbering would take a prefix sum over
// the groups. Instead, group g's first row of tiles gets the number offsets[g] / M + g. The "+ g" leaves each group
// room for a partly filled last row of tiles, and wastes at most one number a group. A tile's group is then the last
// that begins at or before it, which the lanes find by counting. If the groups are PADDED to multiples of M, there is
// no "+ g", and the numbers have no gaps.
//
// Under AT_B, a tile's time grows with its group's rows. So the largest groups go first, and the small ones fill in at
// the end. Even an empty group has its tiles, since its gradient may have to be written as zeros.
template <GemmForm FORM, class S> DEVICE bool find_tile(WorkTile &w, const Gemm &g, int number) {
    constexpr int SPARE = !S::PADDED;
    const int across = (g.n + S::N - 1) / S::N;
    const int down = (g.m + S::M - 1) / S::M;
    const int skipped = FORM == AT_B ? 0 : g.first_row / S::M; // the rows of tiles before the first group
    const int tile = skipped + number / across;                // its row of tiles, counted over all groups
    int begun = 0; // this lane's count of the groups that begin at or before that
    if (FORM == AT_B && tile >= g.groups * down) return false;
    for (int i = lane(); FORM != AT_B && i < g.groups; i += WARP) begun += g.offsets[i] / S::M + SPARE * i <= tile;
    w.group = FORM == AT_B ? g.offsets[g.groups + 1 + tile / down] : __reduce_add_sync(ALL_LANES, begun) - 1;
    w.first = g.offsets[w.group];
    w.end = g.offsets[w.group + 1];
    w.col = number % across * S::N;
    w.row = FORM == AT_B ? tile % down * S::M : w.first + (tile - w.first / S::M - SPARE * w.group) * S::M;
    w.k = FORM == AT_B ? w.end - w.first : g.k;
    return FORM == AT_B || w.row < w.end;
}

// Returns an upper bound on the tiles' numbers, which the host can know without the offsets.
template <GemmForm FORM, class S> static size_t count_tiles(const Gemm &g) {
    const size_t down = FORM == AT_B ? g.groups * ceil_div(g.m, S::M) : (g.first_row % S::M + g.m) / S::M + g.groups;
    return down * ceil_div(g.n, S::N);
}

// ---------------------------------------------------------------------------------------------------------------------
// From the accumulators to c

// Stores an accumulator whose corner is (row, col) to c, and passes it to the epilogue. If the epilogue is PAIRED, the
// accumulator's left and right halves are the same columns of the two halves of c.
template <class Epilogue, class AnyAccumulator>
DEVICE void finish_rows(const AnyAccumulator &acc, const Gemm &g, const Epilogue &epilogue, int row, int end, int col) {
    constexpr int HALVES = Epilogue::PAIRED ? 2 : 1;
    constexpr int ACROSS = AnyAccumulator::J / 8 / HALVES;
    constexpr int STEPS = AnyAccumulator::I * ACROSS;
    constexpr int AHEAD = AnyAccumulator::J == 64 ? 3 : 4; // the fetches in flight, as many as the registers allow
    const int width = g.n / HALVES;
    auto row_of = [&](int step) { return row + acc.row(step / ACROSS); };
    auto col_of = [&](int step) { return col / HALVES + step % ACROSS * 32 + acc.vec8_col(); };
    auto fetch = [&](int step) { return epilogue.fetch(min(row_of(step), end - 1), min(col_of(step), width - 8)); };
    decltype(fetch(0)) fetched[STEPS];
    UNROLLED for (int step = 0; step < AHEAD; step++) fetched[step] = fetch(step);
    UNROLLED for (int step = 0; step < STEPS; step++) {
        if (step + AHEAD < STEPS) fetched[step + AHEAD] = fetch(step + AHEAD);
        const int r = row_of(step);
        const int c = col_of(step);
        const bool inside = r < end && c < width;
        uint4 x[HALVES];
        UNROLLED for (int half = 0; half < HALVES; half++) {
            x[half] = acc.vec8(step / ACROSS, (step % ACROSS + half * ACROSS) * 32);
            if (inside && !Epilogue::REPLACES) store((bf16 *)g.c + (size_t)r * g.n + half * width + c, x[half]);
        }
        epilogue(r, c, inside, fetched[step], widen(x[0]), widen(x[HALVES - 1]));
    }
}

// As a tile begins, this prefetches the gradient that it will add to into L2. (m, n) is the corner of the warp's
// accumulator within the tile.
template <class AnyAccumulator> DEVICE void prefetch_gradient(const Gemm &g, const WorkTile &w, int m, int n) {
    constexpr int LINE = 32; // the floats in a cache line
    UNROLLED for (int i = 0; i < AnyAccumulator::I; i++) {
        UNROLLED for (int first = 0; first < 4 * AnyAccumulator::J; first += 4 * LINE) {
            const int row = w.row + m + AnyAccumulator::row(i);
            const int along = first + lane() % 4 * LINE;
            const int col = w.col + n + along;
            if (g.add && row < g.m && along < 4 * AnyAccumulator::J && col < g.n)
                asm volatile(
                    "prefetch.global.L2 [%0];" ::"l"((float *)g.c + ((size_t)w.group * g.m + row) * g.n + col));
        }
    }
}

// Writes or adds an accumulator to a weight's gradient, a patch at a time. A patch's loads all come before its stores,
// or each load would wait for the store before it. If the accumulator is WHOLE inside c, no bounds are tested.
template <bool WHOLE, class AnyAccumulator>
DEVICE void write_gradient(const AnyAccumulator &acc, const Gemm &g, int group, int row, int col) {
    constexpr int PAIRS = PATCH_COLS / 8; // the pairs of columns that a lane has in one row of a patch
    constexpr int ACROSS = 4 * AnyAccumulator::J / PATCH_COLS; // the patches across the accumulator
    float *corner = (float *)g.c + ((size_t)group * g.m + row) * g.n + col;
    auto at = [&](int i, int j) { return corner + (size_t)acc.row(i) * g.n + acc.col(j); };
    auto inside = [&](int i, int j) { return WHOLE || (row + acc.row(i) < g.m && col + acc.col(j) < g.n); };
    UNROLLED for (int patch = 0; patch < AnyAccumulator::I / 2 * ACROSS; patch++) {
        const int top = patch / ACROSS * 2;
        const int left = patch % ACROSS * 2 * PAIRS;
        float2 old[2 * PAIRS];
        UNROLLED for (int p = 0; p < 2 * PAIRS; p++) {
            const int i = top + p / PAIRS;
            const int j = left + p % PAIRS * 2;
            old[p] = g.add && inside(i, j) ? *(float2 *)at(i, j) : float2{};
        }
        float squares = 0;
        UNROLLED for (int p = 0; p < 2 * PAIRS; p++) {
            const int i = top + p / PAIRS;
            const int j = left + p % PAIRS * 2;
            if (!inside(i, j)) continue;
            const float first = old[p].x + acc.at[i][j];
            const float second = old[p].y + acc.at[i][j + 1];
            store(at(i, j), first, second);
            squares = fmaf(second, second, fmaf(first, first, squares));
        }
        if (!g.squares) continue;
        squares = lanes_sum(squares);
        const int down = (g.m + PATCH_ROWS - 1) / PATCH_ROWS;
        const int across = (g.n + PATCH_COLS - 1) / PATCH_COLS;
        const size_t patch_row = (size_t)group * down + (row + acc.row(top)) / PATCH_ROWS;
        if (lane() == 0 && inside(top, left))
            g.squares[patch_row * across + col / PATCH_COLS + patch % ACROSS] = squares;
    }
}

// Finishes a warp's accumulator, whose corner is (m, n) within the tile.
template <GemmForm FORM, class AnyAccumulator, class Epilogue>
DEVICE void finish_tile(const AnyAccumulator &acc, const Gemm &g, const Epilogue &epilogue, const WorkTile &w, int m,
                        int n) {
    const int row = w.row + m;
    const int col = w.col + n;
    if constexpr (FORM != AT_B) finish_rows(acc, g, epilogue, row, w.end, col);
    else if (row + AnyAccumulator::HEIGHT <= g.m && col + 4 * AnyAccumulator::J <= g.n)
        write_gradient<true>(acc, g, w.group, row, col);
    else write_gradient<false>(acc, g, w.group, row, col);
}

// ---------------------------------------------------------------------------------------------------------------------
// The same products by cuBLAS, a group at a time. They serve dense MLPs, and --gemm cublas, which is the baseline and
// the fallback.

// Runs an epilogue as a kernel of its own. Each quad takes 32 columns of a row.
template <class Epilogue>
static __global__ void epilogue_kernel(Epilogue epilogue, const bf16 *c, size_t first_row, size_t m, int n) {
    const int width = Epilogue::PAIRED ? n / 2 : n;
    const int threads = (width + 31) / 32 * 4;
    size_t row = first_row + min(grid_thread() / threads, m - 1);
    int col = grid_thread() % threads * 8;
    bool inside = grid_thread() < m * threads && col < width;
    const bf16 *at = c + row * n;
    col = min(col, width - 8);
    at += col;
    const uint4 first = load_if(inside, at);
    const uint4 second = load_if(inside && Epilogue::PAIRED, at + width);
    epilogue(row, col, inside, epilogue.fetch(row, col), widen(first), widen(second));
}

template <class Epilogue> static void run_epilogue(Epilogue epilogue, const Gemm &g) {
    if constexpr (!std::is_same_v<Epilogue, NoEpilogue>) {
        const size_t threads = g.m * ceil_div(Epilogue::PAIRED ? g.n / 2 : g.n, 32) * 4;
        launch(epilogue_kernel<Epilogue>, ceil_div(threads, BLOCK), BLOCK, epilogue, g.c, g.first_row, g.m, g.n);
    }
}

// Here the offsets are on the host, the count of rows is exact, and gathered rows are copied to `scratch` first. A
// bf16 result is multiplied by `scale`, and may be added to c too.
template <GemmForm FORM, class Epilogue>
static void looped_gemm(Gemm g, Epilogue epilogue, bf16 *scratch, float scale = 1) {
    const size_t m = g.m;
    const size_t n = g.n;
    const size_t k = g.k;
    if (g.a_rows) {
        const size_t width = FORM == AT_B ? m : k;
        combine(scratch + g.first_row * width, gathered(g.a, g.a_rows + g.first_row), FORM == AT_B ? k : m, width);
        g.a = scratch;
    }
    if (g.b_rows) {
        combine(scratch + g.first_row * n, gathered(g.b, g.b_rows + g.first_row), k, n);
        g.b = scratch;
    }
    for (int i = 0; i < g.groups; i++) {
        size_t first = g.offsets[i];
        size_t rows = g.offsets[i + 1] - first;
        if (FORM == AT_B) matmul(FORM, (float *)g.c + i * m * n, g.add, g.a + first * m, g.b + first * n, m, n, rows);
        else matmul(FORM, (bf16 *)g.c + first * n, g.add, g.a + first * k, g.b + i * n * k, rows, n, k, scale);
    }
    run_epilogue(epilogue, g);
}
