// Reads and writes the model's weights as safetensors files, under Hugging Face's names. AdamW's moments are saved in
// the same way. One of our tensors may hold many of Hugging Face's, such as q_proj, k_proj and v_proj, or the matrices
// of all a layer's experts.
#pragma once
#include "moe/checkpoint/checksum.h"
#include "moe/checkpoint/hf_config.h"
#include "moe/checkpoint/safetensors.h"
#include "moe/model/backend.h"
#include "moe/ranks/collectives.h"

// One of Hugging Face's tensors, and where its values are in ours.
typedef struct {
    char name[96];
    Shape shape;          // in the file
    const Tensor *tensor; // NULL for a constant that only the file has
    Slice slice;          // its place in the tensor
    float gain;           // our values are the file's times this
    bool in_bf16;         // it is written so, and not in fp32
    float constant;       // without a tensor, this is every element's value

    // In fine upcycling, ours is only a block of the file's matrix.
    size_t origin; // the element of that matrix at which the block starts
    size_t pitch;  // the length of that matrix's rows, if they are longer than ours; or 0
} Entry;

typedef ARRAY_OF(Entry) Entries;

// From here on, `stored` is the model that a file holds, with the `type` that it is stored as. It differs from the
// plan's model only under --init, by a flag that changes no tensor, a new selection bias, or upcycling.
static Config as_saved(Config c) {
    c.type = (int)(saved_type(&c) - model_types);
    return c;
}

// Returns Hugging Face's name for a tensor of a layer. `name` is as in the tensor table, and `mlp` replaces its *.
static Text name_in_layer(const Config *stored, size_t layer, const char *name, const char *mlp) {
    const ModelType *type = &model_types[stored->type];
    Text renamed = replace(name, "*", is_moe_layer(stored, layer) ? mlp : "");
    for (size_t i = 0; i < LENGTH(type->renames) && type->renames[i][0]; i++)
        renamed = replace(renamed.s, type->renames[i][0], type->renames[i][1]);
    return text("model.layers.%zu.%s", layer, renamed.s);
}

static void add_entry(Entries *list, const char *name, Entry entry) {
    assert(strlen(name) < sizeof entry.name);
    memcpy(entry.name, name, strlen(name) + 1);
    PUSH(*list, entry);
}

static Shape stacked_shape(const Tensor *t) {
    return (Shape){.rank = 3, .sizes = {t->count, t->size / t->count / t->cols, t->cols}};
}

// ---------------------------------------------------------------------------------------------------------------------
// What a type has and the model has not

// DeepSeekMoE is saved as a qwen2_moe, which multiplies the shared expert's output by the sigmoid of a learnt gate. For
// a model without that gate, we save its weights as a tiny constant. The sigmoid is then exactly 1/2, and we make up
// for that by doubling the shared expert's down_proj. The constant is not 0 because that gives NaN in llama.cpp.
#define IDLE_GATE 0x1p-40f

static bool has_idle_gate(const Config *stored) {
    return model_types[stored->type].always_has_shared_gate && !stored->shared_gate;
}

static void add_constant(Entries *list, const Config *stored, size_t layer, const char *name, Shape shape,
                         float value) {
    const size_t count = shape.sizes[0] * (shape.rank == 2 ? shape.sizes[1] : 1);
    add_entry(list, name_in_layer(stored, layer, name, "shared_experts.").s,
              (Entry){.shape = shape, .slice.count = count, .constant = value});
}

// Files of moments have only the empty tensors among these.
static void add_constants(Entries *list, const Config *c, State state) {
    const ModelType *type = &model_types[c->type];
    for (size_t layer = 0; layer < c->layers; layer++) {
        if (state == WEIGHTS && type->always_has_qkv_bias) {
            add_constant(list, c, layer, "self_attn.q_proj.bias", vector_shape(q_width(c)), 0);
            add_constant(list, c, layer, "self_attn.k_proj.bias", vector_shape(k_width(c)), 0);
            add_constant(list, c, layer, "self_attn.v_proj.bias", vector_shape(v_width(c)), 0);
        }
        if (!is_moe_layer(c, layer)) continue;
        if (state == WEIGHTS && has_idle_gate(c))
            add_constant(list, c, layer, "mlp.shared_expert_gate.weight", matrix_shape(1, c->dim), IDLE_GATE);
        if (type->always_has_shared_mlp && !c->shared_experts) {
            add_constant(list, c, layer, "mlp.*gate_proj.weight", matrix_shape(0, c->dim), 0);
            add_constant(list, c, layer, "mlp.*up_proj.weight", matrix_shape(0, c->dim), 0);
            add_constant(list, c, layer, "mlp.*down_proj.weight", matrix_shape(c->dim, 0), 0);
        }
    }
}

// Tells the weights of Qwen's own qwen2_moe from those of a DeepSeekMoE that was saved as one.
static bool uses_biases_or_gates(const char *path) {
    Archive a = archive_open(path);
    bool used = false;
    for (const Stored *t = a.tensors.at; t < a.tensors.at + a.tensors.count; t++) {
        if (t->type == OTHER_TYPE || !(ends_with(t->name, "_proj.bias") || ends_with(t->name, "expert_gate.weight")))
            continue;
        float values[256];
        const size_t count = min_size(LENGTH(values), t->bytes / (t->type == F32 ? 4 : 2));
        archive_read(values, &a, t, 0, count);
        for (size_t i = 0; i < count; i++) used |= fabsf(values[i]) > IDLE_GATE;
    }
    archive_close(&a);
    return used;
}

// ---------------------------------------------------------------------------------------------------------------------
// Upcycling, which moe/run/upcycling.h explains

// Returns G, the number of routed experts that make one copy of the dense MLP.
static size_t routed_slices(const Config *c, const Config *dense) {
    return (dense->dense_dim - shared_width(c)) / c->expert_dim;
}

// Points the entry of a shared or routed expert's matrix at its slice of the dense MLP's.
static Entry upcycled_entry(Entry e, size_t expert, const Config *c, const Config *dense) {
    const Tensor *t = e.tensor;
    const size_t G = routed_slices(c, dense);
    const size_t first = t->place == PER_EXPERT ? shared_width(c) + expert % G * c->expert_dim : 0; // hidden channel
    if (IS_TENSOR(t, mlp_up) || IS_TENSOR(t, expert_up)) {
        e.shape = matrix_shape(dense->dense_dim, c->dim);
        e.origin = first * c->dim;
    } else if (IS_TENSOR(t, mlp_down) || IS_TENSOR(t, expert_down)) {
        e.shape = matrix_shape(c->dim, dense->dense_dim);
        e.origin = first;
        e.pitch = t->cols < dense->dense_dim ? dense->dense_dim : 0;
        if (t->place == PER_EXPERT) e.gain = (float)((double)G / c->routed_scale);
        else if (c->shared_gate) e.gain = 2; // the gate starts at sigmoid(0)
    }
    return e;
}

// ---------------------------------------------------------------------------------------------------------------------
// The entries of a file

static bool is_stored(const Tensor *t, const Config *stored, State state) {
    if (t->role != BASE || !has_state(t, state)) return false;
    if (IS_TENSOR(t, router_bias)) return stored->selection_bias;
    return stored->experts || !(IS_TENSOR(t, router) || IS_TENSOR(t, shared_gate));
}

// Lists what a file of this state holds, in order. The moments have the names and shapes of their weights.
static Entries list_entries(const Plan *plan, const Config *stored, State state) {
    const ModelType *type = &model_types[stored->type];
    Entries list = {0};
    FOR_TENSORS(t, plan->tensors) {
        if (!is_stored(t, stored, state)) continue;
        if (t->place == PER_EXPERT && type->stacked[0] && stored->experts) {
            add_entry(&list, name_in_layer(stored, t->layer, type->stacked[IS_TENSOR(t, expert_down)], "").s,
                      (Entry){.shape = stacked_shape(t), .tensor = t, .slice.count = t->size, .gain = 1});
            continue;
        }
        const bool in_moe_layer = t->place != OUTER && is_moe_layer(&plan->config, t->layer);
        FOR_MATRICES(m, t) {
            const Text mlp = t->place == PER_EXPERT ? text("experts.%zu.", m.expert) : text("shared_experts.");
            const Shape shape = t->is_vector ? vector_shape(m.rows) : matrix_shape(m.rows, t->cols);
            Entry e = {.shape = shape, .tensor = t, .slice = m.slice, .gain = 1};
            if (in_moe_layer && IS_TENSOR(t, mlp_down) && state == WEIGHTS && has_idle_gate(stored)) e.gain = 0.5f;
            if (in_moe_layer && !stored->experts) e = upcycled_entry(e, m.expert, &plan->config, stored);
            add_entry(&list, t->place == OUTER ? m.name : name_in_layer(stored, t->layer, m.name, mlp.s).s, e);
        }
    }
    add_constants(&list, stored, state);
    return list;
}

// ---------------------------------------------------------------------------------------------------------------------
// Reading. A tensor that is missing, left over or misshapen is an error.

// Returns the other name that an entry may be stored under. Of two tied tensors, safetensors' save_model keeps only the
// head. transformers 5 has its own names for some, which it saves under save_original_format=False.
static Text other_name(const Config *c, const Entry *e) {
    static const char *const in_version_5[][2] = {{"block_sparse_moe.gate.", "mlp.gate."},
                                                  {"router.layer.", "router."},
                                                  {"input_linear.weight", "experts.gate_up_proj"},
                                                  {"output_linear.weight", "experts.down_proj"}};
    if (c->tie_embeddings && equal(e->name, "model.embed_tokens.weight")) return text("lm_head.weight");
    Text name = text("%s", e->name);
    for (size_t i = 0; i < LENGTH(in_version_5); i++) name = replace(name.s, in_version_5[i][0], in_version_5[i][1]);
    return name;
}

// Finds an entry in the file. Version 5 may also have stacked a layer's experts in two tensors, which are laid out as
// ours are. The entry's origin is then moved to its place in those.
static const Stored *find_entry(Archive *a, Entry *e, const Config *c) {
    const Stored *stored = archive_find(a, e->name, e->shape);
    if (!stored) stored = archive_find(a, other_name(c, e).s, e->shape);
    if (stored || !e->tensor || e->tensor->place != PER_EXPERT) return stored;
    e->origin = e->slice.first;
    const char *which = IS_TENSOR(e->tensor, expert_down) ? "down_proj" : "gate_up_proj";
    return archive_find(a, text("model.layers.%zu.mlp.experts.%s", e->tensor->layer, which).s,
                        stacked_shape(e->tensor));
}

// Reads a part of an entry, which is counted in elements of our tensor.
static void read_slice(float *values, Archive *a, const Stored *stored, const Entry *e, Slice slice) {
    const size_t width = e->pitch ? e->tensor->cols : SIZE_MAX; // of the runs that are adjacent in the file too
    for (size_t done = 0, count; done < slice.count; done += count) {
        const size_t at = slice.first + done - e->slice.first;
        count = min_size(slice.count - done, width - at % width);
        archive_read(values + done, a, stored, e->origin + at / width * e->pitch + at % width, count);
    }
}

// Gives the model the part of an entry that this rank holds. A constant is only checked. `values` is scratch memory.
static void read_entry(Device d, State state, Archive *a, Entry e, const char *path, float *values) {
    const Config *c = &d.plan->config;
    const Stored *stored = find_entry(a, &e, c);
    if (!stored && !e.tensor && e.constant == 0) return; // an empty tensor or a bias of zeros may be left out
    if (!stored)
        die("%s has no %s; use the config.json that came with these weights, or copy them again", path, e.name);
    if (e.constant && !c->shared_experts) return; // it gates nothing

    for (Slice rest = e.tensor ? intersect(e.slice, local_slice(d.plan, state, e.tensor)) : e.slice; rest.count;) {
        const Slice slice = take_slice(&rest);
        read_slice(values, a, stored, &e, slice);
        for (size_t i = 0; i < slice.count; i++) {
            if (e.tensor) values[i] *= e.gain;
            else if (!(fabsf(values[i]) <= e.constant))
                die("%s: %s is in use, and a deepseek_moe has no such weights; use --family qwen2_moe", path, e.name);
        }
        if (e.tensor) d.backend->write(d.model, state, e.tensor, slice, values);
    }
}

// Some models with tied embeddings store their head as well. It must then equal the embedding.
static void check_tied_head(Archive *a, const Config *c, const char *path, float *values) {
    Shape shape = matrix_shape(c->vocab, c->dim);
    const Stored *head = archive_find(a, "lm_head.weight", shape);
    const Stored *embedding = archive_find(a, "model.embed_tokens.weight", shape);
    for (size_t row = 0; head && embedding && row < c->vocab; row++) {
        archive_read(values, a, head, row * c->dim, c->dim);
        archive_read(values + c->dim, a, embedding, row * c->dim, c->dim);
        if (memcmp(values, values + c->dim, c->dim * sizeof *values) != 0)
            die("%s: lm_head.weight is not the embedding; set \"tie_word_embeddings\" to false in config.json", path);
    }
}

// Hashes the first 8 bytes of each tensor. That is enough to notice that one machine has an old copy of the model.
static uint64_t archive_digest(const Archive *a) {
    uint64_t digest = 0;
    for (size_t i = 0; i < a->tensors.count; i++) {
        const Stored *t = &a->tensors.at[i];
        uint64_t start = 0;
        read_at(&a->files.at[t->file], &start, min_size(sizeof start, t->bytes), t->offset);
        digest = random_bits(digest, start);
    }
    return digest;
}

static bool is_for_multi_token_prediction(const char *name, const Config *c) {
    if (!starts_with(name, "model.layers.")) return false;
    const size_t layer = strtoull(name + strlen("model.layers."), NULL, 10);
    return layer >= c->layers && layer - c->layers < c->prediction_layers;
}

static void check_nothing_is_left(const Archive *a, const Config *stored, const char *path) {
    size_t skipped = 0;
    for (const Stored *t = a->tensors.at; t < a->tensors.at + a->tensors.count; t++) {
        if (t->used || ends_with(t->name, "rotary_emb.inv_freq")) continue; // older transformers saved this table
        if (!is_for_multi_token_prediction(t->name, stored))
            die("%s has %.200s, which this model has no place for; use the config.json that came with it", path,
                t->name);
        skipped++;
    }
    if (skipped)
        printf("note        %zu tensors from layer %zu on are for multi-token prediction, and are neither trained nor "
               "saved\n",
               skipped, stored->layers);
}

static void read_state(Device d, State state, const Config *stored, const char *path) {
    Archive a = archive_open(path);
    if (world.ranks > 1) check_same_files(archive_digest(&a), path);
    Entries entries = list_entries(d.plan, stored, state);
    float *values = allocate(SLICE_LIMIT, sizeof *values);
    for (size_t i = 0; i < entries.count; i++) read_entry(d, state, &a, entries.at[i], path, values);
    if (d.plan->config.tie_embeddings) check_tied_head(&a, &d.plan->config, path, values);
    check_nothing_is_left(&a, stored, path);
    free(values);
    free(entries.at);
    archive_close(&a);
}

// ---------------------------------------------------------------------------------------------------------------------
// Writing

static size_t entry_bytes(const Entry *e) { return e->slice.count * (e->in_bf16 ? 2 : 4); }

// Returns all that precedes the data in a file of these entries. The caller frees it.
static Bytes safetensors_header(const Entry *entries, size_t count) {
    Bytes header;
    FILE *f = print_into(&header);
    fputs("(length)", f); // 8 bytes, which are overwritten below
    fputs("{\"__metadata__\":{\"format\":\"pt\"}", f);
    size_t offset = 0;
    for (const Entry *e = entries; e < entries + count; e++) {
        fprintf(f, ",\"%s\":{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":[%zu,%zu]}", e->name,
                e->in_bf16 ? "BF16" : "F32", shape_text(e->shape).s, offset, offset + entry_bytes(e));
        offset += entry_bytes(e);
    }
    fputc('}', f);
    while (ftell(f) % 8) fputc(' ', f); // so that the data is aligned
    fclose(f);
    const uint64_t length = header.size - 8;
    memcpy(header.at, &length, 8);
    return header;
}

static void narrow_in_place(float *values, size_t count) {
    for (size_t i = 0; i < count; i++) memcpy((char *)values + 2 * i, &(uint16_t){float_to_bf16(values[i])}, 2);
}

// All ranks write one file together, so nothing has to be gathered. Each knows the file's layout, and writes the values
// that it owns into their places. Rank 0 also writes the header and the constants. Returns once every rank's part is
// on disk, with the file's checksum if it is `summed`.
static uint64_t write_entries(Device d, State state, const Entry *entries, size_t count, const char *path,
                              bool summed) {
    Bytes header = safetensors_header(entries, count);
    float *values = allocate(SLICE_LIMIT, sizeof *values);
    File f = open_to_write(path);
    uint64_t sum = world.rank ? 0 : checksum(header.at, header.size, 0);
    if (!world.rank) write_shared(&f, header.at, header.size, 0);
    size_t start = header.size; // of this entry's data in the file
    for (const Entry *e = entries; e < entries + count; e++) {
        const size_t width = e->in_bf16 ? 2 : 4;
        Slice ours = {.first = 0, .count = world.rank ? 0 : e->slice.count};
        if (e->tensor) ours = owned_slice(d.plan, e->tensor);
        for (Slice rest = intersect(e->slice, ours); rest.count;) {
            Slice slice = take_slice(&rest);
            size_t offset = start + (slice.first - e->slice.first) * width;
            if (e->tensor) d.backend->read(d.model, state, e->tensor, slice, values);
            for (size_t j = 0; j < slice.count; j++) values[j] = e->tensor ? values[j] / e->gain : e->constant;
            if (e->in_bf16) narrow_in_place(values, slice.count);
            write_shared(&f, values, slice.count * width, offset);
            if (summed) sum += checksum(values, slice.count * width, offset);
        }
        start += entry_bytes(e);
    }
    sync_and_close(&f);
    free(values);
    free(header.at);
    return sum_count(sum);
}

// Returns the index after the last entry of the file that starts with entry `first`. A file has at most `limit` bytes,
// unless its only entry is larger.
static size_t file_end(Entries list, size_t first, size_t limit) {
    size_t end = first + 1, bytes = entry_bytes(&list.at[first]);
    for (; end < list.count; end++) {
        bytes += entry_bytes(&list.at[end]);
        if (bytes > limit) break;
    }
    return end;
}

// Saves a state as `name` in the folder, and lists the files' checksums. A state of over a gigabyte becomes an index
// and several files, with names such as model-00001-of-00003.safetensors. Beyond 100 GB the files grow in size instead
// of in number, so that a reader can hold them all open.
// Without `checksums` this is an export, which is in bf16. A selection bias moves by steps that bf16 would lose.
static void write_state(Device d, State state, const char *folder, const char *name, JsonWriter *checksums) {
    const Config stored = as_saved(d.plan->config);
    Entries list = list_entries(d.plan, &stored, state);
    for (Entry *e = list.at; !checksums && e < list.at + list.count; e++)
        e->in_bf16 = !e->tensor || !IS_TENSOR(e->tensor, router_bias);
    size_t total = 0, files = 0;
    for (size_t i = 0; i < list.count; i++) total += entry_bytes(&list.at[i]);
    const size_t limit = max_size(1000000000, total / 100);
    for (size_t first = 0; first < list.count; first = file_end(list, first, limit)) files++;
    Bytes index;
    FILE *f = print_into(&index);
    fprintf(f, "{\"metadata\": {\"total_size\": %zu}, \"weight_map\": ", total);
    JsonWriter map = {.f = f};
    const char *dot = strrchr(name, '.');
    for (size_t number = 1, first = 0; number <= files; number++) {
        Text file =
            files == 1 ? text("%s", name) : text("%.*s-%05zu-of-%05zu%s", (int)(dot - name), name, number, files, dot);
        size_t end = file_end(list, first, limit);
        uint64_t sum =
            write_entries(d, state, list.at + first, end - first, text("%s/%s", folder, file.s).s, checksums);
        if (checksums) json_put_string(checksums, file.s, checksum_text(sum).s);
        for (size_t i = first; i < end; i++) json_put_string(&map, list.at[i].name, name_in_folder(file.s));
        first = end;
    }
    fputs("\n}}\n", f);
    fclose(f);
    if (files > 1 && !world.rank) write_listed(checksums, folder, text("%s.index.json", name).s, index);
    free(index.at);
    free(list.at);
}

// Estimates the bytes that a checkpoint has of a state, allowing 128 for each entry in the header.
static size_t state_file_size(const Plan *plan, State state) {
    size_t bytes = 0;
    FOR_TENSORS(t, plan->tensors) {
        if (!has_state(t, state) || (plan->config.tuning.lora_rank && t->role == BASE)) continue;
        FOR_MATRICES(m, t) bytes += m.slice.count * sizeof(float) + 128;
    }
    return bytes;
}
