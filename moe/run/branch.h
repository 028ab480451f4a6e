// Variant: --resume-from starts a branch, a run that goes on from another run's checkpoint in a folder of its own. The
// other run's folder is only read. Once the branch has a checkpoint, it is resumed as any run is.
#pragma once
#include "moe/run/saved_run.h"

// Returns the --resume-from that the run in `out` began with, or "" if that run is no branch.
static Text branched_from(const char *out) {
    Json *settings = json_if_whole(out, "settings.json");
    const char *path = settings && has_valid_flags(settings) ? read_settings(settings).resume_from : NULL;
    const Text copy = text("%s", path ? path : "");
    json_free(settings);
    return copy;
}

// A job may repeat --resume-from at every start. But the flag must not lead into a run that began otherwise.
static void check_holds_this_branch(const Options *o) {
    const Text origin = branched_from(o->out);
    if (is_saved_as(o->resume_from, origin.s)) return;
    if (!count_checkpoints(o->out) && !exists(text("%s/settings.json", o->out).s)) return; // it was killed as it began
    die("--out %s holds a run that %s%s; for a branch of %s choose another --out, or to go on with that run drop "
        "--resume-from and use --resume",
        o->out, *origin.s ? "is a branch of " : "is no branch", origin.s, o->resume_from);
}

// Returns the undamaged checkpoint that a path stands for. A run's folder and its `latest` stand for the newest, or for
// the one at `step` if that is not SIZE_MAX, since the run may have gone on since the branch began.
static Text find_branch_point(const char *path, size_t step, FILE *notes) {
    Text folder = text("%s", path);
    for (size_t end = strlen(folder.s); end > 1 && folder.s[end - 1] == '/'; end--) folder.s[end - 1] = 0;
    const bool is_latest = equal(name_in_folder(folder.s), "latest") && is_link(folder.s);
    if (on_any_rank(world.rank == 0 && (is_latest || holds_run(folder.s)))) {
        const Text run = is_latest ? folder_of(folder.s) : folder;
        if (step == SIZE_MAX) {
            step = newest_intact_checkpoint(run.s, true, notes);
            if (step == SIZE_MAX) die("--resume-from %s has no checkpoint yet; wait until that run has saved", path);
            return checkpoint_path(run.s, step);
        }
        folder = checkpoint_path(run.s, step);
    }
    const Text damage = find_damage(folder.s, true);
    if (*damage.s && step != SIZE_MAX)
        die("this branch has not saved yet, and in %s, which it began from, %s; restore that, or branch into another "
            "--out",
            folder.s, damage.s);
    if (*damage.s)
        die("--resume-from %s is not a whole checkpoint: %s; give a run or one of its step-N folders, or start from a "
            "model's weights with --init",
            path, damage.s);
    return folder;
}

// Gives a saved flag the value that the branch has from its start.
static void set_branch_path(Options *o, const char **field, const char *path) {
    *field = path;
    o->source[row_of_field(o, (const void *)field)] = path ? FROM_EARLIER_COMMAND : FROM_DEFAULT;
}

// Returns what a branch goes on from, until it has a checkpoint of its own. `earlier` has the flags of an earlier start
// of the branch, if there was one, and this takes ownership of it.
static SavedRun read_branch_point(const Options *o, SavedRun earlier, FILE *notes) {
    const char *path = earlier.options.resume_from ? earlier.options.resume_from : o->resume_from;
    const Text checkpoint = find_branch_point(path, json_count(json_get(earlier.file, "found_at")), notes);
    SavedRun saved = read_checkpoint(checkpoint.s);
    if (earlier.file && !continues_run_id(earlier.file, saved.progress.run_id))
        die("this branch has not saved yet, and %s is no longer the checkpoint that it began from; restore that, or "
            "branch into another --out",
            checkpoint.s);
    saved.is_branch_point = true;
    saved.settings = earlier.file;
    saved.last_given = earlier.options;
    saved.progress.health.good_checkpoint = 0; // it is in the other folder
    set_branch_path(&saved.options, &saved.options.resume_from, path);

    // These belong to the other run, and the branch must not write over them.
    set_branch_path(&saved.options, &saved.options.export_to, NULL);
    set_branch_path(&saved.options, &saved.options.trace, NULL);
    return saved;
}
