// The shape of a model, and what follows from it: the widths of its layers, and its FLOPs.
#pragma once
#include "moe/base/base.h"

// RMSNorm on the queries and keys: none, over each head, or over all heads together.
typedef enum { QK_NORM_NONE, QK_NORM_HEAD, QK_NORM_WHOLE } QkNorm;

// How the router turns its logits into scores.
typedef enum { SOFTMAX_SCORES, SIGMOID_SCORES } RouterScores;

// How RoPE is stretched to longer sequences, under transformers' names. moe/model/rope.h has the formulas.
typedef enum { PLAIN_ROPE, LINEAR_ROPE, LLAMA3_ROPE, YARN_ROPE } RopeType;
typedef struct {
    RopeType type;
    double factor;
    size_t original_positions;
    double low_freq_factor, high_freq_factor;                              // Llama 3's
    double beta_fast, beta_slow, attention_factor, mscale, mscale_all_dim; // YaRN's, of which the last three may be 0
    bool truncate;
} RopeScaling;

// The parts of a model that --freeze can name.
typedef enum {
    EMBEDDING_PART,
    ATTENTION_PART,
    ROUTER_PART,
    EXPERTS_PART,
    MLP_PART,
    NORMS_PART,
    HEAD_PART,
    NUM_PARTS
} ModelPart;
#define MODEL_PARTS "embedding|attention|router|experts|mlp|norms|head"

// Which weights a run trains, and how. It is all zero if AdamW trains all of them.
typedef struct {
    bool frozen[NUM_PARTS];
    bool adapted[NUM_PARTS]; // LoRA gives these parts' matrices adapters
    size_t lora_rank;
    double lora_alpha;
    bool keeps_bf16; // the frozen matrices came in bf16, and stay so
    bool muon;       // Muon updates the matrices of attention and the MLPs
} Tuning;

typedef struct {
    // Each of these has a flag, which moe/model/model_flags.inc describes.
    int family; // its row in moe/model/families.h
    size_t layers, dim, heads, kv_heads, head_dim, vocab;
    bool tie_embeddings;
    QkNorm qk_norm;
    bool qkv_bias;
    double rope_theta, rotary_fraction;
    size_t kv_rank, q_rank, rope_dim, v_dim;           // all 0 without latent attention
    size_t experts, top_k, expert_dim, shared_experts; // all 0 in a dense model
    bool shared_gate;
    size_t dense_layers, dense_dim; // the leading layers, whose MLP has no router
    RouterScores router;
    bool renormalize;
    double routed_scale;
    size_t expert_groups, top_groups;

    // A family or --bias-rate sets this. Each expert then has a bias that sways the router's choice, but not the gates.
    bool selection_bias;

    // Only a config.json sets these.
    double norm_eps;
    RopeScaling rope_scaling;
    bool rope_interleaved; // latent attention's matrices give each of RoPE's pairs as two adjacent channels
    size_t shared_dim;     // the shared MLP's width, if that is no whole number of experts; or 0
    size_t window;         // a sliding window, or 0. No sequence may be longer, so it never hides a key.

    // Granite's four multipliers.
    double embedding_scale; // multiplies the embedding, but not a head that is tied to it
    double attention_scale; // multiplies the scores in place of 1 / sqrt(D), unless it is 0
    double residual_scale;  // multiplies what attention and the MLPs add to the residual stream
    double logit_divisor;

    // These do not change what the model computes.
    Tuning tuning;
    int type;                 // the row in moe/checkpoint/model_types.h that it was read as, or 0
    size_t max_positions;     // the longest sequence that the weights were trained on
    size_t prediction_layers; // for multi-token prediction, which its files have after the layers that we read
} Config;

#define LATENT_EPS 1e-6f // of latent attention's two norms, as in transformers

// Sets each factor and count of groups that is still 0 to 1, so that a Config need name only what is special about it.
static inline Config with_neutral_values(Config c) {
    double *factors[] = {&c.rotary_fraction, &c.routed_scale, &c.embedding_scale, &c.residual_scale, &c.logit_divisor};
    for (size_t i = 0; i < LENGTH(factors); i++)
        if (*factors[i] == 0) *factors[i] = 1;
    c.expert_groups = max_size(c.expert_groups, 1);
    c.top_groups = max_size(c.top_groups, 1);
    return c;
}

// Gives neutral values to the settings that this model has no use for, so that equal models have equal configs.
static inline Config without_unused_settings(Config c) {
    if (!c.experts) {
        c.dense_layers = c.layers;
        c.top_k = c.expert_dim = 0;
        c.router = SOFTMAX_SCORES;
        c.renormalize = c.selection_bias = false;
        c.routed_scale = 1;
        c.expert_groups = c.top_groups = 1;
    }
    if (!c.dense_layers) c.dense_dim = 0;
    if (!c.shared_experts) c.shared_gate = false;
    if (c.kv_rank) c.rotary_fraction = 1;
    if (!c.kv_rank) {
        c.q_rank = c.rope_dim = c.v_dim = 0;
        c.rope_interleaved = false;
    }
    return c;
}

// ---------------------------------------------------------------------------------------------------------------------
// Widths

// The size of one head of q or k, and of one head of v. Both are head_dim, except under latent attention.
static inline size_t qk_head_dim(const Config *c) { return c->head_dim + c->rope_dim; }
static inline size_t v_head_dim(const Config *c) { return c->v_dim ? c->v_dim : c->head_dim; }

static inline size_t q_width(const Config *c) { return c->heads * qk_head_dim(c); }
static inline size_t k_width(const Config *c) { return c->kv_heads * qk_head_dim(c); }
static inline size_t v_width(const Config *c) { return c->kv_heads * v_head_dim(c); }
static inline size_t qkv_width(const Config *c) { return q_width(c) + k_width(c) + v_width(c); }
static inline size_t attended_width(const Config *c) { return c->heads * v_head_dim(c); }

// What latent attention expands its latent vector to: each head's unrotated part of k, and its v.
static inline size_t expanded_width(const Config *c) { return c->kv_heads * (c->head_dim + v_head_dim(c)); }

// How many channels of q or k, a projection `width` wide, are normalised together.
static inline size_t qk_norm_width(const Config *c, size_t width) {
    return c->qk_norm == QK_NORM_WHOLE ? width : qk_head_dim(c);
}

static inline bool is_moe_layer(const Config *c, size_t layer) { return layer >= c->dense_layers; }
static inline size_t moe_layers(const Config *c) { return c->layers - c->dense_layers; }

static inline size_t shared_width(const Config *c) {
    return c->shared_dim ? c->shared_dim : c->shared_experts * c->expert_dim;
}

// The width of the MLP that every token meets: a dense layer's own, or the shared experts side by side.
static inline size_t mlp_width(const Config *c, size_t layer) {
    return is_moe_layer(c, layer) ? shared_width(c) : c->dense_dim;
}

static inline size_t widest_mlp(const Config *c) { return max_size(mlp_width(c, 0), mlp_width(c, c->layers - 1)); }

// ---------------------------------------------------------------------------------------------------------------------
// FLOPs per token

// Each weight that a token meets costs one multiply-add forward, one for the gradient of the input, and unless it is
// frozen, one for its own gradient. An adapter is two more matrices.
static inline size_t matrix_flops(const Config *c, ModelPart part, size_t inputs, size_t outputs) {
    const size_t adapter = c->tuning.adapted[part] && inputs && outputs ? c->tuning.lora_rank * (inputs + outputs) : 0;
    return (c->tuning.frozen[part] ? 4 : 6) * inputs * outputs + 6 * adapter;
}

// Variant: latent attention's matrices, which take the place of those of q, k and v.
static inline size_t latent_flops(const Config *c) {
    return matrix_flops(c, ATTENTION_PART, c->dim, c->q_rank) +
           matrix_flops(c, ATTENTION_PART, c->q_rank ? c->q_rank : c->dim, q_width(c)) +
           matrix_flops(c, ATTENTION_PART, c->dim, c->kv_rank + c->rope_dim) +
           matrix_flops(c, ATTENTION_PART, c->kv_rank, expanded_width(c));
}

static inline size_t projection_flops(const Config *c) {
    const size_t out = matrix_flops(c, ATTENTION_PART, attended_width(c), c->dim);
    if (c->kv_rank) return latent_flops(c) + out;
    return matrix_flops(c, ATTENTION_PART, c->dim, q_width(c)) + matrix_flops(c, ATTENTION_PART, c->dim, k_width(c)) +
           matrix_flops(c, ATTENTION_PART, c->dim, v_width(c)) + out;
}

static inline size_t head_flops(const Config *c) { return matrix_flops(c, HEAD_PART, c->dim, c->vocab); }

static inline size_t weight_flops(const Config *c) {
    const size_t C = c->dim, H = c->expert_dim;
    const size_t expert = matrix_flops(c, EXPERTS_PART, C, 2 * H) + matrix_flops(c, EXPERTS_PART, H, C);
    const size_t shared_gate = c->shared_gate ? (c->tuning.frozen[MLP_PART] ? 4 : 6) * C : 0;
    size_t flops =
        head_flops(c) + moe_layers(c) * (matrix_flops(c, ROUTER_PART, C, c->experts) + c->top_k * expert + shared_gate);
    for (size_t layer = 0; layer < c->layers; layer++)
        flops += projection_flops(c) + 3 * matrix_flops(c, MLP_PART, C, mlp_width(c, layer));
    return flops;
}

// The scores and the weighted sum are two products, over the half of the sequence that a token sees on average. This is
// one layer's forward pass.
static inline size_t attention_forward_flops(const Config *c, size_t seq_len) {
    return (q_width(c) + attended_width(c)) * seq_len;
}

static inline size_t attention_flops(const Config *c, size_t seq_len) {
    return 3 * c->layers * attention_forward_flops(c, seq_len);
}

static inline size_t flops_per_token(const Config *c, size_t seq_len) {
    return weight_flops(c) + attention_flops(c, seq_len);
}
