// Races on shared memory. Two uses of a byte by different threads, one of them a write, must have a barrier between
// them that both threads took part in, whatever order they happened to run in here. Lanes of one warp are no exception.
//
// Each byte remembers its last write and two reads, which are of different warps if it can.
#pragma once
#include "warp.h"

typedef enum { READ, WRITE, WRITE_SAME, ATOMIC_READ, ATOMIC_WRITE, COPY_STARTS, COPY_LANDS } Action;

static inline bool happened_before(Use use, const Warp *w, size_t lane) {
    size_t warp = use.thread / WARP, other = use.thread % WARP;
    if (!use.time) return true;
    if (warp != w->index) return use.time <= w->clock.of[warp];
    return other == lane || use.time <= w->all_met || use.time <= w->met[lane][other];
}

static void report_race(const Warp *w, size_t lane, size_t byte, const char *ours, const char *theirs, Use use) {
    const Launch *launch = w->block->launch;
    Text other = text("%s at %s", thread_text(launch, use.thread).s, place_text(&launch->kernel->code[use.pc]).s);
    if (use.kind == IN_FLIGHT)
        fault(w, lane, "shared memory at %#zx is %s while a cp.async to it has not been waited for, by %s", byte, ours,
              other.s);
    fault(w, lane, "race: shared memory at %#zx is %s, with no %s since it was %s by %s", byte, ours,
          use.thread / WARP == w->index ? "__syncwarp" : "barrier", theirs, other.s);
}

static inline void track(Shadow *s, const Warp *w, size_t lane, size_t byte, Action action, Use use) {
    // Threads may store one value at once. The first is the writer, and the others must, like readers, come before the
    // next.
    bool ordered = happened_before(s->write, w, lane), echo = action == WRITE_SAME && !ordered;
    bool reads = action == READ || action == ATOMIC_READ || echo;
    if (action != COPY_LANDS) {
        if (s->write.kind == IN_FLIGHT || !(ordered || echo || (use.kind == ATOMIC && s->write.kind == ATOMIC)))
            report_race(w, lane, byte, reads && !echo ? "read" : "written", "written", s->write);
        for (size_t i = 0; !reads && i < 2; i++)
            if (!happened_before(s->reads[i], w, lane) && !(use.kind == ATOMIC && s->reads[i].kind == ATOMIC))
                report_race(w, lane, byte, "written", s->reads[i].kind == ECHO ? "written" : "read", s->reads[i]);
    }
    if (echo) use.kind = ECHO;
    if (!reads) s->write = use;
    else if (happened_before(s->reads[0], w, lane)) s->reads[0] = use;
    else if (happened_before(s->reads[1], w, lane) || s->reads[0].thread / WARP == s->reads[1].thread / WARP)
        s->reads[1] = use;
}

// A word has one record until somebody uses a part of it.
static inline void use_shared(Warp *w, size_t lane, size_t address, size_t size, Action action, size_t pc) {
    Block *b = w->block;
    size_t words = b->shared_size / 4;
    Use use = {w->clock.of[w->index], (uint32_t)pc, (uint16_t)(w->index * WARP + lane),
               action == COPY_STARTS                             ? IN_FLIGHT
               : action == ATOMIC_READ || action == ATOMIC_WRITE ? ATOMIC
                                                                 : ORDINARY};
    for (size_t at = address; at < address + size;) {
        Shadow *word = &b->shadow[at / 4];
        for (size_t i = 1; size < 4 && !word->split && i < 4; i++) word[i * words] = *word;
        word->split |= size < 4;
        track(word + at % 4 * words, w, lane, at, action, use);
        at += word->split ? 1 : 4;
    }
}

// These lanes now know what each of them has done, and has learned from others.
static void lanes_meet(Warp *w, Mask lanes) {
    uint32_t time = w->clock.of[w->index]++, known[WARP] = {0};
    if (lanes == w->live) {
        w->all_met = time;
        return;
    }
    FOR_LANES(lane, lanes) {
        for (size_t i = 0; i < WARP; i++) known[i] = known[i] > w->met[lane][i] ? known[i] : w->met[lane][i];
        known[lane] = time;
    }
    FOR_LANES(lane, lanes) memcpy(w->met[lane], known, sizeof known);
}

static void join_warp_clock(WarpClock *c, const WarpClock *other) {
    for (size_t i = 0; i < MAX_WARPS; i++) c->of[i] = c->of[i] > other->of[i] ? c->of[i] : other->of[i];
}
