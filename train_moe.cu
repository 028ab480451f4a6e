// The CUDA model: train_moe.c's layers, under the same names and in the same order, and then AdamW. That file has the
// derivations, and the loop that drives both. A run starts by comparing the two, so change them together.
//
//   B sequences   T their length   N = B T tokens   C channels   V vocabulary   D head size
//   E experts     K experts per token   H expert width   R rows, one for each (token, expert) pair
//
// Activations and matrices are bf16. Sums, the router, norm gains, gradients of weights and the optimiser are fp32.
// Every sum has one owner and one order, so a run repeats bit for bit. Nothing here waits for the card unless it says
// so. The tuned kernels are in moe/cuda/: attention, the grouped GEMM and the sort. vectors.cuh has Eight, the
// channels that a thread takes at a time, and Sum, a row that is added up from its terms only as it is read.
#include "moe/cuda/arena.cuh"
#include "moe/cuda/attention.cuh"
#include "moe/cuda/gemm_choice.cuh"
#include "moe/cuda/nccl.cuh"
#include "moe/cuda/sort.cuh"
#include "moe/rope.h"

// ---------------------------------------------------------------------------------------------------------------------
// Embedding: out[n] = w[token[n]], which the first norm reads as a Sum
//   w (V, C)

static Sum embedding_forward(const bf16 *w, const int *tokens) { return gathered(w, tokens); }

// With the positions sorted by token, the block at the start of each run adds it up, for 256 channels. One token may be
// a tenth of the text, so its warps take turns.
static __global__ void embedding_backward_kernel(float *dw, const bf16 *dout, const int *tokens, const int *order,
                                                 size_t N, size_t C) {
    __shared__ __align__(16) float sums[WARPS][8 * WARP];
    const size_t first = blockIdx.x, token = tokens[order[first]], channels = blockIdx.y * 8 * WARP;
    if (first && tokens[order[first - 1]] == token) return;
    Eight sum = 0;
    if (size_t c = channels + 8 * lane(); c < C)
        for (size_t i = first + warp(); i < N && tokens[order[i]] == token; i += WARPS)
            sum += load(dout + order[i] * C + c);
    store(sums[warp()] + 8 * lane(), sum);
    __syncthreads();
    float total = 0;
    for (int w = 0; w < WARPS; w++) total += sums[w][threadIdx.x];
    if (channels + threadIdx.x < C) dw[token * C + channels + threadIdx.x] += total;
}

static void embedding_backward(float *dw, int *scratch, const bf16 *dout, const int *tokens, size_t N, size_t V,
                               size_t C) {
    static_assert(BLOCK == 8 * WARP, "a thread for each of a warp's channels");
    const int *order = order_by_key(scratch, tokens, N, V);
    launch(embedding_backward_kernel, dim3(N, ceil_div(C, BLOCK)), BLOCK, dw, dout, tokens, order, N, C);
}

// ---------------------------------------------------------------------------------------------------------------------
// Linear: out = x w'
//   out (N, O)    x (N, C)    w (O, C)

static void linear_forward(bf16 *out, const bf16 *x, const bf16 *w, size_t N, size_t O, size_t C) {
    matmul(A_BT, out, false, x, w, N, O, C);
}

static void linear_backward(bf16 *dx, float *dw, const bf16 *dout, const bf16 *x, const bf16 *w, size_t N, size_t O,
                            size_t C) {
    matmul(A_B, dx, false, dout, w, N, C, O);
    matmul(AT_B, dw, true, dout, x, O, C, N);
}

// ---------------------------------------------------------------------------------------------------------------------
// Residual and RMSNorm: x = sum, and out = w * x * r, where r = 1 / sqrt(mean(x^2) + eps)
//   out, x (N, C)    w (C)
//
// Half a layer leaves its output as a Sum: the stream, a dense branch, and each token's rows from the experts. The next
// norm adds them up as it reads, so neither the residual nor combining the experts is a pass of its own.

DEVICE float rms_scale(float squares, int width, float eps) { return rsqrtf(squares / width + eps); }

// A warp for each token, which reads x back from the cache.
static __global__ void rmsnorm_forward_kernel(bf16 *out, bf16 *x, Sum sum, const float *w, size_t N, int C, float eps) {
    const size_t n = grid_warp();
    if (n >= N) return;
    float squares = 0;
    for (int c = 8 * lane(); c < C; c += 8 * WARP) {
        Eight rounded = widen(narrow(sum.at(n, c, C)));
        store(x + n * C + c, rounded);
        squares += dot(rounded, rounded);
    }
    float r = rms_scale(lanes_sum(squares), C, eps);
    for (int c = 8 * lane(); c < C; c += 8 * WARP) store(out + n * C + c, load(w + c) * (load(x + n * C + c) * r));
}

static void rmsnorm_forward(bf16 *out, bf16 *x, Sum sum, const float *w, size_t N, size_t C, float eps) {
    launch(rmsnorm_forward_kernel, ceil_div(N, WARPS), BLOCK, out, x, sum, w, N, C, eps);
}

// Every token adds to a gain's gradient. A block sums its chunk of tokens into a row, and the rows are added after.
constexpr int CHUNK = 16;

// What a norm's backward pass needs of a whole row: r, and the gradient's part along x.
struct RowTerms {
    float r, along;
};

DEVICE RowTerms row_terms(float squares, float dout_w_x, int width, float eps) {
    float r = rms_scale(squares, width, eps);
    return {r, dout_w_x * r * r / width};
}

DEVICE Eight normalize_backward(Eight &dw, Eight dout, Eight x, Eight w, RowTerms t) {
    dw += dout * x * t.r;
    return (dout * w - x * t.along) * t.r;
}

// First a warp for each token, for its terms. Then a thread for each eight channels, which goes down the chunk.
static __global__ void rmsnorm_backward_kernel(bf16 *dx, float *chunk_dw, bf16 *dout, Sum sum, const bf16 *x,
                                               const float *w, size_t N, int C, float eps) {
    __shared__ RowTerms terms[CHUNK];
    const size_t first = (size_t)blockIdx.x * CHUNK, end = min(first + CHUNK, N);
    for (size_t n = first + warp(); n < end; n += WARPS) {
        float squares = 0, along = 0;
        for (int c = 8 * lane(); c < C; c += 8 * WARP) {
            Eight d = widen(narrow(sum.at(n, c, C))), value = load(x + n * C + c);
            if (sum.rows) store(dout + n * C + c, d);
            squares += dot(value, value), along += dot(d * load(w + c), value);
        }
        terms[n - first] = row_terms(lanes_sum(squares), lanes_sum(along), C, eps);
    }
    __syncthreads();
    for (int c = 8 * threadIdx.x; c < C; c += 8 * BLOCK) {
        Eight gain = load(w + c), dw = 0;
        for (size_t n = first; n < end; n += 2) { // two tokens' loads in flight
            uint4 in[2][3];
            UNROLLED for (int i = 0; i < 2; i++) {
                const size_t at = (n + i) * C + c;
                in[i][0] = load_if(n + i < end, dx + at), in[i][1] = load_if(n + i < end, dout + at),
                in[i][2] = load_if(n + i < end, x + at);
            }
            UNROLLED for (int i = 0; i < 2 && n + i < end; i++) {
                store(dx + (n + i) * C + c, widen(in[i][0]) + normalize_backward(dw, widen(in[i][1]), widen(in[i][2]),
                                                                                 gain, terms[n + i - first]));
            }
        }
        store(chunk_dw + (size_t)blockIdx.x * C + c, dw);
    }
}

// Adds to dx. The gradient of out is `sum`, whose first term, if it has one, is dout. Scratch: chunk_dw (N / CHUNK, C).
static void rmsnorm_backward(bf16 *dx, float *dw, float *chunk_dw, bf16 *dout, Sum sum, const bf16 *x, const float *w,
                             size_t N, size_t C, float eps) {
    launch(rmsnorm_backward_kernel, ceil_div(N, CHUNK), BLOCK, dx, chunk_dw, dout, sum, x, w, N, C, eps);
    add_rows(dw, chunk_dw, ceil_div(N, CHUNK), C);
}

// ---------------------------------------------------------------------------------------------------------------------
// QK-norm and RoPE: q and k are normalised if there are gains w, and then in each head, channels i and i + D / 2 turn
// together. v stays where it is.
//   out (N, q then k), or qkv itself if there are no gains    qkv (N, q then k then v)    turns (T, D)
//
// A block takes a chunk of tokens, and a thread a unit: eight channels and their eight partners. A head's units are
// neighbouring lanes. A norm over a whole projection first has a warp go over each token's q, and another over its k.

struct Unit {
    Eight a, b;
};

struct Heads {
    int Q, KV, D, T, out_pitch;
    QkNorm norm;
    float eps;
    const float *w, *turns;

    // clang-format off
    __device__ int units() const { return (Q + KV) / 16; }
    __device__ size_t pitch() const { return Q + 2 * KV; }
    __device__ int channel(int unit) const { return unit * 16 / D * D + unit * 8 % (D / 2); }
    template <class T> __device__ Unit get(const T *at) const { return {load(at), load(at + D / 2)}; }
    template <class T> __device__ void put(T *at, Unit u) const { store(at, u.a), store(at + D / 2, u.b); }
    __device__ Unit gains(int c) const { return get(w + (norm == QK_NORM_WHOLE ? c : (c < Q ? 0 : D) + c % D)); }
    // clang-format on

    // `direction` is 1, or -1 to turn back.
    __device__ Unit rotate(Unit x, size_t n, int c, float direction) const {
        auto [cosine, sine] = get(turns + (size_t)((int)n % T) * D + c % D);
        return {x.a * cosine - x.b * sine * direction, x.b * cosine + x.a * sine * direction};
    }

    // terms[token][0 for q, 1 for k]. Without dout, only r.
    __device__ void whole_terms(RowTerms (*terms)[2], const bf16 *dout, const bf16 *qkv, size_t first,
                                int tokens) const {
        for (int job = warp(); norm == QK_NORM_WHOLE && job < 2 * tokens; job += WARPS) {
            const size_t n = first + job / 2;
            float squares = 0, along = 0;
            for (int unit = job % 2 * Q / 16 + lane(); unit < (job % 2 ? units() : Q / 16); unit += WARP) {
                const int c = channel(unit);
                Unit x = get(qkv + n * pitch() + c);
                squares += dot(x.a, x.a) + dot(x.b, x.b);
                if (!dout) continue;
                Unit d = rotate(get(dout + n * pitch() + c), n, c, -1), gain = gains(c);
                along += dot(d.a * gain.a, x.a) + dot(d.b * gain.b, x.b);
            }
            terms[job / 2][job % 2] = row_terms(lanes_sum(squares), lanes_sum(along), job % 2 ? KV : Q, eps);
        }
        __syncthreads();
    }

    __device__ float head_dot(Unit x, Unit y) const { return lanes_sum(dot(x.a, y.a) + dot(x.b, y.b), D / 16); }
};

static size_t rotated_width(const Config *c) { return c->qk_norm ? q_width(c) + kv_width(c) : qkv_width(c); }

static Heads heads_of(const float *w, const float *turns, size_t T, const Config *c) {
    const int Q = q_width(c), KV = kv_width(c), D = c->head_dim, out_pitch = rotated_width(c);
    return {Q, KV, D, (int)T, out_pitch, c->qk_norm, (float)c->norm_eps, w, turns};
}

static __global__ void rope_forward_kernel(bf16 *out, const bf16 *qkv, Heads h, size_t N) {
    __shared__ RowTerms terms[CHUNK][2];
    const size_t first = (size_t)blockIdx.x * CHUNK;
    const int tokens = min((size_t)CHUNK, N - first);
    h.whole_terms(terms, nullptr, qkv, first, tokens);
    for (int i = threadIdx.x; i < tokens * h.units(); i += BLOCK) {
        const int token = i / h.units(), c = h.channel(i % h.units());
        const size_t n = first + token;
        Unit x = h.get(qkv + n * h.pitch() + c);
        if (h.norm) {
            float r = h.norm == QK_NORM_WHOLE ? terms[token][c >= h.Q].r : rms_scale(h.head_dot(x, x), h.D, h.eps);
            Unit gain = h.gains(c);
            x = {gain.a * (x.a * r), gain.b * (x.b * r)};
        }
        h.put(out + n * h.out_pitch + c, h.rotate(x, n, c, 1));
    }
}

static void rope_forward(bf16 *out, const bf16 *qkv, const float *w, const float *turns, size_t N, size_t T,
                         const Config *c) {
    launch(rope_forward_kernel, ceil_div(N, CHUNK), BLOCK, out, qkv, heads_of(w, turns, T, c), N);
}

// chunk_dw has every chunk's row for q, and then those for k.
static __global__ void rope_backward_kernel(bf16 *dout, float *chunk_dw, const bf16 *qkv, Heads h, size_t N) {
    __shared__ RowTerms terms[CHUNK][2];
    const size_t first = (size_t)blockIdx.x * CHUNK;
    const int tokens = min((size_t)CHUNK, N - first);
    h.whole_terms(terms, dout, qkv, first, tokens);
    for (int unit = threadIdx.x; unit < h.units(); unit += BLOCK) {
        const int c = h.channel(unit);
        Unit dw = {0, 0}, gain = h.norm ? h.gains(c) : dw;
        for (size_t n = first, at = n * h.pitch() + c; n < first + tokens; n++, at += h.pitch()) {
            Unit d = h.rotate(h.get(dout + at), n, c, -1);
            if (h.norm) {
                Unit x = h.get(qkv + at);
                RowTerms t = h.norm == QK_NORM_WHOLE
                                 ? terms[n - first][c >= h.Q]
                                 : row_terms(h.head_dot(x, x), h.head_dot({d.a * gain.a, d.b * gain.b}, x), h.D, h.eps);
                d = {normalize_backward(dw.a, d.a, x.a, gain.a, t), normalize_backward(dw.b, d.b, x.b, gain.b, t)};
            }
            h.put(dout + at, d);
        }
        size_t row = c < h.Q ? (size_t)blockIdx.x * h.Q : (size_t)(gridDim.x - 1) * h.Q + (size_t)blockIdx.x * h.KV;
        if (h.norm) h.put(chunk_dw + row + c, dw);
    }
}

// Turns dout into dqkv, in place. Scratch: chunk_dw (N / CHUNK, q and k).
static void rope_backward(bf16 *dout, float *dw, float *chunk_dw, const bf16 *qkv, const float *w, const float *turns,
                          size_t N, size_t T, const Config *c) {
    size_t chunks = ceil_div(N, CHUNK), Q = q_width(c), KV = kv_width(c);
    size_t q_group = qk_norm_width(c, Q), k_group = qk_norm_width(c, KV);
    launch(rope_backward_kernel, chunks, BLOCK, dout, chunk_dw, qkv, heads_of(w, turns, T, c), N);
    if (!c->qk_norm) return;
    add_rows(dw, chunk_dw, chunks * Q / q_group, q_group);
    add_rows(dw + q_group, chunk_dw + chunks * Q, chunks * KV / k_group, k_group);
}

// ---------------------------------------------------------------------------------------------------------------------
// Causal grouped-query attention: out = softmax(q k' / sqrt(D)) v. Its kernels are in moe/cuda/attention.cuh.
//   out (N, heads, D)    lse (B, heads, padded T)

static Attention attention_of(bf16 *out, float *lse, const bf16 *rotated, const bf16 *qkv, size_t T, const Config *c) {
    Attention a = {rotated, rotated + q_width(c), qkv + q_width(c) + kv_width(c), out, lse};
    a.T = (int)T, a.heads = (int)c->heads, a.kv_heads = (int)c->kv_heads;
    a.qk_pitch = (int)rotated_width(c), a.v_pitch = (int)qkv_width(c);
    return a;
}

// ---------------------------------------------------------------------------------------------------------------------
// Router: scores s are the softmax or sigmoid of the logits z. A token goes to its K best experts, whose gates are
// their scores, renormalised and scaled if the family does so. A warp takes a token, and lane k its k-th choice.

struct Routing {
    float *logits; // (N, E) z
    float2 *lse;   // (N) logsumexp of z, and of u = log s; p = s / sum(s) is made again from that
    int *ids;      // (N, K) the chosen experts
    float *gates;  // (N, K)
    int *counts;   // (B, E) how often each sequence chose each expert
};

struct Router : Routing {
    int E, K, T, pitch; // rows of E are padded to a pitch for cuBLAS
    bool sigmoids, renormalize;
    float scale;
    size_t N;

    __device__ float u(float z) const { return sigmoids ? fminf(z, 0) - log1pf(expf(-fabsf(z))) : z; }
    __device__ float p(size_t n, int e) const { return expf(u(logits[n * E + e]) - lse[n].y); }
    __device__ int &count(size_t n, int e) const { return counts[(size_t)((int)n / T) * E + e]; }
    __device__ float share(size_t n, int e) const { return count(n, e) * (E / ((float)T * K)); } // E f

    // A sequence's balancing loss is the mean over its tokens of this.
    __device__ float balance_term(size_t n) const {
        float sum = 0;
        for (int e = lane(); e < E; e += WARP) sum += p(n, e) * share(n, e);
        return lanes_sum(sum);
    }
};

static Router router_of(Routing r, size_t B, size_t T, const Config *c) {
    const int E = c->experts, K = c->top_k, pitch = round_up(E, 8);
    return {r, E, K, (int)T, pitch, families[c->family].sigmoid, c->renormalize, (float)c->routed_scale, B * T};
}

DEVICE float sigmoid(float z) { return 1 / (1 + expf(-z)); }

template <class F> DEVICE float logsumexp(F value, int E) {
    float top = -INFINITY, sum = 0;
    for (int e = lane(); e < E; e += WARP) top = fmaxf(top, value(e));
    top = lanes_max(top);
    for (int e = lane(); e < E; e += WARP) sum += expf(value(e) - top);
    return top + logf(lanes_sum(sum));
}

// The K largest, best first, and the lowest id first among equals. Even NaN gives K distinct ids.
template <class F> DEVICE int top_k(F value, int E, int K) {
    __shared__ unsigned all_keys[WARPS][MAX_GPU_EXPERTS]; // integers in the floats' order, and 0 once taken
    unsigned *keys = all_keys[warp()], ours = 0;
    for (int e = lane(); e < E; e += WARP) {
        unsigned bits = __float_as_uint(value(e) + 0.f); // -0 is 0
        keys[e] = max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
    }
    for (int k = 0; k < K; k++) {
        unsigned best = 0, id = 0;
        for (int e = lane(); e < E; e += WARP)
            if (keys[e] > best) best = keys[e], id = e;
        id = __reduce_min_sync(ALL_LANES, best == __reduce_max_sync(ALL_LANES, best) ? id : ~0u);
        if (id % WARP == lane()) keys[id] = 0;
        if (k == lane()) ours = id;
    }
    return ours;
}

// A float is the sum of three bf16, and x is bf16 already. So tensor cores give fp32 logits, as three partial ones.
constexpr int WEIGHT_PARTS = 3, GRADIENT_PARTS = 2;

DEVICE void split(bf16 *parts, size_t apart, int count, float x) {
    for (int i = 0; i < count; i++) x -= __bfloat162float(parts[i * apart] = __float2bfloat16(x));
}

static __global__ void split_weights_kernel(bf16 *parts, const float *w, size_t size, size_t padded) {
    if (size_t i = grid_thread(); i < padded) split(parts + i, padded, WEIGHT_PARTS, i < size ? w[i] : 0);
}

static __global__ void router_forward_kernel(Router r, const float *partial_logits, const float *bias) {
    const size_t n = grid_warp();
    if (n >= r.N) return;
    const float *partial = partial_logits + n * WEIGHT_PARTS * r.pitch;
    float *z = r.logits + n * r.E;
    for (int e = lane(); e < r.E; e += WARP) z[e] = partial[2 * r.pitch + e] + partial[r.pitch + e] + partial[e];
    __syncwarp();
    const float lse = logsumexp([&](int e) { return z[e]; }, r.E);
    r.lse[n] = {lse, r.sigmoids ? logsumexp([&](int e) { return r.u(z[e]); }, r.E) : lse};

    const int id = top_k([&](int e) { return bias ? sigmoid(z[e]) + bias[e] : z[e]; }, r.E, r.K);
    const float score = lane() >= r.K ? 0 : r.sigmoids ? sigmoid(z[id]) : expf(z[id] - lse), sum = lanes_sum(score);
    if (lane() >= r.K) return;
    r.ids[n * r.K + lane()] = id;
    r.gates[n * r.K + lane()] = score / (r.renormalize ? sum + 1e-20f : 1) * r.scale;
    atomicAdd(&r.count(n, id), 1); // of integers, whose sum has no order
}

// Scratch: parts (3 pitch, C), partial_logits (N, 3 pitch).
static void router_forward(Router r, bf16 *parts, float *partial_logits, const bf16 *x, const float *w,
                           const float *bias, size_t C) {
    launch(split_weights_kernel, ceil_div(r.pitch * C, BLOCK), BLOCK, parts, w, r.E * C, r.pitch * C);
    matmul(A_BT, partial_logits, false, x, parts, r.N, WEIGHT_PARTS * r.pitch, C);
    zero(r.counts, r.N / r.T * r.E);
    launch(router_forward_kernel, ceil_div(r.N, WARPS), BLOCK, r, partial_logits, bias);
}

// Totals, as the card keeps them until the host asks. The loads follow.
struct Tally {
    double loss, aux_loss, z_loss, squares;
};

static __global__ void router_losses_kernel(float *terms, size_t *load, Router r) {
    for (int e = threadIdx.x; blockIdx.x == 0 && e < r.E; e += BLOCK)
        for (size_t first = 0; first < r.N; first += r.T) load[e] += r.count(first, e);
    if (size_t n = grid_warp(); n < r.N) terms[n] = r.balance_term(n), terms[r.N + n] = r.lse[n].x * r.lse[n].x;
}

// Adds one layer's part to the totals. Scratch: terms (2, N).
static void router_losses(Tally *tally, size_t *load, float *terms, Router r, size_t layers) {
    launch(router_losses_kernel, ceil_div(r.N, WARPS), BLOCK, terms, load, r);
    add_to_total(&tally->aux_loss, terms, r.N, 1 / (double)layers);
    add_to_total(&tally->z_loss, terms + r.N, r.N, 1 / (double)layers);
}

// The gradient is first taken for u. Its part from the balancing loss sums to 0, which leaves that from the gates.
static __global__ void router_backward_kernel(bf16 *dlogits, const float *dgates, Router r, float aux_weight,
                                              float z_weight) {
    const size_t n = grid_warp(), slot = n * r.K + lane();
    if (n >= r.N) return;
    const bool chosen = lane() < r.K;
    const int id = chosen ? r.ids[slot] : -1;
    const float gate = chosen ? r.gates[slot] : 0, dg = chosen ? dgates[slot] : 0, lse = r.lse[n].x;
    const float shared = r.renormalize ? lanes_sum(dg * gate) / r.scale : 0;
    const float from_gate = gate * (dg - shared), sum = lanes_sum(from_gate), term = r.balance_term(n);

    for (int e = lane(); e - lane() < r.E; e += WARP) {
        float du = 0;
        for (int k = 0; k < r.K; k++) {
            float part = __shfl_sync(ALL_LANES, from_gate, k);
            if (__shfl_sync(ALL_LANES, id, k) == e) du = part;
        }
        if (e >= r.E) continue;
        const float z = r.logits[n * r.E + e], p = r.p(n, e);
        du += aux_weight * p * (r.share(n, e) - term);
        float dz = 2 * z_weight * lse * expf(z - lse) + (r.sigmoids ? du * sigmoid(-z) : du - p * sum);
        split(dlogits + n * GRADIENT_PARTS * r.pitch + e, r.pitch, GRADIENT_PARTS, dz);
    }
}

// dx is bf16, so one part of each factor is enough for it. Scratch: dlogits (N, 2 pitch).
static void router_backward(bf16 *dx, bool add, float *dw, bf16 *dlogits, const float *dgates, Router r,
                            float aux_weight, float z_weight, const bf16 *x, const bf16 *w, size_t C) {
    size_t pitch = GRADIENT_PARTS * r.pitch;
    launch(router_backward_kernel, ceil_div(r.N, WARPS), BLOCK, dlogits, dgates, r, aux_weight, z_weight);
    matmul<bf16>(A_B, {dx, C}, add, {dlogits, pitch}, {w, C}, r.N, C, r.E);
    for (size_t part = 0; part < GRADIENT_PARTS; part++)
        matmul<float>(AT_B, {dw, C}, true, {dlogits + part * r.pitch, pitch}, {x, C}, r.E, C, r.N);
}

// ---------------------------------------------------------------------------------------------------------------------
// Experts: y = (gate * silu(h1) * h3) down', where (h1, h3) = x up', for each row with its own expert's weights
//   x (N, C)    up (E, 2 H, C)    down (E, C, H)    h (R, 2 H)    a (R, H)    y (R, C)
//
// The rows are sorted by expert, but the tokens are never copied into that order: the GEMM gathers them as it loads.
// A dense or shared MLP is the case of one expert, whose rows are the tokens and whose gates are 1.

struct Rows {
    size_t count, experts;
    int *offsets;      // (E + 1) each expert's first row, and then the experts from the busiest down
    int *token;        // (R) each row's token
    float *gate;       // (R)
    int *of_slot;      // (N, K) each slot's row, or -1 if its expert is on another rank
    int *host_offsets; // a copy, under --gemm cublas
    size_t unit = 1;   // under --gemm wgmma, an expert's rows are padded to a multiple of this: token -1, and gate 0
};

struct Experts {
    Rows rows;
    const bf16 *up, *down;
    int C, H;
    bf16 *h;      // kept for backward
    bf16 *a, *dh; // scratch, and so are these:
    float *dgate; // (R, H / 32) a partial sum for each stretch of columns
    bf16 *copies; // (R, C) gathered rows, for cuBLAS
    Methods methods;
};

struct PutInRows {
    Rows rows;
    const float *gates;
    int K;
    __device__ void operator()(int slot, int row) const {
        rows.of_slot[slot] = row;
        if (row < 0) return;
        rows.token[row] = slot / K;
        if (gates) rows.gate[row] = gates[slot];
    }
};

// Under --gemm cublas the host has to know the offsets, and waits for them.
static void sort_rows(Rows rows, int *scratch, const int *ids, const float *gates, size_t N, size_t K) {
    const size_t padded = rows.unit > 1 ? padded_rows(rows.count, rows.experts, rows.unit) : 0;
    set_bytes(rows.token, -1, padded), zero(rows.gate, padded);
    sort_by_key(PutInRows{rows, gates, (int)K}, rows.offsets, scratch, {ids, nullptr, (int)(N * K)}, rows.experts,
                rows.unit);
    if (!rows.host_offsets) return;
    copy(rows.host_offsets, rows.offsets, rows.experts + 1);
    host_wait(gpu.compute);
}

template <GemmForm FORM, Gather GATHER = NO_GATHER, class Epilogue = NoEpilogue>
static void grouped_gemm(const Experts &e, Product product, Gemm g, Epilogue epilogue = {}) {
    const int one_group[] = {0, (int)e.rows.count};
    const Method method = e.methods.of[product];
    g.groups = e.rows.offsets ? (int)e.rows.experts : 1;
    g.offsets = method != CUBLAS_LOOP ? e.rows.offsets : e.rows.offsets ? e.rows.host_offsets : one_group;
    if (GATHER != NO_GATHER) (GATHER == GATHER_A ? g.a_rows : g.b_rows) = e.rows.token;
    if (e.rows.count) gemm_by<FORM, GATHER>(method, e.methods.residence, g, epilogue, e.copies);
}

// The epilogue of h. Gating a, not y, means that backward has no need of y.
struct SwigluForward {
    static constexpr bool PAIRED = true, REPLACES = false;
    bf16 *a;
    const float *gates;
    int H;
    __device__ float fetch(size_t r, int) const { return gates ? gates[r] : 1; }
    __device__ void operator()(size_t r, int j, bool inside, float gate, Eight h1, Eight h3) const {
        if (inside) store(a + r * H + j, h1 * sigmoid(h1) * h3 * gate);
    }
};

static void experts_up(const Experts &e, const bf16 *x) {
    grouped_gemm<A_BT, GATHER_A>(e, UP, {e.h, x, e.up, (int)e.rows.count, 2 * e.H, e.C},
                                 SwigluForward{e.a, e.rows.gate, e.H});
}

static void experts_down(bf16 *y, const Experts &e) {
    grouped_gemm<A_BT>(e, DOWN, {y, e.a, e.down, (int)e.rows.count, e.C, e.H});
}

// The epilogue of g = dout down, which it replaces with what a held in the forward pass.
struct SwigluBackward {
    static constexpr bool PAIRED = false, REPLACES = true;
    bf16 *a, *dh;
    float *dgate;
    const bf16 *h;
    const float *gates;
    int H;
    struct Fetched {
        uint4 h1, h3;
        float gate;
    };
    __device__ Fetched fetch(size_t r, int j) const {
        return {load_if(true, h + r * 2 * H + j), load_if(true, h + r * 2 * H + H + j), gates ? gates[r] : 1};
    }
    __device__ void operator()(size_t r, int j, bool inside, Fetched kept, Eight g, Eight) const {
        const Eight h1 = widen(kept.h1), h3 = widen(kept.h3), s = sigmoid(h1), silu = h1 * s;
        const float gate = kept.gate, partial = quad_sum(inside ? dot(g, silu * h3) : 0);
        if (!inside) return;
        if (gates && j % 32 == 0) dgate[r * ((H + 31) / 32) + j / 32] = partial;
        store(dh + r * 2 * H + j, g * gate * h3 * (s + silu * (1 - s)));
        store(dh + r * 2 * H + H + j, g * gate * silu);
        store(a + r * H + j, silu * h3 * gate);
    }
};

// This leaves a, dh and dgate for all that follows.
static void experts_down_backward(const bf16 *dout, const Experts &e) {
    grouped_gemm<A_B, GATHER_A>(e, DOWN_BACKWARD, {e.a, dout, e.down, (int)e.rows.count, e.H, e.C},
                                SwigluBackward{e.a, e.dh, e.dgate, e.h, e.rows.gate, e.H});
}

static void experts_up_backward(bf16 *dx, const Experts &e) {
    grouped_gemm<A_B>(e, UP_BACKWARD, {dx, e.dh, e.up, (int)e.rows.count, e.C, 2 * e.H});
}

static void experts_down_weights(float *ddown, const bf16 *dout, const Experts &e) {
    grouped_gemm<AT_B, GATHER_A>(e, DOWN_WEIGHTS, {ddown, dout, e.a, e.C, e.H, (int)e.rows.count});
}

static void experts_up_weights(float *dup, const bf16 *x, const Experts &e) {
    grouped_gemm<AT_B, GATHER_B>(e, UP_WEIGHTS, {dup, e.dh, x, 2 * e.H, e.C, (int)e.rows.count});
}

// dx (R, C) is each row's part of its token's gradient.
static void experts_backward_input(bf16 *dx, const bf16 *dout, const Experts &e) {
    experts_down_backward(dout, e), experts_up_backward(dx, e);
}

static void experts_backward_weights(float *dup, float *ddown, const bf16 *dout, const bf16 *x, const Experts &e) {
    experts_down_weights(ddown, dout, e), experts_up_weights(dup, x, e);
}

static __global__ void backward_gates_kernel(float *dgates, const float *dgate, const int *of_slot, size_t slots,
                                             size_t parts) {
    const size_t slot = grid_thread();
    if (slot >= slots) return;
    float sum = 0;
    for (size_t i = 0; of_slot[slot] >= 0 && i < parts; i++) sum += dgate[of_slot[slot] * parts + i];
    dgates[slot] = sum;
}

static void experts_backward_gates(float *dgates, const Experts &e, size_t slots) {
    launch(backward_gates_kernel, ceil_div(slots, BLOCK), BLOCK, dgates, e.dgate, e.rows.of_slot, slots,
           ceil_div(e.H, 32));
}

// ---------------------------------------------------------------------------------------------------------------------
// Head: the cross-entropy of softmax(x w'), summed over the tokens
//   x (N, C)    w (V, C)    scratch: logits (HEAD_ROWS, V padded to a multiple of 8), losses (N)
//
// A chunk of tokens at a time goes forward and, unless their weight is 0, straight back.

constexpr size_t HEAD_ROWS = 4096;

// A block for each token. One pass finds the logsumexp, and a second turns the logits into their gradient.
static __global__ void cross_entropy_kernel(float *losses, bf16 *logits, const int *targets, float weight, int V,
                                            size_t pitch) {
    bf16 *z = logits + blockIdx.x * pitch;
    const int target = targets[blockIdx.x];
    const float target_logit = __bfloat162float(z[target]);
    auto in_base_2 = [&](int v) {
        Eight x = load(z + v);
        return each([&](int i) { return v + i < V ? x.at[i] * LOG2_E : -INFINITY; });
    };
    float top = -INFINITY, sum = 0;
    for (int v = 8 * threadIdx.x; v < V; v += 8 * BLOCK) {
        const Eight x = in_base_2(v);
        const float before = top;
        UNROLLED for (float logit : x.at) top = fmaxf(top, logit);
        sum *= fast_exp2(before - top);
        UNROLLED for (float logit : x.at) sum += fast_exp2(logit - top);
    }
    const float highest = block_max(top), lse = highest + log2f(block_sum(sum * fast_exp2(top - highest)));
    if (threadIdx.x == 0) losses[blockIdx.x] = lse / LOG2_E - target_logit;
    for (int v = 8 * threadIdx.x; weight && v < V; v += 8 * BLOCK) {
        const Eight x = in_base_2(v);
        store(z + v, each([&](int i) { return (fast_exp2(x.at[i] - lse) - (v + i == target)) * weight; }));
    }
}

static void head_loss(double *total, bf16 *dx, float *dw, bf16 *logits, float *losses, const bf16 *x, const bf16 *w,
                      const int *targets, float weight, size_t N, size_t V, size_t C) {
    const size_t pitch = round_up(V, 8);
    const Slice words[] = {{0, V - V % 8}, {V - V % 8, V % 8}}; // cuBLAS is slow unless sizes are multiples of 8
    for (size_t first = 0; first < N; first += HEAD_ROWS) {
        const size_t rows = min_size(HEAD_ROWS, N - first), at = first * C;
        for (auto [v, count] : words)
            matmul<bf16>(A_BT, {logits + v, pitch}, false, {x + at, C}, {w + v * C, C}, rows, count, C);
        lap("head");
        launch(cross_entropy_kernel, rows, BLOCK, losses + first, logits, targets + first, weight, V, pitch);
        lap("cross-entropy");
        if (!weight) continue;
        for (auto [v, count] : words) {
            matmul<bf16>(A_B, {dx + at, C}, v > 0, {logits + v, pitch}, {w + v * C, C}, rows, C, count);
            matmul<float>(AT_B, {dw + v * C, C}, true, {logits + v, pitch}, {x + at, C}, count, C, rows);
        }
        lap("head backward");
    }
    add_to_total(total, losses, N);
}

// ---------------------------------------------------------------------------------------------------------------------
// The model's memory

#define AS_BF16_FIELD(name, ...) bf16 *name;
struct Parameters {
    struct {
        PARAMETERS(AS_BF16_FIELD)
    } w;
    Weights exact; // those that stay in fp32
    Weights dw;
};

// What a layer keeps for its backward pass. Under --recompute, layers share all of it but x, routing and traffic.
struct Layer : Parameters {
    bf16 *x, *attn_in;     // (N, C) the layer's input, and that normalised
    bf16 *qkv, *rotated;   // before and after QK-norm and RoPE
    bf16 *attended;        // (N, heads, D)
    float *lse;            // (B, heads, padded T)
    bf16 *middle, *mlp_in; // (N, C) the stream after attention, and that normalised
    bf16 *mlp_h, *expert_h;
    Routing routing;
    Rows rows;        // of this rank's experts
    Rows sent;        // under --ep: our tokens, sorted by the ranks that they go to,
    Traffic *traffic; // (ep, ep) on the host, how many go from each rank to each,
    bf16 *guests;     // and the tokens that came here
};

// Tokens on their way to their experts. Each answer comes back in the place of what was asked.
struct Parcels {
    bf16 *x;      // (tokens, C)
    float *gates; // (tokens, K)
    int *ids;     // (tokens, K) among the experts of the rank that they go to, or -1
};

// A bucket: its bf16 weights and its gradients whole, and this rank's shard of the fp32 weights and the moments.
struct Stored {
    bf16 *weights;
    float *states[NUM_STATES];
    std::vector<const Tensor *> tensors;
};

struct Model : Parameters { // those of the outer tensors
    const Plan *plan;
    const Config *c;
    Arena arena;
    std::vector<Stored> buckets;
    std::vector<Layer> layers;
    Capacity capacity;
    Methods methods;
    bool stale, reduced; // other ranks have newer weights; the gradients' sums are on their way
    float *turns;        // RoPE's table
    int *inputs, *targets;
    bf16 *x, *head_in;  // (N, C) the last layer's output, and that normalised
    bf16 *dx, *dnormed; // (N, C) the gradients of the residual stream, and of the latest norm's output
    Tally *tally;
    struct { // scratch: none of it outlives the norm after the half of a layer that writes it
        bf16 *branch, *a, *dh, *y, *copies, *router_parts, *dlogits, *dattended, *dqkv, *logits;
        float *partial_logits, *dgate, *dgates, *delta, *per_token, *chunk_dw, *squares, *passing;
        int *sort;
        Parcels sent, received; // under --ep
        bf16 *sent_dout, *received_dout;
        int *destinations;
        Traffic *traffic;
    } s;
    struct { // pinned, so that copies to and from it wait for nothing
        int *tokens;
        size_t staged, room; // of the tokens
        float *biases;       // (layers, E)
        Tally *tally;
        Totals *totals; // the caller's, which are owed what is in the tally
    } host;
};

constexpr size_t NORM_CHUNK = 1 << 16; // elements of the gradient whose squares are summed together

#include "moe/cuda/memory.cuh" // gives each of these its size, at start, and moves values to and from the host

// ---------------------------------------------------------------------------------------------------------------------
// A layer's MLPs: the one that every token meets, if it has one, and this rank's routed experts

static Experts mlp_of(const Model *m, const Layer *l, size_t N) {
    int H = (int)mlp_width(m->c, l - m->layers.data());
    return {{N}, l->w.mlp_up, l->w.mlp_down, (int)m->c->dim, H, l->mlp_h, m->s.a, m->s.dh};
}

static Experts experts_of(const Model *m, const Layer *l) {
    const int C = m->c->dim, H = m->c->expert_dim;
    const auto &s = m->s;
    return {l->rows, l->w.expert_up, l->w.expert_down, C, H, l->expert_h, s.a, s.dh, s.dgate, s.copies, m->methods};
}

// Each returns what it adds to the stream, if anything. Without `output`, they compute only what backward needs.
static const bf16 *mlp_forward(Model *m, Layer *l, bool output, size_t N) {
    Experts mlp = mlp_of(m, l, N);
    if (!mlp.H) return nullptr;
    experts_up(mlp, l->mlp_in);
    if (output) experts_down(m->s.branch, mlp);
    lap("mlp");
    return m->s.branch;
}

static const bf16 *mlp_backward(Model *m, Layer *l, size_t N) {
    Experts mlp = mlp_of(m, l, N);
    if (!mlp.H) return nullptr;
    experts_backward_input(m->dnormed, m->dx, mlp);
    experts_backward_weights(l->dw.mlp_up, l->dw.mlp_down, m->dx, l->mlp_in, mlp);
    lap("mlp backward");
    return m->dnormed;
}

static Sum sum_of_rows(const bf16 *y, const Rows &rows, size_t K) {
    return {nullptr, nullptr, y, rows.of_slot, (int)K};
}

static Sum routed_forward(Model *m, Layer *l, bool output, Parcels in, size_t N, size_t R) {
    l->rows.count = R;
    sort_rows(l->rows, m->s.sort, in.ids, in.gates, N, m->c->top_k);
    lap("sort");
    experts_up(experts_of(m, l), in.x);
    if (output) experts_down(m->s.y, experts_of(m, l));
    lap("experts");
    return sum_of_rows(m->s.y, l->rows, m->c->top_k);
}

static Sum routed_backward_input(Model *m, Layer *l, float *dgates, const bf16 *dout, size_t N) {
    experts_backward_input(m->s.y, dout, experts_of(m, l));
    experts_backward_gates(dgates, experts_of(m, l), N * m->c->top_k);
    lap("experts backward, input");
    return sum_of_rows(m->s.y, l->rows, m->c->top_k);
}

static void routed_backward_weights(Model *m, Layer *l, const bf16 *dout, const bf16 *x) {
    experts_backward_weights(l->dw.expert_up, l->dw.expert_down, dout, x, experts_of(m, l));
    lap("experts backward, weights");
}

// ---------------------------------------------------------------------------------------------------------------------
// Expert parallelism (--ep). To a token, the ranks of its group are like coarser experts: it is sorted by the ranks
// that it needs, each sends back one summed row, and those are combined. moe/exchange.h has the plan.

static __global__ void destinations_kernel(int *destinations, Router r, int F, int local) {
    if (size_t n = grid_thread(); n < r.N) token_destinations(destinations + n * F, r.ids + n * r.K, r.K, F, local);
}

// Our row of the matrix of counts: a block of one warp for each peer.
static __global__ void traffic_kernel(Traffic *ours, const int *offsets, Router r, int local) {
    const int peer = blockIdx.x;
    int rows = 0;
    for (size_t i = lane(); i < r.N / r.T * local; i += WARP)
        rows += r.counts[i / local * r.E + peer * local + i % local];
    ours[peer] = {offsets[peer + 1] - offsets[peer], lanes_sum(rows)};
}

// Fills in l->sent. Unless the choice is one that the group has seen, its counts start on their way to the host.
static void plan_exchange(Model *m, Layer *l, Router r, bool new_choice) {
    Group group = expert_group(m->plan->layout);
    size_t F = m->capacity.fan_out, local = l->rows.experts;
    launch(destinations_kernel, ceil_div(r.N, BLOCK), BLOCK, m->s.destinations, r, F, local);
    sort_rows(l->sent, m->s.sort, m->s.destinations, nullptr, r.N, F);
    if (!new_choice) return;
    launch(traffic_kernel, group.size, WARP, m->s.traffic + group.me * group.size, l->sent.offsets, r, local);
    hand_to_comm();
    all_gather(m->s.traffic, group.size * sizeof(Traffic), group);
    copy(l->traffic, m->s.traffic, group.size * group.size, gpu.comm);
}

static Exchange exchange_of(const Model *m, const Layer *l) {
    return exchange_plan(expert_group(m->plan->layout), l->traffic, m->capacity);
}

static void gather_rows(Model *m, bf16 *out, const bf16 *x, const Rows &sent, size_t N) {
    combine(out, gathered(x, sent.token), N * m->capacity.fan_out, m->c->dim, sent.offsets + sent.experts);
}

// A thread for each token, destination and choice.
static __global__ void pack_choices_kernel(Parcels out, const int *of_slot, const int *destinations, Router r, int F,
                                           int local) {
    const size_t slot = grid_thread() / r.K, k = grid_thread() % r.K, choice = slot / F * r.K + k;
    if (slot >= r.N * F || of_slot[slot] < 0) return;
    const size_t at = (size_t)of_slot[slot] * r.K + k;
    out.ids[at] = r.ids[choice] / local == destinations[slot] ? r.ids[choice] % local : -1;
    out.gates[at] = r.gates[choice];
}

// Follows plan_exchange, which leaves it the destinations.
static void pack_tokens(Model *m, const Layer *l, Router r) {
    size_t F = m->capacity.fan_out;
    gather_rows(m, m->s.sent.x, l->mlp_in, l->sent, r.N);
    launch(pack_choices_kernel, ceil_div(r.N * F * r.K, BLOCK), BLOCK, m->s.sent, l->sent.of_slot, m->s.destinations, r,
           F, l->rows.experts);
}

static Parcels guests_of(const Model *m, const Layer *l) { return {l->guests, m->s.received.gates, m->s.received.ids}; }

static void post_tokens(Model *m, Layer *l, const Exchange &e, size_t pass) {
    Parcels in = guests_of(m, l);
    post_all_to_all(OUTWARD, in.x, m->s.sent.x, m->c->dim, e, pass);
    post_all_to_all(OUTWARD, in.gates, m->s.sent.gates, m->c->top_k, e, pass);
    post_all_to_all(OUTWARD, in.ids, m->s.sent.ids, m->c->top_k, e, pass);
}

static Sum serve_guests(Model *m, Layer *l, bool output, const Exchange &e, size_t pass) {
    return routed_forward(m, l, output, guests_of(m, l), exchange_guests(&e, pass), exchange_rows(&e, pass));
}

// NCCL takes its sizes from the host, which so waits once a layer, while the card runs the shared expert.
static Sum spread_forward(Model *m, Layer *l, Router r, bool output) {
    const size_t C = m->c->dim;
    plan_exchange(m, l, r, output);
    pack_tokens(m, l, r);
    lap("packing");
    CUDA(cudaEventRecord(gpu.packed, gpu.compute));
    Sum out = sum_of_rows(m->s.sent.x, l->sent, m->capacity.fan_out);
    out.b = mlp_forward(m, l, output, r.N); // while the counts and the tokens travel
    if (output) start_waiting(), host_wait(gpu.comm);
    CUDA(cudaStreamWaitEvent(gpu.comm, gpu.packed));

    const Exchange e = exchange_of(m, l);
    if (!output && e.passes > 1) return out; // a ring keeps nothing for backward
    for (size_t pass = 0; pass < e.passes; pass++) {
        together([&] { post_tokens(m, l, e, pass); });
        wait_for_comm("all-to-all");
        Sum answers = serve_guests(m, l, output, e, pass);
        if (!output) break;
        combine(m->s.received.x, answers, exchange_guests(&e, pass), C);
        lap("packing");
        hand_to_comm();
        together([&] { post_all_to_all(HOMEWARD, m->s.received.x, m->s.sent.x, C, e, pass); });
    }
    if (output) wait_for_comm("all-to-all");
    return out;
}

static __global__ void combine_dgates_kernel(float *dgates, const float *answers, const int *of_slot, size_t N, int K,
                                             int F) {
    const size_t n = grid_thread() / K, k = grid_thread() % K;
    if (n >= N) return;
    float sum = 0;
    for (size_t slot = n * F; slot < (n + 1) * F; slot++)
        if (of_slot[slot] >= 0) sum += answers[(size_t)of_slot[slot] * K + k];
    dgates[n * K + k] = sum;
}

// dout goes where the token went, and dx comes back with its dgates. After a ring, the tokens must go again too.
static Sum spread_backward(Model *m, Layer *l, Router r) {
    const size_t C = m->c->dim, K = m->c->top_k, F = m->capacity.fan_out;
    const Exchange e = exchange_of(m, l);
    Sum gradient = sum_of_rows(m->s.sent.x, l->sent, F);
    gather_rows(m, m->s.sent_dout, m->dx, l->sent, r.N);
    if (e.passes > 1) plan_exchange(m, l, r, false), pack_tokens(m, l, r);
    lap("packing");
    for (size_t pass = 0; pass < e.passes; pass++) {
        const size_t guests = exchange_guests(&e, pass);
        hand_to_comm();
        together([&] {
            post_all_to_all(OUTWARD, m->s.received_dout, m->s.sent_dout, C, e, pass);
            if (e.passes > 1) post_tokens(m, l, e, pass);
        });
        if (pass == 0) gradient.a = mlp_backward(m, l, r.N); // while the gradients travel
        wait_for_comm("all-to-all");
        if (e.passes > 1) serve_guests(m, l, false, e, pass);
        Sum answers = routed_backward_input(m, l, m->s.received.gates, m->s.received_dout, guests);
        combine(m->s.received.x, answers, guests, C);
        lap("packing");
        hand_to_comm();
        together([&] {
            post_all_to_all(HOMEWARD, m->s.received.x, m->s.sent.x, C, e, pass);
            post_all_to_all(HOMEWARD, m->s.received.gates, m->s.sent.gates, K, e, pass);
        });
        routed_backward_weights(m, l, m->s.received_dout, l->guests); // while the answers do
        wait_for_comm("all-to-all");
    }
    launch(combine_dgates_kernel, ceil_div(r.N * K, BLOCK), BLOCK, m->s.dgates, m->s.sent.gates, l->sent.of_slot, r.N,
           K, F);
    return gradient;
}

// ---------------------------------------------------------------------------------------------------------------------
// A layer: middle = x + attention(norm(x)), and out = middle + mlp(norm(middle)) + experts(norm(middle))

static void norm_forward(const Model *m, bf16 *out, bf16 *x, Sum in, const float *w, size_t N) {
    rmsnorm_forward(out, x, in, w, N, m->c->dim, (float)m->c->norm_eps);
    lap("rmsnorm, combine");
}

// Each half takes m->dx as the gradient of its output, and ends here, where m->dx becomes that of its input.
static void norm_backward(Model *m, float *dw, Sum dout, const bf16 *x, const float *w, size_t N) {
    rmsnorm_backward(m->dx, dw, m->s.chunk_dw, m->dnormed, dout, x, w, N, m->c->dim, (float)m->c->norm_eps);
    lap("rmsnorm backward");
}

static Sum attention_half_forward(Model *m, Layer *l, Sum in, size_t B, size_t T) {
    const Config *c = m->c;
    size_t N = B * T, C = c->dim;
    norm_forward(m, l->attn_in, l->x, in, l->exact.attn_norm, N);
    linear_forward(l->qkv, l->attn_in, l->w.qkv, N, qkv_width(c), C);
    lap("projections");
    rope_forward(l->rotated, l->qkv, l->exact.qk_norm, m->turns, N, T, c);
    lap("qk-norm, rope");
    attention_forward(attention_of(l->attended, l->lse, l->rotated, l->qkv, T, c), B, c->head_dim);
    lap("attention", 2 * N * T * q_width(c));
    linear_forward(m->s.branch, l->attended, l->w.attn_out, N, C, q_width(c));
    lap("projections");
    return {l->x, m->s.branch};
}

static void attention_half_backward(Model *m, Layer *l, size_t B, size_t T) {
    const Config *c = m->c;
    size_t N = B * T, C = c->dim;
    linear_backward(m->s.dattended, l->dw.attn_out, m->dx, l->attended, l->w.attn_out, N, C, q_width(c));
    lap("projections backward");
    Attention a = attention_of(l->attended, l->lse, l->rotated, l->qkv, T, c);
    a.dout = m->s.dattended, a.dqkv = m->s.dqkv, a.delta = m->s.delta;
    attention_backward(a, B, c->head_dim);
    lap("attention backward", 4 * N * T * q_width(c));
    rope_backward(m->s.dqkv, l->dw.qk_norm, m->s.chunk_dw, l->qkv, l->exact.qk_norm, m->turns, N, T, c);
    lap("qk-norm, rope backward");
    linear_backward(m->dnormed, l->dw.qkv, m->s.dqkv, l->attn_in, l->w.qkv, N, qkv_width(c), C);
    lap("projections backward");
    norm_backward(m, l->dw.attn_norm, {m->dnormed}, l->x, l->exact.attn_norm, N);
}

// Without `output`, the routing is that of before, and it computes only what backward needs.
static Sum mlp_half_forward(Model *m, Layer *l, Sum in, size_t B, size_t T, bool output) {
    const Config *c = m->c;
    size_t N = B * T, C = c->dim;
    norm_forward(m, l->mlp_in, l->middle, in, l->exact.mlp_norm, N);
    if (!l->w.router) return {l->middle, mlp_forward(m, l, output, N)};

    const Router r = router_of(l->routing, B, T, c);
    if (output)
        router_forward(r, m->s.router_parts, m->s.partial_logits, l->mlp_in, l->exact.router, l->exact.router_bias, C);
    lap("router");
    Sum out;
    if (m->plan->layout.ep > 1) {
        out = spread_forward(m, l, r, output);
    } else {
        out = routed_forward(m, l, output, {l->mlp_in, r.gates, r.ids}, N, N * c->top_k);
        out.b = mlp_forward(m, l, output, N);
    }
    out.a = l->middle;
    return out;
}

static void mlp_half_backward(Model *m, Layer *l, Batch batch) {
    const Config *c = m->c;
    size_t N = batch.B * batch.T;
    Sum gradient = {};
    if (!l->w.router) {
        mlp_backward(m, l, N);
    } else {
        const Router r = router_of(l->routing, batch.B, batch.T, c);
        if (m->plan->layout.ep > 1) {
            gradient = spread_backward(m, l, r);
        } else {
            gradient = routed_backward_input(m, l, m->s.dgates, m->dx, N);
            routed_backward_weights(m, l, m->dx, l->mlp_in);
            gradient.a = mlp_backward(m, l, N);
        }
        double weight = batch.weight / (double)moe_layers(c);
        router_backward(m->dnormed, gradient.a, l->dw.router, m->s.dlogits, m->s.dgates, r,
                        (float)(m->plan->aux_loss * weight), (float)(m->plan->z_loss * weight), l->mlp_in, l->w.router,
                        c->dim);
        lap("router backward");
    }
    gradient.a = m->dnormed;
    norm_backward(m, l->dw.mlp_norm, gradient, l->middle, l->exact.mlp_norm, N);
}

// ---------------------------------------------------------------------------------------------------------------------
// ZeRO-1's traffic, which runs beside the layers, a bucket at a time

// The owners hand round their bf16 shards, and their parts of the tensors that stay in fp32.
static void gather_weights(Model *m, size_t bucket) {
    const Bucket &b = m->plan->sharding.buckets[bucket];
    hand_to_comm();
    together([&] {
        all_gather(m->buckets[bucket].weights, b.shard * sizeof(bf16), b.group);
        for (const Tensor *t : m->buckets[bucket].tensors)
            for (size_t owner = 0; stays_fp32(t) && t->role != BIAS && owner < b.group.size; owner++) {
                size_t offset = m->plan->sharding.of[t->index].offset;
                Slice part = intersect({offset, t->size}, {owner * b.shard, b.shard});
                if (part.count) broadcast(exact(m, t, part.first - offset), part.count, owner, b.group);
            }
    });
}

// Waits for a layer's weights, and sends for those of the next, or of the head.
static void await_weights(Model *m, size_t layer) {
    if (!m->stale) return;
    wait_for_comm("all-gather");
    if (layer + 1 < m->c->layers)
        gather_weights(m, dense_bucket(layer + 1)), gather_weights(m, expert_bucket(layer + 1));
    else if (layer < m->c->layers) gather_weights(m, head_bucket(m->c->layers));
    else m->stale = false;
}

static void reduce_gradients(Model *m, size_t bucket) {
    const Bucket &b = m->plan->sharding.buckets[bucket];
    if (!m->reduced) return;
    hand_to_comm();
    reduce_scatter(m->buckets[bucket].states[GRADIENTS], b.shard, b.group);
}

// ---------------------------------------------------------------------------------------------------------------------
// The model: embedding, layers, norm, head

// Without `totals`, it stops before the head.
static void decoder_forward(Model *m, Batch batch, Totals *totals) {
    const Config *c = m->c;
    size_t N = batch.B * batch.T, C = c->dim;
    send_tokens(m, batch);
    timing.training = batch.weight > 0, timing.profile = m->plan->profile;
    lap(nullptr);
    Sum stream = embedding_forward(m->w.embedding, m->inputs);
    for (size_t i = 0; i < c->layers; i++) {
        Layer *l = &m->layers[i];
        await_weights(m, i);
        stream = attention_half_forward(m, l, stream, batch.B, batch.T);
        stream = mlp_half_forward(m, l, stream, batch.B, batch.T, true);
        if (!totals || !l->w.router) continue;
        router_losses(m->tally, loads(m->tally) + (i - c->dense_layers) * c->experts, m->s.per_token,
                      router_of(l->routing, batch.B, batch.T, c), moe_layers(c));
        lap("router");
    }
    await_weights(m, c->layers);
    norm_forward(m, m->head_in, m->x, stream, m->exact.final_norm, N);
    if (totals)
        head_loss(&m->tally->loss, m->dnormed, m->dw.head, m->s.logits, m->s.per_token, m->head_in, m->w.head,
                  m->targets, batch.weight, N, c->vocab, C);
}

static void model_forward(void *model, Batch batch, Totals *totals) {
    Model *m = (Model *)model;
    Watch watch("a forward pass");
    m->host.totals = totals;
    decoder_forward(m, batch, totals);
    if (!batch.weight) collect_tally(m);
}

// Calls queue on one stream, so a reduction is posted where it has attention's backward pass to hide behind, and holds
// up no exchange of tokens.
static void model_backward(void *model, Batch batch) {
    Model *m = (Model *)model;
    Watch watch("a backward pass");
    const Config *c = m->c;
    size_t N = batch.B * batch.T, C = c->dim;
    m->reduced = batch.last && m->plan->layout.ranks > 1;
    zero(m->dx, N * C);
    norm_backward(m, m->dw.final_norm, {m->dnormed}, m->x, m->exact.final_norm, N);
    for (size_t i = c->layers; i-- > 0;) {
        Layer *l = &m->layers[i];
        if (m->plan->recompute && i + 1 < c->layers) { // the last layer's activations are still there
            Sum middle = attention_half_forward(m, l, {l->x}, batch.B, batch.T);
            mlp_half_forward(m, l, middle, batch.B, batch.T, false);
        }
        mlp_half_backward(m, l, batch);
        reduce_gradients(m, i + 1 < c->layers ? dense_bucket(i + 1) : head_bucket(c->layers));
        reduce_gradients(m, expert_bucket(i));
        attention_half_backward(m, l, batch.B, batch.T);
    }
    reduce_gradients(m, dense_bucket(0));
    embedding_backward(m->dw.embedding, m->s.sort, m->dx, m->inputs, N, c->vocab, C);
    lap("embedding backward");
    reduce_gradients(m, embedding_bucket(c->layers));
}

static void model_predict(void *model, Batch batch, float *logits) {
    Model *m = (Model *)model;
    Watch watch("sampling");
    size_t V = m->c->vocab, C = m->c->dim;
    decoder_forward(m, batch, nullptr);
    if (batch.B) matmul(A_BT, m->s.passing, false, m->head_in + (batch.B * batch.T - 1) * C, m->w.head, 1, V, C);
    read_floats(m, logits, m->s.passing, batch.B ? V : 0);
}

// ---------------------------------------------------------------------------------------------------------------------
// AdamW, as PyTorch's, under ZeRO-1: a rank gets the summed gradient of its shard, updates that, and hands it round

static __global__ void squares_kernel(float *squares, const float *g, size_t n) {
    const size_t first = blockIdx.x * NORM_CHUNK, end = min(first + NORM_CHUNK, n);
    float sum = 0;
    for (size_t i = first + 8 * threadIdx.x; i < end; i += 8 * BLOCK) sum += dot(load(g + i), load(g + i));
    squares[blockIdx.x] = block_sum(sum);
}

// This is where a step waits for the card.
static double model_gradient_squares(void *model) {
    Model *m = (Model *)model;
    Watch watch("summing the gradients");
    assert(m->reduced || m->plan->layout.ranks == 1);
    if (m->reduced) wait_for_comm("reduce-scatter");
    size_t chunks = 0;
    for (size_t i = 0; i < m->buckets.size(); i++) {
        const Slice own = own_shard(&m->plan->sharding.buckets[i]);
        launch(squares_kernel, ceil_div(own.count, NORM_CHUNK), BLOCK, m->s.squares + chunks,
               m->buckets[i].states[GRADIENTS] + own.first, own.count);
        chunks += ceil_div(own.count, NORM_CHUNK);
    }
    add_to_total(&m->tally->squares, m->s.squares, chunks);
    lap("gradient norm");
    return collect_tally(m).squares;
}

// One pass clips, updates, clears the gradient, and writes the copies that the model reads.
static __global__ void adamw_kernel(float *w, bf16 *rounded, float *exact, float *gradient, float *m, float *v,
                                    size_t n, AdamRates a) {
    const size_t i = 8 * grid_thread();
    if (i >= n) return;
    const Eight g = load(gradient + i) * a.clip;
    const Eight first = a.beta1 * load(m + i) + a.rest1 * g, second = a.beta2 * load(v + i) + a.rest2 * g * g;
    const Eight weight = a.keep * load(w + i) -
                         each([&](int j) { return a.step * first.at[j] / (sqrtf(second.at[j]) * a.unbias + a.eps); });
    store(gradient + i, 0), store(m + i, first), store(v + i, second), store(w + i, weight), store(rounded + i, weight);
    if (exact) store(exact + i, weight);
}

static void update_bucket(Model *m, size_t bucket, Update update) {
    for (const Tensor *t : m->buckets[bucket].tensors) {
        const auto [first, count] = local_slice(m->plan, ADAM_M, t);
        if (t->role == BIAS || !count) continue;
        launch(adamw_kernel, ceil_div(count, 8 * BLOCK), BLOCK, element(m, WEIGHTS, t, first), rounded(m, t, first),
               stays_fp32(t) ? exact(m, t, first) : nullptr, element(m, GRADIENTS, t, first),
               element(m, ADAM_M, t, first), element(m, ADAM_V, t, first), count, adam_rates(update, is_matrix(t)));
    }
    const Bucket *b = &m->plan->sharding.buckets[bucket];
    if (b->group.size > 1) zero(m->buckets[bucket].states[GRADIENTS], bucket_size(b)); // for what other ranks own
}

// The weights that the next pass needs first set out at once. It fetches the rest itself, a layer ahead.
static void model_update(void *model, Update update) {
    Model *m = (Model *)model;
    Watch watch("an update");
    m->stale = m->plan->layout.ranks > 1, m->reduced = false;
    lap(nullptr);
    for (size_t bucket : {embedding_bucket(m->c->layers), dense_bucket(0), expert_bucket(0)}) {
        update_bucket(m, bucket, update);
        if (m->stale) gather_weights(m, bucket);
    }
    for (size_t bucket = dense_bucket(1); bucket < m->buckets.size(); bucket++)
        if (bucket != embedding_bucket(m->c->layers)) update_bucket(m, bucket, update);
    lap("adamw");
    if (m->plan->profile) wait_for_card(m); // or the last step's would never be read
}

static void close_all() {
    Watch watch("closing the GPU");
    disconnect_ranks(), card_close();
}

extern "C" const Cuda *cuda_model(void) {
    static const Cuda cuda = {card_find,
                              card_open,
                              connect_ranks,
                              close_all,
                              {model_measure, model_create, model_forward, model_backward, model_gradient_squares,
                               model_update, model_predict, model_read, model_write, model_destroy}};
    return &cuda;
}
