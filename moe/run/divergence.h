// What a run says when it has diverged, by the rule of moe/run/health.h or with a NaN, and which checkpoint it names.
#pragma once
#include "moe/run/banner.h"
#include "moe/run/run.h"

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
