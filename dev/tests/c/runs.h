// For tests of whole runs: their flags and data, waiting for one in progress, and comparing two that have ended.
#pragma once
#include "dev/tests/c/harness.h"

static inline void wait_for_a_step(const char *out) {
    Text log = text("%s/log.jsonl", out);
    for (struct stat s; stat(log.s, &s) || !s.st_size;) usleep(1000);
}

// Returns once a run has logged nothing for a while.
static inline void wait_until_the_log_stalls(const char *out) {
    struct stat s = {0};
    for (off_t before = -1; s.st_size != before; usleep(200000)) {
        before = s.st_size;
        CHECK(stat(text("%s/log.jsonl", out).s, &s) == 0);
    }
}

// A run checks only samples of a shard this long at its start, so it can meet a bad id later.
enum { LONG_SHARD_TOKENS = 3000000 };
#define LONG_SHARD_RUN \
    TINY "--data a.bin --vocab 23 --no-shuffle --seq-len 400 --steps 5 --schedule constant --eval-tokens 2000 "

// Token `place` gets the id 99. With SIZE_MAX, none does.
static inline void put_shard_with_a_bad_id(const char *path, size_t place) {
    int *tokens = take(LONG_SHARD_TOKENS, sizeof *tokens);
    for (size_t i = 0; i < LONG_SHARD_TOKENS; i++) tokens[i] = i == place ? 99 : (int)(i % 23);
    put_shard(path, tokens, LONG_SHARD_TOKENS, 2);
}

// This run never ends, and is slow enough that few steps pass before a signal lands.
#define ENDLESS TINY "--batch 64 --schedule constant --warmup 0 --steps 1000000000 --eval-every 0 "

// Two runs must have the same weights, moments and log, but for the log's times.
static inline void check_same_run(const char *a, const char *b) {
    for (State s = WEIGHTS; s < NUM_STATES; s++)
        if (state_files[s])
            CHECK(same_files(text("%s/latest/%s", a, state_files[s]).s, text("%s/latest/%s", b, state_files[s]).s));
    static const char *const keys[] = {"step", "tokens", "loss", "aux_loss", "z_loss", "grad_norm", "lr", "max_load"};
    Records x = records(a, "loss");
    Records y = records(b, "loss");
    CHECK(x.count && x.count == y.count);
    for (size_t i = 0; i < x.count; i++)
        for (size_t k = 0; k < LENGTH(keys); k++)
            check_near(keys[k], number(x.at[i], keys[k]), number(y.at[i], keys[k]), 0);
}
