// Finds, publishes and removes the checkpoints in a run's folder, which is called `out` here.
//
// A checkpoint is written as step-N.partial and then renamed, and it is renamed to step-N.removing before it is
// deleted. Renaming is atomic, so every step-N is complete at whatever moment a run is killed.
#pragma once
#include "moe/base/containers.h"
#include "moe/base/json.h"
#include "tokenizer/tokenizer.h"

#define STATE_FILE "trainer/state.json"
#define CHECKSUM_FILE "trainer/checksums.json"
#define KEEP_FILE "KEEP" // --keep spares a checkpoint that has a file of this name

static Text checkpoint_path(const char *out, size_t step) { return text("%s/step-%06zu", out, step); }

static int newest_first(const void *a, const void *b) {
    return (*(const size_t *)a < *(const size_t *)b) - (*(const size_t *)a > *(const size_t *)b);
}

typedef ARRAY_OF(size_t) Steps;

// Returns the steps N for which `out` has a step-N followed by `suffix`, newest first. The caller frees `at`.
static Steps list_checkpoints(const char *out, const char *suffix) {
    Names names = list_folder(out);
    Steps steps = {0};
    for (size_t i = 0; i < names.count; i++) {
        size_t step = starts_with(names.at[i], "step-") ? strtoull(names.at[i] + strlen("step-"), NULL, 10) : 0;
        if (equal(names.at[i], text("step-%06zu%s", step, suffix).s)) PUSH(steps, step);
    }
    if (steps.count) qsort(steps.at, steps.count, sizeof *steps.at, newest_first);
    names_free(names);
    return steps;
}

// Parses a JSON file, or returns NULL if it is missing or damaged.
static Json *json_if_whole(const char *folder, const char *name) {
    Bytes source;
    Text why;
    int fd = try_open(text("%s/%s", folder, name).s, &source.size);
    if (fd < 0) return NULL;
    source.at = source.size <= MAX_TEXT_BYTES ? allocate(source.size + 1, 1) : NULL;
    Json *j = source.at && !try_read_at(fd, source.at, source.size, 0) ? json_try_parse(source, &why) : NULL;
    close(fd);
    free(source.at);
    return j;
}

// A checkpoint lists its own files, and the list may be damaged. So a name from it is followed only if it is that of a
// file directly in the checkpoint or in one of its two folders.
static bool is_inside_checkpoint(const char *name) {
    if (starts_with(name, "trainer/") || starts_with(name, CHAT_TEMPLATES "/")) name = strchr(name, '/') + 1;
    return *name && *name != '.' && !strchr(name, '/') && strlen(name) <= 200;
}

// ---------------------------------------------------------------------------------------------------------------------
// Which run wrote a checkpoint
//
// Each start or resume draws a random run id. Its checkpoints carry that id, and the folder's settings.json lists all
// the ids so far. So a checkpoint that was copied into the folder is recognised, even if it comes from a copy of this
// very run. If the folder's first run was a resume, "found_at" in settings.json is the step that it resumed from.
// "found_id" is the id in the last checkpoint from elsewhere that it resumed from.

static bool lists_run_id(const Json *settings, size_t id) {
    for (const Json *listed = json_first(json_get(settings, "run_ids")); listed; listed = listed->next)
        if (json_count(listed) == id) return id != SIZE_MAX;
    return false;
}

// Returns the id of the latest start, or NULL.
static const Json *last_run_id(const Json *settings) {
    const Json *last = json_first(json_get(settings, "run_ids"));
    while (last && last->next) last = last->next;
    return last;
}

static bool was_written_here(const char *folder, const Json *settings) {
    Json *state = json_if_whole(folder, STATE_FILE);
    size_t id = json_count(json_get(state, "run_id"));
    json_free(state);
    return lists_run_id(settings, id);
}

// Whether the run of a settings.json wrote a checkpoint with this id, or has gone on from one.
static bool continues_run_id(const Json *settings, size_t id) {
    return lists_run_id(settings, id) || (id != SIZE_MAX && id == json_count(json_get(settings, "found_id")));
}

// A run may resume from a checkpoint that was written in this folder, or that was there from the start. It must not
// jump to one that another run wrote.
static void check_may_resume(const char *out, size_t step, FILE *notes) {
    Text folder = checkpoint_path(out, step);
    Json *settings = json_if_whole(out, "settings.json");
    size_t found_at = json_count(json_get(settings, "found_at"));
    if (!json_get(settings, "run_ids"))
        say(notes, "note        no settings.json says who wrote the checkpoints in %s, so --keep spares them", out);
    else if ((found_at == SIZE_MAX || step > found_at) && !was_written_here(folder.s, settings))
        die("%s was written by another run, going by settings.json; move it away, or into a new folder to go on from "
            "it there",
            folder.s);
    json_free(settings);
}

// The lock on a folder does not protect its name. The folder may be moved or removed while this run trains, and another
// run may then take the name.
static void check_not_taken(const char *out, size_t run_id) {
    Json *settings = json_if_whole(out, "settings.json");
    const Json *last = last_run_id(settings);
    if (last && json_count(last) != run_id)
        die("%s now holds another run, so this one stops without saving; resume it from its own folder, if that was "
            "moved",
            out);
    json_free(settings);
}

// Writes the "run_ids", "found_at" and "found_id" of a new settings.json. `before` is the old one, or NULL. `step` and
// `resumed_id` are those of the checkpoint that this run resumes from, or SIZE_MAX.
static void write_history(JsonWriter *w, const Json *before, size_t run_id, size_t step, size_t resumed_id) {
    const Json *ids = json_get(before, "run_ids");
    fputc('[', json_key(w, "run_ids"));
    for (const Json *id = json_first(ids); id; id = id->next) fprintf(w->f, "%zu, ", json_count(id));
    fprintf(w->f, "%zu]", run_id);
    size_t found_at = ids && step != SIZE_MAX ? json_count(json_get(before, "found_at")) : step;
    if (found_at != SIZE_MAX) json_put_count(w, "found_at", found_at);
    size_t found_id = lists_run_id(before, resumed_id) ? json_count(json_get(before, "found_id")) : resumed_id;
    if (found_id != SIZE_MAX) json_put_count(w, "found_id", found_id);
}

// ---------------------------------------------------------------------------------------------------------------------
// Publishing

// Points the symbolic link `latest` at a checkpoint. It does nothing on a file system that has no links, or if the user
// has a file of that name.
static void point_latest(const char *out, size_t step) {
    Text latest = text("%s/latest", out), link = text("%s.partial", latest.s);
    // Copying a run's folder may have turned the link into a real checkpoint, which would never be updated.
    if (!is_link(latest.s) && exists(text("%s/" STATE_FILE, latest.s).s)) set_aside(latest.s, "old");
    if (exists(latest.s) && (!is_link(latest.s) || same_place(latest.s, checkpoint_path(out, step).s))) return;
    unlink(link.s);
    bool made = symlink(text("step-%06zu", step).s, link.s) == 0;
    if (!made && (errno == EPERM || errno == ENOTSUP || errno == ENOSYS)) return;
    check_write(made && rename(link.s, latest.s) == 0, latest.s);
}

static Text partial_path(const char *out, size_t step) { return text("%s.partial", checkpoint_path(out, step).s); }

static void begin_checkpoint(const char *out, size_t step) {
    Text folder = partial_path(out, step), trainer = text("%s/trainer", folder.s);
    check_write(mkdir(folder.s, 0777) == 0 || errno == EEXIST, folder.s);
    check_write(mkdir(trainer.s, 0777) == 0 || errno == EEXIST, trainer.s);
}

// Gives a fully written checkpoint its real name. Its contents reach the disk before that name does.
static void publish_checkpoint(const char *out, size_t step) {
    Text folder = partial_path(out, step), final = checkpoint_path(out, step);
    sync_folder(text("%s/trainer", folder.s).s);
    sync_folder(folder.s);
    if (exists(final.s)) set_aside(final.s, "damaged");
    check_write(rename(folder.s, final.s) == 0, final.s);
    point_latest(out, step);
    sync_folder(out);
}

// Sets aside the checkpoints after `step`. A run resumes from an earlier step only if those are damaged.
static void go_back_to(const char *out, size_t step) {
    Steps steps = list_checkpoints(out, "");
    for (size_t i = 0; i < steps.count && steps.at[i] > step; i++)
        set_aside(checkpoint_path(out, steps.at[i]).s, "damaged");
    if (steps.count) point_latest(out, step);
    free(steps.at);
}

// ---------------------------------------------------------------------------------------------------------------------
// Removing. Only files that this run wrote are deleted, and no symbolic link is followed.

static bool has_linked_folder(const char *checkpoint) {
    return is_link(checkpoint) || is_link(text("%s/trainer", checkpoint).s) ||
           is_link(text("%s/" CHAT_TEMPLATES, checkpoint).s);
}

// Deletes the files that are named by an array's strings, or by an object's keys.
static void unlink_listed(const char *folder, const Json *files) {
    for (const Json *file = json_first(files); file; file = file->next) {
        const char *name = file->key ? file->key : json_text(file);
        if (is_inside_checkpoint(name)) unlink(text("%s/%s", folder, name).s);
    }
}

// Deletes step-N.removing. If the user has put a file into it, that file stays, and the folder gets its old name back.
static void finish_removing(const char *out, size_t step) {
    Text was = checkpoint_path(out, step), folder = text("%s.removing", was.s), trainer = text("%s/trainer", folder.s);
    if (has_linked_folder(folder.s)) return;
    Json *state = json_if_whole(folder.s, STATE_FILE), *sums = json_if_whole(folder.s, CHECKSUM_FILE);
    unlink_listed(folder.s, json_get(state, "editable"));
    unlink_listed(folder.s, sums);
    json_free(state);
    json_free(sums);
    unlink(text("%s/" CHECKSUM_FILE, folder.s).s);
    rmdir(trainer.s);
    rmdir(text("%s/" CHAT_TEMPLATES, folder.s).s);
    if (rmdir(folder.s)) rename(folder.s, was.s);
}

static bool may_remove(const char *folder, const Json *settings) {
    return !has_linked_folder(folder) && !exists(text("%s/" KEEP_FILE, folder).s) && was_written_here(folder, settings);
}

// An adapter is useless without its base. If that is a checkpoint, its run could go on and remove it, so this marks it.
static void keep_base(const char *base, FILE *notes) {
    const Text mark = text("%s/" KEEP_FILE, base);
    if (!is_folder(base))
        die("the base model %s was removed while it was loading; give --init a copy that stays", base);
    if (!exists(text("%s/" STATE_FILE, base).s) || exists(mark.s)) return;
    const int fd = open(mark.s, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0) {
        say(notes, "warning     cannot make %s: %s. The adapters need that checkpoint, so copy it if its run may go on",
            mark.s, strerror(errno));
        return;
    }
    close(fd);
    sync_folder(base);
    say(notes, "note        the adapters need their base, so %s now tells its run's --keep to spare it", mark.s);
}

// Returns the steps of the checkpoints that --keep counts, oldest first. This reads the state.json of each, so a run
// calls it once, and then adds the steps that it saves.
static Steps own_checkpoints(const char *out, const Json *settings) {
    Steps all = list_checkpoints(out, "");
    Steps own = {0};
    for (size_t i = all.count; i-- > 0;)
        if (may_remove(checkpoint_path(out, all.at[i]).s, settings)) PUSH(own, all.at[i]);
    free(all.at);
    return own;
}

// Removes all but the newest `keep` of `own`, and but the one of the step `spared`. If `keep` is 0, all are kept.
static void prune_checkpoints(Steps *own, const char *out, size_t keep, size_t spared, const Json *settings) {
    if (!keep || own->count <= keep) return;
    size_t kept = 0;
    for (size_t i = 0; i < own->count; i++) {
        const size_t step = own->at[i];
        if (i + keep >= own->count || step == spared) {
            own->at[kept++] = step;
            continue;
        }
        const Text folder = checkpoint_path(out, step);
        if (!may_remove(folder.s, settings)) continue; // it has been moved, replaced or marked since
        check_write(rename(folder.s, text("%s.removing", folder.s).s) == 0, folder.s);
        finish_removing(out, step);
    }
    own->count = kept;
}

static void remove_files_and_folder(const char *folder) {
    Names names = is_link(folder) ? (Names){0} : list_folder(folder);
    for (size_t i = 0; i < names.count; i++) unlink(text("%s/%s", folder, names.at[i]).s);
    rmdir(folder);
    names_free(names);
}

// Removes the half-written and half-removed checkpoints that a failed or killed run has left.
static void remove_unfinished(const char *out) {
    Steps partial = list_checkpoints(out, ".partial"), removing = list_checkpoints(out, ".removing");
    for (size_t i = 0; i < partial.count; i++) {
        Text folder = partial_path(out, partial.at[i]);
        if (is_link(folder.s)) continue;
        remove_files_and_folder(text("%s/trainer", folder.s).s);
        remove_files_and_folder(text("%s/" CHAT_TEMPLATES, folder.s).s);
        remove_files_and_folder(folder.s);
    }
    for (size_t i = 0; i < removing.count; i++) finish_removing(out, removing.at[i]);
    free(partial.at);
    free(removing.at);
}
