// The all-to-all of tokens between GPUs, by either transport, and the trial by which a run chooses one. Both only move
// bytes, so a run has the same bits with either.
#pragma once
#include "moe/base/base.h"
#include "moe/cuda/arena.cuh"
#include "moe/cuda/card.cuh"
#include "moe/cuda/nccl.cuh"
#include "moe/cuda/peer_copies.cuh"
#include "moe/model/cuda_api.h"
#include "moe/model/dispatch.h"
#include <algorithm>
#include <vector>

template <class T> static Payload payload(T *received, T *sent, size_t width) {
    return {.received = received, .sent = sent, .token_bytes = width * sizeof(T)};
}

// Posts one pass on the comm stream: by the copy engines if the peers' buffers are mapped, and else by NCCL. What
// follows on that stream finds all of it sent and received. Each rank starts with the peer after it, so that no card is
// written to by several at once.
static void post_all_to_all(Peers &peers, Direction direction, std::initializer_list<Payload> payloads,
                            const Exchange &e, size_t pass) {
    auto post_transfers = [&] {
        for (size_t step = 1; step < e.group.size; step++) {
            const size_t peer = (e.group.me + step) % e.group.size;
            for (const Payload &p : payloads) {
                const Transfer transfer = exchange_transfer(&e, pass, peer, direction, p);
                if (peers.flags) post_copy(peers, direction == DISPATCH ? p.received : p.sent, transfer, peer);
                else post_transfer(transfer, peer);
            }
        }
    };
    if (!peers.flags) {
        nccl_group(post_transfers);
        return;
    }
    post_barrier(peers);
    post_transfers();
    post_barrier(peers);
}

// ---------------------------------------------------------------------------------------------------------------------
// The trial. Every rank sends one message of `bytes` to each peer.

static int trial_byte(size_t from, size_t to) { return 1 + (int)(random_bits(from, to) % 254); }

static bool has_arrived(Payload p, const Exchange &e) {
    std::vector<char> got(p.token_bytes);
    bool right = true;
    for (size_t peer = 0; peer < e.group.size; peer++) {
        const Transfer transfer = exchange_transfer(&e, 0, peer, DISPATCH, p);
        copy(got.data(), transfer.to, transfer.in);
        const char expected = (char)trial_byte(peer, e.group.me);
        right &= (size_t)std::count(got.data(), got.data() + transfer.in, expected) == transfer.in;
    }
    return right;
}

// Returns the milliseconds of one all-to-all, the least of a few.
static double time_all_to_all(Peers &peers, Payload p, const Exchange &e) {
    constexpr int ROUNDS = 4; // the first makes NCCL connect
    cudaEvent_t start, end;
    float least = INFINITY;
    for (cudaEvent_t *event : {&start, &end}) CUDA(cudaEventCreate(event));
    for (int round = 0; round < ROUNDS; round++) {
        float ms;
        zero((char *)p.received, (e.group.size - 1) * p.token_bytes);
        comm_wait_for_compute();
        CUDA(cudaEventRecord(start, gpu.comm));
        post_all_to_all(peers, DISPATCH, {p}, e, 0);
        CUDA(cudaEventRecord(end, gpu.comm));
        stream_wait(gpu.compute, gpu.comm);
        host_wait(gpu.compute);
        CUDA(cudaEventElapsedTime(&ms, start, end));
        least = fminf(least, ms);
    }
    for (cudaEvent_t event : {start, end}) CUDA(cudaEventDestroy(event));
    return least;
}

static ExchangeTrial try_exchange(ExchangeChoice transport, Layout layout, size_t bytes) {
    Watchdog watchdog("a trial of the all-to-all");
    const Group group = expert_group(layout);
    const size_t destinations = destination_count(group.size);
    std::vector<Traffic> traffic(group.size * destinations);
    for (size_t from = 0; from < group.size; from++)
        for (size_t to = 0; to < group.size; to++) traffic[from * destinations + to].tokens = from != to;
    const Exchange e = exchange_plan(group, traffic.data(), {});

    Arena arena = {};
    char *sent, *received;
    arena.take(sent, FOR_SCRATCH, (group.size - 1) * bytes);
    arena.take(received, FOR_SCRATCH, (group.size - 1) * bytes);
    const Payload p = payload(received, sent, bytes);
    for (size_t peer = 0; peer < group.size; peer++) {
        const Transfer transfer = exchange_transfer(&e, 0, peer, DISPATCH, p);
        set_bytes((char *)transfer.from, trial_byte(group.me, peer), transfer.out);
    }

    Peers peers = {};
    ExchangeTrial trial = {};
    if (transport == EXCHANGE_COPY) trial.unavailable = map_peers(peers, layout, {received});
    if (!*trial.unavailable.s) {
        trial.ms = time_all_to_all(peers, p, e);
        trial.right = has_arrived(p, e);
    }
    unmap_peers(peers);
    arena.free_all();
    return trial;
}
