// CUDA IPC, and the driver's flags in streams. peer_memory.h carries them out.
#pragma once
#include "api_runtime.h"
#include "peer_memory.h"
#include <cuda.h>

#define HANDLE_MARK 0x656C646E6168U

typedef struct {
    uint64_t mark;
    pid_t owner;
    int gpu;
    uintptr_t first;
    size_t size;
} Handle;

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *devPtr) {
    ENTER();
    Allocation *a = allocation_near((uintptr_t)devPtr);
    if (!a || a->freed || a->first != (uintptr_t)devPtr || a->device == PINNED || a->device == A_PEERS)
        stop("cudaIpcGetMemHandle: %p is not the start of an allocation from cudaMalloc", devPtr);
    open_inbox();
    watch_allocation(a);
    peer_memory.any_exported = true;
    const Handle ours = {HANDLE_MARK, getpid(), card.physical[a->device], a->first, a->size};
    memcpy(memset(handle, 0, sizeof *handle), &ours, sizeof ours);
    return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void **devPtr, cudaIpcMemHandle_t handle, unsigned flags) {
    ENTER();
    Handle theirs;
    memcpy(&theirs, &handle, sizeof theirs);
    if (theirs.mark != HANDLE_MARK || theirs.owner == getpid() || flags != cudaIpcMemLazyEnablePeerAccess)
        stop("cudaIpcOpenMemHandle: give a handle of another process, and cudaIpcMemLazyEnablePeerAccess");
    if (theirs.gpu != card.physical[card.current] && !setting("GPUSIM_PEER_ACCESS", 1, 1))
        return failed(cudaErrorPeerAccessUnsupported);
    open_inbox();
    Allocation *a = new_allocation(theirs.size, A_PEERS);
    a->owner = theirs.owner;
    a->owners_first = theirs.first;
    write_to_owner(a->owner, &(PeerLetter){.news = OPENED, .address = a->owners_first}, NULL, 0);
    *devPtr = pointer_to(a);
    return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void *devPtr) {
    ENTER();
    Allocation *a = allocation_near((uintptr_t)devPtr);
    if (!a || a->freed || a->first != (uintptr_t)devPtr || a->device != A_PEERS)
        stop("cudaIpcCloseMemHandle: %p was closed before, or is not from cudaIpcOpenMemHandle", devPtr);
    write_to_owner(a->owner, &(PeerLetter){.news = CLOSED, .address = a->owners_first}, NULL, 0);
    free_allocation(a);
    return cudaSuccess;
}

// A stream may write a flag in a peer's memory, and wait until one in its own has reached a value.
static void enqueue_flag(Stream *s, const CUstreamBatchMemOpParams *op) {
    const char *me = "cuStreamBatchMemOp";
    const bool writes = op->operation == CU_STREAM_MEM_OP_WRITE_VALUE_32;
    const bool waits = op->operation == CU_STREAM_MEM_OP_WAIT_VALUE_32;
    const uintptr_t address = writes ? op->writeValue.address : op->waitValue.address;
    const void *flag = memory.base + (address - (uintptr_t)memory.base);
    FlagTask *task = allocate(1, sizeof *task);
    if (writes && op->writeValue.flags == CU_STREAM_WRITE_VALUE_DEFAULT && is_a_peers(flag)) {
        *task = (FlagTask){allocation_near(address)->owner, owners_address(me, flag, 4, 4), op->writeValue.value};
        if (passes_planting(s, "flag write")) enqueue(s, "a flag's write", run_flag_write, task);
        else free(task);
    } else if (waits && op->waitValue.flags == CU_STREAM_WAIT_VALUE_GEQ) {
        checked_bytes(me, flag, 4, 4, s->device);
        open_inbox();
        *task = (FlagTask){.address = address, .value = op->waitValue.value};
        enqueue(s, "a wait for a flag", run_flag_wait, task);
    } else {
        stop("%s: only plain writes of 32 bits to a peer, and waits by CU_STREAM_WAIT_VALUE_GEQ, are implemented", me);
    }
}

// NOLINTNEXTLINE(readability-non-const-parameter): the driver's own type
static CUresult batch_of_flags(CUstream stream, unsigned count, CUstreamBatchMemOpParams *ops, unsigned flags) {
    HOLD_CARD();
    enter("cuStreamBatchMemOp");
    if (count > 255 || flags) stop("cuStreamBatchMemOp: it takes at most 255 operations, and no flags");
    for (unsigned i = 0; i < count; i++) enqueue_flag(stream_of(stream, "cuStreamBatchMemOp"), &ops[i]);
    return CUDA_SUCCESS;
}
