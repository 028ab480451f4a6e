// The banner's lines on the data and the tokenizer: what is trained on, what was left out, and what was guessed.
#pragma once
#include "moe/run/run.h"

static size_t sequences_to_come(const Run *run) {
    return (run->options.steps - run->progress.step) * run->options.batch;
}

// Prints a source's share, and the epochs that it will have had at the run's end.
static void print_source(const Run *run, size_t index) {
    const Data *data = &run->data;
    const DataSource *s = &data->sources[index];
    const double to_come = s->start.share * (double)sequences_to_come(run);
    const double sequences = (double)data->mixer.sources[index].position + to_come;
    say(stdout, "source      %s%s: %.4g%% of the sequences, %.2f epochs of %s tokens; %s", s->given.name,
        s->is_new ? " (new)" : "", 100 * s->start.share, sequences / (double)max_size(source_sequences(s), 1),
        human_count((double)s->loader.stream.tokens).s, describe_files(&s->corpus.files).s);
}

static void print_data_change(const Run *run) {
    size_t kept = 0;
    FOR_SOURCES(s, &run->data) kept += !s->is_new;
    printf("new data    from step %zu on; sources that keep their position and hold-out: %zu, new: %zu, dropped: %zu\n",
           run->progress.step + 1, kept, run->data.count - kept, run->saved.data.count - kept);
}

static void print_data(const Run *run) {
    const Options *o = &run->options;
    const Data *data = &run->data;
    const DataFiles *files = &data->sources->corpus.files;
    size_t tokens = 0;
    FOR_SOURCES(s, data) tokens += s->start.share > 0 ? s->loader.stream.tokens : 0;
    const Text mixture = text("a mixture of %zu source%s", data->count, plural(data->count));
    say(stdout, "data        %s: %s tokens to train on, %s to validate on",
        o->mix.count ? mixture.s
        : o->data    ? o->data
                     : files->at->path,
        human_count((double)tokens).s, human_count((double)data->validation.tokens).s);
    if (o->data) say(stdout, "files       %s", describe_files(files).s);
    for (size_t i = 0; i < o->mix.count; i++) print_source(run, i);
    if (data->changed) print_data_change(run);

    printf("plan        %zu steps of %zu x %zu tokens, %.2f epochs", o->steps, o->batch, o->seq_len,
           (double)(sequences_given(data) + sequences_to_come(run)) / (double)epoch_sequences(data));
    if (o->micro_batch < o->batch / world.ranks) printf(", %zu sequences at a time", o->micro_batch);
    putchar('\n');
}

// An evaluation takes the first tokens of --val-data, which may leave whole files out.
static void warn_of_unscored_files(const Run *run) {
    const Stream scored = run->data.validation.sets->stream;
    const DataFiles *files = &scored.corpus->files;
    if (!run->options.val_data || !run->options.eval_every || scored.tokens == scored.corpus->tokens) return;
    const size_t reached = (size_t)(part_holding(scored.corpus, scored.tokens - 1) - scored.corpus->parts) + 1;
    if (reached < files->count)
        say(stdout,
            "warning     --eval-tokens %zu reaches only %zu of the %zu files of --val-data, and not %s; "
            "--eval-tokens 0 scores them all",
            run->options.eval_tokens, reached, files->count, files->at[reached].path);
}

// One source could then train on what another holds out.
static void warn_of_shared_files(const Data *data) {
    Words owners = {0}; // for each file, 1 + the index of the first source that has it
    FOR_SOURCES(s, data) {
        const size_t number = (size_t)(s - data->sources) + 1;
        bool warned = false;
        FOR_FILES(f, &s->corpus.files) {
            Word *owner = add_word(&owners, INODE_KEY(&f->info));
            if (!owner->value) owner->value = number;
            if (owner->value == number || warned) continue;
            say(stdout, "warning     %s is in both %s and %s, so one may train on what the other holds out", f->path,
                data->sources[owner->value - 1].given.name, s->given.name);
            warned = true;
        }
    }
    words_free(&owners);
}

static void print_data_warnings(const Run *run) {
    const Options *o = &run->options;
    const Data *data = &run->data;
    const Warnings w = {.to = stdout, .label = "warning     "};
    const DataFiles *validation = &val_data_source(data)->corpus.files;
    if (validation->count && !validation->at->named) say(stdout, "val files   %s", describe_files(validation).s);
    bool uses_text_key = false;
    FOR_SOURCES_AND_VAL_DATA(s, data) {
        warn_of_file_kinds(w, &s->corpus.files);
        warn_of_empty_records(w, &s->corpus.files, s->corpus.records);
        uses_text_key |= !ignores_text_key(&s->corpus.files);
    }
    FOR_SOURCES(s, data) {
        const DataFiles *files = &s->corpus.files;
        warn_of_held_out_splits(w, files, "give it as --val-data, or leave it out with a glob");
        if (files->texts && files->texts < files->count)
            say(stdout,
                "warning     %s has both text and tokens; if the one is made of the other, it is trained on twice",
                source_flag(s).s);
    }
    warn_of_unscored_files(run);
    if (o->mix.count > 1) warn_of_shared_files(data);
    if (o->mix.count == 1) puts("note        --mix takes the place of --data, so give one for each source");
    if (was_typed(o, &o->text_key) && !uses_text_key)
        puts("warning     --text-key has no effect, since no data file has records or is named .csv or .tsv");
    if (run->data.read_anew)
        printf("warning     the release that saved this run made %zu tokens of its data, and with its faults corrected "
               "there are %zu; the run goes on with these, in another order\n",
               run->saved.data.sources[0].tokens, data->sources->start.tokens);
}

static void print_tokenizer(const Run *run) {
    const Tokenizer *t = &run->model.tokenizer;
    if (t->bpe && !is_byte_tokenizer(t)) say(stdout, "tokenizer   %s: %zu ids", t->path.s, t->size);
    if (!has_tokenizer(t)) puts("note        there is no tokenizer, so none is saved and nothing is sampled");
    else if (!t->bpe)
        say(stdout, "note        the tokenizer has %s, so moe_data encodes any text, and nothing is sampled",
            t->feature.s);
    if (run->data.made_tokenizer && *run->model.origin.s)
        puts(
            "note        these weights have no tokenizer, and may not have been trained on bytes, as the text is read");
}
