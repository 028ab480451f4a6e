// Recognises the three formats of files that hold token ids: llm.c's shards, NumPy arrays, and bare arrays with no
// header. In all of them the ids are one array of little-endian integers, which the loader maps as it is.
//
// Each parse function returns false if the file is not of its format, and notes a problem if it is but is damaged.
#pragma once
#include "moe/base/base.h"
#include <ctype.h>
#include <strings.h>

enum { SNIFF_BYTES = 4096 };

// The start of a file, from which its format is decided.
typedef struct {
    const char *path;
    size_t file_size;
    char bytes[SNIFF_BYTES];
    size_t size; // of `bytes`, which is less than SNIFF_BYTES in a shorter file
} FileHead;

// Where a file's ids are.
typedef struct {
    size_t offset; // of the first, in bytes
    size_t width;  // bytes in each
    size_t count;
    Text problem; // why they cannot be read, or ""
} TokenArray;

static inline bool has_extension(const char *path, const char *extension) {
    return strlen(path) >= strlen(extension) && strcasecmp(path + strlen(path) - strlen(extension), extension) == 0;
}

static inline bool has_magic(const FileHead *head, const char *magic) {
    return head->size >= strlen(magic) && memcmp(head->bytes, magic, strlen(magic)) == 0;
}

static inline TokenArray counted_tokens(size_t offset, size_t width, size_t count, const FileHead *head) {
    TokenArray tokens = {.offset = offset, .width = width, .count = count};
    size_t bytes = head->file_size - offset;
    if (count != bytes / width || bytes % width)
        tokens.problem = text("the header promises %zu tokens but %zu follow, to byte %zu; the file was cut short or "
                              "added to, so copy or tokenize it again",
                              count, bytes / width, head->file_size);
    return tokens;
}

// ---------------------------------------------------------------------------------------------------------------------
// An llm.c shard has a header of 256 int32, of which the first three are a magic number, a version and the count.

enum { SHARD_HEADER = 1024 }; // bytes

// The magic number and version for 16-bit ids, and then those for 32-bit ids.
static const int32_t shard_magic[2][2] = {{20240520, 1}, {20240801, 7}};

static inline bool parse_shard(TokenArray *tokens, const FileHead *head) {
    struct {
        int32_t magic, version, count;
    } header = {0};
    memcpy(&header, head->bytes, min_size(sizeof header, head->size));
    bool wide = header.magic == shard_magic[1][0];
    if (header.magic != shard_magic[wide][0]) return false;
    if (head->file_size < SHARD_HEADER)
        tokens->problem = text("the file ends inside its header; copy or tokenize it again");
    else if (header.version != shard_magic[wide][1] || header.count < 0)
        tokens->problem =
            text("a token shard of unknown version %d or count %d; tokenize it again", header.version, header.count);
    else *tokens = counted_tokens(SHARD_HEADER, wide ? 4 : 2, (size_t)header.count, head);
    return true;
}

// ---------------------------------------------------------------------------------------------------------------------
// A .npy file has 6 bytes of magic, 2 of version, and the length of its header in 2 bytes (version 1) or in 4. The
// header is a Python dict and a newline: {'descr': '<u2', 'fortran_order': False, 'shape': (3, 1024), }

// Returns where a key's value starts in the header, or "" if the key is absent.
static inline const char *npy_value(const char *header, const char *key) {
    const char *at = strstr(header, key);
    if (!at) return "";
    at += strlen(key);
    return at + strspn(at, "'\": ");
}

static inline bool is_little_endian_integer(const char *type) {
    return strspn(type, "<|=") == 1 && (type[1] == 'u' || type[1] == 'i') && type[2] && strchr("1248", type[2]);
}

// Returns the product of a shape such as "(3, 1024)", or SIZE_MAX if it overflows. It also counts the axes longer
// than 1.
static inline size_t npy_elements(const char *shape, size_t *long_axes) {
    size_t count = 1;
    do {
        shape += 1 + strspn(shape + 1, " ");
        if (!isdigit((unsigned char)*shape)) break;
        char *end;
        size_t axis = strtoull(shape, &end, 10);
        *long_axes += axis > 1;
        count = axis && count > SIZE_MAX / axis ? SIZE_MAX : count * axis;
        shape = *end == 'L' ? end + 1 : end; // Python 2 wrote 1024L
    } while (*shape == ',');
    return count;
}

// An array of any shape is read flattened.
static inline bool parse_npy(TokenArray *tokens, const FileHead *head) {
    if (!has_magic(head, "\x93NUMPY")) return false;
    size_t start = head->size > 6 && head->bytes[6] == 1 ? 10 : 12, length = 0;
    if (head->size >= start) memcpy(&length, head->bytes + 8, start - 8);
    if (start + length > head->size) {
        tokens->problem = text("the file ends inside its header, or that is over %d bytes; save it again", SNIFF_BYTES);
        return true;
    }
    Text header = text("%.*s", length ? (int)length - 1 : 0, head->bytes + start);
    const char *type = npy_value(header.s, "descr");
    const char *shape = npy_value(header.s, "shape");
    size_t long_axes = 0;
    size_t count = *shape == '(' ? npy_elements(shape, &long_axes) : 0;
    if (!is_little_endian_integer(type) || *shape != '(')
        tokens->problem =
            text("it is a NumPy array of type %.*s, not of little-endian integers; save it with .astype(\"<u4\")",
                 (int)min_size(strspn(type, "<>|=0123456789UVSObcfiu"), 20), type);
    else if (long_axes > 1 && starts_with(npy_value(header.s, "fortran_order"), "True"))
        tokens->problem = text("it is in Fortran order; save np.ascontiguousarray of it");
    else *tokens = counted_tokens(start + length, (size_t)(type[2] - '0'), count, head);
    return true;
}

// ---------------------------------------------------------------------------------------------------------------------
// Bare tokens, as nanoGPT and OLMo write them, have no header. Only the file's name marks them as tokens.

static inline bool may_be_bare_tokens(const char *path) {
    return has_extension(path, ".bin") || has_extension(path, ".npy");
}

// The commonest ids of every tokenizer are small, so an array of them is full of bytes that no text has.
static inline bool has_control_bytes(const FileHead *head) {
    for (size_t i = 0; i < head->size; i++)
        if ((unsigned char)head->bytes[i] < ' ' && !isspace(head->bytes[i])) return true;
    return false;
}

// Returns the widest of 8, 4 and 2 bytes at which the head's ids are plausible. Two narrow ids that are read as one
// wide id give a number far beyond the vocabulary.
static inline size_t infer_token_width(const FileHead *head, size_t vocab) {
    size_t limit = vocab > 256 ? max_size(vocab, 1 << 19) : vocab;
    for (size_t width = 8; width > 2; width /= 2) {
        size_t highest = 0;
        for (size_t at = 0; at + width <= head->size; at += width) {
            size_t id = 0;
            memcpy(&id, head->bytes + at, width);
            highest = max_size(highest, id);
        }
        if (highest && highest < limit) return width;
    }
    return 2;
}

static inline bool parse_bare_tokens(TokenArray *tokens, const FileHead *head, size_t vocab) {
    if (!may_be_bare_tokens(head->path) || (head->size >= 64 && !has_control_bytes(head))) return false;
    size_t width = infer_token_width(head, vocab);
    *tokens = (TokenArray){.width = width, .count = head->file_size / width};
    if (head->file_size % width)
        tokens->problem =
            text("it has no header, and its %zu bytes are not whole %zu-bit tokens; copy or tokenize it again",
                 head->file_size, 8 * width);
    return true;
}

// ---------------------------------------------------------------------------------------------------------------------
// Any of the three

static inline bool parse_token_file(TokenArray *tokens, const FileHead *head, size_t vocab) {
    return parse_shard(tokens, head) || parse_npy(tokens, head) || parse_bare_tokens(tokens, head, vocab);
}
