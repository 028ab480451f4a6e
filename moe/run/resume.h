// The stage of starting that finds the run which --resume goes on with, and merges its flags with the command line's.
#pragma once
#include "moe/run/branch.h"
#include "moe/run/saved_run.h"

// A run that has no checkpoint starts over, and a branch does so from the checkpoint that it began with.
static SavedRun run_without_checkpoint(const Options *o, FILE *notes) {
    const SavedRun earlier = o->resume ? read_flags_only(o->out) : (SavedRun){0};
    if (earlier.file)
        say(notes,
            "note        there is no checkpoint yet, so the %s and its log start over, with the flags in "
            "%s/settings.json",
            earlier.options.resume_from ? "branch" : "run", o->out);
    return o->resume_from || earlier.options.resume_from ? read_branch_point(o, earlier, notes) : earlier;
}

// If --out already holds a run, this either refuses it or locks the folder. `notes` takes lines for the banner.
static SavedRun find_saved_run(const Options *o, Output *output, FILE *notes) {
    if (o->resume && !o->out) die("--resume needs --out, the folder of the run to go on with");
    if (o->resume_from && !o->out) die("--resume-from needs --out, a new folder for the branch");
    if (o->out && (has_weights(o->out) || has_adapter(o->out)))
        die("--out %s is a model's folder; give the folder of a run, or a new one", o->out);
    const bool occupied = o->out && !o->dry_run && world.rank == 0 && holds_run(o->out);
    if (occupied && o->resume_from) check_holds_this_branch(o);
    if (occupied && !o->resume)
        die("--out %s already holds a run; add --resume to go on with it, or choose another folder", o->out);
    if (occupied) reopen_output(output);

    const size_t step = o->resume ? newest_intact_checkpoint(o->out, true, notes) : SIZE_MAX;
    if (step == SIZE_MAX) return run_without_checkpoint(o, notes);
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

// A start with --new-data may have been killed before it saved. A resume that inherits its data needs that flag too.
static bool inherits_new_data(const Options *typed, const SavedRun *saved) {
    const bool has_saved = json_count(last_run_id(saved->settings)) == saved->progress.run_id;
    return saved->last_given.new_data && !has_saved && !names_data(typed) && !was_typed(typed, &typed->new_data);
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
    o.new_data |= inherits_new_data(typed, saved);
    memcpy(o.chat_date, saved->options.chat_date, sizeof o.chat_date);
    return o;
}

// Returns what a saved position comes to. Under another --seq-len, the run goes on from the same token.
static size_t resumed_position(size_t position, const Options *o, const SavedRun *saved) {
    return o->seq_len == AUTO ? position : ceil_div(position * saved->options.seq_len, o->seq_len);
}

static Progress starting_progress(const Options *o, const SavedRun *saved) {
    Progress progress = saved->progress;
    progress.position = resumed_position(progress.position, o, saved);
    return progress;
}

// Prints a line of the banner for each flag that differs from the saved run's.
static void print_changes(const Options *o, const Options *saved) {
    FOR_OPTIONS(flag) {
        if (resume_rule(flag) == NOT_INHERITED || resume_rule(flag) == FROM_CHECKPOINT) continue;
        const Text was = flag_get(saved, flag);
        const Text is = flag_get(o, flag);
        const bool same_path = flag->type == PATH && is_saved_as(is.s, was.s);
        if (!equal(was.s, is.s) && !same_path) say(stdout, "changed     --%s from %s to %s", flag->name, was.s, is.s);
    }
}
