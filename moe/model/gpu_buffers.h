// The tables of the CUDA model's buffers. moe/cuda/buffers.inc allocates each row, and gpu_memory adds up the same
// rows, so a build without CUDA knows to the byte what a plan takes on a card.
//
// A row has the buffer's pointer, as buffers.inc spells it; the bytes of one element, which the compiler checks against
// that pointer; what the buffer counts as; when it exists; and its length. The last two may use whatever the function
// below the table defines. train_moe.cu has the legend of sizes, and its types say what each buffer is for.
#pragma once
#include "moe/base/base.h"
#include "moe/model/backend.h"
#include "moe/model/config.h"
#include "moe/model/dispatch.h"
#include "moe/model/gpu_sizes.h"
#include "moe/model/muon.h"
#include "moe/model/plan.h"
#include "moe/model/rope.h"
#include "moe/model/sharding.h"
#include "moe/model/tensors.h"

// One table, filled in for one plan. A buffer that is not present has no bytes.
enum { MAX_BUFFERS = 96 };
typedef struct {
    struct {
        Use use;
        size_t bytes;
    } rows[MAX_BUFFERS];
} BufferList;

#define AS_BUFFER(pointer, element, use, present, elements) {use, (present) ? (size_t)(element) * (elements) : 0},

// The most rows and tokens that a micro-batch brings to one rank.
typedef struct {
    Capacity capacity;
    size_t rows;     // with each expert's padding
    size_t sent;     // the tokens that it sends, which are none without --ep
    size_t received; // and those that it holds of other ranks
} RowSizes;

static inline RowSizes row_sizes(const Plan *plan) {
    const size_t N = plan->micro_batch * plan->seq_len;
    const size_t ep = plan->layout.ep;
    const Capacity capacity = exchange_capacity(&plan->config, ep, N);
    const size_t runs = ep > 1 ? 1 + EXCHANGE_CHUNKS : 1; // its own rows and those of each pass are padded apart
    const size_t groups = runs * plan->config.experts / ep;
    return (RowSizes){.capacity = capacity,
                      .rows = padded_rows(capacity.rows, groups, row_alignment(plan->kernels.gemm)),
                      .sent = N * capacity.fan_out,
                      .received = capacity.received};
}

// ---------------------------------------------------------------------------------------------------------------------
// For each bucket. ZeRO-1's saving is here: the bf16 weights and the gradients take a whole bucket, but the master
// weights and each moment take only a shard.

// clang-format off
#define BUCKET_BUFFERS(X)                                                  \
    /* pointer             bytes use            present if elements */     \
    X(b.weights,           2,    FOR_WEIGHTS,   true,      whole)          \
    X(b.states[WEIGHTS],   4,    FOR_WEIGHTS,   true,      shard)          \
    X(b.states[GRADIENTS], 4,    FOR_GRADIENTS, train,     whole)          \
    X(b.states[ADAM_M],    4,    FOR_OPTIMIZER, train,     shard)          \
    X(b.states[ADAM_V],    4,    FOR_OPTIMIZER, train,     second_moments)
// clang-format on

static inline BufferList bucket_buffers(const Plan *plan, size_t bucket) {
    const size_t whole = bucket_size(&plan->sharding.buckets[bucket]);
    const size_t shard = plan->sharding.buckets[bucket].shard;
    const size_t second_moments = plan->sharding.buckets[bucket].second_moments;
    const bool train = plan->train;
    return (BufferList){{BUCKET_BUFFERS(AS_BUFFER)}};
}

// ---------------------------------------------------------------------------------------------------------------------
// For each tensor, besides its place in a bucket

static inline bool has_exact_copy(const Tensor *t) {
    return t->updater == FROZEN && t->precision == IN_BF16 && !t->stored_in_bf16;
}

// clang-format off
#define TENSOR_BUFFERS(X)                                                         \
    /* pointer        bytes use          present if               elements */     \
    X(fp32,           4,    FOR_WEIGHTS, t->precision == IN_FP32, t->size)        \
    X(frozen.weights, 2,    FOR_WEIGHTS, t->updater == FROZEN,    p->held.count)  \
    X(frozen.exact,   4,    FOR_WEIGHTS, has_exact_copy(t),       p->owned.count)
// clang-format on

static inline BufferList tensor_buffers(const Plan *plan, const Tensor *t) {
    const Placement *p = &plan->sharding.of[t->index];
    return (BufferList){{TENSOR_BUFFERS(AS_BUFFER)}};
}

// ---------------------------------------------------------------------------------------------------------------------
// For each layer

// Whether all layers use the first one's activations, as they do under --recompute and when nothing is trained.
static inline bool layers_share_activations(const Plan *plan) { return plan->recompute || !plan->train; }

// clang-format off
#define LAYER_BUFFERS(X)                                                                                             \
    /* pointer                bytes use              present if                   elements */                        \
    X(l.x,                    2,    FOR_ACTIVATIONS, own_input,                   N * C)                             \
    X(l.attn_in,              2,    FOR_ACTIVATIONS, own,                         N * C)                             \
    X(l.qkv,                  2,    FOR_ACTIVATIONS, own,                         N * qkv_width(c))                  \
    X(l.rotated,              2,    FOR_ACTIVATIONS, own && c->qk_norm,           N * rotated_width(c))              \
    X(l.attended,             2,    FOR_ACTIVATIONS, own,                         N * attended_width(c))             \
    X(l.lse,                  4,    FOR_ACTIVATIONS, own,                         B * c->heads * padded_length(T))   \
    X(l.middle,               2,    FOR_ACTIVATIONS, own,                         N * C)                             \
    X(l.mlp_in,               2,    FOR_ACTIVATIONS, own,                         N * C)                             \
    X(l.mlp_h,                2,    FOR_ACTIVATIONS, own,                         N * 2 * M)                         \
    /* The router */                                                                                                 \
    X(l.router_parts,         2,    FOR_WEIGHTS,     moe,                         WEIGHT_PARTS * round_up(E, 8) * C) \
    X(l.routing.logits,       4,    FOR_ACTIVATIONS, moe,                         N * E)                             \
    X(l.routing.lse,          8,    FOR_ACTIVATIONS, moe,                         N)                                 \
    X(l.routing.ids,          4,    FOR_ACTIVATIONS, moe,                         N * K)                             \
    X(l.routing.gates,        4,    FOR_ACTIVATIONS, moe,                         N * K)                             \
    X(l.routing.counts,       4,    FOR_ACTIVATIONS, moe,                         B * E)                             \
    /* The experts */                                                                                                \
    X(l.rows.offsets,         4,    FOR_ACTIVATIONS, own_rows,                    offsets_size(E / ep))              \
    X(l.rows.of_slot,         4,    FOR_ACTIVATIONS, own_rows,                    N * K)                             \
    X(l.rows.token,           4,    FOR_ACTIVATIONS, own_rows,                    R)                                 \
    X(l.rows.gate,            4,    FOR_ACTIVATIONS, own_rows,                    R)                                 \
    X(l.expert_h,             2,    FOR_ACTIVATIONS, own_rows,                    R * 2 * c->expert_dim)             \
    /* Variants */                                                                                                   \
    X(l.shared_gates,         4,    FOR_ACTIVATIONS, own && c->shared_gate,       N)                                 \
    X(l.routing.batch_counts, 4,    FOR_ACTIVATIONS, moe && plan->balances_batch, E + 1)                             \
    X(l.q_latent,             2,    FOR_ACTIVATIONS, own,                         N * c->q_rank)                     \
    X(l.q_normed,             2,    FOR_ACTIVATIONS, own,                         N * c->q_rank)                     \
    X(l.kv_latent,            2,    FOR_ACTIVATIONS, own,                         N * c->kv_rank)                    \
    X(l.kv_normed,            2,    FOR_ACTIVATIONS, own,                         N * c->kv_rank)                    \
    /* Expert parallelism */                                                                                         \
    X(l.by_rank.offsets,      4,    FOR_ACTIVATIONS, own_rows,                    offsets_size(destinations))        \
    X(l.by_rank.token,        4,    FOR_ACTIVATIONS, own_rows,                    sizes.sent)                        \
    X(l.by_rank.of_slot,      4,    FOR_ACTIVATIONS, own_rows,                    sizes.sent)                        \
    X(l.received_offsets,     4,    FOR_ACTIVATIONS, own_rows && ep > 1,          chunks * offsets_size(E / ep))     \
    X(l.received_of_slot,     4,    FOR_ACTIVATIONS, own_rows,                    sizes.received * K)                \
    X(l.received_x,           2,    FOR_ACTIVATIONS, own_rows,                    sizes.received * C)
// clang-format on

static inline BufferList layer_buffers(const Plan *plan, size_t layer) {
    const Config *c = &plan->config;
    const RowSizes sizes = row_sizes(plan);
    const size_t B = plan->micro_batch, T = plan->seq_len, N = B * T, R = sizes.rows;
    const size_t C = c->dim, E = c->experts, K = c->top_k, ep = plan->layout.ep;
    const size_t chunks = EXCHANGE_CHUNKS, destinations = destination_count(ep);
    const bool share = layers_share_activations(plan);
    const size_t M = share ? widest_mlp(c) : mlp_width(c, layer);
    const bool moe = is_moe_layer(c, layer);
    const bool own = !share || layer == 0; // the layer has activations of its own
    const bool own_rows = share ? layer == 0 && E : moe;
    const bool own_input = plan->train || layer == 0;
    return (BufferList){{LAYER_BUFFERS(AS_BUFFER)}};
}

// ---------------------------------------------------------------------------------------------------------------------
// For the whole model

enum { TOTAL = sizeof(GpuTotals) };

// clang-format off
#define MODEL_BUFFERS(X)                                                                                \
    /* pointer                bytes  use              present if       elements */                      \
    X(m->rope_table,          4,     FOR_WEIGHTS,     true,            T * rotary_width(c))             \
    X(m->inputs,              4,     FOR_ACTIVATIONS, true,            N)                               \
    X(m->targets,             4,     FOR_ACTIVATIONS, true,            N)                               \
    X(m->x,                   2,     FOR_ACTIVATIONS, true,            N * C)                           \
    X(m->head_in,             2,     FOR_ACTIVATIONS, true,            N * C)                           \
    X(m->totals,              TOTAL, FOR_SCRATCH,     true,            totals_length(c))                \
    X(m->router_terms,        4,     FOR_SCRATCH,     true,            3 * N)                           \
    X(m->attention.workspace, 1,     FOR_SCRATCH,     true,            workspace)                       \
    X(s.staging,              4,     FOR_SCRATCH,     true,            staged)                          \
    X(s.branch,               2,     FOR_SCRATCH,     true,            N * C)                           \
    X(s.partial_logits,       4,     FOR_SCRATCH,     true,            N * WEIGHT_PARTS * pitch)        \
    X(s.sort,                 4,     FOR_SCRATCH,     true,            sorted)                          \
    X(s.a,                    2,     FOR_SCRATCH,     true,            hidden)                          \
    X(s.y,                    2,     FOR_SCRATCH,     true,            R * C)                           \
    X(s.copies,               2,     FOR_SCRATCH,     cublas,          R * C)                           \
    X(s.logits,               2,     FOR_SCRATCH,     true,            head_tokens * round_up(V, 8))    \
    X(s.losses,               4,     FOR_SCRATCH,     true,            N)                               \
    /* The backward pass */                                                                             \
    X(m->dstream,             2,     FOR_SCRATCH,     train,           N * C)                           \
    X(m->dnormed,             2,     FOR_SCRATCH,     train,           N * C)                           \
    X(m->squares,             4,     FOR_SCRATCH,     train,           squares)                         \
    X(s.dh,                   2,     FOR_SCRATCH,     train,           2 * hidden)                      \
    X(s.dgate_parts,          4,     FOR_SCRATCH,     train,           gate_parts)                      \
    X(s.dgates,               4,     FOR_SCRATCH,     train,           N * K)                           \
    X(s.dlogits,              2,     FOR_SCRATCH,     train,           N * GRADIENT_PARTS * pitch)      \
    X(s.partial_dw,           4,     FOR_SCRATCH,     train,           GRADIENT_PARTS * pitch * C)      \
    X(s.dattended,            2,     FOR_SCRATCH,     train,           N * attended_width(c))           \
    X(s.dqkv,                 2,     FOR_SCRATCH,     train,           N * qkv_width(c))                \
    X(s.delta,                4,     FOR_SCRATCH,     train,           B * c->heads * padded_length(T)) \
    X(s.chunk_dw,             4,     FOR_SCRATCH,     train,           ceil_div(N, GPU_CHUNK) * widest) \
    /* Variants of the model */                                                                         \
    X(s.whole_terms,          8,     FOR_SCRATCH,     whole_norm,      2 * N)                           \
    X(s.dshared_gates,        4,     FOR_SCRATCH,     train,           gated)                           \
    X(s.latent_q,             2,     FOR_SCRATCH,     c->kv_rank,      N * q_width(c))                  \
    X(s.expanded,             2,     FOR_SCRATCH,     c->kv_rank,      N * expanded_width(c))           \
    X(s.kr,                   2,     FOR_SCRATCH,     true,            N * c->rope_dim)                 \
    X(s.latent,               2,     FOR_SCRATCH,     true,            N * larger_rank)                 \
    X(s.dlatent_normed,       2,     FOR_SCRATCH,     train,           N * larger_rank)                 \
    /* Masks and LoRA */                                                                                \
    X(m->positions,           4,     FOR_ACTIVATIONS, masked,          N)                               \
    X(m->lengths,             4,     FOR_ACTIVATIONS, masked,          B)                               \
    X(s.counted,              4,     FOR_SCRATCH,     masked,          N)                               \
    X(s.place_in_counted,     4,     FOR_SCRATCH,     masked,          N)                               \
    X(s.counted_x,            2,     FOR_SCRATCH,     masked,          N * C)                           \
    X(s.counted_dx,           2,     FOR_SCRATCH,     masked && train, N * C)                           \
    X(s.lora_t,               2,     FOR_SCRATCH,     true,            thin)                            \
    X(s.lora_u,               2,     FOR_SCRATCH,     train,           thin)                            \
    X(s.lora_down_u,          2,     FOR_SCRATCH,     train,           thin)                            \
    /* Muon */                                                                                          \
    X(s.muon.x[0],            2,     FOR_SCRATCH,     true,            muon.elements)                   \
    X(s.muon.x[1],            2,     FOR_SCRATCH,     true,            muon.elements)                   \
    X(s.muon.gram,            2,     FOR_SCRATCH,     true,            muon.grams)                      \
    X(s.muon.square,          4,     FOR_SCRATCH,     true,            muon.grams)                      \
    X(s.muon.squares,         4,     FOR_SCRATCH,     true,            muon.matrices * MUON_NORM_PARTS) \
    /* Expert parallelism */                                                                            \
    X(s.destinations,         4,     FOR_SCRATCH,     true,            sent)                            \
    X(s.traffic,              8,     FOR_SCRATCH,     ep > 1,          ep * destination_count(ep))      \
    X(s.own_ids,              4,     FOR_SCRATCH,     ep > 1,          N * K)                           \
    X(s.sent.x,               2,     FOR_SCRATCH,     true,            sent * C)                        \
    X(s.sent.gates,           4,     FOR_SCRATCH,     true,            sent * K)                        \
    X(s.sent.ids,             4,     FOR_SCRATCH,     true,            sent * K)                        \
    X(s.sent_dout,            2,     FOR_SCRATCH,     train,           sent * C)                        \
    X(s.received.x,           2,     FOR_SCRATCH,     true,            received * C)                    \
    X(s.received.gates,       4,     FOR_SCRATCH,     true,            received * K)                    \
    X(s.received.ids,         4,     FOR_SCRATCH,     true,            received * K)                    \
    X(s.received_dout,        2,     FOR_SCRATCH,     train,           received * C)
// clang-format on

static inline BufferList model_buffers(const Plan *plan) {
    const Config *c = &plan->config;
    const RowSizes sizes = row_sizes(plan);
    const size_t B = plan->micro_batch, T = plan->seq_len, N = B * T, R = sizes.rows;
    const size_t C = c->dim, V = c->vocab, K = c->top_k, ep = plan->layout.ep;
    const size_t sent = sizes.sent;
    const size_t received = sizes.received;
    const bool train = plan->train;
    const bool masked = plan->masked;
    const bool cublas = plan->kernels.gemm == GEMM_CUBLAS;
    const bool whole_norm = c->qk_norm == QK_NORM_WHOLE;

    const size_t workspace = attention_workspace(attention_route(plan), c, B, T);
    const size_t pitch = round_up(c->experts, 8); // of the router's logits
    const size_t head_tokens = min_size(N, head_rows(V, plan->roomy));
    const size_t squares = count_squares(plan, plan->sharding.bucket_count);
    const size_t gated = c->shared_gate ? N : 0;
    const MuonScratchSize muon = muon_scratch_size(plan);

    // A buffer with several uses is as long as the largest needs.
    const size_t params = max_size(plan->tensors.params, c->tuning.lora_rank ? plan->tensors.trained_params : 0);
    const size_t staged = max_size(min_size(SLICE_LIMIT, params), V);
    const size_t sorted = max_size(sort_scratch(max_size(N, received) * K), order_scratch(N));
    const size_t hidden = max_size(R * c->expert_dim, N * widest_mlp(c));
    const size_t gate_parts = max_size(R * ceil_div(c->expert_dim, 32), gated * ceil_div(shared_width(c), 32));
    const size_t larger_rank = max_size(c->q_rank, c->kv_rank);
    const size_t widest = max_size(max_size(C, larger_rank), c->qkv_bias ? qkv_width(c) : q_width(c) + k_width(c));
    const size_t thin = max_size(R, MAX_PARTS * N) * c->tuning.lora_rank; // an adapter's t or u
    return (BufferList){{MODEL_BUFFERS(AS_BUFFER)}};
}

// ---------------------------------------------------------------------------------------------------------------------
// The sum

static inline void add_buffers(Memory *memory, BufferList list) {
    for (size_t i = 0; i < MAX_BUFFERS; i++) {
        memory->bytes[list.rows[i].use] += list.rows[i].bytes;
        memory->total += list.rows[i].bytes;
    }
}

// Returns what the CUDA model allocates on one rank's card.
static inline Memory gpu_memory(const Plan *plan) {
    Memory memory = {.total = 0};
    for (size_t i = 0; i < plan->sharding.bucket_count; i++) add_buffers(&memory, bucket_buffers(plan, i));
    FOR_TENSORS(t, plan->tensors) add_buffers(&memory, tensor_buffers(plan, t));
    for (size_t i = 0; i < plan->config.layers; i++) add_buffers(&memory, layer_buffers(plan, i));
    add_buffers(&memory, model_buffers(plan));
    return memory;
}
