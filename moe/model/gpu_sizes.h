// The constants of the GPU's kernels that decide how large their buffers are. They are in plain C, so that a build
// without CUDA can size a run too. moe/model/gpu_buffers.h lists the buffers.
#pragma once
#include "moe/base/base.h"
#include "moe/model/config.h"
#include "moe/model/kernel_choices.h"
#include "moe/model/plan.h"

// ---------------------------------------------------------------------------------------------------------------------
// The layers of train_moe.cu

enum { GPU_CHUNK = 16 };           // the tokens that sum a weight's gradient into one row of scratch
enum { WEIGHT_PARTS = 3 };         // the bf16 parts that each of the router's fp32 weights is split into
enum { GRADIENT_PARTS = 2 };       // and those of the gradient of each of its logits
enum { GPU_NORM_CHUNK = 1 << 16 }; // the elements of a gradient that make one partial sum of its squared norm

// The width of q and k after QK-norm and RoPE. Without QK-norm they are rotated in place, beside v.
static inline size_t rotated_width(const Config *c) { return c->qk_norm ? q_width(c) + k_width(c) : qkv_width(c); }

// Returns the tokens that the head takes at a time. Each such chunk reads and writes all of dw, so a card with memory
// to spare takes as many as 1.3 GB of logits allow.
static inline size_t head_rows(size_t V, bool roomy) {
    const size_t least = 4096;
    const size_t most = 1300000000 / (V * sizeof(uint16_t) * least);
    return least * (roomy ? max_size(most, 1) : 1);
}

// The card's own Totals, which stay there until the host collects them. The experts' loads follow it in memory.
typedef struct {
    double loss, aux_loss, z_loss, entropy;
    double squares; // the squared norm of this rank's part of the gradient
} GpuTotals;

// Returns the length of the totals and the loads together, in units of GpuTotals.
static inline size_t totals_length(const Config *c) {
    return 1 + ceil_div(moe_layers(c) * c->experts * sizeof(size_t), sizeof(GpuTotals));
}

// ---------------------------------------------------------------------------------------------------------------------
// The counting sort of moe/cuda/sort.cuh

enum {
    SORT_BITS = 9,
    SORT_KEYS = 1 << SORT_BITS,
    SORT_CHUNK = SORT_KEYS, // so that a block also has a thread for each key
};

// There is a chunk even for no items, since its block writes the offsets.
static inline size_t sort_chunks(size_t items) { return max_size(ceil_div(items, SORT_CHUNK), 1); }

static inline size_t offsets_size(size_t num_keys) { return 2 * num_keys + 1; }

// Returns the ints of sort_by_key's scratch: each key's total, and then the counts (keys, chunks).
static inline size_t sort_scratch(size_t items) { return (1 + sort_chunks(items)) * SORT_KEYS; }

// Returns the ints of order_by_key's scratch: two orders, the offsets, and the scratch of one pass.
static inline size_t order_scratch(size_t n) { return 2 * n + offsets_size(SORT_KEYS) + sort_scratch(n); }

// ---------------------------------------------------------------------------------------------------------------------
// The experts' GEMM

enum { WGMMA_ROWS = 128 }; // the rows of the wgmma kernel's tile

// The rows of each expert are padded to a multiple of this.
static inline size_t row_alignment(GemmChoice gemm) { return gemm == GEMM_WGMMA ? WGMMA_ROWS : 1; }

// Returns the most rows that there can be, once each group's are padded to a multiple of `alignment`.
static inline size_t padded_rows(size_t rows, size_t groups, size_t alignment) {
    return (rows + groups * (alignment - 1)) / alignment * alignment;
}

// A patch is a part of a weight's gradient whose squares are summed together. Patches are the same under every tiling,
// so the gradient's norm has the same bits under all of them.
enum { PATCH_ROWS = 16, PATCH_COLS = 64 };
static inline size_t count_patches(size_t m, size_t n) { return ceil_div(m, PATCH_ROWS) * ceil_div(n, PATCH_COLS); }

// Our GEMMs can sum the squares of the experts' gradient, unless it has yet to be summed over ranks.
static inline bool is_squared_by_gemm(const Plan *plan, size_t bucket) {
    const Config *c = &plan->config;
    const size_t layer = bucket / 2;
    const bool of_experts = layer < c->layers && bucket == expert_bucket(layer) && is_moe_layer(c, layer);
    return of_experts && !c->tuning.frozen[EXPERTS_PART] && plan->sharding.buckets[bucket].group.size == 1 &&
           plan->kernels.gemm != GEMM_CUBLAS;
}

// Returns how many partial sums the buckets before `end` add to the gradient's squared norm.
static inline size_t count_squares(const Plan *plan, size_t end) {
    const size_t C = plan->config.dim, H = plan->config.expert_dim;
    const size_t patches = plan->config.experts / plan->layout.ep * (count_patches(2 * H, C) + count_patches(C, H));
    size_t count = 0;
    for (size_t i = 0; i < end; i++)
        count += is_squared_by_gemm(plan, i) ? patches : ceil_div(plan->sharding.buckets[i].shard, GPU_NORM_CHUNK);
    return count;
}

// ---------------------------------------------------------------------------------------------------------------------
// Attention. Two of its three routes need a workspace that grows as T^2, so they take a few sequences at a time.

typedef enum {
    RECOMPUTED_DS, // our kernels, which compute the scores' gradient dS twice
    STORED_DS,     // our kernels, which keep it in the workspace
    BY_CUDNN,
} AttentionRoute;

enum { STORED_HEAD_DIM = 128 };                // the one size of head for which dS can be stored
static const size_t SCORES_LIMIT = 1500000000; // the bytes of workspace for the heads' T x T matrices

// The rows of lse and delta are padded to the end of any tile, so that tiles of them can be copied whole. The values
// past T affect no result.
ALSO_IN_KERNELS static inline size_t padded_length(size_t T) { return (T + 127) / 128 * 128; }

static inline size_t scores_bytes(const Config *c, size_t T) {
    return c->heads * padded_length(T) * padded_length(T) * sizeof(uint16_t); // in bf16
}

static inline bool can_store_ds(const Config *c, size_t T) {
    return qk_head_dim(c) == STORED_HEAD_DIM && scores_bytes(c, T) <= SCORES_LIMIT;
}

// Storing a score's gradient and reading it again moves 4 bytes, and saves 4 D FLOPs. On a card with HBM, our kernels
// are estimated to do 80 to 100 FLOPs in the time that it moves a byte, so storing pays for heads of 128. For most
// cards with GDDR the estimate is 140 or more, so there it does not.
static inline AttentionRoute attention_route(const Plan *plan) {
    if (!plan->train || plan->trains_masked) return RECOMPUTED_DS; // the other routes know nothing of documents
    if (plan->kernels.attention == ATTENTION_CUDNN) return BY_CUDNN;
    const Plan *real = plan->stands_for ? plan->stands_for : plan; // the check at start takes the run's own route
    const bool has_gddr = real->arch == 86 || real->arch == 89 || real->arch >= 120;
    return real->roomy && !has_gddr && can_store_ds(&real->config, real->seq_len) ? STORED_DS : RECOMPUTED_DS;
}

// Returns how many of B sequences one call takes.
static inline size_t sequences_per_call(AttentionRoute route, const Config *c, size_t B, size_t T) {
    const size_t most = route == RECOMPUTED_DS ? B : max_size(SCORES_LIMIT / scores_bytes(c, T), 1);
    return B ? ceil_div(B, ceil_div(B, most)) : 1;
}

// Returns the bytes of workspace for batches of up to B sequences. cuDNN tells its needs only on a card, so it gets the
// most that its deterministic backward pass is known to take: the scores, up to a limit, and dq, dk and dv in fp32 for
// every query head.
static inline size_t attention_workspace(AttentionRoute route, const Config *c, size_t B, size_t T) {
    if (route == RECOMPUTED_DS) return 0;
    const size_t sequences = sequences_per_call(route, c, B, T);
    const size_t scores = min_size(sequences * scores_bytes(c, T), 3 * SCORES_LIMIT);
    if (route == STORED_DS) return scores;
    return scores + sequences * padded_length(T) * (3 * q_width(c) + 4 * c->heads) * sizeof(float) + (1 << 20);
}
