// Variant: Muon on a GPU. moe/model/muon.h has the equations. The moment and the weights are fp32, and the iteration
// is in bf16 with fp32 sums, as torch.optim.Muon's is. Each of its products is one batched call for a whole stack.
#pragma once
#include "moe/cuda/matmul.cuh"
#include "moe/cuda/nccl.cuh"
#include "moe/cuda/vectors.cuh"
#include "moe/model/muon.h"

struct MuonScratch {
    bf16 *x[2];     // the iteration goes back and forth between these
    bf16 *gram;     // S, and then a I + b S + c S @ S
    float *square;  // S @ S
    float *squares; // (matrices, MUON_NORM_PARTS) the partial sums of each squared norm
};

// Updates the moment m, and replaces the gradient with X.
static __global__ void muon_momentum_kernel(float *gradient, float *m, size_t n, float momentum, float rest,
                                            float clip_scale) {
    const size_t i = 8 * grid_thread();
    if (i >= n) return;
    const Vec8 g = load(gradient + i) * clip_scale;
    const Vec8 new_m = momentum * load(m + i) + rest * g;
    store(m + i, new_m);
    store(gradient + i, rest * g + momentum * new_m);
}

static void muon_momentum(float *gradient, float *m, size_t n, Update u) {
    launch(muon_momentum_kernel, ceil_div(n, 8 * BLOCK), BLOCK, gradient, m, n, (float)u.momentum,
           (float)(1 - u.momentum), (float)u.clip_scale);
}

// Starts to exchange the parts of each cut matrix. x is where this rank's part of the tensor begins. Each part goes to
// the whole group, since its owners alone have no communicator.
static void post_cut_matrices(float *x, const Tensor *t, const Plan *plan) {
    const Placement &p = plan->sharding.of[t->index];
    const Bucket &b = plan->sharding.buckets[p.bucket];
    for (size_t owner = 0; b.group.size > 1 && owner < b.group.size; owner++)
        FOR_MATRICES(m, t) {
            const Slice part = part_to_share(plan, t, m, owner);
            if (part.count) broadcast(x + (part.first - p.held.first), part.count, owner, b.group);
        }
}

// Each matrix of `size` elements has MUON_NORM_PARTS blocks, in this kernel and the next.
static __global__ void muon_squares_kernel(float *squares, const float *x, size_t size) {
    x += blockIdx.x / MUON_NORM_PARTS * size;
    float sum = 0;
    for (size_t i = blockIdx.x % MUON_NORM_PARTS * BLOCK + threadIdx.x; i < size; i += MUON_NORM_PARTS * BLOCK)
        sum += x[i] * x[i];
    squares[blockIdx.x] = block_sum(sum);
}

static __global__ void muon_normalize_kernel(bf16 *out, const float *x, const float *squares, size_t size) {
    static_assert(MUON_NORM_PARTS == WARP, "each lane reads one partial sum");
    const size_t matrix = blockIdx.x / MUON_NORM_PARTS;
    const float scale = 1 / fmaxf(sqrtf(lanes_sum(squares[matrix * MUON_NORM_PARTS + lane()])), MUON_LEAST_NORM);
    for (size_t i = blockIdx.x % MUON_NORM_PARTS * BLOCK + threadIdx.x; i < size; i += MUON_NORM_PARTS * BLOCK)
        out[matrix * size + i] = __float2bfloat16(x[matrix * size + i] * scale);
}

// Replaces each S (n, n) with a I + b S + c S @ S.
static __global__ void muon_polynomial_kernel(bf16 *gram, const float *square, size_t count, unsigned n) {
    const size_t i = grid_thread();
    if (i >= count) return;
    const float diagonal = i / n % n == i % n ? MUON_A : 0;
    gram[i] = __float2bfloat16(diagonal + MUON_B * __bfloat162float(gram[i]) + MUON_C * square[i]);
}

// out = (a I + b S + c S @ S) @ x, or for tall matrices x @ that.
static void newton_schulz_step(bf16 *out, const bf16 *x, Stack s, MuonScratch scratch) {
    const size_t n = gram_side(s);
    const bool tall = s.rows > s.cols;
    bf16 *S = scratch.gram;
    batched_matmul(tall ? AT_B : A_BT, S, x, x, s.count, n, n, max_size(s.rows, s.cols));
    batched_matmul(A_B, scratch.square, S, S, s.count, n, n, n);
    launch(muon_polynomial_kernel, ceil_div(s.count * n * n, BLOCK), BLOCK, S, scratch.square, s.count * n * n,
           (unsigned)n);
    batched_matmul(A_B, out, tall ? x : S, tall ? S : x, s.count, s.rows, s.cols, n);
}

static __global__ void muon_update_kernel(float *w, bf16 *rounded, const bf16 *x, size_t n, float decay_factor,
                                          float step_size) {
    const size_t i = grid_thread();
    if (i >= n) return;
    w[i] = decay_factor * w[i] - step_size * __bfloat162float(x[i]);
    rounded[i] = __float2bfloat16(w[i]);
}

// Orthogonalises the stack x, and updates its elements that are `ours`. The master weights w and their bf16 copy start
// at the first of those.
static void muon_update(float *w, bf16 *rounded, const float *x, Stack s, Slice ours, bool decay, Update u,
                        MuonScratch scratch) {
    const size_t blocks = s.count * MUON_NORM_PARTS;
    launch(muon_squares_kernel, blocks, BLOCK, scratch.squares, x, s.rows * s.cols);
    launch(muon_normalize_kernel, blocks, BLOCK, scratch.x[0], x, scratch.squares, s.rows * s.cols);
    for (size_t i = 0; i < MUON_ITERATIONS; i++)
        newton_schulz_step(scratch.x[(i + 1) % 2], scratch.x[i % 2], s, scratch);
    launch(muon_update_kernel, ceil_div(ours.count, BLOCK), BLOCK, w, rounded,
           scratch.x[MUON_ITERATIONS % 2] + (ours.first - s.slice.first), ours.count, adam_rates(u, decay).decay_factor,
           muon_step_size(s, u.lr));
}
