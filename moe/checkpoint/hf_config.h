// config.json, as transformers reads and writes it. What we could not compute exactly is refused by its key.
#pragma once
#include "moe/base/flags.h"
#include "moe/base/json.h"
#include "moe/checkpoint/config_file.h"
#include "moe/checkpoint/hf_rope.h"
#include "moe/checkpoint/model_types.h"
#include "moe/model/config.h"
#include "moe/model/families.h"
#include "tokenizer/tokenizer.h"

static const Flag model_flags[] = {
#include "moe/model/model_flags.inc"
};

// The fields of a Config that have a key but no flag, as rows of the same kind.
// clang-format off
static const Flag model_constants[] = {
    {"norm-eps",         REAL,   offsetof(Config, norm_eps),         .most = 1e30, .key = "rms_norm_eps"},
    {"selection-bias",   SWITCH, offsetof(Config, selection_bias),   .key = BY_MODEL_TYPE},
    {"rope-interleaved", SWITCH, offsetof(Config, rope_interleaved), .key = BY_MODEL_TYPE},
    {"shared-dim",       COUNT,  offsetof(Config, shared_dim),       .most = 1 << 24, .key = BY_MODEL_TYPE},
    {"window",           COUNT,  offsetof(Config, window),           .most = INT32_MAX, .key = BY_MODEL_TYPE},
    {"embedding-scale",  REAL,   offsetof(Config, embedding_scale),  .least = 1e-9, .most = 1e9, .key = BY_MODEL_TYPE},
    {"attention-scale",  REAL,   offsetof(Config, attention_scale),  .most = 1e9, .key = BY_MODEL_TYPE},
    {"residual-scale",   REAL,   offsetof(Config, residual_scale),   .least = 1e-9, .most = 1e9, .key = BY_MODEL_TYPE},
    {"logit-divisor",    REAL,   offsetof(Config, logit_divisor),    .least = 1e-9, .most = 1e9, .key = BY_MODEL_TYPE},
};
// clang-format on

static bool type_has_key(const ModelType *type, const char *key) {
    for (size_t i = 0; i < LENGTH(type->keys) && type->keys[i].key; i++)
        if (equal(type->keys[i].key, key)) return true;
    return false;
}

// Returns the key under which a type keeps a row of those tables, or "" if it has none.
static Text config_key(const ModelType *type, const Flag *row) {
    if (type_key(type, row->field)) return text("%s", type_key(type, row->field));
    if (!row->key || (is_own_type(type) && !*row->key)) return flag_json_name(row);
    return text("%s", type_has_key(type, row->key) ? "" : row->key); // Mixtral's intermediate_size is its experts'
}

// ---------------------------------------------------------------------------------------------------------------------
// What is refused

// Finds the file's "model_type". Of two rows with that name, the one of the family that was asked for wins.
static const ModelType *config_type(ConfigFile f) {
    const char *name = json_text(json_get(f.json, "model_type"));
    const char *family = f.family ? f.family : json_text(json_get(f.json, FAMILY_KEY));
    const ModelType *found = NULL;
    Text known = {""};
    FOR_MODEL_TYPES(type) {
        if (equal(type->name, name) && (!found || equal(type->family, family))) found = type;
        if (!is_own_type(type) && !equal(type->name, type[-1].name)) known = text("%s, %s", known.s, type->name);
    }
    if (found) return found;

    const bool hybrid = json_get(f.json, "linear_key_head_dim") || json_get(f.json, "mamba_d_state");
    const char *why = equal(name, "gpt_oss") ? ", whose attention sinks and clamped experts train_moe does not compute"
                      : hybrid               ? ", a hybrid whose recurrent layers train_moe does not compute"
                                             : "";
    die("%s: \"model_type\" is \"%.100s\"%s; use a model of type %s", f.path, name, why, known.s + strlen(", "));
}

static void refuse_other_mathematics(ConfigFile f, const ModelType *type) {
    static const struct {
        const char *key;
        double ours;
        const char *what;
    } fixed[] = {
        {"attention_bias", 0, "biases on attention's output too"},
        {"mlp_bias", 0, "biases in the MLP"},
        {"use_sliding_window", 0, "a sliding window in some layers"},
        {"clip_qkv", 0, "clipping of q, k and v"},
        {"router_jitter_noise", 0, "noise in the router"},
        {"attention_dropout", 0, "dropout"},
        {"n_group", 1, "routing in groups in this model type"},
        {"topk_group", 1, "routing in groups in this model type"},
        {"decoder_sparse_step", 1, "dense layers between MoE layers"},
        {"moe_layer_freq", 1, "dense layers between MoE layers"},
    };
    for (size_t i = 0; i < LENGTH(fixed); i++) {
        const bool is_ignored = type->assumed.qkv_bias && equal(fixed[i].key, "attention_bias"); // as Qwen2 does
        if (is_ignored || type_has_key(type, fixed[i].key)) continue;
        if (config_number(f, fixed[i].key, fixed[i].ours) != fixed[i].ours) refuse_key(f, fixed[i].key, fixed[i].what);
    }
    for (const Json *layer = json_first(json_get(f.json, "layer_types")); layer; layer = layer->next)
        if (!equal(json_text(layer), "full_attention")) refuse_key(f, "layer_types", "other than full attention");
    if (!config_switch(f, "is_causal", true)) refuse_key(f, "is_causal", "attention to later tokens");
    if (json_first(json_get(f.json, "per_layer_config"))) refuse_key(f, "per_layer_config", "layers that differ");
    const Json *activation = json_get(f.json, "hidden_act");
    if (activation && !equal(json_text(activation), "silu") && !equal(json_text(activation), "swish"))
        refuse_key(f, "hidden_act", "an activation other than SiLU");
    const Json *scores = json_get(f.json, "scoring_func");
    if (scores && !equal(json_text(scores), type->assumed.router == SIGMOID_SCORES ? "sigmoid" : "softmax"))
        refuse_key(f, "scoring_func", "other router scores than its model type has");
}

// ---------------------------------------------------------------------------------------------------------------------
// Keys whose value is not simply that of their field. Each function returns false for any other key.

// Returns how many dense layers lead the model, from a list of either their indices or the kinds of all layers.
static size_t read_dense_layer_list(ConfigFile f, const char *key, size_t otherwise) {
    const Json *list = json_get(f.json, key);
    if (!list) return otherwise;
    if (list->type != JSON_ARRAY) die("%s: \"%s\" must be a list of layers; mend it", f.path, key);
    size_t count = 0, place = 0;
    for (const Json *layer = list->first; layer; layer = layer->next, place++) {
        if (equal(json_text(layer), "sparse")) continue;
        const size_t index = equal(json_text(layer), "dense") ? place : json_count(layer);
        if (index != count++) refuse_key(f, key, "dense layers that are not the first, in order");
    }
    return count;
}

static bool read_unusual_key(Config *c, ConfigFile f, const char *key) {
    if (equal(key, "mlp_only_layers") || equal(key, "mlp_layer_types")) {
        c->dense_layers = read_dense_layer_list(f, key, c->dense_layers);
    } else if (equal(key, "use_qk_norm")) {
        c->qk_norm = config_switch(f, key, false) ? QK_NORM_HEAD : QK_NORM_NONE;
    } else if (equal(key, "shared_expert_intermediate_size")) {
        const size_t width = config_count(f, key, REQUIRED);
        c->shared_experts = ceil_div(width, c->expert_dim);
        c->shared_dim = width % c->expert_dim ? width : 0;
    } else if (equal(key, "attention_multiplier")) {
        const double scale = config_number(f, key, c->attention_scale);
        if (scale == 0) refuse_key(f, key, "attention that ignores its keys");
        c->attention_scale = is_null(f, key) ? 0 : scale; // PyTorch takes None for the usual scale
    } else {
        return false;
    }
    return true;
}

static double usual_attention_scale(const Config *c) { return 1 / sqrt((double)qk_head_dim(c)); }

static bool write_unusual_key(JsonWriter *w, const Config *c, const char *key) {
    if (equal(key, "mlp_only_layers")) {
        fputc('[', json_key(w, key));
        for (size_t i = 0; i < c->dense_layers; i++) fprintf(w->f, "%s%zu", i ? ", " : "", i);
        fputc(']', w->f);
    } else if (equal(key, "mlp_layer_types")) {
        fputc('[', json_key(w, key));
        for (size_t i = 0; i < c->layers; i++)
            fprintf(w->f, "%s\"%s\"", i ? ", " : "", is_moe_layer(c, i) ? "sparse" : "dense");
        fputc(']', w->f);
    } else if (equal(key, "use_qk_norm")) {
        json_put_bool(w, key, c->qk_norm);
    } else if (equal(key, "shared_expert_intermediate_size")) {
        json_put_count(w, key, shared_width(c));
    } else if (equal(key, "attention_multiplier")) {
        json_put_real(w, key, c->attention_scale ? c->attention_scale : usual_attention_scale(c));
    } else if (equal(key, "intermediate_size")) { // transformers wants a size even if no layer has it
        json_put_count(w, key, c->dense_layers ? c->dense_dim : c->expert_dim);
    } else if ((equal(key, "q_lora_rank") && !c->q_rank) || (equal(key, "sliding_window") && !c->window)) {
        fputs("null", json_key(w, key));
    } else {
        return false;
    }
    return true;
}

// ---------------------------------------------------------------------------------------------------------------------
// Reading

// If the key is absent, the field keeps what the type assumes. A flag that has no key of its own gets its default then,
// so that a model which is older than the flag still loads.
static void read_row(Config *c, ConfigFile f, const ModelType *type, const Flag *row) {
    Text key = config_key(type, row);
    void *field = (char *)c + row->field;
    if (!*key.s || read_unusual_key(c, f, key.s)) return;
    if (field == &c->experts && !json_get(f.json, key.s) && json_get(f.json, "num_local_experts"))
        key = text("num_local_experts"); // transformers 5 renames it

    if (row->required && !is_own_type(type)) {
        *(size_t *)field = config_size(f, key.s, REQUIRED);
    } else if (is_null(f, key.s) && row->type == COUNT && row->least == 0) {
        *(size_t *)field = 0;
    } else if (row->type == SWITCH && is_null(f, key.s)) {
        *(bool *)field = false;
    } else if (!json_get(f.json, key.s) && !row->required) {
        if (!row->key) flag_set_default(c, row);
    } else if (row->type == COUNT) {
        *(size_t *)field = (row->least > 0 ? config_size : config_count)(f, key.s, REQUIRED);
    } else if (row->type == REAL) {
        *(double *)field = config_number(f, key.s, 0);
    } else if (row->type == SWITCH) {
        *(bool *)field = config_switch(f, key.s, false);
    } else {
        flag_set(c, row, json_text(json_get(f.json, key.s)));
    }
}

static void read_topk_method(Config *c, ConfigFile f) {
    const char *method = json_text(json_get(f.json, "topk_method"));
    if (equal(method, "group_limited_greedy")) return;
    if (*method && !equal(method, "greedy"))
        refuse_key(f, "topk_method", "another choice of experts than its type has");
    c->expert_groups = 1;
    c->top_groups = 1;
}

static Config read_as_type(ConfigFile f, const ModelType *type) {
    Config c = with_neutral_values(type->assumed);
    c.type = (int)(type - model_types);
    c.family = family_named(type->family);
    refuse_other_mathematics(f, type);
    FOR_FLAGS(row, model_flags) read_row(&c, f, type, row);
    FOR_FLAGS(row, model_constants) {
        read_row(&c, f, type, row);
        if (!flag_accepts(row, flag_get(&c, row).s))
            die("%s: \"%s\" must be from %g to %g; mend it", f.path, config_key(type, row).s, row->least, row->most);
    }
    c.max_positions = config_count(f, "max_position_embeddings", 0);
    if (c.prediction_layers) c.prediction_layers = config_count(f, "num_nextn_predict_layers", c.prediction_layers);
    read_rope(&c, f, type_key(type, offsetof(Config, rotary_fraction)) || is_own_type(type));

    if (!c.kv_heads || is_null(f, "num_key_value_heads") || type->assumed.kv_rank) c.kv_heads = c.heads;
    if (!c.head_dim) c.head_dim = config_size(f, "head_dim", c.dim / c.heads);
    if (type->assumed.kv_rank) config_size(f, "kv_lora_rank", c.kv_rank);
    if (c.attention_scale == usual_attention_scale(&c)) c.attention_scale = 0;
    if (type->top_1_keeps_its_score && c.top_k == 1) c.renormalize = false;
    if (type->states_topk_method) read_topk_method(&c, f);
    if (!c.experts || c.dense_layers) config_size(f, "intermediate_size", REQUIRED);
    return without_unused_settings(c);
}

static Config config_read(ConfigFile f) {
    const ModelType *type = config_type(f);
    const Config c = read_as_type(f, type);

    // A qwen2_moe that release 0.1.0 would have accepted is taken for our DeepSeekMoE, unless more is known.
    if (!type->always_has_qkv_bias || f.family || !(c.rope_scaling.type || c.shared_dim)) return c;
    f.family = "qwen2_moe";
    return config_read(f);
}

// ---------------------------------------------------------------------------------------------------------------------
// Writing, for transformers 4 and 5 alike. Every value that affects the mathematics is stated.

static void write_row(JsonWriter *w, const Config *c, const ModelType *type, const Flag *row) {
    const Text key = config_key(type, row);
    if (*key.s && !write_unusual_key(w, c, key.s)) flag_write_json(w, key.s, c, row);
}

// Writes all that decides what the model computes.
static void write_as_type(JsonWriter *w, const Config *c, const ModelType *type) {
    fprintf(json_key(w, "architectures"), "[\"%s\"]", type->architecture);
    json_put_string(w, "model_type", type->name);
    FOR_FLAGS(row, model_flags) write_row(w, c, type, row);
    FOR_FLAGS(row, model_constants) write_row(w, c, type, row);
    if (type->states_topk_method)
        json_put_string(w, "topk_method", c->expert_groups > 1 ? "group_limited_greedy" : "greedy");
    json_put_string(w, "hidden_act", "silu");
    write_rope(w, c);
    for (size_t i = 0; i < LENGTH(type->constants) && type->constants[i][0]; i++)
        fputs(type->constants[i][1], json_key(w, type->constants[i][0]));
}

// The caller frees the result.
static Bytes print_as_type(const Config *c, const ModelType *type) {
    Bytes printed;
    JsonWriter w = {.f = print_into(&printed)};
    write_as_type(&w, c, type);
    json_end(&w);
    fclose(w.f);
    return printed;
}

// Two models are the same if this text is. The caller frees it.
static Bytes config_fingerprint(Config c) { return print_as_type(&c, &model_types[OWN_TYPE]); }

// Returns the name of a flag in which two models differ, or else of a key of config.json, or else "".
static Text model_difference(const Config *a, const Config *b) {
    FOR_FLAGS(flag, model_flags)
        if (flag_differs(a, b, flag)) return text("%s", flag->name);
    FOR_FLAGS(row, model_constants)
        if (flag_differs(a, b, row)) return config_key(&model_types[OWN_TYPE], row);
    const Bytes x = config_fingerprint(*a);
    const Bytes y = config_fingerprint(*b);
    const bool same = equal(x.at, y.at);
    free(x.at);
    free(y.at);
    return text("%s", same ? "" : "rope_scaling");
}

// A type can express a model if its class can be built at these sizes, and if its config reads back as the same model.
static bool can_express(const ModelType *type, const Config *c) {
    if (!type->architecture || is_own_type(type) || family_named(type->family) != c->family) return false;
    if (has_experts(type) != (c->experts > 0) || (type->assumed.kv_rank > 0) != (c->kv_rank > 0)) return false;
    if (type->heads_make_dim && q_width(c) != c->dim) return false;
    if (type->heads_divide_dim && c->dim % c->heads) return false;
    if (type->even_latent_widths && (c->kv_rank % 2 || c->head_dim % 2)) return false;
    const bool groups_have_pairs = c->experts >= 2 * c->expert_groups; // transformers sums each group's best two
    if (c->router == SIGMOID_SCORES && !groups_have_pairs) return false;
    if (c->dense_layers && c->experts && !type_key(type, offsetof(Config, dense_layers))) return false;

    const Bytes printed = print_as_type(c, type);
    Json *json = json_parse(printed, "our own config");
    const Config again = config_read((ConfigFile){.json = json, .path = "our own config"});
    json_free(json);
    free(printed.at);
    return !*model_difference(c, &again).s;
}

static const ModelType *saved_type(const Config *c) {
    if (can_express(&model_types[c->type], c)) return &model_types[c->type];
    FOR_MODEL_TYPES(type)
        if (can_express(type, c)) return type;
    return &model_types[OWN_TYPE];
}

static void config_write(FILE *f, const Config *c, const Tokenizer *tokenizer, double aux_loss, const char *dtype) {
    const ModelType *type = saved_type(c);
    JsonWriter w = {.f = f};
    write_as_type(&w, c, type);
    if (type->states_aux_loss) // their loss is K times ours
        json_put_real(&w, "router_aux_loss_coef", aux_loss / (double)c->top_k);
    json_put_count(&w, "max_position_embeddings", c->max_positions);
    write_token_ids(&w, "bos_token_id", tokenizer->bos);
    write_token_ids(&w, "eos_token_id", tokenizer->eos);
    write_token_ids(&w, "pad_token_id", tokenizer->pad);
    json_put_string(&w, "torch_dtype", dtype);
    json_put_string(&w, "transformers_version", "4.57.1");
    json_end(&w);
}
