// The stage of starting that chooses between the CPU and a GPU and plans the run there, and the one that gets a GPU
// ready to train.
#pragma once
#include "moe/cpu/peak.h"
#include "moe/cpu/profile.h"
#include "moe/model/cuda_api.h"
#include "moe/run/check_flags.h"
#include "moe/run/exchange_choice.h"
#include "moe/run/gpu_check.h"
#include "moe/run/gpu_tuning.h"
#include "moe/run/resume.h"
#include "moe/run/sizing.h"
#include "moe/run/start_ranks.h"

typedef struct {
    DeviceChoice device; // cpu or cuda
    const Backend *backend;
    Plan plan;
    Memory memory;    // what the plan takes on this rank
    size_t room;      // what it may take
    Text why_not_gpu; // what sent the run to the CPU, with the remedy; or ""

    // The rest is for a GPU.
    Card card;
    CommSms comm_sms;
    PassedOver passed_over;
    double check_seconds; // spent on choosing and checking the kernels
} DeviceSetup;

// Returns the micro-batch to ask for. One that a resumed run only inherited is chosen afresh on another kind of device.
static size_t micro_batch_on(DeviceChoice device, const Options *o, const SavedRun *saved) {
    const bool moved = saved->has_checkpoint && saved->options.device != device;
    return moved && !was_typed(o, &o->micro_batch) ? AUTO : o->micro_batch;
}

static size_t least_over_ranks(size_t x) {
    size_t *all = gather_from_ranks(&x, sizeof x);
    for (size_t rank = 0; rank < world.ranks; rank++) x = min_size(x, all[rank]);
    free(all);
    return x;
}

// ---------------------------------------------------------------------------------------------------------------------
// Planning for a GPU. All ranks go through this together.

// The memory that a plan leaves for CUDA itself, cuBLAS, cuDNN and NCCL.
static size_t libraries_share(size_t memory) { return min_size(memory / 8, 5000000000); }

// A plan is roomy if it fits with the larger buffers that buy speed, and with whichever kernels may win their trials.
// Otherwise it is tight. That affects the results' bits, so a run that was tight stays so on a resume, if it still
// fits.
static Plan plan_on_card(const Options *o, const SavedRun *saved, const Card *card, Kernels wish, size_t available) {
    const bool hopper = on_any_rank(card->arch == 90);
    const bool may_have_cudnn = o->card || !cuda_model() || cuda_model()->cudnn;
    const bool stays_tight = resumes_on_such_a_card(saved, card) && saved->options.memory_was_tight;
    Kernels hungriest = wish;
    if (wish.gemm == GEMM_AUTO && hopper) hungriest.gemm = GEMM_WGMMA;
    if (wish.attention == ATTENTION_AUTO && may_have_cudnn) hungriest.attention = ATTENTION_CUDNN;

    size_t micro_batch = micro_batch_on(DEVICE_CUDA, o, saved);
    Plan plan = plan_for_gpu(o, micro_batch, card->arch, stays_tight ? wish : hungriest, !stays_tight, available);
    if (plan_fits(&planned_gpu, &plan, available)) return plan;
    plan_free(&plan);

    if (!was_typed(o, &o->micro_batch)) micro_batch = AUTO; // an inherited one no longer fits
    plan = plan_for_gpu(o, micro_batch, card->arch, hungriest, true, available);
    if (plan_fits(&planned_gpu, &plan, available)) return plan;
    plan_free(&plan);
    return plan_for_gpu(o, micro_batch, card->arch, wish, false, available);
}

static void check_one_rank_a_gpu(const Ranks *ranks) {
    for (size_t other = 0; other < world.rank; other++)
        if (ranks->info[other].gpu == ranks->card.id)
            die("ranks %zu and %zu have the same GPU, and this one sees %zu; start one rank for each GPU, or use "
                "--device cpu",
                other, world.rank, ranks->card.visible);
}

static void die_with(const char *message) { die("%s", message); }

// Where only one rank has filled in a piece, the sum over the ranks is that piece.
static void all_gather_by_sum(void *pieces, size_t bytes) {
    assert(bytes % 8 == 0);
    sum_words(pieces, world.ranks * bytes / 8, SUM_COUNTS);
}

static Card open_own_card(void) {
    return cuda_model()->open((Host){.die = die_with,
                                     .broadcast = broadcast,
                                     .all_gather = all_gather_by_sum,
                                     .on_any_rank = on_any_rank,
                                     .watch = watch,
                                     .charge = profile_charge,
                                     .waited = &world.waited,
                                     .sent = &world.sent,
                                     .time_limit = time_limit()});
}

// The grouped GEMM takes eight columns at a time. An adapter that has been saved cannot change its rank.
static Text gpu_adapter_problem(const Options *o, const SavedRun *saved) {
    const Tuning *tuning = &o->model.tuning;
    if (!o->model.experts || !tuning->adapted[EXPERTS_PART] || tuning->lora_rank % 8 == 0) return text("%s", "");
    const Text cause =
        text("the experts' adapters on a GPU have a rank that is a multiple of 8, not %zu", tuning->lora_rank);
    if (saved->has_checkpoint || !was_typed(o, &o->lora))
        return text("%s; merge this adapter on the CPU with --steps 0 and --export, and give that model to --init",
                    cause.s);
    return text("%s; use --lora %zu", cause.s, round_up(tuning->lora_rank, 8));
}

// Returns why no GPU can run the model, or "". Its remedy changes flags only if the weights are fresh.
static Text gpu_model_problem(const Options *o, const SavedRun *saved) {
    if (o->precision == PRECISION_FP32) return text("a GPU multiplies only in bf16; use --precision auto");
    if (o->ep > MAX_GPU_EP) return text("an expert group has at most %d GPUs; lower --ep", MAX_GPU_EP);
    const Text problem = gpu_shape_problem(&o->model);
    if (!*problem.s) return gpu_adapter_problem(o, saved);
    if (o->init || saved->has_checkpoint) return text("%.*s; take another model", cause_length(problem), problem.s);
    return problem;
}

// Plans the run, tries the kernels in a child process, opens the card, and chooses the kernels. If the run cannot be on
// the card, `why_not_gpu` says why.
static DeviceSetup set_up_gpu(const Options *o, const Ranks *ranks, const SavedRun *saved) {
    DeviceSetup s = {.device = DEVICE_CUDA, .card = ranks->card};
    s.why_not_gpu = *s.card.problem ? text("%s", s.card.problem) : gpu_model_problem(o, saved);
    if (*s.why_not_gpu.s) return s;

    // The plan is made for the card's whole memory, and not for what happens to be free, so that it repeats.
    size_t memory = SIZE_MAX;
    for (size_t rank = 0; rank < world.ranks; rank++) memory = min_size(memory, ranks->info[rank].gpu_memory);
    s.room = memory - libraries_share(memory);
    const Kernels wish = wished_kernels(o, resumes_on_such_a_card(saved, &s.card) ? &saved->options : NULL);
    s.backend = &planned_gpu;
    s.plan = plan_on_card(o, saved, &s.card, wish, s.room);
    if (s.plan.trains_masked && wish.attention == ATTENTION_CUDNN && attention_is_pinned(o))
        die("--attention cudnn cannot serve examples or --doc-mask, since " CUDNN_HAS_NO_MASK "; use --attention mma");
    s.memory = s.backend->measure(&s.plan);
    if (o->dry_run) return s;

    assert(cuda_model()); // in a build without CUDA, the card always has a problem
    s.backend = &cuda_model()->backend;
    check_one_rank_a_gpu(ranks);
    check_wishes(o, wish, &s.card, false);
    const double start = now();
    const Verdicts verdicts = s.memory.total <= memory ? try_kernels(o, wish, &s.plan, &s.card) : (Verdicts){0};
    s.check_seconds = now() - start;

    s.card = open_own_card();
    s.why_not_gpu = text("%s", s.card.problem);
    if (*s.why_not_gpu.s) return s;
    check_wishes(o, wish, &s.card, true);

    // Only if another program is using the card does the plan shrink to what is free.
    const size_t unused = least_over_ranks(s.card.free);
    const size_t available = unused - min_size(unused, libraries_share(memory) / 2);
    if (s.memory.total > available) {
        plan_free(&s.plan);
        s.plan = plan_on_card(o, saved, &s.card, wish, min_size(available, s.room));
    }
    s.plan.kernels = choose_kernels(&s.passed_over, o, wish, verdicts, s.plan.roomy);
    s.memory = s.backend->measure(&s.plan);
    const Text has = text("%s has %s free", s.card.name, human_bytes((double)s.card.free).s);
    s.why_not_gpu = memory_problem(s.backend, &s.plan, has.s, s.card.free);
    if (*s.why_not_gpu.s) cuda_model()->close();
    return s;
}

// ---------------------------------------------------------------------------------------------------------------------
// The stage

static DeviceSetup set_up_cpu(const Options *o, const SavedRun *saved, const Backend *cpu, size_t available) {
    DeviceSetup s = {.device = DEVICE_CPU, .backend = cpu, .room = available};
    s.plan = plan_for_cpu(o, micro_batch_on(DEVICE_CPU, o, saved), cpu, available);
    s.memory = cpu->measure(&s.plan);
    return s;
}

// Returns a device with a plan that fits it. --device auto takes a GPU if one can run the model, and else the CPU.
static DeviceSetup choose_device(const Options *o, const Ranks *ranks, const SavedRun *saved, const Backend *cpu) {
    DeviceSetup gpu = {0};
    if (ranks->device != DEVICE_CPU) {
        gpu = set_up_gpu(o, ranks, saved);
        if (!*gpu.why_not_gpu.s) return gpu;
        const char *without = !was_typed(o, &o->gpus) ? "" : o->ep > 1 ? " without --gpus and --ep" : " without --gpus";
        if (o->card && o->dry_run) die("%s, or drop --card", gpu.why_not_gpu.s);
        if (ranks->device == DEVICE_CUDA) die("%s, or use --device cpu%s", gpu.why_not_gpu.s, without);
        plan_free(&gpu.plan);
    }

    // Under --dry-run, --gpus may name more ranks than are running. They are taken to share this machine.
    const size_t memory = memory_per_rank(ranks->info, world.ranks) * world.ranks / o->gpus;
    DeviceSetup s = set_up_cpu(o, saved, cpu, memory);
    s.why_not_gpu = gpu.why_not_gpu;
    const char *who = world.ranks > 1 ? "a rank" : "this machine";
    const Text has = text("%s has %s of memory", who, human_bytes((double)memory).s);
    const Text problem = memory_problem(cpu, &s.plan, has.s, memory);
    if (*problem.s && !o->dry_run)
        die("%s%s", problem.s, gpu.card.visible ? text(". It is not on the GPU because %s", s.why_not_gpu.s).s : "");
    return s;
}

// Returns the FLOP/s of all CPU ranks together. They measure at the same time, since they may share cores.
static double measure_total_peak(const RankInfo *info, bool bf16) {
    const Cores cores = info[world.rank].cores;
    barrier();
    const Rates rates = measure_rates(min_size(thread_count(), cores.count), bf16);
    return sum_real(peak_of(rates, cores, thread_count(), neighbours(info, world.ranks, world.rank).on_cores));
}

// Returns the mean over the ranks of their peak TFLOP/s, or NaN for a card that we do not know.
static double peak_tflops(const Options *o, const Ranks *ranks, const DeviceSetup *s) {
    if (!isnan(o->peak_tflops)) return o->peak_tflops;
    if (s->device == DEVICE_CUDA) return sum_real(gpu_peak_tflops(s->card.name)) / (double)world.ranks;
    return measure_total_peak(ranks->info, s->plan.bf16_products) / 1e12 / (double)world.ranks;
}

// ---------------------------------------------------------------------------------------------------------------------
// Getting a GPU ready

// NCCL rounds its channels up to a power of two, so only a limit that is a power of two will hold.
static size_t sms_up_to(const Card *card, size_t limit) {
    size_t sms = 1;
    while (2 * sms <= min_size(limit, card->sms / 2)) sms *= 2;
    return sms;
}

// Tokens are far more bytes than weights and gradients, so NCCL gets more SMs for them, unless --comm-sms was typed.
static CommSms comm_sms(const Options *o, const Card *card) {
    const size_t weights = sms_up_to(card, o->comm_sms);
    const size_t more = least_over_ranks(sms_up_to(card, 16));
    const bool typed = on_any_rank(was_typed(o, &o->comm_sms));
    return (CommSms){.weights = weights, .tokens = typed ? weights : max_size(more, weights)};
}

// Connects the ranks, chooses how their tokens travel, and checks one small step against the CPU model. If the numbers
// are wrong, the experts' kernel falls back from wgmma to mma and then to cuBLAS, so the result may have other kernels
// than `s` had.
static DeviceSetup start_gpu(DeviceSetup s, const Options *o, const Ranks *ranks, const Backend *cpu) {
    profile.by_device = true;
    barrier(); // any rank may still refuse the run, or be slow to read its data
    s.comm_sms = comm_sms(o, &s.card);
    if (world.ranks > 1) cuda_model()->connect(s.plan.layout, s.comm_sms);

    const double start = now();
    Kernels *kernels = &s.plan.kernels;
    kernels->exchange = choose_exchange(&s.passed_over.copy, o, &s.plan, ranks);

    // cuDNN has already been compared with our own attention. So this checks ours, which evaluation and sampling use.
    const AttentionChoice attention = kernels->attention;
    kernels->attention = ATTENTION_MMA;
    Text wrong = check_gpu(s.backend, cpu, &s.plan);
    if (kernels->exchange == EXCHANGE_COPY && on_any_rank(*wrong.s)) { // the fault may be the transport's
        kernels->exchange = EXCHANGE_NCCL;
        wrong = check_gpu(s.backend, cpu, &s.plan);
        if (on_any_rank(*wrong.s)) kernels->exchange = EXCHANGE_COPY;
        else give_up_copying(&s.passed_over.copy, o, "it fails the check at start; please report this");
    }
    const bool wgmma_is_pinned = kernels->gemm == GEMM_WGMMA && gemm_is_pinned(o);
    while (on_any_rank(*wrong.s) && s.plan.config.experts && kernels->gemm != GEMM_CUBLAS) {
        const GemmChoice failed = kernels->gemm;
        const Text why = *wrong.s ? wrong : text("another rank's numbers are off");
        Text *line = failed == GEMM_WGMMA ? &s.passed_over.wgmma : &s.passed_over.mma;
        *line = failure_line("gemm", gemm_name(failed), why.s);
        take_fastest_tilings(kernels, failed == GEMM_WGMMA ? GEMM_MMA : GEMM_CUBLAS, &(ExpertTimes){0});
        wrong = check_gpu(s.backend, cpu, &s.plan);
        if (wgmma_is_pinned && !on_any_rank(*wrong.s)) refuse_pinned("gemm", "wgmma", why.s);
    }
    if (*wrong.s)
        die("on %s the CUDA model disagrees with the CPU's: %s. If you changed train_moe.c or train_moe.cu, change the "
            "other to match; if not, please report this, and use --device cpu",
            s.card.name, wrong.s);
    kernels->attention = attention;
    s.memory = s.backend->measure(&s.plan);
    s.check_seconds += now() - start;
    return s;
}
