// Collectives, built from the transport's messages so that every sum has a fixed order. For one rank they do nothing.
#pragma once
#include "exchange.h"
#include "simd.h"
#include "transport.h"

// ---------------------------------------------------------------------------------------------------------------------
// Tensors, between CPU ranks

// Each member has filled in its own piece, and gets the others'.
static void all_gather(void *pieces, size_t bytes, Group g) {
    for (size_t step = 1; step < g.size; step++) {
        size_t from = (g.me + g.size - step) % g.size;
        post_receive((char *)pieces + from * bytes, bytes, member(g, from));
        post_send((char *)pieces + g.me * bytes, bytes, member(g, (g.me + step) % g.size));
    }

    wait_for_messages();
}

enum { REDUCE_CHUNK = 1 << 20 }; // floats received at a time, which is all the memory that a reduction takes

// Each member's own shard becomes the sum of that shard over the group, and its other shards become 0.
static void reduce_scatter(float *shards, float *scratch, size_t shard, Group g) {
    for (size_t step = 1; step < g.size; step++)
        for (size_t at = 0; at < shard; at += REDUCE_CHUNK) {
            size_t to = (g.me + step) % g.size, count = min_size(REDUCE_CHUNK, shard - at);
            float *ours = shards + g.me * shard + at, *theirs = shards + to * shard + at;
            post_receive(scratch, count * sizeof(float), member(g, (g.me + g.size - step) % g.size));
            post_send(theirs, count * sizeof(float), member(g, to));
            wait_for_messages();
#pragma omp parallel for if (count > 4096)
            for (size_t i = 0; i < count; i += 4096) {
                add_to(ours + i, scratch + i, min_size(4096, count - i));
                memset(theirs + i, 0, min_size(4096, count - i) * sizeof(float));
            }
        }
}

// One pass of an all-to-all, of tokens that have `width` floats or ints each. Posts only.
static void post_all_to_all(Direction direction, void *guests, void *sent, size_t width, const Exchange *e,
                            size_t pass) {
    size_t bytes = width * sizeof(float);
    for (size_t peer = 0; peer < e->group.size; peer++) {
        Leg leg = exchange_leg(e, pass, peer, direction, guests, sent, bytes);
        if (peer == e->group.me) {
#pragma omp parallel for
            for (size_t at = 0; at < leg.in; at += bytes) memcpy(leg.to + at, leg.from + at, bytes);
        } else {
            post_receive(leg.to, leg.in, member(e->group, peer));
            post_send(leg.from, leg.out, member(e->group, peer));
        }
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Small values, over all ranks. They go along a binary tree, in which rank r's children are 2 r + 1 and 2 r + 2.

// Every rank gets rank 0's.
static void broadcast(void *data, size_t bytes) {
    if (world.rank) post_receive(data, bytes, parent_of(world.rank));
    wait_for_messages();
    for (size_t child = 2 * world.rank + 1; child < min_size(2 * world.rank + 3, world.ranks); child++)
        post_send(data, bytes, child);
    wait_for_messages();
}

// Replaces the other ranks' array with a copy of rank 0's.
static void *broadcast_array(void *array, size_t *count, size_t size) {
    broadcast(count, sizeof *count);
    if (world.rank) free(array), array = allocate(*count + 1, size);
    broadcast(array, *count * size);
    return array;
}

// Sums doubles or 64-bit counts. The root's result goes to all, so they have the same bits.
static void sum_words(void *values, size_t count, bool reals) {
    static union {
        double reals[4096];
        size_t counts[4096];
    } theirs;
    for (size_t at = 0; at < count; at += LENGTH(theirs.reals)) {
        size_t n = min_size(LENGTH(theirs.reals), count - at);
        for (size_t child = 2 * world.rank + 1; child < min_size(2 * world.rank + 3, world.ranks); child++) {
            post_receive(&theirs, n * 8, child);
            wait_for_messages();
            for (size_t i = 0; i < n; i++)
                if (reals) ((double *)values)[at + i] += theirs.reals[i];
                else ((size_t *)values)[at + i] += theirs.counts[i];
        }
        if (world.rank) post_send((char *)values + at * 8, n * 8, parent_of(world.rank));
        wait_for_messages();
    }
    broadcast(values, count * 8);
}

static double sum_real(double x) { return sum_words(&x, 1, true), x; }
static size_t sum_count(size_t x) { return sum_words(&x, 1, false), x; }
static bool on_any_rank(bool condition) { return sum_count(condition) > 0; }
static void barrier(void) { sum_count(0); }

static bool same_as_rank_0(uint64_t digest) {
    uint64_t first = digest;
    broadcast(&first, sizeof first);
    return first == digest;
}
