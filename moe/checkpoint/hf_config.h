// config.json, as transformers reads and writes it. What we could not compute exactly is refused by its key.
#pragma once
#include "moe/base/flags.h"
#include "moe/base/json.h"
#include "moe/model/config.h"
#include "moe/model/families.h"
#include "tokenizer/tokenizer.h"

static const Flag model_flags[] = {
#include "moe/model/model_flags.inc"
};

// Returns a model flag's key in config.json, or "" if that depends on the model type.
static Text config_key(const Flag *flag) { return flag->key ? text("%s", flag->key) : flag_json_name(flag); }

// ---------------------------------------------------------------------------------------------------------------------
// Reading

typedef struct {
    const Json *json;
    const char *path;
} ConfigFile;

#define REQUIRED SIZE_MAX

static size_t config_count(ConfigFile f, const char *key, size_t otherwise) {
    const Json *value = json_get(f.json, key);
    if (!value && otherwise == REQUIRED) die("%s has no \"%s\"; add it", f.path, key);
    if (value && json_count(value) > INT32_MAX)
        die("%s: \"%s\" must be a whole number below 2^31; mend it", f.path, key);
    return value ? json_count(value) : otherwise;
}

static size_t config_size(ConfigFile f, const char *key, size_t otherwise) {
    size_t size = config_count(f, key, otherwise);
    if (!size) die("%s: \"%s\" is 0; give a size", f.path, key);
    return size;
}

static double config_number(ConfigFile f, const char *key, double otherwise) {
    const Json *value = json_get(f.json, key);
    if (value &&
        ((value->type != JSON_NUMBER && value->type != JSON_BOOL) || !isfinite(value->number) || value->number < 0))
        die("%s: \"%s\" must be true, false or a number that is not negative, without quotes; mend it", f.path, key);
    return value ? value->number : otherwise;
}

// json_get takes null for absent. But transformers gives an absent key its default, and keeps null as Python's None.
static bool is_null(ConfigFile f, const char *key) {
    for (const Json *j = json_first(f.json); j && j->key; j = j->next)
        if (equal(j->key, key)) return !json_get(f.json, key);
    return false;
}

static bool config_switch(ConfigFile f, const char *key, bool otherwise) {
    return !is_null(f, key) && config_number(f, key, otherwise) != 0;
}

static void refuse_key(ConfigFile f, const char *key, const char *what) {
    die("%s: \"%s\" asks for %s, which train_moe does not compute; use a model without it", f.path, key, what);
}

static void refuse_other_mathematics(ConfigFile f, const Config *c, const ModelType *type) {
    static const struct {
        const char *key;
        double ours;
        const char *what;
    } fixed[] = {
        {"attention_bias", 0, "biases in attention"},
        {"mlp_bias", 0, "biases in the MLP"},
        {"use_sliding_window", 0, "a sliding window"},
        {"clip_qkv", 0, "clipping of q, k and v"},
        {"router_jitter_noise", 0, "noise in the router"},
        {"attention_dropout", 0, "dropout"},
        {"n_group", 1, "routing in groups"},
        {"topk_group", 1, "routing in groups"},
        {"decoder_sparse_step", 1, "dense layers between MoE layers"},
        {"moe_layer_freq", 1, "dense layers between MoE layers"},
    };
    for (size_t i = 0; i < LENGTH(fixed); i++)
        if (config_number(f, fixed[i].key, fixed[i].ours) != fixed[i].ours) refuse_key(f, fixed[i].key, fixed[i].what);
    if (type->has_sliding_window && json_get(f.json, "sliding_window"))
        refuse_key(f, "sliding_window", "a sliding window");
    for (const Json *layer = json_first(json_get(f.json, "layer_types")); layer; layer = layer->next)
        if (!equal(json_text(layer), "full_attention")) refuse_key(f, "layer_types", "other than full attention");
    if (!config_switch(f, "is_causal", true)) refuse_key(f, "is_causal", "attention to later tokens");
    if (json_first(json_get(f.json, "per_layer_config"))) refuse_key(f, "per_layer_config", "layers that differ");
    if (json_get(f.json, "quantization_config")) refuse_key(f, "quantization_config", "quantised weights");
    const Json *activation = json_get(f.json, "hidden_act"), *scores = json_get(f.json, "scoring_func");
    if (activation && !equal(json_text(activation), "silu") && !equal(json_text(activation), "swish"))
        refuse_key(f, "hidden_act", "an activation other than SiLU");
    if (scores && !equal(json_text(scores), c->sigmoid_scores ? "sigmoid" : "softmax"))
        refuse_key(f, "scoring_func", "other router scores");
}

// transformers 4 keeps RoPE's settings at the top. Version 5 prefers those in "rope_parameters", for which
// "rope_scaling" is an older name that wins.
static double read_rope_theta(ConfigFile f, const ModelType *type) {
    const char *key = json_first(json_get(f.json, "rope_scaling")) ? "rope_scaling" : "rope_parameters";
    const ConfigFile nested = {.json = json_get(f.json, key), .path = f.path};
    const Json *kind = json_get(nested.json, json_get(nested.json, "rope_type") ? "rope_type" : "type");
    if (kind && !equal(json_text(kind), "default")) refuse_key(f, key, "scaled RoPE");
    if (json_get(nested.json, "full_attention")) refuse_key(f, key, "RoPE by the type of layer");

    const double theta = config_number(nested, "rope_theta", config_number(f, "rope_theta", type->assumed.rope_theta));
    const double part_at_top = config_number(f, "partial_rotary_factor", type->assumed.partial_rotary ? 0.5 : 1);
    const double part = config_number(nested, "partial_rotary_factor", part_at_top);
    if (part != 1) refuse_key(f, "partial_rotary_factor", "RoPE on part of each head");
    return theta;
}

static size_t read_dense_layers(ConfigFile f, const ModelType *type) {
    if (type->key.dense_layers) return config_count(f, type->key.dense_layers, type->assumed.dense_layers);
    const char *key = type->key.dense_layer_list;
    const Json *list = key ? json_get(f.json, key) : NULL;
    if (list && list->type != JSON_ARRAY) die("%s: \"%s\" must be a list of layers; mend it", f.path, key);
    size_t count = 0;
    for (const Json *layer = list ? list->first : NULL; layer; layer = layer->next)
        if (json_count(layer) != count++) refuse_key(f, key, "dense layers that are not the first, in order");
    return count;
}

static void read_experts(Config *c, ConfigFile f, const ModelType *type) {
    const ConfigKeys *key = &type->key;
    const bool renamed = !json_get(f.json, key->experts) && json_get(f.json, "num_local_experts"); // by transformers 5
    c->experts = config_size(f, renamed ? "num_local_experts" : key->experts, REQUIRED);
    c->top_k = config_size(f, "num_experts_per_tok", REQUIRED);
    c->expert_dim = config_size(f, key->expert_dim, REQUIRED);
    c->dense_layers = read_dense_layers(f, type);
    if (key->renormalize) c->renormalize = config_switch(f, key->renormalize, type->assumed.renormalize);
    if (type->top_1_keeps_its_score && c->top_k == 1) c->renormalize = false;
    if (key->shared_experts) c->shared_experts = config_count(f, key->shared_experts, type->assumed.shared_experts);
    if (key->shared_width) {
        const size_t width = config_count(f, key->shared_width, REQUIRED);
        if (width % c->expert_dim) refuse_key(f, key->shared_width, "a fraction of an expert");
        c->shared_experts = width / c->expert_dim;
    }
    if (key->routed_scale) c->routed_scale = config_number(f, key->routed_scale, 1);
    if (key->qk_norm) c->qk_norm = config_switch(f, key->qk_norm, false) ? QK_NORM_HEAD : QK_NORM_NONE;
}

// Finds the file's "model_type" among the families. `family` may be NULL.
static const ModelType *config_type(ConfigFile f, int *family) {
    const char *name = json_text(json_get(f.json, "model_type"));
    Text known = {""};
    for (int i = 0; i < NUM_FAMILIES; i++)
        FOR_MODEL_TYPES(type, &families[i]) {
            if (family) *family = i;
            if (equal(type->name, name)) return type;
            known = text("%s%s%s", known.s, *known.s ? ", " : "", type->name);
        }
    die("%s: \"model_type\" is \"%.100s\"; use a model of type %s", f.path, name, known.s);
}

// If the key is absent, the flag gets its default. So a model that is older than a flag still loads.
static void read_model_flag(Config *c, ConfigFile f, const Flag *flag) {
    const Text key = config_key(flag);
    void *field = (char *)c + flag->field;
    if (!*key.s) return;
    if (!json_get(f.json, key.s) && !flag->required) flag_set_default(c, flag);
    else if (flag->type == COUNT) *(size_t *)field = (flag->least > 0 ? config_size : config_count)(f, key.s, REQUIRED);
    else if (flag->type == REAL) *(double *)field = config_number(f, key.s, 0);
    else if (flag->type == SWITCH) *(bool *)field = config_number(f, key.s, 0) != 0;
    else flag_set(c, flag, json_text(json_get(f.json, key.s)));
}

static Config config_read(ConfigFile f) {
    Config c = {.routed_scale = 1};
    const ModelType *type = config_type(f, &c.family);
    const AssumedValues *assumed = &type->assumed;
    apply_family(&c);
    refuse_other_mathematics(f, &c, type);
    FOR_FLAGS(flag, model_flags) read_model_flag(&c, f, flag);

    // For these, transformers' defaults count, and not ours.
    const bool assumes_kv_heads = assumed->kv_heads && !is_null(f, "num_key_value_heads");
    c.kv_heads = config_size(f, "num_key_value_heads", assumes_kv_heads ? assumed->kv_heads : c.heads);
    c.head_dim = config_size(f, "head_dim", assumed->head_dim ? assumed->head_dim : c.dim / c.heads);
    c.rope_theta = read_rope_theta(f, type);
    c.norm_eps = config_number(f, "rms_norm_eps", assumed->norm_eps);
    c.max_positions = config_count(f, "max_position_embeddings", 0);
    c.dense_layers = c.layers;
    if (type->key.experts) read_experts(&c, f, type);
    if (c.dense_layers) c.dense_dim = config_size(f, "intermediate_size", REQUIRED);
    return c;
}

// ---------------------------------------------------------------------------------------------------------------------
// Writing, for transformers 4 and 5 alike. Every value that affects the mathematics is stated.

static void write_experts(JsonWriter *w, const Config *c, const ModelType *type, double aux_loss) {
    const ConfigKeys *key = &type->key;
    json_put_count(w, key->experts, c->experts);
    json_put_count(w, "num_experts_per_tok", c->top_k);
    if (!equal(key->expert_dim, "intermediate_size")) json_put_count(w, key->expert_dim, c->expert_dim);
    if (key->renormalize) json_put_bool(w, key->renormalize, c->renormalize);
    if (key->aux_loss) json_put_real(w, key->aux_loss, aux_loss / (double)c->top_k); // their loss is K times ours
    if (key->shared_experts) json_put_count(w, key->shared_experts, c->shared_experts);
    if (key->shared_width) json_put_count(w, key->shared_width, c->shared_experts * c->expert_dim);
    if (key->dense_layers) json_put_count(w, key->dense_layers, c->dense_layers);
    if (key->dense_layer_list) {
        fputc('[', json_key(w, key->dense_layer_list));
        for (size_t i = 0; i < c->dense_layers; i++) fprintf(w->f, "%s%zu", i ? ", " : "", i);
        fputc(']', w->f);
    }
    if (key->routed_scale) json_put_real(w, key->routed_scale, c->routed_scale);
    if (key->qk_norm) json_put_bool(w, key->qk_norm, c->qk_norm);
}

static void config_write(FILE *f, const Config *c, const Tokenizer *tokenizer, double aux_loss) {
    const ModelType *type = saved_type(c);
    JsonWriter w = {.f = f};
    fprintf(json_key(&w, "architectures"), "[\"%s\"]", type->architecture);
    json_put_string(&w, "model_type", type->name);
    FOR_FLAGS(flag, model_flags)
        if (*config_key(flag).s) flag_write_json(&w, config_key(flag).s, c, flag);
    json_put_count(&w, "intermediate_size", c->dense_layers ? c->dense_dim : c->expert_dim);
    if (c->experts) write_experts(&w, c, type, aux_loss);
    json_put_string(&w, "hidden_act", "silu");
    json_put_real(&w, "rms_norm_eps", c->norm_eps);
    fprintf(json_key(&w, "rope_parameters"), "{\"rope_type\": \"default\", \"rope_theta\": %s}",
            json_real(c->rope_theta).s);
    json_put_count(&w, "max_position_embeddings", c->max_positions);
    for (size_t i = 0; i < LENGTH(type->constants) && type->constants[i][0]; i++)
        fputs(type->constants[i][1], json_key(&w, type->constants[i][0]));
    write_token_ids(&w, "bos_token_id", tokenizer->bos);
    write_token_ids(&w, "eos_token_id", tokenizer->eos);
    write_token_ids(&w, "pad_token_id", tokenizer->pad);
    json_put_string(&w, "torch_dtype", "float32");
    json_put_string(&w, "transformers_version", "4.57.1");
    json_end(&w);
}

// Returns the part of config.json that decides what a model computes, for comparing two models. The caller frees it.
static Bytes config_fingerprint(Config c) {
    Bytes printed;
    FILE *f = print_into(&printed);
    c.max_positions = 0;
    config_write(f, &c, &(Tokenizer){0}, 0);
    fclose(f);
    return printed;
}
