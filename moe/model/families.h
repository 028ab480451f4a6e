// The model families. A family is one row: what it fixes in the model, its defaults for training, and the transformers
// model types that it is saved as and read from. The choices of --family, their part of --help, the flags that a family
// refuses, the keys of its config.json and the tests' lists all follow from that row.
#pragma once
#include "moe/base/base.h"
#include "moe/model/config.h"

// The keys of config.json that differ from type to type. NULL means that the type cannot express the setting.
typedef struct {
    const char *experts, *expert_dim;
    const char *renormalize, *routed_scale, *qk_norm;
    const char *shared_experts, *shared_width;   // a type gives either their number or their total width
    const char *dense_layers, *dense_layer_list; // a type gives either their number or a list of them
    const char *aux_loss;
} ConfigKeys;

// In moe/model/model_flags.inc, this marks a flag that is saved under one of the keys above.
#define BY_MODEL_TYPE ""

// What transformers assumes when a key is absent.
typedef struct {
    double rope_theta, norm_eps;
    size_t kv_heads; // 0 means as many as there are query heads
    size_t head_dim; // 0 means dim / heads
    size_t shared_experts, dense_layers;
    bool renormalize;
    bool partial_rotary; // RoPE rotates only half of each head
} AssumedValues;

// A "model_type" of transformers. A dense type is one without `key.experts`.
typedef struct {
    const char *name, *architecture;
    ConfigKeys key;
    AssumedValues assumed;
    const char *constants[4][2]; // further keys that we write, each with its value as JSON
    const char *renames[4][2];   // replacements, made in order, in the tensor table's names
    bool heads_make_dim;         // it needs heads x head_dim to equal dim
    bool heads_divide_dim;       // it needs dim to be a multiple of the heads
    bool has_sliding_window;     // its "sliding_window" counts even without "use_sliding_window"
    bool top_1_keeps_its_score;  // it ignores its renormalising key when a token has one expert
    bool has_idle_tensors;       // it has biases and a gate that we lack: see moe/checkpoint/hf_weights.h
} ModelType;

enum { MAX_MODEL_TYPES = 2 };

typedef struct {
    const char *name;
    QkNorm qk_norm;
    bool renormalize, sigmoid_scores, selection_bias;
    double aux_loss, bias_rate;       // the defaults of these flags
    ModelType types[MAX_MODEL_TYPES]; // a model is saved as the first that fits it, and can be read from any
} Family;

// clang-format off
static const Family families[] = {
    {.name = "qwen3_moe", .qk_norm = QK_NORM_HEAD, .renormalize = true, .aux_loss = 1e-2,
     .types = {{.name = "qwen3_moe", .architecture = "Qwen3MoeForCausalLM",
                .key = {.experts = "num_experts", .expert_dim = "moe_intermediate_size",
                        .renormalize = "norm_topk_prob", .dense_layer_list = "mlp_only_layers",
                        .aux_loss = "router_aux_loss_coef"},
                .assumed = {.rope_theta = 1e4, .norm_eps = 1e-6, .kv_heads = 4},
                .constants = {{"decoder_sparse_step", "1"}}},
               {.name = "qwen3", .architecture = "Qwen3ForCausalLM",
                .assumed = {.rope_theta = 1e4, .norm_eps = 1e-6, .kv_heads = 32, .head_dim = 128}}}},

    {.name = "mixtral", .renormalize = true, .aux_loss = 1e-2,
     .types = {{.name = "mixtral", .architecture = "MixtralForCausalLM",
                .key = {.experts = "num_local_experts", .expert_dim = "intermediate_size",
                        .aux_loss = "router_aux_loss_coef"},
                .assumed = {.rope_theta = 1e6, .norm_eps = 1e-5, .kv_heads = 8},
                .constants = {{"sliding_window", "null"}},
                .renames = {{"mlp.", "block_sparse_moe."}, {"gate_proj", "w1"}, {"down_proj", "w2"}, {"up_proj", "w3"}},
                .has_sliding_window = true},
               {.name = "llama", .architecture = "LlamaForCausalLM",
                .assumed = {.rope_theta = 1e4, .norm_eps = 1e-6},
                .heads_divide_dim = true}}},

    {.name = "olmoe", .qk_norm = QK_NORM_WHOLE, .aux_loss = 1e-2,
     .types = {{.name = "olmoe", .architecture = "OlmoeForCausalLM",
                .key = {.experts = "num_experts", .expert_dim = "intermediate_size",
                        .renormalize = "norm_topk_prob", .aux_loss = "router_aux_loss_coef"},
                .assumed = {.rope_theta = 1e4, .norm_eps = 1e-5},
                .heads_make_dim = true}}},

    // transformers has no class for the type "deepseek", so DeepSeekMoE is saved as a qwen2_moe.
    {.name = "deepseek_moe", .aux_loss = 1e-2,
     .types = {{.name = "qwen2_moe", .architecture = "Qwen2MoeForCausalLM",
                .key = {.experts = "num_experts", .expert_dim = "moe_intermediate_size",
                        .renormalize = "norm_topk_prob", .shared_width = "shared_expert_intermediate_size",
                        .dense_layer_list = "mlp_only_layers", .aux_loss = "router_aux_loss_coef"},
                .assumed = {.rope_theta = 1e4, .norm_eps = 1e-6, .kv_heads = 16},
                .constants = {{"decoder_sparse_step", "1"}},
                .renames = {{"shared_experts.", "shared_expert."}},
                .has_idle_tensors = true},
               {.name = "deepseek", .architecture = "DeepseekForCausalLM",
                .key = {.experts = "n_routed_experts", .expert_dim = "moe_intermediate_size",
                        .renormalize = "norm_topk_prob", .shared_experts = "n_shared_experts",
                        .dense_layers = "first_k_dense_replace"},
                .assumed = {.rope_theta = 1e4, .norm_eps = 1e-6, .kv_heads = 32},
                .top_1_keeps_its_score = true}}},

    // It has the router of DeepSeek-V3, whose selection bias does most of the balancing.
    {.name = "glm4_moe", .renormalize = true, .sigmoid_scores = true, .selection_bias = true,
     .aux_loss = 1e-4, .bias_rate = 1e-3,
     .types = {{.name = "glm4_moe", .architecture = "Glm4MoeForCausalLM",
                .key = {.experts = "n_routed_experts", .expert_dim = "moe_intermediate_size",
                        .renormalize = "norm_topk_prob", .routed_scale = "routed_scaling_factor",
                        .qk_norm = "use_qk_norm", .shared_experts = "n_shared_experts",
                        .dense_layers = "first_k_dense_replace"},
                .assumed = {.rope_theta = 1e4, .norm_eps = 1e-5, .kv_heads = 8, .shared_experts = 1,
                            .dense_layers = 1, .renormalize = true, .partial_rotary = true},
                .constants = {{"n_group", "1"}, {"topk_group", "1"}, {"partial_rotary_factor", "1.0"},
                              {"num_nextn_predict_layers", "0"}}}}},
};
// clang-format on

enum { NUM_FAMILIES = LENGTH(families) };

#define FOR_MODEL_TYPES(t, family) \
    for (const ModelType *(t) = (family)->types; (t) < (family)->types + MAX_MODEL_TYPES && (t)->name; (t)++)

// ---------------------------------------------------------------------------------------------------------------------
// What a family can be. Its model types decide that, since every model must load in transformers.

static inline const ModelType *first_type(const Family *family, bool with_experts) {
    FOR_MODEL_TYPES(type, family)
        if ((type->key.experts != NULL) == with_experts) return type;
    return NULL;
}

static inline const ModelType *saved_type(const Config *c) { return first_type(&families[c->family], c->experts > 0); }

static inline bool has_dense_model(const Family *f) { return first_type(f, false) != NULL; }
static inline bool has_shared_experts(const Family *f) {
    return f->types[0].key.shared_experts || f->types[0].key.shared_width;
}
static inline bool has_dense_layers(const Family *f) {
    return f->types[0].key.dense_layers || f->types[0].key.dense_layer_list;
}
static inline bool has_routed_scale(const Family *f) { return f->types[0].key.routed_scale != NULL; }

// Sets all that the config's family fixes.
static inline void apply_family(Config *c) {
    const Family *family = &families[c->family];
    assert(family->sigmoid_scores || !family->selection_bias); // the routers add the bias to sigmoid scores only
    c->qk_norm = family->qk_norm;
    c->renormalize = family->renormalize;
    c->sigmoid_scores = family->sigmoid_scores;
    c->selection_bias = family->selection_bias;
    c->shared_tensors = has_shared_experts(family);
}

// ---------------------------------------------------------------------------------------------------------------------
// Names

// The choices of --family, as "a|b|c".
static inline Text family_choices(void) {
    Text choices = text("%s", families[0].name);
    for (size_t i = 1; i < NUM_FAMILIES; i++) choices = text("%s|%s", choices.s, families[i].name);
    return choices;
}

// Describes a family in one line of --help.
static inline Text describe_family(const Family *f) {
    static const char *const qk_norms[] = {
        [QK_NORM_NONE] = "", [QK_NORM_HEAD] = ", QK-norm by head", [QK_NORM_WHOLE] = ", QK-norm over all heads"};
    const Text flags =
        text("%s%s%s%s%s", has_dense_model(f) ? " --experts=0" : "", has_shared_experts(f) ? " --shared-experts" : "",
             has_dense_layers(f) ? " --dense-layers" : "", has_routed_scale(f) ? " --routed-scale" : "",
             f->selection_bias ? text(" --bias-rate [%g]", f->bias_rate).s : "");
    return text("%s router%s%s; takes%s --aux-loss [%g]", f->sigmoid_scores ? "sigmoid" : "softmax",
                f->renormalize ? ", renormalised" : "", qk_norms[f->qk_norm], flags.s, f->aux_loss);
}
