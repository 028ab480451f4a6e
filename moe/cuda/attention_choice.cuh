// Sends attention to the kernels that were chosen for it: ours, or cuDNN's. moe/model/gpu_sizes.h has the three
// routes, and the sizes of their workspace.
#pragma once
#include "moe/base/base.h"
#include "moe/cuda/attention.cuh"
#include "moe/cuda/card.cuh"
#include "moe/cuda/cudnn_attention.h"
#include "moe/model/config.h"
#include "moe/model/cuda_api.h"
#include "moe/model/gpu_sizes.h"
#include <string>

struct AttentionPlan {
    AttentionRoute route;
    size_t capacity; // the sequences that the buffers can hold
    size_t per_call; // the sequences that one call takes
    char *workspace;
    size_t workspace_bytes;
    CudnnAttention *graphs;
};

// Returns the plan for batches of up to B sequences, with its workspace still to be allocated.
static AttentionPlan plan_attention(AttentionRoute route, const Config *c, size_t B, size_t T) {
    return {.route = route,
            .capacity = B,
            .per_call = sequences_per_call(route, c, B, T),
            .workspace_bytes = attention_workspace(route, c, B, T)};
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
