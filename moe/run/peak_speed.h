// Measures the CPUs' peak speed, of which MFU is a fraction. A GPU's is looked up in moe/run/cards.h.
#pragma once
#include "moe/base/threads.h"
#include "moe/cpu/peak.h"
#include "moe/ranks/collectives.h"
#include "moe/ranks/hosts.h"

// Returns the FLOP/s of all ranks together. They measure at the same time, since they may share cores.
static double measure_total_peak(const RankInfo *info, bool bf16) {
    const Cores cores = info[world.rank].cores;
    barrier();
    const Rates rates = measure_rates(min_size(thread_count(), cores.count), bf16);
    return sum_real(peak_of(rates, cores, thread_count(), neighbours(info, world.ranks, world.rank).on_cores));
}
