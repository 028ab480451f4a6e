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
#include "tokenizer/tokenizer.h"

typedef struct {
    Config config;
    Tokenizer tokenizer;          // empty if nothing has named one
    Text tokenizer_beside_data;   // the folder that it was found in, if it came with the token files; or ""
    Text origin;                  // the folder that the weights come from, or "" for fresh weights
    const ModelType *origin_type; // this says how the tensors are named there
} ChosenModel;

// Upcycling makes an MoE from a dense model's weights (Komatsuzaki et al. 2023, "Sparse Upcycling").
static bool is_upcycled(const ChosenModel *model) {
    return *model->origin.s && model->config.experts && !model->origin_type->key.experts;
}

// ---------------------------------------------------------------------------------------------------------------------
// A model with fresh weights

static Config config_of_flags(const Options *o, size_t vocab) {
    Config c = o->model;
    c.norm_eps = 1e-6;
    apply_family(&c);
    return with_model_defaults(c, vocab);
}

// Returns the model of --config, changed by any model flags that were typed.
static Config config_of_file(const Options *o, size_t vocab) {
    refuse_hub_name("--config", o->config, " --include config.json");
    const Text path = is_folder(o->config) ? text("%s/config.json", o->config) : text("%s", o->config);
    Json *json = json_read(path.s);
    const Config base = config_read((ConfigFile){.json = json, .path = path.s});
    json_free(json);

    Config c = base;
    c.max_positions = 0; // fresh weights have seen no positions
    if (!base.experts) { // it says nothing of experts, in case --experts adds some
        c.top_k = o->model.top_k;
        c.expert_dim = AUTO;
        c.dense_layers = AUTO;
    }
    if (!base.dense_dim) c.dense_dim = AUTO;
    FOR_OPTIONS(flag)
        if (is_model_flag(flag) && row_was_typed(o, flag)) flag_copy(&c, o, flag);
    if (c.family != base.family) apply_family(&c);
    return with_model_defaults(c, vocab);
}

static ChosenModel fresh_model(const Options *o) {
    ChosenModel model = {0};
    if (o->data && !o->tokenizer) model.tokenizer_beside_data = tokenizer_beside(o->data, o->out);
    const char *tokenizer = *model.tokenizer_beside_data.s ? model.tokenizer_beside_data.s : o->tokenizer;
    if (tokenizer) model.tokenizer = tokenizer_at(tokenizer);

    const size_t vocab = tokenizer ? model.tokenizer.size : BYTE_VOCAB;
    model.config = o->config ? config_of_file(o, vocab) : config_of_flags(o, vocab);
    if (model.config.vocab < model.tokenizer.size)
        die("%s has %zu ids, and the model's vocabulary only %zu; use --vocab auto", model.tokenizer.path.s,
            model.tokenizer.size, model.config.vocab);
    check_fresh_family(o, &model.config);
    return model;
}

// ---------------------------------------------------------------------------------------------------------------------
// A model with saved weights. Flags may repeat what it has, but not change it.

// Each expert is a copy of the dense MLP. A token's gates sum to 1, so the model at first computes what it did before.
static Config upcycled(Config c, const Config *flags, const char *folder) {
    if (flags->expert_dim != AUTO && flags->expert_dim != c.dense_dim)
        die("--expert-dim is %zu, but experts that are upcycled from %s are whole copies of its MLP, of width %zu; "
            "use --expert-dim auto",
            flags->expert_dim, folder, c.dense_dim);
    c.experts = flags->experts;
    c.top_k = flags->top_k;
    c.expert_dim = c.dense_dim;
    c.dense_layers = flags->dense_layers == AUTO ? 0 : flags->dense_layers;
    return c;
}

// The remedy for someone who wants a model other than the saved one.
static const char *way_to_fresh_weights(bool resumed) {
    return resumed ? "for fresh weights give another --out and no --init" : "for fresh weights drop --init";
}

static void check_flags_repeat(const Options *o, const Config *saved, const char *folder, bool resumed) {
    // Some flags may have shaped the saved model without being kept in it, as --top-k does a dense MLP's width.
    Config asked = o->model;
    if (!saved->experts) {
        asked.top_k = 0;
        asked.expert_dim = 0;
        asked.dense_layers = saved->layers;
    }
    if (!saved->dense_layers) asked.dense_dim = 0;
    FOR_FLAGS(flag, model_flags) {
        if (!was_typed(o, (const char *)&o->model + flag->field) || equal(flag_get(&asked, flag).s, "auto")) continue;
        if (flag_differs(&asked, saved, flag))
            die("--%s is %s, but the model in %s has %s; drop --%s, or %s", flag->name, flag_get(&asked, flag).s,
                folder, flag_get(saved, flag).s, flag->name, way_to_fresh_weights(resumed));
    }
}

// Returns the name of a flag in which two models differ, or else of a key of config.json, or else "".
static Text model_difference(const Config *a, const Config *b) {
    FOR_FLAGS(flag, model_flags)
        if (flag_differs(a, b, flag)) return text("%s", flag->name);
    const Bytes x = config_fingerprint(*a);
    const Bytes y = config_fingerprint(*b);
    const char *line = x.at; // each has one key
    for (size_t i = 0; x.at[i] && x.at[i] == y.at[i]; i++)
        if (x.at[i] == '\n') line = x.at + i + 1;
    const Text key = equal(x.at, y.at) ? (Text){""} : text("%.*s", (int)strcspn(line, ":") - 2, line + 2);
    free(x.at);
    free(y.at);
    return key;
}

static void check_config_repeats(const Options *o, const Config *saved, const char *folder, bool resumed) {
    const Config asked = config_of_file(o, saved->vocab);
    const Text difference = model_difference(&asked, saved);
    if (*difference.s)
        die("--config %s differs in %s from the model in %s; drop --config, or %s", o->config, difference.s, folder,
            way_to_fresh_weights(resumed));
}

// Weights that have a tokenizer keep it, since their ids mean nothing under another.
static Tokenizer tokenizer_of_weights(const Options *o, const char *folder, bool resumed, FILE *notes) {
    Tokenizer own = tokenizer_in(folder);
    // A resumed run has its tokenizer in the checkpoint, so the path that it first came from need not exist any more.
    const bool reads_flag = !resumed || o->source[row_of_field(o, &o->tokenizer)] == FROM_THIS_COMMAND;
    if (!o->tokenizer || !reads_flag) return own;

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

static Config saved_config(const Options *o, const char *folder, ConfigFile file, bool resumed) {
    Config c = config_read(file);
    c = with_model_defaults(c, c.vocab);
    check_ranges(&c);
    refuse_saved_problem(type_problem(&c), folder, "use another model");
    refuse_saved_problem(shape_problem(&c), folder, "use another model");
    refuse_saved_problem(top_1_problem(o, &c), folder, "it can only be evaluated, with --init and --steps 0");

    if (!resumed && !c.experts && o->model.experts && was_typed(o, &o->model.experts))
        c = with_model_defaults(upcycled(c, &o->model, folder), c.vocab);
    if (o->config) check_config_repeats(o, &c, folder, resumed);
    check_flags_repeat(o, &c, folder, resumed);
    refuse_problem(family_problem(o, &c));
    return c;
}

static ChosenModel saved_model(const Options *o, const char *folder, ConfigFile file, bool resumed, FILE *notes) {
    ChosenModel model = {.config = saved_config(o, folder, file, resumed), .origin = text("%s", folder)};
    model.origin_type = config_type(file, NULL);
    model.tokenizer = tokenizer_of_weights(o, folder, resumed, notes);
    if (!resumed) check_embedding_fits(&model.tokenizer, model.config.vocab, folder);
    adopt_model_ids(&model.tokenizer, file.json);
    return model;
}

// Only Python can read PyTorch's pickles. The command adds a file and changes none, and needs no class for the model.
static void refuse_pickles(const char *folder) {
    const Text pickle = text("%s/pytorch_model.bin", folder);
    if (has_weights(folder) || !(exists(pickle.s) || exists(text("%s.index.json", pickle.s).s))) return;
    die("%s has its weights as pytorch_model.bin, and train_moe reads only safetensors; in that folder, run "
        "`python3 -c \"import glob, torch, safetensors.torch as st; st.save_file({name: w.contiguous().clone() "
        "for f in glob.glob('pytorch_model*.bin') for name, w in torch.load(f, 'cpu', weights_only=True).items()}, "
        "'" WEIGHTS_FILE "', {'format': 'pt'})\"`",
        folder);
}

// --init names a model's folder, or a run's, whose newest checkpoint is then taken.
static ChosenModel init_model(const Options *o, FILE *notes) {
    refuse_hub_name("--init", o->init, "");
    if (!is_folder(o->init))
        die("--init %s is not a folder; give a run's folder, or a downloaded model's with its config.json", o->init);
    const size_t step = newest_intact_checkpoint(o->init, false, notes);
    const Text folder = step == SIZE_MAX ? text("%s", o->init) : checkpoint_path(o->init, step);
    const Text path = text("%s/config.json", folder.s);
    if (step == SIZE_MAX && !exists(path.s))
        die("--init %s has neither a config.json nor a checkpoint; check the path", o->init);
    Json *json = json_read(path.s);
    const ChosenModel model = saved_model(o, folder.s, (ConfigFile){.json = json, .path = path.s}, false, notes);
    json_free(json);
    if (!o->dry_run) refuse_pickles(folder.s);
    return model;
}

// ---------------------------------------------------------------------------------------------------------------------
// The stage

static ChosenModel choose_model(const Options *o, const SavedRun *saved, FILE *notes) {
    if (!saved->has_checkpoint) return o->init ? init_model(o, notes) : fresh_model(o);
    const Text path = text("%s/" STATE_FILE, saved->checkpoint.s);
    const ConfigFile file = {.json = json_get(saved->file, "config"), .path = path.s};
    return saved_model(o, saved->checkpoint.s, file, true, notes);
}

// Gives all tensors their initial values, or only the routers, which are all that an upcycled model lacks.
static void initialize_weights(Device d, uint64_t seed, bool only_routers) {
    float *values = allocate(SLICE_LIMIT, sizeof *values);
    FOR_TENSORS(t, d.plan->tensors) {
        if (only_routers && !IS_TENSOR(t, router)) continue;
        for (Slice rest = local_slice(d.plan, WEIGHTS, t); rest.count;) {
            const Slice slice = take_slice(&rest);
            initial_values(values, &d.plan->config, t, slice.first, slice.count, seed);
            d.backend->write(d.model, WEIGHTS, t, slice, values);
        }
    }
    free(values);
}

// Gives the model on the device its weights, and AdamW its moments if the run has taken a step.
static void load_weights(Device d, const ChosenModel *model, uint64_t seed, size_t step) {
    if (*model->origin.s) checkpoint_load(d, model->origin_type, model->origin.s, step > 0);
    if (!*model->origin.s || is_upcycled(model)) initialize_weights(d, seed, is_upcycled(model));
}
