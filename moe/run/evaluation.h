// An evaluation: the loss on each validation set, and the lines and the record for them in the log. There is one set,
// except in a mixture, where each source has its own. All ranks go through an evaluation together.
#pragma once
#include "moe/run/batches.h"
#include "moe/run/log.h"

// Of a text, every token but the first is predicted once.
static Work size_of_set(const ValidationSet *set) {
    const ExampleCounts *n = &set->examples.counts;
    if (has_examples(set->stream)) return (Work){.tokens = n->tokens, .targets = n->targets};
    return (Work){.tokens = set->stream.tokens - 1, .targets = set->stream.tokens - 1};
}

// Every micro-batch of an evaluation passes through here. It is B sequences of T tokens, from the set's sequence
// `first` on. B is 0 on a rank for which none is left.
static void evaluate_batch(Run *run, const ValidationSet *set, size_t first, size_t B, size_t T, Totals *totals) {
    const Batch batch = validation_batch(run, set, first, B, T);
    run->device.backend->forward_and_loss(run->device.model, batch, totals);
}

// Shares out the set's sequences from `first` up to `end` among the ranks, a micro-batch at a time.
static void evaluate_sequences(Run *run, const ValidationSet *set, size_t first, size_t end, size_t T, Totals *totals) {
    for (size_t sequences; first < end; first += sequences) {
        if (stop_requested()) save(run); // whoever sent the signal may not wait for the rest
        sequences = min_size(world.ranks * run->options.micro_batch, end - first); // on all ranks together
        const size_t before = world.rank * sequences / world.ranks;                // on the ranks before this one
        const size_t B = (world.rank + 1) * sequences / world.ranks - before;
        evaluate_batch(run, set, first + before, B, T, totals);
    }
}

// Sets the loss and the load of a set. A text may end in one shorter sequence.
static void evaluate_set(Run *run, ValidationSet *set) {
    const Config *c = &run->options.model;
    const size_t T = run->options.seq_len;
    const Work size = size_of_set(set);
    const size_t whole = has_examples(set->stream) ? set->examples.packing.sequences : size.tokens / T;
    const size_t rest = has_examples(set->stream) ? 0 : size.tokens % T;
    Totals totals = fresh_totals(run);
    evaluate_sequences(run, set, 0, whole, T, &totals);
    if (rest) evaluate_sequences(run, set, whole, whole + 1, rest, &totals);

    const size_t problems = sum_over_ranks(&totals, &(double){0}, run);
    if (problems) save_and_fail(run);
    set->loss = totals.loss / (double)size.targets;
    memcpy(set->load, totals.load, moe_layers(c) * c->experts * sizeof *set->load);
}

// ---------------------------------------------------------------------------------------------------------------------
// All the sets together

typedef struct {
    double loss;        // the mean of the sets' losses, weighted by their shares
    const size_t *load; // (MoE layers, E) the sum of their loads
    Work size;
} Evaluation;

static Evaluation sum_over_sets(Run *run) {
    const Config *c = &run->options.model;
    size_t *load = fresh_totals(run).load;
    Evaluation sum = {.load = load};
    FOR_VALIDATION_SETS(set, &run->data) {
        if (set->share > 0) sum.loss += set->share * set->loss;
        sum.size.tokens += size_of_set(set).tokens;
        sum.size.targets += size_of_set(set).targets;
        for (size_t i = 0; i < moe_layers(c) * c->experts; i++) load[i] += set->load[i];
    }
    return sum;
}

static bool is_by_source(const Data *data) { return is_mixed_in(data->validation.sets->source); }

static void print_evaluation(const Data *data, const Evaluation *e, const Config *c) {
    const size_t experts = moe_layers(c) * c->experts; // in all layers
    printf("validation  loss %.4f on %zu tokens", e->loss, e->size.targets);
    if (experts)
        printf(" | load %.2f | %zu of %zu experts idle", max_load(e->load, c, e->size.tokens),
               idle_experts(e->load, c, e->size.tokens), experts);
    putchar('\n');
    if (!is_by_source(data)) return;
    FOR_VALIDATION_SETS(set, data)
        say(stdout, "            loss %.4f on %zu tokens of %s", set->loss, size_of_set(set).targets,
            set->source->given.name);
}

static void write_load(FILE *f, const size_t *load, const Config *c) {
    const size_t experts = moe_layers(c) * c->experts;
    fputc('[', f);
    for (size_t i = 0; i < experts; i++) fprintf(f, "%s%zu", i == 0 ? "[" : i % c->experts ? ", " : "], [", load[i]);
    fputs(experts ? "]]" : "]", f);
}

// Writes a set's key in an object that has a value for each set. The first also opens the object.
static void write_set_key(FILE *f, const Data *data, const ValidationSet *set) {
    fputs(set == data->validation.sets ? "{" : ", ", f);
    json_write_string(f, set->source->given.name);
    fputs(": ", f);
}

static void record_sources(FILE *f, const Data *data, const Config *c) {
    fputs(", \"val_losses\": ", f);
    FOR_VALIDATION_SETS(set, data) {
        write_set_key(f, data, set);
        fputs(logged_real(set->loss).s, f);
    }
    fputs("}, \"loads\": ", f);
    FOR_VALIDATION_SETS(set, data) {
        write_set_key(f, data, set);
        write_load(f, set->load, c);
    }
    fputc('}', f);
}

static void record_evaluation(Run *run, const Evaluation *e) {
    Log *log = &run->output.log;
    if (!is_logging(log)) return;
    record_begin(log, &run->progress);
    record_real(log, "val_loss", e->loss);
    fputs(", \"load\": ", log->file);
    write_load(log->file, e->load, &run->options.model);
    if (is_by_source(&run->data)) record_sources(log->file, &run->data, &run->options.model);
    record_end(log);
}

static void evaluate(Run *run) {
    FOR_VALIDATION_SETS(set, &run->data) evaluate_set(run, set);
    const Evaluation all = sum_over_sets(run);
    print_evaluation(&run->data, &all, &run->options.model);
    record_evaluation(run, &all);
    if (run->options.steps && !isfinite(all.loss))
        stop_diverged(run, text("the validation loss after step %zu is not finite", run->progress.step).s);
}
