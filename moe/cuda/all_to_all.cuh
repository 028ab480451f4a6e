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
#include <iterator>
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
// The trial is one pass of a forward dispatch, in which every rank sends as many tokens to each peer.

static int trial_byte(size_t from, size_t to) { return 1 + (int)(random_bits(from, to) % 254); }

static Payload trial_payload(Arena &arena, const Exchange &e, size_t token_bytes) {
    char *received, *sent;
    for (char **buffer : {&received, &sent})
        arena.take(*buffer, FOR_SCRATCH, arrival_of(&e, 0).tokens.count * token_bytes);
    const Payload p = payload(received, sent, token_bytes);
    for (size_t peer = 0; peer < e.group.size; peer++) {
        const Transfer transfer = exchange_transfer(&e, 0, peer, DISPATCH, p);
        set_bytes((char *)transfer.from, trial_byte(e.group.me, peer), transfer.out);
    }
    return p;
}

// Returns the milliseconds of one all-to-all, the least of a few. As soon as the last claims to have ended, the card
// copies what has arrived over what was sent. So bytes that land after their flag are found to be missing.
static double time_all_to_all(Peers &peers, std::initializer_list<Payload> payloads, const Exchange &e) {
    constexpr int ROUNDS = 4; // the first makes NCCL connect
    const size_t tokens = arrival_of(&e, 0).tokens.count;
    cudaEvent_t start, end;
    float least = INFINITY;
    for (cudaEvent_t *event : {&start, &end}) CUDA(cudaEventCreate(event));
    for (int round = 1; round <= ROUNDS; round++) {
        for (const Payload &p : payloads) zero((char *)p.received, tokens * p.token_bytes);
        comm_wait_for_compute();
        CUDA(cudaEventRecord(start, gpu.comm));
        post_all_to_all(peers, DISPATCH, payloads, e, 0);
        CUDA(cudaEventRecord(end, gpu.comm));
        stream_wait(gpu.compute, gpu.comm);
        for (auto p = std::rbegin(payloads); round == ROUNDS && p != std::rend(payloads); p++) // the last to land first
            copy((char *)p->sent, (char *)p->received, tokens * p->token_bytes);
        host_wait(gpu.compute);
        float ms;
        CUDA(cudaEventElapsedTime(&ms, start, end));
        least = fminf(least, ms);
    }
    for (cudaEvent_t event : {start, end}) CUDA(cudaEventDestroy(event));
    return least;
}

static bool has_arrived(Payload p, const Exchange &e) {
    bool right = true;
    for (size_t peer = 0; peer < e.group.size; peer++) {
        const Message m = message_of(&e, 0, peer, e.group.me);
        std::vector<char> got(m.count * p.token_bytes);
        copy(got.data(), (char *)p.sent + m.in_received * p.token_bytes, got.size());
        right &= got == std::vector<char>(got.size(), (char)trial_byte(peer, e.group.me));
    }
    return right;
}

static ExchangeTrial try_exchange(ExchangeChoice transport, Layout layout, size_t tokens, size_t C, size_t K) {
    Watchdog watchdog("a trial of the all-to-all");
    const Group group = expert_group(layout);
    const size_t destinations = destination_count(group.size);
    std::vector<Traffic> traffic(group.size * destinations);
    for (size_t from = 0; from < group.size; from++)
        for (size_t to = 0; to < group.size; to++)
            traffic[from * destinations + to].tokens = from != to ? (int)tokens : 0;
    const Exchange e = exchange_plan(group, traffic.data(), {});

    Arena arena = {};
    const Payload x = trial_payload(arena, e, C * sizeof(uint16_t));
    const Payload gates = trial_payload(arena, e, K * sizeof(float));
    const Payload ids = trial_payload(arena, e, K * sizeof(int));
    Peers peers = {};
    ExchangeTrial trial = {};
    if (transport == EXCHANGE_COPY)
        trial.unavailable = map_peers(peers, layout, {x.received, gates.received, ids.received});
    if (!*trial.unavailable.s) {
        trial.ms = time_all_to_all(peers, {x, gates, ids}, e);
        trial.right = has_arrived(x, e) && has_arrived(gates, e) && has_arrived(ids, e);
    }
    unmap_peers(peers);
    arena.free_all();
    return trial;
}
