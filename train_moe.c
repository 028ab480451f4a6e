// Trains a Mixture-of-Experts (MoE) language model. This file is the whole CPU model, top to bottom: each layer with
// its backward pass below it, the model that they make, AdamW, and then the training loop. train_moe.cu has the same
// model for a GPU, and docs/model.md has the equations on one page.
//
// Sizes
//   B   sequences in a micro-batch     D    the size of an attention head          E   routed experts in a layer
//   T   tokens in a sequence           Q    the width of q, heads * D              K   experts chosen for each token
//   N   B * T tokens                   KV   the width of k, kv_heads * D           H   an expert's hidden width
//   C   channels, the model's width    W    the width of q, k and v together       R   rows, N * K on a single rank
//   V   the vocabulary's size          O    a linear layer's output width          F   other ranks per token, at most
//
// Words
//   gate   the weight that the router gives to one expert's output for one token (not SwiGLU's gate_proj)
//   slot   one of a token's K choices; token n has slots n * K to n * K + K - 1
//   row    a slot after sorting by expert: one (token, expert) pair, and one row of the experts' matrix products
//   rank   one process of a distributed run, as in torch.distributed; `ep` of them split the experts between them
//   GEMM   a matrix multiplication; a grouped GEMM multiplies each expert's rows by that expert's weights
//   MFU    model FLOPs utilisation: the FLOP/s that the model's mathematics needs, over the hardware's peak
//
// Comments use PyTorch's notation: a @ b is a matrix product, a * b is elementwise, x.T is a transpose, and x (N, C)
// gives a row-major shape. dx is the gradient of the objective with respect to x. Functions take their outputs first,
// and always add to the gradients of weights, unless those are NULL because the weights are frozen. Every sum is cut
// into chunks by its shape alone and added in a fixed order, so any number of threads gives the same bits.
//
// Plain ./train_moe trains without any section whose title starts with "Variant", so those can be skipped.

// clang-format off
#include "moe/base/base.h"              // the C library, min_size, ceil_div, and the clock
#include "moe/base/threads.h"           // OpenMP's threads, and flush_subnormals
#include "moe/model/config.h"           // Config: the model's shape
#include "moe/model/rope.h"             // RoPE's table, and which channels it turns
#include "moe/model/tensors.h"          // Weights: the table of all parameters
#include "moe/model/optimizer.h"        // AdamW's equations and rates
#include "moe/model/sharding.h"         // ZeRO-1: which rank holds and which owns each parameter
#include "moe/model/dispatch.h"         // expert parallelism: which tokens go to which rank
#include "moe/model/plan.h"             // Plan: all that a model is built from
#include "moe/model/backend.h"          // Backend: what the training loop asks of a model
#include "moe/ranks/world.h"            // world: this process's rank, and how many there are
#include "moe/ranks/mpi_transport.h"    // wait_for_messages
#include "moe/ranks/collectives.h"      // sum_real: a sum over all ranks
#include "moe/cpu/simd.h"               // Vec, which is VL floats; vget and vput move as many as are left in a row
#include "moe/cpu/gemm.h"               // gemm, for every large product: A_BT is a @ b.T, A_B a @ b, AT_B a.T @ b
#include "moe/cpu/parameter.h"          // Parameter, a tensor's data and grad; gemm_by_weights and gemm_into_gradient
#include "moe/cpu/attention.h"          // attention_forward and attention_backward
#include "moe/cpu/kv_cache.h"           // attention_with_cache, for sampling
#include "moe/cpu/sort.h"               // sort_by_key, a stable counting sort, and sum_of
#include "moe/cpu/tensor_collectives.h" // all_gather, reduce_scatter and post_all_to_all
#include "moe/cpu/muon.h"               // the other optimiser, a variant
#include "moe/cpu/arena.h"              // the allocator of all the model's memory
#include "moe/cpu/profile.h"            // lap("name") charges the time since the last lap to a name, for --profile
#include "dataloader.h"                 // load_batch: the tokens of each step
#include "moe/run/lifecycle.h"          // Run: how a run starts and ends
#include "moe/run/batches.h"            // the next batch of text or of examples
#include "moe/run/between_steps.h"      // saving, and what happens on an error or a divergence
#include "moe/run/evaluation.h"         // the validation loss
#include "moe/run/log.h"                // what each step prints and logs
#include "moe/run/export.h"             // --export: the final model, in bf16
#include "moe/run/sample.h"             // text from the trained model
// clang-format on

// ---------------------------------------------------------------------------------------------------------------------
// Embedding: out[n] = w[tokens[n]]
//   out (N, C)    w (V, C)

static void embedding_forward(float *out, Parameter w, const int *tokens, size_t N, size_t C) {
#pragma omp parallel for
    for (size_t n = 0; n < N; n++) copy_from_parameter(out + n * C, w, (size_t)tokens[n] * C, C);
}

// dw[tokens[n]] += dout[n]. The positions are first sorted into bins by token, so that each element of dw has one
// writer. A common token makes its bin long, so the threads split the channels too. Scratch: order (N).
static void embedding_backward(float *dw, int *order, const float *dout, const int *tokens, size_t N, size_t C) {
    enum { BINS = 256, CHANNELS = 128 };
    int offsets[BINS + 1];
    if (!dw) return;
    sort_by_key(order, offsets, tokens, N, BINS);
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (size_t c = 0; c < C; c += CHANNELS)
        for (size_t bin = 0; bin < BINS; bin++)
            for (int *n = order + offsets[bin]; n < order + offsets[bin + 1]; n++)
                add_to(dw + (size_t)tokens[*n] * C + c, dout + (size_t)*n * C + c, min_size(CHANNELS, C - c));
}

// ---------------------------------------------------------------------------------------------------------------------
// Linear: out = x @ w.T + add, where `add` may be NULL
//   out, add (N, O)    x (N, C)    w (O, C)

static void linear_forward(float *out, const float *add, const float *x, Parameter w, size_t N, size_t O, size_t C) {
    gemm_by_weights((Gemm){.form = A_BT, .c = out, .a = x, .m = N, .n = O, .k = C, .add = add}, w);
}

// dx = dout @ w + add, and dw += dout.T @ x.
static void linear_backward(float *dx, const float *add, const float *dout, const float *x, Parameter w, size_t N,
                            size_t O, size_t C) {
    gemm_by_weights((Gemm){.form = A_B, .c = dx, .a = dout, .m = N, .n = C, .k = O, .add = add}, w);
    gemm_into_gradient((Gemm){.form = AT_B, .a = dout, .b = x, .m = O, .n = C, .k = N}, w);
}

// ---------------------------------------------------------------------------------------------------------------------
// RMSNorm (Zhang and Sennrich 2019): out = w * x * r, where r = 1 / sqrt(mean(x^2) + eps) for each token
//   out, x (N, C)    w (C) the gains

static float rms_scale(const float *x, size_t C, float eps) { return 1 / sqrtf(dot(x, x, C) / (float)C + eps); }

INLINE void normalize(float *restrict out, const float *x, const float *w, size_t C, float eps) {
    float r = rms_scale(x, C, eps);
    for (size_t c = 0; c < C; c++) out[c] = w[c] * (x[c] * r);
}

// Replaces one token's dout with dx, and adds to dw. Since r depends on all of x, as dr/dx = -r^3 x / C, the gradient
// loses its part along x:
//   dx = r * (dout * w - x * along), where along = r^2 * mean(dout * w * x)
//   dw += dout * x * r
INLINE void normalize_backward(float *dout, float *dw, const float *x, const float *w, size_t C, float eps) {
    float r = rms_scale(x, C, eps);
    Vec sum = vsplat(0);
    for (size_t c = 0; c < C; c += VL) {
        Vec product = vget(dout + c, C - c) * vget(x + c, C - c);
        vput(dw + c, vfma(product, vsplat(r), vget(dw + c, C - c)), C - c);
        sum = vfma(product, vget(w + c, C - c), sum);
    }
    float along = vsum(sum) * r * r / (float)C;
    for (size_t c = 0; c < C; c += VL)
        vput(dout + c, (vget(dout + c, C - c) * vget(w + c, C - c) - vget(x + c, C - c) * along) * r, C - c);
}

// Every token adds to the gains' gradient. So that threads need no atomics, each chunk of this many tokens sums into
// its own row of chunk_dw, and add_chunks then adds those rows to dw in order.
enum { CHUNK = 32 };

static void add_chunks(float *dw, const float *chunk_dw, size_t N, size_t C) {
    if (!dw) return;
#pragma omp parallel for
    for (size_t c = 0; c < C; c += CACHE_LINE_FLOATS)
        for (size_t i = 0; i < ceil_div(N, CHUNK); i++)
            add_to(dw + c, chunk_dw + i * C + c, min_size(CACHE_LINE_FLOATS, C - c));
}

static void rmsnorm_forward(float *out, const float *x, const float *w, size_t N, size_t C, float eps) {
#pragma omp parallel for
    for (size_t n = 0; n < N; n++) normalize(out + n * C, x + n * C, w, C, eps);
}

// Adds to dx, which already has the gradient of the residual path, and overwrites dout.
// Scratch: chunk_dw (N / CHUNK, C).
static void rmsnorm_backward(float *dx, float *dw, float *chunk_dw, float *dout, const float *x, const float *w,
                             size_t N, size_t C, float eps) {
#pragma omp parallel for
    for (size_t first = 0; first < N; first += CHUNK) {
        float *sum = memset(chunk_dw + first / CHUNK * C, 0, C * sizeof *sum);
        for (size_t n = first; n < min_size(first + CHUNK, N); n++) {
            normalize_backward(dout + n * C, sum, x + n * C, w, C, eps);
            add_to(dx + n * C, dout + n * C, C);
        }
    }
    add_chunks(dw, chunk_dw, N, C);
}

// ---------------------------------------------------------------------------------------------------------------------
// QK-norm and RoPE (Su et al. 2021, "RoFormer"). If there are gains w, q and k first go through RMSNorm, either a head
// at a time or whole. Then, in each head at position t, the pair of channels i and i + D / 2 is rotated by the angle
// t * theta^(-2 i / D). v passes through unchanged. Some models turn only a part of each head, which then takes the
// place of D here.
//   out, qkv (N, W) q, then k, then v    w: q's gains, then k's    rope_table (T, D) D / 2 cosines, then D / 2 sines

// Returns token n's row of the table. Without `positions`, its position is its place in its sequence.
static const float *angles_of(const float *rope_table, const int *positions, size_t n, size_t T, const Config *c) {
    return rope_table + (positions ? (size_t)positions[n] : n % T) * rotary_width(c);
}

// `angles` is one row of the table. A `direction` of -1 rotates back, which is also a rotation's backward pass.
static void rotate(float *x, const float *angles, float direction, const Config *c) {
    size_t half = rotary_width(c) / 2;
    x += rotary_start(c);
    for (size_t h = 0; h < c->heads + c->kv_heads; h++, x += qk_head_dim(c))
        for (size_t i = 0; i < half; i += VL) {
            Vec a = vget(x + i, half - i);
            Vec b = vget(x + half + i, half - i);
            Vec cosine = vget(angles + i, half - i);
            Vec sine = vget(angles + half + i, half - i) * direction;
            vput(x + i, a * cosine - b * sine, half - i);
            vput(x + half + i, b * cosine + a * sine, half - i);
        }
}

static void rope_forward(float *out, const float *qkv, const float *w, const float *rope_table, const int *positions,
                         size_t N, size_t T, const Config *c) {
    size_t Q = q_width(c), KV = k_width(c), W = qkv_width(c);
    size_t q_gains = qk_norm_width(c, Q);
    size_t k_gains = qk_norm_width(c, KV);
    size_t normalized = w ? Q + KV : 0;
    float eps = (float)c->norm_eps;
#pragma omp parallel for
    for (size_t n = 0; n < N; n++) {
        const float *x = qkv + n * W;
        float *y = out + n * W;
        if (w) {
            for (size_t i = 0; i < Q; i += q_gains) normalize(y + i, x + i, w, q_gains, eps);
            for (size_t i = Q; i < Q + KV; i += k_gains) normalize(y + i, x + i, w + q_gains, k_gains, eps);
        }
        memcpy(y + normalized, x + normalized, (W - normalized) * sizeof *y);
        rotate(y, angles_of(rope_table, positions, n, T, c), 1, c);
    }
}

// Replaces dout with dqkv. Scratch: chunk_dw (N / CHUNK, gains).
static void rope_backward(float *dout, float *dw, float *chunk_dw, const float *qkv, const float *w,
                          const float *rope_table, const int *positions, size_t N, size_t T, const Config *c) {
    size_t Q = q_width(c), KV = k_width(c), W = qkv_width(c);
    size_t q_gains = qk_norm_width(c, Q);
    size_t k_gains = qk_norm_width(c, KV);
    size_t gains = w ? q_gains + k_gains : 0;
    float eps = (float)c->norm_eps;
#pragma omp parallel for
    for (size_t first = 0; first < N; first += CHUNK) {
        float *sum = memset(chunk_dw + first / CHUNK * gains, 0, gains * sizeof *sum);
        for (size_t n = first; n < min_size(first + CHUNK, N); n++) {
            const float *x = qkv + n * W;
            float *dy = dout + n * W;
            rotate(dy, angles_of(rope_table, positions, n, T, c), -1, c);
            if (!w) continue;
            for (size_t i = 0; i < Q; i += q_gains) normalize_backward(dy + i, sum, x + i, w, q_gains, eps);
            for (size_t i = Q; i < Q + KV; i += k_gains)
                normalize_backward(dy + i, sum + q_gains, x + i, w + q_gains, k_gains, eps);
        }
    }
    add_chunks(dw, chunk_dw, N, gains);
}

// ---------------------------------------------------------------------------------------------------------------------
// Causal grouped-query attention (Ainslie et al. 2023, "GQA"), in which heads / kv_heads query heads share one k and v
//   out (N, Q)    qkv (N, W)    lse (B, heads, T)
//
// For one head of one sequence, where q, k, v and out are each (T, D):
//   S = q @ k.T / sqrt(D)      the scores, which are -infinity where the key comes after the query
//   P = softmax(S)             over the keys
//   out = P @ v
//
// As in FlashAttention (Dao et al. 2022), P is not kept. Each query keeps lse = logsumexp(S), and backward computes:
//   P = exp(S - lse)
//   dv = P.T @ dout
//   dP = dout @ v.T
//   dS = P * (dP - delta)      softmax's backward; each query's delta = sum(P * dP), which equals sum(dout * out)
//   dq = dS @ k / sqrt(D)
//   dk = dS.T @ q / sqrt(D)
// The heads that share a k and v add up their dk and dv.
//
// attention_forward and attention_backward in moe/cpu/attention.h do this a tile at a time. slow_attention in
// dev/tests/c/test_kernels.h is the same in plain loops. A few models have another factor than 1 / sqrt(D), or another
// size for the heads of v, so both are arguments.

// These find the heads in rows of q, k and v side by side, and in attention's output. They serve gradients too.
static Heads q_in(float *qkv, const Config *c) {
    return (Heads){.at = qkv, .pitch = qkv_width(c), .heads = c->heads, .D = qk_head_dim(c)};
}

static Heads k_in(float *qkv, const Config *c) {
    return (Heads){.at = qkv + q_width(c), .pitch = qkv_width(c), .heads = c->kv_heads, .D = qk_head_dim(c)};
}

static Heads v_in(float *qkv, const Config *c) {
    return (Heads){
        .at = qkv + q_width(c) + k_width(c), .pitch = qkv_width(c), .heads = c->kv_heads, .D = v_head_dim(c)};
}

static Heads heads_in(float *out, const Config *c) {
    return (Heads){.at = out, .pitch = attended_width(c), .heads = c->heads, .D = v_head_dim(c)};
}

static Attention attention_of(float *out, float *lse, float *scratch, float *qkv, Batch batch, const Plan *plan) {
    const Config *c = &plan->config;
    return (Attention){.q = q_in(qkv, c),
                       .k = k_in(qkv, c),
                       .v = v_in(qkv, c),
                       .out = heads_in(out, c),
                       .lse = lse,
                       .B = batch.B,
                       .T = batch.T,
                       .scale = score_scale(c),
                       .bf16 = plan->bf16_products,
                       .positions = batch.positions,
                       .scratch = scratch};
}

static AttentionGradients attention_gradients(float *dqkv, float *delta, float *dkv, float *dout, const Config *c) {
    return (AttentionGradients){.dq = q_in(dqkv, c),
                                .dk = k_in(dqkv, c),
                                .dv = v_in(dqkv, c),
                                .dout = heads_in(dout, c),
                                .delta = delta,
                                .dkv = dkv};
}

// ---------------------------------------------------------------------------------------------------------------------
// Variant: Qwen2's and GLM's biases on q, k and v, and Granite's constant multipliers. Both work in place.
//   x (N, W)    bias (W)

static void bias_forward(float *x, const float *bias, size_t N, size_t W) {
#pragma omp parallel for
    for (size_t n = 0; n < N; n++) add_to(x + n * W, bias, W);
}

static void bias_backward(float *dbias, const float *dx, size_t N, size_t W) {
    enum { CHANNELS = 64 };
    if (!dbias) return;
#pragma omp parallel for
    for (size_t c = 0; c < W; c += CHANNELS)
        for (size_t n = 0; n < N; n++) add_to(dbias + c, dx + n * W + c, min_size(CHANNELS, W - c));
}

// x *= factor, which is also its own backward pass. x has N rows of `width`, which are `pitch` apart.
static void multiply(float *x, double factor, size_t N, size_t width, size_t pitch) {
    if (factor == 1) return;
#pragma omp parallel for
    for (size_t n = 0; n < N; n++) scale_row(x + n * pitch, (float)factor, width);
}

// ---------------------------------------------------------------------------------------------------------------------
// Router: it chooses K of the E experts for each token, and gives each a gate (Shazeer et al. 2017, "The Sparsely-Gated
// Mixture-of-Experts Layer"). No token is ever dropped. For one token, whose logits z (E) come from a linear layer:
//   s = softmax(z) or sigmoid(z)       the scores; --router says which
//   ids = the K largest of s + bias    only some models have the bias
//   gates = scale * s[ids] / total     total = sum(s[ids]) under --renormalize, and 1 if not
//
// Each token adds two losses to the objective.
//   The balancing loss, E * sum(f * p), is from Fedus et al. 2021, "Switch Transformers". Here p = s / sum(s), and f is
//   each expert's share of the slots of the token's sequence. Its mean is 1 if the experts are used evenly.
//   The z-loss, logsumexp(z)^2, keeps the logits small. It is from Zoph et al. 2022, "ST-MoE".

typedef struct {
    float *logits; // (N, E) z
    float *p;      // (N, E) s / sum(s)
    float *lse;    // (N) logsumexp(z)
    int *ids;      // (N, K) the chosen experts
    float *gates;  // (N, K)
    int *counts;   // (B, E) how often each sequence chose each expert

    // These serve variants.
    const int *lengths; // (B) as in a Batch, or NULL. Padding has the ids -1, and no part in the losses.
    int *batch_counts;  // (E + 1) under --balance-scope batch, or NULL: see count_over_batch
} Routing;

static size_t tokens_in(Routing r, size_t b, size_t T) { return r.lengths ? (size_t)r.lengths[b] : T; }
static bool is_padding(Routing r, size_t n, size_t T) { return r.lengths && n % T >= tokens_in(r, n / T, T); }

static float sigmoid(float z) { return 1 / (1 + expf(-z)); }

// Finds the K largest values by insertion sort, best first. The lower id wins a tie, and even NaNs give K distinct ids.
static void top_k(int *ids, const float *values, size_t E, size_t K) {
    for (size_t e = 0; e < E; e++) {
        size_t place = min_size(e, K);
        for (; place > 0 && values[e] > values[ids[place - 1]]; place--)
            if (place < K) ids[place] = ids[place - 1];
        if (place < K) ids[place] = (int)e;
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Variant: the router's options, which are sigmoid scores, groups, a selection bias, and balancing over the batch

// Sets p = s / sum(s) for sigmoid scores, as softmax(log(s)). The plain s / (sum(s) + eps) would let a router escape
// the balancing loss, by making all its scores smaller than eps.
static void normalize_sigmoids(float *p, const float *z, size_t E) {
    for (size_t e = 0; e < E; e++) p[e] = fminf(z[e], 0) - log1pf(expf(-fabsf(z[e])));
    softmax(p, p, E, 1);
}

// Returns -sum(p * log(p)).
static float entropy_of(const float *p, size_t E) {
    float sum = 0;
    for (size_t e = 0; e < E; e++) sum -= p[e] > 0 ? p[e] * logf(p[e]) : 0;
    return sum;
}

// In DeepSeek's group-limited routing, the experts form groups of neighbours, and a token may choose only from its best
// few groups, which bounds the machines that it is sent to. A group counts as its largest value under softmax scores,
// and as the sum of its two largest under sigmoids. The values of the other groups become -infinity.
static void keep_best_groups(float *values, const Config *c) {
    size_t groups = c->expert_groups, size = c->experts / groups;
    size_t counted = c->router == SIGMOID_SCORES ? min_size(2, size) : 1;
    float worth[groups];
    for (size_t g = 0; g < groups; g++) {
        int best[2] = {0};
        const float *group = values + g * size;
        top_k(best, group, size, counted);
        worth[g] = group[best[0]] + (counted == 2 ? group[best[1]] : 0);
    }
    int ranking[groups];
    top_k(ranking, worth, groups, groups);
    for (size_t place = c->top_groups; place < groups; place++)
        for (size_t e = 0; e < size; e++) values[(size_t)ranking[place] * size + e] = -INFINITY;
}

// Chooses one token's experts by their scores plus DeepSeek-V3's selection bias, if there is one, and within its best
// groups, if there are several.
static void choose_by_scores(int *ids, const float *z, const float *bias, const Config *c) {
    size_t E = c->experts;
    float values[E];
    if (c->router == SOFTMAX_SCORES) {
        softmax(values, z, E, 1);
    } else {
        for (size_t e = 0; e < E; e++) values[e] = sigmoid(z[e]);
    }
    if (bias) add_to(values, bias, E);
    if (c->expert_groups > 1) keep_best_groups(values, c);
    top_k(ids, values, E, c->top_k);
}

// Under --balance-scope batch (Qiu et al. 2025, "Demons in the Detail"), f is each expert's share of the slots of all
// ranks, in the step's micro-batches so far. A sequence is usually of one kind of text, so balancing each keeps the
// experts from specialising in kinds. `earlier` (E) has this rank's counts from the micro-batches before this one. The
// number of tokens goes after the counts.
static void count_over_batch(Routing r, const size_t *earlier, size_t B, const Config *c) {
    size_t E = c->experts;
    size_t counts[E], slots = 0;
    memcpy(counts, earlier, sizeof counts);
    for (size_t i = 0; i < B * E; i++) counts[i % E] += (size_t)r.counts[i];
    sum_words(counts, E, SUM_COUNTS);
    for (size_t e = 0; e < E; e++) {
        r.batch_counts[e] = (int)counts[e];
        slots += counts[e];
    }
    r.batch_counts[E] = (int)(slots / c->top_k);
}

// ---------------------------------------------------------------------------------------------------------------------
// The router's choice, gates and losses, and their backward pass

// Fills in r.ids. The scores are in the order of the logits, so those are compared: they tell experts apart even where
// scores round to the same float.
static void router_choose(Routing r, const float *bias, size_t N, const Config *c) {
    size_t E = c->experts, K = c->top_k;
#pragma omp parallel for
    for (size_t n = 0; n < N; n++) {
        if (bias || c->expert_groups > 1) choose_by_scores(r.ids + n * K, r.logits + n * E, bias, c);
        else top_k(r.ids + n * K, r.logits + n * E, E, K);
    }
}

// The atomic additions are of integers, so their order does not change the result.
static void count_choices(int *counts, const int *ids, size_t B, size_t T, size_t E, size_t K) {
    memset(counts, 0, B * E * sizeof *counts);
#pragma omp parallel for collapse(2)
    for (size_t b = 0; b < B; b++)
        for (size_t t = 0; t < T; t += CHUNK) {
            int chunk[E];
            memset(chunk, 0, sizeof chunk);
            for (size_t i = t * K; i < min_size(t + CHUNK, T) * K; i++)
                if (ids[b * T * K + i] >= 0) chunk[ids[b * T * K + i]]++;
            for (size_t e = 0; e < E; e++) {
#pragma omp atomic
                counts[b * E + e] += chunk[e];
            }
        }
}

// Fills in the rest of the routing, from its logits and ids.
static void router_forward(Routing r, size_t B, size_t T, const Config *c) {
    size_t E = c->experts, K = c->top_k;
    bool sigmoids = c->router == SIGMOID_SCORES;
#pragma omp parallel for
    for (size_t n = 0; n < B * T; n++) {
        const float *z = r.logits + n * E;
        float *p = r.p + n * E;
        if (is_padding(r, n, T)) {
            for (size_t k = 0; k < K; k++) r.ids[n * K + k] = -1;
            continue;
        }
        r.lse[n] = softmax(p, z, E, 1);
        if (sigmoids) normalize_sigmoids(p, z, E);

        float *gates = r.gates + n * K;
        float sum = 0;
        for (size_t k = 0; k < K; k++) {
            int e = r.ids[n * K + k];
            gates[k] = sigmoids ? sigmoid(z[e]) : p[e];
            sum += gates[k];
        }
        float total = c->renormalize ? sum + 1e-20f : 1;
        for (size_t k = 0; k < K; k++) gates[k] = gates[k] / total * (float)c->routed_scale;
    }
    count_choices(r.counts, r.ids, B, T, E, K);
}

// How often some tokens chose each expert, from which f = counts / (tokens * K).
typedef struct {
    const int *counts; // (E)
    size_t tokens;
} Shares;

// Returns those that token n is balanced with.
static Shares shares_of(Routing r, size_t n, size_t T, size_t E) {
    if (r.batch_counts) return (Shares){.counts = r.batch_counts, .tokens = (size_t)r.batch_counts[E]};
    return (Shares){.counts = r.counts + n / T * E, .tokens = tokens_in(r, n / T, T)};
}

// Returns one token's balancing loss, E * sum(f * p).
static float balance_term(const float *p, Shares f, size_t E, size_t K) {
    float sum = 0;
    for (size_t e = 0; e < E; e++) sum += p[e] * (float)f.counts[e];
    return sum * (float)E / (float)(f.tokens * K);
}

// Returns -sum(p * log(p)) for token n, which is only logged. Under softmax scores, log(p) = z - lse.
static float entropy(Routing r, size_t n, const Config *c) {
    size_t E = c->experts;
    const float *p = r.p + n * E;
    return c->router == SOFTMAX_SCORES ? r.lse[n] - dot(p, r.logits + n * E, E) : entropy_of(p, E);
}

// Adds one layer's losses to the totals, and its counts to `load` (E). Scratch: terms (3, N).
static void router_losses(Totals *totals, size_t *load, float *terms, Routing r, size_t B, size_t T, const Config *c) {
    size_t E = c->experts, N = B * T;
    if (r.batch_counts) count_over_batch(r, load, B, c);
#pragma omp parallel for
    for (size_t n = 0; n < N; n++) {
        bool counts = !is_padding(r, n, T);
        terms[n] = counts ? balance_term(r.p + n * E, shares_of(r, n, T, E), E, c->top_k) : 0;
        terms[N + n] = counts ? r.lse[n] * r.lse[n] : 0;
        terms[2 * N + n] = counts ? entropy(r, n, c) : 0;
    }
    totals->aux_loss += sum_of(terms, N) / (double)moe_layers(c);
    totals->z_loss += sum_of(terms + N, N) / (double)moe_layers(c);
    totals->entropy += sum_of(terms + 2 * N, N) / (double)moe_layers(c);
    for (size_t i = 0; i < B * E; i++) load[i % E] += (size_t)r.counts[i];
}

// The gradient reaches a token's logits by three paths: the balancing loss, the gates and the z-loss. The choice of
// experts is discrete, so ids and f count as constants. The first two paths are taken by way of u = log(s), because
// then both kinds of score have the same equations, and nothing is divided by a tiny score. Below, [i = j] is 1 if
// i = j and 0 if not, and aux_weight and z_weight are the weights of one token's losses in one layer.
//
// 1. The balancing loss is balance = E * sum(f * p). Since p = softmax(u), dp[i]/du[e] = p[i] * ([i = e] - p[e]), so
//      du[e] = aux_weight * p[e] * (E * f[e] - balance)
// 2. The gates are gates[k] = scale * exp(u[ids[k]]) / total. Without renormalising, each is its own derivative:
//      du[ids[k]] += gates[k] * dgates[k]
//    With it, the gates are scale times a softmax over the chosen u, so the derivative of gates[j] by u[ids[k]] is
//    gates[j] * ([j = k] - gates[k] / scale). Summing that over j gives
//      du[ids[k]] += gates[k] * (dgates[k] - mean_dgate), where mean_dgate = sum(gates * dgates) / scale
// 3. The z-loss is lse^2, and the gradient of lse = logsumexp(z) is softmax(z), so
//      dz = z_weight * 2 * lse * softmax(z)
// 4. Last, du goes back to z.
//      dz += du * sigmoid(-z)    for sigmoid scores, where u = log(sigmoid(z))
//      dz += du - p * sum(du)    for softmax scores, where u = z - lse
static void router_backward(float *dlogits, const float *dgates, Routing r, float aux_weight, float z_weight, size_t B,
                            size_t T, const Config *c) {
    size_t E = c->experts, K = c->top_k;
    bool sigmoids = c->router == SIGMOID_SCORES;
#pragma omp parallel for
    for (size_t n = 0; n < B * T; n++) {
        const float *z = r.logits + n * E;
        const float *p = r.p + n * E;
        float *dz = dlogits + n * E;
        float du[E];
        if (is_padding(r, n, T)) {
            memset(dz, 0, E * sizeof *dz);
            continue;
        }

        // 1. The balancing loss
        Shares f = shares_of(r, n, T, E);
        float per_count = (float)E / (float)(f.tokens * K); // E * f = counts * per_count
        float balance = balance_term(p, f, E, K);
        for (size_t e = 0; e < E; e++) du[e] = aux_weight * p[e] * ((float)f.counts[e] * per_count - balance);

        // 2. The gates
        const float *gates = r.gates + n * K;
        float mean_dgate = c->renormalize ? dot(dgates + n * K, gates, K) / (float)c->routed_scale : 0;
        for (size_t k = 0; k < K; k++) du[r.ids[n * K + k]] += gates[k] * (dgates[n * K + k] - mean_dgate);

        // 3. The z-loss
        softmax(dz, z, E, 2 * z_weight * r.lse[n]);

        // 4. From u to z
        float sum = 0;
        for (size_t e = 0; e < E; e++) sum += du[e];
        for (size_t e = 0; e < E; e++) dz[e] += sigmoids ? du[e] * sigmoid(-z[e]) : du[e] - p[e] * sum;
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Experts: each is a SwiGLU MLP (Shazeer 2020, "GLU Variants Improve Transformer").
// For the row of token n and expert e:
//   h1, h3 = x[n] @ up[e].T       up[e] is Hugging Face's gate_proj (W1) stacked on its up_proj (W3)
//   a = gate * silu(h1) * h3
//   y = a @ down[e].T             down[e] is down_proj (W2)
//   out[n] = the sum of y over the token's K rows
//
//   x, out (N, C)    up (E, 2 H, C)    down (E, C, H)    h (R, 2 H) h1, then h3    a (R, H)    y (R, C)
//
// The rows are sorted by expert, so each product is one grouped GEMM for all experts, with no padding. The tokens are
// never copied into that order: the GEMM gathers x[n] as it reads. SwiGLU is the GEMM's epilogue, which means that it
// runs on each part of h as soon as that is finished, while it is still in cache.
//
// The same code serves a dense or shared MLP, as one expert whose rows are the tokens and whose gates are 1.

// The slots, sorted by expert. If K = 2 and two tokens chose experts (2, 0) and (0, 1), the rows are slots 1, 2, 3, 0.
// So offsets = {0, 2, 3, 4}, token = {0, 1, 1, 0} and of_slot = {3, 0, 1, 2}. For a dense MLP, only `count` is set.
typedef struct {
    size_t count;   // R
    size_t first;   // the number of the first row; it is 0, except for tokens that other ranks have sent
    size_t experts; // E, or under --ep those of this rank; in a layer's by_rank, the number of destinations
    int *offsets;   // (E + 1) each expert's first row
    int *token;     // (R) each row's token
    float *gate;    // (R) each row's gate
    int *of_slot;   // (N, K) each slot's row, or -1 if its expert is on another rank
} Rows;

typedef struct {
    Rows rows;
    Parameter up, down;
    size_t C, H;
    float scale;        // multiplies every gate; it is 1, but for Granite's residual multiplier
    float *h;           // (R, 2 H) the only activation of the experts' own that is kept for backward
    float *a;           // (R, H) scratch
    float *dh;          // (R, 2 H) scratch
    float *dgate_parts; // (R, H / GEMM_COLUMNS) scratch: partial sums, since threads may split a row's columns
} Experts;

// A slot whose id is -1 gets no row. `gates` may be NULL.
static void sort_rows(Rows *rows, const int *ids, const float *gates, size_t N, size_t K) {
    // For now, `token` has each row's slot.
    sort_by_key(rows->token + rows->first, rows->offsets, ids, N * K, rows->experts);
    rows->count = (size_t)rows->offsets[rows->experts];
    for (size_t e = 0; e <= rows->experts; e++) rows->offsets[e] += (int)rows->first;
#pragma omp parallel for
    for (size_t slot = 0; slot < N * K; slot++) rows->of_slot[slot] = -1;
#pragma omp parallel for
    for (size_t r = rows->first; r < rows->first + rows->count; r++) {
        int slot = rows->token[r];
        rows->of_slot[slot] = (int)r;
        if (gates) rows->gate[r] = gates[slot];
        rows->token[r] = slot / (int)K;
    }
}

// out[n] = add[n] + the sum of token n's K rows of y, where `add` may be NULL. Each token gathers its own rows in a
// fixed order. Scattering them from the experts would need atomics, and would not repeat exactly.
static void combine(float *out, const float *add, const float *y, const int *of_slot, size_t N, size_t K, size_t C) {
#pragma omp parallel for
    for (size_t n = 0; n < N; n++) {
        if (!add) memset(out + n * C, 0, C * sizeof *out);
        else if (add != out) memcpy(out + n * C, add + n * C, C * sizeof *out);
        for (size_t slot = n * K; slot < (n + 1) * K; slot++)
            if (of_slot[slot] >= 0) add_to(out + n * C, y + (size_t)of_slot[slot] * C, C);
    }
}

// Makes a product a grouped GEMM over the experts of these rows.
static Gemm grouped(const Rows *rows, Gemm g) {
    g.offsets = rows->offsets;
    g.groups = rows->experts;
    return g;
}

// The epilogue of h, which computes a = gate * silu(h1) * h3 for these rows and columns.
static void swiglu_forward(const void *experts, size_t row, size_t rows, size_t col, size_t cols) {
    const Experts e = *(const Experts *)experts;
    size_t end = col + cols;
    for (size_t r = row; r < row + rows; r++) {
        const float *h = e.h + r * 2 * e.H;
        float gate = e.scale * (e.rows.gate ? e.rows.gate[r] : 1);
        for (size_t j = col; j < end; j += VL) {
            Vec h1 = vget(h + j, end - j);
            Vec h3 = vget(h + e.H + j, end - j);
            vput(e.a + r * e.H + j, h1 * vsigmoid(h1) * h3 * gate, end - j);
        }
    }
}

// h = x[token] @ up.T, and then a.
static void experts_up(const Experts *e, const float *x) {
    Gemm g = {.form = A_BT,
              .c = e->h,
              .a = x,
              .m = e->rows.count,
              .n = 2 * e->H,
              .k = e->C,
              .a_rows = e->rows.token,
              .paired = true,
              .epilogue = swiglu_forward,
              .context = e};
    gemm_by_weights(grouped(&e->rows, g), e->up);
}

// y = a @ down.T + add, where `add` may be NULL. In a recomputation, y is NULL too.
static void experts_down(float *y, const float *add, const Experts *e) {
    Gemm g = {.form = A_BT, .c = y, .a = e->a, .m = e->rows.count, .n = e->C, .k = e->H, .add = add};
    gemm_by_weights(grouped(&e->rows, g), e->down);
}

// The experts' backward pass is four grouped GEMMs. out[n] is a plain sum, so each of its rows has dy = dout[n]. Then:
//   da = dout[n] @ down[e]                        GEMM 1, which gathers dout as the forward pass gathers x
//   dgate = sum(da * silu(h1) * h3)               its epilogue; router_backward takes this on to the logits
//   dh1 = da * gate * h3 * silu'(h1)              its epilogue; silu' = sigmoid + silu * (1 - sigmoid)
//   dh3 = da * gate * silu(h1)                    its epilogue
//   dx[n] = the sum of dh @ up[e] over K rows     GEMM 2, and then combine
//   ddown[e] += dout[token].T @ a                 GEMM 3, over all the rows of expert e
//   dup[e] += dh.T @ x[token]                     GEMM 4, likewise
//
// The usual way is to multiply y by the gate, not a. That gives the same output, but then dgate = sum(dout[n] * y), so
// y (R, C) must be kept. Here dgate comes from da, which is needed anyway, and the epilogue computes a again from h. So
// only x, h and the routing are kept, and splitting experts more finely (a larger K, a smaller H) costs almost no
// memory, except that under --ep more ranks keep a copy of x. The idea is from Guo et al. 2025, "SonicMoE".

// The epilogue of GEMM 1. It finds da in the buffer e.a, writes dh and dgate, and replaces da with a for GEMM 3.
static void swiglu_backward(const void *experts, size_t row, size_t rows, size_t col, size_t cols) {
    const Experts e = *(const Experts *)experts;
    for (size_t r = row; r < row + rows; r++) {
        const float *h = e.h + r * 2 * e.H;
        float *dh = e.dh + r * 2 * e.H;
        float *a = e.a + r * e.H;
        float gate = e.scale * (e.rows.gate ? e.rows.gate[r] : 1);
        for (size_t first = col; first < col + cols; first += GEMM_COLUMNS) {
            size_t end = min_size(first + GEMM_COLUMNS, col + cols);
            Vec dgate = vsplat(0);
            for (size_t j = first; j < end; j += VL) {
                Vec da = vget(a + j, end - j);
                Vec h1 = vget(h + j, end - j);
                Vec h3 = vget(h + e.H + j, end - j);
                Vec sigma = vsigmoid(h1);
                Vec silu = h1 * sigma;
                dgate = vfma(da, silu * h3, dgate);
                vput(dh + j, da * gate * h3 * (sigma + silu * (1.f - sigma)), end - j);
                vput(dh + e.H + j, da * gate * silu, end - j);
                vput(a + j, silu * h3 * gate, end - j);
            }
            if (e.rows.gate)
                e.dgate_parts[r * ceil_div(e.H, GEMM_COLUMNS) + first / GEMM_COLUMNS] = e.scale * vsum(dgate);
        }
    }
}

// GEMMs 1 and 2. dx (R, C) is each row's part of its token's gradient, which is still to be combined.
static void experts_backward_input(float *dx, const float *dout, const Experts *e) {
    size_t R = e->rows.count, C = e->C, H = e->H;
    Gemm to_da = {.form = A_B,
                  .c = e->a, // da, until the epilogue replaces it with a
                  .a = dout,
                  .m = R,
                  .n = H,
                  .k = C,
                  .a_rows = e->rows.token,
                  .epilogue = swiglu_backward,
                  .context = e};
    Gemm to_dx = {.form = A_B, .c = dx, .a = e->dh, .m = R, .n = C, .k = 2 * H};
    gemm_by_weights(grouped(&e->rows, to_da), e->down);
    gemm_by_weights(grouped(&e->rows, to_dx), e->up);
}

// GEMMs 3 and 4. They use the a and dh that experts_backward_input left.
static void experts_backward_weights(const float *dout, const float *x, const Experts *e) {
    size_t R = e->rows.count, C = e->C, H = e->H;
    Gemm to_ddown = {.form = AT_B, .a = dout, .b = e->a, .m = C, .n = H, .k = R, .a_rows = e->rows.token};
    Gemm to_dup = {.form = AT_B, .a = e->dh, .b = x, .m = 2 * H, .n = C, .k = R, .b_rows = e->rows.token};
    gemm_into_gradient(grouped(&e->rows, to_ddown), e->down);
    gemm_into_gradient(grouped(&e->rows, to_dup), e->up);
}

// Adds up the partial sums of a row's dgate that experts_backward_input left.
static float dgate_of_row(const Experts *e, size_t row) {
    size_t parts = ceil_div(e->H, GEMM_COLUMNS);
    float sum = 0;
    for (size_t i = 0; i < parts; i++) sum += e->dgate_parts[row * parts + i];
    return sum;
}

// Writes dgates (N, K), which is in order of slots.
static void experts_backward_gates(float *dgates, const Experts *e, size_t slots) {
#pragma omp parallel for
    for (size_t slot = 0; slot < slots; slot++) {
        int row = e->rows.of_slot[slot];
        dgates[slot] = row < 0 ? 0 : dgate_of_row(e, (size_t)row);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Head: the logits are z = x @ w.T, and a token's cross-entropy loss is logsumexp(z) - z[target]. It has `weight` in
// the objective, so dz = weight * (softmax(z) - one_hot(target)).
//   x (N, C)    w (V, C)    scratch: logits (HEAD_ROWS, V), losses (N)
//
// The logits of all N tokens could take more memory than the model. So the tokens go a chunk at a time, and in training
// each chunk's backward pass follows at once, with dz written over z.

enum { HEAD_ROWS = 1024 };

// Returns the sum of the tokens' losses.
static double head_loss(float *dx, float *logits, float *losses, const float *x, Parameter w, const int *targets,
                        float weight, bool train, size_t N, size_t V, size_t C) {
    for (size_t first = 0; first < N; first += HEAD_ROWS) {
        size_t rows = min_size(HEAD_ROWS, N - first);
        linear_forward(logits, NULL, x + first * C, w, rows, V, C);
        lap("head");
#pragma omp parallel for
        for (size_t n = first; n < first + rows; n++) {
            float *z = logits + (n - first) * V;
            float target_logit = z[targets[n]];
            float lse = softmax(z, z, V, weight);
            losses[n] = lse - target_logit;
            z[targets[n]] -= weight;
        }
        lap("cross-entropy");
        if (train) linear_backward(dx + first * C, NULL, logits, x + first * C, w, rows, V, C);
        lap("head backward");
    }
    return sum_of(losses, N);
}

// ---------------------------------------------------------------------------------------------------------------------
// The model's memory

// A Parameter for each row of the tensor table, as in w.router.
#define AS_PARAMETER(name, ...) Parameter name;
typedef struct {
    PARAMETERS(AS_PARAMETER)
} Parameters;

// A layer's weights, and what it keeps for its backward pass. Under --recompute (activation checkpointing), each layer
// has only x, traffic, and its routing's ids and batch_counts to itself. All layers share the other buffers, which
// backward fills again.
typedef struct {
    Parameters w;
    float *x, *attn_in;     // (N, C) the layer's input, and that normalised
    float *qkv, *rotated;   // (N, W) before and after QK-norm and RoPE
    float *attended, *lse;  // (N, Q), (B, heads, T) attention's outputs
    float *middle, *mlp_in; // (N, C) the residual stream after attention, and that normalised
    float *expert_h;        // (R, 2 H) see Experts
    Routing routing;
    Rows rows; // of this rank's own tokens and experts

    // These serve variants.
    float *kv_cache;              // (tokens, W - Q) in sampling, the rotated k and v of the tokens so far
    float *mlp_h;                 // h of the dense or shared MLP
    float *shared_gates;          // (N)
    float *q_latent, *q_normed;   // (N, q_rank) before and after its norm
    float *kv_latent, *kv_normed; // (N, kv_rank + rope_dim), (N, kv_rank)

    // These serve expert parallelism.
    Rows by_rank;                        // this rank's tokens, sorted by their destinations as if those were experts
    Traffic *traffic;                    // (ep, chunks, ep) how many tokens go from each rank to each
    float *received_x;                   // (received tokens, C)
    Rows received_rows[EXCHANGE_CHUNKS]; // they follow `rows` in the experts' buffers
} Layer;

// Tokens with their routing, which is all that the experts need. As dispatch buffers, they are reused by the combine
// step: x for the experts' outputs or for dx, and gates for dgates. `sent` and `received` are named for the dispatch,
// so the combine reads `received` and writes `sent`.
typedef struct {
    float *x, *gates; // (tokens, C), (tokens, K)
    int *ids;         // (tokens, K) numbered among the experts of the receiving rank, or -1 for those of another
} TokenBuffers;

// Buffers that all layers share. Nothing in them outlives the half of a layer that writes it.
typedef struct {
    float *a, *dh, *dgate_parts; // see Experts
    float *y;                    // (R, C) each row's output, or in backward its dx
    float *dgates, *dlogits;     // (N, K), (N, E) the router's gradients
    float *dattended, *dqkv;     // (N, Q), (N, W) the gradients of attention's output and input
    float *delta, *dkv, *tiles;  // for moe/cpu/attention.h
    float *logits;               // (HEAD_ROWS, V)
    float *per_token;            // (3, N) losses that are about to be summed
    float *chunk_dw;             // for add_chunks
    int *order;                  // (N) for embedding_backward
    float *reduced;              // for reduce_scatter
    float *squares;              // the partial sums of a shard's squared norm

    // These serve variants.
    MuonScratch muon;
    int *counted, *counted_targets;  // (N) the tokens that have a target, and those targets
    float *counted_x, *counted_dx;   // (N, C) their rows of the head's input, and of its gradient
    float *dshared_logits;           // (N)
    float *latent_q, *expanded;      // (N, Q), (N, expanded_width); or in backward, their gradients
    float *dlatent, *dlatent_normed; // the gradients of a layer's q_latent and q_normed, or kv_latent and kv_normed

    // These serve expert parallelism.
    int *destinations;                // (N, F) where each token is sent
    int *own_ids;                     // (N, K) numbered among this rank's experts, or -1 for those of another
    TokenBuffers sent, received;      // received.x has only results, since the inputs go to a layer's received_x
    float *sent_dout, *received_dout; // (tokens, C)
} ModelScratch;

typedef struct {
    const Plan *plan;
    const Config *c;
    Arena arena;
    float *(*buckets)[NUM_STATES]; // [bucket][state]: whole for weights and gradients, this rank's shard for moments
    Capacity capacity;             // of the buffers of rows and of received tokens
    Layer *layers;
    Parameters w;       // the tensors outside the layers; like a layer's, they point into the buckets
    float *rope_table;  // (T, D)
    float *x, *head_in; // (N, C) the last layer's output, and that normalised
    float *dstream;     // (N, C) the gradient of the residual stream, as far back as backward has come
    float *dnormed;     // (N, C) the gradient of the output of the norm that backward comes to next
    ModelScratch s;
    Adapter *adapters; // under --lora, [t->index] is that of tensor t
} Model;

enum { NORM_CHUNK = 1 << 14 }; // the elements of a gradient that make one partial sum of its squared norm

// This allocates all of those buffers. It has model_create, model_measure, model_allocate_cache, model_read,
// model_write and model_destroy, and `element`, which finds a tensor's weights, gradients or moments in their bucket.
#include "moe/cpu/buffers.inc"

// ---------------------------------------------------------------------------------------------------------------------
// Variant: multi-head latent attention (DeepSeek-AI 2024, "DeepSeek-V2"). It replaces the linear layer that makes q, k
// and v, and nothing else. All heads' keys and values are expanded from one narrow latent vector, which is then all
// that an inference engine has to cache. RoPE would get in the way of that, so each head of q and k has two parts, of
// which RoPE turns only the second. For k, that part is the same in every head. For a token's input x:
//   q = norm(x @ q_down.T) @ q_up.T          or x @ q_up.T, without --q-rank
//   latent, kr = x @ kv_down.T               of widths kv_rank and rope_dim
//   kp[h], v[h] = norm(latent) @ kv_up.T     for each head h, of widths head_dim and v_dim
//   k[h] = kp[h], kr

// latent = x @ down.T, and out = norm(the first `rank` channels of that) @ up.T. If the rank is 0, out = x @ up.T.
typedef struct {
    Parameter down, gains, up; // (width, C), (rank), (O, rank)
    float *latent, *normed;    // (N, width), (N, rank)
    size_t width, rank, O;
} LowRank;

static LowRank q_projection(const Layer *l, const Config *c) {
    return (LowRank){.down = l->w.q_down,
                     .gains = l->w.q_down_norm,
                     .up = l->w.q_up,
                     .latent = l->q_latent,
                     .normed = l->q_normed,
                     .width = c->q_rank,
                     .rank = c->q_rank,
                     .O = q_width(c)};
}

static LowRank kv_projection(const Layer *l, const Config *c) {
    return (LowRank){.down = l->w.kv_down,
                     .gains = l->w.kv_down_norm,
                     .up = l->w.kv_up,
                     .latent = l->kv_latent,
                     .normed = l->kv_normed,
                     .width = c->kv_rank + c->rope_dim,
                     .rank = c->kv_rank,
                     .O = expanded_width(c)};
}

static void low_rank_forward(float *out, const float *x, LowRank p, size_t N, size_t C) {
    if (!p.rank) {
        linear_forward(out, NULL, x, p.up, N, p.O, C);
        return;
    }
    linear_forward(p.latent, NULL, x, p.down, N, p.width, C);
#pragma omp parallel for
    for (size_t n = 0; n < N; n++)
        normalize(p.normed + n * p.rank, p.latent + n * p.width, p.gains.data, p.rank, LATENT_EPS);
    linear_forward(out, NULL, p.normed, p.up, N, p.O, p.rank);
}

// dx = add + the gradient. s->dlatent has that of the channels beyond the rank already.
static void low_rank_backward(float *dx, const float *add, ModelScratch *s, const float *dout, const float *x,
                              LowRank p, size_t N, size_t C) {
    if (!p.rank) {
        linear_backward(dx, add, dout, x, p.up, N, p.O, C);
        return;
    }
    linear_backward(s->dlatent_normed, NULL, dout, p.normed, p.up, N, p.O, p.rank);
#pragma omp parallel for
    for (size_t first = 0; first < N; first += CHUNK) {
        float *sum = memset(s->chunk_dw + first / CHUNK * p.rank, 0, p.rank * sizeof *sum);
        for (size_t n = first; n < min_size(first + CHUNK, N); n++) {
            float *dlatent = memcpy(s->dlatent + n * p.width, s->dlatent_normed + n * p.rank, p.rank * sizeof *dlatent);
            normalize_backward(dlatent, sum, p.latent + n * p.width, p.gains.data, p.rank, LATENT_EPS);
        }
    }
    add_chunks(p.gains.grad, s->chunk_dw, N, p.rank);
    linear_backward(dx, add, s->dlatent, x, p.down, N, p.width, C);
}

// Writes l->qkv. Dp, Dr and Dv are the widths of kp[h], kr and v[h].
static void latent_forward(Model *m, Layer *l, size_t N) {
    const Config *c = m->c;
    size_t C = c->dim, Dp = c->head_dim, Dr = c->rope_dim, Dv = c->v_dim;
    low_rank_forward(m->s.latent_q, l->attn_in, q_projection(l, c), N, C);
    low_rank_forward(m->s.expanded, l->attn_in, kv_projection(l, c), N, C);
#pragma omp parallel for
    for (size_t n = 0; n < N; n++) {
        for (size_t h = 0; h < c->heads; h++) {
            const float *from = m->s.latent_q + (n * c->heads + h) * (Dp + Dr);
            float *q = head_at(q_in(l->qkv, c), n, h);
            memcpy(q, from, Dp * sizeof *q);
            for (size_t i = 0; i < Dr; i++) q[Dp + i] = from[Dp + rotary_source(i, Dr, c->rope_interleaved)];
        }
        const float *kr = l->kv_latent + n * (c->kv_rank + Dr) + c->kv_rank;
        for (size_t h = 0; h < c->kv_heads; h++) {
            const float *from = m->s.expanded + (n * c->kv_heads + h) * (Dp + Dv);
            float *k = head_at(k_in(l->qkv, c), n, h);
            memcpy(k, from, Dp * sizeof *k);
            for (size_t i = 0; i < Dr; i++) k[Dp + i] = kr[rotary_source(i, Dr, c->rope_interleaved)];
            memcpy(head_at(v_in(l->qkv, c), n, h), from + Dp, Dv * sizeof *from);
        }
    }
}

// Takes m->s.dqkv back to m->dnormed. Each copy above is reversed, and kr's gradient is the sum over its heads.
static void latent_backward(Model *m, Layer *l, size_t N) {
    const Config *c = m->c;
    size_t C = c->dim, Dp = c->head_dim, Dr = c->rope_dim, Dv = c->v_dim;
#pragma omp parallel for
    for (size_t n = 0; n < N; n++) {
        for (size_t h = 0; h < c->heads; h++) {
            const float *dq = head_at(q_in(m->s.dqkv, c), n, h);
            float *to = m->s.latent_q + (n * c->heads + h) * (Dp + Dr);
            memcpy(to, dq, Dp * sizeof *to);
            for (size_t i = 0; i < Dr; i++) to[Dp + rotary_source(i, Dr, c->rope_interleaved)] = dq[Dp + i];
        }
        float *dkr = memset(m->s.dlatent + n * (c->kv_rank + Dr) + c->kv_rank, 0, Dr * sizeof *dkr);
        for (size_t h = 0; h < c->kv_heads; h++) {
            const float *dk = head_at(k_in(m->s.dqkv, c), n, h);
            float *to = m->s.expanded + (n * c->kv_heads + h) * (Dp + Dv);
            memcpy(to, dk, Dp * sizeof *to);
            for (size_t i = 0; i < Dr; i++) dkr[rotary_source(i, Dr, c->rope_interleaved)] += dk[Dp + i];
            memcpy(to + Dp, head_at(v_in(m->s.dqkv, c), n, h), Dv * sizeof *to);
        }
    }
    low_rank_backward(m->dnormed, NULL, &m->s, m->s.expanded, l->attn_in, kv_projection(l, c), N, C);
    low_rank_backward(m->dnormed, m->dnormed, &m->s, m->s.latent_q, l->attn_in, q_projection(l, c), N, C);
}

// ---------------------------------------------------------------------------------------------------------------------
// Variant: the MLP that every token goes through. It is a dense layer's MLP, or an MoE layer's shared experts (Dai et
// al. 2024, "DeepSeekMoE") side by side as one wide MLP.

// Qwen2 gives each token's row of its shared experts the gate sigmoid(mlp_in @ w.T), where w is (1, C).
static void shared_gate_forward(Layer *l, size_t N, size_t C) {
    linear_forward(l->shared_gates, NULL, l->mlp_in, l->w.shared_gate, N, 1, C);
#pragma omp parallel for
    for (size_t n = 0; n < N; n++) l->shared_gates[n] = sigmoid(l->shared_gates[n]);
}

// This follows the MLP's own backward pass, and adds to m->dnormed.
static void shared_gate_backward(Model *m, Layer *l, const Experts *mlp, size_t N) {
#pragma omp parallel for
    for (size_t n = 0; n < N; n++)
        m->s.dshared_logits[n] = dgate_of_row(mlp, n) * l->shared_gates[n] * (1 - l->shared_gates[n]);
    linear_backward(m->dnormed, m->dnormed, m->s.dshared_logits, l->mlp_in, l->w.shared_gate, N, 1, mlp->C);
}

static Experts mlp_of(const Model *m, const Layer *l, size_t N) {
    return (Experts){.rows = {.count = N, .gate = l->w.shared_gate.data ? l->shared_gates : NULL},
                     .up = l->w.mlp_up,
                     .down = l->w.mlp_down,
                     .C = m->c->dim,
                     .H = mlp_width(m->c, (size_t)(l - m->layers)),
                     .scale = (float)m->c->residual_scale,
                     .h = l->mlp_h,
                     .a = m->s.a,
                     .dh = m->s.dh,
                     .dgate_parts = m->s.dgate_parts};
}

// out = middle + mlp(mlp_in). Returns the residual stream that the routed experts add to: `out`, or if the layer has no
// such MLP, `middle` itself. In a recomputation, `out` is NULL.
static const float *mlp_forward(Model *m, Layer *l, float *out, size_t N) {
    Experts mlp = mlp_of(m, l, N);
    if (!mlp.H) return l->middle;
    if (l->w.shared_gate.data) shared_gate_forward(l, N, mlp.C);
    experts_up(&mlp, l->mlp_in);
    experts_down(out, l->middle, &mlp);
    lap("mlp");
    return out;
}

// Returns the gradient of mlp_in that the routed experts add to, or NULL if the layer has no such MLP.
static const float *mlp_backward(Model *m, Layer *l, size_t N) {
    Experts mlp = mlp_of(m, l, N);
    if (!mlp.H) return NULL;
    experts_backward_input(m->dnormed, m->dstream, &mlp);
    experts_backward_weights(m->dstream, l->mlp_in, &mlp);
    if (l->w.shared_gate.data) shared_gate_backward(m, l, &mlp, N);
    lap("mlp backward");
    return m->dnormed;
}

// ---------------------------------------------------------------------------------------------------------------------
// A layer's routed experts take N tokens forward in two steps, and back in two, so that under --ep other work can go in
// between. A forward pass whose `out` is NULL is a recomputation, which stops when it has what backward needs.

static Experts experts_of(const Model *m, const Layer *l, const Rows *rows) {
    return (Experts){.rows = *rows,
                     .up = l->w.expert_up,
                     .down = l->w.expert_down,
                     .C = m->c->dim,
                     .H = m->c->expert_dim,
                     .scale = (float)m->c->residual_scale,
                     .h = l->expert_h,
                     .a = m->s.a,
                     .dh = m->s.dh,
                     .dgate_parts = m->s.dgate_parts};
}

static void routed_up(Model *m, Layer *l, Rows *rows, TokenBuffers in, size_t N) {
    sort_rows(rows, in.ids, in.gates, N, m->c->top_k);
    Experts experts = experts_of(m, l, rows);
    experts_up(&experts, in.x);
    lap("experts");
}

// out = add + the experts' outputs
static void routed_down(Model *m, Layer *l, const Rows *rows, float *out, const float *add, size_t N) {
    Experts experts = experts_of(m, l, rows);
    experts_down(out ? m->s.y : NULL, NULL, &experts);
    lap("experts");
    if (out) combine(out, add, m->s.y, rows->of_slot, N, m->c->top_k, m->c->dim);
    lap("combine");
}

// dx = add + the experts' gradient of their input. It also writes dgates (N, K).
static void routed_backward_input(Model *m, Layer *l, const Rows *rows, float *dx, const float *add, float *dgates,
                                  const float *dout, size_t N) {
    Experts experts = experts_of(m, l, rows);
    experts_backward_input(m->s.y, dout, &experts);
    experts_backward_gates(dgates, &experts, N * m->c->top_k);
    lap("experts backward, input");
    combine(dx, add, m->s.y, rows->of_slot, N, m->c->top_k, m->c->dim);
    lap("combine");
}

static void routed_backward_weights(Model *m, Layer *l, const Rows *rows, const float *dout, const float *x) {
    Experts experts = experts_of(m, l, rows);
    experts_backward_weights(dout, x, &experts);
    lap("experts backward, weights");
}

// ---------------------------------------------------------------------------------------------------------------------
// Variant: expert parallelism (--ep), in which each rank of a group has E / ep of the experts. moe/model/dispatch.h has
// the plan of the all-to-all, with an example.
//
// To a token, the other ranks are like coarser experts, so the same sort_rows and combine serve at both levels. A token
// is sorted by the ranks that it needs, and dispatched to each. That rank sorts it by expert, and sends back the sum of
// its rows. The token's own rank then combines those sums.
//
// To post a message is to start it without waiting. The tokens travel in passes, and each message has work beside it:
//   the link      dispatch 0        dispatch 1   combine 0   combine 1
//   the experts   own tokens, up    pass 0       pass 1      own tokens, down

// Fills in destinations (N, F) and own_ids (N, K), and our row of the matrix of counts.
static void find_destinations(int *destinations, int *own_ids, Traffic *ours, const int *ids, Sender s) {
    size_t N = (size_t)s.N, K = (size_t)s.K, F = (size_t)s.fan_out, count = destination_count((size_t)s.ep);
    int tokens[count], rows[count];
    memset(tokens, 0, sizeof tokens);
    memset(rows, 0, sizeof rows);
#pragma omp parallel for reduction(+ : tokens[:count], rows[:count])
    for (size_t n = 0; n < N; n++) {
        token_destinations(destinations + n * F, ids + n * K, s, n);
        for (size_t i = n * F; i < (n + 1) * F && destinations[i] >= 0; i++) tokens[destinations[i]]++;
        for (size_t slot = n * K; slot < (n + 1) * K; slot++) {
            own_ids[slot] = id_on_rank(s, ids[slot], s.me);
            if (ids[slot] >= 0) rows[destination_of(s, n, ids[slot])]++;
        }
    }
    for (size_t i = 0; i < count; i++) ours[i] = (Traffic){.tokens = tokens[i], .rows = rows[i]};
}

// Fills in l->by_rank and l->traffic. A recomputation makes no new choice, so it still has the others' counts.
static Exchange plan_exchange(Model *m, Layer *l, Sender s, bool new_choice) {
    Group group = expert_group(m->plan->layout);
    size_t count = destination_count(group.size);
    find_destinations(m->s.destinations, m->s.own_ids, l->traffic + group.me * count, l->routing.ids, s);
    sort_rows(&l->by_rank, m->s.destinations, NULL, (size_t)s.N, (size_t)s.fan_out);
    if (new_choice) all_gather(l->traffic, count * sizeof(Traffic), group);
    return exchange_plan(group, l->traffic, m->capacity);
}

// out[r] = x[token[r]], which is the same lookup as an embedding's.
static void gather_rows(float *out, float *x, const Rows *rows, size_t C) {
    embedding_forward(out, (Parameter){.data = x}, rows->token, rows->count, C);
}

// Copies our tokens into the send buffers, in order of destination, with their ids renumbered for that rank.
static void pack_tokens(Model *m, const Layer *l, Sender s) {
    const Rows *sent = &l->by_rank;
    size_t K = m->c->top_k;
    gather_rows(m->s.sent.x, l->mlp_in, sent, m->c->dim);
    gather_rows(m->s.sent.gates, l->routing.gates, sent, K);
#pragma omp parallel
    for (size_t to = 0; to < sent->experts; to++) {
#pragma omp for nowait
        for (size_t i = (size_t)sent->offsets[to] * K; i < (size_t)sent->offsets[to + 1] * K; i++)
            m->s.sent.ids[i] = id_on_rank(s, l->routing.ids[(size_t)sent->token[i / K] * K + i % K], (int)to % s.ep);
    }
}

// These two start one pass of a dispatch, and return the number that wait_for_pass takes.
static size_t post_tokens(Model *m, Layer *l, const Exchange *e, size_t pass) {
    post_all_to_all(DISPATCH, l->received_x, m->s.sent.x, m->c->dim, e, pass);
    post_all_to_all(DISPATCH, m->s.received.gates, m->s.sent.gates, m->c->top_k, e, pass);
    post_all_to_all(DISPATCH, m->s.received.ids, m->s.sent.ids, m->c->top_k, e, pass);
    lap("all-to-all");
    return messages_posted();
}

// Each pass of a ring has overwritten the x and h of the one before, so then the tokens are dispatched again too. Their
// gates arrive where the last pass's dgates are leaving from.
static size_t post_dout(Model *m, Layer *l, const Exchange *e, size_t pass) {
    if (e->ring) wait_for_messages();
    post_all_to_all(DISPATCH, m->s.received_dout, m->s.sent_dout, m->c->dim, e, pass);
    lap("all-to-all");
    return e->ring ? post_tokens(m, l, e, pass) : messages_posted();
}

static void wait_for_pass(size_t messages) {
    wait_for_first_messages(messages);
    lap("all-to-all");
}

// Runs this rank's experts on the tokens of one pass. If there is an `output`, it starts on its way home.
static void received_forward(Model *m, Layer *l, bool output, const Exchange *e, size_t pass) {
    Arrival arrival = arrival_of(e, pass);
    size_t first = arrival.tokens.first, C = m->c->dim, K = m->c->top_k;
    Rows *rows = &l->received_rows[chunk_of_pass(pass)];
    rows->first = arrival.rows.first;
    TokenBuffers in = {
        .x = l->received_x + first * C, .gates = m->s.received.gates + first * K, .ids = m->s.received.ids + first * K};
    routed_up(m, l, rows, in, arrival.tokens.count);
    routed_down(m, l, rows, output ? m->s.received.x + first * C : NULL, NULL, arrival.tokens.count);
    if (output) post_all_to_all(COMBINE, m->s.received.x, m->s.sent.x, C, e, pass); // into sent.x
    lap("all-to-all");
}

// Takes the tokens of one pass backward. Their dx and dgates are on their way home during the weights' products.
static void received_backward(Model *m, Layer *l, const Exchange *e, size_t pass) {
    Slice tokens = arrival_of(e, pass).tokens;
    size_t C = m->c->dim, K = m->c->top_k;
    const Rows *rows = &l->received_rows[chunk_of_pass(pass)];
    const float *dout = m->s.received_dout + tokens.first * C;
    if (e->ring) received_forward(m, l, false, e, pass);
    routed_backward_input(m, l, rows, m->s.received.x + tokens.first * C, NULL, m->s.received.gates + tokens.first * K,
                          dout, tokens.count);
    post_all_to_all(COMBINE, m->s.received.x, m->s.sent.x, C, e, pass);
    post_all_to_all(COMBINE, m->s.received.gates, m->s.sent.gates, K, e, pass);
    lap("all-to-all");
    routed_backward_weights(m, l, rows, dout, l->received_x + tokens.first * C);
}

// out = middle + the shared experts + the routed experts of the whole group.
static void ep_forward(Model *m, Layer *l, float *out, size_t N, bool new_choice) {
    Sender s = sender_of(m->c, expert_group(m->plan->layout), N);
    Exchange e = plan_exchange(m, l, s, new_choice);
    size_t passes = !out && e.ring ? 0 : e.passes; // ep_backward recomputes a ring's passes itself
    if (passes) pack_tokens(m, l, s);
    size_t posted = passes ? post_tokens(m, l, &e, 0) : 0;

    const float *stream = mlp_forward(m, l, out, N);
    routed_up(m, l, &l->rows, (TokenBuffers){.x = l->mlp_in, .gates = l->routing.gates, .ids = m->s.own_ids}, N);
    for (size_t pass = 0; pass < passes; pass++) {
        wait_for_pass(posted);
        if (follows_arrival(&e, pass + 1)) posted = post_tokens(m, l, &e, pass + 1);
        received_forward(m, l, out != NULL, &e, pass);
        if (follows_experts(&e, pass + 1)) posted = post_tokens(m, l, &e, pass + 1);
    }
    routed_down(m, l, &l->rows, out, stream, N);

    wait_for_messages();
    lap("all-to-all");
    if (out) combine(out, out, m->s.sent.x, l->by_rank.of_slot, N, m->capacity.fan_out, m->c->dim);
    lap("combine");
}

// This mirrors ep_forward. dout is dispatched to where its token went, and dx and dgates are combined. The gradients of
// an expert's weights stay on its rank.
static void ep_backward(Model *m, Layer *l, size_t N) {
    size_t C = m->c->dim, K = m->c->top_k, F = m->capacity.fan_out;
    Exchange e = exchange_plan(expert_group(m->plan->layout), l->traffic, m->capacity);
    gather_rows(m->s.sent_dout, m->dstream, &l->by_rank, C);
    if (e.ring) pack_tokens(m, l, sender_of(m->c, e.group, N));
    size_t posted = post_dout(m, l, &e, 0);

    const float *gradient = mlp_backward(m, l, N);
    routed_backward_input(m, l, &l->rows, m->dnormed, gradient, m->s.dgates, m->dstream, N);
    for (size_t pass = 0; pass < e.passes; pass++) {
        wait_for_pass(posted);
        if (follows_arrival(&e, pass + 1)) posted = post_dout(m, l, &e, pass + 1);
        received_backward(m, l, &e, pass);
        if (follows_experts(&e, pass + 1)) posted = post_dout(m, l, &e, pass + 1);
    }
    routed_backward_weights(m, l, &l->rows, m->dstream, l->mlp_in);

    wait_for_messages();
    lap("all-to-all");
    combine(m->dnormed, m->dnormed, m->s.sent.x, l->by_rank.of_slot, N, F, C);
    combine(m->s.dgates, m->s.dgates, m->s.sent.gates, l->by_rank.of_slot, N, F, K);
    lap("combine");
}

// ---------------------------------------------------------------------------------------------------------------------
// A layer, in two halves:
//   middle = x + attention(norm(x))
//   out = middle + mlp(norm(middle)) + experts(norm(middle))
//
// In backward, each half starts with the gradient of its output in m->dstream. It takes that back to the output of its
// norm, in m->dnormed. Then norm_backward adds to m->dstream, which by the residual connection makes it the gradient of
// the input.

static void norm_forward(const Model *m, float *out, const float *x, Parameter w, size_t N) {
    rmsnorm_forward(out, x, w.data, N, m->c->dim, (float)m->c->norm_eps);
    lap("rmsnorm");
}

static void norm_backward(Model *m, const float *x, Parameter w, size_t N) {
    rmsnorm_backward(m->dstream, w.grad, m->s.chunk_dw, m->dnormed, x, w.data, N, m->c->dim, (float)m->c->norm_eps);
    lap("rmsnorm backward");
}

// Attention's output is linear in v, so Granite's residual multiplier is applied to that.
static void attention_half_forward(Model *m, Layer *l, Batch batch) {
    const Config *c = m->c;
    size_t T = batch.T, N = batch.B * T, C = c->dim, W = qkv_width(c);
    norm_forward(m, l->attn_in, l->x, l->w.attn_norm, N);
    if (c->kv_rank) latent_forward(m, l, N);
    else linear_forward(l->qkv, NULL, l->attn_in, l->w.qkv, N, W, C);
    if (c->qkv_bias) bias_forward(l->qkv, l->w.qkv_bias.data, N, W);
    lap("projections");
    rope_forward(l->rotated, l->qkv, l->w.qk_norm.data, m->rope_table, batch.positions, N, T, c);
    multiply(v_in(l->rotated, c).at, c->residual_scale, N, v_width(c), W);
    lap("qk-norm, rope");
    Attention attention = attention_of(l->attended, l->lse, m->s.tiles, l->rotated, batch, m->plan);
    if (is_sampling && N) attention_with_cache(attention, l->kv_cache, batch.past);
    else attention_forward(attention);
    lap_with("attention", attention_forward_flops(c, attention_lengths(batch_work(batch))));
    linear_forward(l->middle, l->x, l->attended, l->w.attn_out, N, C, attended_width(c));
    lap("projections");
}

static void attention_half_backward(Model *m, Layer *l, Batch batch) {
    const Config *c = m->c;
    size_t T = batch.T, N = batch.B * T, C = c->dim, W = qkv_width(c);
    linear_backward(m->s.dattended, NULL, m->dstream, l->attended, l->w.attn_out, N, C, attended_width(c));
    lap("projections backward");
    attention_backward(attention_of(l->attended, l->lse, m->s.tiles, l->rotated, batch, m->plan),
                       attention_gradients(m->s.dqkv, m->s.delta, m->s.dkv, m->s.dattended, c));
    lap_with("attention backward", 2 * attention_forward_flops(c, attention_lengths(batch_work(batch))));
    multiply(v_in(m->s.dqkv, c).at, c->residual_scale, N, v_width(c), W);
    rope_backward(m->s.dqkv, l->w.qk_norm.grad, m->s.chunk_dw, l->qkv, l->w.qk_norm.data, m->rope_table,
                  batch.positions, N, T, c);
    lap("qk-norm, rope backward");
    if (c->qkv_bias) bias_backward(l->w.qkv_bias.grad, m->s.dqkv, N, W);
    if (c->kv_rank) latent_backward(m, l, N);
    else linear_backward(m->dnormed, NULL, m->s.dqkv, l->attn_in, l->w.qkv, N, W, C);
    lap("projections backward");
    norm_backward(m, l->x, l->w.attn_norm, N);
}

// A recomputation does not `choose`: the tokens go to the experts that they went to the first time. Without shared
// experts, mlp_forward only returns l->middle, and mlp_backward NULL.
static void mlp_half_forward(Model *m, Layer *l, float *out, Batch batch, bool choose) {
    const Config *c = m->c;
    size_t N = batch.B * batch.T, C = c->dim;
    norm_forward(m, l->mlp_in, l->middle, l->w.mlp_norm, N);
    if (!l->w.router.data) { // a dense layer
        mlp_forward(m, l, out, N);
        return;
    }
    linear_forward(l->routing.logits, NULL, l->mlp_in, l->w.router, N, c->experts, C);
    if (choose) router_choose(l->routing, l->w.router_bias.data, N, c);
    l->routing.lengths = batch.lengths;
    router_forward(l->routing, batch.B, batch.T, c);
    lap("router");
    if (m->plan->layout.ep > 1) {
        ep_forward(m, l, out, N, choose);
    } else {
        const float *stream = mlp_forward(m, l, out, N);
        TokenBuffers in = {.x = l->mlp_in, .gates = l->routing.gates, .ids = l->routing.ids};
        routed_up(m, l, &l->rows, in, N);
        routed_down(m, l, &l->rows, out, stream, N);
    }
}

// The MLP, the routed experts and the router all read mlp_in, so their three gradients add up in m->dnormed.
static void mlp_half_backward(Model *m, Layer *l, Batch batch) {
    const Config *c = m->c;
    size_t N = batch.B * batch.T, C = c->dim;
    if (!l->w.router.data) { // a dense layer
        mlp_backward(m, l, N);
    } else {
        if (m->plan->layout.ep > 1) {
            ep_backward(m, l, N);
        } else {
            const float *gradient = mlp_backward(m, l, N);
            routed_backward_input(m, l, &l->rows, m->dnormed, gradient, m->s.dgates, m->dstream, N);
            routed_backward_weights(m, l, &l->rows, m->dstream, l->mlp_in);
        }
        double weight = batch.router_weight / (double)moe_layers(c); // the router's losses are means over layers
        router_backward(m->s.dlogits, m->s.dgates, l->routing, (float)(m->plan->aux_loss * weight),
                        (float)(m->plan->z_loss * weight), batch.B, batch.T, c);
        linear_backward(m->dnormed, m->dnormed, m->s.dlogits, l->mlp_in, l->w.router, N, c->experts, C);
        lap("router backward");
    }
    norm_backward(m, l->middle, l->w.mlp_norm, N);
}

// ---------------------------------------------------------------------------------------------------------------------
// Variant: the head on examples. It is often a third of the model's work, and is needed only where there is a target.

static double counted_head_loss(Model *m, Batch batch) {
    ModelScratch *s = &m->s;
    size_t N = batch.B * batch.T, C = m->c->dim;
    size_t count = 0;
    for (size_t n = 0; n < N; n++) {
        if (batch.targets[n] == NO_TARGET) continue;
        s->counted[count] = (int)n;
        s->counted_targets[count++] = batch.targets[n];
    }
    embedding_forward(s->counted_x, (Parameter){.data = m->head_in}, s->counted, count, C); // gathers their rows
    double loss = head_loss(s->counted_dx, s->logits, s->per_token, s->counted_x, m->w.head, s->counted_targets,
                            batch.token_weight, batch.train, count, m->c->vocab, C);
    if (!batch.train) return loss;
    memset(m->dnormed, 0, N * C * sizeof *m->dnormed);
#pragma omp parallel for
    for (size_t i = 0; i < count; i++)
        memcpy(m->dnormed + (size_t)s->counted[i] * C, s->counted_dx + i * C, C * sizeof(float));
    return loss;
}

// ---------------------------------------------------------------------------------------------------------------------
// Variant: an evaluation may ask for each token's experts and loss.

static void copy_routing(Batch batch, Routing r, size_t moe_layer, size_t K) {
    size_t slots = batch.B * batch.T * K;
    memcpy(batch.findings.ids + moe_layer * slots, r.ids, slots * sizeof *r.ids);
    memcpy(batch.findings.gates + moe_layer * slots, r.gates, slots * sizeof *r.gates);
}

static void copy_losses(Batch batch, const float *losses) {
    memcpy(batch.findings.losses, losses, batch_work(batch).targets * sizeof *losses);
}

// ---------------------------------------------------------------------------------------------------------------------
// The model: embedding, layers, norm, head. `multiply` does nothing, except in Granite.

// If `totals` is NULL, it computes no losses, and stops before the head. The test of gradients does not `choose`, so
// that a small change to a weight cannot send a token to another expert.
static void decoder_forward(Model *m, Batch batch, Totals *totals, bool choose) {
    const Config *c = m->c;
    size_t N = batch.B * batch.T, C = c->dim;
    embedding_forward(m->layers[0].x, m->w.embedding, batch.inputs, N, C);
    multiply(m->layers[0].x, c->embedding_scale, N, C, C);
    lap("embedding");
    for (size_t i = 0; i < c->layers; i++) {
        Layer *l = &m->layers[i];
        attention_half_forward(m, l, batch);
        float *out = i + 1 < c->layers ? m->layers[i + 1].x : m->x;
        mlp_half_forward(m, l, out, batch, choose);
        if (!totals || !l->w.router.data) continue;
        size_t *load = totals->load + (i - c->dense_layers) * c->experts;
        router_losses(totals, load, m->s.per_token, l->routing, batch.B, batch.T, c);
        if (batch.findings.ids) copy_routing(batch, l->routing, i - c->dense_layers, c->top_k);
        lap("router");
    }
    norm_forward(m, m->head_in, m->x, m->w.final_norm, N);
    multiply(m->head_in, 1 / c->logit_divisor, N, C, C);
    if (!totals) return;
    if (batch.lengths) totals->loss += counted_head_loss(m, batch);
    else
        totals->loss += head_loss(m->dnormed, m->s.logits, m->s.per_token, m->head_in, m->w.head, batch.targets,
                                  batch.token_weight, batch.train, N, c->vocab, C);
    if (batch.findings.losses) copy_losses(batch, m->s.per_token);
}

static void model_forward_and_loss(void *model, Batch batch, Totals *totals) {
    flush_subnormals(true);
    decoder_forward(model, batch, totals, true);
    flush_subnormals(false);
}

// The head's backward pass ran with the forward pass, and left its gradient in m->dnormed.
static void model_backward(void *model, Batch batch) {
    Model *m = model;
    const Config *c = m->c;
    size_t N = batch.B * batch.T, C = c->dim;
    flush_subnormals(true);
#pragma omp parallel for
    for (size_t n = 0; n < N; n++) memset(m->dstream + n * C, 0, C * sizeof *m->dstream);
    multiply(m->dnormed, 1 / c->logit_divisor, N, C, C);
    norm_backward(m, m->x, m->w.final_norm, N);
    for (size_t i = c->layers; i-- > 0;) {
        Layer *l = &m->layers[i];
        if (m->plan->recompute && i + 1 < c->layers) { // the last layer's activations are still there
            attention_half_forward(m, l, batch);
            mlp_half_forward(m, l, NULL, batch, false);
        }
        mlp_half_backward(m, l, batch);
        attention_half_backward(m, l, batch);
    }
    multiply(m->dstream, c->embedding_scale, N, C, C);
    embedding_backward(m->w.embedding.grad, m->s.order, m->dstream, batch.inputs, N, C);
    flush_subnormals(false);
    lap("embedding backward");
}

static void model_next_token_logits(void *model, Batch batch, float *logits) {
    Model *m = model;
    size_t N = batch.B * batch.T, C = m->c->dim;
    int position = (int)batch.past;
    if (batch.past) batch.positions = &position;
    is_sampling = true;
    flush_subnormals(true);
    decoder_forward(m, batch, NULL, true);
    if (N) linear_forward(logits, NULL, m->head_in + (N - 1) * C, m->w.head, 1, m->c->vocab, C);
    flush_subnormals(false);
    is_sampling = false;
}

// ---------------------------------------------------------------------------------------------------------------------
// Variant: Muon. It takes AdamW's place in step 3 of the next section, for the matrices of attention and the MLPs.

// No rank starts to iterate before all have sent what they must.
static void muon(Model *m, Update update) {
    FOR_TENSORS(t, m->plan->tensors) {
        Slice owned = owned_slice(m->plan, t);
        if (t->updater != MUON || !owned.count) continue;
        muon_momentum(element(m, GRADIENTS, t, owned.first), element(m, ADAM_M, t, owned.first), owned.count, update);
        post_cut_matrices(element(m, GRADIENTS, t, local_slice(m->plan, GRADIENTS, t).first), t, m->plan);
        wait_for_messages();
    }
    FOR_TENSORS(t, m->plan->tensors) {
        if (t->updater != MUON) continue;
        FOR_STACKS(s, t, owned_slice(m->plan, t))
            muon_update(element(m, WEIGHTS, t, s.slice.first), element(m, GRADIENTS, t, s.slice.first), s,
                        owned_slice(m->plan, t), t->decay, update, m->s.muon);
    }
    lap("muon");
}

// ---------------------------------------------------------------------------------------------------------------------
// AdamW under ZeRO-1 (Rajbhandari et al. 2020). Each rank has run forward and backward on its own part of the batch,
// with whole copies of the weights that it holds. Plain data parallelism would now all-reduce the gradients, and every
// rank would make the same update. ZeRO-1 cuts each bucket of tensors into shards, and gives each shard one owner:
//   1. Reduce-scatter: each rank gets the gradient of its own shard, summed over the ranks that hold the bucket.
//   2. Each rank sums the squares of its shards. train_step adds those up over all ranks, to clip by the global norm.
//   3. Each rank runs AdamW on its shards, so it needs the moments m and v of those alone.
//   4. All-gather: each rank sends its new weights to the others, and all copies are whole and equal again.
// Steps 1 and 4 together send as much as the all-reduce would, but the moments are stored only once.
//
// The gradients are summed and not averaged, since each token's loss was already divided by the tokens of the whole
// step. All ranks hold a dense bucket. A bucket of experts is held only by their replicas, one in each expert group,
// and each replica's gradient already covers the tokens of its whole group. moe/model/sharding.h has an example.
// With one rank, a shard is the whole bucket, and steps 1 and 4 do nothing.

// Steps 1 and 2. Every parameter has one owner, so the sum of the results over all ranks counts it once.
static double model_reduce_gradients(void *model) {
    Model *m = model;
    double sum = 0;
    flush_subnormals(true);
    for (size_t i = 0; i < m->plan->sharding.bucket_count; i++) {
        const Bucket *b = &m->plan->sharding.buckets[i];
        reduce_scatter(m->buckets[i][GRADIENTS], m->s.reduced, b->shard, b->group);
        if (world.ranks > 1) lap("reduce-scatter");
        const float *g = m->buckets[i][GRADIENTS] + own_shard(b).first;
#pragma omp parallel for if (b->shard > NORM_CHUNK)
        for (size_t at = 0; at < b->shard; at += NORM_CHUNK)
            m->s.squares[at / NORM_CHUNK] = dot(g + at, g + at, min_size(NORM_CHUNK, b->shard - at));
        sum += sum_of(m->s.squares, ceil_div(b->shard, NORM_CHUNK));
        lap("gradient norm");
    }
    flush_subnormals(false);
    return sum;
}

// moe/model/optimizer.h has the equations. This also zeroes the gradient, as reduce_scatter did in the other shards.
static void adamw(float *w, float *gradient, float *m, float *v, size_t n, AdamRates a) {
#pragma omp simd
    for (size_t i = 0; i < n; i++) {
        float g = gradient[i] * a.clip_scale;
        gradient[i] = 0;
        m[i] = a.beta1 * m[i] + a.one_minus_beta1 * g;
        v[i] = a.beta2 * v[i] + a.one_minus_beta2 * g * g;
        w[i] = a.decay_factor * w[i] - a.step_size * m[i] / (sqrtf(v[i]) * a.v_correction + a.eps);
    }
}

// Steps 3 and 4.
static void model_optimizer_step(void *model, Update update) {
    Model *m = model;
    flush_subnormals(true);
#pragma omp parallel
    FOR_TENSORS(t, m->plan->tensors) {
        if (t->updater != ADAMW) continue;
        Slice owned = thread_slice(m, t); // this thread's part of what this rank owns
        if (!owned.count) continue;
        adamw(element(m, WEIGHTS, t, owned.first), element(m, GRADIENTS, t, owned.first),
              element(m, ADAM_M, t, owned.first), element(m, ADAM_V, t, owned.first), owned.count,
              adam_rates(update, t->decay));
    }
    lap("adamw");
    if (m->c->tuning.muon) muon(m, update);
    flush_subnormals(false);
    for (size_t i = 0; i < m->plan->sharding.bucket_count; i++) {
        const Bucket *b = &m->plan->sharding.buckets[i];
        all_gather(m->buckets[i][WEIGHTS], b->shard * sizeof(float), b->group);
    }
    if (world.ranks > 1) lap("all-gather");
}

static const Backend cpu_backend = {
    .measure = model_measure,
    .create = model_create,
    .forward_and_loss = model_forward_and_loss,
    .backward = model_backward,
    .reduce_gradients = model_reduce_gradients,
    .optimizer_step = model_optimizer_step,
    .next_token_logits = model_next_token_logits,
    .allocate_cache = model_allocate_cache,
    .read = model_read,
    .write = model_write,
    .destroy = model_destroy,
};

// ---------------------------------------------------------------------------------------------------------------------
// Variant: balancing without an auxiliary loss (DeepSeek-AI 2024, "DeepSeek-V3 Technical Report"), on either device.
// Once a step, each expert's selection bias += rate * sign(mean count - its count). The counts are those of all ranks,
// so every rank makes the same change.

static void update_selection_bias(Device d, const size_t *load, float rate) {
    const Config *c = &d.plan->config;
    FOR_TENSORS(t, d.plan->tensors) {
        if (t->updater != LOAD_BALANCING) continue;
        const size_t E = c->experts;
        const size_t *counts = load + (t->layer - c->dense_layers) * E;
        size_t total = 0;
        float bias[E];
        d.backend->read(d.model, WEIGHTS, t, (Slice){.first = 0, .count = E}, bias);
        for (size_t e = 0; e < E; e++) total += counts[e];
        for (size_t e = 0; e < E; e++) {
            int sign = (counts[e] * E < total) - (counts[e] * E > total);
            bias[e] += rate * (float)sign;
        }
        d.backend->write(d.model, WEIGHTS, t, (Slice){.first = 0, .count = E}, bias);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// The training loop. From here on, the model is known only by its Backend, so the same loop drives a GPU.

// After a linear warm-up, the rate is constant, follows half a cosine, or is constant until a linear decay at the end
// (WSD, for warmup-stable-decay). Steps count from 1.
static double learning_rate(const Options *o, size_t step) {
    if (step <= o->warmup) return o->lr * (double)step / (double)o->warmup;
    double left = (double)(o->steps - step);
    double height = 1; // of the rate, from 0 at min_lr to 1 at lr
    if (o->schedule == COSINE) height = (1 - cos(M_PI * left / (double)(o->steps - o->warmup))) / 2;
    double decay = (double)min_size(o->decay_steps, o->steps - o->warmup);
    if (o->schedule == WSD && left < decay) height = left / decay;
    return height == 1 ? o->lr : o->min_lr + (o->lr - o->min_lr) * height;
}

// Takes one optimiser step, with gradients accumulated over micro-batches. If the loss or the gradient is not finite,
// or if the data is faulty, the weights, the moments and the position in the data stay as they were.
static StepReport train_step(Run *run) {
    const Options *o = &run->options;
    Device d = run->device;
    Work size = step_size(run);            // of the whole step, on all ranks
    size_t share = o->batch / world.ranks; // this rank's sequences
    double start = now();
    double waited_before = world.waited;
    profile_run(o->profile);

    Totals totals = fresh_totals(run);
    double flops = 0;
    for (size_t first = 0; first < share; first += o->micro_batch) {
        size_t B = min_size(o->micro_batch, share - first);
        Batch batch = training_batch(run, run->progress.position + world.rank * share + first, B);
        batch.train = true;
        batch.token_weight = 1 / (float)max_size(size.targets, 1);
        batch.router_weight = 1 / (float)size.tokens;
        batch.last = first + B == share;
        lap("data");
        d.backend->forward_and_loss(d.model, batch, &totals);
        d.backend->backward(d.model, batch);
        flops += training_flops(&d.plan->config, batch_work(batch));
    }

    double own_squares = d.backend->reduce_gradients(d.model);
    double norm = sqrt(sum_real(own_squares));
    double lr = learning_rate(o, run->progress.step + 1);
    size_t problems = sum_over_ranks(&totals, &flops, run);
    if (problems) save_and_fail(run);
    bool finite = isfinite(totals.loss + totals.aux_loss + totals.z_loss + norm);
    if (finite) {
        run->progress.step++;
        Update update = {.step = run->progress.step,
                         .lr = lr,
                         .beta1 = o->beta1,
                         .beta2 = o->beta2,
                         .eps = o->adam_eps,
                         .weight_decay = o->weight_decay,
                         .momentum = o->momentum,
                         .clip_scale = o->clip > 0 ? fmin(1, o->clip / (norm + 1e-6)) : 1}; // as in clip_grad_norm_
        d.backend->optimizer_step(d.model, update);
        update_selection_bias(d, totals.load, (float)o->bias_rate);
        advance_data(run);
        run->progress.tokens += size.tokens;
    }
    profile_run(false);
    double waited = sum_real(world.waited - waited_before) / (double)world.ranks;
    return (StepReport){.totals = totals,
                        .tokens = size.tokens,
                        .targets = size.targets,
                        .flops = flops,
                        .grad_norm = norm,
                        .lr = lr,
                        .seconds = now() - start,
                        .waited = waited,
                        .finite = finite};
}

static bool due(size_t step, size_t every) { return every && step % every == 0; }

static void train(Run *run) {
    const Options *o = &run->options;
    size_t first_step = run->progress.step;
    print_rate_change(run, learning_rate);
    while (run->progress.step < o->steps) {
        StepReport report = train_step(run);
        if (!report.finite) stop_diverged(run, describe_bad_step(run, &report).s);
        log_step(&run->output.log, &run->progress, &report, o);
        if (report.targets) watch_loss(run, mean_loss(&report));

        size_t step = run->progress.step;
        bool last = step == o->steps;
        if (o->eval_every && (last || due(step, o->eval_every))) evaluate(run);
        bool stop = stop_requested() && !last;
        if (last || stop || (o->save_every == AUTO ? save_is_overdue(run) : due(step, o->save_every))) save(run);
        if (stop) break;
    }
    if (o->profile) profile_print(run->progress.step - first_step);
}

int main(int argc, char **argv) {
    static Run run;
    const Options *o = &run.options;
    if (run_start(&run, argc, argv, &cpu_backend)) {
        if (o->steps) train(&run);
        if (!o->steps && o->eval_every) evaluate(&run);
        if (!o->steps && o->out) save(&run);
        end_training(&run);
        write_trace(&run);
        sample(&run);
        export_model(&run);
    }
    return run_finish(&run);
}
