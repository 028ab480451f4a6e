// Races on shared memory. Two uses of a byte by different threads, one of them a write, must have a barrier between
// them that both threads took part in, whatever order they happened to run in here. Lanes of one warp are no exception.
//
// Each byte remembers its last write and two reads, which are of different warps if it can. An agent's use is stamped
// with a time that only the wait for it makes known, so asynchronous work races by the same rule.
#pragma once
#include "warp.h"

typedef enum { READ, WRITE, WRITE_SAME, ATOMIC_READ, ATOMIC_WRITE, COPY_STARTS, COPY_LANDS, ASYNC_READ } Action;

static inline bool happened_before(Use use, const Warp *w, size_t lane) {
    size_t warp = use.thread / WARP, other = use.thread % WARP;
    if (!use.time) return true;
    if (warp != w->index) return use.time <= w->clock.of[warp];
    return other == lane || use.time <= w->all_met || use.time <= w->met[lane][other];
}

static inline Use own_use(const Warp *w, size_t lane, unsigned kind, size_t pc) {
    return (Use){w->clock.of[w->index], (uint32_t)pc, (uint16_t)(w->index * WARP + lane), kind};
}

static inline Use agent_use(size_t agent, uint32_t time, size_t pc) {
    return (Use){time, (uint32_t)pc, (uint16_t)(agent * WARP), ORDINARY};
}

static inline bool by_agent(Use use) { return use.thread >= MAX_WARPS * WARP; }

static uint32_t new_agent(Warp *w) {
    if (FIRST_COPYING_AGENT + w->block->agents == MAX_AGENTS)
        fault(w, first_lane(w->active),
              "so many mbarriers with copies, and threads with TMA stores, are not implemented");
    return FIRST_COPYING_AGENT + w->block->agents++;
}

static Text user_text(const Launch *launch, Use use) {
    return text("%s at %s", thread_text(launch, use.thread).s, place_text(&launch->kernel->code[use.pc]).s);
}

static void report_race(const Warp *w, size_t lane, size_t byte, const char *ours, const char *theirs, Use use) {
    const Instruction *in = &w->block->launch->kernel->code[use.pc];
    const char *work = starts_with(in->name, "wgmma") ? "wgmma" : strstr(in->name, "bulk") ? "TMA copy" : "cp.async";
    Text other = user_text(w->block->launch, use);
    if (use.kind == IN_FLIGHT)
        fault(w, lane, "shared memory at %#zx is %s while a %s to it has not been waited for, by %s", byte, ours, work,
              other.s);
    if (by_agent(use))
        fault(w, lane,
              "race: shared memory at %#zx is %s, and is %s by a %s that this thread cannot know to be done, at %s",
              byte, ours, theirs, work, place_text(in).s);
    fault(w, lane, "race: shared memory at %#zx is %s, with no %s since it was %s by %s", byte, ours,
          use.thread / WARP == w->index ? "__syncwarp" : "barrier", theirs, other.s);
}

// Agents see a thread's store only after that thread's proxy fence, which must itself come before.
static void check_proxy_fence(const Warp *w, size_t lane, size_t byte, Use write) {
    const Warp *writer = &w->block->warps[write.thread / WARP];
    for (size_t i = writer->proxy_fence_count; i-- > 0 && writer->proxy_fences[i].time >= write.time;) {
        ProxyFence fence = writer->proxy_fences[i];
        if (fence.lanes >> write.thread % WARP & 1 && happened_before((Use){fence.time, 0, write.thread}, w, lane))
            return;
    }
    fault(
        w, lane,
        "shared memory at %#zx is read asynchronously, with no fence.proxy.async before the barrier by its writer, %s",
        byte, user_text(w->block->launch, write).s);
}

static void run_proxy_fence(Warp *w, const Instruction *in, Mask lanes) {
    (void)in;
    *APPEND(w->proxy_fences, w->proxy_fence_count) = (ProxyFence){w->clock.of[w->index]++, lanes};
}

static inline void track(Shadow *s, const Warp *w, size_t lane, size_t byte, Action action, Use use) {
    // Threads may store one value at once. The first is the writer, and the others must, like readers, come before the
    // next.
    bool ordered = happened_before(s->write, w, lane), echo = action == WRITE_SAME && !ordered;
    bool reads = action == READ || action == ATOMIC_READ || action == ASYNC_READ || echo;
    if (action != COPY_LANDS) {
        if (s->write.kind == IN_FLIGHT || !(ordered || echo || (use.kind == ATOMIC && s->write.kind == ATOMIC)))
            report_race(w, lane, byte, reads && !echo ? "read" : "written", "written", s->write);
        for (size_t i = 0; !reads && i < 2; i++)
            if (!happened_before(s->reads[i], w, lane) && !(use.kind == ATOMIC && s->reads[i].kind == ATOMIC))
                report_race(w, lane, byte, "written", s->reads[i].kind == ECHO ? "written" : "read", s->reads[i]);
    }
    if (action == ASYNC_READ && s->write.time && !by_agent(s->write)) check_proxy_fence(w, lane, byte, s->write);
    if (echo) use.kind = ECHO;
    if (!reads) s->write = use;
    else if (s->reads[0].thread == use.thread || happened_before(s->reads[0], w, lane)) s->reads[0] = use;
    else if (s->reads[1].thread == use.thread || happened_before(s->reads[1], w, lane) ||
             s->reads[0].thread / WARP == s->reads[1].thread / WARP)
        s->reads[1] = use;
}

// A word has one record until somebody uses a part of it.
static inline void use_shared_as(Warp *w, size_t lane, size_t address, size_t size, Action action, Use use) {
    Block *b = w->block;
    size_t words = b->shared_size / 4;
    for (size_t at = address; at < address + size;) {
        Shadow *word = &b->shadow[at / 4];
        for (size_t i = 1; size < 4 && !word->split && i < 4; i++) word[i * words] = *word;
        word->split |= size < 4;
        track(word + at % 4 * words, w, lane, at, action, use);
        at += word->split ? 1 : 4;
    }
}

static inline void use_shared(Warp *w, size_t lane, size_t address, size_t size, Action action, size_t pc) {
    unsigned kind = action == COPY_STARTS                             ? IN_FLIGHT
                    : action == ATOMIC_READ || action == ATOMIC_WRITE ? ATOMIC
                                                                      : ORDINARY;
    use_shared_as(w, lane, address, size, action, own_use(w, lane, kind, pc));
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
    for (size_t i = 0; i < MAX_AGENTS; i++) c->of[i] = c->of[i] > other->of[i] ? c->of[i] : other->of[i];
}
