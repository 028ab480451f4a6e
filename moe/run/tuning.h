// Variant: --freeze, --lora and --optimizer. This decides what a run trains and how, and ties an adapter to its base
// model.
#pragma once
#include "moe/checkpoint/peft.h"
#include "moe/checkpoint/verify.h"
#include "moe/run/resume.h"

// ---------------------------------------------------------------------------------------------------------------------
// What is trained

static void parse_freeze(bool named[NUM_PARTS], const char *list) {
    for (const char *at = list ? list : ""; *(at += strspn(at, ", "));) {
        const Text name = text("%.*s", (int)min_size(strcspn(at, ", "), 100), at);
        const int part = choice_index(MODEL_PARTS, name.s);
        if (part < 0) die("--freeze takes any of %s, with commas between them, and not \"%s\"", MODEL_PARTS, name.s);
        named[part] = true;
        at += strlen(name.s);
    }
}

// Under --lora everything is frozen, and --freeze names the parts that get no adapters either.
static Tuning tuning_of_flags(const Options *o, const Config *c) {
    Tuning t = {.lora_rank = o->lora, .lora_alpha = isnan(o->lora_alpha) ? (double)o->lora : o->lora_alpha};
    t.muon = o->optimizer == USE_MUON;
    parse_freeze(t.frozen, o->freeze);
    if (c->tie_embeddings)
        t.frozen[EMBEDDING_PART] = t.frozen[HEAD_PART] = t.frozen[EMBEDDING_PART] || t.frozen[HEAD_PART];
    for (ModelPart part = 0; o->lora && part < NUM_PARTS; part++) {
        t.adapted[part] = !t.frozen[part] && (part == ATTENTION_PART || part == EXPERTS_PART || part == MLP_PART);
        t.frozen[part] = true;
    }
    return t;
}

static bool freezes_any(const Tuning *t) { return memchr(t->frozen, true, sizeof t->frozen); }

static void check_something_trains(const Options *o, const Config *c) {
    const Tensors tensors = list_tensors(c);
    free(tensors.at);
    if (!tensors.trained_params && (o->steps || c->tuning.lora_rank))
        die("--freeze %s leaves nothing to train; drop --freeze", o->freeze);
}

// A checkpoint has moments only for what was trained, and only those of its optimiser.
static Tuning tuning_of_checkpoint(const Options *o, const SavedRun *saved, const Config *c) {
    Options asked = saved->options;
    FOR_OPTIONS(flag)
        if (o->source[row_of(flag)] == FROM_THIS_COMMAND) flag_copy(&asked, o, flag);
    const Tuning now = tuning_of_flags(&asked, c), before = tuning_of_flags(&saved->options, c);
    const bool same_parts = !memcmp(now.frozen, before.frozen, sizeof now.frozen) &&
                            !memcmp(now.adapted, before.adapted, sizeof now.adapted);
    const char *flag = now.lora_rank != before.lora_rank     ? "lora"
                       : now.lora_alpha != before.lora_alpha ? "lora-alpha"
                       : now.muon != before.muon             ? "optimizer"
                                                             : "freeze";
    if (!same_parts || !equal(flag, "freeze"))
        die("--%s is not as it was for %s, and cannot change within a run; drop --%s, or start a new run from there "
            "with --init",
            flag, saved->checkpoint.s, flag);
    return before;
}

// --init goes on training an adapter, at its own rank.
static Tuning tuning_of_adapter(const Options *o, const char *folder, const Config *c) {
    const AdapterConfig adapter = read_adapter_config(folder);
    if (was_typed(o, &o->lora) && o->lora != adapter.rank)
        die("--lora is %zu, but the adapter in %s has the rank %zu; drop --lora, or merge it first with --steps 0 and "
            "--export",
            o->lora, folder, adapter.rank);
    if (!isnan(o->lora_alpha) && o->lora_alpha != adapter.alpha)
        die("--lora-alpha is %g, but the adapter in %s has %g; drop --lora-alpha", o->lora_alpha, folder,
            adapter.alpha);
    if (adapter.rank > MAX_LORA_RANK || adapter.alpha > MAX_LORA_ALPHA)
        die("the adapter in %s has a rank over %d or an alpha over %d; merge it with PEFT", folder, MAX_LORA_RANK,
            MAX_LORA_ALPHA);
    Options with_its_rank = *o;
    with_its_rank.lora = adapter.rank;
    with_its_rank.lora_alpha = adapter.alpha;
    return tuning_of_flags(&with_its_rank, c);
}

static bool has_matrices_in_bf16(const char *folder) {
    if (!has_weights(folder)) return false;
    Archive a = archive_open(text("%s/" WEIGHTS_FILE, folder).s);
    bool all = true;
    for (size_t i = 0; i < a.tensors.count; i++) all &= a.tensors.at[i].shape.rank < 2 || a.tensors.at[i].type == BF16;
    archive_close(&a);
    return all;
}

// ---------------------------------------------------------------------------------------------------------------------
// The base model

// Returns the path under which an adapter names its base. A run's `latest` link moves on, so it is followed.
static Text lasting_path(const char *base) {
    char *resolved = exists(text("%s/" STATE_FILE, base).s) ? realpath(base, NULL) : NULL;
    const Text path = absolute_path(resolved ? resolved : base);
    free(resolved);
    return path;
}

// Returns the folder of an adapter's base model.
static Text base_folder(const char *adapter) {
    const Text stated = read_adapter_config(adapter).base;
    const char *base = stated.s;
    if (is_folder(base)) return stated;
    refuse_hub_name("the base model", base, "");
    die("the base model of %s was in \"%s\", which is not a folder now; put its new path into "
        "\"base_model_name_or_path\" in %s/" ADAPTER_CONFIG,
        adapter, base, adapter);
}

// Returns a checksum of all the frozen weights, whatever the ranks and the type that they are stored in.
static size_t base_checksum(Device d) {
    float *values = allocate(SLICE_LIMIT, sizeof *values);
    uint64_t sum = 0;
    size_t tensors = 0;
    FOR_TENSORS(t, d.plan->tensors) {
        tensors += t->role == BASE;
        for (Slice rest = owned_slice(d.plan, t); t->role == BASE && rest.count;) {
            const Slice slice = take_slice(&rest);
            d.backend->read(d.model, WEIGHTS, t, slice, values);
            sum += checksum(values, slice.count * sizeof *values, (tensors << 42) + slice.first * sizeof *values);
        }
    }
    free(values);
    return sum_count(sum) >> 12; // 52 bits, which a JSON number holds exactly
}

static void refuse_other_base(const char *adapter, const char *base) {
    const Text earlier = text("%s.old", base); // where a resumed run puts its earlier export
    const Text guess = is_folder(earlier.s) ? text(", which may be %s", earlier.s) : text("%s", "");
    die("%s is not the base model that the adapter in %s was trained on; give that one%s, with --init on a resume, or "
        "in \"base_model_name_or_path\" of its " ADAPTER_CONFIG,
        base, adapter, guess.s);
}

// An adapter that PEFT has trained has no checksum to compare with.
static void check_base(const char *adapter, const char *base, size_t sum) {
    Json *state = json_if_whole(adapter, STATE_FILE);
    const size_t saved = json_count(json_get(state, "base_checksum"));
    json_free(state);
    if (saved != SIZE_MAX && saved != sum) refuse_other_base(adapter, base);
}
