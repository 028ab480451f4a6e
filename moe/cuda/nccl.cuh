// The collectives by which GPU ranks move tensors. This is the only file that knows NCCL, and one GPU needs none of it.
//
// Every call goes on the comm stream, in the same order on all ranks, so that several communicators cannot deadlock.
#pragma once
#include "moe/base/base.h"
#include "moe/cuda/card.cuh"
#include "moe/model/cuda_api.h"
#include "moe/model/dispatch.h"
#include "moe/model/sharding.h"

#ifdef WITH_NCCL
#include <nccl.h>

static struct {
    size_t ranks;
    ncclComm_t everyone;
    ncclComm_t experts;  // the expert group, which has its own limit on SMs
    ncclComm_t replicas; // the ranks that hold the same experts, if those are neither everyone nor one rank
} nccl;

#define NCCL(call) check_nccl(call)

static void check_nccl(ncclResult_t result) {
    if (!result) return;
    const char *cause = ncclGetLastError(nullptr);
    die("NCCL failed: %s: %.300s; %s", ncclGetErrorString(result), cause, nccl_remedy(cause));
}

static void check_peers() {
    for (ncclComm_t comm : {nccl.everyone, nccl.experts, nccl.replicas}) {
        ncclResult_t state = ncclSuccess;
        if (comm) NCCL(ncclCommGetAsyncError(comm, &state));
        NCCL(state);
    }
}

static void connect_ranks(Layout layout, CommSms sms) {
    ncclUniqueId id = {};
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.maxCTAs = (int)sms.weights;
    if (layout.rank == 0) NCCL(ncclGetUniqueId(&id));
    gpu.host.broadcast(&id, sizeof id);
    Watchdog watchdog("starting NCCL");
    NCCL(ncclCommInitRankConfig(&nccl.everyone, (int)layout.ranks, id, (int)layout.rank, &config));
    if (layout.ep > 1 && layout.ep < layout.ranks)
        NCCL(ncclCommSplit(nccl.everyone, (int)expert_replicas(layout).first, (int)layout.rank, &nccl.replicas,
                           &config));
    config.maxCTAs = (int)sms.tokens;
    if (layout.ep > 1)
        NCCL(ncclCommSplit(nccl.everyone, (int)expert_group(layout).first, (int)layout.rank, &nccl.experts, &config));

    nccl.ranks = layout.ranks;
    gpu.check_peers = check_peers;
    gpu.comm_sms = sms;
}

static void disconnect_ranks() {
    for (ncclComm_t comm : {nccl.replicas, nccl.experts, nccl.everyone})
        if (comm) NCCL(ncclCommDestroy(comm));
}

static ncclComm_t comm_of(Group g) {
    return g.size == nccl.ranks ? nccl.everyone : g.stride == 1 ? nccl.experts : nccl.replicas;
}

// The NCCL calls that `post` makes are fused into one launch.
template <class Post> static void nccl_group(Post post) {
    NCCL(ncclGroupStart());
    post();
    NCCL(ncclGroupEnd());
}

// Each member's own shard becomes the sum of that shard over the group.
static void reduce_scatter(float *shards, size_t shard, Group g) {
    if (g.size == 1 || !shard) return;
    NCCL(ncclReduceScatter(shards, shards + g.me * shard, shard, ncclFloat32, ncclSum, comm_of(g), gpu.comm));
    *gpu.host.sent += (g.size - 1) * shard * sizeof(float);
}

// Each member has filled in its own piece, and gets the others'.
static void all_gather(void *pieces, size_t bytes, Group g) {
    if (g.size == 1 || !bytes) return;
    NCCL(ncclAllGather((char *)pieces + g.me * bytes, pieces, bytes, ncclChar, comm_of(g), gpu.comm));
    *gpu.host.sent += (g.size - 1) * bytes;
}

static void broadcast(float *values, size_t count, size_t from, Group g) {
    NCCL(ncclBroadcast(values, values, count, ncclFloat32, (int)from, comm_of(g), gpu.comm));
}

// Sums the counts over all ranks.
static void all_reduce(int *counts, size_t count) {
    NCCL(ncclAllReduce(counts, counts, count, ncclInt32, ncclSum, nccl.everyone, gpu.comm));
}

// Empty messages are posted too, as PyTorch does. Without them, NCCL before 2.28.7 may hang in a group across machines.
static void post_transfer(Transfer transfer, size_t peer) {
    NCCL(ncclSend(transfer.from, transfer.out, ncclChar, (int)peer, nccl.experts, gpu.comm));
    NCCL(ncclRecv(transfer.to, transfer.in, ncclChar, (int)peer, nccl.experts, gpu.comm));
    *gpu.host.sent += transfer.out;
}

#else
static constexpr auto connect_ranks = nullptr;
static void disconnect_ranks() {}
template <class Post> static void nccl_group(Post) {}
static void reduce_scatter(float *, size_t, Group) {}
static void all_gather(void *, size_t, Group) {}
static void broadcast(float *, size_t, size_t, Group) {}
static void all_reduce(int *, size_t) {}
static void post_transfer(Transfer, size_t) {}
#endif

// All that is posted from now on waits for the kernels that have been launched so far.
static void comm_wait_for_compute() { stream_wait(gpu.comm, gpu.compute); }

// All kernels that are launched from now on wait for what has been posted so far. The host does not wait. The time that
// the card loses is the log's comm_ms.
static void wait_for_comm(const char *name) {
    start_waiting();
    stream_wait(gpu.compute, gpu.comm);
    stop_waiting(name);
}
