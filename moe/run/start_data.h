// The stage of starting that finds the data, turns it into tokens, and splits off the validation data.
#pragma once
#include "dataloader.h"
#include "moe/data/file_warnings.h"
#include "moe/run/changed_data.h"
#include "moe/run/examples.h"
#include "moe/run/sources.h"
#include "moe/run/start_model.h"
#include "moe/run/start_ranks.h"
#include "moe/run/token_cache.h"

// ---------------------------------------------------------------------------------------------------------------------
// Finding the files

// With no --data, the model learns our own source code. The Makefile turns that into this list of bytes.
static const unsigned char own_source[] = {
#include "own_source.inc"
};

// The source changes with every edit and release, so a run on it keeps a copy to resume with.
#define KEPT_SOURCE "own-source.txt"

static Bytes own_source_text(const Data *data) {
    return data->kept_source.at ? data->kept_source : (Bytes){.at = (char *)own_source, .size = sizeof own_source};
}

static void keep_own_source(const Options *o, const Data *data) {
    const bool is_kept = data->kept_source.at && exists(in_tokens_folder(o->out, KEPT_SOURCE).s);
    if (names_data(o) || !o->steps || o->no_save || is_kept) return;
    keep_in_tokens_folder(o->out, KEPT_SOURCE, own_source_text(data));
}

static DataFiles own_source_files(const Options *o, Bytes source) {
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
static DataFiles training_files(const Options *o, const Tokenizer *t, const DataSource *s,
                                const DataFiles *validation) {
    const char *path = s->given.path;
    const bool same = path && o->val_data && is_saved_as(path, saved_path(o->val_data).s);
    return files_of_flag(o, t, s->flag, path, same ? NULL : validation);
}

static bool has_any_examples(const Data *data) {
    FOR_SOURCES_AND_VAL_DATA(s, data)
        if (s->corpus.files.examples) return true;
    return false;
}

static bool lacks_training_files(const Data *data) {
    FOR_SOURCES(s, data)
        if (s->given.path && !s->corpus.files.count) return true;
    return false;
}

// ---------------------------------------------------------------------------------------------------------------------
// Does the tokenizer suit them?

static bool has_ids(const DataFile *f) { return f->kind == TOKENS || f->form == TOKEN_IDS; }
static bool needs_tokenizer(const DataFile *f) { return !has_ids(f); }

// Returns the first source that has such a file, or NULL.
static const DataSource *source_with(const Data *data, bool (*is_such)(const DataFile *)) {
    FOR_SOURCES_AND_VAL_DATA(s, data)
        if (bytes_of_files(&s->corpus.files, is_such)) return s;
    return NULL;
}

// Refuses data that the model's tokenizer cannot serve. Returns true if there is none, and text is to be read as bytes.
static bool needs_byte_tokenizer(const Options *o, const ChosenModel *model, const Data *data) {
    const Tokenizer *t = &model->tokenizer;
    const size_t vocab = o->model.vocab;
    const bool fresh = !*model->origin.s;
    const DataSource *has_text = source_with(data, needs_tokenizer);
    const DataSource *has_tokens = source_with(data, has_ids);
    if (has_tokenizer(t) && has_text) check_can_encode(t);
    check_same_files(encoding_digest(t), "the tokenizer");
    if (has_text && has_tokens && (!has_tokenizer(t) || is_byte_tokenizer(t)) && vocab != BYTE_VOCAB)
        die("%s mix token files with text, which is read as bytes; give only one kind, or the "
            "--tokenizer that made the tokens",
            o->mix.count ? "the sources" : "--data and --val-data");
    if (has_tokenizer(t)) return false;
    if (has_tokens && fresh && !o->config && !was_typed(o, &o->model.vocab))
        die("%s do not record their vocabulary; give their --tokenizer, or its size with --vocab",
            has_tokens->corpus.files.examples ? "input_ids" : "token files");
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

// `output` is NULL in a run that writes nothing.
static void open_source(DataSource *s, const Tokenizer *t, Output *output, const RankInfo *rank_0) {
    Corpus *corpus = &s->corpus;
    *corpus = corpus_of(corpus->files);
    if (on_any_rank(corpus->files.texts && !map_as_bytes(corpus, t))) {
        check_same_files(texts_digest(&corpus->files, false), source_flag(s).s);
        if (output) s->cache = tokenize_through_cache(corpus, t, output, rank_0);
        else tokenize_without_cache(corpus, t);
    }
    corpus_line_up(corpus);
}

static void close_source(DataSource *s) {
    packing_free(&s->examples.packing);
    if (s->corpus.parts) corpus_close(&s->corpus);
    else data_files_free(&s->corpus.files);
}

static void check_not_empty(const DataSource *s, const char *also) {
    if (!s->given.path || s->corpus.tokens) return;
    const Text found = describe_files(&s->corpus.files);
    die("%s is empty%s%s; give text, records or token files", source_words(s).s, also,
        *found.s ? text(" (%s)", found.s).s : "");
}

// An evaluation of N tokens reads N + 1, since the first is only an input.
static size_t most_validation_tokens(const Options *o) { return o->eval_tokens ? o->eval_tokens + 1 : SIZE_MAX; }

// Without --val-data, the end of each source is held out, whether or not it is ever evaluated.
static void identify_source(DataSource *s, const Options *o) {
    const size_t tokens = s->corpus.tokens;
    const size_t held_out = o->val_data ? 0 : min_size(ceil_div(tokens, 10), most_validation_tokens(o));
    const Stream all = {.corpus = &s->corpus, .tokens = tokens};
    const bool keeps_examples_whole = held_out && has_examples(all);
    s->start.tokens = tokens;
    s->start.digest = corpus_digest(&s->corpus, o->model.vocab);
    s->start.train_tokens = keeps_examples_whole ? tokens_before_hold_out(all, held_out) : tokens - held_out;
}

// A resume knows the sources by their tokens, so it could not tell two such apart.
static void check_sources_differ(const Data *data) {
    FOR_SOURCES(s, data)
        for (const DataSource *earlier = data->sources; earlier < s; earlier++)
            if (has_same_tokens(&earlier->start, &s->start))
                die("%s and %s have the same tokens; give one of them, with the sum of their weights",
                    source_words(earlier).s, source_words(s).s);
}

static void check_same_on_all_ranks(const Options *o, const Data *data) {
    FOR_SOURCES(s, data)
        if (!same_as_rank_0(s->start.digest))
            die("%s is not the same here as on rank 0; give every rank the same files, and all of them",
                source_flag(s).s);
    check_same_files(corpus_digest(&val_data_source(data)->corpus, o->model.vocab), "--val-data");
}

// ---------------------------------------------------------------------------------------------------------------------
// From tokens to sequences

// Returns words such as " in prose" for one source of a mixture, and otherwise "".
static Text in_source(const DataSource *s) { return is_mixed_in(s) ? text(" in %.3000s", s->given.name) : (Text){""}; }

static void check_enough_to_train(const Options *o, const DataSource *s) {
    check_can_learn(&s->examples, text("to train on%s", in_source(s).s).s, "");
    if (source_sequences(s)) return;
    if (s->corpus.files.examples)
        die("%s has one example, which is held out; give more, or name a file as --val-data", source_words(s).s);
    die("%s has %zu tokens to train on, and one sequence needs %zu; give more data, or lower --seq-len",
        source_flag(s).s, s->loader.stream.tokens, o->seq_len + 1);
}

static void check_enough_to_validate(const ValidationSet *set) {
    const Text where = in_source(set->source);
    check_can_learn(&set->examples, text("to validate on%s", where.s).s, ", or use --eval-every 0");
    if (set->source->corpus.tokens && set->stream.tokens < 2)
        die("there are %zu tokens to validate on%s, and a loss needs 2; give more data, or --eval-every 0",
            set->stream.tokens, where.s);
}

static void cut_training_part(DataSource *s, const Options *o) {
    const Stream stream = {.corpus = &s->corpus, .tokens = min_size(s->start.train_tokens, s->corpus.tokens)};
    s->loader = (Loader){
        .stream = stream, .T = o->seq_len, .vocab = o->model.vocab, .shuffle = !o->no_shuffle, .seed = o->seed};
    s->examples = pack_examples(stream, o->seq_len, o->model.vocab, !o->no_shuffle);
    if (o->steps && s->start.share > 0) check_enough_to_train(o, s);
}

// The set is what follows the source's tokens to train on, as far as --eval-tokens reaches.
static void add_validation_set(Validation *validation, const DataSource *s, double share, const Options *o) {
    const size_t first = s->loader.stream.tokens, most = most_validation_tokens(o);
    Stream stream = {.corpus = &s->corpus, .first = first, .tokens = s->corpus.tokens - first};
    stream.tokens = has_examples(stream) ? tokens_of_first_examples(stream, most) : min_size(stream.tokens, most);
    ValidationSet *set = &validation->sets[validation->count++];
    *set = (ValidationSet){.source = s,
                           .share = share,
                           .stream = stream,
                           .examples = pack_examples(stream, o->seq_len, o->model.vocab, true),
                           .load = allocate(moe_layers(&o->model) * o->model.experts, sizeof *set->load)};
    validation->tokens += stream.tokens;
    if (o->eval_every) check_enough_to_validate(set);
}

// ---------------------------------------------------------------------------------------------------------------------
// The stage has three parts, since the kind and the size of the data decide some flags. All ranks go through them
// together.

static Data find_data_files(const Options *o, const ChosenModel *model, const SavedRun *saved) {
    const WeightedPaths paths = training_paths(o);
    Data data = {.sources = allocate(paths.count + 1, sizeof(DataSource)), .count = paths.count};
    DataSource *validation = val_data_source(&data);
    validation->flag = "--val-data";
    validation->given.path = o->val_data;
    validation->corpus.files = files_of_flag(o, &model->tokenizer, validation->flag, o->val_data, NULL);

    const bool on_own_source = !names_data(o) && o->steps;
    const Text kept = in_tokens_folder(saved_run_folder(saved).s, KEPT_SOURCE);
    if (on_own_source && saved->progress.step && exists_for_rank_0(kept.s)) data.kept_source = read_file(kept.s);
    FOR_SOURCES(s, &data) {
        s->flag = o->mix.count ? "--mix" : "--data";
        s->given = paths.at[s - data.sources];
        s->start.share = s->given.weight / total_weight(&paths);
        s->corpus.files = on_own_source ? own_source_files(o, own_source_text(&data))
                                        : training_files(o, &model->tokenizer, s, &validation->corpus.files);
    }
    return data;
}

// Turns the files into tokens, and splits those. A model that has no tokenizer may get that of bytes.
static void open_data(Data *data, const Options *o, ChosenModel *model, const SavedRun *saved, Output *output,
                      const RankInfo *rank_0) {
    Tokenizer *t = &model->tokenizer;
    data->made_tokenizer = needs_byte_tokenizer(o, model, data);
    if (data->made_tokenizer) {
        tokenizer_free(t);
        *t = byte_tokenizer();
    }
    FOR_SOURCES_AND_VAL_DATA(s, data) check_tokenizers_beside(&s->corpus.files, t);
    if (o->doc_mask && trains_on_text(data) && document_end(t) == SIZE_MAX)
        die("--doc-mask must know which token ends a document; give the data's --tokenizer, or use --doc-mask=false");

    // The smaller one comes first, so that a fault in it shows soon.
    Output *cache = writes_output(o) && !o->dry_run ? output : NULL;
    open_source(val_data_source(data), t, cache, rank_0);
    check_not_empty(val_data_source(data), "");
    FOR_SOURCES(s, data) {
        open_source(s, t, cache, rank_0);
        check_not_empty(s, o->val_data ? " but for the files of --val-data" : "");
        identify_source(s, o);
    }
    check_sources_differ(data);
    if (saved->progress.step) resume_sources(data, o, saved);
    check_same_on_all_ranks(o, data);
}

// From here on, --seq-len is known.
static void cut_into_sequences(Data *data, const Options *o, const SavedRun *saved) {
    data->mixer = (Mixer){.position = starting_progress(o, saved).position};
    FOR_SOURCES(s, data) {
        cut_training_part(s, o);
        mixer_add(&data->mixer, s->start.share, s->start.mixed, resumed_position(s->start.position, o, saved));
    }
    data->ahead = data->mixer;

    data->validation.sets = allocate(data->count, sizeof(ValidationSet));
    if (o->val_data) add_validation_set(&data->validation, val_data_source(data), 1, o);
    else
        FOR_SOURCES(s, data) add_validation_set(&data->validation, s, s->start.share, o);
}

// A token costs a third as much to evaluate as to train on, so this keeps evaluation under a tenth of the time.
static size_t default_eval_every(const Options *o, const Data *data) {
    return round_up(4 * data->validation.tokens / (o->batch * o->seq_len) + 1, 200);
}

static void close_data(Data *data) {
    FOR_VALIDATION_SETS(set, data) {
        packing_free(&set->examples.packing);
        free(set->load);
    }
    free(data->validation.sets);
    FOR_SOURCES_AND_VAL_DATA(s, data) close_source(s);
    free(data->sources);
    free(data->kept_source.at);
}
