// Reads the documents of a corpus on all threads, in bounded memory. A document is a text file, or a record's text.
//
// The work goes in rounds. One thread cuts the next few megabytes into chunks, all threads process the chunks, and one
// thread then takes their results. A cut never changes a token, so the thread count does not affect the result.
#pragma once
#include "moe/base/json.h"
#include "moe/base/threads.h"
#include "moe/data/data_files.h"
#include "moe/data/records.h"
#include "moe/data/text_reader.h"
#include "tokenizer/bpe.h"

enum { CHUNK_BYTES = 1 << 18, CHUNKS_PER_THREAD = 16, MAX_CHUNKS = 4096 }; // the last two are for one round

// A decompressor or moe_data keeps only one core busy, so up to this many files are read at a time.
enum { MAX_OPEN_FILES = 16 };

typedef struct {
    size_t all;
    size_t empty; // those whose text is empty or null
} RecordCounts;

// A part of one file: whole lines of JSONL, or a part of a text.
typedef struct {
    size_t file; // an index into the DataFiles
    char *text;
    size_t size;
    bool starts_file, ends_file;
    size_t lines; // how many lines of JSONL were read without a problem
    RecordCounts records;
    char *line_problem; // what is wrong with the line after those, or NULL
    char *file_problem; // why the file cannot be read any further, or NULL

    // These are the consumer's, for its results.
    Ids ids;
    ARRAY_OF(char) bytes;
    bool needs_moe_data; // it has an example that we cannot tokenize ourselves
} Chunk;

// A document, or a part of a long one.
typedef struct {
    const char *text;
    size_t size;
    bool starts_document, ends_document;
} Passage;

// What to do with the documents.
typedef struct {
    // Is called on any thread, for each passage in a chunk.
    void (*work)(void *context, Chunk *c, Passage passage);
    // For examples and questions, this is called in its place, for each record.
    void (*work_on_record)(void *context, Chunk *c, const Json *record);
    // Is called on one thread, for each finished chunk. It may be NULL. A file's chunks come in order, but mixed with
    // those of the files that are open with it, whose indices are less than MAX_OPEN_FILES from its own. It may give
    // the chunk a line_problem.
    void (*take)(void *context, Chunk *c);
    void *context;
    bool one_file_at_a_time;
    const Bpe *bpe;    // decides where a text may be cut
    const char *label; // names the work in the line of progress
} Consumer;

// ---------------------------------------------------------------------------------------------------------------------
// Cutting files into chunks

typedef struct {
    size_t file; // its index
    TextReader reader;
    Bytes rest; // what was read beyond the last cut
} OpenFile;

typedef struct {
    const DataFiles *files;
    const Consumer *consumer;
    OpenFile *open[MAX_OPEN_FILES]; // in the order of the files
    size_t open_count;
    size_t turn;       // which of them gives the next chunk
    size_t next_file;  // the index of the first that has not been opened
    size_t bytes_done; // in the files that have been closed
    bool failed;       // a file could not be read, so no more chunks follow
} Chunker;

// A file that we read ourselves waits for those before it, since opening it early would gain nothing.
static inline void open_more_files(Chunker *k) {
    const size_t most = k->consumer->one_file_at_a_time ? 1 : min_size(max_size(thread_count(), 2), MAX_OPEN_FILES);
    for (; k->next_file < k->files->count; k->next_file++) {
        const DataFile *f = &k->files->at[k->next_file];
        if (k->open_count && (!needs_program(f) || k->next_file - k->open[0]->file >= most)) return;
        if (f->kind == TOKENS) continue;
        OpenFile *open = allocate(1, sizeof *open);
        *open = (OpenFile){.file = k->next_file, .reader = open_text(f, k->files->text_key)};
        k->open[k->open_count++] = open;
    }
}

static inline void close_open_file(Chunker *k, size_t which) {
    OpenFile *open = k->open[which];
    k->bytes_done += open->reader.data->size;
    close_text(&open->reader);
    free(open->rest.at);
    free(open);
    k->open_count--;
    for (size_t i = which; i < k->open_count; i++) k->open[i] = k->open[i + 1];
}

static inline size_t last_line_end(const char *s, size_t size) {
    while (size && s[size - 1] != '\n') size--;
    return size;
}

// Appends more of the file to a chunk. A chunk with no place to cut doubles each time, to just over MAX_TEXT_BYTES.
static inline void extend_chunk(Chunk *c, TextReader *reader) {
    const DataFile *f = reader->data;
    if (c->size > MAX_TEXT_BYTES) {
        const Text limit = human_bytes(MAX_TEXT_BYTES);
        reader->problem = f->kind == TEXT
                              ? text("it has a stretch of over %s with no end of a word; is it text?", limit.s)
                              : text("it has a line of over %s; each line must be one document", limit.s);
        return;
    }
    size_t more = max_size(CHUNK_BYTES, c->size);
    more = min_size(more, MAX_TEXT_BYTES + 3 * MIN_TEXT_ROOM - c->size);
    if (!needs_program(f)) more = min_size(more, 2 * (f->size - reader->at + MIN_TEXT_ROOM)); // UTF-16 can grow
    c->text = reallocate(c->text, c->size + more + 1, 1);
    c->size += read_text(reader, c->text + c->size, more);
}

static inline Chunk cut_chunk(OpenFile *open, const Bpe *bpe) {
    TextReader *reader = &open->reader;
    Chunk c = {.file = open->file, .text = open->rest.at, .size = open->rest.size, .starts_file = !reader->began};
    size_t cut = 0;
    while (!cut && !reader->ended && !*reader->problem.s) {
        extend_chunk(&c, reader);
        if (reader->ended) cut = c.size;
        else cut = reader->data->kind == TEXT ? last_cut(bpe, c.text, c.size) : last_line_end(c.text, c.size);
    }
    if (*reader->problem.s) {
        open->rest = (Bytes){.at = c.text};
        return (Chunk){.file = open->file, .file_problem = copy_string(reader->problem.s)};
    }
    open->rest = (Bytes){.size = c.size - cut};
    if (open->rest.size) open->rest.at = memcpy(allocate(open->rest.size, 1), c.text + cut, open->rest.size);
    c.size = cut;
    c.text = reallocate(c.text, c.size + 1, 1);
    c.text[c.size] = 0;
    c.ends_file = reader->ended;
    return c;
}

// The open files give a chunk each in turn, so that all their programs keep working. Returns false when none is left.
static inline bool next_chunk(Chunker *k, Chunk *c) {
    if (k->failed) return false;
    open_more_files(k);
    if (!k->open_count) return false;
    k->turn %= k->open_count;
    *c = cut_chunk(k->open[k->turn], k->consumer->bpe);
    k->failed = c->file_problem;
    if (c->ends_file) close_open_file(k, k->turn);
    else k->turn++;
    return true;
}

// ---------------------------------------------------------------------------------------------------------------------
// From a chunk to passages. A thread only notes a problem in its chunk. It is reported later, in order, when its line
// number is known.

static inline void read_record(Chunk *c, Bytes line, const char *key, const Consumer *consumer) {
    const char *error;
    Json *record = json_parse_record(line, &error);
    const Json *value = json_get(record, key);
    c->records.all++;
    if (!record) c->line_problem = copy_string(invalid_record_problem(line.at, error).s);
    else if (consumer->work_on_record) consumer->work_on_record(consumer->context, c, record);
    else if (!has_text_field(record, key)) c->line_problem = copy_string(missing_text_problem(record, key).s);
    else if (!value || !value->size) c->records.empty++;
    else
        consumer->work(
            consumer->context, c,
            (Passage){.text = value->string, .size = value->size, .starts_document = true, .ends_document = true});
    json_free(record);
}

static inline void read_records(Chunk *c, const char *key, const Consumer *consumer) {
    for (char *line = c->text, *chunk_end = c->text + c->size; line < chunk_end;) {
        char *end = memchr(line, '\n', (size_t)(chunk_end - line));
        if (!end) end = chunk_end;
        *end = 0;
        bool blank = line + strspn(line, " \t\r") == end;
        if (!blank) read_record(c, (Bytes){.at = line, .size = (size_t)(end - line)}, key, consumer);
        if (end < chunk_end) *end = '\n';
        if (c->line_problem) return;
        c->lines++;
        line = end + 1;
    }
}

static inline void process_chunk(Chunk *c, const DataFiles *files, const Consumer *consumer) {
    if (c->file_problem || (c->starts_file && !c->size)) return;
    const Passage all = {
        .text = c->text, .size = c->size, .starts_document = c->starts_file, .ends_document = c->ends_file};
    if (has_records(&files->at[c->file])) read_records(c, files->text_key, consumer);
    else consumer->work(consumer->context, c, all);
}

// ---------------------------------------------------------------------------------------------------------------------
// The rounds

// Shows a line of progress if stderr is a terminal, and erases it when done == total.
static inline void show_progress(const char *label, size_t done, size_t total, double start) {
    if (!isatty(STDERR_FILENO)) return;
    if (done == total) fputs("\r\x1B[K", stderr);
    else
        fprintf(stderr, "\r\x1B[K%-11s %.0f%% of %s, %s/s\r", label, 100. * (double)done / (double)total,
                human_bytes((double)total).s, human_bytes((double)done / (now() - start)).s);
}

static inline size_t bytes_read(const Chunker *k) {
    size_t bytes = k->bytes_done;
    for (size_t i = 0; i < k->open_count; i++) bytes += reader_position(&k->open[i]->reader);
    return bytes;
}

typedef ARRAY_OF(Chunk) Round;

// Leaves the round empty at the end.
static inline void cut_round(Round *round, Chunker *chunker, size_t enough_bytes) {
    round->count = 0;
    Chunk c;
    for (size_t bytes = 0; round->count < MAX_CHUNKS && bytes < enough_bytes && next_chunk(chunker, &c);
         bytes += c.size)
        PUSH(*round, c);
}

// `lines` is how many lines of the file came before the chunk.
static inline void refuse_chunk(Chunker *k, const Chunk *c, size_t lines) {
    const DataFile *f = &k->files->at[c->file];
    show_progress("", 0, 0, 0);
    while (k->open_count) close_open_file(k, 0);
    if (c->file_problem) die("%s: %s", f->path, c->file_problem);
    die("%s: %s %zu %s", f->path, f->kind == JSON_LINES ? "line" : "record", lines + c->lines + 1, c->line_problem);
}

// Gives every document to the consumer.
static inline RecordCounts read_documents(const DataFiles *files, Consumer consumer) {
    const size_t total = data_bytes(files) - bytes_of_files(files, has_tokens);
    const size_t round_bytes = thread_count() * CHUNKS_PER_THREAD * CHUNK_BYTES;
    const double start = now();
    Chunker chunker = {.files = files, .consumer = &consumer};
    RecordCounts records = {0};
    size_t lines[MAX_OPEN_FILES] = {0}; // in the earlier chunks of each open file
    Round round = {0}, next = {0};
    cut_round(&round, &chunker, round_bytes);

    while (round.count) {
        // The first thread reads the next round before it joins the others, so the programs do not wait for them.
#pragma omp parallel
        {
            if (thread_index() == 0) cut_round(&next, &chunker, round_bytes);
#pragma omp for schedule(dynamic)
            for (size_t i = 0; i < round.count; i++) {
                Chunk c = round.at[i]; // a private copy avoids false sharing between threads
                process_chunk(&c, files, &consumer);
                round.at[i] = c;
            }
        }
        for (Chunk *c = round.at; c < round.at + round.count; c++) {
            size_t *lines_before = &lines[c->file % MAX_OPEN_FILES];
            if (consumer.take && !c->file_problem && (!c->line_problem || c->needs_moe_data))
                consumer.take(consumer.context, c);
            if (c->file_problem || c->line_problem) refuse_chunk(&chunker, c, *lines_before);
            *lines_before = c->ends_file ? 0 : *lines_before + c->lines;
            records.all += c->records.all;
            records.empty += c->records.empty;
            free(c->text);
            free(c->ids.at);
            free(c->bytes.at);
        }
        show_progress(consumer.label, bytes_read(&chunker), total, start);
        const Round done = round;
        round = next;
        next = done;
    }
    free(round.at);
    free(next.at);
    return records;
}
