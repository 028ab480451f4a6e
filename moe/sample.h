// Sampling. Each token reruns the forward pass over the text so far, so there is no second model to keep in step.
#pragma once
#include "run.h"

// The bytes of a character that is not yet complete.
typedef struct {
    char bytes[4];
    size_t count;
} Pending;

// Prints whole characters only. A model can write anything, so invalid bytes and the control characters that a
// terminal would obey come out as the replacement character. A negative `byte` ends the text.
static void print_byte(FILE *f, Pending *p, int byte) {
    if (byte >= 0) p->bytes[p->count++] = (char)byte;
    while (p->count) {
        uint32_t code;
        size_t length = utf8_decode(&code, p->bytes, p->count);
        if (!length && byte >= 0) return;
        length = max_size(length, 1);
        bool control = (code < ' ' && code != '\n' && code != '\t') || (code >= 0x7F && code < 0xA0);
        char character[4];
        fwrite(character, 1, utf8_encode(character, control ? REPLACEMENT_CHARACTER : code), f);
        memmove(p->bytes, p->bytes + length, p->count -= length);
    }
}

// Draws from softmax(logits / temperature), given a uniform number below 1.
static int pick_token(const float *logits, size_t V, double temperature, double uniform) {
    size_t best = 0;
    for (size_t v = 1; v < V; v++) best = logits[v] > logits[best] ? v : best;
    double total = 0;
    for (size_t v = 0; temperature > 0 && v < V; v++) total += exp((logits[v] - logits[best]) / temperature);
    double left = uniform * total;
    for (size_t v = 0; temperature > 0 && v < V; v++)
        if ((left -= exp((logits[v] - logits[best]) / temperature)) < 0) return (int)v;
    return (int)best;
}

// Appends to the context, which keeps the last T tokens.
static void push_token(int *context, size_t *count, size_t T, int token) {
    for (size_t i = 1; *count == T && i < T; i++) context[i - 1] = context[i];
    *count += *count < T;
    context[*count - 1] = token;
}

static void sample(Run *run) {
    const Options *o = &run->options;
    if (!o->sample_tokens || run->tokenizer.kind != BYTE_TOKENIZER || stop_requested()) return;
    int *context = allocate(o->seq_len, sizeof *context), token;
    float *logits = allocate(o->model.vocab, sizeof *logits);
    size_t count = 0;
    Pending pending = {0};

    if (o->steps || run->validation.tokens) putchar('\n');
    const char *prompt = o->prompt ? o->prompt : "";
    for (size_t left = strlen(prompt), used; left; prompt += used, left -= used) {
        used = encode_token(&token, prompt, left);
        push_token(context, &count, o->seq_len, token);
        for (size_t i = 0; i < used; i++) print_byte(stdout, &pending, (unsigned char)prompt[i]);
    }
    if (!count) push_token(context, &count, o->seq_len, '\n');

    for (size_t i = 0; i < o->sample_tokens && !stop_requested(); i++) {
        if (on_any_rank(fflush(stdout) != 0)) break; // nobody is reading
        // Rank 0 has the text, and the others lend their experts and their shards.
        run->device.backend->predict(run->device.model, (Batch){context, NULL, !world.rank, count, 0}, logits);
        // Ids that pad the vocabulary spell nothing.
        token = pick_token(logits, BYTE_VOCAB, o->temperature, random_uniform(random_key(o->seed, "sample"), i));
        broadcast(&token, sizeof token);
        if (token == END_OF_TEXT) break;
        push_token(context, &count, o->seq_len, token);
        print_byte(stdout, &pending, token);
    }
    print_byte(stdout, &pending, -1);
    putchar('\n');
    free(context);
    free(logits);
}
