// Loads, stores, atomics and asynchronous copies. Every access is checked for bounds and alignment, and counted.
#pragma once
#include "arithmetic.h"
#include "races.h"

// One instruction's addresses.
typedef struct {
    char *bytes[WARP];
    uint64_t address[WARP]; // within its space
    Mask in[GENERIC];       // the lanes in each space
} Access;

static inline size_t pc_of(const Warp *w) { return (size_t)(w->in - w->block->launch->kernel->code); }

static bool within(Extent e, uint64_t address, size_t size) {
    return address - e.offset < e.size && size <= e.size - (address - e.offset);
}

static char *shared_bytes(const Warp *w, size_t lane, uint64_t address, size_t size) {
    const Launch *launch = w->block->launch;
    const Kernel *k = launch->kernel;
    bool inside = within((Extent){dynamic_start(k), launch->dynamic_shared}, address, size);
    for (size_t i = 0; !inside && i < k->shared_count; i++) inside = within(k->shared[i], address, size);
    if (!inside)
        fault(w, lane,
              "%zu bytes of shared memory at %#zx are out of bounds: in no static array, nor in the %zu dynamic bytes "
              "at %#zx",
              size, (size_t)address, launch->dynamic_shared, dynamic_start(k));
    return w->block->shared + address;
}

static inline char *locate(const Warp *w, size_t lane, Space space, uint64_t address, size_t size) {
    const Launch *launch = w->block->launch;
    if (space == SHARED) return shared_bytes(w, lane, address, size);
    if (space == GLOBAL) {
        char *bytes = device_bytes(address, size, launch->device);
        if (!bytes) fault(w, lane, "%s", why_not(address, size, launch->device).s);
        return bytes;
    }
    size_t limit = space == LOCAL ? launch->kernel->local_size : launch->kernel->param_size;
    if (!within((Extent){0, limit}, address, size))
        fault(w, lane, "%zu bytes at offset %td are out of bounds of the %zu bytes of %s", size, (ptrdiff_t)address,
              limit, space == LOCAL ? "local memory" : "parameters");
    return (space == LOCAL ? w->local + lane * limit : (char *)launch->params) + address;
}

static void resolve(Access *a, const Warp *w, const Operand *op, Space space, size_t size, Mask lanes) {
    memset(a->in, 0, sizeof a->in);
    FOR_LANES(lane, lanes) {
        uint64_t address = w->rows[op->rows[0]][lane] + (uint64_t)op->offset;
        Space s = space != GENERIC ? space : address / WINDOW < GENERIC ? (Space)(address / WINDOW) : GLOBAL;
        if (space == GENERIC) address -= s * WINDOW;
        if (space == SHARED) address = (uint32_t)address;
        if (address & (size - 1)) fault(w, lane, "the address %#zx is not aligned to %zu bytes", (size_t)address, size);
        a->bytes[lane] = locate(w, lane, s, address, size);
        a->address[lane] = address;
        a->in[s] |= 1U << lane;
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Counting

// Returns whether the value was new to the list.
static inline bool add_distinct(uint64_t *list, size_t *count, uint64_t value) {
    for (size_t i = *count; i-- > 0;)
        if (list[i] == value) return false;
    list[(*count)++] = value;
    return true;
}

// Lanes that ask for the same bytes count once.
static void count_global(const Warp *w, const uint64_t *addresses, size_t size, Mask lanes) {
    uint64_t asked[WARP], sectors[WARP];
    size_t asked_count = 0, sector_count = 0;
    FOR_LANES(lane, lanes)
    if (add_distinct(sectors, &sector_count, addresses[lane] / 32)) asked[asked_count++] = addresses[lane];
    else add_distinct(asked, &asked_count, addresses[lane]);
    counts_of(w)->of[GLOBAL_BYTES] += asked_count * size;
    counts_of(w)->of[SECTOR_BYTES] += sector_count * 32;
}

// Shared memory serves 128 bytes at a time: a warp's words, a half's pairs or a quarter's fours. Each further address
// in the busiest of its 32 banks costs a pass, and is a conflict.
static void count_shared(const Warp *w, const uint64_t *addresses, size_t size, Mask lanes) {
    size_t unit = max_size(size, 4), together = 128 / unit;
    for (size_t first = 0; first < WARP; first += together) {
        uint64_t seen[WARP];
        size_t count = 0, passes = 1, in_bank[WARP] = {0};
        FOR_LANES(lane, lanes & (Mask)field_mask(first, together))
        if (add_distinct(seen, &count, addresses[lane] / unit))
            passes = max_size(passes, ++in_bank[addresses[lane] / unit % together]);
        counts_of(w)->of[BANK_CONFLICTS] += passes - 1;
    }
    counts_of(w)->of[SHARED_BYTES] += (size_t)__builtin_popcount(lanes) * size;
}

static void count_access(const Warp *w, const Access *a, size_t size, bool writes) {
    FOR_LANES(lane, memory.any_watched ? a->in[GLOBAL] : 0) touch(a->bytes[lane], size, writes);
    if (!w->block->counts_accesses) return;
    if (a->in[GLOBAL] && w->in->variant != CONSTANT_SPACE) count_global(w, a->address, size, a->in[GLOBAL]);
    if (a->in[SHARED]) count_shared(w, a->address, size, a->in[SHARED]);
}

// ---------------------------------------------------------------------------------------------------------------------
// Loads, stores and atomics

// `volatile` promises no order between threads, so it makes no access safe.
static bool is_atomic_access(const Instruction *in) {
    return has(in, M_relaxed) || has(in, M_acquire) || has(in, M_release);
}

// Whole elements, so that another block never sees half of one.
static inline uint64_t load_element(const char *p, size_t size) {
    switch (size) {
    case 1: return __atomic_load_n((const uint8_t *)p, __ATOMIC_ACQUIRE);
    case 2: return __atomic_load_n((const uint16_t *)p, __ATOMIC_ACQUIRE);
    case 4: return __atomic_load_n((const uint32_t *)p, __ATOMIC_ACQUIRE);
    default: return __atomic_load_n((const uint64_t *)p, __ATOMIC_ACQUIRE);
    }
}

static inline void store_element(char *p, uint64_t value, size_t size) {
    switch (size) {
    case 1: __atomic_store_n((uint8_t *)p, (uint8_t)value, __ATOMIC_RELEASE); break;
    case 2: __atomic_store_n((uint16_t *)p, (uint16_t)value, __ATOMIC_RELEASE); break;
    case 4: __atomic_store_n((uint32_t *)p, (uint32_t)value, __ATOMIC_RELEASE); break;
    default: __atomic_store_n((uint64_t *)p, value, __ATOMIC_RELEASE);
    }
}

static inline size_t size_of(Type t) { return t.bits * t.count / 8; }

static void run_load(Warp *w, const Instruction *in, Mask lanes) {
    size_t element = size_of(in->type), count = in->op[0].count;
    Access a;
    resolve(&a, w, &in->op[1], in->space, count * element, lanes);
    FOR_LANES(lane, a.in[SHARED])
    use_shared(w, lane, a.address[lane], count * element, is_atomic_access(in) ? ATOMIC_READ : READ, pc_of(w));
    for (size_t j = 0; j < count; j++) {
        uint64_t *d = row_of(w, in, 0, j);
        FOR_LANES(lane, lanes) d[lane] = extend(load_element(a.bytes[lane] + j * element, element), in->type);
    }
    count_access(w, &a, count * element, false);
}

static void run_store(Warp *w, const Instruction *in, Mask lanes) {
    size_t element = size_of(in->type), count = in->op[1].count;
    Access a;
    resolve(&a, w, &in->op[0], in->space, count * element, lanes);
    if (a.in[PARAM]) fault(w, first_lane(a.in[PARAM]), "a kernel's parameters are read-only");
    FOR_LANES(lane, lanes) {
        bool shared = a.in[SHARED] >> lane & 1, same = shared;
        for (size_t j = 0; j < count; j++) {
            uint64_t value = low_bits(row_of(w, in, 1, j)[lane], 8 * (unsigned)element);
            same = same && load_element(a.bytes[lane] + j * element, element) == value;
            store_element(a.bytes[lane] + j * element, value, element);
        }
        if (shared)
            use_shared(w, lane, a.address[lane], count * element,
                       is_atomic_access(in) ? ATOMIC_WRITE
                       : same               ? WRITE_SAME
                                            : WRITE,
                       pc_of(w));
    }
    count_access(w, &a, count * element, true);
}

// What atom, red and redux make of two values.
static uint64_t combined(uint64_t old, uint64_t b, uint64_t c, const Instruction *in) {
    Type t = in->type;
    old = extend(old, t);
    b = extend(b, t);
    if (has(in, M_exch)) return b;
    if (has(in, M_cas)) return old == b ? c : old;
    if (has(in, M_inc)) return old >= b ? 0 : old + 1;
    if (has(in, M_dec)) return old == 0 || old > b ? b : old - 1;
    if (has(in, M_and) || has(in, M_or) || has(in, M_xor))
        return has(in, M_and) ? old & b : has(in, M_or) ? old | b : old ^ b;
    if (has(in, M_min) || has(in, M_max)) return less(old, b, t) == has(in, M_min) ? old : b;
    if (!is_float(t)) return old + b;
    uint64_t sum = 0;
    for (unsigned shift = 0; shift < 16 * t.count; shift += 16)
        sum |= pack(unpack(old >> shift, t) + unpack(b >> shift, t), t) << shift;
    return sum;
}

enum { WITH_RESULT = 1 };

// Lanes take their turns in the seed's order, so a result that depends on it shows.
static void run_atomic(Warp *w, const Instruction *in, Mask lanes) {
    static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
    size_t size = size_of(in->type), first = (size_t)in->variant;
    uint32_t order[WARP];
    Access a;
    resolve(&a, w, &in->op[first], in->space, size, lanes);
    if (a.in[LOCAL] | a.in[PARAM])
        fault(w, first_lane(a.in[LOCAL] | a.in[PARAM]), "an atomic needs global or shared memory");
    if (is_float(in->type) && !has(in, M_add))
        fault(w, first_lane(lanes), "this instruction is not implemented for floats");
    FOR_LANES(lane, a.in[SHARED]) use_shared(w, lane, a.address[lane], size, ATOMIC_WRITE, pc_of(w));
    unkind_order(order, WARP, w->block->launch->key + w->index);
    pthread_mutex_lock(&one_at_a_time);
    for (const uint32_t *lane = order; lane < order + WARP; lane++) {
        if (!(lanes >> *lane & 1)) continue;
        uint64_t old = load_element(a.bytes[*lane], size);
        uint64_t result =
            combined(old, row_of(w, in, first + 1, 0)[*lane], row_of(w, in, in->operands - 1, 0)[*lane], in);
        if (result != old) store_element(a.bytes[*lane], result, size);
        if (in->variant == WITH_RESULT) row_of(w, in, 0, 0)[*lane] = old;
    }
    pthread_mutex_unlock(&one_at_a_time);
    count_access(w, &a, size, true);
}

// ---------------------------------------------------------------------------------------------------------------------
// cp.async. A copy lands only at the wait that covers it, and until then nobody may touch where it goes.

static void run_copy(Warp *w, const Instruction *in, Mask lanes) {
    size_t size = row_of(w, in, 2, 0)[0];
    uint64_t sources[WARP];
    Mask reading = 0;
    Access to;
    resolve(&to, w, &in->op[0], SHARED, size, lanes);
    if (w->copy_count + WARP > w->copy_room)
        w->copies = reallocate(w->copies, w->copy_room = 2 * w->copy_room + WARP, sizeof *w->copies);
    FOR_LANES(lane, lanes) {
        // The fourth operand says how many bytes to read, or as a predicate that none are. Zeros fill the rest.
        uint32_t fourth = (uint32_t)row_of(w, in, in->operands - 1, 0)[lane];
        size_t filled = in->operands == 4 && in->op[3].is_predicate ? (fourth & 1 ? 0 : size) : fourth;
        sources[lane] = row_of(w, in, 1, 0)[lane] + (uint64_t)in->op[1].offset;
        if (filled > size) fault(w, lane, "a cp.async of %zu bytes has a source of %zu", size, filled);
        if (filled && sources[lane] % size)
            fault(w, lane, "the address %#zx is not aligned to %zu bytes", (size_t)sources[lane], size);
        reading |= (Mask)(filled > 0) << lane;
        use_shared(w, lane, to.address[lane], size, COPY_STARTS, pc_of(w));
        char *source = filled ? locate(w, lane, GLOBAL, sources[lane], filled) : NULL;
        touch(source, filled, false);
        w->copies[w->copy_count++] =
            (AsyncCopy){source,          (uint32_t)to.address[lane], (uint32_t)size, (uint32_t)filled, lane,
                        w->groups[lane], (uint32_t)pc_of(w)};
    }
    if (!w->block->counts_accesses) return;
    count_shared(w, to.address, size, lanes);
    count_global(w, sources, size, reading);
}

static void run_commit(Warp *w, const Instruction *in, Mask lanes) {
    (void)in;
    FOR_LANES(lane, lanes) w->groups[lane]++;
}

static void land_copy(Warp *w, const AsyncCopy *c, Use use) {
    memset(w->block->shared + c->to, 0, c->size);
    if (c->filled) memcpy(w->block->shared + c->to, c->from, c->filled);
    use_shared_as(w, c->lane, c->to, c->size, COPY_LANDS, use);
}

// wait_group N leaves the N newest groups in flight, and what is not yet committed. wait_all leaves nothing.
static void run_wait(Warp *w, const Instruction *in, Mask lanes) {
    size_t spared = in->operands ? row_of(w, in, 0, 0)[0] : 0, kept = 0;
    if (!in->operands) run_commit(w, in, lanes);
    for (const AsyncCopy *c = w->copies; c < w->copies + w->copy_count; c++)
        if (!(lanes >> c->lane & 1) || c->group + spared >= w->groups[c->lane]) w->copies[kept++] = *c;
        else land_copy(w, c, own_use(w, c->lane, ORDINARY, c->pc));
    w->copy_count = kept;
}

// ---------------------------------------------------------------------------------------------------------------------
// The two functions that kernels call without defining. Their arguments are addresses in local memory.

static uint64_t generic_value(const Warp *w, size_t lane, uint64_t address, size_t size) {
    Space space = address / WINDOW < GENERIC ? (Space)(address / WINDOW) : GLOBAL;
    return load_element(locate(w, lane, space, address - space * WINDOW, size), size);
}

static uint64_t argument(const Warp *w, size_t lane, size_t i, size_t size) {
    return generic_value(w, lane, LOCAL * WINDOW + row_of(w, w->in, 0, i)[lane], size);
}

static Text device_string(const Warp *w, size_t lane, uint64_t address) {
    Text t = {""};
    for (size_t i = 0; i + 1 < sizeof t.s && (t.s[i] = (char)generic_value(w, lane, address + i, 1));) i++;
    return t;
}

static void run_assert(Warp *w, const Instruction *in, Mask lanes) {
    (void)in;
    fault(w, first_lane(lanes), "assertion failed: %.3000s",
          device_string(w, first_lane(lanes), argument(w, first_lane(lanes), 0, 8)).s);
}

static void run_printf(Warp *w, const Instruction *in, Mask lanes) {
    (void)in;
    flockfile(stdout);
    FOR_LANES(lane, lanes) {
        Text format = device_string(w, lane, argument(w, lane, 0, 8));
        uint64_t next = argument(w, lane, 1, 8);
        for (const char *s = format.s; *s; s++) {
            if (*s != '%' || s[1] == '%') {
                putchar(*s);
                s += *s == '%';
                continue;
            }
            Text spec = text("%.*s", (int)strspn(s + 1, "+-# .0123456789hlz") + 2, s);
            s += strlen(spec.s) - 1;
            if (!strchr("diuoxXcpseEfFgGaA", *s)) fault(w, lane, "%s in printf is not implemented", spec.s);
            size_t size = strchr("diuoxXc", *s) && !strpbrk(spec.s, "lz") ? 4 : 8;
            uint64_t value = generic_value(w, lane, next = round_up(next, size), size);
            next += size;
            if (*s == 's') printf(spec.s, device_string(w, lane, value).s);
            else if (strchr("eEfFgGaA", *s)) printf(spec.s, unpack(value, (Type){FLOAT, 64, 1}));
            else if (size == 4) printf(spec.s, (unsigned)value);
            else printf(spec.s, value);
        }
    }
    funlockfile(stdout);
}
