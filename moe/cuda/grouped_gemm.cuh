// The experts' matrix products, all experts in one launch, with the gather in the loads and an epilogue on the sums.
//
// Rows offsets[g] to offsets[g + 1] belong to group g (an expert). Only the device knows the offsets.
//   A_BT   c (m, n) = a (m, k) b[g]'       b (groups, n, k)      m counts the rows
//   A_B    c (m, n) = a (m, k) b[g]        b (groups, k, n)
//   AT_B   c[g] (m, n) += a' b             a (k, m), b (k, n)    k counts the rows, and c is fp32
// Typically there are 100,000 rows in 8 to 512 groups, and the other two sizes, multiples of 8, are 256 to 8,192.
//
// Tile plan: a block computes M x N of c, and each of its warps 64 columns of that. Stretches of K from a and b pass
// through STAGES places in shared memory, so that copies run ahead of the products, and from there through two sets of
// registers. One lane sums an element in the order of k, so the bits depend neither on the shape nor on other rows.
#pragma once
#include "matmul.cuh"
#include "tiles.cuh"

template <int M_, int N_, int K_, int WARP_M_, int STAGES_, int RESIDENT_> struct Shape {
    static constexpr int M = M_, N = N_, K = K_, WARP_M = WARP_M_, WARP_N = 64, STAGES = STAGES_;
    static constexpr int RESIDENT = RESIDENT_; // blocks for which an SM has the registers
    static constexpr int THREADS = M / WARP_M * (N / WARP_N) * WARP, STAGE = (M + N) * K * 2, SHARED = STAGES * STAGE;
    static_assert(K % 32 == 0, "a stretch is an even number of products deep, one for each set of registers");
};
using Large = Shape<128, 256, 64, 64, 3, 1>;  // the fewest bytes for each FLOP
using Medium = Shape<128, 128, 32, 64, 3, 2>; // two share an SM, so one's epilogue hides behind the other's products
using Small = Shape<64, 128, 32, 32, 4, 3>;   // for experts with few rows, or too few tiles to fill the card

enum Method { CUBLAS_LOOP, SMALL_TILES, MEDIUM_TILES, LARGE_TILES };

// For `groups` results of m x n, each k deep, were the rows spread evenly. Nothing hides a large tile's epilogue, so it
// needs a long sum before it, and must not be one that waits for loads of its own.
static Method choose_tiles(size_t m, size_t n, size_t k, size_t groups, bool epilogue_loads = false) {
    auto tiles = [&](size_t M, size_t N) { return groups * ceil_div(m, M) * ceil_div(n, N); };
    if (m <= Small::M || tiles(Medium::M, Medium::N) < gpu.card.sms) return SMALL_TILES;
    bool fits = Large::SHARED <= gpu.card.shared, no_waste = round_up(n, Large::N) == round_up(n, Medium::N);
    bool worth_it = k >= 1024 && !epilogue_loads;
    return fits && no_waste && worth_it && tiles(Large::M, Large::N) >= 2 * gpu.card.sms ? LARGE_TILES : MEDIUM_TILES;
}

struct Gemm {
    void *c;
    const bf16 *a, *b;
    int m, n, k;                // the one that counts the rows may be an upper bound
    const int *a_rows, *b_rows; // if set, row r is a[a_rows[r]]; under AT_B, b's rows may be gathered instead
    const int *offsets;         // and after them, the groups from the largest down
    int groups;
};

// An epilogue is handed eight adjacent elements of c, in bf16, by each lane of a warp; a quad has 32 columns of a row.
// A lane that is not `inside` c must not write. What else an epilogue needs from memory it fetches apart, always from a
// place inside, so that those loads can start early.
struct NoEpilogue {
    static constexpr bool PAIRED = false;   // if so, it gets the same columns of both halves of c
    static constexpr bool REPLACES = false; // if so, c is its to write
    __device__ int fetch(size_t /*row*/, int /*col*/) const { return 0; }
    __device__ void operator()(size_t /*row*/, int /*col*/, bool /*inside*/, int /*fetched*/, Eight /*c*/,
                               Eight /*second half*/) const {}
};

// ---------------------------------------------------------------------------------------------------------------------
// The tile scheduler

struct Work {
    int group, row, col; // the tile's corner in c
    int first, end;      // the group's rows
};

// Column tiles come first, so that blocks that run together share their rows and their group's weights in L2.
// Were a group's first row tile numbered offsets[g] / M + g, each group would have room for its own, with at most one
// to spare. So no prefix sum is needed: a block counts the groups that begin at or before it, and a spare one leaves.
// Under AT_B a block takes as long as its group is large, so the largest go first and the small ones fill in.
template <GemmForm FORM, class S> DEVICE bool find_work(Work &w, const Gemm &g) {
    int across = (g.n + S::N - 1) / S::N, down = (g.m + S::M - 1) / S::M, tile = blockIdx.x / across, begun = 0;
    for (int i = lane(); FORM != AT_B && i < g.groups; i += WARP) begun += g.offsets[i] / S::M + i <= tile;
    w.group = FORM == AT_B ? g.offsets[g.groups + 1 + tile / down] : __reduce_add_sync(ALL_LANES, begun) - 1;
    w.first = g.offsets[w.group], w.end = g.offsets[w.group + 1];
    w.col = blockIdx.x % across * S::N;
    w.row = FORM == AT_B ? tile % down * S::M : w.first + (tile - w.first / S::M - w.group) * S::M;
    return (FORM == AT_B ? w.first : w.row) < w.end;
}

template <GemmForm FORM, class S> static size_t count_blocks(const Gemm &g) {
    return (FORM == AT_B ? g.groups * ceil_div(g.m, S::M) : g.m / S::M + g.groups) * ceil_div(g.n, S::N);
}

// ---------------------------------------------------------------------------------------------------------------------
// The kernel

// A block's view of a and b: how each stretch of k gets into a stage, and from there into registers.
template <GemmForm FORM, class S, bool PAIRED> struct Operands {
    using A = std::conditional_t<FORM == AT_B, Tile<S::K, S::M>, Tile<S::M, S::K>>;
    using B = std::conditional_t<FORM == A_BT, Tile<S::N, S::K>, Tile<S::K, S::N>>;
    static constexpr int THREADS = S::THREADS, OWN = A::template rows_each<THREADS>;
    static_assert(FORM != AT_B || OWN == B::template rows_each<THREADS>, "a thread has the same rows of a and b");

    const Gemm &g;
    const Work &w;
    int source[OWN]; // where this thread's gathered rows are

    // Under AT_B the rows change with k, and are looked up a stretch early so that no copy waits for its address.
    __device__ __forceinline__ void look_up(int first) {
        const int *rows = g.a_rows ? g.a_rows : g.b_rows;
        UNROLLED for (int i = 0; i < OWN; i++) {
            int row = first + A::template own_row<THREADS>(i);
            source[i] = row >= w.end ? -1 : rows ? rows[row] : row;
        }
    }

    // A warp's 64 columns are, if PAIRED, 32 from the first half of c and the same 32 from the second.
    __device__ __forceinline__ int weight_row(int n) const {
        if (!PAIRED) return w.col + n < g.n ? w.col + n : -1;
        int col = w.col / 2 + n / 64 * 32 + n % 32;
        return col < g.n / 2 ? col + n / 32 % 2 * (g.n / 2) : -1;
    }

    __device__ __forceinline__ void fetch(uint32_t stage, int k) {
        const A a{stage};
        const B b{stage + A::BYTES};
        auto b_row = [](int i) { return B::template own_row<THREADS>(i); };
        if constexpr (FORM == AT_B) {
            auto plain = [&](int i) { return w.first + k + b_row(i) < w.end ? w.first + k + b_row(i) : -1; };
            a.template fill<THREADS>(
                g.a, g.m, [&](int i) { return g.a_rows ? source[i] : plain(i); }, w.row, g.m);
            b.template fill<THREADS>(
                g.b, g.n, [&](int i) { return g.b_rows ? source[i] : plain(i); }, w.col, g.n);
            look_up(w.first + k + S::K);
        } else {
            const bf16 *weights = g.b + (size_t)w.group * g.n * g.k;
            auto k_row = [&](int i) { return k + b_row(i) < g.k ? k + b_row(i) : -1; };
            a.template fill<THREADS>(
                g.a, g.k, [&](int i) { return source[i]; }, k, g.k);
            if (FORM == A_B) b.template fill<THREADS>(weights, g.n, k_row, w.col, g.n);
            else
                b.template fill<THREADS>(
                    weights, g.k, [&](int i) { return weight_row(b_row(i)); }, k, g.k);
        }
    }

    DEVICE Fragment a(uint32_t stage, int m, int k) {
        return FORM == AT_B ? A{stage}.a_down(m, k) : A{stage}.a_along(m, k);
    }
    DEVICE Fragment b(uint32_t stage, int n, int k) {
        return FORM == A_BT ? B{stage + A::BYTES}.b_along(n, k) : B{stage + A::BYTES}.b_down(n, k);
    }
};

// Sums whose corner is (row, col) go to c, and to the epilogue.
template <class Epilogue, int ROWS>
DEVICE void finish_rows(const Sums<ROWS, 64> &sums, const Gemm &g, const Epilogue &epilogue, int row, int end,
                        int col) {
    constexpr int HALVES = Epilogue::PAIRED ? 2 : 1, ACROSS = 2 / HALVES, STEPS = ROWS / 8 * ACROSS, AHEAD = 4;
    const int width = g.n / HALVES;
    auto row_of = [&](int step) { return row + sums.row(step / ACROSS); };
    auto col_of = [&](int step) { return col / HALVES + step % ACROSS * 32 + sums.eighth(); };
    auto fetch = [&](int step) { return epilogue.fetch(min(row_of(step), end - 1), min(col_of(step), width - 8)); };
    decltype(fetch(0)) fetched[STEPS];
    UNROLLED for (int step = 0; step < AHEAD; step++) fetched[step] = fetch(step);
    UNROLLED for (int step = 0; step < STEPS; step++) {
        if (step + AHEAD < STEPS) fetched[step + AHEAD] = fetch(step + AHEAD);
        const int r = row_of(step), c = col_of(step);
        const bool inside = r < end && c < width;
        uint4 x[HALVES];
        UNROLLED for (int half = 0; half < HALVES; half++) {
            x[half] = sums.eight(step / ACROSS, (step % ACROSS + half) * 32);
            if (inside && !Epilogue::REPLACES) store((bf16 *)g.c + (size_t)r * g.n + half * width + c, x[half]);
        }
        epilogue(r, c, inside, fetched[step], widen(x[0]), widen(x[HALVES - 1]));
    }
}

// A row's loads all come before its stores, or each would wait for the one before.
template <int ROWS>
DEVICE void add_to_gradient(const Sums<ROWS, 64> &sums, const Gemm &g, int group, int row, int col) {
    UNROLLED for (int i = 0; i < sums.I; i++) {
        float *c = (float *)g.c + ((size_t)group * g.m + row + sums.row(i)) * g.n + col;
        auto inside = [&](int j) { return row + sums.row(i) < g.m && col + sums.col(j) < g.n; };
        float2 old[Sums<ROWS, 64>::J / 2];
        UNROLLED for (int j = 0; j < sums.J; j += 2) old[j / 2] = inside(j) ? *(float2 *)(c + sums.col(j)) : float2{};
        UNROLLED for (int j = 0; j < sums.J; j += 2) {
            if (inside(j)) store(c + sums.col(j), old[j / 2].x + sums.at[i][j], old[j / 2].y + sums.at[i][j + 1]);
        }
    }
}

template <GemmForm FORM, class S, class Epilogue>
static __global__ __launch_bounds__(S::THREADS, S::RESIDENT) void grouped_gemm_kernel(Gemm g, Epilogue epilogue) {
    Work w;
    if (!find_work<FORM, S>(w, g)) return;
    const int depth = FORM == AT_B ? w.end - w.first : g.k;
    const int m = warp() / (S::N / S::WARP_N) * S::WARP_M, n = warp() % (S::N / S::WARP_N) * S::WARP_N;
    const uint32_t first_stage = shared_address(shared_memory);

    Operands<FORM, S, Epilogue::PAIRED> operands{g, w};
    operands.look_up(FORM == AT_B ? w.first : w.row);
    auto fetch = [&](uint32_t stage, int k) { // past the end it copies zeros, so that the loop has no branch
        operands.fetch(stage, k);
        commit_copies();
    };
    Fragment a[2][S::WARP_M / 16], b[2][S::WARP_N / 16];
    auto read = [&](int set, uint32_t stage, int k) {
        UNROLLED for (int i = 0; i < S::WARP_M / 16; i++) a[set][i] = operands.a(stage, m + 16 * i, k);
        UNROLLED for (int j = 0; j < S::WARP_N / 16; j++) b[set][j] = operands.b(stage, n + 16 * j, k);
    };

    Sums<S::WARP_M, S::WARP_N> sums = {};
    UNROLLED for (int s = 0; s < S::STAGES - 1; s++) fetch(first_stage + s * S::STAGE, s * S::K);
    uint32_t stage = first_stage, spare = first_stage + (S::STAGES - 1) * S::STAGE;
    wait_for_copies<S::STAGES - 2>();
    read(0, stage, 0);
#pragma unroll 1
    for (int k = 0; k < depth; k += S::K) {
        UNROLLED for (int step = 0; step < S::K / 16; step++) {
            if (step == S::K / 16 - 1) { // every warp has read this stage out, and the next has landed
                wait_for_copies<S::STAGES - 2>();
                spare = stage;
                stage = stage + S::STAGE == first_stage + S::SHARED ? first_stage : stage + S::STAGE;
            }
            read((step + 1) % 2, stage, (step + 1) * 16 % S::K);
            if (step == 0) fetch(spare, k + (S::STAGES - 1) * S::K);
            UNROLLED for (int i = 0; i < S::WARP_M / 16; i++) {
                UNROLLED for (int j = 0; j < S::WARP_N / 16; j++) {
                    sums.add_product(16 * i, 16 * j, a[step % 2][i], b[step % 2][j]);
                }
            }
        }
    }
    wait_for_copies<0>();
    if constexpr (FORM == AT_B) add_to_gradient(sums, g, w.group, w.row + m, w.col + n);
    else finish_rows(sums, g, epilogue, w.row + m, w.end, w.col + n);
}

template <GemmForm FORM, class S, class Epilogue> static void launch_tiles(const Gemm &g, Epilogue epilogue) {
    launch_with_shared(grouped_gemm_kernel<FORM, S, Epilogue>, count_blocks<FORM, S>(g), S::THREADS, S::SHARED, g,
                       epilogue);
}

template <GemmForm FORM, class Epilogue> static void tiled_gemm(Method method, const Gemm &g, Epilogue epilogue) {
    if (!g.m || !g.k) return;
    if (method == LARGE_TILES) launch_tiles<FORM, Large>(g, epilogue);
    else if (method == MEDIUM_TILES) launch_tiles<FORM, Medium>(g, epilogue);
    else launch_tiles<FORM, Small>(g, epilogue);
    timing.flops += 2. * g.m * g.n * g.k;
}

// ---------------------------------------------------------------------------------------------------------------------
// The same by cuBLAS, a group at a time: for dense MLPs, and as the baseline and fallback of --gemm cublas

// A quad for each 32 columns of a row.
template <class Epilogue> static __global__ void epilogue_kernel(Epilogue epilogue, const bf16 *c, size_t m, int n) {
    const int width = Epilogue::PAIRED ? n / 2 : n, threads = (width + 31) / 32 * 4;
    size_t row = min(grid_thread() / threads, m - 1);
    int col = grid_thread() % threads * 8;
    bool inside = grid_thread() < m * threads && col < width;
    const bf16 *at = c + row * n + (col = min(col, width - 8));
    const uint4 first = load_if(inside, at), second = load_if(inside && Epilogue::PAIRED, at + width);
    epilogue(row, col, inside, epilogue.fetch(row, col), widen(first), widen(second));
}

// Here the offsets are on the host, the count of rows is exact, and gathered rows are copied to `scratch` first.
template <GemmForm FORM, class Epilogue> static void looped_gemm(Gemm g, Epilogue epilogue, bf16 *scratch) {
    const size_t m = g.m, n = g.n, k = g.k;
    if (g.a_rows) combine(scratch, gathered(g.a, g.a_rows), FORM == AT_B ? k : m, FORM == AT_B ? m : k), g.a = scratch;
    if (g.b_rows) combine(scratch, gathered(g.b, g.b_rows), k, n), g.b = scratch;
    for (int i = 0; i < g.groups; i++) {
        size_t first = g.offsets[i], rows = g.offsets[i + 1] - first;
        if (FORM == AT_B) matmul(FORM, (float *)g.c + i * m * n, true, g.a + first * m, g.b + first * n, m, n, rows);
        else matmul(FORM, (bf16 *)g.c + first * n, false, g.a + first * k, g.b + i * n * k, rows, n, k);
    }
    if constexpr (!std::is_same_v<Epilogue, NoEpilogue>) {
        size_t threads = m * ceil_div(Epilogue::PAIRED ? n / 2 : n, 32) * 4;
        launch(epilogue_kernel<Epilogue>, ceil_div(threads, BLOCK), BLOCK, epilogue, g.c, m, n);
    }
}
