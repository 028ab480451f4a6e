// Reads safetensors files, which hf_weights.h writes. A file has three parts:
//   8 bytes   the length of the header
//   header    JSON that gives each tensor's name, dtype, shape and data_offsets
//   data      the tensors, end to end
// A large model is several such files, with an index that says which file has each tensor.
#pragma once
#include "moe/base/containers.h"
#include "moe/base/json.h"

typedef struct {
    size_t rank, sizes[4]; // rank is the number of dimensions, and the sizes beyond it are 0
} Shape;

static Shape vector_shape(size_t size) { return (Shape){.rank = 1, .sizes = {size}}; }
static Shape matrix_shape(size_t rows, size_t cols) { return (Shape){.rank = 2, .sizes = {rows, cols}}; }

static Text shape_text(Shape shape) {
    Text t = text("[");
    for (size_t i = 0; i < shape.rank; i++) t = text("%s%s%zu", t.s, i ? ", " : "", shape.sizes[i]);
    return text("%s]", t.s);
}

// A tensor in a file.
typedef struct {
    char *name;
    enum { F32, BF16, F16, OTHER_TYPE } type;
    Shape shape;
    size_t file;          // an index into the archive's files
    size_t offset, bytes; // where its data is in that file
    bool used;            // archive_find has returned it
} Stored;

// The tensors of one or more open files, sorted by name.
typedef struct {
    ARRAY_OF(File) files;
    ARRAY_OF(Stored) tensors;
} Archive;

enum { MAX_TENSORS = 500000, MAX_ARCHIVE_FILES = 1000 }; // all the files are open at once

// Parses one tensor's entry in the header. The offset that it returns counts from the start of the data.
static Stored parse_stored(const Json *entry, const char *path, size_t data_size) {
    const char *type = json_text(json_get(entry, "dtype"));
    const Json *shape = json_get(entry, "shape"), *offsets = json_get(entry, "data_offsets");
    Stored t = {.type = equal(type, "F32") ? F32 : equal(type, "BF16") ? BF16 : equal(type, "F16") ? F16 : OTHER_TYPE};
    double bytes = t.type == F32 ? 4 : 2; // a double, so that a damaged shape cannot overflow it
    const Json *size = json_first(shape);
    for (; size && t.shape.rank < LENGTH(t.shape.sizes); size = size->next) {
        t.shape.sizes[t.shape.rank++] = json_count(size);
        bytes *= (double)json_count(size);
    }
    t.offset = json_count(json_first(offsets));
    size_t end = json_count(offsets && offsets->first ? offsets->first->next : NULL);
    t.bytes = end - t.offset;
    if (!shape || size || end == SIZE_MAX || end < t.offset || (t.type != OTHER_TYPE && bytes != (double)t.bytes))
        die("%s: the header's entry for %.200s is damaged; copy the file again", path, entry->key);
    if (end > data_size)
        die("%s: the file ends before %.200s does; it was cut short, so copy it again", path, entry->key);
    t.name = copy_string(entry->key);
    return t;
}

// Opens one file, checks its header, and adds its tensors.
static void archive_add(Archive *a, const char *path) {
    File f = open_to_read(path);
    size_t size = file_size(&f), header_size = 0, claimed = 0;
    read_at(&f, &header_size, min_size(size, 8), 0);
    if (memcmp(&header_size, "version ", 8) == 0)
        die("%s is a Git LFS pointer; fetch the weights with `git lfs pull`", path);
    if (size < 8 || header_size > size - 8) die("%s is not a safetensors file, or was cut short; copy it again", path);
    if (header_size > MAX_TEXT_BYTES)
        die("%s has a header of over %s, which no safetensors file may; copy it again", path,
            human_bytes(MAX_TEXT_BYTES).s);
    Bytes source = {.at = allocate(header_size + 1, 1), .size = header_size};
    read_at(&f, source.at, header_size, 8);
    Text why;
    Json *header = json_try_parse(source, &why);
    if (!header) die("%s: in the header, %s; copy the file again", path, why.s);

    size_t data_size = size - 8 - header_size, entries = 0;
    for (const Json *entry = header->first; entry; entry = entry->next) entries++;
    if (a->tensors.count + entries > MAX_TENSORS)
        die("%s makes over %d tensors; use a smaller model", path, MAX_TENSORS);
    for (const Json *entry = header->first; entry; entry = entry->next) {
        if (equal(entry->key, "__metadata__")) continue;
        Stored t = parse_stored(entry, path, data_size);
        t.file = a->files.count;
        t.offset += 8 + header_size;
        claimed += t.bytes;
        PUSH(a->tensors, t);
    }
    if (claimed != data_size)
        die("%s: its tensors take %zu bytes, but %zu follow the header; copy it again", path, claimed, data_size);
    PUSH(a->files, f);
    json_free(header);
    free(source.at);
}

// Adds each file that an index lists. They must be in the index's own folder.
static void archive_add_listed(Archive *a, const char *path) {
    Json *index = json_read(path);
    const Json *map = json_get(index, "weight_map");
    if (!map || !map->first) die("%s has no \"weight_map\"; copy it again", path);
    Words names = {0};
    for (const Json *entry = map->first; entry; entry = entry->next) {
        const char *name = json_text(entry);
        if (!*name || strchr(name, '/') || equal(name, "..") || strlen(name) > 255)
            die("%s: \"%.200s\" is not a file in the same folder; mend it", path, name);
        add_word(&names, name, strlen(name));
        if (names.count > MAX_ARCHIVE_FILES)
            die("%s lists over %d files; save the model in fewer", path, MAX_ARCHIVE_FILES);
    }
    for (const Word *w = names.at; w < names.at + names.count; w++)
        archive_add(a, text("%s/%.*s", folder_of(path).s, (int)w->size, spelling(&names, w)).s);
    words_free(&names);
    json_free(index);
}

// Opens the file `path`, or if there is none, the files that `path`.index.json lists.
static Archive archive_open(const char *path) {
    static_assert(offsetof(Stored, name) == 0, "by_name compares them");
    Archive a = {0};
    Text index = text("%s.index.json", path);
    if (exists(path) || !exists(index.s)) archive_add(&a, path);
    else archive_add_listed(&a, index.s);
    if (a.tensors.count) qsort(a.tensors.at, a.tensors.count, sizeof *a.tensors.at, by_name);
    return a;
}

static void archive_close(Archive *a) {
    for (size_t i = 0; i < a->tensors.count; i++) free(a->tensors.at[i].name);
    for (size_t i = 0; i < a->files.count; i++) close(a->files.at[i].fd);
    free(a->tensors.at);
    free(a->files.at);
}

// Returns the tensor of this name and marks it as used, or returns NULL. It is an error if it has another shape.
static const Stored *archive_find(Archive *a, const char *name, Shape shape) {
    Stored *t = a->tensors.count ? bsearch(&name, a->tensors.at, a->tensors.count, sizeof *t, by_name) : NULL;
    if (!t) return NULL;
    const char *path = a->files.at[t->file].path.s;
    if (t->type == OTHER_TYPE) die("%s: %s is not F32, BF16 or F16; use weights that are not quantised", path, name);
    if (memcmp(&t->shape, &shape, sizeof shape) != 0)
        die("%s: %s has shape %s, but config.json implies %s; use the config.json that came with these weights", path,
            name, shape_text(t->shape).s, shape_text(shape).s);
    t->used = true;
    return t;
}

// IEEE fp16 has a sign, 5 bits of exponent and 10 of mantissa.
static float half_to_float(uint16_t half) {
    int exponent = half >> 10 & 31, mantissa = half & 1023;
    float size = exponent == 31
                     ? (mantissa ? NAN : INFINITY)
                     : ldexpf((float)(exponent ? mantissa + 1024 : mantissa), (exponent ? exponent : 1) - 25);
    return half >> 15 ? -size : size;
}

// Reads `count` of a tensor's elements, starting at element `first`, and converts them to fp32.
static void archive_read(float *out, const Archive *a, const Stored *t, size_t first, size_t count) {
    size_t width = t->type == F32 ? 4 : 2;
    read_at(&a->files.at[t->file], out, count * width, t->offset + first * width);
    for (size_t i = count; t->type != F32 && i-- > 0;) { // widens in place, from the end
        uint16_t half;
        memcpy(&half, (char *)out + 2 * i, sizeof half);
        out[i] = t->type == BF16 ? bf16_to_float(half) : half_to_float(half);
    }
}
