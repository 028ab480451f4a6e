// The transport between GPU ranks. NCCL carries their tensors, and these sockets carry small values and errors.
//
// Each rank is connected to its parent and its children in the tree of world.h. A background thread does all the
// reading, and sends each neighbour a heartbeat every second. So a rank may be busy for as long as it likes, as in a
// slow save. Yet one that has died or frozen ends the run, even while the others are blocked in CUDA or NCCL.
#pragma once
#include "moe/base/base.h"
#include "moe/base/containers.h"
#include "moe/ranks/world.h"
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_LOCAL_RANKS = 64 }; // the most that --gpus can fork

// A frame is one message on a socket: a FrameHeader, and then `size` bytes of body.
typedef enum {
    FRAME_DATA,      // the bytes of a socket_send
    FRAME_HEARTBEAT, // the sender is alive
    FRAME_ERROR,     // an error's message, on its way up the tree to rank 0
    FRAME_ABORT,     // an order to exit, on its way down the tree
    FRAME_GOODBYE,   // the sender has finished, and will send nothing more
} FrameKind;

typedef struct {
    uint64_t kind, size;
} FrameHeader;

// The socket to one neighbour in the tree.
typedef struct {
    int fd;
    size_t rank; // the neighbour's
    pthread_mutex_t send_lock;
    ARRAY_OF(char) inbox;  // data that has arrived and that socket_receive has not yet taken
    double silent_seconds; // since the last frame arrived
    bool ended;            // the neighbour has said goodbye, or is lost
} Connection;

static struct {
    Connection connections[3]; // the parent's comes first, except on rank 0, which has none
    atomic_size_t count;
    pthread_t thread;
    pthread_mutex_t inbox_lock; // guards all the inboxes
    pthread_cond_t data_arrived;
    atomic_bool error_sent;
    atomic_bool finishing;
    const char *_Atomic watched_call; // see `watch`
    atomic_size_t watched_heartbeats; // how many have passed since that call began
    double timeout;                   // in seconds
    pid_t forked[MAX_LOCAL_RANKS];    // on rank 0, the process of each rank that it has forked, or 0
} sockets = {.inbox_lock = PTHREAD_MUTEX_INITIALIZER, .data_arrived = PTHREAD_COND_INITIALIZER};

// ---------------------------------------------------------------------------------------------------------------------
// Bytes and frames

// These two return false if the other side is gone, or if no byte has moved within the socket's timeout.
static bool send_all(int fd, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        const ssize_t n = send(fd, (const char *)data + done, size - done, 0);
        if (n > 0) done += (size_t)n;
        else if (n == 0 || errno != EINTR) return false;
    }
    return true;
}

static bool receive_all(int fd, void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        const ssize_t n = recv(fd, (char *)data + done, size - done, 0);
        if (n > 0) done += (size_t)n;
        else if (n == 0 || errno != EINTR) return false;
    }
    return true;
}

static void set_socket_timeout(int fd, double seconds) {
    const struct timeval timeout = {.tv_sec = (time_t)seconds};
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
}

// `event` is POLLIN, for a socket that can be read without waiting, or POLLOUT, for one that can be written.
static bool is_ready_within(int fd, short event, int milliseconds) {
    struct pollfd request = {.fd = fd, .events = event};
    return poll(&request, 1, milliseconds) == 1;
}

// The caller holds the send lock. A failure is ignored here, since the background thread notices a broken connection.
static void write_frame(const Connection *c, FrameKind kind, const void *body, size_t size) {
    const FrameHeader header = {.kind = kind, .size = size};
    if (send_all(c->fd, &header, sizeof header)) send_all(c->fd, body, size);
}

static void send_frame(Connection *c, FrameKind kind, const void *body, size_t size) {
    pthread_mutex_lock(&c->send_lock);
    write_frame(c, kind, body, size);
    pthread_mutex_unlock(&c->send_lock);
}

// This never waits. A connection that is busy needs no heartbeat, because any frame shows that we are alive.
static void send_heartbeat(Connection *c) {
    if (pthread_mutex_trylock(&c->send_lock) != 0) return;
    if (!sockets.finishing && is_ready_within(c->fd, POLLOUT, 0)) write_frame(c, FRAME_HEARTBEAT, NULL, 0);
    pthread_mutex_unlock(&c->send_lock);
}

// ---------------------------------------------------------------------------------------------------------------------
// Errors. They travel up to rank 0, which prints the first and sends an abort down, so the user sees one message.

static bool lock_within_a_second(pthread_mutex_t *lock) {
    const double deadline = now() + 1;
    while (pthread_mutex_trylock(lock) != 0) {
        if (now() > deadline) return false;
        usleep(1000);
    }
    return true;
}

static void wait_for_forked_ranks(void) {
    for (size_t rank = 0; rank < MAX_LOCAL_RANKS; rank++)
        if (sockets.forked[rank]) waitpid(sockets.forked[rank], NULL, 0);
}

// Prints the message, unless it is NULL, and ends this rank and all those below it.
__attribute__((noreturn)) static void abort_ranks(const char *message) {
    static pthread_mutex_t only_once = PTHREAD_MUTEX_INITIALIZER; // both threads may come here
    pthread_mutex_lock(&only_once);
    if (message) fprintf(stderr, "train_moe: %s\n", message);
    for (size_t rank = 0; rank < MAX_LOCAL_RANKS; rank++)
        if (sockets.forked[rank]) kill(sockets.forked[rank], SIGKILL);
    wait_for_forked_ranks();

    // The other thread may be in the middle of a frame. That is worth a short wait, since a child that gets no abort
    // reports its parent as lost.
    for (Connection *c = sockets.connections; c < sockets.connections + sockets.count; c++) {
        set_socket_timeout(c->fd, 1);
        if (c->rank > world.rank && lock_within_a_second(&c->send_lock)) write_frame(c, FRAME_ABORT, NULL, 0);
    }

    // This skips the atexit handlers, since those of libraries may wait for a GPU or for another rank. The driver
    // cleans up after a process, whatever its kernels are waiting for.
    if (before_leaving) before_leaving();
    _Exit(1);
}

// Passes the first error that this rank meets or hears of to its parent. A rank without a parent prints it and aborts.
static void report_to_parent(const char *message) {
    if (world.rank == 0 || sockets.count == 0) abort_ranks(message);
    const bool already_sent = atomic_exchange(&sockets.error_sent, true);
    if (!already_sent) send_frame(&sockets.connections[0], FRAME_ERROR, message, strlen(message) + 1);
}

// This is on_die on sockets.
static void fail_on_sockets(const char *message) {
    char with_rank[MAX_ERROR + 32];
    snprintf(with_rank, sizeof with_rank, "rank %zu: %s", world.rank, message);
    if (world.rank > 0 && sockets.count == 0) let_rank_0_report(message);
    report_to_parent(world.rank > 0 ? with_rank : message);

    // Rank 0's abort ends this process during the wait, unless the way to rank 0 is blocked.
    const double deadline = now() + 10;
    while (now() < deadline) sleep(1);
    abort_ranks(with_rank);
}

// A lost rank is reported by its parent. Its children cannot reach rank 0, so they print the error themselves, but
// only if no launcher has ended them after a short wait. Rank 0 has no parent, so rank 1 reports its loss at once.
static void report_lost_rank(Connection *c, const char *how) {
    const Text message = text("rank %zu %s; --resume goes on from the last checkpoint", c->rank, how);
    c->ended = true;
    if (c->rank < world.rank) {
        if (world.rank > 1) sleep(2);
        abort_ranks(message.s);
    }
    report_to_parent(message.s);
}

// ---------------------------------------------------------------------------------------------------------------------
// The background thread

static void add_to_inbox(Connection *c, const char *data, size_t size) {
    if (size == 0) return;
    pthread_mutex_lock(&sockets.inbox_lock);
    RESERVE(c->inbox, size);
    memcpy(c->inbox.at + c->inbox.count, data, size);
    c->inbox.count += size;
    pthread_cond_signal(&sockets.data_arrived);
    pthread_mutex_unlock(&sockets.inbox_lock);
}

static void receive_frame(Connection *c) {
    FrameHeader header;
    char *body = receive_all(c->fd, &header, sizeof header) ? allocate(header.size + 1, 1) : NULL;
    const bool complete = body && receive_all(c->fd, body, header.size);
    c->silent_seconds = 0;
    if (!complete) report_lost_rank(c, "is gone: it was killed, crashed, or lost its network");
    else if (header.kind == FRAME_DATA) add_to_inbox(c, body, header.size);
    else if (header.kind == FRAME_ERROR) report_to_parent(body);
    else if (header.kind == FRAME_ABORT) abort_ranks(NULL);
    else if (header.kind == FRAME_GOODBYE) c->ended = true;
    free(body);
}

// The watchdog. The main thread names a call that could hang, such as one of NCCL's, and passes NULL once that has
// returned. If it takes longer than the timeout, the background thread ends the run.
static void watch(const char *call) {
    sockets.watched_heartbeats = 0;
    sockets.watched_call = call;
}

// This runs every `period` seconds. Timeouts count these periods and do not read the clock, so that a job which was
// suspended as a whole finds no rank late when it wakes.
static void heartbeat(double period) {
    for (Connection *c = sockets.connections; c < sockets.connections + sockets.count; c++) {
        if (c->ended) continue;
        send_heartbeat(c);
        c->silent_seconds += period;
        if (c->silent_seconds > sockets.timeout)
            report_lost_rank(c, text("has given no sign of life for %.0f s (TRAIN_MOE_TIMEOUT)", sockets.timeout).s);
    }

    // The watchdog allows two seconds more, so that a silent rank, which would hang the call too, is named first.
    const char *call = sockets.watched_call;
    if (!call) return;
    const double seconds_in_call = (double)atomic_fetch_add(&sockets.watched_heartbeats, 1) * period;
    if (seconds_in_call > sockets.timeout + 2) {
        const Text message = text("rank %zu: %s has taken over %.0f s, though all ranks are alive; NCCL_DEBUG=WARN may "
                                  "tell why, and TRAIN_MOE_TIMEOUT allows more",
                                  world.rank, call, sockets.timeout);
        report_to_parent(message.s);
    }
}

static void *socket_thread(void *unused) {
    const double period = fmin(1, sockets.timeout / 4);
    double last_heartbeat = now();
    for (;;) {
        struct pollfd fds[LENGTH(sockets.connections)];
        const size_t count = sockets.count; // the main thread may add a connection meanwhile
        bool all_ended = true;
        for (size_t i = 0; i < count; i++) {
            const Connection *c = &sockets.connections[i];
            fds[i] = (struct pollfd){.fd = c->ended ? -1 : c->fd, .events = POLLIN};
            all_ended &= c->ended;
        }
        if (all_ended && sockets.finishing) return unused;
        poll(fds, count, 50);
        for (size_t i = 0; i < count; i++)
            if (fds[i].revents) receive_frame(&sockets.connections[i]);
        if (now() - last_heartbeat >= period) {
            heartbeat(period);
            last_heartbeat = now();
        }
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Messages. They go only between a rank and its parent or children, and are complete when these functions return.

// NULL if there is none.
static Connection *connection_to(size_t rank) {
    for (Connection *c = sockets.connections; c < sockets.connections + sockets.count; c++)
        if (c->rank == rank) return c;
    return NULL;
}

static void socket_send(const void *data, size_t bytes, size_t to) {
    Connection *c = connection_to(to);
    assert(c);
    send_frame(c, FRAME_DATA, data, bytes);
}

static void socket_receive(void *data, size_t bytes, size_t from) {
    Connection *c = connection_to(from);
    assert(c);
    if (bytes == 0) return;
    const double start = now();
    pthread_mutex_lock(&sockets.inbox_lock);
    while (c->inbox.count < bytes) pthread_cond_wait(&sockets.data_arrived, &sockets.inbox_lock);
    memcpy(data, c->inbox.at, bytes);
    c->inbox.count -= bytes;
    memmove(c->inbox.at, c->inbox.at + bytes, c->inbox.count);
    pthread_mutex_unlock(&sockets.inbox_lock);
    world.waited += now() - start;
}

// ---------------------------------------------------------------------------------------------------------------------
// Starting and finishing. The connections come from fork_ranks, or under a launcher from rendezvous.h.

static void add_connection(int fd, size_t rank) {
    set_socket_timeout(fd, sockets.timeout);
    sockets.connections[sockets.count] = (Connection){.fd = fd, .rank = rank, .send_lock = PTHREAD_MUTEX_INITIALIZER};
    sockets.count++; // only now does the background thread see it
}

// The background thread starts with every signal blocked, so that signals keep coming to the main thread.
static void sockets_start(void) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&sockets.thread, NULL, socket_thread, NULL)) die("cannot start a thread; raise `ulimit -u`");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    world.on_sockets = true;
    on_die = fail_on_sockets;
}

// Makes this process rank 0 of several, and returns in each of them. Neither CUDA nor OpenMP may have started, since
// they do not survive a fork.
static void fork_ranks(size_t ranks) {
    enum { CHILD_END, PARENT_END };
    int pairs[MAX_LOCAL_RANKS][2]; // pairs[r] joins rank r to its parent in the tree
    sockets.timeout = time_limit();
    for (size_t rank = 1; rank < ranks; rank++)
        if (socketpair(AF_UNIX, SOCK_STREAM, 0, pairs[rank]))
            die("cannot make a socket: %s; raise `ulimit -n`", strerror(errno));

    for (size_t rank = 1; rank < ranks; rank++) {
        const pid_t pid = fork();
        if (pid < 0) abort_ranks(text("cannot start rank %zu: %s; raise `ulimit -u`", rank, strerror(errno)).s);
        if (pid == 0) { // this is the new rank
            memset(sockets.forked, 0, sizeof sockets.forked);
            world.rank = rank;
            world.local_rank = rank;
            break;
        }
        sockets.forked[rank] = pid;
    }
    world.ranks = ranks;
    world.forked = true;

    // Every rank has inherited all the sockets, and keeps only its own ends.
    for (size_t rank = 1; rank < ranks; rank++) {
        if (rank == world.rank) add_connection(pairs[rank][CHILD_END], parent_of(rank));
        else close(pairs[rank][CHILD_END]);
        if (parent_of(rank) == world.rank) add_connection(pairs[rank][PARENT_END], rank);
        else close(pairs[rank][PARENT_END]);
    }
    sockets_start();
}

// A socket that is closed with a heartbeat unread may lose what it last sent, so both sides say goodbye first.
static void sockets_finish(void) {
    sockets.finishing = true;
    for (size_t i = 0; i < sockets.count; i++) send_frame(&sockets.connections[i], FRAME_GOODBYE, NULL, 0);
    pthread_join(sockets.thread, NULL);
    for (size_t i = 0; i < sockets.count; i++) {
        close(sockets.connections[i].fd);
        free(sockets.connections[i].inbox.at);
    }
    wait_for_forked_ranks();
}
