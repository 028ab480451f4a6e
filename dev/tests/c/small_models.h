// Models that are small enough for a test to hold in memory: one of each family, and those of dev/fixtures.
#pragma once
#include "dev/tests/c/harness.h"

// ---------------------------------------------------------------------------------------------------------------------
// Variants

// The tests loop over variants: one for each row of moe/model/families.h, in order, then a dense model, and then two
// mixtures of parts that only our own model type can express.
enum { DENSE_VARIANT = NUM_FAMILIES, MIXED_VARIANT, MIXED_LATENT_VARIANT, NUM_VARIANTS };

// Flags that a family is tested with.
typedef struct {
    const char *family, *flags;
} Switches;

static inline const char *family_flags(size_t family, const Switches *rows, size_t count) {
    const char *name = families[family].name;
    for (const Switches *row = rows; row < rows + count; row++)
        if (equal(row->family, name)) return lasting(text("--family %s %s", name, row->flags).s);
    return lasting(text("--family %s", name).s);
}

// Only a config has Granite's multipliers and a scaled RoPE. This writes one, whose sizes flags can override.
static inline void put_config_with_constants(void) {
    put_text(
        "constants.json",
        "{\"model_type\": \"granitemoe\", \"num_hidden_layers\": 2, \"hidden_size\": 12, \"vocab_size\": 257, "
        "\"num_attention_heads\": 2, \"num_local_experts\": 4, \"num_experts_per_tok\": 2, \"intermediate_size\": 7, "
        "\"embedding_multiplier\": 1.7, \"attention_multiplier\": 0.25, \"residual_multiplier\": 0.6, "
        "\"logits_scaling\": 1.3, \"rope_scaling\": {\"rope_type\": \"yarn\", \"factor\": 4, \"mscale\": 0.5, "
        "\"mscale_all_dim\": 0.8, \"original_max_position_embeddings\": 64}}");
}

// A family that starts with a dense layer gets three layers, so as to have two with experts.
static inline const char *variant_flags(size_t variant) {
    static const Switches switches[] = {
        {"qwen3_moe", "--heads 4 --kv-heads 2 --head-dim 4"},
        {"mixtral", "--top-k 3 --tie-embeddings"},
        {"olmoe", "--top-k 1"},
        {"deepseek_moe", "--shared-experts 2 --dense-dim 11 --layers 3"},
        {"glm4_moe", "--routed-scale 2.5 --layers 3 --qkv-bias --qk-norm head --head-dim 8 --rotary-fraction 0.5"},
        {"granitemoe", "--config constants.json --head-dim 6 --dim 12 --tie-embeddings"},
        {"deepseek_v2", "--kv-heads 2 --kv-rank 5 --head-dim 3 --rope-dim 4 --v-dim 5 --routed-scale 1.5"},
        {"deepseek_v3", "--kv-heads 2 --kv-rank 5 --q-rank 7 --experts 12 --expert-groups 3 --top-k 3 --layers 3"},
    };
    put_config_with_constants();
    if (variant == DENSE_VARIANT) return "--experts 0 --dense-dim 17";
    if (variant == MIXED_VARIANT)
        return "--bias-rate 0.01 --shared-experts 1 --shared-gate --dense-layers 1 --experts 12 --expert-groups 4";
    if (variant == MIXED_LATENT_VARIANT)
        return "--config constants.json --kv-rank 6 --qk-norm whole --qkv-bias --router sigmoid --renormalize=false "
               "--shared-experts 1 --shared-gate";
    return family_flags(variant, switches, LENGTH(switches));
}

static inline Config router_config(int family, size_t layers, size_t E, size_t K) {
    Config c = with_neutral_values(families[family].defaults);
    c.family = family;
    c.layers = layers;
    c.dense_layers = 0;
    c.experts = E;
    c.top_k = K;
    return c;
}

static bool testing_bf16; // the tests of products then take them in bf16

// Attention's forward pass, and unless dqkv is NULL its backward pass, with NaN in all scratch.
static inline void cpu_attention_within(float *out, float *dqkv, float *dout, const float *qkv, const int *positions,
                                        size_t B, size_t T, const Config *c) {
    const size_t N = B * T;
    float *tiles = nans(thread_count() * attention_scratch(qk_head_dim(c), v_head_dim(c)));
    const Attention a =
        attention_of(out, nans(N * c->heads), tiles, (float *)qkv, (Batch){.B = B, .T = T, .positions = positions},
                     &(Plan){.config = *c, .bf16_products = testing_bf16});
    attention_forward(a);
    float *dkv = nans(N * (q_width(c) + attended_width(c)));
    if (dqkv) attention_backward(a, attention_gradients(dqkv, nans(N * c->heads), dkv, dout, c));
}

static inline void cpu_attention(float *out, float *dqkv, float *dout, const float *qkv, size_t B, size_t T,
                                 const Config *c) {
    cpu_attention_within(out, dqkv, dout, qkv, NULL, B, T, c);
}

// ---------------------------------------------------------------------------------------------------------------------
// A model in memory

// No size is a multiple of a tile.
#define SMALL_BATCH "--seq-len 9 --batch 4 --aux-loss 1 --z-loss 1 "
#define SMALL "--layers 2 --dim 12 --heads 2 --kv-heads 1 --vocab 19 --experts 5 --top-k 2 --expert-dim 7 " SMALL_BATCH

// The run that these flags ask for, with its model built but no data or output.
static inline Run *bare_run(const char *flags) {
    Arguments words = split(flags);
    Run *run = take(1, sizeof *run);
    run->typed = parse_options(words.count, words.at);
    decide_model_and_flags(run, stdout);
    run->setup = set_up_cpu(&run->options, &run->saved, &cpu_backend, SIZE_MAX);
    run->options.micro_batch = run->setup.plan.micro_batch;
    create_model(run);
    return run;
}

// Opens its data, and gives it room for a whole batch of tokens.
static inline void open_run_data(Run *run) {
    const Options *o = &run->options;
    const size_t micro_batch = o->micro_batch;
    find_files(run);
    run->ranks.info = take(1, sizeof(RankInfo));
    read_data(run);
    run->options.micro_batch = micro_batch;
    run->inputs = reallocate(run->inputs, o->batch * o->seq_len, sizeof(int));
    run->targets = reallocate(run->targets, o->batch * o->seq_len, sizeof(int));
}

static inline Model *model_of(const Run *run) { return run->device.model; }
static inline float *state_of(const Run *run, State state, const Tensor *t) {
    return element(model_of(run), state, t, 0);
}
static inline Text name_of(const Tensor *t) {
    const char *role = t->role == LORA_A ? ".A" : t->role == LORA_B ? ".B" : "";
    return t->place == OUTER ? text("%s", t->name) : text("%s.%zu%s", t->name, t->layer, role);
}

// Its weights are large enough that every term matters, and its tokens are the same each time.
static inline Run *small_run(const char *flags) {
    Run *run = bare_run(text("%s %s", starts_with(flags, "--init") ? SMALL_BATCH : SMALL, flags).s);
    FOR_TENSORS(t, run->setup.plan.tensors)
        for (size_t i = 0; i < t->size; i++)
            state_of(run, WEIGHTS, t)[i] =
                (t->init == ONES ? 1.f : 0.f) + (t->init == ZEROS ? 0.1f : 0.3f) * random_normal(t->index, i);
    size_t N = run->options.batch * run->options.seq_len;
    run->inputs = reallocate(run->inputs, N, sizeof(int));
    run->targets = reallocate(run->targets, N, sizeof(int));
    for (size_t n = 0; n < N; n++) {
        run->inputs[n] = (int)(random_bits(99, n) % run->options.model.vocab);
        run->targets[n] = (int)(random_bits(99, n + 1) % run->options.model.vocab);
    }
    return run;
}

// A micro-batch of B sequences, weighted as a part of the whole batch.
static inline Batch sequences(const Run *run, size_t first, size_t B) {
    size_t T = run->options.seq_len;
    float weight = 1 / (float)(run->options.batch * T);
    return (Batch){.inputs = run->inputs + first * T,
                   .targets = run->targets + first * T,
                   .B = B,
                   .T = T,
                   .train = true,
                   .token_weight = weight,
                   .router_weight = weight};
}

// Forward and backward over the whole batch, a micro-batch at a time.
static inline Totals accumulate(Run *run) {
    Totals totals = fresh_totals(run);
    for (size_t first = 0; first < run->options.batch; first += run->options.micro_batch) {
        Batch batch = sequences(run, first, min_size(run->options.micro_batch, run->options.batch - first));
        model_forward_and_loss(model_of(run), batch, &totals);
        model_backward(model_of(run), batch);
    }
    return totals;
}

static inline void step(Run *run, size_t number) {
    Totals totals = accumulate(run);
    const double norm = sqrt(model_reduce_gradients(model_of(run)));
    const Update update = {.step = number,
                           .lr = 0.01,
                           .beta1 = 0.9,
                           .beta2 = 0.95,
                           .eps = 1e-8,
                           .weight_decay = 0.1,
                           .clip_scale = 1 / norm};
    model_optimizer_step(model_of(run), update);
    update_selection_bias(run->device, totals.load, 0.01f);
}

// Unlike state_of, this also serves a tensor that is stored in bf16.
static inline float *values_of(const Run *run, State state, const Tensor *t) {
    float *values = nans(t->size);
    model_read(model_of(run), state, t, (Slice){.count = t->size}, values);
    return values;
}

// A tolerance of 0 asks for the same values.
static inline void check_same_state(const Run *a, const Run *b, State state, double tolerance) {
    FOR_TENSORS(t, a->setup.plan.tensors) {
        if (!has_state(t, state)) continue;
        check_close(name_of(t).s, values_of(a, state, t), widen(values_of(b, state, t), t->size), t->size, tolerance);
    }
}

static inline void check_same_totals(Totals a, Totals b, const Config *c, double tolerance) {
    check_near("loss", a.loss, b.loss, tolerance);
    check_near("aux_loss", a.aux_loss, b.aux_loss, tolerance);
    check_near("z_loss", a.z_loss, b.z_loss, tolerance);
    check_near("entropy", a.entropy, b.entropy, tolerance);
    CHECK(memcmp(a.load, b.load, moe_layers(c) * c->experts * sizeof *a.load) == 0);
}

// Writes the model as a folder that --init reads.
static inline void save_model(const Run *run, const char *folder) {
    Bytes printed;
    JsonWriter checksums = {print_into(&printed), 0};
    make_folders(text("%s/trainer", folder).s);
    write_state(run->device, WEIGHTS, folder, state_files[WEIGHTS], &checksums);
    write_descriptions(&checksums, folder, trainer_state(run));
    fclose(checksums.f);
    free(printed.at);
}

// Returns how far any one logit of the latest forward pass can rise before a token chooses other experts, to within a
// factor of 2, and up to 1/4.
static inline float routing_margin(const Run *run) {
    const Config *c = &run->setup.plan.config;
    const size_t N = run->options.batch * run->options.seq_len, E = c->experts, K = c->top_k;
    Routing moved = {.logits = nans(N * E), .ids = take(N * K, sizeof(int))};
    for (int exponent = -2; exponent >= -26; exponent--) {
        const float margin = ldexpf(1, exponent);
        size_t changed = 0;
        for (const Layer *l = model_of(run)->layers + c->dense_layers; l < model_of(run)->layers + c->layers; l++)
            for (size_t raised = 0; raised < E; raised++) {
                for (size_t i = 0; i < N * E; i++)
                    moved.logits[i] = l->routing.logits[i] + (i % E == raised ? margin : 0);
                router_choose(moved, l->w.router_bias.data, N, c);
                for (size_t slot = 0; slot < N * K; slot++) {
                    bool kept = false;
                    for (size_t k = 0; k < K; k++) kept |= moved.ids[slot] == l->routing.ids[slot / K * K + k];
                    changed += !kept;
                }
            }
        if (!changed) return margin;
    }
    return 0;
}

// ---------------------------------------------------------------------------------------------------------------------
// Fixtures

// A run whose weights are read from this file of a fixture, even if the file holds gradients.
static inline Run *fixture_state(const char *folder, const char *file) {
    Run *run = bare_run(text("--init %s", folder).s);
    read_state(run->device, WEIGHTS, &run->model.stored, text("%s/%s", folder, file).s);
    return run;
}

// Makes the folder "m" a fresh copy, for a test to spoil.
static inline void copy_fixture(const char *name) {
    succeed(text("rm -rf m && cp -R %s/%s m", shell_word(fixtures.s).s, name).s);
}

// Adds an entry to that copy's config.json. Of two equal keys, the later one counts.
static inline void set_key(const char *entry) { edit_file("m/config.json", "\n}", text(",\n%s\n}", entry).s); }
