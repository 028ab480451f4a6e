// Chooses how GPU ranks move their tokens under --ep: by the copy engines, or by NCCL. The two give the same bits, so
// the choice is made afresh at every start.
#pragma once
#include "moe/model/cuda_api.h"
#include "moe/model/dispatch.h"
#include "moe/run/gpu_tuning.h"
#include "moe/run/options.h"
#include "moe/run/start_ranks.h"

// The trial's messages are as long as the run's own under a balanced router, up to 256 MB from each rank.
static size_t trial_message_bytes(const Plan *plan) {
    const Config *c = &plan->config;
    const size_t ep = plan->layout.ep;
    const double tokens = (double)(plan->micro_batch * plan->seq_len) * chance_of_a_rank(c, ep) / EXCHANGE_CHUNKS;
    return min_size((size_t)ceil(tokens) * c->dim * sizeof(uint16_t), ((size_t)256 << 20) / ep / 16 * 16);
}

static double mean_over_ranks(double x) { return sum_real(x) / (double)world.ranks; }

// Returns why the copy engines should not be used, or "". A flag that pins them overrules only their speed.
static Text objection_to_copying(const Plan *plan, const Ranks *ranks, bool pinned) {
    const Layout layout = plan->layout;
    if (group_spans_machines(ranks->info, layout.ranks, layout.ep)) return text("an expert group spans machines");

    const size_t bytes = trial_message_bytes(plan);
    const ExchangeTrial copy = cuda_model()->try_exchange(EXCHANGE_COPY, layout, bytes);
    if (*copy.unavailable.s) return copy.unavailable;
    if (on_any_rank(!copy.right)) return text("a trial exchange delivered wrong bytes; please report this");
    if (pinned) return text("%s", "");

    const double copy_ms = mean_over_ranks(copy.ms);
    const double nccl_ms = mean_over_ranks(cuda_model()->try_exchange(EXCHANGE_NCCL, layout, bytes).ms);
    if (copy_ms > TOO_SLOW * nccl_ms) return text("a trial exchange takes %.3g ms, and by NCCL %.3g", copy_ms, nccl_ms);
    return text("%s", "");
}

// All ranks call this together, and get the same answer. If the copy engines lose, `line` tells the banner why.
static ExchangeChoice choose_exchange(Text *line, const Options *o, const Plan *plan, const Ranks *ranks) {
    const bool pinned = exchange_is_pinned(o);
    if (plan->layout.ep == 1) return EXCHANGE_AUTO;
    if (pinned && o->exchange == EXCHANGE_NCCL) return EXCHANGE_NCCL;
    const Text why = objection_to_copying(plan, ranks, pinned);
    if (!*why.s) return EXCHANGE_COPY;
    if (pinned) die("--exchange copy cannot be used, since %s; use --exchange nccl", why.s);
    *line = text("note        --exchange copy is not used, since %s\n", why.s);
    return EXCHANGE_NCCL;
}
