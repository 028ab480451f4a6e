// Causal grouped-query attention on the CPU. train_moe.c has the equations and the legend.
//
// It follows FlashAttention (Dao et al. 2022): the T x T probabilities P are only ever held a tile at a time, and the
// backward pass computes them again. A tile is up to SPAN positions of one side (queries or keys) by LANES of the
// other. The LANES positions are transposed into (D, LANES), so that each has a vector lane of its own and no sum runs
// across lanes. The SPAN positions are read where they lie.
#pragma once
#include "moe/base/base.h"
#include "moe/base/threads.h"
#include "moe/cpu/gemm.h"
#include "moe/cpu/simd.h"
#include <float.h>

enum { LANES = NR > 32 ? NR : 32, SPAN = 64 };
static_assert(SPAN % LANES == 0, "a span of keys is whole sets of lanes");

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
    const int *positions; // as in a Batch: a query sees this many earlier keys. If it is NULL, it sees them all.
    float *scratch;       // attention_scratch floats for each thread
} Attention;

typedef struct {
    Heads dq, dk, dv, dout;
    float *delta; // (B, heads, T) scratch
    float *dkv;   // (B, heads, T, k.D + v.D) scratch: each query head's part of dk, and then of dv
} AttentionGradients;

static float *head_at(Heads x, size_t token, size_t head) { return x.at + token * x.pitch + head * x.D; }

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

// tile (rows, LANES) = y (rows, D) @ x (D, LANES)
static void tile_products(float *tile, const float *y, size_t y_stride, const float *x, size_t rows, size_t D) {
    Strided a = {.at = y, .row_stride = y_stride, .col_stride = 1};
    gemm_in_cache(tile, LANES, false, a, x, LANES, rows, LANES, D);
}

// out (lanes, D) += tile (rows, lanes).T @ y (rows, D)
static void add_to_lanes(float *out, size_t out_stride, const float *tile, const float *y, size_t y_stride,
                         size_t lanes, size_t rows, size_t D) {
    Strided transposed = {.at = tile, .row_stride = 1, .col_stride = LANES};
    gemm_in_cache(out, out_stride, true, transposed, y, y_stride, lanes, D, rows);
}

// ---------------------------------------------------------------------------------------------------------------------
// Forward. The queries are the lanes, and the keys go by a span at a time.

// The state of an online softmax (Milakov and Gimelshein 2018) for each query, over the keys so far.
typedef struct {
    float max[LANES];     // the largest score
    float total[LANES];   // the sum of exp(score - max)
    float rescale[LANES]; // the factor by which the latest tile, in raising max, shrank all earlier terms
} OnlineSoftmax;

// Takes in a tile (keys, LANES) of dot products, and replaces each with exp(score - max). A max starts at -FLT_MAX,
// since for a query that sees no key of its first tile, this would otherwise subtract one infinity from another.
INLINE void online_softmax_update(OnlineSoftmax *s, float *tile, size_t keys, float scale) {
    for (size_t i = 0; i < LANES; i += VL) {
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
    size_t heads_per_key = heads / a.k.heads;
    size_t tasks_per_head = ceil_div(T, LANES);
#pragma omp parallel for schedule(dynamic)
    for (size_t task = 0; task < a.B * heads * tasks_per_head; task++) {
        size_t head = task / tasks_per_head; // among those of all sequences
        size_t b = head / heads;
        size_t h = head % heads;
        size_t first = (tasks_per_head - 1 - task % tasks_per_head) * LANES; // late queries take longest, so go first
        size_t queries = min_size(LANES, T - first);
        const float *k = head_at(a.k, b * T, h / heads_per_key);
        const float *v = head_at(a.v, b * T, h / heads_per_key);

        float *q = own_scratch(&a);    // (D, LANES)
        float *p = q + D * LANES;      // (SPAN, LANES)
        float *sum = p + SPAN * LANES; // (LANES, Dv) the output, not yet divided by total
        OnlineSoftmax state = {0};
        for (size_t i = 0; i < LANES; i++) state.max[i] = -FLT_MAX;
        transpose_to_lanes(q, head_at(a.q, b * T + first, h), a.q.pitch, queries, D);
        memset(sum, 0, queries * Dv * sizeof *sum);

        for (size_t key = first_key(&a, b, first); key < first + queries; key += SPAN) {
            size_t keys = min_size(SPAN, first + queries - key);
            tile_products(p, k + key * a.k.pitch, a.k.pitch, q, keys, D);
            // The causal mask hides key j from the queries before it.
            for (size_t j = max_size(key, first); j < key + keys; j++)
                for (size_t i = 0; first + i < j; i++) p[(j - key) * LANES + i] = -INFINITY;
            for (size_t i = 0; a.positions && i < queries; i++) // and keys of earlier documents are hidden too
                for (size_t j = key; j < min_size(first_key(&a, b, first + i), key + keys); j++)
                    p[(j - key) * LANES + i] = -INFINITY;
            online_softmax_update(&state, p, keys, a.scale);
            if (key > 0)
                for (size_t i = 0; i < queries; i++) scale_row(sum + i * Dv, state.rescale[i], Dv);
            add_to_lanes(sum, Dv, p, v + key * a.v.pitch, a.v.pitch, queries, keys, Dv);
        }
        for (size_t i = 0; i < queries; i++) {
            float *row = head_at(a.out, b * T + first + i, h);
            for (size_t d = 0; d < Dv; d++) row[d] = sum[i * Dv + d] / state.total[i];
            a.lse[head * T + first + i] = state.max[i] + logf(state.total[i]);
        }
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Backward. Here the keys are the lanes.

// Adds the gradients that come from one tile of one query head, which is counted among those of all sequences. The tile
// has up to LANES keys from `key`, and the queries from `query` up to `end`.
static void attention_backward_tile(const Attention *a, const AttentionGradients *g, size_t head, size_t key,
                                    size_t query, size_t end) {
    size_t T = a->T, D = a->q.D, Dv = a->v.D;
    size_t b = head / a->q.heads;
    size_t h = head % a->q.heads;
    size_t key_head = h / (a->q.heads / a->k.heads);
    size_t keys = min_size(LANES, T - key);
    size_t queries = end - query;
    if (key + keys <= first_key(a, b, query)) return; // these keys are all of earlier documents
    float scale = a->scale;
    const float *q = head_at(a->q, b * T + query, h);
    const float *k = head_at(a->k, b * T + key, key_head);
    const float *dout = head_at(g->dout, b * T + query, h);
    float *k_lanes = own_scratch(a);      // (D, LANES)
    float *v_lanes = k_lanes + D * LANES; // (Dv, LANES)
    float *p = v_lanes + Dv * LANES;      // (SPAN, LANES) q @ k.T, and then P
    float *ds = p + SPAN * LANES;         // (SPAN, LANES) dP, and then dS * scale

    transpose_to_lanes(k_lanes, k, a->k.pitch, keys, D);
    transpose_to_lanes(v_lanes, head_at(a->v, b * T + key, key_head), a->v.pitch, keys, Dv);
    tile_products(p, q, a->q.pitch, k_lanes, queries, D);
    tile_products(ds, dout, g->dout.pitch, v_lanes, queries, Dv);
    // The causal mask hides from query j the keys after it.
    for (size_t j = query; j < min_size(end, key + LANES); j++)
        for (size_t i = j + 1 - key; i < LANES; i++) p[(j - query) * LANES + i] = -INFINITY;
    for (size_t j = query; a->positions && j < end; j++) // and those of earlier documents
        for (size_t i = key; i < min_size(first_key(a, b, j), key + LANES); i++)
            p[(j - query) * LANES + i - key] = -INFINITY;
    for (size_t j = 0; j < queries; j++) {
        float lse = a->lse[head * T + query + j];
        float delta = g->delta[head * T + query + j];
        for (size_t at = j * LANES; at < (j + 1) * LANES; at += VL) {
            Vec probability = vexp(vload(p + at) * scale - lse);
            vstore(p + at, probability);
            vstore(ds + at, probability * (vload(ds + at) - delta) * scale);
        }
    }

    float *dk = g->dkv + (head * T + key) * (D + Dv);
    float *dv = dk + D;
    add_to_lanes(dk, D + Dv, ds, q, a->q.pitch, keys, queries, D);
    add_to_lanes(dv, D + Dv, p, dout, g->dout.pitch, keys, queries, Dv);
    Strided ds_rows = {.at = ds, .row_stride = LANES, .col_stride = 1};
    gemm_in_cache(head_at(g->dq, b * T + query, h), g->dq.pitch, true, ds_rows, k, a->k.pitch, queries, D, keys);
}

static void zero_heads(Heads x, size_t token) { memset(head_at(x, token, 0), 0, x.heads * x.D * sizeof *x.at); }

// Each head's causal triangle is cut into squares of SPAN queries by SPAN keys, which are taken a diagonal at a time.
// No two squares of a diagonal share a query or a key, so they run in parallel without atomics, and one pass gives all
// three gradients in a fixed order.
static void attention_backward(Attention a, AttentionGradients g) {
    size_t B = a.B, T = a.T, heads = a.q.heads, D = a.q.D, Dv = a.v.D;
    size_t heads_per_key = heads / a.k.heads;
#pragma omp parallel for
    for (size_t n = 0; n < B * T; n++) {
        zero_heads(g.dq, n);
        zero_heads(g.dk, n);
        zero_heads(g.dv, n);
        memset(g.dkv + n * heads * (D + Dv), 0, heads * (D + Dv) * sizeof *g.dkv);
        for (size_t h = 0; h < heads; h++)
            g.delta[(n / T * heads + h) * T + n % T] = dot(head_at(g.dout, n, h), head_at(a.out, n, h), Dv);
    }

    for (size_t lag = 0; lag < T; lag += SPAN) { // on this diagonal, a square's queries start `lag` after its keys
        size_t squares = ceil_div(T - lag, SPAN);
#pragma omp parallel for schedule(dynamic)
        for (size_t task = 0; task < B * heads * squares; task++) {
            size_t corner = task % squares * SPAN; // the square's first key
            size_t first_query = corner + lag;
            size_t end = min_size(first_query + SPAN, T);
            for (size_t key = corner; key < min_size(corner + SPAN, T); key += LANES)
                attention_backward_tile(&a, &g, task / squares, key, max_size(first_query, key), end);
        }
    }

    // The query heads that share a key head now add up their parts of its dk and dv.
#pragma omp parallel for
    for (size_t n = 0; n < B * T; n++)
        for (size_t h = 0; h < heads; h++) {
            const float *part = g.dkv + ((n / T * heads + h) * T + n % T) * (D + Dv);
            add_to(head_at(g.dk, n, h / heads_per_key), part, D);
            add_to(head_at(g.dv, n, h / heads_per_key), part + D, Dv);
        }
}

// ---------------------------------------------------------------------------------------------------------------------
// Sampling. There is one query, which would leave all lanes but one idle, so this goes a key at a time.

// Here q and out have one token, and k and v have `keys`.
static void attention_of_one_query(Attention a, size_t keys) {
    size_t D = a.q.D, Dv = a.v.D;
#pragma omp parallel for
    for (size_t h = 0; h < a.q.heads; h++) {
        size_t key_head = h / (a.q.heads / a.k.heads);
        float *out = memset(head_at(a.out, 0, h), 0, Dv * sizeof *out);
        float max = -FLT_MAX, total = 0;
        for (size_t key = 0; key < keys; key++) {
            float score = dot(head_at(a.q, 0, h), head_at(a.k, key, key_head), D) * a.scale;
            if (score > max) { // the online softmax again
                scale_row(out, expf(max - score), Dv);
                total *= expf(max - score);
                max = score;
            }
            float term = expf(score - max);
            const float *v = head_at(a.v, key, key_head);
            for (size_t d = 0; d < Dv; d += VL)
                vput(out + d, vfma(vsplat(term), vget(v + d, Dv - d), vget(out + d, Dv - d)), Dv - d);
            total += term;
        }
        scale_row(out, 1 / total, Dv);
    }
}
