// The state of a running block and its warps.
#pragma once
#include "memory.h"
#include "ptx.h"
#include "stats.h"
#include "tensor_map.h"

#define FOR_LANES(lane, mask) \
    for (Mask rest = (mask), (lane); rest && ((lane) = (Mask)__builtin_ctz(rest), true); rest &= rest - 1)
#define POISON_BITS UINT64_MAX

typedef struct {
    const Kernel *kernel;
    unsigned grid[3], block[3];
    size_t dynamic_shared;
    int device;
    uint64_t key; // for its order of blocks and warps
    _Alignas(16) char params[];
} Launch;

// One thread's use of a byte of shared memory. A time of 0 means none.
typedef struct {
    uint32_t time, pc;
    uint16_t thread;
    enum __attribute__((packed)) { ORDINARY, ATOMIC, IN_FLIGHT, ECHO } kind;
} Use;

typedef struct {
    Use write, reads[2];
    bool split; // in a word's first byte: its other three have records of their own
} Shadow;

// Asynchronous work is done by agents, which count as further warps: each warpgroup's tensor cores, and then as they
// are needed, one for the copies that land on an mbarrier and one for a thread's TMA stores.
enum { FIRST_COPYING_AGENT = MAX_WARPS + MAX_WARPS / 4, MAX_AGENTS = 160 };

// The accesses of warp or agent w, up to time of[w], are known to have happened.
typedef struct {
    uint32_t of[MAX_AGENTS];
} WarpClock;

typedef struct {
    Mask arrived;
    size_t threads;       // that it waits for, or 0 for all
    size_t voters, votes; // of bar.red
    WarpClock clock;
} Barrier;

typedef struct {
    const char *from;
    uint32_t to, size, filled, lane, group, pc;
    uint32_t mbarrier; // that it will arrive at, or 0
} AsyncCopy;

// A TMA copy in flight.
typedef struct {
    TensorMap map;
    int32_t corner[MAX_RANK];
    uint32_t shared, thread, pc;
    uint32_t mbarrier, group; // of a load, and of a store
    char *read;               // a store's bytes, once it has read them
} Box;

typedef struct {
    uint32_t address, count;
    uint32_t arrivals, copy_arrivals; // that this phase is owed, and those of them that cp.asyncs will make
    int64_t bytes;                    // that it is owed
    uint32_t phases, agent;
    bool asked;                 // somebody has tried to wait when only copies were missing
    WarpClock gathering, ended; // what this phase's arrivals knew, and the last one's
} Mbarrier;

// A register that a wgmma sums into: that wgmma's group, and how many fences had run when anything else last used it.
typedef struct {
    uint32_t group, used_after_fence;
} Sum;

typedef struct {
    uint32_t time;
    Mask lanes;
} ProxyFence;

enum { RUNNING = -1, BARRIERS = 16, FOR_WARPGROUP, FOR_REGISTERS };

typedef struct {
    const Launch *launch;
    unsigned index[3];
    Warp *warps;
    size_t warp_count;
    Mask live; // warps that have not exited
    Barrier barriers[BARRIERS];
    char *shared;
    Shadow *shadow; // by byte in a word, and then by word
    size_t shared_size;
    Counts *counts;       // by instruction
    bool counts_accesses; // only GPUSIM_STATS needs those, and they are slow to count

    Mbarrier *mbarriers;
    Box *loads, *stores;
    size_t mbarrier_count, load_count, store_count, spare_registers;
    uint32_t agents, landings;
} Block;

// Each lane has a pc of its own. Those at the lowest one are active and run together, which brings them back in step.
struct Warp {
    Block *block;
    size_t index;
    Row *rows;
    char *local;

    const Instruction *in; // the one being run
    size_t pc, nearest;    // of the active lanes, and the lowest of the ready ones
    size_t lane_pc[WARP];  // of the others
    Mask live, active, ready, waiting, spinning;
    int barrier; // that it is blocked at, or what else it waits for, or RUNNING

    size_t loops, watched_pc; // to notice a loop that changes nothing
    uint64_t watched_state;
    bool cycling; // its latest round did change nothing

    WarpClock clock;
    uint32_t all_met, met[WARP][WARP]; // this warp's time when its lanes, all or in pairs, last synchronised

    AsyncCopy *copies;
    size_t copy_count, copy_room;
    uint32_t groups[WARP]; // of copies that each lane has committed

    uint32_t refused, stuck_at; // the mbarrier that has just told it no, and that which last made it give way; or 0
    uint32_t store_groups[WARP], store_agent[WARP];
    ProxyFence *proxy_fences;
    size_t proxy_fence_count, registers;
    Sum *sums;                    // by row
    uint64_t path;                // a digest of the warpgroup instructions that it has run,
    const Instruction *last_step; // and the latest
    uint32_t product_fences, product_groups, products_done;
};

static inline uint64_t *row_of(const Warp *w, const Instruction *in, size_t operand, size_t element) {
    return w->rows[in->op[operand].rows[element]];
}

static inline Counts *counts_of(const Warp *w) { return &w->block->counts[w->in - w->block->launch->kernel->code]; }

// The lanes in which a predicate is true.
static inline Mask true_lanes(const Warp *w, const Operand *predicate) {
    Mask mask = 0;
    for (unsigned lane = 0; lane < WARP; lane++) mask |= (Mask)(w->rows[predicate->rows[0]][lane] & 1) << lane;
    return predicate->negated ? ~mask : mask;
}

static inline uint64_t low_bits(uint64_t x, unsigned bits) { return bits < 64 ? x & (((uint64_t)1 << bits) - 1) : x; }

// A value of this type, as 64 bits.
static inline uint64_t extend(uint64_t x, Type t) {
    unsigned spare = 64 - t.bits * t.count;
    return t.kind == SIGNED ? (uint64_t)((int64_t)(x << spare) >> spare) : x << spare >> spare;
}

static inline void commit(uint64_t *restrict out, const uint64_t *restrict values, Mask lanes) {
    if (lanes == ALL_LANES) memcpy(out, values, sizeof(Row));
    else FOR_LANES(lane, lanes) out[lane] = values[lane];
}

// ---------------------------------------------------------------------------------------------------------------------
// Reports

static Text place_text(const Instruction *in) {
    if (!in->place.line) return text("an unknown line (build with -lineinfo)");
    if (in->place.line == in->outermost.line && in->place.file == in->outermost.file)
        return text("%s:%d", in->place.file, in->place.line);
    return text("%s:%d, inlined at %s:%d", in->place.file, in->place.line, in->outermost.file, in->outermost.line);
}

static Text thread_text(const Launch *launch, size_t thread) {
    size_t x = launch->block[0], y = launch->block[1];
    return text("thread (%zu, %zu, %zu)", thread % x, thread / x % y, thread / x / y);
}

PRINTF_LIKE(3) __attribute__((noreturn)) static void fault(const Warp *w, size_t lane, const char *format, ...) {
    Text what;
    va_list args;
    va_start(args, format);
    vsnprintf(what.s, sizeof what.s, format, args);
    va_end(args);
    const Block *b = w->block;
    stop("%s\n  in kernel %.300s\n  block (%u, %u, %u), %s\n  at %s: %s", what.s, b->launch->kernel->name, b->index[0],
         b->index[1], b->index[2], thread_text(b->launch, w->index * WARP + lane).s, place_text(w->in).s, w->in->name);
}

static inline size_t first_lane(Mask lanes) { return (size_t)__builtin_ctz(lanes); }
