// Decides what one file holds: text, records or tokens, and under which compression. Where the file was found plays no
// part, so it means the same in a folder, in a glob and by name.
#pragma once
#include "moe/base/containers.h"
#include "moe/data/data_files.h"
#include "moe/data/records.h"
#include "moe/data/text_reader.h"
#include "moe/data/token_formats.h"

// ---------------------------------------------------------------------------------------------------------------------
// Formats that their first bytes give away

static inline const Compression *find_compression(const FileHead *head) {
    // --long lets zstd read what was written with that flag, as some large dumps are.
    static const Compression gzip = {{"gzip", "-dc"}, "`apt install gzip` installs it"};
    static const Compression zstd = {{"zstd", "-dc", "--long=31"}, "`apt install zstd` or `brew install zstd`"};
    static const Compression xz = {{"xz", "-dc"}, "`apt install xz-utils` or `brew install xz`"};
    static const Compression bzip2 = {{"bzip2", "-dc"}, "`apt install bzip2` installs it"};
    if (has_magic(head, "\x1F\x8B\x08")) return &gzip;
    if (has_magic(head, "\x28\xB5\x2F\xFD")) return &zstd;
    if (has_magic(head, "\x50\x2A\x4D\x18")) return &zstd; // as pzstd writes it
    if (has_magic(head, "\3757zXZ")) return &xz;
    const bool has_block = memcmp(head->bytes + 4, "1AY&SY", 6) == 0;
    const bool is_empty = memcmp(head->bytes + 4, "\x17rE8P\x90", 6) == 0;
    return has_magic(head, "BZh") && (has_block || is_empty) ? &bzip2 : NULL;
}

// Returns PARQUET, ARROW, or else TEXT. An Arrow stream has no magic of its own, so it needs its extension too.
static inline DataKind table_kind(const FileHead *head) {
    if (has_magic(head, "PAR1\x15")) return PARQUET;
    const bool is_stream = has_magic(head, "\xFF\xFF\xFF\xFF") && has_extension(head->path, ".arrow");
    return is_stream || memcmp(head->bytes, "ARROW1\0\0", 8) == 0 ? ARROW : TEXT;
}

// Returns what to do about a format that may well hold training data, but that we do not read; or NULL. Some need the
// extension too: a .docx is also a zip archive, for example, and is merely binary.
static inline const char *unreadable_format(const FileHead *head) {
    static const struct {
        const char *magic, *extension, *what;
    } formats[] = {
        {"\x04\x22\x4D\x18", "", "it is compressed with lz4; unpack it first, with unlz4"},
        {"7z\xBC\xAF\x27\x1C", "", "it is a 7z archive; unpack it first, with `7z x`"},
        {"]", ".lzma", "it is compressed with lzma; unpack it first, with unlzma"},
        {"PK\3\4", ".zip", "it is a zip archive; unpack it first, with unzip"},
        {"PK\3\4", ".npz", "it is a zip archive of arrays; unpack it first, with unzip"},
        {"PK\3\4", ".bin", "it is a zip archive, as PyTorch's files are; give text or tokens"},
        {"LITPKDS", "", "it is in LitGPT's packed format; `tail -c +25` drops its header, and leaves bare tokens"},
        {LFS_POINTER, "", "it is a Git LFS pointer; fetch the data with `git lfs pull`"},
    };
    for (size_t i = 0; i < LENGTH(formats); i++)
        if (has_magic(head, formats[i].magic) && has_extension(head->path, formats[i].extension))
            return formats[i].what;
    return NULL;
}

// A NUL makes a file binary, unless the file has UTF-16's byte-order mark. UTF-32's mark is that and two NULs.
static inline bool is_binary(const FileHead *head) {
    if (head->size >= 4 && memcmp(head->bytes, "\xFF\xFE\0\0", 4) == 0) return true;
    bool utf16 = has_magic(head, "\xFF\xFE") || has_magic(head, "\xFE\xFF");
    return !utf16 && memchr(head->bytes, 0, head->size);
}

// ---------------------------------------------------------------------------------------------------------------------
// Names

// Returns a path without the extension of its compression, so that a.jsonl.gz is named as a.jsonl is.
static inline Text unpacked_path(const char *path) {
    static const char *const extensions[] = {".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2"};
    for (size_t i = 0; i < LENGTH(extensions); i++)
        if (has_extension(path, extensions[i])) return text("%.*s", (int)(strlen(path) - strlen(extensions[i])), path);
    return text("%s", path);
}

static inline bool is_named_jsonl(const char *path) {
    return has_extension(unpacked_path(path).s, ".jsonl") || has_extension(unpacked_path(path).s, ".ndjson");
}

static inline bool is_named_csv(const char *path) {
    return has_extension(unpacked_path(path).s, ".csv") || has_extension(unpacked_path(path).s, ".tsv");
}

static inline bool is_named_parquet_or_arrow(const char *path) {
    return has_extension(unpacked_path(path).s, ".parquet") || has_extension(unpacked_path(path).s, ".arrow");
}

// Such a name leaves no doubt that the file is part of a corpus. A plain .json may be anything.
static inline bool is_named_as_corpus(const char *path) {
    const bool is_packed_json = has_extension(unpacked_path(path).s, ".json") && !has_extension(path, ".json");
    return is_packed_json || is_named_jsonl(path) || is_named_parquet_or_arrow(path);
}

// Records why a file cannot be read. In a folder, find_files.h may then skip it, but never if it is part of a corpus.
static inline void cannot_read(DataFile *f, const char *why) {
    if (is_named_as_corpus(f->path)) die("%s: %s", f->path, why);
    f->problem = copy_string(why);
}

// ---------------------------------------------------------------------------------------------------------------------
// Text, or records?

// The first part of a file's text.
typedef struct {
    TextReader reader;
    char *text;
    size_t size;
} TextStart;

enum { SHORT_START = 1 << 14, LONG_START = 1 << 20 }; // in bytes

static inline void read_start(TextStart *start, size_t size) {
    start->text = reallocate(start->text, size + 1, 1);
    if (!start->reader.ended) start->size += read_text(&start->reader, start->text + start->size, size - start->size);
    start->text[start->size] = 0;
}

static inline const char *skip_space(const char *s) { return s + strspn(s, " \t\r\n"); }

// Whether a text's first line looks like a JSON object, even a broken one. `quoted_key` is the text's key in quotes.
static inline bool starts_like_json_lines(const char *s, const char *quoted_key) {
    const size_t line = strcspn(s, "\n");
    const bool opens_object = *s == '{' && s[1 + strspn(s + 1, " \t")] == '"' && memchr(s, ':', line);
    if (!opens_object) return false;
    const char *last = s + line - 1;
    while (strchr(" \t\r", *last)) last--;
    const bool closes_object = *last == '}';
    const bool line_is_cut_off = !s[line];
    return closes_object || line_is_cut_off || memmem(s, line, quoted_key, strlen(quoted_key));
}

// As much of a file's first record as its start has.
typedef struct {
    Json *object;      // NULL if the file starts with neither an object nor an array of them
    const char *error; // why the object is incomplete, or NULL
    bool in_array;
    bool on_several_lines;
} FirstRecord;

static inline FirstRecord parse_first_record(const char *s) {
    JsonParser parser = {.at = s, .allow_nan = true};
    FirstRecord first = {.in_array = json_accept(&parser, "[")};
    s = skip_space(parser.at);
    if (*s != '{') return first;
    first.object = json_parse_value(&parser, 0);
    first.error = parser.error;
    first.on_several_lines = s[1 + strspn(s + 1, " \t")] == '\n' || (!first.error && memchr(s, '\n', parser.at - s));
    return first;
}

// JSON is never learnt as text. So a file that is JSON by its name or by its first line has records, or a problem.
static inline void identify_json(DataFile *f, TextStart *start, const DataFiles *files) {
    const char *key = files->text_key;
    FirstRecord first = parse_first_record(start->text);
    if (first.error && !has_key(first.object, key) && !start->reader.ended) { // long fields may come before the text
        json_free(first.object);
        read_start(start, LONG_START);
        first = parse_first_record(start->text);
    }
    const Text quoted_key = text("\"%.1000s\"", key);
    if (!files->text_key_given) f->form = example_form(first.object);
    const bool has_text = has_text_field(first.object, key) || f->form;
    const bool starts_as_json =
        starts_like_json_lines(skip_space(start->text), quoted_key.s) || (first.in_array && has_text);
    const bool is_json = starts_as_json || is_named_jsonl(f->path) || has_extension(unpacked_path(f->path).s, ".json");
    if (!is_json) f->form = NO_EXAMPLE;
    if (is_json) f->kind = first.object && (first.in_array || first.on_several_lines) ? JSON_VALUES : JSON_LINES;

    // A file whose records all lack the text, such as a log, is no corpus. A broken corpus fails when it is read.
    const bool is_whole = first.object && !first.error;
    const bool lacks_text = is_whole && !strstr(start->text, quoted_key.s);
    const bool is_corpus = has_text || (is_named_as_corpus(f->path) && !lacks_text);
    if (is_json && !is_corpus) {
        const Text why = is_whole
                             ? text("its first record %s", missing_text_problem(first.object, key).s)
                             : text("it does not start with a valid JSON record that has a string \"%.100s\"; give "
                                    "JSONL or an array of objects",
                                    key);
        const char *as_text = starts_as_json ? " and put a line of plain text first" : "";
        f->problem = copy_string(text("%s. To learn it as text instead, name it .txt%s", why.s, as_text).s);
    }
    json_free(first.object);
}

// moe_data parses the table. This only keeps it from being started on one that cannot have the column.
static inline void identify_csv(DataFile *f, const char *start, const char *key) {
    f->kind = CSV;
    const char *header = skip_space(start);
    const size_t length = strcspn(header, "\r\n");
    if (memmem(header, length, key, strlen(key))) return;
    const Text problem = text("its first line, which must name the columns, has no \"%.100s\"; give --text-key one of: "
                              "%.*s",
                              key, (int)min_size(length, 200), header);
    f->problem = copy_string(problem.s);
}

// A character that is cut off at the end does not count.
static inline bool has_invalid_utf8(const char *s, size_t size) {
    for (size_t at = 0; at < size;) {
        uint32_t code;
        size_t length = utf8_decode(&code, s + at, size - at);
        if (!length) break;
        if (is_invalid_byte(code, length)) return true;
        at += length;
    }
    return false;
}

// For a file that is text on disk, or is compressed and may hold anything.
static inline void identify_text(DataFile *f, const DataFiles *files) {
    const DataFile as_text = *f;
    TextStart start = {.reader = open_text(&as_text, files->text_key)};
    read_start(&start, SHORT_START);
    if (f->compression && memchr(start.text, 0, min_size(start.size, SNIFF_BYTES)))
        cannot_read(f, "it is a compressed archive or binary file; unpack it first, as with `tar xf`");
    else if (files->text_key_given && is_named_csv(f->path)) identify_csv(f, start.text, files->text_key);
    else identify_json(f, &start, files);
    f->not_utf8 = has_invalid_utf8(start.text, start.size);
    free(start.text);
    close_text(&start.reader);

    // A text that fails after its start has come out is a broken part of the corpus.
    if (*start.reader.problem.s && start.size) die("%s: %s", f->path, start.reader.problem.s);
    if (!*start.reader.problem.s) return;
    free(f->problem);
    cannot_read(f, start.reader.problem.s);
}

// Only moe_data can see a table's columns. If it fails here, it does so again, with a message, when the table is read.
static inline ExampleForm form_of_table(const DataFile *f) {
    TextStart start = {.reader = open_text(f, "text")};
    read_start(&start, SHORT_START);
    if (!strchr(start.text, '\n')) read_start(&start, LONG_START);
    Json *first = parse_first_record(start.text).object;
    const ExampleForm form = example_form(first);
    json_free(first);
    free(start.text);
    close_text(&start.reader);
    return form;
}

// ---------------------------------------------------------------------------------------------------------------------
// Any file

// Hashes the start of a file, and for text and records, samples of the rest. Token files may be many and large, and the
// loader samples them as a whole.
static inline uint64_t sample_digest(const File *file, const DataFile *f) {
    enum { SAMPLES = 16, SAMPLE_BYTES = 256 };
    char bytes[SHORT_START];
    const size_t size = min_size(f->size, sizeof bytes);
    read_at(file, bytes, size, 0);
    uint64_t digest = hash_bytes(bytes, size);
    for (size_t i = 1; f->kind != TOKENS && size < f->size && i <= SAMPLES; i++) {
        read_at(file, bytes, SAMPLE_BYTES, (f->size - SAMPLE_BYTES) * i / SAMPLES);
        digest = random_bits(digest, hash_bytes(bytes, SAMPLE_BYTES));
    }
    return digest;
}

// Fills in all of `f` but its path and `info`.
static inline void identify_file(DataFile *f, const DataFiles *files) {
    File file = open_to_read(f->path);
    f->size = file_size(&file);
    FileHead head = {.path = f->path, .file_size = f->size, .size = min_size(f->size, SNIFF_BYTES)};
    read_at(&file, head.bytes, head.size, 0);
    f->compression = find_compression(&head);
    f->kind = table_kind(&head);

    TokenArray tokens = {0};
    if (f->compression || f->kind != TEXT) {
        if (f->compression) identify_text(f, files); // a table is left to moe_data
    } else if (unreadable_format(&head)) {
        cannot_read(f, unreadable_format(&head));
        // A pointer weighs as much as the file that it stands for.
        const char *size = has_magic(&head, LFS_POINTER) ? memmem(head.bytes, head.size - 1, "\nsize ", 6) : NULL;
        if (size && head.size < SNIFF_BYTES) f->size = min_size(strtoull(size + 6, NULL, 10), (size_t)1 << 40);
    } else if (is_named_parquet_or_arrow(f->path) || (is_named_as_corpus(f->path) && is_binary(&head))) {
        cannot_read(f, "its content is not what its name says; download or copy it again");
    } else if (parse_token_file(&tokens, &head, files->vocab)) {
        f->kind = TOKENS;
        f->offset = tokens.offset;
        f->width = tokens.width;
        f->count = tokens.count;
        if (*tokens.problem.s) cannot_read(f, tokens.problem.s);
    } else if (is_binary(&head)) {
        f->binary = true;
    } else {
        identify_text(f, files);
    }
    if (!f->binary && !f->problem) f->sample_digest = sample_digest(&file, f);
    close(file.fd);
}
