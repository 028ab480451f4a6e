// What a run knows of its data. It trains on a mixture of sources: one for each --mix, or only that of --data.
// moe/run/start_data.h fills all this in.
#pragma once
#include "dataloader.h"
#include "moe/run/examples.h"
#include "moe/run/mixer.h"
#include "moe/run/trainer_state.h"

// The files of --data, of one --mix, or of --val-data.
typedef struct {
    const char *flag;   // one of those three
    WeightedPath given; // its path is NULL for our own source, and where there is no data
    Corpus corpus;      // it has only its files until it is opened
    Text cache;         // the name of its texts' tokens in OUT/tokens/, or ""

    // The rest is for sources to train on.
    SourceState start; // as this start of the run has found it
    bool is_new;       // it has joined the run by --new-data
    Loader loader;
    PackedExamples examples; // if the loader's stream has examples
} DataSource;

// Data that gets a validation loss of its own: --val-data, or else what is held out of one source.
typedef struct {
    const DataSource *source;
    double share; // of its loss in val_loss
    Stream stream;
    PackedExamples examples; // if the stream has examples

    // The latest evaluation leaves these.
    double loss;
    size_t *load; // (MoE layers, E)
} ValidationSet;

typedef struct {
    ValidationSet *sets;
    size_t count;
    size_t tokens; // in all of them
} Validation;

typedef struct {
    DataSource *sources; // `count` to train on, and then that of --val-data
    size_t count;
    Mixer mixer; // at the start of the next step
    Mixer ahead; // at the end of this rank's latest micro-batch
    Validation validation;
    bool changed;        // --new-data has brought other sources or shares than the checkpoint had
    bool read_anew;      // an earlier release, which saved this run, made other tokens of the same files
    bool made_tokenizer; // the model had none, and has been given one that reads text as bytes
    Bytes kept_source;   // for a resumed run on our own source, that text as it was when the run began
} Data;

// A run that has not looked for its data has no array, and C allows no arithmetic on NULL.
// NOLINTBEGIN(bugprone-macro-parentheses): s is the name of a variable
#define FOR_SOURCES(s, data) for (DataSource *s = (data)->sources; s && s < (data)->sources + (data)->count; s++)
#define FOR_SOURCES_AND_VAL_DATA(s, data) \
    for (DataSource *s = (data)->sources; s && s <= (data)->sources + (data)->count; s++)
#define FOR_VALIDATION_SETS(s, data) \
    for (ValidationSet *s = (data)->validation.sets; s && s < (data)->validation.sets + (data)->validation.count; s++)
// NOLINTEND(bugprone-macro-parentheses)

static DataSource *val_data_source(const Data *data) { return &data->sources[data->count]; }
static bool is_mixed_in(const DataSource *s) { return s->given.word; }

// Returns "--data", "--val-data", or words such as "--mix 3:prose".
static Text source_flag(const DataSource *s) {
    return is_mixed_in(s) ? text("%s %.3000s", s->flag, s->given.word) : text("%s", s->flag);
}

// The same, but always with the path.
static Text source_words(const DataSource *s) {
    const char *path = s->given.path ? s->given.path : "[our own source]";
    return text("%s %.3000s", s->flag, is_mixed_in(s) ? s->given.word : path);
}

// Returns the number of sequences in an epoch of one source.
static size_t source_sequences(const DataSource *s) {
    const Loader *loader = &s->loader;
    return has_examples(loader->stream) ? s->examples.packing.sequences : stream_sequences(loader->stream, loader->T);
}

// An epoch of the mixture has as many sequences as all sources that have a share.
static size_t epoch_sequences(const Data *data) {
    size_t sequences = 0;
    FOR_SOURCES(s, data) sequences += s->start.share > 0 ? source_sequences(s) : 0;
    return sequences;
}

// Returns how many sequences those sources have given so far.
static size_t sequences_given(const Data *data) {
    size_t sequences = 0;
    for (const MixedSource *s = data->mixer.sources; s < data->mixer.sources + data->count; s++)
        sequences += s->parts ? s->position : 0;
    return sequences;
}

// Whether a source that has a share holds examples, or else whether one holds text or tokens.
static bool trains_on(const Data *data, bool examples) {
    FOR_SOURCES(s, data)
        if (s->start.share > 0 && s->corpus.files.examples == examples) return true;
    return false;
}
static bool trains_on_examples(const Data *data) { return trains_on(data, true); }
static bool trains_on_text(const Data *data) { return trains_on(data, false); }

static bool validates_on_text(const Data *data) {
    FOR_VALIDATION_SETS(set, data)
        if (set->stream.tokens && !has_examples(set->stream)) return true;
    return false;
}

// Returns the tokens that end a turn in the chats to train on. There are none in other data.
static FewIds turn_ends_of(const Data *data) {
    FewIds ids = {.count = 0};
    FOR_SOURCES(s, data)
        if (s->start.share > 0) merge_ids(&ids, s->examples.counts.turn_ends);
    return ids;
}

// Returns what a checkpoint says of the data.
static DataState data_state(const Data *data) {
    DataState state = {.count = data->count, .rules = DATA_RULES};
    for (size_t i = 0; i < data->count; i++) {
        state.sources[i] = data->sources[i].start;
        state.sources[i].position = data->mixer.sources[i].position;
        state.sources[i].mixed = data->mixer.sources[i].mixed;
    }
    return state;
}
