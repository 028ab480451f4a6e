// A resumed run must have the data that it began with. This refuses any other, and names the file that has changed.
#pragma once
#include "moe/data/find_files.h"
#include "moe/run/resume.h"

// ---------------------------------------------------------------------------------------------------------------------
// A run lists its data files in its folder, a line for each: a checksum, a space and the path. Only messages depend on
// the list. Files are compared by their checksums, so it does not matter if they have moved.

enum { CHECKSUM_DIGITS = 16 };

static Text file_list_path(const char *out) { return text("%s/tokens/files.txt", out); }
static Text file_checksum(const DataFile *f) { return checksum_text(random_bits(f->sample_digest, f->size)); }

static void write_file_list(const char *out, const DataFiles *files) {
    if (!files->count || files->at->named || files->at->memory) return; // there is only one file that could change
    Bytes list;
    FILE *printed = print_into(&list);
    FOR_FILES(f, files) say(printed, "%s %s", file_checksum(f).s, f->path);
    fclose(printed);
    make_folders(folder_of(file_list_path(out).s).s);
    write_file(file_list_path(out).s, list);
    free(list.at);
}

// Returns a phrase that names one file by which these differ from the list, or "".
static Text file_list_difference(const char *out, const DataFiles *files) {
    FILE *list = fopen(file_list_path(out).s, "r");
    if (!list) return (Text){""};
    Words unlisted = {0}; // for each checksum, how many files have it beyond those that the list has
    for (size_t i = 0; i < files->count; i++)
        add_word(&unlisted, file_checksum(&files->at[i]).s, CHECKSUM_DIGITS)->value++;

    Text difference = {""};
    for (Text line; fgets(line.s, sizeof line.s, list) && strlen(line.s) > CHECKSUM_DIGITS;) {
        Word *same = add_word(&unlisted, line.s, CHECKSUM_DIGITS);
        const char *path = line.s + CHECKSUM_DIGITS + 1;
        if (same->value) same->value--;
        else difference = text(": %.*s is no longer among its files", (int)min_size(strcspn(path, "\n"), 3000), path);
    }
    FOR_FILES(f, files)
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

// Returns true if the tokens differ, but a correction explains that, so that the run may go on with a warning.
static bool check_same_data(const Options *o, const SavedRun *saved, const DataFiles *files, DataIdentity now) {
    if (now.tokens == saved->data.tokens && now.digest == saved->data.digest) return false;
    if (saved->data.rules < DATA_RULES && meets_a_correction(files, o->data)) return true;
    die("--data %s (%zu tokens) is not what %s was trained on (%zu tokens%s)%s; give that data, or train on this with "
        "--init and another --out",
        o->data ? o->data : "[our own source]", now.tokens, saved->checkpoint.s, saved->data.tokens,
        now.tokens == saved->data.tokens ? ", but other ones" : "", file_list_difference(o->out, files).s);
}
