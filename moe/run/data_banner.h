// The banner's lines on the data and the tokenizer: what is trained on, what was left out, and what was guessed.
#pragma once
#include "moe/run/example_banner.h"
#include "moe/run/run.h"

static void print_data(const Run *run) {
    const Options *o = &run->options;
    const DataFiles *files = &run->data.train_source.corpus->files;
    const Stream train = run->data.loader.stream;
    say(stdout, "data        %s: %s tokens to train on, %s to validate on", o->data ? o->data : files->at->path,
        human_count((double)train.tokens).s, human_count((double)run->data.validation.tokens).s);
    if (o->data) say(stdout, "files       %s", describe_files(files).s);

    const size_t sequences = run->progress.position + (o->steps - run->progress.step) * o->batch;
    printf("plan        %zu steps of %zu x %zu tokens, %.2f epochs", o->steps, o->batch, o->seq_len,
           (double)sequences / (double)epoch_sequences(&run->data));
    if (o->micro_batch < o->batch / world.ranks) printf(", %zu sequences at a time", o->micro_batch);
    putchar('\n');
}

// An evaluation takes the first tokens of --val-data, which may leave whole files out.
static void warn_of_unscored_files(const Run *run) {
    const Stream scored = run->data.validation;
    const DataFiles *files = &scored.corpus->files;
    if (!run->options.val_data || !run->options.eval_every || scored.tokens == scored.corpus->tokens) return;
    const size_t reached = (size_t)(part_holding(scored.corpus, scored.tokens - 1) - scored.corpus->parts) + 1;
    if (reached < files->count)
        say(stdout,
            "warning     --eval-tokens %zu reaches only %zu of the %zu files of --val-data, and not %s; "
            "--eval-tokens 0 scores them all",
            run->options.eval_tokens, reached, files->count, files->at[reached].path);
}

static void print_data_warnings(const Run *run) {
    const Options *o = &run->options;
    const Warnings w = {.to = stdout, .label = "warning     "};
    const Corpus *train = run->data.train_source.corpus, *validation = run->data.validation_source.corpus;
    if (validation->files.count && !validation->files.at->named)
        say(stdout, "val files   %s", describe_files(&validation->files).s);
    warn_of_file_kinds(w, &train->files);
    warn_of_file_kinds(w, &validation->files);
    warn_of_empty_records(w, &train->files, train->records);
    warn_of_empty_records(w, &validation->files, validation->records);
    warn_of_held_out_splits(w, &train->files, "give it as --val-data, or leave it out with a glob");
    warn_of_unscored_files(run);
    if (train->files.texts && train->files.texts < train->files.count)
        puts("warning     --data has both text and tokens; if the one is made of the other, it is trained on twice");
    if (was_typed(o, &o->text_key) && ignores_text_key(&train->files) && ignores_text_key(&validation->files))
        puts("warning     --text-key has no effect, since no data file has records or is named .csv or .tsv");
    if (run->data.read_anew)
        printf("warning     the release that saved this run made %zu tokens of its data, and with its faults corrected "
               "there are %zu; the run goes on with these, in another order\n",
               run->saved.data.tokens, run->data.identity.tokens);
}

static void print_tokenizer(const Run *run) {
    const Tokenizer *t = &run->data.tokenizer;
    if (t->bpe && !is_byte_tokenizer(t)) say(stdout, "tokenizer   %s: %zu ids", t->path.s, t->size);
    if (!has_tokenizer(t)) puts("note        there is no tokenizer, so none is saved and nothing is sampled");
    else if (!t->bpe)
        say(stdout, "note        the tokenizer has %s, so moe_data encodes any text, and nothing is sampled",
            t->feature.s);
    if (run->data.made_tokenizer && *run->model.origin.s)
        puts(
            "note        these weights have no tokenizer, and may not have been trained on bytes, as the text is read");
    print_examples(run);
    print_data_warnings(run);
}
