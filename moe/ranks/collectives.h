// Broadcast, all-reduce and barrier, for small values such as losses and counts. Each is a collective: every rank must
// call it, in the same order. With a single rank they do nothing. Tensors have collectives of their own, in
// moe/cpu/tensor_collectives.h and moe/cuda/nccl.cuh.
//
// We build these from point-to-point messages, in place of calling MPI's, so that every sum has a fixed order.
#pragma once
#include "moe/base/base.h"
#include "moe/ranks/mpi_transport.h"
#include "moe/ranks/socket_transport.h"
#include "moe/ranks/world.h"

// ---------------------------------------------------------------------------------------------------------------------
// Point-to-point messages
//
// The transport is what carries them: MPI between CPU ranks, and sockets between GPU ranks, which thus need no MPI.
// To post a message is to start it, as isend and irecv do in torch.distributed. Its buffer must be left alone until
// wait_for_messages returns. Between two ranks, sends and receives are matched in the order of their posting.

static void post_send(const void *data, size_t bytes, size_t to) {
    world.sent += bytes;
    if (world.on_sockets) socket_send(data, bytes, to);
    else mpi_send(data, bytes, to);
}

static void post_receive(void *data, size_t bytes, size_t from) {
    if (world.on_sockets) socket_receive(data, bytes, from);
    else mpi_receive(data, bytes, from);
}

static void transport_finish(void) {
    if (world.on_sockets) sockets_finish();
    else if (world.ranks > 1) mpi_finish();
    on_die = NULL;
}

// ---------------------------------------------------------------------------------------------------------------------
// Collectives, along the tree of world.h

// Copies rank 0's data to every rank.
static void broadcast(void *data, size_t bytes) {
    if (world.rank > 0) post_receive(data, bytes, parent_of(world.rank));
    wait_for_messages();
    for (size_t child = first_child(world.rank); child < end_of_children(world.rank); child++)
        post_send(data, bytes, child);
    wait_for_messages();
}

// Returns rank 0's array and sets its count. The other ranks' own arrays are freed. A zeroed element follows each copy,
// so that a string keeps its NUL.
static void *broadcast_array(void *array, size_t *count, size_t element_size) {
    broadcast(count, sizeof *count);
    if (world.rank > 0) {
        free(array);
        array = allocate(*count + 1, element_size);
    }
    broadcast(array, *count * element_size);
    return array;
}

// The elements of an all-reduce are either size_t or double. Both take 8 bytes.
typedef enum { SUM_COUNTS, SUM_DOUBLES } SumType;

// An all-reduce: replaces each value with its sum over all ranks. Each rank adds its children's values to its own and
// passes them to its parent. Rank 0 then broadcasts the total, so all ranks have the same bits.
static void sum_words(void *values, size_t count, SumType type) {
    enum { CHUNK_LENGTH = 4096 }; // the buffer has a fixed size, so that a training step allocates nothing
    static union {
        double doubles[CHUNK_LENGTH];
        size_t counts[CHUNK_LENGTH];
    } received;
    for (size_t first = 0; first < count; first += CHUNK_LENGTH) {
        const size_t n = min_size(CHUNK_LENGTH, count - first);
        void *chunk = (char *)values + first * 8;
        for (size_t child = first_child(world.rank); child < end_of_children(world.rank); child++) {
            post_receive(&received, n * 8, child);
            wait_for_messages();
            for (size_t i = 0; i < n; i++) {
                typedef size_t __attribute__((may_alias)) Word64; // gather_tensor sums the bits of floats
                if (type == SUM_DOUBLES) ((double *)chunk)[i] += received.doubles[i];
                else ((Word64 *)chunk)[i] += received.counts[i];
            }
        }
        if (world.rank > 0) post_send(chunk, n * 8, parent_of(world.rank));
        wait_for_messages();
    }
    broadcast(values, count * 8);
}

// An all-gather, as a sum in which every other rank's piece is zeros. Returns all the ranks' pieces in order, and the
// caller frees them.
static void *gather_from_ranks(const void *own, size_t bytes) {
    assert(bytes % 8 == 0);
    char *pieces = allocate(world.ranks, bytes);
    memcpy(pieces + world.rank * bytes, own, bytes);
    sum_words(pieces, world.ranks * bytes / 8, SUM_COUNTS);
    return pieces;
}

// These two return the sum of x over all ranks.
static double sum_real(double x) {
    sum_words(&x, 1, SUM_DOUBLES);
    return x;
}

static size_t sum_count(size_t x) {
    sum_words(&x, 1, SUM_COUNTS);
    return x;
}

static bool on_any_rank(bool condition) { return sum_count(condition) > 0; }

// Returns once every rank has called it.
static void barrier(void) { sum_count(0); }

// Whether this rank's value equals rank 0's. Each rank gets its own answer.
static bool same_as_rank_0(uint64_t value) {
    uint64_t of_rank_0 = value;
    broadcast(&of_rank_0, sizeof of_rank_0);
    return of_rank_0 == value;
}

// `digest` stands for the content of some files, and `what` names them.
static void check_same_files(uint64_t digest, const char *what) {
    if (!same_as_rank_0(digest)) die("%s is not the same here as on rank 0; give every rank the same files", what);
}
