// Gives the training loop its batches. Plain text needs only the loader. Examples and --doc-mask add positions.
#pragma once
#include "moe/run/between_steps.h"
#include "moe/run/examples.h"
#include "moe/run/run.h"
#include "moe/run/signals.h"

// Returns the text that has been read into the run's buffers. Under --doc-mask, a document starts after each
// end-of-text, and also with each sequence. Every token still has a target.
static Batch text_batch(Run *run, size_t B, size_t T) {
    Batch batch = {.inputs = run->inputs, .targets = run->targets, .B = B, .T = T};
    if (!run->options.doc_mask) return batch;
    const size_t end = document_end(&run->data.tokenizer);
    for (size_t n = 0; n < B * T; n++) {
        const bool starts_document = n % T == 0 || (size_t)run->inputs[n - 1] == end;
        run->positions[n] = starts_document ? 0 : run->positions[n - 1] + 1;
    }
    batch.positions = run->positions;
    return batch;
}

// Loads the B sequences of examples from `position` on, in the order of `loader`.
static Batch example_batch(Run *run, const PackedExamples *packed, const Loader *loader, size_t position, size_t B) {
    const size_t T = run->options.seq_len;
    for (size_t b = 0; b < B; b++) {
        const BatchRow row = {.inputs = run->inputs + b * T,
                              .targets = run->targets + b * T,
                              .positions = run->positions + b * T,
                              .length = run->lengths + b};
        const size_t sequence = sequence_at(loader, position + b, packed->packing.sequences);
        note_problem(run, load_packed(row, packed, sequence, T, run->options.model.vocab));
    }
    return (Batch){.inputs = run->inputs,
                   .targets = run->targets,
                   .positions = run->positions,
                   .lengths = run->lengths,
                   .B = B,
                   .T = T};
}

// Loads the B sequences that have `position` sequences before them, over all epochs.
static Batch training_batch(Run *run, size_t position, size_t B) {
    const Data *data = &run->data;
    if (has_examples(data->loader.stream)) return example_batch(run, &data->train_examples, &data->loader, position, B);
    note_problem(run, load_batch(run->inputs, run->targets, &data->loader, position, B));
    return text_batch(run, B, run->options.seq_len);
}

// Counts the tokens and the targets of the next step, on all ranks. Each rank can tell them from the packing alone.
static Work step_size(const Run *run) {
    const Options *o = &run->options;
    const Packing *packing = &run->data.train_examples.packing;
    if (!packing->sequences) return (Work){.tokens = o->batch * o->seq_len, .targets = o->batch * o->seq_len};
    Work size = {0};
    for (size_t b = 0; b < o->batch; b++) {
        const size_t sequence = sequence_at(&run->data.loader, run->progress.position + b, packing->sequences);
        FOR_EXAMPLES(e, *packing, sequence) {
            size.tokens += e->length;
            size.targets += e->targets;
        }
    }
    return size;
}
