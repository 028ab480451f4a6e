// Sends attention to the kernels that were chosen for it: ours, or cuDNN's.
//
// Two of the three routes need a workspace that grows as T^2, so they take a few sequences at a time.
#pragma once
#include "moe/base/base.h"
#include "moe/cuda/arena.cuh"
#include "moe/cuda/attention.cuh"
#include "moe/cuda/card.cuh"
#include "moe/cuda/cudnn_attention.h"
#include "moe/model/config.h"
#include "moe/model/cuda_api.h"
#include "moe/model/kernel_choices.h"
#include "moe/model/plan.h"
#include <string>

enum AttentionRoute {
    RECOMPUTED_DS, // our kernels, which compute the scores' gradient dS twice
    STORED_DS,     // our kernels, which keep it in the workspace
    BY_CUDNN,
};

constexpr size_t SCORES_LIMIT = 1500000000; // the bytes of workspace for the heads' T x T matrices

static size_t scores_bytes(const Config *c, size_t T) {
    return c->heads * padded_length(T) * padded_length(T) * sizeof(bf16);
}

static bool can_store_ds(const Config *c, size_t T) {
    return qk_head_dim(c) == StoredPass::D && scores_bytes(c, T) <= SCORES_LIMIT;
}

// Storing a score's gradient and reading it again moves 4 bytes, and saves 4 D FLOPs. On a card with HBM, our kernels
// are estimated to do 80 to 100 FLOPs in the time that it moves a byte, so storing pays for heads of 128. For most
// cards with GDDR the estimate is 140 or more, so there it does not.
static AttentionRoute attention_route(AttentionChoice choice, const Plan *plan) {
    if (plan->masked) return RECOMPUTED_DS; // the other routes know nothing of documents
    if (choice == ATTENTION_CUDNN) return BY_CUDNN;
    const bool has_gddr = gpu.card.arch == 86 || gpu.card.arch == 89 || gpu.card.arch >= 120;
    return plan->roomy && !has_gddr && can_store_ds(&plan->config, plan->seq_len) ? STORED_DS : RECOMPUTED_DS;
}

struct AttentionPlan {
    AttentionRoute route;
    size_t capacity; // the sequences that the buffers can hold
    size_t per_call; // the sequences that one call takes
    char *workspace;
    size_t workspace_bytes;
    CudnnAttention *graphs;
};

// Takes the workspace for batches of up to B sequences. cuDNN tells its needs only on a card, so it gets the most that
// its deterministic backward pass is known to take: the scores, up to a limit, and dq, dk and dv in fp32 for every
// query head.
static AttentionPlan plan_attention(Arena &arena, AttentionRoute route, const Config *c, size_t B, size_t T) {
    const size_t most = route == RECOMPUTED_DS ? B : max_size(SCORES_LIMIT / scores_bytes(c, T), 1);
    AttentionPlan p = {.route = route, .capacity = B, .per_call = B ? ceil_div(B, ceil_div(B, most)) : 1};
    if (route != RECOMPUTED_DS) p.workspace_bytes = min_size(p.per_call * scores_bytes(c, T), 3 * SCORES_LIMIT);
    if (route == BY_CUDNN)
        p.workspace_bytes +=
            p.per_call * padded_length(T) * (3 * q_width(c) + 4 * c->heads) * sizeof(float) + (1 << 20);
    arena.take(p.workspace, FOR_SCRATCH, p.workspace_bytes);
    return p;
}

// Returns the same tensors from a later sequence on. Each head has lse_length values of lse.
static Attention from_sequence(Attention a, size_t first, size_t lse_length) {
    auto skip = [&](auto &x) { x.at = x.at ? x.at + first * a.T * x.pitch : nullptr; };
    for (Heads<const bf16> *input : {&a.q, &a.k, &a.v, &a.dout}) skip(*input);
    for (Heads<bf16> *output : {&a.out, &a.dq, &a.dk, &a.dv}) skip(*output);
    a.lse += first * a.heads * lse_length;
    if (a.positions) a.positions += first * a.T;
    return a;
}

// ---------------------------------------------------------------------------------------------------------------------
// cuDNN

#ifdef WITH_CUDNN
constexpr bool HAS_CUDNN = true;

static void check_cudnn(const std::string &problem) {
    if (!problem.empty()) die("cuDNN failed: %.500s; use --attention mma", problem.c_str());
}

// Builds cuDNN's graphs, if the plan uses them. They depend on the pitches of all tensors, the gradients' too.
static void prepare_attention(AttentionPlan &p, const Attention &a) {
    if (p.route != BY_CUDNN) return;
    if (a.heads * a.T % 4) // the frontend would misalign a part of its workspace
        die(CUDNN_DECLINES ": --heads x --seq-len is not a multiple of 4; use --attention mma");
    Watchdog watchdog("building cuDNN's attention");
    const CudnnShape shape = {.B = p.per_call,
                              .T = (size_t)a.T,
                              .heads = (size_t)a.heads,
                              .kv_heads = (size_t)a.kv_heads,
                              .qk_dim = (size_t)a.qk_dim,
                              .v_dim = (size_t)a.v_dim,
                              .scale = a.scale,
                              .pitch = {.q = a.q.pitch,
                                        .k = a.k.pitch,
                                        .v = a.v.pitch,
                                        .out = a.out.pitch,
                                        .dout = a.dout.pitch,
                                        .dq = a.dq.pitch,
                                        .dk = a.dk.pitch,
                                        .dv = a.dv.pitch}};
    const std::string problem = cudnn_attention_create(&p.graphs, shape, gpu.compute);
    if (!problem.empty()) die(CUDNN_DECLINES ": %.400s; use --attention mma", problem.c_str());
    const size_t needed = cudnn_workspace_size(p.graphs);
    if (needed > p.workspace_bytes)
        die(CUDNN_DECLINES ": it asks for a workspace of %s, and may have %s; use --attention mma",
            human_bytes((double)needed).s, human_bytes((double)p.workspace_bytes).s);
}

// cuDNN takes a second to compile each shape, so every call has the same one. Where the sequences do not come out even,
// the last call does some again, or runs on into the unused end of the buffers. Sequences do not affect each other.
static void attend_by_cudnn(const AttentionPlan &p, const Attention &all, size_t B) {
    for (size_t first = 0; first < B; first += p.per_call) {
        const Attention a = from_sequence(all, min_size(first, p.capacity - p.per_call), all.T);
        const CudnnTensors t = {.q = a.q.at,
                                .k = a.k.at,
                                .v = a.v.at,
                                .out = a.out.at,
                                .lse = a.lse,
                                .dout = a.dout.at,
                                .dq = a.dq.at,
                                .dk = a.dk.at,
                                .dv = a.dv.at,
                                .workspace = p.workspace};
        check_cudnn((a.dout.at ? cudnn_attention_backward : cudnn_attention_forward)(p.graphs, t));
    }
}

static void free_attention(const AttentionPlan &p) { cudnn_attention_destroy(p.graphs); }
#else
constexpr bool HAS_CUDNN = false;
static void prepare_attention(AttentionPlan &, const Attention &) {}
static void attend_by_cudnn(const AttentionPlan &, const Attention &, size_t) { abort(); }
static void free_attention(const AttentionPlan &) {}
#endif

// ---------------------------------------------------------------------------------------------------------------------
// Forward and backward

// Evaluation and sampling have many shapes, so they always take our kernel.
static void attention_forward(const AttentionPlan &p, const Attention &a, size_t B, bool training) {
    if (training && p.route == BY_CUDNN) attend_by_cudnn(p, a, B);
    else mma_attention(a, B);
}

static void attention_backward(const AttentionPlan &p, Attention a, size_t B) {
    if (p.route == BY_CUDNN) {
        attend_by_cudnn(p, a, B);
        return;
    }
    a.dscores = p.route == STORED_DS ? (bf16 *)p.workspace : nullptr;
    for (size_t first = 0; first < B; first += p.per_call)
        mma_attention(from_sequence(a, first, padded_length(a.T)), min_size(p.per_call, B - first));
}
