// The folder that a run writes to: choosing its name, locking it, and preparing it. Only rank 0 does those things.
#pragma once
#include "moe/base/json.h"
#include "moe/checkpoint/checksum.h"
#include "moe/checkpoint/folder.h"
#include "moe/ranks/collectives.h"
#include "moe/ranks/rendezvous.h"
#include "moe/run/log.h"
#include "moe/run/save.h"
#include <sys/file.h>

// A run that is refused should leave nothing behind, so the folder is named, made and locked as late as possible. A
// resumed run locks it at once. A new run does so when it has text to tokenize, or else just before the first step.
typedef struct {
    Text path;  // "" until it has a name
    int lock;   // the folder's descriptor, or 0 before it is locked; guard_files sees to it that no file gets 0
    Text trunk; // as a branch begins, the folder of the run that it comes from; or ""
    Log log;
    Json *settings;    // settings.json, as this run wrote it
    Steps checkpoints; // those that --keep counts, oldest first
} Output;

static bool holds_run(const char *out) {
    return count_checkpoints(out) || exists(text("%s/log.jsonl", out).s) || exists(text("%s/settings.json", out).s);
}

static Text new_run_folder(void) {
    char stamp[32];
    strftime(stamp, sizeof stamp, "%Y%m%d-%H%M%S", localtime(&(time_t){time(NULL)}));
    make_folders("runs");
    Text folder = text("runs/%s", stamp);
    for (size_t n = 2; mkdir(folder.s, 0777) && errno == EEXIST; n++) folder = text("runs/%s-%zu", stamp, n);
    return folder;
}

// Without --out, rank 0 makes a new folder and tells the others its name. All ranks call this together.
static void name_output(Output *output) {
    if (world.rank == 0 && !*output->path.s) output->path = new_run_folder();
    broadcast(&output->path, sizeof output->path);
}

// ---------------------------------------------------------------------------------------------------------------------
// The paths of --export and --trace, which are checked before they exist

// Returns where a path leads, with a slash at the end. It is like realpath, but the last names need not exist yet.
static Text plain_path(const char *path) {
    Text plain = text("/");
    Text names = absolute_path(path);
    char *rest = names.s;
    for (const char *name; (name = strsep(&rest, "/"));) {
        if (!*name || equal(name, ".")) continue;
        plain = equal(name, "..") ? folder_of(plain.s) : text("%s/%s", equal(plain.s, "/") ? "" : plain.s, name);
        char *resolved = realpath(plain.s, NULL);
        if (resolved) plain = text("%s", resolved);
        free(resolved);
    }
    return equal(plain.s, "/") ? plain : text("%s/", plain.s);
}

// Whether a path is a folder or lies in it.
static bool is_within(const char *path, const char *folder) {
    return starts_with(plain_path(path).s, plain_path(folder).s);
}

// Whether a path is the run's folder, or has one of the names that the run will write there.
static bool is_the_runs_own(const char *path, const char *out) {
    static const char *const own[] = {"log.jsonl/", "settings.json/", "latest/", "tokens/", "step-"};
    if (!out) return false;
    const Text place = plain_path(path);
    const Text folder = plain_path(out);
    for (size_t i = 0; i < LENGTH(own); i++)
        if (starts_with(place.s, text("%s%s", folder.s, own[i]).s)) return true;
    return equal(place.s, folder.s);
}

// Refuses at the start a flag whose file or folder could not be made at the end. `target` is where `path` leads.
static void check_can_write_in(const char *flag, const char *path, const char *target) {
    Text above = folder_of(absolute_path(target).s);
    while (!exists(above.s) && !is_link(above.s)) above = folder_of(above.s);
    if (!is_folder(above.s) || access(above.s, W_OK))
        die("%s %s: cannot write in %s; choose another %s", flag, path, above.s, flag);
}

// ---------------------------------------------------------------------------------------------------------------------
// OUT/tokens/ has what a run keeps of its data

static Text tokens_folder(const char *out) { return text("%s/tokens", out); }
static Text in_tokens_folder(const char *out, const char *name) { return text("%s/%s", tokens_folder(out).s, name); }

static void keep_in_tokens_folder(const char *out, const char *name, Bytes content) {
    make_folders(tokens_folder(out).s);
    write_file(in_tokens_folder(out, name).s, content);
    sync_folder(tokens_folder(out).s);
}

// ---------------------------------------------------------------------------------------------------------------------
// The lock, which keeps two runs from writing to one folder

// A lock lasts as long as its process, so a killed run leaves none. File systems without locks go unguarded.
static void take_lock(int fd, const char *out) {
    if (flock(fd, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK)
        die("another train_moe is writing to %s; stop it first, or choose another --out", out);
}

static void lock_output(Output *output) {
    if (output->lock > 0) return;
    output->lock = open(output->path.s, O_RDONLY | O_CLOEXEC);
    take_lock(output->lock, output->path.s);
}

// NFS can lock only a file that is open for writing, and not a folder, so the log is locked too.
static void open_locked_log(Output *output) {
    lock_output(output);
    log_open(&output->log, output->path.s);
    take_lock(fileno(output->log.file), output->path.s);
}

// Takes over the folder of an earlier run, before its checkpoints are read.
static void reopen_output(Output *output) {
    Json *settings = json_if_whole(output->path.s, "settings.json");
    if (settings && !json_get(settings, "given"))
        die("%s/settings.json is not a run's, and would be overwritten; choose another --out", output->path.s);
    json_free(settings);
    open_locked_log(output);
    remove_unfinished(output->path.s);
}

static void close_output(Output *output) {
    if (output->log.file) fclose(output->log.file);
    if (output->lock > 0) close(output->lock);
    json_free(output->settings);
    free(output->checkpoints.at);
}

// ---------------------------------------------------------------------------------------------------------------------
// Preparing for the first step

// Unlike every other random number here, this differs each time.
static uint64_t fresh_bits(void) {
    return random_bits(random_bits(host_key(), (uint64_t)getpid()), (uint64_t)(now() * 1e9));
}

// An old log may be all that is left of a run that has no checkpoint, so it is kept under another name.
static void start_new_log(Output *output) {
    FILE *old = output->log.file;
    if (fseek(old, 0, SEEK_END) == 0 && ftell(old) == 0) return;
    set_aside(output->log.path.s, "old");
    open_locked_log(output);
    fclose(old);
}

// Makes and locks the folder of a new run. A resumed run has locked its own already.
static void claim_output(Output *output) {
    const char *out = output->path.s;
    if (output->log.file) return;
    if (holds_run(out)) die("another train_moe has started in %s; choose another --out", out);
    make_folders(out);
    open_locked_log(output);
}

// Brings the folder to the state that it had at `step`, which is 0 for a new run.
static void rewind_output(Output *output, bool resumed, size_t step) {
    if (resumed) log_rewind(&output->log, step);
    else start_new_log(output);
    go_back_to(output->path.s, step);
}

// `resumed` is the progress in the checkpoint that the run resumes from, or NULL.
static void save_settings(Output *output, TrainerState state, const Progress *resumed) {
    const char *out = output->path.s;
    const Text path = text("%s/settings.json", out);
    Json *before = json_if_whole(out, "settings.json");
    if (exists(path.s) && !(before && has_valid_flags(before))) set_aside(path.s, "damaged");
    Bytes printed;
    JsonWriter w = {.f = print_into(&printed)};
    write_history(&w, before, state.progress.run_id, resumed ? resumed->step : SIZE_MAX,
                  resumed ? resumed->run_id : SIZE_MAX);
    json_free(before);
    write_settings(w, state.options, state.plan);
    write_printed(w.f, &printed, out, "settings.json");
    output->settings = json_read(path.s);
}

// ---------------------------------------------------------------------------------------------------------------------
// All ranks must see the same folder

// Waits up to five seconds for a file that rank 0 has just made. Listing its folder makes an NFS client look again.
static bool appears(const char *folder, const char *path) {
    for (double start = now(); !exists(path) && now() - start < 5; usleep(100000)) names_free(list_folder(folder));
    return exists(path);
}

static void refuse_unshared_output(const Output *output) {
    die("%s is not the folder here that it is on rank 0; give an --out that all ranks share", output->path.s);
}

static Text launch_file(const char *out, uint64_t nonce) { return text("%s/.launch-%s", out, checksum_text(nonce).s); }

// Rank 0 writes a file with a new name, and the others look for it. So they find out now, and not at the first save.
static void check_output_is_shared(const Output *output) {
    if (world.ranks == 1) return;
    const char *out = output->path.s;
    uint64_t nonce = fresh_bits();
    if (world.rank == 0) write_file(launch_file(out, nonce).s, (Bytes){.at = ""});
    broadcast(&nonce, sizeof nonce);
    const Text path = launch_file(out, nonce);
    const bool shared = appears(out, path.s);
    barrier();
    if (world.rank == 0) unlink(path.s);
    if (!shared) refuse_unshared_output(output);
    barrier(); // rank 0 changes nothing in the folder while another rank may yet refuse it
}
