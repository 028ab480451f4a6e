// The tensor table: every parameter is declared here once, for the model, the optimiser and checkpoints alike.
#pragma once
#include "config.h"

typedef enum { OUTER, PER_LAYER, PER_EXPERT } Place;

typedef enum {
    MATRIX,     // starts random, and decays
    EMBEDDING,  // a matrix that starts at variance 1, unless it is the head too
    PROJECTION, // a matrix that writes to the residual stream, so it starts smaller in a deeper model
    ROUTER,     // a matrix that stays in fp32 on a GPU, as the vectors do
    GAIN,       // a vector that starts at 1 and does not decay
    BIAS,       // a vector that starts at 0 and has no gradient
} Role;

// A tensor is one or more matrices (rows, cols), stacked so that one GEMM serves them. Each has its Hugging Face name,
// in which * stands for the expert. A new parameter is one new row.
// clang-format off
#define PARAMETERS(X)                                                                                             \
    /* name        place       present if  role        cols   {name, rows} of each matrix */                      \
    X(embedding,   OUTER,      true,       EMBEDDING,  C,     {"model.embed_tokens.weight", V})                   \
    X(attn_norm,   PER_LAYER,  true,       GAIN,       1,     {"input_layernorm.weight", C})                      \
    X(qkv,         PER_LAYER,  true,       MATRIX,     C,     {"self_attn.q_proj.weight", Q},                     \
                                                              {"self_attn.k_proj.weight", KV},                    \
                                                              {"self_attn.v_proj.weight", KV})                    \
    X(qk_norm,     PER_LAYER,  c->qk_norm, GAIN,       1,     {"self_attn.q_norm.weight", qk_norm_width(c, Q)},   \
                                                              {"self_attn.k_norm.weight", qk_norm_width(c, KV)})  \
    X(attn_out,    PER_LAYER,  true,       PROJECTION, Q,     {"self_attn.o_proj.weight", C})                     \
    X(mlp_norm,    PER_LAYER,  true,       GAIN,       1,     {"post_attention_layernorm.weight", C})             \
    X(mlp_up,      PER_LAYER,  mlp,        MATRIX,     C,     {"mlp.*gate_proj.weight", M},                       \
                                                              {"mlp.*up_proj.weight", M})                         \
    X(mlp_down,    PER_LAYER,  mlp,        PROJECTION, M,     {"mlp.*down_proj.weight", C})                       \
    X(router,      PER_LAYER,  moe,        ROUTER,     C,     {"mlp.gate.weight", E})                             \
    X(router_bias, PER_LAYER,  biased,     BIAS,       1,     {"mlp.gate.e_score_correction_bias", E})            \
    X(expert_up,   PER_EXPERT, moe,        MATRIX,     C,     {"mlp.*gate_proj.weight", H},                       \
                                                              {"mlp.*up_proj.weight", H})                         \
    X(expert_down, PER_EXPERT, moe,        PROJECTION, H,     {"mlp.*down_proj.weight", C})                       \
    X(final_norm,  OUTER,      true,       GAIN,       1,     {"model.norm.weight", C})                           \
    X(head,        OUTER,      untied,     MATRIX,     C,     {"lm_head.weight", V})
// clang-format on

#define AS_FIELD(name, ...) float *name;
typedef struct {
    PARAMETERS(AS_FIELD) // NULL where a layer has no such tensor
} Weights;

enum { MAX_PARTS = 3 };
typedef struct {
    const char *name;
    size_t field; // its offset in Weights
    Place place;
    bool present;
    Role role;
    size_t cols;
    struct {
        const char *name;
        size_t rows;
    } parts[MAX_PARTS];
    size_t layer;       // `layers` for an outer tensor
    size_t count, size; // experts (or 1), and the elements of them all
    size_t index;       // in the table
} Tensor;

typedef struct {
    Tensor *at;
    size_t count, params, active_params;
} Tensors;

#define AS_TENSOR(name, place, present, role, cols, ...) \
    {#name, offsetof(Weights, name), place, (bool)(present), role, cols, {__VA_ARGS__}, layer, 0, 0, 0},

static inline Tensors list_tensors(const Config *c) {
    size_t V = c->vocab, C = c->dim, Q = q_width(c), KV = kv_width(c), E = c->experts, H = c->expert_dim;
    Tensors list = {(Tensor *)allocate((c->layers + 1) * sizeof(Weights) / sizeof(float *), sizeof(Tensor)), 0, 0, 0};
    for (size_t layer = 0; layer <= c->layers; layer++) {
        size_t M = mlp_width(c, layer);
        bool moe = is_moe_layer(c, layer), mlp = !moe || families[c->family].has_shared_experts;
        bool biased = moe && families[c->family].sigmoid, untied = !c->tie_embeddings;
        const Tensor table[] = {PARAMETERS(AS_TENSOR)};
        for (size_t i = 0; i < LENGTH(table); i++) {
            Tensor t = table[i];
            if (!t.present || (t.place == OUTER) != (layer == c->layers)) continue;
            t.count = t.place == PER_EXPERT ? E : 1;
            for (size_t part = 0; part < MAX_PARTS; part++) t.size += t.count * t.parts[part].rows * t.cols;
            t.index = list.count;
            list.at[list.count++] = t;
            if (t.role == BIAS) continue;
            list.params += t.size;
            list.active_params += t.place == PER_EXPERT ? t.size / t.count * c->top_k : t.size;
        }
    }
    return list;
}

static inline bool is_matrix(const Tensor *t) { return t->role != GAIN && t->role != BIAS; }
static inline bool stays_fp32(const Tensor *t) { return t->role == ROUTER || !is_matrix(t); }
static inline float **tensor_in(Weights *weights, const Tensor *t) { return (float **)((char *)weights + t->field); }

// Fresh values for `count` elements from `first`. They depend on the seed, the tensor and the element alone.
// The variance 2 / (5 dim) is Nguyen and Salazar's, and the scaling by depth GPT-2's. An embedding that small would
// drown in attention's output, which at first is alike for all tokens, and the routers would start out collapsed.
static inline void initial_values(float *out, const Config *c, const Tensor *t, size_t first, size_t count,
                                  uint64_t seed) {
    uint64_t key = random_bits(random_key(seed, t->name), t->layer);
    float deviation = (float)sqrt(0.4 / (double)(c->dim * (t->role == PROJECTION ? 2 * c->layers : 1)));
    if (t->role == EMBEDDING && !c->tie_embeddings) deviation = 1;
#pragma omp parallel for
    for (size_t i = 0; i < count; i++)
        out[i] = is_matrix(t) ? deviation * random_normal(key, first + i) : t->role == GAIN ? 1.f : 0.f;
}
