// Starting as one rank of many: a fair share of the machine, and the check that all ranks mean the same run.
#pragma once
#include "collectives.h"
#include "gpu.h"
#include "machine.h"
#include "options.h"
#include "rendezvous.h"

// Where a rank runs.
typedef struct {
    uint64_t host;
    Cores cores;
    MemoryLimits memory;
    uint64_t gpu, gpu_memory;
} Seat;

// How many ranks are on this one's machine, and how many of them may use any of its cores. Both count itself.
typedef struct {
    size_t on_machine, on_cores;
} Neighbours;

static Neighbours neighbours(const Seat *seats, size_t ranks, size_t rank) {
    Neighbours n = {0, 0};
    for (const Seat *other = seats; other < seats + ranks; other++) {
        uint64_t common = 0;
        for (size_t i = 0; i < LENGTH(other->cores.bits); i++)
            common |= other->cores.bits[i] & seats[rank].cores.bits[i];
        n.on_machine += other->host == seats[rank].host;
        n.on_cores += other->host == seats[rank].host && common;
    }
    return n;
}

static bool group_spans_machines(const Seat *seats, Layout layout) {
    for (size_t rank = 0; rank < layout.ranks; rank++)
        if (seats[rank].host != seats[rank - rank % layout.ep].host) return true;
    return false;
}

// The least that any rank has, so that all of them choose the same micro-batch.
static size_t memory_per_rank(const Seat *seats, size_t ranks) {
    size_t least = SIZE_MAX;
    for (const Seat *seat = seats; seat < seats + ranks; seat++)
        for (size_t i = 0; i < LENGTH(seat->memory.of); i++) {
            size_t sharers = 1;
            for (const Seat *other = seats; other < seats + ranks; other++)
                sharers +=
                    other != seat && other->host == seat->host && other->memory.of[i].owner == seat->memory.of[i].owner;
            least = min_size(least, seat->memory.of[i].bytes / sharers);
        }
    return least;
}

// --gpus N starts its ranks itself, unless a launcher has.
static void start_local_ranks(Options *o) {
    if (o->gpus == AUTO) return;
    if (o->device == DEVICE_AUTO) o->device = DEVICE_CUDA;
    if (o->dry_run) return;
    if (o->device == DEVICE_CPU || !cuda_model())
        die("--gpus starts ranks on GPUs%s; for CPU ranks use `mpirun -np %zu`, and to size them --dry-run --device "
            "cpu",
            cuda_model() ? ", not with --device cpu" : ", and this build has no CUDA", o->gpus);
    if (world.ranks > 1 && o->gpus != world.ranks)
        die("--gpus is %zu, but a launcher has started %zu ranks, which take a GPU each; drop the flag", o->gpus,
            world.ranks);
    if (o->gpus > MAX_LOCAL_RANKS && world.ranks == 1)
        die("--gpus %zu is more than one machine has; start a rank for each GPU with srun, mpirun or torchrun",
            o->gpus);
    if (o->gpus > world.ranks) fork_ranks(o->gpus);
}

// Several ranks take GPUs if they see any, and then never fall back to the CPU.
static void connect_ranks(Options *o, const Card *card) {
    if (world.ranks == 1) return;
    if (o->device == DEVICE_CPU || (o->device == DEVICE_AUTO && !card->visible)) {
        mpi_start(o->device == DEVICE_CPU ? "" : text(". They are not on GPUs because %s", card->problem).s);
        return;
    }
    o->device = DEVICE_CUDA;
    if (!card->visible) die("%s, or use --device cpu%s", card->problem, o->gpus == AUTO ? "" : " without --gpus");
    if (world.forked && card->visible < world.ranks)
        die("--gpus is %zu, and this machine shows %zu; lower it, or check CUDA_VISIBLE_DEVICES", world.ranks,
            card->visible);
    if (!cuda_model()->connect)
        die("%zu GPUs need NCCL, which this build lacks; install libnccl-dev or the wheel nvidia-nccl-cu12 or -cu13, "
            "or set NCCL_HOME, and make again",
            world.ranks);
    if (!world.forked && !o->out)
        die("GPU ranks from a launcher find each other through --out; give a folder that all of them share, or "
            "--device cpu");
    if (!world.forked) meet_ranks(o->out);
}

// Returns every rank's seat, and this one's card. Ranks that may use the same cores split them, unless OMP_NUM_THREADS
// says otherwise.
static Seat *ranks_start(Options *o, Card *card) {
    start_local_ranks(o);
    if (!cuda_model()) *card = (Card){.problem = "this build has no CUDA; install the CUDA toolkit and make again"};
    else if (o->device != DEVICE_CPU) *card = cuda_model()->find(world.local_rank);
    connect_ranks(o, card);
    if (world.rank && !freopen("/dev/null", "w", stdout)) die("cannot open /dev/null: %s", strerror(errno));
    Seat *seats = allocate(world.ranks, sizeof *seats);
    seats[world.rank] = (Seat){host_key(), usable_cores(), memory_limits(), card->id, card->memory};
    sum_words(seats, world.ranks * sizeof *seats / 8, false); // the others' are 0 here
    if (world.ranks > 1 && !*environment("OMP_NUM_THREADS", ""))
        use_threads(max_size(seats[world.rank].cores.count / neighbours(seats, world.ranks, world.rank).on_cores, 1));
    return seats;
}

// FLOP/s of all ranks together. Where ranks outnumber their cores, each has only a part of what it measures.
static double measure_total_peak(const Seat *seats) {
    size_t threads = thread_count() * neighbours(seats, world.ranks, world.rank).on_cores;
    double share = fmin(1, (double)max_size(seats[world.rank].cores.count, thread_count()) / (double)threads);
    barrier();
    return sum_real(measure_peak() * share);
}

static void ranks_finish(Seat *seats) {
    if (!seats) return;
    barrier(); // rank 0 hears of errors only while it waits
    transport_finish();
    free(seats);
}

// The data and the tokenizer may lie at another path on each machine, so they are compared by content later.
static void check_same_flags(const Options *o) {
    FOR_OPTIONS(option) {
        bool is_data = option->field == AT(data) || option->field == AT(val_data) || option->field == AT(tokenizer);
        Text value = option_get(o, option);
        if (!same_as_rank_0(is_data ? equal(value.s, "none") : random_key(0, value.s)))
            die("--%s is %s here, but not on rank 0; start all ranks with the same flags and files", option->flag,
                value.s);
    }
    const Config *c = &o->model;
    if (!same_as_rank_0(random_key(2U * c->qk_norm + c->renormalize, json_real(c->norm_eps).s)))
        die("the model's config.json is not the same here as on rank 0; give every rank the same files");
}
