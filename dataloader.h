// Token streams: files in, batches out.
//
// All files of --data make one stream, in which a text file is its bytes and then an end-of-text token. Files are
// mapped, not loaded. Sequence i is tokens i T to i T + T, and each epoch takes the sequences in an order of its own,
// so one number, the count of sequences taken so far, is the whole position of a run.
#pragma once
#include "tokenizer/bytes.h"
#include <glob.h>
#include <strings.h>
#include <sys/mman.h>

typedef struct {
    char *path;
    dev_t device;
    ino_t inode;
    bool is_text;
    const unsigned char *map; // NULL if its tokens are in the spool
    size_t map_size, offset;  // the tokens start at byte `offset` of the map or the spool
    size_t width, stored;     // bytes a token, and how many; a text's end-of-text is not stored
    size_t first;             // its place in the stream
} Source;

typedef struct {
    Source *sources;
    size_t count, tokens;
    size_t text_files, skipped;
    FILE *spool; // a nameless temporary file, for text that cannot be used as it lies on disk
    const unsigned char *spool_map;
    size_t spool_size;
} Corpus;

// A stretch of a corpus: the training data, or the validation data.
typedef struct {
    const Corpus *corpus;
    size_t first, tokens;
} Stream;

enum { SHARD_HEADER = 1024, SNIFF_BYTES = 4096, MAX_MAPPED_TEXTS = 1024 }; // a process may hold only so many maps

static const unsigned char *map_file(int fd, size_t size, const char *path) {
    void *map = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (map == MAP_FAILED)
        die("%s: cannot map: %s; use fewer, larger files, and no `ulimit -v`", path, strerror(errno));
    return map;
}

// ---------------------------------------------------------------------------------------------------------------------
// What kind of file is it?

typedef enum { UTF8, UTF16_LE, UTF16_BE } Encoding;

static bool has_prefix(const Source *s, const char *magic) {
    return s->map_size >= strlen(magic) && memcmp(s->map, magic, strlen(magic)) == 0;
}

static bool has_extension(const char *path, const char *extension) {
    return strlen(path) >= strlen(extension) && strcasecmp(path + strlen(path) - strlen(extension), extension) == 0;
}

static Encoding encoding_of(const Source *s) {
    return has_prefix(s, "\xFF\xFE") ? UTF16_LE : has_prefix(s, "\xFE\xFF") ? UTF16_BE : UTF8;
}

// An llm.c shard has 256 int32 of header: magic, version and count. Fills in the source if this is one.
static bool parse_shard(Source *s) {
    int32_t header[3] = {0};
    memcpy(header, s->map, min_size(sizeof header, s->map_size));
    s->width = header[0] == 20240520 ? 2 : header[0] == 20240801 ? 4 : 0;
    if (!s->width) return false;
    if (s->map_size < SHARD_HEADER) die("%s: the file ends inside its header; copy or tokenize it again", s->path);
    if (header[1] != (s->width == 2 ? 1 : 7) || header[2] < 0)
        die("%s: a token shard of unknown version %d or count %d; tokenize it again", s->path, header[1], header[2]);
    s->offset = SHARD_HEADER;
    s->stored = (size_t)header[2];
    if (s->map_size != SHARD_HEADER + s->stored * s->width)
        die("%s: the header promises %zu tokens but %zu follow; the file was cut short or added to, so copy or "
            "tokenize it again",
            s->path, s->stored, (s->map_size - SHARD_HEADER) / s->width);
    return true;
}

// Data that someone surely means to train on, but that would be nonsense as bytes.
static void refuse_other_formats(const Source *s) {
    static const struct {
        const char *magic, *extension, *what;
    } formats[] = {
        {"\x1F\x8B", ".gz", "is compressed with gzip; unpack it first"},
        {"\x28\xB5\x2F\xFD", ".zst", "is compressed with zstd; unpack it first"},
        {"\3757zXZ", ".xz", "is compressed with xz; unpack it first"},
        {NULL, ".bz2", "is compressed with bzip2; unpack it first"},
        {"PAR1\x15", ".parquet", "is Parquet; export its text column to text files"},
        {NULL, ".jsonl", "is JSONL, whose keys and escapes would be learned as text; export it with `jq -r .text`"},
        {"\x93NUMPY", ".npy", "is a NumPy array; write its tokens as an llm.c shard (see docs/formats.md)"},
        {NULL, ".bin", "has no llm.c header; write its tokens as an llm.c shard (see docs/formats.md)"},
    };
    if (has_prefix(s, "version https://git-lfs"))
        die("%s is a Git LFS pointer; fetch the data with `git lfs pull`", s->path);
    for (size_t i = 0; i < LENGTH(formats); i++)
        if ((formats[i].magic && has_prefix(s, formats[i].magic)) || has_extension(s->path, formats[i].extension))
            die("%s %s", s->path, formats[i].what);
}

static bool is_binary(const Source *s) {
    if (has_prefix(s, "\xFF\xFE") && s->map_size >= 4 && !s->map[2] && !s->map[3]) return true; // UTF-32
    return encoding_of(s) == UTF8 && memchr(s->map, 0, min_size(s->map_size, SNIFF_BYTES));
}

// ---------------------------------------------------------------------------------------------------------------------
// Text as editors save it. A byte-order mark, CRLF and UTF-16 change no token.

static bool bytes_are_tokens(const Source *s) {
    return encoding_of(s) == UTF8 && !has_prefix(s, "\xEF\xBB\xBF") && !memmem(s->map, s->map_size, "\r\n", 2) &&
           !memmem(s->map, s->map_size, END_OF_TEXT_NAME, strlen(END_OF_TEXT_NAME));
}

// Decodes from byte *at until `out` is nearly full, and returns the size of the UTF-8.
static size_t read_as_utf8(char *out, size_t room, const Source *s, size_t *at) {
    size_t size = 0, high = encoding_of(s) == UTF16_LE;
    if (encoding_of(s) == UTF8) {
        size = min_size(room, s->map_size - *at);
        memcpy(out, s->map + *at, size);
        *at += size;
        return size;
    }
    if (s->map_size % 2) die("%s: UTF-16 text with half a character at its end; copy or save it again", s->path);
    while (*at < s->map_size && size + 4 <= room) {
        const unsigned char *p = s->map + *at;
        uint32_t code =
            utf16_decode(p[high] << 8 | p[!high], *at + 4 <= s->map_size ? p[2 + high] << 8 | p[2 + !high] : 0);
        size += utf8_encode(out + size, code);
        *at += code > 0xFFFF ? 4 : 2;
    }
    return size;
}

static void check_spool(bool ok) {
    if (!ok) die("cannot write a tidied copy of the text: %s; set TMPDIR to a folder with room", strerror(errno));
}

// Moves a text from its own map to the spool, as 16-bit tokens.
static void spool_text(Corpus *corpus, Source *s) {
    if (!corpus->spool) {
        Text path = text("%s/train_moe.XXXXXX", environment("TMPDIR", "/tmp"));
        int fd = mkstemp(path.s);
        check_spool(fd >= 0 && unlink(path.s) == 0 && (corpus->spool = fdopen(fd, "w+")));
    }
    char window[1 << 14];
    uint16_t tokens[sizeof window];
    size_t at = encoding_of(s) != UTF8 ? 2 : has_prefix(s, "\xEF\xBB\xBF") ? 3 : 0, held = 0;
    s->width = 2, s->offset = corpus->spool_size, s->stored = 0;
    while (at < s->map_size) {
        size_t size = held + read_as_utf8(window + held, sizeof window - held, s, &at), i = 0, count = 0;
        size_t end = at < s->map_size ? size - strlen(END_OF_TEXT_NAME) : size; // the rest may begin a longer token
        for (int token; i < end; tokens[count++] = (uint16_t)token) {
            i += window[i] == '\r' && i + 1 < size && window[i + 1] == '\n';
            i += encode_token(&token, window + i, size - i);
        }
        memmove(window, window + i, held = size - i);
        check_spool(fwrite(tokens, sizeof *tokens, count, corpus->spool) == count);
        s->stored += count;
    }
    corpus->spool_size += s->stored * s->width;
    munmap((void *)s->map, s->map_size);
    s->map = NULL;
}

// ---------------------------------------------------------------------------------------------------------------------
// Files, folders and globs

static void add_source(Corpus *corpus, Source s) {
    s.first = corpus->tokens;
    corpus->tokens += s.stored + s.is_text;
    corpus->text_files += s.is_text;
    corpus->sources = reallocate(corpus->sources, corpus->count + 1, sizeof s);
    corpus->sources[corpus->count++] = s;
}

// Returns false if the file is binary.
static bool add_file(Corpus *corpus, const char *path, const struct stat *info) {
    File f = open_to_read(path);
    Source s = {.path = copy_string(path), .device = info->st_dev, .inode = info->st_ino, .map_size = file_size(&f)};
    s.map = map_file(f.fd, s.map_size, path);
    close(f.fd);
    if (!parse_shard(&s)) {
        refuse_other_formats(&s);
        if (is_binary(&s)) {
            munmap((void *)s.map, s.map_size);
            free(s.path);
            return false;
        }
        s.is_text = true, s.width = 1, s.stored = s.map_size;
        if (corpus->text_files >= MAX_MAPPED_TEXTS || !bytes_are_tokens(&s)) spool_text(corpus, &s);
    }
    add_source(corpus, s);
    return true;
}

// The folders above a path, to notice a link that leads back into one of them.
typedef struct Ancestor {
    const struct stat *info;
    const struct Ancestor *up;
} Ancestor;

static void add_path(Corpus *corpus, const char *path, const Corpus *except, const Ancestor *up) {
    struct stat info;
    bool found = stat(path, &info) == 0;
    if (!found && !(up && errno == ENOENT)) die("%s: cannot read: %s; check the path", path, strerror(errno));
    // A link to nowhere is no data, and nor is the folder of a run, which may be this one.
    if (!found || (up && exists(text("%s/log.jsonl", path).s) && exists(text("%s/settings.json", path).s))) {
        corpus->skipped++;
        return;
    }
    for (const Ancestor *a = up; a; a = a->up)
        if (a->info->st_dev == info.st_dev && a->info->st_ino == info.st_ino) return;
    for (size_t i = 0; except && i < except->count; i++)
        if (except->sources[i].device == info.st_dev && except->sources[i].inode == info.st_ino) return;

    if (S_ISDIR(info.st_mode)) {
        Names names = list_folder(path);
        for (size_t i = 0; i < names.count; i++)
            if (names.at[i][0] == '.') corpus->skipped++;
            else add_path(corpus, text("%s/%s", path, names.at[i]).s, except, &(Ancestor){&info, up});
        names_free(names);
    } else if (S_ISREG(info.st_mode) ? info.st_size == 0 : up != NULL) {
        corpus->skipped++;
    } else if (!add_file(corpus, path, &info)) {
        if (!up) die("%s has NUL bytes, and is no llm.c token shard; if it is text, save it as UTF-8", path);
        corpus->skipped++;
    }
}

// `pattern` is a file, a folder or a glob. Files that are in `except` are left out.
static Corpus corpus_open(const char *flag, const char *pattern, const Corpus *except) {
    Corpus corpus = {0};
    if (!is_glob(pattern)) {
        add_path(&corpus, pattern, except, NULL);
    } else {
        glob_t found;
        if (glob(pattern, GLOB_NOSORT, NULL, &found)) die("%s %s matches no file; check the pattern", flag, pattern);
        qsort(found.gl_pathv, found.gl_pathc, sizeof *found.gl_pathv, by_name);
        for (size_t i = 0; i < found.gl_pathc; i++) add_path(&corpus, found.gl_pathv[i], except, NULL);
        globfree(&found);
    }
    if (!corpus.tokens)
        die("%s %s is empty, or has only hidden or binary files%s; give text or llm.c token shards", flag, pattern,
            except && except->count ? " and those of --val-data" : "");
    if (corpus.spool_size) {
        check_spool(fflush(corpus.spool) == 0);
        corpus.spool_map = map_file(fileno(corpus.spool), corpus.spool_size, pattern);
    }
    return corpus;
}

static Corpus corpus_of_bytes(const char *name, const unsigned char *bytes, size_t size) {
    Corpus corpus = {0};
    add_source(&corpus, (Source){.path = copy_string(name), .is_text = true, .map = bytes, .width = 1, .stored = size});
    return corpus;
}

static void corpus_close(Corpus *corpus) {
    for (size_t i = 0; i < corpus->count; i++) {
        Source *s = &corpus->sources[i];
        if (s->map && s->map_size) munmap((void *)s->map, s->map_size);
        free(s->path);
    }
    if (corpus->spool_map) munmap((void *)corpus->spool_map, corpus->spool_size);
    if (corpus->spool) fclose(corpus->spool);
    free(corpus->sources);
}

// ---------------------------------------------------------------------------------------------------------------------
// Tokens and batches

// No token file records its tokenizer, so every id is checked as it is read.
static void stream_read(int *out, Stream stream, size_t first, size_t count, size_t vocab) {
    const Corpus *corpus = stream.corpus;
    assert(first + count <= stream.tokens);
    first += stream.first;
    const Source *s = corpus->sources;
    for (size_t n = corpus->count; n > 1; n -= n / 2)
        if (s[n / 2].first <= first) s += n / 2;

    for (size_t i = 0; i < count; i++) {
        while (first + i >= s->first + s->stored + s->is_text) s++;
        size_t at = first + i - s->first;
        uint32_t id = at == s->stored ? END_OF_TEXT : 0;
        if (at < s->stored) memcpy(&id, (s->map ? s->map : corpus->spool_map) + s->offset + at * s->width, s->width);
        if (id >= vocab)
            die("%s: token %zu has id %u, but the vocabulary has %zu; give the --vocab or model of its tokenizer",
                s->path, at, (unsigned)id, vocab);
        out[i] = (int)id;
    }
}

// A digest of the length and of samples all through the corpus. It tells other data from the same data in another
// place, and meets ids past the vocabulary before any training does.
static uint64_t corpus_digest(const Corpus *corpus, size_t vocab) {
    enum { SAMPLES = 256, SAMPLE_TOKENS = 4096 };
    uint64_t digest = corpus->tokens;
    for (size_t first = 0; first < corpus->tokens; first += max_size(SAMPLE_TOKENS, corpus->tokens / SAMPLES)) {
        int ids[SAMPLE_TOKENS];
        size_t count = min_size(SAMPLE_TOKENS, corpus->tokens - first);
        stream_read(ids, (Stream){corpus, 0, corpus->tokens}, first, count, vocab);
        for (size_t i = 0; i < count; i++) digest = random_bits(digest, (uint64_t)ids[i]);
    }
    return digest >> 12; // so that JSON holds it exactly
}

static size_t stream_sequences(Stream stream, size_t T) { return stream.tokens ? (stream.tokens - 1) / T : 0; }

// Element i of a random permutation of 0 to n - 1, with no table. A Feistel network permutes the next power of four,
// and is applied again until the result is below n.
static size_t permute(size_t i, size_t n, uint64_t key) {
    size_t bits = 1;
    while (((size_t)1 << 2 * bits) < n) bits++;
    size_t mask = ((size_t)1 << bits) - 1;
    do {
        for (size_t round = 0; round < 8; round++)
            i = (i & mask) << bits | ((i >> bits ^ random_bits(random_bits(key, round), i & mask)) & mask);
    } while (i >= n);
    return i;
}

typedef struct {
    Stream stream;
    size_t T, vocab;
    bool shuffle;
    uint64_t seed;
} Loader;

// The B sequences from `position` on, as inputs and targets (B, T).
static void load_batch(int *inputs, int *targets, const Loader *loader, size_t position, size_t B) {
    size_t T = loader->T, sequences = stream_sequences(loader->stream, T);
    assert(sequences);
    for (size_t b = 0; b < B; b++) {
        size_t epoch = (position + b) / sequences, i = (position + b) % sequences;
        if (loader->shuffle) i = permute(i, sequences, random_bits(random_key(loader->seed, "data"), epoch));
        stream_read(inputs + b * T, loader->stream, i * T, T, loader->vocab);
        stream_read(targets + b * T, loader->stream, i * T + 1, T, loader->vocab);
    }
}
