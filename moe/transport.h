// Messages between the ranks' hosts: over MPI for CPU ranks, and over sockets for GPU ranks, which need no MPI.
//
// Messages are posted, and wait_for_messages ends them all. Between two ranks they match in the order of posting.
#pragma once
#include "transport_mpi.h"
#include "transport_sockets.h"

static void post_send(const void *data, size_t bytes, size_t to) {
    world.sent += bytes;
    (world.on_sockets ? socket_send : mpi_send)(data, bytes, to);
}

static void post_receive(void *data, size_t bytes, size_t from) {
    (world.on_sockets ? socket_receive : mpi_receive)(data, bytes, from);
}

static void transport_finish(void) {
    if (world.ranks > 1) (world.on_sockets ? sockets_finish : mpi_finish)();
    on_die = NULL;
}
