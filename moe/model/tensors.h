// The tensor table: every parameter is declared here once, for both models, the optimiser, sharding and checkpoints.
#pragma once
#include "moe/base/base.h"
#include "moe/model/config.h"
#include "moe/model/optimizer.h"

// How many copies a model has: one outside the layers, one in each layer, or one in each expert of each layer.
typedef enum { OUTER, PER_LAYER, PER_EXPERT } Place;

// The values that a tensor starts with. initial_values has the formulas.
typedef enum {
    NORMAL,
    DEPTH_SCALED, // smaller in a deeper model, for a matrix that writes to the residual stream
    UNIT_NORMAL,  // of variance 1, for the embedding
    ONES,
    ZEROS,
    FAN_IN_SCALED, // as torch.nn.Linear's, for LoRA's A
} Init;

// What a GPU computes with. The master weights, and all that the CPU has, are always fp32.
typedef enum { IN_BF16, IN_FP32 } Precision;

// What changes a tensor in training.
typedef enum {
    ADAMW,          // from its gradient
    MUON,           // likewise; under --optimizer muon, it replaces ADAMW in the layers' tensors that are IN_BF16
    LOAD_BALANCING, // update_selection_bias in train_moe.c, from the experts' loads; it has no gradient or moments
    FROZEN,         // nothing, under --freeze or --lora; it has neither, and is in no bucket
} Updater;

// A tensor is a row of the table, or under --lora one of the two that follow such a tensor as its adapter.
typedef enum { BASE, LORA_A, LORA_B } Role;

enum { VECTOR = 0 }; // in the column `cols`: the tensor has one dimension

// A tensor is one or more matrices of shape (rows, cols), stacked so that one GEMM serves them all. Each matrix has its
// Hugging Face name, in which * becomes "experts.N." for a routed expert, "shared_experts." for the MLP of an MoE
// layer, and nothing in a dense layer. A row may use the config c, and what list_tensors defines:
//   V vocabulary   C channels   Q, K, U the widths of all heads of q, of k and of v   A that of attention's output
//   E experts      H an expert's width   M the width of the MLP that every token meets
// clang-format off
#define PARAMETERS(X)                                                                                            \
    /* name        place       present if  start         decay  precision  updated by      cols                  \
                   {name, rows} of each matrix */                                                                \
    X(embedding,   OUTER,      true,       UNIT_NORMAL,  true,  IN_BF16,   ADAMW,          C,                    \
                   {"model.embed_tokens.weight", V})                                                             \
    X(attn_norm,   PER_LAYER,  true,       ONES,         false, IN_FP32,   ADAMW,          VECTOR,               \
                   {"input_layernorm.weight", C})                                                                \
    X(qkv,         PER_LAYER,  !latent,    NORMAL,       true,  IN_BF16,   ADAMW,          C,                    \
                   {"self_attn.q_proj.weight", Q}, {"self_attn.k_proj.weight", K},                               \
                   {"self_attn.v_proj.weight", U})                                                               \
    X(qk_norm,     PER_LAYER,  c->qk_norm, ONES,         false, IN_FP32,   ADAMW,          VECTOR,               \
                   {"self_attn.q_norm.weight", qk_norm_width(c, Q)},                                             \
                   {"self_attn.k_norm.weight", qk_norm_width(c, K)})                                             \
    X(attn_out,    PER_LAYER,  true,       DEPTH_SCALED, true,  IN_BF16,   ADAMW,          A,                    \
                   {"self_attn.o_proj.weight", C})                                                               \
    X(mlp_norm,    PER_LAYER,  true,       ONES,         false, IN_FP32,   ADAMW,          VECTOR,               \
                   {"post_attention_layernorm.weight", C})                                                       \
    X(mlp_up,      PER_LAYER,  mlp,        NORMAL,       true,  IN_BF16,   ADAMW,          C,                    \
                   {"mlp.*gate_proj.weight", M}, {"mlp.*up_proj.weight", M})                                     \
    X(mlp_down,    PER_LAYER,  mlp,        DEPTH_SCALED, true,  IN_BF16,   ADAMW,          M,                    \
                   {"mlp.*down_proj.weight", C})                                                                 \
    X(router,      PER_LAYER,  moe,        NORMAL,       true,  IN_FP32,   ADAMW,          C,                    \
                   {"mlp.gate.weight", E})                                                                       \
    X(router_bias, PER_LAYER,  biased,     ZEROS,        false, IN_FP32,   LOAD_BALANCING, VECTOR,               \
                   {"mlp.gate.e_score_correction_bias", E})                                                      \
    X(expert_up,   PER_EXPERT, moe,        NORMAL,       true,  IN_BF16,   ADAMW,          C,                    \
                   {"mlp.*gate_proj.weight", H}, {"mlp.*up_proj.weight", H})                                     \
    X(expert_down, PER_EXPERT, moe,        DEPTH_SCALED, true,  IN_BF16,   ADAMW,          H,                    \
                   {"mlp.*down_proj.weight", C})                                                                 \
    X(final_norm,  OUTER,      true,       ONES,         false, IN_FP32,   ADAMW,          VECTOR,               \
                   {"model.norm.weight", C})                                                                     \
    X(head,        OUTER,      untied,     NORMAL,       true,  IN_BF16,   ADAMW,          C,                    \
                   {"lm_head.weight", V})                                                                        \
    /* The default model has none of the rest. The last six replace qkv under latent attention. */               \
    X(qkv_bias,    PER_LAYER,  c->qkv_bias, ZEROS,       false, IN_FP32,   ADAMW,          VECTOR,               \
                   {"self_attn.q_proj.bias", Q}, {"self_attn.k_proj.bias", K}, {"self_attn.v_proj.bias", U})     \
    X(shared_gate, PER_LAYER,  gated,      NORMAL,       true,  IN_FP32,   ADAMW,          C,                    \
                   {"mlp.shared_expert_gate.weight", 1})                                                         \
    X(q_down,      PER_LAYER,  c->q_rank,  NORMAL,       true,  IN_BF16,   ADAMW,          C,                    \
                   {"self_attn.q_a_proj.weight", c->q_rank})                                                     \
    X(q_down_norm, PER_LAYER,  c->q_rank,  ONES,         false, IN_FP32,   ADAMW,          VECTOR,               \
                   {"self_attn.q_a_layernorm.weight", c->q_rank})                                                \
    X(q_up,        PER_LAYER,  latent,     NORMAL,       true,  IN_BF16,   ADAMW,          q_input,              \
                   {c->q_rank ? "self_attn.q_b_proj.weight" : "self_attn.q_proj.weight", Q})                     \
    X(kv_down,     PER_LAYER,  latent,     NORMAL,       true,  IN_BF16,   ADAMW,          C,                    \
                   {"self_attn.kv_a_proj_with_mqa.weight", c->kv_rank + c->rope_dim})                            \
    X(kv_down_norm, PER_LAYER, latent,     ONES,         false, IN_FP32,   ADAMW,          VECTOR,               \
                   {"self_attn.kv_a_layernorm.weight", c->kv_rank})                                              \
    X(kv_up,       PER_LAYER,  latent,     NORMAL,       true,  IN_BF16,   ADAMW,          c->kv_rank,           \
                   {"self_attn.kv_b_proj.weight", expanded_width(c)})
// clang-format on

// A pointer for each row of the table, as in w.router. It is NULL where a layer has no such tensor.
#define AS_FIELD(name, ...) float *name;
typedef struct {
    PARAMETERS(AS_FIELD)
} Weights;

// ---------------------------------------------------------------------------------------------------------------------
// The table, filled in for one model

enum { MAX_PARTS = 3 };

typedef struct {
    // These come from its row.
    const char *name;
    size_t field; // its offset in Weights
    bool is_vector;
    Place place;
    bool present;
    Init init;
    bool decay;
    Precision precision;
    Updater updater;
    size_t cols; // 1 for a vector
    struct {
        const char *name;
        size_t rows;
    } parts[MAX_PARTS];

    size_t layer; // for an OUTER tensor, the number of layers
    size_t count; // of experts, or 1
    size_t size;  // elements, in all experts together
    size_t index; // in the list of tensors

    // These serve --freeze and --lora.
    Role role;
    bool has_adapter;    // the next two tensors are its LORA_A and LORA_B
    bool stored_in_bf16; // it is frozen, and has no fp32 values anywhere
} Tensor;

typedef struct {
    Tensor *at;
    size_t count;
    size_t params, active_params; // of the model without any adapters, and those of them that one token meets
    size_t trained_params;        // that the optimiser updates, with the adapters
} Tensors;

// NOLINTNEXTLINE(bugprone-macro-parentheses): t is the name of the variable that it declares
#define FOR_TENSORS(t, tensors) for (const Tensor *t = (tensors).at; t < (tensors).at + (tensors).count; t++)

// Whether a tensor is of one row of the table, as in IS_TENSOR(t, router).
#define IS_TENSOR(t, name) ((t)->field == offsetof(Weights, name) && (t)->role == BASE)

// VECTOR is told from a width of 0 by its spelling, since the row of a tensor that is not present may have one.
#define AS_TENSOR(name, place, present, init, decay, precision, updater, cols, ...) \
    {#name,                                                                         \
     offsetof(Weights, name),                                                       \
     equal(#cols, "VECTOR"),                                                        \
     place,                                                                         \
     (bool)(present),                                                               \
     init,                                                                          \
     decay,                                                                         \
     precision,                                                                     \
     updater,                                                                       \
     cols,                                                                          \
     {__VA_ARGS__}},

static inline bool is_optimized(const Tensor *t) { return t->updater == ADAMW || t->updater == MUON; }

static inline bool has_state(const Tensor *t, State state) {
    return state == WEIGHTS || (state == ADAM_V ? t->updater == ADAMW : is_optimized(t));
}

static inline void append_tensor(Tensors *list, Tensor t, const Config *c) {
    if (c->tuning.muon && t.updater == ADAMW && t.precision == IN_BF16 && t.place != OUTER) t.updater = MUON;
    t.size = 0;
    for (size_t part = 0; part < MAX_PARTS; part++) t.size += t.count * t.parts[part].rows * t.cols;
    t.index = list->count;
    list->at[list->count++] = t;
    if (is_optimized(&t)) list->trained_params += t.size;
    if (t.role != BASE || IS_TENSOR(&t, router_bias)) return;
    list->params += t.size;
    list->active_params += t.place == PER_EXPERT ? t.size / t.count * c->top_k : t.size;
}

// ---------------------------------------------------------------------------------------------------------------------
// Variant: --freeze and --lora

// A tensor's part follows from its name, so a new row needs no column for it.
static inline ModelPart part_of(const Tensor *t) {
    const char *name = t->parts[0].name;
    if (strstr(name, "norm")) return NORMS_PART;
    if (t->place == OUTER) return IS_TENSOR(t, head) ? HEAD_PART : EMBEDDING_PART;
    if (t->place == PER_EXPERT) return EXPERTS_PART;
    return starts_with(name, "self_attn.") ? ATTENTION_PART : starts_with(name, "mlp.gate.") ? ROUTER_PART : MLP_PART;
}

// Each of a tensor's matrices gets its own A and B. But transformers keeps an expert's gate_proj and up_proj as one
// matrix, so in PEFT and here they share one adapter.
static inline void append_frozen(Tensors *list, Tensor t, const Config *c) {
    const Tuning *tuning = &c->tuning;
    const bool is_large_matrix = t.precision == IN_BF16;
    t.updater = FROZEN;
    t.stored_in_bf16 = is_large_matrix && tuning->keeps_bf16;
    t.has_adapter = is_large_matrix && tuning->adapted[part_of(&t)];
    append_tensor(list, t, c);
    if (!t.has_adapter) return;

    t.updater = ADAMW;
    t.stored_in_bf16 = t.has_adapter = false;
    if (t.place == PER_EXPERT) {
        t.parts[0].rows += t.parts[1].rows;
        memset(&t.parts[1], 0, sizeof t.parts[1]);
    }
    Tensor a = t, b = t;
    a.role = LORA_A;
    a.init = FAN_IN_SCALED;
    for (size_t part = 0; part < MAX_PARTS && a.parts[part].name; part++) a.parts[part].rows = tuning->lora_rank;
    b.role = LORA_B;
    b.init = ZEROS;
    b.cols = tuning->lora_rank;
    append_tensor(list, a, c);
    append_tensor(list, b, c);
}

// ---------------------------------------------------------------------------------------------------------------------
// The list of a model's tensors, layer by layer, with the OUTER ones last

static inline Tensors list_tensors(const Config *c) {
    const size_t V = c->vocab, C = c->dim, E = c->experts, H = c->expert_dim;
    const size_t Q = q_width(c), K = k_width(c), U = v_width(c), A = attended_width(c);
    const size_t q_input = c->q_rank ? c->q_rank : C;
    const bool latent = c->kv_rank > 0;
    const size_t table_rows = sizeof(Weights) / sizeof(float *);
    const size_t roles = c->tuning.lora_rank ? 3 : 1;
    Tensors list = {.at = (Tensor *)allocate((c->layers + 1) * table_rows * roles, sizeof(Tensor))};
    for (size_t layer = 0; layer <= c->layers; layer++) {
        const size_t M = mlp_width(c, layer);
        const bool moe = is_moe_layer(c, layer);
        const bool mlp = M > 0;
        const bool gated = moe && c->shared_gate;
        const bool biased = moe && c->selection_bias;
        const bool untied = !c->tie_embeddings;
        const Tensor table[] = {PARAMETERS(AS_TENSOR)};
        for (size_t i = 0; i < table_rows; i++) {
            Tensor t = table[i];
            assert(t.updater != LOAD_BALANCING || IS_TENSOR(&t, router_bias));
            if (!t.present || (t.place == OUTER) != (layer == c->layers)) continue;
            if (t.is_vector) t.cols = 1;
            t.layer = layer;
            t.count = t.place == PER_EXPERT ? E : 1;
            if (c->tuning.frozen[part_of(&t)]) append_frozen(&list, t, c);
            else append_tensor(&list, t, c);
        }
    }
    return list;
}

// Returns the address of a tensor's pointer among the weights.
static inline float **tensor_in(Weights *weights, const Tensor *t) { return (float **)((char *)weights + t->field); }

// ---------------------------------------------------------------------------------------------------------------------
// The matrices of a tensor, in the order in which they are stored: expert by expert, and within each, part by part

// A range of elements in a buffer, or in a tensor. Those of a tensor are counted as in the whole model, on every rank.
typedef struct {
    size_t first, count;
} Slice;

static inline Slice intersect(Slice a, Slice b) {
    const size_t first = max_size(a.first, b.first);
    const size_t end = min_size(a.first + a.count, b.first + b.count);
    return (Slice){.first = first, .count = end > first ? end - first : 0};
}

typedef struct {
    size_t expert, part;
    const char *name;
    size_t rows;
    Slice slice; // its place in the tensor
} TensorMatrix;

static inline TensorMatrix matrix_at(const Tensor *t, size_t expert, size_t part, size_t first) {
    const size_t rows = t->parts[part].rows;
    return (TensorMatrix){.expert = expert,
                          .part = part,
                          .name = t->parts[part].name,
                          .rows = rows,
                          .slice = {.first = first, .count = rows * t->cols}};
}

static inline TensorMatrix next_matrix(const Tensor *t, TensorMatrix m) {
    const size_t end = m.slice.first + m.slice.count;
    const bool has_next_part = m.part + 1 < MAX_PARTS && t->parts[m.part + 1].name;
    return has_next_part ? matrix_at(t, m.expert, m.part + 1, end) : matrix_at(t, m.expert + 1, 0, end);
}

// NOLINTNEXTLINE(bugprone-macro-parentheses): m is the name of the variable that it declares
#define FOR_MATRICES(m, t) for (TensorMatrix m = matrix_at(t, 0, 0, 0); m.expert < (t)->count; m = next_matrix(t, m))

// ---------------------------------------------------------------------------------------------------------------------
// Initial values

// Writes the values of `count` elements from `first`. They depend on the seed, the tensor and the element alone, so
// every layout of ranks starts from the same model.
//
// The variance 2 / (5 dim) is SmallInit (Nguyen and Salazar 2019, "Transformers without Tears"), and the scaling by
// depth is GPT-2's. An embedding that small would be swamped by attention's output, which at first is alike for all
// tokens, so the routers would start out collapsed. Hence it has variance 1, unless it serves as the head too.
static inline void initial_values(float *out, const Config *c, const Tensor *t, size_t first, size_t count,
                                  uint64_t seed) {
    const uint64_t key = random_bits(random_key(seed, t->name), t->layer);
    float deviation = (float)sqrt(0.4 / (double)(c->dim * (t->init == DEPTH_SCALED ? 2 * c->layers : 1)));
    if (t->init == UNIT_NORMAL && !c->tie_embeddings) deviation = 1;
    if (t->init == FAN_IN_SCALED) deviation = 1 / sqrtf(3 * (float)t->cols);
#pragma omp parallel for
    for (size_t i = 0; i < count; i++)
        out[i] = t->init == ONES ? 1.f : t->init == ZEROS ? 0.f : deviation * random_normal(key, first + i);
}
