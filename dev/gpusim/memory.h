// Device and pinned memory. Device addresses are real but inaccessible, so host code that touches one faults; the bytes
// lie at a fixed distance from them. No address is used twice, and a gap follows each allocation.
#pragma once
#include "card.h"
#include <signal.h>
#include <sys/mman.h>

enum { POISON = 0xFF };                                    // a NaN in every float type, and -1 as an index
enum { PINNED = -1, ANY_DEVICE = -2, A_PEERS = MAX_GPUS }; // the last is memory of another process
#define GRANULE ((size_t)1 << 20)
#define ADDRESS_SPACE ((size_t)1 << 40)

typedef struct {
    size_t first, end;
} Span;
#define NOTHING_TOUCHED ((Span){.first = SIZE_MAX, .end = 0})

typedef struct {
    uintptr_t first;
    size_t size;
    char *bytes;
    int device;
    bool freed;

    // These serve CUDA IPC.
    pid_t owner; // of a peer's
    uintptr_t owners_first;
    int importers;
    struct Watch *watch; // set if races on it are looked for
    Span touched[2];     // then, what the running work has read, and what it has written
} Allocation;

static struct {
    char *base;
    size_t used, in_use[MAX_GPUS + 1];
    bool any_watched;
    Allocation **by_granule;
    struct sigaction earlier;
} memory;

// The allocation that an address is in or near.
static Allocation *allocation_near(uintptr_t address) {
    size_t offset = address - (uintptr_t)memory.base;
    return offset < memory.used ? memory.by_granule[offset / GRANULE] : NULL;
}

static void on_segfault(int number, siginfo_t *info, void *context) {
    (void)context;
    const Allocation *a = allocation_near((uintptr_t)info->si_addr);
    if (a && a->device != PINNED) stop("host code touched device memory at %p; copy it with cudaMemcpy", info->si_addr);
    if (a) stop("host code touched pinned memory at %p that is freed or out of bounds", info->si_addr);
    sigaction(number, &memory.earlier, NULL); // not ours: the fault comes again, to whoever had it before
}

static void reserve_addresses(void) {
    memory.base = mmap(NULL, 2 * ADDRESS_SPACE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory.base == MAP_FAILED)
        stop("cannot reserve addresses for device memory: %s; lift `ulimit -v`", strerror(errno));
    memory.by_granule = calloc(ADDRESS_SPACE / GRANULE, sizeof(Allocation *));
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_segfault, .sa_flags = SA_SIGINFO}, &memory.earlier);
}

// Aligned to the 256 bytes that CUDA promises, and to no more.
static Allocation *new_allocation(size_t size, int device) {
    if (!memory.base) reserve_addresses();
    size_t span = round_up(256 + size, GRANULE) + 2 * GRANULE;
    if (size > ADDRESS_SPACE || memory.used + span > ADDRESS_SPACE)
        stop("all simulated addresses have been used; allocate less often");
    char *first = memory.base + memory.used + GRANULE + 256;
    Allocation *a = allocate(1, sizeof *a);
    *a = (Allocation){(uintptr_t)first, size, first + (device == PINNED ? 0 : ADDRESS_SPACE), device, false};
    if (mprotect(a->bytes - 256, 256 + size, PROT_READ | PROT_WRITE))
        stop("the host has no memory for %zu more bytes", size);
    memset(a->bytes, POISON, size);
    for (size_t i = 0; i < span / GRANULE; i++) memory.by_granule[memory.used / GRANULE + i] = a;
    memory.used += span;
    if (device >= 0) memory.in_use[device] += size;
    return a;
}

static void *pointer_to(const Allocation *a) { return memory.base + (a->first - (uintptr_t)memory.base); }

static void free_allocation(Allocation *a) {
    madvise(a->bytes - 256, 256 + a->size, MADV_DONTNEED);
    mprotect(a->bytes - 256, 256 + a->size, PROT_NONE);
    a->freed = true;
    if (a->device >= 0) memory.in_use[a->device] -= a->size;
}

// The bytes behind a range that `device` may use (or any device may), or NULL.
static inline char *device_bytes(uintptr_t address, size_t size, int device) {
    const Allocation *a = allocation_near(address);
    if (!a || a->freed || address - a->first > a->size || size > a->size - (address - a->first)) return NULL;
    return a->device < 0 || device < 0 || a->device == device ? a->bytes + (address - a->first) : NULL;
}

static bool is_a_peers(const void *pointer) {
    const Allocation *a = allocation_near((uintptr_t)pointer);
    return a && a->device == A_PEERS;
}

// Notes that the running work uses these bytes, which are as device_bytes gave them. Several threads may call it.
static inline void touch(const char *bytes, size_t size, bool writes) {
    Allocation *a = memory.any_watched && size ? allocation_near((uintptr_t)bytes - ADDRESS_SPACE) : NULL;
    if (!a || !a->watch) return;
    static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
    const size_t first = (size_t)(bytes - a->bytes);
    Span *span = &a->touched[writes];
    pthread_mutex_lock(&one_at_a_time);
    *span = (Span){.first = min_size(span->first, first), .end = max_size(span->end, first + size)};
    pthread_mutex_unlock(&one_at_a_time);
}

// Why device_bytes refused.
static Text why_not(uintptr_t address, size_t size, int device) {
    const Allocation *a = allocation_near(address);
    if (!a) return text("%zu bytes at %#zx are not device memory", size, (size_t)address);
    if (a->freed) return text("%zu bytes at %#zx were freed", size, (size_t)address);
    if (a->device == A_PEERS && device != A_PEERS)
        return text("%#zx is a peer's memory, for which only copies into it and flags are implemented",
                    (size_t)address);
    if (device_bytes(address, size, ANY_DEVICE))
        return text("%#zx is on device %d, not %d", (size_t)address, a->device, device);
    return text("%zu bytes at offset %td are out of bounds of an allocation of %zu", size,
                (ptrdiff_t)(address - a->first), a->size);
}

// For a library's argument.
static char *checked_bytes(const char *what, const void *pointer, size_t size, size_t alignment, int device) {
    char *bytes = device_bytes((uintptr_t)pointer, size, device);
    if (size && !bytes) stop("%s: %s", what, why_not((uintptr_t)pointer, size, device).s);
    if (size && (uintptr_t)pointer % alignment) stop("%s: %p is not aligned to %zu bytes", what, pointer, alignment);
    return bytes;
}

static bool overlap(const void *a, size_t a_size, const void *b, size_t b_size) {
    return a_size && b_size && (uintptr_t)a < (uintptr_t)b + b_size && (uintptr_t)b < (uintptr_t)a + a_size;
}
