// All-gather, reduce-scatter and all-to-all of tensors between CPU ranks. They are built from sends and receives, and
// not from MPI's collectives, so that every sum has a fixed order. In step s of the first two, each member sends to the
// one s places after it and receives from the one s places before it. In a group of one, they do nothing.
#pragma once
#include "moe/base/base.h"
#include "moe/cpu/simd.h"
#include "moe/model/dispatch.h"
#include "moe/model/sharding.h"
#include "moe/ranks/collectives.h"
#include "moe/ranks/mpi_transport.h"

// The buffer has a piece of `bytes` for each member. Each has filled in its own piece, and gets all the others.
static void all_gather(void *pieces, size_t bytes, Group g) {
    for (size_t step = 1; step < g.size; step++) {
        size_t to = (g.me + step) % g.size;
        size_t from = (g.me + g.size - step) % g.size;
        post_receive((char *)pieces + from * bytes, bytes, member(g, from));
        post_send((char *)pieces + g.me * bytes, bytes, member(g, to));
    }
    wait_for_messages();
}

enum { REDUCE_CHUNK = 1 << 20 }; // the floats that are received at a time, which is all the scratch that is needed

// The buffer has `shard` floats for each member. A member's own shard becomes the sum of that shard over the group.
// Its other shards become 0, ready for the next step's gradients.
static void reduce_scatter(float *shards, float *scratch, size_t shard, Group g) {
    enum { PER_TASK = 4096 };
    for (size_t step = 1; step < g.size; step++) {
        size_t to = (g.me + step) % g.size;
        size_t from = (g.me + g.size - step) % g.size;
        for (size_t at = 0; at < shard; at += REDUCE_CHUNK) {
            size_t count = min_size(REDUCE_CHUNK, shard - at);
            float *ours = shards + g.me * shard + at;
            float *theirs = shards + to * shard + at;
            post_receive(scratch, count * sizeof(float), member(g, from));
            post_send(theirs, count * sizeof(float), member(g, to));
            wait_for_messages();
#pragma omp parallel for if (count > PER_TASK)
            for (size_t i = 0; i < count; i += PER_TASK) {
                add_to(ours + i, scratch + i, min_size(PER_TASK, count - i));
                memset(theirs + i, 0, min_size(PER_TASK, count - i) * sizeof(float));
            }
        }
    }
}

// Starts one pass of an all-to-all, in which each token has `width` floats or ints. DISPATCH copies from `sent` to
// `received`, and COMBINE back from `received` to `sent`.
static void post_all_to_all(Direction direction, void *received, void *sent, size_t width, const Exchange *e,
                            size_t pass) {
    const Payload payload = {.received = received, .sent = sent, .token_bytes = width * sizeof(float)};
    for (size_t step = 1; step < e->group.size; step++) {
        const size_t peer = (e->group.me + step) % e->group.size;
        const Transfer transfer = exchange_transfer(e, pass, peer, direction, payload);
        post_receive(transfer.to, transfer.in, member(e->group, peer));
        post_send(transfer.from, transfer.out, member(e->group, peer));
    }
}
