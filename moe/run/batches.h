// Gives the training loop and evaluations their batches. Plain text needs only the loader. Examples and --doc-mask add
// positions.
#pragma once
#include "moe/run/between_steps.h"
#include "moe/run/examples.h"
#include "moe/run/run.h"
#include "moe/run/signals.h"

// ---------------------------------------------------------------------------------------------------------------------
// The rows of the run's buffers. Each has one sequence.

// Gives positions and lengths to B rows of text, from `row` on. A document starts with each sequence, and under
// --doc-mask also after each end-of-text. Every token still has a target.
static void place_text(Run *run, size_t row, size_t B, size_t T) {
    if (!is_masked(&run->options)) return;
    const size_t end = run->options.doc_mask ? document_end(&run->model.tokenizer) : SIZE_MAX;
    for (size_t n = row * T; n < (row + B) * T; n++) {
        const bool starts_document = n % T == 0 || (size_t)run->inputs[n - 1] == end;
        run->positions[n] = starts_document ? 0 : run->positions[n - 1] + 1;
    }
    for (size_t b = row; b < row + B; b++) run->lengths[b] = (int)T;
}

static BatchRow row_of_run(const Run *run, size_t row) {
    const size_t T = run->options.seq_len;
    return (BatchRow){.inputs = run->inputs + row * T,
                      .targets = run->targets + row * T,
                      .positions = run->positions + row * T,
                      .length = run->lengths + row};
}

static void load_examples(Run *run, size_t row, const PackedExamples *packed, size_t sequence) {
    const Options *o = &run->options;
    note_problem(run, load_packed(row_of_run(run, row), packed, sequence, o->seq_len, o->model.vocab));
}

// Returns the first B rows.
static Batch loaded_batch(const Run *run, size_t B, size_t T, bool with_examples) {
    return (Batch){.inputs = run->inputs,
                   .targets = run->targets,
                   .positions = with_examples || run->options.doc_mask ? run->positions : NULL,
                   .lengths = with_examples ? run->lengths : NULL,
                   .B = B,
                   .T = T};
}

// ---------------------------------------------------------------------------------------------------------------------
// Training

// Returns which of its source's packed sequences of examples is number i of a draw.
static size_t drawn_sequence(const DataSource *s, Draw draw, size_t i) {
    return sequence_at(&s->loader, draw.position + i, s->examples.packing.sequences);
}

// Loads the sequences of a draw into the rows from `row` on.
static void load_draw(Run *run, size_t row, Draw draw) {
    const DataSource *s = &run->data.sources[draw.source];
    const size_t T = run->options.seq_len;
    if (has_examples(s->loader.stream)) {
        for (size_t i = 0; i < draw.count; i++) load_examples(run, row + i, &s->examples, drawn_sequence(s, draw, i));
        return;
    }
    note_problem(run, load_batch(run->inputs + row * T, run->targets + row * T, &s->loader, draw.position, draw.count));
    place_text(run, row, draw.count, T);
}

// Loads the B sequences of the next step that have `position` sequences of the run before them.
static Batch training_batch(Run *run, size_t position, size_t B) {
    Data *data = &run->data;
    if (data->ahead.position > position) data->ahead = data->mixer;
    skip_to(&data->ahead, position);
    for (size_t row = 0; row < B;) {
        const Draw draw = draw_sequences(&data->ahead, B - row);
        load_draw(run, row, draw);
        row += draw.count;
    }
    return loaded_batch(run, B, run->options.seq_len, trains_on_examples(data));
}

// Counts the tokens and the targets of the next step, on all ranks. Each rank can tell them from the packing alone.
static Work step_size(const Run *run) {
    const size_t B = run->options.batch, T = run->options.seq_len;
    if (!trains_on_examples(&run->data)) return (Work){.tokens = B * T, .targets = B * T};
    Mixer mixer = run->data.mixer;
    Work size = {0};
    for (size_t b = 0; b < B; b++) {
        const Draw draw = draw_sequences(&mixer, 1);
        const DataSource *s = &run->data.sources[draw.source];
        if (!has_examples(s->loader.stream)) {
            size.tokens += T;
            size.targets += T;
            continue;
        }
        const size_t sequence = drawn_sequence(s, draw, 0);
        FOR_EXAMPLES(e, s->examples.packing, sequence) {
            size.tokens += e->length;
            size.targets += e->targets;
        }
    }
    return size;
}

// Moves past the sequences of the step that has just been taken.
static void advance_data(Run *run) {
    run->progress.position += run->options.batch;
    skip_to(&run->data.mixer, run->progress.position);
}

// ---------------------------------------------------------------------------------------------------------------------
// Validation. All ranks go through it together.

// Takes a micro-batch for each rank from the start of some sequences. Returns this rank's, which may be empty.
static Slice take_sequences(Run *run, Slice *rest) {
    if (stop_requested()) save(run); // whoever sent the signal may not wait for the rest
    const size_t sequences = min_size(world.ranks * run->options.micro_batch, rest->count);
    const size_t before = world.rank * sequences / world.ranks; // on the ranks before this one
    const Slice ours = {.first = rest->first + before, .count = (world.rank + 1) * sequences / world.ranks - before};
    *rest = (Slice){.first = rest->first + sequences, .count = rest->count - sequences};
    return ours;
}

// Of a text, every token but the first is predicted once.
static Work size_of_set(const ValidationSet *set) {
    const ExampleCounts *n = &set->examples.counts;
    if (has_examples(set->stream)) return (Work){.tokens = n->tokens, .targets = n->targets};
    const size_t predicted = max_size(set->stream.tokens, 1) - 1;
    return (Work){.tokens = predicted, .targets = predicted};
}

static size_t sequences_of_set(const ValidationSet *set, size_t T) {
    return has_examples(set->stream) ? set->examples.packing.sequences : ceil_div(size_of_set(set).tokens, T);
}

// Loads B sequences of a set, from its sequence `first` on. T is --seq-len, but for the last sequence of a text.
static Batch validation_batch(Run *run, const ValidationSet *set, size_t first, size_t B, size_t T) {
    const Options *o = &run->options;
    if (has_examples(set->stream)) {
        for (size_t b = 0; b < B; b++) load_examples(run, b, &set->examples, first + b);
        return loaded_batch(run, B, T, true);
    }
    note_problem(run, stream_read(run->inputs, set->stream, first * o->seq_len, B * T, o->model.vocab));
    note_problem(run, stream_read(run->targets, set->stream, first * o->seq_len + 1, B * T, o->model.vocab));
    place_text(run, 0, B, T);
    return loaded_batch(run, B, T, false);
}

typedef struct {
    Batch batch;
    size_t first; // the set's sequence that it starts with
} ValidationBatch;

// Loads this rank's next micro-batch of the sequences that are left of a set. A text may end in one shorter sequence,
// which is a micro-batch of its own.
static ValidationBatch next_validation_batch(Run *run, const ValidationSet *set, Slice *rest) {
    const size_t T = run->options.seq_len;
    const size_t shorter = has_examples(set->stream) ? 0 : size_of_set(set).tokens % T;
    const size_t kept_back = shorter && rest->count > 1;
    const size_t length = shorter && rest->count == 1 ? shorter : T;
    rest->count -= kept_back;
    const Slice ours = take_sequences(run, rest);
    rest->count += kept_back;
    return (ValidationBatch){.batch = validation_batch(run, set, ours.first, ours.count, length), .first = ours.first};
}
