// Samples text from the model. The layers are those of training, and a KV cache keeps their keys and values of the
// text so far, so that each new token costs one token's forward pass.
#pragma once
#include "moe/base/utf8.h"
#include "moe/run/run.h"
#include "moe/run/signals.h"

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

// Appends to the context, which keeps the last T tokens.
static void push_token(int *context, size_t *count, size_t T, int token) {
    if (*count == T) memmove(context, context + 1, (T - 1) * sizeof *context);
    else ++*count;
    context[*count - 1] = token;
}

static void print_span(Pending *pending, Span text) {
    for (size_t i = 0; i < text.size; i++) print_byte(stdout, pending, (unsigned char)text.at[i]);
}

// Returns how many tokens the context starts with.
static size_t encode_prompt(int *context, const Options *o, const Tokenizer *t) {
    const char *prompt = o->prompt && *o->prompt ? o->prompt : "\n";
    Encoder encoder = {.bpe = t->bpe};
    Ids ids = {0};
    size_t count = 0;
    for (size_t i = 0; i < t->prefix.count; i++) PUSH(ids, (uint32_t)t->prefix.at[i]);
    encode(&ids, &encoder, prompt, strlen(prompt));
    if (!ids.count) PUSH(ids, t->bpe->end_of_text);
    for (size_t i = 0; i < ids.count; i++) {
        if (ids.at[i] >= o->model.vocab)
            die("--prompt has the token %u, which is past the model's vocabulary; leave it out", (unsigned)ids.at[i]);
        push_token(context, &count, o->seq_len, (int)ids.at[i]);
    }
    if (ids.count > count)
        printf(
            "warning     the prompt has %zu tokens, and the model sees only the last %zu; for all, use --seq-len %zu\n",
            ids.count, count, ids.count);
    encoder_free(&encoder);
    free(ids.at);
    return count;
}

static bool ends_sample(const Tokenizer *t, size_t token) {
    for (size_t i = 0; i < t->eos.count; i++)
        if (token == t->eos.at[i]) return true;
    return token == t->bpe->end_of_text;
}

static void sample(Run *run) {
    const Options *o = &run->options;
    const Tokenizer *t = &run->data.tokenizer;
    if (!o->sample_tokens || !t->bpe || stop_requested()) return;
    int *context = allocate(o->seq_len, sizeof *context);
    float *logits = allocate(o->model.vocab, sizeof *logits);
    size_t count = encode_prompt(context, o, t);
    const size_t V = min_size(t->size, o->model.vocab); // ids past the tokenizer's are padding, and spell nothing
    Pending pending = {0};
    if (o->steps || run->data.validation.tokens) putchar('\n');
    if (o->prompt) print_span(&pending, (Span){.at = o->prompt, .size = strlen(o->prompt)});

    const Device d = run->device;
    if (d.backend->allocate_cache) d.backend->allocate_cache(d.model, min_size(count + o->sample_tokens, o->seq_len));
    size_t cached = 0; // how many of the context's tokens are in the cache
    for (size_t i = 0; i < o->sample_tokens && !stop_requested(); i++) {
        if (on_any_rank(fflush(stdout) != 0)) break; // nobody is reading
        // Rank 0 has the one sequence. The others have none, but still serve it with their experts.
        const Batch batch = {
            .inputs = context + cached, .B = world.rank == 0 ? 1 : 0, .T = count - cached, .past = cached};
        d.backend->next_token_logits(d.model, batch, logits);
        // A full context loses its first token at each step, which changes all the keys after it.
        cached = count < o->seq_len && d.backend->allocate_cache ? count : 0;
        int token = pick_token(logits, V, o->temperature, random_uniform(random_key(o->seed, "sample"), i));
        broadcast(&token, sizeof token);
        if (ends_sample(t, (size_t)token)) break;
        push_token(context, &count, o->seq_len, token);
        print_span(&pending, token_bytes(t->bpe, (size_t)token));
    }
    print_byte(stdout, &pending, -1);
    putchar('\n');
    free(context);
    free(logits);
}
