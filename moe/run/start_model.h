// The stage of starting that decides the model and its tokenizer. They come from a checkpoint under --resume, from a
// model's folder under --init, and otherwise from the flags and --config.
#pragma once
#include "moe/checkpoint/hf_config.h"
#include "moe/checkpoint/verify.h"
#include "moe/data/find_files.h"
#include "moe/model/backend.h"
#include "moe/run/check_flags.h"
#include "moe/run/defaults.h"
#include "moe/run/resume.h"
#include "moe/run/save.h"
#include "moe/run/tuning.h"
#include "moe/run/upcycling.h"
#include "tokenizer/tokenizer.h"

typedef struct {
    Config config;
    Tokenizer tokenizer;        // empty if nothing has named one; the data may add bytes or a chat template
    Text tokenizer_beside_data; // the folder that it was found in, if it came with the token files; or ""
    Text origin;                // the folder that the weights come from, or "" for fresh weights
    Config stored;              // the model that is there

    // Under --lora, `origin` is the base model.
    Text adapter; // the folder that the adapters come from, or "" for fresh ones
    BaseModel base;
} ChosenModel;

static bool is_upcycled(const ChosenModel *model) {
    return *model->origin.s && model->config.experts && !model->stored.experts;
}

// A typed --family says how to read a model type that two families share.
static const char *typed_family(const Options *o) {
    return was_typed(o, &o->model.family) ? families[o->model.family].name : NULL;
}

// Any model gets a selection bias if --bias-rate asks for one. It starts at 0, and so changes nothing at first.
static Config completed(Config c, const Options *o, size_t vocab) {
    c.selection_bias |= o->bias_rate > 0; // "auto" is NaN
    return with_model_defaults(c, vocab);
}

// ---------------------------------------------------------------------------------------------------------------------
// A model with fresh weights

static Config config_of_flags(const Options *o, size_t vocab) {
    Config c = with_neutral_values(with_family_defaults(o->model, o));
    c.norm_eps = 1e-6;
    c.rope_interleaved = true;
    return completed(c, o, vocab);
}

// Latent attention comes with a family that has it, and goes with one that has not. A typed --kv-rank still wins.
static Config with_attention_of_family(Config c, const Config *base, const Options *o) {
    const bool is_latent = families[c.family].latent_attention;
    if (is_latent == families[base->family].latent_attention || is_latent == (base->kv_rank > 0)) return c;
    if (!was_typed(o, &o->model.kv_rank)) c.kv_rank = AUTO;
    if (is_latent && c.kv_rank && !was_typed(o, &o->model.kv_heads)) c.kv_heads = AUTO;
    return c;
}

// Returns the model of --config, changed by any model flags that were typed. `family` is as in a ConfigFile.
static Config config_of_file(const Options *o, size_t vocab, const char *family) {
    refuse_hub_name("--config", o->config, " --include config.json");
    const Text path = is_folder(o->config) ? text("%s/config.json", o->config) : text("%s", o->config);
    Json *json = json_read(path.s);
    const Config base = config_read((ConfigFile){.json = json, .path = path.s, .family = family});
    json_free(json);

    // Fresh weights have seen no positions, but a scaled RoPE is defined by how many it is for.
    Config c = base;
    if (!base.rope_scaling.type) c.max_positions = 0;

    // The file says nothing of the parts that its model lacks, in case a flag adds them.
    if (!base.experts) {
        c.top_k = o->model.top_k;
        c.expert_dim = c.dense_layers = AUTO;
    }
    if (!base.dense_dim) c.dense_dim = AUTO;
    if (!base.kv_rank) {
        c.rope_dim = c.v_dim = AUTO;
        c.rope_interleaved = true;
    }
    c = with_typed_flags(c, o, is_model_flag);
    if (c.family != base.family) {
        c = with_family_defaults(c, o);
        c = with_attention_of_family(c, &base, o);
    } else if (!base.experts) {
        const Config attention = c;
        c = with_family_defaults(c, o);
        c.qk_norm = attention.qk_norm;
        c.qkv_bias = attention.qkv_bias;
    }
    return completed(c, o, vocab);
}

// A single gate that is renormalised is always 1, so the router could not learn from the text.
static bool drops_renormalizing(const Options *o, const Config *c) {
    return o->steps && c->top_k == 1 && c->renormalize && !was_typed(o, &o->model.renormalize);
}

static ChosenModel fresh_model(const Options *o, FILE *notes) {
    ChosenModel model = {0};
    const WeightedPaths data = training_paths(o);
    for (size_t i = 0; i < data.count && !o->tokenizer && !*model.tokenizer_beside_data.s; i++)
        if (data.at[i].path) model.tokenizer_beside_data = tokenizer_beside(data.at[i].path, o->out);
    const char *tokenizer = *model.tokenizer_beside_data.s ? model.tokenizer_beside_data.s : o->tokenizer;
    if (tokenizer) model.tokenizer = tokenizer_at(tokenizer);

    const size_t vocab = tokenizer ? model.tokenizer.size : BYTE_VOCAB;
    model.config = o->config ? config_of_file(o, vocab, typed_family(o)) : config_of_flags(o, vocab);
    if (model.config.vocab < model.tokenizer.size)
        die("%s has %zu ids, and the model's vocabulary only %zu; use --vocab auto", model.tokenizer.path.s,
            model.tokenizer.size, model.config.vocab);
    if (drops_renormalizing(o, &model.config)) {
        model.config.renormalize = false;
        say(notes, "note        with --top-k 1 the gate is not renormalised, so that the router learns from the text");
    }
    return model;
}

// Under --lora, only the adapters start afresh.
static void initialize_weights(Device d, uint64_t seed) {
    float *values = allocate(SLICE_LIMIT, sizeof *values);
    FOR_TENSORS(t, d.plan->tensors) {
        if (t->role == BASE && d.plan->config.tuning.lora_rank) continue;
        for (Slice rest = local_slice(d.plan, WEIGHTS, t); rest.count;) {
            const Slice slice = take_slice(&rest);
            initial_values(values, &d.plan->config, t, slice.first, slice.count, seed);
            d.backend->write(d.model, WEIGHTS, t, slice, values);
        }
    }
    free(values);
}

// ---------------------------------------------------------------------------------------------------------------------
// A model with saved weights. Flags may repeat what it has. Under --init, those that change no tensor may also differ.

// The remedy for someone who wants a model other than the saved one.
static const char *way_to_fresh_weights(bool resumed) {
    return resumed ? "for fresh weights give another --out and no --init" : "for fresh weights drop --init";
}

// Some flags may have shaped the saved model without being kept in it, as --top-k does a dense MLP's width.
static void check_flags_repeat(const Options *o, const Config *saved, const char *folder, bool resumed) {
    Config asked = *saved;
    FOR_OPTIONS(flag)
        if (is_model_flag(flag) && row_was_typed(o, flag) && !equal(flag_get(o, flag).s, "auto"))
            flag_copy(&asked, o, flag);
    asked = without_unused_settings(asked);
    FOR_OPTIONS(flag)
        if (is_model_flag(flag) && row_was_typed(o, flag) && flag_differs(&asked, saved, flag))
            die("--%s is %s, but the model in %s has %s; drop --%s, or %s", flag->name, flag_get(o, flag).s, folder,
                flag_get(saved, flag).s, flag->name, way_to_fresh_weights(resumed));
}

static void check_config_repeats(const Options *o, const Config *saved, const char *folder, bool resumed) {
    Config asked = config_of_file(o, saved->vocab, families[saved->family].name);
    if (drops_renormalizing(o, &asked)) asked.renormalize = saved->renormalize;
    asked.selection_bias |= saved->selection_bias; // an earlier --bias-rate may have added it
    const Text difference = model_difference(&asked, saved);
    if (*difference.s)
        die("--config %s differs in %s from the model in %s; drop --config, or %s", o->config, difference.s, folder,
            way_to_fresh_weights(resumed));
}

// Weights that have a tokenizer keep it, since their ids mean nothing under another.
static Tokenizer tokenizer_of_weights(const Options *o, const char *folder, bool resumed, FILE *notes) {
    Tokenizer own = tokenizer_in(folder);
    // A resumed run has its tokenizer in the checkpoint, so the path that it first came from need not exist any more.
    if (!o->tokenizer || (resumed && !was_typed_now(o, &o->tokenizer))) return own;

    Tokenizer other = tokenizer_at(o->tokenizer);
    if (own.size) {
        if (own.vocabulary != other.vocabulary)
            die("--tokenizer %s is not the one that the weights in %s have; drop --tokenizer, or %s", o->tokenizer,
                folder, way_to_fresh_weights(resumed));
        if (!resumed)
            say(notes, "warning     --tokenizer has no effect, since the weights in %s keep their own", folder);
        tokenizer_free(&other);
        return own;
    }
    other.files[GENERATION_CONFIG] = own.files[GENERATION_CONFIG]; // it belongs to the model
    own.files[GENERATION_CONFIG].at = NULL;
    tokenizer_free(&own);
    return other;
}

// Some published models have added tokens past their embedding, which do no harm until a text has one.
static void check_embedding_fits(const Tokenizer *t, size_t vocab, const char *folder) {
    if (t->size > vocab + t->added)
        die("%s has %zu ids, and the embedding in %s only %zu; use the tokenizer that those weights were trained with, "
            "or for fresh weights drop --init and use --tokenizer %s",
            t->path.s, t->size, folder, vocab, t->path.s);
}

static void note_changes(FILE *notes, const Config *c, const Config *stored) {
    const bool upcycles = c->experts && !stored->experts;
    FOR_FLAGS(flag, model_flags) {
        const bool is_for_rope =
            flag->field == offsetof(Config, rope_theta) || flag->field == offsetof(Config, rotary_fraction);
        if ((!upcycles || is_for_rope) && flag_differs(c, stored, flag))
            say(notes, "changed     --%s from %s to %s", flag->name, flag_get(stored, flag).s, flag_get(c, flag).s);
    }
    if (!upcycles && c->selection_bias && !stored->selection_bias)
        say(notes, "changed     --bias-rate gives the routers a selection bias, which starts at 0");
    if (upcycles && !c->renormalize)
        say(notes, "warning     without --renormalize, the upcycled model does not start as the dense one");
}

// The usual remedies for a wrong --top-k change --experts, which saved weights do not allow.
static void check_top_k_fits(const Config *c, const Config *stored, const char *folder) {
    if (!stored->experts || (c->top_k >= 1 && c->top_k <= stored->experts)) return;
    die("--top-k must be from 1 to %zu, the number of experts in the model in %s; drop --top-k", stored->experts,
        folder);
}

static Config saved_config(const Options *o, Config stored, const char *folder, bool resumed) {
    check_ranges(&stored);
    refuse_saved_problem(shape_problem(&stored), folder, "use another model");
    const bool upcycles = !resumed && !stored.experts && o->model.experts && was_typed(o, &o->model.experts);
    Config c = resumed ? stored : upcycles ? upcycled(o, stored, folder) : with_typed_flags(stored, o, keeps_tensors);
    check_top_k_fits(&c, &stored, folder);
    c = completed(c, o, c.vocab);
    if (resumed) refuse_saved_problem(top_1_problem(o, &c), folder, "train it with --init and --renormalize=false");
    if (o->config) check_config_repeats(o, &c, folder, resumed);
    check_flags_repeat(o, &c, folder, resumed);
    return c;
}

static ChosenModel saved_model(const Options *o, const char *folder, ConfigFile file, bool resumed, FILE *notes) {
    ChosenModel model = {.stored = config_read(file), .origin = text("%s", folder)};
    model.config = saved_config(o, model.stored, folder, resumed);
    note_changes(notes, &model.config, &model.stored);
    model.tokenizer = tokenizer_of_weights(o, folder, resumed, notes);
    if (!resumed) check_embedding_fits(&model.tokenizer, model.config.vocab, folder);
    adopt_model_ids(&model.tokenizer, file.json);
    return model;
}

// Only its weights tell Qwen's own qwen2_moe from a DeepSeekMoE that was saved as one.
static const char *family_of_weights(ConfigFile file, const char *folder) {
    if (!config_type(file)->always_has_qkv_bias || !has_weights(folder)) return NULL;
    return uses_biases_or_gates(text("%s/" WEIGHTS_FILE, folder).s) ? "qwen2_moe" : "deepseek_moe";
}

// Only Python can read PyTorch's pickles. The command adds a file and changes none, and needs no class for the model.
static void refuse_pickles(const char *folder) {
    const Text pickle = text("%s/pytorch_model.bin", folder);
    if (has_weights(folder) || !(exists(pickle.s) || exists(text("%s.index.json", pickle.s).s))) return;
    die("%s has its weights as pytorch_model.bin, and train_moe reads only safetensors; in that folder, run "
        "`python3 -c \"import glob, torch, safetensors.torch as st; st.save_file({name: w.contiguous().clone() "
        "for f in glob.glob('pytorch_model*.bin') for name, w in torch.load(f, 'cpu', weights_only=True).items()}, "
        "'" WEIGHTS_FILE "', {'format': 'pt'})\"`, which needs the packages torch and safetensors",
        folder);
}

// --init names a model's folder, an adapter's, or a run's, whose newest checkpoint is then taken.
static Text init_folder(const Options *o, FILE *notes) {
    refuse_hub_name("--init", o->init, "");
    if (!is_folder(o->init))
        die("--init %s is not a folder; give a run's folder, or a downloaded model's with its config.json", o->init);
    const size_t step = newest_intact_checkpoint(o->init, false, notes);
    if (step != SIZE_MAX) return checkpoint_path(o->init, step);
    if (!exists(text("%s/config.json", o->init).s) && !has_adapter(o->init))
        die("--init %s has neither a config.json, an " ADAPTER_FILE " nor a checkpoint; check the path", o->init);
    return text("%s", o->init);
}

static ChosenModel model_in_folder(const Options *o, Text folder, FILE *notes) {
    const Text path = text("%s/config.json", folder.s);
    Json *json = json_read(path.s);
    ConfigFile file = {.json = json, .path = path.s};
    file.family = typed_family(o) ? typed_family(o) : family_of_weights(file, folder.s);
    if (json_get(json, "quantization_config") && config_type(file))
        die("%s: \"quantization_config\" says that the weights are quantised, and train_moe reads only F32, BF16 and "
            "F16; take such a copy of them, or for fresh weights of this shape drop --init and use --config %s",
            path.s, folder.s);
    const ChosenModel model = saved_model(o, folder.s, file, false, notes);
    json_free(json);
    if (!o->dry_run) refuse_pickles(folder.s);
    return model;
}

// ---------------------------------------------------------------------------------------------------------------------
// Variant: --lora and --freeze. moe/run/tuning.h has the rules.

static bool is_adapter(const char *folder) { return has_adapter(folder) && !has_weights(folder); }

// An adapter's own tokenizer comes before its base's, since it may have gained a chat template.
static ChosenModel model_of_adapter(const Options *o, Text folder, FILE *notes) {
    ChosenModel model = model_in_folder(o, base_folder(folder.s), notes);
    model.adapter = folder;
    Tokenizer its_own = tokenizer_in(folder.s);
    if (!its_own.size) {
        tokenizer_free(&its_own);
        return model;
    }
    Json *config = json_read(text("%s/config.json", model.origin.s).s);
    adopt_model_ids(&its_own, config);
    json_free(config);
    tokenizer_free(&model.tokenizer);
    model.tokenizer = its_own;
    return model;
}

// An adapter's checkpoint has all but the base's weights. A typed --init may say where those have moved to.
static ChosenModel with_base_of_checkpoint(ChosenModel model, const Options *o, FILE *notes) {
    model.adapter = model.origin;
    if (was_typed_now(o, &o->init)) model.origin = init_folder(o, notes);
    if (is_adapter(model.origin.s)) model.origin = base_folder(model.origin.s);
    const Text path = text("%s/config.json", model.origin.s);
    Json *json = json_read(path.s);
    const Config of_run = model.stored;
    model.stored = config_read((ConfigFile){.json = json, .path = path.s, .family = families[of_run.family].name});
    json_free(json);
    if (*model_difference(&of_run, &model.stored).s) refuse_other_base(model.adapter.s, model.origin.s);
    return model;
}

static Tuning choose_tuning(const Options *o, const SavedRun *saved, const ChosenModel *model) {
    const Config *c = &model->config;
    Tuning t = saved->has_checkpoint ? tuning_of_checkpoint(o, saved, c)
               : *model->adapter.s   ? tuning_of_adapter(o, model->adapter.s, c)
                                     : tuning_of_flags(o, c);
    if (t.lora_rank && !*model->origin.s) die("--lora adapts a trained model; give that as --init, or drop --lora");
    if (t.lora_rank && *model_difference(c, &model->stored).s)
        die("an adapter must fit its base as that is, and the flags change %s of the model in %s; drop --lora, or "
            "first save the changed model with --steps 0 and --out",
            model_difference(c, &model->stored).s, model->origin.s);

    // A run that takes no step trains nothing either, so it too can leave the weights in bf16.
    const bool only_runs = !o->steps && !o->dry_run;
    if (!*model->origin.s || is_upcycled(model) || !(freezes_any(&t) || only_runs)) return t;
    t.keeps_bf16 = json_get(saved->file, "keeps_bf16") || has_matrices_in_bf16(model->origin.s);
    for (ModelPart part = 0; only_runs && t.keeps_bf16 && part < NUM_PARTS; part++) t.frozen[part] = true;
    return t;
}

static void load_base_and_adapters(Device d, ChosenModel *model, uint64_t seed, size_t step) {
    checkpoint_load(d, &model->stored, model->origin.s, false);
    model->base =
        (BaseModel){.folder = lasting_path(model->origin.s), .stored = model->stored, .checksum = base_checksum(d)};
    initialize_weights(d, seed);
    if (!*model->adapter.s) return;
    check_base(model->adapter.s, model->origin.s, model->base.checksum);
    for (State s = WEIGHTS; s < NUM_STATES; s++)
        if (has_state_file(d.plan, s) && (s == WEIGHTS || step > 0))
            read_adapters(d, s, &model->stored, text("%s/%s", model->adapter.s, adapter_file(s)).s, step > 0);
}

// ---------------------------------------------------------------------------------------------------------------------
// The stage

static ChosenModel init_model(const Options *o, FILE *notes) {
    const Text folder = init_folder(o, notes);
    return is_adapter(folder.s) ? model_of_adapter(o, folder, notes) : model_in_folder(o, folder, notes);
}

static ChosenModel resumed_model(const Options *o, const SavedRun *saved, FILE *notes) {
    const Text path = text("%s/" STATE_FILE, saved->checkpoint.s);
    const ConfigFile file = {.json = json_get(saved->file, "config"), .path = path.s};
    const ChosenModel model = saved_model(o, saved->checkpoint.s, file, true, notes);
    return saved->options.lora ? with_base_of_checkpoint(model, o, notes) : model;
}

static ChosenModel choose_model(const Options *o, const SavedRun *saved, FILE *notes) {
    ChosenModel model = saved->has_checkpoint ? resumed_model(o, saved, notes)
                        : o->init             ? init_model(o, notes)
                                              : fresh_model(o, notes);
    model.config.tuning = choose_tuning(o, saved, &model);
    return model;
}

// Gives the model on the device its weights, and AdamW its moments if the run has taken a step.
static void load_weights(Device d, ChosenModel *model, uint64_t seed, size_t step) {
    if (model->config.tuning.lora_rank) {
        load_base_and_adapters(d, model, seed, step);
        return;
    }
    if (*model->origin.s) checkpoint_load(d, &model->stored, model->origin.s, step > 0);
    else initialize_weights(d, seed);
    if (is_upcycled(model)) initialize_upcycled_routers(d, &model->stored, seed);
}
