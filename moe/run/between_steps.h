// What the training loop does around its steps: it sums their results, saves, removes old checkpoints, and sees to it
// that neither an error nor a divergence costs sound weights. All ranks call these functions together, but for
// note_problem.
#pragma once
#include "moe/run/banner.h"
#include "moe/run/run.h"

// ---------------------------------------------------------------------------------------------------------------------
// Saving

static bool save_is_overdue(const Run *run) { return on_any_rank(now() - run->saved_at >= SAVE_SECONDS); }

// Applies --keep, but not before this start has saved a checkpoint of its own.
static void remove_old_checkpoints(Run *run, bool spare_the_good_one) {
    const size_t good = run->progress.health.good_checkpoint;
    if (equal(run->last_saved.s, run->saved.checkpoint.s)) return;
    if (world.rank == 0)
        prune_checkpoints(&run->output.checkpoints, run->options.out, run->options.keep,
                          spare_the_good_one && good ? good : SIZE_MAX, run->output.settings);
    barrier(); // so that none of this counts in the next step's time
}

static void save(Run *run) {
    if (is_saved(run) || run->options.no_save) return;
    run->progress.elapsed = now() - run->output.log.began;
    log_sync(&run->output.log);
    checkpoint_save(run->device, trainer_state(run));
    PUSH(run->output.checkpoints, run->progress.step);
    run->last_saved = checkpoint_path(run->options.out, run->progress.step);
    remove_old_checkpoints(run, true);
    run->saved_at = now();
    printf("saved       %s\n", run->last_saved.s);
}

// ---------------------------------------------------------------------------------------------------------------------
// Errors that leave the weights sound
//
// Saving takes all ranks, so one that finds a problem in the data or the log must not die at once. It notes the
// problem, and goes on until the ranks next sum their totals. That tells them all, before any weight has changed.

static void note_problem(Run *run, Text problem) {
    if (*problem.s && !*run->problem.s) run->problem = problem;
}

// Returns this rank's problem, or "".
static const char *own_problem(const Run *run) { return *run->problem.s ? run->problem.s : run->output.log.problem.s; }

static Text what_is_saved(const Run *run) {
    if (!is_saved(run)) return (Text){""};
    if (run->progress.step >= run->options.steps) return text(". The finished run is saved in %s", run->last_saved.s);
    return text(". The run is saved in %s; once this is mended, go on with `%s`", run->last_saved.s,
                resume_command(run).s);
}

// Before the first step there is nothing to lose, and a checkpoint would only tie the folder to this model.
static void save_and_fail(Run *run) {
    if (run->progress.step) save(run);
    if (*own_problem(run)) die("%s%s", own_problem(run), what_is_saved(run).s);
    barrier(); // the rank that has the problem ends this one while it waits here
}

// ---------------------------------------------------------------------------------------------------------------------
// The results of a step or an evaluation

static Totals fresh_totals(Run *run) {
    const Config *c = &run->options.model;
    memset(run->load, 0, moe_layers(c) * c->experts * sizeof *run->load);
    return (Totals){.load = run->load};
}

// Returns how many ranks have a problem. That count travels with the losses, so it needs no collective of its own.
static size_t sum_over_ranks(Totals *totals, double *flops, const Run *run) {
    const Config *c = &run->options.model;
    double sums[] = {totals->loss, totals->aux_loss, totals->z_loss, *own_problem(run) ? 1 : 0,
                     *flops,       totals->entropy};
    sum_words(sums, LENGTH(sums), SUM_DOUBLES);
    sum_words(totals->load, moe_layers(c) * c->experts, SUM_COUNTS);
    *totals =
        (Totals){.loss = sums[0], .aux_loss = sums[1], .z_loss = sums[2], .entropy = sums[5], .load = totals->load};
    *flops = sums[4];
    return (size_t)sums[3];
}

// ---------------------------------------------------------------------------------------------------------------------
// A divergence, by the rule of moe/run/health.h or with a NaN, and the checkpoint to go back to

static Text way_to_go_back(const Run *run) {
    const Options *o = &run->options;
    const Health *health = &run->progress.health;
    const Text good = checkpoint_path(o->out, health->good_checkpoint);
    const bool has_good = health->good_checkpoint && exists(good.s);
    if (!has_good && (health->strikes || !*run->last_saved.s))
        return text("There is no checkpoint that is known to be good; start again in another --out, with a lower --lr "
                    "or a longer --warmup");

    // A checkpoint that no step has followed yet is not known to be good, but it is worth a try.
    const Text which = has_good ? text("The last good checkpoint is %s", good.s)
                                : text("The last checkpoint is %s", run->last_saved.s);
    const bool has_later = has_good && !equal(good.s, run->last_saved.s);
    return text("%s; %sgo on with `%s` and a lower --lr%s", which.s,
                has_later ? "move the later ones out of the run's folder, and then " : "", resume_command(run).s,
                o->no_shuffle ? "" : ", or a new --seed to pass a bad batch");
}

static void warn_if_diverged(const Run *run) {
    const Health *health = &run->progress.health;
    if (!health->diverged) return;
    say(stdout,
        "warning     the run has diverged, or is not learning: its loss is %.4g, its best was %.4g, and a uniform "
        "guess gets %.4g. %s",
        health->loss, health->best_loss, log((double)run->options.model.vocab), way_to_go_back(run).s);
}

static Text describe_bad_step(const Run *run, const StepReport *report) {
    return text("step %zu is not finite (loss %g, gradient norm %g), so it changed nothing", run->progress.step + 1,
                mean_loss(report), report->grad_norm);
}

// Weights that have given a NaN may be ruined, so they are not saved.
static void stop_diverged(const Run *run, const char *what) { die("%s. %s", what, way_to_go_back(run).s); }

// A step's loss is that of the weights before its update. So a checkpoint is known to be good only one step after it
// was saved, and until then --keep spares the good one before it.
static void watch_loss(Run *run, double loss) {
    const Options *o = &run->options;
    const size_t step = run->progress.step;
    const Health before = run->progress.health;
    Health *health = &run->progress.health;
    *health = health_after_step(before, loss, o->model.vocab, step, o->warmup);

    const bool follows_a_checkpoint = equal(run->last_saved.s, checkpoint_path(o->out, step - 1).s);
    if (follows_a_checkpoint && !before.strikes && !health->strikes) {
        health->good_checkpoint = step - 1;
        remove_old_checkpoints(run, true);
    }
    if (!before.diverged) warn_if_diverged(run);
    else if (!health->diverged) puts("note        the loss has recovered");
}

// No step follows the last checkpoint, so it is taken to be good if the step before it was.
static void end_training(Run *run) {
    if (on_any_rank(*own_problem(run))) save_and_fail(run);
    if (!run->progress.health.strikes) remove_old_checkpoints(run, false);
}
