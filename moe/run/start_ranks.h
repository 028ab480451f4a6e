// The stage of starting that creates or joins the other ranks, and the check that all of them mean the same run.
#pragma once
#include "moe/base/threads.h"
#include "moe/checkpoint/hf_config.h"
#include "moe/model/cuda_api.h"
#include "moe/ranks/collectives.h"
#include "moe/ranks/hosts.h"
#include "moe/ranks/rendezvous.h"
#include "moe/run/cards.h"
#include "moe/run/options.h"

typedef struct {
    RankInfo *info; // for each rank
    Card card;      // this rank's GPU, which has been found but not opened
    // As --device, except that "auto" becomes cuda under --gpus, or when several ranks see GPUs. Such ranks have
    // connected as GPU ranks do, and so cannot fall back to the CPU.
    DeviceChoice device;
} Ranks;

// --gpus N forks its ranks itself, unless a launcher has started them.
static void start_local_ranks(size_t gpus, DeviceChoice device) {
    if (device == DEVICE_CPU || !cuda_model())
        die("--gpus starts ranks on GPUs%s; for CPU ranks drop it and use `mpirun -np %zu`, or to size them add "
            "--dry-run --device cpu",
            cuda_model() ? ", not with --device cpu" : ", and this build has no CUDA", gpus);
    if (world.ranks > 1 && gpus != world.ranks)
        die("--gpus is %zu, but a launcher has started %zu ranks, which take a GPU each; drop the flag", gpus,
            world.ranks);
    if (gpus > MAX_LOCAL_RANKS && world.ranks == 1)
        die("--gpus %zu is more than one machine has; start a rank for each GPU with srun, mpirun or torchrun", gpus);
    if (gpus > world.ranks) fork_ranks(gpus);
}

// Under `mpirun torchrun`, MPI would take all of a machine's workers for the one process that it started there.
static bool shares_an_mpi_rank(void) {
    const bool under_mpi = has_launched(&launchers[LAUNCHER_OPEN_MPI]) || has_launched(&launchers[LAUNCHER_MPICH]) ||
                           has_launched(&launchers[LAUNCHER_SLURM]);
    return under_mpi && has_variable("TORCHELASTIC_RUN_ID") &&
           environment_count(launchers[LAUNCHER_TORCHRUN].local_ranks, 1) > 1;
}

static void connect_cpu_ranks(DeviceChoice device, const Card *card) {
    const Text why = device == DEVICE_CPU ? (Text){""} : text(". They are not on GPUs because %s", card->problem);
    if (shares_an_mpi_rank())
        die("torchrun starts ranks on GPUs only; start CPU ranks with `mpirun -np %zu` alone%s", world.ranks, why.s);
    mpi_start(why.s);
}

static void connect_gpu_ranks(const Options *o, const Card *card) {
    if (!card->visible) die("%s, or use --device cpu%s", card->problem, o->gpus == AUTO ? "" : " without --gpus");
    if (world.forked && card->visible < world.ranks)
        die("--gpus is %zu, and this machine shows %zu; lower it, or check CUDA_VISIBLE_DEVICES", world.ranks,
            card->visible);
    if (!cuda_model()->connect)
        die("%zu GPUs need NCCL, which this build lacks; install libnccl-dev or the wheel nvidia-nccl-cu12 or -cu13, "
            "or set NCCL_HOME, and make again",
            world.ranks);
    if (world.forked) return; // fork_ranks has connected them
    if (!o->out)
        die("GPU ranks from a launcher find each other through --out; give a folder that all of them share, or "
            "--device cpu");
    meet_ranks(o->out);
}

// Only rank 0 prints, but NCCL's log must be seen from any rank. NCCL keeps the stream that was stdout when it was
// loaded, so that stream and its descriptor stay open, and only the variable `stdout` changes. Setting NCCL_DEBUG_FILE
// to /dev/stderr would not do, since NCCL would empty a file that stderr goes to. Where glibc is absent, so is NCCL.
static void silence_own_output(void) {
#ifdef __GLIBC__
    FILE *sink = fopen("/dev/null", "w");
    if (sink) stdout = sink;
#else
    FILE *sink = freopen("/dev/null", "w", stdout);
#endif
    if (!sink) die("cannot open /dev/null: %s", strerror(errno));
}

static RankInfo *gather_rank_info(const Card *card) {
    const RankInfo own = {.host = host_key(),
                          .cores = usable_cores(),
                          .memory = memory_limits(),
                          .millicpus = cgroup_millicpus(""),
                          .gpu = card->id,
                          .gpu_memory = card->memory};
    return gather_from_ranks(&own, sizeof own);
}

// A dry run plans for the card that --card names. One that asks for GPUs and has none plans for an H100.
static void imagine_card(Ranks *ranks, const Options *o) {
    if (o->card && o->device == DEVICE_CPU) die("--card plans for a GPU, and --device cpu does not; drop one of them");
    if (!o->card && (ranks->device != DEVICE_CUDA || !*ranks->card.problem)) return;
    ranks->device = DEVICE_CUDA;
    ranks->card = named_card(o->card ? o->card : "H100");
}

static Ranks start_ranks(const Options *o) {
    Ranks ranks = {.device = o->gpus != AUTO && o->device == DEVICE_AUTO ? DEVICE_CUDA : o->device};
    if (o->gpus != AUTO && !o->dry_run) start_local_ranks(o->gpus, ranks.device);
    if (!cuda_model())
        ranks.card = (Card){.problem = "this build has no CUDA; install the CUDA toolkit and make again"};
    else if (ranks.device != DEVICE_CPU) ranks.card = cuda_model()->find(world.local_rank);

    if (world.ranks > 1) {
        if (ranks.device == DEVICE_AUTO && ranks.card.visible) ranks.device = DEVICE_CUDA;
        if (ranks.device == DEVICE_CUDA) connect_gpu_ranks(o, &ranks.card);
        else connect_cpu_ranks(ranks.device, &ranks.card);
    }
    if (world.rank > 0) silence_own_output();
    if (o->dry_run) imagine_card(&ranks, o);
    ranks.info = gather_rank_info(&ranks.card);
    limit_threads(threads_of_rank(ranks.info, world.ranks, world.rank));
    return ranks;
}

static void finish_ranks(Ranks *ranks) {
    if (!ranks->info) return;
    barrier(); // rank 0 hears of other ranks' errors only while it waits
    transport_finish();
    free(ranks->info);
}

// ---------------------------------------------------------------------------------------------------------------------
// All ranks must agree

// The data and the tokenizer may have another path on each machine, and start_data.h compares their content.
static void check_same_flags(const Options *o) {
    FOR_OPTIONS(flag) {
        const Text value = flag_get(o, flag);
        if (!same_as_rank_0(flag->per_machine ? equal(value.s, "none") : random_key(0, value.s)))
            die("--%s is %s here, but not on rank 0; start all ranks with the same flags and files", flag->name,
                value.s);
    }
    uint64_t weights = o->mix.count;
    for (size_t i = 0; i < o->mix.count; i++) weights = random_key(weights, json_real(o->mix.at[i].weight).s);
    if (!same_as_rank_0(weights))
        die("--mix has other weights here than on rank 0; start all ranks with the same flags");
    // These act differently when typed, even with the value that they would have had anyway.
    const void *const fields[] = {&o->gemm, &o->attention, &o->exchange, &o->micro_batch};
    for (size_t i = 0; i < LENGTH(fields); i++)
        if (!same_as_rank_0(was_typed(o, fields[i])))
            die("--%s is given to only some ranks; start all ranks with the same flags",
                option_table[row_of_field(o, fields[i])].name);
}

// This covers what a config.json sets and no flag does.
static void check_same_config(const Config *c) {
    const Bytes fingerprint = config_fingerprint(*c);
    check_same_files(hash_bytes(fingerprint.at, fingerprint.size), "the model's config.json");
    free(fingerprint.at);
}
