// What is known of the files of a corpus. find_files.h fills this in, and the other headers here read it.
#pragma once
#include "moe/base/files.h"
#include "moe/data/records.h"
#include "tokenizer/tokenizer.h"

// This is raised whenever a correction makes the same files give other tokens. Release 0.1.0 counts as 0.
enum { DATA_RULES = 1 };

// The kinds from JSON_LINES to ARROW hold records, each of which has one document in a field. We read JSONL ourselves,
// and moe_data turns the others into it.
typedef enum { TEXT, JSON_LINES, JSON_VALUES, CSV, PARQUET, ARROW, TOKENS, NUM_KINDS } DataKind;

// The names that the user sees, by which moe_data knows the kinds too.
static const char *const kind_names[NUM_KINDS] = {"text", "JSONL", "JSON", "CSV", "Parquet", "Arrow", "token"};

// A format of compression, and the system's program that undoes it.
typedef struct {
    const char *command[4]; // from standard input to standard output
    const char *remedy;     // for when the program is missing
} Compression;

typedef struct {
    char *path;
    struct stat info;
    const void *memory; // the content, for a text that is built into the program and has no file
    size_t size;        // in bytes
    DataKind kind;
    ExampleForm form;               // of its first record
    const Compression *compression; // or NULL
    uint64_t sample_digest;         // a hash of samples of its bytes, by which a change is noticed
    bool not_utf8;                  // its start seems to be in another encoding
    size_t offset, width, count;    // for TOKENS: as in TokenArray
    bool named;                     // the user gave this very file, and not a folder or a glob that has it
    bool binary;                    // it is of no format that we know, and is no text either
    char *problem;                  // why it cannot be trained on, or NULL. find_data leaves no such file in the list.
} DataFile;

static inline bool has_tokens(const DataFile *f) { return f->kind == TOKENS; }
static inline bool has_records(const DataFile *f) { return f->kind != TEXT && f->kind != TOKENS; }
static inline bool holds_examples(const DataFile *f) { return f->form != NO_EXAMPLE; }
static inline bool needs_moe_data(const DataFile *f) { return has_records(f) && f->kind != JSON_LINES; }
static inline bool needs_program(const DataFile *f) { return f->compression || needs_moe_data(f); }

// The reasons for which a path in a folder is left out.
typedef enum { DOT_FILE, EMPTY, OF_A_RUN, OF_A_TOKENIZER, BINARY, METADATA, ODD, NUM_SKIP_REASONS } SkipReason;

typedef struct {
    size_t count, bytes;
    struct {
        Text path;
        size_t bytes;
    } largest[3]; // in falling order
} Skipped;

typedef struct {
    // The caller sets these.
    const char *text_key;       // the field of a record that holds its text
    bool text_key_given;        // only then is a CSV file read as a table, and no record is then an example
    size_t vocab;               // the vocabulary's size, from which the width of bare tokens is inferred
    const Tokenizer *tokenizer; // NULL if text is read as bytes
    const char *out;            // the folder that this run writes to, or NULL
    char chat_date[16];         // the day that a chat template takes for today

    // find_data fills in the rest.
    bool examples; // all the files hold examples, or else none does
    DataFile *at;  // the files, as a growable array
    size_t count, room;
    size_t texts; // how many of them are not TOKENS
    Skipped skipped[NUM_SKIP_REASONS];
} DataFiles;

// An empty list has no array, and C allows no arithmetic on NULL.
// NOLINTNEXTLINE(bugprone-macro-parentheses): f is the name of a variable
#define FOR_FILES(f, files) for (DataFile *f = (files)->at; f && f < (files)->at + (files)->count; f++)

static inline void data_files_free(DataFiles *files) {
    FOR_FILES(f, files) free(f->path);
    free(files->at);
}

// Returns the size of all the files.
static inline size_t data_bytes(const DataFiles *files) {
    size_t bytes = 0;
    FOR_FILES(f, files) bytes += f->size;
    return bytes;
}

static inline size_t bytes_of_files(const DataFiles *files, bool (*counts)(const DataFile *)) {
    size_t bytes = 0;
    FOR_FILES(f, files) bytes += counts(f) ? f->size : 0;
    return bytes;
}
