// The model families. A family is a set of defaults, each of which a flag can override, named after the model that has
// them. moe/checkpoint/model_types.h says how its models are saved.
#pragma once
#include "moe/base/base.h"
#include "moe/model/config.h"

typedef struct {
    const char *name;
    Config defaults;            // of the flags marked `by_family`, the selection bias, and two counts of MLPs
    bool latent_attention;      // --kv-rank is then above 0 by default
    double aux_loss, bias_rate; // the defaults of these flags
} Family;

// The selection bias does most of the balancing in the families that have one, so their balancing loss is small.
// clang-format off
static const Family families[] = {
    {.name = "qwen3_moe",    .aux_loss = 1e-2, .defaults = {.qk_norm = QK_NORM_HEAD, .renormalize = true}},
    {.name = "mixtral",      .aux_loss = 1e-2, .defaults = {.renormalize = true}},
    {.name = "olmoe",        .aux_loss = 1e-2, .defaults = {.qk_norm = QK_NORM_WHOLE}},
    {.name = "deepseek_moe", .aux_loss = 1e-2, .defaults = {.shared_experts = 1, .dense_layers = 1}},
    {.name = "glm4_moe",     .aux_loss = 1e-4, .bias_rate = 1e-3,
     .defaults = {.shared_experts = 1, .dense_layers = 1, .router = SIGMOID_SCORES, .renormalize = true,
                  .selection_bias = true}},
    {.name = "qwen2_moe",    .aux_loss = 1e-2, .defaults = {.qkv_bias = true, .shared_experts = 1, .shared_gate = true}},
    {.name = "granitemoe",   .aux_loss = 1e-2, .defaults = {.renormalize = true}},
    {.name = "deepseek_v2",  .aux_loss = 1e-2, .latent_attention = true,
     .defaults = {.shared_experts = 1, .dense_layers = 1}},
    {.name = "deepseek_v3",  .aux_loss = 1e-4, .bias_rate = 1e-3, .latent_attention = true,
     .defaults = {.shared_experts = 1, .dense_layers = 1, .router = SIGMOID_SCORES, .renormalize = true,
                  .routed_scale = 2.5, .selection_bias = true}},
};
// clang-format on

enum { NUM_FAMILIES = LENGTH(families) };

static inline int family_named(const char *name) {
    int family = 0;
    while (!equal(families[family].name, name)) family++;
    return family;
}

// The choices of --family, as "a|b|c".
static inline Text family_choices(void) {
    Text choices = text("%s", families[0].name);
    for (size_t i = 1; i < NUM_FAMILIES; i++) choices = text("%s|%s", choices.s, families[i].name);
    return choices;
}
