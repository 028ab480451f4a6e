// Which rank this process is, and how many there are. The words are those of torch.distributed:
//   rank        one process of a distributed run, and its number, from 0
//   world       all the ranks of the run
//   local rank  a rank's number among those on its own machine, which picks its GPU
//   launcher    the program that starts the ranks, such as torchrun, mpirun or srun
#pragma once
#include "moe/base/base.h"
#include <unistd.h>

// The names of the environment variables through which a launcher tells each rank its place.
typedef struct {
    const char *command; // for messages; the number of ranks follows it
    const char *ranks, *rank, *local_rank, *local_ranks;
    const char *launch_id[2]; // these are the same on all ranks of a launch, and differ between launches
    const char *to_stop;      // how to make the ranks save and stop, since each launcher treats signals in its own way
} Launcher;

// People nest launchers, as in `srun torchrun`, `mpirun torchrun`, or mpirun in a Slurm step, and a rank then inherits
// the variables of them all. This table goes from the innermost to the outermost.
enum { LAUNCHER_TORCHRUN, LAUNCHER_OPEN_MPI, LAUNCHER_MPICH, LAUNCHER_SLURM, NUM_LAUNCHERS };
static const Launcher launchers[NUM_LAUNCHERS] = {
    [LAUNCHER_TORCHRUN] = {.command = "torchrun --no-python --nproc-per-node",
                           .ranks = "WORLD_SIZE",
                           .rank = "RANK",
                           .local_rank = "LOCAL_RANK",
                           .local_ranks = "LOCAL_WORLD_SIZE",
                           .launch_id = {"TORCHELASTIC_RUN_ID", "MASTER_PORT"},
                           .to_stop =
                               "send SIGTERM to torchrun, which allows the ranks 30 s, or send SIGUSR1 to any rank"},
    [LAUNCHER_OPEN_MPI] = {.command = "mpirun --bind-to none -np",
                           .ranks = "OMPI_COMM_WORLD_SIZE",
                           .rank = "OMPI_COMM_WORLD_RANK",
                           .local_rank = "OMPI_COMM_WORLD_LOCAL_RANK",
                           .local_ranks = "OMPI_COMM_WORLD_LOCAL_SIZE",
                           .launch_id = {"PMIX_NAMESPACE"},
                           .to_stop =
                               "send SIGUSR1 to mpirun; after Ctrl-C or SIGTERM it allows the ranks only a second"},
    [LAUNCHER_MPICH] = {.command = "mpiexec -n",
                        .ranks = "PMI_SIZE",
                        .rank = "PMI_RANK",
                        .local_rank = "MPI_LOCALRANKID",
                        .local_ranks = "MPI_LOCALNRANKS",
                        .to_stop = "send SIGUSR1 to mpiexec, or press Ctrl-C once"},
    [LAUNCHER_SLURM] =
        {.command = "srun -n",
         .ranks = "SLURM_STEP_NUM_TASKS",
         .rank = "SLURM_PROCID",
         .local_rank = "SLURM_LOCALID",
         .local_ranks = "SLURM_STEP_TASKS_PER_NODE",
         .launch_id = {"SLURM_JOB_ID", "SLURM_STEP_ID"},
         .to_stop =
             "send SIGUSR1 to srun, or run `scancel --signal=USR1` on the job; SIGTERM makes srun kill the ranks"},
};

static struct {
    size_t rank;
    size_t ranks; // the world size
    size_t local_rank;
    const Launcher *launcher; // the one that started this process, even as the only rank; or NULL
    bool forked;              // train_moe started the ranks itself, for --gpus
    bool on_sockets;          // messages go over sockets, as between GPU ranks; CPU ranks use MPI
    double waited;            // the seconds that this rank has spent waiting for others
    size_t sent;              // the bytes that it has sent to them
} world = {.rank = 0, .ranks = 1};

// Small messages travel along a binary tree with rank 0 at its root. The children of rank r are 2 r + 1 and 2 r + 2,
// if the world has them, so they run from first_child up to, but not including, end_of_children.
static size_t parent_of(size_t rank) { return (rank - 1) / 2; }
static size_t first_child(size_t rank) { return 2 * rank + 1; }
static size_t end_of_children(size_t rank) { return min_size(first_child(rank) + 2, world.ranks); }

// The seconds for which a GPU rank waits for its card, or for a rank that is late or silent.
static double time_limit(void) {
    const char *value = environment("TRAIN_MOE_TIMEOUT", "300");
    char *end;
    double seconds = strtod(value, &end);
    if (*end || !(seconds >= 1 && seconds <= 1e9)) die("TRAIN_MOE_TIMEOUT is \"%s\"; give seconds, from 1 up", value);
    return seconds;
}

// Cleanup that must also happen when the process ends without running its atexit handlers, as it does when a rank
// fails. The token cache sets it, to remove the files of a run that never began.
static void (*before_leaving)(void);

// This is on_die until the ranks are connected. All of them may meet the same error, so the others wait: rank 0 usually
// prints it, and the launcher then ends them. A rank that is still alive after that prints its own error.
static void let_rank_0_report(const char *message) {
    if (world.rank == 0) return;
    sleep(5);
    fprintf(stderr, "train_moe: rank %zu: %s\n", world.rank, message);
    exit(1);
}

// ---------------------------------------------------------------------------------------------------------------------
// Finding the launcher

static bool has_variable(const char *name) { return *environment(name, ""); }

static size_t environment_count(const char *name, size_t otherwise) {
    return has_variable(name) ? strtoull(environment(name, ""), NULL, 10) : otherwise;
}

static bool has_launched(const Launcher *l) { return has_variable(l->ranks) && has_variable(l->rank); }

// Returns the launcher that started this very process, or NULL.
static const Launcher *innermost_launcher(void) {
    const Launcher *srun = &launchers[LAUNCHER_SLURM];

    // A launcher that starts each process also gives it a local rank. Many other programs copy torchrun's variables,
    // the local rank included, but they do not set its run id.
    for (const Launcher *l = launchers; l < srun; l++) {
        bool is_imitation = l == &launchers[LAUNCHER_TORCHRUN] && !has_variable("TORCHELASTIC_RUN_ID");
        if (has_launched(l) && has_variable(l->local_rank) && !is_imitation) return l;
    }

    // Any other rank was set by hand, or by a scheduler for a whole machine, or as a copy of Slurm's, which
    // `srun --mpi=pmi2` makes. We take it for such a copy if it has the same world size as Slurm's.
    for (const Launcher *l = launchers; l < srun; l++) {
        bool is_copy = has_launched(srun) && environment_count(l->ranks, 0) == environment_count(srun->ranks, 0);
        if (has_launched(l) && !is_copy) return l;
    }
    return has_launched(srun) ? srun : NULL;
}

// Fills in `world` from the launcher's variables.
static void find_launcher(void) {
    const Launcher *l = innermost_launcher();
    world.launcher = l;
    if (!l) return;
    world.ranks = max_size(environment_count(l->ranks, 1), 1);
    if (world.ranks == 1) return;
    world.rank = environment_count(l->rank, 0);
    world.local_rank = environment_count(l->local_rank, environment_count("SLURM_LOCALID", world.rank));
    if (world.rank >= world.ranks)
        die("%s is %zu, and %s only %zu; mend or unset them", l->rank, world.rank, l->ranks, world.ranks);
    on_die = let_rank_0_report;
}
