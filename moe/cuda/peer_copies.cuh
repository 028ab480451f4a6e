// Variant: --exchange copy. Within one machine, the ranks of an expert group map each other's buffers by CUDA IPC, and
// the cards' copy engines move the tokens. Flags in memory order those copies, and the comm stream itself writes and
// awaits the flags. So no kernel runs, and no SM is taken from the experts.
//
// Each rank has a flag for each peer, which counts the barriers that the peer has reached. An all-to-all is a barrier,
// after which all buffers are free; each rank's copies into its peers; and a barrier, after which all have landed.
#pragma once
#include "moe/base/base.h"
#include "moe/cuda/card.cuh"
#include "moe/model/dispatch.h"
#include "moe/model/sharding.h"
#include <cuda.h>
#include <map>
#include <vector>

struct Peers {
    Group group;
    unsigned *flags;                                    // (ep) or null, if nothing is mapped
    unsigned barriers;                                  // how many this rank has posted
    std::map<const void *, std::vector<char *>> mapped; // for each of our buffers, the same one of each peer
};

// Posts a write of our count to each peer, or a wait until each peer's count has reached ours.
static CUresult post_flags(const Peers &p, CUstreamBatchMemOpType operation) {
    static const auto batch = DRIVER_FUNCTION(cuStreamBatchMemOp);
    static_assert(MAX_GPU_EP <= 256, "the driver takes 255 operations at a time");
    CUstreamBatchMemOpParams all[MAX_GPU_EP];
    unsigned count = 0;
    for (size_t peer = 0; peer < p.group.size; peer++) {
        if (peer == p.group.me) continue;
        CUstreamBatchMemOpParams &op = all[count++];
        op = {};
        op.operation = operation;
        if (operation == CU_STREAM_MEM_OP_WRITE_VALUE_32) { // by default, it follows all the stream's earlier writes
            op.writeValue.address = (CUdeviceptr)((unsigned *)p.mapped.at(p.flags)[peer] + p.group.me);
            op.writeValue.value = p.barriers;
        } else {
            op.waitValue.address = (CUdeviceptr)(p.flags + peer);
            op.waitValue.value = p.barriers;
            op.waitValue.flags = CU_STREAM_WAIT_VALUE_GEQ; // which allows for a count that wraps round
        }
    }
    return batch ? batch(gpu.comm, count, all, 0) : CUDA_ERROR_NOT_SUPPORTED;
}

// The comm stream goes on from here once that of every peer has come this far. The host does not wait.
static void post_barrier(Peers &p) {
    p.barriers++;
    if (post_flags(p, CU_STREAM_MEM_OP_WRITE_VALUE_32) || post_flags(p, CU_STREAM_MEM_OP_WAIT_VALUE_32))
        die("the driver refuses a stream's flag; if nvidia-smi shows healthy cards, use --exchange nccl");
}

// `buffer` is our own counterpart of the one that the transfer lands in.
static void post_copy(const Peers &p, const void *buffer, Transfer transfer, size_t peer) {
    copy(p.mapped.at(buffer)[peer] + transfer.lands_at, transfer.from, transfer.out, gpu.comm);
    *gpu.host.sent += transfer.out;
}

// ---------------------------------------------------------------------------------------------------------------------
// Mapping. All ranks call these together.

static cudaError_t open_buffers(Peers &p, Layout layout, const std::vector<void *> &buffers) {
    const size_t count = buffers.size();
    std::vector<cudaIpcMemHandle_t> handles(layout.ranks * count);
    cudaError_t error = cudaSuccess;
    for (size_t i = 0; i < count && !error; i++)
        error = cudaIpcGetMemHandle(&handles[layout.rank * count + i], buffers[i]);
    gpu.host.all_gather(handles.data(), count * sizeof(cudaIpcMemHandle_t));
    if (gpu.host.on_any_rank(error)) return error;

    for (size_t i = 0; i < count; i++) {
        std::vector<char *> &of_peer = p.mapped[buffers[i]];
        of_peer.resize(p.group.size);
        for (size_t peer = 0; peer < p.group.size && !error; peer++) {
            if (peer == p.group.me) continue;
            void *at = nullptr;
            error =
                cudaIpcOpenMemHandle(&at, handles[member(p.group, peer) * count + i], cudaIpcMemLazyEnablePeerAccess);
            if (!error) of_peer[peer] = (char *)at;
        }
    }
    return error;
}

// A stream that awaits a flag in vain cannot be stopped. So in the first barrier, the host looks before the stream
// does.
static bool flags_work(Peers &p) {
    std::vector<unsigned> flags(p.group.size);
    p.barriers++;
    bool works = !post_flags(p, CU_STREAM_MEM_OP_WRITE_VALUE_32);
    host_wait(gpu.comm);
    if (gpu.host.on_any_rank(!works)) return false;
    copy(flags.data(), p.flags, flags.size(), gpu.comm);
    for (size_t peer = 0; peer < p.group.size; peer++) works &= peer == p.group.me || flags[peer] == p.barriers;
    return !gpu.host.on_any_rank(!works || post_flags(p, CU_STREAM_MEM_OP_WAIT_VALUE_32));
}

// Lets the peers write to these allocations, which every rank lists in the same order. Returns why they cannot, or "".
// All ranks fail if one does.
static Text map_peers(Peers &p, Layout layout, std::vector<void *> buffers) {
    p = {};
    p.group = expert_group(layout);
    CUDA(cudaMalloc(&p.flags, p.group.size * sizeof *p.flags));
    zero(p.flags, p.group.size);
    host_wait(gpu.compute);
    buffers.push_back(p.flags);

    const cudaError_t error = open_buffers(p, layout, buffers);
    cudaGetLastError(); // this clears the error
    if (gpu.host.on_any_rank(error))
        return text("the cards cannot all map each other's memory%s%s", error ? ": " : "",
                    error ? cudaGetErrorString(error) : "");
    return text("%s", flags_work(p) ? "" : "the cards' streams cannot signal to each other");
}

// When this returns, the buffers may be freed.
static void unmap_peers(Peers &p) {
    if (!p.flags) return;
    host_wait(gpu.comm);
    for (const auto &[buffer, of_peer] : p.mapped)
        for (char *at : of_peer)
            if (at) CUDA(cudaIpcCloseMemHandle(at));
    gpu.host.on_any_rank(false); // a barrier
    CUDA(cudaFree(p.flags));
    p = {};
}
