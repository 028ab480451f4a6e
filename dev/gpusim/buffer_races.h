// Finds races on the buffers that ranks copy between: those that a peer may write to, and those that are copied to one.
//
// Each piece of work leaves a record of the range that it read, and of the range that it wrote. Two records of the same
// bytes, one of them a write, must be in an order that streams, events and flags enforce. That does not depend on the
// order in which the simulator happened to run them.
#pragma once
#include "memory.h"
#include "streams.h"

typedef struct {
    Span bytes;
    bool writes;
    const char *name;
    StreamPlace place; // in our streams. For a peer's copy, it is the wait that showed it to have landed.
    pid_t peer;        // set while a peer's copy has had no such wait
    StreamPlace place_at_peer;
} BufferUse;

enum { REMEMBERED_USES = 256 };
typedef struct Watch {
    Allocation *allocation;
    BufferUse uses[REMEMBERED_USES]; // the latest
    size_t count;
    struct Watch *next;
} Watch;

static Watch *watches;

static void watch_allocation(Allocation *a) {
    if (a->watch) return;
    a->watch = allocate(1, sizeof(Watch));
    a->watch->allocation = a;
    a->watch->next = watches;
    watches = a->watch;
    a->touched[false] = a->touched[true] = NOTHING_TOUCHED;
    memory.any_watched = true;
}

static void forget_allocation(Allocation *a) {
    for (Watch **w = &watches; *w; w = &(*w)->next)
        if (*w == a->watch) {
            *w = a->watch->next;
            break;
        }
    free(a->watch);
    a->watch = NULL;
}

static bool comes_before(const BufferUse *earlier, const BufferUse *later, const Clock *known) {
    if (!earlier->peer) return has_passed(known, earlier->place);
    return earlier->peer == later->peer && earlier->place_at_peer.stream == later->place_at_peer.stream;
}

// `known` is all of this process's work that the use is sure to follow.
static void record_use(Watch *w, BufferUse use, const Clock *known) {
    for (const BufferUse *other = w->uses; other < w->uses + min_size(w->count, REMEMBERED_USES); other++) {
        const size_t first = max_size(use.bytes.first, other->bytes.first);
        const size_t end = min_size(use.bytes.end, other->bytes.end);
        if (first >= end || (!use.writes && !other->writes) || comes_before(other, &use, known)) continue;
        const BufferUse *writer = use.writes ? &use : other;
        const BufferUse *second = use.writes ? other : &use;
        stop("a race on bytes %zu to %zu of a buffer of %zu that ranks copy between, which may be %s\n"
             "  written by %.300s\n  %s by %.300s\n  no event or flag orders the two",
             first, end, w->allocation->size,
             second->writes ? "written in either order"
                            : "read before they have landed, or overwritten before they are read",
             writer->name, second->writes ? "written" : "read", second->name);
    }
    w->uses[w->count++ % REMEMBERED_USES] = use;
}

// Records what a piece of our own work has touched.
static void record_uses(const Work *work) {
    for (Watch *w = watches; w; w = w->next) {
        const Span read = w->allocation->touched[false], written = w->allocation->touched[true];
        w->allocation->touched[false] = w->allocation->touched[true] = NOTHING_TOUCHED;
        const Clock known = clock_through(work);
        if (read.end) record_use(w, (BufferUse){.bytes = read, .name = work->name, .place = work->place}, &known);
        if (written.end)
            record_use(w, (BufferUse){.bytes = written, .writes = true, .name = work->name, .place = work->place},
                       &known);
    }
}

// A wait of ours has seen a peer's flag, which that peer wrote after all the work on `peers_clock`.
static void record_landings(pid_t peer, const Clock *peers_clock, StreamPlace wait) {
    for (Watch *w = watches; w; w = w->next)
        for (BufferUse *use = w->uses; use < w->uses + min_size(w->count, REMEMBERED_USES); use++) {
            if (use->peer != peer || !has_passed(peers_clock, use->place_at_peer)) continue;
            use->peer = 0;
            use->place = wait;
        }
}
