// Causal grouped-query attention on the CPU. train_moe.c has the equations and the legend.
//
// It follows FlashAttention (Dao et al. 2022): the T x T probabilities P are only ever held a tile at a time, and the
// backward pass computes them again. A tile is up to SPAN positions of one side (queries or keys) by LANES of the
// other. The LANES positions are transposed into (D, LANES), so that each has a vector lane of its own and no sum runs
// across lanes. The SPAN positions are read where they lie.
#pragma once
#include "moe/base/base.h"
#include "moe/base/threads.h"
#include "moe/cpu/simd.h"
#include "moe/cpu/small_gemm.h"
#include "moe/cpu/work_stealing.h"
#include <float.h>

enum { LANES = 64, SPAN = 64 };
// The causal mask hides half of a tile on the diagonal, so those are cut smaller.
enum { DIAGONAL_SPAN = VL > 8 ? 2 * VL : 16 };
static_assert((int)SPAN <= (int)MC, "gemm_in_cache takes up to MC rows");
static_assert(SPAN % LANES == 0 && LANES % DIAGONAL_SPAN == 0 && DIAGONAL_SPAN % VL == 0, "tiles line up");

// One of q, k and v, or its gradient, as (B, T, heads, D). A token's heads are adjacent, and `pitch` floats from the
// next token's, so the three may be parts of one buffer.
typedef struct {
    float *at;
    size_t pitch;
    size_t heads, D;
} Heads;

typedef struct {
    Heads q, k, v, out; // q and k have the same D, as do v and out; q and out have the same heads, as do k and v
    float *lse;         // (B, heads, T)
    size_t B, T;
    float scale;          // of the scores
    bool bf16;            // the operands of its products are rounded
    const int *positions; // as in a Batch: a query sees this many earlier keys. If it is NULL, it sees them all.
    float *scratch;       // attention_scratch floats for each thread
} Attention;

typedef struct {
    Heads dq, dk, dv, dout;
    float *delta; // (B, heads, T) scratch
    float *dkv;   // (B, heads, T, k.D + v.D) scratch: each query head's part of dk, and then of dv
} AttentionGradients;

static float *head_at(Heads x, size_t token, size_t head) { return x.at + token * x.pitch + head * x.D; }

static size_t key_head_of(const Attention *a, size_t h) { return h / (a->q.heads / a->k.heads); }

// Returns the first key that query t of sequence b sees. That never falls as t rises.
static size_t first_key(const Attention *a, size_t b, size_t t) {
    return a->positions ? t - (size_t)a->positions[b * a->T + t] : 0;
}

// A thread needs two transposed operands and two tiles.
static size_t attention_scratch(size_t qk_dim, size_t v_dim) { return (qk_dim + v_dim + 2 * SPAN) * LANES; }

static float *own_scratch(const Attention *a) {
    return a->scratch + thread_index() * attention_scratch(a->q.D, a->v.D);
}

// out (D, LANES) = x (lanes, D).T, padded with zeros. The rows of x are `stride` apart.
static void transpose_to_lanes(float *out, const float *x, size_t stride, size_t lanes, size_t D) {
    if (lanes < LANES) memset(out, 0, D * LANES * sizeof *out);
    transpose(out, LANES, x, stride, lanes, D);
}

// tile (rows, lanes) = y (rows, D) @ x (D, lanes), where the rows of both `tile` and x are LANES apart
static void tile_products(const Attention *a, float *tile, const float *y, size_t y_stride, const float *x, size_t rows,
                          size_t lanes, size_t D) {
    gemm_in_cache((Tile){.c = tile,
                         .ldc = LANES,
                         .a = {y, y_stride, 1},
                         .b = x,
                         .ldb = LANES,
                         .m = rows,
                         .n = lanes,
                         .k = D,
                         .bf16 = a->bf16});
}

// out (m, D) += tile (m, k) @ y (k, D)
static void add_product(const Attention *a, float *out, size_t out_stride, Strided tile, const float *y,
                        size_t y_stride, size_t m, size_t k, size_t D) {
    gemm_in_cache((Tile){.c = out,
                         .add = out,
                         .ldc = out_stride,
                         .a = tile,
                         .b = y,
                         .ldb = y_stride,
                         .m = m,
                         .n = D,
                         .k = k,
                         .bf16 = a->bf16});
}

static Strided row_major(const float *tile) { return (Strided){.at = tile, .row_stride = LANES, .col_stride = 1}; }
static Strided transposed(const float *tile) { return (Strided){.at = tile, .row_stride = 1, .col_stride = LANES}; }

// A part of one query head's scores: the keys from `key` up to `key_end`, by the queries from `query` up to
// `query_end`.
typedef struct {
    size_t b, h;
    size_t key, key_end, query, query_end;
} Scores;

// Variant: under a document mask, a query does not see the keys of earlier documents. The tile is (queries, keys) in
// backward and (keys, queries) in forward, which the two strides tell.
static void hide_earlier_documents(float *tile, size_t query_stride, size_t key_stride, const Attention *a, Scores s) {
    for (size_t query = s.query; query < s.query_end; query++)
        for (size_t key = s.key; key < min_size(first_key(a, s.b, query), s.key_end); key++)
            tile[(query - s.query) * query_stride + (key - s.key) * key_stride] = -INFINITY;
}

// ---------------------------------------------------------------------------------------------------------------------
// Forward. The queries are the lanes, and the keys go by a span at a time.

// The state of an online softmax (Milakov and Gimelshein 2018) for each query, over the keys so far.
typedef struct {
    float max[LANES];     // the largest score
    float total[LANES];   // the sum of exp(score - max)
    float rescale[LANES]; // the factor by which the latest tile, in raising max, shrank all earlier terms
} OnlineSoftmax;

// Takes in a tile (keys, LANES) of dot products from lane `from` on, and replaces each with exp(score - max). A max
// starts at -FLT_MAX, since for a query that sees no key of its first tile, this would otherwise subtract one infinity
// from another.
INLINE void online_softmax_update(OnlineSoftmax *s, float *tile, size_t keys, size_t from, float scale) {
    for (size_t i = from; i < LANES; i += VL) {
        Vec old_max = vload(s->max + i);
        Vec new_max = old_max;
        for (size_t j = 0; j < keys; j++) new_max = vmax(new_max, vload(tile + j * LANES + i) * scale);
        Vec added = vsplat(0);
        for (size_t j = 0; j < keys; j++) {
            Vec term = vexp(vload(tile + j * LANES + i) * scale - new_max);
            vstore(tile + j * LANES + i, term);
            added += term;
        }
        Vec rescale = vexp(old_max - new_max);
        vstore(s->rescale + i, rescale);
        vstore(s->total + i, vload(s->total + i) * rescale + added);
        vstore(s->max + i, new_max);
    }
}

// A task is up to LANES queries of one head of one sequence.
static void attention_forward(Attention a) {
    size_t T = a.T, heads = a.q.heads, D = a.q.D, Dv = a.v.D;
    size_t tasks_per_head = ceil_div(T, LANES);
    TaskQueues queues = deal_tasks(a.B * heads * tasks_per_head, thread_count());
#pragma omp parallel
    FOR_OWN_TASKS(task, &queues) {
        size_t head = task / tasks_per_head; // among those of all sequences
        size_t b = head / heads;
        size_t h = head % heads;
        size_t first = (tasks_per_head - 1 - task % tasks_per_head) * LANES; // late queries take longest, so go first
        size_t queries = min_size(LANES, T - first);
        const float *k = head_at(a.k, b * T, key_head_of(&a, h));
        const float *v = head_at(a.v, b * T, key_head_of(&a, h));

        float *q = own_scratch(&a);    // (D, LANES)
        float *p = q + D * LANES;      // (SPAN, LANES)
        float *sum = p + SPAN * LANES; // (LANES, Dv) the output, not yet divided by total
        OnlineSoftmax state = {0};
        for (size_t i = 0; i < LANES; i++) state.max[i] = -FLT_MAX;
        transpose_to_lanes(q, head_at(a.q, b * T + first, h), a.q.pitch, queries, D);
        memset(sum, 0, queries * Dv * sizeof *sum);

        for (size_t key = first_key(&a, b, first), keys; key < first + queries; key += keys) {
            keys = key < first ? min_size(SPAN, first - key) : min_size(DIAGONAL_SPAN, first + queries - key);
            size_t from = key < first ? 0 : key - first; // the queries before this one see none of these keys
            tile_products(&a, p + from, k + key * a.k.pitch, a.k.pitch, q + from, keys, LANES - from, D);
            // The causal mask hides key j from the queries before it.
            for (size_t j = max_size(key, first); j < key + keys; j++)
                for (size_t i = from; first + i < j; i++) p[(j - key) * LANES + i] = -INFINITY;
            if (a.positions) {
                Scores tile = {.b = b, .key = key, .key_end = key + keys, .query = first, .query_end = first + queries};
                hide_earlier_documents(p, 1, LANES, &a, tile);
            }
            online_softmax_update(&state, p, keys, from, a.scale);
            for (size_t i = from; key > 0 && i < queries; i++) scale_row(sum + i * Dv, state.rescale[i], Dv);
            add_product(&a, sum + from * Dv, Dv, transposed(p + from), v + key * a.v.pitch, a.v.pitch, queries - from,
                        keys, Dv);
        }
        for (size_t i = 0; i < queries; i++) {
            float *row = head_at(a.out, b * T + first + i, h);
            float share = 1 / state.total[i];
            for (size_t d = 0; d < Dv; d += VL) vput(row + d, vget(sum + i * Dv + d, Dv - d) * share, Dv - d);
            a.lse[head * T + first + i] = state.max[i] + logf(state.total[i]);
        }
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Backward. Here the keys are the lanes.

// Adds the gradients that come from one tile. Its keys and values are already in the thread's scratch, as lanes.
static void attention_backward_tile(const Attention *a, const AttentionGradients *g, Scores s) {
    size_t T = a->T, D = a->q.D, Dv = a->v.D;
    size_t head = s.b * a->q.heads + s.h; // among those of all sequences
    size_t keys = s.key_end - s.key, lanes = round_up(keys, VL);
    size_t queries = s.query_end - s.query;
    float scale = a->scale;
    const float *q = head_at(a->q, s.b * T + s.query, s.h);
    const float *k = head_at(a->k, s.b * T + s.key, key_head_of(a, s.h));
    const float *dout = head_at(g->dout, s.b * T + s.query, s.h);
    float *k_lanes = own_scratch(a);      // (D, LANES)
    float *v_lanes = k_lanes + D * LANES; // (Dv, LANES)
    float *p = v_lanes + Dv * LANES;      // (SPAN, LANES) q @ k.T, and then P
    float *ds = p + SPAN * LANES;         // (SPAN, LANES) dP, and then dS * scale

    tile_products(a, p, q, a->q.pitch, k_lanes, queries, lanes, D);
    tile_products(a, ds, dout, g->dout.pitch, v_lanes, queries, lanes, Dv);
    // The causal mask hides from query j the keys after it.
    for (size_t j = s.query; j < min_size(s.query_end, s.key + lanes); j++)
        for (size_t i = j + 1 - s.key; i < lanes; i++) p[(j - s.query) * LANES + i] = -INFINITY;
    if (a->positions) hide_earlier_documents(p, LANES, 1, a, s);
    for (size_t j = 0; j < queries; j++) {
        float lse = a->lse[head * T + s.query + j];
        float delta = g->delta[head * T + s.query + j];
        for (size_t at = j * LANES; at < j * LANES + lanes; at += VL) {
            Vec probability = vexp(vload(p + at) * scale - lse);
            vstore(p + at, probability);
            vstore(ds + at, probability * (vload(ds + at) - delta) * scale);
        }
    }

    float *dk = g->dkv + (head * T + s.key) * (D + Dv);
    float *dv = dk + D;
    float *dq = head_at(g->dq, s.b * T + s.query, s.h);
    add_product(a, dk, D + Dv, transposed(ds), q, a->q.pitch, keys, queries, D);
    add_product(a, dv, D + Dv, transposed(p), dout, g->dout.pitch, keys, queries, Dv);
    add_product(a, dq, g->dq.pitch, row_major(ds), k, a->k.pitch, queries, keys, D);
}

// Goes through a square's keys from the last to the first, and for each LANES of them through the queries that see
// them.
static void attention_backward_square(const Attention *a, const AttentionGradients *g, Scores square) {
    for (size_t key = square.key + round_up(square.key_end - square.key, LANES); key > square.key;) {
        key -= LANES;
        size_t key_end = min_size(key + LANES, square.key_end);
        Scores tile = {.b = square.b, .h = square.h, .key = key, .query = max_size(square.query, key)};
        if (key_end <= first_key(a, tile.b, tile.query)) return; // these keys are all of earlier documents

        size_t token = tile.b * a->T + key, key_head = key_head_of(a, tile.h);
        float *k_lanes = own_scratch(a), *v_lanes = k_lanes + a->k.D * LANES;
        transpose_to_lanes(k_lanes, head_at(a->k, token, key_head), a->k.pitch, key_end - key, a->k.D);
        transpose_to_lanes(v_lanes, head_at(a->v, token, key_head), a->v.pitch, key_end - key, a->v.D);
        for (; tile.query < square.query_end && first_key(a, tile.b, tile.query) < key_end;
             tile.query = tile.query_end) {
            size_t span = tile.query < key_end ? DIAGONAL_SPAN : SPAN;
            tile.query_end = min_size(round_up(tile.query + 1, span), square.query_end);
            tile.key_end = min_size(key_end, tile.query_end);
            attention_backward_tile(a, g, tile);
        }
    }
}

// Every position is first met in a square on the main diagonal, which starts its sums.
static void begin_gradients(const Attention *a, const AttentionGradients *g, Scores square) {
    size_t T = a->T, D = a->q.D, Dv = a->v.D;
    size_t head = square.b * a->q.heads + square.h;
    memset(g->dkv + (head * T + square.key) * (D + Dv), 0, (square.key_end - square.key) * (D + Dv) * sizeof *g->dkv);
    for (size_t t = square.query; t < square.query_end; t++) {
        size_t n = square.b * T + t;
        memset(head_at(g->dq, n, square.h), 0, D * sizeof(float));
        g->delta[head * T + t] = dot(head_at(g->dout, n, square.h), head_at(a->out, n, square.h), Dv);
    }
}

// Each head's causal triangle is cut into squares, which are taken a diagonal at a time. No two squares of a diagonal
// share a query or a key, so they run in parallel without atomics, and one pass gives all three gradients.
//
// A larger square reuses more of what it has brought into the cache, and a smaller one gives more threads work. Either
// way, a key meets its queries in rising order and a query its keys in falling order, so the bits are the same.
static void attention_backward(Attention a, AttentionGradients g) {
    size_t B = a.B, T = a.T, heads = a.q.heads, D = a.q.D, Dv = a.v.D;
    size_t side = 4 * SPAN;
    while (side > SPAN && B * heads * ceil_div(T, side) < 8 * thread_count()) side /= 2;
    for (size_t lag = 0; lag < T; lag += side) { // on this diagonal, a square's queries start `lag` after its keys
        size_t squares = ceil_div(T - lag, side);
        TaskQueues queues = deal_tasks(B * heads * squares, thread_count());
#pragma omp parallel
        FOR_OWN_TASKS(task, &queues) {
            size_t head = task / squares, key = task % squares * side;
            Scores square = {.b = head / heads,
                             .h = head % heads,
                             .key = key,
                             .key_end = min_size(key + side, T),
                             .query = key + lag,
                             .query_end = min_size(key + lag + side, T)};
            if (lag == 0) begin_gradients(&a, &g, square);
            attention_backward_square(&a, &g, square);
        }
    }

    // The query heads that share a key head now add up their parts of its dk and dv.
#pragma omp parallel for
    for (size_t n = 0; n < B * T; n++) {
        memset(head_at(g.dk, n, 0), 0, a.k.heads * D * sizeof(float));
        memset(head_at(g.dv, n, 0), 0, a.k.heads * Dv * sizeof(float));
        for (size_t h = 0; h < heads; h++) {
            const float *part = g.dkv + ((n / T * heads + h) * T + n % T) * (D + Dv);
            add_to(head_at(g.dk, n, key_head_of(&a, h)), part, D);
            add_to(head_at(g.dv, n, key_head_of(&a, h)), part + D, Dv);
        }
    }
}
