// Variant: Muon on a CPU. moe/model/muon.h has the equations. A stack of matrices is one grouped GEMM, in which each
// matrix is a group.
#pragma once
#include "moe/cpu/gemm.h"
#include "moe/cpu/tensor_collectives.h"
#include "moe/model/muon.h"

typedef struct {
    float *x;             // the iteration goes back and forth between this and the gradient's place
    float *gram, *square; // S, and S @ S
    int *offsets;         // (matrices + 1)
    bool bf16;            // the products are in bf16
} MuonScratch;

// Updates the moment m, and replaces the gradient with X.
static void muon_momentum(float *gradient, float *m, size_t n, Update u) {
    const float momentum = (float)u.momentum, rest = (float)(1 - u.momentum), clip_scale = (float)u.clip_scale;
#pragma omp parallel for simd
    for (size_t i = 0; i < n; i++) {
        float g = gradient[i] * clip_scale;
        m[i] = momentum * m[i] + rest * g;
        gradient[i] = rest * g + momentum * m[i];
    }
}

// Starts to exchange the parts of each cut matrix. x is where this rank's part of the tensor begins.
static void post_cut_matrices(float *x, const Tensor *t, const Plan *plan) {
    const Placement *p = &plan->sharding.of[t->index];
    const Group group = plan->sharding.buckets[p->bucket].group;
    FOR_MATRICES(m, t) {
        const Slice ours = part_to_share(plan, t, m, group.me);
        for (size_t peer = 0; ours.count && peer < group.size; peer++) {
            const Slice theirs = part_to_share(plan, t, m, peer);
            if (peer == group.me || !theirs.count) continue;
            post_receive(x + (theirs.first - p->held.first), theirs.count * sizeof *x, member(group, peer));
            post_send(x + (ours.first - p->held.first), ours.count * sizeof *x, member(group, peer));
        }
    }
}

// Runs a product for each matrix of a stack. Its sizes are those for one matrix.
static void batched_gemm(Gemm g, size_t count, MuonScratch scratch) {
    size_t *rows = g.form == AT_B ? &g.k : &g.m;
    for (size_t i = 0; i <= count; i++) scratch.offsets[i] = (int)(i * *rows);
    *rows *= count;
    g.offsets = scratch.offsets;
    g.bf16 = scratch.bf16;
    g.groups = count;
    gemm(g);
}

// out = (a I + b S + c S @ S) @ x, or for tall matrices x @ that.
static void newton_schulz_step(float *out, const float *x, Stack s, MuonScratch scratch) {
    const size_t n = gram_side(s);
    float *S = scratch.gram, *square = scratch.square;
    const bool tall = s.rows > s.cols;
    if (tall) {
#pragma omp parallel for
        for (size_t row = 0; row < s.count * n; row++) memset(S + row * n, 0, n * sizeof *S); // AT_B adds to it
    }
    batched_gemm((Gemm){.form = tall ? AT_B : A_BT, .c = S, .a = x, .b = x, .m = n, .n = n, .k = s.rows * s.cols / n},
                 s.count, scratch);
    batched_gemm((Gemm){.form = A_B, .c = square, .a = S, .b = S, .m = n, .n = n, .k = n}, s.count, scratch);
#pragma omp parallel for
    for (size_t row = 0; row < s.count * n; row++) {
        for (size_t i = row * n; i < (row + 1) * n; i++) S[i] = MUON_B * S[i] + MUON_C * square[i];
        S[row * n + row % n] += MUON_A;
    }
    batched_gemm((Gemm){.form = A_B, .c = out, .a = tall ? x : S, .b = tall ? S : x, .m = s.rows, .n = s.cols, .k = n},
                 s.count, scratch);
}

// Orthogonalises the stack x, and updates the elements of w that are `owned`. w and x start at the stack's start. As
// AdamW does, this leaves zeros in the gradient's place.
static void muon_update(float *w, float *x, Stack s, Slice owned, bool decay, Update u, MuonScratch scratch) {
    const size_t size = s.rows * s.cols;
#pragma omp parallel for
    for (size_t i = 0; i < s.count; i++) {
        float *matrix = x + i * size;
        scale_row(matrix, 1 / fmaxf(sqrtf(dot(matrix, matrix, size)), MUON_LEAST_NORM), size);
    }
    float *const buffers[] = {x, scratch.x};
    for (size_t i = 0; i < MUON_ITERATIONS; i++) newton_schulz_step(buffers[(i + 1) % 2], buffers[i % 2], s, scratch);

    const float *update = buffers[MUON_ITERATIONS % 2];
    const float decay_factor = adam_rates(u, decay).decay_factor, step_size = muon_step_size(s, u.lr);
    const Slice ours = intersect(s.slice, owned);
    const size_t first = ours.first - s.slice.first;
#pragma omp parallel for simd
    for (size_t i = first; i < first + ours.count; i++) w[i] = decay_factor * w[i] - step_size * update[i];
#pragma omp parallel for
    for (size_t row = 0; row < s.count * s.rows; row++) memset(x + row * s.cols, 0, s.cols * sizeof *x);
}
