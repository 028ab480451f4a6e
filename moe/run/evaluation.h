// An evaluation: the loss on the validation data, and its line and record in the log. All ranks go through it together.
#pragma once
#include "moe/run/batches.h"
#include "moe/run/log.h"

// Predicts every token of the validation data but the first, once each: in whole sequences, and then in one shorter
// sequence for the rest.
static Work evaluate_text(Run *run, Totals *totals) {
    const Options *o = &run->options;
    size_t tokens = run->data.validation.tokens - 1;
    for (size_t first = 0; first < tokens;) {
        if (stop_requested()) save(run); // whoever sent the signal may not wait for the rest
        size_t T = min_size(o->seq_len, tokens - first);
        size_t sequences = min_size(world.ranks * o->micro_batch, (tokens - first) / T); // on all ranks together
        size_t before = world.rank * sequences / world.ranks;                            // on the ranks before this one
        size_t B = (world.rank + 1) * sequences / world.ranks - before;
        size_t start = first + before * T;
        note_problem(run, stream_read(run->inputs, run->data.validation, start, B * T, o->model.vocab));
        note_problem(run, stream_read(run->targets, run->data.validation, start + 1, B * T, o->model.vocab));
        run->device.backend->forward_and_loss(run->device.model, text_batch(run, B, T), totals);
        first += sequences * T;
    }
    return (Work){.tokens = tokens, .targets = tokens};
}

// Adds this rank's share of the validation examples to the totals, and returns the size of them all.
static Work evaluate_examples(Run *run, Totals *totals) {
    const PackedExamples *packed = &run->data.validation_examples;
    for (size_t first = 0, sequences; first < packed->packing.sequences; first += sequences) {
        if (stop_requested()) save(run);
        sequences = min_size(world.ranks * run->options.micro_batch, packed->packing.sequences - first);
        const size_t before = world.rank * sequences / world.ranks;
        const size_t B = (world.rank + 1) * sequences / world.ranks - before;
        const Batch batch = example_batch(run, packed, &(Loader){.shuffle = false}, first + before, B);
        run->device.backend->forward_and_loss(run->device.model, batch, totals);
    }
    return (Work){.tokens = packed->counts.tokens, .targets = packed->counts.targets};
}

static void log_evaluation(Log *log, const Progress *progress, const Totals *totals, Work size) {
    const Config *c = &log->plan->config;
    const size_t tokens = size.tokens;
    const double loss = totals->loss / (double)size.targets;
    const size_t experts = moe_layers(c) * c->experts; // in all layers
    const size_t idle = idle_experts(totals->load, c, tokens);
    printf("validation  loss %.4f on %zu tokens", loss, size.targets);
    if (experts) printf(" | load %.2f | %zu of %zu experts idle", max_load(totals->load, c, tokens), idle, experts);
    putchar('\n');
    if (!is_logging(log)) return;

    record_begin(log, progress);
    record_real(log, "val_loss", loss);
    fputs(", \"load\": [", log->file);
    for (size_t i = 0; i < experts; i++)
        fprintf(log->file, "%s%zu", i == 0 ? "[" : i % c->experts ? ", " : "], [", totals->load[i]);
    fputs(experts ? "]]" : "]", log->file);
    record_end(log);
}

static void evaluate(Run *run) {
    const Options *o = &run->options;
    Totals totals = fresh_totals(run);
    Work size = has_examples(run->data.validation) ? evaluate_examples(run, &totals) : evaluate_text(run, &totals);
    size_t problems = sum_over_ranks(&totals, &(double){0}, run);
    if (problems) save_and_fail(run);
    log_evaluation(&run->output.log, &run->progress, &totals, size);
    if (o->steps && !isfinite(totals.loss))
        stop_diverged(run, text("the validation loss after step %zu is not finite", run->progress.step).s);
}
