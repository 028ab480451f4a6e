// The stage of starting that finds the run which --resume goes on with, and merges its flags with the command line's.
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
    Text checkpoint; // its folder
    Progress progress;
    DataIdentity data;

    // A later resume may have been given other flags, and been killed before it saved. They are in settings.json.
    Json *settings;     // that file, or NULL if it is missing, damaged or another run's
    Options last_given; // the flags in it
} SavedRun;

static SavedRun read_checkpoint_state(const char *out, size_t step) {
    SavedRun saved = {.has_checkpoint = true, .checkpoint = checkpoint_path(out, step)};
    saved.file = read_trainer_state(&saved.progress, &saved.data, text("%s/" STATE_FILE, saved.checkpoint.s).s);
    if (saved.progress.step != step)
        die("%s holds step %zu; give it that number again, or move it away", saved.checkpoint.s, saved.progress.step);
    saved.options = read_settings(json_get(saved.file, "settings"));
    return saved;
}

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

static SavedRun read_flags_only(const char *out, FILE *notes) {
    SavedRun saved = {0};
    const Text path = text("%s/settings.json", out);
    if (!exists_for_rank_0(path.s)) return saved;
    saved.file = json_read(path.s);
    saved.options = read_settings(saved.file);
    say(notes, "note        there is no checkpoint yet, so the run and its log start over, with the flags in %s",
        path.s);
    return saved;
}

// If --out already holds a run, this either refuses it or locks the folder. `notes` takes lines for the banner.
static SavedRun find_saved_run(const Options *o, Output *output, FILE *notes) {
    if (o->resume && !o->out) die("--resume needs --out, the folder of the run to go on with");
    if (o->out && (has_weights(o->out) || has_adapter(o->out)))
        die("--out %s is a model's folder; give the folder of a run, or a new one", o->out);
    const bool occupied = o->out && !o->dry_run && world.rank == 0 && holds_run(o->out);
    if (occupied && !o->resume)
        die("--out %s already holds a run; add --resume to go on with it, or choose another folder", o->out);
    if (occupied) reopen_output(output);
    if (!o->resume) return (SavedRun){0};

    const size_t step = newest_intact_checkpoint(o->out, true, notes);
    if (step == SIZE_MAX) return read_flags_only(o->out, notes);
    if (occupied) check_may_resume(o->out, step, notes);
    return with_last_given_flags(read_checkpoint_state(o->out, step), o->out, notes);
}

// ---------------------------------------------------------------------------------------------------------------------
// Merging the flags, by the rule in each one's row. moe/base/flags.h describes the rules.

static ResumeRule resume_rule(const Flag *flag) { return is_model_flag(flag) ? FROM_CHECKPOINT : flag->on_resume; }

// Returns the saved flags from which this one is inherited. What the user has chosen is as it was last given. What a
// default came to stays as it is in the checkpoint, since a start that saved nothing may have had another machine.
static const Options *inherited_from(const SavedRun *saved, const Flag *flag) {
    const bool chosen = was_chosen(&saved->last_given, flag) || was_chosen(&saved->options, flag);
    return saved->settings && chosen ? &saved->last_given : &saved->options;
}

// Returns the --steps that the run goes on to, if a resume gives none.
static size_t planned_steps(const SavedRun *saved) {
    const Options *o = &saved->options;
    return inherited_from(saved, &option_table[row_of_field(o, &o->steps)])->steps;
}

static bool inherits(const Options *typed, const SavedRun *saved, const Flag *flag) {
    const ResumeRule rule = resume_rule(flag);
    if (rule == NOT_INHERITED) return false;
    if (rule == FROM_CHECKPOINT && saved->has_checkpoint) return false; // choose_model reads it from the checkpoint
    if (rule == FIRST_START && saved->options.lora && row_was_typed(typed, flag)) return false; // it names the base
    if (rule == FIRST_START && saved->has_checkpoint) return true; // a job script passes --init at every start
    if (was_chosen(typed, flag)) return false;
    // A run that has taken a step keeps what its defaults came to. One that has not applies them afresh.
    return saved->progress.step > 0 || row_was_typed(inherited_from(saved, flag), flag);
}

static bool follows_a_changed_flag(const Options *o, const Options *saved, const Flag *flag) {
    FOR_OPTIONS(other)
        if (flag->follows && choice_index(flag->follows, other->name) >= 0 && flag_differs(o, saved, other))
            return true;
    return false;
}

// Returns the command line's flags, with the saved run's wherever those hold. In the result, `gpus` is the number of
// ranks, on whichever device.
static Options merge_flags(const Options *typed, const SavedRun *saved) {
    Options o = *typed;
    if (o.gpus == AUTO) o.gpus = world.ranks;
    if (!saved->file) return o;

    FOR_OPTIONS(flag) {
        if (!inherits(typed, saved, flag)) continue;
        const Options *from = inherited_from(saved, flag);
        flag_copy(&o, from, flag);
        o.source[row_of(flag)] = from->source[row_of(flag)];
        if (resume_rule(flag) != FITTED_TO_RANKS) continue;
        size_t *count = (size_t *)((char *)&o + flag->field);
        *count = gcd(*count, o.gpus);
    }
    FOR_OPTIONS(flag) {
        if (row_was_typed(&o, flag) || !follows_a_changed_flag(&o, &saved->options, flag)) continue;
        flag_set_default(&o, flag);
        o.source[row_of(flag)] = FROM_DEFAULT;
    }
    // --tokens and --epochs come to other steps once a step has another size.
    const bool resized = o.batch != saved->options.batch || o.seq_len != saved->options.seq_len;
    if (resized && (o.tokens != AUTO || !isnan(o.epochs))) o.steps = AUTO;
    memcpy(o.chat_date, saved->options.chat_date, sizeof o.chat_date);
    return o;
}

// Returns the progress that a run starts with. Under another --seq-len, it goes on from the same token.
static Progress starting_progress(const Options *o, const SavedRun *saved) {
    Progress progress = saved->progress;
    if (o->seq_len != AUTO) progress.position = ceil_div(progress.position * saved->options.seq_len, o->seq_len);
    return progress;
}

// Prints a line of the banner for each flag that differs from the saved run's.
static void print_changes(const Options *o, const Options *saved) {
    FOR_OPTIONS(flag) {
        if (resume_rule(flag) == NOT_INHERITED || resume_rule(flag) == FROM_CHECKPOINT) continue;
        const Text was = flag_get(saved, flag);
        const Text is = flag_get(o, flag);
        const bool same_path = flag->type == PATH && (equal(was.s, saved_path(is.s).s) || same_place(was.s, is.s));
        if (!equal(was.s, is.s) && !same_path) say(stdout, "changed     --%s from %s to %s", flag->name, was.s, is.s);
    }
}
