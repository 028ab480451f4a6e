// Measures the CPU's peak FLOP/s. MFU (model FLOPs utilisation) is the model's FLOP/s as a fraction of that peak.
// The peak is what the cores could do if they had no other work, so a busy machine can only lower the MFU.
#pragma once
#include "moe/base/base.h"
#include "moe/base/machine.h"
#include "moe/cpu/bf16.h"
#include <unistd.h>

// The FLOP/s of one thread, measured in two ways.
typedef struct {
    double core;   // the fastest trial of any thread, which is one that had a whole core to itself
    double thread; // the mean over the threads' CPU time, which leaves out the time that they waited for a core
} Rates;

// Returns the CPU time that this thread has used.
static inline double thread_seconds(void) {
    struct timespec t;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t);
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

// Does independent multiply-adds for about 60 microseconds, far less than a time slice, and returns the FLOPs.
INLINE double multiply_adds_in(bool bf16) {
    enum { CHAINS = VECTOR_REGISTERS * 3 / 4, ROUNDS = 1 << 15 };
    volatile float opaque = 0.5f; // keeps the compiler from doing the sums itself, or not at all
    Vec half = vsplat(opaque);
    Vec sums[CHAINS];
#pragma GCC unroll 24
    for (size_t i = 0; i < CHAINS; i++) sums[i] = vsplat(opaque);
    for (size_t round = 0; round < ROUNDS; round++) {
        // Plain C would take a product of two constants out of the loop. bf16's instruction cannot be split like that.
#pragma GCC unroll 24
        for (size_t i = 0; i < CHAINS; i++) sums[i] = bf16 ? vdot(half, half, sums[i]) : vfma(sums[i], half, half);
    }
#pragma GCC unroll 24
    for (size_t i = 0; i < CHAINS; i++) opaque = opaque + vsum(sums[i]);
    return (bf16 ? 4.0 : 2.0) * VL * CHAINS * ROUNDS;
}

// A CPU that has no instruction for bf16 keeps its peak in fp32.
static inline double multiply_adds(bool bf16) {
    return bf16 && MULTIPLIES_BF16 ? multiply_adds_in(true) : multiply_adds_in(false);
}

// Returns one core's peak in bf16 over that in fp32. Some CPUs take twice as long over the instruction, and so gain
// nothing.
static inline double measure_bf16_gain(void) {
    double best[2] = {0};
    for (size_t trial = 0; trial < 60; trial++) {
        double begin = now();
        double done = multiply_adds(trial % 2);
        best[trial % 2] = fmax(best[trial % 2], done / (now() - begin));
    }
    return best[1] / best[0];
}

// Each thread runs trials for a tenth of a second of its CPU time. Now and then it sleeps, so that a thread which
// shares its core under SMT (hyper-threading), of this rank or another, has some trials alone.
static inline Rates measure_rates(size_t threads, bool bf16) {
    enum { TRIALS_PER_SLEEP = 256 };
    double best = 0, flops = 0, seconds = 0;
#pragma omp parallel for num_threads((int)threads) reduction(max : best) reduction(+ : flops, seconds)
    for (size_t thread = 0; thread < threads; thread++) {
        uint64_t key = random_bits((uint64_t)getpid(), thread);
        double start = thread_seconds();
        for (size_t trial = 0; thread_seconds() - start < 0.1; trial++) {
            double begin = now();
            double done = multiply_adds(bf16);
            best = fmax(best, done / (now() - begin));
            flops += done;
            if (random_bits(key, trial) % TRIALS_PER_SLEEP == 0) usleep(500);
        }
        seconds += thread_seconds() - start;
    }
    return (Rates){.core = best, .thread = flops / seconds};
}

// Returns the peak of a rank whose cores are shared by `sharers` ranks, itself included. SMT adds nothing as a rule, so
// the peak is that of the physical cores that its threads can fill. But a virtual machine may report two real cores as
// SMT siblings, so the logical CPUs count instead if they were measured to do more. A CPU quota is ignored, since a
// short step can run at full speed between two throttlings.
static inline double peak_of(Rates rates, Cores cores, size_t threads, size_t sharers) {
    double physical = fmin((double)threads, (double)cores.physical / (double)sharers);
    double logical = fmin((double)threads, (double)cores.count / (double)sharers);
    return fmax(rates.core * physical, rates.thread * logical);
}
