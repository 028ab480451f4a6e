// The rules behind each "auto" that depends only on other flags. --micro-batch, --peak-tflops and the GPU's kernels
// wait for the device, and --eval-every for the data. --save-every stays "auto", which goes by the clock.
// moe/run/data_defaults.h has the rules for examples and --epochs.
#pragma once
#include "moe/model/families.h"
#include "moe/run/options.h"

enum { DEFAULT_BATCH = 16, DEFAULT_STEPS = 600 };

static void count_default(size_t *field, size_t value) {
    if (*field == AUTO) *field = value;
}

static void real_default(double *field, double value) {
    if (isnan(*field)) *field = value;
}

// `vocab` is the tokenizer's size.
static Config with_model_defaults(Config c, size_t vocab) {
    const Family *family = &families[c.family];
    if (c.head_dim == AUTO && c.dim % c.heads)
        die("--heads %zu does not divide --dim %zu; change one, or give --head-dim", c.heads, c.dim);
    count_default(&c.vocab, vocab);
    count_default(&c.head_dim, c.dim / c.heads);
    count_default(&c.kv_rank, family->latent_attention ? round_up(ceil_div(c.dim, 4), 8) : 0);
    count_default(&c.rope_dim, round_up(c.head_dim / 2, 2));
    count_default(&c.v_dim, c.head_dim);
    count_default(&c.kv_heads, c.heads % 2 || c.kv_rank ? c.heads : c.heads / 2);
    count_default(&c.expert_dim, c.dim);
    count_default(&c.shared_experts, c.experts ? family->defaults.shared_experts : 0);
    count_default(&c.dense_layers, c.layers > 1 ? family->defaults.dense_layers : 0);
    count_default(&c.dense_dim, (c.top_k ? c.top_k : 2) * c.expert_dim + shared_width(&c));
    const size_t group_size = max_size(c.experts / c.expert_groups, 1);
    const size_t needed_groups = min_size(ceil_div(c.top_k, group_size), c.expert_groups);
    count_default(&c.top_groups, max_size(ceil_div(c.expert_groups, 2), needed_groups));
    return without_unused_settings(c);
}

// Gives the flags that a family sets its values, unless they were typed.
static Config with_family_defaults(Config c, const Options *o) {
    const Config defaults = with_neutral_values(families[c.family].defaults);
    FOR_OPTIONS(flag)
        if (flag->by_family && !row_was_typed(o, flag)) flag_copy(&c, &defaults, flag);
    c.selection_bias = defaults.selection_bias;
    return c;
}

static bool keeps_tensors(const Flag *flag) { return flag->keeps_tensors; }

// Changes a model by those of the typed flags for which `applies` is true. Sizes that followed from a changed one
// become "auto" again.
static Config with_typed_flags(Config before, const Options *o, bool (*applies)(const Flag *)) {
    Config c = before;
    FOR_OPTIONS(flag)
        if (applies(flag) && row_was_typed(o, flag)) flag_copy(&c, o, flag);
    if (c.expert_groups != before.expert_groups && !was_typed(o, &o->model.top_groups)) c.top_groups = AUTO;
    if (c.kv_rank && c.heads != before.heads && !was_typed(o, &o->model.kv_heads)) c.kv_heads = AUTO;
    if (c.shared_experts != before.shared_experts || c.expert_dim != before.expert_dim) c.shared_dim = 0;
    return c;
}

static size_t seq_len_for_text(const Options *o, const Config *model) {
    const size_t length = o->init && model->max_positions ? min_size(model->max_positions, 2048) : 128;
    return model->window ? min_size(length, model->window) : length;
}

// Returns the flags for training this model. Under --tokens or --epochs, --steps stays "auto" until the data is known.
static Options with_training_defaults(Options o, Config model) {
    o.model = model;
    o.lora = model.tuning.lora_rank;
    if (o.lora) o.lora_alpha = model.tuning.lora_alpha;
    real_default(&o.aux_loss, families[model.family].aux_loss);
    real_default(&o.z_loss, 0.001);
    real_default(&o.bias_rate, model.selection_bias ? families[model.family].bias_rate : 0);

    // Adam's best learning rate falls about as 1 / width. docs/learning.md has the runs behind 0.25 and 0.5.
    const double lr_times_width = model.tuning.lora_rank ? 0.5 : o.init ? 0.05 : model.tie_embeddings ? 0.25 : 0.5;
    real_default(&o.lr, lr_times_width / (double)model.dim);
    real_default(&o.min_lr, o.lr / 10);
    if (o.tokens == AUTO && isnan(o.epochs)) count_default(&o.steps, DEFAULT_STEPS);
    count_default(&o.warmup, min_size(o.steps / 20, 2000));
    count_default(&o.decay_steps, o.steps / 5);

    count_default(&o.seq_len, seq_len_for_text(&o, &model));
    count_default(&o.batch, DEFAULT_BATCH);
    if (o.steps || !model.max_positions) o.model.max_positions = max_size(model.max_positions, o.seq_len);
    return o;
}
