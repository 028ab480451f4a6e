// The CPU or a GPU? And getting a GPU ready.
#pragma once
#include "gpu_check.h"
#include "profile.h"
#include "sizing.h"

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

static void die_with(const char *message) { die("%s", message); }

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

// Connects the ranks, and lets no run start on wrong numbers.
static void start_gpu(Run *run, const Backend *cpu) {
    Plan *plan = &run->plan;
    const Backend *gpu = run->device.backend;
    profile.by_device = true;
    barrier(); // any rank may still refuse the run, or be slow to read its data
    if (world.ranks > 1) cuda_model()->connect(plan->layout, comm_sms(run));

    double start = now();
    Text wrong = check_gpu(gpu, cpu, plan);
    if (on_any_rank(*wrong.s) && plan->config.experts && plan->gemm != GEMM_CUBLAS) {
        run->why_cublas = *wrong.s ? wrong : text("another rank's numbers are off");
        plan->gemm = GEMM_CUBLAS;
        run->memory = gpu->measure(plan);
        wrong = check_gpu(gpu, cpu, plan);
    }
    if (*wrong.s)
        die("on %s the CUDA model disagrees with the CPU's: %s. If you changed train_moe.c or train_moe.cu, change the "
            "other to match; if not, please report this, and use --device cpu",
            run->card.name, wrong.s);
    run->check_seconds = now() - start;
}
