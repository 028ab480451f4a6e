// Variant: training on examples. This turns a stream of them into batches, in which each is whole and sees only itself.
// moe/data/example_encoding.h says how their tokens are stored, and moe/data/packing.h how they are packed.
#pragma once
#include "dataloader.h"
#include "moe/data/packing.h"
#include "moe/model/backend.h"

static bool has_examples(Stream stream) { return stream.tokens && stream.corpus->files.examples; }

// The files of a corpus of examples lie one after another in its token cache.
static const uint32_t *marked_tokens(Stream stream) {
    return (const uint32_t *)(const void *)stream.corpus->parts->tokens + stream.first;
}

// Returns the start of the first example from token `at` on, or else the stream's end.
static size_t next_example(Stream stream, size_t at) {
    const uint32_t *tokens = marked_tokens(stream);
    while (at < stream.tokens && !(tokens[at] & STARTS_EXAMPLE)) at++;
    return min_size(at, stream.tokens);
}

// Returns the start of the example that has token `at`.
static size_t example_start(Stream stream, size_t at) {
    const uint32_t *tokens = marked_tokens(stream);
    while (at && !(tokens[at] & STARTS_EXAMPLE)) at--;
    return at;
}

// Returns the tokens before the examples that are held out. Those have up to `most` tokens, but are at least one.
static size_t tokens_before_hold_out(Stream all, size_t most) {
    return min_size(next_example(all, all.tokens - most), example_start(all, all.tokens - 1));
}

// Returns the tokens of the first examples. They are up to `most`, but are at least those of one example.
static size_t tokens_of_first_examples(Stream stream, size_t most) {
    return most >= stream.tokens ? stream.tokens : max_size(example_start(stream, most), next_example(stream, 1));
}

// ---------------------------------------------------------------------------------------------------------------------
// Listing and packing

typedef struct {
    size_t all;
    size_t cut;      // those that are kept, but lose a counted token to the end of a sequence
    size_t left_out; // those that have no counted token, at least within a sequence
    size_t longest;  // the T under which none would be cut
    size_t tokens, targets;
    FewIds turn_ends; // there are some only in chats
} ExampleCounts;

// Lists the examples that have something to learn within T tokens. Each ends at its last counted token, since what
// follows that cannot change the loss.
static Examples list_examples(ExampleCounts *counts, Stream stream, size_t T, size_t vocab) {
    const uint32_t *tokens = marked_tokens(stream);
    Examples list = {0};
    *counts = (ExampleCounts){0};
    for (size_t first = 0, end; first < stream.tokens; first = end) {
        end = next_example(stream, first + 1);
        Example e = {.first = first};
        size_t uncut = 0;
        for (size_t t = 0; t < end - first; t++) {
            const uint32_t token = tokens[first + t];
            if ((token & ID_BITS) >= vocab)
                die("%s: an example has the id %u, but the model's vocabulary has %zu; remove that token from it",
                    stream.corpus->files.at[part_holding(stream.corpus, stream.first + first) - stream.corpus->parts]
                        .path,
                    (unsigned)(token & ID_BITS), vocab);
            if (token & ENDS_TURN) merge_ids(&counts->turn_ends, one_id(token & ID_BITS));
            if (!(token & COUNTS)) continue;
            uncut = t;
            if (t > T) continue;
            e.length = (uint32_t)t;
            e.targets++;
        }
        if (e.length) PUSH(list, e);
        counts->all++;
        counts->cut += e.length && uncut > T;
        counts->left_out += !e.length;
        counts->longest = max_size(counts->longest, uncut);
        counts->tokens += e.length;
        counts->targets += e.targets;
    }
    return list;
}

// It is all zero for a stream of text.
typedef struct {
    Stream stream;
    ExampleCounts counts;
    Packing packing;
} PackedExamples;

static PackedExamples pack_examples(Stream stream, size_t T, size_t vocab, bool shuffle) {
    if (!has_examples(stream)) return (PackedExamples){0};
    PackedExamples packed = {.stream = stream};
    const Examples list = list_examples(&packed.counts, stream, T, vocab);
    packed.packing = shuffle ? pack_shuffled(list, T) : pack_in_order(list, T);
    free(list.at);
    return packed;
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

// Returns the share of the sequences that is padding.
static double padding_share(const PackedExamples *packed, size_t T) {
    return 1 - (double)packed->counts.tokens / (double)max_size(packed->packing.sequences * T, 1);
}

// ---------------------------------------------------------------------------------------------------------------------
// One packed sequence

// NOLINTBEGIN(bugprone-macro-parentheses): e is the name of a variable
#define FOR_EXAMPLES(e, packing, sequence)                                         \
    for (const Example *e = (packing).examples.at + (packing).starts.at[sequence]; \
         e < (packing).examples.at + (packing).starts.at[(sequence) + 1]; e++)
// NOLINTEND(bugprone-macro-parentheses)

// Where a sequence goes in a Batch.
typedef struct {
    int *inputs, *targets, *positions; // (T)
    int *length;
} BatchRow;

// `all` has the marked tokens that the packing points into.
static void fill_row(BatchRow row, const uint32_t *all, const Packing *packing, size_t sequence, size_t T,
                     size_t vocab) {
    size_t n = 0;
    FOR_EXAMPLES(e, *packing, sequence) {
        const uint32_t *tokens = all + e->first;
        for (size_t t = 0; t < e->length; t++, n++) {
            // An id can be outside the vocabulary only if the token cache has been overwritten.
            row.inputs[n] = (int)min_size(tokens[t] & ID_BITS, vocab - 1);
            row.targets[n] = tokens[t + 1] & COUNTS ? (int)min_size(tokens[t + 1] & ID_BITS, vocab - 1) : NO_TARGET;
            row.positions[n] = (int)t;
        }
    }
    *row.length = (int)n;
    for (; n < T; n++) {
        row.inputs[n] = row.positions[n] = 0;
        row.targets[n] = NO_TARGET;
    }
}

// Returns a problem, as stream_read does.
static Text load_packed(BatchRow row, const PackedExamples *packed, size_t sequence, size_t T, size_t vocab) {
    guard_maps(true);
    fill_row(row, marked_tokens(packed->stream), &packed->packing, sequence, T, vocab);
    guard_maps(false);
    return change_problem(packed->stream, 0, 1);
}
