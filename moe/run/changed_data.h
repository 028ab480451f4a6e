// A resumed run must have the data that it was saved with, unless it is given --new-data. This finds each source's
// place in the checkpoint, refuses any other data, and names the file that has changed.
#pragma once
#include "moe/data/find_files.h"
#include "moe/run/resume.h"
#include "moe/run/sources.h"

// ---------------------------------------------------------------------------------------------------------------------
// A run lists its data files in its folder, a line for each: a checksum, a space and the path. Only messages depend on
// the list. Files are compared by their checksums, so it does not matter if they have moved.

#define FILE_LIST "files.txt"
enum { CHECKSUM_DIGITS = 16 };

static Text file_checksum(const DataFile *f) { return checksum_text(random_bits(f->sample_digest, f->size)); }

static void write_file_list(const char *out, const Data *data) {
    const DataFiles *first = &data->sources->corpus.files;
    if (data->count == 1 && (!first->count || first->at->named || first->at->memory)) { // only one file could change
        unlink(in_tokens_folder(out, FILE_LIST).s);
        return;
    }
    Bytes list;
    FILE *printed = print_into(&list);
    FOR_SOURCES(s, data)
        FOR_FILES(f, &s->corpus.files) say(printed, "%s %s", file_checksum(f).s, f->path);
    fclose(printed);
    keep_in_tokens_folder(out, FILE_LIST, list);
    free(list.at);
}

// Returns a phrase that names one file by which the sources differ from the list, or "".
static Text file_list_difference(const char *out, const Data *data) {
    FILE *list = fopen(in_tokens_folder(out, FILE_LIST).s, "r");
    if (!list) return (Text){""};
    Words unlisted = {0}; // for each checksum, how many files have it beyond those that the list has
    FOR_SOURCES(s, data)
        FOR_FILES(f, &s->corpus.files) add_word(&unlisted, file_checksum(f).s, CHECKSUM_DIGITS)->value++;

    Text difference = {""};
    for (Text line; fgets(line.s, sizeof line.s, list) && strlen(line.s) > CHECKSUM_DIGITS;) {
        Word *same = add_word(&unlisted, line.s, CHECKSUM_DIGITS);
        const char *path = line.s + CHECKSUM_DIGITS + 1;
        if (same->value) same->value--;
        else difference = text(": %.*s is no longer among its files", (int)min_size(strcspn(path, "\n"), 3000), path);
    }
    FOR_SOURCES(s, data)
        FOR_FILES(f, &s->corpus.files)
            if (find_word(&unlisted, file_checksum(f).s, CHECKSUM_DIGITS)->value)
                difference = text(": %.3000s is new or has changed", f->path);
    fclose(list);
    words_free(&unlisted);
    return difference;
}

// ---------------------------------------------------------------------------------------------------------------------
// The check

// Whether release 0.1.0 may have made other tokens of these files. It put no BOS before a document, took ** for *, and
// learnt as text or as tokens some files that are now skipped or parsed.
static bool meets_a_correction(const DataFiles *files, const char *pattern) {
    bool corrected = files->skipped[METADATA].count || files->skipped[ODD].count || files->skipped[OF_A_RUN].count;
    corrected |= files->examples;
    corrected |= files->texts && files->tokenizer && files->tokenizer->prefix.count;
    corrected |= pattern && is_glob(pattern) && *find_double_star(pattern);
    FOR_FILES(f, files)
        corrected |= f->kind == CSV || f->kind == JSON_VALUES || (f->kind == TEXT && may_be_bare_tokens(f->path));
    return corrected;
}

static bool has_same_tokens(const SourceState *a, const SourceState *b) {
    return a->tokens == b->tokens && a->digest == b->digest;
}

// Returns the checkpoint's source that has the same tokens, or NULL.
static const SourceState *saved_source(const DataState *saved, const DataSource *s) {
    for (const SourceState *before = saved->sources; before < saved->sources + saved->count; before++)
        if (has_same_tokens(before, &s->start)) return before;
    return NULL;
}

static void refuse_other_source(const Data *data, const DataSource *s, const SavedRun *saved) {
    const size_t before = saved->data.sources[0].tokens;
    const Text of_one = text("%zu tokens%s", before, s->start.tokens == before ? ", but other ones" : "");
    die("%s (%zu tokens) is not what %s was trained on (%s)%s; give that data, or to go on with this use --new-data",
        source_words(s).s, s->start.tokens, saved->checkpoint.s,
        saved->data.count == 1 ? of_one.s : text("%zu other sources", saved->data.count).s,
        file_list_difference(saved_run_folder(saved).s, data).s);
}

// The weights 0.3 and 0.1 give the same shares as 3 and 1, but for rounding.
static bool has_same_share(const SourceState *a, const SourceState *b) {
    return fabs(a->share - b->share) <= 1e-12 * a->share;
}

static void refuse_other_data(const Data *data, const SavedRun *saved) {
    FOR_SOURCES(s, data)
        if (s->is_new) refuse_other_source(data, s, saved);
    if (data->count != saved->data.count)
        die("%s was trained on %zu sources, and this run has only %zu of them; give them all, or to go on without the "
            "others use --new-data",
            saved->checkpoint.s, saved->data.count, data->count);
    FOR_SOURCES(s, data) {
        const SourceState *before = saved_source(&saved->data, s);
        if (!has_same_share(&s->start, before))
            die("%s is %.6g%% of the mixture, and was %.6g%% in %s; give those weights, or to go on with these use "
                "--new-data",
                source_words(s).s, 100 * s->start.share, 100 * before->share, saved->checkpoint.s);
    }
}

// Whether the tokens differ from the saved run's, but a correction explains that, so that it may go on with a warning.
static bool is_read_anew(const Data *data, const SavedRun *saved) {
    const DataSource *s = data->sources;
    return saved->data.rules < DATA_RULES && data->count == 1 && !saved_source(&saved->data, s) &&
           meets_a_correction(&s->corpus.files, s->given.path);
}

// Each source that the run has had keeps its position, and its hold-out, since the run may have seen all other tokens.
static void resume_sources(Data *data, const Options *o, const SavedRun *saved) {
    data->read_anew = !o->new_data && is_read_anew(data, saved);
    if (data->read_anew) {
        data->sources->start.position = saved->progress.position;
        return;
    }
    data->changed = data->count != saved->data.count;
    FOR_SOURCES(s, data) {
        const SourceState *before = saved_source(&saved->data, s);
        s->is_new = !before;
        data->changed |= !before || !has_same_share(&s->start, before);
        if (!before) continue;
        s->start.train_tokens = before->train_tokens;
        s->start.position = before->position;
        s->start.mixed = before->mixed;
    }
    if (!data->changed) return;
    if (!o->new_data) refuse_other_data(data, saved);
    FOR_SOURCES(s, data) s->start.mixed = 0; // the new shares hold from here on, and make up for nothing
}
