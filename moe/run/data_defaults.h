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
static Options with_example_defaults(Options o) {
    real_default(&o.aux_loss, 0);
    real_default(&o.z_loss, 0);
    real_default(&o.bias_rate, 0);
    if (o.steps == AUTO && o.tokens == AUTO) real_default(&o.epochs, 3);
    return o;
}

static Stream whole_source(const DataSource *s) { return (Stream){.corpus = &s->corpus, .tokens = s->corpus.tokens}; }

// Of the lengths that suit each source of examples, this is the longest.
static size_t seq_len_for_sources(const Config *model, const Data *data) {
    size_t T = 0;
    FOR_SOURCES(s, data)
        if (s->start.share > 0) T = max_size(T, seq_len_for_examples(model, whole_source(s)));
    return T;
}

// Returns the mean number of tokens in a sequence of the mixture, without padding.
static double tokens_in_sequence(const Data *data) {
    double mean = 0;
    FOR_SOURCES(s, data) {
        const double tokens = (double)s->examples.counts.tokens; // of an epoch, or 0 for text
        mean += s->start.share * (tokens > 0 ? tokens / (double)source_sequences(s) : (double)s->loader.T);
    }
    return mean;
}

// Returns the step at which a run will have taken this many sequences. A product such as 0.1 * 30 may come out a hair
// above a whole number, which must not cost a step.
static size_t steps_to_reach(double sequences, size_t batch, Progress so_far) {
    const double left = sequences * (1 - 1e-14) - (double)so_far.position;
    return (size_t)fmin((double)so_far.step + ceil(fmax(left, 0) / (double)batch), 1e12);
}

// Sets --batch on examples, and --steps if the data decides it. The data has been cut into sequences.
static Options with_run_length(Options o, const Data *data, const SavedRun *saved) {
    const size_t sequences = epoch_sequences(data);
    if (sequences && !trains_on_text(data)) count_default(&o.batch, batch_for_examples(sequences, o.seq_len, o.gpus));
    count_default(&o.batch, DEFAULT_BATCH);
    if (o.steps != AUTO || (o.tokens == AUTO && isnan(o.epochs))) return o;

    // --tokens counts all that the run has trained on, and --epochs only the sources that it has now.
    Progress so_far = starting_progress(&o, saved);
    if (!isnan(o.epochs)) so_far.position = sequences_given(data);
    const double wanted = isnan(o.epochs) ? (double)o.tokens / tokens_in_sequence(data) : o.epochs * (double)sequences;
    o.steps = steps_to_reach(wanted, o.batch, so_far);
    return o;
}

// Cuts the data into sequences, and returns the flags with all that it has decided. `o` has no defaults yet.
// A mixture that has any text to train on gets the defaults for text.
static Options fit_flags_to_data(Options o, const Config *model, Data *data, const SavedRun *saved) {
    const DataSource *validation = val_data_source(data);
    const bool only_validates = !names_data(&o) && !o.steps;
    o.model = *model;
    if (only_validates ? validation->corpus.files.examples : !trains_on_text(data)) {
        o = with_example_defaults(o);
        if (o.seq_len == AUTO)
            o.seq_len = only_validates ? seq_len_for_examples(model, whole_source(validation))
                                       : seq_len_for_sources(model, data);
    }
    count_default(&o.seq_len, seq_len_for_text(&o, model));
    cut_into_sequences(data, &o, saved);
    if (turn_ends_of(data).count && !was_typed(&o, &o.chat)) o.chat = true;
    return with_run_length(o, data, saved);
}
