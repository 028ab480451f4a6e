// The stage of starting that finds the data, turns it into tokens, and splits off the validation data.
#pragma once
#include "dataloader.h"
#include "moe/data/file_warnings.h"
#include "moe/run/changed_data.h"
#include "moe/run/examples.h"
#include "moe/run/start_model.h"
#include "moe/run/token_cache.h"

// The files of --data or of --val-data.
typedef struct {
    Corpus *corpus; // on the heap, so that the streams' pointers to it survive a copy
    Text cache;     // the name of its texts' tokens in OUT/tokens/, or ""
} DataSource;

typedef struct {
    DataFiles train_files, validation_files; // until they are opened, and belong to the next two
    DataSource train_source, validation_source;
    Loader loader;
    Stream validation;
    PackedExamples train_examples, validation_examples; // if those two streams have examples
    DataIdentity identity;
    bool read_anew;      // an earlier release, which saved this run, made other tokens of the same files
    Tokenizer tokenizer; // the model's, which still owns it, unless the next field is true
    bool made_tokenizer; // the model had none, so text is read as bytes
    Bytes kept_source;   // for a resumed run on our own source, that text as it was when the run began
} Data;

// ---------------------------------------------------------------------------------------------------------------------
// Finding the files

// With no --data, the model learns our own source code. The Makefile turns that into this list of bytes.
static const unsigned char own_source[] = {
#include "own_source.inc"
};

// The source changes with every edit and release, so a run on it keeps a copy to resume with.
static Text kept_source_path(const char *out) { return text("%s/tokens/own-source.txt", out); }

static void keep_own_source(const Options *o, const Data *data) {
    if (o->data || !o->steps || o->no_save || data->kept_source.at) return;
    make_folders(folder_of(kept_source_path(o->out).s).s);
    write_file(kept_source_path(o->out).s, (Bytes){.at = (char *)own_source, .size = sizeof own_source});
}

static DataFiles own_source_files(const Options *o, Bytes kept) {
    const Bytes source = kept.at ? kept : (Bytes){.at = (char *)own_source, .size = sizeof own_source};
    DataFiles files = {.texts = 1, .text_key = o->text_key};
    PUSH(files, (DataFile){.path = copy_string("our own source"), .memory = source.at, .size = source.size});
    return files;
}

// `pattern` may be NULL, for no files. A dry run may name data that is not there yet.
static DataFiles files_of_flag(const Options *o, const Tokenizer *t, const char *flag, const char *pattern,
                               const DataFiles *except) {
    DataFiles files = {.text_key = o->text_key,
                       .text_key_given = was_typed(o, &o->text_key),
                       .vocab = o->model.vocab,
                       .tokenizer = has_tokenizer(t) ? t : NULL,
                       .out = o->out};
    memcpy(files.chat_date, o->chat_date, sizeof files.chat_date);
    if (pattern && (!o->dry_run || pattern_exists(pattern))) find_data(&files, flag, &pattern, 1, except);
    return files;
}

// Validation files are left out of the training data. But the same path for both is taken to be meant, since someone
// may want the loss on the training data.
static DataFiles training_files(const Options *o, const Tokenizer *t, const DataFiles *validation) {
    const bool same = o->data && o->val_data &&
                      (same_place(o->data, o->val_data) || equal(saved_path(o->data).s, saved_path(o->val_data).s));
    return files_of_flag(o, t, "--data", o->data, same ? NULL : validation);
}

// ---------------------------------------------------------------------------------------------------------------------
// Does the tokenizer suit them?

static bool has_ids(const DataFile *f) { return f->kind == TOKENS || f->form == TOKEN_IDS; }
static bool needs_tokenizer(const DataFile *f) { return !has_ids(f); }

// Refuses data that the model's tokenizer cannot serve. Returns true if there is none, and text is to be read as bytes.
static bool needs_byte_tokenizer(const Options *o, const ChosenModel *model, const DataFiles *train,
                                 const DataFiles *validation) {
    const Tokenizer *t = &model->tokenizer;
    const size_t vocab = o->model.vocab;
    const bool fresh = !*model->origin.s;
    const bool has_text = bytes_of_files(train, needs_tokenizer) || bytes_of_files(validation, needs_tokenizer);
    const bool has_tokens = bytes_of_files(train, has_ids) || bytes_of_files(validation, has_ids);
    if (has_tokenizer(t) && has_text) check_can_encode(t);
    if (!same_as_rank_0(encoding_digest(t)))
        die("the tokenizer is not the same here as on rank 0; give every rank the same files");
    if (has_text && has_tokens && (!has_tokenizer(t) || is_byte_tokenizer(t)) && vocab != BYTE_VOCAB)
        die("--data and --val-data mix token files with text, which is read as bytes; give only one kind, or the "
            "--tokenizer that made the tokens");
    if (has_tokenizer(t)) return false;
    if (has_tokens && fresh && !o->config && !was_typed(o, &o->model.vocab))
        die("%s do not record their vocabulary; give their --tokenizer, or its size with --vocab",
            train->examples ? "input_ids" : "token files");
    if (has_text && vocab < BYTE_VOCAB)
        die("text is read as %d ids, and the vocabulary has %zu; give token files, or a model with a larger --vocab",
            BYTE_VOCAB, vocab);
    return has_text || (fresh && !has_tokens && vocab >= BYTE_VOCAB);
}

// The ids in a token file would pass their check under any tokenizer that is large enough. So if a tokenizer lies
// beside the file, it must be the run's.
static void check_tokenizers_beside(const DataFiles *files, const Tokenizer *ours) {
    Text checked = {""};
    for (size_t i = 0; ours->size && i < files->count; i++) {
        const DataFile *f = &files->at[i];
        if (f->kind != TOKENS || equal(checked.s, folder_of(f->path).s)) continue;
        checked = folder_of(f->path);
        Tokenizer theirs = tokenizer_in(checked.s);
        if (theirs.size && theirs.vocabulary != ours->vocabulary)
            die("%s was made with %s, and this run has %s; tokenize the text again, or give the text itself", f->path,
                theirs.path.s, *ours->path.s ? ours->path.s : "bytes");
        tokenizer_free(&theirs);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// From files to tokens

// Takes ownership of the files. `output` is NULL in a run that writes nothing.
static DataSource open_source(DataFiles files, const char *flag, const Tokenizer *t, Output *output,
                              const RankInfo *rank_0) {
    DataSource source = {.corpus = allocate(1, sizeof(Corpus))};
    *source.corpus = corpus_of(files);
    if (on_any_rank(files.texts && !map_as_bytes(source.corpus, t))) {
        if (!same_as_rank_0(texts_digest(&files, false)))
            die("%s is not the same here as on rank 0; give every rank the same files", flag);
        if (output) source.cache = tokenize_through_cache(source.corpus, t, output, rank_0);
        else tokenize_without_cache(source.corpus, t);
    }
    corpus_line_up(source.corpus);
    return source;
}

static void close_source(DataSource *source) {
    if (source->corpus) corpus_close(source->corpus);
    free(source->corpus);
}

static void check_not_empty(const DataSource *source, const char *flag, const char *pattern, const char *also) {
    if (!pattern || source->corpus->tokens) return;
    const Text found = describe_files(&source->corpus->files);
    die("%s %s is empty%s%s; give text, records or token files", flag, pattern, also,
        *found.s ? text(" (%s)", found.s).s : "");
}

// An evaluation of N tokens reads N + 1, since the first is only an input.
static size_t most_validation_tokens(const Options *o) { return o->eval_tokens ? o->eval_tokens + 1 : SIZE_MAX; }

// Without --val-data, the end of the data is held out, whether or not it is ever evaluated.
static DataIdentity identify_data(const Options *o, const Corpus *corpus) {
    const size_t tokens = corpus->tokens;
    const size_t held_out = o->val_data ? 0 : min_size(ceil_div(tokens, 10), most_validation_tokens(o));
    const Stream all = {.corpus = corpus, .tokens = tokens};
    const bool keeps_examples_whole = held_out && has_examples(all);
    return (DataIdentity){.tokens = tokens,
                          .digest = corpus_digest(corpus, o->model.vocab),
                          .train_tokens =
                              keeps_examples_whole ? tokens_before_hold_out(all, held_out) : tokens - held_out,
                          .rules = DATA_RULES};
}

static void check_same_on_all_ranks(const Options *o, const Data *data) {
    if (!same_as_rank_0(data->identity.digest))
        die("--data is not the same here as on rank 0; give every rank the same files, and all of them");
    if (!same_as_rank_0(corpus_digest(data->validation_source.corpus, o->model.vocab)))
        die("--val-data is not the same here as on rank 0; give every rank the same files");
}

// Returns the number of sequences in an epoch.
static size_t epoch_sequences(const Data *data) {
    const Loader *loader = &data->loader;
    return has_examples(loader->stream) ? data->train_examples.packing.sequences
                                        : stream_sequences(loader->stream, loader->T);
}

static void check_can_learn(const PackedExamples *packed, const char *which, const char *other_remedy) {
    const ExampleCounts *n = &packed->counts;
    if (!n->all || packed->packing.sequences) return;
    if (n->longest)
        die("none of the %zu examples %s has a counted token within a sequence; use --seq-len %zu", n->all, which,
            n->longest);
    die("none of the %zu examples %s has a token that counts; give them an assistant's turn or labels other than "
        "-100%s",
        n->all, which, other_remedy);
}

static void check_enough_data(const Options *o, const Data *data) {
    if (o->steps) check_can_learn(&data->train_examples, "to train on", "");
    if (o->eval_every) check_can_learn(&data->validation_examples, "to validate on", ", or use --eval-every 0");
    if (o->steps && !epoch_sequences(data) && data->train_source.corpus->files.examples)
        die("--data %s has one example, which is held out; give more, or name a file as --val-data", o->data);
    if (o->steps && !epoch_sequences(data))
        die("--data has %zu tokens to train on, and one sequence needs %zu; give more data, or lower --seq-len",
            data->loader.stream.tokens, o->seq_len + 1);
    if (o->eval_every && (data->identity.tokens || o->val_data) && data->validation.tokens < 2)
        die("there are %zu tokens to validate on, and a loss needs 2; give more data, or --eval-every 0",
            data->validation.tokens);
}

// ---------------------------------------------------------------------------------------------------------------------
// The stage has three parts, since the kind and the size of the data decide some flags. All ranks go through them
// together.

static Data find_data_files(const Options *o, const ChosenModel *model, const SavedRun *saved) {
    Data data = {.validation_files = files_of_flag(o, &model->tokenizer, "--val-data", o->val_data, NULL)};
    const bool on_own_source = !o->data && o->steps;
    if (on_own_source && saved->progress.step && exists_for_rank_0(kept_source_path(o->out).s))
        data.kept_source = read_file(kept_source_path(o->out).s);
    data.train_files = on_own_source ? own_source_files(o, data.kept_source)
                                     : training_files(o, &model->tokenizer, &data.validation_files);
    return data;
}

// Turns the files into tokens, and splits those.
static void open_data(Data *data, const Options *o, const ChosenModel *model, const SavedRun *saved, Output *output,
                      const RankInfo *rank_0) {
    data->made_tokenizer = needs_byte_tokenizer(o, model, &data->train_files, &data->validation_files);
    data->tokenizer = data->made_tokenizer ? byte_tokenizer() : model->tokenizer;
    check_tokenizers_beside(&data->train_files, &data->tokenizer);
    check_tokenizers_beside(&data->validation_files, &data->tokenizer);
    if (o->doc_mask && !data->train_files.examples && document_end(&data->tokenizer) == SIZE_MAX)
        die("--doc-mask must know which token ends a document; give the data's --tokenizer, or use --doc-mask=false");

    // The smaller one comes first, so that a fault in it shows soon.
    Output *cache = writes_output(o) && !o->dry_run ? output : NULL;
    data->validation_source = open_source(data->validation_files, "--val-data", &data->tokenizer, cache, rank_0);
    check_not_empty(&data->validation_source, "--val-data", o->val_data, "");
    data->train_source = open_source(data->train_files, "--data", &data->tokenizer, cache, rank_0);
    check_not_empty(&data->train_source, "--data", o->data, o->val_data ? " but for the files of --val-data" : "");
    data->train_files = data->validation_files = (DataFiles){0};

    const Corpus *corpus = data->train_source.corpus;
    data->identity = identify_data(o, corpus);
    if (saved->progress.step) {
        // A run that has taken a step must have the same data as before, and keeps its split.
        data->read_anew = check_same_data(o, saved, &corpus->files, data->identity);
        if (!data->read_anew) data->identity.train_tokens = saved->data.train_tokens;
    }
    check_same_on_all_ranks(o, data);
}

// From here on, --seq-len is known.
static void cut_into_sequences(Data *data, const Options *o) {
    const Corpus *corpus = data->train_source.corpus, *given = data->validation_source.corpus;
    const size_t train_tokens = min_size(data->identity.train_tokens, corpus->tokens);
    data->loader = (Loader){.stream = {.corpus = corpus, .tokens = train_tokens},
                            .T = o->seq_len,
                            .vocab = o->model.vocab,
                            .shuffle = !o->no_shuffle,
                            .seed = o->seed};
    Stream validation = {.corpus = corpus, .first = train_tokens, .tokens = corpus->tokens - train_tokens};
    if (o->val_data) validation = (Stream){.corpus = given, .tokens = given->tokens};
    const size_t most = most_validation_tokens(o);
    validation.tokens =
        has_examples(validation) ? tokens_of_first_examples(validation, most) : min_size(validation.tokens, most);
    data->validation = validation;
    data->train_examples = pack_examples(data->loader.stream, o->seq_len, o->model.vocab, !o->no_shuffle);
    data->validation_examples = pack_examples(validation, o->seq_len, o->model.vocab, true);
    check_enough_data(o, data);
}

// A token costs a third as much to evaluate as to train on, so this keeps evaluation under a tenth of the time.
static size_t default_eval_every(const Options *o, const Data *data) {
    return round_up(4 * data->validation.tokens / (o->batch * o->seq_len) + 1, 200);
}

static void close_data(Data *data) {
    data_files_free(&data->train_files);
    data_files_free(&data->validation_files);
    packing_free(&data->train_examples.packing);
    packing_free(&data->validation_examples.packing);
    close_source(&data->train_source);
    close_source(&data->validation_source);
    if (data->made_tokenizer) tokenizer_free(&data->tokenizer);
    free(data->kept_source.at);
}
