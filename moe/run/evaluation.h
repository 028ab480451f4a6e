// An evaluation: the loss on each validation set, the churn, any questions, and the lines and the record for them in
// the log. There is one set, except in a mixture, where each source has its own. All ranks go through it together.
#pragma once
#include "moe/run/batches.h"
#include "moe/run/choices.h"
#include "moe/run/log.h"

// Every set has an equal share of the tokens whose churn is watched.
static size_t watched_in_set(const Run *run, const ValidationSet *set) {
    const size_t T = run->options.seq_len;
    return min_size(WATCHED_TOKENS / run->data.validation.count, sequences_of_set(set, T) * T);
}

// Sets the loss and the load of a set. Its watched tokens have the places from `place` on.
static void evaluate_set(Run *run, ValidationSet *set, size_t place) {
    const Config *c = &run->options.model;
    const size_t T = run->options.seq_len;
    Totals totals = fresh_totals(run);
    for (Slice rest = {.count = sequences_of_set(set, T)}; rest.count;) {
        const ValidationBatch next = next_validation_batch(run, set, &rest);
        Batch batch = next.batch;
        const Slice watched = intersect((Slice){.first = next.first * T, .count = batch.B * batch.T},
                                        (Slice){.count = watched_in_set(run, set)});
        if (watched.count) batch.findings = (Findings){.ids = run->findings.ids, .gates = run->findings.gates};
        run->device.backend->forward_and_loss(run->device.model, batch, &totals);
        churn_watch(&run->churn, batch, place + watched.first, watched.count, c);
    }

    const size_t problems = sum_over_ranks(&totals, &(double){0}, run);
    if (problems) save_and_fail(run);
    set->loss = totals.loss / (double)size_of_set(set).targets;
    memcpy(set->load, totals.load, moe_layers(c) * c->experts * sizeof *set->load);
}

// ---------------------------------------------------------------------------------------------------------------------
// All the sets together

typedef struct {
    double loss;        // the mean of the sets' losses, weighted by their shares
    const size_t *load; // (MoE layers, E) the sum of their loads
    Work size;
    bool has_churn; // the last evaluation had the same tokens
    Accuracy choices;
} Evaluation;

static Evaluation evaluate_sets(Run *run) {
    const Config *c = &run->options.model;
    size_t places = 0;
    FOR_VALIDATION_SETS(set, &run->data) places += watched_in_set(run, set);
    churn_begin(&run->churn, places, c);
    size_t place = 0;
    FOR_VALIDATION_SETS(set, &run->data) {
        evaluate_set(run, set, place);
        place += watched_in_set(run, set);
    }

    size_t *load = fresh_totals(run).load;
    Evaluation sum = {.load = load, .has_churn = churn_gather(&run->churn) && moe_layers(c)};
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

static void record_churn(FILE *f, const Churn *churn, const Config *c) {
    for (size_t layer = 0; layer < moe_layers(c); layer++)
        fprintf(f, "%s%s", layer ? ", " : ", \"churn\": [", logged_real(churn_of_layer(churn, layer)).s);
    fputc(']', f);
}

static void record_evaluation(Run *run, const Evaluation *e) {
    const Config *c = &run->options.model;
    Log *log = &run->output.log;
    if (!is_logging(log)) return;
    record_begin(log, &run->progress);
    if (e->size.tokens) {
        record_real(log, "val_loss", e->loss);
        fputs(", \"load\": ", log->file);
        write_load(log->file, e->load, c);
        if (is_by_source(&run->data)) record_sources(log->file, &run->data, c);
        if (e->has_churn) record_churn(log->file, &run->churn, c);
    }
    if (run->questions.list.count) {
        record_real(log, "choice_acc", e->choices.acc);
        record_real(log, "choice_acc_norm", e->choices.acc_norm);
    }
    record_end(log);
}

// A run that takes no step may have questions and no validation data, or neither.
static void evaluate(Run *run) {
    const size_t questions = run->questions.list.count;
    if (!run->data.validation.tokens && !questions) return;
    Evaluation all = run->data.validation.tokens ? evaluate_sets(run) : (Evaluation){0};
    if (all.size.tokens) print_evaluation(&run->data, &all, &run->options.model);
    if (questions) all.choices = evaluate_choices(run);
    if (questions)
        printf("choices     acc %.4f | acc_norm %.4f on %zu questions\n", all.choices.acc, all.choices.acc_norm,
               questions);
    record_evaluation(run, &all);
    churn_end(&run->churn);
    if (run->options.steps && !isfinite(all.loss))
        stop_diverged(run, text("the validation loss after step %zu is not finite", run->progress.step).s);
}
