// The rules behind each "auto" that depends on the data: the defaults on examples, and the steps of --epochs.
#pragma once
#include "moe/run/defaults.h"
#include "moe/run/start_data.h"

// Returns the shortest sequence that cuts no example and leaves little padding, as far as the model allows. Short
// sequences take little memory, and give a small data set more steps.
static size_t seq_len_for_examples(const Config *model, Stream examples) {
    enum { SHORTEST = 256, STEP = 64 };
    const double little_padding = 0.03;
    size_t limit = model->max_positions ? min_size(model->max_positions, 2048) : 2048;
    if (model->window) limit = min_size(limit, model->window);
    ExampleCounts counts;
    free(list_examples(&counts, examples, limit, model->vocab).at);

    size_t best = limit;
    double least = 1;
    for (size_t T = round_up(max_size(counts.longest, SHORTEST), STEP); T <= limit && least > little_padding;
         T += STEP) {
        PackedExamples packed = pack_examples(examples, T, model->vocab, true);
        if (padding_share(&packed, T) < least) best = T;
        least = fmin(least, padding_share(&packed, T));
        packing_free(&packed.packing);
    }
    return best;
}

// Returns a power of two that gives an epoch at least 32 steps, of up to 32,768 tokens. The ranks may raise it.
static size_t batch_for_examples(size_t sequences, size_t T, size_t ranks) {
    size_t batch = 1;
    while (2 * batch <= min_size(sequences / 32, 32768 / T)) batch *= 2;
    return round_up(batch, ranks);
}

// A trained router has its own balance, which a small and narrow data set would only distort.
static Options with_example_defaults(Options o, const Corpus *corpus) {
    real_default(&o.aux_loss, 0);
    real_default(&o.z_loss, 0);
    real_default(&o.bias_rate, 0);
    if (o.steps == AUTO && o.tokens == AUTO) real_default(&o.epochs, 3);
    const Stream all = {.corpus = corpus, .tokens = corpus->tokens};
    if (o.seq_len == AUTO) o.seq_len = seq_len_for_examples(&o.model, all);
    return o;
}

// Returns the step at which a run will have taken this many sequences. A product such as 0.1 * 30 may come out a hair
// above a whole number, which must not cost a step.
static size_t steps_to_reach(double sequences, size_t batch, Progress so_far) {
    const double left = sequences * (1 - 1e-14) - (double)so_far.position;
    return (size_t)fmin((double)so_far.step + ceil(fmax(left, 0) / (double)batch), 1e12);
}

// Sets --batch on examples, and --steps if the data decides it. The data has been cut into sequences.
static Options with_run_length(Options o, const Data *data, const SavedRun *saved) {
    const double sequences = (double)epoch_sequences(data);
    const size_t tokens = data->train_examples.counts.tokens; // of an epoch, or 0 for text
    if (tokens) count_default(&o.batch, batch_for_examples(epoch_sequences(data), o.seq_len, o.gpus));
    count_default(&o.batch, DEFAULT_BATCH);
    if (o.steps != AUTO || (o.tokens == AUTO && isnan(o.epochs))) return o;
    const double tokens_in_sequence = tokens ? (double)tokens / sequences : (double)o.seq_len;
    const double wanted = isnan(o.epochs) ? (double)o.tokens / tokens_in_sequence : o.epochs * sequences;
    o.steps = steps_to_reach(wanted, o.batch, starting_progress(&o, saved));
    return o;
}

// Cuts the data into sequences, and returns the flags with all that it has decided. `o` has no defaults yet.
static Options fit_flags_to_data(Options o, const Config *model, Data *data, const SavedRun *saved) {
    const DataSource *decisive = o.data || o.steps ? &data->train_source : &data->validation_source;
    o.model = *model;
    if (decisive->corpus->files.examples) o = with_example_defaults(o, decisive->corpus);
    count_default(&o.seq_len, seq_len_for_text(&o, model));
    cut_into_sequences(data, &o);
    if (data->train_examples.counts.turn_ends.count && !was_typed(&o, &o.chat)) o.chat = true;
    return with_run_length(o, data, saved);
}
