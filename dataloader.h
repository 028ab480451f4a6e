// The data loader: from data files to batches of tokens.
//
// The files of --data are concatenated into one corpus of tokens, in which the end-of-text token follows each document.
// The tokens are memory-mapped, and never loaded whole. Sequence i has tokens i * T to i * T + T inclusive: the first T
// are its inputs, and the last T its targets. Each epoch visits the sequences in a different order, which follows from
// the seed. So the loader has no state, and a checkpoint needs only the number of sequences that have been consumed.
#pragma once
#include "moe/base/files.h"
#include "moe/data/encoding.h"
#include "moe/data/example_encoding.h"
#include "moe/data/file_map.h"
#include "moe/data/find_files.h"
#include "tokenizer/tokenizer.h"

// The tokens of one data file.
typedef struct {
    FileMap map; // the file itself, or empty if the tokens are somewhere else
    const char *tokens;
    size_t width;     // bytes in each token
    size_t stored;    // how many tokens there are at `tokens`
    bool end_follows; // an end-of-text token follows them but is not stored, as when a text is mapped as bytes
    size_t first;     // the index in the corpus of the first token
} FileTokens;

typedef struct {
    DataFiles files;
    FileTokens *parts;  // one for each file
    FileMap *tokenized; // the tokens of all the texts, unless those are mapped as bytes
    size_t tokens;      // how many there are in all
    RecordCounts records;
} Corpus;

// A range of a corpus's tokens: the training split or the validation split.
typedef struct {
    const Corpus *corpus;
    size_t first, tokens;
} Stream;

// ---------------------------------------------------------------------------------------------------------------------
// Opening a corpus takes three steps:
//   1. corpus_of maps the files that already hold tokens.
//   2. The texts get their tokens, from map_as_bytes if it can, and otherwise from write_tokenized and map_tokenized.
//   3. corpus_line_up numbers the tokens of all files consecutively.

// The corpus takes ownership of `files`.
static Corpus corpus_of(DataFiles files) {
    enum { QUICK_TO_HASH = 1 << 26 }; // bytes
    Corpus corpus = {.files = files, .parts = allocate(files.count, sizeof(FileTokens))};
    corpus.tokenized = allocate(1, sizeof(FileMap));
    const bool hashed_whole = bytes_of_files(&files, has_tokens) <= QUICK_TO_HASH;
    for (size_t i = 0; i < files.count; i++) {
        const DataFile *f = &files.at[i];
        if (f->kind != TOKENS) continue;
        FileMap map = map_path(f->path, f->size);
        if (hashed_whole) hash_whole(&map);
        corpus.parts[i] = (FileTokens){.map = map, .tokens = map.at + f->offset, .width = f->width, .stored = f->count};
    }
    return corpus;
}

enum { MAX_MAPPED_TEXTS = 1024 }; // the system limits how many maps a process may have

static bool is_byte_tokenizer(const Tokenizer *t) {
    Bpe *bytes = with_end_of_text(bpe_of_bytes());
    bool same = t->size == BYTE_VOCAB && encoding_digest(t) == bpe_digest(bytes);
    bpe_free(bytes);
    return same;
}

// Returns true if a text has what may be a byte-order mark, or has a CRLF or a spelled-out end-of-text token. Its byte
// tokens could then differ from its bytes.
static bool needs_conversion(const char *bytes, size_t size) {
    return strchr("\xEF\xFE\xFF", *bytes) || memmem(bytes, size, "\r\n", 2) ||
           memmem(bytes, size, END_OF_TEXT_NAME, strlen(END_OF_TEXT_NAME));
}

// Under the byte tokenizer, a plain text file is already an array of 1-byte tokens, and can be mapped without being
// tokenized. Returns false unless that holds for every text.
static bool map_as_bytes(Corpus *corpus, const Tokenizer *t) {
    if (corpus->files.texts > MAX_MAPPED_TEXTS || !is_byte_tokenizer(t)) return false;
    for (size_t i = 0; i < corpus->files.count; i++) {
        const DataFile *f = &corpus->files.at[i];
        if (has_records(f) || f->compression) return false;
        if (f->kind == TOKENS) continue;
        FileTokens *part = &corpus->parts[i];
        *part = (FileTokens){.tokens = f->memory, .width = 1, .stored = f->size, .end_follows = true};
        if (f->memory) continue;
        part->map = map_path(f->path, f->size);
        part->tokens = part->map.at;
        if (needs_conversion(part->tokens, f->size)) return false;
        hash_whole(&part->map);
    }
    return true;
}

// Otherwise all texts are tokenized into one file. It has the RecordCounts, then a 64-bit token count for each file of
// the corpus, and then all the tokens.
typedef struct {
    const File *file;
    size_t *counts;
    size_t width; // bytes in each token
    size_t end;   // the offset at which the next tokens go
} TokenizedWriter;

static void append_tokens(void *context, size_t file, const void *tokens, size_t count) {
    TokenizedWriter *w = context;
    write_at(w->file, tokens, count * w->width, w->end);
    w->counts[file] += count;
    w->end += count * w->width;
}

static void write_tokenized(const File *f, const Corpus *corpus, const Tokenizer *t) {
    const size_t counts_size = corpus->files.count * sizeof(size_t);
    const Text folder = folder_of(f->path.s);
    TokenizedWriter w = {.file = f,
                         .counts = allocate(counts_size, 1),
                         .width = stored_width(&corpus->files, t),
                         .end = sizeof(RecordCounts) + counts_size};
    const TokenSink sink = {.write = append_tokens, .context = &w, .folder = folder.s};
    const DataFiles *files = &corpus->files;
    const RecordCounts records = files->examples ? encode_examples(files, t, sink) : encode_files(files, t, sink);
    write_at(f, &records, sizeof records, 0);
    write_at(f, w.counts, counts_size, sizeof records);
    free(w.counts);
}

// Returns false if the file's size disagrees with its counts.
static bool map_tokenized(Corpus *corpus, const File *f, const Tokenizer *t) {
    unmap(corpus->tokenized);
    *corpus->tokenized = map_file(f);
    const FileMap all = *corpus->tokenized;
    const size_t width = stored_width(&corpus->files, t);
    size_t at = sizeof(RecordCounts) + corpus->files.count * sizeof(size_t);
    if (at <= all.size) memcpy(&corpus->records, all.at, sizeof(RecordCounts));
    for (size_t i = 0; at <= all.size && i < corpus->files.count; i++) {
        if (corpus->files.at[i].kind == TOKENS) continue;
        size_t count;
        memcpy(&count, all.at + sizeof(RecordCounts) + i * sizeof count, sizeof count);
        unmap(&corpus->parts[i].map);
        corpus->parts[i] = (FileTokens){.tokens = all.at + at, .width = width, .stored = count};
        at += min_size(count, all.size) * width; // a damaged count must not overflow
    }
    return at == all.size;
}

static void corpus_line_up(Corpus *corpus) {
    for (FileTokens *part = corpus->parts; part < corpus->parts + corpus->files.count; part++) {
        part->first = corpus->tokens;
        corpus->tokens += part->stored + part->end_follows;
    }
}

static void corpus_close(Corpus *corpus) {
    for (size_t i = 0; i < corpus->files.count; i++) unmap(&corpus->parts[i].map);
    unmap(corpus->tokenized);
    free(corpus->tokenized);
    data_files_free(&corpus->files);
    free(corpus->parts);
}

// ---------------------------------------------------------------------------------------------------------------------
// Reading tokens. An `index` counts tokens from the start of the corpus.

// Finds by binary search the file that has a token.
static FileTokens *part_holding(const Corpus *corpus, size_t index) {
    FileTokens *part = corpus->parts;
    for (size_t n = corpus->files.count; n > 1; n -= n / 2)
        if (part[n / 2].first <= index) part += n / 2;
    return part;
}

static size_t token_at(const FileTokens *part, size_t index) {
    size_t at = index - part->first, id = 0;
    if (at == part->stored) return END_OF_TEXT;
    memcpy(&id, part->tokens + at * part->width, part->width);
    return id;
}

// Copies `count` tokens, starting at the stream's token `first`. A token file does not record its tokenizer, so every
// id is checked. Returns the index of the first that is outside the vocabulary, or SIZE_MAX if there is none.
static size_t stream_copy(int *out, Stream stream, size_t first, size_t count, size_t vocab) {
    assert(first + count <= stream.tokens);
    const FileTokens *part = part_holding(stream.corpus, stream.first + first);
    for (size_t i = 0; i < count; i++) {
        size_t index = stream.first + first + i;
        while (index >= part->first + part->stored + part->end_follows) part++;
        size_t id = token_at(part, index);
        if (id >= vocab) return index;
        out[i] = (int)id;
    }
    return SIZE_MAX;
}

// Says what is wrong with the token at an index that stream_copy has returned, or "" for SIZE_MAX.
static Text token_problem(const Corpus *corpus, size_t index, size_t vocab) {
    if (index == SIZE_MAX) return (Text){""};
    const FileTokens *part = part_holding(corpus, index);
    return text("%.3000s: token %zu has id %zu, but the vocabulary has %zu; mend the file, or start anew and give "
                "the --vocab or model of its tokenizer",
                corpus->files.at[part - corpus->parts].path, index - part->first, token_at(part, index), vocab);
}

// Says so if one of the files that these tokens were read from has changed since the run began, or else returns "".
static Text change_problem(Stream stream, size_t first, size_t count) {
    const Corpus *corpus = stream.corpus;
    FileMap *changed = map_has_changed(corpus->tokenized) ? corpus->tokenized : NULL;
    const FileTokens *last = part_holding(corpus, stream.first + first + count - 1);
    for (FileTokens *part = part_holding(corpus, stream.first + first); count && part <= last; part++)
        if (map_has_changed(&part->map)) changed = &part->map;
    if (!changed) return (Text){""};
    return text("%.3000s has been cut or rewritten during the run, or its disk has failed; put it back as it was",
                changed->path);
}

// Returns what is wrong with the data, or "". It does not die, so that a run can save its weights first. Even after a
// problem, `out` has only ids of the vocabulary, so a rank can go through the step that the other ranks are taking.
static Text stream_read(int *out, Stream stream, size_t first, size_t count, size_t vocab) {
    guard_maps(true);
    const Text bad_token = token_problem(stream.corpus, stream_copy(out, stream, first, count, vocab), vocab);
    guard_maps(false);
    const Text change = change_problem(stream, first, count);
    return *change.s ? change : bad_token;
}

// Hashes the corpus's length and evenly spaced samples of its tokens. With this, a resumed run can tell data that has
// changed from data that has only moved. Reading the samples also catches a wrong vocabulary before training starts.
static uint64_t corpus_digest(const Corpus *corpus, size_t vocab) {
    enum { SAMPLES = 256, SAMPLE_TOKENS = 4096 };
    const Stream all = {.corpus = corpus, .tokens = corpus->tokens};
    uint64_t digest = corpus->tokens;
    if (corpus->files.examples) vocab = SIZE_MAX; // their ids have marks, which are hashed too
    for (size_t first = 0; first < corpus->tokens; first += max_size(SAMPLE_TOKENS, corpus->tokens / SAMPLES)) {
        int ids[SAMPLE_TOKENS];
        size_t count = min_size(SAMPLE_TOKENS, corpus->tokens - first);
        const Text problem = stream_read(ids, all, first, count, vocab);
        if (*problem.s) die("%s", problem.s);
        for (size_t i = 0; i < count; i++) digest = random_bits(digest, (uint64_t)ids[i]);
    }
    return digest >> 12; // 52 bits, which a JSON number holds exactly
}

// ---------------------------------------------------------------------------------------------------------------------
// Batches

// Returns the number of sequences in an epoch. The last one needs one more token, as its final target.
static size_t stream_sequences(Stream stream, size_t T) { return stream.tokens ? (stream.tokens - 1) / T : 0; }

// Returns element i of a random permutation of 0 to n - 1, without storing it. A Feistel network permutes the numbers
// below the next power of four, and is applied again until the result is below n, which is called cycle walking.
static size_t permute(size_t i, size_t n, uint64_t key) {
    size_t half_bits = 1;
    while (((size_t)1 << 2 * half_bits) < n) half_bits++;
    size_t mask = ((size_t)1 << half_bits) - 1;
    do {
        for (size_t round = 0; round < 8; round++) {
            size_t high = i >> half_bits, low = i & mask;
            i = low << half_bits | ((high ^ random_bits(random_bits(key, round), low)) & mask);
        }
    } while (i >= n);
    return i;
}

typedef struct {
    Stream stream;
    size_t T, vocab; // tokens in a sequence, and in the vocabulary
    bool shuffle;
    uint64_t seed;
} Loader;

// Returns which of an epoch's sequences has `position` sequences before it, over all epochs.
static size_t sequence_at(const Loader *loader, size_t position, size_t sequences) {
    assert(sequences);
    const size_t epoch = position / sequences, i = position % sequences;
    const uint64_t key = random_bits(random_key(loader->seed, "data"), epoch);
    return loader->shuffle ? permute(i, sequences, key) : i;
}

// Returns that sequence's first token.
static size_t sequence_start(const Loader *loader, size_t position) {
    return sequence_at(loader, position, stream_sequences(loader->stream, loader->T)) * loader->T;
}

// Loads the B sequences from `position` on. Returns a problem, as stream_read does.
//   inputs, targets (B, T)
static Text load_batch(int *inputs, int *targets, const Loader *loader, size_t position, size_t B) {
    enum { TOKENS_PER_TASK = 128 };
    const size_t T = loader->T;
    size_t bad = SIZE_MAX; // the index of the first token that is outside the vocabulary
    guard_maps(true);
#pragma omp parallel for collapse(2) reduction(min : bad)
    for (size_t b = 0; b < B; b++)
        for (size_t t = 0; t < T; t += TOKENS_PER_TASK) {
            size_t first = sequence_start(loader, position + b) + t;
            size_t count = min_size(TOKENS_PER_TASK, T - t);
            bad = min_size(bad, stream_copy(inputs + b * T + t, loader->stream, first, count, loader->vocab));
            bad = min_size(bad, stream_copy(targets + b * T + t, loader->stream, first + 1, count, loader->vocab));
        }
    const Text bad_token = token_problem(loader->stream.corpus, bad, loader->vocab);
    guard_maps(false);

    for (size_t b = 0; b < B; b++) {
        const Text change = change_problem(loader->stream, sequence_start(loader, position + b), T + 1);
        if (*change.s) return change;
    }
    return bad_token;
}
