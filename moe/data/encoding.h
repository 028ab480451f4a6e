// Tokenizes the documents of a corpus: with our own BPE, or through moe_data if the tokenizer is of another kind.
// A document starts with the tokens that a prompt starts with, if there are any, and ends with end-of-text.
#pragma once
#include "moe/data/documents.h"
#include "moe/data/programs.h"
#include "tokenizer/tokenizer.h"

// Returns the bytes in which each of this tokenizer's ids is stored. Without a tokenizer.json, its size is unknown.
static inline size_t token_width(const Tokenizer *t) { return t->size && t->size <= 1 << 16 ? 2 : 4; }

// The tokens of examples always take 32 bits, since they have marks.
static inline size_t stored_width(const DataFiles *files, const Tokenizer *t) {
    return files->examples ? sizeof(uint32_t) : token_width(t);
}

// Hashes everything that decides a text's tokens.
static inline uint64_t encoding_digest(const Tokenizer *t) {
    uint64_t digest = t->bpe ? bpe_digest(t->bpe) : 0;
    for (size_t i = 0; i < t->prefix.count; i++) digest = random_bits(digest, t->prefix.at[i]);
    for (size_t i = 0; !t->bpe && i < GENERATION_CONFIG; i++)
        if (t->files[i].at) digest = random_bits(digest, hash_bytes(t->files[i].at, t->files[i].size));
    return digest;
}

// Where the tokens go.
typedef struct {
    // Receives them in order, at stored_width bytes each, with the index of the file that they come from.
    void (*write)(void *context, size_t file, const void *tokens, size_t count);
    void *context;
    const char *folder; // on a disk that has room for them, for temporary files
} TokenSink;

// ---------------------------------------------------------------------------------------------------------------------
// Several files are read at a time, but the sink gets one after another. So the tokens of a file that comes later wait
// in a temporary file, which is called its spool.

typedef struct {
    File file;   // its descriptor is 0 until it is first needed
    size_t size; // in bytes
    bool is_complete;
} Spool;

typedef struct {
    const DataFiles *files;
    TokenSink sink;
    size_t width;
    size_t current;               // the index of the file whose tokens go straight to the sink
    Spool spools[MAX_OPEN_FILES]; // file i has number i % MAX_OPEN_FILES
} TokenQueue;

static inline void empty_spool(TokenQueue *q, Spool *spool) {
    static char block[1 << 20];
    for (size_t at = 0; at < spool->size; at += sizeof block) {
        const size_t size = min_size(sizeof block, spool->size - at);
        read_at(&spool->file, block, size, at);
        q->sink.write(q->sink.context, q->current, block, size / q->width);
    }
    if (spool->file.fd) close(spool->file.fd);
    spool->file.fd = 0;
    spool->size = 0;
}

// Moves on to the first file that has more tokens to come, and gives the sink all that have waited up to there.
static inline void advance_queue(TokenQueue *q) {
    for (; q->current < q->files->count; q->current++) {
        if (q->files->at[q->current].kind == TOKENS) continue;
        Spool *spool = &q->spools[q->current % MAX_OPEN_FILES];
        empty_spool(q, spool);
        if (!spool->is_complete) return;
        spool->is_complete = false;
    }
}

static inline void queue_tokens(TokenQueue *q, Chunk *c) {
    for (size_t i = 0; q->width == 2 && i < c->ids.count; i++) { // narrows the ids in place
        const uint16_t id = (uint16_t)c->ids.at[i];
        memcpy((char *)c->ids.at + i * sizeof id, &id, sizeof id);
    }
    advance_queue(q);
    Spool *spool = &q->spools[c->file % MAX_OPEN_FILES];
    if (c->ids.count && c->file == q->current) {
        q->sink.write(q->sink.context, c->file, c->ids.at, c->ids.count);
    } else if (c->ids.count) {
        if (!spool->file.fd) spool->file = open_temporary(q->sink.folder);
        write_at(&spool->file, c->ids.at, c->ids.count * q->width, spool->size);
        spool->size += c->ids.count * q->width;
    }
    spool->is_complete = c->ends_file;
    advance_queue(q);
}

// ---------------------------------------------------------------------------------------------------------------------
// What texts and examples share

// This is the context of every Consumer that makes tokens.
typedef struct {
    const Tokenizer *tokenizer;
    TokenQueue queue;
    struct {
        Encoder encoder;
        char padding[128]; // keeps the next thread's encoder off this one's cache lines
    } * threads;
    Server moe_data; // is started by the consumer that needs it
} Encoding;

static inline Encoding start_encoding(const DataFiles *files, const Tokenizer *t, TokenSink sink) {
    Encoding job = {.tokenizer = t,
                    .queue = {.files = files, .sink = sink, .width = stored_width(files, t)},
                    .threads = allocate(thread_count(), sizeof *job.threads)};
    for (size_t i = 0; i < thread_count(); i++) job.threads[i].encoder.bpe = t->bpe;
    return job;
}

// Gives all the files to the consumer, and ends the job.
static inline RecordCounts run_encoding(Encoding *job, Consumer consumer) {
    consumer.context = job;
    consumer.label = "tokenizing";
    const RecordCounts records = read_documents(job->queue.files, consumer);
    if (job->moe_data.requests) finish_server(&job->moe_data, true);
    for (size_t i = 0; i < thread_count(); i++) encoder_free(&job->threads[i].encoder);
    free(job->threads);
    return records;
}

// ---------------------------------------------------------------------------------------------------------------------
// With our own BPE

static inline void encode_passage(void *context, Chunk *c, Passage passage) {
    const Encoding *job = context;
    if (passage.starts_document) append_prefix(&c->ids, job->tokenizer);
    encode(&c->ids, &job->threads[thread_index()].encoder, passage.text, passage.size);
    if (passage.ends_document) PUSH(c->ids, job->tokenizer->bpe->end_of_text);
}

static inline void take_own_tokens(void *context, Chunk *c) { queue_tokens(&((Encoding *)context)->queue, c); }

// ---------------------------------------------------------------------------------------------------------------------
// Through `moe_data encode`, which serves all the files. Each chunk is a request. For each passage, that has its size
// as a uint32, then 1 or 0 as a uint32 for whether it ends its document, and then its text. The answer has the ids, as
// uint32.

static inline void pack_passage(void *unused, Chunk *c, Passage passage) {
    (void)unused;
    const uint32_t header[] = {(uint32_t)passage.size, passage.ends_document};
    RESERVE(c->bytes, sizeof header + passage.size);
    memcpy(c->bytes.at + c->bytes.count, header, sizeof header);
    memcpy(c->bytes.at + c->bytes.count + sizeof header, passage.text, passage.size);
    c->bytes.count += sizeof header + passage.size;
}

static inline void take_foreign_tokens(void *context, Chunk *c) {
    Encoding *job = context;
    if (c->bytes.count) {
        const Bytes answer = ask_server(&job->moe_data, (Bytes){.at = c->bytes.at, .size = c->bytes.count});
        c->ids = (Ids){.at = (uint32_t *)(void *)answer.at, .count = answer.size / sizeof *c->ids.at};
    }
    for (size_t i = 0; i < c->ids.count; i++)
        if (job->tokenizer->size && c->ids.at[i] >= job->tokenizer->size)
            die("transformers gives the id %u, which %s lacks; save the tokenizer again with save_pretrained",
                (unsigned)c->ids.at[i], job->tokenizer->path.s);
    queue_tokens(&job->queue, c);
}

// With a tokenizer.json we know the prefix best, since it is we who save it for transformers.
static inline Text prefix_option(const Tokenizer *t) {
    Text ids = {""};
    for (size_t i = 0; i < t->prefix.count; i++) ids = text("%s%s%zu", ids.s, i ? "," : "", t->prefix.at[i]);
    return text("--prefix=[%s]", ids.s);
}

// moe_data has all the cores busy, so one file at a time is enough. It also joins a text's passages again wherever they
// were cut, so they may be cut as bytes.
static inline RecordCounts encode_through_moe_data(Encoding *job) {
    const Tokenizer *t = job->tokenizer;
    const Text why = text("%.3000s has %.500s, so the text goes through moe_data", t->path.s, t->feature.s);
    job->moe_data =
        start_server(why, "encode", text("--tokenizer=%s", t->path.s).s, t->size ? prefix_option(t).s : NULL);
    Bpe *bytes = bpe_of_bytes();
    const Consumer packer = {
        .work = pack_passage, .take = take_foreign_tokens, .one_file_at_a_time = true, .bpe = bytes};
    const RecordCounts records = run_encoding(job, packer);
    bpe_free(bytes);
    return records;
}

// ---------------------------------------------------------------------------------------------------------------------
// Either way

static inline RecordCounts encode_files(const DataFiles *files, const Tokenizer *t, TokenSink sink) {
    Encoding job = start_encoding(files, t, sink);
    if (!t->bpe) return encode_through_moe_data(&job);
    return run_encoding(&job, (Consumer){.work = encode_passage, .take = take_own_tokens, .bpe = t->bpe});
}
