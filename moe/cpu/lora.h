// Variant: LoRA (Hu et al. 2021, "Low-Rank Adaptation of Large Language Models"). A frozen matrix W (O, C) acts as
// W + scale * B @ A, where only A (rank, C) and B (O, rank) are trained. That sum is never formed:
//   forward     t = scale * x @ A.T        out = x @ W.T + t @ B.T
//   backward    u = scale * dout @ B       dx = dout @ W + u @ A        dA += u.T @ x        dB += dout.T @ t
// The products with t and u are thin, and the one for W's own gradient is left out, which saves a third of the work.
//
// Each function takes the Gemm of the frozen matrix, so the adapter's products gather and group their rows as that one
// does, and each expert has its own A and B. A tensor that stacks several matrices, as qkv does, has an adapter for
// each of these parts. Their As are stacked and share one product, and each part's B then takes its own columns of t.
#pragma once
#include "moe/cpu/gemm.h"
#include "moe/model/tensors.h"

typedef struct {
    const Tensor *of_b; // its parts have the rows of each B
    size_t rank, width; // t and u have `rank` columns for each part, and `width` in all
    float scale;
    const float *a, *b;
    float *da, *db;
    float *t, *u; // (rows, width)
} Adapter;

// Runs a product over the same groups as g, and in its precision.
static void gemm_like(const Gemm *g, Gemm product) {
    product.offsets = g->offsets;
    product.groups = g->groups;
    product.bf16 = g->bf16;
    gemm(product);
}

// Multiplies g's rows of t or u by the adapter's scale.
static void scale_rows(float *x, const Gemm *g, const Adapter *lora) {
    const size_t first = g->offsets ? (size_t)g->offsets[0] : 0;
    scale_row(x + first * lora->width, lora->scale, g->m * lora->width);
}

#define FOR_ADAPTED_PARTS(m, adapter) \
    FOR_MATRICES(m, (adapter)->of_b)  \
        if ((m).expert == 0)

// c = add + t @ B.T
static void adapter_forward(Gemm g, const Adapter *lora) {
    const size_t rank = lora->rank, width = lora->width;
    const Gemm to_t = {
        .form = A_BT, .c = lora->t, .a = g.a, .b = lora->a, .m = g.m, .n = width, .k = g.k, .a_rows = g.a_rows};
    gemm_like(&g, to_t);
    scale_rows(lora->t, &g, lora);
    if (!g.c) return;
    FOR_ADAPTED_PARTS(part, lora) {
        const size_t first = part.slice.first / rank; // of its channels among the outputs
        gemm_like(&g, (Gemm){.form = A_BT,
                             .c = g.c + first,
                             .a = lora->t + part.part * rank,
                             .b = lora->b + part.slice.first,
                             .m = g.m,
                             .n = part.rows,
                             .k = rank,
                             .add = g.add ? g.add + first : NULL,
                             .a_pitch = width,
                             .c_pitch = g.n});
    }
}

// c = add + u @ A
static void adapter_backward_input(Gemm g, const Adapter *lora) {
    const size_t rank = lora->rank, width = lora->width;
    FOR_ADAPTED_PARTS(part, lora)
        gemm_like(&g, (Gemm){.form = A_B,
                             .c = lora->u + part.part * rank,
                             .a = g.a + part.slice.first / rank,
                             .b = lora->b + part.slice.first,
                             .m = g.m,
                             .n = rank,
                             .k = part.rows,
                             .a_rows = g.a_rows,
                             .a_pitch = g.k,
                             .c_pitch = width});
    scale_rows(lora->u, &g, lora);
    const Gemm to_dx = {
        .form = A_B, .c = g.c, .a = lora->u, .b = lora->a, .m = g.m, .n = g.n, .k = width, .add = g.add};
    gemm_like(&g, to_dx);
}

// Here g's operand a is dout, and its b is x.
static void adapter_backward_weights(Gemm g, const Adapter *lora) {
    const size_t rank = lora->rank, width = lora->width;
    const Gemm to_da = {
        .form = AT_B, .c = lora->da, .a = lora->u, .b = g.b, .m = width, .n = g.n, .k = g.k, .b_rows = g.b_rows};
    gemm_like(&g, to_da);
    FOR_ADAPTED_PARTS(part, lora)
        gemm_like(&g, (Gemm){.form = AT_B,
                             .c = lora->db + part.slice.first,
                             .a = g.a + part.slice.first / rank,
                             .b = lora->t + part.part * rank,
                             .m = part.rows,
                             .n = rank,
                             .k = g.k,
                             .a_rows = g.a_rows,
                             .a_pitch = g.m,
                             .b_pitch = width});
}
