// Causal grouped-query attention on the tensor cores. train_moe.c has the equations, and train_moe.cu the legend.
//
// It follows FlashAttention-2 (Dao 2023): the T x T scores never leave the registers, and backward computes them again.
//
// Tile plan: a block of four warps takes ROWS positions of one side (queries or keys) of one head, which stay resident
// in shared memory. The other side is streamed past them, SPAN positions at a time, through two stages. Each warp has
// a quarter of the resident rows. FlashAttention adds up dq with atomics. So that a run repeats exactly, backward here
// takes two passes instead: one with the keys resident, for dk and dv, and one with the queries resident, for dq. The
// scores' gradient dS is either computed in both, or stored by the first for the second.
//
// If a sequence is several documents, a query sees only the keys of its own. Spans that are hidden from a whole block
// are never fetched, those hidden from a whole warp are not multiplied, and only those on a border are masked.
#pragma once
#include "moe/base/base.h"
#include "moe/cuda/card.cuh"
#include "moe/cuda/tiles.cuh"
#include "moe/cuda/vectors.cuh"
#include "moe/model/gpu_sizes.h"
#include <float.h>
#include <type_traits>

// One of q, k and v, or its gradient, as (B, T, heads, size of a head). A token's heads are adjacent, and `pitch`
// elements from the next token's, so several tensors may be parts of one buffer.
template <class T> struct Heads {
    T *at;
    int pitch;

    // Returns the address of a channel, counted over all of a token's heads.
    __device__ __forceinline__ T *of(size_t token, int channel) const { return at + token * pitch + channel; }
};

struct Attention {
    Heads<const bf16> q, k, v;
    Heads<bf16> out;
    float *lse; // (B, heads, padded T) log2 of each softmax's denominator
    int T, heads, kv_heads;
    int qk_dim, v_dim;    // the size of a head of q and k, and of a head of v and out
    float scale;          // of the scores
    const int *positions; // (B, T) each token's place in its document, or null if each sequence is one

    // Only backward has these.
    Heads<const bf16> dout;
    Heads<bf16> dq, dk, dv;
    float *delta;  // (B, heads, padded T) scratch: each query's sum(dout * out)
    bf16 *dscores; // (B, heads, padded T keys, padded T queries) scratch for dS.T, or null to recompute dS

    int B; // launch_pass sets this

    // Returns the first key that query t sees, in the sequence that begins at `token`. It never falls as t rises.
    __device__ __forceinline__ int document_start(size_t token, int t) const {
        t = min(t, T - 1);
        return positions ? max(t - positions[token + t], 0) : 0;
    }
};

// Calls f with the size of a head of q and k, as a compile-time constant. gpu_head_problem in moe/model/cuda_api.h
// refuses every other size.
template <class F> static void with_head_dim(size_t D, F f) {
    if (D == 32) f(std::integral_constant<int, 32>());
    else if (D == 64) f(std::integral_constant<int, 64>());
    else if (D == 128) f(std::integral_constant<int, 128>());
    else if (D == 48) f(std::integral_constant<int, 48>());
    else if (D == 96) f(std::integral_constant<int, 96>());
    else f(std::integral_constant<int, 192>());
}

// The size of a head of v that goes with it. The last three are latent attention's, whose q and k are half as wide
// again as its v.
template <int D> constexpr int V_DIM = D % 3 ? D : D / 3 * 2;

constexpr int ATTENTION_THREADS = 4 * WARP;

// ROWS positions of one head. Heads of 48 and 96 lie in the next wider Tile, whose last columns no product reads.
template <int ROWS, int WIDTH_> struct HeadTile : Tile<ROWS, WIDTH_ == 32 ? 32 : (WIDTH_ + 63) / 64 * 64> {
    static constexpr int WIDTH = WIDTH_;
};

// The tiles and products of one pass over the scores. A block has RESIDENT_TILES tiles of ROWS positions. Each of its
// two stages has two tiles of SPAN positions, and two floats for each of those positions. Of two tiles, the first has
// q or k and is D wide, and the second has dout or v and is DV wide.
template <int D_, int ROWS_, int SPAN_, int RESIDENT_TILES> struct Pass {
    static constexpr int D = D_, DV = V_DIM<D>, ROWS = ROWS_, SPAN = SPAN_;
    static constexpr int WARP_ROWS = ROWS / 4;
    template <int WIDTH> using Resident = HeadTile<ROWS, WIDTH>;
    template <int WIDTH> using Streamed = HeadTile<SPAN, WIDTH>;
    using Scores = Accumulator<WARP_ROWS, SPAN>;
    template <int WIDTH> using Result = Accumulator<WARP_ROWS, (WIDTH + 31) / 32 * 32>; // it is stored 32 at a time
    static constexpr int RESIDENT =
        (RESIDENT_TILES > 0) * Resident<D>::BYTES + (RESIDENT_TILES > 1) * Resident<DV>::BYTES;
    static constexpr int STREAMED = Streamed<D>::BYTES + Streamed<DV>::BYTES;
    static constexpr int STAGE = STREAMED + 2 * SPAN * 4;
    static constexpr int SHARED = RESIDENT + 2 * STAGE;
    static_assert(SHARED <= 99 << 10, "the least that a block may have on any of our cards");
    static_assert(128 % ROWS == 0 && ROWS % SPAN == 0, "tiles end where the padding does");
    static_assert(D % 16 == 0 && DV % 32 == 0, "a product takes 16 channels at a time, and delta a whole quad");

    DEVICE Resident<D> resident_qk() { return {{shared_address(shared_memory)}}; }
    DEVICE Resident<DV> resident_v() { return {{shared_address(shared_memory) + Resident<D>::BYTES}}; }
    DEVICE char *stage(int step) { return shared_memory + RESIDENT + step % 2 * STAGE; }
    DEVICE Streamed<D> streamed_qk(int step) { return {{shared_address(stage(step))}}; }
    DEVICE Streamed<DV> streamed_v(int step) { return {{shared_address(stage(step)) + Streamed<D>::BYTES}}; }
    DEVICE float *per_query(int step, int i) { return (float *)(stage(step) + STREAMED) + i * SPAN; }

    // The warp's rows of a resident tile, loaded into registers once.
    template <int WIDTH> struct InRegisters {
        Fragment at[WARP_ROWS / 16][WIDTH / 16];

        __device__ __forceinline__ explicit InRegisters(Resident<WIDTH> x) {
            UNROLLED for (int m = 0; m < WARP_ROWS; m += 16) {
                UNROLLED for (int d = 0; d < WIDTH; d += 16) at[m / 16][d / 16] = fragment(x, m, d);
            }
        }
    };
    template <int WIDTH> DEVICE Fragment fragment(Resident<WIDTH> x, int m, int d) {
        return x.a_k_major(warp() * WARP_ROWS + m, d);
    }
    template <int WIDTH> DEVICE Fragment fragment(const InRegisters<WIDTH> &x, int m, int d) {
        return x.at[m / 16][d / 16];
    }

    // Returns x @ y.T for the warp's rows of x, which is either Resident or InRegisters.
    template <class Rows, int WIDTH> DEVICE Scores products(const Rows &x, Streamed<WIDTH> y) {
        Scores s = {};
        UNROLLED for (int d = 0; d < WIDTH; d += 16) {
            Fragment a[WARP_ROWS / 16];
            UNROLLED for (int m = 0; m < WARP_ROWS; m += 16) a[m / 16] = fragment(x, m, d);
            UNROLLED for (int n = 0; n < SPAN; n += 16) {
                Fragment b = y.b_k_major(n, d);
                UNROLLED for (int m = 0; m < WARP_ROWS; m += 16) s.add_product(m, n, a[m / 16], b);
            }
        }
        return s;
    }

    // sum += s @ y, where s(m, k) returns the 16 x 16 block of s whose corner is (m, k).
    template <class Blocks, int WIDTH> DEVICE void accumulate_blocks(Result<WIDTH> &sum, Blocks s, Streamed<WIDTH> y) {
        UNROLLED for (int k = 0; k < SPAN; k += 16) {
            Fragment a[WARP_ROWS / 16];
            UNROLLED for (int m = 0; m < WARP_ROWS; m += 16) a[m / 16] = s(m, k);
            UNROLLED for (int d = 0; d < WIDTH; d += 16) {
                Fragment b = y.b_mn_major(d, k);
                UNROLLED for (int m = 0; m < WARP_ROWS; m += 16) sum.add_product(m, d, a[m / 16], b);
            }
        }
    }

    template <int WIDTH> DEVICE void accumulate(Result<WIDTH> &sum, const Scores &s, Streamed<WIDTH> y) {
        auto block = [&](int m, int k) { return s.as_a(m, k); };
        accumulate_blocks(sum, block, y);
    }

    // Starts copying one head of one sequence into a tile, from position `first` on. Positions from T on are zeros.
    template <class AnyTile> DEVICE void fetch(AnyTile tile, const bf16 *head, int pitch, int first, int T) {
        auto position = [&](int i) {
            int t = first + AnyTile::template own_row<ATTENTION_THREADS>(i);
            return t < T ? t : -1;
        };
        tile.template fill<ATTENTION_THREADS>(head, pitch, position, 0, AnyTile::WIDTH);
    }

    // Stores a warp's result to one head of one sequence, from position `first` on.
    template <int WIDTH> DEVICE void put(bf16 *head, size_t pitch, const Result<WIDTH> &sum, int first, int T) {
        UNROLLED for (int i = 0; i < sum.I; i++) {
            UNROLLED for (int d = 0; d < WIDTH; d += 32) {
                const uint4 x = sum.vec8(i, d);
                const bool in_head = d + 32 <= WIDTH || d + sum.vec8_col() < WIDTH;
                if (in_head && first + sum.row(i) < T)
                    store(head + (first + sum.row(i)) * pitch + d + sum.vec8_col(), x);
            }
        }
    }
};

// With these sizes the compiler spills no register, and two blocks fit on an SM of an A100. For heads of 32, 64 and 128
// they are the largest such.
template <int D> using ForwardPass = Pass<D, (D > 128 ? 64 : 128), (D > 96 ? 32 : 64), 1>;
template <int D> using QueryPass = Pass<D, (D > 64 ? 64 : 128), (D == 32 ? 64 : 32), 2>;
template <int D> using KeyPass = Pass<D, (D == 32 ? 128 : 64), (D == 48 || D == 64 ? 64 : 32), 2>;
using StoredPass = Pass<STORED_HEAD_DIM, 128, 32, 0>;

template <class P, int WIDTH> using ResultOf = typename P::template Result<WIDTH>;

// The order of the blocks. A task is one block's work, and under the causal mask some are far longer than others. The
// heads of all sequences are cut into sections, and the grid is (heads of a section, tasks of a head, sections). The
// card starts blocks in that order. So within a section, the longest tasks of all its heads come first, and the
// shortest fill in at the end. And the blocks that stream the same head run at about the same time, so they share it in
// L2. The last section may have a few heads too many, whose blocks return at once.
DEVICE int head_of_block() { return blockIdx.z * gridDim.x + blockIdx.x; } // counted over all sequences

// The task of a block whose queries are resident. The last queries see the most keys, so their blocks come first.
template <class P> struct QueryTask {
    const Attention &a;
    const int head = head_of_block();
    const int h = head % a.heads;                             // the head's number within its sequence
    const int kv_head = h / (a.heads / a.kv_heads);           // the head of k and v that it reads
    const int first = (gridDim.y - 1 - blockIdx.y) * P::ROWS; // the block's first query
    const int warp_first = first + warp() * P::WARP_ROWS;     // the warp's first query
    const int spans = (min(first + P::ROWS, a.T) + P::SPAN - 1) / P::SPAN;
    const size_t token = (size_t)(head / a.heads) * a.T; // the sequence's first token

    __device__ __forceinline__ int first_span() const { return a.document_start(token, first) / P::SPAN; }

    __device__ __forceinline__ bool sees(int span) const {
        if (a.positions && (span + 1) * P::SPAN <= a.document_start(token, warp_first)) return false;
        return span * P::SPAN < warp_first + P::WARP_ROWS;
    }

    __device__ __forceinline__ void fetch_keys(int span) const {
        const int key = span * P::SPAN;
        P::fetch(P::streamed_qk(span), a.k.of(token + key, kv_head * P::D), a.k.pitch, 0, a.T - key);
        P::fetch(P::streamed_v(span), a.v.of(token + key, kv_head * P::DV), a.v.pitch, 0, a.T - key);
        commit_copies();
    }

    // Starts copying the queries, and the first span of keys.
    __device__ __forceinline__ void fetch_first() const {
        P::fetch(P::resident_qk(), a.q.of(token, h * P::D), a.q.pitch, first, a.T);
        fetch_keys(first_span());
    }

    // Calls step(k, v, first key) for each span of keys that this warp's queries can see.
    template <class Step> __device__ __forceinline__ void stream_keys(Step step) const {
#pragma unroll 1
        for (int span = first_span(); span < spans; span++) {
            wait_for_copies<0>();
            if (span + 1 < spans) fetch_keys(span + 1);
            if (sees(span)) step(P::streamed_qk(span), P::streamed_v(span), span * P::SPAN);
        }
    }

    // Returns q @ k.T, with the causal mask applied, and that of the documents.
    template <class Rows>
    __device__ __forceinline__ typename P::Scores scores(const Rows &q, HeadTile<P::SPAN, P::D> k, int key) const {
        auto s = P::products(q, k);
        if (key + P::SPAN - 1 > warp_first)
            s.each([&](int i, int j) { s.at[i][j] = key - warp_first + s.col(j) > s.row(i) ? -INFINITY : s.at[i][j]; });
        if (a.positions && key < a.document_start(token, warp_first + P::WARP_ROWS - 1)) {
            UNROLLED for (int i = 0; i < s.I; i++) {
                const int hidden = a.document_start(token, warp_first + s.row(i)) - key;
                UNROLLED for (int j = 0; j < s.J; j++) s.at[i][j] = s.col(j) < hidden ? -INFINITY : s.at[i][j];
            }
        }
        return s;
    }

    __device__ __forceinline__ void put_dq(ResultOf<P, P::D> &dq) const {
        dq.each([&](int i, int j) { dq.at[i][j] *= a.scale; });
        P::template put<P::D>(a.dq.of(token, h * P::D), a.dq.pitch, dq, warp_first, a.T);
    }
};

// This is an online softmax: when a later span raises a query's maximum score, what the query has summed so far is
// rescaled. Any value near the maximum would do as well. So as in FlashAttention-4, row_max moves only when a score
// passes it by a factor of 2^8, and most spans need no rescaling. Scores are scaled to base 2, for fast_exp2.
template <class P>
static __global__ __launch_bounds__(ATTENTION_THREADS, 2) void attention_forward_kernel(Attention a) {
    constexpr float MARGIN = 8;
    if (head_of_block() >= a.B * a.heads) return;
    const QueryTask<P> task = {.a = a};
    const float scale = a.scale * LOG2_E;
    ResultOf<P, P::DV> out = {};
    float row_max[P::Scores::I];
    float row_sum[P::Scores::I] = {};               // this lane's part of each softmax's denominator
    UNROLLED for (float &t : row_max) t = -FLT_MAX; // finite, since a query may see nothing of its first span

    task.fetch_first();
    task.stream_keys([&](auto k, auto v, int key) {
        auto p = task.scores(P::resident_qk(), k, key);
        auto own_max = [&](int i) {
            float best = p.at[i][0];
            UNROLLED for (float s : p.at[i]) best = fmaxf(best, s);
            return best * scale;
        };
        bool needs_rescale = false;
        UNROLLED for (int i = 0; i < p.I; i++) needs_rescale |= own_max(i) > row_max[i] + MARGIN;
        if (__any_sync(ALL_LANES, needs_rescale)) {
            UNROLLED for (int i = 0; i < p.I; i++) {
                const float highest = lanes_max(own_max(i), 4);
                const float new_max = highest > row_max[i] + MARGIN ? highest : row_max[i];
                const float rescale = fast_exp2(row_max[i] - new_max);
                row_max[i] = new_max;
                row_sum[i] *= rescale;
                UNROLLED for (float &sum : out.at[i]) sum *= rescale;
            }
        }
        p.each([&](int i, int j) {
            p.at[i][j] = fast_exp2(p.at[i][j] * scale - row_max[i]);
            row_sum[i] += p.at[i][j];
        });
        P::accumulate(out, p, v);
    });

    UNROLLED for (int i = 0; i < out.I; i++) {
        float sum = quad_sum(row_sum[i]);
        float inverse = 1 / sum;
        UNROLLED for (float &x : out.at[i]) x *= inverse;
        if (lane() % 4 == 0)
            a.lse[task.head * padded_length(a.T) + task.warp_first + out.row(i)] = row_max[i] + log2f(sum);
    }
    P::template put<P::DV>(a.out.of(task.token, task.h * P::DV), a.out.pitch, out, task.warp_first, a.T);
}

// ---------------------------------------------------------------------------------------------------------------------
// Backward recomputes P from lse. With dP = dout @ v.T and delta = sum(dout * out), the scores' gradient is
// dS = P * (dP - delta). The scores' scale is applied last, to dq and dk.

// Computes delta. A thread takes eight channels of one head at one position, up to the padded length.
template <int DV> static __global__ void attention_delta_kernel(Attention a) {
    constexpr int LANES = DV / 8;
    const int padded = padded_length(a.T);
    const int t = blockIdx.x % (padded * LANES / BLOCK) * (BLOCK / LANES) + threadIdx.x / LANES;
    const size_t head = blockIdx.x / (padded * LANES / BLOCK);
    const size_t token = head / a.heads * a.T + t;
    const int channel = head % a.heads * DV + threadIdx.x % LANES * 8;
    const uint4 dout = load_if(t < a.T, a.dout.of(token, channel));
    const uint4 out = load_if(t < a.T, a.out.of(token, channel));
    const float delta = lanes_sum<LANES>(dot(widen(dout), widen(out)));
    if (threadIdx.x % LANES == 0) a.delta[head * padded + t] = delta;
}

// The first pass, with the keys resident: dk = dS.T @ q and dv = P.T @ dout, summed over the query heads that share
// them. The first keys are seen by the most queries, so their blocks come first. If STORES, it also stores dS.T.
template <class P, bool STORES>
static __global__ __launch_bounds__(ATTENTION_THREADS, 2) void attention_backward_kv_kernel(Attention a) {
    if (head_of_block() >= a.B * a.kv_heads) return;
    const int b = head_of_block() / a.kv_heads;
    const int kv_head = head_of_block() % a.kv_heads;
    const int share = a.heads / a.kv_heads; // the query heads that share one k and v
    const int first = blockIdx.y * P::ROWS;
    // The shuffle tells ptxas that the lanes agree, so that it keeps what follows from warp_first in uniform registers.
    const int warp_first = first + __shfl_sync(ALL_LANES, warp(), 0) * P::WARP_ROWS;
    const size_t token = (size_t)b * a.T;
    const float scale = a.scale * LOG2_E;

    // The queries from `end` on are in later documents than all of the block's keys.
    int end = a.positions ? min(first + P::ROWS, a.T) : a.T;
    while (end < a.T && a.document_start(token, end) < first + P::ROWS) end = min(end + P::SPAN, a.T);

    // A step is one span of queries of head h.
    auto fetch = [&](int step, int h, int query) {
        P::fetch(P::streamed_qk(step), a.q.of(token + query, h * P::D), a.q.pitch, 0, a.T - query);
        P::fetch(P::streamed_v(step), a.dout.of(token + query, h * P::DV), a.dout.pitch, 0, a.T - query);
        if (const int i = 4 * lane(); warp() < 2 && i < P::SPAN)
            copy_async(shared_address(P::per_query(step, warp()) + i),
                       (warp() ? a.delta : a.lse) + ((size_t)b * a.heads + h) * padded_length(a.T) + query + i);
        commit_copies();
    };
    P::fetch(P::resident_qk(), a.k.of(token, kv_head * P::D), a.k.pitch, first, a.T);
    P::fetch(P::resident_v(), a.v.of(token, kv_head * P::DV), a.v.pitch, first, a.T);
    int next_h = kv_head * share;
    int next_query = first;
    fetch(0, next_h, next_query);

    ResultOf<P, P::D> dk = {};
    ResultOf<P, P::DV> dv = {};
#pragma unroll 1
    for (int step = 0; next_h < (kv_head + 1) * share; step++) {
        const int h = next_h;
        const int query = next_query;
        next_query = query + P::SPAN < end ? query + P::SPAN : first;
        next_h += next_query == first;
        wait_for_copies<0>();
        if (next_h < (kv_head + 1) * share) fetch(step + 1, next_h, next_query);
        if (query + P::SPAN <= warp_first) continue;
        if (a.positions && a.document_start(token, query) >= warp_first + P::WARP_ROWS) continue;
        const auto q = P::streamed_qk(step);
        const auto dout = P::streamed_v(step);
        const float *lse = P::per_query(step, 0);
        const float *delta = P::per_query(step, 1);
        auto p = P::products(P::resident_qk(), q); // the keys are the rows, so this becomes P.T
        if (query < warp_first + P::WARP_ROWS - 1)
            p.each(
                [&](int i, int j) { p.at[i][j] = p.row(i) > query - warp_first + p.col(j) ? -INFINITY : p.at[i][j]; });
        if (a.positions && warp_first < a.document_start(token, query + P::SPAN - 1)) {
            UNROLLED for (int j = 0; j < p.J; j++) {
                const int hidden = a.document_start(token, query + p.col(j)) - warp_first;
                UNROLLED for (int i = 0; i < p.I; i++) p.at[i][j] = p.row(i) < hidden ? -INFINITY : p.at[i][j];
            }
        }
        p.each([&](int i, int j) { p.at[i][j] = fast_exp2(p.at[i][j] * scale - lse[p.col(j)]); });
        P::accumulate(dv, p, dout);
        auto ds = P::products(P::resident_v(), dout);
        p.each([&](int i, int j) { ds.at[i][j] = p.at[i][j] * (ds.at[i][j] - delta[p.col(j)]); });
        P::accumulate(dk, ds, q);
        if constexpr (STORES) { // dS has under 2^32 elements, so the index is 32 bits
            static_assert(P::SPAN == 32, "a quad stores a row");
            const unsigned padded = padded_length(a.T);
            const unsigned row = (b * a.heads + h) * padded + warp_first;
            UNROLLED for (int i = 0; i < ds.I; i++) {
                store(a.dscores + ((row + ds.row(i)) * padded + query + ds.vec8_col()), ds.vec8(i, 0));
            }
        }
    }
    dk.each([&](int i, int j) { dk.at[i][j] *= a.scale; });
    P::template put<P::D>(a.dk.of(token, kv_head * P::D), a.dk.pitch, dk, warp_first, a.T);
    P::template put<P::DV>(a.dv.of(token, kv_head * P::DV), a.dv.pitch, dv, warp_first, a.T);
}

// If a warp's rows of q and dout are few and short enough, the second pass keeps them in registers.
template <class P, int WIDTH>
using QueryRows = std::conditional_t<P::WARP_ROWS == 16 && P::D <= 128, typename P::template InRegisters<WIDTH>,
                                     HeadTile<P::ROWS, WIDTH>>;

// The second pass, with the queries resident: dq = dS @ k.
template <class P>
static __global__ __launch_bounds__(ATTENTION_THREADS, 2) void attention_backward_q_kernel(Attention a) {
    if (head_of_block() >= a.B * a.heads) return;
    const QueryTask<P> task = {.a = a};
    const float scale = a.scale * LOG2_E;
    ResultOf<P, P::D> dq = {};
    float lse[P::Scores::I], delta[P::Scores::I];
    P::fetch(P::resident_v(), a.dout.of(task.token, task.h * P::DV), a.dout.pitch, task.first, a.T);
    task.fetch_first();
    UNROLLED for (int i = 0; i < dq.I; i++) {
        const size_t at = task.head * padded_length(a.T) + task.warp_first + dq.row(i);
        lse[i] = a.lse[at];
        delta[i] = a.delta[at];
    }
    wait_for_copies<0>();
    const QueryRows<P, P::D> q(P::resident_qk());
    const QueryRows<P, P::DV> dout(P::resident_v());

    task.stream_keys([&](auto k, auto v, int key) {
        auto s = task.scores(q, k, key);
        auto ds = P::products(dout, v);
        s.each([&](int i, int j) { ds.at[i][j] = fast_exp2(s.at[i][j] * scale - lse[i]) * (ds.at[i][j] - delta[i]); });
        P::accumulate(dq, ds, k);
    });
    task.put_dq(dq);
}

// The second pass from a stored dS, which takes one product in place of three. dS comes from global memory and not from
// L2, so the pipeline has more stages.
constexpr int STORED_STAGES = 3;
constexpr int STORED_STAGE = StoredPass::STREAMED;

template <class P>
static __global__ __launch_bounds__(ATTENTION_THREADS, 2) void attention_stored_q_kernel(Attention a) {
    static_assert(P::ROWS == P::D, "a span of dS.T has the shape of a span of k");
    static_assert(P::WARP_ROWS == KeyPass<P::D>::SPAN, "a warp reads just what the keys' pass did not skip");
    if (head_of_block() >= a.B * a.heads) return;
    const QueryTask<P> task = {.a = a};
    const size_t padded = padded_length(a.T);
    auto tile = [](int span, int i) {
        using Span = HeadTile<P::SPAN, P::D>;
        return Span{{shared_address(shared_memory) + span % STORED_STAGES * STORED_STAGE + i * Span::BYTES}};
    };
    auto fetch = [&](int span) {
        if (span < task.spans) {
            P::fetch(tile(span, 0), a.k.of(task.token, task.kv_head * P::D), a.k.pitch, span * P::SPAN, a.T);
            P::fetch(tile(span, 1), a.dscores + task.head * padded * padded + task.first, padded, span * P::SPAN, a.T);
        }
        commit_copies();
    };

    ResultOf<P, P::D> dq = {};
    for (int span = 0; span < STORED_STAGES - 1; span++) fetch(span);
#pragma unroll 1
    for (int span = 0; span < task.spans; span++) {
        wait_for_copies<STORED_STAGES - 2>();
        fetch(span + STORED_STAGES - 1);
        auto ds = [&](int m, int k) { return tile(span, 1).a_mn_major(warp() * P::WARP_ROWS + m, k); };
        if (task.sees(span)) P::accumulate_blocks(dq, ds, tile(span, 0));
    }
    task.put_dq(dq);
}

// ---------------------------------------------------------------------------------------------------------------------
// Launching

// A section has enough heads to stream 40% of L2, and to fill the card twice. Each of the `heads` streams one tensor
// of (T, D) and one of (T, DV) for each query head that it serves.
template <class P>
static void launch_pass(void (*kernel)(Attention), Attention a, size_t B, size_t heads, size_t shared = P::SHARED) {
    const size_t blocks = ceil_div(a.T, P::ROWS);
    const size_t streamed = a.heads / heads * a.T * (P::D + P::DV) * sizeof(bf16);
    const size_t least = max_size(gpu.card.l2 * 2 / 5 / streamed, ceil_div(2 * 2 * gpu.card.sms, blocks));
    const size_t sections = max_size(B * heads / least, 1);
    a.B = (int)B;
    launch_with_shared(kernel, dim3(ceil_div(B * heads, sections), blocks, sections), ATTENTION_THREADS, shared, a);
}

template <int D> static void attend(const Attention &a, size_t B) {
    constexpr int DV = V_DIM<D>;
    assert(a.qk_dim == D && a.v_dim == DV);
    if (!a.dout.at) {
        launch_pass<ForwardPass<D>>(attention_forward_kernel<ForwardPass<D>>, a, B, a.heads);
        return;
    }
    launch(attention_delta_kernel<DV>, B * a.heads * padded_length(a.T) * (DV / 8) / BLOCK, BLOCK, a);
    if constexpr (D == StoredPass::D) {
        if (a.dscores) {
            assert(!a.positions); // the second pass would read what the first has skipped
            launch_pass<KeyPass<D>>(attention_backward_kv_kernel<KeyPass<D>, true>, a, B, a.kv_heads);
            launch_pass<StoredPass>(attention_stored_q_kernel<StoredPass>, a, B, a.heads, STORED_STAGES * STORED_STAGE);
            return;
        }
    }
    launch_pass<KeyPass<D>>(attention_backward_kv_kernel<KeyPass<D>, false>, a, B, a.kv_heads);
    launch_pass<QueryPass<D>>(attention_backward_q_kernel<QueryPass<D>>, a, B, a.heads);
}

// Runs the backward pass if a.dout is set, and otherwise the forward pass.
static void mma_attention(const Attention &a, size_t B) {
    with_head_dim(a.qk_dim, [&](auto size) { attend<size.value>(a, B); });
}
