// Reads what a run has left for a resume: a checkpoint's state, and the flags in settings.json.
#pragma once
#include "moe/checkpoint/folder.h"
#include "moe/checkpoint/verify.h"
#include "moe/run/options.h"
#include "moe/run/output.h"
#include "moe/run/trainer_state.h"

// It is all zero when there is nothing to resume.
typedef struct {
    Json *file;      // the checkpoint's state.json; or settings.json, if the run ended before its first checkpoint
    Options options; // the flags in that file
    bool has_checkpoint;
    Text checkpoint;      // its folder
    bool is_branch_point; // that folder is another run's, and this one has no checkpoint yet
    Progress progress;
    DataState data;

    // A later resume may have been given other flags, and been killed before it saved. They are in settings.json.
    Json *settings;     // that file, or NULL if it is missing, damaged or another run's
    Options last_given; // the flags in it
} SavedRun;

static SavedRun read_checkpoint(const char *folder) {
    SavedRun saved = {.has_checkpoint = true, .checkpoint = text("%s", folder)};
    saved.file = read_trainer_state(&saved.progress, &saved.data, text("%s/" STATE_FILE, folder).s);
    saved.options = read_settings(json_get(saved.file, "settings"));
    return saved;
}

static SavedRun read_checkpoint_state(const char *out, size_t step) {
    const SavedRun saved = read_checkpoint(checkpoint_path(out, step).s);
    if (saved.progress.step != step)
        die("%s holds step %zu; give it that number again, or move it away", saved.checkpoint.s, saved.progress.step);
    return saved;
}

// Returns the folder of the run that the checkpoint is in.
static Text saved_run_folder(const SavedRun *saved) { return folder_of(saved->checkpoint.s); }

static SavedRun with_last_given_flags(SavedRun saved, const char *out, FILE *notes) {
    Json *settings = json_if_whole(out, "settings.json");
    if (continues_run_id(settings, saved.progress.run_id) && has_valid_flags(settings)) {
        saved.settings = settings;
        saved.last_given = read_settings(settings);
        return saved;
    }
    if (exists(text("%s/settings.json", out).s))
        say(notes, "note        %s/settings.json is damaged or another run's, so the flags are those in %s", out,
            saved.checkpoint.s);
    json_free(settings);
    return saved;
}

static SavedRun read_flags_only(const char *out) {
    SavedRun saved = {0};
    const Text path = text("%s/settings.json", out);
    if (!exists_for_rank_0(path.s)) return saved;
    saved.file = json_read(path.s);
    saved.options = read_settings(saved.file);
    return saved;
}
