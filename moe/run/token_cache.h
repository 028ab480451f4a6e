// Text is tokenized once for a run, by rank 0, into a file in OUT/tokens/. The other ranks and a resumed run find it
// there. The file's name is a hash of the texts and the tokenizer, so a change to either leads to a new file.
#pragma once
#include "dataloader.h"
#include "moe/base/threads.h"
#include "moe/ranks/collectives.h"
#include "moe/ranks/hosts.h"
#include "moe/run/output.h"
#include "moe/run/signals.h"
#include "moe/run/sources.h"

// The files that this process has written, and the folders that it has made for them, innermost first. They are removed
// if the run never begins.
static struct { Names files, folders; } unclaimed;

static void remove_unclaimed(void) {
    if (!unclaimed.files.count) return;
    for (size_t i = 0; i < unclaimed.files.count; i++) unlink(unclaimed.files.at[i]);
    for (size_t i = 0; i < unclaimed.folders.count; i++) rmdir(unclaimed.folders.at[i]);
}

// Nothing has been trained yet, so a request to stop needs no save.
static void stop_tokenizing(int number) {
    (void)number;
    remove_unclaimed(); // NOLINT(bugprone-signal-handler): it only unlinks
    _exit(EXIT_STOPPED);
}

// Hashes the texts' sizes and samples of their content, and if asked, the times when they were last written.
static uint64_t texts_digest(const DataFiles *files, bool with_times) {
    uint64_t digest = random_key(0, files->text_key);
    FOR_FILES(f, files) {
        digest =
            random_bits(digest, f->kind == TOKENS ? 0 : random_bits(f->sample_digest, f->size * NUM_KINDS + f->kind));
        if (with_times && f->kind != TOKENS) digest = random_bits(digest, modified_at(&f->info));
    }
    return digest;
}

// Only rank 0 calls this and the next two.
static void prepare_for_cache(const char *path, Output *output) {
    if (!unclaimed.files.count) {
        before_leaving = remove_unclaimed;
        atexit(remove_unclaimed);
        names_add(&unclaimed.folders, tokens_folder(output->path.s).s);
        names_add(&unclaimed.folders, output->path.s);
        for (Text above = folder_of(output->path.s); !exists(above.s); above = folder_of(above.s))
            names_add(&unclaimed.folders, above.s);
    }
    make_folders(output->path.s);
    lock_output(output);
    make_folders(tokens_folder(output->path.s).s);
    names_add(&unclaimed.files, path);
}

// A cache is never changed in place, so a branch can share its trunk's. If no link can be made, it writes its own.
static bool link_trunks_cache(const char *path, Output *output) {
    const Text theirs = in_tokens_folder(output->trunk.s, name_in_folder(path));
    if (!*output->trunk.s || !exists(theirs.s)) return false;
    prepare_for_cache(path, output);
    return link(theirs.s, path) == 0;
}

// `own` says what rank 0's machine has.
static void write_token_cache(const char *path, const Corpus *corpus, const Tokenizer *t, Output *output,
                              const RankInfo *own) {
    prepare_for_cache(path, output);
    const Text partial = text("%s.%d", path, (int)getpid());
    names_add(&unclaimed.files, partial.s);
    File f = open_to_write(partial.s);

    // The other ranks are only waiting, so this one takes their cores too.
    const size_t threads = thread_count();
    if (!has_variable("OMP_NUM_THREADS"))
        use_threads(max_size(threads, threads_within(own->millicpus, own->cores.count)));
    write_tokenized(&f, corpus, t);
    use_threads(threads);
    sync_and_close(&f);
    check_write(rename(partial.s, path) == 0, path);
}

// Gives the texts their tokens from the cache, which rank 0 writes if it is missing or damaged. Returns the file's
// name. All ranks call this together.
static Text tokenize_through_cache(Corpus *corpus, const Tokenizer *t, Output *output, const RankInfo *rank_0) {
    name_output(output);
    on_stop_signals(stop_tokenizing);
    uint64_t key = random_bits(random_key(encoding_digest(t), VERSION), DATA_RULES);
    key = random_bits(key, texts_digest(&corpus->files, true));
    if (corpus->files.examples) key = random_bits(key, chat_digest(t, corpus->files.chat_date));
    broadcast(&key, sizeof key);
    const Text name = text("%s.cache", checksum_text(key).s);
    const Text path = in_tokens_folder(output->path.s, name.s);
    for (bool again = false;; again = true) {
        if (world.rank == 0 && (again || (!exists(path.s) && !link_trunks_cache(path.s, output))))
            write_token_cache(path.s, corpus, t, output, rank_0);
        barrier();
        if (!appears(tokens_folder(output->path.s).s, path.s)) refuse_unshared_output(output);
        File f = open_to_read(path.s);
        const bool whole = map_tokenized(corpus, &f, t);
        close(f.fd);
        if (!on_any_rank(!whole)) break;
        if (again) die("%s does not read back as it was written; check the disk, or choose another --out", path.s);
    }
    on_stop_signals(SIG_DFL);
    return name;
}

// A run that has no folder uses a temporary file, which is unlinked at once.
static void tokenize_without_cache(Corpus *corpus, const Tokenizer *t) {
    const File f = open_temporary(environment("TMPDIR", "/tmp"));
    write_tokenized(&f, corpus, t);
    map_tokenized(corpus, &f, t);
    close(f.fd);
}

static bool uses_cache(const Data *data, const char *name) {
    FOR_SOURCES_AND_VAL_DATA(s, data)
        if (equal(name, s->cache.s)) return true;
    return false;
}

// Once the run has begun, its caches stay. Any other is of other data, or from a process that was killed.
static void claim_token_caches(const Output *output, const Data *data) {
    names_free(unclaimed.files);
    names_free(unclaimed.folders);
    unclaimed.files = unclaimed.folders = (Names){0};
    const Text folder = tokens_folder(output->path.s);
    const Names names = list_folder(folder.s);
    for (size_t i = 0; i < names.count; i++) {
        const char *name = names.at[i];
        const bool is_cache = strspn(name, "0123456789abcdef") == 16 && starts_with(name + 16, ".cache");
        if (is_cache && !uses_cache(data, name)) unlink(text("%s/%s", folder.s, name).s);
    }
    names_free(names);
}
