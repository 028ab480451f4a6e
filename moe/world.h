// Which rank this process is, and of how many.
#pragma once
#include "base.h"
#include <unistd.h>

// What a launcher puts in the environment.
typedef struct {
    const char *command; // takes the number of ranks
    const char *ranks, *rank, *local_rank, *local_ranks;
} Launcher;

static struct {
    size_t rank, ranks, local_rank;
    const Launcher *launcher; // if one started us, if only as one rank
    bool forked;              // by --gpus
    bool on_sockets;          // as GPU ranks are; CPU ranks use MPI
    double waited;            // seconds spent waiting for other ranks
    size_t sent;              // bytes posted to them
} world = {0, 1};

static size_t environment_count(const char *name, size_t otherwise) {
    return *environment(name, "") ? strtoull(environment(name, ""), NULL, 10) : otherwise;
}

// Seconds that a GPU rank waits for one that is late or silent, or for its card.
static double time_limit(void) {
    const char *value = environment("TRAIN_MOE_TIMEOUT", "300");
    char *end;
    double seconds = strtod(value, &end);
    if (*end || !(seconds >= 1 && seconds <= 1e9)) die("TRAIN_MOE_TIMEOUT is \"%s\"; give seconds, from 1 up", value);
    return seconds;
}

// Until the ranks can talk, all may have the same complaint. They give rank 0 time to speak, and its launcher to act.
static void let_rank_0_speak(const char *message) {
    if (!world.rank) return;
    sleep(5);
    fprintf(stderr, "train_moe: rank %zu: %s\n", world.rank, message);
    exit(1);
}

// torchrun may itself run under srun, so the order matters.
static void find_launcher(void) {
    static const Launcher launchers[] = {
        {"mpirun --bind-to none -np", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK",
         "OMPI_COMM_WORLD_LOCAL_SIZE"},
        {"torchrun --no-python --nproc-per-node", "WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
        {"mpiexec -n", "PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
        {"srun -n", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"}};
    for (const Launcher *l = launchers; l < launchers + LENGTH(launchers) && !world.launcher; l++) {
        if (!*environment(l->ranks, "") || !*environment(l->rank, "")) continue;
        world.launcher = l;
        world.ranks = max_size(environment_count(l->ranks, 1), 1);
        if (world.ranks == 1) return;
        world.rank = environment_count(l->rank, 0);
        world.local_rank = environment_count(l->local_rank, environment_count("SLURM_LOCALID", world.rank));
        if (world.rank >= world.ranks)
            die("%s is %zu, and %s only %zu; mend or unset them", l->rank, world.rank, l->ranks, world.ranks);
        on_die = let_rank_0_speak;
    }
}
