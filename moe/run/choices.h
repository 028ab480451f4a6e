// Variant: --eval-choices. The model answers a question with the ending that it finds likeliest. The endings are packed
// as examples are, and the ranks share out the sequences.
#pragma once
#include "moe/run/batches.h"

typedef struct {
    double acc;      // the share of questions whose right ending has the highest log-probability
    double acc_norm; // the same, with each log-probability divided by its ending's characters
} Accuracy;

// Adds up the log-probabilities of the endings in B sequences, from `first` on.
static void score_endings(double *logprobs, Run *run, size_t first, size_t B) {
    const Questions *q = &run->questions;
    const size_t T = run->options.seq_len;
    for (size_t b = 0; b < B; b++)
        fill_row(row_of_run(run, b), q->tokens.at, &q->packing, first + b, T, run->options.model.vocab);
    Batch batch = loaded_batch(run, B, T, true);
    batch.findings.losses = run->findings.losses;
    Totals unused = fresh_totals(run);
    run->device.backend->forward_and_loss(run->device.model, batch, &unused);

    const float *loss = batch.findings.losses;
    for (size_t b = 0; b < B; b++)
        FOR_EXAMPLES(e, q->packing, first + b)
            for (size_t i = 0; i < e->targets; i++) logprobs[q->tokens.at[e->first - 1]] -= *loss++;
}

// Of equally likely endings, the first is the answer.
static bool is_answered(const Questions *q, Question question, const double *logprobs, bool per_character) {
    size_t answer = 0;
    double best = -INFINITY;
    for (size_t i = 0; i < question.endings; i++) {
        const size_t ending = question.first_ending + i;
        const double score = logprobs[ending] / (per_character ? (double)q->characters.at[ending] : 1);
        if (score > best) answer = i;
        best = fmax(best, score);
    }
    return answer == question.label;
}

// All ranks call this together.
static Accuracy evaluate_choices(Run *run) {
    const Questions *q = &run->questions;
    double *logprobs = allocate(q->examples.count, sizeof *logprobs);
    for (Slice rest = {.count = q->packing.sequences}; rest.count;) {
        const Slice ours = take_sequences(run, &rest);
        score_endings(logprobs, run, ours.first, ours.count);
    }
    sum_words(logprobs, q->examples.count, SUM_DOUBLES);

    size_t right = 0, right_by_character = 0;
    for (size_t i = 0; i < q->list.count; i++) {
        right += is_answered(q, q->list.at[i], logprobs, false);
        right_by_character += is_answered(q, q->list.at[i], logprobs, true);
    }
    free(logprobs);
    const double count = (double)q->list.count;
    return (Accuracy){.acc = (double)right / count, .acc_norm = (double)right_by_character / count};
}
