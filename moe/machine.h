// What this machine offers: threads, memory, a name, and the speed that MFU is a fraction of.
#pragma once
#include "simd.h"
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

#ifdef _OPENMP
#include <omp.h>
#define THREADS_NOTE ""
static inline size_t thread_count(void) { return (size_t)omp_get_max_threads(); }
static inline size_t thread_index(void) { return (size_t)omp_get_thread_num(); }
static inline size_t team_size(void) { return (size_t)omp_get_num_threads(); }
static inline void use_threads(size_t count) { omp_set_num_threads((int)count); }
#else
#define THREADS_NOTE \
    "built without OpenMP; for all cores, `brew install libomp` or `apt install libomp-dev`, and make again"
static inline size_t thread_count(void) { return 1; }
static inline size_t thread_index(void) { return 0; }
static inline size_t team_size(void) { return 1; }
static inline void use_threads(size_t count) { (void)count; }
#endif

// What follows `key` on the first line of a system file that starts with it; empty if there is none.
static inline Text system_line(const char *path, const char *key) {
    Text line, value = {""};
    FILE *f = fopen(path, "r");
    if (!f) return value;
    while (!*value.s && fgets(line.s, sizeof line.s, f)) {
        if (!starts_with(line.s, key)) continue;
        const char *rest = line.s + strlen(key) + strspn(line.s + strlen(key), " \t:");
        value = text("%.*s", (int)strcspn(rest, "\n"), rest);
    }
    fclose(f);
    return value;
}

static inline Text cpu_name(void) {
    Text name = system_line("/proc/cpuinfo", "model name");
#ifdef __APPLE__
    size_t size = sizeof name.s;
    sysctlbyname("machdep.cpu.brand_string", name.s, &size, NULL, 0);
#endif
    return *name.s ? name : text("CPU");
}

// The logical CPUs that this process may run on.
typedef struct {
    uint64_t bits[16];
    size_t count;
    bool bound_to_one; // they are one core, of a machine that has more
} Cores;

static inline Cores usable_cores(void) {
    size_t online = (size_t)sysconf(_SC_NPROCESSORS_ONLN);
    Cores cores = {{1}, online, false};
#ifdef __linux__
    cpu_set_t set;
    if (sched_getaffinity(0, sizeof set, &set)) return cores;
    memcpy(cores.bits, &set, min_size(sizeof set, sizeof cores.bits));
    cores.count = (size_t)CPU_COUNT(&set);
    size_t siblings = 0; // the mask of one core's threads is in hexadecimal, with commas
    Text mask = system_line(text("/sys/devices/system/cpu/cpu%d/topology/thread_siblings", sched_getcpu()).s, "");
    for (const char *s = mask.s; *s; s++) siblings += (size_t)__builtin_popcountl(strtoul(text("%c", *s).s, NULL, 16));
    cores.bound_to_one = cores.count <= max_size(siblings, 1) && cores.count < online;
#endif
    return cores;
}

// Processes of one machine share a limit if they give it the same owner.
typedef struct {
    size_t bytes;
    uint64_t owner;
} Limit;

// Total memory, and the limits of our container or batch job and of this process. Free memory would make defaults
// differ from run to run.
typedef struct {
    Limit of[3];
} MemoryLimits;

static inline void tighten(Limit *limit, const char *file) {
    size_t bytes = strtoull(system_line(file, "").s, NULL, 10); // 0 for "max" or no file
    if (bytes && bytes <= limit->bytes) *limit = (Limit){bytes, random_key(0, file)};
}

static inline MemoryLimits memory_limits(void) {
    Limit machine = {(size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE), 0}, job = machine;
    tighten(&job, "/sys/fs/cgroup/memory/memory.limit_in_bytes");
    Text group = text("/sys/fs/cgroup%s/", system_line("/proc/self/cgroup", "0::").s);
    for (char *slash; (slash = strrchr(group.s, '/'));) {
        *slash = 0;
        tighten(&job, text("%s/memory.max", group.s).s);
    }
    struct rlimit own;
    return (MemoryLimits){{machine, job, {getrlimit(RLIMIT_AS, &own) ? SIZE_MAX : own.rlim_cur, (uint64_t)getpid()}}};
}

// FLOP/s of independent multiply-adds on all threads at once. The best of many short trials, since noise only slows.
static inline double measure_peak(void) {
    enum { CHAINS = VECTOR_REGISTERS * 3 / 4, ROUNDS = 1 << 18 };
    static volatile float opaque = 0.5f, sink; // keep the compiler from doing the sums itself, or not at all
    double best = 0;
    for (double start = now(); now() - start < 0.1;) {
        double begin = now(), flops = 0;
        float total = 0;
#pragma omp parallel reduction(+ : flops, total)
        {
            Vec half = vsplat(opaque), sums[CHAINS];
            for (size_t i = 0; i < CHAINS; i++) sums[i] = vsplat(opaque);
            for (size_t round = 0; round < ROUNDS; round++) {
#pragma GCC unroll 24
                for (size_t i = 0; i < CHAINS; i++) sums[i] = vfma(sums[i], half, half);
            }
#pragma GCC unroll 24
            for (size_t i = 0; i < CHAINS; i++) total += vsum(sums[i]);
            flops += 2.0 * VL * CHAINS * ROUNDS;
        }
        sink = sink + total;
        best = fmax(best, flops / (now() - begin));
    }
    return best;
}
