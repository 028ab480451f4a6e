// The plan of one layer's all-to-all under expert parallelism (Lepikhin et al. 2020, "GShard"). Dispatch sends tokens
// to the ranks that hold their experts, and combine brings the results back. This is arithmetic only, the same for
// every transport and device. Ranks are numbered within their expert group, which has `ep` members.
//
// A token is sent once to each rank that has any of its K experts, which may be its own rank. There it makes one row
// for each of those experts. The group first all-gathers a matrix of counts, from which each rank works out where every
// message starts and ends. For example, with K = 2, experts 0 and 1 on rank 0, and experts 2 and 3 on rank 1:
//
//            its tokens (and their experts)    to rank 0          to rank 1          sent          received
//   rank 0   a (0, 1)   b (1, 2)   c (2, 3)    2 tokens, 3 rows   2 tokens, 3 rows   a b | b c     a b | d f
//   rank 1   d (0, 3)   e (2, 3)   f (0, 2)    2 tokens, 2 rows   3 tokens, 4 rows   d f | d e f   b c | d e f
//
// The buffer `sent` is sorted by destination, and `received` by source. Combine runs the same messages backwards.
//
// Buffers have a fixed capacity, yet no token is ever dropped. If every rank has room for its rows, the exchange is one
// pass. Otherwise it is `ep` passes: in pass p, rank i sends only to rank (i + p) % ep. We call that a ring, though
// nothing is forwarded. Each rank then has the tokens of one sender at a time, and those always fit.
#pragma once
#include "moe/base/base.h"
#include "moe/model/config.h"
#include "moe/model/sharding.h"
#include "moe/model/tensors.h"

// One entry of the matrix of counts: the tokens that one rank has for another, and the rows that they make there.
typedef struct {
    int tokens, rows;
} Traffic;

// The sizes of a rank's buffers.
typedef struct {
    size_t fan_out;  // the most ranks that one token goes to
    size_t received; // the most tokens that arrive in one pass
    size_t rows;     // the most rows that they make
} Capacity;

// A rank has room for 1.5 times the rows that it gets from a balanced router, when each rank has up to N tokens.
static inline Capacity exchange_capacity(const Config *c, size_t ep, size_t N) {
    const size_t balanced = N * c->top_k;
    const size_t worst_case = ep * N * min_size(c->top_k, c->experts / ep);
    const size_t rows = min_size(balanced + balanced / 2, worst_case);
    return (Capacity){.fan_out = min_size(c->top_k, ep), .received = min_size(ep * N, rows), .rows = rows};
}

// Lists the ranks that have a token's K experts, each once, and pads the list with -1 up to the fan-out. A token
// that is only padding has the ids -1, and goes nowhere.
ALSO_IN_KERNELS static inline void token_destinations(int *destinations, const int *ids, int K, int fan_out,
                                                      int experts_per_rank) {
    int found = 0;
    for (int k = 0; k < K && ids[k] >= 0; k++) {
        const int rank = ids[k] / experts_per_rank;
        int place = 0;
        while (place < found && destinations[place] != rank) place++;
        if (place == found) destinations[found++] = rank;
    }
    while (found < fan_out) destinations[found++] = -1;
}

typedef struct {
    Group group;
    const Traffic *traffic; // (ep, ep) the matrix of counts, by source and then by destination
    size_t passes;          // 1, or ep for a ring
} Exchange;

static inline Traffic traffic_between(const Exchange *e, size_t from, size_t to) {
    return e->traffic[from * e->group.size + to];
}

// All ranks have the same counts, so they all choose the same number of passes.
static inline Exchange exchange_plan(Group group, const Traffic *traffic, Capacity capacity) {
    Exchange e = {.group = group, .traffic = traffic, .passes = 1};
    for (size_t to = 0; to < group.size; to++) {
        size_t rows = 0;
        for (size_t from = 0; from < group.size; from++) rows += (size_t)traffic_between(&e, from, to).rows;
        if (rows > capacity.rows) e.passes = group.size;
    }
    return e;
}

static inline size_t tokens_in_pass(const Exchange *e, size_t pass, size_t from, size_t to) {
    const bool sends = e->passes == 1 || to == (from + pass) % e->group.size;
    return sends ? (size_t)traffic_between(e, from, to).tokens : 0;
}

// Returns the tokens of `sent` that go to a peer in this pass. That buffer has the tokens of all passes.
static inline Slice exchange_sent(const Exchange *e, size_t pass, size_t peer) {
    Slice s = {0, tokens_in_pass(e, pass, e->group.me, peer)};
    for (size_t to = 0; to < peer; to++) s.first += (size_t)traffic_between(e, e->group.me, to).tokens;
    return s;
}

// Returns the tokens of `received` that come from a peer. That buffer has the tokens of this pass only.
static inline Slice exchange_received(const Exchange *e, size_t pass, size_t peer) {
    Slice s = {0, tokens_in_pass(e, pass, peer, e->group.me)};
    for (size_t from = 0; from < peer; from++) s.first += tokens_in_pass(e, pass, from, e->group.me);
    return s;
}

static inline size_t exchange_received_tokens(const Exchange *e, size_t pass) {
    const Slice last = exchange_received(e, pass, e->group.size - 1);
    return last.first + last.count;
}

// Returns the number of rows that the tokens received in this pass make.
static inline size_t exchange_rows(const Exchange *e, size_t pass) {
    size_t rows = 0;
    for (size_t from = 0; from < e->group.size; from++)
        if (tokens_in_pass(e, pass, from, e->group.me)) rows += (size_t)traffic_between(e, from, e->group.me).rows;
    return rows;
}

// DISPATCH copies from `sent` on a token's own rank to `received` on its experts' ranks, and COMBINE copies back.
typedef enum { DISPATCH, COMBINE } Direction;

// This rank's two messages with one peer in one pass: it sends `out` bytes at `from`, and receives `in` bytes at `to`.
typedef struct {
    const char *from;
    char *to;
    size_t out, in;
} Transfer;

static inline Transfer exchange_transfer(const Exchange *e, size_t pass, size_t peer, Direction direction,
                                         void *received, void *sent, size_t token_bytes) {
    const Slice ours = exchange_sent(e, pass, peer);
    const Slice theirs = exchange_received(e, pass, peer);
    char *our_tokens = (char *)sent + ours.first * token_bytes;
    char *their_tokens = (char *)received + theirs.first * token_bytes;
    const size_t our_bytes = ours.count * token_bytes;
    const size_t their_bytes = theirs.count * token_bytes;
    if (direction == DISPATCH)
        return (Transfer){.from = our_tokens, .to = their_tokens, .out = our_bytes, .in = their_bytes};
    return (Transfer){.from = their_tokens, .to = our_tokens, .out = their_bytes, .in = our_bytes};
}

// The bytes that a rank sends for each of its tokens in a training step, if the router chooses uniformly at random.
static inline double exchange_bytes_per_token(const Config *c, size_t ep, bool recompute, size_t channel_bytes) {
    const size_t vector = c->dim * channel_bytes;
    const size_t choices = c->top_k * sizeof(float); // K ids, gates or dgates
    const size_t dispatch = vector + 2 * choices;    // x, with its ids and gates
    const size_t forward = dispatch + vector;        // the output comes back
    const size_t backward = 2 * vector + choices;    // dout goes out, and dx comes back with the dgates
    const size_t layers = moe_layers(c);
    const size_t recomputed_layers = recompute && layers ? layers - 1 : 0;
    const size_t bytes = layers * (forward + backward) + recomputed_layers * dispatch;

    const size_t elsewhere = c->experts - c->experts / ep;
    double missed = 1; // the chance that a given rank has none of a token's experts
    for (size_t k = 0; k < c->top_k; k++)
        missed *= (double)(elsewhere - min_size(k, elsewhere)) / (double)(c->experts - k);
    return (double)(ep - 1) * (1 - missed) * (double)bytes;
}
