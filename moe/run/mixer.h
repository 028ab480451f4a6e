// Decides which source of a mixture each sequence comes from. With a single source, there is nothing to decide.
//
// The rule is that of Tijdeman, "The chairman assignment problem" (1980). A source's lag is its share of all sequences
// so far, less those that it has given. Of the sources that lag by at least a margin, the one goes next whose lag would
// soonest pass 1 - margin. With k sources and a margin of 1 / (2k - 2), no lag ever does, in either direction. So every
// prefix of the run has each source's share to within one sequence. Taking the greatest lag would not ensure that.
#pragma once
#include "moe/base/flags.h"

typedef struct {
    uint64_t parts;  // its share is parts / whole
    size_t mixed;    // the sequences that it has given since the shares were set
    size_t position; // and those in the whole run
} MixedSource;

// Every rank has the same mixer, and goes through the sequences of all ranks with it.
typedef struct {
    MixedSource sources[MAX_WEIGHTED_PATHS];
    size_t count;
    size_t active;          // how many of the sources have a share above 0
    uint64_t whole;         // the sum of their parts
    size_t mixed, position; // as for a source. The position also counts sources that the run no longer has.
} Mixer;

// Shares become whole numbers, so that lags are exact however long the run is, and the same on every machine.
static void mixer_add(Mixer *m, double share, size_t mixed, size_t position) {
    const uint64_t parts = (uint64_t)ceil(ldexp(share, 52));
    m->sources[m->count++] = (MixedSource){.parts = parts, .mixed = mixed, .position = position};
    m->active += parts > 0;
    m->whole += parts;
    m->mixed += mixed;
}

// Returns the lag that a source will have after the next sequence, unless it gives that one. Both products may wrap
// around, but their difference is small, and so comes out right.
static double lag_of(const Mixer *m, const MixedSource *s) {
    return (double)(int64_t)(s->parts * (m->mixed + 1) - s->mixed * m->whole) / (double)m->whole;
}

// Those lags add up to 1, so some source has the margin. Of two with the same deadline, the first goes next.
static size_t next_source(const Mixer *m) {
    const double margin = 1 / (double)(2 * max_size(m->active, 2) - 2);
    size_t next = 0;
    double soonest = INFINITY;
    for (size_t i = 0; i < m->count; i++) {
        const MixedSource *s = &m->sources[i];
        const double lag = lag_of(m, s);
        if (lag < margin) continue;
        const double deadline = (1 - margin - lag) / (double)s->parts;
        if (deadline >= soonest) continue;
        next = i;
        soonest = deadline;
    }
    return next;
}

// Consecutive sequences of one source.
typedef struct {
    size_t source;
    size_t position; // the sequences that it has given before these, over all its epochs
    size_t count;
} Draw;

// Takes the next sequences for as long as they come from one source, up to `most` of them.
static Draw draw_sequences(Mixer *m, size_t most) {
    const size_t source = next_source(m);
    Draw draw = {.source = source, .position = m->sources[source].position};
    do {
        m->sources[source].mixed++;
        m->sources[source].position++;
        m->mixed++;
        m->position++;
        draw.count++;
    } while (draw.count < most && next_source(m) == source);
    return draw;
}

static void skip_to(Mixer *m, size_t position) {
    assert(m->position <= position);
    while (m->position < position) draw_sequences(m, position - m->position);
}
