// What a rank makes of its launchers' variables. dev/tests/cuda/test_launchers.py runs the real launchers.
#pragma once
#include "dev/tests/c/harness.h"

#define BY_SRUN "SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=2 SLURM_LOCALID=0 SLURM_JOB_ID=7 SLURM_STEP_ID=1 "
#define BY_MPIRUN "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_RANK=1 PMIX_NAMESPACE=11 "
#define BY_MPIEXEC "PMI_SIZE=6 PMI_RANK=5 MPI_LOCALRANKID=2 "
#define BY_TORCHRUN "WORLD_SIZE=8 RANK=7 LOCAL_RANK=3 TORCHELASTIC_RUN_ID=a MASTER_PORT=29500 "
#define BY_HAND "WORLD_SIZE=2 RANK=1 " // as Kubeflow also sets them, once for a whole machine

// Makes these the only variables. A later one replaces an earlier one of the same name.
static void launch_with(const char *variables) {
    extern char **environ;
    static char *none[1];
    environ = none;
    Arguments words = split(variables);
    for (int i = 1; i < words.count; i++) CHECK(putenv(words.at[i]) == 0);
    memset(&world, 0, sizeof world);
    find_launcher();
    on_die = NULL;
}

TEST(innermost_launcher_wins) {
    static const struct {
        const char *variables, *command;
        size_t rank, local_rank;
    } cases[] = {
        {.variables = BY_SRUN, .command = "srun", .rank = 2},
        {.variables = BY_SRUN "PMI_SIZE=3 PMI_RANK=2", .command = "srun", .rank = 2}, // srun --mpi=pmi2
        {.variables = BY_SRUN "WORLD_SIZE=3 RANK=2", .command = "srun", .rank = 2},
        {.variables = BY_SRUN BY_HAND, .command = "torchrun", .rank = 1},
        {.variables = BY_SRUN "PMI_SIZE=6 PMI_RANK=5", .command = "mpiexec", .rank = 5},
        {.variables = BY_SRUN BY_MPIRUN, .command = "mpirun", .rank = 3, .local_rank = 1},
        {.variables = BY_SRUN BY_MPIEXEC, .command = "mpiexec", .rank = 5, .local_rank = 2},
        {.variables = BY_SRUN BY_TORCHRUN, .command = "torchrun", .rank = 7, .local_rank = 3},
        {.variables = BY_MPIRUN BY_TORCHRUN, .command = "torchrun", .rank = 7, .local_rank = 3},
        {.variables = BY_MPIEXEC BY_TORCHRUN, .command = "torchrun", .rank = 7, .local_rank = 3},
        {.variables = BY_SRUN BY_MPIRUN BY_TORCHRUN, .command = "torchrun", .rank = 7, .local_rank = 3},
        {.variables = BY_HAND, .command = "torchrun", .rank = 1, .local_rank = 1},
        {.variables = BY_HAND BY_MPIRUN, .command = "mpirun", .rank = 3, .local_rank = 1},
        {.variables = BY_HAND BY_MPIEXEC, .command = "mpiexec", .rank = 5, .local_rank = 2},
        {.variables = BY_MPIRUN "WORLD_SIZE=1 RANK=0 LOCAL_RANK=0 TORCHELASTIC_RUN_ID=none", .command = "torchrun"},
        {.variables = BY_MPIRUN "WORLD_SIZE=1 RANK=0 LOCAL_RANK=0", .command = "mpirun", .rank = 3, .local_rank = 1},
    };
    for (size_t i = 0; i < LENGTH(cases); i++) {
        launch_with(cases[i].variables);
        CHECK(world.launcher);
        if (!starts_with(world.launcher->command, cases[i].command) || world.rank != cases[i].rank ||
            world.ranks != cases[i].rank + 1 || world.local_rank != cases[i].local_rank)
            fail("%s gives rank %zu of %zu, locally %zu, by %s", cases[i].variables, world.rank, world.ranks,
                 world.local_rank, world.launcher->command);
    }
    launch_with("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0 WORLD_SIZE=4"); // a batch script
    CHECK(!world.launcher);
}

TEST(notice_is_named_by_the_launchers_own_variables) {
    static const char *const others[] = {"PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID", "TORCHELASTIC_RUN_ID",
                                         "MASTER_PORT"};
    static const char *const launches[] = {BY_SRUN, BY_MPIRUN, BY_MPIEXEC, BY_TORCHRUN};
    for (size_t l = 0; l < LENGTH(launches); l++) {
        launch_with(launches[l]);
        Text path = notice_path("run", 0);
        for (size_t i = 0; i < LENGTH(others); i++) {
            launch_with(text("%s %s=99", launches[l], others[i]).s);
            bool own = strstr(launches[l], others[i]);
            CHECK(equal(notice_path("run", 0).s, path.s) == !own);
        }
    }
}

// SIGUSR1 would kill torchrun and leave its workers running, and SIGTERM would make srun kill its tasks.
TEST(banner_says_how_to_stop_under_each_launcher) {
    static const char *const cases[][2] = {
        {"WORLD_SIZE=1 RANK=0 LOCAL_RANK=0 TORCHELASTIC_RUN_ID=a", "SIGTERM to torchrun"},
        {"OMPI_COMM_WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=0", "SIGUSR1 to mpirun"},
        {"PMI_SIZE=1 PMI_RANK=0", "SIGUSR1 to mpiexec"},
        {"SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0", "SIGUSR1 to srun"},
    };
    for (size_t i = 0; i < LENGTH(cases); i++) {
        const char *out = succeed(text("%s %s", cases[i][0], COMMAND(TINY)).s).out;
        CHECK(strstr(out, text("to save and stop, send %s", cases[i][1]).s));
    }
}

// Each of torchrun's workers would tell MPI that it is the one rank that mpirun started.
TEST(cpu_ranks_under_torchrun_are_refused) {
    Text command = text(BY_MPIRUN BY_TORCHRUN "RANK=0 LOCAL_WORLD_SIZE=4 %s", COMMAND(TINY));
    check_refusal(shell(command.s), command.s, "torchrun|mpirun -np 8");
}
