// The shape of a model, the families that it can belong to, and its FLOPs.
#pragma once
#include "base.h"

typedef enum { QWEN3_MOE, MIXTRAL, OLMOE, DEEPSEEK_MOE, GLM4_MOE, NUM_FAMILIES } Family;
typedef enum { QK_NORM_NONE, QK_NORM_HEAD, QK_NORM_WHOLE } QkNorm;

typedef struct {
    Family family;
    size_t layers, dim, heads, kv_heads, head_dim, vocab;
    size_t experts, top_k, expert_dim, shared_experts; // all 0 in a dense model
    size_t dense_layers, dense_dim;                    // the leading layers, whose MLP has no router
    size_t max_positions;                              // the longest sequence that it was trained on
    double rope_theta, norm_eps, routed_scale;
    QkNorm qk_norm;
    bool renormalize, tie_embeddings;
} Config;

// What each family fixes, and what its checkpoint type can express.
typedef struct {
    const char *name;
    QkNorm qk_norm;
    bool renormalize;
    bool sigmoid; // DeepSeek-V3's router: sigmoid scores, a selection bias and a scale
    bool has_shared_experts, has_dense_layers, has_dense_model;
} FamilyTraits;

static const FamilyTraits families[NUM_FAMILIES] = {
    // clang-format off
    // name          qk_norm        renormalize sigmoid shared dense layers, model
    {"qwen3_moe",    QK_NORM_HEAD,  true,       false,  false, true,         true},
    {"mixtral",      QK_NORM_NONE,  true,       false,  false, false,        true},
    {"olmoe",        QK_NORM_WHOLE, false,      false,  false, false,        false},
    {"deepseek_moe", QK_NORM_NONE,  false,      false,  true,  true,         false},
    {"glm4_moe",     QK_NORM_NONE,  true,       true,   true,  true,         false},
    // clang-format on
};

static inline bool is_moe_layer(const Config *c, size_t layer) { return layer >= c->dense_layers; }
static inline size_t moe_layers(const Config *c) { return c->layers - c->dense_layers; }
static inline size_t q_width(const Config *c) { return c->heads * c->head_dim; }
static inline size_t kv_width(const Config *c) { return c->kv_heads * c->head_dim; }
static inline size_t qkv_width(const Config *c) { return q_width(c) + 2 * kv_width(c); }

// The width of the MLP that every token meets: a dense layer's own, or the shared experts side by side.
static inline size_t mlp_width(const Config *c, size_t layer) {
    return is_moe_layer(c, layer) ? c->shared_experts * c->expert_dim : c->dense_dim;
}

static inline size_t widest_mlp(const Config *c) { return max_size(mlp_width(c, 0), mlp_width(c, c->layers - 1)); }

// How many channels of q or k, a projection `width` wide, are normalised together.
static inline size_t qk_norm_width(const Config *c, size_t width) {
    return c->qk_norm == QK_NORM_WHOLE ? width : c->head_dim;
}

// FLOPs per token. Each weight that a token meets costs one multiply-add forward, and two backward.
static inline size_t weight_flops(const Config *c) {
    size_t weights = c->vocab * c->dim;
    for (size_t layer = 0; layer < c->layers; layer++) {
        weights += (qkv_width(c) + q_width(c) + 3 * mlp_width(c, layer)) * c->dim;
        if (is_moe_layer(c, layer)) weights += (c->experts + 3 * c->top_k * c->expert_dim) * c->dim;
    }
    return 6 * weights;
}

// Scores and the weighted sum are two such products, over the half of the sequence that a token sees on average.
static inline size_t attention_flops(const Config *c, size_t seq_len) { return 6 * c->layers * q_width(c) * seq_len; }

static inline size_t flops_per_token(const Config *c, size_t seq_len) {
    return weight_flops(c) + attention_flops(c, seq_len);
}
