// Chooses a run's GPU kernels, from what gpu_trials.h finds on each rank's card.
//
// The tilings of one kernel give the same bits, so the fastest wins. Different kernels do not, so the newer one wins
// unless it fails or is a tenth slower. That way, noise in the timings seldom changes a run's results. A resumed run
// keeps its kernels on the same kind of card, and a flag pins them.
#pragma once
#include "moe/model/cuda_api.h"
#include "moe/run/gpu_trials.h"
#include "moe/run/options.h"
#include "moe/run/resume.h"

static const double TOO_SLOW = 1.1;

#define CUDNN_HAS_NO_MASK "only our own kernels keep attention within each document"

// ---------------------------------------------------------------------------------------------------------------------
// What the run asks for

// A kernel is pinned if the user named it. The run then uses that one, or stops.
static bool gemm_is_pinned(const Options *o) { return was_typed(o, &o->gemm) && o->gemm != GEMM_AUTO; }
static bool attention_is_pinned(const Options *o) {
    return was_typed(o, &o->attention) && o->attention != ATTENTION_AUTO;
}
static bool exchange_is_pinned(const Options *o) { return was_typed(o, &o->exchange) && o->exchange != EXCHANGE_AUTO; }

// Whether the run has already trained on this kind of card. All ranks call this together.
static bool resumes_on_such_a_card(const SavedRun *saved, const Card *card) {
    return !on_any_rank(!saved->progress.step || !equal(saved->options.kernels_chosen_on, card->name));
}

// Returns what a flag has pinned, or else what this run chose before, or else "auto". `before` is NULL unless the run
// resumes on the same kind of card. A run that fell back to cuBLAS tries mma again.
static Kernels wished_kernels(const Options *o, const Options *before) {
    Kernels wish = {.gemm = GEMM_AUTO, .attention = ATTENTION_AUTO};
    if (before && !gemm_is_pinned(before)) wish.gemm = before->gemm == GEMM_CUBLAS ? GEMM_MMA : before->gemm;
    if (before && !attention_is_pinned(before)) wish.attention = before->attention;
    if (gemm_is_pinned(o)) wish.gemm = o->gemm;
    if (attention_is_pinned(o)) wish.attention = o->attention;
    if (!o->model.experts) wish.gemm = GEMM_MMA;
    if (!o->steps) wish.attention = ATTENTION_MMA; // cuDNN serves only training
    return wish;
}

// A pinned kernel that this card or build cannot have is an error. Whether the build is for sm_90a shows only once the
// card is open.
static void check_wishes(const Options *o, Kernels wish, const Card *card, bool is_open) {
    if (wish.attention == ATTENTION_CUDNN && attention_is_pinned(o) && !cuda_model()->cudnn)
        die("--attention cudnn needs a build with cuDNN; see docs/cudnn.md and make again, or use --attention mma");
    if (wish.gemm != GEMM_WGMMA || !gemm_is_pinned(o)) return;
    if (card->arch != 90)
        die("--gemm wgmma needs a Hopper card, such as an H100, and %s is sm_%zu; use --gemm mma", card->name,
            card->arch);
    if (is_open && !card->wgmma)
        die("--gemm wgmma needs a build for sm_90a, and this has none for %s; make again with CUDA_ARCHS=90, or use "
            "--gemm mma",
            card->name);
}

// ---------------------------------------------------------------------------------------------------------------------
// Trying, and voting

typedef struct {
    Verdict on[NUM_CONTENDERS];
} Verdicts;

// Checks and times each kernel that the run might use. The mma kernels are timed even where they are only the fallback,
// so that their tilings are known. Where memory is tight, "auto" takes the kernels that need the least, untried.
static Verdicts try_kernels(const Options *o, Kernels wish, const Plan *plan, const Card *card) {
    const bool wgmma = wish.gemm == GEMM_WGMMA || (wish.gemm == GEMM_AUTO && plan->roomy && card->arch == 90);
    const bool mma = plan->config.experts && wish.gemm != GEMM_CUBLAS && !(wgmma && gemm_is_pinned(o));
    const bool considers_cudnn =
        cuda_model()->cudnn && (wish.attention == ATTENTION_CUDNN || (wish.attention == ATTENTION_AUTO && plan->roomy));
    const bool cudnn = considers_cudnn && !plan->trains_masked;
    const bool wanted[NUM_CONTENDERS] = {[MMA_EXPERTS] = mma,
                                         [MMA_ATTENTION] = cudnn && wish.attention == ATTENTION_AUTO,
                                         [WGMMA_EXPERTS] = wgmma,
                                         [CUDNN_ATTENTION] = cudnn};
    Verdicts verdicts = {0};
    try_contenders(verdicts.on, wanted, plan);
    if (considers_cudnn && plan->trains_masked)
        verdicts.on[CUDNN_ATTENTION] = verdict_of(UNAVAILABLE, CUDNN_HAS_NO_MASK);
    else if (wish.attention == ATTENTION_CUDNN && !cudnn)
        verdicts.on[CUDNN_ATTENTION] = verdict_of(UNAVAILABLE, "this build has no cuDNN");
    return verdicts;
}

// Makes a verdict the same on all ranks: the worst that any has, with the mean of their times.
static void vote(Verdict *v) {
    size_t *outcomes = gather_from_ranks(&(size_t){v->outcome}, sizeof *outcomes);
    size_t worst = 0;
    bool all_tried = true;
    for (size_t rank = 0; rank < world.ranks; rank++) {
        if (outcomes[rank] > outcomes[worst]) worst = rank;
        all_tried &= outcomes[rank] != UNTRIED;
    }
    v->outcome = (Outcome)outcomes[worst];
    free(outcomes);

    // Only the worst rank fills in its reason, so the sum over the ranks is that reason.
    uint64_t why[sizeof v->why / 8] = {0};
    if (world.rank == worst && worst) snprintf((char *)why, sizeof why, "on rank %zu, %.480s", worst, v->why);
    if (world.rank == worst && !worst) memcpy(why, v->why, sizeof why);
    sum_words(why, LENGTH(why), SUM_COUNTS);
    memcpy(v->why, why, sizeof why);

    v->attention_ms = sum_real(v->attention_ms / (double)world.ranks);
    for (Tiling t = 0; t < NUM_TILINGS; t++) {
        const bool everywhere = !on_any_rank(v->experts.ms[t][0] == 0); // a tile may not fit every rank's card
        for (double *ms = v->experts.ms[t]; ms < v->experts.ms[t] + NUM_PRODUCTS; ms++)
            *ms = everywhere ? *ms / (double)world.ranks : 0;
    }
    sum_words(v->experts.ms, (size_t)NUM_TILINGS * NUM_PRODUCTS, SUM_DOUBLES);
    if (v->outcome == PASSED && !all_tried) *v = verdict_of(UNAVAILABLE, "not every rank's card has it");
}

// ---------------------------------------------------------------------------------------------------------------------
// Choosing

// The banner's line for each kernel that was passed over, or "".
typedef struct {
    Text wgmma, mma, cudnn, copy;
} PassedOver;

static Text failure_line(const char *flag, const char *name, const char *why) {
    return text("warning     --%s %s failed on this card, so a slower kernel stands in. Please report that %s\n", flag,
                name, why);
}

static void refuse_pinned(const char *flag, const char *name, const char *why) {
    die("--%s %s failed the check at start: %s; please report this, and use --%s auto", flag, name, why, flag);
}

// A contest between a newer kernel and the mma kernel that it would replace.
typedef struct {
    const char *flag, *name;
    const Verdict *verdict;
    double ms, mma_ms;
    bool wished, pinned;
} Contest;

// Returns whether the newer kernel wins. If it was tried and loses, `line` says why.
static bool newer_wins(Contest c, bool roomy, Text *line) {
    const Outcome outcome = c.verdict->outcome;
    if (c.pinned && outcome == FAILED) refuse_pinned(c.flag, c.name, c.verdict->why);
    if (c.pinned && strstr(c.verdict->why, CUDNN_DECLINES))
        die("--attention cudnn needs a shape that it has kernels for, but %s; use --attention auto", c.verdict->why);
    if (c.pinned || outcome == UNTRIED) return c.pinned; // even one that could not be tried
    if (outcome == FAILED) *line = failure_line(c.flag, c.name, c.verdict->why);
    else if (outcome == UNAVAILABLE)
        *line = text("note        --%s %s is not used, since %s\n", c.flag, c.name, c.verdict->why);
    else if (c.wished) return true;
    else if (c.mma_ms > 0 && c.ms > TOO_SLOW * c.mma_ms)
        *line = text("note        --%s %s is not used, since it takes %.3g ms a layer and mma %.3g\n", c.flag, c.name,
                     c.ms, c.mma_ms);
    else return roomy;
    return false;
}

// Returns the kernels that the run will use. All ranks call this together, and get the same answer.
static Kernels choose_kernels(PassedOver *passed_over, const Options *o, Kernels wish, Verdicts verdicts, bool roomy) {
    const Verdict *on = verdicts.on;
    for (Contender c = 0; c < NUM_CONTENDERS; c++) vote(&verdicts.on[c]);

    Kernels by_mma = {0}, by_wgmma = {0}, chosen = {.gemm = GEMM_CUBLAS};
    const Contest gemm = {.flag = "gemm",
                          .name = "wgmma",
                          .verdict = &on[WGMMA_EXPERTS],
                          .ms = take_fastest_tilings(&by_wgmma, GEMM_WGMMA, &on[WGMMA_EXPERTS].experts),
                          .mma_ms = take_fastest_tilings(&by_mma, GEMM_MMA, &on[MMA_EXPERTS].experts),
                          .wished = wish.gemm == GEMM_WGMMA,
                          .pinned = wish.gemm == GEMM_WGMMA && gemm_is_pinned(o)};
    if (newer_wins(gemm, roomy, &passed_over->wgmma)) chosen = by_wgmma;
    else if (on[MMA_EXPERTS].outcome == FAILED) passed_over->mma = failure_line("gemm", "mma", on[MMA_EXPERTS].why);
    else if (wish.gemm != GEMM_CUBLAS) chosen = by_mma;

    const Contest attention = {.flag = "attention",
                               .name = "cudnn",
                               .verdict = &on[CUDNN_ATTENTION],
                               .ms = on[CUDNN_ATTENTION].attention_ms,
                               .mma_ms = on[MMA_ATTENTION].attention_ms,
                               .wished = wish.attention == ATTENTION_CUDNN,
                               .pinned = wish.attention == ATTENTION_CUDNN && attention_is_pinned(o)};
    chosen.attention = newer_wins(attention, roomy, &passed_over->cudnn) ? ATTENTION_CUDNN : ATTENTION_MMA;
    return chosen;
}

// Returns the flags with --gemm, --attention and --exchange naming what really runs, since a run saves them. Only a
// pinned kernel counts as typed, so that a resume does not take a choice of ours for the user's. `card` is NULL on a
// CPU.
static Options with_kernels(Options o, const Plan *plan, const Card *card) {
    const bool uses_gemm = card && o.model.experts;
    const bool gemm_gave_way = uses_gemm && o.gemm != plan->kernels.gemm; // as a pinned mma may, to cuBLAS
    if (!gemm_is_pinned(&o) || gemm_gave_way) {
        o.source[row_of_field(&o, &o.gemm)] = FROM_DEFAULT;
        o.gemm = uses_gemm ? plan->kernels.gemm : GEMM_AUTO;
    }
    if (!attention_is_pinned(&o)) {
        o.source[row_of_field(&o, &o.attention)] = FROM_DEFAULT;
        o.attention = ATTENTION_AUTO;
    }
    if (card && o.steps) o.attention = plan->kernels.attention;
    if (!exchange_is_pinned(&o)) {
        o.source[row_of_field(&o, &o.exchange)] = FROM_DEFAULT;
        o.exchange = plan->kernels.exchange;
    }
    snprintf(o.kernels_chosen_on, sizeof o.kernels_chosen_on, "%s", card ? card->name : "");
    o.memory_was_tight = card && !plan->roomy;
    return o;
}
