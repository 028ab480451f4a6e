// LoRA's adapters as the PEFT library keeps them: a folder with adapter_config.json and adapter_model.safetensors.
// Their names are those of the base model's modules in transformers 5, whatever names its own files have.
#pragma once
#include "moe/checkpoint/hf_weights.h"

#define ADAPTER_CONFIG "adapter_config.json"

// ---------------------------------------------------------------------------------------------------------------------
// Names and shapes
//
// A linear layer has an A (rank, C) and a B (O, rank), as ours has. A layer's experts are two stacked parameters, each
// with one adapter for all experts: A (E * rank, C) has them one after another, as ours has, but B (O, rank * E) has
// them interleaved, with expert e in the columns e, e + E, e + 2 E and so on.

// Returns the module that a matrix of t belongs to, as in "model.layers.3.self_attn.q_proj".
static Text adapted_module(const Config *stored, const Tensor *t, const char *part) {
    if (t->place != PER_EXPERT)
        return replace(name_in_layer(stored, t->layer, part, "shared_experts.").s, ".weight", "");
    const char *stacked = model_types[stored->type].stacked[0];
    const bool keeps_its_name = stacked && starts_with(stacked, "block_sparse_moe.");
    return text("model.layers.%zu.%s.experts", t->layer, keeps_its_name ? "block_sparse_moe" : "mlp");
}

static bool adapts_expert_down(const Tensor *t) { return t->field == offsetof(Weights, expert_down); }

// Lists what an adapter's file of this state holds, in order. PEFT wraps the experts' module once for each of its
// parameters, so gate_up_proj, which is wrapped first, ends up as the "base_layer" of down_proj.
static Entries adapter_entries(const Plan *plan, const Config *stored, State state) {
    Entries list = {0};
    FOR_TENSORS(t, plan->tensors) {
        if (t->role == BASE) continue;
        const size_t E = t->count;
        const bool is_inner = t->place == PER_EXPERT && !adapts_expert_down(t);
        const bool is_doubled =
            t->field == offsetof(Weights, mlp_down) && is_moe_layer(stored, t->layer) && has_idle_gate(stored);
        FOR_MATRICES(m, t) {
            if (m.expert > 0) break;
            const Text name = text("base_model.model.%s%s.lora_%c.weight", adapted_module(stored, t, m.name).s,
                                   is_inner ? ".base_layer" : "", t->role == LORA_A ? 'A' : 'B');
            const Shape shape =
                t->role == LORA_A ? matrix_shape(E * m.rows, t->cols) : matrix_shape(m.rows, t->cols * E);
            const Slice slice = {.first = m.slice.first, .count = E * m.slice.count};
            const float gain = is_doubled && t->role == LORA_B && state == WEIGHTS ? 0.5f : 1;
            add_entry(&list, name.s, (Entry){.shape = shape, .tensor = t, .slice = slice, .gain = gain});
        }
    }
    return list;
}

// Returns where in our tensor the file's element i of an entry is.
static size_t our_element(const Entry *e, size_t i) {
    const size_t E = e->tensor->count;
    return e->slice.first + (e->tensor->role == LORA_B ? i % E * (e->slice.count / E) + i / E : i);
}

// ---------------------------------------------------------------------------------------------------------------------
// Writing

// Returns all of a tensor, on every rank, which the caller frees. Each rank fills in what it owns, and leaves zeros in
// the rest, so that a sum of the bits as integers puts the parts together.
static float *gather_tensor(Device d, State state, const Tensor *t) {
    float *whole = allocate(round_up(t->size, 2), sizeof *whole);
    for (Slice rest = owned_slice(d.plan, t); rest.count;) {
        const Slice slice = take_slice(&rest);
        d.backend->read(d.model, state, t, slice, whole + slice.first);
    }
    sum_words(whole, ceil_div(t->size, 2), SUM_COUNTS);
    return whole;
}

// Adapters are small, so rank 0 gathers each and writes it. All ranks call this together.
static void write_adapters(Device d, State state, const Config *stored, const char *folder, const char *name,
                           JsonWriter *checksums) {
    const Entries list = adapter_entries(d.plan, stored, state);
    const Bytes header = safetensors_header(list.at, list.count);
    const File f = world.rank ? (File){0} : open_to_write(text("%s/%s", folder, name).s);
    uint64_t sum = checksum(header.at, header.size, 0);
    size_t offset = header.size;
    if (!world.rank) write_at(&f, header.at, header.size, 0);
    for (const Entry *e = list.at; e < list.at + list.count; e++) {
        float *ours = gather_tensor(d, state, e->tensor);
        float *theirs = allocate(e->slice.count, sizeof *theirs);
        for (size_t i = 0; i < e->slice.count; i++) theirs[i] = ours[our_element(e, i)] / e->gain;
        if (!world.rank) write_at(&f, theirs, entry_bytes(e), offset);
        sum += checksum(theirs, entry_bytes(e), offset);
        offset += entry_bytes(e);
        free(ours);
        free(theirs);
    }
    if (!world.rank) sync_and_close(&f);
    json_put_string(checksums, name, checksum_text(sum).s);
    free(header.at);
    free(list.at);
}

// Lists the adapted modules, or with `of_experts` the experts' parameters. PEFT takes the end of a name, such as
// "self_attn.q_proj", for that module in every layer.
static void write_targets(FILE *f, const Plan *plan, const Config *stored, bool of_experts) {
    Words listed = {0};
    fputc('[', f);
    FOR_TENSORS(t, plan->tensors)
        FOR_MATRICES(m, t) {
            if (t->role == BASE || m.expert > 0 || (t->place == PER_EXPERT) != of_experts) break;
            const Text module = adapted_module(stored, t, m.name);
            const char *parameter = !of_experts ? "" : adapts_expert_down(t) ? ".down_proj" : ".gate_up_proj";
            const Text name = text("%s%s", strchr(module.s + strlen("model.layers."), '.') + 1, parameter);
            if (!add_word(&listed, name.s, strlen(name.s))->value++)
                fprintf(f, "%s\"%s\"", listed.count > 1 ? ", " : "", name.s);
        }
    fputc(']', f);
    words_free(&listed);
}

static void write_adapter_config(FILE *f, const Plan *plan, const Config *stored, const char *base) {
    JsonWriter w = {.f = f};
    json_put_string(&w, "peft_type", "LORA");
    json_put_string(&w, "task_type", "CAUSAL_LM");
    json_put_string(&w, "base_model_name_or_path", base);
    json_put_count(&w, "r", plan->config.tuning.lora_rank);
    json_put_real(&w, "lora_alpha", plan->config.tuning.lora_alpha);
    write_targets(json_key(&w, "target_modules"), plan, stored, false);
    write_targets(json_key(&w, "target_parameters"), plan, stored, true);
    json_put_real(&w, "lora_dropout", 0);
    json_put_string(&w, "bias", "none");
    json_put_bool(&w, "inference_mode", true);
    json_end(&w);
}

// ---------------------------------------------------------------------------------------------------------------------
// Reading

typedef struct {
    Text base; // as the file gives it
    size_t rank;
    double alpha;
} AdapterConfig;

// PiSSA, OLoRA and their kin take the adapter's first values out of the base's weights, and PEFT does that again
// whenever it loads such an adapter. The ways listed here leave the base alone.
static bool changes_its_base(const Json *config) {
    const Json *init = json_get(config, "init_lora_weights");
    return init && init->type == JSON_STRING && choice_index("gaussian|eva|orthogonal", init->string) < 0;
}

// Without an adapter on down_proj, the one on gate_up_proj takes its name in the file.
static bool adapts_only_gate_up(const Json *config) {
    bool gate_up = false, down = false;
    for (const Json *j = json_first(json_get(config, "target_parameters")); j; j = j->next) {
        gate_up |= ends_with(json_text(j), "gate_up_proj");
        down |= ends_with(json_text(j), "down_proj");
    }
    return gate_up && !down;
}

// Returns a key that asks for an adapter which we do not compute, or NULL.
static const char *key_beyond_plain_lora(const Json *config) {
    static const char *const other_kinds[] = {"use_dora",
                                              "rank_pattern",
                                              "alpha_pattern",
                                              "modules_to_save",
                                              "lora_bias",
                                              "fan_in_fan_out",
                                              "layer_replication",
                                              "trainable_token_indices",
                                              "alora_invocation_tokens",
                                              "use_qalora",
                                              "use_bdlora",
                                              "arrow_config",
                                              "kasa_config"};
    for (size_t i = 0; i < LENGTH(other_kinds); i++) {
        const Json *value = json_get(config, other_kinds[i]);
        if (value && (value->first || value->number)) return other_kinds[i];
    }
    if (changes_its_base(config)) return "init_lora_weights";
    return adapts_only_gate_up(config) ? "target_parameters" : NULL;
}

static AdapterConfig read_adapter_config(const char *folder) {
    const Text path = text("%s/" ADAPTER_CONFIG, folder);
    Json *json = json_read(path.s);
    const ConfigFile f = {.json = json, .path = path.s};
    if (!equal(json_text(json_get(json, "peft_type")), "LORA")) refuse_key(f, "peft_type", "another method than LoRA");
    if (key_beyond_plain_lora(json))
        die("%s: \"%s\" asks for a kind of LoRA that train_moe does not compute; merge the adapter with PEFT's "
            "merge_and_unload, and give that model",
            path.s, key_beyond_plain_lora(json));
    AdapterConfig adapter = {.base = text("%.4000s", json_text(json_get(json, "base_model_name_or_path"))),
                             .rank = config_size(f, "r", REQUIRED),
                             .alpha = config_number(f, "lora_alpha", 8)};
    if (config_switch(f, "use_rslora", false))
        adapter.alpha *= sqrt((double)adapter.rank); // its scale is alpha / sqrt(r)
    json_free(json);
    return adapter;
}

// Unless the file must be `complete`, an adapter that it lacks keeps the values that it has.
static void read_adapters(Device d, State state, const Config *stored, const char *path, bool complete) {
    Archive a = archive_open(path);
    const Entries list = adapter_entries(d.plan, stored, state);
    for (const Entry *e = list.at; e < list.at + list.count; e++) {
        const Stored *found = archive_find(&a, e->name, e->shape);
        if (!found && complete) die("%s has no %s; restore it from a copy", path, e->name);
        if (!found) continue;
        float *theirs = allocate(e->slice.count, sizeof *theirs);
        float *ours = allocate(e->tensor->size, sizeof *ours);
        archive_read(theirs, &a, found, 0, e->slice.count);
        for (size_t i = 0; i < e->slice.count; i++) ours[our_element(e, i)] = theirs[i] * e->gain;
        for (Slice rest = intersect(e->slice, local_slice(d.plan, state, e->tensor)); rest.count;) {
            const Slice slice = take_slice(&rest);
            d.backend->write(d.model, state, e->tensor, slice, ours + slice.first);
        }
        free(ours);
        free(theirs);
    }
    free(list.at);
    for (const Stored *t = a.tensors.at; t < a.tensors.at + a.tensors.count; t++)
        if (!t->used)
            die("%s has %.200s, which this run does not adapt; drop any --freeze, or merge the adapter with PEFT's "
                "merge_and_unload and give that model",
                path, t->name);
    archive_close(&a);
}
