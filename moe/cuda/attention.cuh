// Causal grouped-query attention: out = P v, where P = softmax(q k' / sqrt(D)) over the keys so far.
//
// Tile plan: a block of four warps owns ROWS positions of one head, and keeps them in shared memory. The other side
// streams by, SPAN positions at a time, through two stages. A warp has a quarter of the rows, whose scores never leave
// its registers. Backward takes one pass for dq and one for dk and dv, so that every sum has one owner and one order.
#pragma once
#include "tiles.cuh"

struct Attention {
    const bf16 *q, *k, *v; // the first head of each, in rows of qkv_pitch
    bf16 *out;             // (N, heads, D)
    float *lse;            // (B, heads, padded T) log2 of each softmax's denominator
    const bf16 *dout;      // backward only: like out,
    bf16 *dqkv;            // (N, q then k then v),
    float *delta;          // and like lse, dout . out
    int T, heads, kv_heads, qk_pitch, v_pitch;
};

// Rows of lse and delta run on to the end of any tile, so that they are copied whole. What is past T changes nothing.
static __host__ __device__ size_t padded_length(size_t T) { return (T + 127) / 128 * 128; }

constexpr int ATTENTION_THREADS = 4 * WARP;

// The sizes below are the largest that spill no register, and let two blocks share an SM of an A100.
template <int D_, int ROWS_, int SPAN_, int OWNED> struct Pass {
    static constexpr int D = D_, ROWS = ROWS_, SPAN = SPAN_, WARP_ROWS = ROWS / 4;
    using Owned = Tile<ROWS, D>;
    using Passing = Tile<SPAN, D>;
    using Scores = Sums<WARP_ROWS, SPAN>;
    using Result = Sums<WARP_ROWS, D>;
    static constexpr int STAGE = 2 * Passing::BYTES + 2 * SPAN * 4, SHARED = OWNED * Owned::BYTES + 2 * STAGE;
    static_assert(SHARED <= 99 << 10, "the least that a block may have on any of our cards");
    static_assert(128 % ROWS == 0 && ROWS % SPAN == 0, "tiles end where the padding does");

    DEVICE Owned owned(int i) { return {shared_address(shared_memory) + i * Owned::BYTES}; }
    DEVICE char *stage(int step) { return shared_memory + OWNED * Owned::BYTES + step % 2 * STAGE; }
    DEVICE Passing passing(int step, int i) { return {shared_address(stage(step)) + i * Passing::BYTES}; }
    DEVICE float *per_query(int step, int i) { return (float *)(stage(step) + 2 * Passing::BYTES) + i * SPAN; }
    DEVICE float scale() { return 1 / sqrtf(D); }

    // The warp's rows of x, times each row of y.
    DEVICE Scores products(Owned x, Passing y) {
        Scores s = {};
        UNROLLED for (int d = 0; d < D; d += 16) {
            Fragment a[WARP_ROWS / 16];
            UNROLLED for (int m = 0; m < WARP_ROWS; m += 16) a[m / 16] = x.a_along(warp() * WARP_ROWS + m, d);
            UNROLLED for (int n = 0; n < SPAN; n += 16) {
                Fragment b = y.b_along(n, d);
                UNROLLED for (int m = 0; m < WARP_ROWS; m += 16) s.add_product(m, n, a[m / 16], b);
            }
        }
        return s;
    }

    // sum += s y
    DEVICE void accumulate(Result &sum, const Scores &s, Passing y) {
        UNROLLED for (int k = 0; k < SPAN; k += 16) {
            UNROLLED for (int d = 0; d < D; d += 16) {
                Fragment b = y.b_down(d, k);
                UNROLLED for (int m = 0; m < WARP_ROWS; m += 16) sum.add_product(m, d, s.as_a(m, k), b);
            }
        }
    }

    // Positions from `first` of one head of one sequence, with zeros from T on.
    template <class AnyTile> DEVICE void fetch(AnyTile tile, const bf16 *head, int pitch, int first, int T) {
        auto position = [&](int i) {
            int t = first + AnyTile::template own_row<ATTENTION_THREADS>(i);
            return t < T ? t : -1;
        };
        tile.template fill<ATTENTION_THREADS>(head, pitch, position, 0, D);
    }

    DEVICE void put(bf16 *head, size_t pitch, const Result &sum, int first, int T) {
        UNROLLED for (int i = 0; i < sum.I; i++) {
            UNROLLED for (int d = 0; d < D; d += 32) {
                uint4 x = sum.eight(i, d);
                if (first + sum.row(i) < T) store(head + (first + sum.row(i)) * pitch + d + sum.eighth(), x);
            }
        }
    }
};
template <int D> using ForwardPass = Pass<D, 128, D == 128 ? 32 : 64, 1>;
template <int D> using QueryPass = Pass<D, D == 128 ? 64 : 128, D == 32 ? 64 : 32, 2>;
template <int D> using KeyPass = Pass<D, D == 32 ? 128 : 64, D == 64 ? 64 : 32, 2>;

// A block that owns queries. The longest tasks of a head come first.
template <class P> struct QueryTask {
    const Attention &a;
    const int blocks = (a.T + P::ROWS - 1) / P::ROWS, head = blockIdx.x / blocks, h = head % a.heads;
    const int first = (blocks - 1 - blockIdx.x % blocks) * P::ROWS, own = first + warp() * P::WARP_ROWS;
    const size_t token = (size_t)(head / a.heads) * a.T, out = (token * a.heads + h) * P::D;

    // Fetches the queries, and calls step(k, v, first key) for each span of keys that this warp's queries can see.
    template <class Step> __device__ __forceinline__ void stream_keys(Step step) const {
        const int kv = h / (a.heads / a.kv_heads) * P::D, spans = (min(first + P::ROWS, a.T) + P::SPAN - 1) / P::SPAN;
        auto fetch = [&](int span) {
            P::fetch(P::passing(span, 0), a.k + token * a.qk_pitch + kv, a.qk_pitch, span * P::SPAN, a.T);
            P::fetch(P::passing(span, 1), a.v + token * a.v_pitch + kv, a.v_pitch, span * P::SPAN, a.T);
            commit_copies();
        };
        P::fetch(P::owned(0), a.q + token * a.qk_pitch + h * P::D, a.qk_pitch, first, a.T);
        fetch(0);
#pragma unroll 1
        for (int span = 0; span < spans; span++) {
            wait_for_copies<0>();
            if (span + 1 < spans) fetch(span + 1);
            if (span * P::SPAN < own + P::WARP_ROWS) step(P::passing(span, 0), P::passing(span, 1), span * P::SPAN);
        }
    }

    // q k', with the keys hidden from the queries before them.
    __device__ __forceinline__ typename P::Scores scores(typename P::Passing k, int key) const {
        auto s = P::products(P::owned(0), k);
        if (key + P::SPAN - 1 > own)
            s.each([&](int i, int j) { s.at[i][j] = key + s.col(j) > own + s.row(i) ? -INFINITY : s.at[i][j]; });
        return s;
    }
};

// The softmax runs online: when a later span raises a query's top score, what it has summed so far is scaled down.
template <class P>
static __global__ __launch_bounds__(ATTENTION_THREADS, 2) void attention_forward_kernel(Attention a) {
    const QueryTask<P> task{a};
    const float scale = P::scale() * LOG2_E;
    typename P::Result out = {};
    float top[P::Result::I], total[P::Result::I] = {}; // a lane's part of the total
    UNROLLED for (float &t : top) t = -INFINITY;

    task.stream_keys([&](auto k, auto v, int key) {
        auto p = task.scores(k, key);
        UNROLLED for (int i = 0; i < p.I; i++) {
            float best = p.at[i][0];
            UNROLLED for (float s : p.at[i]) best = fmaxf(best, s);
            best = fmaxf(top[i], lanes_max(best, 4) * scale);
            float shrink = fast_exp2(top[i] - best);
            top[i] = best, total[i] *= shrink;
            UNROLLED for (float &s : p.at[i]) total[i] += s = fast_exp2(s * scale - best);
            UNROLLED for (float &sum : out.at[i]) sum *= shrink;
        }
        P::accumulate(out, p, v);
    });

    UNROLLED for (int i = 0; i < out.I; i++) {
        float sum = quad_sum(total[i]), share = 1 / sum;
        UNROLLED for (float &x : out.at[i]) x *= share;
        if (lane() % 4 == 0) a.lse[task.head * padded_length(a.T) + task.own + out.row(i)] = top[i] + log2f(sum);
    }
    P::put(a.out + task.out, a.heads * P::D, out, task.own, a.T);
}

// Backward rebuilds P from lse. With dP = dout v' and delta = dout . out, the scores' gradient is
// dS = P * (dP - delta) / sqrt(D). First the queries own the rows, for dq = dS k and for delta.
template <class P>
static __global__ __launch_bounds__(ATTENTION_THREADS, 2) void attention_backward_q_kernel(Attention a) {
    const QueryTask<P> task{a};
    const size_t Q = a.heads * P::D, W = Q + 2 * a.kv_heads * P::D;
    const float scale = P::scale() * LOG2_E;
    typename P::Result dq = {};
    float lse[P::Result::I], delta[P::Result::I] = {};
    P::fetch(P::owned(1), a.dout + task.out, Q, task.first, a.T);
    UNROLLED for (int i = 0; i < dq.I; i++) {
        const size_t t = task.own + dq.row(i), row = task.out + t * Q, at = task.head * padded_length(a.T) + t;
        for (int d = dq.eighth(); t < a.T && d < P::D; d += 32)
            delta[i] += dot(load(a.dout + row + d), load(a.out + row + d));
        lse[i] = a.lse[at], delta[i] = quad_sum(delta[i]);
        if (lane() % 4 == 0) a.delta[at] = delta[i];
    }

    task.stream_keys([&](auto k, auto v, int key) {
        auto s = task.scores(k, key), ds = P::products(P::owned(1), v);
        s.each([&](int i, int j) { ds.at[i][j] = fast_exp2(s.at[i][j] * scale - lse[i]) * (ds.at[i][j] - delta[i]); });
        P::accumulate(dq, ds, k);
    });
    dq.each([&](int i, int j) { dq.at[i][j] *= P::scale(); });
    P::put(a.dqkv + task.token * W + task.h * P::D, W, dq, task.own, a.T);
}

// Then the keys own them, for dk = dS' q and dv = P' dout, summed over the query heads that share them.
template <class P>
static __global__ __launch_bounds__(ATTENTION_THREADS, 2) void attention_backward_kv_kernel(Attention a) {
    const int blocks = (a.T + P::ROWS - 1) / P::ROWS, b = blockIdx.x / blocks / a.kv_heads;
    const int kv_head = blockIdx.x / blocks % a.kv_heads, share = a.heads / a.kv_heads;
    const int first = blockIdx.x % blocks * P::ROWS, own = first + warp() * P::WARP_ROWS;
    const int spans = (a.T - first + P::SPAN - 1) / P::SPAN, steps = share * spans;
    const size_t token = (size_t)b * a.T, Q = a.heads * P::D, KV = a.kv_heads * P::D, W = Q + 2 * KV;
    const float scale = P::scale() * LOG2_E;

    auto fetch = [&](int step) {
        const int h = kv_head * share + step / spans, query = first + step % spans * P::SPAN;
        P::fetch(P::passing(step, 0), a.q + token * a.qk_pitch + h * P::D, a.qk_pitch, query, a.T);
        P::fetch(P::passing(step, 1), a.dout + token * Q + h * P::D, Q, query, a.T);
        if (const int i = 4 * lane(); warp() < 2 && i < P::SPAN)
            copy_async(shared_address(P::per_query(step, warp()) + i),
                       (warp() ? a.delta : a.lse) + ((size_t)b * a.heads + h) * padded_length(a.T) + query + i);
        commit_copies();
    };
    P::fetch(P::owned(0), a.k + token * a.qk_pitch + kv_head * P::D, a.qk_pitch, first, a.T);
    P::fetch(P::owned(1), a.v + token * a.v_pitch + kv_head * P::D, a.v_pitch, first, a.T);
    fetch(0);

    typename P::Result dk = {}, dv = {};
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        wait_for_copies<0>();
        if (step + 1 < steps) fetch(step + 1);
        const int query = first + step % spans * P::SPAN;
        if (query + P::SPAN <= own) continue;
        const auto q = P::passing(step, 0), dout = P::passing(step, 1);
        const float *lse = P::per_query(step, 0), *delta = P::per_query(step, 1);
        auto p = P::products(P::owned(0), q);
        if (query < own + P::WARP_ROWS - 1)
            p.each([&](int i, int j) { p.at[i][j] = own + p.row(i) > query + p.col(j) ? -INFINITY : p.at[i][j]; });
        p.each([&](int i, int j) { p.at[i][j] = fast_exp2(p.at[i][j] * scale - lse[p.col(j)]); });
        P::accumulate(dv, p, dout);
        auto ds = P::products(P::owned(1), dout);
        p.each([&](int i, int j) { ds.at[i][j] = p.at[i][j] * (ds.at[i][j] - delta[p.col(j)]); });
        P::accumulate(dk, ds, q);
    }
    dk.each([&](int i, int j) { dk.at[i][j] *= P::scale(); });
    P::put(a.dqkv + token * W + Q + kv_head * P::D, W, dk, own, a.T);
    P::put(a.dqkv + token * W + Q + KV + kv_head * P::D, W, dv, own, a.T);
}

template <class P> static void launch_pass(void (*kernel)(Attention), const Attention &a, size_t heads) {
    launch_with_shared(kernel, heads * ceil_div(a.T, P::ROWS), ATTENTION_THREADS, P::SHARED, a);
}

template <int D> static void attend(const Attention &a, size_t B, bool backward) {
    if (!backward) return launch_pass<ForwardPass<D>>(attention_forward_kernel<ForwardPass<D>>, a, B * a.heads);
    launch_pass<QueryPass<D>>(attention_backward_q_kernel<QueryPass<D>>, a, B * a.heads);
    launch_pass<KeyPass<D>>(attention_backward_kv_kernel<KeyPass<D>>, a, B * a.kv_heads);
}

static auto *attend_with(size_t D) { return D == 32 ? attend<32> : D == 64 ? attend<64> : attend<128>; }
static void attention_forward(const Attention &a, size_t B, size_t D) { attend_with(D)(a, B, false); }
static void attention_backward(const Attention &a, size_t B, size_t D) { attend_with(D)(a, B, true); }
