// Tells the user what a corpus's files were taken for, what was skipped, and what is probably not what they meant.
// The trainer's banner and moe_tokenize both print these.
#pragma once
#include "moe/data/documents.h"
#include "moe/data/find_files.h"

static inline const char *plural(size_t count) { return count == 1 ? "" : "s"; }

// Names the largest of the files that were skipped for one reason.
static inline Text name_skipped(const Skipped *s, size_t most) {
    Text names = {""};
    const size_t named = min_size(s->count, most);
    for (size_t i = 0; i < named; i++) names = text("%s%s%.300s", names.s, i ? ", " : "", s->largest[i].path.s);
    return s->count > named ? text("%s and %zu more", names.s, s->count - named) : names;
}

// Returns a line such as "2 text files, 1 JSONL file; skipped 1 hidden, 1 binary (logo.png)".
static inline Text describe_files(const DataFiles *files) {
    static const char *const reasons[NUM_SKIP_REASONS] = {"hidden", "empty",       "of a run", "of a tokenizer",
                                                          "binary", "of metadata", "odd"};
    size_t counts[NUM_KINDS] = {0}, compressed = 0;
    FOR_FILES(f, files) {
        counts[f->kind]++;
        compressed += f->compression != NULL;
    }
    Text line = {""};
    for (DataKind k = 0; k < NUM_KINDS; k++)
        if (counts[k])
            line = text("%s%s%zu %s file%s", line.s, *line.s ? ", " : "", counts[k], kind_names[k], plural(counts[k]));
    if (compressed) line = text("%s (%zu compressed)", line.s, compressed);

    const char *before = *line.s ? "; skipped " : "skipped ";
    for (SkipReason r = 0; r < NUM_SKIP_REASONS; r++) {
        const Skipped *s = &files->skipped[r];
        if (!s->count) continue;
        line = text("%s%s%zu %s", line.s, before, s->count, reasons[r]);
        if (r == BINARY || r == METADATA) line = text("%s (%s)", line.s, name_skipped(s, r == BINARY ? 1 : 3).s);
        before = ", ";
    }
    return line;
}

// ---------------------------------------------------------------------------------------------------------------------
// Each warning has a stream, and what its line starts with.

typedef struct {
    FILE *to;
    const char *label;
} Warnings;

// Warns once of all the files for which `applies` is true. The sentence goes on from the first one's name.
static inline void warn_of_files(Warnings w, const DataFiles *files, bool (*applies)(const DataFile *),
                                 const char *what) {
    const DataFile *first = NULL;
    size_t count = 0;
    FOR_FILES(f, files) {
        if (!applies(f)) continue;
        if (!count++) first = f;
    }
    if (first)
        say(w.to, "%s%s%s %s", w.label, first->path, count > 1 ? text(", like %zu more,", count - 1).s : "", what);
}

static inline bool is_not_utf8(const DataFile *f) { return f->not_utf8; }
static inline bool is_csv_as_text(const DataFile *f) { return f->kind == TEXT && is_named_csv(f->path); }
static inline bool has_bare_16(const DataFile *f) { return has_tokens(f) && !f->offset && f->width == 2; }
static inline bool has_bare_32(const DataFile *f) { return has_tokens(f) && !f->offset && f->width == 4; }
static inline bool has_bare_64(const DataFile *f) { return has_tokens(f) && !f->offset && f->width == 8; }

static inline void warn_of_skipped_files(Warnings w, const DataFiles *files) {
    const Skipped *odd = &files->skipped[ODD], *binary = &files->skipped[BINARY];
    if (odd->count)
        say(w.to, "%sskipped %s, which cannot be read as data here; give one by name to see why", w.label,
            name_skipped(odd, LENGTH(odd->largest)).s);
    const size_t skipped = odd->bytes + binary->bytes, all = skipped + data_bytes(files);
    if (2 * skipped > all)
        say(w.to, "%smost of the bytes are skipped, %s of %s, such as %s; if those are bare tokens, name them .bin",
            w.label, human_bytes((double)skipped).s, human_bytes((double)all).s, name_skipped(binary, 1).s);
}

// `gunzip -k` and the like leave both copies.
static inline void warn_of_unpacked_copies(Warnings w, const DataFiles *files) {
    Words paths = {0};
    FOR_FILES(f, files) add_word(&paths, f->path, strlen(f->path));
    FOR_FILES(f, files) {
        const Text copy = unpacked_path(f->path);
        if (equal(copy.s, f->path) || !find_word(&paths, copy.s, strlen(copy.s))) continue;
        say(w.to, "%sboth %s and %s are read; if they are the same, leave one out with a glob", w.label, copy.s,
            f->path);
        break;
    }
    words_free(&paths);
}

// The Hugging Face cache has each file in blobs/, and a link to it in snapshots/. But links are also a way to repeat a
// file on purpose, so it is read each time.
static inline void warn_of_repeated_files(Warnings w, const DataFiles *files) {
    Words seen = {0}; // for each inode, 1 + the index of its first file
    for (size_t i = 0; i < files->count; i++) {
        Word *first = add_word(&seen, INODE_KEY(&files->at[i].info));
        if (first->value) {
            say(w.to, "%s%s and %s are the same file, which is read each time; a narrower folder or glob reads it once",
                w.label, files->at[first->value - 1].path, files->at[i].path);
            break;
        }
        first->value = i + 1;
    }
    words_free(&seen);
}

static inline void warn_of_file_kinds(Warnings w, const DataFiles *files) {
    warn_of_skipped_files(w, files);
    warn_of_unpacked_copies(w, files);
    warn_of_repeated_files(w, files);
    warn_of_files(
        w, files, is_not_utf8,
        "is not all UTF-8, and its bytes are taken as they are; if it is Latin-1 or the like, convert it with iconv");
    warn_of_files(w, files, is_csv_as_text,
                  "is read as text, commas and all; to read one column, name it with --text-key");
    warn_of_files(w, files, has_bare_16, "has no header, so it is taken to hold 16-bit tokens");
    warn_of_files(w, files, has_bare_32, "has no header, so it is taken to hold 32-bit tokens");
    warn_of_files(w, files, has_bare_64, "has no header, so it is taken to hold 64-bit tokens");
}

static inline void warn_of_empty_records(Warnings w, const DataFiles *files, RecordCounts records) {
    if (records.empty)
        say(w.to, "%s%zu of %zu records (%.0f%%) are left out, since their \"%s\" is empty or null", w.label,
            records.empty, records.all, 100 * (double)records.empty / (double)records.all, files->text_key);
}

static inline bool ignores_text_key(const DataFiles *files) { return !bytes_of_files(files, has_records); }

// ---------------------------------------------------------------------------------------------------------------------
// Training on a data set's test or validation split

// Returns where `word` is in a path with no letter on either side, or NULL.
static inline const char *find_whole_word(const char *path, const char *word) {
    const char *found = NULL;
    for (const char *at = path; (at = strcasestr(at, word)); at++)
        if ((at == path || !isalpha((unsigned char)at[-1])) && !isalpha((unsigned char)at[strlen(word)])) found = at;
    return found;
}

// Such a word is common in other names too, above all in source code. So a text counts only if it is named as a
// corpus's texts are, and is also there with "train" in the word's place. The folders that all the files share, which
// take `shared` bytes of the path, say nothing.
static inline bool is_held_out_split(const DataFile *f, size_t shared) {
    static const char *const words[] = {"test", "validation", "valid", "val", "dev", "eval"};
    static const char *const corpus_texts[] = {"*.txt", "*.raw", "*.tokens", NULL};
    if (f->kind == TEXT && !matches_any(unpacked_path(f->path).s, corpus_texts)) return false;
    for (size_t i = 0; i < LENGTH(words); i++) {
        const char *at = find_whole_word(f->path + shared, words[i]);
        if (at && f->kind != TEXT) return true;
        if (at && exists(text("%.*strain%s", (int)(at - f->path), f->path, at + strlen(words[i])).s)) return true;
    }
    return false;
}

static inline size_t shared_folder_length(const DataFiles *files) {
    size_t shared = files->count ? strlen(files->at->path) : 0;
    FOR_FILES(f, files)
        while (shared && (files->at->path[shared - 1] != '/' || strncmp(f->path, files->at->path, shared) != 0))
            shared--;
    return shared;
}

static inline void warn_of_held_out_splits(Warnings w, const DataFiles *files, const char *remedy) {
    const size_t shared = shared_folder_length(files);
    const DataFile *first = NULL;
    size_t count = 0;
    FOR_FILES(f, files)
        if (!f->named && is_held_out_split(f, shared) && !count++) first = f;
    if (first && count < files->count)
        say(w.to, "%s%s%s seems to be a test or validation split, but is read with the rest; %s", w.label, first->path,
            count > 1 ? text(", like %zu more,", count - 1).s : "", remedy);
}
