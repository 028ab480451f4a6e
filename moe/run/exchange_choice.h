// Chooses how GPU ranks move their tokens under --ep: by the copy engines, or by NCCL. The two give the same bits, so
// the choice is made afresh at every start.
#pragma once
#include "moe/model/cuda_api.h"
#include "moe/model/dispatch.h"
#include "moe/run/gpu_tuning.h"
#include "moe/run/options.h"
#include "moe/run/start_ranks.h"

// The trial's messages are as long as the run's own under a balanced router, up to 256 MB from each rank.
static ExchangeTrial trial_by(ExchangeChoice transport, const Plan *plan) {
    const Config *c = &plan->config;
    const size_t ep = plan->layout.ep;
    const double usual = (double)(plan->micro_batch * plan->seq_len) * chance_of_a_rank(c, ep) / EXCHANGE_CHUNKS;
    const size_t most = ceil_div((size_t)256 << 20, ep * c->dim * sizeof(uint16_t));
    return cuda_model()->try_exchange(transport, plan->layout, min_size((size_t)ceil(usual), most), c->dim, c->top_k);
}

static double mean_over_ranks(double x) { return sum_real(x) / (double)world.ranks; }

// Returns why the copy engines should not be used, or "". A flag that pins them overrules only their speed.
static Text objection_to_copying(const Plan *plan, const Ranks *ranks, bool pinned) {
    const Layout layout = plan->layout;
    if (group_spans_machines(ranks->info, layout.ranks, layout.ep)) return text("an expert group spans machines");

    const ExchangeTrial copy = trial_by(EXCHANGE_COPY, plan);
    if (*copy.unavailable.s) return copy.unavailable;
    if (on_any_rank(!copy.right)) return text("a trial exchange delivered wrong bytes; please report this");
    if (pinned) return text("%s", "");

    const double copy_ms = mean_over_ranks(copy.ms);
    const double nccl_ms = mean_over_ranks(trial_by(EXCHANGE_NCCL, plan).ms);
    if (copy_ms > TOO_SLOW * nccl_ms) return text("a trial exchange takes %.3g ms, and by NCCL %.3g", copy_ms, nccl_ms);
    return text("%s", "");
}

// `line` tells the banner why.
static ExchangeChoice give_up_copying(Text *line, const Options *o, const char *why) {
    if (exchange_is_pinned(o)) die("--exchange copy cannot be used, since %s; use --exchange nccl", why);
    *line = text("note        --exchange copy is not used, since %s\n", why);
    return EXCHANGE_NCCL;
}

// All ranks call this together, and get the same answer.
static ExchangeChoice choose_exchange(Text *line, const Options *o, const Plan *plan, const Ranks *ranks) {
    const bool pinned = exchange_is_pinned(o);
    if (plan->layout.ep == 1) return EXCHANGE_AUTO;
    if (pinned && o->exchange == EXCHANGE_NCCL) return EXCHANGE_NCCL;
    const Text why = objection_to_copying(plan, ranks, pinned);
    if (!*why.s) return EXCHANGE_COPY;
    return give_up_copying(line, o, why.s);
}
