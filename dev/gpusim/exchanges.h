// For GPUSIM_STATS: how much computation is free to run beside each exchange between ranks.
//
// An exchange is a group of NCCL's sends, or consecutive copies to peers in one stream. Work is free to run beside it
// if neither waits for the other, through any chain of streams, events and waits of the host.
#pragma once
#include "streams.h"

typedef struct {
    StreamPlace place; // of its last operation
    Clock after;       // what its first follows
    size_t amount;
} Stretch;

static struct {
    Stretch *moves, *computations; // their amounts are bytes and FLOPs
    size_t move_count, computation_count;
} exchanges;

static bool wants_stats(void) { return environment("GPUSIM_STATS", NULL); }

// The running work sends these bytes.
static void count_exchange(size_t bytes, bool may_continue) {
    const Work *work = streams.running;
    if (!wants_stats() || !bytes) return;
    Stretch *last = exchanges.move_count ? &exchanges.moves[exchanges.move_count - 1] : NULL;
    const bool follows =
        last && last->place.stream == work->place.stream && last->place.number + may_continue >= work->place.number;
    if (!follows) {
        last = APPEND(exchanges.moves, exchanges.move_count);
        last->after = work->after;
    }
    last->place = work->place;
    last->amount += bytes;
}

static void count_computation(const Work *work, size_t flops) {
    if (!flops || !wants_stats()) return;
    *APPEND(exchanges.computations, exchanges.computation_count) =
        (Stretch){.place = work->place, .after = work->after, .amount = flops};
}

static void print_exchanges(FILE *f) {
    fputs("\"exchanges\": [", f);
    for (size_t i = 0; i < exchanges.move_count; i++) {
        const Stretch *move = &exchanges.moves[i];
        size_t flops = 0;
        for (size_t j = 0; j < exchanges.computation_count; j++) {
            const Stretch *work = &exchanges.computations[j];
            if (!has_passed(&move->after, work->place) && !has_passed(&work->after, move->place)) flops += work->amount;
        }
        fprintf(f, "%s{\"bytes\": %zu, \"flops_beside\": %zu}", i ? ", " : "", move->amount, flops);
    }
    fputs("], ", f);
}
