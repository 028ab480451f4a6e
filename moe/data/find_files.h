// Expands a file, a folder or a glob into a sorted list of data files, and decides which of those in a folder to skip.
// Whatever is skipped is counted, and file_warnings.h tells the user.
#pragma once
#include "moe/base/containers.h"
#include "moe/base/files.h"
#include "moe/data/data_files.h"
#include "moe/data/file_kinds.h"
#include <fnmatch.h>
#include <glob.h>

enum { MAX_FOLDER_DEPTH = 64, MAX_FOLDER_LINKS = 20000 };

static inline void count_skipped(DataFiles *files, SkipReason reason, const char *path, size_t bytes) {
    Skipped *s = &files->skipped[reason];
    size_t place = min_size(s->count, LENGTH(s->largest));
    for (; place > 0 && s->largest[place - 1].bytes < bytes; place--)
        if (place < LENGTH(s->largest)) s->largest[place] = s->largest[place - 1];
    if (place < LENGTH(s->largest)) {
        s->largest[place].path = text("%s", path);
        s->largest[place].bytes = bytes;
    }
    s->count++;
    s->bytes += bytes;
}

// `patterns` ends in NULL.
static inline bool matches_any(const char *name, const char *const *patterns) {
    while (*patterns && fnmatch(*patterns, name, FNM_CASEFOLD) != 0) patterns++;
    return *patterns;
}

// ---------------------------------------------------------------------------------------------------------------------
// What a run writes is never data

// This run's folder counts even before it has any files, so that a resumed run finds the same data as the first did.
static inline bool is_run_folder(const DataFiles *files, const char *path) {
    if (files->out && same_place(path, files->out)) return true;
    return exists(text("%s/log.jsonl", path).s) && exists(text("%s/settings.json", path).s);
}

// Whether one of the names in `path`, from byte `from` on, is that of something which a run keeps in its folder.
static inline bool is_written_by_a_run(const DataFiles *files, const char *path, size_t from) {
    static const char *const names[] = {"log.jsonl",      "log.jsonl.old*",
                                        "settings.json",  "settings.json.*",
                                        "latest",         "latest.old*",
                                        "latest.partial", "step-[0-9][0-9][0-9][0-9][0-9][0-9]*",
                                        "tokens",         NULL};
    for (size_t end = from + 1; end <= strlen(path); end++) {
        if (path[end] && path[end] != '/') continue;
        const Text entry = text("%.*s", (int)end, path);
        if (matches_any(name_in_folder(entry.s), names) && is_run_folder(files, folder_of(entry.s).s)) return true;
    }
    return false;
}

// ---------------------------------------------------------------------------------------------------------------------
// Walking files, folders and globs. nftw would not do: it visits a folder in the file system's order, which differs
// between machines, and the order of the files decides the order of the tokens.

typedef struct {
    DataFiles *files;    // takes each path that is not a folder, and the counts of what is skipped
    const char *filter;  // the part of a glob from its ** on, or ""
    size_t root_length;  // of the path in which the filter's ** starts
    size_t matches;      // how many paths have passed the filter
    size_t folder_links; // how many symbolic links to folders were followed
} Walk;

// The chain of folders that the walk is inside, by which it notices a symbolic link back into one of them.
typedef struct Ancestor {
    const struct stat *info;
    const struct Ancestor *parent;
} Ancestor;

static inline Text first_name(const char *path) { return text("%.*s", (int)strcspn(path, "/"), path); }

static inline const char *after_first_name(const char *path) {
    path += strcspn(path, "/");
    return path + strspn(path, "/");
}

// In the pattern, ** stands for any number of folders. Everything in a folder that matches does so too.
static inline bool path_matches(const char *pattern, const char *path) {
    if (!*pattern || !*path) return !*pattern;
    if (equal(first_name(pattern).s, "**"))
        return path_matches(after_first_name(pattern), path) || path_matches(pattern, after_first_name(path));
    return fnmatch(first_name(pattern).s, first_name(path).s, 0) == 0 &&
           path_matches(after_first_name(pattern), after_first_name(path));
}

static inline void walk_folder(Walk *walk, const char *path, const struct stat *info, const Ancestor *parent);

static inline void walk_entry(Walk *walk, const char *path, const Ancestor *folder) {
    const char *name = name_in_folder(path);
    const bool wanted = !*walk->filter || path_matches(walk->filter, path + walk->root_length + 1);
    struct stat info = {0};
    if (*name != '.' && stat(path, &info) && errno != ENOENT && wanted)
        die("%s: cannot read: %s; check the path", path, strerror(errno));
    const bool of_a_run = is_written_by_a_run(walk->files, path, (size_t)(name - path)) ||
                          (S_ISDIR(info.st_mode) && is_run_folder(walk->files, path));
    walk->matches += wanted;
    if (*name == '.' || of_a_run) {
        if (wanted) count_skipped(walk->files, of_a_run ? OF_A_RUN : DOT_FILE, path, 0);
    } else if (S_ISDIR(info.st_mode)) {
        walk_folder(walk, path, &info, folder);
    } else if (wanted) {
        PUSH(*walk->files, (DataFile){.path = copy_string(path), .info = info});
    }
}

static inline void walk_folder(Walk *walk, const char *path, const struct stat *info, const Ancestor *parent) {
    size_t depth = 0;
    for (const Ancestor *a = parent; a; a = a->parent) {
        if (same_inode(a->info, info)) return;
        depth++;
    }
    if (depth > MAX_FOLDER_DEPTH) die("%s is over %d folders deep; move it up", path, MAX_FOLDER_DEPTH);
    walk->folder_links += is_link(path);
    if (walk->folder_links > MAX_FOLDER_LINKS) // even without a cycle, a few links can multiply into billions of paths
        die("the data leads through over %d links to folders, such as %s; remove some", MAX_FOLDER_LINKS, path);
    const Ancestor folder = {.info = info, .parent = parent};
    const Names names = list_folder(path);
    for (size_t i = 0; i < names.count; i++)
        walk_entry(walk, text("%s%s%s", path, ends_with(path, "/") ? "" : "/", names.at[i]).s, &folder);
    names_free(names);
}

// For a path that the user has given, or that glob(3) has found.
static inline void walk_path(Walk *walk, const char *path, bool named) {
    struct stat info = {0};
    if (stat(path, &info) && (named || errno != ENOENT)) // a glob may find a dangling link
        die("%s: cannot read: %s; check the path", path, strerror(errno));
    walk->root_length = strlen(path) - ends_with(path, "/");
    if (S_ISDIR(info.st_mode)) walk_folder(walk, path, &info, NULL);
    else if (!*walk->filter) PUSH(*walk->files, (DataFile){.path = copy_string(path), .info = info, .named = named});
    walk->matches += !*walk->filter;
}

// Returns where a glob's first ** starts, or else its end.
static inline const char *find_double_star(const char *pattern) {
    while (*pattern && !equal(first_name(pattern).s, "**")) pattern = after_first_name(pattern);
    return pattern;
}

// Appends all that a file's name, a folder's name or a glob stands for, and returns whether that is anything. glob(3)
// knows no **, so it expands only what comes before that, and the rest filters the paths in those folders.
static inline bool list_files(DataFiles *files, const char *pattern) {
    Walk walk = {.files = files, .filter = ""};
    if (!is_glob(pattern)) {
        walk_path(&walk, pattern, true);
        return true;
    }
    walk.filter = find_double_star(pattern);
    const Text roots = walk.filter == pattern ? text(".") : text("%.*s", (int)(walk.filter - pattern), pattern);
    glob_t found;
    if (glob(roots.s, GLOB_NOSORT, NULL, &found)) return false;
    qsort(found.gl_pathv, found.gl_pathc, sizeof *found.gl_pathv, by_name);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        const char *path = found.gl_pathv[i];
        if (is_written_by_a_run(files, path, strcspn(roots.s, "*?["))) count_skipped(files, OF_A_RUN, path, 0);
        else walk_path(&walk, path, false);
    }
    globfree(&found);
    return walk.matches;
}

static inline bool pattern_exists(const char *pattern) {
    DataFiles files = {0};
    const bool found = is_glob(pattern) ? list_files(&files, pattern) : exists(pattern);
    data_files_free(&files);
    return found;
}

// ---------------------------------------------------------------------------------------------------------------------
// Skipping a file for what it is

// A file's identity, whatever path leads to it, as a key of Words.
#define INODE_KEY(info) \
    (const char *)(uint64_t[]){(uint64_t)(info)->st_dev, (uint64_t)(info)->st_ino}, 2 * sizeof(uint64_t)

// Removes the files that are also in `except`, and does not count them as skipped.
static inline void leave_out(DataFiles *files, const DataFiles *except) {
    Words inodes = {0};
    FOR_FILES(f, except) add_word(&inodes, INODE_KEY(&f->info));
    size_t kept = 0;
    FOR_FILES(f, files) {
        if (find_word(&inodes, INODE_KEY(&f->info))) free(f->path);
        else files->at[kept++] = *f;
    }
    files->count = kept;
    words_free(&inodes);
}

// Removes the files for which `skips` is true.
static inline void skip_files(DataFiles *files, SkipReason reason, bool (*skips)(const DataFile *)) {
    size_t kept = 0;
    FOR_FILES(f, files) {
        if (!skips(f)) {
            files->at[kept++] = *f;
            continue;
        }
        count_skipped(files, reason, f->path, f->size);
        free(f->path);
        free(f->problem);
    }
    files->count = kept;
}

// Dangling links, pipes and devices count as empty. identify_file refuses one that was named.
static inline bool is_empty_file(const DataFile *f) { return S_ISREG(f->info.st_mode) ? !f->info.st_size : !f->named; }

static inline bool is_part_of_a_tokenizer(const char *path) {
    return is_tokenizer_file(name_in_folder(path)) || equal(name_in_folder(folder_of(path).s), CHAT_TEMPLATES);
}

static inline bool came_with_a_tokenizer(const DataFile *f) { return !f->named && is_part_of_a_tokenizer(f->path); }

static inline bool is_our_own_output(const DataFile *f) {
    struct stat out, err;
    return !f->named && ((fstat(STDOUT_FILENO, &out) == 0 && same_inode(&out, &f->info)) ||
                         (fstat(STDERR_FILENO, &err) == 0 && same_inode(&err, &f->info)));
}

static inline bool is_binary_file(const DataFile *f) { return f->binary; }

// A file that the user has named is refused instead of being skipped, unless it is empty.
static inline void identify_files(DataFiles *files) {
    skip_files(files, EMPTY, is_empty_file);
    skip_files(files, OF_A_TOKENIZER, came_with_a_tokenizer);
    skip_files(files, OF_A_RUN, is_our_own_output);
    FOR_FILES(f, files) {
        identify_file(f, files);
        if (f->named && f->binary)
            die("%s has NUL bytes, and no header of a token file; save text as UTF-8, and name bare tokens .bin",
                f->path);
        if (f->named && f->problem) die("%s: %s", f->path, f->problem);
    }
    skip_files(files, BINARY, is_binary_file);
}

// ---------------------------------------------------------------------------------------------------------------------
// Skipping files because of the others that they are with

// Returns the first of the largest files for which `counts` is true, or NULL.
static inline const DataFile *largest_file(const DataFiles *files, bool (*counts)(const DataFile *)) {
    const DataFile *largest = NULL;
    FOR_FILES(f, files)
        if (counts(f) && (!largest || f->size > largest->size)) largest = f;
    return largest;
}

static inline bool has_problem(const DataFile *f) { return f->problem; }
static inline bool is_table(const DataFile *f) { return (f->kind == PARQUET || f->kind == ARROW) && !f->problem; }

// The datasets library caches each result of map or shuffle beside a data set, and Dask sums up its Parquet files.
static inline bool is_derived_table(const DataFile *f) {
    static const char *const names[] = {"cache-????????????????*.arrow", "_metadata", "_common_metadata", NULL};
    return has_records(f) && matches_any(name_in_folder(f->path), names);
}

static inline bool is_data_set_part(const DataFile *f) {
    return f->kind != TEXT && !f->problem && !is_derived_table(f);
}

// A README, a licence, or a file that a library keeps beside a data set.
static inline bool is_metadata(const DataFile *f) {
    static const char *const names[] = {"readme",
                                        "readme.*",
                                        "licen[cs]e",
                                        "licen[cs]e[.-]*",
                                        "citation.cff",
                                        "dataset_info*.json",
                                        "dataset_dict.json",
                                        "state.json",
                                        NULL};
    if (f->named || is_data_set_part(f)) return false;
    return is_derived_table(f) || matches_any(name_in_folder(f->path), names);
}

static inline bool is_other_text(const DataFile *f) { return f->kind == TEXT && !f->problem && !is_metadata(f); }

// Whether a token file among texts is known to be meant. A name that ends in .bin is no evidence of that.
static inline bool belongs_with_texts(const DataFile *f, const Tokenizer *ours) {
    if (!ours) return false;
    Tokenizer theirs = tokenizer_in(folder_of(f->path).s);
    const bool belongs = theirs.size ? theirs.vocabulary == ours->vocabulary : f->offset > 0;
    tokenizer_free(&theirs);
    return belongs;
}

// Gives a problem to the few token files among texts, or the few texts among token files, that cannot go with the rest.
// `few` is a number of bytes.
static inline void mark_strays(DataFiles *files, size_t few) {
    const size_t token_bytes = bytes_of_files(files, has_tokens);
    const size_t text_bytes = data_bytes(files) - token_bytes;
    const bool can_read_text = files->tokenizer || files->vocab == BYTE_VOCAB;
    FOR_FILES(f, files) {
        if (f->named) continue;
        if (has_tokens(f) && f->problem && token_bytes >= min_size(few, text_bytes)) die("%s: %s", f->path, f->problem);
        if (f->problem) continue;
        if (has_tokens(f) && token_bytes < min_size(few, text_bytes) && !belongs_with_texts(f, files->tokenizer))
            f->problem = copy_string("it is among texts, and is not known to hold tokens of their tokenizer");
        if (!has_tokens(f) && text_bytes < min_size(few, token_bytes) && !can_read_text)
            f->problem = copy_string("it is a text among token files, and there is no --tokenizer for it");
    }
}

// Starting moe_data takes a while, so the largest table speaks for all.
static inline void identify_tables(DataFiles *files) {
    const DataFile *largest = largest_file(files, is_table);
    const ExampleForm form = largest && !files->text_key_given ? form_of_table(largest) : NO_EXAMPLE;
    FOR_FILES(f, files)
        if (is_table(f)) f->form = form;
}

// Examples are packed, and text is cut anywhere, so they do not mix. The kind that has fewer bytes gets a problem.
static inline void separate_examples(DataFiles *files) {
    const size_t example_bytes = bytes_of_files(files, holds_examples);
    files->examples = 2 * example_bytes > data_bytes(files) - bytes_of_files(files, has_problem);
    FOR_FILES(f, files)
        if (!f->problem && holds_examples(f) != files->examples)
            f->problem = copy_string(files->examples
                                         ? "it is among files of examples, and one run cannot train on both"
                                         : "it holds examples, and one run cannot train on those with the other files");
}

// Files that cannot be trained on are skipped as odd while they are under a tenth of the bytes. Beyond that, they are
// probably what the user meant to train on.
static inline void skip_odd_files(DataFiles *files) {
    const size_t few = ceil_div(data_bytes(files) + files->skipped[BINARY].bytes, 10);
    mark_strays(files, few);
    const DataFile *largest = largest_file(files, has_problem);
    const size_t odd_bytes = bytes_of_files(files, has_problem);
    if (largest && (odd_bytes >= few || odd_bytes == data_bytes(files)))
        die("%s: %s. Such files are too large a part of the data to skip; a glob such as 'folder/**/*.txt' leaves them "
            "out",
            largest->path, largest->problem);
    skip_files(files, ODD, has_problem);
}

// ---------------------------------------------------------------------------------------------------------------------
// All of it

// Finds the files that the patterns stand for, leaving out those in `except`, which may be NULL. `flag` is for
// messages.
static inline void find_data(DataFiles *files, const char *flag, const char *const *patterns, size_t count,
                             const DataFiles *except) {
    for (size_t i = 0; i < count; i++)
        if (!list_files(files, patterns[i])) die("%s %s matches no file; check the pattern", flag, patterns[i]);
    if (except) leave_out(files, except);
    identify_files(files);

    const bool is_data_set = bytes_of_files(files, is_data_set_part) > bytes_of_files(files, is_other_text);
    if (is_data_set) skip_files(files, METADATA, is_metadata);
    identify_tables(files);
    separate_examples(files);
    skip_odd_files(files);
    FOR_FILES(f, files) files->texts += !has_tokens(f);
}

// moe_tokenize leaves a copy of the tokenizer beside its shards. This returns the first such folder, or "" if there is
// none, or if the token files are only a few strays. That tokenizer decides the vocabulary, so it is needed before
// find_data can be called.
static inline Text tokenizer_beside(const char *pattern, const char *out) {
    DataFiles files = {.out = out};
    if (is_glob(pattern) || exists(pattern)) list_files(&files, pattern);
    Text folder = {""};
    size_t token_bytes = 0, all_bytes = 0;
    FOR_FILES(f, &files) {
        if (!is_part_of_a_tokenizer(f->path)) all_bytes += (size_t)f->info.st_size;
        if (!may_be_bare_tokens(f->path)) continue;
        token_bytes += (size_t)f->info.st_size;
        if (!*folder.s && exists(text("%s/%s", folder_of(f->path).s, tokenizer_files[TOKENIZER_JSON]).s))
            folder = folder_of(f->path);
    }
    data_files_free(&files);
    return token_bytes >= all_bytes / 10 ? folder : (Text){""};
}
