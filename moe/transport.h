// How CPU ranks reach each other. This is the only file that knows MPI; one process needs none of it.
//
// Messages are posted, and wait_for_messages ends them all. Between two ranks they match in the order of posting.
#pragma once
#include "base.h"
#include <sched.h>
#include <unistd.h>

static struct {
    size_t rank, ranks;
    const char *launched; // by mpirun or the like, if only as one rank: the variable that says so
    double waited;        // seconds spent waiting for other ranks
    size_t sent;          // bytes posted to them
} world = {0, 1};

// Launchers say so in the environment. Without one MPI is never started, which saves a third of a second.
static void find_launcher(void) {
    static const char *const names[][2] = {{"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"},
                                           {"PMI_SIZE", "PMI_RANK"},
                                           {"WORLD_SIZE", "RANK"},
                                           {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID"}};
    for (size_t i = 0; i < LENGTH(names) && !world.launched; i++) {
        if (!*environment(names[i][0], "") || !*environment(names[i][1], "")) continue;
        world.launched = names[i][0];
        world.ranks = max_size(strtoull(environment(names[i][0], ""), NULL, 10), 1);
        world.rank = world.ranks > 1 ? strtoull(environment(names[i][1], ""), NULL, 10) : 0;
    }
}

// Every rank has the same complaint and no way to tell the others. They leave it to rank 0, and give it time to speak.
static void refuse_launch(const char *message) {
    if (world.rank == 0) die("%s. To run alone, unset %s", message, world.launched);
    sleep(2);
    exit(1);
}

#ifdef WITH_MPI
#include <mpi.h>

enum { DATA_TAG, ERROR_TAG, MESSAGE_LIMIT = 1 << 30, ERROR_SECONDS = 60 };

static struct {
    MPI_Request *requests;
    int count, room;
} pending;

static MPI_Request *new_request(void) {
    if (pending.count == pending.room)
        pending.requests =
            reallocate(pending.requests, (size_t)(pending.room = 2 * pending.room + 64), sizeof(MPI_Request));
    return &pending.requests[pending.count++];
}

static void abort_with(const char *message, size_t rank) {
    if (rank) fprintf(stderr, "train_moe: rank %zu: %s\n", rank, message);
    else fprintf(stderr, "train_moe: %s\n", message);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

// Many ranks may meet the same error, so they all tell rank 0, which prints the first that it hears and ends the job.
// Should rank 0 be too busy to listen, a rank speaks for itself.
static void stop_all_ranks(const char *message) {
    MPI_Request request;
    if (world.rank) MPI_Isend(message, (int)strlen(message) + 1, MPI_CHAR, 0, ERROR_TAG, MPI_COMM_WORLD, &request);
    for (double start = now(); world.rank && now() - start < ERROR_SECONDS + (double)world.rank; usleep(1000))
        MPI_Test(&request, &(int){0}, MPI_STATUS_IGNORE);
    abort_with(message, world.rank);
}

// MPI moves data only while it is being called, so long computations call this now and then.
static void advance_messages(void) {
    int done = 0;
    if (pending.count) MPI_Testall(pending.count, pending.requests, &done, MPI_STATUSES_IGNORE);
    if (done) pending.count = 0;
}

static void wait_for_messages(void) {
    if (!pending.count) return;
    double start = now();
    for (advance_messages(); pending.count; advance_messages()) {
        MPI_Status status;
        int failed = 0;
        if (world.rank == 0) MPI_Iprobe(MPI_ANY_SOURCE, ERROR_TAG, MPI_COMM_WORLD, &failed, &status);
        if (failed) {
            static char message[MAX_ERROR];
            MPI_Recv(message, MAX_ERROR, MPI_CHAR, status.MPI_SOURCE, ERROR_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            abort_with(message, (size_t)status.MPI_SOURCE);
        }
        sched_yield(); // the rank that we wait for may need this core
    }
    world.waited += now() - start;
}

static void post_send(const void *data, size_t bytes, size_t to) {
    world.sent += bytes;
    for (size_t at = 0; at < bytes; at += MESSAGE_LIMIT)
        MPI_Isend((const char *)data + at, (int)min_size(MESSAGE_LIMIT, bytes - at), MPI_BYTE, (int)to, DATA_TAG,
                  MPI_COMM_WORLD, new_request());
}

static void post_receive(void *data, size_t bytes, size_t from) {
    for (size_t at = 0; at < bytes; at += MESSAGE_LIMIT)
        MPI_Irecv((char *)data + at, (int)min_size(MESSAGE_LIMIT, bytes - at), MPI_BYTE, (int)from, DATA_TAG,
                  MPI_COMM_WORLD, new_request());
}

static void transport_start(void) {
    find_launcher();
    if (world.ranks == 1) return;
    int provided, rank, ranks;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if ((size_t)ranks != world.ranks) {
        MPI_Finalize();
        refuse_launch(text("%zu ranks were started, but MPI sees %d; start CPU ranks with the mpirun of the MPI that "
                           "train_moe was built with",
                           world.ranks, ranks)
                          .s);
    }
    world.rank = (size_t)rank;
    on_die = stop_all_ranks;
}

static void transport_finish(void) {
    on_die = NULL;
    if (world.ranks > 1) MPI_Finalize();
    free(pending.requests);
}

#else
// One rank has nobody to send to.
static void post_send(const void *data, size_t bytes, size_t to) { (void)data, (void)bytes, (void)to, abort(); }
static void post_receive(void *data, size_t bytes, size_t from) { post_send(data, bytes, from); }
static void advance_messages(void) {}
static void wait_for_messages(void) {}
static void transport_finish(void) {}

static void transport_start(void) {
    find_launcher();
    if (world.ranks > 1)
        refuse_launch(text("%zu ranks were started, but this build has no MPI; install it (apt install openmpi-bin "
                           "libopenmpi-dev, or brew install open-mpi) and make again",
                           world.ranks)
                          .s);
}
#endif
