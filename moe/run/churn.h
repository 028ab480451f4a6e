// Churn is the share of validation tokens whose first expert has changed since the last evaluation. It shows how soon
// the routers settle. Only the first tokens of the validation data are watched, so that a checkpoint can hold their
// experts.
#pragma once
#include "moe/base/files.h"
#include "moe/model/backend.h"
#include "moe/ranks/collectives.h"

enum { WATCHED_TOKENS = 1 << 16 }; // with any padding
#define FIRST_EXPERTS_FILE "trainer/first_experts.bin"

// What one evaluation has seen. It is also the content of that file.
typedef struct {
    uint64_t digest;    // of the watched tokens and their places, since experts can be compared only on the same ones
    uint16_t experts[]; // (MoE layers, places) each token's first expert plus 1, or 0 for padding
} FirstExperts;

typedef struct {
    Bytes now, before; // each is a FirstExperts, or empty
    size_t places;
} Churn;

static void churn_begin(Churn *churn, size_t places, const Config *c) {
    churn->places = places;
    churn->now.size = round_up(sizeof(FirstExperts) + moe_layers(c) * places * sizeof(uint16_t), 8);
    churn->now.at = allocate(churn->now.size, 1);
}

// Notes the experts of a batch's first `count` tokens, which have the places from `first` on.
static void churn_watch(Churn *churn, Batch batch, size_t first, size_t count, const Config *c) {
    FirstExperts *now = (FirstExperts *)(void *)churn->now.at;
    for (size_t n = 0; n < count; n++) {
        now->digest += random_bits(random_bits(first + n, n % batch.T), (uint64_t)batch.inputs[n]);
        for (size_t layer = 0; layer < moe_layers(c); layer++) {
            const int id = batch.findings.ids[(layer * batch.B * batch.T + n) * c->top_k];
            now->experts[layer * churn->places + first + n] = (uint16_t)(id + 1);
        }
    }
}

// Puts the ranks' parts together. Each has left zeros in those of the others, so a sum does that. Returns whether there
// is an earlier evaluation of the same tokens.
static bool churn_gather(Churn *churn) {
    sum_words(churn->now.at, churn->now.size / 8, SUM_COUNTS);
    return churn->before.size == churn->now.size && !memcmp(churn->before.at, churn->now.at, sizeof(FirstExperts));
}

static double churn_of_layer(const Churn *churn, size_t layer) {
    const FirstExperts *now = (const FirstExperts *)(const void *)churn->now.at;
    const FirstExperts *before = (const FirstExperts *)(const void *)churn->before.at;
    size_t tokens = 0, changed = 0;
    for (size_t i = layer * churn->places; i < (layer + 1) * churn->places; i++) {
        tokens += now->experts[i] > 0;
        changed += now->experts[i] != before->experts[i];
    }
    return (double)changed / (double)tokens;
}

static void churn_end(Churn *churn) {
    free(churn->before.at);
    *churn = (Churn){.before = churn->now};
}

// Returns what a checkpoint is to hold. One that is saved during an evaluation holds nothing, since the next evaluation
// could then be compared only with the one before last.
static Bytes churn_to_save(const Churn *churn) { return churn->now.at ? (Bytes){0} : churn->before; }

// A checkpoint has the file only if an evaluation came before it. Rank 0 alone logs and saves the churn.
static Churn churn_in_checkpoint(const char *folder) {
    const Text path = text("%s/" FIRST_EXPERTS_FILE, folder);
    return (Churn){.before = world.rank == 0 && exists(path.s) ? read_file(path.s) : (Bytes){0}};
}
