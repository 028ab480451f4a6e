// The CPU or a GPU? And getting a GPU ready.
#pragma once
#include "gpu_check.h"
#include "profile.h"
#include "sizing.h"
#include <pthread.h>

// Dense bf16 TFLOP/s with fp32 sums, from NVIDIA's data sheets. The first name that a card's has as whole words counts.
static double gpu_peak_tflops(const char *name) {
    static const struct {
        const char *name;
        double tflops;
    } cards[] = {{"MIG", NAN},         {"Laptop", NAN},
                 {"B200", 2250},       {"GH200", 989},
                 {"H200 NVL", 835},    {"H200", 989},
                 {"H100 NVL", 835},    {"H100 PCIe", 756},
                 {"H100", 989},        {"H800 PCIe", 756},
                 {"H800", 989},        {"A100", 312},
                 {"A800", 312},        {"A30", 165},
                 {"A40", 149.7},       {"A10", 125},
                 {"A10G", 70},         {"L40S", 362},
                 {"L40", 181},         {"L4", 121},
                 {"RTX A6000", 154.8}, {"RTX 6000 Ada", 364.2},
                 {"RTX 3090 Ti", 80},  {"RTX 3090", 71},
                 {"RTX 4090 D", NAN},  {"RTX 4090", 165.2},
                 {"RTX 5090 D", NAN},  {"RTX 5090", 209.5}};
    Text words = text(" %s ", name);
    for (char *dash; (dash = strchr(words.s, '-'));) *dash = ' ';
    for (size_t i = 0; i < LENGTH(cards); i++)
        if (strstr(words.s, text(" %s ", cards[i].name).s)) return cards[i].tflops;
    return NAN;
}

static const char *_Atomic instead_of_wgmma; // while that kernel is on trial, the --gemm that has passed

// A message has its cause, and after a semicolon the remedy.
static void die_with(const char *message) {
    const char *instead = instead_of_wgmma;
    if (instead)
        die("the wgmma kernel failed the check at start: %.*s; please report this, and use --gemm %s",
            (int)strcspn(message, ";"), message, instead);
    die("%s", message);
}

static void check_one_rank_a_gpu(const Run *run) {
    for (size_t other = 0; other < world.rank; other++)
        if (run->seats[other].gpu == run->card.id)
            die("ranks %zu and %zu have the same GPU, and this one sees %zu; start one rank for each GPU, or use "
                "--device cpu",
                other, world.rank, run->card.visible);
}

// The micro-batch of a run that is resumed on another kind of device is chosen afresh, unless it was given.
static void plan_for(Run *run, DeviceChoice device, const Backend *backend, size_t memory) {
    Options *o = &run->options;
    if (run->resumed && run->saved.device != device && !typed(o, &o->micro_batch)) o->micro_batch = AUTO;
    run->device.backend = backend;
    plan_memory(run, memory);
}

// Plans the run for the card, and opens it. Returns why that cannot be, with the remedy, or "".
static Text take_gpu(Run *run) {
    Options *o = &run->options;
    const Cuda *cuda = cuda_model();
    bool imagined = o->dry_run && o->device == DEVICE_CUDA && cuda && *run->card.problem;
    if (*run->card.problem && !imagined) return text("%s", run->card.problem);
    Text problem = gpu_shape_problem(&o->model);
    if (*problem.s) return problem;

    size_t memory = imagined ? 80000000000 : SIZE_MAX, micro_batch = o->micro_batch;
    for (size_t rank = 0; !imagined && rank < world.ranks; rank++)
        memory = min_size(memory, run->seats[rank].gpu_memory);
    if (!o->dry_run) {
        check_one_rank_a_gpu(run);
        run->card =
            cuda->open((Host){die_with, broadcast, watch, profile_charge, &world.waited, &world.sent, time_limit()});
        if (*run->card.problem) return text("%s", run->card.problem);
        if (o->gemm == GEMM_WGMMA && o->model.experts && !run->card.wgmma)
            die(run->card.arch == 90
                    ? "--gemm wgmma needs a build for sm_90a, and this has none for %s (sm_%zu); make again with "
                      "CUDA_ARCHS=90, or use --gemm mma"
                    : "--gemm wgmma needs a Hopper card, such as an H100, and %s is sm_%zu; use --gemm mma",
                run->card.name, run->card.arch);
    }
    plan_for(run, DEVICE_CUDA, &cuda->backend, memory);
    if (!o->dry_run)
        problem = memory_problem(run, text("%s has %s free", run->card.name, human_bytes((double)run->card.free).s).s,
                                 run->card.free);
    if (*problem.s) cuda->close(), o->micro_batch = micro_batch;
    return problem;
}

// Leaves o->device at what it chose, with a plan that fits there.
static void choose_device(Run *run, const Backend *cpu) {
    Options *o = &run->options;
    if (o->device != DEVICE_CPU) {
        run->why_not_gpu = take_gpu(run);
        if (*run->why_not_gpu.s && o->device == DEVICE_CUDA)
            die("%s, or use --device cpu%s", run->why_not_gpu.s, given(o, &o->gpus) ? " without --gpus" : "");
        o->device = *run->why_not_gpu.s ? DEVICE_CPU : DEVICE_CUDA;
    }
    if (o->device == DEVICE_CUDA) return;
    // Ranks that are only being sized are taken to share this machine.
    size_t memory = memory_per_rank(run->seats, world.ranks) * world.ranks / o->gpus;
    plan_for(run, DEVICE_CPU, cpu, memory);
    Text has = text("%s has %s of memory", world.ranks > 1 ? "a rank" : "this machine", human_bytes((double)memory).s);
    Text problem = memory_problem(run, has.s, memory);
    if (*problem.s && !o->dry_run)
        die("%s%s", problem.s,
            run->card.visible ? text(". It is not on the GPU because %s", run->why_not_gpu.s).s : "");
}

// NCCL rounds its channels up to a power of two, so a limit that is to hold has to be one.
static size_t comm_sms(const Run *run) {
    size_t sms = 1;
    while (2 * sms <= min_size(run->options.comm_sms, run->card.sms / 2)) sms *= 2;
    return sms;
}

// A thread of its own, since any CUDA call may block behind a kernel that never ends. So may CUDA's handler for exit.
static void *watch_wgmma(void *seconds) {
    for (size_t ticks = 0; instead_of_wgmma; ticks++) { // a suspended job is not a stalled one
        usleep(10000);
        if ((double)ticks / 100 > *(double *)seconds) atexit(leave_at_once), die_with("it has stalled for ten seconds");
    }
    return NULL;
}

// The plan's kernel has passed, in `seconds`, so whatever goes wrong now is the wgmma kernel's doing.
static void check_wgmma(Run *run, const Backend *cpu, double seconds) {
    pthread_t watcher;
    double limit = seconds + 10;
    barrier();
    instead_of_wgmma = gemm_name(run->plan.gemm);
    run->plan.gemm = GEMM_WGMMA;
    if (pthread_create(&watcher, NULL, watch_wgmma, &limit)) die("cannot start a thread; raise `ulimit -u`");
    Text wrong = check_gpu(run->device.backend, cpu, &run->plan);
    if (*wrong.s) die_with(wrong.s);
    instead_of_wgmma = NULL;
    pthread_join(watcher, NULL);
    run->why_cublas = text("%s", "");
}

// Connects the ranks, and lets no run start on wrong numbers.
static void start_gpu(Run *run, const Backend *cpu) {
    Plan *plan = &run->plan;
    const Backend *gpu = run->device.backend;
    bool wgmma = plan->gemm == GEMM_WGMMA && plan->config.experts;
    profile.by_device = true;
    barrier(); // any rank may still refuse the run, or be slow to read its data
    if (world.ranks > 1) cuda_model()->connect(plan->layout, comm_sms(run));

    double start = now();
    if (wgmma) plan->gemm = GEMM_MMA;
    Text wrong = check_gpu(gpu, cpu, plan);
    if (on_any_rank(*wrong.s) && plan->config.experts && plan->gemm != GEMM_CUBLAS) {
        run->why_cublas = *wrong.s ? wrong : text("another rank's numbers are off");
        plan->gemm = GEMM_CUBLAS;
        wrong = check_gpu(gpu, cpu, plan);
    }
    if (*wrong.s)
        die("on %s the CUDA model disagrees with the CPU's: %s. If you changed train_moe.c or train_moe.cu, change the "
            "other to match; if not, please report this, and use --device cpu",
            run->card.name, wrong.s);
    if (wgmma) check_wgmma(run, cpu, now() - start);
    run->memory = gpu->measure(plan);
    run->check_seconds = now() - start;
}
