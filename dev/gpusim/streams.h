// Streams and events. Work is queued, and runs as late as it can, in an order that is legal but unkind.
//
// A clock says how many operations of each stream come before something. That is all the ordering there is: an
// operation may run once the operations on its clock have.
#pragma once
#include "card.h"
#include <signal.h>

enum { MAX_STREAMS = 128 };
typedef struct {
    uint32_t of[MAX_STREAMS];
} Clock;

typedef enum { DONE, MOVED, BLOCKED } Outcome; // only work that waits for other processes can be left undone

// Where a piece of work is. The first in its stream has the number 1.
typedef struct {
    uint32_t stream, number;
} StreamPlace;

typedef struct Work {
    const char *name;
    StreamPlace place;
    Outcome (*run)(void *task);
    void *task; // freed when done
    Clock after;
    size_t issued;
    struct Work *next;
} Work;

struct CUstream_st {
    Clock clock; // of its latest work, that included
    Work *first, *last;
    int device;
    double planted_ms; // the sum of its work's planted times
    bool blocking, legacy, destroyed, polled;
};
typedef struct CUstream_st Stream;

struct CUevent_st {
    Clock clock;
    int device;
    double planted_ms; // its stream's, when it was recorded
    bool recorded, timing, destroyed, polled;
};

static struct {
    Stream all[MAX_STREAMS], *legacy[MAX_GPUS];
    size_t count, issued;
    Clock done, host; // what has run, and what the host knows to have run
    uint64_t turn;    // draws the order; new for each wait
    size_t synchronizations;
    void (*when_blocked)(bool polling); // set by the work that is
    const Work *running;
} streams;

static void join(Clock *c, const Clock *other) {
    for (size_t i = 0; i < streams.count; i++) c->of[i] = c->of[i] > other->of[i] ? c->of[i] : other->of[i];
}

static bool has_passed(const Clock *c, StreamPlace place) { return c->of[place.stream] >= place.number; }

static Clock clock_through(const Work *work) {
    Clock c = work->after;
    c.of[work->place.stream] = work->place.number;
    return c;
}

static Outcome run_work(Work *work);

static bool covers(const Clock *c, const Clock *other) {
    for (size_t i = 0; i < streams.count; i++)
        if (c->of[i] < other->of[i]) return false;
    return true;
}

static Stream *new_stream(bool blocking) {
    Stream *s = streams.all + streams.count;
    if (streams.count < MAX_STREAMS) streams.count++;
    else
        for (s = streams.all; !s->destroyed || s->first; s++)
            if (s == streams.all + MAX_STREAMS - 1)
                stop("more than %d streams at once are not implemented", MAX_STREAMS);
    *s = (Stream){s->clock, .device = card.current, .blocking = blocking};
    return s;
}

static Stream *stream_of(cudaStream_t handle, const char *function) {
    if (handle == cudaStreamPerThread) stop("%s: cudaStreamPerThread is not implemented", function);
    if (!handle || handle == cudaStreamLegacy) {
        Stream **legacy = &streams.legacy[card.current];
        if (!*legacy) (*legacy = new_stream(true))->legacy = true;
        return *legacy;
    }
    if (handle < streams.all || handle >= streams.all + streams.count || handle->destroyed)
        stop("%s: the stream was destroyed, or never created", function);
    return handle;
}

// What new work in a stream must follow. The legacy stream and the blocking streams of a device wait for each other.
static Clock *stream_clock(Stream *s) {
    join(&s->clock, &streams.host);
    for (const Stream *other = streams.all; other < streams.all + streams.count; other++)
        if (other->device == s->device && s->blocking && other->blocking && (s->legacy || other->legacy))
            join(&s->clock, &other->clock);
    return &s->clock;
}

// The most urgent stream runs as far ahead as its events allow. Under seed 0 that is the one with the newest work, and
// under 1 and 2 the first and the last to be created, so that of any two each gets ahead of the other. Later seeds rank
// them afresh for each wait, and half the time leave alone what the host is not waiting for.
static uint64_t urgency(size_t stream, const Clock *wanted) {
    const Work *work = streams.all[stream].first;
    if (!work || !covers(&streams.done, &work->after)) return 0;
    if (card.seed == 0) return streams.all[stream].last->issued + 1;
    if (card.seed <= 2) return card.seed == 1 ? MAX_STREAMS - stream : stream + 1;
    bool needed = !wanted || streams.done.of[stream] < wanted->of[stream];
    return (random_bits(streams.turn, stream) >> 2) + 1 + (needed && streams.turn % 2 ? (uint64_t)1 << 62 : 0);
}

// Returns false if nothing can move.
static bool advance(const Clock *wanted) {
    bool blocked[MAX_STREAMS] = {0};
    for (;;) {
        size_t best = 0;
        uint64_t highest = 0;
        for (size_t i = 0; i < streams.count; i++)
            if (!blocked[i] && urgency(i, wanted) > highest) highest = urgency(best = i, wanted);
        if (!highest) return false;
        Work *work = streams.all[best].first;
        Outcome outcome = run_work(work);
        blocked[best] = true;
        if (outcome == DONE) {
            streams.all[best].first = work->next;
            streams.done.of[best]++;
            free(work->task);
            free(work);
        }
        if (outcome != BLOCKED) return true;
    }
}

// A host that stays away may be waiting for its work in some other way: on a pinned flag, or for a rank that needs it.
static void *run_when_left_alone(void *unused) {
    const double patience = 0.5; // seconds
    for (bool moved = false;; usleep(moved ? 0 : 5000)) {
        pthread_mutex_lock(&card.lock);
        moved = now() - card.last_call > patience && advance(NULL);
        pthread_mutex_unlock(&card.lock);
    }
    return unused;
}

static void start_background(void) {
    sigset_t all, before; // the program's signals must keep coming to its own thread
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&(pthread_t){0}, NULL, run_when_left_alone, NULL)) stop("cannot start a thread");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void enqueue(Stream *s, const char *name, Outcome (*run)(void *), void *task) {
    if (!streams.issued) start_background();
    Work *work = allocate(1, sizeof *work);
    *work = (Work){.name = name, .run = run, .task = task, .after = *stream_clock(s), .issued = streams.issued++};
    work->place = (StreamPlace){.stream = (uint32_t)(s - streams.all), .number = ++s->clock.of[s - streams.all]};
    *(s->first ? &s->last->next : &s->first) = work;
    s->last = work;
}

// Runs work until the clock is reached. A poll gives up when only other processes can help.
static bool reach(const Clock *wanted, bool polling) {
    streams.turn = draw();
    while (!covers(&streams.done, wanted)) {
        if (advance(wanted)) continue;
        streams.when_blocked(polling);
        if (polling) return false;
    }
    join(&streams.host, wanted);
    return true;
}

static void synchronize(const Clock *wanted) {
    streams.synchronizations++;
    reach(wanted, false);
}

static void synchronize_device(int device) {
    Clock all = {0};
    for (const Stream *s = streams.all; s < streams.all + streams.count; s++)
        if (s->device == device || device < 0) join(&all, &s->clock);
    synchronize(&all);
}

// The first query of a stream or event finds nothing done, and those after it wait. Together they count as one
// synchronisation.
static cudaError_t query(const Clock *wanted, bool *polled) {
    bool finished = covers(&streams.host, wanted) || (*polled && reach(wanted, true));
    streams.synchronizations += !finished && !*polled;
    *polled = !finished;
    return finished ? cudaSuccess : cudaErrorNotReady;
}
