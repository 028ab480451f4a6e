// The transport between CPU ranks. This is the only file that calls MPI, and a single process never needs it.
#pragma once
#include "moe/base/base.h"
#include "moe/base/containers.h"
#include "moe/ranks/world.h"
#include <sched.h>
#include <unistd.h>

#ifdef WITH_MPI
#include <mpi.h>

enum { DATA_TAG, ERROR_TAG };
enum { MAX_MESSAGE_BYTES = 1 << 30 }; // MPI counts in ints, so a longer message is sent in parts

// The sends and receives that have been posted since all were last complete, and how many of the first are complete.
static ARRAY_OF(MPI_Request) mpi_requests;
static size_t mpi_completed;

// ---------------------------------------------------------------------------------------------------------------------
// Errors

static void mpi_abort(const char *message, size_t failed_rank) {
    if (failed_rank > 0) fprintf(stderr, "train_moe: rank %zu: %s\n", failed_rank, message);
    else fprintf(stderr, "train_moe: %s\n", message);
    if (before_leaving) before_leaving();
    MPI_Abort(MPI_COMM_WORLD, 1);
}

// This is on_die under MPI. Many ranks may meet the same error, so they send it to rank 0, which prints the first that
// arrives and ends the job. If rank 0 is too busy to look for a minute, a rank prints its own error. Higher ranks wait
// a little longer, so that only one of them does.
static void fail_on_mpi(const char *message) {
    if (world.rank > 0) {
        MPI_Request request;
        MPI_Isend(message, (int)strlen(message) + 1, MPI_CHAR, 0, ERROR_TAG, MPI_COMM_WORLD, &request);
        const double deadline = now() + 60 + (double)world.rank;
        while (now() < deadline) {
            int sent;
            MPI_Test(&request, &sent, MPI_STATUS_IGNORE);
            usleep(1000);
        }
    }
    mpi_abort(message, world.rank);
}

// Rank 0 calls this while it waits for messages.
static void abort_if_a_rank_failed(void) {
    MPI_Status status;
    int failed = 0;
    MPI_Iprobe(MPI_ANY_SOURCE, ERROR_TAG, MPI_COMM_WORLD, &failed, &status);
    if (!failed) return;
    static char message[MAX_ERROR];
    MPI_Recv(message, MAX_ERROR, MPI_CHAR, status.MPI_SOURCE, ERROR_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    mpi_abort(message, (size_t)status.MPI_SOURCE);
}

// ---------------------------------------------------------------------------------------------------------------------
// Messages

static MPI_Request *new_mpi_request(void) {
    PUSH(mpi_requests, MPI_REQUEST_NULL); // NOLINT(bugprone-sizeof-expression): Open MPI's requests are pointers
    return &mpi_requests.at[mpi_requests.count - 1];
}

static void mpi_send(const void *data, size_t bytes, size_t to) {
    for (size_t at = 0; at < bytes; at += MAX_MESSAGE_BYTES) {
        const int size = (int)min_size(MAX_MESSAGE_BYTES, bytes - at);
        MPI_Isend((const char *)data + at, size, MPI_BYTE, (int)to, DATA_TAG, MPI_COMM_WORLD, new_mpi_request());
    }
}

static void mpi_receive(void *data, size_t bytes, size_t from) {
    for (size_t at = 0; at < bytes; at += MAX_MESSAGE_BYTES) {
        const int size = (int)min_size(MAX_MESSAGE_BYTES, bytes - at);
        MPI_Irecv((char *)data + at, size, MPI_BYTE, (int)from, DATA_TAG, MPI_COMM_WORLD, new_mpi_request());
    }
}

// MPI makes progress on posted messages only while it is being called. A long computation therefore calls this now and
// then, so that communication overlaps with it.
static void advance_messages(void) {
    while (mpi_completed < mpi_requests.count) {
        int done = 0;
        MPI_Test(&mpi_requests.at[mpi_completed], &done, MPI_STATUS_IGNORE);
        if (!done) return;
        mpi_completed++;
    }
}

// Counts the messages that have been posted since the last wait_for_messages.
static size_t messages_posted(void) { return mpi_requests.count; }

// Returns once the first `count` of those are complete. The later ones stay in flight.
static void wait_for_first_messages(size_t count) {
    if (mpi_completed >= count) return;
    const double start = now();
    advance_messages();
    while (mpi_completed < count) {
        if (world.rank == 0) abort_if_a_rank_failed();
        sched_yield(); // the rank that we wait for may need this core
        advance_messages();
    }
    world.waited += now() - start;
}

// Returns once all posted messages are complete. Those on sockets are complete as soon as they are posted.
static void wait_for_messages(void) {
    wait_for_first_messages(mpi_requests.count);
    mpi_requests.count = 0;
    mpi_completed = 0;
}

// ---------------------------------------------------------------------------------------------------------------------
// Starting and finishing

// `why_not_gpu` goes at the end of an error's message, for a user who meant these ranks to run on GPUs.
static void mpi_start(const char *why_not_gpu) {
    int thread_support, rank, ranks;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &thread_support); // only the main thread calls MPI
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if ((size_t)ranks != world.ranks) {
        MPI_Finalize();
        die("%zu ranks were started, but MPI sees %d; start CPU ranks with the mpirun of the MPI that train_moe was "
            "built with. To run alone, unset %s%s",
            world.ranks, ranks, world.launcher->ranks, why_not_gpu);
    }
    world.rank = (size_t)rank;
    on_die = fail_on_mpi;
}

static void mpi_finish(void) {
    MPI_Finalize();
    free(mpi_requests.at);
}

#else // Without MPI, mpi_start refuses to go on, so no message is ever posted.

static void mpi_start(const char *why_not_gpu) {
    die("%zu ranks were started, but this build has no MPI; install it (apt install openmpi-bin libopenmpi-dev, or "
        "brew install open-mpi) and make again. To run alone, unset %s%s",
        world.ranks, world.launcher->ranks, why_not_gpu);
}

static void mpi_send(const void *data, size_t bytes, size_t to) {
    (void)data;
    (void)bytes;
    (void)to;
    abort();
}

static void mpi_receive(void *data, size_t bytes, size_t from) { mpi_send(data, bytes, from); }
static void advance_messages(void) {}
static size_t messages_posted(void) { return 0; }
static void wait_for_first_messages(size_t count) { (void)count; }
static void wait_for_messages(void) {}
static void mpi_finish(void) {}
#endif
