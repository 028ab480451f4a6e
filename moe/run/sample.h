// Samples text from the model. The layers are those of training, and a KV cache keeps their keys and values of the
// text so far, so that each new token costs one token's forward pass.
#pragma once
#include "moe/base/utf8.h"
#include "moe/run/prompt.h"
#include "moe/run/run.h"
#include "moe/run/signals.h"

static int by_falling_value(const void *a, const void *b) {
    const float x = *(const float *)a, y = *(const float *)b;
    return (x < y) - (x > y);
}

// Nucleus sampling (Holtzman et al. 2019, "The Curious Case of Neural Text Degeneration"). This keeps the likeliest
// tokens, until they have top_p of the probability, and gives the others the logit -infinity.
static void keep_top_p(float *logits, size_t V, double temperature, double top_p) {
    if (top_p == 1 || temperature == 0) return;
    float *sorted = memcpy(allocate(V, sizeof *sorted), logits, V * sizeof *sorted);
    qsort(sorted, V, sizeof *sorted, by_falling_value);
    double total = 0;
    for (size_t v = 0; v < V; v++) total += exp((sorted[v] - sorted[0]) / temperature);
    size_t last = 0;
    for (double kept = 1; last + 1 < V && kept < top_p * total;)
        kept += exp((sorted[++last] - sorted[0]) / temperature);
    for (size_t v = 0; v < V; v++)
        if (logits[v] < sorted[last]) logits[v] = -INFINITY;
    free(sorted);
}

// Draws from softmax(logits / temperature), given a uniform number below 1.
static int pick_token(const float *logits, size_t V, double temperature, double uniform) {
    size_t best = 0;
    for (size_t v = 1; v < V; v++) best = logits[v] > logits[best] ? v : best;
    if (temperature == 0) return (int)best;
    double total = 0;
    for (size_t v = 0; v < V; v++) total += exp((logits[v] - logits[best]) / temperature);
    double left = uniform * total;
    for (size_t v = 0; v < V; v++) {
        left -= exp((logits[v] - logits[best]) / temperature);
        if (left < 0) return (int)v;
    }
    return (int)best;
}

static void print_span(Pending *pending, Span text) {
    for (size_t i = 0; i < text.size; i++) print_byte(stdout, pending, (unsigned char)text.at[i]);
}

static void sample(Run *run) {
    const Options *o = &run->options;
    const Tokenizer *t = &run->model.tokenizer;
    if (!o->sample_tokens || !t->bpe || stop_requested()) return;
    const size_t T = o->seq_len;
    Prompt prompt = make_prompt(run);
    Ids *ids = &prompt.ids; // the sample is appended to them, and the last T are the context
    if (ids->count > T)
        printf(
            "warning     the prompt has %zu tokens, and the model sees only the last %zu; for all, use --seq-len %zu\n",
            ids->count, T, ids->count);
    float *logits = allocate(o->model.vocab, sizeof *logits);
    const size_t V = min_size(t->size, o->model.vocab); // ids past the tokenizer's are padding, and spell nothing
    Pending pending = {0};
    if (o->steps || run->data.validation.tokens) putchar('\n');
    if (o->chat) fputs("> ", stdout);
    print_span(&pending, (Span){.at = prompt.text, .size = strlen(prompt.text)});
    if (o->chat) print_byte(stdout, &pending, '\n');

    const Device d = run->device;
    d.backend->allocate_cache(d.model, min_size(ids->count + o->sample_tokens, T));
    size_t cached = 0; // how many of the context's tokens are in the cache
    for (size_t i = 0; i < o->sample_tokens && !stop_requested(); i++) {
        if (on_any_rank(fflush(stdout) != 0)) break; // nobody is reading
        const size_t count = min_size(ids->count, T);
        const int *context = (const int *)ids->at + ids->count - count;
        // Rank 0 has the one sequence. The others have none, but still serve it with their experts.
        const Batch batch = {
            .inputs = context + cached, .B = world.rank == 0 ? 1 : 0, .T = count - cached, .past = cached};
        d.backend->next_token_logits(d.model, batch, logits);
        // A full context loses its first token at each step, which changes all the keys after it.
        cached = count < T ? count : 0;
        keep_top_p(logits, V, o->temperature, o->top_p);
        int token = pick_token(logits, V, o->temperature, random_uniform(random_key(o->seed, "sample"), i));
        broadcast(&token, sizeof token);
        if (ends_sample(&prompt, (size_t)token)) break;
        PUSH(*ids, (uint32_t)token);
        print_span(&pending, token_bytes(t->bpe, (size_t)token));
    }
    print_byte(stdout, &pending, -1);
    putchar('\n');
    free(ids->at);
    free(logits);
}
