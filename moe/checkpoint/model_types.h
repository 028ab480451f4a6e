// The "model_type"s of transformers that we read and write. A row says which fields of a Config the type has keys for,
// what it assumes for all the others, and how it names its tensors. Whether a type can express a model follows from
// that: see saved_type in moe/checkpoint/hf_config.h.
#pragma once
#include "moe/base/base.h"
#include "moe/model/config.h"

typedef struct {
    size_t field; // its offset in Config
    const char *key;
} ConfigKey;

typedef struct {
    const char *name;
    const char *architecture; // the class that loads it, or NULL if transformers has none and we only read it
    const char *family;
    Config assumed;     // what transformers takes if a key is absent. A kv_heads or head_dim of 0 follows from `heads`.
    ConfigKey keys[16]; // beyond those that every type has
    bool states_aux_loss;
    const char *constants[4][2]; // further keys that we write, each with its value as JSON

    bool heads_make_dim;        // it needs heads x head_dim to equal dim
    bool heads_divide_dim;      // it needs dim to be a multiple of the heads
    bool even_latent_widths;    // it needs an even kv_rank and head_dim, to view what follows them as complex numbers
    bool top_1_keeps_its_score; // it ignores its renormalising key when a token has one expert
    bool states_topk_method;    // it ignores its groups unless "topk_method" asks for them

    const char *renames[4][2];   // replacements, made in order, in the tensor table's names
    const char *stacked[2];      // the names of a layer's expert_up and expert_down, if it stores those whole
    bool always_has_shared_mlp;  // without shared experts, it has empty tensors for them
    bool always_has_shared_gate; // these two have constants where the model has no such weights:
    bool always_has_qkv_bias;    // see moe/checkpoint/hf_weights.h
} ModelType;

// Our own type can express every model. Its keys are the flags' names, and moe/checkpoint/modeling_train_moe.py is its
// class.
enum { OWN_TYPE = 0 };
#define MODELING_FILE "modeling_train_moe.py"
#define FAMILY_KEY "train_moe_family"

// clang-format off
#define KEY(field, key) {offsetof(Config, field), key}
#define TOP_K_KEY KEY(top_k, "num_experts_per_tok")
#define MIXTRAL_KEYS KEY(experts, "num_local_experts"), TOP_K_KEY, KEY(expert_dim, "intermediate_size")
#define QWEN_KEYS KEY(experts, "num_experts"), TOP_K_KEY, KEY(expert_dim, "moe_intermediate_size"), \
                  KEY(renormalize, "norm_topk_prob"), KEY(dense_layers, "mlp_only_layers")
#define DEEPSEEK_KEYS KEY(experts, "n_routed_experts"), TOP_K_KEY, KEY(expert_dim, "moe_intermediate_size"), \
                      KEY(shared_experts, "n_shared_experts")
#define GROUP_KEYS KEY(routed_scale, "routed_scaling_factor"), KEY(expert_groups, "n_group"), KEY(top_groups, "topk_group")
#define LATENT_KEYS KEY(kv_rank, "kv_lora_rank"), KEY(q_rank, "q_lora_rank"), KEY(head_dim, "qk_nope_head_dim"), \
                    KEY(rope_dim, "qk_rope_head_dim"), KEY(v_dim, "v_head_dim")
#define GRANITE_KEYS KEY(embedding_scale, "embedding_multiplier"), KEY(attention_scale, "attention_multiplier"), \
                     KEY(residual_scale, "residual_multiplier"), KEY(logit_divisor, "logits_scaling")
#define V3_ROUTER .router = SIGMOID_SCORES, .renormalize = true, .selection_bias = true, .prediction_layers = 1
#define V2_LATENT .kv_rank = 512, .q_rank = 1536, .head_dim = 128, .rope_dim = 64, .v_dim = 128, .rope_interleaved = true
#define DEEPSEEK_V3 .family = "deepseek_v3",                                                                    \
    .assumed = {V2_LATENT, V3_ROUTER, .rope_theta = 1e4, .norm_eps = 1e-6, .shared_experts = 1, .dense_layers = 3, \
                .routed_scale = 2.5, .expert_groups = 8, .top_groups = 4},                                      \
    .keys = {DEEPSEEK_KEYS, GROUP_KEYS, LATENT_KEYS, KEY(renormalize, "norm_topk_prob"),                        \
             KEY(dense_layers, "first_k_dense_replace"), KEY(rope_interleaved, "rope_interleave")},             \
    .constants = {{"num_nextn_predict_layers", "0"}, {"scoring_func", "\"sigmoid\""}, {"topk_method", "\"noaux_tc\""}}, \
    .always_has_shared_mlp = true

// A model is saved as the type that it was read as, or else as the first of its family that can express it.
static const ModelType model_types[] = {
    {.name = "train_moe", .architecture = "TrainMoeForCausalLM", .family = "qwen3_moe",
     .assumed = {.rope_theta = 1e4, .norm_eps = 1e-6},
     .keys = {KEY(family, FAMILY_KEY), TOP_K_KEY},
     .constants = {{"auto_map", "{\"AutoConfig\": \"modeling_train_moe.TrainMoeConfig\", "
                                "\"AutoModelForCausalLM\": \"modeling_train_moe.TrainMoeForCausalLM\"}"}},
     .renames = {{"_proj.bias", "_bias"}},
     .stacked = {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}},

    {.name = "qwen3_moe", .architecture = "Qwen3MoeForCausalLM", .family = "qwen3_moe",
     .assumed = {.qk_norm = QK_NORM_HEAD, .rope_theta = 1e4, .norm_eps = 1e-6, .kv_heads = 4},
     .keys = {QWEN_KEYS}, .states_aux_loss = true,
     .constants = {{"decoder_sparse_step", "1"}}},
    {.name = "qwen3", .architecture = "Qwen3ForCausalLM", .family = "qwen3_moe",
     .assumed = {.qk_norm = QK_NORM_HEAD, .rope_theta = 1e4, .norm_eps = 1e-6, .kv_heads = 32, .head_dim = 128}},

    {.name = "mixtral", .architecture = "MixtralForCausalLM", .family = "mixtral",
     .assumed = {.renormalize = true, .rope_theta = 1e6, .norm_eps = 1e-5, .kv_heads = 8},
     .keys = {MIXTRAL_KEYS, KEY(window, "sliding_window")}, .states_aux_loss = true,
     .renames = {{"mlp.", "block_sparse_moe."}, {"gate_proj", "w1"}, {"down_proj", "w2"}, {"up_proj", "w3"}}},
    {.name = "llama", .architecture = "LlamaForCausalLM", .family = "mixtral",
     .assumed = {.rope_theta = 1e4, .norm_eps = 1e-6},
     .heads_divide_dim = true},
    {.name = "mistral", .architecture = "MistralForCausalLM", .family = "mixtral",
     .assumed = {.rope_theta = 1e4, .norm_eps = 1e-6, .kv_heads = 8, .window = 4096},
     .keys = {KEY(window, "sliding_window")}},

    {.name = "olmoe", .architecture = "OlmoeForCausalLM", .family = "olmoe",
     .assumed = {.qk_norm = QK_NORM_WHOLE, .rope_theta = 1e4, .norm_eps = 1e-5},
     .keys = {KEY(experts, "num_experts"), TOP_K_KEY, KEY(expert_dim, "intermediate_size"),
              KEY(renormalize, "norm_topk_prob")}, .states_aux_loss = true,
     .heads_make_dim = true},

    // transformers has no class for the type "deepseek", so DeepSeekMoE is saved as a qwen2_moe whose biases and gate are
    // idle. config_type tells that from Qwen's own models, which are the next row.
    {.name = "qwen2_moe", .architecture = "Qwen2MoeForCausalLM", .family = "deepseek_moe",
     .assumed = {.rope_theta = 1e4, .norm_eps = 1e-6, .kv_heads = 16},
     .keys = {QWEN_KEYS, KEY(shared_experts, "shared_expert_intermediate_size")}, .states_aux_loss = true,
     .constants = {{"decoder_sparse_step", "1"}},
     .renames = {{"shared_experts.", "shared_expert."}},
     .always_has_shared_mlp = true, .always_has_shared_gate = true, .always_has_qkv_bias = true},
    {.name = "qwen2_moe", .architecture = "Qwen2MoeForCausalLM", .family = "qwen2_moe",
     .assumed = {.qkv_bias = true, .shared_gate = true, .rope_theta = 1e4, .norm_eps = 1e-6, .kv_heads = 16},
     .keys = {QWEN_KEYS, KEY(shared_experts, "shared_expert_intermediate_size"), KEY(qkv_bias, "qkv_bias")},
     .states_aux_loss = true,
     .constants = {{"decoder_sparse_step", "1"}, {FAMILY_KEY, "\"qwen2_moe\""}},
     .renames = {{"shared_experts.", "shared_expert."}},
     .always_has_shared_mlp = true, .always_has_shared_gate = true},
    {.name = "qwen2", .architecture = "Qwen2ForCausalLM", .family = "qwen2_moe",
     .assumed = {.qkv_bias = true, .rope_theta = 1e4, .norm_eps = 1e-6, .kv_heads = 32}},
    {.name = "deepseek", .family = "deepseek_moe",
     .assumed = {.rope_theta = 1e4, .norm_eps = 1e-6, .kv_heads = 32},
     .keys = {DEEPSEEK_KEYS, KEY(renormalize, "norm_topk_prob"), KEY(dense_layers, "first_k_dense_replace")},
     .top_1_keeps_its_score = true},

    {.name = "glm4_moe", .architecture = "Glm4MoeForCausalLM", .family = "glm4_moe",
     .assumed = {V3_ROUTER, .rope_theta = 1e4, .rotary_fraction = 0.5, .norm_eps = 1e-5, .kv_heads = 8,
                 .shared_experts = 1, .dense_layers = 1},
     .keys = {DEEPSEEK_KEYS, GROUP_KEYS, KEY(renormalize, "norm_topk_prob"), KEY(dense_layers, "first_k_dense_replace"),
              KEY(qk_norm, "use_qk_norm"), KEY(qkv_bias, "attention_bias"), KEY(rotary_fraction, "partial_rotary_factor")},
     .constants = {{"num_nextn_predict_layers", "0"}},
     .always_has_shared_mlp = true},

    {.name = "granitemoe", .architecture = "GraniteMoeForCausalLM", .family = "granitemoe",
     .assumed = {.renormalize = true, .rope_theta = 1e4, .norm_eps = 1e-6, .attention_scale = 1},
     .keys = {MIXTRAL_KEYS, GRANITE_KEYS}, .states_aux_loss = true,
     .heads_make_dim = true,
     .renames = {{"mlp.gate.", "block_sparse_moe.router.layer."}},
     .stacked = {"block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"}},
    {.name = "granite", .architecture = "GraniteForCausalLM", .family = "granitemoe",
     .assumed = {.rope_theta = 1e4, .norm_eps = 1e-6, .attention_scale = 1},
     .keys = {GRANITE_KEYS}},

    // transformers never renormalises this type's gates, whatever "norm_topk_prob" says.
    {.name = "deepseek_v2", .architecture = "DeepseekV2ForCausalLM", .family = "deepseek_v2",
     .assumed = {V2_LATENT, .rope_theta = 1e4, .norm_eps = 1e-6, .shared_experts = 2},
     .keys = {DEEPSEEK_KEYS, GROUP_KEYS, LATENT_KEYS, KEY(dense_layers, "first_k_dense_replace")},
     .constants = {{"norm_topk_prob", "false"}},
     .heads_divide_dim = true, .even_latent_widths = true, .states_topk_method = true, .always_has_shared_mlp = true},

    {.name = "deepseek_v3", .architecture = "DeepseekV3ForCausalLM", DEEPSEEK_V3},
    {.name = "kimi_k2", DEEPSEEK_V3},
    {.name = "glm4_moe_lite", .architecture = "Glm4MoeLiteForCausalLM", .family = "deepseek_v3",
     .assumed = {V3_ROUTER, .kv_rank = 512, .q_rank = 768, .head_dim = 192, .rope_dim = 64, .v_dim = 256,
                 .rope_interleaved = true, .rope_theta = 1e4, .norm_eps = 1e-5, .shared_experts = 1, .dense_layers = 1,
                 .routed_scale = 1.8},
     .keys = {DEEPSEEK_KEYS, GROUP_KEYS, LATENT_KEYS, KEY(renormalize, "norm_topk_prob"),
              KEY(dense_layers, "mlp_layer_types"), KEY(rope_interleaved, "rope_interleave")},
     .constants = {{"num_nextn_predict_layers", "0"}},
     .always_has_shared_mlp = true},
};
// clang-format on

// NOLINTNEXTLINE(bugprone-macro-parentheses): t is the name of the variable that it declares
#define FOR_MODEL_TYPES(t) for (const ModelType *t = model_types; t < model_types + LENGTH(model_types); t++)

// Returns the key that this type has for a field of Config, beyond those that every type has; or NULL.
static inline const char *type_key(const ModelType *type, size_t field) {
    for (size_t i = 0; i < LENGTH(type->keys) && type->keys[i].key; i++)
        if (type->keys[i].field == field) return type->keys[i].key;
    return NULL;
}

static inline bool is_own_type(const ModelType *type) { return type == &model_types[OWN_TYPE]; }
static inline bool has_experts(const ModelType *type) { return type_key(type, offsetof(Config, experts)); }
