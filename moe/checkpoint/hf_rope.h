// RoPE's settings in config.json. transformers 4 keeps the base at the top, and any scaling in "rope_scaling". Version
// 5 keeps both in "rope_parameters", but still lets "rope_scaling" win.
#pragma once
#include "moe/base/flags.h"
#include "moe/checkpoint/config_file.h"
#include "moe/model/config.h"

#define ROPE_TYPES "default|linear|llama3|yarn" // in the order of RopeType
#define ORIGINAL_POSITIONS "original_max_position_embeddings"

static double positive_number(ConfigFile f, const char *key, double otherwise) {
    const double x = config_number(f, key, otherwise);
    if (!(x > 0 && x < 1e30)) die("%s: its scaled RoPE needs a \"%s\" above 0; mend it", f.path, key);
    return x;
}

static RopeScaling read_rope_scaling(RopeType type, ConfigFile top, ConfigFile nested, size_t max_positions) {
    RopeScaling s = {.type = type};
    if (type == PLAIN_ROPE) return s;
    s.mscale_all_dim = config_number(nested, "mscale_all_dim", 0);
    if (type != LINEAR_ROPE) {
        const size_t inside = config_count(nested, ORIGINAL_POSITIONS, max_positions);
        s.original_positions = config_size(top, ORIGINAL_POSITIONS, inside);
    }
    s.factor =
        positive_number(nested, "factor", type == YARN_ROPE ? (double)max_positions / (double)s.original_positions : 0);
    if (type == LLAMA3_ROPE) {
        s.low_freq_factor = positive_number(nested, "low_freq_factor", 0);
        s.high_freq_factor = positive_number(nested, "high_freq_factor", 0);
    }
    if (type == YARN_ROPE) {
        s.beta_fast = positive_number(nested, "beta_fast", 32);
        s.beta_slow = positive_number(nested, "beta_slow", 1);
        s.mscale = config_number(nested, "mscale", 0);
        s.truncate = config_switch(nested, "truncate", true);
        if (json_get(nested.json, "attention_factor"))
            s.attention_factor = positive_number(nested, "attention_factor", 0);
    }
    return s;
}

// `c` has the values from the top of the file already. `may_be_partial` says that the type can turn a part of a head.
static void read_rope(Config *c, ConfigFile f, bool may_be_partial) {
    const char *key = json_first(json_get(f.json, "rope_scaling")) ? "rope_scaling" : "rope_parameters";
    const ConfigFile nested = {.json = json_get(f.json, key), .path = f.path};
    const Json *name = json_get(nested.json, json_get(nested.json, "rope_type") ? "rope_type" : "type");
    const int type = name ? choice_index(ROPE_TYPES, json_text(name)) : PLAIN_ROPE;
    if (type < 0) refuse_key(f, key, text("RoPE of the type \"%.40s\"", json_text(name)).s);
    if (json_get(nested.json, "full_attention")) refuse_key(f, key, "RoPE by the type of layer");

    c->rope_scaling = read_rope_scaling((RopeType)type, f, nested, c->max_positions);
    c->rope_theta = config_number(nested, "rope_theta", c->rope_theta);
    c->rotary_fraction = config_number(f, "partial_rotary_factor", c->rotary_fraction);
    c->rotary_fraction = config_number(nested, "partial_rotary_factor", c->rotary_fraction);
    if (c->rotary_fraction != 1 && !may_be_partial)
        refuse_key(f, "partial_rotary_factor", "RoPE on part of each head in this model type");
}

// The base is written at the top with the other flags.
static void write_rope(JsonWriter *top, const Config *c) {
    const RopeScaling *s = &c->rope_scaling;
    JsonWriter w = {.f = json_key(top, s->type ? "rope_scaling" : "rope_parameters")};
    json_put_string(&w, "rope_type", choice_name(ROPE_TYPES, (int)s->type).s);
    if (s->type == PLAIN_ROPE) json_put_real(&w, "rope_theta", c->rope_theta);
    if (s->original_positions) json_put_count(&w, ORIGINAL_POSITIONS, s->original_positions);
    if (s->type == YARN_ROPE && !s->truncate) json_put_bool(&w, "truncate", false);
    const struct {
        const char *key;
        double value;
    } numbers[] = {{"factor", s->factor},
                   {"low_freq_factor", s->low_freq_factor},
                   {"high_freq_factor", s->high_freq_factor},
                   {"beta_fast", s->beta_fast},
                   {"beta_slow", s->beta_slow},
                   {"attention_factor", s->attention_factor},
                   {"mscale", s->mscale},
                   {"mscale_all_dim", s->mscale_all_dim}};
    for (size_t i = 0; i < LENGTH(numbers); i++)
        if (numbers[i].value) json_put_real(&w, numbers[i].key, numbers[i].value);
    json_end(&w);
}
