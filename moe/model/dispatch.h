// The plan of one layer's all-to-all under expert parallelism (Lepikhin et al. 2020, "GShard"). Dispatch sends tokens
// to the ranks that hold their experts, and combine brings the results back. This is arithmetic only, the same for
// every transport and device. Ranks are numbered within their expert group, which has `ep` members.
//
// A token is sent once to each other rank that has any of its K experts, and there it makes one row for each of those.
// For the experts of its own rank, it stays where it is. A rank cuts its tokens into chunks, and each chunk travels in
// a pass of its own, so that the experts can work on one while the next arrives or the last returns. docs/ranks.md has
// a timeline.
//
// The group first all-gathers a matrix of counts, from which each rank works out where every message starts and ends.
// For example, with K = 2 and three ranks, of which rank r has experts 2 r and 2 r + 1:
//
//            tokens of chunk 0       of chunk 1              own rows     sent             received
//   rank 0   a (0, 2)   b (3, 4)     c (0, 1)   d (4, 5)     a c c        a b, b | d       e, i | g, k
//   rank 1   e (0, 1)   f (2, 3)     g (1, 4)   h (2, 3)     f f h h      e | g, g         a b, j | l
//   rank 2   i (0, 5)   j (2, 4)     k (1, 5)   l (2, 3)     i j k        i, j | k, l      b | d, g
//
// The buffer `sent` is sorted by chunk and then by destination, and `received` by chunk and then by source. Combine
// runs the same messages backwards. The experts' buffers have the rank's own rows first, and then those of each pass.
//
// Buffers have a fixed capacity, yet no token is ever dropped. If any rank has no room for its rows, each pass carries
// a chunk over one distance d only: from rank i to rank (i + d) % ep. We call that a ring, though nothing is forwarded.
// Each pass then takes the place of the one before, and one sender's chunk always fits beside a rank's own rows.
#pragma once
#include "moe/base/base.h"
#include "moe/model/config.h"
#include "moe/model/sharding.h"
#include "moe/model/tensors.h"

// More chunks would shorten the first and the last message, which have least beside them, but would make every product
// smaller, and add to the weights' gradients more often.
enum { EXCHANGE_CHUNKS = 2 };

// The sizes of a rank's buffers.
typedef struct {
    size_t fan_out;  // the most other ranks that one token goes to
    size_t received; // the most tokens of other ranks that it holds
    size_t rows;     // the most rows that those and its own tokens make
} Capacity;

// When each rank has up to N tokens, a rank has room for 1.5 times the rows that it gets from a balanced router.
static inline Capacity exchange_capacity(const Config *c, size_t ep, size_t N) {
    const size_t worst_case = ep * N * min_size(c->top_k, c->experts / ep);
    const size_t rows = min_size((N + ceil_div(N, 2)) * c->top_k, worst_case);
    return (Capacity){.fan_out = min_size(c->top_k, ep - 1), .received = min_size((ep - 1) * N, rows), .rows = rows};
}

// ---------------------------------------------------------------------------------------------------------------------
// Where a token goes. A destination is a chunk and a rank, numbered chunk * ep + rank.

// A rank that has N tokens to send.
typedef struct {
    int me, ep, experts_per_rank;
    int N, K, fan_out;
} Sender;

static inline Sender sender_of(const Config *c, Group group, size_t N) {
    return (Sender){.me = (int)group.me,
                    .ep = (int)group.size,
                    .experts_per_rank = (int)(c->experts / group.size),
                    .N = (int)N,
                    .K = (int)c->top_k,
                    .fan_out = (int)min_size(c->top_k, group.size - 1)};
}

// Returns where token n goes for one of its experts.
ALSO_IN_KERNELS static inline int destination_of(Sender s, size_t n, int expert) {
    return (int)(n * EXCHANGE_CHUNKS / (size_t)s.N) * s.ep + expert / s.experts_per_rank;
}

// Returns an expert's number among those of a rank, or -1 if it is not one of them.
ALSO_IN_KERNELS static inline int id_on_rank(Sender s, int expert, int rank) {
    return expert >= 0 && expert / s.experts_per_rank == rank ? expert % s.experts_per_rank : -1;
}

// Lists token n's destinations on other ranks, each once, and pads the list with -1 up to the fan-out. A token that is
// only padding has the ids -1, and goes nowhere.
ALSO_IN_KERNELS static inline void token_destinations(int *destinations, const int *ids, Sender s, size_t n) {
    int found = 0;
    for (int k = 0; k < s.K && ids[k] >= 0; k++) {
        const int destination = destination_of(s, n, ids[k]);
        int place = 0;
        while (place < found && destinations[place] != destination) place++;
        if (place == found && destination % s.ep != s.me) destinations[found++] = destination;
    }
    while (found < s.fan_out) destinations[found++] = -1;
}

// ---------------------------------------------------------------------------------------------------------------------
// The passes

// One entry of the matrix of counts: the tokens that a rank sends to a destination, and the rows that they make there.
// For itself it has rows, but sends no tokens.
typedef struct {
    int tokens, rows;
} Traffic;

typedef struct {
    Group group;
    const Traffic *traffic; // (ep, chunks, ep) the matrix of counts, by source and then by destination
    bool ring;
    size_t passes;
} Exchange;

static inline size_t destination_count(size_t ep) { return EXCHANGE_CHUNKS * ep; }

static inline Traffic traffic_between(const Exchange *e, size_t chunk, size_t from, size_t to) {
    return e->traffic[(from * EXCHANGE_CHUNKS + chunk) * e->group.size + to];
}

// All ranks have the same counts, so they all make the same plan.
static inline Exchange exchange_plan(Group group, const Traffic *traffic, Capacity capacity) {
    Exchange e = {.group = group, .traffic = traffic, .ring = false};
    for (size_t to = 0; to < group.size; to++) {
        size_t rows = 0;
        for (size_t from = 0; from < group.size; from++)
            for (size_t chunk = 0; chunk < EXCHANGE_CHUNKS; chunk++)
                rows += (size_t)traffic_between(&e, chunk, from, to).rows;
        e.ring |= rows > capacity.rows;
    }
    e.passes = EXCHANGE_CHUNKS * (e.ring ? group.size - 1 : 1);
    return e;
}

// The first pass is sent at once. Each later one is sent when the one before it has arrived, since two that shared the
// link would both come late. In a ring it must also wait until the experts have finished with that one.
static inline bool follows_arrival(const Exchange *e, size_t pass) { return !e->ring && pass < e->passes; }
static inline bool follows_experts(const Exchange *e, size_t pass) { return e->ring && pass < e->passes; }

static inline size_t chunk_of_pass(size_t pass) { return pass % EXCHANGE_CHUNKS; }

static inline Traffic traffic_in_pass(const Exchange *e, size_t pass, size_t from, size_t to) {
    const size_t distance = (to + e->group.size - from) % e->group.size;
    const bool sends = e->ring ? distance == 1 + pass / EXCHANGE_CHUNKS : distance > 0;
    return sends ? traffic_between(e, chunk_of_pass(pass), from, to) : (Traffic){.tokens = 0, .rows = 0};
}

// Returns how many rows this rank's experts have from its own tokens.
static inline size_t own_row_count(const Exchange *e) {
    size_t rows = 0;
    for (size_t chunk = 0; chunk < EXCHANGE_CHUNKS; chunk++)
        rows += (size_t)traffic_between(e, chunk, e->group.me, e->group.me).rows;
    return rows;
}

// What a rank receives in one pass, and where it keeps that.
typedef struct {
    Slice tokens, rows;
    size_t runs_before; // how many runs of rows, each sorted by expert, lie before these
} Arrival;

static inline Arrival arrival_of(const Exchange *e, size_t pass) {
    Arrival a = {.tokens = {0, 0}, .rows = {0, own_row_count(e)}, .runs_before = 0};
    for (size_t held = e->ring ? pass : 0; held <= pass; held++) {
        a.tokens = (Slice){.first = a.tokens.first + a.tokens.count, .count = 0};
        a.rows = (Slice){.first = a.rows.first + a.rows.count, .count = 0};
        a.runs_before++;
        for (size_t from = 0; from < e->group.size; from++) {
            a.tokens.count += (size_t)traffic_in_pass(e, held, from, e->group.me).tokens;
            a.rows.count += (size_t)traffic_in_pass(e, held, from, e->group.me).rows;
        }
    }
    return a;
}

// ---------------------------------------------------------------------------------------------------------------------
// The messages

// The tokens that one rank dispatches to another in a pass.
typedef struct {
    size_t count;
    size_t in_sent, in_received; // where they start in the first rank's `sent`, and in the second's `received`
} Message;

static inline Message message_of(const Exchange *e, size_t pass, size_t from, size_t to) {
    const size_t ep = e->group.size;
    Message m = {.count = (size_t)traffic_in_pass(e, pass, from, to).tokens, .in_sent = 0, .in_received = 0};
    for (size_t i = 0; i < chunk_of_pass(pass) * ep + to; i++)
        m.in_sent += (size_t)traffic_between(e, i / ep, from, i % ep).tokens;
    for (size_t i = 0; !e->ring && i < pass * ep + from; i++)
        m.in_received += (size_t)traffic_between(e, i / ep, i % ep, to).tokens;
    return m;
}

// DISPATCH copies from `sent` on a token's own rank to `received` on its experts' ranks, and COMBINE copies back.
typedef enum { DISPATCH, COMBINE } Direction;

// One thing that travels with each token, such as x or its gates.
typedef struct {
    void *received, *sent;
    size_t token_bytes;
} Payload;

// This rank's two messages with one peer in one pass: it sends `out` bytes at `from`, and receives `in` bytes at `to`.
typedef struct {
    const char *from;
    char *to;
    size_t out, in;
    size_t lands_at; // how many bytes into the peer's buffer ours belong
} Transfer;

static inline Transfer exchange_transfer(const Exchange *e, size_t pass, size_t peer, Direction direction, Payload p) {
    const Message ours = message_of(e, pass, e->group.me, peer);
    const Message theirs = message_of(e, pass, peer, e->group.me);
    char *our_tokens = (char *)p.sent + ours.in_sent * p.token_bytes;
    char *their_tokens = (char *)p.received + theirs.in_received * p.token_bytes;
    if (direction == DISPATCH)
        return (Transfer){.from = our_tokens,
                          .to = their_tokens,
                          .out = ours.count * p.token_bytes,
                          .in = theirs.count * p.token_bytes,
                          .lands_at = ours.in_received * p.token_bytes};
    return (Transfer){.from = their_tokens,
                      .to = our_tokens,
                      .out = theirs.count * p.token_bytes,
                      .in = ours.count * p.token_bytes,
                      .lands_at = theirs.in_sent * p.token_bytes};
}

// ---------------------------------------------------------------------------------------------------------------------
// Estimates of the traffic, for planning a run

// The chance that a given rank has any of a token's experts, if the router chooses uniformly at random.
static inline double chance_of_a_rank(const Config *c, size_t ep) {
    const size_t elsewhere = c->experts - c->experts / ep;
    double missed = 1;
    for (size_t k = 0; k < c->top_k; k++)
        missed *= (double)(elsewhere - min_size(k, elsewhere)) / (double)(c->experts - k);
    return 1 - missed;
}

// The bytes that a rank sends for each of its tokens in a training step, under such a router.
static inline double exchange_bytes_per_token(const Config *c, size_t ep, bool recompute, size_t channel_bytes) {
    const size_t vector = c->dim * channel_bytes;
    const size_t choices = c->top_k * sizeof(float); // K ids, gates or dgates
    const size_t dispatch = vector + 2 * choices;    // x, with its ids and gates
    const size_t forward = dispatch + vector;        // the output comes back
    const size_t backward = 2 * vector + choices;    // dout goes out, and dx comes back with the dgates
    const size_t layers = moe_layers(c);
    const size_t recomputed_layers = recompute && layers ? layers - 1 : 0;
    const size_t bytes = layers * (forward + backward) + recomputed_layers * dispatch;
    return (double)(ep - 1) * chance_of_a_rank(c, ep) * (double)bytes;
}
