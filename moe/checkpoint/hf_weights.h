// Reads and writes the model's weights as safetensors files, under Hugging Face's names. AdamW's moments are saved in
// the same way. One of our tensors may hold many of Hugging Face's, such as q_proj, k_proj and v_proj, or the matrices
// of all a layer's experts.
#pragma once
#include "moe/checkpoint/checksum.h"
#include "moe/checkpoint/hf_config.h"
#include "moe/checkpoint/safetensors.h"
#include "moe/model/backend.h"
#include "moe/ranks/collectives.h"

// One of Hugging Face's tensors, which is a matrix or a vector, and where its values are in ours.
typedef struct {
    char name[96];
    Shape shape;
    const Tensor *tensor; // NULL for a constant that only the file has
    Slice slice;          // its place in the tensor
    float factor;         // the file holds our values times this; for a constant, this is every element's value
} Entry;

typedef ARRAY_OF(Entry) Entries;

// DeepSeekMoE is saved as a qwen2_moe, which multiplies the shared expert's output by the sigmoid of a learnt gate. We
// have no such gate, so we save its weights as a tiny constant. The sigmoid is then exactly 1/2, and we make up for
// that by doubling the shared expert's down_proj. The constant is not 0 because that gives NaN in llama.cpp.
#define IDLE_GATE 0x1p-40f

// Returns Hugging Face's name for one matrix of t. `part` is its name in the tensor table, where * stands for which
// MLP it is: an expert such as "experts.3.", the shared experts, or a dense layer's.
static Text entry_name(const Config *c, const ModelType *type, const Tensor *t, const char *part, const char *expert) {
    if (t->place == OUTER) return text("%s", part);
    // When upcycling, the file has no experts, and each of ours reads the layer's one MLP.
    const bool dense = !type->key.experts || !is_moe_layer(c, t->layer);
    Text name = replace(part, "*", dense ? "" : t->place == PER_EXPERT ? expert : "shared_experts.");
    for (size_t i = 0; i < LENGTH(type->renames) && type->renames[i][0]; i++)
        name = replace(name.s, type->renames[i][0], type->renames[i][1]);
    return text("model.layers.%zu.%s", t->layer, name.s);
}

static void add_entry(Entries *list, const char *name, Entry entry) {
    assert(strlen(name) < sizeof entry.name);
    memcpy(entry.name, name, strlen(name) + 1);
    PUSH(*list, entry);
}

// Lists the tensors that a qwen2_moe has and we do not: that gate, and biases on q, k and v, which are zero.
static void add_qwen2_constants(Entries *list, const Config *c) {
    for (size_t layer = 0; layer < c->layers; layer++) {
        for (const char *p = "qkv"; *p; p++) {
            size_t width = *p == 'q' ? q_width(c) : kv_width(c);
            add_entry(list, text("model.layers.%zu.self_attn.%c_proj.bias", layer, *p).s,
                      (Entry){.shape = vector_shape(width), .slice.count = width, .factor = 0});
        }
        if (is_moe_layer(c, layer))
            add_entry(list, text("model.layers.%zu.mlp.shared_expert_gate.weight", layer).s,
                      (Entry){.shape = matrix_shape(1, c->dim), .slice.count = c->dim, .factor = IDLE_GATE});
    }
}

// Lists what a file of this state holds, in order. The moments have the same entries as the weights, except that they
// lack the selection bias, which AdamW does not update, and qwen2_moe's constants and doubling.
static Entries list_entries(const Plan *plan, const ModelType *type, State state) {
    Entries list = {0};
    bool qwen2 = state == WEIGHTS && type->has_idle_tensors;
    FOR_TENSORS(t, plan->tensors) {
        if (t->updater != ADAMW && state != WEIGHTS) continue;
        if (IS_TENSOR(t, router) && !type->key.experts) continue;
        FOR_MATRICES(m, t) {
            Text name = entry_name(&plan->config, type, t, m.name, text("experts.%zu.", m.expert).s);
            Shape shape = t->is_vector ? vector_shape(m.rows) : matrix_shape(m.rows, t->cols);
            float factor = qwen2 && strstr(name.s, "shared_expert.down_proj") ? 2 : 1;
            add_entry(&list, name.s, (Entry){.shape = shape, .tensor = t, .slice = m.slice, .factor = factor});
        }
    }
    if (qwen2) add_qwen2_constants(&list, &plan->config);
    return list;
}

// ---------------------------------------------------------------------------------------------------------------------
// Reading. A tensor that is missing, left over or misshapen is an error.

// transformers can also stack a layer's experts in two tensors, which are then laid out as ours are.
static const Stored *find_stacked(Archive *a, const Tensor *t) {
    if (t->place != PER_EXPERT) return NULL;
    Text name =
        text("model.layers.%zu.mlp.experts.%s", t->layer, IS_TENSOR(t, expert_down) ? "down_proj" : "gate_up_proj");
    return archive_find(a, name.s, (Shape){.rank = 3, .sizes = {t->count, t->size / t->count / t->cols, t->cols}});
}

// Returns the other name that an entry may be stored under. Of two tied tensors, safetensors' save_model keeps only the
// head. transformers 5 has its own name for Mixtral's router, which it saves under save_original_format=False.
static Text other_name(const Config *c, const Entry *e) {
    if (c->tie_embeddings && equal(e->name, "model.embed_tokens.weight")) return text("lm_head.weight");
    return replace(e->name, "block_sparse_moe.gate.", "mlp.gate.");
}

// Gives the model the part of an entry that this rank holds. A constant is only checked. `values` is scratch memory.
static void read_entry(Device d, State state, Archive *a, const Entry *e, const char *path, float *values) {
    const Stored *stored = archive_find(a, e->name, e->shape);
    if (!stored) stored = archive_find(a, other_name(&d.plan->config, e).s, e->shape);
    size_t origin = stored ? e->slice.first : 0; // where the stored tensor starts in ours
    if (!stored && e->tensor && e->tensor->size) stored = find_stacked(a, e->tensor);
    if (!stored && (!e->slice.count || !e->factor)) return; // an empty tensor or a bias of zeros may be left out
    if (!stored)
        die("%s has no %s; use the config.json that came with these weights, or copy them again", path, e->name);

    Slice rest = e->tensor ? intersect(e->slice, local_slice(d.plan, state, e->tensor)) : e->slice;
    while (rest.count) {
        Slice slice = take_slice(&rest);
        archive_read(values, a, stored, slice.first - origin, slice.count);
        for (size_t i = 0; i < slice.count; i++) {
            if (e->tensor) values[i] /= e->factor;
            else if (!(fabsf(values[i]) <= e->factor))
                die("%s: %s is in use, and train_moe computes no attention biases or gate on the shared expert; use a "
                    "model without them",
                    path, e->name);
        }
        if (e->tensor) d.backend->write(d.model, state, e->tensor, slice, values);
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

static void read_state(Device d, State state, const ModelType *type, const char *path) {
    Archive a = archive_open(path);
    if (world.ranks > 1 && !same_as_rank_0(archive_digest(&a)))
        die("%s is not the same here as on rank 0; give every rank the same files", path);
    Entries entries = list_entries(d.plan, type, state);
    float *values = allocate(SLICE_LIMIT, sizeof *values);
    for (size_t i = 0; i < entries.count; i++) read_entry(d, state, &a, &entries.at[i], path, values);
    if (d.plan->config.tie_embeddings) check_tied_head(&a, &d.plan->config, path, values);
    for (size_t i = 0; i < a.tensors.count; i++) {
        const Stored *t = &a.tensors.at[i];
        if (!t->used && !ends_with(t->name, "rotary_emb.inv_freq")) // older versions of transformers saved this table
            die("%s has %.200s, which this model has no place for; use the config.json that came with it", path,
                t->name);
    }
    free(values);
    free(entries.at);
    archive_close(&a);
}

// ---------------------------------------------------------------------------------------------------------------------
// Writing

static size_t entry_bytes(const Entry *e) { return e->slice.count * sizeof(float); }

static Bytes safetensors_header(const Entry *entries, size_t count) {
    Bytes header;
    HeaderWriter w = header_begin(&header);
    for (size_t i = 0; i < count; i++) header_add(&w, entries[i].name, entries[i].shape, entry_bytes(&entries[i]));
    header_end(&w);
    return header;
}

// All ranks write one file together, so nothing has to be gathered. Each knows the file's layout, and writes the values
// that it owns into their places. Rank 0 also writes the header and the constants. Returns the file's checksum, once
// every rank's part is on disk.
static uint64_t write_entries(Device d, State state, const Entry *entries, size_t count, const char *path) {
    Bytes header = safetensors_header(entries, count);
    float *values = allocate(SLICE_LIMIT, sizeof *values);
    File f = open_to_write(path);
    uint64_t sum = world.rank ? 0 : checksum(header.at, header.size, 0);
    if (!world.rank) write_shared(&f, header.at, header.size, 0);
    size_t start = header.size; // of this entry's data in the file
    for (const Entry *e = entries; e < entries + count; e++) {
        Slice ours = {.first = 0, .count = world.rank ? 0 : e->slice.count};
        if (e->tensor) ours = d.plan->sharding.of[e->tensor->index].owned;
        for (Slice rest = intersect(e->slice, ours); rest.count;) {
            Slice slice = take_slice(&rest);
            size_t offset = start + (slice.first - e->slice.first) * sizeof *values;
            if (e->tensor) d.backend->read(d.model, state, e->tensor, slice, values);
            for (size_t j = 0; j < slice.count; j++) values[j] = e->tensor ? values[j] * e->factor : e->factor;
            write_shared(&f, values, slice.count * sizeof *values, offset);
            sum += checksum(values, slice.count * sizeof *values, offset);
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
static void write_state(Device d, State state, const char *folder, const char *name, JsonWriter *checksums) {
    Entries list = list_entries(d.plan, saved_type(&d.plan->config), state);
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
        uint64_t sum = write_entries(d, state, list.at + first, end - first, text("%s/%s", folder, file.s).s);
        json_put_string(checksums, file.s, checksum_text(sum).s);
        const char *slash = strrchr(file.s, '/'); // the index lies beside the files
        for (size_t i = first; i < end; i++) json_put_string(&map, list.at[i].name, slash ? slash + 1 : file.s);
        first = end;
    }
    fputs("\n}}\n", f);
    fclose(f);
    if (files > 1 && !world.rank) write_listed(checksums, folder, text("%s.index.json", name).s, index);
    free(index.at);
    free(list.at);
}

// Estimates the bytes that write_state will write, allowing 128 for each entry in the header.
static size_t state_file_size(const Plan *plan) {
    size_t bytes = 0;
    FOR_TENSORS(t, plan->tensors)
        FOR_MATRICES(m, t) bytes += m.slice.count * sizeof(float) + 128;
    return bytes;
}
