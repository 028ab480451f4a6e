// NCCL: collectives, sends and receives. When its turn in the stream comes, a call writes a letter to each rank that it
// involves, and it ends when it has one from each of them. So a send waits for its receive, however small it is.
#pragma once
#include "communicator.h"
#include "floats.h"
#include "memory.h"
#include "planted.h"

typedef enum { ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, ALL_TO_ALL, BROADCAST, SEND, RECEIVE } Verb;
static const char *const verbs[] = {"ncclAllReduce", "ncclReduceScatter", "ncclAllGather", "ncclAlltoAll",
                                    "ncclBroadcast", "ncclSend",          "ncclRecv"};

// What both sides must agree on. It heads each letter.
typedef struct {
    Verb verb;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t op;
    int root;
} Terms;

typedef struct {
    int peer;
    size_t sent, awaited; // the numbers of the two letters
    Bytes letter;
} Link;

typedef struct {
    Terms terms;
    Comm *comm;
    const char *from;
    char *to;
    Link *links;
    size_t link_count;
    bool started, finished;
} Call;

// The calls of one group, which make progress together.
typedef struct Batch {
    Call *calls;
    size_t count;
    Stream *stream;
} Batch;

static struct {
    Batch open;
    size_t depth;
    const Call *stuck; // one that could not finish at its last turn
    int stuck_on;
} nccl;

static Type element_type(ncclDataType_t type) {
    static const Type types[] = {
        [ncclInt8] = {SIGNED, 8, 1},      [ncclUint8] = {UNSIGNED, 8, 1}, [ncclInt32] = {SIGNED, 32, 1},
        [ncclUint32] = {UNSIGNED, 32, 1}, [ncclInt64] = {SIGNED, 64, 1},  [ncclUint64] = {UNSIGNED, 64, 1},
        [ncclFloat16] = {FLOAT, 16, 1},   [ncclFloat32] = {FLOAT, 32, 1}, [ncclFloat64] = {FLOAT, 64, 1},
        [ncclBfloat16] = {BFLOAT, 16, 1}};
    if ((size_t)type >= LENGTH(types)) stop("NCCL: data type %d is not implemented", type);
    return types[type];
}

static size_t piece_size(Terms t) { return t.count * element_type(t.type).bits / 8; }
static Text terms_text(Terms t) {
    return text("%s of %zu elements of type %d (op %d, root %d)", verbs[t.verb], t.count, t.type, t.op, t.root);
}
static Channel outgoing(Verb verb) { return verb == SEND ? PAYLOAD : verb == RECEIVE ? READY : COLLECTIVE; }
static Channel incoming(Verb verb) { return verb == SEND ? READY : verb == RECEIVE ? PAYLOAD : COLLECTIVE; }

// ---------------------------------------------------------------------------------------------------------------------
// Running

static void start_call(Call *c) {
    Terms t = c->terms;
    size_t piece = piece_size(t), others = (size_t)c->comm->ranks - 1;
    bool has_body = t.verb != RECEIVE && (t.verb != BROADCAST || t.root == c->comm->rank),
         sliced = t.verb == REDUCE_SCATTER || t.verb == ALL_TO_ALL;
    for (const Link *l = c->links; l < c->links + c->link_count; l++) {
        Text name = letter_name(c->comm, text("%d", outgoing(t.verb)).s, c->comm->rank, l->sent);
        const char *body = has_body && piece ? c->from + (sliced ? (size_t)l->peer * piece : 0) : NULL;
        publish(letter_path(c->comm->members[l->peer].pid, name.s).s, &t, sizeof t, body, body ? piece : 0);
        if (body && l->peer != c->comm->rank && t.verb != ALL_REDUCE) stats.bytes_sent += piece;
    }
    if (t.verb == ALL_REDUCE) stats.bytes_sent += 2 * piece * others / (others + 1); // what a ring would send
    if (t.verb == SEND) count_exchange(piece, false);
    stats.empty_sends += t.verb == SEND && !piece;
    c->started = true;
}

static uint64_t reduced(uint64_t a, uint64_t b, Type t, ncclRedOp_t op) {
    if (is_float(t)) {
        double x = unpack(a, t), y = unpack(b, t);
        return pack(op == ncclMin ? fmin(x, y) : op == ncclMax ? fmax(x, y) : op == ncclProd ? x * y : x + y, t);
    }
    uint64_t sign = t.kind == SIGNED ? (uint64_t)1 << (t.bits - 1) : 0;
    return op == ncclSum ? a + b : op == ncclProd ? a * b : ((a ^ sign) < (b ^ sign)) == (op == ncclMin) ? a : b;
}

// A reduction rounds to the data's type at every rank, and starts at one that the seed picks.
static void finish_call(const Call *c) {
    Terms t = c->terms;
    size_t piece = piece_size(t), ranks = c->link_count, size = element_type(t.type).bits / 8;
    for (size_t i = 0; piece && t.verb != SEND && i < ranks; i++) {
        size_t rank = (i + card.seed) % ranks;
        const char *body = c->links[rank].letter.at + sizeof t;
        if (t.verb == ALL_GATHER || t.verb == ALL_TO_ALL) memcpy(c->to + rank * piece, body, piece);
        else if (t.verb == BROADCAST ? rank == (size_t)t.root : i == 0) memcpy(c->to, body, piece);
        else
            for (size_t at = 0; t.verb != BROADCAST && at < piece; at += size) {
                uint64_t a = 0, b = 0;
                memcpy(&a, c->to + at, size);
                memcpy(&b, body + at, size);
                memcpy(c->to + at, &(uint64_t){reduced(a, b, element_type(t.type), t.op)}, size);
            }
    }
    for (size_t at = 0; t.op == ncclAvg && at < piece; at += size) {
        uint64_t sum = 0;
        memcpy(&sum, c->to + at, size);
        memcpy(c->to + at, &(uint64_t){pack(unpack(sum, element_type(t.type)) / (double)ranks, element_type(t.type))},
               size);
    }
}

// Returns whether all of its letters are here.
static bool receive_letters(Call *c) {
    bool all = true;
    for (Link *l = c->links; l < c->links + c->link_count; l++) {
        if (l->letter.at) continue;
        const Member *peer = &c->comm->members[l->peer];
        bool alive = is_alive(peer->pid);
        l->letter = collect(letter_name(c->comm, text("%d", incoming(c->terms.verb)).s, l->peer, l->awaited).s);
        if (!l->letter.at) {
            if (!alive) complain(c->comm, ncclRemoteError, text("rank %d is gone", peer->name));
            all = false;
            nccl.stuck = c;
            nccl.stuck_on = peer->name;
            continue;
        }
        Terms ours = c->terms, theirs;
        memcpy(&theirs, l->letter.at, sizeof theirs);
        if ((ours.verb < SEND && ours.verb != theirs.verb) || ours.count != theirs.count || ours.type != theirs.type ||
            ours.op != theirs.op || ours.root != theirs.root)
            stop("NCCL: mismatch: rank %d has %s where rank %d has %s", stats.rank, terms_text(ours).s, peer->name,
                 terms_text(theirs).s);
    }
    return all;
}

// A program that polls may notice a dead rank and abort. One that blocks never would.
static void wait_for_ranks(bool polling) {
    const Call *c = nccl.stuck;
    Text what = text("rank %d waits for rank %d in %s", stats.rank, nccl.stuck_on, terms_text(c->terms).s);
    if (c->comm->error && !polling)
        stop("NCCL: deadlock: %s, but a rank is gone, and the host is blocked; poll, and ask ncclCommGetAsyncError",
             what.s);
    if (everyone_is_stuck()) stop("NCCL: deadlock: every rank is waiting; %s", what.s);
}

static Outcome run_batch(void *task) {
    Batch *b = task;
    uint64_t progress = mail.status->progress;
    bool all = true;
    for (Call *c = b->calls; c < b->calls + b->count; c++)
        if (!c->started && !c->comm->aborted) start_call(c);
    for (Call *c = b->calls; c < b->calls + b->count; c++) {
        if (!c->finished && !c->comm->aborted && receive_letters(c)) {
            finish_call(c);
            c->finished = true;
        }
        all &= c->finished || c->comm->aborted;
    }
    streams.when_blocked = wait_for_ranks;
    if (!all) return mail.status->progress == progress ? BLOCKED : MOVED;
    for (Call *c = b->calls; c < b->calls + b->count; free(c++->links))
        for (size_t i = 0; i < c->link_count; i++) free(c->links[i].letter.at);
    stats_of("NCCL")->launches++;
    stats_of("NCCL")->blocks += (size_t)b->calls->comm->max_ctas;
    free(b->calls);
    return DONE;
}

// ---------------------------------------------------------------------------------------------------------------------
// Issuing

// Work on one communicator runs in the order of its calls. On two, it may deadlock a card unless the streams order it.
static void enqueue_batch(Batch *b) {
    Clock *clock = stream_clock(b->stream);
    bool implicit = equal(environment("NCCL_LAUNCH_ORDER_IMPLICIT", "0"), "1");
    for (size_t i = 0; i < b->count; i++) join(clock, &b->calls[i].comm->last_work);
    for (const Comm *other = communicators; other; other = other->next) {
        if (other->device != b->stream->device || other->aborted) continue;
        if (implicit) join(clock, &other->last_work);
        if (!covers(clock, &other->last_work))
            stop("NCCL: %s is not ordered after earlier work on another communicator; use one stream, or an event",
                 verbs[b->calls->terms.verb]);
    }
    enqueue(b->stream, "NCCL", run_batch, b);
    for (size_t i = 0; i < b->count; i++) {
        b->calls[i].comm->last_work = *clock;
        b->calls[i].comm->deferred = NULL;
    }
    mail.status->progress++;
}

ncclResult_t ncclGroupStart(void) { return nccl.depth++, ncclSuccess; }

// A non-blocking communicator's work is not in its stream until ncclCommGetAsyncError has said so.
ncclResult_t ncclGroupEnd(void) {
    HOLD_CARD();
    if (!nccl.depth) stop("ncclGroupEnd: no group was started");
    if (--nccl.depth || !nccl.open.count) return ncclSuccess;
    Batch *b = memcpy(allocate(1, sizeof *b), &nccl.open, sizeof *b);
    nccl.open = (Batch){0};
    bool blocking = b->calls->comm->blocking;
    for (size_t i = 0; i < b->count; i++) {
        if (b->calls[i].comm->blocking != blocking)
            stop("ncclGroupEnd: a group cannot have both blocking and non-blocking communicators");
        b->calls[i].comm->deferred = b;
    }
    if (blocking) enqueue_batch(b);
    return blocking ? ncclSuccess : ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    HOLD_CARD();
    enter(__func__);
    if (!comm || comm->destroyed) stop("ncclCommGetAsyncError: the communicator was destroyed, or never made");
    if (comm->deferred) enqueue_batch(comm->deferred);
    *asyncError = comm->joining_child ? continue_splitting(comm) : continue_joining(comm);
    return ncclSuccess;
}

// The buffers may overlap only as NCCL's in-place forms do.
static void find_buffers(Call *c, const void *from, void *to) {
    Verb verb = c->terms.verb;
    size_t piece = piece_size(c->terms), all = piece * (size_t)c->comm->ranks, own = piece * (size_t)c->comm->rank;
    size_t sent = verb == RECEIVE || (verb == BROADCAST && c->terms.root != c->comm->rank) ? 0
                  : verb == REDUCE_SCATTER || verb == ALL_TO_ALL                           ? all
                                                                                           : piece;
    size_t received = verb == SEND                               ? 0
                      : verb == ALL_GATHER || verb == ALL_TO_ALL ? all
                                                                 : piece,
           alignment = element_type(c->terms.type).bits / 8;
    c->from = checked_bytes(verbs[verb], from, sent, alignment, c->comm->device);
    c->to = checked_bytes(verbs[verb], to, received, alignment, c->comm->device);
    bool in_place = verb != ALL_TO_ALL && (uintptr_t)from + (verb == REDUCE_SCATTER ? own : 0) ==
                                              (uintptr_t)to + (verb == ALL_GATHER ? own : 0);
    if (overlap(from, sent, to, received) && !in_place)
        stop("%s: the buffers overlap, but not as the in-place form has them", verbs[verb]);
}

// `other` is the peer or the root. A collective of nothing is dropped, but a send of nothing still needs its receive.
static ncclResult_t issue(Terms terms, const void *from, void *to, int other, Comm *comm, cudaStream_t stream) {
    HOLD_CARD();
    const char *verb = verbs[terms.verb];
    if (comm_of(comm, verb)->error) return comm->error;
    inject_death();
    Stream *s = stream_of(stream, verb);
    if (other < 0 || other >= comm->ranks) stop("%s: there is no rank %d of %d", verb, other, comm->ranks);
    if (terms.op > (is_float(element_type(terms.type)) ? ncclAvg : ncclMin))
        stop("%s: reduction %d is not implemented", verb, terms.op);
    if (s->device != comm->device)
        stop("%s: the stream is of device %d, and the communicator of %d", verb, s->device, comm->device);
    if (nccl.open.count && nccl.open.stream != s) stop("%s: a group over several streams is not implemented", verb);
    if (terms.verb < SEND && !terms.count) return ncclSuccess;

    ncclGroupStart();
    Call *c = APPEND(nccl.open.calls, nccl.open.count);
    *c = (Call){terms, comm, .link_count = terms.verb < SEND ? (size_t)comm->ranks : 1};
    find_buffers(c, from, to);
    c->links = allocate(c->link_count, sizeof *c->links);
    for (size_t i = 0; i < c->link_count; i++) {
        int peer = terms.verb < SEND ? (int)i : other;
        c->links[i] = (Link){peer, comm->letters[peer][outgoing(terms.verb)][0]++,
                             comm->letters[peer][incoming(terms.verb)][1]++};
    }
    nccl.open.stream = s;
    return ncclGroupEnd();
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    return issue((Terms){ALL_REDUCE, count, datatype, op}, sendbuff, recvbuff, 0, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount, ncclDataType_t datatype,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    return issue((Terms){REDUCE_SCATTER, recvcount, datatype, op}, sendbuff, recvbuff, 0, comm, stream);
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream) {
    return issue((Terms){ALL_GATHER, sendcount, datatype}, sendbuff, recvbuff, 0, comm, stream);
}

ncclResult_t ncclAlltoAll(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, ncclComm_t comm,
                          cudaStream_t stream) {
    return issue((Terms){ALL_TO_ALL, count, datatype}, sendbuff, recvbuff, 0, comm, stream);
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, int root,
                           ncclComm_t comm, cudaStream_t stream) {
    return issue((Terms){BROADCAST, count, datatype, .root = root}, sendbuff, recvbuff, root, comm, stream);
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return issue((Terms){SEND, count, datatype}, sendbuff, NULL, peer, comm, stream);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return issue((Terms){RECEIVE, count, datatype}, NULL, recvbuff, peer, comm, stream);
}
