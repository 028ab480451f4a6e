// The banner's lines on the data and the tokenizer: what is trained on, what was left out, and what was guessed.
#pragma once
#include "moe/run/run.h"

static void print_files(const DataFiles *files) {
    static const char *const kinds[] = {[TEXT] = "text", [JSON_LINES] = "JSONL", [TOKENS] = "token"};
    printf("files      ");
    for (size_t kind = 0, printed = 0; kind < LENGTH(kinds); kind++) {
        size_t count = 0;
        for (size_t i = 0; i < files->count; i++) count += files->at[i].kind == kind;
        if (count) printf("%s %zu %s file%s", printed++ ? "," : "", count, kinds[kind], count > 1 ? "s" : "");
    }
    say(stdout, "%s%s", files->skipped ? "; " : "", files->skipped ? skipped_text(files).s : "");
    if (files->texts && files->texts < files->count)
        puts("warning     --data has both text and tokens; if the one is made of the other, it is trained on twice");
}

static void print_data(const Run *run) {
    const Options *o = &run->options;
    const DataFiles *files = &run->data.train_source.corpus->files;
    const Stream train = run->data.loader.stream;
    say(stdout, "data        %s: %s tokens to train on, %s to validate on", o->data ? o->data : files->at->path,
        human_count((double)train.tokens).s, human_count((double)run->data.validation.tokens).s);
    if (o->data) print_files(files);

    const size_t sequences = run->progress.position + (o->steps - run->progress.step) * o->batch;
    printf("plan        %zu steps of %zu x %zu tokens, %.2f epochs", o->steps, o->batch, o->seq_len,
           (double)sequences / (double)stream_sequences(train, o->seq_len));
    if (o->micro_batch < o->batch / world.ranks) printf(", %zu sequences at a time", o->micro_batch);
    putchar('\n');
}

static void print_encoding_warning(const DataSource *source) {
    const Text warning = encoding_warning(&source->corpus->files);
    if (*warning.s) say(stdout, "warning     %s", warning.s);
}

static void print_tokenizer(const Run *run) {
    const Tokenizer *t = &run->data.tokenizer;
    if (t->bpe && !is_byte_tokenizer(t->bpe)) say(stdout, "tokenizer   %s: %zu ids", t->path.s, t->size);
    if (!has_tokenizer(t)) puts("note        there is no tokenizer, so none is saved and nothing is sampled");
    else if (!t->bpe)
        say(stdout, "note        the tokenizer has %s, so it is saved but nothing is sampled", t->feature.s);
    print_encoding_warning(&run->data.train_source);
    print_encoding_warning(&run->data.validation_source);
    if (run->data.made_tokenizer && *run->model.origin.s)
        puts(
            "note        these weights have no tokenizer, and may not have been trained on bytes, as the text is read");
}
