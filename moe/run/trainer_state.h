// What a run saves beside its tensors, so that it can be resumed: its flags, in settings.json, and those again with its
// progress, in each checkpoint's trainer/state.json. docs/formats.md describes both files.
#pragma once
#include "moe/base/json.h"
#include "moe/checkpoint/hf_config.h"
#include "moe/model/plan.h"
#include "moe/run/health.h"
#include "moe/run/options.h"
#include "tokenizer/tokenizer.h"

enum { CHECKPOINT_FORMAT = 2 }; // the newest

// How far a run has come. With the weights and the optimiser's moments, this is all of its state.
typedef struct {
    size_t step, tokens;
    size_t position; // sequences taken from all the data that the run has had
    double elapsed;  // seconds, summed over all its starts
    size_t run_id;   // drawn at each start; moe/checkpoint/folder.h says why
    Health health;
} Progress;

// One source of the training data, and how far the run has come in it.
typedef struct {
    size_t tokens, digest;  // of all of it; a resumed run knows it by these, wherever it has moved
    size_t train_tokens;    // how many of the tokens are not held out for validation
    double share;           // of the sequences that are trained on
    size_t position, mixed; // as in a MixedSource
} SourceState;

typedef struct {
    SourceState sources[MAX_WEIGHTED_PATHS];
    size_t count;
    size_t rules; // the DATA_RULES by which the files were read, which is 0 for release 0.1.0
} DataState;

// ---------------------------------------------------------------------------------------------------------------------
// The flags

// Paths are saved absolute, so that a run can be resumed from another folder. If the path is a glob, wildcard
// characters in the name of the working directory are escaped.
static Text saved_path(const char *path) {
    if (*path == '/' || !is_glob(path)) return absolute_path(path);
    const Text here = absolute_path("");
    Text escaped = {""};
    for (const char *s = here.s; *s; s++) escaped = text("%s%s%c", escaped.s, strchr("*?[\\", *s) ? "\\" : "", *s);
    return text("%s%s", escaped.s, path);
}

// Whether a typed path stands for a saved one. Their spelling settles that for a glob, or for a path that is gone.
static bool is_saved_as(const char *typed, const char *saved) {
    return equal(saved_path(typed).s, saved) || same_place(typed, saved);
}

// JSON cannot hold a string that is not UTF-8. Its exact bytes then follow in hexadecimal, as in "data_hex".
static void write_string_flag(JsonWriter *w, const char *key, const char *s) {
    json_put_string(w, key, s);
    if (is_utf8(s)) return;
    fputc('"', json_key(w, text("%s_hex", key).s));
    for (; *s; s++) fprintf(w->f, "%02x", (unsigned char)*s);
    fputc('"', w->f);
}

// Decodes hexadecimal in place.
static char *decode_hex(char *s) {
    const size_t size = strlen(s) / 2;
    for (size_t i = 0; i < size; i++) s[i] = (char)strtoul((char[]){s[2 * i], s[2 * i + 1], 0}, NULL, 16);
    s[size] = 0;
    return s;
}

// A list is saved as it was typed, since its paths are the log's keys. They follow again, absolute, as in "mix_paths".
static void write_weighted_paths(JsonWriter *w, const char *key, const WeightedPaths *list) {
    fputs(list->count ? "[" : "null", json_key(w, key));
    if (!list->count) return;
    for (size_t i = 0; i < list->count; i++) {
        json_write_string(w->f, list->at[i].word);
        fputs(i + 1 < list->count ? ", " : "]", w->f);
    }
    fputc('[', json_key(w, text("%s_paths", key).s));
    for (size_t i = 0; i < list->count; i++) {
        json_write_string(w->f, saved_path(list->at[i].path).s);
        fputs(i + 1 < list->count ? ", " : "]", w->f);
    }
}

static bool has_valid_weighted_paths(const Json *words, const Flag *flag) {
    size_t count = 0;
    for (const Json *word = json_first(words); word; word = word->next, count++)
        if (!flag_accepts(flag, json_text(word))) return false;
    return words->type == JSON_ARRAY && count <= MAX_WEIGHTED_PATHS;
}

static void read_weighted_paths(Options *o, const Flag *flag, const Json *settings) {
    const Text key = flag_json_name(flag);
    WeightedPaths *list = (WeightedPaths *)(void *)((char *)o + flag->field);
    const Json *path = json_first(json_get(settings, text("%s_paths", key.s).s));
    for (const Json *word = json_first(json_get(settings, key.s)); word; word = word->next) {
        add_weighted_path(list, flag, json_text(word));
        if (*json_text(path)) list->at[list->count - 1].path = json_text(path);
        if (path) path = path->next;
    }
}

static void write_settings(JsonWriter w, const Options *o, const Plan *plan) {
    json_put_string(&w, "version", VERSION);
    json_put_count(&w, "params", plan->tensors.params);
    json_put_count(&w, "active_params", plan->tensors.active_params);
    json_put_count(&w, "flops_per_token", flops_per_token(&plan->config, plan->seq_len));
    FOR_OPTIONS(flag) {
        const Text key = flag_json_name(flag);
        if (flag->type == WEIGHTED_PATHS) write_weighted_paths(&w, key.s, flag_paths(o, flag));
        else if (!is_string_flag(flag)) flag_write_json(&w, key.s, o, flag);
        else if (!flag_string(o, flag)) fputs("null", json_key(&w, key.s));
        else if (flag->type == PATH) write_string_flag(&w, key.s, saved_path(flag_string(o, flag)).s);
        else write_string_flag(&w, key.s, flag_string(o, flag));
    }
    if (o->examples) json_put_string(&w, "chat_date", o->chat_date);
    if (*o->kernels_chosen_on) json_put_string(&w, "kernels_chosen_on", o->kernels_chosen_on);
    if (o->memory_was_tight) json_put_bool(&w, "memory_was_tight", true);

    size_t listed = 0;
    fputc('[', json_key(&w, "given"));
    FOR_OPTIONS(flag)
        if (row_was_typed(o, flag)) fprintf(w.f, "%s\"%s\"", listed++ ? ", " : "", flag_json_name(flag).s);
    fputc(']', w.f);
    json_end(&w);
}

// settings.json has no checksum, so this is all that can be checked.
static bool has_valid_flags(const Json *settings) {
    FOR_OPTIONS(flag) {
        const Json *value = json_get(settings, flag_json_name(flag).s);
        if (!value) continue;
        const bool valid = flag->type == WEIGHTED_PATHS ? has_valid_weighted_paths(value, flag)
                                                        : value->string && flag_accepts(flag, value->string);
        if (!valid) return false;
    }
    return true;
}

// Reads a run's flags, once. Their strings point into `settings`. A flag that is newer than the run has its default.
static Options read_settings(const Json *settings) {
    Options o = {0};
    FOR_OPTIONS(flag) {
        const Text key = flag_json_name(flag);
        const Json *value = json_get(settings, key.s);
        const Json *hex = json_get(settings, text("%s_hex", key.s).s);
        if (flag->type == WEIGHTED_PATHS) read_weighted_paths(&o, flag, settings);
        else if (*json_text(hex)) flag_set(&o, flag, decode_hex(hex->string));
        else if (value && value->string) flag_set(&o, flag, value->string);
        else flag_set_default(&o, flag);

        for (const Json *given = json_first(json_get(settings, "given")); given; given = given->next)
            if (equal(json_text(given), key.s)) o.source[row_of(flag)] = FROM_EARLIER_COMMAND;
    }
    snprintf(o.kernels_chosen_on, sizeof o.kernels_chosen_on, "%s", json_text(json_get(settings, "kernels_chosen_on")));
    snprintf(o.chat_date, sizeof o.chat_date, "%s", json_text(json_get(settings, "chat_date")));
    o.memory_was_tight = json_get(settings, "memory_was_tight");
    return o;
}

// ---------------------------------------------------------------------------------------------------------------------
// trainer/state.json

// The model that a run under --lora adapts.
typedef struct {
    Text folder; // absolute
    Config stored;
    size_t checksum;
} BaseModel;

// All that a checkpoint says of its run.
typedef struct {
    const Options *options;
    const Plan *plan;
    const Tokenizer *tokenizer;
    Progress progress;
    DataState data;
    const BaseModel *base;
    Bytes first_experts; // of moe/run/churn.h, or empty
} TrainerState;

// Without --mix or --new-data there is one source, whose position is the run's. The file then has no list of sources.
static bool lists_sources(const TrainerState *state) {
    return state->options->mix.count || state->data.sources[0].position != state->progress.position;
}

// A run is saved in the oldest format that describes it. A release that knows only format 1 would go on without masks,
// would train what is frozen, would lose its place in the data, or would optimise or balance in another way.
static size_t format_of_run(const TrainerState *state) {
    const Options *o = state->options;
    const bool other_rule = o->optimizer == USE_MUON || o->balance_scope == BALANCE_BATCH;
    return is_masked(o) || o->lora || o->freeze || lists_sources(state) || other_rule ? 2 : 1;
}

static void write_source_state(JsonWriter *w, const SourceState *s) {
    json_put_count(w, "data_tokens", s->tokens);
    json_put_count(w, "data_digest", s->digest);
    json_put_count(w, "train_tokens", s->train_tokens);
}

static void write_source_list(FILE *f, const DataState *data) {
    fputc('[', f);
    for (const SourceState *s = data->sources; s < data->sources + data->count; s++) {
        JsonWriter w = {.f = f};
        if (s > data->sources) fputc(',', f);
        write_source_state(&w, s);
        json_put_real(&w, "share", s->share);
        json_put_count(&w, "position", s->position);
        json_put_count(&w, "mixed", s->mixed);
        json_end(&w);
    }
    fputc(']', f);
}

// The file has its own copy of the config, so that editing config.json for another tool does not damage the checkpoint.
static void write_trainer_state(FILE *f, TrainerState state) {
    JsonWriter w = {.f = f};
    json_put_count(&w, "format", format_of_run(&state));
    json_put_count(&w, "run_id", state.progress.run_id);
    json_put_count(&w, "step", state.progress.step);
    json_put_count(&w, "tokens", state.progress.tokens);
    json_put_count(&w, "position", state.progress.position);
    json_put_real(&w, "elapsed_s", state.progress.elapsed);
    if (lists_sources(&state)) write_source_list(json_key(&w, "sources"), &state.data);
    else write_source_state(&w, &state.data.sources[0]);
    json_put_count(&w, "data_rules", state.data.rules);
    write_health((JsonWriter){.f = json_key(&w, "health")}, &state.progress.health);
    const Tuning *tuning = &state.plan->config.tuning;
    if (tuning->lora_rank) json_put_count(&w, "base_checksum", state.base->checksum);
    if (tuning->keeps_bf16) json_put_bool(&w, "keeps_bf16", true);

    // These are the files that have no checksum.
    fprintf(json_key(&w, "editable"), "[\"%s\"", tuning->lora_rank ? "adapter_config.json" : "config.json");
    if (!tuning->lora_rank && is_own_type(saved_type(&state.plan->config))) fputs(", \"" MODELING_FILE "\"", f);
    for (size_t i = TOKENIZER_JSON + 1; i < LENGTH(tokenizer_files); i++)
        if (state.tokenizer->files[i].at) fprintf(f, ", \"%s\"", tokenizer_files[i]);
    for (size_t i = 0; i < state.tokenizer->templates.count; i++) {
        fputs(", ", f);
        json_write_string(f, state.tokenizer->templates.at[i].path);
    }
    fputc(']', f);
    write_settings((JsonWriter){.f = json_key(&w, "settings")}, state.options, state.plan);
    config_write(json_key(&w, "config"), &state.plan->config, state.tokenizer, state.options->aux_loss, "float32");
    json_end(&w);
}

static size_t state_count(const Json *state, const char *key, const char *path) {
    const size_t count = json_count(json_get(state, key));
    if (count == SIZE_MAX) die("%s has no count for \"%s\"; restore it from a copy", path, key);
    return count;
}

static SourceState read_source_state(const Json *j, const char *path) {
    return (SourceState){.tokens = state_count(j, "data_tokens", path),
                         .digest = state_count(j, "data_digest", path),
                         .train_tokens = state_count(j, "train_tokens", path),
                         .share = 1,
                         .position = state_count(j, "position", path)};
}

static DataState read_data_state(const Json *state, const char *path) {
    DataState data = {.rules = json_get(state, "data_rules") ? state_count(state, "data_rules", path) : 0};
    for (const Json *j = json_first(json_get(state, "sources")); j; j = j->next) {
        if (data.count == MAX_WEIGHTED_PATHS)
            die("%s lists over %d sources; restore it from a copy", path, MAX_WEIGHTED_PATHS);
        SourceState *s = &data.sources[data.count++];
        *s = read_source_state(j, path);
        s->share = real_or_zero(json_get(j, "share"));
        s->mixed = state_count(j, "mixed", path);
    }
    if (!data.count) data.sources[data.count++] = read_source_state(state, path);
    return data;
}

// Returns the whole file, since the caller needs its "settings" and "config" too.
static Json *read_trainer_state(Progress *progress, DataState *data, const char *path) {
    Json *state = json_read(path);
    const size_t format = state_count(state, "format", path);
    if (format > CHECKPOINT_FORMAT)
        die("%s has format %zu, and this train_moe reads up to %d; update it", path, format, CHECKPOINT_FORMAT);
    *progress = (Progress){.step = state_count(state, "step", path),
                           .tokens = state_count(state, "tokens", path),
                           .position = state_count(state, "position", path),
                           .elapsed = real_or_zero(json_get(state, "elapsed_s")),
                           .run_id = json_count(json_get(state, "run_id")),
                           .health = read_health(json_get(state, "health"))};
    *data = read_data_state(state, path);
    return state;
}
