// The CUDA model. It has train_moe.c's layers, under the same names and in the same order: each layer with its backward
// pass below it, the model that they make, and AdamW. Read that file first, since it has the derivations, and the
// training loop that drives both. A run starts by comparing the two models, so change them together.
//
// Sizes
//   B   sequences in a micro-batch     D    the size of an attention head          E   routed experts in a layer
//   T   tokens in a sequence           Q    the width of q, heads * D              K   experts chosen for each token
//   N   B * T tokens                   KV   the width of k, kv_heads * D           H   an expert's hidden width
//   C   channels, the model's width    W    the width of q, k and v together       R   rows, N * K on a single rank
//   V   the vocabulary's size          O    a linear layer's output width          F   other ranks per token, at most
//
// Words, besides train_moe.c's gate, slot, row, rank and GEMM
//   card    the GPU; the host is the CPU that launches kernels on it
//   block   a CUDA thread block, which runs on one of the card's SMs (streaming multiprocessors)
//   warp    32 threads of a block, called its lanes, which can read each other's registers by a shuffle
//   quad    four adjacent lanes, which share one row of a tensor core's result
//   pitch   the number of elements from one row of a matrix to the next, like PyTorch's stride(0)
//
// Activations, their gradients and matrices are bf16. Sums, the router's logits and gates, norm gains, gradients of
// weights and the optimiser are fp32. Every sum is added up in a fixed order, with no float atomics, so a run repeats
// bit for bit. A function only queues work for the card, unless its comment says that it waits.
//
// Unlike on the CPU, a weight's gradient is never cleared. A step's first micro-batch overwrites it, and the later ones
// pass add = true. The gradient of a frozen weight is null, and is not computed.
//
// Plain ./train_moe trains without any section whose title starts with "Variant", so those can be skipped.

// clang-format off
#include "moe/base/base.h"               // the C library, min_size, ceil_div and round_up
#include "moe/model/config.h"            // Config: the model's shape
#include "moe/model/rope.h"              // RoPE's table, and which channels it turns
#include "moe/model/tensors.h"           // Weights: the table of all parameters
#include "moe/model/optimizer.h"         // AdamW's equations and rates
#include "moe/model/sharding.h"          // ZeRO-1: which rank holds and which owns each parameter
#include "moe/model/dispatch.h"          // expert parallelism: which tokens go to which rank
#include "moe/model/kernel_choices.h"    // Kernels: the GEMM and the attention that this run has chosen
#include "moe/model/plan.h"              // Plan: all that a model is built from
#include "moe/model/backend.h"           // Backend: what the training loop asks of a model
#include "moe/model/gpu_sizes.h"         // the constants that decide the sizes of buffers, such as head_rows
#include "moe/model/cuda_api.h"          // Cuda: all that this file exports
#include "moe/cuda/card.cuh"             // gpu and its two streams; launch, copy, zero, and lap for --profile
#include "moe/cuda/vectors.cuh"          // Vec8, a thread's 8 channels; reductions; RowGrid; LazySum and combine
#include "moe/cuda/tiles.cuh"            // shared_memory, and copy_async into it
#include "moe/cuda/matmul.cuh"           // matmul, by cuBLAS: A_BT is a @ b.T, A_B a @ b, AT_B a.T @ b
#include "moe/cuda/grouped_gemm.cuh"     // Gemm: one product for all the experts, and its epilogue
#include "moe/cuda/gemm_choice.cuh"      // run_gemm, which runs that by mma, wgmma or cuBLAS
#include "moe/cuda/lora.cuh"             // Adapter: the products that --lora adds to a frozen matrix's
#include "moe/cuda/attention.cuh"        // Attention: the arguments of our FlashAttention kernels
#include "moe/cuda/attention_choice.cuh" // attention_forward and attention_backward, by those kernels or cuDNN's
#include "moe/cuda/kv_cache.cuh"         // attention_with_cache, for sampling
#include "moe/cuda/sort.cuh"             // sort_by_key and order_by_key, a stable counting sort
#include "moe/cuda/nccl.cuh"             // all_gather and reduce_scatter
#include "moe/cuda/all_to_all.cuh"       // post_all_to_all, by NCCL or by the copy engines
#include "moe/cuda/muon.cuh"             // the other optimiser, a variant
#include "moe/cuda/arena.cuh"            // the allocator of all the model's memory
// clang-format on
#include <vector>

// Many tokens add to the gradient of the same weight. So that threads need no atomics, each chunk of this many tokens
// sums into its own row of scratch, and a second kernel then adds those rows in order.
constexpr int CHUNK = GPU_CHUNK;

// ---------------------------------------------------------------------------------------------------------------------
// Embedding: out[n] = w[tokens[n]]
//   out (N, C)    w (V, C)
//
// The forward pass launches nothing. It returns a LazySum, which describes rows that are still to be gathered and added
// up, and the first norm does that as it reads its input.

static LazySum embedding_forward(const bf16 *w, const int *tokens) { return gathered(w, tokens); }

// dw[tokens[n]] += dout[n]. `order` has the positions sorted by token, so equal tokens form a run. A block takes one
// chunk of that order, and adds to dw the runs that begin in it. One token may be a tenth of the text, so a run can
// span many chunks. The rest of a run that began in an earlier chunk is summed into this chunk's row of `rests`.
static __global__ __launch_bounds__(ROW_THREADS) void embedding_backward_kernel(float *dw, float *rests,
                                                                                const bf16 *dout, const int *tokens,
                                                                                const int *order, size_t N, RowGrid g) {
    const size_t first = g.row() * CHUNK;
    const size_t C = g.C;
    const size_t c = g.channel();
    const bool has_position = lane() < CHUNK && first + lane() < N; // lane i loads the chunk's i-th position
    const int position = has_position ? order[first + lane()] : -1;
    const int token = has_position ? tokens[position] : -1;
    const int earlier = first ? tokens[order[first - 1]] : -1;
    uint4 rows[CHUNK];
    UNROLLED for (int i = 0; i < CHUNK; i++) {
        const int n = __shfl_sync(ALL_LANES, position, i);
        rows[i] = load_if(n >= 0 && c < C, dout + n * C + c);
    }
    Vec8 sum = 0;
    UNROLLED for (int i = 0; i < CHUNK; i++) {
        const int run = __shfl_sync(ALL_LANES, token, i);
        const int next = __shfl_sync(ALL_LANES, token, i + 1);
        sum += widen(rows[i]);
        if (run == next || c >= C) continue;
        if (run == earlier) store(rests + g.row() * C + c, sum);
        else store(dw + run * C + c, load(dw + run * C + c) + sum);
        sum = 0;
    }
}

// Adds the rests to dw. Of the chunks that have a rest of the same run, the first adds up all of them.
static __global__ __launch_bounds__(ROW_THREADS) void embedding_rests_kernel(float *dw, const float *rests,
                                                                             const int *tokens, const int *order,
                                                                             size_t chunks, RowGrid g) {
    const size_t chunk = g.row();
    const size_t C = g.C;
    const size_t c = g.channel();
    const int token = tokens[order[chunk * CHUNK]];
    auto has_rest = [&](size_t i) {
        return i && tokens[order[i * CHUNK - 1]] == token && tokens[order[i * CHUNK]] == token;
    };
    if (c >= C || !has_rest(chunk) || has_rest(chunk - 1)) return;
    size_t end = chunk + 1; // a binary search finds the first chunk past the run
    for (size_t beyond = chunks; end < beyond;) {
        const size_t middle = (end + beyond) / 2;
        if (has_rest(middle)) end = middle + 1;
        else beyond = middle;
    }
    Vec8 sum = load(dw + token * C + c);
#pragma unroll 8
    for (size_t i = chunk; i < end; i++) sum += load(rests + i * C + c);
    store(dw + token * C + c, sum);
}

// Scratch: rests (N / CHUNK, C), and `scratch` for the sort.
static void embedding_backward(float *dw, bool add, float *rests, int *scratch, const bf16 *dout, const int *tokens,
                               size_t N, size_t V, size_t C) {
    if (!dw) return;
    const RowGrid g(C);
    const size_t chunks = ceil_div(N, CHUNK);
    const int *order = order_by_key(scratch, tokens, N, V);
    if (!add) zero(dw, V * C);
    launch(embedding_backward_kernel, g.blocks(chunks), g.threads, dw, rests, dout, tokens, order, N, g);
    launch(embedding_rests_kernel, g.blocks(chunks), g.threads, dw, rests, tokens, order, chunks, g);
}

// ---------------------------------------------------------------------------------------------------------------------
// Linear: out = scale * x @ w.T, where cuBLAS applies the scale at no cost
//   out (N, O)    x (N, C)    w (O, C)

static void linear_forward(bf16 *out, const bf16 *x, const bf16 *w, const Adapter &lora, size_t N, size_t O, size_t C,
                           float scale = 1) {
    matmul(A_BT, out, false, x, w, N, O, C, scale);
    if (lora.rank) adapter_forward(out, x, lora, N, O, C, scale);
}

// dx = scale * dout @ w, and dw = scale * dout.T @ x.
static void linear_backward(bf16 *dx, bool add_dx, float *dw, bool add, const bf16 *dout, const bf16 *x, const bf16 *w,
                            const Adapter &lora, size_t N, size_t O, size_t C, float scale = 1) {
    matmul(A_B, dx, add_dx, dout, w, N, C, O, scale);
    if (dw) matmul(AT_B, dw, add, dout, x, O, C, N, scale);
    if (!lora.rank) return;
    adapter_backward_input(dx, dout, lora, N, O, C, scale);
    adapter_backward_weights(add, dout, x, lora, N, O, C, scale);
}

// ---------------------------------------------------------------------------------------------------------------------
// RMSNorm, fused with the residual connection: x = sum, and out = w * x * r, where r = 1 / sqrt(mean(x^2) + eps)
//   out, x (N, C)    w (C) the gains
//
// Each half of a layer returns its output as a LazySum of the residual stream, a dense branch, and each token's rows
// from the experts. The next norm adds them up as it reads, so neither the residual connection nor the experts' combine
// needs a pass over memory of its own.
//
// Forward and backward each read their inputs once, since a thread keeps its eight channels in registers while its
// block sums over the row. Only a row so wide that RowGrid cuts it into slices is read once for each slice.

DEVICE float rms_scale(float squares, int width, float eps) { return rsqrtf(squares / width + eps); }

template <int SLOTS>
static __global__ __launch_bounds__(ROW_THREADS, 1) void rmsnorm_forward_kernel(bf16 *out, bf16 *x, LazySum sum,
                                                                                const float *w, RowGrid g, float eps) {
    const size_t n = g.row();
    const size_t C = g.C;
    const int c = g.channel();
    auto rounded_sum = [&](int channel) { return widen(narrow(sum.at<SLOTS>(n, channel, C))); };
    const Vec8 value = c < g.C ? rounded_sum(c) : 0;
    float squares = dot(value, value);
    g.for_other_slices([&](int other) {
        const Vec8 theirs = rounded_sum(other);
        squares += dot(theirs, theirs);
    });
    const float r = rms_scale(block_sum(squares), g.C, eps);
    if (c >= g.C) return;
    store(x + n * C + c, value);
    store(out + n * C + c, load(w + c) * (value * r));
}

static void rmsnorm_forward(bf16 *out, bf16 *x, LazySum sum, const float *w, size_t N, size_t C, float eps) {
    const RowGrid g(C);
    sum.with_slots([&](auto slots) {
        launch(rmsnorm_forward_kernel<slots.value>, g.blocks(N), g.threads, out, x, sum, w, g, eps);
    });
}

// The two numbers that a norm's backward pass needs from a whole row: r, and along = r^2 * mean(dout * w * x).
struct RowTerms {
    float r, along;
};

DEVICE RowTerms row_terms(float squares, float dout_w_x, int width, float eps) {
    float r = rms_scale(squares, width, eps);
    return {.r = r, .along = dout_w_x * r * r / width};
}

// Returns dx for eight channels, and adds to their dw.
DEVICE Vec8 normalize_backward(Vec8 &dw, Vec8 dout, Vec8 x, Vec8 w, RowTerms t) {
    dw += dout * x * t.r;
    return (dout * w - x * t.along) * t.r;
}

// A block takes a chunk of tokens. It prefetches the next token's x and dx while it works on the current one.
template <int SLOTS>
static __global__
__launch_bounds__(ROW_THREADS, 1) void rmsnorm_backward_kernel(bf16 *dx, float *chunk_dw, LazySum dout, const bf16 *x,
                                                               const float *w, size_t N, RowGrid g, float eps) {
    const size_t first = g.row() * CHUNK;
    const size_t end = min(first + CHUNK, N);
    const size_t C = g.C;
    const int c = g.channel();
    const bool inside = c < g.C;
    const Vec8 gain = inside ? load(w + c) : 0;
    Vec8 dw = 0;
    uint4 next_x = load_if(inside, x + first * C + c);
    uint4 next_dx = load_if(inside, dx + first * C + c);
#pragma unroll 1
    for (size_t n = first; n < end; n++) {
        const uint4 own_x = next_x;
        const uint4 old_dx = next_dx;
        next_x = load_if(inside && n + 1 < end, x + (n + 1) * C + c);
        next_dx = load_if(inside && n + 1 < end, dx + (n + 1) * C + c);
        const Vec8 d = inside ? dout.at<SLOTS>(n, c, C) : 0;
        // These are the two sums of row_terms: of x^2, and of dout * w * x.
        float2 sums = {dot(widen(own_x), widen(own_x)), dot(d * gain, widen(own_x))};
        g.for_other_slices([&](int other) {
            const Vec8 theirs = load(x + n * C + other);
            sums.x += dot(theirs, theirs);
            constexpr int AT_MOST_ONE = SLOTS ? 1 : 0;
            sums.y += dot(dout.at<AT_MOST_ONE>(n, other, C) * load(w + other), theirs);
        });
        sums = block_sum(sums);
        const RowTerms terms = row_terms(sums.x, sums.y, g.C, eps);
        if (inside) store(dx + n * C + c, widen(old_dx) + normalize_backward(dw, d, widen(own_x), gain, terms));
    }
    if (inside) store(chunk_dw + g.row() * C + c, dw);
}

// Adds to dx, which already has the gradient of the residual path. Scratch: chunk_dw (N / CHUNK, C).
static void rmsnorm_backward(bf16 *dx, float *dw, bool add, float *chunk_dw, LazySum dout, const bf16 *x,
                             const float *w, size_t N, size_t C, float eps) {
    const RowGrid g(C);
    const size_t chunks = ceil_div(N, CHUNK);
    dout.with_slots([&](auto slots) {
        launch(rmsnorm_backward_kernel<slots.value>, g.blocks(chunks), g.threads, dx, chunk_dw, dout, x, w, N, g, eps);
    });
    if (dw) sum_rows(dw, add, chunk_dw, chunks, C);
}

// ---------------------------------------------------------------------------------------------------------------------
// QK-norm and RoPE. If there are gains w, q and k first go through RMSNorm, either a head at a time or whole. Then, in
// each head, the pair of channels i and i + D / 2 is rotated. v is not copied: attention reads it from qkv. Some
// models turn only the start or the end of each head, which then takes the place of D here.
//   qkv (N, W)    out (N, Q + KV), or qkv itself if there are no gains    rope_table (T, D) cosines, then sines
//
// A thread takes eight pairs. A head's threads are adjacent lanes, so they sum over the head by shuffles. A norm over
// the whole of q or k spans more than that, so an earlier kernel leaves each token's RowTerms in whole_terms.

struct RopePairs {
    Vec8 a, b; // eight channels from the first half of a head, and their partners in the second half
};

// Where one thread's pairs are, among a token's channels of q and k. Channels that RoPE leaves alone are paired too.
struct RopePart {
    int a, b;   // the first channel of each eight
    int angle;  // the column of their cosines in the table, or -1 if they are not turned
    bool taken; // the thread has work to do
};

// The arguments that these kernels share.
template <int D> struct Rope {
    // The lanes of a head. Shuffles need a power of two, so where D is none, the last lanes are idle.
    static constexpr int LANES = D <= 32 ? 2 : D <= 64 ? 4 : D <= 128 ? 8 : 16;
    int Q, KV, T, pitch, out_pitch;
    int start, width; // of the channels that are turned, within a head
    QkNorm norm;
    float eps;
    const float *w, *rope_table;
    const int *positions;  // (N) or null, and then a token's position is its place in its sequence
    RowTerms *whole_terms; // (N, 2) for q, and for k

    // clang-format off
    __host__ __device__ int threads_per_token() const { return (Q + KV) / D * LANES; }
    template <class T> DEVICE RopePairs get(const T *row, RopePart p) { return {load(row + p.a), load(row + p.b)}; }
    DEVICE float head_dot(RopePairs x, RopePairs y) { return lanes_sum<LANES>(dot(x.a, y.a) + dot(x.b, y.b)); }
    // clang-format on

    template <class T> DEVICE void put(T *row, RopePart p, RopePairs u) {
        store(row + p.a, u.a);
        store(row + p.b, u.b);
    }

    // Returns the part of a token's thread. In each head, the pairs that are turned come first.
    __device__ RopePart part(int thread) const {
        const int head = thread / LANES * D;
        const int pair = thread % LANES * 8;
        if (pair < width / 2)
            return {.a = head + start + pair, .b = head + start + width / 2 + pair, .angle = pair, .taken = true};
        const int a = head + (start ? 0 : width) + pair - width / 2;
        return {.a = a, .b = a + (D - width) / 2, .angle = -1, .taken = norm && pair < D / 2};
    }

    __device__ RopePairs gains(RopePart p) const {
        const int head = p.a / D * D;
        return get(norm == QK_NORM_WHOLE ? w : w + (head < Q ? 0 : D) - head, p);
    }

    // `direction` is 1, or -1 to rotate back, which is also a rotation's backward pass.
    __device__ RopePairs rotate(RopePairs x, size_t n, RopePart p, float direction) const {
        if (p.angle < 0) return x;
        const float *angles = rope_table + (size_t)(positions ? positions[n] : (int)n % T) * width + p.angle;
        const Vec8 cosine = load(angles);
        const Vec8 sine = load(angles + width / 2);
        return {x.a * cosine - x.b * sine * direction, x.b * cosine + x.a * sine * direction};
    }
};

template <int D>
static Rope<D> rope_of(RowTerms *whole_terms, const float *w, const float *rope_table, const int *positions, size_t T,
                       const Config *c) {
    return {.Q = (int)q_width(c),
            .KV = (int)k_width(c),
            .T = (int)T,
            .pitch = (int)qkv_width(c),
            .out_pitch = (int)rotated_width(c),
            .start = (int)rotary_start(c),
            .width = (int)rotary_width(c),
            .norm = c->qk_norm,
            .eps = (float)c->norm_eps,
            .w = w,
            .rope_table = rope_table,
            .positions = positions,
            .whole_terms = whole_terms};
}

// One warp takes each token's q, and another its k. In the forward pass dout is null, and only r is found.
template <int D> static __global__ void whole_terms_kernel(const bf16 *dout, const bf16 *qkv, Rope<D> h, size_t N) {
    const size_t n = grid_warp() / 2;
    const bool is_k = grid_warp() % 2;
    if (n >= N) return;
    const int q_threads = h.Q / D * h.LANES;
    float squares = 0, along = 0;
    for (int i = (is_k ? q_threads : 0) + lane(); i < (is_k ? h.threads_per_token() : q_threads); i += WARP) {
        const RopePart p = h.part(i);
        if (!p.taken) continue;
        const RopePairs x = h.get(qkv + n * h.pitch, p);
        squares += dot(x.a, x.a) + dot(x.b, x.b);
        if (!dout) continue;
        const RopePairs d = h.rotate(h.get(dout + n * h.pitch, p), n, p, -1);
        const RopePairs gain = h.gains(p);
        along += dot(d.a * gain.a, x.a) + dot(d.b * gain.b, x.b);
    }
    h.whole_terms[grid_warp()] = row_terms(lanes_sum(squares), lanes_sum(along), is_k ? h.KV : h.Q, h.eps);
}

template <int D> static void find_whole_terms(const bf16 *dout, const bf16 *qkv, Rope<D> h, size_t N) {
    if (h.norm == QK_NORM_WHOLE) launch(whole_terms_kernel<D>, ceil_div(2 * N, WARPS), BLOCK, dout, qkv, h, N);
}

// Threads without work do not return at once, since a shuffle needs its whole warp.
template <int D> static __global__ void rope_forward_kernel(bf16 *out, const bf16 *qkv, Rope<D> h, size_t N) {
    const size_t n = grid_thread() / h.threads_per_token();
    const RopePart p = h.part(grid_thread() % h.threads_per_token());
    const bool has_work = p.taken && n < N;
    const uint4 first = load_if(has_work, qkv + n * h.pitch + p.a);
    const uint4 second = load_if(has_work, qkv + n * h.pitch + p.b);
    RopePairs x = {widen(first), widen(second)};
    const float head_squares = h.head_dot(x, x);
    if (!has_work) return;
    if (h.norm) {
        const float r =
            h.norm == QK_NORM_WHOLE ? h.whole_terms[2 * n + (p.a >= h.Q)].r : rms_scale(head_squares, D, h.eps);
        const RopePairs gain = h.gains(p);
        x = {gain.a * (x.a * r), gain.b * (x.b * r)};
    }
    h.put(out + n * h.out_pitch, p, h.rotate(x, n, p, 1));
}

// Scratch: whole_terms (N, 2).
static void rope_forward(bf16 *out, RowTerms *whole_terms, const bf16 *qkv, const float *w, const float *rope_table,
                         const int *positions, size_t N, size_t T, const Config *c) {
    with_head_dim(qk_head_dim(c), [&](auto D) {
        const auto h = rope_of<D.value>(whole_terms, w, rope_table, positions, T, c);
        find_whole_terms(nullptr, qkv, h, N);
        launch(rope_forward_kernel<D.value>, ceil_div(N * h.threads_per_token(), BLOCK), BLOCK, out, qkv, h, N);
    });
}

// A thread takes its eight pairs through a chunk of tokens, and prefetches the next token while it works on the current
// one. chunk_dw has every chunk's row for q, and then every chunk's row for k.
template <int D>
static __global__ __launch_bounds__(BLOCK, 2) void rope_backward_kernel(bf16 *dout, float *chunk_dw, const bf16 *qkv,
                                                                        Rope<D> h, int N) {
    const int chunk = grid_thread() / h.threads_per_token();
    const RopePart p = h.part(grid_thread() % h.threads_per_token());
    const int first = chunk * CHUNK;
    const int end = p.taken ? min(first + CHUNK, N) : 0;
    uint4 next[4]; // the two halves of dout, and then of qkv
    auto fetch = [&](int n) {
        UNROLLED for (int half = 0; half < 2; half++) {
            const size_t at = (size_t)n * h.pitch + (half ? p.b : p.a);
            next[half] = load_if(n < end, dout + at);
            next[2 + half] = load_if(n < end && h.norm, qkv + at);
        }
    };
    RopePairs dw = {0, 0};
    const RopePairs gain = h.norm && p.taken ? h.gains(p) : RopePairs{0, 0};
    fetch(first);
#pragma unroll 1
    for (int n = first; n < first + CHUNK; n++) {
        RopePairs d = {widen(next[0]), widen(next[1])};
        const RopePairs x = {widen(next[2]), widen(next[3])};
        fetch(n + 1);
        if (n < end) d = h.rotate(d, n, p, -1);
        if (h.norm) {
            RowTerms t = row_terms(h.head_dot(x, x), h.head_dot({d.a * gain.a, d.b * gain.b}, x), D, h.eps);
            if (h.norm == QK_NORM_WHOLE && n < end) t = h.whole_terms[2 * n + (p.a >= h.Q)];
            if (n < end)
                d = {normalize_backward(dw.a, d.a, x.a, gain.a, t), normalize_backward(dw.b, d.b, x.b, gain.b, t)};
        }
        if (n < end) h.put(dout + (size_t)n * h.pitch, p, d);
    }
    const size_t chunks = (N + CHUNK - 1) / CHUNK;
    const size_t k_row = (chunks - 1) * h.Q + (size_t)chunk * h.KV; // k's channels count from Q
    const size_t row = p.a < h.Q ? (size_t)chunk * h.Q : k_row;
    if (h.norm && first < end) h.put(chunk_dw + row, p, dw);
}

// Replaces dout with dqkv. Scratch: chunk_dw (N / CHUNK, Q + KV), whole_terms (N, 2).
static void rope_backward(bf16 *dout, float *dw, bool add, float *chunk_dw, RowTerms *whole_terms, const bf16 *qkv,
                          const float *w, const float *rope_table, const int *positions, size_t N, size_t T,
                          const Config *c) {
    size_t chunks = ceil_div(N, CHUNK);
    size_t Q = q_width(c), KV = k_width(c);
    size_t q_gains = qk_norm_width(c, Q);
    size_t k_gains = qk_norm_width(c, KV);
    with_head_dim(qk_head_dim(c), [&](auto D) {
        const auto h = rope_of<D.value>(whole_terms, w, rope_table, positions, T, c);
        find_whole_terms(dout, qkv, h, N);
        launch(rope_backward_kernel<D.value>, ceil_div(chunks * h.threads_per_token(), BLOCK), BLOCK, dout, chunk_dw,
               qkv, h, N);
    });
    if (!c->qk_norm || !dw) return;
    sum_rows(dw, add, chunk_dw, chunks * Q / q_gains, q_gains);
    sum_rows(dw + q_gains, add, chunk_dw + chunks * Q, chunks * KV / k_gains, k_gains);
}

// ---------------------------------------------------------------------------------------------------------------------
// Causal grouped-query attention: out = softmax(q @ k.T / sqrt(D)) @ v, for each head
//   out (N, Q)    lse (B, heads, padded T)
//
// attention_forward and attention_backward run either our FlashAttention kernels, in moe/cuda/attention.cuh, or
// cuDNN's. These gather their arguments: q and k come from `rotated`, and v from qkv. A few models have another factor
// than 1 / sqrt(D), or another size for the heads of v, so both are arguments.

static Attention attention_of(bf16 *out, float *lse, const bf16 *rotated, const bf16 *qkv, size_t T, const Config *c,
                              const int *positions = nullptr) {
    return {.q = {.at = rotated, .pitch = (int)rotated_width(c)},
            .k = {.at = rotated + q_width(c), .pitch = (int)rotated_width(c)},
            .v = {.at = qkv + q_width(c) + k_width(c), .pitch = (int)qkv_width(c)},
            .out = {.at = out, .pitch = (int)attended_width(c)},
            .lse = lse,
            .T = (int)T,
            .heads = (int)c->heads,
            .kv_heads = (int)c->kv_heads,
            .qk_dim = (int)qk_head_dim(c),
            .v_dim = (int)v_head_dim(c),
            .scale = score_scale(c),
            .positions = positions};
}

// Adds what the backward pass needs. dq, dk and dv lie side by side in dqkv (N, W).
static Attention with_gradients(Attention a, bf16 *dqkv, float *delta, const bf16 *dout, const Config *c) {
    a.dout = {.at = dout, .pitch = (int)attended_width(c)};
    a.dq = {.at = dqkv, .pitch = (int)qkv_width(c)};
    a.dk = {.at = dqkv + q_width(c), .pitch = (int)qkv_width(c)};
    a.dv = {.at = dqkv + q_width(c) + k_width(c), .pitch = (int)qkv_width(c)};
    a.delta = delta;
    return a;
}

// ---------------------------------------------------------------------------------------------------------------------
// Variant: Qwen2's and GLM's biases on q, k and v, and Granite's constant multipliers
//   x (N, W)    bias (W)

static __global__ __launch_bounds__(ROW_THREADS) void bias_forward_kernel(bf16 *x, const float *bias, RowGrid g) {
    const int c = g.channel();
    bf16 *at = x + g.row() * g.C + c;
    if (c < g.C) store(at, load(at) + load(bias + c));
}

static void bias_forward(bf16 *x, const float *bias, size_t N, size_t W) {
    const RowGrid g(W);
    launch(bias_forward_kernel, g.blocks(N), g.threads, x, bias, g);
}

// A block sums dx over a chunk of tokens.
static __global__ __launch_bounds__(ROW_THREADS) void bias_backward_kernel(float *chunk_dw, const bf16 *dx, size_t N,
                                                                           RowGrid g) {
    const size_t first = g.row() * CHUNK;
    const int c = g.channel();
    if (c >= g.C) return;
    Vec8 sum = 0;
    UNROLLED for (int i = 0; i < CHUNK; i++) sum += widen(load_if(first + i < N, dx + (first + i) * g.C + c));
    store(chunk_dw + g.row() * g.C + c, sum);
}

// Scratch: chunk_dw (N / CHUNK, W).
static void bias_backward(float *dbias, bool add, float *chunk_dw, const bf16 *dx, size_t N, size_t W) {
    if (!dbias) return;
    const RowGrid g(W);
    const size_t chunks = ceil_div(N, CHUNK);
    launch(bias_backward_kernel, g.blocks(chunks), g.threads, chunk_dw, dx, N, g);
    sum_rows(dbias, add, chunk_dw, chunks, W);
}

// Returns factor * x, which it writes to `out` unless the factor is 1. This pass over memory is only for the two
// multipliers outside the layers. The residual multiplier, which every layer has, is applied inside the GEMMs.
static LazySum multiplied(bf16 *out, LazySum x, double factor, size_t N, size_t C) {
    if (factor == 1) return x;
    combine(out, x, N, C, nullptr, (float)factor);
    return {.a = out};
}

// x *= factor, which is also its own backward pass.
static void multiply(bf16 *x, double factor, size_t N, size_t C) { multiplied(x, {.a = x}, factor, N, C); }

// ---------------------------------------------------------------------------------------------------------------------
// Router: it chooses K of the E experts for each token, and gives each a gate. For one token with logits z (E):
//   s = softmax(z) or sigmoid(z)       the scores; --router says which
//   ids = the K largest of s + bias    only some models have the bias
//   gates = scale * s[ids] / total     total = sum(s[ids]) under --renormalize, and 1 if not
//
// Each token adds two losses to the objective: the Switch Transformer's balancing loss E * sum(f * p), and ST-MoE's
// z-loss logsumexp(z)^2. Here p = s / sum(s), and f is each expert's share of the slots of the token's sequence.
//
// One warp takes each token. Its lanes share out the E experts, and lane k keeps the k-th choice.

struct Routing {
    float *logits;      // (N, E) z
    float2 *lse;        // (N) logsumexp(z) and logsumexp(u), where u = log(s); p = softmax(u) is recomputed from that
    int *ids;           // (N, K) the chosen experts
    float *gates;       // (N, K)
    int *counts;        // (B, E) how often each sequence chose each expert
    const int *lengths; // (B) as in a Batch, or null. Padding has the ids -1, and no part in the losses.
    int *batch_counts;  // (E + 1) under --balance-scope batch, or null: see count_over_batch
};

// The arguments that the router's kernels share.
struct Router : Routing {
    int E, K, T, pitch; // pitch is E rounded up to a multiple of 8, for cuBLAS
    int groups, top_groups;
    bool sigmoids, renormalize;
    float scale;
    size_t N;

    // u = log(s). For softmax scores this leaves out a constant, which changes nothing in p.
    __device__ float u(float z) const { return sigmoids ? fminf(z, 0) - log1pf(expf(-fabsf(z))) : z; }
    __device__ float p(size_t n, int e) const { return expf(u(logits[n * E + e]) - lse[n].y); }
    __device__ int &count(size_t n, int e) const { return counts[(size_t)((int)n / T) * E + e]; }
    __device__ int length(size_t n) const { return lengths ? lengths[(int)n / T] : T; } // of token n's sequence
    __device__ bool is_padding(size_t n) const { return lengths && (int)n % T >= length(n); }

    // Returns E * f.
    __device__ float relative_load(size_t n, int e) const {
        if (batch_counts) return batch_counts[e] * (E / ((float)batch_counts[E] * K));
        return count(n, e) * (E / ((float)length(n) * K));
    }

    // Returns one token's balancing loss, E * sum(f * p). The whole warp must call it.
    __device__ float balance_term(size_t n) const {
        float sum = 0;
        for (int e = lane(); e < E; e += WARP) sum += p(n, e) * relative_load(n, e);
        return lanes_sum(sum);
    }

    // Returns -sum(p * log(p)), which is only logged. The whole warp must call it.
    __device__ float entropy(size_t n) const {
        float sum = 0;
        for (int e = lane(); e < E; e += WARP) sum -= p(n, e) * (u(logits[n * E + e]) - lse[n].y);
        return lanes_sum(sum);
    }
};

static Router router_of(Routing routing, size_t B, size_t T, const Config *c) {
    Router r = {routing};
    r.E = (int)c->experts;
    r.K = (int)c->top_k;
    r.T = (int)T;
    r.pitch = (int)round_up(c->experts, 8);
    r.groups = (int)c->expert_groups;
    r.top_groups = (int)c->top_groups;
    r.sigmoids = (c->router == SIGMOID_SCORES);
    r.renormalize = c->renormalize;
    r.scale = (float)c->routed_scale;
    r.N = B * T;
    return r;
}

DEVICE float sigmoid(float z) { return 1 / (1 + expf(-z)); }

// Returns the logsumexp of value(0) to value(E - 1), which the warp's lanes share out.
template <class F> DEVICE float logsumexp(F value, int E) {
    float top = -INFINITY;
    float sum = 0;
    for (int e = lane(); e < E; e += WARP) top = fmaxf(top, value(e));
    top = lanes_max(top);
    for (int e = lane(); e < E; e += WARP) sum += expf(value(e) - top);
    return top + logf(lanes_sum(sum));
}

// Returns to lane k the id of the k-th largest value. The lower id wins a tie, and even NaNs give K distinct ids. Each
// value becomes an integer key that sorts as the floats do, and a key that has been chosen becomes 0.
template <class F> DEVICE int top_k(F value, int E, int K) {
    __shared__ unsigned all_keys[WARPS][MAX_GPU_EXPERTS];
    unsigned *keys = all_keys[warp()];
    unsigned ours = 0;
    for (int e = lane(); e < E; e += WARP) {
        unsigned bits = __float_as_uint(value(e) + 0.f); // adding 0 turns -0 into 0
        keys[e] = max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
    }
    for (int k = 0; k < K; k++) {
        unsigned best = 0, id = 0;
        for (int e = lane(); e < E; e += WARP)
            if (keys[e] > best) {
                best = keys[e];
                id = e;
            }
        id = __reduce_min_sync(ALL_LANES, best == __reduce_max_sync(ALL_LANES, best) ? id : ~0u);
        if (id % WARP == lane()) keys[id] = 0;
        if (k == lane()) ours = id;
    }
    return ours;
}

// ---------------------------------------------------------------------------------------------------------------------
// Variant: the router's options, which are groups, a selection bias, and balancing over the batch

// A token chooses its experts by their scores plus DeepSeek-V3's selection bias, if there is one, and within its best
// groups, if there are several. This stands in for train_moe.c's choose_by_scores and keep_best_groups.
struct Selection {
    const Router &r;
    const float *z, *bias;
    float lse;

    // Each warp has the worth of its token's groups in shared memory.
    __device__ float *worth() const { return (float *)shared_memory + warp() * r.groups; }
    __device__ float score(int e) const {
        return (r.sigmoids ? sigmoid(z[e]) : expf(z[e] - lse)) + (bias ? bias[e] : 0);
    }

    // A group counts as its largest value under softmax scores, and as the sum of its two largest under sigmoids. The
    // lanes share out the groups, so the whole warp must call this.
    __device__ void rate_groups() const {
        const int size = r.E / r.groups;
        for (int g = lane(); g < r.groups; g += WARP) {
            float best = -INFINITY;
            float second = -INFINITY;
            for (int e = g * size; e < (g + 1) * size; e++) {
                const float value = score(e);
                second = fmaxf(second, fminf(best, value));
                best = fmaxf(best, value);
            }
            worth()[g] = best + (r.sigmoids && size > 1 ? second : 0);
        }
        __syncwarp();
    }

    // Returns what top_k compares, which is -infinity outside the best groups. The lower group wins a tie.
    __device__ float value(int e) const {
        if (r.groups == 1) return score(e);
        const int own = e / (r.E / r.groups);
        int better = 0;
        for (int g = 0; g < r.groups; g++)
            better += worth()[g] > worth()[own] || (worth()[g] == worth()[own] && g < own);
        return better < r.top_groups ? score(e) : -INFINITY;
    }
};

static __global__ void batch_counts_kernel(Router r, const size_t *earlier, int tokens) {
    for (int e = threadIdx.x; e < r.E; e += BLOCK) {
        int count = (int)earlier[e];
        for (size_t first = 0; first < r.N; first += r.T) count += r.count(first, e);
        r.batch_counts[e] = count;
    }
    if (threadIdx.x == 0) r.batch_counts[r.E] = tokens;
}

// Under --balance-scope batch, f is each expert's share of the slots of all ranks, in the step's micro-batches so far.
// `earlier` (E) has this rank's counts from those before this one, and `tokens` is how many it has had with this one.
// Their sum goes after the counts.
static void count_over_batch(Router r, const size_t *earlier, size_t tokens, size_t ranks) {
    launch(batch_counts_kernel, 1, BLOCK, r, earlier, (int)tokens);
    if (ranks == 1) return;
    comm_wait_for_compute();
    all_reduce(r.batch_counts, r.E + 1);
    wait_for_comm("all-reduce");
}

// ---------------------------------------------------------------------------------------------------------------------
// The router's choice, gates and losses, and their backward pass
//
// The router needs fp32 logits, but tensor cores multiply bf16. A float is the sum of three bf16 parts, and x is bf16
// already, so one product with the weights' three parts gives three partial logits, which add up to the fp32 one.
// Backward splits dlogits likewise, into two parts. Those numbers are WEIGHT_PARTS and GRADIENT_PARTS.

// Writes x as `count` parts, the largest first, each `stride` elements after the last.
DEVICE void split(bf16 *parts, size_t stride, int count, float x) {
    for (int i = 0; i < count; i++) {
        const bf16 nearest = __float2bfloat16(x);
        parts[i * stride] = nearest;
        x -= __bfloat162float(nearest);
    }
}

static __global__ void split_weights_kernel(bf16 *parts, const float *w, size_t size, size_t padded) {
    if (size_t i = grid_thread(); i < padded) split(parts + i, padded, WEIGHT_PARTS, i < size ? w[i] : 0);
}

// The parts (3 * pitch, C) stay valid until the weights change.
static void split_router(bf16 *parts, const float *w, Router r, size_t C) {
    launch(split_weights_kernel, ceil_div(r.pitch * C, BLOCK), BLOCK, parts, w, r.E * C, r.pitch * C);
}

// This does the work of train_moe.c's router_choose, router_forward and count_choices.
static __global__ void router_forward_kernel(Router r, const float *partial_logits, const float *bias) {
    const size_t n = grid_warp();
    if (n >= r.N) return;
    if (r.is_padding(n)) {
        if (lane() < r.K) r.ids[n * r.K + lane()] = -1;
        return;
    }
    const float *partial = partial_logits + n * WEIGHT_PARTS * r.pitch;
    float *z = r.logits + n * r.E;
    for (int e = lane(); e < r.E; e += WARP) z[e] = partial[2 * r.pitch + e] + partial[r.pitch + e] + partial[e];
    __syncwarp();
    const float lse = logsumexp([&](int e) { return z[e]; }, r.E);
    r.lse[n] = {lse, r.sigmoids ? logsumexp([&](int e) { return r.u(z[e]); }, r.E) : lse};

    const Selection selection = {.r = r, .z = z, .bias = bias, .lse = lse};
    if (r.groups > 1) selection.rate_groups();
    const int id = top_k([&](int e) { return bias || r.groups > 1 ? selection.value(e) : z[e]; }, r.E, r.K);
    const float score = lane() >= r.K ? 0 : r.sigmoids ? sigmoid(z[id]) : expf(z[id] - lse);
    const float sum = lanes_sum(score);
    if (lane() >= r.K) return;
    r.ids[n * r.K + lane()] = id;
    r.gates[n * r.K + lane()] = score / (r.renormalize ? sum + 1e-20f : 1) * r.scale;
    atomicAdd(&r.count(n, id), 1); // integers add up to the same in any order
}

// Scratch: partial_logits (N, 3 * pitch).
static void router_forward(Router r, float *partial_logits, const bf16 *x, const bf16 *parts, const float *bias,
                           size_t C) {
    matmul(A_BT, partial_logits, false, x, parts, r.N, WEIGHT_PARTS * r.pitch, C);
    zero(r.counts, r.N / r.T * r.E);
    const size_t for_groups = r.groups > 1 ? sizeof(float) * WARPS * r.groups : 0;
    launch_with_shared(router_forward_kernel, ceil_div(r.N, WARPS), BLOCK, for_groups, r, partial_logits, bias);
}

static __global__ void router_losses_kernel(float *terms, bool add, size_t *load, Router r) {
    for (int e = threadIdx.x; blockIdx.x == 0 && e < r.E; e += BLOCK)
        for (size_t first = 0; first < r.N; first += r.T) load[e] += r.count(first, e);
    const size_t n = grid_warp();
    if (n >= r.N) return;
    const float balance = r.is_padding(n) ? 0 : r.balance_term(n);
    const float lse = r.is_padding(n) ? 0 : r.lse[n].x;
    const float entropy = r.is_padding(n) ? 0 : r.entropy(n);
    if (lane() > 0) return;
    terms[n] = (add ? terms[n] : 0) + balance;
    terms[r.N + n] = (add ? terms[r.N + n] : 0) + lse * lse;
    terms[2 * r.N + n] = (add ? terms[2 * r.N + n] : 0) + entropy;
}

// Adds one layer's losses to `terms` (3, N), and its counts to `load`. Only the last MoE layer sums the terms over the
// tokens, and adds them to the totals.
static void router_losses(GpuTotals *totals, size_t *load, float *terms, Router r, size_t layer, size_t layers) {
    launch(router_losses_kernel, ceil_div(r.N, WARPS), BLOCK, terms, layer > 0, load + layer * r.E, r);
    if (layer + 1 < layers) return;
    add_to_total(&totals->aux_loss, terms, r.N, 1 / (double)layers);
    add_to_total(&totals->z_loss, terms + r.N, r.N, 1 / (double)layers);
    add_to_total(&totals->entropy, terms + 2 * r.N, r.N, 1 / (double)layers);
}

// train_moe.c derives these four steps, which go by way of u = log(s).
//   1. du = aux_weight * p * (E * f - balance)                   the balancing loss
//   2. du[ids[k]] += gates[k] * (dgates[k] - mean_dgate)         the gates
//   3. dz = z_weight * 2 * lse * softmax(z)                      the z-loss
//   4. dz += du * sigmoid(-z), or dz += du - p * sum(du)         for sigmoid scores, or for softmax scores
// The du of step 1 sums to 0, so sum(du) is the sum of step 2 alone.
static __global__ void router_backward_kernel(bf16 *dlogits, const float *dgates, Router r, float aux_weight,
                                              float z_weight) {
    const size_t n = grid_warp();
    const size_t slot = n * r.K + lane();
    if (n >= r.N) return;
    if (r.is_padding(n)) {
        for (int e = lane(); e < r.E; e += WARP)
            split(dlogits + n * GRADIENT_PARTS * r.pitch + e, r.pitch, GRADIENT_PARTS, 0);
        return;
    }
    const bool chosen = lane() < r.K;
    const int id = chosen ? r.ids[slot] : -1;
    const float gate = chosen ? r.gates[slot] : 0;
    const float dg = chosen ? dgates[slot] : 0;
    const float lse = r.lse[n].x;
    const float mean_dgate = r.renormalize ? lanes_sum(dg * gate) / r.scale : 0;
    const float from_gate = gate * (dg - mean_dgate);
    const float sum = lanes_sum(from_gate);
    const float balance = r.balance_term(n);

    for (int e = lane(); e - lane() < r.E; e += WARP) {
        float du = 0;
        for (int k = 0; k < r.K; k++) { // if expert e was the k-th choice, lane k has its part of step 2
            float part = __shfl_sync(ALL_LANES, from_gate, k);
            if (__shfl_sync(ALL_LANES, id, k) == e) du = part;
        }
        if (e >= r.E) continue;
        const float z = r.logits[n * r.E + e];
        const float p = r.p(n, e);
        du += aux_weight * p * (r.relative_load(n, e) - balance);
        float dz = 2 * z_weight * lse * expf(z - lse) + (r.sigmoids ? du * sigmoid(-z) : du - p * sum);
        split(dlogits + n * GRADIENT_PARTS * r.pitch + e, r.pitch, GRADIENT_PARTS, dz);
    }
}

static __global__ void join_parts_kernel(float *dw, bool add, const float *partial_dw, size_t size, size_t padded) {
    if (size_t i = grid_thread(); i < size) dw[i] = (add ? dw[i] : 0) + (partial_dw[padded + i] + partial_dw[i]);
}

// This includes the backward pass of the router's linear layer. dx is bf16, so the first part of dlogits and the bf16
// weights are enough for it. dw takes both parts of dlogits in one product, which reads x once.
// Scratch: dlogits (N, 2 * pitch), partial_dw (2 * pitch, C).
static void router_backward(bf16 *dx, bool add_dx, float *dw, bool add, bf16 *dlogits, float *partial_dw,
                            const float *dgates, Router r, float aux_weight, float z_weight, const bf16 *x,
                            const bf16 *w, size_t C) {
    size_t pitch = GRADIENT_PARTS * r.pitch;
    launch(router_backward_kernel, ceil_div(r.N, WARPS), BLOCK, dlogits, dgates, r, aux_weight, z_weight);
    matmul<bf16>(A_B, {dx, C}, add_dx, {dlogits, pitch}, {w, C}, r.N, C, r.E);
    if (!dw) return;
    matmul(AT_B, partial_dw, false, dlogits, x, pitch, C, r.N);
    launch(join_parts_kernel, ceil_div(r.E * C, BLOCK), BLOCK, dw, add, partial_dw, r.E * C, r.pitch * C);
}

// ---------------------------------------------------------------------------------------------------------------------
// Experts: each is a SwiGLU MLP. For the row of token n and expert e:
//   h1, h3 = x[n] @ up[e].T
//   a = gate * silu(h1) * h3
//   y = a @ down[e].T
//   out[n] = the sum of y over the token's K rows, which is left to the next norm as a LazySum
//
//   x (N, C)    up (E, 2 H, C)    down (E, C, H)    h (R, 2 H) h1, then h3    a (R, H)    y (R, C)
//
// The rows are sorted by expert, so each product is one grouped GEMM for all experts. As in SonicMoE (Guo et al. 2025),
// the tokens are never copied into that order: the GEMM gathers x[n] as it loads. SwiGLU is the GEMM's epilogue, which
// means that it runs on each tile of h while that is still in registers.
//
// The same code serves a dense or shared MLP, as one expert whose rows are the tokens and whose gates are 1.

// The slots, sorted by expert. Under --gemm wgmma, each expert's rows are padded with rows whose token is -1 and whose
// gate is 0. For a dense MLP, only `count` is set, and under --shared-gate `gate`.
//
// Rows and Experts have default values, so nvcc 12.0 lets an initialiser leave out only their last fields.
struct Rows {
    size_t count;         // R, without the padding
    size_t experts;       // E, or under --ep those of this rank
    int *offsets;         // (2 E + 1) the E + 1 bounds of the experts' rows, and then the experts from the busiest down
    int *token;           // (R) each row's token
    float *gate;          // (R) each row's gate
    int *of_slot;         // (N, K) each slot's row, or -1 if its expert is on another rank
    int *host_offsets;    // (E + 1) the host's copy of the bounds, under --gemm cublas
    size_t alignment = 1; // each expert's rows are padded to a multiple of this
    size_t capacity;      // how many rows each buffer of R rows can hold
    size_t first = 0;     // the number of the first row; it is 0, except for tokens that other ranks have sent
};

struct Experts {
    Rows rows;
    const bf16 *up, *down;
    int C, H;
    bf16 *h;                      // (R, 2 H) the only activation of the experts' own that is kept for backward
    bf16 *a;                      // (R, H) scratch
    bf16 *dh;                     // (R, 2 H) scratch
    float *dgate_parts;           // (R, H / 32) scratch: a row's dgate in partial sums, one for each 32 columns
    bf16 *copies;                 // (R, C) scratch: the gathered rows, for cuBLAS, which cannot gather
    Kernels kernels;              // each product's tiling; if this is left as zeros, all are by cuBLAS
    size_t max_blocks = SIZE_MAX; // a limit on the wgmma kernel's grid
    float scale = 1;              // multiplies every gate; it is 1, but for Granite's residual multiplier
    Adapter up_lora, down_lora;
};

// Where a GEMM puts the gradient of the experts' weights.
struct Gradient {
    float *at;
    bool add;
    float *squares; // if set, it gets the sum of squares of each 16 x 64 patch, for the gradient's norm
};

// The sort calls this on the card for each slot, with the row that the slot has been given.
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

// A slot whose id is -1 gets no row. `gates` may be null. Under --gemm cublas this waits for the card, since the host
// has to know the offsets.
static void sort_rows(Rows rows, int *scratch, const int *ids, const float *gates, size_t N, size_t K) {
    const size_t padded = rows.alignment > 1 ? padded_rows(rows.count, rows.experts, rows.alignment) : 0;
    set_bytes(rows.token + rows.first, -1, padded);
    zero(rows.gate + rows.first, padded);
    const PutInRows put = {.rows = rows, .gates = gates, .K = (int)K};
    const Items slots = {.keys = ids, .count = (int)(N * K)};
    sort_by_key(put, rows.offsets, scratch, slots, rows.experts, rows.alignment, rows.first);
    if (!rows.host_offsets) return;
    copy(rows.host_offsets, rows.offsets, rows.experts + 1);
    host_wait(gpu.compute);
}

// Runs one of the six products, with the tiling that was chosen for it. GATHER says which operand is read by token.
template <GemmForm FORM, Gather GATHER = NO_GATHER, class Epilogue = NoEpilogue>
static void grouped_gemm(const Experts &e, Product product, Gemm g, Epilogue epilogue = {}) {
    const int one_group[] = {0, (int)e.rows.count};
    const Tiling tiling = e.kernels.tiling[product];
    g.groups = e.rows.offsets ? (int)e.rows.experts : 1;
    g.capacity = (int)e.rows.capacity;
    g.first_row = (int)e.rows.first;
    if (tiling != CUBLAS_LOOP) g.offsets = e.rows.offsets;
    else g.offsets = e.rows.offsets ? e.rows.host_offsets : one_group;
    if (GATHER == GATHER_A) g.a_rows = e.rows.token;
    if (GATHER == GATHER_B) g.b_rows = e.rows.token;
    if (!e.rows.count && FORM != AT_B) return;
    const Adapter &lora = product == UP || product == UP_BACKWARD || product == UP_WEIGHTS ? e.up_lora : e.down_lora;
    if (lora.rank) run_adapted_gemm<FORM, GATHER>(lora, tiling, e.max_blocks, g, epilogue, e.copies);
    else if (g.c) run_gemm<FORM, GATHER>(tiling, e.max_blocks, g, epilogue, e.copies);
}

// The epilogue of h, which computes a = gate * silu(h1) * h3 for eight columns of row r. NoEpilogue in
// moe/cuda/grouped_gemm.cuh describes the interface.
struct SwigluForward {
    static constexpr bool PAIRED = true;
    static constexpr bool REPLACES = false;
    bf16 *a;
    const float *gates;
    int H;
    float scale;
    __device__ float fetch(size_t r, int) const { return gates ? gates[r] : 1; }
    __device__ void operator()(size_t r, int j, bool inside, float gate, Vec8 h1, Vec8 h3) const {
        if (inside) store(a + r * H + j, h1 * sigmoid(h1) * h3 * (gate * scale));
    }
};

// h = x[token] @ up.T, and then a.
static void experts_up(const Experts &e, const bf16 *x) {
    const Gemm g = {.c = e.h, .a = x, .b = e.up, .m = (int)e.rows.count, .n = 2 * e.H, .k = e.C};
    grouped_gemm<A_BT, GATHER_A>(e, UP, g, SwigluForward{.a = e.a, .gates = e.rows.gate, .H = e.H, .scale = e.scale});
}

// y = a @ down.T
static void experts_down(bf16 *y, const Experts &e) {
    grouped_gemm<A_BT>(e, DOWN, {.c = y, .a = e.a, .b = e.down, .m = (int)e.rows.count, .n = e.C, .k = e.H});
}

// The experts' backward pass is four grouped GEMMs. out[n] is a plain sum, so each of its rows has dy = dout[n]. Then:
//   da = dout[n] @ down[e]                        GEMM 1, experts_down_backward
//   dgate = sum(da * silu(h1) * h3)               its epilogue; router_backward takes this on to the logits
//   dh1 = da * gate * h3 * silu'(h1)              its epilogue; silu' = sigmoid + silu * (1 - sigmoid)
//   dh3 = da * gate * silu(h1)                    its epilogue
//   dx[n] = the sum of dh @ up[e] over K rows     GEMM 2, experts_up_backward; the sum is left as a LazySum
//   ddown[e] += dout[token].T @ a                 GEMM 3, experts_down_weights
//   dup[e] += dh.T @ x[token]                     GEMM 4, experts_up_weights
// As in SonicMoE, the gate multiplies a and not y, so that dgate comes from da and y need not be kept.

// The epilogue of GEMM 1. It is given da, and writes dh and dgate. In place of da it stores a, for GEMM 3.
struct SwigluBackward {
    static constexpr bool PAIRED = false;
    static constexpr bool REPLACES = true;
    bf16 *a, *dh;
    float *dgate_parts;
    const bf16 *h;
    const float *gates;
    int H;
    float scale;
    struct Fetched {
        uint4 h1, h3;
        float gate;
    };
    __device__ Fetched fetch(size_t r, int j) const {
        return {.h1 = load_if(true, h + r * 2 * H + j),
                .h3 = load_if(true, h + r * 2 * H + H + j),
                .gate = gates ? gates[r] : 1};
    }
    __device__ void operator()(size_t r, int j, bool inside, Fetched kept, Vec8 da, Vec8) const {
        const Vec8 h1 = widen(kept.h1);
        const Vec8 h3 = widen(kept.h3);
        const Vec8 sigma = sigmoid(h1);
        const Vec8 silu = h1 * sigma;
        const float gate = kept.gate * scale;
        const float partial = quad_sum(inside ? dot(da, silu * h3) : 0);
        if (!inside) return;
        if (gates && j % 32 == 0) dgate_parts[r * ((H + 31) / 32) + j / 32] = partial;
        store(dh + r * 2 * H + j, da * gate * h3 * (sigma + silu * (1 - sigma)));
        store(dh + r * 2 * H + H + j, da * gate * silu);
        store(a + r * H + j, silu * h3 * gate);
    }
};

static void experts_down_backward(const bf16 *dout, const Experts &e) {
    const Gemm g = {.c = e.a, .a = dout, .b = e.down, .m = (int)e.rows.count, .n = e.H, .k = e.C};
    const SwigluBackward epilogue = {
        .a = e.a, .dh = e.dh, .dgate_parts = e.dgate_parts, .h = e.h, .gates = e.rows.gate, .H = e.H, .scale = e.scale};
    grouped_gemm<A_B, GATHER_A>(e, DOWN_BACKWARD, g, epilogue);
}

static void experts_up_backward(bf16 *dx, const Experts &e) {
    grouped_gemm<A_B>(e, UP_BACKWARD, {.c = dx, .a = e.dh, .b = e.up, .m = (int)e.rows.count, .n = e.C, .k = 2 * e.H});
}

static Gemm weight_gradient(Gradient dw, const bf16 *a, const bf16 *b, int m, int n, size_t rows) {
    return {.c = dw.at, .a = a, .b = b, .m = m, .n = n, .k = (int)rows, .add = dw.add, .squares = dw.squares};
}

static void experts_down_weights(Gradient ddown, const bf16 *dout, const Experts &e) {
    grouped_gemm<AT_B, GATHER_A>(e, DOWN_WEIGHTS, weight_gradient(ddown, dout, e.a, e.C, e.H, e.rows.count));
}

static void experts_up_weights(Gradient dup, const bf16 *x, const Experts &e) {
    grouped_gemm<AT_B, GATHER_B>(e, UP_WEIGHTS, weight_gradient(dup, e.dh, x, 2 * e.H, e.C, e.rows.count));
}

// GEMMs 1 and 2. dx (R, C) is each row's part of its token's gradient, which is still to be combined.
static void experts_backward_input(bf16 *dx, const bf16 *dout, const Experts &e) {
    experts_down_backward(dout, e);
    experts_up_backward(dx, e);
}

// GEMMs 3 and 4. They use the a and dh that experts_backward_input left.
static void experts_backward_weights(Gradient dup, Gradient ddown, const bf16 *dout, const bf16 *x, const Experts &e) {
    experts_down_weights(ddown, dout, e);
    experts_up_weights(dup, x, e);
}

static __global__ void backward_gates_kernel(float *dgates, const float *dgate_parts, const int *of_slot, size_t slots,
                                             size_t parts, float scale) {
    const size_t slot = grid_thread();
    if (slot >= slots) return;
    const int row = of_slot ? of_slot[slot] : (int)slot; // a shared MLP's rows are the tokens
    float sum = 0;
    for (size_t i = 0; row >= 0 && i < parts; i++) sum += dgate_parts[row * parts + i];
    dgates[slot] = sum * scale;
}

// Adds up the partial sums of dgate that experts_backward_input left, into dgates (N, K), which is in order of slots.
static void experts_backward_gates(float *dgates, const Experts &e, size_t slots) {
    launch(backward_gates_kernel, ceil_div(slots, BLOCK), BLOCK, dgates, e.dgate_parts, e.rows.of_slot, slots,
           ceil_div(e.H, 32), e.scale);
}

// ---------------------------------------------------------------------------------------------------------------------
// Head: the logits are z = x @ w.T, and a token's cross-entropy loss is logsumexp(z) - z[target]. It has `weight` in
// the objective, so dz = weight * (softmax(z) - one_hot(target)).
//   x (N, C)    w (V, C)    scratch: logits (head_rows, V rounded up to a multiple of 8), losses (N)
//
// The tokens go a chunk at a time. In training each chunk's backward pass follows at once, with dz written over z.

// One block takes each token. It finds the logsumexp by an online softmax, and then turns the logits into their
// gradient. Between those two passes, the first `kept` logits stay in shared memory. For most vocabularies that is all
// of them, so each is read from global memory once.
static __global__ __launch_bounds__(ROW_THREADS, 2) void cross_entropy_kernel(float *losses, bf16 *logits,
                                                                              const int *targets, float weight, int V,
                                                                              size_t pitch, int kept) {
    bf16 *z = logits + blockIdx.x * pitch;
    bf16 *copy = (bf16 *)shared_memory;
    // A thread reads only what it has copied itself, so the copy needs no barrier.
    const int first = 8 * threadIdx.x;
    const int step = 8 * blockDim.x;
    for (int v = first; v < kept; v += step) copy_async(shared_address(copy + v), z + v);
    commit_copies();
    const int target = targets[blockIdx.x];
    const float target_logit = __bfloat162float(z[target]);
    wait_for_own_copies<0>();
    auto in_base_2 = [&](int v) {
        const Vec8 x = widen(v < kept ? *(const uint4 *)(copy + v) : load_if(true, z + v));
        return each([&](int i) { return v + i < V ? x.at[i] * LOG2_E : -INFINITY; });
    };
    float top = -INFINITY;
    float sum = 0;
    for (int v = first; v < V; v += step) {
        const Vec8 x = in_base_2(v);
        const float before = top;
        UNROLLED for (float logit : x.at) top = fmaxf(top, logit);
        sum *= fast_exp2(before - top);
        UNROLLED for (float logit : x.at) sum += fast_exp2(logit - top);
    }
    const float highest = block_max(top);
    const float lse = highest + log2f(block_sum(sum * fast_exp2(top - highest)));
    if (threadIdx.x == 0) losses[blockIdx.x] = lse / LOG2_E - target_logit;
    for (int v = first; weight && v < V; v += step) {
        const Vec8 x = in_base_2(v);
        store(z + v, each([&](int i) { return (fast_exp2(x.at[i] - lse) - (v + i == target)) * weight; }));
    }
}

static void cross_entropy(float *losses, bf16 *logits, const int *targets, float weight, size_t N, size_t V) {
    const size_t pitch = round_up(V, 8);
    const size_t for_sums = 512; // the bytes of shared memory that block_max and block_sum may take
    const size_t kept = min_size(pitch, (gpu.card.shared - for_sums) / sizeof(bf16));
    launch_with_shared(cross_entropy_kernel, N, min_size(round_up(pitch / 8, WARP), ROW_THREADS), kept * sizeof(bf16),
                       losses, logits, targets, weight, V, pitch, kept);
}

// Adds the sum of the tokens' losses to `total`.
static void head_loss(double *total, bf16 *dx, float *dw, bool add, bf16 *logits, float *losses, const bf16 *x,
                      const bf16 *w, const int *targets, float weight, bool train, size_t chunk, size_t N, size_t V,
                      size_t C) {
    const size_t pitch = round_up(V, 8);
    // cuBLAS is slow unless sizes are multiples of 8, so the last few entries of the vocabulary get their own products.
    const Slice vocab_parts[] = {{.first = 0, .count = V - V % 8}, {.first = V - V % 8, .count = V % 8}};
    for (size_t first = 0; first < N; first += chunk) {
        const size_t rows = min_size(chunk, N - first);
        const size_t at = first * C;
        for (auto [v, count] : vocab_parts)
            matmul<bf16>(A_BT, {logits + v, pitch}, false, {x + at, C}, {w + v * C, C}, rows, count, C);
        lap("head");
        cross_entropy(losses + first, logits, targets + first, weight, rows, V);
        lap("cross-entropy");
        if (!train) continue;
        for (auto [v, count] : vocab_parts) {
            matmul<bf16>(A_B, {dx + at, C}, v > 0, {logits + v, pitch}, {w + v * C, C}, rows, C, count);
            if (!dw) continue;
            matmul<float>(AT_B, {dw + v * C, C}, add || first > 0, {logits + v, pitch}, {x + at, C}, count, C, rows);
        }
        lap("head backward");
    }
    add_to_total(total, losses, N);
}

// ---------------------------------------------------------------------------------------------------------------------
// The model's memory

#define AS_BF16_FIELD(name, ...) bf16 *name;
#define AS_ADAPTER(name, ...) Adapter name;

// Pointers to the tensors of one layer, or to those outside the layers.
struct Parameters {
    struct {
        PARAMETERS(AS_BF16_FIELD)
    } w;          // the weights in bf16
    Weights fp32; // whole fp32 copies of the weights that kernels read in fp32: such as the norms' gains
    Weights dw;   // the gradients
    struct {
        PARAMETERS(AS_ADAPTER)
    } lora; // the adapters, which are all zeros without --lora
};

// A layer's weights, and what it keeps for its backward pass. Under --recompute (activation checkpointing), each layer
// has only x, routing and traffic to itself. All layers share the other activations, which backward fills again.
struct Layer : Parameters {
    bf16 *x, *attn_in;      // (N, C) the layer's input, and that normalised
    bf16 *qkv, *rotated;    // (N, W), (N, rotated_width) before and after QK-norm and RoPE
    bf16 *attended;         // (N, Q) attention's output
    float *lse;             // (B, heads, padded T) attention's logsumexp
    bf16 *middle, *mlp_in;  // (N, C) the residual stream after attention, and that normalised
    bf16 *mlp_h, *expert_h; // h of the dense or shared MLP, and of the routed experts
    Routing routing;
    bf16 *router_parts; // the router's weights, split into three bf16 parts
    bool is_split;      // router_parts is up to date
    Rows rows;          // of this rank's own tokens and experts
    bf16 *kv_cache;     // (tokens, W - Q) in sampling, the rotated k and v of the tokens so far

    // These serve variants.
    float *shared_gates;         // (N)
    bf16 *q_latent, *q_normed;   // (N, q_rank) before and after its norm
    bf16 *kv_latent, *kv_normed; // (N, kv_rank)

    // These serve expert parallelism.
    Rows by_rank;     // this rank's tokens, sorted by their destinations as if those were experts
    Traffic *traffic; // (ep, chunks, ep) on the host: how many tokens go from each rank to each
    bf16 *received_x; // (received tokens, C)
    int *received_offsets, *received_of_slot; // as in Rows, for each pass
};

// Tokens with their routing, which is all that the experts need. As dispatch buffers, they are reused by the combine
// step: x for the experts' outputs or for dx, and gates for dgates. `sent` and `received` are named for the dispatch,
// so the combine reads `received` and writes `sent`.
struct TokenBuffers {
    bf16 *x;      // (tokens, C)
    float *gates; // (tokens, K)
    int *ids;     // (tokens, K) numbered among the experts of the receiving rank, or -1 for those of another
};

// Buffers that all layers share. Nothing in them outlives the norm that follows the half of a layer that writes it.
struct ModelScratch {
    bf16 *branch;           // (N, C) the output of attention, or of a dense or shared MLP
    bf16 *a, *dh, *copies;  // see Experts
    float *dgate_parts;     // see Experts
    bf16 *y;                // (R, C) each row's output, or in backward its dx
    float *partial_logits;  // for router_forward
    float *dgates;          // (N, K)
    bf16 *dlogits;          // for router_backward
    float *partial_dw;      // for router_backward
    bf16 *dattended, *dqkv; // (N, Q), (N, W) the gradients of attention's output and input
    float *delta;           // for attention_backward
    bf16 *logits;           // (head_chunk, padded V)
    float *losses;          // (N)
    float *chunk_dw;        // each chunk's part of the gradient of a norm's gains, or of the embedding
    RowTerms *whole_terms;  // (N, 2) for QK-norm over the whole of q and k
    int *sort;              // for sort_rows and embedding_backward
    float *staging;         // values on their way from or to the host

    // These serve variants.
    MuonScratch muon;
    float *dshared_gates;                // (N)
    bf16 *latent_q, *expanded, *kr;      // (N, Q), (N, expanded_width), (N, rope_dim); or in backward, their gradients
    bf16 *latent;                        // (N, the larger rank) on its way to its norm; or in backward, its gradient
    bf16 *dlatent_normed;                // (N, the larger rank)
    int *counted, *place_in_counted;     // (N) the tokens that have a target, and each token's place among them or -1
    bf16 *counted_x, *counted_dx;        // (N, C) their rows of the head's input, and of its gradient
    bf16 *lora_t, *lora_u, *lora_down_u; // see Adapter; an MLP needs the u of both its matrices at once

    // These serve expert parallelism.
    int *destinations;               // (N, F) where each token is sent
    int *own_ids;                    // (N, K) numbered among this rank's experts, or -1 for those of another
    Traffic *traffic;                // (ep, chunks, ep) the card's copy of a layer's
    TokenBuffers sent, received;     // received.x has only results, since the inputs go to a layer's received_x
    bf16 *sent_dout, *received_dout; // (tokens, C)
};

// One bucket of tensors, in mixed precision and under ZeRO-1.
struct BucketBuffers {
    bf16 *weights;             // whole
    float *states[NUM_STATES]; // the gradients whole, and this rank's shard of the fp32 master weights and the moments
    std::vector<const Tensor *> tensors;
    float *squares;       // the partial sums of its gradient's squared norm
    bool squared_by_gemm; // the step's last GEMMs write those, so that squares_kernel need not
};

// A frozen tensor is in no bucket, and has neither a gradient nor moments.
struct FrozenBuffers {
    bf16 *weights; // all that this rank holds
    float *exact;  // what it owns of a matrix that came in fp32, for checkpoints and --export
};

// Its own Parameters are the tensors outside the layers.
struct Model : Parameters {
    const Plan *plan;
    const Config *c;
    Arena arena;
    std::vector<BucketBuffers> buckets;
    std::vector<FrozenBuffers> frozen; // [t->index] is that of tensor t
    std::vector<Layer> layers;
    Capacity capacity; // of the buffers of rows and of received tokens
    Peers peers;       // under --exchange copy
    AttentionPlan attention;
    size_t head_chunk; // the tokens that the head takes at a time

    bool training;     // a backward pass follows this forward pass
    bool sampling;     // this forward pass uses the KV cache
    bool accumulating; // an earlier micro-batch of this step has written the gradients
    bool reducing;     // this backward pass reduce-scatters each gradient as soon as it is ready
    bool stale;        // other ranks have updated weights that are still to be all-gathered

    float *rope_table;        // (T, D)
    int *inputs, *targets;    // (N)
    int *positions, *lengths; // (N), (B) under a plan that is masked
    Work work;                // how many tokens and targets this micro-batch has
    size_t tokens_so_far;     // in this step's micro-batches on this rank
    bf16 *x, *head_in;        // (N, C) the last layer's output, and that normalised
    bf16 *dstream;            // (N, C) the gradient of the residual stream, as far back as backward has come
    bf16 *dnormed;            // (N, C) the gradient of the output of the norm that backward comes to next
    float *router_terms;      // (3, N) each token's balancing loss, z-loss and entropy, summed over the layers so far
    float *squares;           // (square_count) the squares of all buckets, one after another
    size_t square_count;
    GpuTotals *totals;
    ModelScratch s;

    // The host's buffers are pinned, so that copies from and to them are asynchronous.
    struct {
        int *tokens;             // the batches that the card has yet to copy
        size_t staged, capacity; // how many of those there are, and how many fit
        float *biases;           // (layers, E) the selection biases
        GpuTotals *totals;       // a copy of the card's
        Totals *caller_totals;   // where collect_totals adds them
    } host;
};

// This allocates all of those buffers, by the tables of moe/model/gpu_buffers.h. It has model_create,
// model_allocate_cache, model_read, model_write and model_destroy; send_tokens, on_card and collect_totals; and
// `element`, bf16_copy and fp32_copy, which find a tensor's values.
#include "moe/cuda/buffers.inc"

// ---------------------------------------------------------------------------------------------------------------------
// Variant: multi-head latent attention. It replaces the linear layer that makes q, k and v, and nothing else. For a
// token's input x:
//   q = norm(x @ q_down.T) @ q_up.T          or x @ q_up.T, without --q-rank
//   latent, kr = x @ kv_down.T               of widths kv_rank and rope_dim
//   kp[h], v[h] = norm(latent) @ kv_up.T     for each head h, of widths head_dim and v_dim
//   k[h] = kp[h], kr

// out = norm(x @ down.T) @ up.T, or x @ up.T if the rank is 0.
struct LowRank {
    const bf16 *down, *up; // (rank, C), (O, rank)
    const float *gains;    // (rank)
    float *ddown, *dup, *dgains;
    Adapter down_lora, up_lora;
    bf16 *latent, *normed; // (N, rank)
    size_t rank, O;
};

static LowRank q_projection(const Layer *l, const Config *c) {
    return {.down = l->w.q_down,
            .up = l->w.q_up,
            .gains = l->fp32.q_down_norm,
            .ddown = l->dw.q_down,
            .dup = l->dw.q_up,
            .dgains = l->dw.q_down_norm,
            .down_lora = l->lora.q_down,
            .up_lora = l->lora.q_up,
            .latent = l->q_latent,
            .normed = l->q_normed,
            .rank = c->q_rank,
            .O = q_width(c)};
}

// The last rows of kv_down make kr, in a product of their own whose backward pass comes first.
static Slice kr_rows(const Config *c) { return {.first = c->kv_rank, .count = c->rope_dim}; }

static LowRank kv_projection(const Layer *l, const Config *c) {
    Adapter down_lora = adapter_of_rows(l->lora.kv_down, {.first = 0, .count = c->kv_rank});
    down_lora.adds_to_da = true;
    return {.down = l->w.kv_down,
            .up = l->w.kv_up,
            .gains = l->fp32.kv_down_norm,
            .ddown = l->dw.kv_down,
            .dup = l->dw.kv_up,
            .dgains = l->dw.kv_down_norm,
            .down_lora = down_lora,
            .up_lora = l->lora.kv_up,
            .latent = l->kv_latent,
            .normed = l->kv_normed,
            .rank = c->kv_rank,
            .O = expanded_width(c)};
}

static void low_rank_forward(Model *m, bf16 *out, const bf16 *x, LowRank p, size_t N) {
    const size_t C = m->c->dim;
    if (!p.rank) {
        linear_forward(out, x, p.up, p.up_lora, N, p.O, C);
        return;
    }
    linear_forward(m->s.latent, x, p.down, p.down_lora, N, p.rank, C);
    rmsnorm_forward(p.normed, p.latent, {.a = m->s.latent}, p.gains, N, p.rank, LATENT_EPS);
    linear_forward(out, p.normed, p.up, p.up_lora, N, p.O, p.rank);
}

// Adds to dx.
static void low_rank_backward(Model *m, bf16 *dx, const bf16 *dout, const bf16 *x, LowRank p, size_t N) {
    const size_t C = m->c->dim;
    const bool add = m->accumulating;
    if (!p.rank) {
        linear_backward(dx, true, p.dup, add, dout, x, p.up, p.up_lora, N, p.O, C);
        return;
    }
    bf16 *dlatent = m->s.latent;
    linear_backward(m->s.dlatent_normed, false, p.dup, add, dout, p.normed, p.up, p.up_lora, N, p.O, p.rank);
    zero(dlatent, N * p.rank);
    rmsnorm_backward(dlatent, p.dgains, add, m->s.chunk_dw, {.a = m->s.dlatent_normed}, p.latent, p.gains, N, p.rank,
                     LATENT_EPS);
    linear_backward(dx, true, p.ddown, add, dlatent, x, p.down, p.down_lora, N, p.rank, C);
}

// Eight channels of a projection's output. They are adjacent, or where RoPE's pairs are interleaved, every other one.
struct LatentSource {
    bf16 *at;
    bool every_other;

    __device__ Vec8 get() const {
        return every_other ? each([&](int i) { return __bfloat162float(at[2 * i]); }) : load(at);
    }
    __device__ void put(Vec8 x) const {
        if (every_other) {
            UNROLLED for (int i = 0; i < 8; i++) at[2 * i] = __float2bfloat16(x.at[i]);
        } else {
            store(at, x);
        }
    }
};

// The projections' outputs, from which qkv is put together. A head of q or k has P plain channels, and then R that RoPE
// turns. A head of v has Dv.
struct LatentParts {
    bf16 *q, *expanded, *kr;
    int Q, KV, kv_heads, P, R, Dv;
    bool interleaved;

    __device__ bool is_from_kr(int c) const { return c >= Q && c < Q + KV && c % (P + R) >= P; }

    // Both fields are named, since in a kernel nvcc 13.0 has left one that was omitted without a value.
    DEVICE LatentSource plain(bf16 *at) { return {.at = at, .every_other = false}; }
    __device__ LatentSource rotary(bf16 *first, int i) const {
        return {.at = first + rotary_source(i, R, interleaved), .every_other = interleaved};
    }

    // Returns where token n's eight channels of qkv from c on come from.
    __device__ LatentSource source(size_t n, int c) const {
        auto expanded_head = [&](int h) { return expanded + (n * kv_heads + h) * (P + Dv); };
        if (const int v = c - Q - KV; v >= 0) return plain(expanded_head(v / Dv) + P + v % Dv);
        const int d = c % (P + R); // the channel within its head
        if (is_from_kr(c)) return rotary(kr + n * R, d - P);
        if (c >= Q) return plain(expanded_head((c - Q) / (P + R)) + d);
        bf16 *head = q + n * Q + c - d;
        return d < P ? plain(head + d) : rotary(head + P, d - P);
    }
};

static LatentParts latent_parts(bf16 *q, bf16 *expanded, bf16 *kr, const Config *c) {
    return {.q = q,
            .expanded = expanded,
            .kr = kr,
            .Q = (int)q_width(c),
            .KV = (int)k_width(c),
            .kv_heads = (int)c->kv_heads,
            .P = (int)c->head_dim,
            .R = (int)c->rope_dim,
            .Dv = (int)c->v_dim,
            .interleaved = c->rope_interleaved};
}

// A block takes a token, and a thread eight channels of its qkv.
static __global__ __launch_bounds__(ROW_THREADS) void latent_forward_kernel(bf16 *qkv, LatentParts parts, RowGrid g) {
    const int c = g.channel();
    if (c < g.C) store(qkv + g.row() * g.C + c, parts.source(g.row(), c).get());
}

// Each copy is reversed. kr's gradient is the sum over the heads of k, which the threads of the first head add up.
static __global__ __launch_bounds__(ROW_THREADS) void latent_backward_kernel(LatentParts dparts, const bf16 *dqkv,
                                                                             RowGrid g) {
    const int c = g.channel();
    const int D = dparts.P + dparts.R;
    if (c >= g.C || (dparts.is_from_kr(c) && c >= dparts.Q + D)) return;
    const int copies = dparts.is_from_kr(c) ? dparts.kv_heads : 1;
    Vec8 sum = 0;
    for (int h = 0; h < copies; h++) sum += load(dqkv + g.row() * g.C + c + h * D);
    dparts.source(g.row(), c).put(sum);
}

// Writes l->qkv.
static void latent_forward(Model *m, Layer *l, size_t N) {
    const Config *c = m->c;
    const RowGrid g(qkv_width(c));
    low_rank_forward(m, m->s.latent_q, l->attn_in, q_projection(l, c), N);
    low_rank_forward(m, m->s.expanded, l->attn_in, kv_projection(l, c), N);
    linear_forward(m->s.kr, l->attn_in, l->w.kv_down + c->kv_rank * c->dim,
                   adapter_of_rows(l->lora.kv_down, kr_rows(c)), N, c->rope_dim, c->dim);
    const LatentParts parts = latent_parts(m->s.latent_q, m->s.expanded, m->s.kr, c);
    launch(latent_forward_kernel, g.blocks(N), g.threads, l->qkv, parts, g);
}

// Takes m->s.dqkv back to m->dnormed.
static void latent_backward(Model *m, Layer *l, size_t N) {
    const Config *c = m->c;
    const RowGrid g(qkv_width(c));
    const LatentParts dparts = latent_parts(m->s.latent_q, m->s.expanded, m->s.kr, c);
    launch(latent_backward_kernel, g.blocks(N), g.threads, dparts, m->s.dqkv, g);
    const size_t kr_start = c->kv_rank * c->dim;
    float *dw = l->dw.kv_down ? l->dw.kv_down + kr_start : nullptr;
    linear_backward(m->dnormed, false, dw, m->accumulating, m->s.kr, l->attn_in, l->w.kv_down + kr_start,
                    adapter_of_rows(l->lora.kv_down, kr_rows(c)), N, c->rope_dim, c->dim);
    low_rank_backward(m, m->dnormed, m->s.expanded, l->attn_in, kv_projection(l, c), N);
    low_rank_backward(m, m->dnormed, m->s.latent_q, l->attn_in, q_projection(l, c), N);
}

// ---------------------------------------------------------------------------------------------------------------------
// Variant: the MLP that every token goes through. It is a dense layer's MLP, or an MoE layer's shared experts side by
// side as one wide MLP. Qwen2 gives each token's row of its shared experts the gate sigmoid(x @ w.T).
//   gates (N)    x (N, C)    w (1, C)

// One warp takes each token.
static __global__ void shared_gate_forward_kernel(float *gates, const bf16 *x, const float *w, size_t N, size_t C) {
    const size_t n = grid_warp();
    if (n >= N) return;
    float logit = 0;
    for (size_t c = 8 * lane(); c < C; c += 8 * WARP) logit += dot(load(x + n * C + c), load(w + c));
    logit = lanes_sum(logit);
    if (lane() == 0) gates[n] = sigmoid(logit);
}

static void shared_gate_forward(float *gates, const bf16 *x, const float *w, size_t N, size_t C) {
    launch(shared_gate_forward_kernel, ceil_div(N, WARPS), BLOCK, gates, x, w, N, C);
}

// A block takes a chunk of tokens. With dlogit = dgate * gate * (1 - gate), dx += dlogit * w and dw += dlogit * x.
static __global__ __launch_bounds__(ROW_THREADS) void shared_gate_backward_kernel(bf16 *dx, float *chunk_dw,
                                                                                  const float *dgates,
                                                                                  const float *gates, const bf16 *x,
                                                                                  const float *w, size_t N, RowGrid g) {
    const size_t first = g.row() * CHUNK;
    const int c = g.channel();
    if (c >= g.C) return;
    const Vec8 weight = load(w + c);
    Vec8 dw = 0;
    for (size_t n = first; n < min(first + CHUNK, N); n++) {
        const float dlogit = dgates[n] * gates[n] * (1 - gates[n]);
        dw += load(x + n * g.C + c) * dlogit;
        store(dx + n * g.C + c, load(dx + n * g.C + c) + weight * dlogit);
    }
    store(chunk_dw + g.row() * g.C + c, dw);
}

// Adds to dx. Scratch: chunk_dw (N / CHUNK, C).
static void shared_gate_backward(bf16 *dx, float *dw, bool add, float *chunk_dw, const float *dgates,
                                 const float *gates, const bf16 *x, const float *w, size_t N, size_t C) {
    const RowGrid g(C);
    const size_t chunks = ceil_div(N, CHUNK);
    launch(shared_gate_backward_kernel, g.blocks(chunks), g.threads, dx, chunk_dw, dgates, gates, x, w, N, g);
    if (dw) sum_rows(dw, add, chunk_dw, chunks, C);
}

static Experts mlp_of(const Model *m, const Layer *l, size_t N) {
    Experts e = {.rows = {.count = N},
                 .up = l->w.mlp_up,
                 .down = l->w.mlp_down,
                 .C = (int)m->c->dim,
                 .H = (int)mlp_width(m->c, l - m->layers.data()),
                 .h = l->mlp_h,
                 .a = m->s.a,
                 .dh = m->s.dh,
                 .dgate_parts = m->s.dgate_parts};
    e.scale = (float)m->c->residual_scale;
    e.up_lora = l->lora.mlp_up;
    e.down_lora = l->lora.mlp_down;
    if (l->w.shared_gate) e.rows.gate = l->shared_gates;
    return e;
}

// Returns mlp(mlp_in), or null if the layer has no such MLP. In a recomputation, `output` is false.
static const bf16 *mlp_forward(Model *m, Layer *l, bool output, size_t N) {
    Experts mlp = mlp_of(m, l, N);
    if (!mlp.H) return nullptr;
    if (l->w.shared_gate) shared_gate_forward(l->shared_gates, l->mlp_in, l->fp32.shared_gate, N, mlp.C);
    experts_up(mlp, l->mlp_in);
    if (output) experts_down(m->s.branch, mlp);
    lap("mlp");
    return m->s.branch;
}

// Returns the MLP's gradient of mlp_in, or null if the layer has no such MLP.
static const bf16 *mlp_backward(Model *m, Layer *l, size_t N) {
    Experts mlp = mlp_of(m, l, N);
    if (!mlp.H) return nullptr;
    experts_backward_input(m->dnormed, m->dstream, mlp);
    const Gradient dup = {.at = l->dw.mlp_up, .add = m->accumulating};
    const Gradient ddown = {.at = l->dw.mlp_down, .add = m->accumulating};
    experts_backward_weights(dup, ddown, m->dstream, l->mlp_in, mlp);
    if (l->w.shared_gate) {
        experts_backward_gates(m->s.dshared_gates, mlp, N);
        shared_gate_backward(m->dnormed, l->dw.shared_gate, m->accumulating, m->s.chunk_dw, m->s.dshared_gates,
                             l->shared_gates, l->mlp_in, l->fp32.shared_gate, N, mlp.C);
    }
    lap("mlp backward");
    return m->dnormed;
}

// ---------------------------------------------------------------------------------------------------------------------
// A layer's routed experts take N tokens forward in two steps, and back in two, so that under --ep other work can go in
// between. A forward pass whose `output` is false is a recomputation, which stops when it has what backward needs.

static Experts experts_of(const Model *m, const Layer *l, const Rows &rows) {
    Experts e = {.rows = rows,
                 .up = l->w.expert_up,
                 .down = l->w.expert_down,
                 .C = (int)m->c->dim,
                 .H = (int)m->c->expert_dim,
                 .h = l->expert_h,
                 .a = m->s.a,
                 .dh = m->s.dh,
                 .dgate_parts = m->s.dgate_parts,
                 .copies = m->s.copies,
                 .kernels = m->plan->kernels};
    e.scale = (float)m->c->residual_scale;
    e.up_lora = l->lora.expert_up;
    e.down_lora = l->lora.expert_down;
    if (m->plan->kernels.exchange == EXCHANGE_NCCL) e.max_blocks = gpu.card.sms - gpu.comm_sms.tokens;
    if (m->plan->stands_for) e.max_blocks = 3; // so that a block has several tiles even in the small check at start
    return e;
}

// This stands in for train_moe.c's combine: token n's result is the sum of its K rows of y.
static LazySum sum_of_rows(const bf16 *y, const Rows &rows, size_t K) {
    return {.rows = y, .of_slot = rows.of_slot, .K = (int)K};
}

static void routed_up(Model *m, Layer *l, const Rows &rows, TokenBuffers in, size_t N) {
    sort_rows(rows, m->s.sort, in.ids, in.gates, N, m->c->top_k);
    lap("sort");
    experts_up(experts_of(m, l, rows), in.x);
    lap("experts");
}

// Returns the experts' outputs.
static LazySum routed_down(Model *m, Layer *l, const Rows &rows, bool output) {
    if (output) experts_down(m->s.y, experts_of(m, l, rows));
    lap("experts");
    return sum_of_rows(m->s.y, rows, m->c->top_k);
}

// Returns the experts' gradient of their input. It also writes dgates (N, K).
static LazySum routed_backward_input(Model *m, Layer *l, const Rows &rows, float *dgates, const bf16 *dout, size_t N) {
    experts_backward_input(m->s.y, dout, experts_of(m, l, rows));
    experts_backward_gates(dgates, experts_of(m, l, rows), N * m->c->top_k);
    lap("experts backward, input");
    return sum_of_rows(m->s.y, rows, m->c->top_k);
}

// The `last` GEMMs of a step have the finished gradient in their registers, so they also sum its squares for the norm,
// unless it has yet to be summed over replicas or the GEMM is cuBLAS's.
static void routed_backward_weights(Model *m, Layer *l, const Rows &rows, bool add, bool last, const bf16 *dout,
                                    const bf16 *x) {
    const BucketBuffers &bucket = m->buckets[expert_bucket(l - m->layers.data())];
    Gradient dup = {.at = l->dw.expert_up, .add = add};
    Gradient ddown = {.at = l->dw.expert_down, .add = add};
    if (last && bucket.squared_by_gemm) {
        dup.squares = bucket.squares;
        ddown.squares = bucket.squares + l->rows.experts * count_patches(2 * m->c->expert_dim, m->c->dim);
    }
    experts_backward_weights(dup, ddown, dout, x, experts_of(m, l, rows));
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
// To post a message is to queue it on the comm stream. The tokens travel in passes, and each has work beside it:
//   comm stream      dispatch 0        dispatch 1   combine 0   combine 1
//   compute stream   own tokens, up    pass 0       pass 1      own tokens, down
// comm_wait_for_compute and wait_for_comm each make one stream wait for the other.

// Fills in destinations (N, F) and own_ids (N, K), and adds to our row of the matrix of counts. A thread takes a token,
// and its block counts in shared memory first.
static __global__ void destinations_kernel(int *destinations, int *own_ids, Traffic *ours, const int *ids, Sender s) {
    __shared__ int tokens[EXCHANGE_CHUNKS * MAX_GPU_EP], rows[EXCHANGE_CHUNKS * MAX_GPU_EP];
    const int count = EXCHANGE_CHUNKS * s.ep;
    for (int i = threadIdx.x; i < count; i += BLOCK) tokens[i] = rows[i] = 0;
    __syncthreads();
    if (const size_t n = grid_thread(); n < s.N) {
        int *of_token = destinations + n * s.fan_out;
        token_destinations(of_token, ids + n * s.K, s, n);
        for (int i = 0; i < s.fan_out && of_token[i] >= 0; i++) atomicAdd(&tokens[of_token[i]], 1);
        for (size_t slot = n * s.K; slot < (n + 1) * s.K; slot++) {
            own_ids[slot] = id_on_rank(s, ids[slot], s.me);
            if (ids[slot] >= 0) atomicAdd(&rows[destination_of(s, n, ids[slot])], 1);
        }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += BLOCK) {
        atomicAdd(&ours[i].tokens, tokens[i]);
        atomicAdd(&ours[i].rows, rows[i]);
    }
}

// Fills in l->by_rank. After a new choice of experts, it also starts to all-gather the counts and copy them to
// l->traffic. A recomputation makes no new choice, so the host has those counts still.
static void plan_exchange(Model *m, Layer *l, Sender s, bool new_choice) {
    const Group group = expert_group(m->plan->layout);
    const size_t count = destination_count(group.size);
    Traffic *ours = m->s.traffic + group.me * count;
    zero(ours, count);
    launch(destinations_kernel, ceil_div(s.N, BLOCK), BLOCK, m->s.destinations, m->s.own_ids, ours, l->routing.ids, s);
    if (new_choice) {
        comm_wait_for_compute();
        all_gather(m->s.traffic, count * sizeof(Traffic), group);
        copy(l->traffic, m->s.traffic, group.size * count, gpu.comm);
    }
    sort_rows(l->by_rank, m->s.sort, m->s.destinations, nullptr, s.N, s.fan_out);
}

static Exchange exchange_of(const Model *m, const Layer *l) {
    return exchange_plan(expert_group(m->plan->layout), l->traffic, m->capacity);
}

// out[r] = x[token[r]]. Only the card knows how many tokens are sent, so the grid is sized for the most there can be.
static void gather_rows(Model *m, bf16 *out, const bf16 *x, const Rows &sent, size_t N) {
    combine(out, gathered(x, sent.token), N * m->capacity.fan_out, m->c->dim, sent.offsets + sent.experts);
}

// One thread takes each of a token's K choices for each of its destinations.
static __global__ void pack_choices_kernel(TokenBuffers out, const int *of_slot, const int *destinations,
                                           const int *ids, const float *gates, Sender s) {
    const size_t slot = grid_thread() / s.K;
    const size_t k = grid_thread() % s.K;
    const size_t choice = slot / s.fan_out * s.K + k;
    if (slot / s.fan_out >= s.N || of_slot[slot] < 0) return;
    const size_t at = (size_t)of_slot[slot] * s.K + k;
    out.ids[at] = id_on_rank(s, ids[choice], destinations[slot] % s.ep);
    out.gates[at] = gates[choice];
}

// Copies our tokens into the send buffers, in order of destination, with their ids renumbered for that rank. It uses
// the destinations that plan_exchange left.
static void pack_tokens(Model *m, const Layer *l, Sender s) {
    gather_rows(m, m->s.sent.x, l->mlp_in, l->by_rank, s.N);
    launch(pack_choices_kernel, ceil_div((size_t)s.N * s.fan_out * s.K, BLOCK), BLOCK, m->s.sent, l->by_rank.of_slot,
           m->s.destinations, l->routing.ids, l->routing.gates, s);
}

// These two start one pass of a dispatch, which wait_for_pass awaits.
static void post_tokens(Model *m, Layer *l, const Exchange &e, size_t pass) {
    const ModelScratch &s = m->s;
    const Payload x = payload(l->received_x, s.sent.x, m->c->dim);
    const Payload gates = payload(s.received.gates, s.sent.gates, m->c->top_k);
    const Payload ids = payload(s.received.ids, s.sent.ids, m->c->top_k);
    post_all_to_all(m->peers, DISPATCH, {x, gates, ids}, e, pass);
    CUDA(cudaEventRecord(gpu.arrived, gpu.comm));
}

// Each pass of a ring has overwritten the x and h of the one before, so then the tokens are dispatched again too.
static void post_dout(Model *m, Layer *l, const Exchange &e, size_t pass) {
    if (pass == 0 || e.ring) comm_wait_for_compute();
    if (e.ring) post_tokens(m, l, e, pass);
    post_all_to_all(m->peers, DISPATCH, {payload(m->s.received_dout, m->s.sent_dout, m->c->dim)}, e, pass);
    CUDA(cudaEventRecord(gpu.arrived, gpu.comm));
}

static void wait_for_pass() {
    start_waiting();
    CUDA(cudaStreamWaitEvent(gpu.compute, gpu.arrived));
    stop_waiting("all-to-all");
}

// A pass's rows share the buffers of the rank's own, and follow those and their padding.
static Rows received_rows(const Model *m, const Layer *l, Arrival arrival) {
    Rows rows = l->rows;
    rows.count = arrival.rows.count;
    rows.first = padded_rows(arrival.rows.first, arrival.runs_before * rows.experts, rows.alignment);
    rows.offsets = l->received_offsets + (arrival.runs_before - 1) * offsets_size(rows.experts);
    rows.of_slot = l->received_of_slot + arrival.tokens.first * m->c->top_k;
    if (rows.host_offsets) rows.host_offsets += arrival.runs_before * (rows.experts + 1);
    return rows;
}

// Runs this rank's experts on the tokens of one pass. If there is an `output`, it starts on its way home.
static void received_forward(Model *m, Layer *l, bool output, const Exchange &e, size_t pass) {
    const ModelScratch &s = m->s;
    const Arrival arrival = arrival_of(&e, pass);
    const Rows rows = received_rows(m, l, arrival);
    const auto [first, count] = arrival.tokens;
    const size_t C = m->c->dim, K = m->c->top_k;
    const TokenBuffers in = {
        .x = l->received_x + first * C, .gates = s.received.gates + first * K, .ids = s.received.ids + first * K};
    routed_up(m, l, rows, in, count);
    if (!output) return;
    combine(s.received.x + first * C, routed_down(m, l, rows, output), count, C);
    lap("packing");
    comm_wait_for_compute();
    post_all_to_all(m->peers, COMBINE, {payload(s.received.x, s.sent.x, C)}, e, pass);
}

// Takes the tokens of one pass backward. Their dx and dgates are on their way home during the weights' products.
static void received_backward(Model *m, Layer *l, const Exchange &e, size_t pass) {
    const ModelScratch &s = m->s;
    const Arrival arrival = arrival_of(&e, pass);
    const Rows rows = received_rows(m, l, arrival);
    const auto [first, count] = arrival.tokens;
    const size_t C = m->c->dim, K = m->c->top_k;
    const bf16 *dout = s.received_dout + first * C;
    if (e.ring) received_forward(m, l, false, e, pass);
    const LazySum dx = routed_backward_input(m, l, rows, s.received.gates + first * K, dout, count);
    combine(s.received.x + first * C, dx, count, C);
    lap("packing");
    comm_wait_for_compute();
    post_all_to_all(m->peers, COMBINE, {payload(s.received.x, s.sent.x, C), payload(s.received.gates, s.sent.gates, K)},
                    e, pass);
    routed_backward_weights(m, l, rows, m->accumulating || pass > 0, false, dout, l->received_x + first * C);
}

// Returns the shared experts + the routed experts of the whole group. The sizes of the messages come from the host, so
// the host waits here for the counts, once a layer, while the card packs the tokens and runs the shared experts.
static LazySum ep_forward(Model *m, Layer *l, size_t N, bool output) {
    const Sender s = sender_of(m->c, expert_group(m->plan->layout), N);
    plan_exchange(m, l, s, output);
    pack_tokens(m, l, s);
    lap("packing");
    CUDA(cudaEventRecord(gpu.packed, gpu.compute));
    const bf16 *shared = mlp_forward(m, l, output, N);
    if (output) {
        start_waiting();
        host_wait(gpu.comm);
        stop_waiting("all-to-all");
    }
    const Exchange e = exchange_of(m, l);
    const size_t passes = !output && e.ring ? 0 : e.passes; // ep_backward recomputes a ring's passes itself
    CUDA(cudaStreamWaitEvent(gpu.comm, gpu.packed));
    if (passes) post_tokens(m, l, e, 0);

    l->rows.count = own_row_count(&e);
    routed_up(m, l, l->rows, {.x = l->mlp_in, .gates = l->routing.gates, .ids = m->s.own_ids}, N);
    for (size_t pass = 0; pass < passes; pass++) {
        wait_for_pass();
        if (follows_arrival(&e, pass + 1)) post_tokens(m, l, e, pass + 1);
        received_forward(m, l, output, e, pass);
        if (follows_experts(&e, pass + 1)) post_tokens(m, l, e, pass + 1);
    }
    if (!output) return {};
    LazySum own = routed_down(m, l, l->rows, output);
    own.b = shared;
    combine(m->s.branch, own, N, m->c->dim);
    lap("packing");

    wait_for_comm("all-to-all");
    LazySum out = sum_of_rows(m->s.sent.x, l->by_rank, s.fan_out);
    out.b = m->s.branch;
    return out;
}

// Adds the dgates that came back from a token's F destinations.
static __global__ void combine_dgates_kernel(float *dgates, const float *results, const int *of_slot, size_t N, int K,
                                             int F) {
    const size_t n = grid_thread() / K;
    const size_t k = grid_thread() % K;
    if (n >= N) return;
    float sum = dgates[n * K + k];
    for (size_t slot = n * F; slot < (n + 1) * F; slot++)
        if (of_slot[slot] >= 0) sum += results[(size_t)of_slot[slot] * K + k];
    dgates[n * K + k] = sum;
}

// This mirrors ep_forward, and returns the gradient of mlp_in from the shared and the routed experts. dout is
// dispatched to where its token went, and dx and dgates are combined.
static LazySum ep_backward(Model *m, Layer *l, size_t N, bool last) {
    const Exchange e = exchange_of(m, l);
    const Sender s = sender_of(m->c, e.group, N);
    gather_rows(m, m->s.sent_dout, m->dstream, l->by_rank, N);
    if (e.ring) {
        plan_exchange(m, l, s, false);
        pack_tokens(m, l, s);
    }
    lap("packing");
    post_dout(m, l, e, 0);

    const bf16 *shared = mlp_backward(m, l, N);
    LazySum own = routed_backward_input(m, l, l->rows, m->s.dgates, m->dstream, N);
    own.a = shared;
    combine(m->dnormed, own, N, m->c->dim);
    lap("packing");
    for (size_t pass = 0; pass < e.passes; pass++) {
        wait_for_pass();
        if (follows_arrival(&e, pass + 1)) post_dout(m, l, e, pass + 1);
        received_backward(m, l, e, pass);
        if (follows_experts(&e, pass + 1)) post_dout(m, l, e, pass + 1);
    }
    routed_backward_weights(m, l, l->rows, true, last, m->dstream, l->mlp_in);

    wait_for_comm("all-to-all");
    launch(combine_dgates_kernel, ceil_div(N * s.K, BLOCK), BLOCK, m->s.dgates, m->s.sent.gates, l->by_rank.of_slot, N,
           s.K, s.fan_out);
    LazySum gradient = sum_of_rows(m->s.sent.x, l->by_rank, s.fan_out);
    gradient.a = m->dnormed;
    return gradient;
}

// ---------------------------------------------------------------------------------------------------------------------
// A layer, in two halves, each of which takes its input and returns its output as a LazySum:
//   middle = x + attention(norm(x))
//   out = middle + mlp(norm(middle)) + experts(norm(middle))
//
// In backward, each half starts with the gradient of its output in m->dstream, and takes that back to the output of its
// norm. Then norm_backward adds to m->dstream, which by the residual connection makes it the gradient of the input.

static void norm_forward(const Model *m, bf16 *out, bf16 *x, LazySum in, const float *w, size_t N) {
    rmsnorm_forward(out, x, in, w, N, m->c->dim, (float)m->c->norm_eps);
    lap("rmsnorm, combine");
}

static void norm_backward(Model *m, float *dw, LazySum dout, const bf16 *x, const float *w, size_t N) {
    rmsnorm_backward(m->dstream, dw, m->accumulating, m->s.chunk_dw, dout, x, w, N, m->c->dim, (float)m->c->norm_eps);
    lap("rmsnorm backward");
}

static LazySum attention_half_forward(Model *m, Layer *l, LazySum in, Batch batch) {
    const Config *c = m->c;
    size_t B = batch.B, T = batch.T, N = B * T, C = c->dim, W = qkv_width(c);
    norm_forward(m, l->attn_in, l->x, in, l->fp32.attn_norm, N);
    if (c->kv_rank) latent_forward(m, l, N);
    else linear_forward(l->qkv, l->attn_in, l->w.qkv, l->lora.qkv, N, W, C);
    if (c->qkv_bias) bias_forward(l->qkv, l->fp32.qkv_bias, N, W);
    lap("projections");
    const float *rope_table = m->rope_table + batch.past * rotary_width(c);
    rope_forward(l->rotated, m->s.whole_terms, l->qkv, l->fp32.qk_norm, rope_table, batch.positions, N, T, c);
    lap("qk-norm, rope");
    const Attention a = attention_of(l->attended, l->lse, l->rotated, l->qkv, T, c, batch.positions);
    if (m->sampling && N) attention_with_cache(a, l->kv_cache, batch.past);
    else attention_forward(m->attention, a, B, m->training);
    lap("attention", attention_forward_flops(c, attention_lengths(m->work)));
    linear_forward(m->s.branch, l->attended, l->w.attn_out, l->lora.attn_out, N, C, attended_width(c),
                   (float)c->residual_scale);
    lap("projections");
    return {.a = l->x, .b = m->s.branch};
}

static void attention_half_backward(Model *m, Layer *l, Batch batch) {
    const Config *c = m->c;
    size_t B = batch.B, T = batch.T, N = B * T, C = c->dim, W = qkv_width(c);
    linear_backward(m->s.dattended, false, l->dw.attn_out, m->accumulating, m->dstream, l->attended, l->w.attn_out,
                    l->lora.attn_out, N, C, attended_width(c), (float)c->residual_scale);
    lap("projections backward");
    const Attention a = attention_of(l->attended, l->lse, l->rotated, l->qkv, T, c, batch.positions);
    attention_backward(m->attention, with_gradients(a, m->s.dqkv, m->s.delta, m->s.dattended, c), B);
    lap("attention backward", 2 * attention_forward_flops(c, attention_lengths(m->work)));
    rope_backward(m->s.dqkv, l->dw.qk_norm, m->accumulating, m->s.chunk_dw, m->s.whole_terms, l->qkv, l->fp32.qk_norm,
                  m->rope_table, batch.positions, N, T, c);
    lap("qk-norm, rope backward");
    if (c->qkv_bias) bias_backward(l->dw.qkv_bias, m->accumulating, m->s.chunk_dw, m->s.dqkv, N, W);
    if (c->kv_rank) latent_backward(m, l, N);
    else
        linear_backward(m->dnormed, false, l->dw.qkv, m->accumulating, m->s.dqkv, l->attn_in, l->w.qkv, l->lora.qkv, N,
                        W, C);
    lap("projections backward");
    norm_backward(m, l->dw.attn_norm, {.a = m->dnormed}, l->x, l->fp32.attn_norm, N);
}

// A recomputation does not run the router: the tokens go to the experts that they went to the first time.
static LazySum mlp_half_forward(Model *m, Layer *l, LazySum in, Batch batch, bool output) {
    const Config *c = m->c;
    size_t N = batch.B * batch.T, C = c->dim;
    norm_forward(m, l->mlp_in, l->middle, in, l->fp32.mlp_norm, N);
    if (!l->w.router) return {.a = l->middle, .b = mlp_forward(m, l, output, N)};

    l->routing.lengths = batch.lengths;
    const Router r = router_of(l->routing, batch.B, batch.T, c);
    if (!l->is_split) split_router(l->router_parts, l->fp32.router, r, C);
    l->is_split = true;
    if (output) router_forward(r, m->s.partial_logits, l->mlp_in, l->router_parts, l->fp32.router_bias, C);
    lap("router");
    LazySum out;
    if (m->plan->layout.ep > 1) {
        out = ep_forward(m, l, N, output);
    } else {
        l->rows.count = m->work.tokens * c->top_k;
        routed_up(m, l, l->rows, {.x = l->mlp_in, .gates = r.gates, .ids = r.ids}, N);
        out = routed_down(m, l, l->rows, output);
        out.b = mlp_forward(m, l, output, N);
    }
    out.a = l->middle;
    return out;
}

// The MLP, the routed experts and the router all read mlp_in, so its gradient is the sum of three. Those of the MLP and
// the router add up in m->dnormed, and norm_backward adds the routed experts' rows as it reads.
static void mlp_half_backward(Model *m, Layer *l, Batch batch) {
    const Config *c = m->c;
    size_t N = batch.B * batch.T;
    LazySum gradient = {};
    if (!l->w.router) {
        mlp_backward(m, l, N);
    } else {
        const Router r = router_of(l->routing, batch.B, batch.T, c);
        if (m->plan->layout.ep > 1) {
            gradient = ep_backward(m, l, N, batch.last);
        } else {
            gradient = routed_backward_input(m, l, l->rows, m->s.dgates, m->dstream, N);
            routed_backward_weights(m, l, l->rows, m->accumulating, batch.last, m->dstream, l->mlp_in);
            gradient.a = mlp_backward(m, l, N);
        }
        double weight = batch.router_weight / (double)moe_layers(c); // the router's losses are means over layers
        const bool has_mlp = gradient.a != nullptr;
        router_backward(m->dnormed, has_mlp, l->dw.router, m->accumulating, m->s.dlogits, m->s.partial_dw, m->s.dgates,
                        r, (float)(m->plan->aux_loss * weight), (float)(m->plan->z_loss * weight), l->mlp_in,
                        l->w.router, c->dim);
        lap("router backward");
    }
    gradient.a = m->dnormed;
    norm_backward(m, l->dw.mlp_norm, gradient, l->middle, l->fp32.mlp_norm, N);
}

// ---------------------------------------------------------------------------------------------------------------------
// Variant: ZeRO-1's communication between ranks. train_moe.c does it all after the backward pass, but here it
// overlaps with the layers, a bucket at a time. A step's last backward pass reduce-scatters the gradients as they
// become ready, and the next forward pass all-gathers the new weights one layer ahead of their use.

// All-gathers a bucket's bf16 weights. Of a tensor that kernels read in fp32, each owner also broadcasts its part.
static void gather_weights(Model *m, size_t bucket) {
    const Bucket &b = m->plan->sharding.buckets[bucket];
    comm_wait_for_compute();
    nccl_group([&] {
        all_gather(m->buckets[bucket].weights, b.shard * sizeof(bf16), b.group);
        for (const Tensor *t : m->buckets[bucket].tensors) {
            if (t->precision != IN_FP32 || t->updater != ADAMW) continue;
            const Slice tensor = {.first = m->plan->sharding.of[t->index].offset, .count = t->size};
            for (size_t owner = 0; owner < b.group.size; owner++) {
                const Slice part = intersect(tensor, {.first = owner * b.shard, .count = b.shard});
                if (part.count) broadcast(fp32_copy(m, t, part.first - tensor.first), part.count, owner, b.group);
            }
        }
    });
}

// A step's first forward pass leaves SMs to the all-gather of new weights. It does so even if none is pending, as after
// an evaluation, so that the bits depend only on the place in the step.
static bool is_first_forward(const Model *m) { return m->training && !m->accumulating; }

// Makes the compute stream wait for a layer's weights, and starts to gather those of the next layer, or of the head.
static void await_weights(Model *m, size_t layer) {
    if (!m->stale) return;
    wait_for_comm("all-gather");
    if (layer + 1 < m->c->layers) {
        gather_weights(m, dense_bucket(layer + 1));
        gather_weights(m, expert_bucket(layer + 1));
    } else if (layer < m->c->layers) {
        gather_weights(m, head_bucket(m->c->layers));
    } else {
        m->stale = false;
    }
}

// Starts a bucket's reduce-scatter, if this is the step's last micro-batch and there are several ranks.
static void post_reduce_scatter(Model *m, size_t bucket) {
    const Bucket &b = m->plan->sharding.buckets[bucket];
    if (!m->reducing) return;
    comm_wait_for_compute();
    reduce_scatter(m->buckets[bucket].states[GRADIENTS], b.shard, b.group);
}

// ---------------------------------------------------------------------------------------------------------------------
// Variant: the head on examples, which is needed only where there is a target. send_tokens has listed those tokens, and
// has left only their targets in m->targets.

static void counted_head_loss(Model *m, Batch batch) {
    const ModelScratch &s = m->s;
    const size_t count = m->work.targets, V = m->c->vocab, C = m->c->dim;
    combine(s.counted_x, gathered(m->head_in, s.counted), count, C);
    head_loss(&m->totals->loss, s.counted_dx, m->dw.head, m->accumulating, s.logits, s.losses, s.counted_x, m->w.head,
              m->targets, batch.token_weight, batch.train, m->head_chunk, count, V, C);
    if (!batch.train) return;
    if (!count && m->dw.head && !m->accumulating) zero(m->dw.head, V * C); // no product has overwritten the last step's
    combine(m->dnormed, gathered(s.counted_dx, s.place_in_counted), batch.B * batch.T, C);
}

// ---------------------------------------------------------------------------------------------------------------------
// Variant: an evaluation may ask for each token's experts and loss. Every layer still has its routing.

static void copy_findings(Model *m, Batch batch) {
    const Findings to = batch.findings;
    const size_t slots = batch.B * batch.T * m->c->top_k;
    for (size_t i = 0; to.ids && i < moe_layers(m->c); i++) {
        const Routing &r = m->layers[m->c->dense_layers + i].routing;
        copy(to.ids + i * slots, r.ids, slots);
        copy(to.gates + i * slots, r.gates, slots);
    }
    if (to.losses) copy(to.losses, m->s.losses, m->work.targets);
    wait_for_card(m);
}

// ---------------------------------------------------------------------------------------------------------------------
// The model: embedding, layers, norm, head. `multiply` and `multiplied` do nothing, except in Granite.
//
// Each of the Backend's phases has a Watchdog, so that a run of several ranks ends with an error if one of them hangs.

// In sampling `totals` is null. It then computes no losses, and stops before the head.
static void decoder_forward(Model *m, Batch batch, Totals *totals) {
    const Config *c = m->c;
    size_t N = batch.B * batch.T, C = c->dim;
    send_tokens(m, batch);
    batch = on_card(m, batch);
    m->sampling = !totals;
    m->training = batch.train;
    m->tokens_so_far = (batch.train && m->accumulating ? m->tokens_so_far : 0) + m->work.tokens;
    timing.training = batch.train;
    timing.profile = m->plan->profile;
    lap(nullptr);
    LazySum stream = embedding_forward(m->w.embedding, m->inputs);
    for (size_t i = 0; i < c->layers; i++) {
        Layer *l = &m->layers[i];
        LeaveSmsToNccl leave(is_first_forward(m));
        await_weights(m, i);
        if (i == 0) stream = multiplied(m->s.branch, stream, c->embedding_scale, N, C); // its weights are here now
        stream = attention_half_forward(m, l, stream, batch);
        stream = mlp_half_forward(m, l, stream, batch, true);
        if (!totals || !l->w.router) continue;
        const Router r = router_of(l->routing, batch.B, batch.T, c);
        const size_t moe_layer = i - c->dense_layers;
        if (r.batch_counts)
            count_over_batch(r, loads(m->totals) + moe_layer * c->experts, m->tokens_so_far, m->plan->layout.ranks);
        router_losses(m->totals, loads(m->totals), m->router_terms, r, moe_layer, moe_layers(c));
        lap("router");
    }
    await_weights(m, c->layers);
    norm_forward(m, m->head_in, m->x, stream, m->fp32.final_norm, N);
    multiply(m->head_in, 1 / c->logit_divisor, N, C);
    if (!totals) return;
    if (batch.lengths) counted_head_loss(m, batch);
    else
        head_loss(&m->totals->loss, m->dnormed, m->dw.head, m->accumulating, m->s.logits, m->s.losses, m->head_in,
                  m->w.head, m->targets, batch.token_weight, batch.train, m->head_chunk, N, c->vocab, C);
}

static void model_forward_and_loss(void *model, Batch batch, Totals *totals) {
    Model *m = (Model *)model;
    Watchdog watchdog("a forward pass");
    m->host.caller_totals = totals;
    decoder_forward(m, batch, totals);
    if (batch.train) return;
    collect_totals(m);
    if (batch.findings.ids || batch.findings.losses) copy_findings(m, batch);
}

// The head's backward pass ran with the forward pass, and left its gradient in m->dnormed. All NCCL calls queue on one
// stream. So reduce-scatters are posted just before attention's backward pass, which they can overlap with, and where
// they hold up no all-to-all. By then this layer's experts are finished, and the dense bucket of the layer above, but
// not its own. That leaves the first layer's and the embedding's for the end.
static void model_backward(void *model, Batch batch) {
    Model *m = (Model *)model;
    Watchdog watchdog("a backward pass");
    const Config *c = m->c;
    size_t N = batch.B * batch.T, C = c->dim;
    assert(N > 0); // or some gradients would not be written
    batch = on_card(m, batch);
    m->reducing = batch.last && m->plan->layout.ranks > 1;
    LeaveSmsToNccl leave(m->reducing);
    zero(m->dstream, N * C);
    multiply(m->dnormed, 1 / c->logit_divisor, N, C);
    norm_backward(m, m->dw.final_norm, {.a = m->dnormed}, m->x, m->fp32.final_norm, N);
    for (size_t i = c->layers; i-- > 0;) {
        Layer *l = &m->layers[i];
        if (m->plan->recompute && i + 1 < c->layers) {     // the last layer's activations are still there
            LeaveSmsToNccl as_before(is_first_forward(m)); // as in the forward pass, so as to get the same bits
            LazySum middle = attention_half_forward(m, l, {.a = l->x}, batch);
            mlp_half_forward(m, l, middle, batch, false);
        }
        mlp_half_backward(m, l, batch);
        post_reduce_scatter(m, i + 1 < c->layers ? dense_bucket(i + 1) : head_bucket(c->layers));
        post_reduce_scatter(m, expert_bucket(i));
        attention_half_backward(m, l, batch);
    }
    post_reduce_scatter(m, dense_bucket(0));
    multiply(m->dstream, c->embedding_scale, N, C);
    const bool add = m->accumulating || c->tie_embeddings; // if they are tied, the head has written this gradient
    embedding_backward(m->dw.embedding, add, m->s.chunk_dw, m->s.sort, m->dstream, m->inputs, N, c->vocab, C);
    lap("embedding backward");
    post_reduce_scatter(m, embedding_bucket(c->layers));
    m->accumulating = true;
}

static void model_next_token_logits(void *model, Batch batch, float *logits) {
    Model *m = (Model *)model;
    Watchdog watchdog("sampling");
    size_t V = m->c->vocab, C = m->c->dim;
    decoder_forward(m, batch, nullptr);
    if (batch.B) matmul(A_BT, m->s.staging, false, m->head_in + (batch.B * batch.T - 1) * C, m->w.head, 1, V, C);
    read_floats(m, logits, m->s.staging, batch.B ? V : 0);
}

// ---------------------------------------------------------------------------------------------------------------------
// Variant: Muon. It takes AdamW's place in step 3 of the next section, for the matrices of attention and the MLPs.

// Muon's step starts with all its moments and its exchange, so that the ranks wait for each other only once.
static void begin_muon(Model *m, Update update) {
    FOR_TENSORS(t, m->plan->tensors) {
        const auto [first, count] = owned_slice(m->plan, t);
        if (t->updater == MUON && count)
            muon_momentum(element(m, GRADIENTS, t, first), element(m, ADAM_M, t, first), count, update);
    }
    if (m->plan->layout.ranks == 1) return;
    comm_wait_for_compute();
    FOR_TENSORS(t, m->plan->tensors) {
        if (t->updater != MUON) continue;
        float *held = element(m, GRADIENTS, t, local_slice(m->plan, GRADIENTS, t).first);
        nccl_group([&] { post_cut_matrices(held, t, m->plan); });
    }
    wait_for_comm("muon's exchange");
}

static void muon(Model *m, const Tensor *t, Update update) {
    FOR_STACKS(s, t, owned_slice(m->plan, t)) {
        const Slice ours = intersect(s.slice, owned_slice(m->plan, t));
        muon_update(element(m, WEIGHTS, t, ours.first), bf16_copy(m, t, ours.first),
                    element(m, GRADIENTS, t, s.slice.first), s, ours, t->decay, update, m->s.muon);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// AdamW under ZeRO-1 (Rajbhandari et al. 2020), in mixed precision. Each rank has the fp32 master weights and the
// moments of its own shards alone. The four steps are those of train_moe.c:
//   1. Reduce-scatter the gradients, which model_backward has started.
//   2. Sum the squares of this rank's shards, to clip by the global norm.
//   3. Run AdamW on those shards, and round the new master weights to bf16.
//   4. All-gather the bf16 weights, which the next forward pass finishes.

static __global__ void squares_kernel(float *squares, const float *g, size_t n) {
    const size_t first = (size_t)blockIdx.x * GPU_NORM_CHUNK;
    const size_t end = min(first + GPU_NORM_CHUNK, n);
    float sum = 0;
    for (size_t i = first + 8 * threadIdx.x; i < end; i += 8 * BLOCK) sum += dot(load(g + i), load(g + i));
    squares[blockIdx.x] = block_sum(sum);
}

// Steps 1 and 2. This is where a step waits for the card.
static double model_reduce_gradients(void *model) {
    Model *m = (Model *)model;
    Watchdog watchdog("summing the gradients");
    assert(m->reducing || m->plan->layout.ranks == 1);
    if (m->reducing) wait_for_comm("reduce-scatter");
    for (size_t i = 0; i < m->buckets.size(); i++) {
        const BucketBuffers &bucket = m->buckets[i];
        const Slice own = own_shard(&m->plan->sharding.buckets[i]);
        if (bucket.squared_by_gemm) continue;
        launch(squares_kernel, ceil_div(own.count, GPU_NORM_CHUNK), BLOCK, bucket.squares,
               bucket.states[GRADIENTS] + own.first, own.count);
    }
    add_to_total(&m->totals->squares, m->squares, m->square_count);
    lap("gradient norm");
    return collect_totals(m).squares;
}

// moe/model/optimizer.h has the equations. One pass clips the gradient, updates the master weights w, and writes the
// copies that kernels read: `rounded` in bf16, and for some tensors `fp32`.
static __global__ void adamw_kernel(float *w, bf16 *rounded, float *fp32, const float *gradient, float *m, float *v,
                                    size_t n, AdamRates a) {
    const size_t i = 8 * grid_thread();
    if (i >= n) return;
    const Vec8 g = load(gradient + i) * a.clip_scale;
    const Vec8 new_m = a.beta1 * load(m + i) + a.one_minus_beta1 * g;
    const Vec8 new_v = a.beta2 * load(v + i) + a.one_minus_beta2 * g * g;
    auto step = [&](int j) { return a.step_size * new_m.at[j] / (sqrtf(new_v.at[j]) * a.v_correction + a.eps); };
    const Vec8 weight = a.decay_factor * load(w + i) - each(step);
    store(m + i, new_m);
    store(v + i, new_v);
    store(w + i, weight);
    store(rounded + i, weight);
    if (fp32) store(fp32 + i, weight);
}

static void update_bucket(Model *m, size_t bucket, Update update) {
    for (const Tensor *t : m->buckets[bucket].tensors) {
        const auto [first, count] = owned_slice(m->plan, t);
        if (t->updater == MUON) muon(m, t, update);
        if (t->updater != ADAMW || !count) continue;
        launch(adamw_kernel, ceil_div(count, 8 * BLOCK), BLOCK, element(m, WEIGHTS, t, first), bf16_copy(m, t, first),
               t->precision == IN_FP32 ? fp32_copy(m, t, first) : nullptr, element(m, GRADIENTS, t, first),
               element(m, ADAM_M, t, first), element(m, ADAM_V, t, first), count, adam_rates(update, t->decay));
    }
}

// Steps 3 and 4. The embedding and the first layer are updated first, and their all-gather starts at once. The next
// forward pass gathers the rest itself.
static void model_optimizer_step(void *model, Update update) {
    Model *m = (Model *)model;
    Watchdog watchdog("an update");
    m->stale = m->plan->layout.ranks > 1;
    m->reducing = false;
    m->accumulating = false;
    for (Layer &l : m->layers) l.is_split = false;
    lap(nullptr);
    if (m->c->tuning.muon) begin_muon(m, update);
    for (size_t bucket : {embedding_bucket(m->c->layers), dense_bucket(0), expert_bucket(0)}) {
        update_bucket(m, bucket, update);
        if (m->stale) gather_weights(m, bucket);
    }
    for (size_t bucket = dense_bucket(1); bucket < m->buckets.size(); bucket++)
        if (bucket != embedding_bucket(m->c->layers)) update_bucket(m, bucket, update);
    lap(m->c->tuning.muon ? "muon, adamw" : "adamw");
    if (m->plan->profile) wait_for_card(m); // otherwise the last step's laps would never be read
}

// ---------------------------------------------------------------------------------------------------------------------
// What this file exports. The training loop is train_moe.c's.

// This has time_experts and time_attention, by which a run chooses its kernels.
#include "moe/cuda/timing.inc"

static void close_all() {
    Watchdog watchdog("closing the GPU");
    disconnect_ranks();
    card_close();
}

extern "C" const Cuda *cuda_model(void) {
    static const Backend backend = {
        .measure = gpu_memory,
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
    static const Cuda cuda = {
        .find = card_find,
        .open = card_open,
        .connect = connect_ranks,
        .close = close_all,
        .time_experts = time_experts,
        .time_attention = time_attention,
        .try_exchange = try_exchange,
        .cudnn = HAS_CUDNN,
        .backend = backend,
    };
    return &cuda;
}
