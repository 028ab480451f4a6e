// Variant: the banner's lines on examples. They say how those were packed, which were cut or left out, and what counts
// in one of them.
#pragma once
#include "moe/run/run.h"

// Prints tokens on one line, as text if we can spell them and otherwise as ids. A long stretch loses its middle.
static void print_stretch(FILE *f, const uint32_t *tokens, size_t count, const Tokenizer *t) {
    enum { SHOWN = 40 }; // tokens at each end
    for (size_t i = 0; i < count; i++) {
        if (i == SHOWN && count > 2 * SHOWN) {
            fputs(" ... ", f);
            i = count - SHOWN;
        }
        const size_t id = tokens[i] & ID_BITS;
        if (!t->bpe || id >= t->size) {
            fprintf(f, "<%zu>", id);
            continue;
        }
        const Span spelt = token_bytes(t->bpe, id);
        for (size_t j = 0; j < spelt.size; j++)
            if (spelt.at[j] == '\n') fputs("\\n", f);
            else fputc(spelt.at[j] ? spelt.at[j] : '?', f);
    }
}

// Shows the first example that has something to learn, up to its third counted stretch.
static void print_first_example(const PackedExamples *packed, const Tokenizer *t) {
    enum { MAX_STRETCHES = 3 };
    Example shown = {.first = SIZE_MAX};
    for (size_t i = 0; i < packed->packing.examples.count; i++)
        if (packed->packing.examples.at[i].first < shown.first) shown = packed->packing.examples.at[i];
    const uint32_t *tokens = marked_tokens(packed->stream) + shown.first;
    Bytes line;
    FILE *f = print_into(&line);
    size_t at = 0;
    for (size_t stretches = 0, end; at <= shown.length && stretches < MAX_STRETCHES; at = end) {
        const uint32_t counts = tokens[at] & COUNTS;
        for (end = at; end <= shown.length && (tokens[end] & COUNTS) == counts;) end++;
        if (counts) fputs("[[", f);
        print_stretch(f, tokens + at, end - at, t);
        if (counts) fputs("]]", f);
        stretches += counts != 0;
    }
    fclose(f);
    say(stdout, "counted     %s%s", line.at, at <= shown.length ? " ..." : "");
    free(line.at);
}

static void print_example_counts(const PackedExamples *packed, const char *use, const DataSource *s, size_t T) {
    const ExampleCounts *n = &packed->counts;
    if (!n->all) return;
    say(stdout,
        "examples    %zu to %s%s, in %zu sequence%s with %.1f%% padding; %s of their %s tokens count; %zu cut, %zu "
        "with nothing to learn",
        n->all - n->left_out, use, in_source(s).s, packed->packing.sequences, plural(packed->packing.sequences),
        100 * padding_share(packed, T), human_count((double)n->targets).s, human_count((double)n->tokens).s, n->cut,
        n->left_out);
}

static void print_examples(const Run *run) {
    const size_t T = run->options.seq_len;
    const PackedExamples *shown = NULL;
    size_t longest = 0;
    FOR_SOURCES(s, &run->data) {
        print_example_counts(&s->examples, "train on", s, T);
        if (!shown && s->examples.packing.sequences) shown = &s->examples;
        longest = max_size(longest, s->examples.counts.longest);
    }
    FOR_VALIDATION_SETS(set, &run->data) {
        print_example_counts(&set->examples, "validate on", set->source, T);
        if (!shown && set->examples.packing.sequences) shown = &set->examples;
        longest = max_size(longest, set->examples.counts.longest);
    }
    if (shown) print_first_example(shown, &run->model.tokenizer);
    if (longest > T)
        printf("warning     some examples are longer than a sequence, and lose their ends; --seq-len %zu holds them "
               "all\n",
               longest);
}
